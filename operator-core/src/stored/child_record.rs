//! The part of a parent's record that is about its children. docs/record.md has the format.
//!
//! A *child* is an object that a handler has made for its own object, the *parent*. The *record* is
//! the annotation on the parent in which the operator stores its progress.
//!
//! Each child has an annotation that names its parent. The record has only what cannot be read from
//! the children: in which namespaces to look for them, and what must be remembered while a child
//! does not exist. The runtime's `Children` changes it through [`ChildRecordChange`]s.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::job_note::JobNote;

/// Stands for every namespace, when there are too many to list.
const ANY_NAMESPACE: &str = "*";

/// The limit in bytes on the list of namespaces, and separately on the notes. Kubernetes limits the
/// size of an object's annotations.
const SIZE_LIMIT: usize = 16 * 1024;

/// What a parent's record says about its children.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChildRecord {
    /// The UID of the object that the record was copied from. A parent that is restored from a
    /// backup has a new UID, while its children still name this old UID.
    pub copied_from: Option<String>,
    /// The namespaces other than its own in which the parent has children; `""` stands for cluster
    /// scope. `None` if the parent never had such children, or if the record was written by a
    /// release that did not store the namespaces.
    pub namespaces: Option<Arc<BTreeSet<String>>>,
    /// The notes on single children; `None` if there never were any.
    pub notes: Option<Arc<ChildNotes>>,
}

/// Notes on single children. A child is named like `secrets/orders` if it is in its parent's
/// namespace, and like `secrets/shop/orders` in another namespace.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ChildNotes {
    /// The children that `keeping().ensure` has returned. Such a child, like a Secret with a
    /// generated password, cannot just be made again: a database may depend on that password.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub ensured: BTreeSet<String>,
    /// The children that were in `ensured`, and were later found deleted. They are not made again
    /// until a person runs the command `retry`, which empties this set.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub missing: BTreeSet<String>,
    /// For each child that is being deleted and created again, the fields that the new child takes
    /// over from the old child. They are stored here so that a crash between the two requests does
    /// not lose them.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub carried: BTreeMap<String, Value>,
    /// How the last runs of each Job that runs once have ended, the oldest note first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub jobs: Vec<JobNote>,
    /// Whether the parent's *witness* has been created: a small object (a PodTemplate) in the
    /// parent's namespace that the parent owns. If the witness loses its owner reference, the
    /// operator knows that the parent was deleted with `--cascade=orphan`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub witness: bool,
}

/// A change of a [`ChildRecord`]. Making it twice is the same as making it once.
#[derive(Clone, Debug)]
pub enum ChildRecordChange {
    /// Children are about to be made in these namespaces.
    AddNamespaces {
        /// As in [`ChildRecord::namespaces`].
        namespaces: BTreeSet<String>,
        /// Some of the children will have no owner reference, so the operator must delete them
        /// itself.
        needs_sweep: bool,
    },
    /// These namespaces have no children any more.
    RemoveNamespaces(BTreeSet<String>),
    /// Moves this child to [`ChildNotes::ensured`].
    Ensured(String),
    /// Moves this child to [`ChildNotes::missing`].
    Missing(String),
    /// This child is about to be replaced: stores these fields in [`ChildNotes::carried`].
    Carry(String, Value),
    /// The new child of this name has the carried fields, so they need not be stored any longer.
    CarriedOver(String),
    /// The handler has deleted or released this child, so the notes on it are dropped. A Job's
    /// outcome stays.
    Removed(String),
    /// Replaces the note with this name in [`ChildNotes::jobs`].
    JobEnded(Box<JobNote>),
    /// Sets [`ChildNotes::witness`].
    Witness,
}

impl ChildRecord {
    /// Whether the record says that the parent may have children in `namespace`. `None` is cluster
    /// scope.
    pub fn names(&self, namespace: Option<&str>) -> bool {
        let Some(known) = &self.namespaces else { return false };
        known.contains(namespace.unwrap_or_default()) || known.contains(ANY_NAMESPACE)
    }

    /// Whether the parent has children in too many namespaces to list.
    pub fn names_any_namespace(&self) -> bool {
        self.namespaces.as_ref().is_some_and(|known| known.contains(ANY_NAMESPACE))
    }

    /// The notes, which may be empty.
    pub fn notes(&self) -> &ChildNotes {
        static NONE: ChildNotes = ChildNotes {
            ensured: BTreeSet::new(),
            missing: BTreeSet::new(),
            carried: BTreeMap::new(),
            jobs: Vec::new(),
            witness: false,
        };
        self.notes.as_deref().unwrap_or(&NONE)
    }

    /// Whether a note of this many bytes can be added.
    pub fn has_room_for(&self, bytes: usize) -> bool {
        let used = serde_json::to_vec(self.notes()).map_or(SIZE_LIMIT, |json| json.len());
        used + bytes <= SIZE_LIMIT
    }

    /// Makes a change.
    pub fn apply(&mut self, change: ChildRecordChange) {
        match change {
            ChildRecordChange::AddNamespaces { namespaces, .. } => self.add_namespaces(namespaces),
            ChildRecordChange::RemoveNamespaces(empty) => {
                let known = Arc::make_mut(self.namespaces.get_or_insert_default());
                known.retain(|namespace| !empty.contains(namespace));
            }
            ChildRecordChange::Ensured(child) => {
                self.notes_mut().missing.remove(&child);
                self.notes_mut().ensured.insert(child);
            }
            ChildRecordChange::Missing(child) => {
                self.notes_mut().ensured.remove(&child);
                self.notes_mut().missing.insert(child);
            }
            ChildRecordChange::Carry(child, fields) => {
                self.notes_mut().carried.insert(child, fields);
            }
            ChildRecordChange::CarriedOver(child) => {
                self.notes_mut().carried.remove(&child);
            }
            ChildRecordChange::Removed(child) => {
                let notes = self.notes_mut();
                notes.ensured.remove(&child);
                notes.missing.remove(&child);
                notes.carried.remove(&child);
            }
            ChildRecordChange::JobEnded(note) => note.add_to(&mut self.notes_mut().jobs),
            ChildRecordChange::Witness => self.notes_mut().witness = true,
        }
    }

    /// For the command `retry`: the children in `missing` may be made again, and each Job that has
    /// failed may run again.
    pub(crate) fn retry(&mut self) {
        if self.notes.is_some() {
            self.notes_mut().missing.clear();
            self.notes_mut().jobs.iter_mut().for_each(JobNote::retry);
        }
    }

    fn notes_mut(&mut self) -> &mut ChildNotes {
        Arc::make_mut(self.notes.get_or_insert_default())
    }

    fn add_namespaces(&mut self, namespaces: BTreeSet<String>) {
        let known = Arc::make_mut(self.namespaces.get_or_insert_default());
        known.extend(namespaces);
        // In JSON, each name has two quotes and a comma.
        let size: usize = known.iter().map(|name| name.len() + 3).sum();
        if known.contains(ANY_NAMESPACE) || size > SIZE_LIMIT {
            *known = [ANY_NAMESPACE.to_owned()].into();
        }
    }
}

impl ChildNotes {
    /// The notes that still hold for a parent that was restored from a backup. Its volumes may have
    /// come back without the Secrets whose passwords they depend on. So every child that was ever
    /// ensured stays ensured, and is not silently made again with a new password.
    pub(crate) fn after_restore(&self) -> Self {
        let ensured = self.ensured.union(&self.missing).cloned().collect();
        Self { ensured, ..Self::default() }
    }

    /// Whether any note is about this child.
    pub fn mention(&self, child: &str) -> bool {
        self.ensured.contains(child)
            || self.missing.contains(child)
            || self.carried.contains_key(child)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_frees_only_the_children_that_were_found_missing() {
        let mut record = ChildRecord::default();
        for child in ["secrets/a/there", "secrets/a/gone"] {
            record.apply(ChildRecordChange::Ensured(child.into()));
        }
        record.apply(ChildRecordChange::Missing("secrets/a/gone".into()));
        assert!(record.notes().mention("secrets/a/gone"));
        record.retry();
        assert!(record.notes().mention("secrets/a/there"));
        assert!(!record.notes().mention("secrets/a/gone"));
    }

    #[test]
    fn too_many_namespaces_become_any_namespace() {
        let mut record = ChildRecord::default();
        let namespaces = (0..280).map(|n| format!("{n:063}")).collect();
        record.apply(ChildRecordChange::AddNamespaces { namespaces, needs_sweep: true });
        assert!(record.names_any_namespace() && record.names(Some("other")));
    }
}
