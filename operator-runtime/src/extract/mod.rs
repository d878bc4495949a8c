//! The *extractors*: the parameters that a handler can take after its object, in any order.
//!
//! Each extractor can be built in a unit test, so a handler stays a plain function. Implement
//! [`Extract`] for an extractor of your own.

mod api;
mod attempt;
mod cache;
mod client;
mod diff;
mod edit;
mod events;
mod fixture;
pub(crate) mod index;
mod live;
mod memo;
mod refs;
mod review;
mod state;
mod steps;
mod stop;
mod wake;

pub use operator_core::{
    admission::Operation,
    planner::{Cause, EventKind, Related, Trigger},
    stored::{
        diff::{Change, OldValue},
        record::Ending,
    },
};

pub use self::attempt::Attempt;
pub use self::cache::Cache;
pub use self::diff::{Diff, Old};
pub use self::edit::Edit;
pub use self::events::{Events, PostedEvent};
pub use self::index::Index;
pub use self::live::Live;
pub use self::memo::Memo;
pub use self::refs::Refs;
pub use self::review::Review;
pub use self::state::State;
pub use self::steps::Steps;
pub use self::stop::Stop;
pub use self::wake::{IntoObjectName, Wake};
pub use crate::children::{Children, SyncReport};
pub use crate::handler::{Context, Extract, Needs};
pub use crate::object_name::ObjectName;
