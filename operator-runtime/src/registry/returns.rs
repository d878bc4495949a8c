//! What each kind of handler may return.
//!
//! `Result` is itself `Serialize`, so autoref specialization separates it from other types before
//! any bound is checked.

use std::any::Any;

use operator_core::status::variants_in;
use serde::Serialize;

use super::registration::Typed;
use crate::{
    Credentials, Requeue,
    extract::index::Entries,
    handler::callable::{Read, Returned},
};

pub struct IsResult;
pub struct IsPlain;

pub trait Fallible {
    fn __shape(&self) -> IsResult {
        IsResult
    }
}

pub trait Infallible {
    fn __shape(&self) -> IsPlain {
        IsPlain
    }
}

impl<T, E> Fallible for Result<T, E> {}
impl<T> Infallible for &T {}

#[diagnostic::on_unimplemented(
    message = "a handler cannot fail with `{Self}`",
    note = "return the prelude's `Result<T>`, or an error that implements `std::error::Error + \
            Send + Sync`"
)]
pub trait HandlerError: Into<anyhow::Error> {}

#[diagnostic::do_not_recommend]
impl<E: Into<anyhow::Error>> HandlerError for E {}

impl IsResult {
    pub fn split<T, E: HandlerError>(self, output: Result<T, E>) -> anyhow::Result<T> {
        output.map_err(Into::into)
    }
}

impl IsPlain {
    pub fn split<T>(self, output: T) -> anyhow::Result<T> {
        Ok(output)
    }
}

#[diagnostic::on_unimplemented(
    message = "this handler cannot return `{Self}`",
    note = "return nothing, or a `Serialize` value to merge into the status; only `on::reconcile` \
            returns `Requeue`"
)]
pub trait Status: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Status for T {}

pub fn status<T: Status>(value: T) -> Read {
    Returned {
        json: Some(serde_json::to_value(&value)),
        variants: variants_in(&value),
        ..Returned::default()
    }
    .into()
}

/// `Form` exists only to keep the impls from overlapping.
#[diagnostic::on_unimplemented(
    message = "`on::reconcile` cannot return `{Self}`",
    note = "return nothing, a `Serialize` status, `Requeue`, or `(status, Requeue)`"
)]
pub trait Reconciled<Form> {
    fn read(self) -> Read;
}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Reconciled<()> for T {
    fn read(self) -> Read {
        status(self)
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Reconciled<Requeue> for (T, Requeue) {
    fn read(self) -> Read {
        Returned { requeue: self.1.0, ..status(self.0).0 }.into()
    }
}

#[diagnostic::do_not_recommend]
impl Reconciled<Requeue> for Requeue {
    fn read(self) -> Read {
        ((), self).read()
    }
}

#[diagnostic::do_not_recommend]
impl Reconciled<Requeue> for Option<Requeue> {
    fn read(self) -> Read {
        self.unwrap_or_default().read()
    }
}

pub fn reconciled<T: Reconciled<Form>, Form>(value: T) -> Read {
    value.read()
}

fn opaque<T>(value: impl Any + Send + Sync) -> Read<T> {
    Returned { value: Some(Box::new(value)), ..Returned::default() }.into()
}

pub fn indexed<T: Entries>(entries: T) -> Read {
    opaque(entries.into_pairs())
}

pub fn started<T: Send + Sync + 'static>(state: T) -> Read<T> {
    opaque(state)
}

/// The exact return type that an attribute requires.
#[diagnostic::on_unimplemented(
    message = "this handler returns `{Wanted}` or `Result<{Wanted}>`, not `{Self}`"
)]
pub trait Exactly<Wanted>: Any + Send + Sync {}

#[diagnostic::do_not_recommend]
impl<T: Any + Send + Sync> Exactly<T> for T {}

pub fn converted<T: Typed + Status>(object: T) -> Read<T> {
    status(object).0.into()
}

pub fn nothing<T: Exactly<()>>(nothing: T) -> Read {
    opaque(nothing)
}

pub fn logged_in<T: Exactly<Credentials>>(credentials: T) -> Read {
    opaque(credentials)
}
