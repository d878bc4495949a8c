//! From the attributes in a binary to a checked set of handlers.

mod assemble;
mod check;
mod configure;
pub(crate) mod conversions;
#[doc(hidden)]
pub(crate) mod entry;
#[doc(hidden)]
pub(crate) mod functions;
#[doc(hidden)]
pub(crate) mod grants;
mod resource;
#[doc(hidden)]
pub(crate) mod returns;

pub(crate) use assemble::Blueprint;
#[cfg(feature = "webhooks")]
pub(crate) use assemble::secrecy;
pub use configure::HandlerOptions;
pub(crate) use resource::{Function, Watched};
