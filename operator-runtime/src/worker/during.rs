//! What the worker does for an object while one of its handlers runs.
//!
//! A handler may run for minutes, and no other worker can touch its object in that time. Three
//! things cannot wait that long:
//!
//! - The handler's *checkpoints*: a finished step, or a note of where it will make children. The
//!   handler goes on only when the checkpoint is in the record on the object.
//! - The object's daemons, whose edits must be written, and which may have to stop.
//! - A slow delete handler is *announced*: it is noted in the record, so that another process that
//!   shares the finalizer goes on waiting for it.

use std::{convert::Infallible, time::Duration};

use anyhow::anyhow;
use operator_core::{
    planner::{ANNOUNCE_AFTER, Cause, Recovery},
    time::Time,
};
use tokio::sync::{mpsc, watch};

use super::{Pass, write::WriteError};
use crate::{
    Permanent, clock,
    handler::{Call, Checkpoint, CheckpointRequest},
    store::Presence,
};

/// The most writes that are tried for one checkpoint.
const CHECKPOINT_TRIES: usize = 12;
/// How soon to ask again if a daemon's edits are unwritten, and the planner has no write for them.
const EDIT_RETRY: Duration = Duration::from_millis(250);

impl Pass<'_> {
    /// Does the work described above. It never returns: the caller drops it when the handler ends.
    pub(super) async fn serve(
        &mut self,
        call: &Call,
        mut checkpoints: mpsc::Receiver<CheckpointRequest>,
    ) -> Infallible {
        let mut changes = None;
        let mut tend_at = None;
        if self.worker_state.memory.has_daemons() {
            changes = self.entry.with_tracked(&self.uid, |tracked| {
                tracked.signals.get_or_insert_default().changed.subscribe()
            });
            tend_at = Some(clock::now());
        }
        let mut announce_at = None;
        if call.run.cause == Cause::Delete {
            announce_at = Some(clock::now() + ANNOUNCE_AFTER);
        }
        loop {
            tokio::select! {
                Some((checkpoint, reply)) = checkpoints.recv() => {
                    let stored = self.checkpoint(call, checkpoint).await;
                    // The handler may have stopped waiting.
                    let _ = reply.send(stored);
                }
                Some(()) = next_change(&mut changes) => tend_at = self.tend_daemons(tend_at).await,
                () = clock::sleep_until(tend_at) => tend_at = self.tend_daemons(tend_at).await,
                () = clock::sleep_until(announce_at) => {
                    announce_at = match self.store_checkpoint().await {
                        Ok(()) => None,
                        Err(_) => Some(clock::now() + ANNOUNCE_AFTER),
                    };
                }
            }
        }
    }

    /// Stops the daemons that must stop, and writes the daemons' edits.
    ///
    /// Returns when to call this again. The caller passes that time back as `next_write`, so that a
    /// call for a change in between does not cut a back-off short.
    async fn tend_daemons(&mut self, next_write: Option<Time>) -> Option<Time> {
        let presence = self.catch_up_for_daemons()?;
        self.serve_daemons().await;
        if next_write.is_some_and(|time| time > clock::now()) {
            return next_write;
        }
        if self.worker_state.stale
            && let Err(retry_at) = self.reread().await
        {
            return Some(retry_at);
        }
        let pause = match self.planner(|planner, object| planner.flush(object)) {
            None => EDIT_RETRY,
            Some(write) => match self.write(&write).await {
                Err(WriteError { recovery: Recovery::Reread(time), .. }) => return Some(time),
                Ok(()) | Err(WriteError { recovery: Recovery::Replan, .. }) => Duration::ZERO,
            },
        };
        let has_more = self.worker_state.memory.has_outcome() && presence == Presence::Present;
        if has_more { Some(clock::now() + pause) } else { None }
    }

    /// Like `catch_up`, but reads only the daemons' messages, and stops the daemons that the newest
    /// state no longer wants. Returns the object's presence, or `None` if it has left the store.
    ///
    /// Triggers stay in the inbox. If the planner got a trigger for the running handler now, that
    /// handler's outcome would clear the trigger, and the change would be missed.
    fn catch_up_for_daemons(&mut self) -> Option<Presence> {
        let mut state = self.entry.lock();
        let tracked = state.tracked(&self.uid)?;
        let edits = std::mem::take(&mut tracked.inbox().daemon_edits);
        let requests = std::mem::take(&mut tracked.inbox().checkpoints);
        let newest = tracked.newest.clone();
        let presence = tracked.presence;
        drop(state);

        if newest.version != self.stored.version {
            self.set_state(newest);
        }
        if presence == Presence::Gone {
            self.worker_state.memory.mark_gone();
        }
        self.planner(|planner, _| planner.set_in_scope(presence != Presence::OutOfScope));
        let mut matcher = self.matcher();
        while let Some(daemon) =
            self.planner(|planner, object| planner.daemon_to_stop(object, &mut matcher))
        {
            self.stop_daemon(daemon);
        }
        for (daemon, patch) in edits {
            self.planner(|planner, _| planner.edited(daemon, vec![patch]));
        }
        self.worker_state.resources().checkpoints.extend(requests);
        Some(presence)
    }

    /// Gives a checkpoint of the running handler to the planner, and stores it.
    async fn checkpoint(&mut self, call: &Call, checkpoint: Checkpoint) -> anyhow::Result<()> {
        let run = &call.run;
        match checkpoint {
            Checkpoint::Children(change) => self.change_child_record(change),
            Checkpoint::Step(id, result) => {
                self.planner(|planner, object| planner.step_finished(run, object, &id, result))
                    .map_err(|why| Permanent::new(why.to_string()))?;
                // What the handler has put into its `Edit` so far is written with the step.
                if let Some(scope) = &call.scope {
                    let edits = call.take_edits();
                    self.planner(|planner, _| planner.step_edited(run, &scope.object, edits));
                }
            }
        }
        self.store_checkpoint().await
    }

    /// Writes until the record on the object has every checkpoint that the planner was given.
    pub(super) async fn store_checkpoint(&mut self) -> anyhow::Result<()> {
        let mut refusal = None;
        for _ in 0..CHECKPOINT_TRIES {
            let Some(write) = self.planner(|planner, object| planner.checkpoint(object)) else {
                if self.worker_state.memory.has_step_edits() && self.presence != Presence::Gone {
                    return Err(refusal
                        .unwrap_or_else(|| anyhow!("the handler's edits cannot be written yet")));
                }
                self.share_child_record();
                return Ok(());
            };
            let Err(WriteError { failure, recovery }) = self.write(&write).await else { continue };
            match recovery {
                // The planner may drop an edit that the server rejects, and the step is then stored
                // without the edit.
                Recovery::Replan if self.worker_state.memory.has_step_edits() => {
                    refusal = Some(failure.into());
                }
                Recovery::Replan => return Err(failure.into()),
                Recovery::Reread(time) => {
                    clock::sleep_until(Some(time)).await;
                    let was_read = self.reread().await.is_ok();
                    let can_be_written = matches!(
                        self.presence,
                        Presence::Present | Presence::FilteredOut | Presence::OutOfScope
                    );
                    if !was_read || !can_be_written {
                        return Err(failure.into());
                    }
                }
            }
        }
        Err(anyhow!("the object keeps changing"))
    }
}

/// Waits for the object's next change. Returns `None` at once if there is nothing to listen to.
async fn next_change(changes: &mut Option<watch::Receiver<()>>) -> Option<()> {
    changes.as_mut()?.changed().await.ok()
}
