//! Collects what `plan` finds. These types are also the command's JSON output.
//!
//! A *finding* is a change, a problem, or something that could not be predicted. A release that
//! changes one field of 5,000 Deployments has 5,000 findings, which differ only in the objects'
//! names. They are listed once, as a [`Group`] with a count and a few examples. The summary counts
//! every change, and the memory for the lists is bounded.

use std::collections::{BTreeMap, HashMap};

use operator_core::{
    backoff::fingerprint,
    object::Object,
    plan::{AffectedPods, FieldChange, without_checksums},
};
use serde::Serialize;

use crate::commands::admin::objects::kind_and_name;

/// The most groups in each list. Further findings are only counted.
const MAX_GROUPS: usize = 1000;
/// The most fields that are shown for one change.
const MAX_FIELDS: usize = 200;
/// The most objects that a group names.
const MAX_EXAMPLES: usize = 3;

/// What would be done to an object. The text lists the actions in this order, the riskiest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Action {
    Delete,
    /// The object would be deleted and created again, to change an immutable field.
    Replace,
    Change,
    Create,
}

/// What would happen to one object.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Change {
    pub(super) action: Action,
    /// Such as `deployments.apps`, or `pods/eviction`.
    pub(super) resource: String,
    pub(super) restarts_pods: bool,
    /// The pod template changes, but some pods keep running with the old template.
    pub(super) outdates_pods: bool,
    /// The reason for which the restart would wait, as the condition `RestartPending` has it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) waits: Option<&'static str>,
    /// The pods that this change adds to the summary.
    #[serde(skip)]
    pub(super) pods: AffectedPods,
    pub(super) fields: Vec<FieldChange>,
    /// How many more fields change than are listed.
    pub(super) more_fields: usize,
}

impl Change {
    /// A change that shows no fields and restarts no pods.
    pub(super) fn new(action: Action, resource: String) -> Self {
        Self {
            action,
            resource,
            restarts_pods: false,
            outdates_pods: false,
            waits: None,
            pods: AffectedPods::default(),
            fields: Vec::new(),
            more_fields: 0,
        }
    }

    /// This change, with the pods that it restarts or makes outdated.
    pub(super) fn affecting(self, pods: AffectedPods) -> Self {
        Self { restarts_pods: pods.restarted > 0, outdates_pods: pods.outdated > 0, pods, ..self }
    }
}

/// A problem, or something that could not be predicted.
#[derive(Hash, Serialize)]
pub(super) struct Message {
    pub(super) message: String,
}

/// Findings that differ only in the name, namespace and UID of their objects, and in checksums.
#[derive(Serialize)]
pub(super) struct Group<T> {
    /// The finding as it was for the first object.
    #[serde(flatten)]
    pub(super) finding: T,
    /// How many findings the group stands for.
    pub(super) objects: usize,
    /// The first few objects. It is empty for a finding about the whole plan.
    pub(super) examples: Vec<String>,
    /// The label of the subject that was counted last. It keeps one object from being counted twice
    /// for the same message.
    #[serde(skip)]
    last_subject: String,
}

/// A list of groups, in the order in which they were first found.
#[derive(Serialize)]
pub(super) struct Groups<T> {
    pub(super) listed: Vec<Group<T>>,
    /// How many findings there was no room for.
    pub(super) unlisted: usize,
    /// The position of each group in `listed`, by the fingerprint that its findings share.
    #[serde(skip)]
    positions: HashMap<u64, usize>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    /// How many handled objects were planned.
    pub(super) objects: usize,
    pub(super) creations: usize,
    pub(super) changes: usize,
    pub(super) replacements: usize,
    pub(super) deletions: usize,
    /// The pods that are deleted, evicted, replaced by their controller, or become outdated.
    pub(super) pod_restarts: u64,
    /// How many of `pod_restarts` only become outdated: their template changes, but their
    /// controller does not replace them, as with the update strategy `OnDelete`.
    pub(super) outdated_pods: u64,
    /// How many of `pod_restarts` are paced, and so wait before they restart.
    pub(super) waiting_pods: u64,
}

#[derive(Default, Serialize)]
pub(super) struct Findings {
    pub(super) summary: Summary,
    /// How many objects a handler would run for, by the handler and then by the cause, such as
    /// `create`.
    pub(super) handlers: BTreeMap<String, BTreeMap<String, usize>>,
    pub(super) changes: Groups<Change>,
    pub(super) problems: Groups<Message>,
    pub(super) unpredicted: Groups<Message>,
    /// How many findings have been added so far.
    #[serde(skip)]
    pub(super) added: usize,
}

/// What a finding is about.
pub(super) struct Subject<'a> {
    /// How a group names the subject among its examples. It is empty for the whole plan.
    pub(super) label: String,
    /// The texts that identify the handled object: its UID, name and namespace. They are ignored
    /// when findings are compared, so that `a-db waits` for the object `a` and `b-db waits` for the
    /// object `b` are one group.
    pub(super) identifiers: Vec<&'a str>,
}

impl<'a> Subject<'a> {
    /// The subject of a finding that is about no object.
    pub(super) fn whole_plan() -> Self {
        Self::named(String::new())
    }

    /// A subject whose findings are grouped only with findings of exactly the same text.
    pub(super) fn named(label: String) -> Self {
        Self { label, identifiers: Vec::new() }
    }

    pub(super) fn of_object(object: &'a Object) -> Self {
        let mut label = kind_and_name(object);
        let mut identifiers = vec![object.uid(), object.name()];
        if let Some(namespace) = object.namespace() {
            label += &format!(" in {namespace}");
            identifiers.push(namespace);
        }
        Self { label, identifiers }
    }

    /// `text` with a placeholder for each identifier. The result is only compared, never shown.
    fn without_identifiers(&self, text: &str) -> String {
        let mut text = text.to_owned();
        for (index, identifier) in self.identifiers.iter().enumerate() {
            if identifier.is_empty() {
                continue;
            }
            // A placeholder is made of control characters, so that no later identifier can match
            // inside it. Its length says which identifier it stands for.
            let placeholder = format!("\0{}", "\u{1}".repeat(index));
            text = replace_whole_word(&text, identifier, &placeholder);
        }
        text
    }
}

/// Replaces `word` wherever no letter or digit is next to it.
fn replace_whole_word(text: &str, word: &str, replacement: &str) -> String {
    let mut replaced = String::new();
    let mut copied_up_to = 0;
    for (start, _) in text.match_indices(word) {
        let end = start + word.len();
        let is_inside_longer_word = text[..start].ends_with(char::is_alphanumeric)
            || text[end..].starts_with(char::is_alphanumeric);
        if !is_inside_longer_word {
            replaced += &text[copied_up_to..start];
            replaced += replacement;
            copied_up_to = end;
        }
    }
    replaced + &text[copied_up_to..]
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { listed: Vec::new(), unlisted: 0, positions: HashMap::new() }
    }
}

impl<T> Groups<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    /// Adds `finding` to the group with this fingerprint, or begins that group. A *fingerprint* is
    /// a hash of a finding without its subject's identifiers.
    fn add(&mut self, fingerprint: u64, finding: T, subject: &Subject<'_>) {
        let position = match self.positions.get(&fingerprint) {
            Some(position) => *position,
            None if self.listed.len() < MAX_GROUPS => {
                let position = self.listed.len();
                self.positions.insert(fingerprint, position);
                self.listed.push(Group {
                    finding,
                    objects: 0,
                    examples: Vec::new(),
                    last_subject: String::new(),
                });
                position
            }
            None => {
                self.unlisted += 1;
                return;
            }
        };
        let group = &mut self.listed[position];
        group.objects += 1;
        group.last_subject.clone_from(&subject.label);
        if group.examples.len() < MAX_EXAMPLES && !subject.label.is_empty() {
            group.examples.push(subject.label.clone());
        }
    }
}

impl Groups<Message> {
    fn add_message(&mut self, subject: &Subject<'_>, message: String) {
        let fingerprint = fingerprint(subject.without_identifiers(&message));
        // A handler that runs twice for one object gives its messages twice, and the object must
        // count only once. One object's findings are added one after another, so it is enough to
        // compare with the subject that the group has counted last.
        let group = self.positions.get(&fingerprint).map(|position| &self.listed[*position]);
        if group.is_none_or(|group| group.last_subject != subject.label) {
            self.add(fingerprint, Message { message }, subject);
        }
    }
}

impl Summary {
    fn count(&mut self, change: &Change) {
        match change.action {
            Action::Create => self.creations += 1,
            Action::Change => self.changes += 1,
            Action::Replace => self.replacements += 1,
            Action::Delete => self.deletions += 1,
        }
        let AffectedPods { restarted, outdated } = change.pods;
        self.pod_restarts = self.pod_restarts.saturating_add(restarted).saturating_add(outdated);
        self.outdated_pods = self.outdated_pods.saturating_add(outdated);
        if change.waits.is_some() {
            self.waiting_pods =
                self.waiting_pods.saturating_add(restarted).saturating_add(outdated);
        }
    }
}

impl Findings {
    /// Notes that `handler` would run for one more object, because of `cause`.
    pub(super) fn handler_runs(&mut self, handler: &str, cause: String) {
        let objects_by_cause = self.handlers.entry(handler.to_owned()).or_default();
        *objects_by_cause.entry(cause).or_default() += 1;
    }

    pub(super) fn change(&mut self, subject: &Subject<'_>, mut change: Change) {
        self.added += 1;
        self.summary.count(&change);
        // All fields count for the grouping, even those that are cut off below.
        let fingerprint = fingerprint_of(&change, subject);
        change.more_fields = change.fields.len().saturating_sub(MAX_FIELDS);
        change.fields.truncate(MAX_FIELDS);
        self.changes.add(fingerprint, change, subject);
    }

    pub(super) fn problem(&mut self, subject: &Subject<'_>, message: String) {
        self.added += 1;
        self.problems.add_message(subject, message);
    }

    pub(super) fn cannot_predict(&mut self, subject: &Subject<'_>, message: String) {
        self.added += 1;
        self.unpredicted.add_message(subject, message);
    }
}

/// A hash that is equal for changes that differ only in their subjects' identifiers and in checksums.
fn fingerprint_of(change: &Change, subject: &Subject<'_>) -> u64 {
    let mut fields = Vec::new();
    for field in &change.fields {
        // The identifiers are replaced before the checksums. Otherwise the end of a UID would be
        // taken for a checksum, and the rest of the UID would no longer be recognized.
        let comparable =
            |value: &str| without_checksums(&field.path, &subject.without_identifiers(value));
        fields.push(FieldChange {
            path: subject.without_identifiers(&field.path),
            old: field.old.as_deref().map(comparable),
            new: field.new.as_deref().map(comparable),
        });
    }
    fingerprint((
        change.action,
        &change.resource,
        change.restarts_pods,
        change.outdates_pods,
        change.waits,
        fields,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_that_differ_only_in_the_objects_name_are_one() {
        let mut findings = Findings::default();
        for name in ["a", "b", "c"] {
            let subject = Subject { label: name.into(), identifiers: vec![name] };
            findings.problem(&subject, format!("{name}-db waits a while"));
        }
        let counts: Vec<_> = findings.problems.listed.iter().map(|group| group.objects).collect();
        // The name `a` is also a word of the message, so that object's finding stays apart.
        assert_eq!(counts, [1, 2]);
    }

    #[test]
    fn children_that_differ_only_in_their_owners_uid_are_one() {
        let mut findings = Findings::default();
        for uid in ["4f3e8736-bb83-4fc6-923d-97a29781d28c", "b247c912-248c-49be-bf37-9b7174c6ec40"]
        {
            let path = "metadata.ownerReferences[0].uid".into();
            let fields = vec![FieldChange { path, old: None, new: Some(format!("{uid:?}")) }];
            let change = Change { fields, ..Change::new(Action::Create, "services".into()) };
            findings.change(&Subject { label: uid.into(), identifiers: vec![uid] }, change);
        }
        assert_eq!(findings.changes.listed.len(), 1);
    }
}
