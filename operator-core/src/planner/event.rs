//! All that can happen to an object, other than a new state, and the one function that is told.

use serde_json::Value;

use super::{Changes, HandlerIndex, Outcome, Planner, Run, Step, Wake, Write};
use crate::{
    failure::Failure, object::Object, resource::Version, stored::child_record::ChildRecordChange,
};

/// Something that has happened. [`Planner::object`] is the object's state after it.
pub enum Event<'a> {
    /// The caller has begun this step. A step that is not begun, as during a drain, has no effect.
    Began(&'a Step),
    /// The API server has accepted a write.
    Written {
        /// The write.
        write: &'a Write,
        /// The state that the write was planned for.
        before: &'a Object,
    },
    /// A write has failed. [`Planner::reread_at`] then says whether the object must be read.
    WriteFailed {
        /// The write.
        write: &'a Write,
        /// Why it has failed.
        failure: &'a Failure,
    },
    /// A read of the object has failed. [`Planner::reread_at`] then says when to try again.
    ReadFailed(&'a Failure),
    /// A handler or a daemon has returned.
    Finished {
        /// The attempt.
        run: &'a Run,
        /// The state that the handler was called with.
        seen: &'a Object,
        /// How the attempt has ended.
        outcome: Outcome,
    },
    /// A running handler has finished one of its `Steps`, which [`Planner::check_step`] has allowed.
    StepFinished {
        /// The handler.
        handler: HandlerIndex,
        /// The step's id.
        id: &'a str,
        /// The step's result.
        result: Value,
    },
    /// A handler or a daemon that is still running has handed over the changes in its `Edit`.
    Edited {
        /// The handler or the daemon.
        handler: HandlerIndex,
        /// The changes.
        changes: Changes,
        /// The generation that the changes are based on. `None` for a daemon, which outlives it.
        generation: Option<i64>,
    },
    /// A running handler needs something about its children to be in the record.
    ChildRecordChanged(ChildRecordChange),
    /// Something that a handler has read or made has changed.
    Woken(Wake),
    /// The `on::event` handlers have been given the watch event with this version.
    EventDelivered(Version),
}

impl Planner<'_> {
    /// Takes note of `event`. Nothing follows from it until the next [`observe`](Self::observe).
    pub fn handle(&mut self, event: Event<'_>) {
        match event {
            Event::Began(step) => self.on_began(step),
            Event::Written { write, before } => self.on_written(write, before),
            Event::WriteFailed { write, failure } => self.on_write_failed(write, failure),
            Event::ReadFailed(failure) => self.on_read_failed(failure),
            Event::Finished { run, seen, outcome } => self.on_finished(run, seen, outcome),
            Event::StepFinished { handler, id, result } => {
                let progress = self.memory.handlers.open(&self.rules.handlers[handler]);
                progress.steps.insert(id.into(), result);
            }
            Event::Edited { handler, changes, generation } => {
                self.on_edited(handler, changes, generation);
            }
            Event::ChildRecordChanged(change) => self.on_child_record_changed(change),
            Event::Woken(wake) => self.on_woken(wake),
            Event::EventDelivered(version) => self.memory.outbox.forget_event_write(version),
        }
    }

    fn on_began(&mut self, step: &Step) {
        match step {
            Step::Write(write) => self.on_write_began(write),
            Step::Run(run) | Step::StartDaemon(run) => self.on_run_began(run),
            Step::StopDaemon(daemon) => self.memory.activity.tell_daemon_to_stop(*daemon),
            Step::Wait(_) | Step::Limited(_) => self.memory.rest(self.now),
            Step::Forget => {}
        }
    }
}
