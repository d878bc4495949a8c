//! Decides what to do next about one object. Nothing here does I/O.
//!
//! The caller, a worker of the runtime, goes round this loop:
//!
//! 1. [`Planner::observe`] brings the object's [`Memory`] up to date with the object's newest state,
//!    and returns an [`Agenda`]: the handlers that are due, and the writes that are needed.
//! 2. [`Planner::plan`] picks one [`Step`] from the agenda. It changes nothing.
//! 3. The caller carries the step out. It tells [`Planner::handle`] that the step has begun, how it
//!    has ended, and whatever else has happened meanwhile. Each of those is an [`Event`].
//!
//! | Folder | Answers |
//! |---|---|
//! | `memory/` | What does this process remember about the object? |
//! | `record/` | What have earlier processes stored about it, in the annotation called the record? |
//! | `due/` | Which handlers have a reason to run, and does the finalizer belong on the object? |
//! | `conditions/` | What should the SDK's own conditions say? |
//! | `writes/` | Which patch goes next, and what follows from the API server's answer? |

mod agenda;
mod attempt;
mod conditions;
mod debounce;
mod due;
mod event;
mod input;
mod lifecycle;
mod memory;
mod notice;
mod outcome;
mod record;
mod report;
mod rules;
mod run;
mod scope;
mod step;
mod timer;
mod trigger;
mod wake;
mod write;
mod writes;

pub use self::{
    agenda::{Agenda, WriteRetry},
    due::ANNOUNCE_AFTER,
    event::Event,
    input::{LostStatus, Matcher},
    lifecycle::Lifecycle,
    memory::Memory,
    notice::{Notice, Reason, Severity},
    outcome::{Changes, Fault, FaultKind, Outcome},
    record::{Earlier, RecordedIn},
    report::{HandlerStatus, State, Trouble},
    rules::{
        Errors, Expect, Filter, Handler, HandlerIndex, HandlerKind, Limits, Previous, Retry, Rules,
    },
    run::{Cause, EventKind, Run, StepError, Tick},
    step::{Permits, Step},
    timer::{Missed, Schedule, Timer},
    trigger::{Author, Related, Trigger, Wake},
    write::Write,
};
use crate::{
    object::Object,
    time::{Skew, Time},
};

/// Decides for one object at one moment. The caller makes a new planner for each call or two.
pub struct Planner<'a> {
    /// The resource's handlers.
    pub rules: &'a Rules,
    /// The object's newest state. It must be no older than any state that was given before.
    pub object: &'a Object,
    /// Whether the object is there to stay.
    pub lifecycle: Lifecycle,
    /// What this process remembers about the object.
    pub memory: &'a mut Memory,
    /// The time on the steady clock.
    pub now: Time,
    /// How far the wall clock is ahead, which cron ticks and the times in conditions follow.
    pub skew: Skew,
    /// Whether the status is written through `/status`.
    pub status_subresource: bool,
    /// Where notices are left for the caller, who logs them and posts them as Kubernetes Events.
    pub notices: &'a mut Vec<Notice>,
}

impl Planner<'_> {
    /// The same planner for another state of the object.
    fn for_state<'s>(&'s mut self, object: &'s Object) -> Planner<'s> {
        Planner { object, memory: self.memory, notices: self.notices, ..*self }
    }

    fn is_paused(&self) -> bool {
        self.object.is_paused_for(&self.rules.operator)
    }

    fn notify(&mut self, reason: Reason, about: Option<HandlerIndex>, message: String) {
        let handler = about.map(|index| self.rules.handlers[index].key.clone());
        self.notices.push(Notice::new(reason, handler, message));
    }

    /// Gives a notice, unless the same notice has been given and its cause has not ended since.
    fn notify_once(&mut self, reason: Reason, about: Option<HandlerIndex>, message: String) {
        if self.memory.notices.is_first(reason, &message) {
            self.notify(reason, about, message);
        }
    }
}
