//! Says where each of the chart's values goes in the generated objects.
//!
//! Such a place is a [`Slot`]. The object gets a placeholder string there, which `template.rs`
//! replaces with a Helm action once the object has been printed as YAML. The objects are edited as
//! JSON here, because a slot's placeholder is a string even where Kubernetes' type has a number or
//! a map. `values.rs` lists the values.

use serde_json::Value;

use super::{
    template::{RELEASE_NAMESPACE, Slot, Template, WATCHED_NAMESPACE, for_each_watched},
    values::{FROM_VALUE, RESTART_FLAGS},
};
use crate::{
    Error,
    commands::manifests::manifest::{CRD_KIND, Manifest},
};

/// Renders `repository:tag@digest`, and leaves out the tag or the digest if it is empty.
///
/// Helm reads an unquoted tag of digits as a number. From `--set` the number is an `int64`, which
/// keeps its digits. From a values file it is a `float64`, and YAML may have changed the digits: it
/// reads `0123456` as octal, and `12345e2` as 1234500. Such a tag would name another image, so a
/// float is refused. After `--reuse-values`, even a tag that came from `--set` is a float.
const IMAGE: &str = concat!(
    "{{ with .Values.image }}",
    "{{ $tag := toString .tag }}",
    r#"{{ if kindIs "float64" .tag }}"#,
    r#"{{ fail "a tag that was read as a number may name another image: put image.tag in quotes, "#,
    r#"or give it again with --set-string, as is needed after --reuse-values" }}"#,
    "{{ end }}",
    "{{ print .repository",
    r#" ($tag | empty | ternary "" ":") $tag"#,
    r#" (.digest | empty | ternary "" "@") .digest"#,
    " | toJson }}",
    "{{ end }}",
);

/// The Helm template for one object.
pub(super) fn template_of(manifest: &Manifest) -> Result<String, Error> {
    let mut object = manifest.json.clone();
    let mut template = Template::default();
    let namespace = manifest.namespace.as_deref();
    let is_in_watched_namespace = namespace == Some(WATCHED_NAMESPACE);
    match manifest.kind {
        // The CRDs are in `templates/`, because Helm never upgrades what is in `crds/`. They must
        // survive `helm uninstall`, because deleting a CRD deletes all of its objects.
        CRD_KIND => object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into(),
        "Deployment" => add_deployment_slots(&mut object, &mut template),
        "Job" => add_pod_slots(&mut object["spec"]["template"], &mut template),
        // The rollback hook's ServiceAccount already has Helm's hook annotations, and keeps them.
        // So this arm is only for the ServiceAccount of the operator's pods.
        "ServiceAccount" if object["metadata"]["annotations"].is_null() => {
            let slot = Slot::With(".Values.serviceAccountAnnotations");
            object["metadata"]["annotations"] = template.placeholder(slot);
        }
        "ServiceMonitor" => add_labels(&mut object, ".Values.serviceMonitor.labels", &mut template),
        "PrometheusRule" => add_labels(&mut object, ".Values.prometheusRule.labels", &mut template),
        // The operator has a Role in its own namespace, in each watched namespace, and in `default`
        // for Events about cluster-scoped objects. At install time these can turn out to be one
        // namespace, so the three Roles need different names.
        "Role" | "RoleBinding" if namespace != Some(RELEASE_NAMESPACE) => {
            let suffix = if is_in_watched_namespace { "watched" } else { "events" };
            add_suffix_to_role(&mut object, suffix);
        }
        _ => {}
    }
    let text = template.render(object)?;
    Ok(if is_in_watched_namespace { for_each_watched(&text) } else { text })
}

/// Renames a Role, or a RoleBinding together with the Role that it refers to.
fn add_suffix_to_role(object: &mut Value, suffix: &str) {
    for path in ["/metadata/name", "/roleRef/name"] {
        if let Some(Value::String(name)) = object.pointer_mut(path) {
            *name = format!("{name}:{suffix}");
        }
    }
}

/// Merges the labels in a chart's value into the object's own labels. If both have a key, the
/// object's own label wins, so that selectors keep matching.
fn add_labels(object: &mut Value, chart_value: &str, template: &mut Template) {
    let labels = &mut object["metadata"]["labels"];
    // The own labels become a call of Helm's `dict`, as in `dict "key" "value"`.
    let mut own_labels = String::from("dict");
    if let Value::Object(labels) = labels {
        for (key, value) in labels {
            own_labels += &format!(" {key:?} {value}");
        }
    }
    let pipeline = format!("merge ({own_labels}) ({chart_value} | default dict) | toJson");
    *labels = template.placeholder(Slot::Inline(["{{ ", &pipeline, " }}"].concat()));
}

fn add_deployment_slots(deployment: &mut Value, template: &mut Template) {
    let spec = &mut deployment["spec"];
    spec["replicas"] = template.placeholder(Slot::Inline("{{ int .Values.replicaCount }}".into()));
    add_pod_slots(&mut spec["template"], template);
}

fn add_pod_slots(pod: &mut Value, template: &mut Template) {
    add_labels(pod, ".Values.podLabels", template);
    pod["metadata"]["annotations"] = template.placeholder(Slot::With(".Values.podAnnotations"));

    let pod_spec = &mut pod["spec"];
    for (field, chart_value) in [
        ("affinity", ".Values.affinity"),
        ("imagePullSecrets", ".Values.imagePullSecrets"),
        ("nodeSelector", ".Values.nodeSelector"),
        ("priorityClassName", ".Values.priorityClassName"),
        ("tolerations", ".Values.tolerations"),
    ] {
        pod_spec[field] = template.placeholder(Slot::With(chart_value));
    }
    for field in ["runAsGroup", "runAsUser"] {
        pod_spec["securityContext"][field] = template.placeholder(Slot::With(".Values.runAsUser"));
    }
    extend_list(&mut pod_spec["volumes"], ".Values.extraVolumes", template);

    let container = &mut pod_spec["containers"][0];
    container["image"] = template.placeholder(Slot::Inline(IMAGE.into()));
    container["imagePullPolicy"] = template.placeholder(Slot::With(".Values.image.pullPolicy"));
    container["resources"] = template.placeholder(Slot::With(".Values.resources"));
    add_flag_slots(&mut container["args"], template);
    extend_list(&mut container["args"], ".Values.extraArgs", template);
    extend_list(&mut container["env"], ".Values.extraEnv", template);
    extend_list(&mut container["volumeMounts"], ".Values.extraVolumeMounts", template);
}

/// Has the flags of paced restarts take their values from the chart, if the container has them.
fn add_flag_slots(arguments: &mut Value, template: &mut Template) {
    for argument in arguments.as_array_mut().into_iter().flatten() {
        for (name, value) in RESTART_FLAGS {
            if *argument == format!("{name}={FROM_VALUE}") {
                *argument = template.placeholder(Slot::Flag { name, value });
            }
        }
    }
}

/// Appends the items of a chart's value to a list. If the object has no such list of its own, the
/// value becomes the whole list.
fn extend_list(list: &mut Value, chart_value: &'static str, template: &mut Template) {
    match list {
        Value::Array(items) => items.push(template.placeholder(Slot::Each(chart_value))),
        absent => *absent = template.placeholder(Slot::With(chart_value)),
    }
}
