//! What a pass does for an object's children: it has them marked before any handler runs, and it
//! writes what handlers ask to have in the record about them.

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

/// Marking is retried after the wait for this many failures, which is about two seconds.
const RETRY_STEP: u32 = 4;

impl<'a> Pass<'a> {
    /// Gives marks to the children that lack them, so that `list` shows them and the watch sees
    /// them. The error is the time at which to retry.
    pub(super) async fn claim_children(&mut self) -> Result<(), Time> {
        // Exactly the resources whose handlers have `Children` have a sweep.
        let mut handlers = self.resource.rules.indexed();
        let sweep = handlers.find(|(_, handler)| matches!(handler.kind, HandlerKind::Sweep));
        let Some((sweep, _)) = sweep else { return Ok(()) };
        if !self.planner(|planner| planner.may_touch_children()) {
            return Ok(());
        }
        self.record_namespaces_of_format_1();
        let claimed = if self.lifecycle().is_deleted() || self.is_draining() {
            Ok(())
        } else {
            self.claim_as(sweep).await
        };
        let Err(error) = claimed else {
            self.worker_state.must_claim_children = false;
            return Ok(());
        };

        // To wait for a refusal to end could stop the handlers for good.
        let retries = claim::will_pass(&error);
        self.worker_state.must_claim_children = retries;
        let sequel = if retries { "retrying" } else { "going on without that" };
        let notice = Notice::new(Reason::ChildNotMarked, None, format!("{error:#}; {sequel}"));
        report::publish(self.cluster, self.resource, &self.object, notice);
        if retries {
            Err(clock::now() + Backoff::CONNECTION.delay(RETRY_STEP, self.object.uid()))
        } else {
            Ok(())
        }
    }

    /// A record from before the member `childNamespaces` gets those of the children that exist.
    fn record_namespaces_of_format_1(&mut self) {
        if !self.planner(|planner| planner.lacks_child_namespaces()) {
            return;
        }
        let namespaces = places::in_store(self.cluster, self.resource, &self.object);
        if !namespaces.is_empty() || self.object.namespace().is_some() {
            let change = ChildRecordChange::AddNamespaces { namespaces, needs_sweep: false };
            self.change_child_record(change);
        }
    }

    /// Marking needs a call's context, so it borrows that of the sweep.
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
            // An object that no maker of the kind selects may belong to another installation.
            let takes_new =
                functions.makers_of(id).any(|maker| maker.handler.filter.selects(&self.object));
            let pruner = functions.pruner_of_adopted(id);
            kinds.push(claim::ChildKind { index: *index, takes_new, pruner });
        }
        kinds
    }

    pub(super) fn change_child_record(&mut self, mut change: ChildRecordChange) {
        // Since the handler found a namespace empty, a daemon may have begun a child there.
        if let ChildRecordChange::RemoveNamespaces(empty) = &mut change {
            let parent_state = self.worker_state.resources().parent_state.clone();
            empty.retain(|name| !parent_state.lock().may_be_writing_in(name));
            let in_use = places::in_store(self.cluster, self.resource, &self.object);
            empty.retain(|name| !in_use.contains(name));
        }
        self.tell_planner(Event::ChildRecordChanged(change));
    }

    /// Lets running handlers see what the record now says.
    pub(super) fn share_child_record(&mut self) {
        let record = self.planner(|planner| planner.child_record());
        self.worker_state.resources().parent_state.lock().record = record;
    }
}
