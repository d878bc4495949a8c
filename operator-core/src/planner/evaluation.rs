//! Which handlers are due for an object that is not being deleted.

use std::time::Duration;

use super::{
    Cause, Handler, HandlerIndex, HandlerKind, Matcher, Planner, Severity, Timer,
    input::FilterResult, state::Hold,
};
use crate::{object::Object, stored::record::Ending, time::Time};

pub(super) type Ready = (HandlerIndex, Cause);

/// The result of evaluating an object.
#[derive(Default)]
pub(super) struct DueHandlers {
    /// Handlers that could start now, in order.
    pub(super) ready: Vec<Ready>,
    /// When the next handler becomes due.
    pub(super) wake: Option<Time>,
    /// Whether our finalizer belongs on the object; `None` leaves it as it is.
    pub(super) finalizer: Option<bool>,
    /// Daemons that may go on running.
    pub(super) daemons: Vec<HandlerIndex>,
    /// Why the object does not decode as some handler's type.
    pub(super) undecodable: Option<String>,
}

/// An evaluation of one object, in progress.
pub(super) struct Evaluation<'s, 'p> {
    pub(super) planner: &'s mut Planner<'p>,
    pub(super) object: &'s Object,
    pub(super) matcher: &'s mut dyn Matcher,
    pub(super) due: DueHandlers,
}

impl Planner<'_> {
    pub(super) fn evaluate(&mut self, object: &Object, matcher: &mut dyn Matcher) -> DueHandlers {
        let leaving = object.is_deleting() || self.memory.gone;
        let mut evaluation =
            Evaluation { planner: self, object, matcher, due: DueHandlers::default() };
        if leaving {
            evaluation.deletion()
        } else {
            evaluation.living()
        }
        let mut due = evaluation.due;
        due.ready.sort_by_key(|(index, _)| *index);
        match due.undecodable.take() {
            Some(why) if !leaving => self.set_hold(
                Hold::Undecodable,
                None,
                format!("{why}; it is handled once that is fixed"),
            ),
            _ => self.memory.clear_hold(Hold::Undecodable),
        }
        due
    }

    /// Whether the event handler with this index is to be called for a state of the object.
    pub fn wants_event(
        &mut self,
        index: HandlerIndex,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> bool {
        !object.is_paused_for(&self.rules.operator)
            && self.rules.matches(&self.rules.handlers[index], object, matcher).unwrap_or_else(
                |why| {
                    self.warn_once("EventSkipped", Some(index), why);
                    false
                },
            )
    }
}

impl<'p> Evaluation<'_, 'p> {
    pub(super) fn handlers(
        &self,
        of: fn(&HandlerKind) -> bool,
    ) -> impl Iterator<Item = (HandlerIndex, &'p Handler)> + use<'p> {
        self.planner.rules.indexed().filter(move |(_, handler)| of(&handler.kind))
    }

    pub(super) fn filter_result(&mut self, handler: &Handler) -> FilterResult {
        let filter_result = self.planner.rules.filter_result(handler, self.object, self.matcher);
        if let FilterResult::Unknown(why) = &filter_result {
            self.due.undecodable = Some(why.clone());
        }
        filter_result
    }

    fn living(&mut self) {
        let created = self.creates();
        if !self.planner.memory.resumed {
            self.open_resumes(created);
        }
        for (index, handler) in self.handlers(|_| true) {
            match &handler.kind {
                HandlerKind::Update | HandlerKind::Field => self.update(index, handler, created),
                HandlerKind::Resume => self.resume(index, handler),
                HandlerKind::Reconcile => self.reconcile(index, handler),
                HandlerKind::Timer(timer) => self.timer(index, handler, timer, created),
                HandlerKind::Daemon { initial_delay } => {
                    self.daemon(index, handler, *initial_delay, created)
                }
                HandlerKind::Create
                | HandlerKind::Delete { .. }
                | HandlerKind::Sweep
                | HandlerKind::Finally(_) => {}
                HandlerKind::Event
                | HandlerKind::Startup
                | HandlerKind::Source
                | HandlerKind::Unplanned(_) => {}
            }
        }
        self.plan_finalizer();
        self.finally_handlers();
    }

    /// Offers the first unfinished create handler. Returns whether there is none.
    fn creates(&mut self) -> bool {
        for (index, handler) in self.handlers(|kind| matches!(kind, HandlerKind::Create)) {
            let recorded = match self.planner.memory.known(handler) {
                Some(entry) if entry.done && self.awaits_finally(handler) => return false,
                Some(entry) if entry.done => continue,
                known => known.is_some(),
            };
            match self.filter_result(handler) {
                FilterResult::NotSelected => {
                    self.set_aside(handler);
                    continue;
                }
                FilterResult::NotMatched => continue,
                FilterResult::Unknown(_) => return false,
                FilterResult::Matches => {}
            }
            if !recorded && let Some(old) = self.planner.vanished_create() {
                let name = old.split('/').next().unwrap_or_default();
                let message = format!(
                    "held: the record names {old}, which no longer exists. If this is that \
                     handler renamed, give it `id = \"{name}\"`; if it is a new one, add \
                     `.retired(\"{name}\")` to the operator"
                );
                self.planner.set_hold(Hold::HandlerRenamed, Some(index), message);
                return false;
            }
            if !self.planner.memory.kept {
                // Baselines are set at the first create attempt, which has not happened yet.
                self.planner.memory.record.entries.retain(|_, _| false);
            }
            self.planner.memory.clear_hold(Hold::HandlerRenamed);
            self.offer(index, handler, Cause::Create);
            return false;
        }
        self.planner.memory.clear_hold(Hold::HandlerRenamed);
        true
    }

    fn update(&mut self, index: HandlerIndex, handler: &Handler, created: bool) {
        let (rules, object) = (self.planner.rules, self.object);
        let filter_result = self.filter_result(handler);
        if filter_result == FilterResult::NotSelected {
            return self.set_aside(handler);
        }
        self.planner.inherit_change(handler, object);
        let is_active = filter_result == FilterResult::Matches && created;
        let cause =
            if matches!(handler.kind, HandlerKind::Field) { Cause::Field } else { Cause::Update };
        let memory = &mut *self.planner.memory;
        let known = memory.known(handler);
        if known.is_none() && cause == Cause::Update {
            rules.set_baseline(handler, memory.entry(handler), object);
            self.planner.stamp_version();
        } else {
            // A field handler starts from the field's absence.
            let digest = known.and_then(|entry| entry.digest);
            let baseline = digest.unwrap_or_else(|| rules.digester(object).of(None));
            let has_change =
                memory.progress(handler).is_some() || baseline != rules.input(handler, object);
            if has_change && rules.wants_change(handler, baseline, object) {
                // Opened even if it cannot run yet: a create may act on this state before a revert.
                memory.open(handler);
                if is_active {
                    self.offer(index, handler, cause);
                }
            } else if has_change {
                if let Some(error) = memory
                    .progress(handler)
                    .filter(|it| !it.parked)
                    .and_then(|it| it.error.as_ref())
                {
                    let message = format!(
                        "not tried again, since its field no longer matches; it had said: {error}"
                    );
                    self.planner.notify(Severity::Warning, "RetryDropped", Some(index), message);
                }
                self.abandon(handler);
                rules.set_baseline(handler, self.planner.memory.entry(handler), object);
            }
        }
        let memory = &mut *self.planner.memory;
        memory.kept |= is_active && memory.known(handler).is_some();
    }

    fn open_resumes(&mut self, created: bool) {
        let mut matching = Vec::new();
        for (_, handler) in
            self.handlers(|kind| matches!(kind, HandlerKind::Resume)).filter(|_| created)
        {
            match self.filter_result(handler) {
                FilterResult::Matches => matching.push(handler),
                FilterResult::Unknown(_) => return,
                FilterResult::NotSelected | FilterResult::NotMatched => {}
            }
        }
        for handler in matching {
            self.planner.memory.entry(handler).open = Some(Box::default());
        }
        self.planner.memory.resumed = true;
    }

    fn resume(&mut self, index: HandlerIndex, handler: &Handler) {
        let is_pending = self.planner.memory.known(handler).is_some();
        if is_pending && self.filter_result(handler) == FilterResult::Matches {
            self.offer(index, handler, Cause::Resume);
        }
    }

    /// Whether an unrecorded handler matches. If not, its in-memory state is dropped.
    fn matches_or_forget(&mut self, handler: &Handler) -> bool {
        let matches = self.filter_result(handler) == FilterResult::Matches;
        if !matches {
            self.planner.memory.volatile.remove(&handler.key);
        }
        matches
    }

    fn reconcile(&mut self, index: HandlerIndex, handler: &Handler) {
        if !self.matches_or_forget(handler) {
            return;
        }
        let input = self.planner.rules.input(handler, self.object);
        let entry = self.planner.memory.entry(handler);
        if entry.digest != Some(input) {
            entry.wake = None;
            entry.open.get_or_insert_default();
        }
        if entry.open.is_some() || entry.wake.is_some() {
            self.offer(index, handler, Cause::Reconcile);
        }
    }

    fn timer(&mut self, index: HandlerIndex, handler: &Handler, timer: &Timer, created: bool) {
        if !self.matches_or_forget(handler) || !created {
            return;
        }
        let (now, memory) = (self.planner.now, &mut *self.planner.memory);
        if memory.known(handler).is_none() {
            let crowd = memory.existed_at_start.then_some((self.object.uid(), &handler.key));
            memory.entry(handler).wake = Some(timer.first_tick(now, crowd));
        }
        if let Some(idle) = timer.idle {
            let input = self.planner.rules.input(handler, self.object);
            let entry = memory.entry(handler);
            if entry.digest.replace(input) != Some(input) {
                entry.wake = entry.wake.max(Some(now + idle));
            }
        }
        self.offer(index, handler, Cause::Timer);
    }

    fn daemon(
        &mut self,
        index: HandlerIndex,
        handler: &Handler,
        initial_delay: Duration,
        created: bool,
    ) {
        let running = self.planner.memory.daemon(index).is_some();
        match self.filter_result(handler) {
            FilterResult::Matches => {}
            // An edit that does not decode does not stop a running daemon.
            FilterResult::Unknown(_) if running => {}
            _ => return self.planner.memory.volatile.remove(&handler.key),
        }
        self.due.daemons.push(index);
        if running || !created {
            return;
        }
        if self.planner.memory.known(handler).is_none() {
            self.planner.memory.entry(handler).wake = Some(self.planner.now + initial_delay);
        }
        if !self.planner.memory.entry(handler).done {
            self.offer(index, handler, Cause::Daemon);
        }
    }

    pub(super) fn is_stopping_daemons(&self) -> bool {
        self.planner.memory.daemons().any(|daemon| !self.due.daemons.contains(&daemon))
    }

    pub(super) fn owes_finally(&self) -> bool {
        self.handlers(|_| true).any(|(_, handler)| self.is_owed(handler))
    }

    fn is_owed(&self, finally: &Handler) -> bool {
        let HandlerKind::Finally(key) = &finally.kind else { return false };
        let is_a_peers = |handler| self.planner.is_left_to_a_peer(handler, self.object);
        self.planner.memory.known(finally).is_some()
            && !self.planner.rules.by_key(key).is_some_and(is_a_peers)
    }

    pub(super) fn finally_handlers(&mut self) {
        if self.is_stopping_daemons() {
            return;
        }
        for (index, handler) in self.handlers(|kind| matches!(kind, HandlerKind::Finally(_))) {
            if self.is_owed(handler) {
                self.offer(index, handler, Cause::Finally);
            }
        }
    }

    pub(super) fn awaits_finally(&self, handler: &Handler) -> bool {
        let finally = self.planner.rules.finally_of(handler);
        finally.is_some_and(|finally| self.planner.memory.known(finally).is_some())
    }

    /// Cancels a handler's unfinished change. If an attempt had begun, its `finally` function
    /// becomes due.
    pub(super) fn abandon(&mut self, handler: &Handler) {
        let entry = self.planner.memory.entries(handler).get_mut(&handler.key);
        let open = entry.and_then(|entry| entry.open.take());
        if let Some(began) = open.filter(|open| !open.parked).and_then(|open| open.since) {
            self.planner.require_finally(handler, Ending::Overtaken, began);
        }
    }

    /// For a handler that no longer matches: its `finally` function becomes due. The change itself
    /// stays due, and starts afresh if the object matches again.
    pub(super) fn set_aside(&mut self, handler: &Handler) {
        let has_begun = self
            .planner
            .memory
            .progress(handler)
            .is_some_and(|open| open.since.is_some() && !open.parked);
        if handler.has_finally && has_begun && !self.planner.is_left_to_a_peer(handler, self.object)
        {
            self.abandon(handler);
            self.planner.memory.open(handler);
        }
    }

    /// A change of the input during a retry starts the attempts afresh.
    fn restart_if_changed(&mut self, handler: &Handler) {
        let attempted = self.planner.memory.progress(handler).and_then(|open| open.input);
        if attempted
            .is_none_or(|attempted| attempted == self.planner.rules.input(handler, self.object))
        {
            return;
        }
        if handler.kind.needs_intent() {
            self.abandon(handler);
        }
        let open = self.planner.memory.open(handler);
        open.restart();
        // For a reconciler or a timer, another input is another change.
        open.first.take_if(|_| !handler.kind.is_recorded());
    }

    /// Adds a handler that has work to the due handlers, to run now or later. A parked handler is
    /// skipped.
    pub(super) fn offer(&mut self, index: HandlerIndex, handler: &Handler, cause: Cause) {
        self.restart_if_changed(handler);
        let entry = self.planner.memory.known(handler);
        let open = entry.and_then(|entry| entry.open.as_deref());
        if open.is_some_and(|open| open.parked) || self.awaits_finally(handler) {
            return;
        }
        let retry = open.and_then(|open| {
            let deadline =
                open.since.zip(handler.retry.deadline).map(|(since, deadline)| since + deadline);
            Time::sooner(Some(open.next.max(open.poll)?), deadline)
        });
        let at = retry.max(entry.and_then(|entry| entry.wake));
        if at.is_some_and(|at| at > self.planner.now) && !self.planner.memory.gone {
            self.due.wake = Time::sooner(self.due.wake, at);
        } else if let Err(why) = self.matcher.decodes(handler) {
            self.due.undecodable = Some(why);
        } else {
            self.due.ready.push((index, cause));
        }
    }
}
