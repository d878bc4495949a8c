//! Keeps what operators and deployment tools write on a parent out of its children.
//!
//! There are two sorts. *Bookkeeping* is what operators and kubectl store for themselves, such as a
//! parent's record. It changes with each edit, so in a pod template it would restart the pods each
//! time. `apply` takes it out of every desired object.
//!
//! A *tool's mark* says that Argo CD, Flux, Helm or `kubectl apply --prune` manages an object. On a
//! child, it would have that tool prune the child. `user_labels` and `user_annotations` leave these
//! out too, but a handler may set one on purpose.

use serde_json::{Value, json};

use crate::{
    json::patch,
    name::{MARK_ANNOTATION, PARENT_LABEL},
    object::Object,
    stored::mark::Mark,
};

/// A key whose prefix is one of these domains, or is below one, is a tool's mark.
const TOOLS: [&str; 13] = [
    "applyset.kubernetes.io",
    "argocd.argoproj.io",
    "config.k8s.io",
    "config.kubernetes.io",
    "configmanagement.gke.io",
    "configsync.gke.io",
    "fluxcd.io",
    "helm.sh",
    "kapp.k14s.io",
    "kluctl.io",
    "objectset.rio.cattle.io",
    "velero.io",
    "werf.io",
];

/// Whether this label is the one that some operator on this SDK gives its children.
pub fn is_parent_label(key: &str) -> bool {
    key.split_once('/').is_some_and(|(_, name)| name == PARENT_LABEL)
}

/// Whether a label or an annotation is a tool's mark.
pub fn is_tools_mark(key: &str, value: &str) -> bool {
    let Some((prefix, name)) = key.split_once('/') else { return false };
    let is_below = |domain: &&str| {
        prefix.strip_suffix(domain).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
    };
    // Velero's `backup.velero.io` annotations are for pods: they choose volumes and hooks.
    let is_for_pods = prefix.ends_with("backup.velero.io") || prefix.ends_with("restore.velero.io");
    // Any operator's `paused` is meant for the one object that has it.
    (TOOLS.iter().any(is_below) && !is_for_pods)
        || name == "paused"
        || (key == "app.kubernetes.io/managed-by" && value == "Helm")
}

/// Whether an annotation of `object` is bookkeeping.
pub fn is_annotation(object: &Object, key: &str, value: &Value) -> bool {
    let value = value.as_str().unwrap_or_default();
    let is_mark_key = key.split_once('/').is_some_and(|(_, name)| name == MARK_ANNOTATION);
    object.is_tool_annotation(key, value) || (is_mark_key && Mark::parse(value).is_some())
}

/// The keys in a map of annotations that are bookkeeping.
pub fn among(annotations: &Value) -> Vec<String> {
    if patch::members(annotations).all(|(key, _)| !key.contains('/')) {
        return Vec::new();
    }
    // Some of kopf's annotations are known only by the others beside them.
    let object = Object::from(json!({"metadata": {"annotations": annotations}}));
    patch::members(annotations)
        .filter(|(key, value)| is_annotation(&object, key, value))
        .map(|(key, _)| key.clone())
        .collect()
}

/// Whether a member of `labels` or of `annotations`, as `part` says, is of either sort.
pub(super) fn is_any_tools(part: &str, key: &str, value: &Value) -> bool {
    is_tools_mark(key, value.as_str().unwrap_or_default())
        || (part == "annotations" && !among(&json!({key: value})).is_empty())
}

/// Copies to `body` what `live`'s templates have of either sort. Earlier releases passed these on,
/// and taking them out would restart pods, or be refused for a selector.
///
/// It copies to the templates, named by JSON pointer, that `is_unchanged` accepts, and returns
/// those. A label that the workload's own selector has is copied in any case.
pub fn carry(body: &mut Value, live: &Value, is_unchanged: &dyn Fn(&str) -> bool) -> Vec<String> {
    let mut carried = Vec::new();
    if let Some(spec) = body.get_mut("spec") {
        carry_selector(spec, &live["spec"]);
        carry_below(spec, &live["spec"], "/spec", is_unchanged, &mut carried);
    }
    carried
}

fn carry_selector(spec: &mut Value, live: &Value) {
    if !spec["template"].is_object() || !spec["selector"]["matchLabels"].is_object() {
        return;
    }
    let labels = lacking(&spec["selector"]["matchLabels"], &live["selector"]["matchLabels"], &[]);
    if let Some(labels) = labels {
        let template = json!({"metadata": {"labels": labels}});
        patch::merge(spec, &json!({"selector": {"matchLabels": labels}, "template": template}));
    }
}

/// The members of `live` that `desired` lacks, and that are a tool's marks or among `bookkeeping`.
fn lacking(desired: &Value, live: &Value, bookkeeping: &[String]) -> Option<Value> {
    let found: Value = patch::members(live)
        .filter(|(key, _)| desired.get(key).is_none())
        .filter(|(key, value)| {
            bookkeeping.contains(key) || is_tools_mark(key, value.as_str().unwrap_or_default())
        })
        .map(|(key, value)| (key.clone(), value.clone()))
        .collect();
    if found == json!({}) { None } else { Some(found) }
}

/// A template's affinities and spread constraints often select by the template's own labels.
fn carry_match_labels(desired: &mut Value, live: &Value) {
    match desired {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                carry_match_labels(item, &live[index]);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                if key != "matchLabels" {
                    carry_match_labels(member, &live[key]);
                } else if let Some(labels) = lacking(member, &live[key], &[]) {
                    patch::merge(member, &labels);
                }
            }
        }
        _ => {}
    }
}

fn carry_below(
    desired: &mut Value,
    live: &Value,
    pointer: &str,
    is_unchanged: &dyn Fn(&str) -> bool,
    carried: &mut Vec<String>,
) {
    if let Some(metadata) = live.get("metadata")
        && desired.is_object()
    {
        let ours = &desired["metadata"];
        let bookkeeping = among(&metadata["annotations"]);
        let mut found = json!({
            "labels": lacking(&ours["labels"], &metadata["labels"], &[]),
            "annotations": lacking(&ours["annotations"], &metadata["annotations"], &bookkeeping),
        });
        patch::drop_nulls(&mut found);
        if found != json!({}) && is_unchanged(pointer) {
            patch::merge(desired, &patch::under("metadata", found));
            if let Some(spec) = desired.get_mut("spec") {
                carry_match_labels(spec, &live["spec"]);
            }
            carried.push(pointer.into());
        }
    }
    match desired {
        Value::Array(items) => {
            for (index, item) in items.iter_mut().enumerate() {
                let below = format!("{pointer}/{index}");
                carry_below(item, &live[index], &below, is_unchanged, carried);
            }
        }
        Value::Object(members) => {
            for (key, member) in members {
                let below = format!("{pointer}/{}", key.replace('~', "~0").replace('/', "~1"));
                carry_below(member, &live[key], &below, is_unchanged, carried);
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn workload(labels: Value, selected: Value, annotations: Value) -> Value {
        let spread =
            json!({"topologySpreadConstraints": [{"labelSelector": {"matchLabels": labels}}]});
        let metadata = json!({"labels": labels, "annotations": annotations});
        let template = json!({"metadata": metadata, "spec": spread});
        json!({"spec": {"selector": {"matchLabels": selected}, "template": template}})
    }

    #[test]
    fn what_a_live_template_has_stays_until_that_template_changes() {
        let app = json!({"app": "db"});
        let live = workload(
            json!({"app": "db", "helm.sh/chart": "db-1"}),
            app.clone(),
            json!({"team": "a", "op.io/record": "{\"v\":1}", "op.io/paused": "false"}),
        );
        let mut desired = workload(app.clone(), app, json!({"team": "a"}));
        assert_eq!(carry(&mut desired.clone(), &live, &|_| false), [""; 0]);
        assert_eq!(carry(&mut desired, &live, &|_| true), ["/spec/template"]);
        assert_eq!(desired, live);
    }

    #[test]
    fn a_label_that_the_selector_has_stays_for_good() {
        let labels = json!({"app": "db", "applyset.kubernetes.io/part-of": "set"});
        let live = workload(labels.clone(), labels, json!({}));
        let mut desired = workload(json!({"app": "db"}), json!({"app": "db"}), json!({}));
        carry(&mut desired, &live, &|_| false);
        for labels in ["/spec/selector/matchLabels", "/spec/template/metadata/labels"] {
            assert_eq!(desired.pointer(labels), live.pointer(labels));
        }
    }

    #[test]
    fn a_tool_is_known_by_its_whole_domain() {
        for key in ["kustomize.toolkit.fluxcd.io/name", "meta.helm.sh/release-name", "a.io/paused"]
        {
            assert!(is_tools_mark(key, ""), "{key}");
        }
        for key in ["nothelm.sh/chart", "paused", "backup.velero.io/backup-volumes"] {
            assert!(!is_tools_mark(key, ""), "{key}");
        }
    }
}
