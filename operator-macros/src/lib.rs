//! The attributes of `operator-runtime`, such as `#[on::create]` and `#[rbac]`.
//!
//! An attribute leaves its function as it is. It checks what can be checked at compile time, and
//! adds a static that registers the function with the runtime, where all behaviour is. `options`
//! parses the attribute's arguments, `signature` parses the function, and `expand` writes the
//! static. The table of options is in `operator_core::syntax::option`.
//!
//! Each attribute is documented where `operator-runtime` re-exports it, so that its example can be
//! compiled.

mod conditions;
mod expand;
mod options;
mod plumbing;
mod rbac;
mod resource;
mod signature;
mod value;

use operator_core::syntax::attribute::Attribute;
use proc_macro::TokenStream;

/// Defines one attribute macro for each variant of [`Attribute`].
macro_rules! attributes {
    ($($name:ident => $variant:ident,)*) => {$(
        #[proc_macro_attribute]
        pub fn $name(arguments: TokenStream, item: TokenStream) -> TokenStream {
            let registration =
                expand::registration(Attribute::$variant, arguments.into(), item.clone().into());
            append(item, registration)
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
    let grant = rbac::grant(arguments.into(), item.clone().into());
    append(item, grant)
}

/// The user's function, followed by the generated code or by a compile error. The function stays
/// even after an error, so that the code that calls the function adds no errors of its own.
fn append(function: TokenStream, generated: syn::Result<proc_macro2::TokenStream>) -> TokenStream {
    let function = proc_macro2::TokenStream::from(function);
    let generated = generated.unwrap_or_else(syn::Error::into_compile_error);
    quote::quote!(#function #generated).into()
}
