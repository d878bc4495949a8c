//! The worker's side of running a handler.
//!
//! Before the call, the worker gathers what the handler's extractors need into a [`Call`] and an
//! [`ObjectScope`]. It allocates only what that handler's parameters need. After the call, the
//! worker gives the outcome to the planner, which decides the next step. `attempt.rs` makes the
//! call itself.

use std::sync::Arc;

use operator_core::{
    object::Object,
    planner::{Cause, Event, HandlerIndex, HandlerKind, Lifecycle, Outcome, Run},
    redact::Scrubber,
    resource::ResourceId,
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

/// A *checkpoint* is a running handler's request to have something stored (see `checkpoint.rs`). A
/// handler with this many requests queued waits before it can send another.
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
        // If the object is already deleted or out of scope, the handler is there to clean up. Its
        // `Stop` must not be set, so none is registered.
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

    /// Calls the handler and waits for its outcome. Meanwhile the worker stores the handler's
    /// checkpoints, looks after the object's daemons, and may cancel the call: see `during.rs`.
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

    /// Prepares a call on `object`, whose decoded form is `decoded`. The caller fills in the rest
    /// of the `ObjectScope`, and then sets it as the call's `scope`.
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
            after_success: None,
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
        if needs.children.iter().any(ResourceId::is_job) {
            scope.after_success = Some(Arc::default());
        }
        if needs.memo || has_children {
            let resources = self.worker_state.resources();
            scope.memos = Some(resources.memos.clone());
            scope.own_writes = Some(resources.own_writes.clone());
        }
        let key = self.resource.rules.handlers[run.handler].key.clone();
        (Call { key, run, ..call }, scope)
    }

    /// Makes the `Stop` token for the handler that is about to run. The token is cancelled when
    /// this replica begins to give up the Lease. It is also put into the store, which cancels it
    /// when the object is deleted or its namespace leaves the operator's scope.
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

    /// Starts an empty list of what `handler` reads through `Refs`. The previous run's list is kept
    /// until the new call ends, so that reading the same objects again needs no request.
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

    /// Drops the `Refs` dependencies of each handler that can no longer be woken. For example, a
    /// create handler that has succeeded does not run again when a Secret that it read changes.
    pub(super) fn drop_needless_dependencies(&mut self) {
        let Some(subscriptions) = self.worker_state.existing_subscriptions() else { return };
        let mut by_handler = std::mem::take(&mut subscriptions.dependencies);
        by_handler.retain(|(handler, _)| self.planner(|planner| planner.can_be_woken(*handler)));
        self.worker_state.subscriptions().dependencies = by_handler;
    }

    /// The secret values that the object's earlier calls have seen, with those of `object` added.
    ///
    /// A handler with a `Memo` or `Live` may quote a password that has since been changed, and that
    /// password must be scrubbed too. Returns `None` if the handler can see no values but those in
    /// `object`.
    fn earlier_secrets(&mut self, object: &Object, needs: &Needs) -> Option<Arc<Mutex<Scrubber>>> {
        let secrecy = &self.resource.rules.secrecy;
        let follows_own_secrets =
            !secrecy.is_empty() && needs.bound_to_object.contains(&ObjectExtractor::Live);
        // Handlers see the object with earlier results laid over it, even if the server has not
        // stored those results yet. Such a result may have a value in a `sensitive` field too.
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
