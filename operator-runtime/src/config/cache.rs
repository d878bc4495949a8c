//! Names a cache, and says which objects it contains.
//!
//! A `Cache<Pod>` normally has every Pod in the operator's namespaces. `Operator::cache` narrows it
//! with selectors, which the API server applies, so that the other Pods take no memory.

use operator_core::{
    resource::ResourceId,
    syntax::{field_selector::FieldSelector, selector::Selector},
};

/// The type that a `Cache` or a `watches(..)` names. `Pod` and `PartialObjectMeta<Pod>` are two
/// keys, and each can be narrowed in its own way.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CacheKey {
    pub(crate) id: ResourceId,
    /// Whether the type is a `PartialObjectMeta`.
    pub(crate) metadata_only: bool,
}

impl CacheKey {
    pub(crate) fn of<K: kube::Resource<DynamicType = ()>>() -> Self {
        Self { id: ResourceId::of::<K>(), metadata_only: K::metadata_api() }
    }
}

/// The selectors of a cache; see [`Operator::cache`](crate::Operator::cache).
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CacheOptions {
    labels: String,
    fields: String,
}

impl CacheOptions {
    /// Takes only the objects that match this label selector.
    pub fn labels(self, labels: impl Into<String>) -> Self {
        Self { labels: labels.into(), ..self }
    }

    /// Takes only the objects that match this field selector.
    pub fn fields(self, fields: impl Into<String>) -> Self {
        Self { fields: fields.into(), ..self }
    }

    /// Parses both selectors, or says what is wrong with one of them.
    pub(crate) fn selectors(&self) -> Result<(Selector, FieldSelector), String> {
        let labels = Selector::for_labels(&self.labels).map_err(|why| why.to_string())?;
        let fields = self.fields.parse::<FieldSelector>().map_err(|why| why.to_string())?;
        Ok((labels, fields))
    }
}
