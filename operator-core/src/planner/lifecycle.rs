//! Whether an object is there to stay. The caller knows this from its watch, and tells the planner.

use crate::{children::Cascade, object::Object};

/// Where an object is in its life, as far as this operator is concerned.
///
/// A [`Cascade`] says that the deletion is in the foreground or orphans the children. The caller
/// must go on giving it once it has seen it, since the finalizer that shows it goes within moments.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Lifecycle {
    /// The object exists, and nobody has deleted it. All handlers but delete handlers can run.
    Live,
    /// The object has a `deletionTimestamp`. Daemons stop, `finally` functions and delete handlers
    /// run, and then the finalizer comes off. It becomes `Gone` when its last finalizer has gone.
    Deleting(Option<Cascade>),
    /// The object no longer exists. Each delete handler that has yet to run gets one attempt, and
    /// nothing can be written. No state follows this one.
    Gone(Option<Cascade>),
    /// The object's namespace has left the operator's scope. The operator lets go of the object
    /// without running delete handlers. If the namespace comes back, so does the earlier state.
    OutOfScope {
        /// `false` once a read has found the object gone.
        exists: bool,
    },
}

impl Lifecycle {
    /// The lifecycle of an object that exists and is in the scope, as far as its state shows.
    pub fn of(object: &Object) -> Self {
        if !object.is_deleting() {
            return Self::Live;
        }
        Self::Deleting(Cascade::of(|wanted| object.finalizers().any(|name| name == wanted)))
    }

    /// Whether there is an object to write to.
    pub fn exists(self) -> bool {
        !matches!(self, Self::Gone(_) | Self::OutOfScope { exists: false })
    }

    /// Whether the object is being deleted, or has been.
    pub fn is_deleted(self) -> bool {
        matches!(self, Self::Deleting(_) | Self::Gone(_))
    }

    /// Whether the object's namespace has left the scope.
    pub fn is_out_of_scope(self) -> bool {
        matches!(self, Self::OutOfScope { .. })
    }

    /// How the object is being deleted, if not in the background.
    pub fn cascade(self) -> Option<Cascade> {
        match self {
            Self::Deleting(cascade) | Self::Gone(cascade) => cascade,
            Self::Live | Self::OutOfScope { .. } => None,
        }
    }
}
