//! Public helpers for handlers that make children: waiting until a child is ready, and choosing the
//! labels and annotations that a child may inherit from its parent.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use kube::{Resource, ResourceExt};
use operator_core::{
    children::bookkeeping,
    object::readiness::{NotReady, check_object},
};
use serde::Serialize;
use serde_json::json;

use crate::{
    clock,
    outcome::{Permanent, Waiting},
};

/// Whether an object has reached the state that its spec asks for.
///
/// Built-in kinds follow the rules of kstatus, which Flux and Helm use, with three exceptions: a
/// Job is ready only when it has completed, a Pod in the phase `Failed` has failed, and a
/// StatefulSet with `OnDelete` needs its pods to be ready. Any other object is ready when its
/// `Ready` condition is true for its current generation or, if it has no such condition, when its
/// `observedGeneration` is current.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// The object has reached that state.
    Ready,
    /// The object has not reached that state yet, for this reason.
    InProgress(String),
    /// The object will not reach that state unless something is changed, for this reason.
    Failed(String),
}

impl Readiness {
    /// Judges an object of any kind by its `apiVersion`, `kind` and status.
    pub fn of(object: &impl Serialize) -> Self {
        let object = serde_json::to_value(object).unwrap_or_default();
        match check_object(&object, clock::wall()) {
            Ok(()) => Self::Ready,
            Err(NotReady::InProgress(why)) => Self::InProgress(why),
            Err(NotReady::Failed(why)) => Self::Failed(why),
        }
    }

    /// Whether it is [`Ready`](Self::Ready).
    pub fn is_ready(&self) -> bool {
        *self == Self::Ready
    }
}

/// Returns `Ok` if `object` is [ready](Readiness), and otherwise an error with which `?` ends this
/// call of the handler. A change of a child runs its parent's `on::reconcile` again, so the handler
/// goes on as soon as the child is ready.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
/// # fn deployment(_: &ConfigMap) -> Deployment { Deployment::default() }
/// #[on::reconcile(labels = "serve")]
/// async fn serve(map: &ConfigMap, deployments: Children<Deployment>, edit: Edit) -> Result<()> {
///     require_ready(&deployments.apply(deployment(map)).await?)?;
///     edit.annotation("served", "true");
///     Ok(())
/// }
/// ```
///
/// # Errors
/// [`Waiting`] while the object is in progress, and [`Permanent`] if the object has failed. Both
/// name the object and the cause.
pub fn require_ready<K: Resource + Serialize>(object: &K) -> Result<()> {
    let value = serde_json::to_value(object)?;
    let name = format!("{} {}", value["kind"].as_str().unwrap_or("the object"), object.name_any());
    match Readiness::of(&value) {
        Readiness::InProgress(why) => bail!(Waiting::new(format!("{name} is not ready: {why}"))),
        Readiness::Failed(why) => bail!(Permanent::new(format!("{name} has failed: {why}"))),
        Readiness::Ready => Ok(()),
    }
}

/// An object's labels that are safe to pass on to a child.
///
/// It leaves out the label by which an operator on this SDK finds its children, and the labels by
/// which Argo CD, Flux, Helm or `kubectl apply --prune` find what they manage. With those labels,
/// such a tool would take the child for its own, and might delete it.
pub fn user_labels(object: &impl Resource) -> BTreeMap<String, String> {
    let mut labels = object.labels().clone();
    labels.retain(|key, value| {
        !bookkeeping::is_parent_label(key) && !bookkeeping::is_tools_mark(key, value)
    });
    labels
}

/// An object's annotations that are safe to pass on to a child.
///
/// It leaves out the annotations in which operators and kubectl keep their own state, and those of
/// the tools that [`user_labels`] names.
pub fn user_annotations(object: &impl Resource) -> BTreeMap<String, String> {
    let mut annotations = object.annotations().clone();
    let bookkeeping_keys = bookkeeping::among(&json!(annotations));
    annotations.retain(|key, value| {
        !bookkeeping_keys.contains(key) && !bookkeeping::is_tools_mark(key, value)
    });
    annotations
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[test]
    fn only_a_users_labels_and_annotations_are_passed_on() {
        let labels = json!({"app": "db", "other.io/parent-uid": "u"});
        let annotations = json!({
            "team": "a",
            "other.io/record": r#"{"v":1}"#,
            "kubectl.kubernetes.io/last-applied-configuration": "{}",
        });
        let map: ConfigMap = serde_json::from_value(
            json!({"metadata": {"labels": labels, "annotations": annotations}}),
        )
        .unwrap();
        assert_eq!(
            json!([user_labels(&map), user_annotations(&map)]),
            json!([{"app": "db"}, {"team": "a"}])
        );
    }
}
