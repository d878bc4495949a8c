//! Which handlers are due for an object that is not being deleted.
//!
//! Create handlers run one after the other, and update, field, timer and daemon handlers wait until
//! all of those have finished. Reconcilers wait for nothing.

use std::time::Duration;

use super::Evaluation;
use crate::planner::{
    Cause, Handler, HandlerIndex, HandlerKind, Reason, input::FilterResult, memory::Hold,
};

/// Whether every create handler that matches the object has finished.
#[derive(Clone, Copy, PartialEq)]
enum Creation {
    Finished,
    Unfinished,
}

impl Evaluation<'_, '_> {
    /// Returns what to tell people if the object does not decode.
    pub(super) fn living(&mut self) -> Option<String> {
        let creation = self.creates();
        if self.planner.memory.sighting.owes_resume() {
            self.open_resumes(creation);
        }
        for (index, handler) in self.planner.rules.indexed() {
            match &handler.kind {
                HandlerKind::Update | HandlerKind::Field => self.update(index, handler, creation),
                HandlerKind::Resume => self.resume(index, handler),
                HandlerKind::Reconcile => self.reconcile(index, handler),
                HandlerKind::Timer(timer) => {
                    let may_tick = creation == Creation::Finished;
                    self.timer(index, handler, timer, may_tick);
                }
                HandlerKind::Daemon { initial_delay } => {
                    self.daemon(index, handler, *initial_delay, creation);
                }
                // These are looked at above and below.
                HandlerKind::Create
                | HandlerKind::Delete { .. }
                | HandlerKind::Sweep
                | HandlerKind::Finally(_) => {}
                // The planner does not decide when these run.
                HandlerKind::Event
                | HandlerKind::Startup
                | HandlerKind::Source
                | HandlerKind::Unplanned(_) => {}
            }
        }
        self.planner.drop_retired_entries();
        self.decide_on_finalizer();
        self.offer_finally_functions();
        self.check_idle_handlers_decode();
        let why = self.undecodable.take()?;
        let mut message = format!("{why}; it is handled once that is fixed");
        if self.planner.has_finalizer() {
            message += &format!(", and until then {}", self.planner.how_to_free());
        }
        Some(message)
    }

    /// A release adds a required field, and an old object no longer decodes. No handler may be due
    /// for that object, but its conditions must not go on saying that all is well.
    fn check_idle_handlers_decode(&mut self) {
        let memory = &mut *self.planner.memory;
        let may_not_decode =
            memory.sighting.take_may_not_decode() || memory.notices.has_hold(Hold::Undecodable);
        if !may_not_decode || self.undecodable.is_some() {
            return;
        }
        let rules = self.planner.rules;
        for handler in &rules.handlers {
            let shows = handler.condition.is_some() || (rules.kstatus && handler.kind.converges());
            if shows
                && handler.filter.selects(self.object)
                && let Err(why) = self.matcher.decodes(handler)
            {
                self.undecodable = Some(why);
                return;
            }
        }
    }

    /// Offers the first unfinished create handler.
    fn creates(&mut self) -> Creation {
        for (index, handler) in self.handlers(|kind| matches!(kind, HandlerKind::Create)) {
            if self.planner.memory.handlers.is_done(handler) {
                if self.awaits_finally(handler) {
                    return Creation::Unfinished;
                }
                continue;
            }
            match self.filter_result(handler) {
                FilterResult::NotSelected => self.set_aside(handler),
                FilterResult::NotMatched => {}
                FilterResult::Unknown(_) => return Creation::Unfinished,
                FilterResult::Matches => {
                    self.create(index, handler);
                    return Creation::Unfinished;
                }
            }
        }
        self.planner.memory.notices.clear_hold(Hold::HandlerRenamed);
        Creation::Finished
    }

    fn create(&mut self, index: HandlerIndex, handler: &Handler) {
        // If the function was only renamed, to run it would make the outside resource a second time.
        if !self.planner.memory.handlers.has(handler)
            && let Some(old) = self.planner.vanished_create()
        {
            let (name, _) = old.split_once('/').unwrap_or((old, ""));
            let message = format!(
                "held: the record names {old}, which no longer exists. If this is that handler \
                 renamed, give it `id = \"{name}\"`; if it is a new one, add `.retired(\"{name}\")` \
                 to the operator"
            );
            return self.planner.hold(Hold::HandlerRenamed, Some(index), message);
        }
        let memory = &mut *self.planner.memory;
        // The update handlers' baseline is the state that the first create attempt sees. Until that
        // attempt, the baselines from earlier states are dropped.
        if !memory.handlers.is_record_needed() {
            memory.handlers.record_mut().entries = Default::default();
        }
        memory.notices.clear_hold(Hold::HandlerRenamed);
        self.offer(index, Cause::Create);
    }

    fn update(&mut self, index: HandlerIndex, handler: &Handler, creation: Creation) {
        let filter_result = self.filter_result(handler);
        if filter_result == FilterResult::NotSelected {
            return self.set_aside(handler);
        }
        self.planner.inherit_change(handler);
        let may_run = filter_result == FilterResult::Matches && creation == Creation::Finished;
        let cause =
            if matches!(handler.kind, HandlerKind::Field) { Cause::Field } else { Cause::Update };
        if cause == Cause::Update && !self.planner.memory.handlers.has(handler) {
            self.take_baseline(handler);
            self.planner.stamp_version();
        } else if self.open_change(index, handler) && may_run {
            self.offer(index, cause);
            self.planner.open_changes_of_vanished_handlers();
        }
        let handlers = &mut self.planner.memory.handlers;
        if may_run && handlers.has(handler) {
            handlers.need_record();
        }
    }

    /// Opens a change if the handler's input differs from its baseline. Returns whether the handler
    /// has an open change.
    fn open_change(&mut self, index: HandlerIndex, handler: &Handler) -> bool {
        let rules = self.planner.rules;
        let handlers = &mut self.planner.memory.handlers;
        let baseline = match handlers.get(handler).and_then(|entry| entry.digest) {
            Some(digest) => digest,
            // A field handler starts from the field's absence.
            None => rules.digester(self.object).of(None),
        };
        if handlers.progress(handler).is_none() && baseline == rules.input(handler, self.object) {
            return false;
        }
        if rules.wants_change(handler, baseline, self.object) {
            // The change is opened even if the handler cannot run yet. A create handler may act on
            // this state, and the update must then follow even if the edit is reverted.
            handlers.open(handler);
            return true;
        }
        if let Some(open) = handlers.progress(handler)
            && let Some(error) = &open.error
            && !open.parked
        {
            let message =
                format!("not tried again, since its field no longer matches; it had said: {error}");
            self.planner.notify(Reason::RetryDropped, Some(index), message);
        }
        self.abandon(handler);
        self.take_baseline(handler);
        false
    }

    fn take_baseline(&mut self, handler: &Handler) {
        let entry = self.planner.memory.handlers.entry(handler);
        self.planner.rules.set_baseline(handler, entry, self.object);
    }

    /// Makes the resume handlers due, once. An object whose creation is unfinished gets none, since
    /// its create handlers do that work.
    fn open_resumes(&mut self, creation: Creation) {
        let mut matching = Vec::new();
        if creation == Creation::Finished {
            for (_, handler) in self.handlers(|kind| matches!(kind, HandlerKind::Resume)) {
                match self.filter_result(handler) {
                    FilterResult::Matches => matching.push(handler),
                    // Decide once the object decodes.
                    FilterResult::Unknown(_) => return,
                    FilterResult::NotSelected | FilterResult::NotMatched => {}
                }
            }
        }
        for handler in matching {
            self.planner.memory.handlers.open(handler);
        }
        self.planner.memory.sighting.note_resumed();
    }

    fn resume(&mut self, index: HandlerIndex, handler: &Handler) {
        let is_due = self.planner.memory.handlers.has(handler);
        if is_due && self.filter_result(handler) == FilterResult::Matches {
            self.offer(index, Cause::Resume);
        }
    }

    /// Whether a handler that keeps no record matches. If not, it starts afresh when it next does.
    fn matches_or_forget(&mut self, handler: &Handler) -> bool {
        let matches = self.filter_result(handler) == FilterResult::Matches;
        if !matches {
            self.planner.memory.handlers.remove(handler);
        }
        matches
    }

    pub(super) fn reconcile(&mut self, index: HandlerIndex, handler: &Handler) {
        if !self.matches_or_forget(handler) {
            return;
        }
        let input = self.planner.rules.input(handler, self.object);
        let entry = self.planner.memory.handlers.entry(handler);
        if entry.digest != Some(input) {
            // A change does not wait for a `Requeue`.
            entry.wake = None;
            entry.open.get_or_insert_default();
        }
        if entry.open.is_some() || entry.wake.is_some() {
            self.offer(index, Cause::Reconcile);
        }
    }

    fn daemon(
        &mut self,
        index: HandlerIndex,
        handler: &Handler,
        delay: Duration,
        creation: Creation,
    ) {
        let is_running = self.planner.memory.activity.daemons().any(|daemon| daemon == index);
        match self.filter_result(handler) {
            FilterResult::Matches => {}
            // An edit that does not decode does not stop a running daemon.
            FilterResult::Unknown(_) if is_running => {}
            _ => return self.planner.memory.handlers.remove(handler),
        }
        self.due.daemons.push(index);
        if is_running || creation == Creation::Unfinished {
            return;
        }
        let handlers = &mut self.planner.memory.handlers;
        if !handlers.has(handler) {
            handlers.entry(handler).wake = Some(self.planner.now + delay);
        }
        if !handlers.is_done(handler) {
            self.offer(index, Cause::Daemon);
        }
    }
}
