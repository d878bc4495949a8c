//! The operator's name, and every key that is made from it.

use crate::syntax::selector::is_subdomain;

/// The key suffix of the label that holds the parent's UID. Watches select on it.
pub const PARENT_LABEL: &str = "parent-uid";
/// The key suffix of the annotation that holds a child's mark.
pub const MARK_ANNOTATION: &str = "parent";

/// A checked operator name.
#[derive(Clone, Debug)]
pub struct OperatorName {
    name: String,
    record: String,
    finalizer: String,
    paused: String,
    parent_label: String,
    mark: String,
}

/// Why a text cannot name an operator.
#[derive(Debug, thiserror::Error)]
pub enum NameError {
    /// Not a DNS name.
    #[error(
        "{0:?} cannot name an operator: it prefixes a finalizer and an annotation, so it must be \
         a DNS name of at most 63 lower-case letters, digits, `-` and `.`, like \"db.example.com\""
    )]
    Malformed(String),
    /// In a domain that Kubernetes keeps for itself.
    #[error("{0:?} cannot name an operator: Kubernetes reserves that domain; use one of your own")]
    Reserved(String),
}

impl OperatorName {
    /// Checks `name`.
    pub fn new(name: &str) -> Result<Self, NameError> {
        // It is also a label value, hence 63.
        if name.len() > 63 || !is_subdomain(name) {
            return Err(NameError::Malformed(name.into()));
        }
        if ["kubernetes.io", "k8s.io"].contains(&name) {
            return Err(NameError::Reserved(name.into()));
        }
        Ok(Self {
            name: name.into(),
            record: format!("{name}/record"),
            finalizer: format!("{name}/finalizer"),
            paused: format!("{name}/paused"),
            parent_label: format!("{name}/{PARENT_LABEL}"),
            mark: format!("{name}/{MARK_ANNOTATION}"),
        })
    }

    /// The name itself, which is also the field manager.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// The key of the record annotation.
    pub fn record(&self) -> &str {
        &self.record
    }

    /// Our entry in `metadata.finalizers`.
    pub fn finalizer(&self) -> &str {
        &self.finalizer
    }

    /// The key of the annotation that pauses an object.
    pub fn paused(&self) -> &str {
        &self.paused
    }

    /// The key of the label that holds the UID of a child's parent.
    pub fn parent_label(&self) -> &str {
        &self.parent_label
    }

    /// The key of the annotation that holds a child's mark.
    pub fn mark(&self) -> &str {
        &self.mark
    }

    /// The name as a DNS label, for a Service or a Deployment.
    pub fn dashed(&self) -> String {
        self.name.replace('.', "-")
    }

    /// A label or annotation key under this name.
    pub fn key(&self, suffix: &str) -> String {
        format!("{}/{suffix}", self.name)
    }
}
