//! The attributes of `operator-runtime`. They parse, diagnose and register; all behaviour is there.
//!
//! Each is documented where that crate re-exports it, so that its example can be compiled.

mod attribute;
mod expand;
mod options;
mod rbac;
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

#[proc_macro_attribute]
pub fn create(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Create, arguments, item)
}

#[proc_macro_attribute]
pub fn update(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Update, arguments, item)
}

#[proc_macro_attribute]
pub fn field(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Field, arguments, item)
}

#[proc_macro_attribute]
pub fn delete(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Delete, arguments, item)
}

#[proc_macro_attribute]
pub fn resume(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Resume, arguments, item)
}

#[proc_macro_attribute]
pub fn event(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Event, arguments, item)
}

#[proc_macro_attribute]
pub fn reconcile(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Reconcile, arguments, item)
}

#[proc_macro_attribute]
pub fn timer(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Timer, arguments, item)
}

#[proc_macro_attribute]
pub fn daemon(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Daemon, arguments, item)
}

#[proc_macro_attribute]
pub fn index(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Index, arguments, item)
}

#[proc_macro_attribute]
pub fn startup(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Startup, arguments, item)
}

#[proc_macro_attribute]
pub fn cleanup(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Cleanup, arguments, item)
}

#[proc_macro_attribute]
pub fn login(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Login, arguments, item)
}

#[proc_macro_attribute]
pub fn probe(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Probe, arguments, item)
}

#[proc_macro_attribute]
pub fn validate(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Validate, arguments, item)
}

#[proc_macro_attribute]
pub fn mutate(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Mutate, arguments, item)
}

#[proc_macro_attribute]
pub fn convert(arguments: TokenStream, item: TokenStream) -> TokenStream {
    expand(Attribute::Convert, arguments, item)
}

#[proc_macro_attribute]
pub fn rbac(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    let grant = rbac::grant(arguments.into(), item.clone()).unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#item #grant).into()
}
