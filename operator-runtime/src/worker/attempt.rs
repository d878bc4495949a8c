//! One attempt of a handler for an object.

use std::{sync::Arc, time::Duration};

use anyhow::anyhow;
use operator_core::{
    object::Object,
    patch,
    plan::{Cause, FaultKind, Kind, Notice, Outcome, Recovery, Run, Severity},
};
use serde_json::Value;
use tokio::sync::mpsc;
use tracing::Instrument;

use super::{Turn, report};
use crate::{
    Permanent, clock,
    cluster::{Cluster, Resource},
    decode::Erased,
    extract::Context,
    handler::{Call, Checkpoint, Errand, Visit, invoke, span},
    registry::{Function, Judgement},
    store::Presence,
};

const CHECKPOINT_TRIES: usize = 12;
const ON_FAILURE_TIMEOUT: Duration = Duration::from_secs(60);

impl Turn<'_> {
    pub(super) fn call(&mut self, run: Run, object: Arc<Object>, decoded: Erased) -> (Call, Visit) {
        let function = self.functions.function(run.handler);
        let needs = &function.entry.needs;
        let belongings = (needs.memo || !needs.children.is_empty())
            .then(|| &*self.mind.belongings.get_or_insert_default());
        let visit = Visit {
            slot: self.slot.clone(),
            term: self.term.clone(),
            object,
            edit: Arc::default(),
            memos: belongings.map(|belongings| belongings.memos.clone()),
            own_writes: belongings
                .filter(|_| run.cause == Cause::Reconcile)
                .map(|belongings| belongings.own_writes.clone()),
            errands: None,
        };
        let key = self.watched.rules.handlers[run.handler].key.clone();
        (Call { key, run, ..function.call_in(self.env, Some(decoded)) }, visit)
    }

    pub(super) async fn run(&mut self, run: Run, judgement: &mut Judgement<'_>) {
        let object = self.object.clone();
        self.run_on(run, object, judgement).await;
    }

    async fn run_on(&mut self, run: Run, seen: Arc<Object>, judgement: &mut Judgement<'_>) {
        self.term.check().await;
        let (cluster, watched) = (self.cluster, self.watched);
        let function = self.functions.function(run.handler);
        let needs = &function.entry.needs;
        let Ok(decoded) = judgement.decoded(&watched.rules.handlers[run.handler]) else { return };
        let (mut call, mut visit) = self.call(run, seen.clone(), decoded);
        let interruptible = needs.stop && !seen.is_deleting() && self.presence != Presence::Gone;
        if interruptible {
            let stop = self.term.stopping.child_token();
            self.slot.with_life(&self.uid, |life| {
                life.signals.get_or_insert_default().interrupt = Some(stop.clone())
            });
            call.stop = stop;
        }
        let mut errands = None;
        if needs.steps || !needs.children.is_empty() {
            let (sender, receiver) = mpsc::channel(16);
            (visit.errands, errands) = (Some(sender), Some(receiver));
        }
        let own_writes = visit.own_writes.clone().map(|writes| (writes.len(), writes));
        let context = Context::from(Call { visit: Some(visit), ..call });
        let run = &context.0.run;
        let outcome = match errands {
            None => attempt(cluster, watched, function, &context).await,
            Some(errands) => tokio::select! {
                outcome = attempt(cluster, watched, function, &context) => outcome,
                never = Box::pin(self.serve(run, errands)) => never,
            },
        };
        if interruptible {
            self.slot.with_life(&self.uid, |life| {
                life.signals.iter_mut().for_each(|signals| signals.interrupt = None)
            });
        }
        if own_writes.is_some_and(|(before, writes)| writes.len() != before) {
            self.planner(|planner, _| planner.wrote_children(run.handler));
        }
        self.planner(|planner, _| planner.finished(run, &seen, outcome));
    }

    /// Stores what the running handler asks to have stored. It never returns.
    async fn serve(&mut self, run: &Run, mut errands: mpsc::Receiver<Errand>) -> Outcome {
        while let Some((checkpoint, reply)) = errands.recv().await {
            // The handler may have stopped waiting.
            let _ = reply.send(self.checkpoint(run, checkpoint).await);
        }
        std::future::pending().await
    }

    async fn checkpoint(&mut self, run: &Run, checkpoint: Checkpoint) -> anyhow::Result<()> {
        match checkpoint {
            Checkpoint::Sweep => self.planner(|planner, _| planner.arm_sweep()),
            Checkpoint::Step(id, result) => {
                self.planner(|planner, object| planner.step_finished(run, object, &id, result))
                    .map_err(|why| Permanent::new(why.to_string()))?;
            }
        }
        for _ in 0..CHECKPOINT_TRIES {
            let Some(write) = self.planner(|planner, object| planner.checkpoint(object)) else {
                return Ok(());
            };
            match self.write(&write).await {
                Ok(()) => {}
                Err((failure, Recovery::Replan)) => return Err(failure.into()),
                Err((failure, Recovery::Reread(time))) => {
                    clock::sleep_until(Some(time)).await;
                    if self.reread().await.is_err()
                        || !matches!(self.presence, Presence::Present | Presence::OutOfSight)
                    {
                        return Err(failure.into());
                    }
                }
            }
        }
        Err(anyhow!("the object keeps changing"))
    }

    /// Calls the `on::event` handlers for the events in hand.
    pub(super) async fn deliver_events(&mut self) {
        let watched = self.watched;
        while let Some((kind, stored)) = self.events.pop_front().filter(|_| !self.is_draining()) {
            let object = Arc::new(Object::parse(&stored.json));
            let mut judgement = Judgement::new(&self.functions.handlers, stored.json, None, &object);
            for (index, handler) in
                watched.rules.indexed().filter(|(_, handler)| matches!(handler.kind, Kind::Event))
            {
                let is_own = self.mind.memory.take_authorship(stored.version, index);
                if self.planner(|planner, _| planner.wants_event(index, &object, &mut judgement)) && !is_own {
                    let run = Run::unplanned(index, Cause::Event(kind), clock::now(), handler.retry.timeout);
                    self.run_on(run, object.clone(), &mut judgement).await;
                }
            }
        }
    }
}

/// Calls the handler and, after its last failure, its `on_failure`.
pub(super) async fn attempt(
    cluster: &Cluster,
    watched: &Resource,
    function: &Function,
    context: &Context,
) -> Outcome {
    let Call { run, key, visit: Some(visit), .. } = &*context.0 else { return Outcome::default() };
    let entry = &function.entry;
    let span = span(&visit.object, key);
    let closing = entry.options.finally.as_ref().filter(|_| run.cause == Cause::Finally);
    let returned = invoke(closing.unwrap_or(&entry.call), context).instrument(span.clone()).await;
    let mut outcome = Outcome { ended: clock::now(), ..Outcome::default() };
    let warn = |reason, message| {
        let notice =
            Notice { severity: Severity::Warning, reason, handler: Some(key.clone()), message, detail: None };
        report::tell(cluster, watched, &visit.object, notice);
    };
    match returned {
        Ok(returned) => {
            outcome.requeue = returned.requeue;
            match returned.json.map_or(Ok(None), |json| status_patch(json, entry.options.status)) {
                Ok(patch) => outcome.patches.extend(patch),
                Err(why) => warn("ResultRejected", why),
            }
        }
        Err(mut fault) => {
            if visit.term.stopping.is_cancelled() && fault.kind != FaultKind::Permanent {
                fault.kind = FaultKind::Waiting(None);
            }
            if let Some(hook) = entry
                .options
                .on_failure
                .as_ref()
                .filter(|_| closing.is_none() && run.is_last(&watched.rules, &fault, outcome.ended))
            {
                let time_limit =
                    Some(watched.rules.handlers[run.handler].retry.timeout.unwrap_or(ON_FAILURE_TIMEOUT));
                let mut call = (*context.0).clone();
                (call.run.last_error, call.run.time_limit) = (Some(fault.message.clone()), time_limit);
                if let Err(failed) = invoke(hook, &call.into()).instrument(span).await {
                    warn("HandlerFailed", format!("its `on_failure` failed too: {}", failed.message));
                }
            }
            outcome.fault = Some(fault);
        }
    }
    outcome.patches.extend(visit.edit.take());
    outcome
}

fn status_patch(result: serde_json::Result<Value>, key: Option<&str>) -> Result<Option<Value>, String> {
    let mut result = result.map_err(|error| format!("its result is not JSON: {error}"))?;
    patch::drop_nulls(&mut result);
    match (result, key) {
        (Value::Null, _) => Ok(None),
        (result, Some(key)) => Ok(Some(patch::under("status", patch::under(key, result)))),
        (Value::Object(members), None) => Ok((!members.is_empty()).then(|| patch::under("status", members.into()))),
        (_, None) => Err("its result is not a map, so it cannot be merged into the status; give it a place with `status = \"key\"`".into()),
    }
}
