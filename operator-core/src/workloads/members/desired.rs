//! Turns the StatefulSet that a handler wants into the one that is safe to apply now.
//!
//! The controller would restart pods and drop replicas by itself, with no regard for the data in
//! them. So the applied set has `OnDelete`, and never fewer replicas than the live set.

use serde_json::{Value, json};

use super::{ordinal_in_name, ordinals, volumes};
use crate::{
    children::{bookkeeping, controller, replacement},
    json::patch,
    object::Object,
};

/// What the set had before this apply.
pub enum Before<'a> {
    /// The set exists.
    Live(&'a Value),
    /// The set is missing.
    Missing {
        /// The result of [`carried`] for a set that is being replaced, or else null.
        carried: &'a Value,
        /// The pods that the desired set selects.
        pods: &'a [Object],
    },
}

/// The set to apply, or why `desired` cannot be reached safely.
pub fn to_apply(desired: &Value, before: &Before<'_>) -> Result<Value, String> {
    if !desired["spec"].is_object() {
        return Err("it has no spec".into());
    }
    let earlier = match before {
        Before::Live(live) => live,
        Before::Missing { carried, .. } => carried,
    };
    if !earlier.is_null() {
        check_identity(desired, earlier)?;
    }
    let mut set = desired.clone();
    let spec = &mut set["spec"];
    spec["updateStrategy"] = json!({"type": "OnDelete"});
    // The policy is immutable. With `Parallel`, a member that is down holds up no other's return.
    let policies =
        [&earlier["spec"]["podManagementPolicy"], &desired["spec"]["podManagementPolicy"]];
    spec["podManagementPolicy"] =
        policies.into_iter().find_map(Value::as_str).unwrap_or("Parallel").into();

    let mut present = earlier["spec"]["replicas"].as_u64().unwrap_or(0);
    if let Before::Missing { pods, .. } = before
        && earlier["spec"]["replicas"].is_null()
    {
        check_claims_of_orphans(desired, pods)?;
        present = replicas_for(desired, pods);
    }
    volumes::keep_sizes(spec, &earlier["spec"]);
    match spec["replicas"].as_i64() {
        Some(wanted) if wanted < 0 => return Err("spec.replicas is negative".into()),
        Some(wanted) => spec["replicas"] = present.max(wanted.unsigned_abs()).into(),
        // Something else scales the set. A new set would get one replica.
        None if matches!(before, Before::Missing { .. }) && present > 1 => {
            spec["replicas"] = present.into();
        }
        None => {}
    }
    Ok(set)
}

/// What a later run has to know of `set`, which is about to replace the live set, in case this run ends
/// between the deletion and the creation. It waits in the parent's record.
pub fn carried(set: &Value) -> Value {
    let spec = &set["spec"];
    let mut templates = Vec::new();
    for template in patch::items(&spec["volumeClaimTemplates"]) {
        templates.push(json!({
            "metadata": {"name": template["metadata"]["name"]},
            "spec": {"resources": template["spec"]["resources"]},
        }));
    }
    let mut carried = json!({"spec": {
        "ordinals": spec["ordinals"],
        "podManagementPolicy": spec["podManagementPolicy"],
        "replicas": spec["replicas"],
        "selector": spec["selector"],
        "serviceName": spec["serviceName"],
        "volumeClaimTemplates": (!templates.is_empty()).then_some(templates),
    }});
    patch::drop_nulls(&mut carried);
    carried
}

/// Refuses a change of what makes a pod a member, or gives a member its name or its volumes.
fn check_identity(desired: &Value, earlier: &Value) -> Result<(), String> {
    // A note that `Children` has left has none of these fields.
    if earlier["spec"]["serviceName"].is_null() && earlier["spec"]["podManagementPolicy"].is_null()
    {
        return Ok(());
    }
    let mut desired = desired.clone();
    // An earlier release may have let a tool's label into the selector, where it stays.
    bookkeeping::carry(&mut desired, earlier, &|_| false);
    let new = &desired["spec"];
    let old = &earlier["spec"];
    let service = |spec: &Value| spec["serviceName"].as_str().unwrap_or_default().to_owned();

    let (field, harm) = if !patch::same(&replacement::selector(new), &replacement::selector(old)) {
        ("spec.selector", "the set would not find its pods")
    } else if replacement::claim_names(new) != replacement::claim_names(old) {
        ("the names in spec.volumeClaimTemplates", "members would come back empty, or not at all")
    } else if service(new) != service(old) {
        ("spec.serviceName", "members would get other DNS names as they restart")
    } else if ordinals(new).start != ordinals(old).start {
        ("spec.ordinals.start", "members would be removed without being drained")
    } else {
        return Ok(());
    };
    Err(format!(
        "{field} cannot change, since {harm}; change it back, or make a set of another name"
    ))
}

/// Once somebody has deleted a set and left its pods, only they show which claim templates it had.
fn check_claims_of_orphans(desired: &Value, pods: &[Object]) -> Result<(), String> {
    let set_name = desired["metadata"]["name"].as_str().unwrap_or_default();
    let orphans = pods.iter().filter(|pod| controller(pod).is_none() && !pod.is_deleting());
    for pod in orphans.filter(|pod| ordinal_in_name(set_name, pod.name()).is_some()) {
        let templates = volumes::templates_behind(pod);
        if templates != replacement::claim_names(&desired["spec"]) {
            return Err(format!(
                "the names in spec.volumeClaimTemplates must be {templates:?}, which the running pod \
                 {} has; change them back, or make a set of another name",
                pod.name()
            ));
        }
    }
    Ok(())
}

/// How many replicas it takes to keep each of the pods that have outlived their set.
fn replicas_for(desired: &Value, pods: &[Object]) -> u64 {
    let set_name = desired["metadata"]["name"].as_str().unwrap_or_default();
    let staying = pods.iter().filter(|pod| match controller(pod) {
        // An orphan may be terminating only because it restarts.
        None => true,
        Some(owner) => {
            owner["kind"] == "StatefulSet" && owner["name"] == set_name && !pod.is_deleting()
        }
    });
    let highest = staying.filter_map(|pod| ordinal_in_name(set_name, pod.name())).max();
    let end = highest.map_or(0, |highest| highest.saturating_add(1));
    end.saturating_sub(ordinals(&desired["spec"]).start)
}
