//! What one run of a crash test did, and how it ended.
//!
//! A *run* plays the test's scenario with at most one fault. When the operator has settled, its
//! objects are listed, and it is restarted once more. That *last restart* must change nothing.
//!
//! The failures that show in a run alone are found here, such as a change that the last restart
//! makes. `baseline.rs` finds the failures that show only in comparison with a run that had no
//! fault.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    fields::{Fields, Reader, differing_paths, shown},
    listing::ListedObject,
    write::{OUTSIDE, ObjectKey, Write},
};

const HINTS_SHOWN: usize = 3;

/// All that is known about one run.
#[derive(Clone, Default)]
pub(super) struct Outcome {
    /// The accepted writes of the operator and the scenario, up to the last restart.
    pub(super) writes: Vec<Write>,
    /// The operator's writes after the last restart, which follows the end of every run.
    pub(super) after_restart: Vec<Write>,
    /// How many of `writes` came before the fault. `None` if no fault was injected.
    pub(super) writes_before_fault: Option<usize>,
    /// The resources that the operator watched.
    pub(super) watched: BTreeSet<String>,
    /// The objects at the end, in the order that [`Self::read_end`] describes.
    pub(super) end: Vec<FinalObject>,
    /// The state after each write of the operator, oldest first.
    pub(super) history: Vec<WrittenState>,
    /// What is wrong with the run, whatever other runs did. Each is a line for the report.
    pub(super) failures: Vec<String>,
    /// Its failure is a broken `always`, whose text has the writes that led there.
    pub(super) has_broken_an_always: bool,
    /// What the operator had not finished when the run ended. That is no failure, but may explain one.
    pub(super) unfinished: Vec<String>,
    /// Each distinct call through `Harness::outside` that can change something, with its body.
    pub(super) outside_calls: BTreeSet<String>,
    /// Whether the run came as far as its end state. If not, `end` and `history` are empty.
    pub(super) is_complete: bool,
}

/// An object at the end of a run.
#[derive(Clone)]
pub(super) struct FinalObject {
    pub(super) key: ObjectKey,
    pub(super) fields: Fields,
}

/// The state that a write of the operator left an object in.
#[derive(Clone)]
pub(super) struct WrittenState {
    pub(super) object: ObjectKey,
    /// The UID of the object's first owner.
    pub(super) owner: Option<String>,
    pub(super) fields: Fields,
}

/// A kind of write that is counted, such as the creation of Secrets.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CountedWrite {
    /// `created` or `deleted`, as the report says it.
    pub(super) verb: &'static str,
    pub(super) resource: String,
}

impl Outcome {
    pub(super) fn has_reached_fault(&self) -> bool {
        self.writes_before_fault.is_some()
    }

    /// `findings`, after what the operator had not finished. A slow step then often ends in the last
    /// restart, and the finding alone would point at the restart.
    pub(super) fn with_hints(&self, findings: Vec<String>) -> Vec<String> {
        let hint =
            |what| format!("the run ended while {what}; have the scenario wait with `until`");
        self.unfinished.iter().take(HINTS_SHOWN).map(hint).chain(findings).collect()
    }

    /// The writes before and after the last restart.
    pub(super) fn all_writes(&self) -> impl Iterator<Item = &Write> {
        self.writes.iter().chain(&self.after_restart)
    }

    /// Fills in the end state and the history, and adds a failure for each change that the last
    /// restart has made. `objects` were listed before that restart.
    pub(super) fn complete(&mut self, reader: &Reader<'_>, objects: &[ListedObject]) {
        self.end = self.read_end(reader, objects);
        self.history = self.read_history(reader);
        let calls = self.writes.iter().filter_map(|write| write.call.as_ref());
        self.outside_calls = calls.map(|call| reader.with_placeholders(&call.text)).collect();
        let changes = self.changes_by_last_restart(reader);
        self.failures.extend(changes);
        self.is_complete = true;
    }

    /// The fields of each of `objects`, sorted so that they can be compared with another run's.
    /// Objects with generated names can only be paired between runs by their order. So the sort
    /// uses what is the same in each run: the name of an object's owner, then its `generateName`,
    /// and then the position of its first write.
    fn read_end(&self, reader: &Reader<'_>, objects: &[ListedObject]) -> Vec<FinalObject> {
        let mut end = Vec::new();
        for ListedObject { key, object } in objects {
            end.push(FinalObject { key: key.clone(), fields: reader.fields(key, object) });
        }
        end.sort_by_cached_key(|FinalObject { key, fields }| {
            // Each part may be `None`, which sorts first.
            let owner = fields.get("metadata.ownerReferences[0].name").map(Value::to_string);
            let prefix = fields.get("metadata.generateName").map(Value::to_string);
            let first_write = self.writes.iter().position(|write| write.object == *key);
            (owner, prefix, first_write)
        });
        end
    }

    fn read_history(&self, reader: &Reader<'_>) -> Vec<WrittenState> {
        let mut history = Vec::new();
        for write in self.writes.iter().filter(|write| write.is_by_operator()) {
            let Some(state) = write.state() else { continue };
            history.push(WrittenState {
                object: write.object.clone(),
                owner: state["metadata"]["ownerReferences"][0]["uid"].as_str().map(Into::into),
                fields: reader.fields(&write.object, state),
            });
        }
        history
    }

    /// A line of the report for each change that the operator made after the last restart. A write
    /// that leaves its object as it was does not count.
    fn changes_by_last_restart(&self, reader: &Reader<'_>) -> Vec<String> {
        let mut changes = Vec::new();
        for write in &self.after_restart {
            let key = &write.object;
            if write.has_created {
                changes.push(format!("one more restart creates {key}"));
            } else if write.is_deletion() {
                changes.push(format!("one more restart deletes {key}"));
            } else if let Some(before) = self.end.iter().find(|object| object.key == *key)
                && let Some(state) = write.state()
            {
                let after = reader.fields(key, state);
                for path in differing_paths(&before.fields, &after) {
                    let old = shown(key, path, before.fields.get(path));
                    let new = shown(key, path, after.get(path));
                    changes.push(format!(
                        "one more restart changes {key}: {path} from {old} to {new}"
                    ));
                }
            }
        }
        changes
    }

    /// How many objects of each resource the operator created, and how many it deleted.
    pub(super) fn counts(&self) -> BTreeMap<CountedWrite, usize> {
        let mut counts = BTreeMap::new();
        let mut deleted = BTreeSet::new();
        for write in self.writes.iter().filter(|write| write.is_by_operator()) {
            let verb = if write.has_created {
                "created"
            } else if write.is_deletion() {
                // An object with a finalizer can be deleted more than once. Count it only once.
                let is_first_deletion = deleted.insert((&write.object, write.uid()));
                if !is_first_deletion {
                    continue;
                }
                "deleted"
            } else {
                continue;
            };
            let resource = match write.call {
                Some(_) => format!("things {OUTSIDE}"),
                None => write.object.resource.clone(),
            };
            let counted = CountedWrite { verb, resource };
            *counts.entry(counted).or_default() += 1;
        }
        counts
    }
}
