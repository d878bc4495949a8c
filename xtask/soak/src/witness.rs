//! Watches the objects from outside, to see every state that any write makes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    time::{Duration, SystemTime},
};

use anyhow::{Result, anyhow};
use futures::{StreamExt, TryStreamExt};
use kube::{
    Api, ResourceExt,
    api::{WatchEvent, WatchParams},
};
use serde_json::{Value, json};

use super::{
    journal::{Change, Handler, Line},
    volume::Volume,
};

const PATIENCE: Duration = Duration::from_secs(60);
const GONE: u16 = 410;
/// A record's time is in whole milliseconds, from a clock that was set at the process's start.
const ROUNDING: Duration = Duration::from_millis(3);

#[derive(Default)]
pub struct Witness {
    /// States that had another object's UID in their status.
    pub mislabelled: BTreeMap<String, Value>,
    /// States that were `Ready` for a size that some handler had not finished with.
    pub ready_early: BTreeMap<String, Value>,
    /// By name, since a password passes to the next Volume of that name.
    pub passwords: BTreeMap<String, BTreeSet<String>>,
    /// For each record that called a change finished: when it was made, and when it was seen
    /// stored.
    pub recorded: HashMap<Change, Vec<(SystemTime, SystemTime)>>,
    /// Objects that the server deleted at once although they had a finalizer. It does that if the
    /// finalizer comes while the DELETE is being served (kubernetes#77988).
    pub finalizer_ignored: BTreeSet<String>,
    /// The version that it has seen everything up to; `None` when it must list.
    position: Option<u64>,
    states: usize,
    /// Times that the server had forgotten the position, as after its restart.
    pub gaps: usize,
    last_error: Option<String>,
}

fn version(volume: &Value) -> Option<u64> {
    volume["metadata"]["resourceVersion"].as_str()?.parse().ok()
}

pub fn is_ready(volume: &Value) -> bool {
    let ready = &volume["status"]["conditions"][0];
    ready["status"] == "True" && ready["observedGeneration"] == volume["metadata"]["generation"]
}

impl Witness {
    /// Watches for as long as it is polled. The next call goes on from there.
    pub async fn watch(&mut self, volumes: &Api<Volume>) -> ! {
        loop {
            self.watch_until(volumes, |_| false).await;
        }
    }

    /// Fails unless `holds` within a minute: a blind witness would acquit any operator.
    pub async fn must_see(
        &mut self,
        volumes: &Api<Volume>,
        what: &str,
        holds: impl Fn(&Self) -> bool,
    ) -> Result<()> {
        tokio::time::timeout(PATIENCE, self.watch_until(volumes, holds)).await.map_err(|_| {
            anyhow!(
                "the witness did not see {what}; last error: {}",
                self.last_error.as_deref().unwrap_or("none")
            )
        })
    }

    pub fn has_passed(&self, volume: &Value) -> bool {
        self.position >= version(volume)
    }

    /// When it saw each record that was made for this success.
    pub fn sightings_of(&self, success: &Line) -> impl Iterator<Item = SystemTime> {
        let records = self.recorded.get(&success.change()).into_iter().flatten();
        records.filter(|(made, _)| *made + ROUNDING >= success.time).map(|(_, seen)| *seen)
    }

    pub fn summary(&self) -> String {
        let (states, gaps, ignored) = (self.states, self.gaps, self.finalizer_ignored.len());
        format!(
            "the witness saw {states} states, with {gaps} gaps, and {ignored} finalizers that the \
             server ignored"
        )
    }

    async fn watch_until(&mut self, volumes: &Api<Volume>, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            let followed = match self.position {
                Some(position) => self.follow(volumes, position, &holds).await,
                // A watch from no version is a streaming list, which this etcd refuses.
                None => self.list(volumes).await,
            };
            match followed {
                Ok(()) => {}
                Err(kube::Error::Api(status)) if status.code == GONE => {
                    (self.position, self.gaps) = (None, self.gaps + 1);
                }
                Err(error) => {
                    self.last_error = Some(error.to_string());
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }

    async fn list(&mut self, volumes: &Api<Volume>) -> kube::Result<()> {
        let list = volumes.list(&Default::default()).await?;
        list.iter().for_each(|volume| self.see(json!(volume)));
        self.position = list.metadata.resource_version.and_then(|version| version.parse().ok());
        Ok(())
    }

    async fn follow(
        &mut self,
        volumes: &Api<Volume>,
        from: u64,
        holds: impl Fn(&Self) -> bool,
    ) -> kube::Result<()> {
        let mut events = volumes.watch(&WatchParams::default(), &from.to_string()).await?.boxed();
        while !holds(self)
            && let Some(event) = events.try_next().await?
        {
            match event {
                WatchEvent::Added(volume) | WatchEvent::Modified(volume) => {
                    self.advance(json!(volume))
                }
                WatchEvent::Deleted(volume) => {
                    // The write that takes the last finalizer off is not stored: the object's end
                    // is its record.
                    let (deletion, now) = (
                        (volume.uid().unwrap_or_default(), Handler::Delete, None),
                        SystemTime::now(),
                    );
                    self.recorded.entry(deletion).or_default().push((now, now));
                    if volume.metadata.deletion_timestamp.is_none()
                        && !volume.finalizers().is_empty()
                    {
                        self.finalizer_ignored.extend(volume.uid());
                    }
                    self.advance(json!(volume));
                }
                WatchEvent::Bookmark(_) => {}
                WatchEvent::Error(status) => return Err(kube::Error::Api(status)),
            }
        }
        Ok(())
    }

    fn advance(&mut self, volume: Value) {
        self.position = version(&volume);
        self.see(volume);
    }

    fn see(&mut self, volume: Value) {
        self.states += 1;
        let uid = volume["metadata"]["uid"].as_str().unwrap_or_default().to_owned();
        let record = volume["metadata"]["annotations"]["soak.example.com/record"]
            .as_str()
            .unwrap_or_default();
        let record: Value = serde_json::from_str(record).unwrap_or_default();
        let (handlers, written) = (
            &record["handlers"],
            SystemTime::UNIX_EPOCH
                + Duration::from_millis(record["seq"].as_u64().unwrap_or_default()),
        );
        let update = handlers["resize/update/spec.size"].as_object();
        for (handler, generation, is_finished) in [
            (Handler::Create, None, handlers["provision/create"]["done"] == true),
            (
                Handler::Update,
                volume["metadata"]["generation"].as_i64(),
                update.is_some_and(|entry| !entry.contains_key("open")),
            ),
        ] {
            if is_finished {
                self.recorded
                    .entry((uid.clone(), handler, generation))
                    .or_default()
                    .push((written, SystemTime::now()));
            }
        }
        let (status, size) = (&volume["status"], &volume["spec"]["size"]);
        if is_ready(&volume) && (status["size"] != *size || status["published"] != *size) {
            self.ready_early.insert(
                uid.clone(),
                json!({"name": volume["metadata"]["name"], "size": size, "status": status}),
            );
        }
        if let Some((name, password)) =
            volume["metadata"]["name"].as_str().zip(status["password"].as_str())
        {
            self.passwords.entry(name.into()).or_default().insert(password.into());
        }
        if volume["status"]["uid"].as_str().is_some_and(|written_for| written_for != uid) {
            self.mislabelled.insert(uid, volume);
        }
    }
}
