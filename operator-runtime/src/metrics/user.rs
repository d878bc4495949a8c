//! The metrics that a program adds.

use operator_core::resource::ResourceId;
use prometheus_client::registry::Registry;

/// Each field is set by the `Operator` method of the like name.
#[derive(Default)]
pub(crate) struct UserMetrics {
    pub(crate) registries: Vec<Registry>,
    pub(crate) gauges: Vec<ObjectGauge>,
}

/// One series for each object, computed at each scrape.
pub(crate) struct ObjectGauge {
    pub(crate) name: String,
    pub(crate) help: String,
    pub(crate) resource: ResourceId,
    pub(crate) read: Box<Read>,
}

/// From an object's JSON.
type Read = dyn Fn(&[u8]) -> Option<f64> + Send + Sync;

impl UserMetrics {
    /// Refuses a gauge that would spoil the whole scrape, or never have a series.
    pub(crate) fn check(&self, is_handled: impl Fn(&ResourceId) -> bool) -> Result<(), String> {
        for (index, ObjectGauge { name, help, resource, .. }) in self.gauges.iter().enumerate() {
            let problem = if !name.starts_with(|c: char| c.is_ascii_alphabetic())
                || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            {
                "is not a metric's name; use letters, digits and `_`, like database_size_bytes"
                    .into()
            } else if help.contains(['\n', '\\']) {
                "has a line break or a backslash in its help; write one plain line".into()
            } else if self.gauges[..index].iter().any(|earlier| earlier.name == *name) {
                "is given twice; rename one".into()
            } else if !is_handled(resource) {
                format!("is for {resource} {}, which no handler is for; add one", resource.version)
            } else {
                continue;
            };
            return Err(format!("the gauge {name:?} {problem}"));
        }
        Ok(())
    }
}
