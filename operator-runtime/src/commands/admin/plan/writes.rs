//! Turns the dry runs of one object's pass into findings.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::{
    client::{DryWrite, Effect, Trace},
    object::Object,
    plan::{FieldChange, Target, changes, has_pod_restart, set_changes, without_bookkeeping},
    redact::{Scrubber, Secrecy},
    resource::ResourceId,
    stored::mark::Mark,
    syntax::path::FieldPath,
};
use serde_json::Value;

use super::findings::{About, Action, Change, Findings};
use crate::cluster::Cluster;

pub(super) struct Differ<'a> {
    cluster: &'a Cluster,
    pub(super) scrubber: Scrubber,
    hides_values: bool,
}

fn resource_of(target: &Target) -> String {
    target
        .subresource
        .iter()
        .fold(target.id.to_string(), |resource, name| format!("{resource}/{name}"))
}

fn label_of(target: &Target) -> String {
    let name = target.name.as_deref().unwrap_or("*");
    target.namespace.iter().fold(name.into(), |name, namespace| format!("{namespace}/{name}"))
}

impl<'a> Differ<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, scrubber: Scrubber::default(), hides_values: false }
    }

    /// Which values a diff leaves out.
    fn hidden(&self, id: &ResourceId) -> Secrecy {
        if self.hides_values { Secrecy::new(id, [FieldPath::default()]) } else { self.secrecy(id) }
    }

    fn secrecy(&self, id: &ResourceId) -> Secrecy {
        self.cluster
            .resource(id)
            .map_or_else(|| Secrecy::new(id, []), |resource| resource.rules.secrecy.clone())
    }

    /// `None` if nothing changes but what the server and the operator write for themselves.
    pub(super) fn update(&self, id: &ResourceId, before: Value, after: Value) -> Option<Change> {
        let restarts_pods = has_pod_restart(id, &before, &after);
        let [before, after] =
            [before, after].map(|state| without_bookkeeping(state, &self.cluster.name));
        let fields = changes(&before, &after, &self.hidden(id), &self.scrubber);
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
                let marks = |state: &Value| {
                    state["metadata"]["annotations"][self.cluster.name.mark()].clone()
                };
                let is_marked_anew = marks(&before) != marks(&after);
                match self.update(id, before, after) {
                    Some(change) => return Some(Change { resource, ..change }),
                    None if is_marked_anew => (Action::Change, false, vec![self.marks()]),
                    None => return None,
                }
            }
            Effect::Create(after) => {
                let mut after = plain(after);
                after
                    .as_object_mut()?
                    .retain(|key, _| !["apiVersion", "kind", "status"].contains(&&**key));
                (
                    Action::Create,
                    false,
                    changes(&Value::Null, &after, &self.hidden(id), &self.scrubber),
                )
            }
            Effect::Replace { before, after } => {
                let fields =
                    set_changes(&plain(before), &plain(after), &self.hidden(id), &self.scrubber);
                let has_new_pods =
                    fields.iter().any(|field| field.path.starts_with("spec.template."));
                // A StatefulSet is replaced under its pods, which go on running.
                let keeps_pods = id.plural == "statefulsets" && !has_new_pods;
                (Action::Replace, is_pod || (id.group == "apps" && !keeps_pods), fields)
            }
            Effect::Delete(_) => (Action::Delete, is_pod, Vec::new()),
            Effect::Other(method) => {
                let removes = method == http::Method::DELETE
                    || target.subresource.as_deref() == Some("eviction");
                (
                    if removes { Action::Delete } else { Action::Change },
                    is_pod && removes,
                    Vec::new(),
                )
            }
        };
        Some(Change { action, resource, restarts_pods, fields, more_fields: 0 })
    }

    fn marks(&self) -> FieldChange {
        let path = format!("metadata.annotations[{:?}]", self.cluster.name.mark());
        FieldChange { path, old: None, new: Some("(the operator's own mark)".into()) }
    }

    fn learn_secrets(&mut self, trace: &mut Trace) {
        self.hides_values = trace.hides_values;
        self.scrubber.extend(std::mem::take(&mut trace.scrubber));
        for write in &trace.writes {
            let states = match &write.effect {
                Effect::Create(state) | Effect::Delete(state) => vec![state],
                Effect::Update { before, after } | Effect::Replace { before, after } => {
                    vec![before, after]
                }
                Effect::Other(_) => Vec::new(),
            };
            let secrecy = self.secrecy(&write.target.id);
            states.into_iter().for_each(|state| self.scrubber.extend(secrecy.values_in(state)));
        }
    }

    /// What the dry run of `write` leaves open.
    fn open_question(&self, write: &DryWrite) -> Option<String> {
        let mark = |state: &Value| Mark::on(&Object::from(state.clone()), &self.cluster.name);
        let what = describe(&write.target);
        match &write.effect {
            Effect::Create(child) if mark(child).is_some_and(|mark| mark.ensured) => {
                Some(format!("the content of {what}, which `ensure` makes anew"))
            }
            Effect::Update { before, after } if mark(before).is_none() && mark(after).is_some() => {
                Some(format!("what handlers do with {what} once it is adopted, such as prune it"))
            }
            Effect::Replace { .. } if write.target.id.plural == "statefulsets" => Some(format!(
                "whether the new {what} drops a field of its pod template, which restarts its pods"
            )),
            _ => None,
        }
    }

    pub(super) fn note(&mut self, mut trace: Trace, about: &About<'_>, findings: &mut Findings) {
        self.learn_secrets(&mut trace);
        let (mut by_target, mut unnamed) = (BTreeMap::<Target, Change>::new(), Vec::new());
        let (mut written, mut open) = (BTreeSet::new(), trace.unpredicted);
        for write in trace.writes {
            let target = write.target.clone();
            open.extend(self.open_question(&write));
            let follows_its_deletion = matches!(write.effect, Effect::Replace { .. });
            if target.name.is_some() && !written.insert(target.clone()) && !follows_its_deletion {
                open.insert(format!(
                    "{} is written twice, and the second write does not see the first",
                    describe(&target)
                ));
            }
            match self.change(write) {
                Some(change) if target.name.is_none() => unnamed.push((target, change)),
                change => by_target.extend(change.map(|change| (target, change))),
            }
        }
        for (mut target, change) in by_target.into_iter().chain(unnamed) {
            // The handler chose the name of a new object, perhaps from a secret value.
            if change.action == Action::Create {
                target.name = target.name.map(|name| self.scrubber.scrub(&name));
            }
            findings.change(&About { label: label_of(&target), own: about.own.clone() }, change);
        }
        let varies =
            |target| format!("some values of {}, which differ from call to call", describe(target));
        open.extend(trace.varying.iter().map(varies));
        open.iter().for_each(|what| findings.cannot_predict(about, self.scrubber.scrub(what)));
        trace
            .warnings
            .iter()
            .for_each(|warning| findings.problem(about, self.scrubber.scrub(warning)));
    }
}

fn describe(target: &Target) -> String {
    format!("{} {}", resource_of(target), label_of(target))
}
