//! Writes the code that registers a handler.
//!
//! For `#[on::create(retries = 5)] async fn provision(db: &Database, edit: Edit)`, it is roughly:
//!
//! ```text
//! #[distributed_slice(REGISTRY)]
//! static __ENTRY: fn() -> Registration = || {
//!     let mut __entry = Registration::new(Attribute::Create, "provision", place, callable(..));
//!     typed::<Database>(&mut __entry);
//!     __entry.options.retries = Some(5);
//!     declare::<Edit>(&mut __entry);
//!     __entry
//! };
//! ```
//!
//! A macro knows no types, so the runtime's functions check the types with trait bounds. Each call
//! to such a function gets the span of the user's token that it checks (`quote_spanned!`). If a
//! bound fails, rustc then underlines the parameter that is at fault, and not the whole attribute.
//!
//! In the generated code, `__plumbing` is the runtime's hidden module: see `plumbing.rs`.

use operator_core::syntax::attribute::Attribute;
use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::{Ident, Result, ext::IdentExt, spanned::Spanned};

use crate::{
    conditions,
    options::{Given, Options},
    plumbing,
    resource::Resource,
    signature::{ObjectParameter, Signature},
    value::Value,
};

/// The code that follows the function `item`, or the first mistake in the attribute or function.
pub(crate) fn registration(
    attribute: Attribute,
    arguments: TokenStream,
    item: TokenStream,
) -> Result<TokenStream> {
    let options = Options::parse(attribute, arguments)?;
    let signature = Signature::parse(attribute, item.clone())?;
    conditions::check(item)?;

    let plumbing = plumbing::path();
    let index_type = index_type(attribute, &signature, &plumbing);
    let webhook_server = webhook_server(attribute, &plumbing);
    let entry = entry(attribute, &options, &signature);
    Ok(with_call_site_hygiene(quote! {
        #index_type
        const _: () = {
            use #plumbing as __plumbing;
            #webhook_server
            #[__plumbing::linkme::distributed_slice(#plumbing::REGISTRY)]
            #[linkme(crate = #plumbing::linkme)]
            static __ENTRY: fn() -> __plumbing::Registration = || { #entry };
        };
    }))
}

/// The statements that build the `Registration` in the variable `__entry`, and return it.
fn entry(attribute: Attribute, options: &Options, signature: &Signature) -> TokenStream {
    let variant = format_ident!("{attribute:?}");
    let name = signature.name.unraw().to_string();
    let callable = callable(attribute, signature);
    let mut statements = quote! {
        let __place = __plumbing::Place {
            module: ::core::module_path!(),
            file: ::core::file!(),
            line: ::core::line!(),
        };
        let __attribute = __plumbing::Attribute::#variant;
        let mut __entry = __plumbing::Registration::new(__attribute, #name, __place, #callable);
    };
    if let Some(object) = &signature.object {
        statements.extend(set_resource(object, options.resource.as_ref()));
    }
    let returns_a_value = signature.returns_a_value();
    statements.extend(quote! {
        __entry.returns_a_value = #returns_a_value;
        __entry.crate_version = ::core::option_env!("CARGO_PKG_VERSION");
    });
    if attribute == Attribute::Index {
        let index_type = &signature.name;
        statements.extend(quote!(__plumbing::index::<#index_type>(&mut __entry);));
    }
    for given in &options.given {
        statements.extend(set_option(given, signature));
    }
    for extractor in &signature.extractors {
        statements.extend(quote_spanned! {extractor.span()=>
            __plumbing::declare::<#extractor>(&mut __entry);
        });
    }
    quote!(#statements __entry)
}

/// The closure that extracts the arguments, calls the handler and converts its return value.
fn callable(attribute: Attribute, signature: &Signature) -> TokenStream {
    let mut arguments = Vec::new();
    if let Some(object) = &signature.object {
        arguments.push(object_argument(object));
    }
    for extractor in &signature.extractors {
        arguments.push(quote_spanned! {extractor.span()=>
            __plumbing::extract::<#extractor>(&__context)?
        });
    }

    let output_span = signature.output_span();
    let output = Ident::new("output", output_span);
    let reader = Ident::new(output_reader(attribute), output_span);
    // A return value that goes into the status must not be a Kubernetes object, such as a
    // Secret that the handler has just applied. `not_an_object` makes that mistake a compile error.
    let mut check_content = TokenStream::new();
    if reader == "status" || reader == "reconciled" {
        check_content = quote_spanned! {output_span=>
            #[allow(unused_imports)]
            use __plumbing::{ObjectResult as _, OtherResult as _};
            __plumbing::not_an_object((&__value).__content());
        };
    }
    // `__shape` tells a `Result` from a plain value. The runtime's `registry/returns.rs` says how.
    let read_output = quote_spanned! {output_span=>
        let __value = (&#output).__shape().split(#output);
        #check_content
        __value.map(__plumbing::#reader)
    };

    let function = &signature.name;
    let wait = if signature.is_async { quote!(.await) } else { TokenStream::new() };
    quote_spanned! {function.span()=>
        __plumbing::callable(|__context: __plumbing::Context| async move {
            #[allow(unused_imports)]
            use __plumbing::{Fallible as _, Infallible as _};
            let #output = #function(#(#arguments),*) #wait;
            #read_output
        })
    }
}

/// The expression for the handler's first argument.
fn object_argument(object: &ObjectParameter) -> TokenStream {
    let kind = &object.kind;
    let borrowed = quote_spanned!(kind.span()=> __plumbing::object::<#kind>(&__context)?);
    if object.is_by_value {
        quote_spanned!(kind.span()=> ::core::clone::Clone::clone(#borrowed))
    } else {
        borrowed
    }
}

/// The name of the function that converts this attribute's return value for the runtime. The
/// functions are in the runtime's `registry/returns.rs`.
fn output_reader(attribute: Attribute) -> &'static str {
    match attribute {
        Attribute::Create
        | Attribute::Update
        | Attribute::Field
        | Attribute::Delete
        | Attribute::Resume
        | Attribute::Event
        | Attribute::Timer
        | Attribute::Daemon
        | Attribute::Probe => "status",
        Attribute::Reconcile => "reconciled",
        Attribute::Index => "indexed",
        Attribute::Startup => "started",
        Attribute::Convert => "converted",
        Attribute::Login => "logged_in",
        Attribute::Cleanup | Attribute::Source | Attribute::Validate | Attribute::Mutate => {
            "nothing"
        }
    }
}

/// The statement that says which resource the handler is for: the resource that the attribute
/// names, or else the resource of the object's type.
fn set_resource(object: &ObjectParameter, named: Option<&Resource>) -> TokenStream {
    let kind = &object.kind;
    match named {
        Some(Resource { group, version, plural }) => quote_spanned! {kind.span()=>
            __plumbing::named::<#kind>(&mut __entry, #group, #version, #plural);
        },
        None => quote_spanned!(kind.span()=> __plumbing::typed::<#kind>(&mut __entry);),
    }
}

/// The statement that passes one option to the runtime.
fn set_option(given: &Given, signature: &Signature) -> TokenStream {
    let name = &given.name;
    let kind = signature.object.as_ref().map(|object| &object.kind);
    match &given.value {
        Value::Single(value) => {
            quote!(__entry.options.#name = ::core::option::Option::Some(#value);)
        }
        Value::List(texts) => quote!(__entry.options.#name = &[#(#texts),*];),
        // `set_resource` passes the three parts together.
        Value::ResourcePart(_) => TokenStream::new(),
        Value::Predicate(function) => quote_spanned! {function.span()=>
            __plumbing::when::<#kind>(&mut __entry, #function);
        },
        Value::Hook(function) => quote_spanned! {function.span()=>
            __entry.options.#name = ::core::option::Option::Some(
                __plumbing::hook::<#kind, _, _>(&mut __entry, #function)
            );
        },
        Value::Watch { related, map: None } => quote_spanned! {related.span()=>
            __plumbing::watches_all::<#related>(&mut __entry);
        },
        Value::Watch { related, map: Some(map) } => quote_spanned! {map.span()=>
            __plumbing::watches::<#related, _, _>(&mut __entry, #map);
        },
    }
}

/// For `on::index`, a type with the function's name, so that handlers can write `Index<the_fn>`.
/// Types and functions have separate namespaces in Rust, so the two names do not clash.
fn index_type(attribute: Attribute, signature: &Signature, plumbing: &TokenStream) -> TokenStream {
    if attribute != Attribute::Index {
        return TokenStream::new();
    }
    let Signature { name, visibility, output, .. } = signature;
    quote_spanned! {signature.output_span()=>
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #visibility struct #name {}
        impl #plumbing::IndexFn for #name {
            type Key = <#output as #plumbing::Entries>::Key;
            type Value = <#output as #plumbing::Entries>::Value;
        }
    }
}

/// For a webhook, a static that refers to the runtime's webhook server. The linker leaves the
/// server out of a binary that has no such static.
fn webhook_server(attribute: Attribute, plumbing: &TokenStream) -> TokenStream {
    if !attribute.is_webhook() {
        return TokenStream::new();
    }
    quote! {
        #[__plumbing::linkme::distributed_slice(#plumbing::SERVERS)]
        #[linkme(crate = #plumbing::linkme)]
        static __SERVER: __plumbing::Server = __plumbing::SERVER;
    }
}

/// Makes each generated identifier that begins with `__` resolve at the attribute.
///
/// `quote_spanned!` gives `__entry` the span of one of the user's tokens, and a span also carries
/// hygiene. If a `macro_rules!` wrote the handler, the user's tokens can differ in hygiene, and
/// two mentions of `__entry` would then be different variables.
fn with_call_site_hygiene(tokens: TokenStream) -> TokenStream {
    tokens.into_iter().map(token_with_call_site_hygiene).collect()
}

fn token_with_call_site_hygiene(token: TokenTree) -> TokenTree {
    match token {
        TokenTree::Ident(mut generated) if generated.to_string().starts_with("__") => {
            generated.set_span(generated.span().resolved_at(Span::call_site()));
            generated.into()
        }
        TokenTree::Group(group) => {
            let mut changed = Group::new(group.delimiter(), with_call_site_hygiene(group.stream()));
            changed.set_span(group.span());
            changed.into()
        }
        other => other,
    }
}
