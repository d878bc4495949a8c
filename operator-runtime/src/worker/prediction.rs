//! A pass for the command `plan`, which shows what a release would do without doing it.
//!
//! The pass takes the same steps as any other, with two differences. It calls only the handlers
//! that are marked `plannable`, and assumes that the others succeed. And it sends its writes as dry
//! runs, and keeps the states that they would lead to in memory. What the pass cannot predict is
//! listed in the report.

use std::{sync::Arc, time::Duration};

use operator_core::{
    client::{DryRun, Verb, garbled},
    failure::Failure,
    json::{self, patch},
    object::{Object, writers},
    planner::{
        Cause, Event, Fault, FaultKind, HandlerIndex, HandlerKind, Notice, Outcome, Reason, Run,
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

/// How long `plan` lets a handler run, unless the handler has a shorter `timeout`.
pub(crate) const LONGEST_CALL: Duration = Duration::from_secs(30);

/// What a release would do for one object.
pub(crate) struct Prediction {
    /// The object as it is in the cluster.
    pub(crate) live: Arc<Object>,
    /// The object as the pass would leave it.
    pub(crate) last: Arc<Object>,
    /// The keys of the handlers that would run, and why each would.
    pub(crate) runs: Vec<(Arc<str>, Cause)>,
    /// The planner's warnings, and the failures of handlers.
    pub(crate) problems: Vec<String>,
    /// What the prediction leaves out, each as a phrase for the report.
    pub(crate) unpredicted: Vec<String>,
    /// The status depends on something in `unpredicted`.
    pub(crate) is_status_unknown: bool,
}

/// Predicts the pass on one object. Returns `None` if its handlers must wait, because a resource
/// that they read is served only in another version.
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
            pass.cannot_predict("its handlers keep changing it, or have many steps".into());
        }
    }
    pass.note_later_runs();
    let last = pass.object.clone();
    // A handler may have made up a password, and written it to a `sensitive` field.
    plan_mode::note_secrets(&pass.resource.rules.secrecy, &last.json());
    pass.prediction.map(|prediction| Prediction { last, ..*prediction })
}

impl Prediction {
    /// Adds a warning or an error from the planner to `problems`. An ordinary pass would log the
    /// notice and post it as an Event.
    pub(super) fn note(&mut self, notice: Notice) {
        // A handler's failure is skipped here, since `note_fault` reports it already, and leaves
        // out the time of the next attempt.
        let is_handler_failure =
            matches!(notice.reason, Reason::HandlerFailed | Reason::HandlerGaveUp);
        if notice.reason.severity() == Severity::Info || is_handler_failure {
            return;
        }
        self.problems.push(match notice.handler {
            Some(handler) => format!("{handler}: {}", notice.message),
            None => notice.message,
        });
    }
}

impl Pass<'_> {
    /// Lists `what` as unpredicted. The object's status may depend on it, and so becomes unknown.
    fn cannot_predict(&mut self, what: String) {
        if let Some(prediction) = &mut self.prediction {
            prediction.unpredicted.push(what);
            prediction.is_status_unknown = true;
        }
    }

    /// Has the values of the object's own Secrets scrubbed from the report. An earlier release may
    /// have copied such a value into another child, whose diff would show it even if no handler
    /// reads that Secret now.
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

    /// Adds to `unpredicted` the handlers that have work to do for the object, but have not run in
    /// this pass, such as timers.
    fn note_later_runs(&mut self) {
        let object = self.object.clone();
        let rules = &self.resource.rules;
        let mut matcher =
            ObjectMatcher::new(&self.functions.handlers, self.stored.json.text(), None, &object);
        let statuses = self.planner(|planner| planner.explain(&mut matcher));
        let Some(prediction) = &mut self.prediction else { return };
        if object.is_paused_for(&rules.operator) {
            prediction.unpredicted.push("what handlers do with an object that is paused".into());
            return;
        }
        for status in &statuses {
            let has_run = prediction.runs.iter().any(|(key, _)| *key == status.handler);
            let Some(index) = rules.index_of(&status.handler) else { continue };
            if !has_run
                && let Some(why) = why_not_run(status.state, &rules.handlers[index].kind, &object)
            {
                prediction.unpredicted.push(format!("{} {why}", status.handler));
            }
        }
    }

    /// Notes in the prediction that a handler would run. Returns `true` if `plan` must not call
    /// that handler, which is then assumed to succeed. In an ordinary pass it returns `false`.
    pub(super) fn predicts_without_calling(&mut self, run: &Run, seen: &Object) -> bool {
        let Some(prediction) = &mut self.prediction else { return false };
        let key = &self.resource.rules.handlers[run.handler].key;
        prediction.runs.push((key.clone(), run.cause));
        let Some(why) = self.why_not_called(run.handler) else { return false };
        self.cannot_predict(format!("{key} {why}"));
        // A daemon is assumed to keep running.
        if run.cause != Cause::Daemon {
            let outcome = Outcome { ended: clock::now(), ..Outcome::default() };
            self.tell_planner(Event::Finished { run, seen, outcome });
        }
        true
    }

    /// Why `plan` must not call the handler, as a phrase that follows the handler's key.
    fn why_not_called(&self, handler: HandlerIndex) -> Option<String> {
        let function = self.functions.function(handler);
        if matches!(function.handler.kind, HandlerKind::Daemon { .. }) {
            return Some("is a daemon".into());
        }
        if !function.is_plannable() {
            return Some("is not `plannable`".into());
        }
        for (id, name) in &function.registration.needs.states {
            if !self.env.states.types().any(|known| known == *id) {
                return Some(format!("needs `State<{name}>`, whose start-up handler did not run"));
            }
        }
        None
    }

    /// Calls the handler. A handler that writes is called a second time, to find the values that
    /// differ from call to call, such as a timestamp or a random password.
    pub(super) async fn try_out(&mut self, mut call: Call) -> (Context, Outcome) {
        let own_limit = call.run.time_limit.unwrap_or(LONGEST_CALL);
        call.run.time_limit = Some(own_limit.min(LONGEST_CALL));
        let writes_before = DryRun::count();
        let (context, outcome) = self.attend(call.clone()).await;
        let key = &call.key;
        if let Some(fault) = &outcome.fault {
            self.note_fault(key, fault);
        }
        let has_failed = outcome.fault.as_ref().is_some_and(|fault| !is_wait(fault));
        let has_written = DryRun::count() > writes_before || !outcome.changes.patches.is_empty();
        // A delete handler is called only once. A delete request has no values to compare, and a
        // second call would find the deleted children gone.
        if has_written && !has_failed && call.run.cause != Cause::Delete {
            let (_, again) = DryRun::repeating(self.attend(call.clone())).await;
            if succeeded_differently(&outcome, &again) {
                self.cannot_predict(format!(
                    "the result of {key}, which differs from call to call"
                ));
            }
        }
        (context, outcome)
    }

    /// Notes in the prediction that the handler `key` has failed, or waits for something.
    fn note_fault(&mut self, key: &str, fault: &Fault) {
        if is_wait(fault) {
            self.cannot_predict(format!("what {key} does after it has waited: {}", fault.message));
            return;
        }
        self.cannot_predict(format!("what {key} does after its failure"));
        if let Some(prediction) = &mut self.prediction {
            prediction.problems.push(format!("{key} fails: {}", fault.message));
        }
    }

    /// Works out the state that `write` would lead to, and puts that state into the store.
    pub(super) async fn write_in_memory(
        &self,
        prediction: &Prediction,
        write: &Write,
    ) -> Result<StoredObject, Failure> {
        let mut next = self.object.value().clone();
        patch::merge(&mut next, &write.patch);
        // Two kinds of write get no dry run. One is a write of only the record, and perhaps the
        // finalizer. The other is a status that may be incomplete because `plan` did not
        // call some handler: the server could refuse it, although a real run would succeed.
        let is_unknown_status = prediction.is_status_unknown && write.to_status;
        if !write.is_for_record() && !is_unknown_status {
            self.dry_run(&prediction.live, write, &mut next).await?;
        }
        // A dry run keeps the `resourceVersion`, so make up the next version. Otherwise the planner
        // would think that nothing has changed.
        let number = self.object.resource_version().parse().map_or(1, |number: u64| number + 1);
        let version = number.to_string();
        let metadata = json!({"metadata": {"resourceVersion": version, "managedFields": null}});
        patch::merge(&mut next, &metadata);
        // The store keeps a summary of `managedFields` in the metadata. The reply to a dry run has
        // replaced the metadata, so put that summary back.
        if let Some(summary) = self.object.value()["metadata"].get(writers::KEY) {
            next["metadata"][writers::KEY] = summary.clone();
        }
        let stored = StoredObject {
            json: next.to_string().into_bytes().into(),
            version: Version::parse(&version),
        };
        self.entry.with_tracked(&self.uid, |tracked| tracked.newest = stored.clone());
        Ok(stored)
    }

    /// Sends `next`, the state after `write`, to the server as a dry run, and updates `next` with
    /// the server's defaults and pruning. The patch is the whole difference between `live` and
    /// `next`, since the server has stored none of this pass's earlier writes.
    async fn dry_run(&self, live: &Object, write: &Write, next: &mut Value) -> Result<(), Failure> {
        let part = match (self.has_status_subresource(), write.to_status) {
            (false, _) => WrittenPart::Whole,
            (true, true) => WrittenPart::Status,
            (true, false) => WrittenPart::AllButStatus,
        };
        let mut body = patch::between(live.value(), next).unwrap_or(json!({}));
        if let Some(body) = body.as_object_mut() {
            body.retain(|member, _| part.includes(member));
        }
        patch::merge(&mut body, &json!({"metadata": {"uid": live.uid(), "resourceVersion": null}}));
        let path = self.path_for(write);
        let reply = self.cluster.api.write(Verb::MERGE.dry_run(), &path, &body).await?;
        let Some(Value::Object(reply)) = json::parse(reply) else { return Err(garbled()) };
        let next = next.as_object_mut().ok_or_else(garbled)?;
        next.retain(|member, _| !part.includes(member));
        next.extend(reply.into_iter().filter(|(member, _)| part.includes(member)));
        Ok(())
    }
}

/// The top-level members of an object that one request can change.
#[derive(Clone, Copy)]
enum WrittenPart {
    /// The resource has no status subresource.
    Whole,
    Status,
    AllButStatus,
}

impl WrittenPart {
    fn includes(self, member: &str) -> bool {
        match self {
            Self::Whole => true,
            Self::Status => member == "status",
            Self::AllButStatus => member != "status",
        }
    }
}

/// What is left to do for a handler that has not run in the pass, as a phrase that follows the
/// handler's key. `None` if it has no work.
fn why_not_run(state: State, kind: &HandlerKind, object: &Object) -> Option<&'static str> {
    match (state, kind) {
        (State::Unmatched, _) => None,
        (State::Retrying | State::Waiting | State::Due, _)
        | (_, HandlerKind::Timer(_) | HandlerKind::Daemon { .. }) => Some("would run later"),
        (State::Parked, _) => Some("is parked"),
        (State::Held, _) => Some("cannot run yet"),
        // A reconciler runs at each start, so something must be in its way.
        (_, HandlerKind::Reconcile) if !object.is_deleting() => Some("cannot run yet"),
        (State::Idle | State::Done | State::Unrecorded, _) => None,
    }
}

/// Whether the handler only said that it waits for something, which is no failure.
fn is_wait(fault: &Fault) -> bool {
    matches!(fault.kind, FaultKind::Waiting(_))
}

/// Whether two calls both succeeded, but asked for different changes of the object.
fn succeeded_differently(first: &Outcome, second: &Outcome) -> bool {
    first.fault.is_none()
        && second.fault.is_none()
        && first.changes.patches != second.changes.patches
}
