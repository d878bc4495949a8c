//! A chart's values and their schema, from one table.

use serde_json::{Value, json};

use crate::commands::manifests::Rollout;

/// An object with no other members than these.
fn closed(properties: Value) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn list(item: Value) -> Value {
    json!({"type": "array", "items": item})
}

fn requiring(members: &[&str], mut schema: Value) -> Value {
    schema["required"] = json!(members);
    schema
}

/// The repository, the tag and the digest. A colon before the last slash is a registry's port.
fn split_image(image: &str) -> [&str; 3] {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let (repository, tag) =
        name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, ""));
    [repository, tag, digest]
}

/// Each value's name, meaning, default and schema.
fn table(
    rollout: &Rollout,
    deployment: &Value,
    namespaces: Option<&[String]>,
) -> Vec<(&'static str, &'static str, Value, Value)> {
    let pod = &deployment["spec"]["template"];
    let [text, switch, any] = ["string", "boolean", "object"].map(|kind| json!({"type": kind}));
    let texts = json!({"type": "object", "additionalProperties": text});
    let quantities =
        json!({"type": "object", "additionalProperties": {"type": ["string", "number"]}});
    let [repository, tag, digest] = split_image(&rollout.image);
    let image = closed(json!({
        "repository": {"type": "string", "minLength": 1}, "tag": text,
        "digest": {"type": "string", "pattern": "^([a-z0-9]+:[0-9a-f]+)?$"},
        "pullPolicy": {"enum": ["", "Always", "IfNotPresent", "Never"]},
    }));
    let mut watched =
        list(json!({"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"}));
    let scope = match namespaces {
        Some([]) => "The namespaces to watch, which must exist. Empty for all.",
        Some(_) => {
            // With none, the program's own would apply, and no role would be for those.
            watched["minItems"] = 1.into();
            "The namespaces to watch, which must exist."
        }
        None => {
            watched["maxItems"] = 0.into();
            "It must stay empty: the scope was fixed when the chart was made."
        }
    };
    let toleration = json!({"key": text, "operator": text, "value": text, "effect": text, "tolerationSeconds": {"type": "integer"}});
    let monitoring = |is_on: bool| {
        (
            json!({"enabled": is_on, "labels": {}}),
            requiring(&["enabled"], closed(json!({"enabled": switch, "labels": texts}))),
        )
    };
    let (monitor, rule) =
        (monitoring(rollout.service_monitor), monitoring(rollout.prometheus_rule));
    let or = |value: &Value, empty: Value| if value.is_null() { empty } else { value.clone() };
    let mut table = vec![
        (
            "image",
            "The operator's image. A digest overrides the tag.",
            json!({"repository": repository, "tag": tag, "digest": digest, "pullPolicy": ""}),
            requiring(&["repository", "tag", "digest"], image),
        ),
        (
            "imagePullSecrets",
            "As in a pod.",
            json!([]),
            list(requiring(&["name"], closed(json!({"name": text})))),
        ),
        (
            "replicaCount",
            "How many pods run.",
            json!(rollout.replicas),
            json!({"type": "integer", "minimum": 0}),
        ),
        ("watchNamespaces", scope, json!(namespaces.unwrap_or_default()), watched),
        (
            "resources",
            "As in a container.",
            pod["spec"]["containers"][0]["resources"].clone(),
            closed(json!({"requests": quantities, "limits": quantities})),
        ),
        (
            "runAsUser",
            "The pod's user and group. null leaves them to the platform, as OpenShift demands.",
            pod["spec"]["securityContext"]["runAsUser"].clone(),
            json!({"type": ["integer", "null"], "minimum": 1}),
        ),
        ("priorityClassName", "As in a pod.", json!(""), text.clone()),
        ("podLabels", "More labels for each pod.", json!({}), texts.clone()),
        ("serviceAccountAnnotations", "As for a workload identity.", json!({}), texts.clone()),
        ("nodeSelector", "As in a pod.", json!({}), texts.clone()),
        ("tolerations", "As in a pod.", json!([]), list(closed(toleration))),
        (
            "affinity",
            "As in a pod.",
            json!({}),
            closed(json!({"nodeAffinity": any, "podAffinity": any, "podAntiAffinity": any})),
        ),
        (
            "podAnnotations",
            "Annotations of each pod.",
            or(&pod["metadata"]["annotations"], json!({})),
            texts.clone(),
        ),
        (
            "extraArgs",
            "More flags. A flag that needs a permission must be given to `chart` instead.",
            json!([]),
            list(text.clone()),
        ),
        (
            "extraEnv",
            "More variables, as in a container.",
            json!([]),
            list(requiring(
                &["name"],
                closed(json!({"name": text, "value": text, "valueFrom": any})),
            )),
        ),
        (
            "extraVolumes",
            "More volumes, as in a pod.",
            json!([]),
            list(requiring(&["name"], any.clone())),
        ),
        (
            "extraVolumeMounts",
            "Their mounts, as in a container.",
            json!([]),
            list(requiring(&["name", "mountPath"], any.clone())),
        ),
        (
            "crds",
            "The CRDs, and their viewer and editor roles. Only one release in a cluster can have \
             them.",
            json!({"enabled": true}),
            requiring(&["enabled"], closed(json!({"enabled": switch}))),
        ),
    ];
    if cfg!(feature = "metrics") {
        table.push((
            "serviceMonitor",
            "For the Prometheus Operator, with the labels that it selects.",
            monitor.0,
            monitor.1,
        ));
        table.push(("prometheusRule", "The alerts. They need the ServiceMonitor.", rule.0, rule.1));
    }
    table
}

/// `namespaces` is `None` if the chart's scope is fixed.
pub(super) fn files(
    rollout: &Rollout,
    deployment: &Value,
    namespaces: Option<&[String]>,
) -> [(String, String); 2] {
    // A chart that is another's dependency gets these too.
    let (mut values, mut properties) =
        (String::new(), json!({"global": {"type": "object"}, "enabled": {"type": "boolean"}}));
    for (name, meaning, default, schema) in table(rollout, deployment, namespaces) {
        values += &format!("\n# {meaning}\n{name}:");
        match default.as_object().filter(|members| !members.is_empty()) {
            Some(members) => {
                values.extend(members.iter().map(|(key, value)| format!("\n  {key}: {value}")))
            }
            None => values += &format!(" {default}"),
        }
        values.push('\n');
        properties[name] = schema;
    }
    let mut schema =
        requiring(&["image", "replicaCount", "watchNamespaces", "crds"], closed(properties));
    let is_on = |section: &str| json!({"required": [section], "properties": {section: {"properties": {"enabled": {"const": true}}}}});
    (schema["if"], schema["then"]) = (is_on("prometheusRule"), is_on("serviceMonitor"));
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema.sort_all_objects();
    [("values.yaml".into(), values), ("values.schema.json".into(), format!("{schema:#}\n"))]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_image_is_split_where_a_runtime_splits_it() {
        assert_eq!(split_image("op"), ["op", "", ""]);
        assert_eq!(split_image("host:5000/op"), ["host:5000/op", "", ""]);
        assert_eq!(split_image("host:5000/op:1@sha256:ab"), ["host:5000/op", "1", "sha256:ab"]);
    }
}
