//! Stores what a running handler or daemon waits for before it goes on.
//!
//! Such a *checkpoint* is the result of one of the handler's `Steps`, a note about its children, or
//! its edits so far for `Edit::commit`. The first two go into the *record*, the annotation with the
//! handlers' progress. The handler sends a request over a channel, and the worker has the planner
//! work out the writes. If they fail, the handler gets the error.

use anyhow::{Result, anyhow, bail, ensure};
use operator_core::{
    planner::{Event, HandlerIndex},
    status::Patch,
};
use serde_json::Value;

use super::{Pass, write::WriteError};
use crate::{
    Permanent, clock,
    handler::{Call, Checkpoint, CheckpointRequest},
    store::DaemonCheckpoint,
};

/// The most writes that are tried for the record, or for the edits, of one checkpoint.
const TRIES: usize = 12;

impl Pass<'_> {
    /// Stores the checkpoint that the running handler has asked for, and sends it the result.
    pub(super) async fn answer(&mut self, call: &Call, (checkpoint, reply): CheckpointRequest) {
        let stored = match checkpoint {
            Checkpoint::Children(change) => {
                self.change_child_record(change);
                self.store_record().await
            }
            Checkpoint::Step(id, result) => self.store_step(call, &id, result).await,
            Checkpoint::Commit => {
                self.queue_edits(call, call.take_edits());
                self.commit(call.run.handler).await
            }
        };
        // The handler may have stopped waiting.
        let _ = reply.send(stored);
    }

    /// Answers the daemons that wait for a checkpoint.
    pub(super) async fn serve_daemons(&mut self) {
        // This future is dropped if a running handler ends meanwhile. So a request is removed from
        // the list only after its write, or else the request would be lost.
        while let Some(checkpoint) = self.last_checkpoint_of_a_daemon() {
            let stored = match checkpoint {
                DaemonCheckpoint::Children(change) => {
                    self.change_child_record(change);
                    Box::pin(self.store_record()).await
                }
                DaemonCheckpoint::Commit(daemon) => Box::pin(self.commit(daemon)).await,
            };
            if let Some((_, reply)) = self.worker_state.resources().checkpoints.pop() {
                // The daemon may have stopped waiting.
                let _ = reply.send(stored);
            }
        }
    }

    fn last_checkpoint_of_a_daemon(&self) -> Option<DaemonCheckpoint> {
        let (checkpoint, _) = self.worker_state.handler_resources.as_ref()?.checkpoints.last()?;
        Some(checkpoint.clone())
    }

    /// Stores the result of the finished step `id` in the record. What the handler has put into its
    /// `Edit` so far is written first.
    async fn store_step(&mut self, call: &Call, id: &str, result: Value) -> Result<()> {
        let handler = call.run.handler;
        self.planner(|planner| planner.check_step(handler, id, &result))
            .map_err(|why| Permanent::new(why.to_string()))?;
        self.tell_planner(Event::StepFinished { handler, id, result });
        let edits = call.take_edits();
        if !edits.is_empty() {
            self.queue_edits(call, edits);
            // An edit that the server rejects causes a warning and no error here, so the step is
            // still stored.
            self.store_edits(handler).await?;
        }
        self.store_record().await
    }

    /// Gives the handler's edits to the planner, which queues them to be written.
    fn queue_edits(&mut self, call: &Call, edits: Vec<Patch>) {
        let generation = call.scope.as_ref().and_then(|scope| scope.object.generation());
        let changes = call.changes(edits);
        self.tell_planner(Event::Edited { handler: call.run.handler, changes, generation });
    }

    /// Writes the handler's queued edits, for `Edit::commit`. Succeeds only if the object on the
    /// server then has all of those edits.
    async fn commit(&mut self, handler: HandlerIndex) -> Result<()> {
        self.read_before_commit(handler).await?;
        self.store_edits(handler).await?;
        if self.planner(|planner| planner.does_commit_need_the_record()) {
            self.store_record().await?;
        }
        ensure!(self.lifecycle().exists() && self.can_be_written(), "the object is gone");
        if let Some(why) = self.planner(|planner| planner.why_edit_is_unstored(handler)) {
            bail!(why);
        }
        // An earlier attempt's value may still wait in the record. After a crash, the next process
        // would write that value over the one that is committed now.
        if self.planner(|planner| planner.has_results_in_stored_record()) {
            self.store_record().await?;
        }
        Ok(())
    }

    /// Reads the object from the server, if the handler has edits to commit.
    ///
    /// Say the handler commits a value that our copy of the object already has, but somebody has
    /// just removed that value on the server. Without this read, the edit would seem to change
    /// nothing and would not be sent, and the commit would wrongly succeed.
    async fn read_before_commit(&mut self, handler: HandlerIndex) -> Result<()> {
        let has_edits = self.planner(|planner| planner.has_queued_changes_of(handler));
        // The command `plan` writes in memory, and the server's state would undo those writes.
        if has_edits && self.prediction.is_none() {
            ensure!(
                self.reread().await.is_ok(),
                "cannot read the object to see what it has stored"
            );
        }
        Ok(())
    }

    /// Writes until none of the handler's changes are queued: each has been stored, dropped, or set
    /// aside because the server pruned or rejected it.
    async fn store_edits(&mut self, handler: HandlerIndex) -> Result<()> {
        let mut last_failure = None;
        for _ in 0..TRIES {
            let mut matcher = self.matcher();
            let is_slow = false;
            let write = self.planner(|planner| planner.flush(&mut matcher, is_slow));
            drop(matcher);
            if !self.planner(|planner| planner.has_queued_changes_of(handler)) {
                return Ok(());
            }
            let Some(write) = write else {
                return Err(last_failure
                    .unwrap_or_else(|| anyhow!("the handler's edits cannot be written yet")));
            };
            match self.begin_and_write(write).await {
                Ok(()) => {}
                Err(WriteError { failure, reread_at: None }) => last_failure = Some(failure.into()),
                Err(conflict) => self.recover_from(conflict).await?,
            }
        }
        bail!("the object keeps changing")
    }

    /// Writes until the record on the object has every checkpoint that the planner was given.
    pub(super) async fn store_record(&mut self) -> Result<()> {
        for _ in 0..TRIES {
            let Some(write) = self.planner(|planner| planner.checkpoint()) else {
                self.share_child_record();
                return Ok(());
            };
            if let Err(error) = self.begin_and_write(write).await {
                self.recover_from(error).await?;
            }
        }
        bail!("the object keeps changing")
    }

    /// Reads the object again after a failed write, such as a conflict, so that the caller can
    /// retry. Returns the write's error if the planner asks for no read, if the read fails, or if
    /// the object can no longer be written.
    async fn recover_from(&mut self, WriteError { failure, reread_at }: WriteError) -> Result<()> {
        if reread_at.is_none() {
            return Err(failure.into());
        }
        clock::sleep_until(reread_at).await;
        let was_read = self.reread().await.is_ok();
        if was_read && self.can_be_written() { Ok(()) } else { Err(failure.into()) }
    }
}
