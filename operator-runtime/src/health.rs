//! Tracks the health of each watch and of the async runtime, and decides when to give up.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    failure::{Cause, Failure},
    time::rounded,
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use crate::Error;

const HEARTBEAT: Duration = Duration::from_secs(1);
/// With no heartbeat for this long, every thread of the runtime is blocked.
const STUCK_AFTER: Duration = Duration::from_secs(20);
const REMINDER: Duration = Duration::from_secs(60);
/// The server throttles the watches of a new CRD until its cache is filled, which is no cause for a
/// warning.
const BRIEF_THROTTLING: Duration = Duration::from_secs(10);

#[derive(Clone, Default)]
struct WatchState {
    /// Why it is not live; `None` while it is.
    problem: Option<String>,
    /// Kept after a reconnection, until the new watch is known to work.
    outage: Option<Outage>,
    /// The resource is optional and not installed, so there is no watch and no problem.
    is_absent: bool,
}

impl WatchState {
    fn unlisted() -> Self {
        Self { problem: Some("not listed yet".into()), ..Self::default() }
    }
}

#[derive(Clone)]
struct Outage {
    began: Instant,
    /// From when it counts towards giving up.
    since: Instant,
    warned: Option<Instant>,
    last: Failure,
}

pub(crate) struct Health {
    /// What start-up is waiting for.
    starting: Mutex<Option<String>>,
    watches: Mutex<BTreeMap<String, WatchState>>,
    pub(crate) webhooks: Mutex<WebhookHealth>,

    heartbeat: Mutex<Instant>,
    probes_wanted: Notify,
    /// How many objects are stored, and what the probes last said.
    probed: watch::Sender<(usize, Value)>,
}

#[derive(Clone, Default)]
pub(crate) struct WebhookHealth {
    /// The HTTPS server takes connections, and is not shutting down.
    pub(crate) serving: bool,
    /// Why the API server may not be calling it.
    pub(crate) problem: Option<String>,
}

/// One watch's line in the report.
#[derive(Clone)]
pub(crate) struct WatchHealth {
    health: Arc<Health>,
    label: String,
}

fn label_in(label: &str, namespace: Option<&str>) -> String {
    namespace.map_or_else(|| label.into(), |namespace| format!("{label} in {namespace}"))
}

fn task(label: &str) -> String {
    format!("{} {label}", if label == LEASES { "take part in" } else { "watch" })
}

impl Health {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            starting: Mutex::new(Some("starting".into())),
            watches: Mutex::default(),
            webhooks: Mutex::default(),

            heartbeat: Mutex::new(Instant::now()),
            probes_wanted: Notify::new(),
            probed: watch::Sender::new((0, json!({}))),
        })
    }

    pub(crate) fn starting(&self, waiting_for: String) {
        *self.starting.lock() = Some(waiting_for);
    }

    pub(crate) fn started(&self) {
        *self.starting.lock() = None;
    }

    pub(crate) fn watch(self: &Arc<Self>, label: String) -> WatchHealth {
        self.watches.lock().entry(label.clone()).or_insert_with(WatchState::unlisted);
        WatchHealth { health: self.clone(), label }
    }

    /// Updates the heartbeat, and returns when a watch has failed for too long.
    pub(crate) async fn supervise(&self, give_up_after: Option<Duration>) -> Error {
        loop {
            *self.heartbeat.lock() = Instant::now();
            if let Some(error) = give_up_after.and_then(|limit| self.overdue(limit)) {
                return error;
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    fn overdue(&self, limit: Duration) -> Option<Error> {
        let mut watches = self.watches.lock();
        let another_is_live = watches
            .iter()
            .any(|(label, watch)| label != LEASES && watch.problem.is_none() && !watch.is_absent);
        let resource =
            |label: &str| label.split_once(" in ").map(|(resource, _)| resource.to_owned());
        let live = watches.iter().filter(|(_, watch)| watch.problem.is_none());
        let live_elsewhere: BTreeSet<_> = live.filter_map(|(label, _)| resource(label)).collect();
        watches.iter_mut().filter(|(_, watch)| watch.problem.is_some()).find_map(
            |(label, watch)| {
                let Outage { since, last, .. } = watch.outage.as_mut()?;
                // This time does not count: a restart fixes neither RBAC nor one namespace, and
                // would interrupt the rest.
                let is_local =
                    resource(label).is_some_and(|resource| live_elsewhere.contains(&resource));
                if is_local || (*last.cause() == Cause::Rbac && another_is_live) {
                    *since = Instant::now();
                    return None;
                }
                let lasted = since.elapsed();
                (lasted >= limit).then(|| {
                    Error::GaveUp(format!(
                        "giving up: cannot {} after {}: {last}",
                        task(label),
                        rounded(lasted)
                    ))
                })
            },
        )
    }

    /// Whether the watch with this label is live in `namespace`.
    pub(crate) fn is_live(&self, label: &str, namespace: Option<&str>) -> bool {
        let watches = self.watches.lock();
        let watch = watches.get(label).or_else(|| watches.get(&label_in(label, namespace)));
        watch.is_some_and(|watch| watch.problem.is_none())
    }

    /// Each watch, and whether it is live.
    #[cfg(feature = "metrics")]
    pub(crate) fn watches(&self) -> Vec<(String, bool)> {
        let watches = self.watches.lock();
        let present = watches.iter().filter(|(_, watch)| !watch.is_absent);
        present.map(|(label, watch)| (label.clone(), watch.problem.is_none())).collect()
    }

    pub(crate) fn readiness(&self) -> (bool, Value) {
        let starting = self.starting.lock().clone();
        let watches = self.watches.lock();
        let webhooks = self.webhooks.lock().problem.clone();
        let ready = starting.is_none()
            && webhooks.is_none()
            && watches.values().all(|watch| watch.problem.is_none());
        let fine = |watch: &WatchState| {
            if watch.is_absent { "optional, and not installed" } else { "live" }
        };
        let states = watches
            .iter()
            .map(|(label, watch)| (label, watch.problem.as_deref().unwrap_or(fine(watch))));
        let mut report = json!({"ready": ready, "watches": states.collect::<Value>()});
        if let Some(starting) = starting {
            report["starting"] = starting.into();
        }
        if let Some(problem) = webhooks {
            report["webhooks"] = problem.into();
        }
        (ready, report)
    }

    pub(crate) fn webhook_readiness(&self) -> (bool, Value) {
        let serving = self.webhooks.lock().serving;
        (serving, json!({"ready": serving}))
    }

    pub(crate) async fn liveness(&self) -> (bool, Value) {
        let silent = self.heartbeat.lock().elapsed();
        if silent >= STUCK_AFTER {
            let cause = format!("the async runtime has been blocked for {}", rounded(silent));
            return (false, json!({"healthy": false, "cause": cause}));
        }
        let mut probed = self.probed.subscribe();
        if self.starting.lock().is_none() {
            self.probes_wanted.notify_one();
            // The kubelet waits one second. A slow probe shows its last value.
            let _ = tokio::time::timeout(Duration::from_millis(700), probed.changed()).await;
        }
        let (objects, probes) = probed.borrow().clone();
        (true, json!({"healthy": true, "objects": objects, "probes": probes}))
    }

    pub(crate) async fn probes_wanted(&self) {
        self.probes_wanted.notified().await;
    }

    pub(crate) fn probed(&self, objects: usize, values: Value) {
        self.probed.send_replace((objects, values));
    }
}

impl WatchHealth {
    fn update<T>(&self, change: impl FnOnce(&mut WatchState) -> T) -> T {
        change(self.health.watches.lock().entry(self.label.clone()).or_default())
    }

    /// The server has accepted the watch.
    pub(crate) fn connected(&self) {
        self.update(|watch| {
            watch.problem = None;
            watch.is_absent = false;
        });
    }

    /// The watch has delivered an event or stayed open, so any outage is over.
    pub(crate) fn working(&self) {
        if self.update(|watch| watch.outage.take()).is_some() {
            let doing = if self.label == LEASES { "taking part in" } else { "watching" };
            tracing::info!("{doing} {} again", self.label);
        }
    }

    /// Its CRD is not installed. That is reported, and is no failure.
    pub(crate) fn waiting(&self, why: String) {
        let problem = format!("waiting for its CRD: {why}");
        let waiting = WatchState { problem: Some(problem.clone()), ..WatchState::default() };
        let before = self.update(|watch| std::mem::replace(watch, waiting));
        if before.problem.as_ref() != Some(&problem) {
            tracing::warn!("{} is {problem}", self.label);
        }
    }

    /// The resource is optional, and its CRD is not installed.
    pub(crate) fn absent(&self) {
        let absent = WatchState { is_absent: true, ..WatchState::default() };
        if !self.update(|watch| std::mem::replace(watch, absent)).is_absent {
            tracing::info!("going on without {}, which is optional and not installed", self.label);
        }
    }

    pub(crate) fn failing(&self, failure: &Failure, retry_in: Duration) {
        let now = Instant::now();
        let (is_first, warns) = self.update(|watch| {
            watch.problem = Some(failure.to_string());
            watch.is_absent = false;
            let known = watch.outage.take();
            let (began, since) =
                known.as_ref().map_or((now, now), |known| (known.began, known.since));
            let warned = known.as_ref().filter(|known| known.last.cause() == failure.cause());
            let warned = warned.and_then(|known| known.warned).filter(|at| at.elapsed() < REMINDER);
            let is_brief =
                *failure.cause() == Cause::Throttled && began.elapsed() < BRIEF_THROTTLING;
            let warns = warned.is_none() && !is_brief;
            watch.outage = Some(Outage {
                began,
                since,
                warned: warned.or(warns.then_some(now)),
                last: failure.clone(),
            });
            (known.is_none(), warns)
        });
        let line = || {
            format!("cannot {}: {failure}; retrying in {}", task(&self.label), rounded(retry_in))
        };
        if warns {
            tracing::warn!("{}", line());
        } else if is_first {
            tracing::info!("{}", line());
        }
    }

    /// Gives a namespace a line of its own, in this line's state if it still has one.
    pub(crate) fn part(&self, namespace: Option<&str>) -> Self {
        let label = label_in(&self.label, namespace);
        let mut watches = self.health.watches.lock();
        let state = watches.get(&self.label).cloned().unwrap_or_else(WatchState::unlisted);
        watches.insert(label.clone(), state);
        Self { health: self.health.clone(), label }
    }

    /// Takes the line out of the report.
    pub(crate) fn remove(&self) {
        self.health.watches.lock().remove(&self.label);
    }

    /// Merges `parts` into this line again, which keeps the longest outage among them.
    pub(crate) fn join(&self, parts: impl Iterator<Item = Self>) {
        let mut watches = self.health.watches.lock();
        let outages = parts.filter_map(|part| watches.remove(&part.label)?.outage);
        let outage = outages.min_by_key(|outage| outage.since);
        let joined =
            WatchState { problem: Some("no longer served".into()), outage, is_absent: false };
        watches.insert(self.label.clone(), joined);
    }
}

/// The elector's line on `/readyz`.
pub(crate) const LEASES: &str = "the election";

#[cfg(test)]
mod tests {
    use tokio::time::{advance, timeout};

    use super::*;

    const LIMIT: Duration = Duration::from_secs(300);

    fn fail(watch: &WatchHealth, cause: Cause) {
        watch.failing(&Failure::new(cause, "no"), Duration::ZERO);
    }

    async fn gives_up_after(health: &Health) -> Option<u64> {
        let began = Instant::now();
        timeout(LIMIT * 3, health.supervise(Some(LIMIT)))
            .await
            .ok()
            .map(|_| began.elapsed().as_secs())
    }

    #[tokio::test(start_paused = true)]
    async fn an_outage_counts_on_until_a_new_watch_has_lasted() {
        for (has_lasted, expected) in [(false, 200), (true, 300)] {
            let health = Health::new();
            let watch = health.watch("pods".into());
            fail(&watch, Cause::Unavailable);
            advance(Duration::from_secs(100)).await;
            watch.connected();
            if has_lasted {
                watch.working();
            }
            fail(&watch, Cause::Unavailable);
            assert_eq!(gives_up_after(&health).await, Some(expected));
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_forbidden_watch_ends_the_operator_only_if_no_other_is_live() {
        let health = Health::new();
        let (pods, secrets) = (health.watch("pods".into()), health.watch("secrets".into()));
        pods.connected();
        fail(&secrets, Cause::Rbac);
        assert_eq!(gives_up_after(&health).await, None);
        fail(&pods, Cause::Rbac);
        assert!(gives_up_after(&health).await.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn one_namespace_ends_the_operator_only_if_the_resource_is_live_in_no_other() {
        let health = Health::new();
        let [here, there] =
            ["a", "b"].map(|namespace| health.watch(label_in("pods", Some(namespace))));
        here.connected();
        fail(&there, Cause::Unavailable);
        assert_eq!(gives_up_after(&health).await, None);
        fail(&here, Cause::Unavailable);
        assert!(gives_up_after(&health).await.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn liveness_fails_when_the_heartbeat_has_stopped() {
        let health = Health::new();
        assert!(health.liveness().await.0);
        advance(STUCK_AFTER).await;
        assert!(!health.liveness().await.0);
    }
}
