//! Collects the handler attributes in a binary, and validates them.

mod assemble;
mod check;
pub(crate) mod conversions;
mod function;
#[doc(hidden)]
pub(crate) mod hooks;
mod matcher;
#[doc(hidden)]
pub(crate) mod rbac;
#[doc(hidden)]
pub(crate) mod registration;
#[doc(hidden)]
pub(crate) mod returns;

#[cfg(feature = "webhooks")]
pub(crate) use assemble::secrecy;
pub(crate) use assemble::{Follower, Functions, Registry};
pub(crate) use {function::Function, matcher::ObjectMatcher};
