//! What the worker does for an object while one of its handlers runs.
//!
//! A handler may run for minutes, and no other worker can touch its object in that time. These
//! things cannot wait that long:
//!
//! - Storing what the handler waits for, such as an `Edit::commit`. See `checkpoint.rs`.
//! - Writing the edits of the object's daemons, and stopping the daemons that must stop.
//! - Retrying a failed write of an earlier handler's outcome. Until that write succeeds, a crash
//!   would make the earlier handler run again.
//! - Writing the kstatus conditions that say that work has begun, if the resource has them.
//! - *Announcing* a slow delete handler: noting it in the operator's annotation on the object, so
//!   that another process that shares the finalizer goes on waiting for the handler.
//! - Dealing with a call that hangs. The worker has the pool replace it (see `pool.rs`), so that
//!   other objects are handled. If the object is deleted, the call is cancelled in the end.

use std::time::Duration;

use operator_core::{
    planner::{ANNOUNCE_AFTER, Cause, Event, Fault, FaultKind, Outcome, Reason, Step, WriteRetry},
    time::{Time, rounded},
};
use tokio::sync::{mpsc, watch};

use super::{
    Pass,
    inbox::News,
    pool::{LONGEST_SEATED, Seat},
    report,
    write::WriteError,
};
use crate::{
    clock,
    handler::{Call, CheckpointRequest},
    store::Presence,
};

/// A call counts as slow after this long. Only a slow call is worth a write of the conditions that
/// say that work has begun. A failed write also waits this long before its retry is considered.
const SLOW: Duration = Duration::from_secs(1);
/// How long a call with no `timeout` may go on after its object was deleted.
const LONGEST_AFTER_DELETION: Duration = Duration::from_secs(600);
/// How soon to ask again if a daemon's edits are unwritten, and the planner has no write for them.
const EDIT_RETRY: Duration = Duration::from_millis(250);

type Checkpoints = Option<mpsc::Receiver<CheckpointRequest>>;

impl Pass<'_> {
    /// Does the work described above, until the caller drops it because the handler has returned.
    /// If it returns, the call is to be cancelled with that outcome.
    pub(super) async fn serve(&mut self, call: &Call, mut checkpoints: Checkpoints) -> Outcome {
        let began = clock::now();
        // Most calls end within `SLOW`. Until then, unless the object has daemons, only checkpoints
        // are served, and the large future of `serve_slow_call` is not allocated.
        while !self.worker_state.memory.has_daemons() {
            tokio::select! {
                Some(request) = next_request(&mut checkpoints) => {
                    Box::pin(self.answer(call, request)).await;
                }
                () = clock::sleep_until(Some(began + SLOW)) => break,
            }
        }
        Box::pin(self.serve_slow_call(call, checkpoints, began)).await
    }

    /// The loop of `serve` for a call that is slow, or whose object has daemons. Each `*_at`
    /// variable is the time at which one job is next due, or `None` if that job is not needed.
    async fn serve_slow_call(
        &mut self,
        call: &Call,
        mut checkpoints: Checkpoints,
        began: Time,
    ) -> Outcome {
        let mut changes = self.entry.with_tracked(&self.uid, |tracked| {
            tracked.signals.get_or_insert_default().changed.subscribe()
        });
        let has_daemons = self.worker_state.memory.has_daemons();
        let mut write_at = if has_daemons { Some(began) } else { None };
        let mut retry_at = self.retry_by(None, began + SLOW);
        let mut slow_at = if self.resource.rules.kstatus { Some(began + SLOW) } else { None };
        let mut announce_at =
            if call.run.cause == Cause::Delete { Some(began + ANNOUNCE_AFTER) } else { None };
        let mut cancel_at = self.cancel_time(call);
        loop {
            let is_slow = clock::now() >= began + SLOW;
            tokio::select! {
                Some(request) = next_request(&mut checkpoints) => {
                    self.answer(call, request).await;
                    retry_at = self.retry_by(retry_at, clock::now() + SLOW);
                }
                Some(()) = next_change(&mut changes) => {
                    cancel_at = cancel_at.or_else(|| self.cancel_time(call));
                    if has_daemons {
                        write_at = self.write_during_call(write_at, is_slow).await;
                    }
                    // A change of the object may end the back-off of a refused write.
                    retry_at = self.retry_by(retry_at, clock::now() + SLOW);
                }
                () = clock::sleep_until(retry_at) => retry_at = self.retry_write().await,
                () = clock::sleep_until(write_at) => {
                    write_at = self.write_during_call(write_at, is_slow).await;
                }
                () = clock::sleep_until(slow_at) => {
                    slow_at = None;
                    let is_slow = true;
                    write_at = self.write_during_call(write_at, is_slow).await;
                }
                () = clock::sleep_until(announce_at) => {
                    announce_at = match self.store_record().await {
                        Ok(()) => None,
                        Err(_) => Some(clock::now() + ANNOUNCE_AFTER),
                    };
                }
                () = give_up_seat(&mut self.seat, began + LONGEST_SEATED) => {}
                () = clock::sleep_until(cancel_at) => return self.cancel(call),
            }
        }
    }

    /// Returns the sooner of `retry_at` and `latest` if some handler's work is still unwritten.
    /// Otherwise returns `retry_at` as it is.
    fn retry_by(&self, retry_at: Option<Time>, latest: Time) -> Option<Time> {
        if self.worker_state.memory.has_unstored_work() {
            Time::sooner(retry_at, Some(latest))
        } else {
            retry_at
        }
    }

    /// Makes the next write of unstored work, if one is due. Returns when to call this again.
    async fn retry_write(&mut self) -> Option<Time> {
        let is_in_store = self.catch_up_during_call();
        if !is_in_store {
            return None;
        }
        self.serve_daemons().await;
        if self.worker_state.stale && self.can_be_written() {
            let reread_at = self.planner(|planner| planner.reread_at());
            if reread_at.is_some_and(|time| time > clock::now()) {
                return reread_at;
            }
            if let Err(retry_at) = self.reread().await {
                return Some(retry_at);
            }
        }
        if !self.can_be_written() {
            return None;
        }
        let mut matcher = self.matcher();
        match self.planner(|planner| planner.retry_during_call(&mut matcher)) {
            WriteRetry::Now(write) => {
                // If the write fails, the planner is told, and answers the next call of this
                // function with a back-off. So the error needs no handling here.
                let _ = self.begin_and_write(*write).await;
                Some(clock::now())
            }
            WriteRetry::Later(time) => time,
        }
    }

    /// When to cancel the call because its object has been deleted. `None` if the object is not
    /// deleted, if the handler has its own `timeout`, or if the call is itself the clean-up.
    fn cancel_time(&self, call: &Call) -> Option<Time> {
        let is_cleanup =
            matches!(call.run.cause, Cause::Delete | Cause::Unmatched | Cause::Finally);
        let has_timeout = self.resource.rules.handlers[call.run.handler].retry.timeout.is_some();
        let is_deleted = self.entry.with_tracked(&self.uid, |tracked| tracked.is_deleted)?;
        if is_deleted && !is_cleanup && !has_timeout {
            Some(clock::now() + LONGEST_AFTER_DELETION)
        } else {
            None
        }
    }

    /// Warns that the call is cancelled, and returns its outcome. The outcome keeps what the
    /// handler has put into its `Edit` so far, so that the delete handlers see those edits.
    fn cancel(&self, call: &Call) -> Outcome {
        let message = format!(
            "cancelled, {} after the object was deleted; have it wait on `Stop`, or give it a `timeout`",
            rounded(LONGEST_AFTER_DELETION)
        );
        let notice = report::about(&call.key, Reason::HandlerCancelled, message.clone());
        report::publish(self.cluster, self.resource, &self.object, notice);
        Outcome {
            fault: Some(Fault { kind: FaultKind::Waiting(None), message, reason: None }),
            interrupted: true,
            changes: call.changes(call.take_edits()),
            ended: clock::now(),
            ..Outcome::default()
        }
    }

    /// Stops the daemons that must stop, and makes the next write that is due.
    ///
    /// Returns when to call this again. The caller passes that time back as `next_write`, so that a
    /// call for a change in between does not cut a back-off short.
    async fn write_during_call(&mut self, next_write: Option<Time>, is_slow: bool) -> Option<Time> {
        let is_in_store = self.catch_up_during_call();
        if !is_in_store {
            return None;
        }
        self.serve_daemons().await;
        if next_write.is_some_and(|time| time > clock::now()) {
            return next_write;
        }
        if self.worker_state.stale
            && let Err(retry_at) = self.reread().await
        {
            return Some(retry_at);
        }
        let mut matcher = self.matcher();
        let pause = match self.planner(|planner| planner.flush(&mut matcher, is_slow)) {
            None => EDIT_RETRY,
            Some(write) => match self.begin_and_write(write).await {
                Err(WriteError { reread_at: Some(time), .. }) => return Some(time),
                Ok(()) | Err(WriteError { reread_at: None, .. }) => Duration::ZERO,
            },
        };
        let has_more =
            self.worker_state.memory.has_queued_changes() && self.presence == Presence::Present;
        if has_more { Some(clock::now() + pause) } else { None }
    }

    /// Like `catch_up`, but reads only the daemons' messages, and stops the daemons that the newest
    /// state no longer wants. Returns `false` if the object has left the store.
    ///
    /// The messages that wake handlers, as for a changed child, stay in the inbox. If the planner
    /// were told now to wake the running handler, that handler's outcome would clear the wake, and
    /// the change would be missed.
    fn catch_up_during_call(&mut self) -> bool {
        let mut state = self.entry.lock();
        let Some(tracked) = state.tracked(&self.uid) else { return false };
        let edits = std::mem::take(&mut tracked.inbox().daemon_edits);
        let requests = std::mem::take(&mut tracked.inbox().checkpoints);
        let news = News::of(tracked);
        drop(state);

        self.take_in(news);
        let mut matcher = self.matcher();
        while let Some(daemon) = self.planner(|planner| planner.daemon_to_stop(&mut matcher)) {
            self.tell_planner(Event::Began(&Step::StopDaemon(daemon)));
            self.stop_daemon(daemon);
        }
        self.pass_on_daemon_edits(edits);
        if !requests.is_empty() {
            self.worker_state.resources().checkpoints.extend(requests);
        }
        true
    }
}

async fn next_request(checkpoints: &mut Checkpoints) -> Option<CheckpointRequest> {
    checkpoints.as_mut()?.recv().await
}

/// Waits for the object's next change. Returns `None` at once if there is nothing to listen to.
async fn next_change(changes: &mut Option<watch::Receiver<()>>) -> Option<()> {
    changes.as_mut()?.changed().await.ok()
}

/// Gives up the worker's seat in the pool at `time`, so that a new worker starts. It never returns
/// if there is no seat to give up.
async fn give_up_seat(seat: &mut Option<&mut Seat>, time: Time) {
    match seat {
        Some(seat) if !seat.is_given_up() => {
            clock::sleep_until(Some(time)).await;
            seat.give_up().await;
        }
        _ => std::future::pending().await,
    }
}
