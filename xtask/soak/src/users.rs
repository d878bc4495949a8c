//! People who create, edit, revert and delete.

use std::{
    collections::{BTreeMap, HashSet},
    time::{Duration, Instant},
};

use operator_testkit::Objects;
use serde_json::{Value, json};

const NAMES: u32 = 300;
/// After the first creates, however slow the machine is.
const FEWEST_DEEDS: u32 = 100;
/// Few, so that an edit often brings back an earlier value.
const SIZES: std::ops::Range<u32> = 0..6;

pub struct Users {
    volumes: Objects,
    rng: fastrand::Rng,
    /// Objects whose finalizer a person took off, so that no delete handler is owed.
    pub forced: HashSet<String>,
    done: BTreeMap<&'static str, usize>,
}

pub fn manifest(name: &str, size: u32) -> Value {
    json!({"apiVersion": "soak.example.com/v1", "kind": "Volume", "metadata": {"name": name}, "spec": {"size": size}})
}

impl Users {
    pub fn new(volumes: Objects, seed: u64) -> Self {
        Self {
            volumes,
            rng: fastrand::Rng::with_seed(seed),
            forced: HashSet::new(),
            done: BTreeMap::new(),
        }
    }

    pub async fn work_until(&mut self, end: Instant) {
        let (mut first, mut owed) = (0..NAMES, 0..NAMES + FEWEST_DEEDS);
        while owed.next().is_some() || Instant::now() < end {
            // A few names get much of the traffic, so that edits meet running handlers.
            let span = if self.rng.bool() { 10 } else { NAMES };
            let name = format!("v{}", first.next().unwrap_or_else(|| self.rng.u32(..span)));
            // While the server is away, nothing gets done.
            if let Ok(Ok(deed)) =
                tokio::time::timeout(Duration::from_secs(10), self.touch(&name)).await
            {
                *self.done.entry(deed).or_default() += 1;
            }
            tokio::time::sleep(Duration::from_millis(if first.is_empty() {
                self.rng.u64(..80)
            } else {
                0
            }))
            .await;
        }
    }

    async fn touch(&mut self, name: &str) -> Result<&'static str, operator_testkit::Error> {
        let resize = |size: Value| json!({"spec": {"size": size}});
        let (size, choice, pause) =
            (self.rng.u32(SIZES), self.rng.u8(..20), Duration::from_millis(self.rng.u64(..120)));
        let fresh = manifest(name, size);
        let Some(volume) = self.volumes.get(name).await? else {
            return self.volumes.create(fresh).await.map(|_| "creates");
        };
        let uid = volume["metadata"]["uid"].as_str().unwrap_or_default();
        match choice {
            0..3 => self.volumes.delete(name).await.map(|()| "deletes"),
            3 => {
                self.forced.insert(uid.into());
                self.volumes.patch(name, resize(size.into())).await?;
                self.volumes.delete(name).await?;
                self.volumes.patch(name, json!({"metadata": {"finalizers": null}})).await?;
                self.volumes.create(fresh).await.map(|_| "forced re-creations")
            }
            4..9 => {
                self.volumes.patch(name, resize(size.into())).await?;
                tokio::time::sleep(pause).await;
                self.volumes
                    .patch(name, resize(volume["spec"]["size"].clone()))
                    .await
                    .map(|_| "reverts")
            }
            _ => self.volumes.patch(name, resize(size.into())).await.map(|_| "edits"),
        }
    }

    pub fn summary(&self) -> String {
        self.done
            .iter()
            .map(|(deed, count)| format!("{count} {deed}"))
            .collect::<Vec<_>>()
            .join(", ")
    }
}
