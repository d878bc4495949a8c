//! The program's own part of `/metrics`.

use std::sync::atomic::AtomicU64;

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
};

/// A registry or an object whose code panics is left out, so that the others are still served.
pub(super) fn render(cluster: &Cluster) -> String {
    let (metrics, mut gauges) = (&cluster.config.metrics, Registry::default());
    for gauge in &metrics.gauges {
        gauges.register(&gauge.name, gauge.help.trim_end_matches('.'), series(cluster, gauge));
    }
    metrics.registries.iter().chain([&gauges]).filter_map(encode).collect()
}

fn encode(registry: &Registry) -> Option<String> {
    let Some(text) = user::encode(registry) else {
        tracing::warn!("a registry of metrics cannot be encoded, so this scrape lacks it");
        return None;
    };
    // The check at start cannot see a family that a collector adds later.
    if let Err(clash) = names::encoded(&text).try_for_each(names::check) {
        tracing::warn!("this scrape lacks a registry of metrics: {clash}");
        return None;
    }
    Some(text)
}

fn series(
    cluster: &Cluster,
    gauge: &ObjectGauge,
) -> Family<[(&'static str, String); 2], Gauge<f64, AtomicU64>> {
    let (family, mut panics) = (Family::<_, Gauge<f64, AtomicU64>>::default(), 0_usize);
    let resources =
        cluster.resources.iter().filter(|it| it.id == gauge.resource && it.is_handled());
    for entry in resources.flat_map(|resource| resource.store.entries(None)) {
        let json = entry
            .lock()
            .current
            .as_ref()
            .filter(|it| it.is_ours())
            .map(|it| it.newest.json.clone());
        let Some(json) = json.map(|json| json.text()) else { continue };
        let Some(object) = RawObject::parse(&json) else { continue };
        match panic::catch(|| (gauge.read)(&json)) {
            Ok(Some(value)) => {
                let labels = ["namespace", "name"].map(|key| (key, object.meta(key).to_string()));
                family.get_or_create(&labels).set(value);
            }
            Ok(None) => {}
            // Its text could hold a secret of the object.
            Err(_) => panics += 1,
        }
    }
    if panics > 0 {
        tracing::warn!(
            objects = panics,
            "the gauge {} panicked, so this scrape lacks those series",
            gauge.name
        );
    }
    family
}
