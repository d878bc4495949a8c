//! Public helpers for handlers that make children: waiting until a child is ready, and choosing the
//! labels and annotations that a child may inherit from its parent.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use kube::{Resource, ResourceExt};
use operator_core::{children::bookkeeping, object::readiness::Readiness};
use serde::Serialize;
use serde_json::json;

use crate::outcome::{Permanent, Waiting};

/// Returns `Ok` if `object` is [ready](Readiness), so that `?` ends the handler until then. A
/// change of a child runs its parent's `on::reconcile` again, so the handler goes on as soon as the
/// child is ready.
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
        _ => Ok(()),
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
