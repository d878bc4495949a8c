//! The worker's side of running a handler.
//!
//! Before the call, the worker gathers what the handler's extractors need into a [`Call`] and an
//! [`ObjectScope`]. It allocates only what that handler has declared. After the call, it gives the
//! outcome to the planner. `attempt.rs` makes the call itself.

use std::sync::Arc;

use operator_core::{
    object::Object,
    planner::{Cause, Event, HandlerIndex, HandlerKind, Lifecycle, Outcome, Run},
    redact::Scrubber,
};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::{Pass, attempt::attempt};
use crate::{
    decode::Erased,
    extract::Context,
    handler::{Call, Needs, ObjectExtractor, ObjectScope, Omissions, RunDependencies},
    registry::ObjectMatcher,
    store::{Dependencies, Presence},
};

/// A handler that has this many checkpoints unanswered waits before it can send another.
const PENDING_CHECKPOINTS: usize = 16;

impl Pass<'_> {
    /// Runs a handler on the state `seen`, which `matcher` decodes, and tells the planner how the
    /// run ended.
    pub(super) async fn run_handler(
        &mut self,
        run: Run,
        seen: Arc<Object>,
        matcher: &mut ObjectMatcher<'_>,
    ) {
        self.lease.check().await;
        let needs = &self.functions.function(run.handler).registration.needs;
        // The planner has already reported a state that does not decode.
        let Ok(decoded) = matcher.decoded(&self.resource.rules.handlers[run.handler]) else {
            return;
        };
        if self.predicts_without_calling(&run, &seen) {
            return;
        }
        let (mut call, mut scope) = self.call(run, seen.clone(), decoded);
        scope.is_partial = matcher.is_partial();
        // A handler that starts for a leaving object is cleaning up, and is not told to stop.
        let is_interruptible = needs.stop && self.lifecycle() == Lifecycle::Live;
        if is_interruptible {
            call.stop = self.register_stop();
        }
        let own_writes = scope.own_writes.clone();
        let writes_before = own_writes.as_ref().map(|writes| writes.len());
        call.scope = Some(scope);

        let ticket = self.ticket.take();
        if let Some((_, ticket)) = &ticket {
            ticket.start();
        }
        let (context, mut outcome) = match self.prediction {
            Some(_) => Box::pin(self.try_out(call)).await,
            None => self.attend(call).await,
        };
        // This frees the handler's place under its `concurrency`.
        drop(ticket);

        if is_interruptible {
            self.unregister_stop();
        }
        outcome.has_written_children = own_writes.map(|writes| writes.len()) != writes_before;
        self.tell_planner(Event::Finished { run: &context.call.run, seen: &seen, outcome });
    }

    /// Makes the call. Meanwhile the worker does what `during.rs` describes.
    pub(super) async fn attend(&mut self, mut call: Call) -> (Context, Outcome) {
        let cluster = self.cluster;
        let resource = self.resource;
        let function = self.functions.function(call.run.handler);
        let needs = &function.registration.needs;
        let has_checkpoints = needs.steps
            || !needs.children.is_empty()
            || needs.bound_to_object.contains(&ObjectExtractor::Edit)
            || call.run.cause == Cause::Delete;
        let mut checkpoints = None;
        if has_checkpoints && let Some(scope) = &mut call.scope {
            let (sender, receiver) = mpsc::channel(PENDING_CHECKPOINTS);
            scope.checkpoints = Some(sender);
            checkpoints = Some(receiver);
        }
        let context = Context::from(call);
        let outcome = tokio::select! {
            biased;
            outcome = attempt(cluster, resource, function, &context) => outcome,
            cancelled = self.serve(&context.call, checkpoints) => cancelled,
        };
        (context, outcome)
    }

    /// Prepares a call on `object`, whose decoded form is `decoded`. The caller completes the scope
    /// and puts it into the call.
    pub(super) fn call(
        &mut self,
        run: Run,
        object: Arc<Object>,
        decoded: Erased,
    ) -> (Call, ObjectScope) {
        let function = self.functions.function(run.handler);
        let needs = &function.registration.needs;
        let call = function.call_in(self.env, Some(decoded));
        let mut scope = ObjectScope {
            entry: self.entry.clone(),
            lease: self.lease.clone(),
            earlier_secrets: self.earlier_secrets(&object, needs),
            object,
            edit: Arc::default(),
            memos: None,
            own_writes: None,
            parent_state: None,
            is_partial: false,
            omissions: None,
            wait_note: if needs.member_kinds.is_empty() { None } else { Some(Arc::default()) },
            checkpoints: None,
            dependencies: None,
        };
        if function.follows_references() {
            scope.dependencies = Some(self.renew_dependencies(run.handler));
        }
        let has_children =
            !needs.children.is_empty() || matches!(function.handler.kind, HandlerKind::Sweep);
        if has_children {
            self.share_child_record();
            scope.parent_state = Some(self.worker_state.resources().parent_state.clone());
            scope.omissions = Some(Arc::new(Omissions::new(run.cause == Cause::Daemon)));
        }
        if needs.memo || has_children {
            let resources = self.worker_state.resources();
            scope.memos = Some(resources.memos.clone());
            scope.own_writes = Some(resources.own_writes.clone());
        }
        let key = self.resource.rules.handlers[run.handler].key.clone();
        (Call { key, run, ..call }, scope)
    }

    /// A `Stop` for the handler that is about to run. It is set when a drain begins, and the store
    /// sets it when the object is deleted or leaves the scope.
    fn register_stop(&self) -> CancellationToken {
        let stop = self.lease.stopping.child_token();
        self.entry.with_tracked(&self.uid, |tracked| {
            tracked.signals.get_or_insert_default().interrupt = Some(stop.clone());
            // The deletion may have come since the planner chose this step.
            if tracked.is_deleted || tracked.presence == Presence::OutOfScope {
                stop.cancel();
            }
        });
        stop
    }

    fn unregister_stop(&self) {
        self.entry.with_tracked(&self.uid, |tracked| {
            if let Some(signals) = &mut tracked.signals {
                signals.interrupt = None;
            }
        });
    }

    /// Starts an empty list of what `handler` reads through `Refs`. The list of its last run goes
    /// to the call, and is dropped with the call.
    fn renew_dependencies(&mut self, handler: HandlerIndex) -> RunDependencies {
        let by_handler = &mut self.worker_state.subscriptions().dependencies;
        let position = by_handler.iter().position(|(reader, _)| *reader == handler);
        let mut previous = None;
        if let Some(position) = position {
            let (_, dependencies) = by_handler.remove(position);
            previous = Some(dependencies);
        }
        let current = Dependencies::default();
        by_handler.push((handler, current.clone()));
        RunDependencies { current, _previous: previous }
    }

    /// Stops following what a handler has read, if no change of it would run that handler again. A
    /// create handler that has succeeded is an example.
    pub(super) fn drop_needless_dependencies(&mut self) {
        let Some(subscriptions) = self.worker_state.existing_subscriptions() else { return };
        let mut by_handler = std::mem::take(&mut subscriptions.dependencies);
        by_handler.retain(|(handler, _)| self.planner(|planner| planner.can_be_woken(*handler)));
        self.worker_state.subscriptions().dependencies = by_handler;
    }

    /// The secret values that the object's earlier calls have seen, with those of `object` added.
    ///
    /// A handler with a `Memo` or `Live` may quote a password that has since been changed, and that
    /// password must be scrubbed too. Any other handler sees only present values, and gets `None`.
    fn earlier_secrets(&mut self, object: &Object, needs: &Needs) -> Option<Arc<Mutex<Scrubber>>> {
        let secrecy = &self.resource.rules.secrecy;
        let follows_own_secrets =
            !secrecy.is_empty() && needs.bound_to_object.contains(&ObjectExtractor::Live);
        // A result that is not stored yet may have a value in a `sensitive` field too.
        let overlaid =
            if secrecy.is_empty() { None } else { self.planner(|planner| planner.overlaid()) };
        if !needs.memo && !follows_own_secrets && overlaid.is_none() {
            return None;
        }
        let earlier = self.worker_state.resources().secrets.clone();
        if !secrecy.is_empty() {
            for state in overlaid.iter().chain([object]) {
                earlier.lock().remember(secrecy.values_of(state));
            }
        }
        Some(earlier)
    }
}
