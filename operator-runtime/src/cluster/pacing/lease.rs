//! Reads and writes the Lease that has the turns of paced restarts.
//!
//! Each write carries the `resourceVersion` that was read, so two replicas cannot both take the last
//! turn. Once a request has failed, no more are sent for handlers until the pacer has read the Lease
//! again. Otherwise each of a thousand waiting handlers would sit through a timeout of its own.

use std::{sync::atomic::Ordering, time::Duration};

use operator_core::{
    client::{Verb, garbled},
    failure::{Cause, Failure},
    json,
    resource::Version,
    stored::lease,
    workloads::pacing::Turns,
};
use serde_json::Value;

use super::KnownLease;
use crate::{cluster::Cluster, plan_mode};

/// How long one request may take. Handlers wait for it.
const TIME_LIMIT: Duration = Duration::from_secs(5);
/// How often a change is worked out anew, because another replica had written the Lease first.
const TRIES: usize = 8;

/// The right to talk to the server about the Lease, which one task of a replica has at a time. While
/// a task has it, nothing else changes what the replica knows of the turns.
pub(crate) struct TurnsAccess<'a> {
    cluster: &'a Cluster,
    _guard: tokio::sync::MutexGuard<'a, ()>,
}

impl Cluster {
    pub(crate) async fn access_turns(&self) -> TurnsAccess<'_> {
        TurnsAccess { cluster: self, _guard: self.pacing.access.lock().await }
    }

    pub(crate) fn turns_path(&self) -> String {
        Turns::lease_path(&self.name, self.own_namespace())
    }
}

impl TurnsAccess<'_> {
    /// Reads the Lease from the server.
    pub(crate) async fn read(&self) -> Result<(), Failure> {
        let api = &self.cluster.api;
        let path = self.cluster.turns_path();
        match api.with_timeout("get", TIME_LIMIT, api.get_optional(&path)).await {
            Ok(lease) => self.take_in(lease.as_ref()),
            Err(failure) => Err(self.note_failure("read", failure)),
        }
    }

    /// Takes in a state of the Lease from a watch, unless a newer state is known.
    pub(crate) fn observe(&self, lease: &Value) {
        let version = lease["metadata"]["resourceVersion"].as_str().unwrap_or_default();
        let known = self.cluster.pacing.known(|known| known.version.as_deref().map(Version::parse));
        if known.is_none_or(|known| Version::parse(version).supersedes(known)) {
            // A failure is noted, and the pacer reports it.
            let _ = self.take_in(Some(lease));
        }
    }

    /// Lets `change` change the turns, and stores the result if it differs. The error says why the
    /// turns cannot be read or written. Under `plan` nothing is stored.
    pub(crate) async fn change<T>(
        &self,
        mut change: impl FnMut(&mut Turns) -> T,
    ) -> Result<T, String> {
        for _ in 0..TRIES {
            let known = self.cluster.pacing.known(KnownLease::clone);
            if let Some(why) = known.failure {
                return Err(why);
            }
            let mut turns = known.turns.clone();
            let result = change(&mut turns);
            if turns == known.turns || plan_mode::is_on() {
                return Ok(result);
            }
            // A failure is noted, and the top of the loop returns it.
            match self.write(&turns, known.version.as_deref()).await {
                Ok(()) => return Ok(result),
                Err(failure) if is_stale(&failure) => _ = self.read().await,
                Err(failure) => _ = self.note_failure("written", failure),
            }
        }
        let failure = Failure::new(Cause::Conflict, "other writers keep changing it");
        self.note_failure("written", failure);
        Err(self.cluster.pacing.known(|known| known.failure.clone()).unwrap_or_default())
    }

    async fn write(&self, turns: &Turns, version: Option<&str>) -> Result<(), Failure> {
        let Cluster { api, name, .. } = self.cluster;
        let (verb, path) = match version {
            Some(_) => (Verb::MERGE, self.cluster.turns_path()),
            None => (Verb::CREATE, lease::collection_path(Some(self.cluster.own_namespace()))),
        };
        let body = turns.to_lease(name, version);
        let request = api.write_unqueued(verb, &path, &body);
        let reply = api.with_timeout(verb.word(), TIME_LIMIT, request).await?;
        self.take_in(Some(&json::parse(reply).ok_or_else(garbled)?))
    }

    /// `lease` is `None` if there is no Lease.
    fn take_in(&self, lease: Option<&Value>) -> Result<(), Failure> {
        let lease = lease.unwrap_or(&Value::Null);
        let turns = Turns::read(lease, &self.cluster.name)
            .map_err(|why| self.note_failure("read", Failure::new(Cause::Invalid, why)))?;
        let version = lease["metadata"]["resourceVersion"].as_str().map(Into::into);
        let pacing = &self.cluster.pacing;
        pacing.has_turns.store(!turns.turns.is_empty(), Ordering::Relaxed);
        let mut known = pacing.known.lock();
        let obstacles_changed =
            turns.paused != known.turns.paused || turns.halted_by() != known.turns.halted_by();
        let obstacle_changes = known.obstacle_changes + u64::from(obstacles_changed);
        *known = KnownLease { was_read: true, version, turns, obstacle_changes, failure: None };
        drop(known);
        pacing.request_round();
        Ok(())
    }

    /// `action` is `read` or `written`. Returns the failure again.
    fn note_failure(&self, action: &str, failure: Failure) -> Failure {
        let cluster = self.cluster;
        let name = Turns::lease_name(&cluster.name);
        let namespace = cluster.own_namespace();
        let mut known = cluster.pacing.known.lock();
        known.was_read = true;
        known.failure = Some(format!("the Lease {namespace}/{name} cannot be {action}: {failure}"));
        drop(known);
        cluster.pacing.request_round();
        failure
    }
}

/// Whether a write has failed because somebody else has changed, created or deleted the Lease.
fn is_stale(failure: &Failure) -> bool {
    matches!(failure.cause(), Cause::Conflict | Cause::AlreadyExists | Cause::Gone)
}
