//! Which objects of a kind a cache holds.

use operator_core::{
    resource::ResourceId,
    syntax::{field_selector::FieldSelector, selector::Selector},
};

/// The type that a `Cache` or a `watches(..)` names.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CacheKey {
    pub(crate) id: ResourceId,
    /// It is a `PartialObjectMeta`.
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

    pub(crate) fn selectors(&self) -> Result<(Selector, FieldSelector), String> {
        let labels = Selector::for_labels(&self.labels).map_err(|why| why.to_string())?;
        Ok((labels, self.fields.parse::<FieldSelector>().map_err(|why| why.to_string())?))
    }
}
