//! One changed field, as a handler gets it from its `Diff`.
//!
//! The handler can read the new value of a secret field, but printing a [`Change`] never shows it.

use std::fmt;

use serde_json::Value;

use crate::{
    redact::{HIDDEN, Secrecy},
    syntax::path::FieldPath,
};

/// The value of a field before a change.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum OldValue {
    /// The field did not exist.
    Absent,
    /// The field had this value.
    Value(Value),
    /// The operator did not store the value, because it is secret or too large.
    Unavailable,
}

/// One field that was added, changed or removed. `Debug` hides secret values.
#[derive(Clone, PartialEq)]
pub struct Change {
    path: FieldPath,
    old: OldValue,
    /// `None` if the field was removed.
    new: Option<Value>,
    /// The field is secret, or may contain a secret field.
    is_secret: bool,
}

impl Change {
    pub(super) fn new(
        path: FieldPath,
        old: OldValue,
        new: Option<&Value>,
        secrecy: &Secrecy,
    ) -> Self {
        let is_secret = secrecy.touches(path.keys());
        Self { path, old, new: new.cloned(), is_secret }
    }

    /// A change of the field at `path`, whose old value is not known.
    pub(crate) fn unavailable(path: &FieldPath, new: Option<&Value>, secrecy: &Secrecy) -> Self {
        Self::new(path.clone(), OldValue::Unavailable, new, secrecy)
    }

    /// The field's path from the top of the object, such as `spec.size`.
    pub fn path(&self) -> String {
        self.path.to_string()
    }

    /// The keys of the path, outermost first.
    pub fn keys(&self) -> &[String] {
        self.path.keys()
    }

    /// The field's value before the change.
    pub fn old_value(&self) -> &OldValue {
        &self.old
    }

    /// The field's value now; `None` if the field was removed.
    pub fn new_value(&self) -> Option<&Value> {
        self.new.as_ref()
    }

    fn printable(&self, value: &Value) -> String {
        if self.is_secret { HIDDEN.into() } else { value.to_string() }
    }
}

/// Such as `spec.size: 1 -> 2`.
impl fmt::Debug for Change {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let old = match &self.old {
            OldValue::Absent => "absent".into(),
            OldValue::Value(value) => self.printable(value),
            OldValue::Unavailable => "unavailable".into(),
        };
        let new = match &self.new {
            None => "absent".into(),
            Some(value) => self.printable(value),
        };
        write!(out, "{}: {old} -> {new}", self.path)
    }
}
