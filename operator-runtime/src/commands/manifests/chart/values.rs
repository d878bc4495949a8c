//! Generates a chart's `values.yaml` and `values.schema.json`.
//!
//! Both files come from one list, so each value has a comment, a default and a schema. With the
//! schema, Helm refuses a misspelt value instead of ignoring it. `slots.rs` says where each value
//! goes in the objects.

use serde_json::{Value, json};

use crate::{
    Error,
    commands::manifests::{Files, Rollout, deployment},
    config::{Config, MOST_RESTARTS_AT_ONCE},
    registry::Registry,
};

/// The flags of paced restarts, each with the value of the chart that sets it.
pub(super) const RESTART_FLAGS: [(&str, &str); 2] =
    [("--restarts-at-once", "restartsAtOnce"), ("--restart-timeout", "restartTimeout")];
/// What such a flag is given in the generated Deployment, so that `slots.rs` finds it there.
pub(super) const FROM_VALUE: &str = "from-the-charts-value";

/// Who chooses the namespaces that the operator watches.
pub(super) enum Scope {
    /// The chart's user, with the value `watchNamespaces`. An empty list means all namespaces.
    Value { default: Vec<String> },
    /// The flags that were given to the command `chart`.
    Fixed,
}

/// One top-level key of `values.yaml`.
struct ChartValue {
    name: &'static str,
    /// The comment above the key.
    comment: &'static str,
    default: Value,
    /// The JSON Schema of the value.
    schema: Value,
}

/// The two files. The defaults install the same objects as `manifests` prints for these flags.
pub(super) fn files(
    config: &Config,
    registry: &Registry,
    rollout: &Rollout,
    scope: &Scope,
) -> Result<Files, Error> {
    let mut values = deployment_values(config, rollout, scope);
    values.extend(pod_values(deployment::health_port(config)?));
    if registry.specs().any(|spec| spec.has_paceable_children()) {
        values.extend(restart_values(rollout));
    }
    values.extend(extra_values());
    values.extend(switches(rollout));
    Ok(Files::from([
        ("values.yaml".into(), values_yaml(&values)),
        ("values.schema.json".into(), format!("{:#}\n", values_schema(values))),
    ]))
}

/// Writes each value below its comment. A map has one line for each key, and anything else is
/// written as JSON on one line.
fn values_yaml(values: &[ChartValue]) -> String {
    let mut text = String::new();
    for ChartValue { name, comment, default, .. } in values {
        text += &format!("\n# {comment}\n{name}:");
        match default {
            Value::Object(fields) if !fields.is_empty() => {
                for (key, field) in fields {
                    text += &format!("\n  {key}: {field}");
                }
            }
            _ => text += &format!(" {default}"),
        }
        text.push('\n');
    }
    text
}

fn values_schema(values: Vec<ChartValue>) -> Value {
    // If this chart is a dependency of another chart, it is also given `global`, and often
    // `enabled`. The schema must not refuse those.
    let mut properties = json!({"global": any_object(), "enabled": boolean()});
    for value in values {
        properties[value.name] = value.schema;
    }
    let required = ["image", "replicaCount", "watchNamespaces", "crds"];
    let mut schema = requiring(&required, object_with_only(properties));
    // The alerts select the series that the ServiceMonitor scrapes, so they cannot work without it.
    schema["if"] = is_enabled("prometheusRule");
    schema["then"] = is_enabled("serviceMonitor");
    schema["$schema"] = "http://json-schema.org/draft-07/schema#".into();
    schema.sort_all_objects();
    schema
}

/// The values that say what runs, and where.
fn deployment_values(config: &Config, rollout: &Rollout, scope: &Scope) -> Vec<ChartValue> {
    let quantities = map_of(json!({"type": ["string", "number"]}));
    vec![
        image(&rollout.image),
        ChartValue {
            name: "imagePullSecrets",
            comment: "As in a pod.",
            default: json!([]),
            schema: list_of(requiring(&["name"], object_with_only(json!({"name": string()})))),
        },
        replica_count(config, rollout),
        watch_namespaces(scope),
        ChartValue {
            name: "resources",
            comment: "As in a container.",
            default: json!(deployment::resources()),
            schema: object_with_only(json!({"requests": quantities, "limits": quantities})),
        },
        ChartValue {
            name: "runAsUser",
            comment: "The pod's user and group. null leaves them to the platform, as OpenShift \
                      demands.",
            default: json!(rollout.run_as_user()),
            schema: json!({"type": ["integer", "null"], "minimum": 1}),
        },
    ]
}

/// The values of [`RESTART_FLAGS`]. They are null unless the command `chart` was given the flag.
fn restart_values(rollout: &Rollout) -> [ChartValue; 2] {
    let [(count_flag, count_name), (timeout_flag, timeout_name)] = RESTART_FLAGS;
    let given = |flag: &str| {
        let prefix = format!("{flag}=");
        rollout.arguments.iter().find_map(|argument| argument.strip_prefix(&prefix))
    };
    [
        ChartValue {
            name: count_name,
            comment: "How many workloads may restart at once unasked. null is the operator's default.",
            default: json!(given(count_flag).and_then(|count| count.parse::<usize>().ok())),
            schema: json!({
                "type": ["integer", "null"],
                "minimum": 1,
                "maximum": MOST_RESTARTS_AT_ONCE,
            }),
        },
        ChartValue {
            name: timeout_name,
            comment: "How long such a restart may stall before it halts the rollout, like \"10m\".",
            default: json!(given(timeout_flag)),
            schema: json!({"type": ["string", "null"], "pattern": "^([0-9]+ ?[a-z]+ ?)+$"}),
        },
    ]
}

fn replica_count(config: &Config, rollout: &Rollout) -> ChartValue {
    let mut value = ChartValue {
        name: "replicaCount",
        comment: "How many pods run.",
        default: json!(rollout.replicas),
        schema: json!({"type": "integer", "minimum": 0}),
    };
    if config.election.is_none() {
        value.comment = "0 or 1: without an election, each pod would handle every object.";
        value.schema["maximum"] = 1.into();
    }
    value
}

fn image(image: &str) -> ChartValue {
    let [repository, tag, digest] = split_image(image);
    let fields = json!({
        "repository": {"type": "string", "minLength": 1},
        // Helm reads `--set image.tag=1234567` as a number.
        "tag": {"type": ["string", "integer"], "minimum": 0},
        "digest": {"type": "string", "pattern": "^([a-z0-9]+:[0-9a-f]+)?$"},
        "pullPolicy": {"enum": ["", "Always", "IfNotPresent", "Never"]},
    });
    ChartValue {
        name: "image",
        comment: "The operator's image. A digest overrides the tag.",
        default: json!({"repository": repository, "tag": tag, "digest": digest, "pullPolicy": ""}),
        schema: requiring(&["repository", "tag", "digest"], object_with_only(fields)),
    }
}

/// Splits `repository:tag@digest` into its three parts. A missing part is empty.
fn split_image(image: &str) -> [&str; 3] {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    match name.rsplit_once(':') {
        // In `host:5000/operator`, the colon starts the registry's port and not a tag.
        Some((repository, tag)) if !tag.contains('/') => [repository, tag, digest],
        _ => [name, "", digest],
    }
}

fn watch_namespaces(scope: &Scope) -> ChartValue {
    let dns_label = json!({"type": "string", "pattern": "^[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?$"});
    let mut value = ChartValue {
        name: "watchNamespaces",
        comment: "The namespaces to watch, which must exist. Empty for all.",
        default: json!([]),
        schema: list_of(dns_label),
    };
    match scope {
        // The chart was made for all namespaces, so the value stays as it is above.
        Scope::Value { default } if default.is_empty() => {}
        // The chart was made for certain namespaces, so an empty list is refused. With an empty
        // list the pod would get no `--namespace`. The operator would then watch any namespaces
        // that are set in its source code, for which the chart has generated no Role.
        Scope::Value { default } => {
            value.comment = "The namespaces to watch, which must exist.";
            value.default = json!(default);
            value.schema["minItems"] = 1.into();
        }
        Scope::Fixed => {
            value.comment = "It must stay empty: the scope was fixed when the chart was made.";
            value.schema["maxItems"] = 0.into();
        }
    }
    value
}

/// The values for the scheduling and the metadata of the pods.
fn pod_values(health_port: u16) -> Vec<ChartValue> {
    let toleration = object_with_only(json!({
        "key": string(),
        "operator": string(),
        "value": string(),
        "effect": string(),
        "tolerationSeconds": {"type": "integer"},
    }));
    let affinity = object_with_only(json!({
        "nodeAffinity": any_object(),
        "podAffinity": any_object(),
        "podAntiAffinity": any_object(),
    }));
    vec![
        ChartValue {
            name: "priorityClassName",
            comment: "As in a pod.",
            default: json!(""),
            schema: string(),
        },
        ChartValue {
            name: "podLabels",
            comment: "More labels for each pod.",
            default: json!({}),
            schema: map_of(string()),
        },
        ChartValue {
            name: "serviceAccountAnnotations",
            comment: "As for a workload identity.",
            default: json!({}),
            schema: map_of(string()),
        },
        ChartValue {
            name: "nodeSelector",
            comment: "As in a pod.",
            default: json!({}),
            schema: map_of(string()),
        },
        ChartValue {
            name: "tolerations",
            comment: "As in a pod.",
            default: json!([]),
            schema: list_of(toleration),
        },
        ChartValue {
            name: "affinity",
            comment: "As in a pod.",
            default: json!({}),
            schema: affinity,
        },
        ChartValue {
            name: "podAnnotations",
            comment: "Annotations of each pod.",
            default: json!(deployment::pod_annotations(health_port).unwrap_or_default()),
            schema: map_of(string()),
        },
    ]
}

/// The lists that are appended to the pod's own lists.
fn extra_values() -> Vec<ChartValue> {
    let variable =
        object_with_only(json!({"name": string(), "value": string(), "valueFrom": any_object()}));
    vec![
        ChartValue {
            name: "extraArgs",
            comment: "More flags. A flag that needs a permission must be given to `chart` instead.",
            default: json!([]),
            schema: list_of(string()),
        },
        ChartValue {
            name: "extraEnv",
            comment: "More variables, as in a container.",
            default: json!([]),
            schema: list_of(requiring(&["name"], variable)),
        },
        ChartValue {
            name: "extraVolumes",
            comment: "More volumes, as in a pod.",
            default: json!([]),
            schema: list_of(requiring(&["name"], any_object())),
        },
        ChartValue {
            name: "extraVolumeMounts",
            comment: "Their mounts, as in a container.",
            default: json!([]),
            schema: list_of(requiring(&["name", "mountPath"], any_object())),
        },
    ]
}

/// The values that switch groups of objects on and off.
fn switches(rollout: &Rollout) -> Vec<ChartValue> {
    let mut switches = vec![ChartValue {
        name: "crds",
        comment: "The CRDs, and their viewer and editor roles. Only one release in a cluster can \
                  have them.",
        default: json!({"enabled": true}),
        schema: requiring(&["enabled"], object_with_only(json!({"enabled": boolean()}))),
    }];
    if cfg!(feature = "metrics") {
        let fields = json!({"enabled": boolean(), "labels": map_of(string())});
        let schema = requiring(&["enabled"], object_with_only(fields));
        switches.push(ChartValue {
            name: "serviceMonitor",
            comment: "For the Prometheus Operator, with the labels that it selects.",
            default: json!({"enabled": rollout.service_monitor, "labels": {}}),
            schema: schema.clone(),
        });
        switches.push(ChartValue {
            name: "prometheusRule",
            comment: "The alerts. They need the ServiceMonitor.",
            default: json!({"enabled": rollout.prometheus_rule, "labels": {}}),
            schema,
        });
    }
    switches
}

// The functions below each build a piece of JSON Schema.

fn string() -> Value {
    json!({"type": "string"})
}

fn boolean() -> Value {
    json!({"type": "boolean"})
}

fn any_object() -> Value {
    json!({"type": "object"})
}

/// An object that may have these properties, and no others.
fn object_with_only(properties: Value) -> Value {
    json!({"type": "object", "additionalProperties": false, "properties": properties})
}

fn map_of(value: Value) -> Value {
    json!({"type": "object", "additionalProperties": value})
}

fn list_of(item: Value) -> Value {
    json!({"type": "array", "items": item})
}

fn requiring(properties: &[&str], mut object: Value) -> Value {
    object["required"] = json!(properties);
    object
}

/// Matches the values in which `section.enabled` is true.
fn is_enabled(section: &str) -> Value {
    json!({
        "required": [section],
        "properties": {section: {"properties": {"enabled": {"const": true}}}},
    })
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
