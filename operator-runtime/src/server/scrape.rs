//! Renders `/metrics`. Gauges are computed from the store on each scrape, so they cannot drift.

use std::{collections::HashMap, sync::atomic::AtomicU64};

use k8s_openapi::jiff::Timestamp;
use operator_core::{json::raw::RawObject, planner::Trouble, time::Time};
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::{Metric, Registry},
};

use crate::{
    clock,
    cluster::{Cluster, Resource},
    health::LEASES,
    metrics::names,
    store::{EntryState, QueueState},
};

type Labels = Vec<(&'static str, String)>;
type LabelRefs<'a> = &'a [(&'static str, &'a str)];

#[derive(Default)]
struct Scrape {
    registry: Registry,
    gauges: HashMap<&'static str, Family<Labels, Gauge<f64, AtomicU64>>>,
    counters: HashMap<&'static str, Family<Labels, Counter>>,
}

#[derive(Default)]
struct Counts {
    stored: u32,
    queued: u32,
    running: u32,
    queued_since: Option<Time>,
    running_since: Option<Time>,
    deleted_since: Option<Time>,
    failing: u32,
    parked: u32,
    held: u32,
    paused: u32,
    undeleted: u32,
    put_off: u32,
}

/// Before the operator has logged in there is no cluster, and no series.
pub(crate) fn render(cluster: Option<&Cluster>) -> Option<String> {
    let mut text = cluster.map(super::user::render).unwrap_or_default();
    let mut scrape = Scrape::default();
    #[cfg(target_os = "linux")]
    super::process::render(&mut text);
    if let Some(cluster) = cluster {
        scrape.counted(cluster);
        scrape.process(cluster);
        cluster.resources.iter().for_each(|resource| scrape.resource(resource));
    }
    prometheus_client::encoding::text::encode(&mut text, &scrape.registry).ok().map(|()| text)
}

fn owned(labels: LabelRefs<'_>) -> Labels {
    labels.iter().map(|(key, value)| (*key, (*value).to_owned())).collect()
}

impl Scrape {
    fn register(&mut self, name: &str, help: &str, metric: impl Metric) {
        let name = format!("operator_{name}");
        debug_assert!(names::built_in(&name).is_some(), "add {name} to metrics/names.rs");
        self.registry.register(name, help, metric);
    }

    fn gauge(
        &mut self,
        name: &'static str,
        help: &str,
        labels: LabelRefs<'_>,
        value: impl Into<f64>,
    ) {
        let is_new = !self.gauges.contains_key(name);
        let family = self.gauges.entry(name).or_default().clone();
        family.get_or_create(&owned(labels)).set(value.into());
        if is_new {
            self.register(name, help, family);
        }
    }

    fn counter(&mut self, name: &'static str, help: &str, labels: LabelRefs<'_>, value: u64) {
        let is_new = !self.counters.contains_key(name);
        let family = self.counters.entry(name).or_default().clone();
        family.get_or_create(&owned(labels)).inc_by(value);
        if is_new {
            self.register(name, help, family);
        }
    }

    fn counted(&mut self, cluster: &Cluster) {
        let metrics = &cluster.metrics;
        self.register("handler_runs", "Attempts that have ended", metrics.runs.clone());
        self.register(
            "handler_duration_seconds",
            "How long attempts took",
            metrics.durations.clone(),
        );
        self.register("api_requests", "The operator's own requests", metrics.requests.clone());
        self.register(
            "client_requests",
            "Requests through Client",
            metrics.client_requests.clone(),
        );
        self.register("wakes", "Calls of Wake", metrics.wakes.clone());
        self.register(
            "leases_lost",
            "Leases that ran out or were taken",
            metrics.leases_lost.clone(),
        );
    }

    fn process(&mut self, cluster: &Cluster) {
        for (watch, live) in cluster.health.watches().iter().filter(|(watch, _)| watch != LEASES) {
            self.gauge("watch_up", "Whether a watch is live", &[("watch", watch)], u8::from(*live));
        }
        for (outcome, count) in cluster.api.session().logins() {
            self.counter(
                "logins",
                "Times that credentials were obtained",
                &[("outcome", outcome)],
                count,
            );
        }
        self.counter(
            "events_dropped",
            "Events that were not posted",
            &[],
            cluster.recorder.dropped(),
        );
        let held = cluster.ownership.leases().iter().filter(|lease| lease.is_held()).count() as u32;
        self.gauge("leader", "Whether this replica handles any objects", &[], u8::from(held > 0));
        self.gauge("shards_held", "The shards that this replica handles", &[], held);
        let shards = cluster.ownership.mode.map_or(1, |mode| mode.shards());
        self.gauge("shards", "The shards that there are", &[], shards);
    }

    fn resource(&mut self, resource: &Resource) {
        let mut counts = Counts::default();
        resource.store.any(|entry| {
            counts.count(entry, resource.rules.operator.finalizer());
            false
        });
        let (label, now) = (resource.label.clone(), clock::now());
        let age = |since: Option<Time>| since.map_or(0.0, |since| now.since(since).as_secs_f64());
        let labels = [("resource", &*label)];
        self.gauge(
            "objects",
            "Objects in memory",
            &labels,
            counts.stored + resource.references.len() as u32,
        );
        if !resource.is_handled() {
            return;
        }
        let mut gauge = |name, help: &str, value: f64| self.gauge(name, help, &labels, value);
        let Counts { queued, running, failing, parked, held, paused, undeleted, put_off, .. } =
            counts;
        let (longest_wait, oldest_deletion) = (age(counts.queued_since), age(counts.deleted_since));
        gauge("queue_depth", "Objects that wait for a worker", queued.into());
        gauge("queue_oldest_wait_seconds", "How long the first of them has waited", longest_wait);
        gauge("running_objects", "Objects that have a worker", running.into());
        gauge(
            "running_oldest_seconds",
            "How long the first of them has had it",
            age(counts.running_since),
        );
        gauge(
            "limited_objects",
            "Objects whose handler waits for its concurrency, rate or debounce",
            put_off.into(),
        );
        gauge("failing_objects", "Objects whose handler or write is being retried", failing.into());
        gauge("parked_objects", "Objects whose handler has failed for good", parked.into());
        gauge("held_objects", "Objects that cannot be handled until a person acts", held.into());
        gauge("paused_objects", "Objects with the pause annotation", paused.into());
        gauge("stuck_deletions", "Deleted objects that still have the finalizer", undeleted.into());
        gauge(
            "stuck_deletion_oldest_seconds",
            "How long ago the first of them was deleted",
            oldest_deletion,
        );
    }
}

impl Counts {
    fn count(&mut self, entry: &EntryState, finalizer: &str) {
        match entry.queue_state {
            QueueState::Queued(_) => {
                self.queued += 1;
                self.queued_since = Time::sooner(self.queued_since, Some(entry.since));
            }
            QueueState::Running(_) => {
                self.running += 1;
                self.running_since = Time::sooner(self.running_since, Some(entry.since));
            }
            QueueState::Idle => {}
        }
        let Some(tracked) = &entry.current else { return };
        let Trouble { failing, parked, held, paused, undeleted, put_off } = tracked.trouble;
        self.put_off += u32::from(put_off);
        self.stored += 1;
        self.failing += u32::from(failing);
        self.parked += u32::from(parked);
        self.held += u32::from(held);
        self.paused += u32::from(paused);
        // One that waits for a worker, or whose handler hangs, has had no pass that could say so.
        let has_finalizer = || {
            RawObject::parse(&tracked.newest.json.text())
                .is_some_and(|it| it.has_finalizer(finalizer))
        };
        if undeleted || (tracked.is_deleted && tracked.is_ours() && has_finalizer()) {
            self.undeleted += 1;
            let deleted = RawObject::parse(&tracked.newest.json.text())
                .and_then(|object| object.meta("deletionTimestamp").parse::<Timestamp>().ok());
            let deleted = deleted.and_then(|time| time.as_millisecond().try_into().ok()).map(Time);
            self.deleted_since = Time::sooner(self.deleted_since, deleted);
        }
    }
}
