//! What one run did, and how it ended.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    fields::{Fields, Reader},
    write::{ObjectKey, Write},
};

/// A state that a write of the operator left an object in.
pub(super) struct Written {
    pub(super) object: ObjectKey,
    /// The UID of its first owner.
    pub(super) owner: Option<String>,
    pub(super) fields: Fields,
}

#[derive(Default)]
pub(super) struct Outcome {
    /// Up to the last restart.
    pub(super) writes: Vec<Write>,
    /// The operator's writes after the last restart.
    pub(super) after_restart: Vec<Write>,
    /// How many writes came before the fault. `None` if there was none.
    pub(super) struck_at: Option<usize>,
    pub(super) watched: BTreeSet<String>,
    /// The objects at the end, by owner and `generateName`, and then in the order of their first
    /// writes.
    pub(super) end: Vec<(ObjectKey, Fields)>,
    pub(super) history: Vec<Written>,
    /// What is wrong with it, whatever other runs did.
    pub(super) failures: Vec<String>,
    /// Whether it came as far as its end state.
    pub(super) is_complete: bool,
}

pub(super) fn is_secret(object: &ObjectKey) -> bool {
    object.resource == "secrets"
}

/// A field's value for a report.
pub(super) fn shown(object: &ObjectKey, path: &str, value: Option<&Value>) -> String {
    match value {
        None => "absent".into(),
        Some(_) if is_secret(object) && path.starts_with("data") => "(hidden)".into(),
        Some(value) => operator_core::redact::truncated(&value.to_string(), 200),
    }
}

/// The paths at which two states differ.
pub(super) fn differing<'a>(
    one: &'a Fields,
    other: &'a Fields,
) -> impl Iterator<Item = &'a String> {
    let paths: BTreeSet<_> = one.keys().chain(other.keys()).collect();
    paths.into_iter().filter(|path| one.get(*path) != other.get(*path))
}

/// Leaves out the objects that only wait for the garbage collector, which takes its own time.
pub(super) fn without_garbage(
    mut objects: Vec<(ObjectKey, Value)>,
    writes: &[Write],
) -> Vec<(ObjectKey, Value)> {
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let uid = |object: &Value| object["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
    let mut known: BTreeSet<_> = objects.iter().map(|(_, object)| uid(object)).collect();
    known.extend(
        writes
            .iter()
            .filter(|write| write.target.subresource.is_none())
            .filter_map(Write::uid)
            .map(Into::into),
    );
    loop {
        let (count, live) =
            (objects.len(), objects.iter().map(|(_, object)| uid(object)).collect::<BTreeSet<_>>());
        let is_gone = |owner: &Value| {
            owner["uid"].as_str().is_some_and(|uid| known.contains(uid) && !live.contains(uid))
        };
        objects.retain(|(_, object)| {
            let (owners, finalizers) = (
                items(&object["metadata"]["ownerReferences"]),
                items(&object["metadata"]["finalizers"]),
            );
            let is_held = finalizers.iter().any(|finalizer| finalizer != "foregroundDeletion");
            let is_going = object["metadata"]["deletionTimestamp"].is_string() && !is_held;
            !is_going && (owners.is_empty() || !owners.iter().all(is_gone))
        });
        if objects.len() == count {
            return objects;
        }
    }
}

impl Outcome {
    pub(super) fn all_writes(&self) -> impl Iterator<Item = &Write> {
        self.writes.iter().chain(&self.after_restart)
    }
    /// Fills in the end state and the history, and fails the run if the last restart changed
    /// something.
    pub(super) fn read(&mut self, reader: &Reader<'_>, objects: &[(ObjectKey, Value)]) {
        let read = |key: &ObjectKey, object: &Value| reader.fields(object, is_secret(key));
        self.end = objects.iter().map(|(key, object)| (key.clone(), read(key, object))).collect();
        // Objects with generated names are paired with those of another run in this order.
        self.end.sort_by_cached_key(|(key, fields)| {
            let origin = ["metadata.ownerReferences[0].name", "metadata.generateName"]
                .map(|path| fields.get(path).map(Value::to_string));
            (origin, self.writes.iter().position(|write| write.object == *key))
        });
        for write in self.writes.iter().filter(|write| !write.is_scenarios) {
            self.history.extend(write.state().map(|state| Written {
                object: write.object.clone(),
                owner: state["metadata"]["ownerReferences"][0]["uid"].as_str().map(Into::into),
                fields: read(&write.object, state),
            }));
        }
        for write in &self.after_restart {
            let object = &write.object;
            if write.has_created || write.is_deletion() {
                let verb = if write.has_created { "creates" } else { "deletes" };
                self.failures.push(format!("one more restart {verb} {object}"));
            } else if let Some(((_, before), after)) =
                self.end.iter().find(|(key, _)| key == object).zip(write.state())
            {
                let after = read(object, after);
                self.failures.extend(differing(before, &after).map(|path| {
                    let [old, new] =
                        [before, &after].map(|fields| shown(object, path, fields.get(path)));
                    format!("one more restart changes {object}: {path} from {old} to {new}")
                }));
            }
        }
        self.is_complete = true;
    }

    /// How many objects of each resource the operator created and deleted.
    pub(super) fn counts(&self) -> BTreeMap<(&'static str, String), usize> {
        let (mut counts, mut deleted) = (BTreeMap::new(), BTreeSet::new());
        for write in self.writes.iter().filter(|write| !write.is_scenarios) {
            // An object with a finalizer can be deleted more than once.
            let is_new_deletion =
                write.is_deletion() && deleted.insert((&write.object, write.uid()));
            for (verb, _) in [("created", write.has_created), ("deleted", is_new_deletion)]
                .iter()
                .filter(|(_, is)| *is)
            {
                *counts.entry((*verb, write.object.resource.clone())).or_default() += 1;
            }
        }
        counts
    }
}
