//! The edits that `vary` tries for one field, and their names.
//!
//! A report names an edit, as in `spec.size from 10 to 11 to 10`. The user can give that text back to
//! replay the one edit, so it must be the same each time that the test runs.

use std::fmt;

use serde_json::Value;

use super::schema::SpecField;

/// The subject is created with the first value of a field, and then gets each further one.
#[derive(Clone)]
pub(super) struct Edit<'a> {
    pub(super) field: &'a SpecField,
    /// One value for a new object, and else two or three. Null stands for unset.
    pub(super) values: Vec<Value>,
    /// The operator does not see the second value.
    pub(super) hides_second: bool,
}

impl<'a> Edit<'a> {
    /// No edit at all: a new object whose field has this value.
    pub(super) fn new_object(field: &'a SpecField, value: &Value) -> Self {
        Self { field, values: vec![value.clone()], hides_second: false }
    }

    /// The spec after each step.
    pub(super) fn specs(&self) -> Vec<Value> {
        self.values.iter().map(|value| self.field.spec_with(value)).collect()
    }

    /// Whether it ends with the value that it began with.
    pub(super) fn goes_back(&self) -> bool {
        self.values.len() > 2 && self.values.first() == self.values.last()
    }
}

/// Each edit of `field`.
pub(super) fn edits_of(field: &SpecField) -> Vec<Edit<'_>> {
    let start = field.start_value();
    let mut targets = field.values.clone();
    if !field.is_required && !start.is_null() {
        targets.push(Value::Null);
    }
    let mut edits = Vec::new();
    let mut add = |values: &[&Value], hides_second| {
        let values = values.iter().map(|value| (*value).clone()).collect();
        edits.push(Edit { field, values, hides_second });
    };
    for target in &targets {
        add(&[&start, target], false);
        add(&[&start, target, &start], false);
    }
    if let [first, ..] = &targets[..] {
        add(&[&start, first, &start], true);
    }
    if let [first, second, ..] = &targets[..] {
        add(&[&start, first, second], true);
        // So far the field has only been set, and never changed.
        if start.is_null() {
            add(&[first, second], false);
        }
    }
    edits
}

impl fmt::Display for Edit<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}", self.field.path)?;
        for (step, value) in self.values.iter().enumerate() {
            out.write_str(match step {
                0 if self.values.len() == 1 => " ",
                0 => " from ",
                _ => " to ",
            })?;
            match value {
                Value::Null => out.write_str("unset")?,
                value => write!(out, "{value}")?,
            }
            if step == 1 && self.hides_second {
                out.write_str(" (unseen)")?;
            }
        }
        Ok(())
    }
}
