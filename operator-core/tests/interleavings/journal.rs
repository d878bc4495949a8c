//! The judge: it sees only handler calls and the server's history, never the planner's memory.

use std::collections::{HashMap, HashSet};

use operator_core::{
    object::Object,
    planner::{Cause, Handler, HandlerIndex, HandlerKind, Rules, Run},
    time::Time,
};
use serde_json::{Value, json};

use crate::{TICK, server::Server};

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
    life: u32,
    order: usize,
    pub causes: HashSet<Cause>,
}

/// Written apart from the planner's own notion of an input.
fn input(handler: &Handler, object: &Object) -> Value {
    let value = object.value();
    let own_label = (&*handler.name != "any").then(|| object.label("handled"));
    let mut status = value["status"].clone();
    status.as_object_mut().unwrap().remove("level");
    match (handler.filter.fields.first(), &handler.kind) {
        (Some(field), _) => json!(field.get(value)),
        (_, HandlerKind::Reconcile) => {
            json!([value["spec"], object.label("skip"), own_label, status])
        }
        _ => json!([value["spec"], object.label("skip"), own_label]),
    }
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

    pub fn called(
        &mut self,
        rules: &Rules,
        server: &Server,
        run: &Run,
        seen: &Object,
        now: Time,
        daemon_runs: bool,
    ) {
        let handler = &rules.handlers[run.handler];
        let lost = self.lost.contains(seen.uid());
        self.causes.insert(run.cause);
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
                Cause::Update | Cause::Field | Cause::Reconcile => later.any(|state| {
                    let foreign = state.author.as_deref() != Some(&handler.name);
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
        self.check_releases(rules, server);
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

    /// Our finalizer comes off a matching object only after the delete handler has succeeded.
    fn check_releases(&self, rules: &Rules, server: &Server) {
        for pair in server.history.windows(2) {
            let (before, after) = (&pair[0].object, &pair[1].object);
            let released = before.uid() == after.uid()
                && before.has_finalizer_of(&rules.operator)
                && !after.has_finalizer_of(&rules.operator);
            if released && before.is_deleting() && matches(before) {
                let mut deletes = of_kind(rules, |kind| matches!(kind, HandlerKind::Delete { .. }));
                assert!(
                    deletes.all(|(index, _)| self.last(before, index).is_some()),
                    "guarantee 5: released before cleanup"
                );
            }
        }
    }
}
