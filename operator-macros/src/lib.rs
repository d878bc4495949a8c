//! The attributes of `operator-runtime`. They parse, diagnose and register; all behaviour is there.
#![deny(missing_docs)]

mod attribute;
mod expand;
mod options;
mod signature;

use attribute::Attribute;
use proc_macro::TokenStream;

fn expand(attribute: Attribute, arguments: TokenStream, item: TokenStream) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    // The function is kept even after an error, so that its callers add no errors of their own.
    let registration = expand::registration(attribute, arguments.into(), item.clone());
    let registration = registration.unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#item #registration).into()
}

/// Runs once for each object, the first time that it matches.
#[proc_macro_attribute]
pub fn create(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Create, arguments, item)
}

/// Runs when labels, annotations or the body change; with `field`, when that field does.
#[proc_macro_attribute]
pub fn update(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Update, arguments, item)
}

/// Runs when a field appears, changes or goes, at creation too.
#[proc_macro_attribute]
pub fn field(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Field, arguments, item)
}

/// Runs before an object is deleted, behind a finalizer.
#[proc_macro_attribute]
pub fn delete(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Delete, arguments, item)
}

/// Runs once per process for each object that exists at start and is already created.
#[proc_macro_attribute]
pub fn resume(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Resume, arguments, item)
}

/// Runs for every watch event. It keeps no record and is never retried.
#[proc_macro_attribute]
pub fn event(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Event, arguments, item)
}

/// Runs at start, on a change, when a child or a watched object changes, and on `Requeue`.
#[proc_macro_attribute]
pub fn reconcile(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Reconcile, arguments, item)
}

/// Runs periodically for each object.
#[proc_macro_attribute]
pub fn timer(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Timer, arguments, item)
}

/// Runs beside the other handlers for as long as an object matches.
#[proc_macro_attribute]
pub fn daemon(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Daemon, arguments, item)
}

/// Keeps an in-memory index, which handlers read with `Index<the_fn>`.
#[proc_macro_attribute]
pub fn index(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Index, arguments, item)
}

/// Runs before any other handler. What it returns becomes a `State`.
#[proc_macro_attribute]
pub fn startup(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Startup, arguments, item)
}

/// Runs at shutdown, after the other handlers have ended.
#[proc_macro_attribute]
pub fn cleanup(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Cleanup, arguments, item)
}

/// Supplies credentials, at start and whenever they expire or are refused.
#[proc_macro_attribute]
pub fn login(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Login, arguments, item)
}

/// Returns a value that `/healthz` shows.
#[proc_macro_attribute]
pub fn probe(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Probe, arguments, item)
}

/// Answers as a validating webhook. `Permanent` denies the request.
#[proc_macro_attribute]
pub fn validate(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Validate, arguments, item)
}

/// Answers as a mutating webhook. What it does with `Edit` changes the object before it is stored.
#[proc_macro_attribute]
pub fn mutate(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Mutate, arguments, item)
}

/// Converts one version of a custom resource to another. The function need not be async.
#[proc_macro_attribute]
pub fn convert(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Convert, arguments, item)
}
