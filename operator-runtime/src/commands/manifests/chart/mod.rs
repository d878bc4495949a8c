//! A Helm chart, made of the same objects as `manifests`.

mod template;
mod values;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use self::template::{EACH_WATCHED, MARK, RELEASE, Slot, Template, WATCHED};
use super::{
    Files, Installation, Rollout,
    installation::{Purpose, file_name},
    yaml,
};
use crate::{Error, config::Config, registry::Registry};

/// The chart's files, and the warnings about its permissions.
pub(crate) fn files(
    mut config: Config,
    registry: &Registry,
    given: &Rollout,
    version: &str,
) -> Result<(Files, Vec<String>), Error> {
    let as_given: String =
        Installation::new(&config, registry, given)?.objects().map(Value::to_string).collect();
    if let Some(word) = [RELEASE, WATCHED, MARK].into_iter().find(|word| as_given.contains(word)) {
        return Err(Error::Setup(format!(
            "a description, a name or a flag has {word:?}, which `chart` reserves; reword it"
        )));
    }
    let has_metrics = cfg!(feature = "metrics");
    let mut rollout =
        Rollout { service_monitor: has_metrics, prometheus_rule: has_metrics, ..given.clone() };
    config.own_namespace = Some(RELEASE.into());
    rollout.arguments.retain(|argument| !argument.starts_with("--own-namespace="));
    rollout.arguments.push(format!("--own-namespace={RELEASE}"));
    // A list of names cannot stand in for a pattern, or beside -A.
    let is_fixed = config.namespaces.has_patterns()
        || rollout.arguments.iter().any(|it| it == "--all-namespaces");
    let mut names = None;
    if !is_fixed {
        names = Some(std::mem::take(&mut config.namespaces.names));
        rollout.arguments.retain(|argument| !argument.starts_with("--namespace="));
        rollout.arguments.push(format!("--namespace={WATCHED}"));
    }
    let for_all = Installation::new(&config, registry, &rollout)?;
    if !is_fixed {
        config.namespaces.names = vec![WATCHED.into()];
    }
    let for_some = Installation::new(&config, registry, &rollout)?;

    let mut templates = BTreeMap::<String, (Purpose, [String; 2])>::new();
    for (index, installation) in [&for_all, &for_some].into_iter().enumerate() {
        for (purpose, object) in &installation.objects {
            let (_, texts) =
                templates.entry(file_name(object)).or_insert((*purpose, Default::default()));
            texts[index] = template(object.clone())?;
        }
    }
    let mut files: Files = templates
        .into_iter()
        .map(|(name, (purpose, texts))| (format!("templates/{name}"), choice(purpose, texts)))
        .collect();
    let chart = json!({
        "apiVersion": "v2", "name": registry.name.dashed(), "version": version, "appVersion": version,
        "description": format!("The operator {}", registry.name.as_str()),
    });
    files.insert("Chart.yaml".into(), yaml(&chart)?);
    let deployment = for_all.objects().last().unwrap_or(&Value::Null);
    files.extend(values::files(given, deployment, names.as_deref()));
    Ok((files, for_some.warnings))
}

/// One file for an object as it is with all namespaces and with some.
fn choice(purpose: Purpose, [for_all, for_some]: [String; 2]) -> String {
    let text = match (&*for_all, &*for_some) {
        _ if for_all == for_some => for_all,
        ("", some) => format!("{{{{- if .Values.watchNamespaces }}}}\n{some}{{{{- end }}}}\n"),
        (all, "") => format!("{{{{- if not .Values.watchNamespaces }}}}\n{all}{{{{- end }}}}\n"),
        (all, some) => {
            format!(
                "{{{{- if .Values.watchNamespaces }}}}\n{some}{{{{- else }}}}\n{all}{{{{- end \
                 }}}}\n"
            )
        }
    };
    let switch = match purpose {
        Purpose::Crds => "crds",
        Purpose::ServiceMonitor => "serviceMonitor",
        Purpose::PrometheusRule => "prometheusRule",
        Purpose::Operator => return text,
    };
    format!("{{{{- if .Values.{switch}.enabled }}}}\n{text}{{{{- end }}}}\n")
}

fn template(mut object: Value) -> Result<String, Error> {
    let (mut template, namespace) = (Template::default(), object["metadata"]["namespace"].clone());
    match object["kind"].as_str().unwrap_or_default() {
        // In `templates/`, since Helm never upgrades `crds/`. Deleting a CRD would delete all its
        // objects.
        "CustomResourceDefinition" => {
            object["metadata"]["annotations"]["helm.sh/resource-policy"] = "keep".into()
        }
        "Deployment" => add_values(&mut object, &mut template),
        "ServiceAccount" => {
            object["metadata"]["annotations"] =
                template.slot(Slot::With(".Values.serviceAccountAnnotations"));
        }
        "ServiceMonitor" => add_labels(&mut object, "serviceMonitor.labels", &mut template),
        "PrometheusRule" => add_labels(&mut object, "prometheusRule.labels", &mut template),
        // The release's own namespace may be `default` or a watched one, so these need other names.
        "Role" | "RoleBinding" if namespace != RELEASE => {
            let suffix = if namespace == WATCHED { "watched" } else { "events" };
            for path in ["/metadata/name", "/roleRef/name"] {
                if let Some(Value::String(name)) = object.pointer_mut(path) {
                    *name = format!("{name}:{suffix}");
                }
            }
        }
        _ => {}
    }
    let text = template.render(object)?;
    Ok(if namespace == WATCHED { format!("{EACH_WATCHED}\n{text}{{{{- end }}}}\n") } else { text })
}

/// Adds the labels in a value to the object's own, which win.
fn add_labels(object: &mut Value, value: &str, template: &mut Template) {
    let labels = &mut object["metadata"]["labels"];
    let own: String = labels
        .as_object()
        .into_iter()
        .flatten()
        .map(|(key, value)| format!(" {key:?} {value}"))
        .collect();
    *labels = template.slot(Slot::Inline(format!(
        "{{{{ merge (dict{own}) (.Values.{value} | default dict) | toJson }}}}"
    )));
}

fn add_values(deployment: &mut Value, template: &mut Template) {
    const IMAGE: &str = r#"{{ with .Values.image }}{{ print .repository (.tag | empty | ternary "" ":") .tag (.digest | empty | ternary "" "@") .digest | toJson }}{{ end }}"#;
    const CONTAINER: &str = "/spec/template/spec/containers/0";
    const POD: &str = "/spec/template/spec";
    add_labels(&mut deployment["spec"]["template"], "podLabels", template);
    let user = || Slot::With(".Values.runAsUser");
    for (parent, key, slot) in [
        ("/spec", "replicas", Slot::Inline("{{ int .Values.replicaCount }}".into())),
        ("/spec/template/metadata", "annotations", Slot::With(".Values.podAnnotations")),
        (POD, "affinity", Slot::With(".Values.affinity")),
        (POD, "imagePullSecrets", Slot::With(".Values.imagePullSecrets")),
        (POD, "nodeSelector", Slot::With(".Values.nodeSelector")),
        (POD, "priorityClassName", Slot::With(".Values.priorityClassName")),
        (POD, "tolerations", Slot::With(".Values.tolerations")),
        (POD, "volumes", Slot::Each(".Values.extraVolumes")),
        ("/spec/template/spec/securityContext", "runAsGroup", user()),
        ("/spec/template/spec/securityContext", "runAsUser", user()),
        (CONTAINER, "args", Slot::Each(".Values.extraArgs")),
        (CONTAINER, "env", Slot::Each(".Values.extraEnv")),
        (CONTAINER, "image", Slot::Inline(IMAGE.into())),
        (CONTAINER, "imagePullPolicy", Slot::With(".Values.image.pullPolicy")),
        (CONTAINER, "resources", Slot::With(".Values.resources")),
        (CONTAINER, "volumeMounts", Slot::Each(".Values.extraVolumeMounts")),
    ] {
        let Some(parent) = deployment.pointer_mut(parent) else { continue };
        match (&mut parent[key], slot) {
            (Value::Array(items), slot @ Slot::Each(_)) => items.push(template.slot(slot)),
            (member, Slot::Each(pipeline)) => *member = template.slot(Slot::With(pipeline)),
            (member, slot) => *member = template.slot(slot),
        }
    }
}
