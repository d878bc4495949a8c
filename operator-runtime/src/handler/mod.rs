//! The boundary to user code: what a handler is given, how it is called, and what comes back.

mod context;
mod invoke;

pub use self::context::Context;
pub(crate) use self::{
    context::{Call, Checkpoint, Errand, Visit, undeclared},
    invoke::invoke,
};
