//! What a worker does for an object's *children*, which are the objects that its handlers make.
//!
//! Before any handler runs, the worker *claims* the children that lack the operator's label or
//! annotation, such as those restored from a backup: it adds both. The worker also keeps the part
//! about children in the object's *record*, the annotation with the handlers' progress.
//!
//! The *sweep* is a built-in handler. When the object is deleted, the sweep deletes the children
//! that have no owner reference, such as those in other namespaces.

use std::sync::Arc;

use operator_core::{
    backoff::Backoff,
    planner::{Cause, Event, HandlerIndex, HandlerKind, Notice, Reason, Run},
    stored::child_record::ChildRecordChange,
    time::Time,
};
use tokio::sync::mpsc;

use super::{Pass, report};
use crate::{
    children::{claim, places},
    clock,
    decode::Erased,
    extract::Context,
    handler::{Call, ObjectScope},
};

/// The wait before a failed claim is retried does not grow. It is always the connection back-off
/// for this many failures in a row, which is about two seconds.
const FAILURES_FOR_BACKOFF: u32 = 4;

impl<'a> Pass<'a> {
    /// Labels and annotates the children that need it, so that `Children::list` and the watch show
    /// them. The error is the time at which to retry.
    pub(super) async fn claim_children(&mut self) -> Result<(), Time> {
        // A resource has a sweep only if some handler takes `Children`. Without a sweep, there is
        // nothing to claim.
        let mut handlers = self.resource.rules.indexed();
        let sweep = handlers.find(|(_, handler)| matches!(handler.kind, HandlerKind::Sweep));
        let Some((sweep, _)) = sweep else { return Ok(()) };
        if !self.planner(|planner| planner.may_touch_children()) {
            return Ok(());
        }
        self.backfill_child_namespaces();
        let claimed = if self.lifecycle().is_deleted() || self.is_draining() {
            Ok(())
        } else {
            self.claim_as(sweep).await
        };
        let Err(error) = claimed else {
            self.worker_state.must_claim_children = false;
            return Ok(());
        };

        // No handler runs while the claim is being retried. So only a passing error, such as a
        // conflict or an outage, is retried. A 403, say, would block the handlers for ever.
        let will_retry = claim::will_pass(&error);
        self.worker_state.must_claim_children = will_retry;
        let sequel = if will_retry { "retrying" } else { "going on without that" };
        let notice = Notice::new(Reason::ChildNotMarked, None, format!("{error:#}; {sequel}"));
        report::publish(self.cluster, self.resource, &self.object, notice);
        if will_retry {
            Err(clock::now() + Backoff::CONNECTION.delay(FAILURES_FOR_BACKOFF, self.object.uid()))
        } else {
            Ok(())
        }
    }

    /// Adds `childNamespaces` to a record that an older release wrote without that field. The
    /// namespaces are taken from the children that are in the store.
    fn backfill_child_namespaces(&mut self) {
        if !self.planner(|planner| planner.lacks_child_namespaces()) {
            return;
        }
        let namespaces = places::in_store(self.cluster, self.resource, &self.object);
        if !namespaces.is_empty() || self.object.namespace().is_some() {
            let change = ChildRecordChange::AddNamespaces { namespaces, needs_sweep: false };
            self.change_child_record(change);
        }
    }

    /// Claims the children of every kind. The code that writes children needs a handler's
    /// `Context`, so this builds a context for the sweep, without calling the sweep.
    async fn claim_as(&mut self, sweep: HandlerIndex) -> anyhow::Result<()> {
        let run = Run::unplanned(sweep, Cause::Resume, clock::now(), None);
        let (call, scope) = self.call(run, self.object.clone(), Erased::new(Arc::new(())));
        let (sender, checkpoints) = mpsc::channel(1);
        let own_writes = Some(self.worker_state.resources().own_writes.clone());
        let scope = ObjectScope { checkpoints: Some(sender), own_writes, ..scope };
        let context = Context::from(Call { scope: Some(scope), ..call });
        let kinds = self.kinds_to_claim();
        tokio::select! {
            claimed = claim::all(&context, &kinds) => claimed,
            _cancelled = self.serve(&context.call, Some(checkpoints)) => Ok(()),
        }
    }

    fn kinds_to_claim(&self) -> Vec<claim::ChildKind<'a>> {
        let functions = self.functions;
        let mut kinds = Vec::new();
        for index in &self.resource.child_kinds {
            let id = &self.cluster.resources[*index].id;
            // Children are restored or adopted only if a handler that makes this kind selects the
            // parent. Otherwise the parent may belong to another installation of the operator.
            let takes_new =
                functions.makers_of(id).any(|maker| maker.handler.filter.selects(&self.object));
            let pruner = functions.pruner_of_adopted(id);
            kinds.push(claim::ChildKind { index: *index, takes_new, pruner });
        }
        kinds
    }

    /// Tells the planner to change what the record says about children. This writes nothing.
    pub(super) fn change_child_record(&mut self, mut change: ChildRecordChange) {
        // The handler found no children in these namespaces, but a daemon may have begun to create
        // a child in one of them since. Such a namespace must stay in the record.
        if let ChildRecordChange::RemoveNamespaces(empty) = &mut change {
            let parent_state = self.worker_state.resources().parent_state.clone();
            empty.retain(|name| !parent_state.lock().may_be_writing_in(name));
            let in_use = places::in_store(self.cluster, self.resource, &self.object);
            empty.retain(|name| !in_use.contains(name));
        }
        self.tell_planner(Event::ChildRecordChanged(change));
    }

    /// Copies what the record now says about children into `ParentState`, where running handlers
    /// read it.
    pub(super) fn share_child_record(&mut self) {
        let record = self.planner(|planner| planner.child_record());
        self.worker_state.resources().parent_state.lock().record = record;
    }
}
