//! The name of an object, with its namespace if it has one.

use kube::{Resource, ResourceExt};
use operator_core::{object::Object, resource::ResourceId};

use crate::{Permanent, store};

/// The name of an object, as a `watches(K, map = f)` function returns it. An object converts into
/// one.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ObjectName {
    pub(crate) namespace: Option<String>,
    pub(crate) name: String,
}

impl ObjectName {
    /// The object of this name; if its kind is namespaced, the one beside the related object.
    pub fn new(name: impl Into<String>) -> Self {
        Self { namespace: None, name: name.into() }
    }

    /// The one in this namespace.
    #[must_use]
    pub fn within(self, namespace: impl Into<String>) -> Self {
        Self { namespace: Some(namespace.into()), ..self }
    }

    /// The name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The namespace.
    pub fn namespace(&self) -> Option<&str> {
        self.namespace.as_deref()
    }

    /// Reads `name` or `namespace/name`.
    pub(crate) fn parse(text: &str) -> Self {
        text.split_once('/')
            .map_or_else(|| Self::new(text), |(namespace, name)| Self::new(name).within(namespace))
    }

    /// The server's rule for any name. It answers others with a 404 or a 405, which would be
    /// retried.
    pub(crate) fn check(&self, id: &ResourceId) -> Result<(), Permanent> {
        let is_bad = |part: &str| matches!(part, "" | "." | "..") || part.contains(['/', '%']);
        if is_bad(&self.name) || self.namespace().is_some_and(is_bad) {
            let rule = "metadata.name may not be empty, `.` or `..`, and neither it nor the \
                        namespace may contain `/` or `%`";
            return Err(Permanent::new(format!("cannot name one of {id} {:?}: {rule}", self.name)));
        }
        Ok(())
    }

    /// As the store has it.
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

impl<K: Resource> From<K> for ObjectName {
    fn from(object: K) -> Self {
        Self::of(&object)
    }
}
