//! What each kind of handler may return, and how its return value reaches the runtime.
//!
//! The generated code takes a handler's `output` through two steps:
//!
//! 1. `(&output).__shape().split(output)` makes an `anyhow::Result<T>`, whether the handler
//!    returned a `Result<T, E>` or a plain `T`.
//! 2. A function that depends on the attribute, such as [`status`] or [`reconciled`], erases the
//!    type `T`. That function's trait bound gives the compile error for a wrong return type.
//!
//! One trait cannot do the first step, because a `Result` is itself `Serialize`, and the two
//! implementations would overlap. So the step relies on how Rust looks up a method, which is known
//! as autoref specialization. For a `Result`, `Fallible::__shape` fits `&output` as it is, and
//! wins. For any other type only `Infallible::__shape` fits, once Rust has added another `&`.

use std::{any::Any, marker::PhantomData};

use operator_core::status::variants_in;
use serde::Serialize;

use super::registration::Typed;
use crate::{
    Credentials, Requeue,
    extract::index::Entries,
    handler::callable::{Read, Returned},
};

/// What `__shape` returns if the handler returned a `Result`.
pub struct IsResult;

/// What `__shape` returns if the handler returned anything but a `Result`. `__content` also returns
/// it, for a result that is not a Kubernetes object.
pub struct IsPlain;

/// Gives a `Result` the method `__shape`.
pub trait Fallible {
    fn __shape(&self) -> IsResult {
        IsResult
    }
}

/// Gives every type the method `__shape`, with a lower priority than [`Fallible`].
pub trait Infallible {
    fn __shape(&self) -> IsPlain {
        IsPlain
    }
}

impl<T, E> Fallible for Result<T, E> {}
impl<T> Infallible for &T {}

/// What a handler may fail with. The trait exists for its error message.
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

/// What `__content` returns if the handler returned a whole Kubernetes object.
pub struct IsObject<K>(PhantomData<K>);

/// Gives the method `__content` to a result that is a Kubernetes object. This works like `__shape`.
pub trait ObjectResult<K> {
    fn __content(&self) -> IsObject<K> {
        IsObject(PhantomData)
    }
}

/// Gives every result the method `__content`, with a lower priority than [`ObjectResult`].
pub trait OtherResult {
    fn __content(&self) -> IsPlain {
        IsPlain
    }
}

impl<K: kube::Resource> ObjectResult<K> for anyhow::Result<K> {}
impl<T> OtherResult for &T {}

/// Only [`IsPlain`] implements this trait, which exists for its error message. A handler that ends
/// in `secrets.apply(..).await` would otherwise publish that Secret as its object's status.
#[diagnostic::on_unimplemented(
    message = "a handler's result becomes the status, so it cannot be a Kubernetes object",
    label = "a whole object",
    note = "return `Ok(())`, or a status with the fields that you want to show"
)]
pub trait NotAnObject {}

#[diagnostic::do_not_recommend]
impl NotAnObject for IsPlain {}

/// Refuses at compile time a result that is a Kubernetes object.
pub fn not_an_object(_content: impl NotAnObject) {}

/// What can be merged into an object's status. The trait exists for its error message.
#[diagnostic::on_unimplemented(
    message = "this handler cannot return `{Self}`",
    note = "return nothing, or a `Serialize` value to merge into the status; only `on::reconcile` \
            returns `Requeue`"
)]
pub trait Status: Serialize {}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Status for T {}

/// Reads the return value of a handler that returns a status, or of a probe.
pub fn status<T: Status>(value: T) -> Read {
    serialized(&value).into()
}

fn serialized(value: &impl Serialize) -> Returned {
    Returned {
        json: Some(serde_json::to_value(value)),
        is_unit: size_of_val(value) == 0,
        variants: variants_in(value),
        ..Returned::default()
    }
}

/// What `on::reconcile` may return. `Form` is `Requeue` for the types that contain a `Requeue`, and
/// `()` for a status alone. Rust infers `Form`, which only keeps the implementations from
/// overlapping.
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
        let (status, requeue) = self;
        Returned { requeue: requeue.0, ..serialized(&status) }.into()
    }
}

#[diagnostic::do_not_recommend]
impl<T: Serialize> Reconciled<Requeue> for (T, Option<Requeue>) {
    fn read(self) -> Read {
        let (status, requeue) = self;
        (status, requeue.unwrap_or(Requeue::never())).read()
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
        ((), self).read()
    }
}

/// Reads the return value of `on::reconcile`.
pub fn reconciled<T: Reconciled<Form>, Form>(value: T) -> Read {
    value.read()
}

/// Passes on a Rust value without serializing it. The receiver downcasts the value.
fn opaque<T>(value: impl Any + Send + Sync) -> Read<T> {
    Returned { value: Some(Box::new(value)), ..Returned::default() }.into()
}

/// Reads the return value of `on::index`. An `Err` gives no value.
pub fn indexed<T: Entries>(entries: T) -> Read {
    match entries.into_pairs() {
        Some(pairs) => opaque(pairs),
        None => Returned::default().into(),
    }
}

/// Reads the return value of `on::startup`. `Read<T>` tells the registry which `State` it provides.
pub fn started<T: Send + Sync + 'static>(state: T) -> Read<T> {
    opaque(state)
}

/// Only `Wanted` itself implements this trait, which exists for its error message.
#[diagnostic::on_unimplemented(
    message = "this handler returns `{Wanted}` or `Result<{Wanted}>`, not `{Self}`"
)]
pub trait Exactly<Wanted>: Any + Send + Sync {}

#[diagnostic::do_not_recommend]
impl<T: Any + Send + Sync> Exactly<T> for T {}

/// Reads the return value of `on::convert`. `Read<T>` tells the registry which version it makes.
pub fn converted<T: Typed + Status>(object: T) -> Read<T> {
    serialized(&object).into()
}

/// Reads the return value of a handler that must return nothing.
pub fn nothing<T: Exactly<()>>(nothing: T) -> Read {
    opaque(nothing)
}

/// Reads the return value of `on::login`.
pub fn logged_in<T: Exactly<Credentials>>(credentials: T) -> Read {
    opaque(credentials)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::json;

    use super::*;

    #[test]
    fn a_reconciler_can_return_a_status_and_an_optional_requeue() {
        for delay in [None, Some(Duration::from_secs(60))] {
            let returned = reconciled((json!({"size": 1}), delay.map(Requeue::after))).0;
            assert_eq!(returned.json.unwrap().unwrap(), json!({"size": 1}));
            assert_eq!(returned.requeue, delay);
        }
    }
}
