//! Works out which handlers are due for a state of the object, and whether it needs the finalizer.
//!
//! A handler is *due* when it has a reason to run. It is *ready* when it is due and no back-off,
//! timer or earlier handler is in its way. An [`Evaluation`] looks at each handler once, and brings
//! its entry up to date on the way: it opens a change, takes a baseline, or forgets the handler.

mod deletion;
mod finalizer;
mod finally;
mod living;
mod timer;

pub use self::finalizer::ANNOUNCE_AFTER;
use super::{
    Cause, Handler, HandlerIndex, HandlerKind, Matcher, Planner, Reason, input::FilterResult,
    memory::Hold,
};
use crate::{object::Object, time::Time};

/// A handler that could start now.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ready {
    pub(super) handler: HandlerIndex,
    pub(super) cause: Cause,
}

/// The result of an evaluation.
#[derive(Debug, Default)]
pub(super) struct DueHandlers {
    /// In the order of the handlers.
    pub(super) ready: Vec<Ready>,
    /// When the next handler becomes ready.
    pub(super) wake: Option<Time>,
    /// Whether our finalizer belongs on the object; `None` leaves it as it is.
    pub(super) finalizer: Option<bool>,
    /// The daemons that may go on running.
    pub(super) daemons: Vec<HandlerIndex>,
}

impl DueHandlers {
    pub(super) fn is_ready(&self, handler: HandlerIndex) -> bool {
        self.ready.iter().any(|ready| ready.handler == handler)
    }
}

/// An evaluation of one state, in progress.
struct Evaluation<'e, 'p> {
    planner: &'e mut Planner<'p>,
    /// The same as the planner's.
    object: &'p Object,
    matcher: &'e mut dyn Matcher,
    due: DueHandlers,
    /// Why the object does not decode as some handler's type.
    undecodable: Option<String>,
}

impl<'p> Planner<'p> {
    fn evaluation<'e>(&'e mut self, matcher: &'e mut dyn Matcher) -> Evaluation<'e, 'p> {
        let object = self.object;
        Evaluation {
            planner: self,
            object,
            matcher,
            due: DueHandlers::default(),
            undecodable: None,
        }
    }

    pub(super) fn evaluate(&mut self, matcher: &mut dyn Matcher) -> DueHandlers {
        let is_deleted = self.lifecycle.is_deleted();
        let mut evaluation = self.evaluation(matcher);
        let undecodable_message =
            if is_deleted { evaluation.deletion() } else { evaluation.living() };
        let mut due = evaluation.due;
        due.ready.sort_by_key(|ready| ready.handler);
        match undecodable_message {
            Some(message) => self.hold(Hold::Undecodable, None, message),
            None => self.memory.notices.clear_hold(Hold::Undecodable),
        }
        due
    }

    /// For an object whose namespace has left the scope. Only `finally` functions become due.
    pub(super) fn evaluate_out_of_scope(&mut self, matcher: &mut dyn Matcher) -> DueHandlers {
        let mut evaluation = self.evaluation(matcher);
        for (_, handler) in evaluation.handlers(HandlerKind::can_be_overtaken) {
            evaluation.set_aside(handler);
        }
        evaluation.offer_finally_functions();
        evaluation.due
    }

    /// Notes that handlers wait for a person, and says so once.
    pub(super) fn hold(&mut self, hold: Hold, about: Option<HandlerIndex>, message: String) {
        self.memory.notices.set_hold(hold, message.clone());
        self.notify_once(hold.reason(), about, message);
    }

    /// Whether the `on::event` handler with this index is to be called for this state.
    pub fn wants_event(&mut self, index: HandlerIndex, matcher: &mut dyn Matcher) -> bool {
        if self.is_paused() {
            return false;
        }
        match self.rules.matches(&self.rules.handlers[index], self.object, matcher) {
            Ok(matches) => matches,
            Err(why) => {
                self.notify_once(Reason::EventSkipped, Some(index), why);
                false
            }
        }
    }
}

impl<'p> Evaluation<'_, 'p> {
    fn handlers(
        &self,
        of_kind: fn(&HandlerKind) -> bool,
    ) -> impl Iterator<Item = (HandlerIndex, &'p Handler)> + use<'p> {
        self.planner.rules.indexed().filter(move |(_, handler)| of_kind(&handler.kind))
    }

    fn filter_result(&mut self, handler: &Handler) -> FilterResult {
        let filter_result = self.planner.rules.filter_result(handler, self.object, self.matcher);
        if let FilterResult::Unknown(why) = &filter_result {
            self.undecodable = Some(why.clone());
        }
        filter_result
    }

    /// Adds a handler that has work to the due handlers, to run now or later. A parked handler is
    /// skipped, and so is a handler whose `finally` function has yet to close its last change.
    fn offer(&mut self, index: HandlerIndex, cause: Cause) {
        let handler = &self.planner.rules.handlers[index];
        self.restart_if_changed(handler);
        let is_parked =
            self.planner.memory.handlers.progress(handler).is_some_and(|open| open.parked);
        if is_parked || self.awaits_finally(handler) {
            return;
        }
        // An object that is gone cannot wait: this is the handler's last chance.
        if let Some(time) = self.earliest_start(handler)
            && time > self.planner.now
            && self.planner.lifecycle.exists()
        {
            self.due.wake = Time::sooner(self.due.wake, Some(time));
        } else if let Err(why) = self.matcher.decodes(handler) {
            self.undecodable = Some(why);
        } else {
            self.due.ready.push(Ready { handler: index, cause });
        }
    }

    /// The later of the end of the handler's back-off and its next tick, if it has either.
    fn earliest_start(&self, handler: &Handler) -> Option<Time> {
        let entry = self.planner.memory.handlers.get(handler)?;
        let mut wake = entry.wake;
        if let HandlerKind::Timer(timer) = &handler.kind {
            wake = wake.map(|tick| timer.skew(self.planner.skew).to_steady(tick));
        }
        let Some(open) = &entry.open else { return wake };
        let Some(mut retry) = open.next.or(open.poll) else { return wake };
        // A handler whose deadline passes during a back-off fails at that moment.
        if let (Some(since), Some(deadline)) = (open.since, handler.retry.deadline) {
            retry = retry.min(since + deadline);
        }
        Some(wake.map_or(retry, |wake| wake.max(retry)))
    }

    /// A change of the input during a retry starts the attempts afresh.
    fn restart_if_changed(&mut self, handler: &Handler) {
        let progress = self.planner.memory.handlers.progress(handler);
        let Some(attempted) = progress.and_then(|open| open.input) else { return };
        if attempted == self.planner.rules.input(handler, self.object) {
            return;
        }
        if handler.kind.needs_intent() {
            self.abandon(handler);
        }
        let open = self.planner.memory.handlers.open(handler);
        open.restart();
        // For a reconciler, another input is another change with another idempotency key.
        if !handler.kind.is_recorded() {
            open.first = None;
        }
    }
}
