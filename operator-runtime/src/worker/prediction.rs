//! A pass for `plan`. It takes the same steps as any other, but calls only handlers that are
//! `plannable`, and keeps the states that its writes would lead to in memory.

use std::{sync::Arc, time::Duration};

use operator_core::{
    client::{DryRun, Verb, garbled},
    failure::Failure,
    json::{self, patch},
    object::Object,
    planner::{
        Cause, FaultKind, GAVE_UP, Handler, HandlerIndex, HandlerKind, Notice, Outcome, Run,
        Severity, State, Write,
    },
    resource::Version,
};
use serde_json::{Value, json};

use super::{End, Pass};
use crate::{
    clock,
    extract::Context,
    handler::{Call, Env},
    plan_mode,
    registry::{ObjectMatcher, Registry},
    store::{StoreEntry, StoredObject},
};

/// For a handler with no shorter `timeout`.
pub(crate) const LONGEST_CALL: Duration = Duration::from_secs(30);

/// What a release would do for one object.
pub(crate) struct Prediction {
    pub(crate) live: Arc<Object>,
    pub(crate) last: Arc<Object>,
    /// The handlers that would run, and why.
    pub(crate) runs: Vec<(Arc<str>, Cause)>,
    /// The planner's warnings, and the failures of handlers.
    pub(crate) problems: Vec<String>,
    pub(crate) unpredicted: Vec<String>,
    /// The status depends on something in `unpredicted`.
    pub(crate) is_status_unknown: bool,
}

/// `None` if the object gets no pass, since something that its handlers read is not served.
pub(crate) async fn predict(
    env: &Env,
    registry: &Arc<Registry>,
    entry: &Arc<StoreEntry>,
) -> Option<Prediction> {
    let mut pass = Pass::begin(env, registry, entry)?;
    pass.prediction = Some(Box::new(Prediction {
        live: pass.object.clone(),
        last: pass.object.clone(),
        runs: Vec::new(),
        problems: Vec::new(),
        unpredicted: Vec::new(),
        is_status_unknown: false,
    }));
    plan_mode::note_secrets(&pass.resource.rules.secrecy, &pass.object.json());
    pass.note_secrets_of_children();
    match pass.run().await {
        End::Rest(_) | End::Forget => {}
        End::Wait(_) => pass.cannot_predict("what follows a write or a read that failed".into()),
        End::Yield => {
            pass.cannot_predict("its handlers keep changing it, or have many steps".into())
        }
    }
    pass.note_later_runs();
    let last = pass.object.clone();
    // A handler may have made up a password, and written it to a `sensitive` field.
    plan_mode::note_secrets(&pass.resource.rules.secrecy, &last.json());
    pass.prediction.map(|prediction| Prediction { last, ..*prediction })
}

impl Prediction {
    pub(super) fn note(&mut self, Notice { severity, reason, handler, message, .. }: Notice) {
        // A handler's failure is noted with its outcome, without the time of its next attempt.
        if severity > Severity::Info && !["HandlerFailed", GAVE_UP].contains(&reason) {
            self.problems
                .push(handler.map_or(message.clone(), |handler| format!("{handler}: {message}")));
        }
    }
}

impl Pass<'_> {
    fn cannot_predict(&mut self, what: String) {
        if let Some(prediction) = &mut self.prediction {
            prediction.unpredicted.push(what);
            prediction.is_status_unknown = true;
        }
    }

    /// An earlier release may have put a value of the object's own Secret into another child, whose
    /// diff shows the old value even if no handler reads that Secret now.
    fn note_secrets_of_children(&self) {
        for kind in &self.cluster.resources {
            if !kind.is_child_kind() || kind.rules.secrecy.is_empty() {
                continue;
            }
            let entries = kind.store.children_of(self.object.uid());
            for child in entries.iter().filter_map(|entry| entry.present()) {
                plan_mode::note_secrets(&kind.rules.secrecy, &child.json.text());
            }
        }
    }

    /// Timers, daemons and handlers in a back-off, if the pass did not come to them.
    fn note_later_runs(&mut self) {
        let (object, rules) = (self.object.clone(), &self.resource.rules);
        let mut matcher =
            ObjectMatcher::new(&self.functions.handlers, self.stored.json.text(), None, &object);
        let statuses = self.planner(|planner, object| planner.explain(object, &mut matcher));
        let Some(prediction) = &mut self.prediction else { return };
        for status in statuses.iter().filter(|status| status.state != State::Unmatched) {
            let repeats = |it: &Handler| {
                it.key == status.handler
                    && matches!(it.kind, HandlerKind::Timer(_) | HandlerKind::Daemon { .. })
            };
            if (rules.handlers.iter().any(repeats)
                || matches!(status.state, State::Retrying | State::Waiting | State::Due))
                && prediction.runs.iter().all(|(key, _)| *key != status.handler)
            {
                prediction.unpredicted.push(format!("{} would run later", status.handler));
            }
        }
    }

    fn why_not_called(&self, handler: HandlerIndex) -> Option<String> {
        let function = self.functions.function(handler);
        let states = &function.registration.needs.states;
        match states.iter().find(|(id, _)| self.env.states.types().all(|known| known != *id)) {
            _ if matches!(function.handler.kind, HandlerKind::Daemon { .. }) => {
                Some("is a daemon".into())
            }
            _ if !function.is_plannable() => Some("is not `plannable`".into()),
            Some((_, name)) => {
                Some(format!("needs `State<{name}>`, whose start-up handler did not run"))
            }
            None => None,
        }
    }

    /// Notes a run. Returns whether the handler is to be called. If not, it is taken to succeed.
    pub(super) fn note_run(&mut self, run: &Run, seen: &Object) -> bool {
        let key = self.resource.rules.handlers[run.handler].key.clone();
        let Some(prediction) = &mut self.prediction else { return true };
        prediction.runs.push((key.clone(), run.cause));
        let Some(why) = self.why_not_called(run.handler) else { return true };
        self.cannot_predict(format!("{key} {why}"));
        if run.cause != Cause::Daemon {
            let outcome = Outcome { ended: clock::now(), ..Outcome::default() };
            self.planner(|planner, _| planner.finished(run, seen, outcome));
        }
        false
    }

    /// Calls the handler. One that writes is called again, to find the values that differ from call
    /// to call.
    pub(super) async fn try_out(&mut self, mut call: Call) -> (Context, Outcome) {
        call.run.time_limit =
            Some(call.run.time_limit.map_or(LONGEST_CALL, |limit| limit.min(LONGEST_CALL)));
        let writes = DryRun::count();
        let (context, outcome) = self.attend(call.clone()).await;
        let (key, results) = (&call.key, |outcome: &Outcome| format!("{:?}", outcome.patches));
        match &outcome.fault {
            Some(fault) if matches!(fault.kind, FaultKind::Waiting(_)) => {
                self.cannot_predict(format!(
                    "what {key} does after it has waited: {}",
                    fault.message
                ));
            }
            Some(fault) => {
                self.cannot_predict(format!("what {key} does after its failure"));
                self.prediction
                    .iter_mut()
                    .for_each(|it| it.problems.push(format!("{key} fails: {}", fault.message)));
            }
            None => {}
        }
        let is_sound =
            outcome.fault.as_ref().is_none_or(|fault| matches!(fault.kind, FaultKind::Waiting(_)));
        // A deletion carries no value, and the second call would find the child gone.
        if is_sound
            && call.run.cause != Cause::Delete
            && (DryRun::count() > writes || !outcome.patches.is_empty())
        {
            let (_, again) = DryRun::repeating(self.attend(call.clone())).await;
            if outcome.fault.is_none()
                && again.fault.is_none()
                && results(&again) != results(&outcome)
            {
                self.cannot_predict(format!(
                    "the result of {key}, which differs from call to call"
                ));
            }
        }
        (context, outcome)
    }

    /// The state after `write`. The server checks it as a whole, since it has stored none of the
    /// earlier writes.
    pub(super) async fn write_in_memory(
        &mut self,
        live: &Object,
        write: &Write,
    ) -> Result<StoredObject, Failure> {
        let mut next = self.object.value().clone();
        patch::merge(&mut next, &write.patch);
        let has_status_apart =
            self.resource.served().is_some_and(|served| served.status_subresource);
        let is_sent = |key: &String| !has_status_apart || (key == "status") == write.to_status();
        if !write.is_for_record()
            && !self.prediction.as_ref().is_some_and(|it| it.is_status_unknown && write.to_status())
        {
            let mut body = patch::between(live.value(), &next).unwrap_or(json!({}));
            if let Some(body) = body.as_object_mut() {
                body.retain(|key, _| is_sent(key));
            }
            patch::merge(
                &mut body,
                &json!({"metadata": {"uid": live.uid(), "resourceVersion": null}}),
            );
            let path = self.resource.id.object_path(self.entry.namespace(), self.entry.name());
            let path = if write.to_status() { path + "/status" } else { path };
            let reply =
                json::parse(self.cluster.api.write(Verb::MERGE.dry_run(), &path, &body).await?);
            let (Some(Value::Object(reply)), Some(next)) = (reply, next.as_object_mut()) else {
                return Err(garbled());
            };
            next.retain(|key, _| !is_sent(key));
            next.extend(reply.into_iter().filter(|(key, _)| is_sent(key)));
        }
        // A dry run keeps the `resourceVersion`, and the planner would take its reply for no news.
        let version =
            self.object.resource_version().parse().map_or(1, |number: u64| number + 1).to_string();
        patch::merge(
            &mut next,
            &json!({"metadata": {"resourceVersion": version, "managedFields": null}}),
        );
        let stored = StoredObject {
            json: next.to_string().into_bytes().into(),
            version: Version::parse(&version),
        };
        self.entry.with_tracked(&self.uid, |tracked| tracked.newest = stored.clone());
        Ok(stored)
    }
}
