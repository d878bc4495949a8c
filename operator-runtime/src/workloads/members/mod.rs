//! `Members`: a StatefulSet whose pods are restarted and removed one at a time.
//!
//! `operator_core::workloads::members` decides, and has the rules. `cluster.rs` reads and writes for
//! a running operator, and `memory.rs` for a unit test. `set.rs` has what `apply` returns.

mod cluster;
mod memory;
mod observe;
mod set;

use std::sync::Arc;

use anyhow::{Context as _, Result};
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{PersistentVolumeClaim, Pod},
};
use operator_core::{
    object::Object,
    workloads::members::{Choice, Observed},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

pub use self::set::{Member, MemberSet};
use self::{cluster::InCluster, memory::InMemory};
use super::Window;
use crate::{
    extract::{Children, Events},
    handler::{Context, Extract, Needs},
};

/// A StatefulSet with its pods and volume claims, which the handler changes one member at a time.
///
/// The set is an ordinary child, so moving to this from `Children<StatefulSet>` restarts nothing. A
/// change of a pod or of a claim wakes the handler.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::{ConfigMap, Pod}};
/// # fn stateful_set(_: &ConfigMap) -> StatefulSet { StatefulSet::default() }
/// # async fn drain(_: &Pod) -> Result<()> { Ok(()) }
/// #[on::reconcile(labels = "database", condition = "Ready")]
/// async fn serve(map: &ConfigMap, members: Members) -> Result<()> {
///     let set = members.apply(stateful_set(map)).await?;
///     if let Some(member) = set.next_to_stop(|_| false).await? {
///         if member.is_leaving() {
///             drain(member.pod()).await?;
///         }
///         member.stop().await?;
///     }
///     set.require_ready()
/// }
/// ```
///
/// For a unit test, `Members::default()` has no set yet, and [`Members::running`] has one.
#[derive(Clone)]
pub struct Members {
    backend: Backend,
    window: Option<Window>,
}

#[derive(Clone)]
enum Backend {
    Cluster(Arc<InCluster>),
    /// In a unit test.
    Memory(InMemory),
}

/// A set just after `apply`.
struct Applied {
    /// What was applied, which has the replicas and the sizes that are safe for now.
    body: Value,
    observed: Observed,
    volumes: VolumeState,
    /// The dead pod that `apply` has deleted.
    replaced: Option<Choice>,
    restarts: Restarts,
}

/// Whether the members that have an old template may be restarted.
#[derive(Clone, Copy, PartialEq)]
enum Restarts {
    /// They may, since somebody has asked for it.
    AskedFor,
    /// They may for as long as the set holds its turn.
    InTurn,
    /// They may not, since the set has no turn.
    Wait,
}

/// Why the volumes are not as the handler wants them.
#[derive(Default)]
struct VolumeState {
    /// A size that no volume can have, since it is smaller.
    cannot_shrink: Option<String>,
    /// The server's refusal of a larger size.
    cannot_grow: Option<String>,
    /// A claim that has yet to reach its size.
    wait: Option<String>,
}

impl Members {
    /// The same members, whose restarts begin only inside `window` unless somebody asks for them.
    /// With `None` they may begin at any time.
    #[must_use]
    pub fn within(&self, window: Option<&Window>) -> Self {
        Self { backend: self.backend.clone(), window: window.cloned() }
    }

    /// Applies the set, with the strategy `OnDelete`.
    ///
    /// More replicas come at once, and fewer are reached through [`Member::stop`]. A larger request
    /// in a claim template grows each claim. An outdated pod that cannot start, and in which nothing
    /// runs, is replaced. A new set gets `podManagementPolicy: Parallel` unless `desired` names a
    /// policy, and an existing set keeps its own.
    ///
    /// A new pod template is applied at once if it comes with an edit of the parent. Any other, such
    /// as one from a new release, waits for a turn, as under [`Children::paced`].
    ///
    /// # Errors
    /// As `Children::apply`. [`Permanent`](crate::Permanent), with nothing changed, if the selector,
    /// the names of the claim templates, `serviceName` or `ordinals` would change.
    pub async fn apply(&self, desired: StatefulSet) -> Result<MemberSet> {
        let desired = serde_json::to_value(desired)?;
        let applied = match &self.backend {
            Backend::Cluster(cluster) => {
                Box::pin(cluster.apply(&desired, self.window.as_ref())).await?
            }
            Backend::Memory(memory) => memory.apply(&desired)?,
        };
        MemberSet::new(self.backend.clone(), applied, desired["spec"]["replicas"].as_u64())
    }

    /// The pods of this parent's set of that name, by ordinal. It is for a second reconciler, such as
    /// one for failover, and changes no member.
    ///
    /// # Errors
    /// [`Waiting`](crate::Waiting) while there is no such set, as in the moment of its replacement.
    pub async fn pods(&self, name: impl AsRef<str>) -> Result<Vec<Pod>> {
        let observed = match &self.backend {
            Backend::Cluster(cluster) => Box::pin(cluster.observe_named(name.as_ref())).await?,
            Backend::Memory(memory) => memory.observe(name.as_ref()),
        };
        let Some(observed) = observed else {
            let message = format!("there is no StatefulSet {} of this parent", name.as_ref());
            return Err(crate::Waiting::new(message).into());
        };
        observed.pods.iter().map(decode).collect()
    }

    /// For a unit test: `set` exists, and each of its members is ready and current.
    ///
    /// # Panics
    /// If the set has no spec.
    pub fn running(set: StatefulSet) -> Self {
        Self { backend: Backend::Memory(InMemory::running(&serde_json::json!(set))), window: None }
    }

    /// For a unit test: changes the pod of this name, as to give it an IP address or make it unready.
    ///
    /// # Panics
    /// If there is no such pod.
    #[must_use]
    pub fn with_pod(self, name: &str, change: impl FnOnce(&mut Pod)) -> Self {
        if let Backend::Memory(memory) = &self.backend {
            memory.change_pod(name, change);
        }
        self
    }

    /// For a unit test: a new pod template has to wait for a turn, so `apply` keeps the old one.
    #[must_use]
    pub fn with_no_turn(self) -> Self {
        if let Backend::Memory(memory) = &self.backend {
            memory.deny_turns();
        }
        self
    }

    /// For a unit test: the names of the members that have been stopped, in order. A restarted member
    /// is back at once, ready and current.
    pub fn stopped(&self) -> Vec<String> {
        match &self.backend {
            Backend::Memory(memory) => memory.stopped(),
            Backend::Cluster(_) => Vec::new(),
        }
    }
}

impl Default for Members {
    fn default() -> Self {
        Self { backend: Backend::Memory(InMemory::default()), window: None }
    }
}

impl Extract for Members {
    fn declare(needs: &mut Needs) {
        Children::<StatefulSet>::declare(needs);
        Events::declare(needs);
        needs.member_kinds =
            vec![needs.resource::<Pod>(&()), needs.resource::<PersistentVolumeClaim>(&())];
        needs.rbac("pods", &["get", "patch", "delete"]);
        needs.rbac("persistentvolumeclaims", &["get", "patch"]);
    }

    fn extract(context: &Context) -> Result<Self> {
        Ok(Self { backend: Backend::Cluster(Arc::new(InCluster::new(context)?)), window: None })
    }
}

fn decode<K: DeserializeOwned>(object: &Object) -> Result<K> {
    serde_json::from_slice(&object.json())
        .with_context(|| format!("{} does not decode", object.name()))
}
