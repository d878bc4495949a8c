//! Keeps the metrics of the *program*, the user's own crate, from taking the name of a metric that
//! is built into the SDK. The names are checked at start, and again in each scrape.
//!
//! Prometheus rejects a scrape that has a name twice, or silently mixes the series. So the built-in
//! names are reserved on every platform, whether or not a metric has a series yet.
//!
//! The words are those of OpenMetrics. A *family* is one metric, such as the counter
//! `operator_wakes`. Its *samples* are the lines of a scrape, whose names may add a suffix, as in
//! `operator_wakes_total`.

use prometheus_client::registry::Registry;

/// The suffixes that a family adds to its name, one for each kind of sample.
type Suffixes = &'static [&'static str];

const GAUGE: Suffixes = &[];
const COUNTER: Suffixes = &["_total", "_created"];
const HISTOGRAM: Suffixes = &["_bucket", "_sum", "_count", "_created"];

/// Each built-in family, with the suffixes of its samples.
const BUILT_IN: &[(&str, Suffixes)] = &[
    ("operator_api_requests", COUNTER),
    ("operator_children", COUNTER),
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
    ("operator_members", COUNTER),
    ("operator_objects", GAUGE),
    ("operator_parked_objects", GAUGE),
    ("operator_paused_objects", GAUGE),
    ("operator_queue_depth", GAUGE),
    ("operator_queue_oldest_wait_seconds", GAUGE),
    ("operator_restart_turns", GAUGE),
    ("operator_restarts_pending", GAUGE),
    ("operator_rollout_halted", GAUGE),
    ("operator_running_objects", GAUGE),
    ("operator_running_oldest_seconds", GAUGE),
    ("operator_shards", GAUGE),
    ("operator_shards_held", GAUGE),
    ("operator_stuck_deletion_oldest_seconds", GAUGE),
    ("operator_stuck_deletions", GAUGE),
    ("operator_tick_overdue_seconds", GAUGE),
    ("operator_wakes", COUNTER),
    ("operator_watch_up", GAUGE),
    ("process_cpu_seconds", COUNTER),
    ("process_resident_memory_bytes", GAUGE),
];

/// The built-in family that has this name, or whose samples have it.
pub(crate) fn built_in(name: &str) -> Option<&'static str> {
    for (family, suffixes) in BUILT_IN {
        let Some(suffix) = name.strip_prefix(family) else { continue };
        if suffix.is_empty() || suffixes.contains(&suffix) {
            return Some(family);
        }
    }
    None
}

/// Refuses a family of the program's that has a built-in name.
///
/// Only the family's name is checked, and not the names of its samples. A sample such as
/// `x_total` could only clash with a built-in sample of the family `x`, which this check finds, or
/// with a built-in family named `x_total`. A test below shows that there is no such family.
pub(crate) fn check(name: &str) -> Result<(), String> {
    match built_in(name) {
        Some(family) => Err(format!(
            "your metric {name} clashes with the built-in metric {family}; rename yours, or give \
             its registry another prefix"
        )),
        None => Ok(()),
    }
}

/// The names of the families in OpenMetrics text, where each has a line `# TYPE name kind`.
pub(crate) fn encoded(text: &str) -> impl Iterator<Item = &str> {
    let declarations = text.lines().filter_map(|line| line.strip_prefix("# TYPE "));
    declarations.map(|declaration| up_to(declaration, ' '))
}

/// The names of the families that were registered, each with its prefix and its unit.
///
/// A registry cannot be iterated, and its encoding leaves out a `Family` that has no series yet,
/// which is true of most families at start. Only the registry's `Debug` text shows every name. That
/// text has each registry's own families before its sub-registries. A test below fails if
/// prometheus-client changes the text.
///
/// The parts of the text that matter look like this:
///
/// ```text
/// Registry { prefix: Some(Prefix("db")), ..
///     Descriptor { name: "size", help: "The size.", unit: Some(Bytes) }
/// ```
pub(crate) fn registered(registry: &Registry) -> Vec<String> {
    let debug_text = format!("{registry:?}");
    let mut names = Vec::new();
    // Each `skip(1)` leaves out the text before the first separator.
    for registry_text in debug_text.split("Registry { prefix: ").skip(1) {
        let prefix = registry_text.strip_prefix("Some(Prefix(\"").map(|rest| up_to(rest, '"'));
        for descriptor in registry_text.split("Descriptor { name: \"").skip(1) {
            names.push(full_name(prefix, descriptor));
        }
    }
    names
}

/// Joins `prefix_name_unit`. `descriptor` is the `Debug` text from the family's name on.
fn full_name(prefix: Option<&str>, descriptor: &str) -> String {
    let mut name = up_to(descriptor, '"').to_owned();
    if let Some(prefix) = prefix {
        name = format!("{prefix}_{name}");
    }
    if let Some(unit) = unit_of(descriptor) {
        name = format!("{name}_{unit}");
    }
    name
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

/// The text before the first `end`, or all of it if there is no `end`.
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
