//! Renders the reply to `GET /metrics`.
//!
//! Each scrape builds a new registry. The counters come from `metrics/counters.rs`. The gauges are
//! computed at each scrape from the *store*, which holds the watched objects in memory. A gauge
//! that was raised and lowered as things happen could drift from the truth, and these gauges
//! cannot.

use std::{collections::HashMap, sync::atomic::AtomicU64};

use k8s_openapi::jiff::Timestamp;
use operator_core::{json::raw::RawObject, time::Time, workloads::pacing::Wait};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};

use crate::{
    clock,
    cluster::{Cluster, Resource},
    health::ELECTION,
    metrics::names,
    store::{EntryState, QueueState, TrackedObject},
};

/// The name and the value of each label of a series.
type Labels = Vec<(&'static str, String)>;
type BorrowedLabels<'a> = &'a [(&'static str, &'a str)];

/// Renders the user's own metrics, and then the SDK's built-in metrics.
///
/// `cluster` is `None` until the operator has logged in. Only the series of the process are served
/// then.
pub(crate) fn render(cluster: Option<&Cluster>) -> Result<String, std::fmt::Error> {
    let mut text = match cluster {
        Some(cluster) => super::user::render(cluster),
        None => String::new(),
    };
    #[cfg(target_os = "linux")]
    super::process::render(&mut text);

    let mut scrape = Scrape::default();
    if let Some(cluster) = cluster {
        scrape.add_counters(cluster);
        scrape.add_connection(cluster);
        scrape.add_shards(cluster);
        if cluster.may_pace() {
            scrape.add_restarts(cluster);
        }
        for resource in cluster.resources.iter() {
            scrape.add_resource(resource);
        }
    }
    prometheus_client::encoding::text::encode(&mut text, &scrape.registry)?;
    Ok(text)
}

/// The built-in series of one scrape.
#[derive(Default)]
struct Scrape {
    registry: Registry,
    /// The families that are in `registry`, by name. A family is registered only once, though each
    /// resource adds a series to it.
    gauges: HashMap<&'static str, Family<Labels, Gauge<f64, AtomicU64>>>,
    counters: HashMap<&'static str, Family<Labels, Counter>>,
}

impl Scrape {
    /// Adds the series that are counted as things happen.
    fn add_counters(&mut self, cluster: &Cluster) {
        let metrics = &cluster.metrics;
        self.register("handler_runs", "Attempts that have ended", &metrics.runs);
        self.register("handler_duration_seconds", "How long attempts took", &metrics.durations);
        self.register("api_requests", "The operator's own requests", &metrics.requests);
        self.register("client_requests", "Requests through Client", &metrics.client_requests);
        self.register("wakes", "Calls of Wake", &metrics.wakes);
        self.register("children", "What the operator did to children", &metrics.children);
        self.register("members", "What the operator did to members", &metrics.members);
        self.register("leases_lost", "Leases that ran out or were taken", &metrics.leases_lost);
    }

    /// Adds the series that show whether the operator gets through to the API server.
    fn add_connection(&mut self, cluster: &Cluster) {
        for (watch, is_live) in cluster.health.watches() {
            // The election reports its health among the watches, but has series of its own.
            if watch == ELECTION {
                continue;
            }
            let labels = [("watch", watch.as_str())];
            self.gauge("watch_up", "Whether a watch is live", &labels, u8::from(is_live));
        }
        for (outcome, count) in cluster.api.session().logins() {
            let labels = [("outcome", outcome)];
            self.counter("logins", "Times that credentials were obtained", &labels, count);
        }
        let dropped = cluster.recorder.dropped();
        self.counter("events_dropped", "Events that were not posted", &[], dropped);
    }

    /// Adds the series of the election. A shard is a share of the objects, with a Lease of its own.
    fn add_shards(&mut self, cluster: &Cluster) {
        let held = cluster.ownership.leases().iter().filter(|lease| lease.is_held()).count() as u32;
        self.gauge("leader", "Whether this replica handles any objects", &[], u8::from(held > 0));
        self.gauge("shards_held", "The shards that this replica handles", &[], held);
        // Without an election, all objects count as one shard.
        let shards = cluster.ownership.mode.map_or(1, |mode| mode.shards());
        self.gauge("shards", "The shards that there are", &[], shards);
    }

    /// Adds the series of paced restarts. Each replica counts only the workloads whose parents it
    /// handles, so the series of all replicas add up.
    fn add_restarts(&mut self, cluster: &Cluster) {
        let mut turns = cluster.pacing.known(|known| known.turns.turns.clone());
        turns.retain(|turn| cluster.ownership.lease_of(&turn.parent.uid).is_some());
        let halted = turns.iter().filter(|turn| turn.halted).count();
        self.gauge("restart_turns", "Workloads that hold a turn", &[], turns.len() as u32);
        self.gauge("rollout_halted", "Workloads that halt the rollout", &[], halted as u32);

        let mut pending = HashMap::from(Wait::REASONS.map(|reason| (reason, 0_u32)));
        for waiter in cluster.pacing.line.lock().waiters() {
            if waiter.is_pending && waiter.is_wanted(cluster) {
                *pending.entry(waiter.wait.reason()).or_default() += 1;
            }
        }
        for (reason, count) in pending {
            let labels = [("reason", reason)];
            self.gauge("restarts_pending", "Workloads whose restart waits", &labels, count);
        }
    }

    /// Adds the gauges that count the objects of one resource.
    fn add_resource(&mut self, resource: &Resource) {
        let counts = Counts::of(resource);
        let now = clock::now();
        let labels = [("resource", &*resource.label)];
        // An object that a handler reads by name through `Refs` is in memory too, but not in the
        // store.
        let in_memory = counts.stored + resource.references.len() as u32;
        self.gauge("objects", "Objects in memory", &labels, in_memory);
        // A resource that is only watched, such as that of a child, has no queue and no failures.
        if resource.is_handled() {
            self.add_queue(&labels, &counts, now);
            // The age of a deletion is counted from a `deletionTimestamp`, which the API server has
            // written. So these gauges need the wall clock, and not the steady clock in `now`.
            self.add_troubles(&labels, &counts, clock::wall());
        }
    }

    /// Adds the gauges that show whether the workers keep up with a resource.
    fn add_queue(&mut self, labels: BorrowedLabels<'_>, counts: &Counts, now: Time) {
        self.gauge("queue_depth", "Objects that wait for a worker", labels, counts.queued.count);
        self.gauge(
            "queue_oldest_wait_seconds",
            "The longest that an object has waited for a worker",
            labels,
            counts.queued.longest_seconds(now),
        );
        self.gauge("running_objects", "Objects that have a worker", labels, counts.running.count);
        self.gauge(
            "running_oldest_seconds",
            "The longest that an object has had its worker",
            labels,
            counts.running.longest_seconds(now),
        );
        self.gauge(
            "limited_objects",
            "Objects whose handler waits for its concurrency, rate or debounce",
            labels,
            counts.limited,
        );
    }

    /// Adds the gauges that count the objects of a resource that make no progress.
    fn add_troubles(&mut self, labels: BorrowedLabels<'_>, counts: &Counts, now: Time) {
        self.gauge(
            "failing_objects",
            "Objects whose handler or write is being retried",
            labels,
            counts.failing,
        );
        self.gauge(
            "parked_objects",
            "Objects whose handler has failed for good",
            labels,
            counts.parked,
        );
        self.gauge(
            "held_objects",
            "Objects that cannot be handled until a person acts",
            labels,
            counts.held,
        );
        self.gauge(
            "tick_overdue_seconds",
            "The longest that a timer's tick is overdue",
            labels,
            counts.ticks.longest_seconds(now),
        );
        self.gauge("paused_objects", "Objects with the pause annotation", labels, counts.paused);
        self.gauge(
            "stuck_deletions",
            "Deleted objects that still have the finalizer",
            labels,
            counts.stuck_deletions.count,
        );
        self.gauge(
            "stuck_deletion_oldest_seconds",
            "The longest that a deleted object has kept the finalizer",
            labels,
            counts.stuck_deletions.longest_seconds(now),
        );
    }

    /// Sets one series of the gauge `operator_{name}`.
    fn gauge(
        &mut self,
        name: &'static str,
        help: &str,
        labels: BorrowedLabels<'_>,
        value: impl Into<f64>,
    ) {
        let is_new = !self.gauges.contains_key(name);
        let family = self.gauges.entry(name).or_default().clone();
        family.get_or_create(&owned(labels)).set(value.into());
        if is_new {
            self.register(name, help, &family);
        }
    }

    /// Sets one series of the counter `operator_{name}`, whose total is counted elsewhere.
    fn counter(&mut self, name: &'static str, help: &str, labels: BorrowedLabels<'_>, total: u64) {
        let is_new = !self.counters.contains_key(name);
        let family = self.counters.entry(name).or_default().clone();
        // The series is new in this scrape, so adding the total sets it.
        family.get_or_create(&owned(labels)).inc_by(total);
        if is_new {
            self.register(name, help, &family);
        }
    }

    /// Serves `metric` as `operator_{name}`. A clone of a metric shares its values.
    fn register(&mut self, name: &str, help: &str, metric: &(impl Metric + Clone)) {
        let name = format!("operator_{name}");
        debug_assert!(names::built_in(&name).is_some(), "add {name} to metrics/names.rs");
        self.registry.register(name, help, metric.clone());
    }
}

fn owned(labels: BorrowedLabels<'_>) -> Labels {
    labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect()
}

/// How many objects of one resource are in each state. An object can be in several.
#[derive(Default)]
struct Counts {
    /// The object is in the store.
    stored: u32,
    /// The object waits for a worker.
    queued: TimedCount,
    /// A worker has the object.
    running: TimedCount,
    /// A handler is due, and waits for its `concurrency`, `rate` or `debounce`.
    limited: u32,
    /// A handler or a write has failed, and will be retried.
    failing: u32,
    /// A handler has failed for good.
    parked: u32,
    /// No handler can run until a person acts.
    held: u32,
    /// The object has the pause annotation.
    paused: u32,
    /// The object is being deleted, and waits for the operator's finalizer.
    stuck_deletions: TimedCount,
    /// The object has a timer, whose tick is overdue after the time that is counted.
    ticks: TimedCount,
}

impl Counts {
    fn of(resource: &Resource) -> Self {
        let finalizer = resource.rules.operator.finalizer();
        let mut counts = Self::default();
        for entry in resource.store.entries(None) {
            counts.add(&entry.lock(), finalizer);
        }
        counts
    }

    fn add(&mut self, entry: &EntryState, finalizer: &str) {
        match entry.queue_state {
            QueueState::Queued(_) => self.queued.add(Some(entry.since)),
            QueueState::Running(_) => self.running.add(Some(entry.since)),
            QueueState::Idle => {}
        }
        let Some(tracked) = &entry.current else { return };
        self.stored += 1;
        self.limited += u32::from(tracked.trouble.limited);
        self.failing += u32::from(tracked.trouble.failing || tracked.trouble.unstored);
        self.parked += u32::from(tracked.trouble.parked);
        self.held += u32::from(tracked.trouble.held);
        self.paused += u32::from(tracked.trouble.paused);
        if let Some(overdue_after) = tracked.trouble.tick_overdue_after
            && tracked.is_ours()
            // The call may be that very tick. `running_oldest_seconds` shows a call that hangs.
            && !matches!(entry.queue_state, QueueState::Running(_))
        {
            self.ticks.add(Some(Time(overdue_after.get())));
        }
        if waits_for_finalizer(tracked, finalizer) {
            self.stuck_deletions.add(deletion_time(tracked));
        }
    }
}

/// How many objects are in one state, and when the first of them entered it.
#[derive(Default)]
struct TimedCount {
    count: u32,
    earliest: Option<Time>,
}

impl TimedCount {
    /// Counts an object. `since` is when it entered the state, if that is known.
    fn add(&mut self, since: Option<Time>) {
        self.count += 1;
        self.earliest = Time::sooner(self.earliest, since);
    }

    /// The longest time that an object has been in the state, or zero if there is no object.
    fn longest_seconds(&self, now: Time) -> f64 {
        match self.earliest {
            Some(earliest) => now.since(earliest).as_secs_f64(),
            None => 0.0,
        }
    }
}

/// Whether the object is being deleted, and this replica has yet to remove `finalizer` from it.
fn waits_for_finalizer(tracked: &TrackedObject, finalizer: &str) -> bool {
    if tracked.trouble.awaits_finalizer {
        return true;
    }
    // `trouble` is what a worker last found. If the object is still queued, or its handler hangs,
    // no worker has reported the deletion yet, so look at the object itself.
    if !tracked.is_deleted || !tracked.is_ours() {
        return false;
    }
    let json = tracked.newest.json.text();
    RawObject::parse(&json).is_some_and(|object| object.has_finalizer(finalizer))
}

/// The object's `deletionTimestamp`.
fn deletion_time(tracked: &TrackedObject) -> Option<Time> {
    let json = tracked.newest.json.text();
    let timestamp: Timestamp = RawObject::parse(&json)?.meta("deletionTimestamp").parse().ok()?;
    let milliseconds = timestamp.as_millisecond().try_into().ok()?;
    Some(Time(milliseconds))
}
