//! What wakes a handler, and what the handler is told about that.

use std::{fmt, sync::Arc};

use super::HandlerIndex;

/// What led to an attempt. If several things happened since the last one, it is one of them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Trigger {
    /// The operator started, or this replica took the object over.
    Start,
    /// The object appeared, changed or is being deleted.
    Object,
    /// This child changed or went.
    Child(Related),
    /// This object, which the handler read through `Refs`, appeared, changed or went.
    Reference(Related),
    /// This object of a `watches(..)` appeared, changed or went.
    Watched(Related),
    /// The function with this name woke the object through `Wake`.
    Source(String),
    /// A `Requeue`, a `Waiting` or a timer's tick came due.
    Requeue,
    /// The last attempt failed.
    Retry,
}

/// The object that a [`Trigger`] names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Related {
    /// Its kind, such as `Secret`.
    pub kind: String,
    /// Its namespace, if it has one.
    pub namespace: Option<String>,
    /// Its name; empty if the change concerns every object of the kind.
    pub name: String,
}

impl Related {
    /// For a unit test.
    pub fn new(kind: &str, namespace: Option<&str>, name: &str) -> Self {
        Self { kind: kind.into(), namespace: namespace.map(str::to_owned), name: name.into() }
    }
}

impl fmt::Display for Related {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.namespace, &*self.name) {
            (_, "") => out.write_str(&self.kind),
            (Some(namespace), name) => write!(out, "{} {namespace}/{name}", self.kind),
            (None, name) => write!(out, "{} {name}", self.kind),
        }
    }
}

impl fmt::Display for Trigger {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Start => out.write_str("start"),
            Self::Object => out.write_str("object"),
            Self::Child(child) => write!(out, "child {child}"),
            Self::Reference(referenced) => write!(out, "reference {referenced}"),
            Self::Watched(watched) => write!(out, "watched {watched}"),
            Self::Source(name) => write!(out, "source {name}"),
            Self::Requeue => out.write_str("requeue"),
            Self::Retry => out.write_str("retry"),
        }
    }
}

/// A change of something that an object's handlers have read or made.
#[derive(Clone, Debug)]
pub enum Wake {
    /// This handler has read the changed object through `Refs` or `watches(..)`, or a source has
    /// woken it.
    Reader(HandlerIndex, Arc<Trigger>),
    /// One of the object's children has changed.
    Child {
        /// Who has changed it.
        author: Author,
        /// Which child it is.
        trigger: Arc<Trigger>,
    },
}

/// Who has changed a child.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Author {
    /// This handler of the child's parent.
    Handler(HandlerIndex),
    /// None of the parent's handlers.
    Other,
    /// It cannot be told any more, as when a wake is repeated.
    Unknown,
}
