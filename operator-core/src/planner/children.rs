//! What a parent's record keeps about its children: where they are, and how they are to be deleted.

use std::{collections::BTreeSet, sync::Arc};

use super::{Planner, Run};
use crate::{
    children::Cascade,
    object::Object,
    stored::child_record::{ChildRecord, ChildRecordChange},
};

/// The step in the sweep's entry which says that the parent must wait for its children.
const FOREGROUND: &str = "foreground";

impl Run {
    /// For the sweep: whether the parent is being deleted with `--cascade=foreground`.
    pub fn is_foreground(&self) -> bool {
        self.steps.contains_key(FOREGROUND)
    }
}

impl Planner<'_> {
    /// What the record says about the children.
    pub fn child_record(&self) -> ChildRecord {
        self.memory.record.children()
    }

    /// Reads the record. Returns `false` if the object's children must be left alone for now.
    pub fn may_touch_children(&mut self, object: &Object) -> bool {
        self.observe(object)
            && !object.is_paused_for(&self.rules.operator)
            && !self.memory.is_out_of_scope
    }

    /// Reads the record. Returns the other namespaces in which the object has children; `None` if
    /// that could be any.
    pub fn child_namespaces(&mut self, object: &Object) -> Option<Arc<BTreeSet<String>>> {
        self.observe(object);
        let record = &self.memory.record;
        if record.children().names_any_namespace() {
            return None;
        }
        let is_unknown = self.lacks_child_namespaces(object) || record.copied_from.is_some();
        record.child_namespaces.clone().or((!is_unknown).then(Arc::default))
    }

    /// Whether the object may have children in other namespaces from a release that did not record
    /// those.
    pub fn lacks_child_namespaces(&self, object: &Object) -> bool {
        let has_sweep = self.rules.sweeps().any(|sweep| self.memory.known(sweep).is_some());
        let may_have_some =
            has_sweep || (object.namespace().is_none() && self.memory.existed_at_start);
        may_have_some && self.memory.record.child_namespaces.is_none()
    }

    /// Changes what the record says about the children. If some are to have no owner reference,
    /// the sweep becomes due, so that they are deleted before the finalizer is removed.
    pub fn change_child_record(&mut self, change: ChildRecordChange) {
        let needs_sweep =
            matches!(change, ChildRecordChange::AddNamespaces { needs_sweep: true, .. });
        self.memory.record.change_children(|children| children.apply(change));
        self.memory.kept = true;
        if needs_sweep && let Some(sweep) = self.rules.sweeps().next() {
            self.memory.entry(sweep).done = false;
        }
    }

    /// Records how the object is being deleted. The garbage collector removes the finalizer that
    /// says so within moments, so after a restart only the record shows it.
    pub(super) fn record_cascade(&mut self, object: &Object) {
        let memory = &mut *self.memory;
        if object.is_deleting() {
            memory
                .note_cascade(Cascade::of(|wanted| object.finalizers().any(|name| name == wanted)));
        }
        let (Some(cascade), Some(sweep)) = (memory.cascade, self.rules.sweeps().next()) else {
            return;
        };
        if memory.known(sweep).is_none_or(|entry| entry.done) {
            return;
        }
        match cascade {
            Cascade::Foreground => {
                memory.unsaved |=
                    memory.open(sweep).steps.insert(FOREGROUND.into(), true.into()).is_none()
            }
            Cascade::Orphan => {
                let entry = memory.entry(sweep);
                entry.done = true;
                entry.open = None;
                memory.unsaved = true;
            }
        }
    }
}
