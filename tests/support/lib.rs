//! What the end-to-end tests share.

mod docs;
mod history;
mod journal;
mod logs;
mod pod;
mod program;
mod proxy;
mod scene;
mod tools;
mod tunnel;
mod webhook;
mod widget;

use std::path::Path;
pub use std::time::{Duration, Instant};

pub use history::History;
pub use journal::Journal;
pub use logs::ask_health;
pub use operator_runtime::prelude::*;
pub use operator_testkit::{ControlPlane, Fault, Objects, until, until_within};
pub use pod::SandboxedPod;
pub use program::{Program, free_address};
pub use proxy::FaultProxy;
pub use scene::{Running, Scene};
pub use serde_json::Value;
pub use tools::{HELMS, tool};
pub use tunnel::{Tunnel, acceptor};
pub use webhook::Webhook;
pub use widget::{
    FINALIZER, OPERATOR, RECORD, WIDGETS, Widget, condition, crd, finalizers, record,
};

/// The repository's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The objects of a YAML stream.
pub fn documents(yaml: &[u8]) -> Vec<Value> {
    serde_saphyr::from_multiple(std::str::from_utf8(yaml).unwrap()).unwrap()
}

/// A [`Scene`] for the handlers of the calling module.
#[macro_export]
macro_rules! scene {
    () => {
        $crate::Scene::on($crate::ControlPlane::shared().unwrap(), module_path!()).await
    };
    ($plane:expr) => {
        $crate::Scene::on($plane, module_path!()).await
    };
}

/// Asserts that a text holds each of some pieces.
#[macro_export]
macro_rules! assert_says {
    ($text:expr, $($piece:expr),+ $(,)?) => {{
        let text = $text.to_string();
        $(assert!(text.contains(&$piece.to_string()), "{:?} is missing from:\n{text}", $piece);)+
    }};
}

/// An object as a backup tool restores it: without what the server assigns, and without owner
/// references.
pub fn exported(mut object: Value) -> Value {
    let metadata = json!({"uid": null, "resourceVersion": null, "ownerReferences": null, "managedFields": null});
    operator_core::json::patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
    object
}

/// Refuses every write, Events aside, but the first `allowed`.
pub fn refuse_writes_after(allowed: usize) -> Fault {
    let seen = std::sync::atomic::AtomicUsize::new(0);
    Fault::refuse().on(move |request| {
        let is_write = request.method != "GET"
            && !request.uri.contains("/events")
            && !request.uri.contains("reviews");
        is_write && seen.fetch_add(1, std::sync::atomic::Ordering::SeqCst) >= allowed
    })
}
