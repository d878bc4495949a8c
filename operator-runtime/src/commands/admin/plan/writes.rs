//! Turns the dry runs of one object's handlers into the findings of `plan`.
//!
//! For each write, the [`Trace`] has the object before the write and as the server would have
//! stored it. The diff of the two leaves out *bookkeeping*: the fields that the server and the
//! operator write for themselves, such as `resourceVersion` and the operator's own annotations.
//!
//! A plan may be pasted into a pull request, so it must show no secret value. A secret field is
//! hidden in a diff, and its value is also scrubbed from other fields, names and messages, to which
//! a handler may have copied it.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::{
    client::{DryWrite, Effect, Trace},
    failure::Cause,
    object::Object,
    plan::{
        AffectedPods, PacedRestart, Target, bookkeeping_changes, changes, set_changes,
        without_bookkeeping,
    },
    redact::{HIDDEN, Scrubber, Secrecy, one_line},
    resource::ResourceId,
    stored::mark::Mark,
    syntax::path::FieldPath,
};
use serde_json::Value;

use super::findings::{Action, Change, Findings, Subject};
use crate::cluster::Cluster;

/// Makes the diffs for one handled object, without the secret values that its handlers have seen.
pub(super) struct Differ<'a> {
    cluster: &'a Cluster,
    /// Knows the secret values, and removes them from a text.
    scrubber: Scrubber,
    /// A handler may have seen a secret value that `scrubber` does not know, so a diff shows only
    /// which fields change. That happens when a handler lists or watches objects, or reads too much
    /// secret data to remember, and for writes that belong to no handled object.
    hides_all_values: bool,
}

impl<'a> Differ<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        Self { cluster, scrubber: Scrubber::default(), hides_all_values: false }
    }

    /// `text` without the secret values that [`add_findings`](Self::add_findings) has learned.
    pub(super) fn scrub(&self, text: &str) -> String {
        self.scrubber.scrub(text)
    }

    /// Adds the changes, the problems and the unpredicted effects in `trace`. `subject` is the
    /// handled object whose handlers made these writes, and `failures` say which of those handlers
    /// have failed.
    pub(super) fn add_findings(
        &mut self,
        mut trace: Trace,
        failures: Vec<String>,
        subject: &Subject<'_>,
        findings: &mut Findings,
    ) {
        self.learn_secrets(&mut trace);
        let unpredicted = self.unpredicted(&trace);
        let problems = self.problems(&trace, failures);
        for (mut target, change) in self.changes_by_target(trace.writes, trace.restarts) {
            // The handler chose the name of a new object, perhaps from a secret value.
            if change.action == Action::Create {
                target.name = target.name.map(|name| self.scrub(&name));
            }
            // A child is usually named after its parent, so the parent's identifiers are the ones
            // to ignore when its changes are grouped.
            let written = Subject { label: target.key(), identifiers: subject.identifiers.clone() };
            findings.change(&written, change);
        }
        for message in &unpredicted {
            findings.cannot_predict(subject, self.scrub(message));
        }
        for problem in problems {
            findings.problem(subject, problem);
        }
    }

    /// The `failures` of handlers, the operator's warnings, and what the server has refused or
    /// warned of. A refusal that a handler has passed on as its error is listed once.
    fn problems(&self, trace: &Trace, failures: Vec<String>) -> Vec<String> {
        let mut problems: Vec<_> = failures.iter().map(|failure| self.scrub(failure)).collect();
        for warning in &trace.warnings {
            let warning = self.scrub(warning);
            if !is_quoted(&warning, &problems) {
                problems.push(warning);
            }
        }
        // A refusal is compared only with the problems above, and not with earlier refusals.
        // Otherwise, of two writes that are refused in the same words, only the first would be
        // listed.
        let reported = problems.clone();
        for (target, refusal) in &trace.refusals {
            let why = self.scrub(&refusal.to_string());
            if !is_quoted(&why, &reported) {
                // RBAC refuses a request before the server reads its body. So that message cannot
                // quote a secret value, and need not be hidden.
                let why =
                    if *refusal.cause() == Cause::Rbac { &why } else { self.unless_hidden(&why) };
                let problem = self.scrub(&format!("the server refuses {target}: {why}"));
                if !problems.contains(&problem) {
                    problems.push(problem);
                }
            }
        }
        for (target, warning) in &trace.server_warnings {
            let warning = self.unless_hidden(warning);
            problems.push(self.scrub(&format!("the server warns of {target}: {warning}")));
        }
        problems
    }

    /// Returns a message of the API server, or a placeholder if all values must be hidden. Such a
    /// message may quote any value of the request.
    fn unless_hidden<'m>(&self, message: &'m str) -> &'m str {
        if self.hides_all_values { HIDDEN } else { message }
    }

    /// Collects the secret values that the handlers have read, and those that they have written.
    fn learn_secrets(&mut self, trace: &mut Trace) {
        self.hides_all_values = trace.hides_values;
        self.scrubber.extend(std::mem::take(&mut trace.scrubber));
        for write in &trace.writes {
            let states = match &write.effect {
                Effect::Create(state) | Effect::Delete(state) => vec![state],
                Effect::Update { before, after } | Effect::Replace { before, after, .. } => {
                    vec![before, after]
                }
                Effect::Other(_) => Vec::new(),
            };
            let secret_fields = self.secret_fields(&write.target.id);
            for state in states {
                self.scrubber.extend(secret_fields.values_in(state));
            }
        }
    }

    fn secret_fields(&self, id: &ResourceId) -> Secrecy {
        match self.cluster.resource(id) {
            Some(resource) => resource.rules.secrecy.clone(),
            // The operator declares nothing for this resource, but a Secret's data is still secret.
            None => Secrecy::new(id, []),
        }
    }

    /// The fields whose values a diff leaves out.
    fn hidden_fields(&self, id: &ResourceId) -> Secrecy {
        if self.hides_all_values {
            let whole_object = FieldPath::default();
            Secrecy::new(id, [whole_object])
        } else {
            self.secret_fields(id)
        }
    }

    /// One message for each effect of a real run that the dry runs in `trace` cannot predict.
    fn unpredicted(&self, trace: &Trace) -> BTreeSet<String> {
        let mut messages = trace.unpredicted.clone();
        let mut written = BTreeSet::new();
        for write in &trace.writes {
            if let Some(message) = self.unpredicted_effect(write) {
                messages.insert(message);
            }
            if write.target.name.is_none() {
                continue;
            }
            // A dry run stores nothing, so a second write starts from the live object again. The
            // exception is a replacement: it is always a deletion and then a creation of one
            // object, and that pair is predicted correctly.
            let is_first_write = written.insert(&write.target);
            if !is_first_write && !matches!(write.effect, Effect::Replace { .. }) {
                messages.insert(format!(
                    "{} is written twice, and the second write does not see the first",
                    write.target
                ));
            }
        }
        for target in &trace.varying {
            messages.insert(format!("some values of {target}, which differ from call to call"));
        }
        messages
    }

    /// The effect of `write` that its dry run cannot predict, if there is one.
    fn unpredicted_effect(&self, write: &DryWrite) -> Option<String> {
        let object = &write.target;
        match &write.effect {
            // `ensure` is for generated content, such as a password. The real run generates other
            // content than the plan did.
            // A Job from `once` has the same mark, but its content is the handler's.
            Effect::Create(child)
                if self.mark_on(child).is_some_and(|mark| mark.ensured)
                    && child["metadata"]["annotations"][self.cluster.name.job_run()].is_null() =>
            {
                Some(format!("the content of {object}, which `ensure` makes anew"))
            }
            // The write puts the operator's mark on an existing object, which makes the object a
            // child. The dry run stores no mark, so the handlers do not see that child yet.
            Effect::Update { before, after }
                if self.mark_on(before).is_none() && self.mark_on(after).is_some() =>
            {
                Some(format!("what handlers do with {object} once it is adopted, such as prune it"))
            }
            // The server could not try out the new object, so its defaults are unknown. A field
            // that the new object lacks may be dropped, or may get a default.
            Effect::Replace { has_defaults: false, .. } => {
                Some(format!("which fields the new {object} drops, and whether that restarts pods"))
            }
            _ => None,
        }
    }

    /// The mark on this state of an object, if it has one. The *mark* is the annotation by which
    /// the operator recognizes one of its children.
    fn mark_on(&self, state: &Value) -> Option<Mark> {
        Mark::on(&Object::from(state.clone()), &self.cluster.name)
    }

    /// The last change to each named object, sorted by target. Then come the writes that name no
    /// object, such as a create with `generateName`, in the order in which they were made.
    fn changes_by_target(
        &self,
        writes: Vec<DryWrite>,
        restarts: BTreeMap<Target, PacedRestart>,
    ) -> Vec<(Target, Change)> {
        let mut named = BTreeMap::new();
        let mut unnamed = Vec::new();
        for DryWrite { target, effect } in writes {
            let Some(mut change) = self.change(&target, effect) else { continue };
            // This adds the subresource, if the write was to one.
            change.resource = target.resource();
            if target.name.is_some() {
                named.insert(target, change);
            } else {
                unnamed.push((target, change));
            }
        }
        for (workload, restart) in restarts {
            add_paced_restart(&mut named, workload, restart);
        }
        count_each_pod_once(&mut named);
        named.into_iter().chain(unnamed).collect()
    }

    /// The change that one write would make. `None` if it would change nothing that a plan shows.
    fn change(&self, target: &Target, effect: Effect) -> Option<Change> {
        let id = &target.id;
        match effect {
            Effect::Update { before, after } => {
                let bookkeeping = self.bookkeeping(id, &before, &after);
                self.update(id, before, after).or(bookkeeping)
            }
            Effect::Create(object) => self.creation(id, object),
            Effect::Replace { before, after, has_defaults } => {
                Some(self.replacement(id, before, after, has_defaults))
            }
            Effect::Delete(_) => Some(deletion(id)),
            Effect::Other(method) => {
                let is_eviction = target.subresource.as_deref() == Some("eviction");
                if method == http::Method::DELETE || is_eviction {
                    Some(deletion(id))
                } else {
                    Some(Change::new(Action::Change, id.to_string()))
                }
            }
        }
    }

    /// The change between two states of one object. `None` if only bookkeeping differs.
    pub(super) fn update(&self, id: &ResourceId, before: Value, after: Value) -> Option<Change> {
        let pods = AffectedPods::by_update(id, &before, &after);
        let before = without_bookkeeping(before, &self.cluster.name);
        let after = without_bookkeeping(after, &self.cluster.name);
        let fields = changes(&before, &after, &self.hidden_fields(id), &self.scrubber);
        if fields.is_empty() {
            return None;
        }
        Some(Change { fields, ..Change::new(Action::Change, id.to_string()) }.affecting(pods))
    }

    /// The change that says which bookkeeping differs, or `None` if none does. It is for a write
    /// that changes nothing else, as when a child is adopted. Such a write has an empty diff, but
    /// it is real and the plan must show it.
    pub(super) fn bookkeeping(
        &self,
        id: &ResourceId,
        before: &Value,
        after: &Value,
    ) -> Option<Change> {
        let fields = bookkeeping_changes(before, after, &self.cluster.name);
        if fields.is_empty() {
            return None;
        }
        Some(Change { fields, ..Change::new(Action::Change, id.to_string()) })
    }

    fn creation(&self, id: &ResourceId, object: Value) -> Option<Change> {
        let mut object = without_bookkeeping(object, &self.cluster.name);
        // The heading of the change names the kind, and a new object's status is the server's.
        for key in ["apiVersion", "kind", "status"] {
            object.as_object_mut()?.remove(key);
        }
        let fields = changes(&Value::Null, &object, &self.hidden_fields(id), &self.scrubber);
        Some(Change { fields, ..Change::new(Action::Create, id.to_string()) })
    }

    fn replacement(
        &self,
        id: &ResourceId,
        before: Value,
        after: Value,
        has_defaults: bool,
    ) -> Change {
        let before = without_bookkeeping(before, &self.cluster.name);
        let after = without_bookkeeping(after, &self.cluster.name);
        // If `after` lacks the server's defaults, every defaulted field would seem to be removed.
        // So `set_changes` compares only the fields that `after` sets.
        let compare = if has_defaults { changes } else { set_changes };
        let fields = compare(&before, &after, &self.hidden_fields(id), &self.scrubber);
        // A StatefulSet is replaced without its pods. The pods go on running, unless the pod
        // template changes. The pods of any other workload are deleted with the workload.
        let pods = if id.plural != "statefulsets" {
            AffectedPods::by_removal(id, &before)
        } else if fields.iter().any(|field| field.path.starts_with("spec.template.")) {
            AffectedPods::by_update(id, &before, &after)
        } else {
            AffectedPods::default()
        };
        Change { fields, ..Change::new(Action::Replace, id.to_string()) }.affecting(pods)
    }
}

/// Says in the change of a paced workload whether its restart would wait. The set of `Members` gets
/// a change even if nothing is written to it, if it has pods that are outdated already.
fn add_paced_restart(
    changes: &mut BTreeMap<Target, Change>,
    workload: Target,
    restart: PacedRestart,
) {
    let mut change = match changes.remove(&workload) {
        Some(change) => change,
        None if restart.outdated > Some(0) => Change::new(Action::Change, workload.resource()),
        None => return,
    };
    if let Some(outdated) = restart.outdated {
        change = change.affecting(AffectedPods { restarted: 0, outdated });
    }
    if change.restarts_pods || change.outdates_pods {
        change.waits = restart.waits;
    }
    changes.insert(workload, change);
}

fn deletion(id: &ResourceId) -> Change {
    let pods = AffectedPods { restarted: is_pods(id).into(), outdated: 0 };
    Change::new(Action::Delete, id.to_string()).affecting(pods)
}

/// Keeps the summary from counting a pod twice. To roll a StatefulSet with the update strategy
/// `OnDelete`, a handler changes the pod template and then deletes a pod. The template's change has
/// already counted that pod as outdated, so the deletion must add no pod. The pod is recognized by
/// its name: `db-2` belongs to the workload `db`.
fn count_each_pod_once(changes: &mut BTreeMap<Target, Change>) {
    let mut sets = BTreeSet::new();
    for (target, change) in &*changes {
        if change.outdates_pods {
            sets.insert(target.key());
        }
    }
    for (target, change) in changes {
        if is_pods(&target.id)
            && let Some((set, _)) = target.key().rsplit_once('-')
            && sets.contains(set)
        {
            change.pods = AffectedPods::default();
        }
    }
}

fn is_pods(id: &ResourceId) -> bool {
    id.group.is_empty() && id.plural == "pods"
}

/// Whether one of `problems` has all of `message` in it.
fn is_quoted(message: &str, problems: &[String]) -> bool {
    let message = one_line(message);
    problems.iter().any(|problem| one_line(problem).contains(&*message))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pod_that_is_outdated_and_deleted_counts_once() {
        let set = Target::parse("/apis/apps/v1/namespaces/a/statefulsets/db").unwrap();
        let outdated = AffectedPods { restarted: 0, outdated: 3 };
        let change = Change::new(Action::Change, set.resource()).affecting(outdated);
        let mut changes = BTreeMap::from([(set, change)]);
        for name in ["db-2", "db-proxy-0"] {
            let pod = Target::parse(&format!("/api/v1/namespaces/a/pods/{name}")).unwrap();
            changes.insert(pod.clone(), deletion(&pod.id));
        }
        count_each_pod_once(&mut changes);
        changes.retain(|_, change| change.pods.restarted > 0);
        assert_eq!(changes.keys().map(Target::key).collect::<Vec<_>>(), ["a/db-proxy-0"]);
    }
}
