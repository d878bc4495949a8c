//! The judge: it sees only handler calls and the server's history, never the planner's memory.

use std::collections::{HashMap, HashSet};

use operator_core::{
    object::Object,
    planner::{Cause, Handler, HandlerIndex, HandlerKind, Rules, Run, Write},
    time::Time,
};
use serde_json::{Value, json};

use crate::{
    release::{TICK, is_any},
    server::{OURS, Server},
};

/// A call that is about to begin.
pub struct Started<'a> {
    pub run: &'a Run,
    /// The state on the server that the call is for.
    pub seen: &'a Object,
    /// The same with the unstored results laid over it, as the handler gets it.
    pub given: &'a Object,
    pub now: Time,
    pub daemon_runs: bool,
    pub is_in_scope: bool,
}

struct Call {
    order: usize,
    seen: Object,
    since: Time,
    /// When it succeeded.
    success: Option<Time>,
    life: u32,
}

#[derive(Default)]
pub struct Journal {
    /// The last call by UID and handler.
    calls: HashMap<(String, HandlerIndex), Call>,
    steps: HashMap<(String, Time), usize>,
    /// Objects whose record was lost while no process remembered it.
    lost: HashSet<String>,
    /// Counts the processes.
    life: u32,
    /// Counts calls, wakes and changes of scope, to tell which came first.
    order: usize,
    /// When a child of each object last changed.
    wakes: HashMap<String, usize>,
    /// Each state that a handler's result has made while the reply was lost, with that handler's name.
    unanswered_results: Vec<(String, Object)>,
    /// When there was last a cause for a reconciler or a timer to run, other than its object.
    last_outside_cause: usize,
    /// What has happened at least once, so that the test can tell that it was tried.
    pub happened: HashSet<String>,
}

/// Written apart from the planner's own notion of an input.
fn input(handler: &Handler, object: &Object) -> Value {
    let value = object.value();
    let own_label = (!is_any(&handler.name)).then(|| object.label("handled"));
    let mut status = value["status"].clone();
    // Rule 4: neither the SDK's conditions nor a reconciler's own result wake that reconciler.
    for member in ["conditions", "observedGeneration", &handler.name] {
        status.as_object_mut().unwrap().remove(member);
    }
    match (handler.filter.fields.first(), &handler.kind) {
        (Some(field), _) => json!(field.get(value)),
        (_, HandlerKind::Reconcile) => {
            json!([value["spec"], object.label("skip"), own_label, status])
        }
        _ => json!([value["spec"], object.label("skip"), own_label]),
    }
}

fn condition<'a>(object: &'a Object, kind: &str) -> &'a Value {
    let mut all = object.value()["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

fn has_id(object: &Object) -> bool {
    object.value()["status"]["id"] == object.uid()
}

/// The index of the create handler that returns the id.
fn first(rules: &Rules) -> HandlerIndex {
    rules.index_of("first/create").unwrap()
}

fn matches(object: &Object) -> bool {
    object.label("skip").is_none()
}

fn of_kind(
    rules: &Rules,
    wanted: fn(&HandlerKind) -> bool,
) -> impl Iterator<Item = (HandlerIndex, &Handler)> {
    rules.indexed().filter(move |(_, handler)| wanted(&handler.kind))
}

impl Journal {
    pub fn crashed(&mut self, server: &Server) {
        self.life += 1;
        self.lost.extend(
            server
                .object
                .iter()
                .filter(|_| server.record_tampered)
                .map(|object| object.uid().to_owned()),
        );
    }

    fn last(&self, object: &Object, index: HandlerIndex) -> Option<&Call> {
        self.calls.get(&(object.uid().to_owned(), index))
    }

    fn succeeded(&self, object: &Object, index: HandlerIndex) -> bool {
        self.last(object, index).is_some_and(|call| call.success.is_some())
    }

    pub fn stored_steps(&mut self, run: &Run, seen: &Object) {
        self.steps.insert((seen.uid().into(), run.since), run.steps.len());
    }

    pub fn note(&mut self, what: &str) {
        if !self.happened.contains(what) {
            self.happened.insert(what.into());
        }
    }

    pub fn woken(&mut self, uid: &str) {
        self.order += 1;
        self.wakes.insert(uid.into(), self.order);
    }

    pub fn note_unanswered_result(&mut self, name: &str, stored: &Object) {
        self.unanswered_results.push((name.into(), stored.clone()));
    }

    /// With no reply, a reconciler may take its own result for another writer's. That is a cause
    /// for one run: the first that sees the result.
    fn first_sees_unanswered_result(&self, name: &str, last: &Object, seen: &Object) -> bool {
        self.unanswered_results.iter().any(|(author, stored)| {
            author == name
                && stored.version().supersedes(last.version())
                && !stored.version().supersedes(seen.version())
        })
    }

    pub fn note_outside_cause(&mut self) {
        self.order += 1;
        self.last_outside_cause = self.order;
    }

    /// Checks a write of the operator's that the server has stored. It was made for the state
    /// `meant_for`, which is older than `before` if the write is a JSON patch.
    pub fn written(&self, rules: &Rules, meant_for: &Object, before: &Object, after: &Object) {
        assert!(
            has_id(after) || !has_id(before),
            "rule 2: a result has removed another handler's field"
        );
        let is_ready = |object| condition(object, "Ready")["status"] == "True";
        let is_handled = |object| matches(object) && !object.is_deleting();
        if is_ready(before) || !is_ready(after) || !is_handled(meant_for) || !is_handled(before) {
            return;
        }
        for (index, handler) in rules.indexed().filter(|(_, handler)| handler.condition.is_some()) {
            if index == first(rules) {
                assert!(
                    has_id(after),
                    "rule 3: Ready is True while the create's result is not stored"
                );
            } else if matches!(handler.kind, HandlerKind::Reconcile) {
                assert!(
                    self.succeeded(after, index),
                    "Ready is True before {} has succeeded",
                    handler.key
                );
            }
        }
    }

    pub fn called(&mut self, rules: &Rules, server: &Server, started: &Started) {
        let Started { run, seen, given, now, daemon_runs, is_in_scope } = *started;
        let handler = &rules.handlers[run.handler];
        let lost = self.lost.contains(seen.uid());
        self.note(&format!("{:?}", run.cause));
        assert!(is_in_scope || run.cause == Cause::Finally, "{} ran out of scope", handler.key);
        let is_overlaid = has_id(given) && !has_id(seen);
        if is_overlaid {
            self.note("overlaid");
        }
        let created = self.last(seen, first(rules)).filter(|call| call.success.is_some());
        // After a crash the create handler runs again, unless the record has its result.
        let waits_for_create = !matches!(
            run.cause,
            Cause::Create | Cause::Reconcile | Cause::Delete | Cause::Unmatched | Cause::Finally
        );
        if created.is_some_and(|call| call.life == self.life || (waits_for_create && !lost)) {
            assert!(has_id(given), "rule 3: {} does not see the create's result", handler.key);
        }
        if let Some(last) = self.last(seen, run.handler).filter(|last| last.life == self.life)
            && let Some(ended) = last.success
        {
            let later = server
                .history
                .iter()
                .filter(|state| state.object.version().supersedes(last.seen.version()));
            let mut later = later.filter(|state| state.object.uid() == seen.uid());
            let justified = match run.cause {
                Cause::Create | Cause::Resume => false,
                Cause::Delete => !matches(&last.seen) && !last.seen.is_deleting(),
                Cause::Reconcile | Cause::Timer if last.order < self.last_outside_cause => true,
                Cause::Reconcile if is_overlaid => true,
                Cause::Reconcile
                    if self.first_sees_unanswered_result(&handler.name, &last.seen, seen) =>
                {
                    true
                }
                Cause::Update | Cause::Field | Cause::Reconcile => later.any(|state| {
                    let foreign = state.author.is_none() || !is_any(&handler.name);
                    !matches(&state.object)
                        || (foreign && input(handler, &state.object) != input(handler, &last.seen))
                }),
                Cause::Timer => now >= ended + TICK || later.any(|state| !matches(&state.object)),
                _ => true,
            };
            assert!(justified, "guarantee 2: {} ran again without a cause", handler.key);
        }
        if matches!(run.cause, Cause::Update | Cause::Field | Cause::Timer | Cause::Daemon) && !lost
        {
            let mut creates = of_kind(rules, |kind| matches!(kind, HandlerKind::Create));
            assert!(
                creates.all(|(index, _)| self.succeeded(seen, index)),
                "{} ran before creation",
                handler.key
            );
        }
        if !matches!(run.cause, Cause::Delete | Cause::Unmatched | Cause::Finally) {
            let guarded = of_kind(rules, |kind| {
                matches!(kind, HandlerKind::Delete { .. } | HandlerKind::Daemon { .. })
            })
            .count()
                > 0;
            assert!(
                matches(seen) && !seen.is_deleting(),
                "{} ran for an object that is not its own",
                handler.key
            );
            assert_eq!(
                seen.has_finalizer_of(&rules.operator),
                guarded,
                "guarantee 5: {} ran unguarded",
                handler.key
            );
        }
        assert!(
            !(daemon_runs && matches!(run.cause, Cause::Daemon | Cause::Delete)),
            "{} ran beside a daemon",
            handler.key
        );
        if handler.has_finally && !lost {
            let stored = self.steps.get(&(seen.uid().into(), run.since)).copied().unwrap_or(0);
            assert!(run.steps.len() >= stored, "a finished step was forgotten");
            let new_round =
                self.last(seen, run.handler).is_some_and(|last| last.since != run.since);
            assert!(
                !new_round || (self.closed(rules, seen, run.handler) && run.steps.is_empty()),
                "a change was left open"
            );
        }
        self.order += 1;
        let call = Call {
            order: self.order,
            seen: seen.clone(),
            since: run.since,
            success: None,
            life: self.life,
        };
        self.calls.insert((seen.uid().into(), run.handler), call);
    }

    pub fn ended(&mut self, run: &Run, seen: &Object, succeeded: bool, now: Time) {
        self.calls.get_mut(&(seen.uid().into(), run.handler)).unwrap().success =
            succeeded.then_some(now);
    }

    fn closed(&self, rules: &Rules, object: &Object, index: HandlerIndex) -> bool {
        let closing = of_kind(rules, |kind| matches!(kind, HandlerKind::Finally(_)))
            .find_map(|(index, _)| self.last(object, index));
        self.last(object, index).is_none_or(|call| {
            closing.is_some_and(|closing| closing.success.is_some() && closing.order > call.order)
        })
    }

    pub fn check_at_rest(&self, rules: &Rules, server: &Server, daemons: usize) {
        let live = server.object.as_ref().filter(|object| matches(object) && !object.is_deleting());
        let wanted = of_kind(rules, |kind| matches!(kind, HandlerKind::Daemon { .. })).count();
        assert_eq!(daemons, live.map_or(0, |_| wanted), "a daemon is missing or left over");
        let Some(object) = live else {
            let held = server
                .object
                .as_ref()
                .is_some_and(|object| object.has_finalizer_of(&rules.operator));
            return assert!(!held, "guarantee 5: the finalizer is stranded");
        };
        assert_eq!(
            object.value()["status"]["created"],
            true,
            "guarantee 1: create's result is missing"
        );
        assert!(
            has_id(object) || self.lost.contains(object.uid()),
            "rule 3: the create's id is lost"
        );
        self.check_conditions(rules, object);
        let last_wake = self.wakes.get(object.uid()).copied().unwrap_or(0);
        for (index, handler) in of_kind(rules, |kind| matches!(kind, HandlerKind::Reconcile)) {
            let has_run_since = self.last(object, index).is_some_and(|call| call.order > last_wake);
            assert!(has_run_since, "rule 4: {} has missed a wake", handler.key);
            if &*handler.name == "level" {
                assert_eq!(
                    object.value()["status"]["level"],
                    object.value()["spec"]["a"],
                    "a result has not replaced the last"
                );
            }
        }
        for (index, handler) in rules.indexed() {
            let current = |call: &Call| {
                call.success.is_some() && input(handler, &call.seen) == input(handler, object)
            };
            let own = self.last(object, index);
            let up_to_date = match handler.kind {
                HandlerKind::Timer(_) => self.succeeded(object, index),
                HandlerKind::Reconcile => own.is_some_and(current),
                _ if self.lost.contains(object.uid()) => true,
                HandlerKind::Create => self.succeeded(object, index),
                HandlerKind::Field => own.map_or(input(handler, object).is_null(), current),
                // Whatever a create did not see, the update handler must have been told since.
                HandlerKind::Update => {
                    let creates = of_kind(rules, |kind| matches!(kind, HandlerKind::Create))
                        .filter_map(|(index, _)| self.last(object, index));
                    let untold =
                        creates.filter(|create| own.is_none_or(|own| own.order < create.order));
                    untold.chain(own).all(current)
                        && (!handler.has_finally || self.closed(rules, object, index))
                }
                _ => true,
            };
            assert!(up_to_date, "guarantee 1: {} has not handled the newest state", handler.key);
        }
    }

    fn check_conditions(&self, rules: &Rules, object: &Object) {
        let mut sharing = rules.handlers.iter().filter(|handler| handler.condition.is_some());
        let ready = condition(object, "Ready");
        // An update handler alone says nothing until there has been an update.
        if sharing.any(|handler| !is_any(&handler.name)) || !ready.is_null() {
            assert_eq!(ready["status"], "True", "Ready is behind");
            assert_eq!(
                ready["observedGeneration"].as_i64(),
                object.generation(),
                "Ready is behind"
            );
        }
        if rules.kstatus {
            assert_eq!(
                object.value()["status"]["observedGeneration"].as_i64(),
                object.generation()
            );
            assert!(
                condition(object, "Reconciling").is_null()
                    && condition(object, "Stalled").is_null()
            );
        }
    }

    /// Checks a write that the planner has made for `object`: our finalizer comes off a matching
    /// object only after its delete handler has run.
    pub fn planned(&self, rules: &Rules, object: &Object, write: &Write, is_in_scope: bool) {
        let Some(finalizers) = write.patch["metadata"]["finalizers"].as_array() else { return };
        let releases = finalizers.iter().all(|finalizer| finalizer != OURS);
        if releases && is_in_scope && object.is_deleting() && matches(object) {
            let mut deletes = of_kind(rules, |kind| matches!(kind, HandlerKind::Delete { .. }));
            assert!(
                deletes.all(|(index, _)| self.last(object, index).is_some()),
                "rule 2: the finalizer came off before the clean-up"
            );
        }
    }
}
