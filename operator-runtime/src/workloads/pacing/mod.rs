//! Paced restarts, as a handler sees them: `Children::paced`, and the [`Window`].
//!
//! `operator_core::workloads::pacing` decides, and explains the words. `workload.rs` applies one
//! workload by those decisions, for `paced()` and for `Members`. `turn.rs` asks for its turn.

mod turn;
mod window;
mod workload;

use std::{sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use futures::future::BoxFuture;
use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use operator_core::{object::Object, workloads::members::spec_of};

pub use self::window::Window;
pub(super) use self::{
    turn::has_turn_on_server,
    workload::{PacedWorkload, RolledBy, carried},
};
use crate::{
    Waiting,
    children::{Applier, ChildClient, ChildPolicy, Children},
    decode::Decodable,
    object_name::ObjectName,
};

/// How often the workload to apply is worked out anew, because the live workload had changed.
pub(super) const TRIES: usize = 4;
/// How soon a handler runs again if the workload has changed each time.
const RETRY: Duration = Duration::from_secs(1);

/// A `Deployment`, a `StatefulSet` or a `DaemonSet`, whose restarts can be
/// [paced](Children::paced).
pub trait Workload: sealed::Workload {}

impl<T: sealed::Workload> Workload for T {}

mod sealed {
    pub trait Workload {}
}

impl sealed::Workload for DaemonSet {}
impl sealed::Workload for Deployment {}
impl sealed::Workload for StatefulSet {}

impl<K: Workload + kube::Resource<DynamicType = ()> + serde::Serialize + Decodable> Children<K> {
    /// Has `apply` and `sync` pace the restarts that nobody has asked for, such as those from a new
    /// release of the operator.
    ///
    /// A new pod template is applied at once if it comes with an edit of the parent. Any other waits
    /// for one of the few turns that the installation has. Meanwhile the rest of the workload is
    /// applied, the handler goes on, and the parent has the condition `RestartPending`. A handler
    /// that runs only once for a change, such as `on::update`, is [`Waiting`] instead.
    ///
    /// ```
    /// # use operator_runtime::prelude::*;
    /// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
    /// # fn deployment(_: &ConfigMap) -> Deployment { Deployment::default() }
    /// #[on::reconcile(labels = "site")]
    /// async fn serve(site: &ConfigMap, deployments: Children<Deployment>) -> Result<()> {
    ///     require_ready(&deployments.paced().apply(deployment(site)).await?)
    /// }
    /// ```
    ///
    /// In a unit test, each template is applied at once.
    #[must_use]
    pub fn paced(&self) -> Self {
        self.with(|policy| {
            policy.applier.get_or_insert_with(|| Arc::new(Paced { window: None }));
        })
    }

    /// Like [`paced`](Self::paced), and such a restart begins only inside `window`. With `None` it
    /// may begin at any time.
    #[must_use]
    pub fn within(&self, window: Option<&Window>) -> Self {
        self.with(|policy| policy.applier = Some(Arc::new(Paced { window: window.cloned() })))
    }
}

/// Applies the workloads of `paced()`.
struct Paced {
    window: Option<Window>,
}

impl Applier for Paced {
    fn apply<'a>(
        &'a self,
        client: &'a ChildClient,
        json: &'a [u8],
        policy: &'a ChildPolicy,
    ) -> BoxFuture<'a, Result<Object>> {
        Box::pin(async move {
            let (name, desired) = client.check_desired(json)?;
            let window = self.window.as_ref();
            let mut workload = PacedWorkload::new(client, &name, window, RolledBy::Controller);
            // A workload that is missing from memory is created only if the server has none.
            let mut live = client.remembered(&name);
            for _ in 0..TRIES {
                if let Some((_, after)) =
                    workload.apply(desired.clone(), live.as_ref(), policy).await?
                {
                    workload.conclude();
                    workload.wait_if_handler_runs_once()?;
                    return Ok(as_observed(after, live.as_ref().map(|live| &live.object)));
                }
                let read = client.read_unless_foreign(&name, policy).await;
                live = read.with_context(|| format!("cannot apply {}", client.describe(&name)))?;
            }
            Err(keeps_changing(client, &name))
        })
    }
}

/// A new annotation raises a Deployment's generation, and `require_ready` would then wait for the
/// controller. The parent would be unready for a moment only because its restart waits. So if the
/// controller has seen this very spec, the handler is handed a status that says so.
fn as_observed(after: Object, before: Option<&Object>) -> Object {
    let Some(before) = before else { return after };
    if after.generation() == before.generation()
        || after.uid() != before.uid()
        || after.value()["status"]["observedGeneration"].as_i64() != before.generation()
        || spec_of(&after) != spec_of(before)
    {
        return after;
    }
    let mut observed = after.value().clone();
    observed["status"]["observedGeneration"] = after.generation().into();
    observed.into()
}

pub(super) fn keeps_changing(client: &ChildClient, name: &ObjectName) -> anyhow::Error {
    Waiting::new(format!("{} has changed meanwhile", client.describe(name))).after(RETRY).into()
}
