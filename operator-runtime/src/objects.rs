//! Functions on any object, for handlers that make children.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use kube::{Resource, ResourceExt};
use operator_core::{children::bookkeeping, object::readiness::Readiness};
use serde::Serialize;
use serde_json::json;

use crate::outcome::{Permanent, Waiting};

/// Goes on only if `object` is [ready](Readiness). When a child changes, its parent's
/// `on::reconcile` runs again.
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
/// [`Waiting`] while it is in progress, and [`Permanent`] if it has failed. Both name the object
/// and the cause.
pub fn require_ready<K: Resource + Serialize>(object: &K) -> Result<()> {
    let value = serde_json::to_value(object)?;
    let name = format!("{} {}", value["kind"].as_str().unwrap_or("the object"), object.name_any());
    match Readiness::of(&value) {
        Readiness::InProgress(why) => bail!(Waiting::new(format!("{name} is not ready: {why}"))),
        Readiness::Failed(why) => bail!(Permanent::new(format!("{name} has failed: {why}"))),
        _ => Ok(()),
    }
}

/// An object's labels that are safe to pass on to a child: without those of operators, and without
/// those by which Argo CD, Flux, Helm or `kubectl apply --prune` find what they manage.
pub fn user_labels(object: &impl Resource) -> BTreeMap<String, String> {
    let mut labels = object.labels().clone();
    labels.retain(|key, value| {
        !bookkeeping::is_parent_label(key) && !bookkeeping::is_tools_mark(key, value)
    });
    labels
}

/// An object's annotations that are safe to pass on to a child: without those of operators, of
/// kubectl and of the tools that [`user_labels`] names.
pub fn user_annotations(object: &impl Resource) -> BTreeMap<String, String> {
    let mut annotations = object.annotations().clone();
    let of_operators = bookkeeping::among(&json!(annotations));
    annotations.retain(|key, value| {
        !of_operators.contains(key) && !bookkeeping::is_tools_mark(key, value)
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
