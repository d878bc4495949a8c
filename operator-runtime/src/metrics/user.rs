//! The metrics that a program adds, and the checks that they must pass at start.
//!
//! A *program*, which is the user's own crate, can give the operator whole Prometheus registries,
//! and gauges that have a series for each object. One bad name would make Prometheus reject the
//! whole scrape, so such a name stops the start. `server/user.rs` renders these metrics.

use operator_core::resource::ResourceId;
use prometheus_client::{encoding::text::encode_registry, registry::Registry};

use super::names;
use crate::panic;

/// All the metrics that the program has added.
#[derive(Default)]
pub(crate) struct UserMetrics {
    /// The program's own registries, which are served as they are.
    pub(crate) registries: Vec<Registry>,
    /// The gauges from `Operator::gauge`.
    pub(crate) gauges: Vec<ObjectGauge>,
}

/// A gauge with one series for each object of a resource, computed at each scrape.
pub(crate) struct ObjectGauge {
    pub(crate) name: String,
    pub(crate) help: String,
    pub(crate) resource: ResourceId,
    pub(crate) read: Box<ReadValue>,
}

/// Computes a gauge's value from an object's JSON. If it returns `None`, the object has no series.
type ReadValue = dyn Fn(&[u8]) -> Option<f64> + Send + Sync;

impl UserMetrics {
    /// Refuses a metric that would spoil the whole scrape, and a gauge that would never have a
    /// series. `is_handled` says whether the program has a handler for a resource.
    pub(crate) fn check(&self, is_handled: impl Fn(&ResourceId) -> bool) -> Result<(), String> {
        for registry in &self.registries {
            check_registry(registry)?;
        }
        for (index, gauge) in self.gauges.iter().enumerate() {
            names::check(&gauge.name)?;
            if let Some(problem) = gauge.problem(&self.gauges[..index], &is_handled) {
                return Err(format!("the gauge {:?} {problem}", gauge.name));
            }
        }
        Ok(())
    }
}

impl ObjectGauge {
    /// What is wrong with the gauge, as the end of a sentence that begins with its name.
    fn problem(
        &self,
        earlier_gauges: &[Self],
        is_handled: impl Fn(&ResourceId) -> bool,
    ) -> Option<String> {
        if !is_metric_name(&self.name) {
            let problem =
                "is not a metric's name; use letters, digits and `_`, like database_size_bytes";
            return Some(problem.into());
        }
        if self.help.contains(['\n', '\\']) {
            let problem = "has a line break or a backslash in its help; write one plain line";
            return Some(problem.into());
        }
        if earlier_gauges.iter().any(|earlier| earlier.name == self.name) {
            return Some("is given twice; rename one".into());
        }
        let resource = &self.resource;
        if !is_handled(resource) {
            let version = &resource.version;
            return Some(format!("is for {resource} {version}, which no handler is for; add one"));
        }
        None
    }
}

fn is_metric_name(name: &str) -> bool {
    name.starts_with(|first: char| first.is_ascii_alphabetic())
        && name.chars().all(|character| character.is_ascii_alphanumeric() || character == '_')
}

/// Refuses a registry that has a metric with the name of one of the SDK's metrics.
fn check_registry(registry: &Registry) -> Result<(), String> {
    // Both checks below call the program's code. If that code panics, the check is skipped: the
    // code will panic in a scrape too, and the scrape reports it.
    if let Ok(registered) = panic::catch(|| names::registered(registry)) {
        for name in registered {
            names::check(&name)?;
        }
    }
    // A prometheus-client `Collector` makes its metrics at each scrape, and registers no names. Its
    // names show only when the registry is encoded.
    if let Some(text) = encode(registry) {
        for name in names::encoded(&text) {
            names::check(name)?;
        }
    }
    Ok(())
}

/// A registry as OpenMetrics text. `None` if the program's code fails or panics.
pub(crate) fn encode(registry: &Registry) -> Option<String> {
    let mut text = String::new();
    match panic::catch(|| encode_registry(&mut text, registry)) {
        Ok(Ok(())) => Some(text),
        Ok(Err(_)) | Err(_) => None,
    }
}
