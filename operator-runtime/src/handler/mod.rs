//! The boundary to user code: what a handler is given, how it is called, and what comes back.

mod admission;
#[doc(hidden)]
pub(crate) mod callable;
mod context;
mod invoke;
mod needs;
mod patches;
mod secrets;
mod states;

pub(crate) use self::{
    admission::{Admission, ReviewData},
    context::{
        Call, CallHook, Checkpoint, CheckpointRequest, Env, ObjectScope, RunDependencies,
        undeclared,
    },
    invoke::{invoke, span, triggered_span},
    needs::{ObjectExtractor, is_namespaced},
    patches::PatchSink,
    secrets::{Readable, Secrets},
    states::States,
};
pub use self::{
    context::Context,
    needs::{Extract, Needs},
};
