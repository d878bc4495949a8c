//! Collects what a plan finds. Equal findings are kept once, with a count.

use std::collections::{BTreeMap, HashMap};

use operator_core::{backoff::fingerprint, plan::FieldChange};
use serde::Serialize;

/// Beyond this, findings of one sort are counted in the summary and not listed.
const MOST_LISTED: usize = 1000;
const MOST_FIELDS: usize = 200;
const EXAMPLES: usize = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum Action {
    Delete,
    Replace,
    Change,
    Create,
}

/// What would happen to one object.
#[derive(Clone, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Change {
    pub(super) action: Action,
    /// Such as `deployments.apps`, or `pods/eviction`.
    pub(super) resource: String,
    pub(super) restarts_pods: bool,
    pub(super) fields: Vec<FieldChange>,
    /// How many more fields change than are listed.
    pub(super) more_fields: usize,
}

#[derive(Hash, Serialize)]
pub(super) struct Message {
    pub(super) message: String,
}

/// A finding as it was for the first of its examples.
#[derive(Serialize)]
pub(super) struct Group<T> {
    #[serde(flatten)]
    pub(super) finding: T,
    pub(super) objects: usize,
    pub(super) examples: Vec<String>,
}

#[derive(Serialize)]
pub(super) struct Groups<T> {
    pub(super) listed: Vec<Group<T>>,
    /// Findings that there was no room for.
    pub(super) unlisted: usize,
    #[serde(skip)]
    places: HashMap<u64, usize>,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Summary {
    pub(super) objects: usize,
    pub(super) creations: usize,
    pub(super) changes: usize,
    pub(super) replacements: usize,
    pub(super) deletions: usize,
    /// Workloads whose pods are replaced, and pods that are deleted or evicted.
    pub(super) pod_restarts: usize,
}

#[derive(Default, Serialize)]
pub(super) struct Findings {
    pub(super) summary: Summary,
    /// For each handler and cause, how many objects it would run for.
    pub(super) handlers: BTreeMap<String, BTreeMap<String, usize>>,
    pub(super) changes: Groups<Change>,
    pub(super) problems: Groups<Message>,
    pub(super) unpredicted: Groups<Message>,
}

/// The object that a finding is about, and the texts that differ between objects whose findings are
/// the same.
#[derive(Default)]
pub(super) struct About<'a> {
    pub(super) label: String,
    pub(super) own: Vec<&'a str>,
}

impl<T> Default for Groups<T> {
    fn default() -> Self {
        Self { listed: Vec::new(), unlisted: 0, places: HashMap::new() }
    }
}

impl<T> Groups<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.listed.is_empty()
    }

    fn add(&mut self, key: u64, finding: T, label: &str) {
        if !self.places.contains_key(&key) && self.listed.len() < MOST_LISTED {
            self.places.insert(key, self.listed.len());
            self.listed.push(Group { finding, objects: 0, examples: Vec::new() });
        }
        let Some(group) = self.places.get(&key).map(|place| &mut self.listed[*place]) else {
            return self.unlisted += 1;
        };
        group.objects += 1;
        group
            .examples
            .extend((group.examples.len() < EXAMPLES && !label.is_empty()).then(|| label.into()));
    }
}

impl About<'_> {
    /// `text` with a mark for each of the object's own texts, where it stands as a whole word.
    fn generalise(&self, text: &str) -> String {
        let in_word = |letter: char| letter.is_alphanumeric();
        self.own.iter().enumerate().filter(|(_, own)| !own.is_empty()).fold(
            text.to_owned(),
            |text, (index, own)| {
                let (mut general, mut copied) = (String::new(), 0);
                for (at, _) in text.match_indices(own) {
                    if !text[..at].ends_with(in_word)
                        && !text[at + own.len()..].starts_with(in_word)
                    {
                        general.extend([&text[copied..at], "\0", &"\u{1}".repeat(index)]);
                        copied = at + own.len();
                    }
                }
                general + &text[copied..]
            },
        )
    }
}

impl Findings {
    pub(super) fn change(&mut self, about: &About<'_>, mut change: Change) {
        let Summary { creations, changes, replacements, deletions, pod_restarts, .. } =
            &mut self.summary;
        *pod_restarts += usize::from(change.restarts_pods);
        *match change.action {
            Action::Create => creations,
            Action::Change => changes,
            Action::Replace => replacements,
            Action::Delete => deletions,
        } += 1;
        let texts = change
            .fields
            .iter()
            .flat_map(|field| [Some(&field.path), field.old.as_ref(), field.new.as_ref()]);
        let texts: Vec<_> = texts.map(|text| text.map(|text| about.generalise(text))).collect();
        let key = fingerprint((change.action, &change.resource, change.restarts_pods, texts));
        change.more_fields = change.fields.len().saturating_sub(MOST_FIELDS);
        change.fields.truncate(MOST_FIELDS);
        self.changes.add(key, change, &about.label);
    }

    pub(super) fn problem(&mut self, about: &About<'_>, message: String) {
        self.problems.add(
            fingerprint(about.generalise(&message)),
            Message { message },
            &about.label,
        );
    }

    pub(super) fn cannot_predict(&mut self, about: &About<'_>, message: String) {
        self.unpredicted.add(
            fingerprint(about.generalise(&message)),
            Message { message },
            &about.label,
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn findings_that_differ_only_in_the_objects_name_are_one() {
        let mut findings = Findings::default();
        for (name, message) in
            [("a", "a-db waits a while"), ("b", "b-db waits a while"), ("c", "c-db waits a while")]
        {
            findings.problem(&About { label: name.into(), own: vec![name] }, message.into());
        }
        let counts: Vec<_> = findings.problems.listed.iter().map(|group| group.objects).collect();
        // The first name is also a word of the message.
        assert_eq!(counts, [1, 2]);
    }
}
