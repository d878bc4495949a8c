//! What `/healthz` and `/readyz` report, and when the operator gives up.
//!
//! The operator is *healthy* while its async runtime runs. It is *ready* once it has started, each
//! watch works ([`watches`]), and its webhooks are registered. The health server has a thread of
//! its own, and only reads what the operator's tasks have left here.

mod watches;

use std::{sync::Arc, time::Duration};

use operator_core::time::rounded;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::{Notify, watch},
    time::Instant,
};

use self::watches::Watches;
use crate::Error;

pub(crate) use self::watches::{ELECTION, WatchHealth};

/// How often the async runtime shows that it still runs.
const HEARTBEAT: Duration = Duration::from_secs(1);
/// With no heartbeat for this long, every thread of the runtime is blocked.
const STUCK_AFTER: Duration = Duration::from_secs(20);
/// The kubelet waits one second for `/healthz`. An `on::probe` function that takes longer than this
/// shows its previous value.
const PROBE_WAIT: Duration = Duration::from_millis(700);

/// The health of one operator.
pub(crate) struct Health {
    /// Why the operator is not ready: what start-up is waiting for, or `stopping` during the
    /// shutdown. `None` between start-up and shutdown.
    starting: Mutex<Option<String>>,
    watches: Mutex<Watches>,
    pub(crate) webhooks: Mutex<WebhookHealth>,
    /// When the async runtime last showed that it runs.
    heartbeat: Mutex<Instant>,
    /// Asks the operator's runtime to call the `on::probe` functions.
    probes_wanted: Notify,
    /// The latest results of the `on::probe` functions.
    probed: watch::Sender<Probed>,
}

/// What `/healthz` shows beside its verdict.
#[derive(Clone)]
struct Probed {
    /// How many objects are in memory.
    objects: usize,
    /// What each `on::probe` function last returned, by the function's name.
    values: Value,
}

/// The state of the admission and conversion webhooks.
#[derive(Clone, Default)]
pub(crate) struct WebhookHealth {
    /// Whether the HTTPS server takes connections and is not shutting down. With the feature
    /// `webhooks`, it is also `true` for an operator that serves no webhook, so that the same
    /// readiness probe passes.
    pub(crate) serving: bool,
    /// Why the API server may not be calling the webhooks.
    pub(crate) problem: Option<String>,
}

impl Health {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self {
            starting: Mutex::new(Some("starting".into())),
            watches: Mutex::default(),
            webhooks: Mutex::default(),
            heartbeat: Mutex::new(Instant::now()),
            probes_wanted: Notify::new(),
            probed: watch::Sender::new(Probed { objects: 0, values: json!({}) }),
        })
    }

    /// Makes the operator unready, with `waiting_for` as the reason on `/readyz`.
    pub(crate) fn set_not_ready(&self, waiting_for: String) {
        *self.starting.lock() = Some(waiting_for);
    }

    /// Records that start-up is over. Only the watches and the webhooks decide readiness from now
    /// on.
    pub(crate) fn end_start_up(&self) {
        *self.starting.lock() = None;
    }

    /// Runs on the operator's runtime, and updates the heartbeat. It returns only when a watch has
    /// been failing for `give_up_after`, with the error that the operator then exits with.
    pub(crate) async fn supervise(&self, give_up_after: Option<Duration>) -> Error {
        loop {
            *self.heartbeat.lock() = Instant::now();
            if let Some(limit) = give_up_after
                && let Err(error) = self.watches.lock().check_outages(limit)
            {
                return error;
            }
            tokio::time::sleep(HEARTBEAT).await;
        }
    }

    /// Whether the operator is ready, and the body of `/readyz`.
    pub(crate) fn readiness(&self) -> (bool, Value) {
        let starting = self.starting.lock().clone();
        let watches = self.watches.lock();
        let webhook_problem = self.webhooks.lock().problem.clone();
        let is_ready = starting.is_none() && webhook_problem.is_none() && watches.are_ready();
        let mut report = json!({"ready": is_ready, "watches": watches.report()});
        if let Some(starting) = starting {
            report["starting"] = starting.into();
        }
        if let Some(problem) = webhook_problem {
            report["webhooks"] = problem.into();
        }
        (is_ready, report)
    }

    /// Whether the webhooks are served, and the body of `/readyz/webhooks`.
    pub(crate) fn webhook_readiness(&self) -> (bool, Value) {
        let is_serving = self.webhooks.lock().serving;
        (is_serving, json!({"ready": is_serving}))
    }

    /// Whether the operator is healthy, and the body of `/healthz`.
    pub(crate) async fn liveness(&self) -> (bool, Value) {
        let silence = self.heartbeat.lock().elapsed();
        if silence >= STUCK_AFTER {
            let cause = format!("the async runtime has been blocked for {}", rounded(silence));
            return (false, json!({"healthy": false, "cause": cause}));
        }
        // The `on::probe` functions run on the operator's runtime and not on this thread. So this
        // asks that runtime for new values, and waits a moment for them.
        let mut probed = self.probed.subscribe();
        let has_started = self.starting.lock().is_none();
        if has_started {
            self.probes_wanted.notify_one();
            let _ = tokio::time::timeout(PROBE_WAIT, probed.changed()).await;
        }
        let Probed { objects, values } = probed.borrow().clone();
        (true, json!({"healthy": true, "objects": objects, "probes": values}))
    }

    /// Waits until `/healthz` is requested. The caller then answers with [`probed`](Self::probed).
    pub(crate) async fn probes_wanted(&self) {
        self.probes_wanted.notified().await;
    }

    /// Publishes the number of objects in memory, and the values of the `on::probe` functions.
    pub(crate) fn probed(&self, objects: usize, values: Value) {
        self.probed.send_replace(Probed { objects, values });
    }
}

#[cfg(test)]
mod tests {
    use operator_core::failure::{Cause, Failure};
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
            let watch = health.register_watch("pods".into());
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
        let pods = health.register_watch("pods".into());
        let secrets = health.register_watch("secrets".into());
        pods.connected();
        fail(&secrets, Cause::Rbac);
        assert_eq!(gives_up_after(&health).await, None);
        fail(&pods, Cause::Rbac);
        assert!(gives_up_after(&health).await.is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn one_namespace_ends_the_operator_only_if_the_resource_is_live_in_no_other() {
        let health = Health::new();
        let pods = health.register_watch("pods".into());
        let here = pods.for_namespace(Some("a"));
        let there = pods.for_namespace(Some("b"));
        pods.remove();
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
