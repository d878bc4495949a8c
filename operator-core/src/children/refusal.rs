//! What can be done when the server refuses to apply over an existing child.

use serde_json::{Value, json};

use crate::{
    failure::{Failure, Policy},
    json::patch,
    object::Object,
    resource::ResourceId,
    syntax::path::FieldPath,
};

/// A merge patch for a refusal that comes from what is already in the child, not from `wanted`.
///
/// Apply merges list items by key and keeps defaults, so an edited port stays beside the wanted
/// one, and `rollingUpdate` stays beside `Recreate`. A merge patch replaces lists, and can clear
/// the fields that the server named. It also keeps keys that the apply would drop, so see first
/// that `wanted` is not [`at_fault`].
pub fn repair(wanted: &Value, child: &Object, failure: &Failure) -> Option<Value> {
    if failure.invalid_fields().is_empty() || failure.is_immutable() {
        return None;
    }
    let mut repair = wanted.clone();
    repair["metadata"] = json!({"uid": child.uid()});
    for field in failure.invalid_fields().iter().filter_map(|field| field.parse::<FieldPath>().ok())
    {
        let Some((last, parents)) = field.keys().split_last() else { continue };
        let is_left_over = field.get(wanted).is_none() && field.get(child.value()).is_some();
        if is_left_over && parents.first().is_some_and(|root| root != "metadata") {
            let parent = parents.iter().try_fold(&mut repair, |value, key| {
                Some(value.as_object_mut()?.entry(key).or_insert(json!({})))
            });
            parent
                .and_then(Value::as_object_mut)
                .map(|members| members.insert(last.clone(), Value::Null));
        }
    }
    Some(repair)
}

/// Whether a field for which the apply was refused is refused in a new object too.
pub fn at_fault(apply: &Failure, create: &Failure) -> bool {
    apply.invalid_fields().iter().any(|field| create.invalid_fields().contains(field))
}

/// Whether a refusal will last for as long as the child is wanted as it is. A port or address may
/// come free.
pub fn is_lasting(failure: &Failure) -> bool {
    failure.policy() == Policy::GiveUp && !failure.message().contains("already allocated")
}

/// The `propagationPolicy` with which `child` can be deleted to make way for `wanted`, or why it
/// must stay.
pub fn replacement(
    resource: &ResourceId,
    wanted: &Value,
    child: &Object,
) -> Result<&'static str, &'static str> {
    let (ours, theirs) = (&wanted["spec"], &child.value()["spec"]);
    match (&*resource.group, &*resource.plural) {
        ("", "persistentvolumeclaims" | "persistentvolumes" | "namespaces")
        | ("apiextensions.k8s.io", "customresourcedefinitions") => {
            Err("this kind is never replaced, since its data would go with it")
        }
        ("apps", "statefulsets") if !patch::same(&selector(ours), &selector(theirs)) => {
            Err("it is not replaced, since a new selector would not find its pods; keep the \
                 selector")
        }
        ("apps", "statefulsets") if ours["replicas"].is_null() && theirs["replicas"] != 1 => {
            Err("it is not replaced, since the new one would have one replica; set spec.replicas")
        }
        ("apps", "statefulsets") => Ok("Orphan"),
        _ => Ok("Background"),
    }
}

/// As the server stores it, without empty members.
fn selector(spec: &Value) -> Value {
    let members = patch::members(&spec["selector"]);
    members
        .filter(|(_, value)| **value != json!({}) && **value != json!([]))
        .map(|(key, value)| (key, value.clone()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_replaced_that_would_take_data_or_pods_with_it() {
        let set = |app: &str, replicas: Option<u32>| json!({"spec": {"selector": {"matchLabels": {"app": app}}, "replicas": replicas}});
        let decide = |group, plural, wanted| {
            replacement(&ResourceId::new(group, "v1", plural), &wanted, &set("a", Some(3)).into())
                .ok()
        };
        assert_eq!(decide("apps", "statefulsets", set("a", Some(3))), Some("Orphan"));
        assert_eq!(decide("apps", "deployments", set("b", None)), Some("Background"));
        assert_eq!(decide("apps", "statefulsets", set("b", Some(3))), None);
        assert_eq!(decide("apps", "statefulsets", set("a", None)), None);
        for plural in ["persistentvolumeclaims", "persistentvolumes", "namespaces"] {
            assert_eq!(decide("", plural, json!({})), None);
        }
        assert_eq!(decide("apiextensions.k8s.io", "customresourcedefinitions", json!({})), None);
    }
}
