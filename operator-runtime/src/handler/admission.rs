//! The part of a call that is about an admission request.

use std::{collections::BTreeMap, sync::Arc};

use operator_core::{admission::Operation, object::Object, stored::diff::Change};
use parking_lot::Mutex;

use super::{PatchSink, Secrets};

/// The API server passes on no more than this.
const MOST_WARNINGS: usize = 64;

pub(crate) struct Admission {
    /// The object as it would be stored; for a deletion, as it is now.
    pub(crate) object: Object,
    pub(crate) old: Option<Object>,
    pub(crate) changes: Vec<Change>,
    pub(crate) edit: Arc<PatchSink>,
    pub(crate) review: ReviewData,
    pub(crate) secrets: Arc<Secrets>,
}

/// What the `Review` extractor reads.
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
    pub(crate) warnings: Arc<Mutex<Vec<String>>>,
}

impl ReviewData {
    pub(crate) fn warn(&self, warning: &str) {
        let mut warnings = self.warnings.lock();
        if warnings.len() < MOST_WARNINGS {
            // A warning is sent in an HTTP header, which cannot hold control characters.
            warnings.push(warning.replace(char::is_control, " "));
        }
    }
}
