//! Simulated users, who create, edit, revert and delete Volumes at random.

use std::{
    collections::{BTreeMap, HashSet},
    ops::Range,
    time::{Duration, Instant},
};

use anyhow::Result;
use operator_testkit::Objects;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::volume::Volume;

/// The Volumes are named `v0` to `v299`.
const NAMES: u32 = 300;
/// The first few names get half of all actions, so that edits meet running handlers.
const BUSY_NAMES: u32 = 10;
/// At least this many actions follow the first creations, however slow the machine is.
const FEWEST_ACTIONS: u32 = 100;
/// There are few sizes, so that an edit often brings back an earlier size.
const SIZES: Range<u32> = 0..6;
/// An action can hang while the API server restarts. It is then given up, and does not count.
const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Action {
    Create,
    Delete,
    Edit,
    /// Edits and deletes a Volume, removes its finalizer, and creates a new Volume of that name.
    ForcedRecreation,
    /// Edits a Volume, and puts the old size back a moment later.
    Revert,
}

impl Action {
    fn plural(self) -> &'static str {
        match self {
            Self::Create => "creates",
            Self::Delete => "deletes",
            Self::Edit => "edits",
            Self::ForcedRecreation => "forced re-creations",
            Self::Revert => "reverts",
        }
    }
}

pub struct Users {
    volumes: Objects,
    rng: fastrand::Rng,
    /// The UIDs of the Volumes whose finalizer a user removed. Their delete handler need not run.
    pub forced: HashSet<String>,
    /// How often each action has succeeded.
    counts: BTreeMap<Action, usize>,
}

pub fn manifest(name: &str, size: u32) -> Value {
    json!({
        "apiVersion": "soak.example.com/v1",
        "kind": "Volume",
        "metadata": {"name": name},
        "spec": {"size": size},
    })
}

impl Users {
    pub fn new(volumes: Objects, seed: u64) -> Self {
        Self {
            volumes,
            rng: fastrand::Rng::with_seed(seed),
            forced: HashSet::new(),
            counts: BTreeMap::new(),
        }
    }

    /// Creates a Volume of each name with no pause, and then acts on random names until `end`.
    pub async fn work_until(&mut self, end: Instant) {
        let mut actions = 0;
        while actions < NAMES + FEWEST_ACTIONS || Instant::now() < end {
            let names = if self.rng.bool() { BUSY_NAMES } else { NAMES };
            let number = if actions < NAMES { actions } else { self.rng.u32(..names) };
            if let Ok(Ok(action)) = timeout(TIMEOUT, self.act_on(&format!("v{number}"))).await {
                *self.counts.entry(action).or_default() += 1;
            }
            actions += 1;
            let pause = if actions < NAMES { 0 } else { self.rng.u64(..80) };
            sleep(Duration::from_millis(pause)).await;
        }
    }

    /// Creates the Volume if there is none, and otherwise takes a random action on it.
    async fn act_on(&mut self, name: &str) -> Result<Action> {
        // All numbers are drawn first, so that a failed request does not change the later draws.
        let size = self.rng.u32(SIZES);
        let choice = self.rng.u8(..20);
        let pause = Duration::from_millis(self.rng.u64(..120));

        let Some(volume) = self.volumes.get(name).await? else {
            self.volumes.create(manifest(name, size)).await?;
            return Ok(Action::Create);
        };
        let volume: Volume = serde_json::from_value(volume)?;
        match choice {
            0..3 => {
                self.volumes.delete(name).await?;
                Ok(Action::Delete)
            }
            3 => {
                self.forced.insert(volume.require_uid()?.to_owned());
                self.resize(name, size).await?;
                self.volumes.delete(name).await?;
                self.volumes.patch(name, json!({"metadata": {"finalizers": null}})).await?;
                self.volumes.create(manifest(name, size)).await?;
                Ok(Action::ForcedRecreation)
            }
            4..9 => {
                self.resize(name, size).await?;
                sleep(pause).await;
                self.resize(name, volume.spec.size).await?;
                Ok(Action::Revert)
            }
            _ => {
                self.resize(name, size).await?;
                Ok(Action::Edit)
            }
        }
    }

    async fn resize(&self, name: &str, size: u32) -> Result<()> {
        self.volumes.patch(name, json!({"spec": {"size": size}})).await?;
        Ok(())
    }

    pub fn summary(&self) -> String {
        let counts =
            self.counts.iter().map(|(action, count)| format!("{count} {}", action.plural()));
        counts.collect::<Vec<_>>().join(", ")
    }
}
