//! What the worker does for an object while one of its handlers runs.

use std::{convert::Infallible, time::Duration};

use anyhow::anyhow;
use operator_core::{
    planner::{ANNOUNCE_AFTER, Cause, Recovery},
    time::Time,
};
use tokio::sync::mpsc;

use super::Pass;
use crate::{
    Permanent, clock,
    handler::{Call, Checkpoint, CheckpointRequest},
    store::Presence,
};

const CHECKPOINT_TRIES: usize = 12;
const EDIT_RETRY: Duration = Duration::from_millis(250);

impl Pass<'_> {
    /// Serves the handler's checkpoint requests and the object's daemons. It never returns.
    pub(super) async fn serve(
        &mut self,
        call: &Call,
        mut checkpoints: mpsc::Receiver<CheckpointRequest>,
    ) -> Infallible {
        let has_daemons = self.worker_state.memory.has_daemons();
        let changes = self.entry.with_tracked(&self.uid, |tracked| {
            has_daemons.then(|| tracked.signals.get_or_insert_default().changed.subscribe())
        });
        let mut changes = changes.flatten();
        let mut tend_at = has_daemons.then(clock::now);
        let mut announce_at =
            (call.run.cause == Cause::Delete).then(|| clock::now() + ANNOUNCE_AFTER);
        loop {
            tokio::select! {
                Some((checkpoint, reply)) = checkpoints.recv() => {
                    // The handler may have stopped waiting.
                    let _ = reply.send(self.checkpoint(call, checkpoint).await);
                }
                Some(()) = async { changes.as_mut()?.changed().await.ok() } => tend_at = self.tend_daemons(tend_at).await,
                () = clock::sleep_until(tend_at) => tend_at = self.tend_daemons(tend_at).await,
                () = clock::sleep_until(announce_at) => {
                    announce_at = self.store_checkpoint().await.err().map(|_| clock::now() + ANNOUNCE_AFTER);
                }
            }
        }
    }

    /// Stops the daemons that must stop, and writes the others' edits. Returns when to go on with
    /// that, which is `not_before` in the next call.
    async fn tend_daemons(&mut self, not_before: Option<Time>) -> Option<Time> {
        // The rest of the inbox waits: the running handler's outcome would wipe out a wake-up for
        // it.
        let (newest, presence, edits, requests) =
            self.entry.with_tracked(&self.uid, |tracked| {
                let inbox = tracked.inbox();
                let (edits, requests) = (
                    std::mem::take(&mut inbox.daemon_edits),
                    std::mem::take(&mut inbox.checkpoints),
                );
                (tracked.newest.clone(), tracked.presence, edits, requests)
            })?;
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
        self.worker_state.handler_resources.get_or_insert_default().checkpoints.extend(requests);
        self.serve_daemons().await;
        let mut pause = EDIT_RETRY;
        if not_before > Some(clock::now()) {
            return not_before;
        }
        if self.worker_state.stale
            && let Err(retry) = self.reread().await
        {
            return Some(retry);
        }
        if let Some(write) = self.planner(|planner, object| planner.flush(object)) {
            match self.write(&write).await {
                Err((_, Recovery::Reread(time))) => return Some(time),
                _ => pause = Duration::ZERO,
            }
        }
        (self.worker_state.memory.has_outcome() && presence == Presence::Present)
            .then(|| clock::now() + pause)
    }

    async fn checkpoint(&mut self, call: &Call, checkpoint: Checkpoint) -> anyhow::Result<()> {
        let run = &call.run;
        match checkpoint {
            Checkpoint::Children(children) => self.note_children(children),
            Checkpoint::Step(id, result) => {
                self.planner(|planner, object| planner.step_finished(run, object, &id, result))
                    .map_err(|why| Permanent::new(why.to_string()))?;
                if let Some(scope) = &call.scope {
                    self.planner(|planner, _| {
                        planner.step_edited(run, &scope.object, call.take_edits())
                    });
                }
            }
        }
        self.store_checkpoint().await
    }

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
            match self.write(&write).await {
                Ok(()) => {}
                // The planner may drop an edit that the server rejects, and the step is then stored
                // without it.
                Err((failure, Recovery::Replan)) if self.worker_state.memory.has_step_edits() => {
                    refusal = Some(failure.into())
                }
                Err((failure, Recovery::Replan)) => return Err(failure.into()),
                Err((failure, Recovery::Reread(time))) => {
                    clock::sleep_until(Some(time)).await;
                    let was_read = self.reread().await.is_ok();
                    if !was_read
                        || !matches!(
                            self.presence,
                            Presence::Present | Presence::FilteredOut | Presence::OutOfScope
                        )
                    {
                        return Err(failure.into());
                    }
                }
            }
        }
        Err(anyhow!("the object keeps changing"))
    }
}
