//! Replacing a child: deleting it and making it again, because an immutable field must change.
//!
//! This is the most destructive thing that `apply` does: a finished migration Job would run again.
//! So it takes proof that the handler wants another body, that nothing of value goes with the old
//! child, and that the server will take the new one.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::{Desired, LiveChild, Propagation, bookkeeping, jobs};
use crate::{
    failure::{Cause, Failure},
    json::patch,
    object::{Object, quantity::thousandths},
    resource::ResourceId,
};

/// How `live` can be deleted to make way for `desired`, or why it must stay.
pub(super) fn propagation(
    resource: &ResourceId,
    live: &LiveChild,
    desired: &Desired<'_>,
) -> Result<Propagation, &'static str> {
    match (&*resource.group, &*resource.plural) {
        ("", "persistentvolumeclaims" | "persistentvolumes" | "namespaces")
        | ("apiextensions.k8s.io", "customresourcedefinitions") => {
            Err("this kind is never replaced, since its data would go with it")
        }
        ("apps", "statefulsets") => {
            let mut desired = desired.to_value();
            bookkeeping::carry(&mut desired, live.object.value(), &|_| true);
            check_stateful_set(&desired["spec"], &live.object.value()["spec"])?;
            Ok(Propagation::Orphan)
        }
        ("batch", "jobs") => Ok(jobs::propagation(&live.object)),
        _ => Ok(Propagation::Background),
    }
}

/// A StatefulSet is replaced round its running pods, so the new one must be able to take them over.
fn check_stateful_set(desired: &Value, live: &Value) -> Result<(), &'static str> {
    if !patch::same(&selector(desired), &selector(live)) {
        return Err(
            "it is not replaced, since a new selector would not find its pods; keep the selector",
        );
    }
    // The controller would try for ever to add the volume to the running pods (kubernetes#141876).
    // Under a new name, the members would come back empty.
    if claim_names(desired) != claim_names(live) {
        return Err("it is not replaced, since its pods cannot gain or lose a volume; keep the \
                    names in spec.volumeClaimTemplates");
    }
    Ok(())
}

/// As the server stores it, without empty members.
pub(crate) fn selector(spec: &Value) -> Value {
    patch::members(&spec["selector"])
        .filter(|(_, value)| **value != json!({}) && **value != json!([]))
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

pub(crate) fn claim_names(spec: &Value) -> BTreeSet<&str> {
    let templates = spec["volumeClaimTemplates"].as_array().into_iter().flatten();
    templates.filter_map(|template| template["metadata"]["name"].as_str()).collect()
}

/// What the successor takes over from `live` because an apply would have left it too, as a merge
/// patch: a count of replicas that `body` leaves to an autoscaler and, if the pods stay, the labels
/// and annotations that others have put on the pod template. Without the annotation of `kubectl
/// rollout restart`, every pod would restart.
pub fn carried(body: &Value, live: &LiveChild, propagation: Propagation) -> Option<Value> {
    let spec = live.object.part("spec")?;
    let mut carried = Value::Null;
    if body["spec"]["replicas"].is_null() && spec["replicas"].is_number() {
        carried["spec"]["replicas"] = spec["replicas"].clone();
    }
    if propagation == Propagation::Orphan {
        // The selectors can only differ by a tool's label, which the live one must keep.
        if selector(&body["spec"]) != selector(spec) {
            carried["spec"]["selector"] = spec["selector"].clone();
        }
        let ours = live.our_fields().unwrap_or_default();
        for part in ["labels", "annotations"] {
            let set = &ours["f:spec"]["f:template"]["f:metadata"][format!("f:{part}")];
            for (key, value) in patch::members(&spec["template"]["metadata"][part]) {
                let is_desired = body["spec"]["template"]["metadata"][part].get(key).is_some();
                let is_dropped = set.get(format!("f:{key}")).is_some()
                    && !bookkeeping::is_any_tools(part, key, value);
                if !is_desired && !is_dropped {
                    carried["spec"]["template"]["metadata"][part][key] = value.clone();
                }
            }
        }
    }
    if carried.is_null() { None } else { Some(carried) }
}

/// Takes out of a Service the ports and addresses that `live` holds. A dry run would find them
/// allocated, although they come free with `live`.
pub fn drop_allocations_of(live: &Object, body: &mut Value) {
    if live.kind() != Some("Service") {
        return;
    }
    let Some(old) = live.part("spec") else { return };
    let Some(Value::Object(spec)) = body.get_mut("spec") else { return };
    for key in ["clusterIP", "clusterIPs", "healthCheckNodePort"] {
        if spec.get(key) == old.get(key) && old["clusterIP"] != "None" {
            spec.remove(key);
        }
    }
    let old_ports: Vec<_> = old["ports"].as_array().into_iter().flatten().collect();
    let Some(Value::Array(ports)) = spec.get_mut("ports") else { return };
    for port in ports.iter_mut().filter_map(Value::as_object_mut) {
        if old_ports.iter().any(|old| old.get("nodePort") == port.get("nodePort")) {
            port.remove("nodePort");
        }
    }
}

/// The body of a create that would make `live` again.
pub fn as_new(live: &Object) -> Value {
    let mut body = live.value().clone();
    body["metadata"] = json!({"name": live.name(), "labels": live.meta("labels")});
    // The server generates a Job's selector and its labels from the UID, and refuses those of
    // another Job.
    if live.kind() == Some("Job") {
        let without_selector = json!({"selector": null, "template": {"metadata": null}});
        patch::merge(&mut body, &json!({"spec": without_selector}));
    }
    body
}

/// Whether a child that a ResourceQuota has refused in a dry run will fit once its predecessor is
/// gone. `old` is the refusal of a dry run that creates the predecessor again, which tells how much
/// of the quota that holds.
///
/// A quota is the last step of admission, so the new child is valid in every other way.
pub fn fits_quota(new: &Failure, old: Option<&Failure>, live: &Object) -> bool {
    let requested = amounts(new, "requested: ");
    // A pod that has ended holds no CPU or memory any more.
    let phase = live.part("status").and_then(|status| status["phase"].as_str());
    let has_ended = matches!(phase, Some("Succeeded" | "Failed"));
    let held = old.map(|old| amounts(old, "requested: ")).unwrap_or_default();
    let used = amounts(new, "used: ");
    let limits = amounts(new, "limited: ");
    let fits = |(resource, wanted): &(&str, f64)| {
        let of = |amounts: &[(&str, f64)]| {
            amounts.iter().find(|(name, _)| name == resource).map(|(_, amount)| *amount)
        };
        let comes_free =
            if has_ended && !resource.starts_with("count/") { None } else { of(&held) };
        match (of(&used), of(&limits)) {
            (Some(used), Some(limit)) => used - comes_free.unwrap_or(0.0) + wanted <= limit,
            _ => false,
        }
    };
    !requested.is_empty() && requested.iter().all(fits)
}

/// One list in a message like `exceeded quota: q, requested: a=1,b=2, used: a=1,b=0, limited: ..`.
/// It is empty if any amount cannot be read.
fn amounts<'a>(refusal: &'a Failure, heading: &str) -> Vec<(&'a str, f64)> {
    let Some((_, rest)) = refusal.message().split_once(heading) else { return Vec::new() };
    if *refusal.cause() != Cause::Quota {
        return Vec::new();
    }
    let list = rest.split(", ").next().unwrap_or(rest);
    let pairs = list.split(',').map(|pair| {
        let (resource, quantity) = pair.split_once('=')?;
        Some((resource, thousandths(quantity)?))
    });
    pairs.collect::<Option<_>>().unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::name::OperatorName;

    fn live(object: Value, our_fields: Value) -> LiveChild {
        let entries = json!([{"manager": "op.io", "operation": "Apply", "fieldsV1": our_fields}]);
        let operator = OperatorName::new("op.io").unwrap();
        LiveChild::fresh(object.into(), Some(&entries.to_string()), &operator)
    }

    #[test]
    fn nothing_is_replaced_that_would_take_data_or_pods_with_it() {
        let set = |app: &str, claim: &str| {
            let claims = json!([{"metadata": {"name": claim}}]);
            let selector = json!({"matchLabels": {"app": app}});
            json!({"spec": {"selector": selector, "volumeClaimTemplates": claims}})
        };
        let decide = |group, plural, desired: Value| {
            let resource = ResourceId::new(group, "v1", plural);
            let json = desired.to_string();
            let desired = Desired::parse(json.as_bytes(), &resource).unwrap();
            propagation(&resource, &live(set("a", "data"), json!({})), &desired).ok()
        };
        assert_eq!(decide("apps", "statefulsets", set("a", "data")), Some(Propagation::Orphan));
        assert_eq!(decide("apps", "deployments", set("b", "data")), Some(Propagation::Background));
        assert_eq!(decide("apps", "statefulsets", set("b", "data")), None);
        assert_eq!(decide("apps", "statefulsets", set("a", "renamed")), None);
        for plural in ["persistentvolumeclaims", "persistentvolumes", "namespaces"] {
            assert_eq!(decide("", plural, json!({})), None);
        }
        assert_eq!(decide("apiextensions.k8s.io", "customresourcedefinitions", json!({})), None);
    }

    #[test]
    fn a_successor_takes_over_the_replicas_and_what_others_put_on_the_template() {
        let with = |replicas: Value, annotations: Value| {
            let template = json!({"metadata": {"annotations": annotations}});
            json!({"spec": {"replicas": replicas, "template": template}})
        };
        let ours = json!({"f:metadata": {"f:annotations": {"f:kept": {}, "f:dropped": {}}}});
        let old = with(json!(8), json!({"kept": "1", "dropped": "1", "restartedAt": "noon"}));
        let old = live(old, json!({"f:spec": {"f:template": ours}}));
        assert_eq!(
            carried(&with(Value::Null, json!({"kept": "2"})), &old, Propagation::Orphan),
            Some(with(json!(8), json!({"restartedAt": "noon"})))
        );
        assert_eq!(carried(&with(json!(3), json!({})), &old, Propagation::Background), None);
    }

    #[test]
    fn a_quota_is_judged_without_what_the_old_child_holds() {
        let refusal = |cpu: &str| {
            let amounts = format!("requested: cpu={cpu},pods=1, used: cpu=2,pods=4");
            let message = format!("exceeded quota: q, {amounts}, limited: cpu=2,pods=4");
            Failure::new(Cause::Quota, message)
        };
        let pod = |phase| Object::from(json!({"status": {"phase": phase}}));
        assert!(fits_quota(&refusal("500m"), Some(&refusal("500m")), &pod("Running")));
        assert!(!fits_quota(&refusal("1"), Some(&refusal("500m")), &pod("Running")));
        assert!(!fits_quota(&refusal("500m"), Some(&refusal("500m")), &pod("Succeeded")));
        assert!(!fits_quota(&refusal("500m"), None, &pod("Running")));
    }
}
