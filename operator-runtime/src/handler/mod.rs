//! The boundary to user code: what a handler is given, how it is called, and what comes back.
//!
//! At start-up, each *extractor*, which is a handler's parameter after the object, says what it
//! [`Needs`]. For each call, the caller fills in a [`Call`], from which the extractors are built
//! ([`Extract`]). [`invoke()`] then runs the handler, and turns an error, a panic or a timeout into
//! a fault. No text leaves a call before [`Secrets`] has removed the secret values from it.

mod admission;
#[doc(hidden)]
pub(crate) mod callable;
mod context;
mod invoke;
mod needs;
mod omissions;
mod patches;
mod secrets;
mod span;
mod states;
mod warning;

pub(crate) use self::{
    admission::{Admission, ReviewData},
    context::{
        Call, CallHook, Checkpoint, CheckpointRequest, Env, ObjectScope, RunDependencies,
        undeclared,
    },
    invoke::{invoke, invoke_keeping_result},
    needs::{ObjectExtractor, is_namespaced},
    omissions::Omissions,
    patches::PatchSink,
    secrets::{Readable, Secrets},
    span::{span, triggered_span},
    states::States,
};
pub use self::{
    context::Context,
    needs::{Extract, Needs},
};
