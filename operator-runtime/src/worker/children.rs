//! What a pass does for an object's children before any handler runs.

use std::sync::Arc;

use operator_core::{
    backoff::Backoff,
    planner::{Cause, HandlerKind, Notice, Run, Severity},
    time::Time,
};
use tokio::sync::mpsc;

use super::{Pass, report};
use crate::{
    children::claim,
    clock,
    decode::Erased,
    extract::Context,
    handler::{Call, ObjectScope},
    store::{ChildrenRequest, NewChildren, Presence},
};

impl Pass<'_> {
    /// Gives marks to the children that lack them, so that `list` shows them and the watch sees
    /// them. The error is the time at which to retry.
    pub(super) async fn claim_children(&mut self) -> Result<(), Time> {
        let sweep = self
            .resource
            .rules
            .indexed()
            .find(|(_, handler)| matches!(handler.kind, HandlerKind::Sweep));
        let Some((index, _)) =
            sweep.filter(|_| self.planner(|planner, object| planner.may_touch_children(object)))
        else {
            return Ok(());
        };
        let run = Run::unplanned(index, Cause::Resume, clock::now(), None);
        let (call, scope) = self.call(run, self.object.clone(), Erased::new(Arc::new(())));
        let (sender, checkpoints) = mpsc::channel(1);
        let own_writes =
            self.worker_state.handler_resources.as_ref().map(|kept| kept.own_writes.clone());
        let context = Context::from(Call {
            scope: Some(ObjectScope { checkpoints: Some(sender), own_writes, ..scope }),
            ..call
        });
        if self.planner(|planner, object| planner.lacks_child_namespaces(object)) {
            let namespaces = claim::namespaces(&context);
            if !namespaces.is_empty() || self.object.namespace().is_some() {
                self.note_children(NewChildren { namespaces, sweep: false });
                self.share_child_record();
            }
        }
        // An object that none of a kind's makers is for may belong to another installation.
        let (functions, object) = (self.functions, self.object.clone());
        let mut kinds = Vec::new();
        for kind in &self.resource.child_kinds {
            let id = &self.cluster.resources[*kind].id;
            let is_handled =
                functions.makers_of(id).any(|maker| maker.handler.filter.selects(&object));
            kinds.push(claim::ChildKind {
                index: *kind,
                takes_new: is_handled,
                pruner: functions.sole_maker_of(id),
            });
        }
        let is_leaving = object.is_deleting() || self.presence == Presence::Gone;
        let claimed = if is_leaving || self.is_draining() {
            Ok(())
        } else {
            tokio::select! {
                claimed = claim::all(&context, &kinds) => claimed,
                never = self.serve(&context.0, checkpoints) => match never {},
            }
        };
        let Err(error) = claimed else {
            self.worker_state.must_claim_children = false;
            return Ok(());
        };
        // To wait for a refusal to end could stop the handlers for good.
        self.worker_state.must_claim_children = claim::will_pass(&error);
        let sequel = if self.worker_state.must_claim_children {
            "retrying"
        } else {
            "going on without that"
        };
        let message = format!("{error:#}; {sequel}");
        let notice = Notice {
            severity: Severity::Warning,
            reason: "ChildNotMarked",
            handler: None,
            message,
            detail: None,
        };
        report::publish(self.cluster, self.resource, &object, notice);
        if self.worker_state.must_claim_children {
            Err(clock::now() + Backoff::CONNECTION.delay(4, object.uid()))
        } else {
            Ok(())
        }
    }

    pub(super) fn note_children(&mut self, NewChildren { namespaces, sweep }: NewChildren) {
        self.planner(|planner, _| planner.note_children(namespaces, sweep));
    }

    /// Lets running handlers see what the record now says.
    pub(super) fn share_child_record(&mut self) {
        let record = self.planner(|planner, _| planner.child_record());
        *self.worker_state.handler_resources.get_or_insert_default().child_record.lock() = record;
    }

    fn daemons_requests(&mut self) -> Option<&mut Vec<ChildrenRequest>> {
        Some(&mut self.worker_state.handler_resources.as_mut()?.checkpoints)
    }

    /// Answers the daemons that wait to make children in other namespaces.
    pub(super) async fn serve_daemons(&mut self) {
        // A request stays in the list until it is answered, since this can be cancelled.
        while let Some((children, _)) =
            self.daemons_requests().and_then(|requests| requests.last_mut())
        {
            let children =
                NewChildren { namespaces: std::mem::take(&mut children.namespaces), ..*children };
            self.note_children(children);
            let stored = Box::pin(self.store_checkpoint()).await;
            if let Some((_, reply)) = self.daemons_requests().and_then(Vec::pop) {
                // The daemon may have stopped waiting.
                let _ = reply.send(stored);
            }
        }
    }
}
