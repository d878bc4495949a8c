//! The loop of a pass: bring the object up to date, ask the planner for a step, and carry it out.
//!
//! A *pass* is one worker's turn with an object, and the *planner* is the code in core that decides
//! each step. A *drain* is the time in which this replica finishes its work before it gives up a
//! Lease.
//!
//! The functions here return `Break` with the reason to end the pass, or `Continue` to go on.

use std::{
    ops::ControlFlow::{self, Break, Continue},
    time::Duration,
};

use operator_core::planner::{Event, HandlerKind, Step, Write};

use super::{End, Pass, write::WriteError};
use crate::{clock, registry::ObjectMatcher, store::Presence};

/// After this many steps, an object that is still busy goes to the back of the queue.
const STEPS_PER_PASS: usize = 32;
/// During a drain, how often an object with an unwritten outcome is queued again.
const LAST_WRITE_POLL: Duration = Duration::from_millis(250);

impl Pass<'_> {
    /// Takes steps until there is a reason to end the pass.
    pub(super) async fn run(&mut self) -> End {
        self.catch_up();
        for _ in 0..STEPS_PER_PASS {
            // A step may await nothing, and a worker that never yields would starve the watches.
            tokio::task::coop::consume_budget().await;
            self.lease.check().await;
            if let Break(end) = self.prepare_object().await {
                return end;
            }
            if let Break(end) = self.take_step().await {
                return end;
            }
        }
        // `on::event` handlers normally get their events when the planner has nothing else to do.
        // For a busy object that may never happen, so deliver the events now.
        if self.is_ready() {
            self.deliver_events().await;
        }
        End::Yield
    }

    /// Checks that the object can be handled, and reads whatever the planner needs from the server.
    async fn prepare_object(&mut self) -> ControlFlow<End> {
        if self.presence == Presence::Suspended {
            return Break(End::Wait(None));
        }
        if self.presence == Presence::OutOfScope
            && self.planner(|planner| planner.gives_up_leaving())
        {
            return Break(End::Forget);
        }
        let must_reread = self.worker_state.stale && self.presence != Presence::Gone;
        if must_reread && let Err(retry_at) = self.reread().await {
            return Break(End::Wait(Some(retry_at)));
        }
        // The watch will report the deletion, and that queues the object again.
        if self.presence == Presence::NotFound {
            return Break(End::Wait(None));
        }
        // Rare steps are boxed, here and elsewhere, to keep each worker's future small.
        if let Some(recorded) = self.planner(|planner| planner.version_to_compare())
            && let Err(retry_at) = Box::pin(self.move_to_version(recorded)).await
        {
            return Break(End::Wait(Some(retry_at)));
        }
        Continue(())
    }

    /// Asks the planner for one step, and carries it out.
    async fn take_step(&mut self) -> ControlFlow<End> {
        let is_ready = self.is_ready();
        if is_ready
            && self.worker_state.must_claim_children
            && let Err(retry_at) = Box::pin(self.claim_children()).await
        {
            return Break(End::Wait(Some(retry_at)));
        }
        self.serve_daemons().await;

        let mut matcher = self.matcher();
        let step = self.plan(&mut matcher, is_ready);
        self.save_state_for_delete_handlers(&matcher);
        if !self.about_a_rival.is_empty() {
            Box::pin(self.name_the_rival()).await;
        }
        if let Step::Run(_) | Step::StartDaemon(_) = step {
            if self.is_draining() {
                return Break(self.end_for_drain());
            }
            // This worker was replaced in the pool during a slow call (see `pool.rs`). It leaves
            // the next handler to another worker, so that `concurrency` holds.
            if self.seat.as_ref().is_some_and(|seat| seat.is_given_up()) {
                return Break(End::Yield);
            }
        }
        self.tell_planner(Event::Began(&step));
        self.is_limited = matches!(step, Step::Limited(_));

        let has_events = !self.events.is_empty();
        match step {
            Step::Write(write) => {
                // The decoded object is not needed while the request is under way.
                drop(matcher);
                // Return without a `catch_up`. The write may record that a handler is about to run
                // on this state. If the planner were shown a newer state next, it would record that
                // again, and the handler of an object that keeps changing would never start.
                return self.take_write_step(&write).await;
            }
            Step::StopDaemon(daemon) => self.stop_daemon(daemon),
            Step::Run(run) => self.run_handler(run, self.object.clone(), &mut matcher).await,
            Step::StartDaemon(run) => self.start_daemon(run, &mut matcher),
            Step::Wait(_) | Step::Limited(_) | Step::Forget
                if has_events && is_ready && !self.is_draining() =>
            {
                self.deliver_events().await;
            }
            // `on::event` must get the object's last events before the object is forgotten.
            Step::Forget if has_events && !is_ready => return Break(End::Wait(None)),
            Step::Forget => {
                let has_news = self.catch_up();
                if !has_news {
                    return Break(End::Forget);
                }
            }
            Step::Wait(requeue_at) | Step::Limited(requeue_at) => {
                let has_news = self.catch_up();
                if !has_news {
                    return Break(End::Rest(requeue_at));
                }
            }
        }
        self.catch_up();
        Continue(())
    }

    /// Saves the present state if it decodes. If the object no longer decodes when it is deleted,
    /// its delete handlers get the saved state.
    fn save_state_for_delete_handlers(&mut self, matcher: &ObjectMatcher<'_>) {
        if matcher.all_decoded()
            && self.resource.has_handler(|kind| matches!(kind, HandlerKind::Delete { .. }))
        {
            self.worker_state.decodable = Some(matcher.json());
        }
    }

    /// Sends a write. After a failure the pass goes on, unless the planner asks for a delay.
    async fn take_write_step(&mut self, write: &Write) -> ControlFlow<End> {
        match self.write(write).await {
            Err(WriteError { reread_at: Some(time), .. }) if time > clock::now() => {
                Break(End::Wait(Some(time)))
            }
            Ok(()) | Err(_) => Continue(()),
        }
    }

    /// How the pass ends when a handler is due during a drain, and so is left to the Lease's next
    /// holder. The object is queued again only if an earlier outcome is still to be written.
    fn end_for_drain(&self) -> End {
        if self.worker_state.memory.is_saved() {
            End::Wait(None)
        } else {
            End::Wait(Some(clock::now() + LAST_WRITE_POLL))
        }
    }
}
