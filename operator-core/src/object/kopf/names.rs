//! How a user tells the SDK which settings their kopf operator had. kopf is the Python operator
//! framework, and an operator that replaces a kopf operator carries on from the state that kopf has
//! left in each object's annotations.
//!
//! `KopfKeys`, which finds kopf's annotations and finalizer on an object, checks these names and
//! fills in kopf's defaults.

/// The names under which a kopf operator stores its state on objects. The default is for an
/// operator that did not change kopf's settings.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Kopf {
    pub(super) prefix: Option<String>,
    pub(super) diff_base_key: Option<String>,
    pub(super) finalizer: Option<String>,
    /// The prefixes of other kopf operators on the same objects.
    pub(super) others: Vec<String>,
}

impl Kopf {
    /// The `prefix` of the kopf operator's progress storage and diff-base storage.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// The `key` of the kopf operator's diff-base storage. Give `prefix/key` if that storage had
    /// another prefix than the progress storage.
    pub fn diff_base_key(self, key: impl Into<String>) -> Self {
        Self { diff_base_key: Some(key.into()), ..self }
    }

    /// Says that `prefix` belongs to another kopf operator. Call this once for each such operator.
    ///
    /// If an object has kopf's state only under prefixes that you have not named, no handler runs
    /// for it until a person acts. One of those prefixes may be your old operator's, and treating
    /// the object as new would run its create handlers again.
    pub fn other_operator(mut self, prefix: impl Into<String>) -> Self {
        self.others.push(prefix.into());
        self
    }

    /// The kopf operator's `settings.persistence.finalizer`.
    pub fn finalizer(self, finalizer: impl Into<String>) -> Self {
        Self { finalizer: Some(finalizer.into()), ..self }
    }
}
