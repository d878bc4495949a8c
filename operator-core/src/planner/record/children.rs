//! What a parent's record keeps about its children: where they are, and how they are to be deleted.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    children::Cascade,
    planner::{Planner, Run},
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
        self.memory.handlers.record().children()
    }

    /// Reads the record. Returns `false` if the object's children must be left alone for now.
    pub fn may_touch_children(&mut self) -> bool {
        self.read_object() && !self.is_paused() && !self.lifecycle.is_out_of_scope()
    }

    /// Reads the record. Returns the other namespaces in which the object has children; `None` if
    /// that could be any.
    pub fn child_namespaces(&mut self) -> Option<Arc<BTreeSet<String>>> {
        self.read_object();
        let record = self.memory.handlers.record();
        if record.children().names_any_namespace() {
            return None;
        }
        match &record.child_namespaces {
            Some(namespaces) => Some(namespaces.clone()),
            None if self.lacks_child_namespaces() || record.copied_from.is_some() => None,
            None => Some(Arc::default()),
        }
    }

    /// Whether the object may have children in other namespaces from a release that did not record
    /// those.
    pub fn lacks_child_namespaces(&self) -> bool {
        let is_old_and_cluster_scoped =
            self.object.namespace().is_none() && self.memory.sighting.existed_at_start();
        (self.has_sweep() || is_old_and_cluster_scoped)
            && self.memory.handlers.record().child_namespaces.is_none()
    }

    /// Whether the object has children that no owner reference covers, which the sweep must delete.
    pub(crate) fn has_sweep(&self) -> bool {
        self.rules.sweep().is_some_and(|sweep| self.memory.handlers.has(sweep))
    }

    pub(crate) fn on_child_record_changed(&mut self, change: ChildRecordChange) {
        let needs_sweep =
            matches!(change, ChildRecordChange::AddNamespaces { needs_sweep: true, .. });
        let handlers = &mut self.memory.handlers;
        handlers.record_mut().change_children(|children| children.apply(change));
        handlers.need_record();
        if needs_sweep && let Some(sweep) = self.rules.sweep() {
            handlers.entry(sweep).done = false;
        }
    }

    /// Records how the object is being deleted. The garbage collector removes the finalizer that
    /// says so within moments, so after a restart only the record shows it.
    pub(crate) fn record_cascade(&mut self) {
        let Some(cascade) = self.lifecycle.cascade() else { return };
        let Some(sweep) = self.rules.sweep() else { return };
        let handlers = &mut self.memory.handlers;
        if !handlers.has(sweep) || handlers.is_done(sweep) {
            return;
        }
        match cascade {
            Cascade::Foreground => {
                let known = handlers.open(sweep).steps.insert(FOREGROUND.into(), true.into());
                if known.is_none() {
                    handlers.mark_record_behind();
                }
            }
            Cascade::Orphan => {
                let entry = handlers.entry(sweep);
                entry.done = true;
                entry.open = None;
                handlers.mark_record_behind();
            }
        }
    }
}
