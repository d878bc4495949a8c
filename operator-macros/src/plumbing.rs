//! How generated code reaches the runtime.
//!
//! The *plumbing* is the runtime's hidden module `__private`. Each expansion imports that module as
//! `__plumbing`, inside an anonymous `const` so that the name stays out of the user's scope.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Ident, Span, TokenStream};
use quote::quote;

/// The path of the plumbing, under whatever name the user's Cargo.toml gives the runtime.
pub(crate) fn path() -> TokenStream {
    let name = match crate_name("operator-runtime") {
        Ok(FoundCrate::Name(name)) => name,
        Ok(FoundCrate::Itself) | Err(_) => "operator_runtime".into(),
    };
    let name = Ident::new(&name, Span::call_site());
    quote!(::#name::__private)
}
