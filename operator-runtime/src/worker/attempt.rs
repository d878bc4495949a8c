//! One attempt of a handler for an object.

use operator_core::{
    json::patch,
    object::Object,
    planner::{Cause, FaultKind, HandlerIndex, HandlerKind, Notice, Outcome, Run, Severity},
    redact::Scrubber,
    status::{Patch, StatusPatch},
};
use parking_lot::Mutex;
use serde_json::Value;
use std::{sync::Arc, time::Duration};
use tokio::sync::mpsc;
use tracing::Instrument;

use super::{Pass, report};
use crate::{
    clock,
    cluster::{Cluster, Resource},
    decode::Erased,
    extract::Context,
    handler::{
        Call, Needs, ObjectExtractor, ObjectScope, RunDependencies, callable::Returned, invoke,
        triggered_span,
    },
    plan_mode,
    registry::{Function, ObjectMatcher, registration::Options},
    store::{Dependencies, Presence},
};

const ON_FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

impl Pass<'_> {
    pub(super) fn call(
        &mut self,
        run: Run,
        object: Arc<Object>,
        decoded: Erased,
    ) -> (Call, ObjectScope) {
        let function = self.functions.function(run.handler);
        let needs = &function.registration.needs;
        let call = function.call_in(self.env, Some(decoded));
        let earlier_secrets = self.earlier_secrets(&object, needs);
        let dependencies =
            function.follows_references().then(|| self.renew_dependencies(run.handler));
        let has_children =
            !needs.children.is_empty() || matches!(function.handler.kind, HandlerKind::Sweep);
        if has_children {
            self.share_child_record();
        }
        let kept = (needs.memo || has_children)
            .then(|| &*self.worker_state.handler_resources.get_or_insert_default());
        let memos = kept.map(|kept| kept.memos.clone());
        let own_writes =
            kept.filter(|_| run.cause == Cause::Reconcile).map(|kept| kept.own_writes.clone());
        let child_record = kept.map(|kept| kept.child_record.clone());
        let (entry, lease) = (self.entry.clone(), self.lease.clone());
        let scope = ObjectScope {
            entry,
            lease,
            object,
            edit: Arc::default(),
            memos,
            own_writes,
            child_record,
            checkpoints: None,
            earlier_secrets,
            dependencies,
        };
        let key = self.resource.rules.handlers[run.handler].key.clone();
        (Call { key, run, ..call }, scope)
    }

    fn renew_dependencies(&mut self, handler: HandlerIndex) -> RunDependencies {
        self.worker_state.keep_between_passes(|saved| {
            let previous = saved.dependencies.extract_if(.., |(known, _)| *known == handler).next();
            let current = Dependencies::default();
            saved.dependencies.push((handler, current.clone()));
            RunDependencies { current, _previous: previous.map(|(_, read)| read) }
        })
    }

    /// Lets go of what was read by handlers that no change of it would wake.
    pub(super) fn drop_needless_dependencies(&mut self) {
        let Some(saved) = self.worker_state.between_passes() else { return };
        let mut all = std::mem::take(&mut saved.dependencies);
        all.retain(|(handler, _)| self.planner(|planner, _| planner.follows_references(*handler)));
        self.worker_state.keep_between_passes(|saved| saved.dependencies = all);
    }

    /// The secret values that the object's earlier calls came by, with those of `object` added.
    /// Only a handler with a `Memo` or `Live` can hold a value whose source has since changed.
    fn earlier_secrets(&mut self, object: &Object, needs: &Needs) -> Option<Arc<Mutex<Scrubber>>> {
        let secrecy = &self.resource.rules.secrecy;
        let follows_own_secrets =
            !secrecy.is_empty() && needs.bound_to_object.contains(&ObjectExtractor::Live);
        if !needs.memo && !follows_own_secrets {
            return None;
        }
        let earlier = self.worker_state.handler_resources.get_or_insert_default().secrets.clone();
        if !secrecy.is_empty() {
            earlier.lock().remember(secrecy.values_of(object));
        }
        Some(earlier)
    }

    pub(super) async fn run_handler(&mut self, run: Run, matcher: &mut ObjectMatcher<'_>) {
        self.run_on(run, self.object.clone(), matcher).await;
    }

    async fn run_on(&mut self, run: Run, seen: Arc<Object>, matcher: &mut ObjectMatcher<'_>) {
        self.lease.check().await;
        let needs = &self.functions.function(run.handler).registration.needs;
        let Ok(decoded) = matcher.decoded(&self.resource.rules.handlers[run.handler]) else {
            return;
        };
        if !self.note_run(&run, &seen) {
            return;
        }
        let (mut call, scope) = self.call(run, seen.clone(), decoded);
        let interruptible = needs.stop
            && !seen.is_deleting()
            && !matches!(self.presence, Presence::Gone | Presence::OutOfScope);
        if interruptible {
            let stop = self.lease.stopping.child_token();
            self.entry.with_tracked(&self.uid, |tracked| {
                tracked.signals.get_or_insert_default().interrupt = Some(stop.clone());
                // The deletion may have come since the plan was made.
                if tracked.is_deleted || tracked.presence == Presence::OutOfScope {
                    stop.cancel();
                }
            });
            call.stop = stop;
        }
        let own_writes = scope.own_writes.clone().map(|writes| (writes.len(), writes));
        call.scope = Some(scope);
        let ticket = self.ticket.take().inspect(|(_, ticket)| ticket.start());
        let (context, outcome) = match self.prediction {
            Some(_) => Box::pin(self.try_out(call)).await,
            None => self.attend(call).await,
        };
        let run = &context.0.run;
        drop(ticket);
        if interruptible {
            self.entry.with_tracked(&self.uid, |tracked| {
                if let Some(signals) = &mut tracked.signals {
                    signals.interrupt = None;
                }
            });
        }
        if own_writes.is_some_and(|(before, writes)| writes.len() != before) {
            self.planner(|planner, _| planner.wrote_children(run.handler));
        }
        self.planner(|planner, _| planner.finished(run, &seen, outcome));
    }

    /// Makes the call, and meanwhile stores its steps and serves the object's daemons.
    pub(super) async fn attend(&mut self, mut call: Call) -> (Context, Outcome) {
        let (cluster, resource) = (self.cluster, self.resource);
        let function = self.functions.function(call.run.handler);
        let (needs, mut checkpoints) = (&function.registration.needs, None);
        let is_attended = call.run.cause == Cause::Delete || self.worker_state.memory.has_daemons();
        if let Some(scope) =
            call.scope.as_mut().filter(|_| needs.steps || !needs.children.is_empty() || is_attended)
        {
            let (sender, receiver) = mpsc::channel(16);
            scope.checkpoints = Some(sender);
            checkpoints = Some(receiver);
        }
        let context = Context::from(call);
        let outcome = match checkpoints {
            None => attempt(cluster, resource, function, &context).await,
            Some(checkpoints) => tokio::select! {
                outcome = attempt(cluster, resource, function, &context) => outcome,
                never = Box::pin(self.serve(&context.0, checkpoints)) => match never {},
            },
        };
        (context, outcome)
    }

    /// Calls the `on::event` handlers for the events that this pass has taken from the inbox.
    pub(super) async fn deliver_events(&mut self) {
        let rules = &self.resource.rules;
        while let Some((kind, stored)) = self.events.pop_front().filter(|_| !self.is_draining()) {
            let object = Arc::new(Object::shared(&stored.json.text()));
            let mut matcher =
                ObjectMatcher::new(&self.functions.handlers, object.json(), None, &object);
            for (index, handler) in
                rules.indexed().filter(|(_, handler)| matches!(handler.kind, HandlerKind::Event))
            {
                let is_own = self.worker_state.memory.take_authorship(stored.version, index);
                if self.planner(|planner, _| planner.wants_event(index, &object, &mut matcher))
                    && !is_own
                {
                    let run = Run::unplanned(
                        index,
                        Cause::Event(kind),
                        clock::now(),
                        handler.retry.timeout,
                    );
                    self.run_on(run, object.clone(), &mut matcher).await;
                }
            }
        }
    }
}

/// Calls the handler and, after its last failure, its `on_failure`.
pub(super) async fn attempt(
    cluster: &Cluster,
    resource: &Resource,
    function: &Function,
    context: &Context,
) -> Outcome {
    let Call { run, key, scope: Some(scope), .. } = &*context.0 else { return Outcome::default() };
    let registration = &function.registration;
    let span = triggered_span(&scope.object, key, Some(&run.trigger));
    span.in_scope(|| tracing::debug!("running"));
    let closing = registration.options.finally.as_ref().filter(|_| run.cause == Cause::Finally);
    let returned =
        invoke(closing.unwrap_or(&registration.call), context).instrument(span.clone()).await;
    let mut outcome = Outcome { ended: clock::now(), ..Outcome::default() };
    let warn = |reason, message| {
        let notice = Notice {
            severity: Severity::Warning,
            reason,
            handler: Some(key.clone()),
            message,
            detail: None,
        };
        report::publish(cluster, resource, &scope.object, notice);
    };
    match returned {
        Ok(returned) => {
            outcome.requeue = returned.requeue;
            match status_patches(returned, &registration.options) {
                Ok(patches) => outcome.patches.extend(patches.into_iter().map(Patch::Status)),
                Err(why) => warn("ResultRejected", context.secrets().scrub(&why)),
            }
        }
        Err(mut fault) => {
            let has_left =
                run.cause != Cause::Finally && !cluster.is_in_scope(scope.entry.namespace());
            if (scope.lease.stopping.is_cancelled() || has_left)
                && fault.kind != FaultKind::Permanent
            {
                fault.kind = FaultKind::Waiting(None);
                outcome.interrupted = true;
            }
            if let Some(hook) = &registration.options.on_failure
                && closing.is_none()
                && !plan_mode::is_on()
                && run.is_last(&resource.rules, &fault, outcome.ended)
            {
                let timeout = resource.rules.handlers[run.handler].retry.timeout;
                let mut call = (*context.0).clone();
                call.misuse.take();
                call.run.last_error = Some(fault.message.clone());
                call.run.time_limit = Some(timeout.unwrap_or(ON_FAILURE_TIMEOUT));
                if let Err(failed) = invoke(hook, &call.into()).instrument(span).await {
                    warn(
                        "HandlerFailed",
                        format!("its `on_failure` failed too: {}", failed.message),
                    );
                }
            }
            outcome.fault = Some(fault);
        }
    }
    outcome.patches.extend(context.0.take_edits());
    outcome
}

fn status_patches(returned: Returned, options: &Options) -> Result<Vec<StatusPatch>, String> {
    let Some(result) = returned.json else { return Ok(Vec::new()) };
    let mut result = result.map_err(|error| format!("its result is not JSON: {error}"))?;
    let mut variants = returned.variants;
    if let Some(key) = options.status {
        result = patch::under(key, result);
        variants = variants.into_iter().map(|variant| variant.under(key)).collect();
    }
    match result {
        Value::Null => Ok(Vec::new()),
        Value::Object(members) if options.replace == Some(true) => {
            Ok(StatusPatch::replacing_all(members).collect())
        }
        Value::Object(_) => Ok(StatusPatch::merging(result, variants).collect()),
        _ => Err("its result is not a map, so it cannot be merged into the status; give it a \
                  place with `status = \"key\"`"
            .into()),
    }
}
