//! The one place where a worker writes its object, or reads it again after a failed write.
//!
//! Each reply goes into the store at once. So the next step sees our own write, even while the
//! watch has not delivered it yet.

use operator_core::{
    client::{LARGE_OBJECT, Verb, garbled},
    failure::{Cause, Failure},
    json::{json_patch, raw::RawObject},
    object::writers,
    planner::{Event, Step, Write},
    resource::Version,
    time::Time,
};

use super::{Pass, inbox::News};
use crate::{
    clock::LocalSeq,
    store::{Presence, StoredObject},
};

/// A write that has failed, and what the planner wants done about it.
pub(super) struct WriteError {
    pub(super) failure: Failure,
    /// When to read the object from the server, if that must come before the next write.
    pub(super) reread_at: Option<Time>,
}

impl Pass<'_> {
    /// Whether the object is there to be written, as far as this pass knows.
    pub(super) fn can_be_written(&self) -> bool {
        matches!(self.presence, Presence::Present | Presence::FilteredOut | Presence::OutOfScope)
    }

    /// Tells the planner that a write begins, and carries the write out. This is for the writes
    /// during a handler's call. For any other write, `take_step` has told the planner already.
    pub(super) async fn begin_and_write(&mut self, write: Write) -> Result<(), WriteError> {
        self.tell_planner(Event::Began(&Step::Write(write.clone())));
        self.write(&write).await
    }

    /// Carries out a write, and tells the planner how it went.
    pub(super) async fn write(&mut self, write: &Write) -> Result<(), WriteError> {
        // Only a few large objects are written at a time, to bound the memory.
        let _permit = if self.stored.json.len() >= LARGE_OBJECT {
            // Setting the same state again frees its parsed form while this worker waits.
            self.set_state(self.stored.clone());
            self.cluster.api.large_write_permit().await
        } else {
            None
        };
        self.lease.check().await;
        let written = match &self.prediction {
            Some(prediction) => Box::pin(self.write_in_memory(prediction, write)).await,
            None => self.send_patch(write).await,
        };
        match written {
            Ok(stored) => {
                self.note_written(write, stored);
                Ok(())
            }
            Err(failure) => {
                self.tell_planner(Event::WriteFailed { write, failure: &failure });
                let reread_at = self.planner(|planner| planner.reread_at());
                self.worker_state.stale = reread_at.is_some();
                Err(WriteError { failure, reread_at })
            }
        }
    }

    /// Makes `stored`, the result of `write`, the pass's state, and tells the planner that the
    /// write has succeeded.
    fn note_written(&mut self, write: &Write, stored: StoredObject) {
        let before = self.object.clone();
        self.set_state(stored);
        self.tell_planner(Event::Written { write, before: &before });
        // The reply to a JSON patch also has what others wrote meanwhile. If the patch only updated
        // the operator's annotation, say to note that a handler is about to run, the pass goes on
        // without those other changes. Otherwise the note would be out of date before the handler
        // starts. That state keeps the old version, so that the next `catch_up` takes the whole
        // reply from the store.
        if let Some(state) = write.state_after(&before) {
            let json = state.value().to_string().into_bytes().into();
            self.set_state(StoredObject { json, version: before.version() });
        }
    }

    /// Sends the patch, and returns the state that it made.
    async fn send_patch(&self, write: &Write) -> Result<StoredObject, Failure> {
        let api = &self.cluster.api;
        let path = self.path_for(write);
        let asked = LocalSeq::now();
        let operations;
        let (mut verb, body) = if write.is_json_patch {
            operations = json_patch::guarded(&write.patch, self.object.value());
            (Verb::JSON_PATCH, &operations)
        } else {
            (Verb::MERGE, &write.patch)
        };
        if write.is_strict {
            verb = verb.strict();
        }
        let operator = &self.cluster.name;
        // A reconciler's or a timer's result is written under a field manager of its own, named
        // `operator/function`. The client supplies the operator's name, so only the rest is passed.
        let manager = write.owner.as_ref().map(|name| writers::result_manager(operator, name));
        if let Some(manager) = &manager {
            verb = verb.with_manager_suffix(&manager[operator.as_str().len()..]);
        }
        let reply = api.write(verb, &path, body).await;
        // If the CRD has lost its status subresource, a write to `/status` gets a 404 although the
        // object exists. Ask discovery again, so that the next write goes to the right path.
        if let Err(failure) = &reply
            && matches!(failure.cause(), Cause::Gone | Cause::NotServed)
            && write.to_status
            && self.entry.present().is_some()
        {
            self.resource.rediscover(api).await;
        }
        self.store_reply(&reply?, asked)
    }

    /// Reads the object from the server. The error is the time at which to retry.
    pub(super) async fn reread(&mut self) -> Result<(), Time> {
        match self.get_object().await {
            Ok(stored) => self.set_state(stored),
            Err(failure) if *failure.cause() == Cause::Gone => {
                self.resource.store.on_not_found(self.entry, &self.uid);
                if let Some(news) = self.entry.with_tracked(&self.uid, |tracked| News::of(tracked))
                {
                    self.take_in(news);
                }
                // Outside the scope there is no watch to report the deletion.
                self.worker_state.is_gone_out_of_scope |= self.presence == Presence::OutOfScope;
            }
            Err(failure) => return Err(self.read_failed(&failure)),
        }
        self.worker_state.stale = false;
        Ok(())
    }

    /// Tells the planner that a read of the object has failed. Returns when to retry.
    pub(super) fn read_failed(&mut self, failure: &Failure) -> Time {
        self.tell_planner(Event::ReadFailed(failure));
        self.planner(|planner| planner.reread_at().unwrap_or(planner.now))
    }

    async fn get_object(&self) -> Result<StoredObject, Failure> {
        let asked = LocalSeq::now();
        let reply = self.cluster.api.get(&self.object_path()).await?;
        self.store_reply(&reply, asked)
    }

    /// Offers the store the reply to a request that was sent at `asked`. A reply that has another
    /// UID fails with [`Cause::Gone`], since our object no longer exists.
    fn store_reply(&self, reply: &[u8], asked: LocalSeq) -> Result<StoredObject, Failure> {
        let raw = RawObject::parse(reply).ok_or_else(garbled)?;
        let uid = raw.meta("uid");
        if uid.is_empty() {
            return Err(garbled());
        }
        if *uid != *self.uid {
            return Err(Failure::new(Cause::Gone, "the name now belongs to another object"));
        }
        let version = Version::parse(&raw.meta("resourceVersion"));
        let stored = StoredObject { json: self.resource.compact(&raw).into(), version };
        self.entry.with_tracked(&self.uid, |tracked| tracked.offer(&stored, Some(asked)));
        Ok(stored)
    }

    pub(super) fn object_path(&self) -> String {
        self.resource.id.object_path(self.entry.namespace(), self.entry.name())
    }

    /// The path that `write` goes to: the object's, or its status subresource's.
    pub(super) fn path_for(&self, write: &Write) -> String {
        let mut path = self.object_path();
        if write.to_status {
            path.push_str("/status");
        }
        path
    }
}
