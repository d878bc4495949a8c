//! Stores what a running handler or daemon waits for before it goes on.
//!
//! Such a *checkpoint* is a finished step, a note of where the handler will make children, or the
//! edits so far for `Edit::commit`. If it cannot be stored, the handler gets the error.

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
    pub(super) async fn answer(&mut self, call: &Call, (checkpoint, reply): CheckpointRequest) {
        let stored = match checkpoint {
            Checkpoint::Children(change) => {
                self.change_child_record(change);
                self.store_record().await
            }
            Checkpoint::Step(id, result) => self.store_step(call, &id, result).await,
            Checkpoint::Commit => {
                self.hand_over(call, call.take_edits());
                self.commit(call.run.handler).await
            }
        };
        // The handler may have stopped waiting.
        let _ = reply.send(stored);
    }

    /// Answers the daemons that wait for a checkpoint.
    pub(super) async fn serve_daemons(&mut self) {
        // A request stays in the list until it is answered, since this can be cancelled.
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

    /// What the handler has put into its `Edit` so far is written with the step, and before it.
    async fn store_step(&mut self, call: &Call, id: &str, result: Value) -> Result<()> {
        let handler = call.run.handler;
        self.planner(|planner| planner.check_step(handler, id, &result))
            .map_err(|why| Permanent::new(why.to_string()))?;
        self.tell_planner(Event::StepFinished { handler, id, result });
        let edits = call.take_edits();
        if !edits.is_empty() {
            self.hand_over(call, edits);
            // An edit that the server rejects has had its warning, and the step is stored without it.
            self.store_edits(handler).await?;
        }
        self.store_record().await
    }

    fn hand_over(&mut self, call: &Call, edits: Vec<Patch>) {
        let generation = call.scope.as_ref().and_then(|scope| scope.object.generation());
        let changes = call.changes(edits);
        self.tell_planner(Event::Edited { handler: call.run.handler, changes, generation });
    }

    /// Succeeds only if the object has all of the handler's edits.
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

    /// An edit that would change nothing is not sent, so no conflict shows that our state is out of
    /// date. Somebody may have removed the very value that the handler commits, since the call began.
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

    /// Writes until none of the handler's changes are queued: each is stored, shelved or dropped.
    async fn store_edits(&mut self, handler: HandlerIndex) -> Result<()> {
        let mut last_failure = None;
        for _ in 0..TRIES {
            let mut matcher = self.matcher();
            let write = self.planner(|planner| planner.flush(&mut matcher, false));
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

    /// Reads the object again after a conflict. Fails if that is no way to get the write stored.
    async fn recover_from(&mut self, WriteError { failure, reread_at }: WriteError) -> Result<()> {
        if reread_at.is_none() {
            return Err(failure.into());
        }
        clock::sleep_until(reread_at).await;
        let was_read = self.reread().await.is_ok();
        if was_read && self.can_be_written() { Ok(()) } else { Err(failure.into()) }
    }
}
