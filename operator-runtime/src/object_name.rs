//! The name of an object, with its namespace if one is given.
//!
//! Handlers use such a name to point at another object. What a name without a namespace means
//! depends on where it is used:
//!
//! - From the `map` function of `watches(..)`, it is in the namespace of the changed object.
//! - In `Refs`, it is in the namespace of the handler's object.
//! - In `Wake`, it stands for the objects of that name in every namespace.

use kube::{Resource, ResourceExt};
use operator_core::{object::Object, resource::ResourceId};

use crate::{Permanent, store};

/// The name of an object, as a `watches(K, map = f)` function returns it. `From` converts any
/// object into its name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName {
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl ObjectName {
    /// A name with no namespace. If a `map` function returns such a name for a namespaced kind, the
    /// name is looked up in the namespace of the object that has changed.
    pub fn new(name: impl Into<String>) -> Self {
        Self { namespace: None, name: name.into() }
    }

    /// The same name in `namespace`.
    #[must_use]
    pub fn within(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The namespace, if one was given.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Reads `name` or `namespace/name`.
    pub(crate) fn parse(text: &str) -> Self {
        match text.split_once('/') {
            Some((namespace, name)) => Self::new(name).within(namespace),
            None => Self::new(text),
        }
    }

    /// Fails if no object of the resource `id` can have this name. The server would answer such a
    /// name with a 404 or a 405, and the handler would be retried in vain.
    pub(crate) fn check(&self, id: &ResourceId) -> Result<(), Permanent> {
        if is_path_segment(&self.name) && self.namespace().is_none_or(is_path_segment) {
            return Ok(());
        }
        let rule = "metadata.name may not be empty, `.` or `..`, and neither it nor the namespace \
                    may contain `/` or `%`";
        Err(Permanent::new(format!("cannot name one of {id} {:?}: {rule}", self.name)))
    }

    /// Whether the name is in `namespace`. `None` stands for any namespace.
    pub(crate) fn is_in(&self, namespace: Option<&str>) -> bool {
        namespace.is_none() || self.namespace() == namespace
    }

    /// The key under which the operator's in-memory [`store`] has the object.
    pub(crate) fn key(&self) -> String {
        store::key(self.namespace(), self.name())
    }

    /// Whether `object` has this name, and this namespace if one is given.
    pub(crate) fn matches(&self, object: &Object) -> bool {
        object.name() == self.name
            && (self.namespace.is_none() || object.namespace() == self.namespace())
    }

    /// The name of `object`.
    pub fn of(object: &impl Resource) -> Self {
        Self { namespace: object.namespace(), name: object.name_any() }
    }
}

/// The API server's rule for the name of any object, which becomes a segment of a URL's path.
fn is_path_segment(text: &str) -> bool {
    !matches!(text, "" | "." | "..") && !text.contains(['/', '%'])
}

impl<K: Resource> From<K> for ObjectName {
    fn from(object: K) -> Self {
        Self::of(&object)
    }
}
