//! What the end-to-end tests share.

mod beams;
pub mod crates;
mod docs;
mod harness;
mod history;
mod journal;
mod logs;
pub mod node;
mod pod;
mod program;
mod proxy;
pub mod scenarios;
mod tools;
mod tunnel;
mod wait;
mod webhook;
mod widget;
pub mod workloads;

use std::path::Path;
pub use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub use beams::BeamRelease;
pub use harness::{ClusterExt, OperatorExt, WidgetsExt, prepare_harness};
pub use history::History;
pub use journal::Journal;
pub use logs::ask_health;
pub use operator_runtime::prelude::*;
pub use operator_testkit::{
    ControlPlane, Fault, Harness, Objects, RunningOperator, until, until_within,
};
pub use pod::PodProcess;
pub use program::{Program, free_address};
pub use proxy::{FaultProxy, refuse_writes_after};
pub use serde_json::Value;
pub use tools::{HELMS, tool};
pub use tunnel::{Tunnel, acceptor};
pub use wait::until_none_left;
pub use webhook::Webhook;
pub use widget::{
    FINALIZER, OPERATOR, RECORD, WIDGETS, Widget, condition, crd, finalizers, record,
};

/// What `plan` prints after the key of a handler that fails. One test expects it and another
/// forbids it, so a new wording cannot go unnoticed.
pub const PLAN_SAYS_FAILS: &str = "fails";

/// The repository's folder.
pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// The objects of a YAML stream.
pub fn documents(yaml: &[u8]) -> Vec<Value> {
    serde_saphyr::from_multiple(std::str::from_utf8(yaml).unwrap()).unwrap()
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
    let metadata = json!({
        "uid": null,
        "resourceVersion": null,
        "ownerReferences": null,
        "managedFields": null,
    });
    operator_core::json::patch::merge(&mut object, &json!({"metadata": metadata, "status": null}));
    object
}
