//! Turns the dry runs of one object's pass into findings.

use std::collections::BTreeMap;

use operator_core::{
    children::Mark,
    dry_run::{Target, changes, has_pod_restart, set_changes, without_bookkeeping},
    object::Object,
    redact::{Scrubber, Secrecy},
    resource::ResourceId,
};
use serde_json::Value;

use super::findings::{About, Action, Change, Findings};
use crate::{
    client::{DryWrite, Effect, Trace},
    cluster::Cluster,
};

pub(super) struct Differ<'a> {
    pub(super) cluster: &'a Cluster,
    pub(super) scrubber: Scrubber,
}

fn resource_of(target: &Target) -> String {
    target.subresource.iter().fold(target.id.to_string(), |resource, name| format!("{resource}/{name}"))
}

fn label_of(target: &Target) -> String {
    let name = target.name.as_deref().unwrap_or("*");
    target.namespace.iter().fold(name.into(), |name, namespace| format!("{namespace}/{name}"))
}

impl Differ<'_> {
    pub(super) fn secrecy(&self, id: &ResourceId) -> Secrecy {
        self.cluster
            .resource(id)
            .map_or_else(|| Secrecy::new(id, []), |resource| resource.rules.secrecy.clone())
    }

    /// `None` if nothing changes but what the server and the operator write for themselves.
    pub(super) fn update(&self, id: &ResourceId, before: Value, after: Value) -> Option<Change> {
        let restarts_pods = has_pod_restart(id, &before, &after);
        let [before, after] = [before, after].map(|state| without_bookkeeping(state, &self.cluster.name));
        let fields = changes(&before, &after, &self.secrecy(id), &self.scrubber);
        let resource = id.to_string();
        (!fields.is_empty()).then_some(Change {
            action: Action::Change,
            resource,
            restarts_pods,
            fields,
            more_fields: 0,
        })
    }

    fn change(&self, DryWrite { target, effect }: DryWrite) -> Option<Change> {
        let (id, resource) = (&target.id, resource_of(&target));
        let is_pod = id.group.is_empty() && id.plural == "pods";
        let plain = |state| without_bookkeeping(state, &self.cluster.name);
        let (action, restarts_pods, fields) = match effect {
            Effect::Update { before, after } => {
                let marks =
                    |state: &Value| state["metadata"]["annotations"][self.cluster.name.mark()].clone();
                let is_marked_anew = marks(&before) != marks(&after);
                match self.update(id, before, after) {
                    Some(change) => return Some(Change { resource, ..change }),
                    None if is_marked_anew => (Action::Change, false, vec![self.marks()]),
                    None => return None,
                }
            }
            Effect::Create(after) => {
                let mut after = plain(after);
                after.as_object_mut()?.retain(|key, _| !["apiVersion", "kind", "status"].contains(&&**key));
                (Action::Create, false, changes(&Value::Null, &after, &self.secrecy(id), &self.scrubber))
            }
            Effect::Replace { before, after } => {
                let fields = set_changes(&plain(before), &plain(after), &self.secrecy(id), &self.scrubber);
                let has_new_pods = fields.iter().any(|field| field.path.starts_with("spec.template."));
                // A StatefulSet is replaced under its pods, which go on running.
                let keeps_pods = id.plural == "statefulsets" && !has_new_pods;
                (Action::Replace, is_pod || (id.group == "apps" && !keeps_pods), fields)
            }
            Effect::Delete(_) => (Action::Delete, is_pod, Vec::new()),
            Effect::Other(method) => {
                let removes =
                    method == http::Method::DELETE || target.subresource.as_deref() == Some("eviction");
                (if removes { Action::Delete } else { Action::Change }, is_pod && removes, Vec::new())
            }
        };
        Some(Change { action, resource, restarts_pods, fields, more_fields: 0 })
    }

    fn marks(&self) -> operator_core::dry_run::FieldChange {
        let path = format!("metadata.annotations[{:?}]", self.cluster.name.mark());
        operator_core::dry_run::FieldChange { path, old: None, new: Some("(the operator's own mark)".into()) }
    }

    pub(super) fn note(&mut self, trace: Trace, about: &About<'_>, findings: &mut Findings) {
        for write in &trace.writes {
            let states = match &write.effect {
                Effect::Create(state) | Effect::Delete(state) => vec![state],
                Effect::Update { before, after } | Effect::Replace { before, after } => vec![before, after],
                Effect::Other(_) => Vec::new(),
            };
            let secrecy = self.secrecy(&write.target.id);
            states.into_iter().for_each(|state| self.scrubber.remember(secrecy.values_in(state)));
        }
        let (mut by_target, mut unnamed) = (BTreeMap::<Target, Change>::new(), Vec::new());
        for write in trace.writes {
            let target = write.target.clone();
            let what = format!("{} {}", resource_of(&target), label_of(&target));
            if let Effect::Create(child) = &write.effect
                && Mark::on(&Object::from(child.clone()), &self.cluster.name).is_some_and(|mark| mark.ensured)
            {
                findings.cannot_predict(about, format!("the content of {what}, which `ensure` makes anew"));
            }
            let Some(change) = self.change(write) else { continue };
            if target.name.is_none() {
                unnamed.push((target, change));
                continue;
            }
            let is_replaced = change.action == Action::Replace;
            if by_target.insert(target, change).is_some() && !is_replaced {
                findings.cannot_predict(
                    about,
                    format!("{what} is written twice, and only the last write is shown"),
                );
            }
        }
        for (target, change) in by_target.into_iter().chain(unnamed) {
            findings.change(&About { label: label_of(&target), own: about.own.clone() }, change);
        }
        for target in trace.varying {
            let what = format!("{} {}", resource_of(&target), label_of(&target));
            findings.cannot_predict(about, format!("some values of {what}, which differ from call to call"));
        }
        for request in trace.refused {
            findings.cannot_predict(about, self.scrubber.scrub(&request));
        }
    }
}
