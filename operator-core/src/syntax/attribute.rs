//! The attributes that make a function a handler, such as `#[on::create]`.
//!
//! The macros and the runtime share this enum. [`option`](super::option) says which options each
//! attribute takes.

use std::fmt;

use Attribute::*;

/// One of the `on::` attributes. It is displayed as the user writes it, such as `on::create`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Attribute {
    /// Runs once for each object.
    Create,
    /// Runs when an object changes.
    Update,
    /// Runs when a field appears, changes or goes.
    Field,
    /// Runs before an object is deleted.
    Delete,
    /// Runs at start for each existing object.
    Resume,
    /// Runs for each watch event.
    Event,
    /// Runs at start, and when an object or a related object changes.
    Reconcile,
    /// Runs for each object on a schedule.
    Timer,
    /// Runs as one long task for each object.
    Daemon,
    /// Makes entries of an in-memory index from an object.
    Index,
    /// Runs before the watches start.
    Startup,
    /// Runs at shutdown.
    Cleanup,
    /// Supplies credentials.
    Login,
    /// Adds a value to `/healthz`.
    Probe,
    /// Answers as a validating webhook.
    Validate,
    /// Answers as a mutating webhook.
    Mutate,
    /// Answers as a conversion webhook.
    Convert,
    /// Runs as one long task that wakes reconcilers.
    Source,
}

/// Every attribute.
pub(super) const ALL: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon, Index, Startup,
    Cleanup, Login, Probe, Validate, Mutate, Convert, Source,
];

/// The attributes that handle the objects of one resource, and can filter those objects.
/// `on::convert` takes an object too, but it cannot filter: it must convert whatever the API server
/// sends.
pub(super) const FOR_OBJECTS: &[Attribute] = &[
    Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon, Index, Validate, Mutate,
];

/// The admission webhooks.
pub(super) const ADMISSION: &[Attribute] = &[Validate, Mutate];

impl Attribute {
    /// Whether the attribute chooses objects of one resource, which the user can name and filter.
    pub fn is_for_objects(self) -> bool {
        FOR_OBJECTS.contains(&self)
    }

    /// Whether the function's first parameter is an object.
    pub fn takes_an_object(self) -> bool {
        self.is_for_objects() || self == Convert
    }

    /// Whether the handler is a validating or a mutating webhook.
    pub fn is_admission(self) -> bool {
        ADMISSION.contains(&self)
    }

    /// Whether the API server calls the handler, so that the handler needs no watch.
    pub fn is_webhook(self) -> bool {
        self.is_admission() || self == Convert
    }
}

impl fmt::Display for Attribute {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let variant = format!("{self:?}");
        write!(out, "on::{}", variant.to_lowercase())
    }
}
