//! The operator's name, and every key that is made from it.
//!
//! Whatever an operator puts on an object has the operator's name as its prefix, so that several
//! operators can share one object. For the name `db.example.com`:
//!
//! | Key | What it is |
//! |---|---|
//! | `db.example.com/record` | The annotation in which the operator stores its progress |
//! | `db.example.com/finalizer` | The finalizer |
//! | `db.example.com/paused` | The annotation by which a person pauses an object |
//! | `db.example.com/parent-uid` | The label on a *child*, which is an object that a handler made |
//! | `db.example.com/parent` | The *mark*: the annotation on a child that describes its parent |
//! | `db.example.com/member-of` | The label on a pod or a claim of a StatefulSet from `Members` |
//! | `db.example.com/pod-template` | The annotation on a workload whose restarts are paced |
//! | `db.example.com/run` | The annotation on a Job from `once`, with its key |
//! | `db.example.com/turns` | The annotation on the Lease that has the turns of paced restarts |
//!
//! These keys are stored in clusters, so they must never change.

use crate::syntax::selector::is_subdomain;

/// What follows the slash in the key of the label that has the UID of a child's parent. Watches
/// select on that label.
pub const PARENT_LABEL: &str = "parent-uid";
/// What follows the slash in the key of a child's mark.
pub const MARK_ANNOTATION: &str = "parent";

/// The most characters of an operator's name. The name is also used as a label's value, which
/// Kubernetes limits to this length.
const LONGEST_NAME: usize = 63;
/// Kubernetes reserves these prefixes of labels and annotations for itself.
const RESERVED_DOMAINS: [&str; 2] = ["kubernetes.io", "k8s.io"];

/// A valid operator name. Its keys are built once, because they are looked up on every object.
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
    /// The text is not a DNS name, or is too long.
    #[error(
        "{0:?} cannot name an operator: it prefixes a finalizer and an annotation, so it must be \
         a DNS name of at most 63 lower-case letters, digits, `-` and `.`, like \"db.example.com\""
    )]
    Malformed(String),
    /// The text is a domain that Kubernetes reserves for itself.
    #[error("{0:?} cannot name an operator: Kubernetes reserves that domain; use one of your own")]
    Reserved(String),
}

impl OperatorName {
    /// Checks that this operator can take over `finalizer` from an earlier operator.
    pub fn check_inherited_finalizer(&self, finalizer: &str) -> Result<(), String> {
        let (domain, _) = finalizer.split_once('/').unwrap_or((finalizer, ""));
        let is_kubernetes_own = RESERVED_DOMAINS.contains(&domain)
            || ["kubernetes", "orphan", "foregroundDeletion"].contains(&finalizer);
        let why = if finalizer.is_empty() || finalizer.contains(char::is_whitespace) {
            "that is no finalizer; copy it from `metadata.finalizers`"
        } else if finalizer == self.finalizer {
            "that is this operator's own finalizer; remove the call"
        } else if is_kubernetes_own {
            "Kubernetes' own controllers need that finalizer; name the earlier operator's"
        } else {
            return Ok(());
        };
        Err(format!("`inherit_finalizer({finalizer:?})`: {why}"))
    }

    /// Checks that `name` can be the prefix of labels, annotations and finalizers.
    pub fn new(name: &str) -> Result<Self, NameError> {
        if name.len() > LONGEST_NAME || !is_subdomain(name) {
            return Err(NameError::Malformed(name.into()));
        }
        if RESERVED_DOMAINS.contains(&name) {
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

    /// The name itself, which is also the field manager of the operator's writes.
    pub fn as_str(&self) -> &str {
        &self.name
    }

    /// The key of the annotation in which the operator stores its progress.
    pub fn record(&self) -> &str {
        &self.record
    }

    /// The operator's entry in `metadata.finalizers`.
    pub fn finalizer(&self) -> &str {
        &self.finalizer
    }

    /// The key of the annotation that pauses an object.
    pub fn paused(&self) -> &str {
        &self.paused
    }

    /// The key of a child's label with its parent's UID.
    pub fn parent_label(&self) -> &str {
        &self.parent_label
    }

    /// The key of the label on the pods and PersistentVolumeClaims of a StatefulSet from `Members`.
    /// The label's value is the StatefulSet's name.
    pub fn member_label(&self) -> String {
        format!("{}/member-of", self.name)
    }

    /// The key of a paced workload's annotation that describes its pod template.
    pub fn pod_template(&self) -> String {
        self.key("pod-template")
    }

    /// The key of the annotation that says which key a Job from `once` runs for.
    pub fn job_run(&self) -> String {
        self.key("run")
    }

    /// The key of a child's annotation that describes its parent.
    pub fn mark(&self) -> &str {
        &self.mark
    }

    /// The name with dashes for its dots, as the name of a Service must be: `db-example-com`.
    pub fn dashed(&self) -> String {
        self.name.replace('.', "-")
    }

    /// The key `<name>/<suffix>`, for a label or an annotation.
    pub fn key(&self, suffix: &str) -> String {
        format!("{}/{suffix}", self.name)
    }
}
