//! The part of `/metrics` that comes from the *program*, which is the user's own crate: the
//! Prometheus registries that the program has given to the operator, and its gauges with a series
//! for each object.
//!
//! Both run the program's code during a scrape. If that code panics or makes an invalid metric,
//! only that registry or series is left out, with a warning. The rest is still served.

use std::sync::{Arc, atomic::AtomicU64};

use operator_core::json::raw::RawObject;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::{
    cluster::Cluster,
    metrics::{
        names,
        user::{self, ObjectGauge},
    },
    panic,
    store::StoreEntry,
};

/// A gauge with the labels `namespace` and `name`.
type SeriesByObject = Family<[(&'static str, String); 2], Gauge<f64, AtomicU64>>;

/// The program's metrics, in the OpenMetrics text format.
pub(super) fn render(cluster: &Cluster) -> String {
    let metrics = &cluster.config.metrics;
    // The gauges are computed afresh for each scrape, so a deleted object leaves no series behind.
    let mut gauges = Registry::default();
    for gauge in &metrics.gauges {
        // The encoder adds a full stop of its own.
        let help = gauge.help.trim_end_matches('.');
        gauges.register(&gauge.name, help, measure_objects(cluster, gauge));
    }
    metrics.registries.iter().chain([&gauges]).filter_map(encode).collect()
}

/// Encodes a registry as text. Returns `None` and warns if the registry must be left out of this
/// scrape.
fn encode(registry: &Registry) -> Option<String> {
    let Some(text) = user::encode(registry) else {
        tracing::warn!("a registry of metrics cannot be encoded, so this scrape lacks it");
        return None;
    };
    // A metric with the name of a built-in metric stops the operator at start. But a
    // prometheus-client `Collector` can add a metric later, and Prometheus may reject a whole
    // scrape that has a name twice.
    if let Err(clash) = names::encoded(&text).try_for_each(names::check) {
        tracing::warn!("this scrape lacks a registry of metrics: {clash}");
        return None;
    }
    Some(text)
}

/// Calls the gauge's function for each object of its resource that this replica handles.
fn measure_objects(cluster: &Cluster, gauge: &ObjectGauge) -> SeriesByObject {
    let series = SeriesByObject::default();
    let mut panics = 0_usize;
    for resource in &cluster.resources {
        if resource.id != gauge.resource || !resource.is_handled() {
            continue;
        }
        for entry in resource.store.entries(None) {
            let Some(json) = json_if_ours(&entry) else { continue };
            let Some(object) = RawObject::parse(&json) else { continue };
            match panic::catch(|| (gauge.read)(&json)) {
                Ok(Some(value)) => {
                    let labels = [
                        ("namespace", object.meta("namespace").into_owned()),
                        ("name", object.meta("name").into_owned()),
                    ];
                    series.get_or_create(&labels).set(value);
                }
                Ok(None) => {}
                // The panic's message is not logged, since it could quote a secret of the object.
                Err(_) => panics += 1,
            }
        }
    }
    if panics > 0 {
        let name = &gauge.name;
        tracing::warn!(
            objects = panics,
            "the gauge {name} panicked, so this scrape lacks those series"
        );
    }
    series
}

/// The object's newest JSON, if this replica handles the object. Each object is then reported by
/// one replica only.
fn json_if_ours(entry: &StoreEntry) -> Option<Arc<[u8]>> {
    // The JSON may be compressed, and is unpacked only after the entry's lock is released.
    let stored = {
        let state = entry.lock();
        let object = state.current.as_ref()?;
        if !object.is_ours() {
            return None;
        }
        object.newest.json.clone()
    };
    Some(stored.text())
}
