//! The attributes of `operator-runtime`. They parse, diagnose and register; all behaviour is there.
//!
//! Each is documented where that crate re-exports it, so that its example can be compiled.

mod attribute;
mod conditions;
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

/// Defines one attribute macro for each variant of [`Attribute`].
macro_rules! attributes {
    ($($name:ident => $variant:ident,)*) => {$(
        #[proc_macro_attribute]
        pub fn $name(arguments: TokenStream, item: TokenStream) -> TokenStream {
            expand(Attribute::$variant, arguments, item)
        }
    )*};
}

attributes! {
    create => Create,
    update => Update,
    field => Field,
    delete => Delete,
    resume => Resume,
    event => Event,
    reconcile => Reconcile,
    timer => Timer,
    daemon => Daemon,
    index => Index,
    startup => Startup,
    cleanup => Cleanup,
    login => Login,
    probe => Probe,
    validate => Validate,
    mutate => Mutate,
    convert => Convert,
    source => Source,
}

#[proc_macro_attribute]
pub fn rbac(arguments: TokenStream, item: TokenStream) -> TokenStream {
    let item = proc_macro2::TokenStream::from(item);
    let grant =
        rbac::grant(arguments.into(), item.clone()).unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#item #grant).into()
}
