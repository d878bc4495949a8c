//! The fields that a test lets differ between runs, with `HarnessBuilder::ignore`.

use std::cell::Cell;

use operator_core::syntax::path::FieldPath;

use super::write::ObjectKey;
use crate::{Error, error::Doing};

/// One call of `ignore`.
pub(super) struct Ignored {
    /// As the test has written it.
    pub(super) text: String,
    /// The one object that it is for, as a report names it, such as `secrets db`.
    object: Option<String>,
    pub(super) path: FieldPath,
    /// Some object of some run has had the field. Otherwise the path may be mistyped.
    pub(super) was_found: Cell<bool>,
}

impl Ignored {
    /// Parses a path, or an object and a path as in `secrets db: data.password`.
    pub(super) fn parse(text: &str) -> Result<Self, Error> {
        let (object, path) = match text.split_once(": ") {
            Some((object, path)) => (Some(object.to_owned()), path),
            None => (None, text),
        };
        let path = path.parse().doing("ignore a field")?;
        Ok(Self { text: text.into(), object, path, was_found: Cell::new(false) })
    }

    pub(super) fn is_for(&self, object: &ObjectKey) -> bool {
        self.object.as_ref().is_none_or(|wanted| *wanted == object.to_string())
    }

    /// Whether this is the field of `object` that `keys` lead to.
    pub(super) fn matches(&self, object: &ObjectKey, keys: &[String]) -> bool {
        let is_match = self.path.keys() == keys && self.is_for(object);
        self.was_found.set(self.was_found.get() || is_match);
        is_match
    }
}
