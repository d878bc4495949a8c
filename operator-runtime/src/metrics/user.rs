//! The metrics that a program adds.

use operator_core::resource::ResourceId;
use prometheus_client::{encoding::text::encode_registry, registry::Registry};

use super::names;
use crate::panic;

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

/// A registry as OpenMetrics text. `None` if the program's code fails or panics.
pub(crate) fn encode(registry: &Registry) -> Option<String> {
    let mut text = String::new();
    match panic::catch(|| encode_registry(&mut text, registry)) {
        Ok(Ok(())) => Some(text),
        Ok(Err(_)) | Err(_) => None,
    }
}

fn check_registry(registry: &Registry) -> Result<(), String> {
    // Code that panics here also panics in a scrape, which reports it.
    for name in panic::catch(|| names::registered(registry)).unwrap_or_default() {
        names::check(&name)?;
    }
    // A collector names its families only when it is encoded.
    match encode(registry) {
        Some(text) => names::encoded(&text).try_for_each(names::check),
        None => Ok(()),
    }
}

impl UserMetrics {
    /// Refuses a metric that would spoil the whole scrape, and a gauge that would never have a
    /// series.
    pub(crate) fn check(&self, is_handled: impl Fn(&ResourceId) -> bool) -> Result<(), String> {
        self.registries.iter().try_for_each(check_registry)?;
        for (index, ObjectGauge { name, help, resource, .. }) in self.gauges.iter().enumerate() {
            names::check(name)?;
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
