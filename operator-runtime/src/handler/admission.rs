//! The part of a call that is about an admission request.
//!
//! An `on::validate` or `on::mutate` handler is called for an object that is not stored yet. So its
//! extractors read from the request, and not from the store. The webhook server builds an
//! [`Admission`] from each request.

use std::{collections::BTreeMap, sync::Arc};

use operator_core::{admission::Operation, object::Object, stored::diff::Change};
use parking_lot::Mutex;

use super::{PatchSink, Secrets};

/// The API server passes on no more warnings than this.
const MOST_WARNINGS: usize = 64;

/// One admission request, as the extractors of its handler see it.
pub(crate) struct Admission {
    /// The object as it would be stored. For a deletion, the object as it is now.
    pub(crate) object: Object,
    /// The object as it is stored now, if the request has one.
    pub(crate) old: Option<Object>,
    /// The fields that differ between `old` and `object`.
    pub(crate) changes: Vec<Change>,
    /// The handler's edits, which become the JSON patch of the response.
    pub(crate) edit: Arc<PatchSink>,
    pub(crate) review: ReviewData,
    pub(crate) secrets: Arc<Secrets>,
}

/// What the `Review` extractor reads: the fields of the `AdmissionRequest` and of its `userInfo`.
#[derive(Clone, Debug, Default)]
pub(crate) struct ReviewData {
    pub(crate) operation: Operation,
    pub(crate) name: String,
    pub(crate) namespace: Option<String>,
    pub(crate) user: String,
    pub(crate) user_uid: Option<String>,
    pub(crate) user_extra: BTreeMap<String, Vec<String>>,
    pub(crate) groups: Vec<String>,
    pub(crate) dry_run: bool,
    /// The warnings for the response. Clones share the list.
    pub(crate) warnings: Arc<Mutex<Vec<String>>>,
}

impl ReviewData {
    /// Adds a warning to the response, unless it already has [`MOST_WARNINGS`].
    pub(crate) fn warn(&self, warning: &str) {
        let mut warnings = self.warnings.lock();
        if warnings.len() < MOST_WARNINGS {
            // A warning is sent in an HTTP header, which cannot hold control characters.
            warnings.push(warning.replace(char::is_control, " "));
        }
    }
}
