//! Watches the Volumes from outside the operator, and notes what each of their states shows.
//!
//! A wrong state may last only a moment, so a look at the Volumes at the end would miss it. The
//! witness misses only the states that pass while the API server restarts.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, SystemTime},
};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, ResourceExt,
    api::{ListParams, WatchEvent, WatchParams},
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{
    journal::{Change, Line, Release},
    offence::{Finding, Offence},
    volume::Volume,
};

const TIMEOUT: Duration = Duration::from_secs(60);
const GONE: u16 = 410;
/// How far a record's time may lie before the journal's time for the same moment. A record has
/// whole milliseconds, from a clock that was set when its process started.
const ROUNDING: Duration = Duration::from_millis(3);

const RECORD_ANNOTATION: &str = "soak.example.com/record";
const CREATE_HANDLER: &str = "provision/create";
const UPDATE_HANDLERS: [(Release, &str); 2] =
    [(Release::First, "resize/update/spec.size"), (Release::Next, "scale/update/spec.size")];

/// The members of the operator's record that the witness needs; see docs/record.md.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Record {
    /// When it was written, in Unix milliseconds.
    seq: u64,
    handlers: HashMap<String, HandlerEntry>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct HandlerEntry {
    done: bool,
    /// Present while the handler has an unfinished change.
    open: Option<IgnoredAny>,
}

/// The witness saw a stored record that calls a change finished.
pub struct Sighting {
    /// When the operator made the record.
    pub written: SystemTime,
    /// When the record reached the witness.
    pub seen: SystemTime,
}

#[derive(Default)]
pub struct Witness {
    /// A description of each Volume that has had another Volume's UID in its status, by UID.
    pub wrong_uids: BTreeMap<String, String>,
    /// A description of each Volume that was `Ready` before its handlers had finished, by UID.
    pub ready_early: BTreeMap<String, String>,
    /// All passwords seen, by the Volume's name: a password passes to the next Volume of that name.
    pub passwords: BTreeMap<String, BTreeSet<String>>,
    pub recorded: HashMap<Change, Vec<Sighting>>,
    /// The UIDs of the Volumes that the server deleted at once although they had a finalizer. It
    /// does that if the finalizer arrives while the DELETE is being served (kubernetes#77988).
    pub finalizer_ignored: BTreeSet<String>,
    /// How often the watch has expired, as it does when the server restarts.
    pub gaps: usize,
    /// The resourceVersion up to which the witness has seen everything. `None` means: list first.
    position: Option<u64>,
    states_seen: usize,
    /// The last failure of a request. Requests are retried, so this only explains a timeout.
    last_error: Option<String>,
    /// Why a state could not be understood. That fails the run.
    unreadable_state: Option<anyhow::Error>,
}

impl Witness {
    /// Watches until the future is dropped. The next call goes on from where this one stopped.
    pub async fn watch(&mut self, volumes: &Api<Volume>) -> ! {
        loop {
            self.watch_until(volumes, |_| false).await;
        }
    }

    /// Watches until `has_seen` is true. It fails after a minute, since a witness that sees nothing
    /// would let any operator pass.
    pub async fn must_see(
        &mut self,
        volumes: &Api<Volume>,
        what: &str,
        has_seen: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        let waited = tokio::time::timeout(TIMEOUT, self.watch_until(volumes, has_seen)).await;
        if let Some(error) = self.unreadable_state.take() {
            return Err(error);
        }
        if waited.is_err() {
            let last_error = self.last_error.as_deref().unwrap_or("none");
            bail!("the witness did not see {what}; last error: {last_error}");
        }
        Ok(())
    }

    /// Whether the watch has come as far as this state of a Volume.
    pub fn has_reached(&self, volume: &Volume) -> bool {
        self.position >= resource_version(volume)
    }

    /// The times at which the witness saw a record of this success. A record that was written
    /// before the success belongs to an earlier call for the same change.
    pub fn sightings_of(&self, success: &Line) -> impl Iterator<Item = SystemTime> {
        let sightings = self.recorded.get(&success.change()).into_iter().flatten();
        sightings
            .filter(|sighting| sighting.written + ROUNDING >= success.time)
            .map(|sighting| sighting.seen)
    }

    /// The offences that the states themselves show.
    pub fn findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        for evidence in self.wrong_uids.values() {
            findings.push(Offence::WrongUid.because(evidence.clone()));
        }
        for (name, passwords) in &self.passwords {
            if passwords.len() > 1 {
                let evidence = format!("{name} has had {} passwords", passwords.len());
                findings.push(Offence::NewPassword.because(evidence));
            }
        }
        for evidence in self.ready_early.values() {
            findings.push(Offence::EarlyReady.because(evidence.clone()));
        }
        findings
    }

    pub fn summary(&self) -> String {
        format!(
            "the witness saw {} states, with {} gaps, and {} finalizers that the server ignored",
            self.states_seen,
            self.gaps,
            self.finalizer_ignored.len()
        )
    }

    async fn watch_until(&mut self, volumes: &Api<Volume>, has_seen: impl Fn(&Self) -> bool) {
        while !has_seen(self) {
            let result = match self.position {
                Some(position) => self.follow(volumes, position, &has_seen).await,
                // A watch from no version would be a streaming list, which this etcd refuses.
                None => self.list(volumes).await,
            };
            match result {
                Ok(()) => {}
                Err(kube::Error::Api(status)) if status.code == GONE => {
                    self.position = None;
                    self.gaps += 1;
                }
                Err(error) => {
                    self.last_error = Some(error.to_string());
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn list(&mut self, volumes: &Api<Volume>) -> kube::Result<()> {
        let list = volumes.list(&ListParams::default()).await?;
        for volume in &list.items {
            self.see(volume);
        }
        self.position = list.metadata.resource_version.and_then(|version| version.parse().ok());
        Ok(())
    }

    /// Reads one watch, from the resourceVersion `from`, until it ends or `has_seen` is true.
    async fn follow(
        &mut self,
        volumes: &Api<Volume>,
        from: u64,
        has_seen: impl Fn(&Self) -> bool,
    ) -> kube::Result<()> {
        let mut events = volumes.watch(&WatchParams::default(), &from.to_string()).await?.boxed();
        while !has_seen(self)
            && let Some(event) = events.try_next().await?
        {
            let volume = match event {
                WatchEvent::Added(volume) | WatchEvent::Modified(volume) => volume,
                WatchEvent::Deleted(volume) => {
                    self.note_deletion(&volume);
                    volume
                }
                WatchEvent::Bookmark(_) => continue,
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            };
            self.position = resource_version(&volume);
            self.see(&volume);
        }
        Ok(())
    }

    fn note_deletion(&mut self, volume: &Volume) {
        let Some(uid) = volume.uid() else { return };
        if !volume.is_being_deleted() && !volume.finalizers().is_empty() {
            self.finalizer_ignored.insert(uid.clone());
        }
        // The server does not store the write that removes the last finalizer. So the Volume's
        // disappearance stands for the record of its delete handler.
        let now = SystemTime::now();
        let sighting = Sighting { written: now, seen: now };
        self.recorded.entry(Change::Deletion { uid }).or_default().push(sighting);
    }

    fn see(&mut self, volume: &Volume) {
        self.states_seen += 1;
        if let Err(error) = self.note_record(volume) {
            self.unreadable_state = Some(error);
        }
        if let Err(error) = self.note_status(volume) {
            self.unreadable_state = Some(error);
        }
    }

    fn note_record(&mut self, volume: &Volume) -> Result<()> {
        let Some(text) = volume.annotations().get(RECORD_ANNOTATION) else { return Ok(()) };
        let record: Record = serde_json::from_str(text)
            .with_context(|| format!("cannot read the record of {}", volume.name_any()))?;
        let uid = volume.require_uid()?;
        let generation = volume.metadata.generation.context("a Volume has no generation")?;

        let mut finished = Vec::new();
        if record.handlers.get(CREATE_HANDLER).is_some_and(|entry| entry.done) {
            finished.push(Change::Creation { uid: uid.to_owned() });
        }
        for (release, key) in UPDATE_HANDLERS {
            if record.handlers.get(key).is_some_and(|entry| entry.open.is_none()) {
                finished.push(Change::Update { uid: uid.to_owned(), generation, release });
            }
        }
        let written = SystemTime::UNIX_EPOCH + Duration::from_millis(record.seq);
        for change in finished {
            let sighting = Sighting { written, seen: SystemTime::now() };
            self.recorded.entry(change).or_default().push(sighting);
        }
        Ok(())
    }

    fn note_status(&mut self, volume: &Volume) -> Result<()> {
        let Some(status) = &volume.status else { return Ok(()) };
        let name = volume.name_any();
        let uid = volume.require_uid()?;
        let size = volume.spec.size;

        let handlers_have_finished = status.size == Some(size) && status.published == Some(size);
        if volume.is_ready() && !handlers_have_finished {
            let evidence = format!("{name} of size {size} had the status {}", json!(status));
            self.ready_early.insert(uid.to_owned(), evidence);
        }
        if let Some(written_for) = &status.uid
            && written_for != uid
        {
            let evidence = format!("{name} ({uid}) has the status of {written_for}");
            self.wrong_uids.insert(uid.to_owned(), evidence);
        }
        if let Some(password) = &status.password {
            self.passwords.entry(name).or_default().insert(password.clone());
        }
        Ok(())
    }
}

fn resource_version(volume: &Volume) -> Option<u64> {
    volume.metadata.resource_version.as_ref()?.parse().ok()
}
