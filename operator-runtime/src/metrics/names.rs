//! The names that the SDK's own metrics take, and the names that a program's registry has.
//!
//! Prometheus rejects a scrape that has a name twice, or silently mixes the series. So the SDK's
//! names are reserved on every platform, whether or not a metric has a series yet.

use prometheus_client::registry::Registry;

/// The suffixes that a family adds to its name, one for each kind of sample.
type Suffixes = &'static [&'static str];

const GAUGE: Suffixes = &[];
const COUNTER: Suffixes = &["_total", "_created"];
const HISTOGRAM: Suffixes = &["_bucket", "_sum", "_count", "_created"];

const BUILT_IN: &[(&str, Suffixes)] = &[
    ("operator_api_requests", COUNTER),
    ("operator_client_requests", COUNTER),
    ("operator_events_dropped", COUNTER),
    ("operator_failing_objects", GAUGE),
    ("operator_handler_duration_seconds", HISTOGRAM),
    ("operator_handler_runs", COUNTER),
    ("operator_held_objects", GAUGE),
    ("operator_leader", GAUGE),
    ("operator_leases_lost", COUNTER),
    ("operator_limited_objects", GAUGE),
    ("operator_logins", COUNTER),
    ("operator_objects", GAUGE),
    ("operator_parked_objects", GAUGE),
    ("operator_paused_objects", GAUGE),
    ("operator_queue_depth", GAUGE),
    ("operator_queue_oldest_wait_seconds", GAUGE),
    ("operator_running_objects", GAUGE),
    ("operator_running_oldest_seconds", GAUGE),
    ("operator_shards", GAUGE),
    ("operator_shards_held", GAUGE),
    ("operator_stuck_deletion_oldest_seconds", GAUGE),
    ("operator_stuck_deletions", GAUGE),
    ("operator_wakes", COUNTER),
    ("operator_watch_up", GAUGE),
    ("process_cpu_seconds", COUNTER),
    ("process_resident_memory_bytes", GAUGE),
];

/// The built-in family that has this name, or whose samples have it.
pub(crate) fn built_in(name: &str) -> Option<&'static str> {
    let (family, _) = BUILT_IN.iter().find(|(family, suffixes)| {
        name.strip_prefix(family).is_some_and(|rest| rest.is_empty() || suffixes.contains(&rest))
    })?;
    Some(family)
}

/// Refuses a family of the program's that has a built-in name.
///
/// The family's own suffixes need no check. No built-in family ends with a suffix, so two samples
/// can only have one name if their families do.
pub(crate) fn check(name: &str) -> Result<(), String> {
    match built_in(name) {
        Some(family) => Err(format!(
            "your metric {name} clashes with the built-in metric {family}; rename yours, or give \
             its registry another prefix"
        )),
        None => Ok(()),
    }
}

/// The names of the families in OpenMetrics text.
pub(crate) fn encoded(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split(' ').next())
}

/// The names of the families that were registered, each with its prefix and its unit.
///
/// A registry cannot be iterated, and its encoding leaves out a `Family` that has no series yet, as
/// most have at start. Only its `Debug` text shows every name. That text has each registry's own
/// families before its sub-registries. A test below fails if prometheus-client changes the text.
pub(crate) fn registered(registry: &Registry) -> Vec<String> {
    let mut names = Vec::new();
    for registry in format!("{registry:?}").split("Registry { prefix: ").skip(1) {
        let prefix = registry.strip_prefix("Some(Prefix(\"").map(|rest| up_to(rest, '"'));
        for descriptor in registry.split("Descriptor { name: \"").skip(1) {
            let mut parts = Vec::from_iter(prefix);
            parts.push(up_to(descriptor, '"'));
            let unit = unit_of(descriptor);
            parts.extend(unit.as_deref());
            names.push(parts.join("_"));
        }
    }
    names
}

/// Reads `unit: Some(Seconds)` or `unit: Some(Other("seconds"))`.
fn unit_of(descriptor: &str) -> Option<String> {
    // The help comes before the unit, and the registry ends each help with a full stop.
    let (_, unit) = descriptor.split_once(".\", unit: ")?;
    let unit = unit.strip_prefix("Some(")?;
    match unit.strip_prefix("Other(\"") {
        Some(other) => Some(up_to(other, '"').to_owned()),
        None => Some(up_to(unit, ')').to_lowercase()),
    }
}

fn up_to(text: &str, end: char) -> &str {
    text.split_once(end).map_or(text, |(before, _)| before)
}

#[cfg(test)]
mod tests {
    use prometheus_client::{
        metrics::{counter::Counter, family::Family},
        registry::Unit,
    };

    use super::*;

    #[test]
    fn families_with_no_series_are_found_with_their_prefixes_and_units() {
        let empty = Family::<Vec<(String, String)>, Counter>::default;
        let mut registry = Registry::default();
        registry.register("plain", "With \"quotes\"", empty());
        let outer = registry.sub_registry_with_prefix("a");
        outer.sub_registry_with_prefix("b").register_with_unit("c", "", Unit::Seconds, empty());
        outer.register_with_unit("d", "", Unit::Other("pods".into()), empty());
        registry.register("last", "", empty());
        assert_eq!(registered(&registry), ["plain", "last", "a_d_pods", "a_b_c_seconds"]);
    }

    #[test]
    fn a_name_clashes_only_with_a_family_or_one_of_its_samples() {
        for (name, family) in [
            ("operator_shards", Some("operator_shards")),
            ("operator_shards_held", Some("operator_shards_held")),
            ("operator_wakes_total", Some("operator_wakes")),
            ("operator_handler_duration_seconds_sum", Some("operator_handler_duration_seconds")),
            ("operator_wakes_count", None),
            ("operator_shards_total", None),
            ("operator_backups", None),
            ("my_operator_shards", None),
        ] {
            assert_eq!(built_in(name), family, "{name}");
        }
    }

    #[test]
    fn no_built_in_family_ends_with_the_suffix_of_a_sample() {
        for (family, _) in BUILT_IN {
            for suffix in [COUNTER, HISTOGRAM, &["_info"]].concat() {
                assert!(!family.ends_with(suffix), "{family}");
            }
        }
    }
}
