//! The boundary to user code: what a handler is given, how it is called, and what comes back.

#[doc(hidden)]
pub(crate) mod callable;
mod context;
mod invoke;
mod needs;
mod states;

pub use self::{
    context::Context,
    needs::{Extract, Needs},
};
pub(crate) use self::{
    context::{Admission, Call, Checkpoint, Errand, Visit, undeclared},
    invoke::{CallHook, invoke, span},
    states::States,
};
