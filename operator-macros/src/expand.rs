//! Emits the registry entry. Each trait bound is spanned so that it fails on the user's own token.

use proc_macro_crate::{FoundCrate, crate_name};
use proc_macro2::{Group, Span, TokenStream, TokenTree};
use quote::{format_ident, quote, quote_spanned};
use syn::{Ident, Result, ext::IdentExt, spanned::Spanned};

use crate::{
    attribute::{Attribute, Shape},
    options::{Given, Options, Value},
    signature::Signature,
};

/// The path of the runtime's `__private` module, under whatever name the user gave the crate.
pub(crate) fn plumbing() -> TokenStream {
    let name = match crate_name("operator-runtime") {
        Ok(FoundCrate::Name(name)) => name,
        Ok(FoundCrate::Itself) | Err(_) => "operator_runtime".into(),
    };
    let name = Ident::new(&name, Span::call_site());
    quote!(::#name::__private)
}

pub(crate) fn registration(
    attribute: Attribute,
    arguments: TokenStream,
    item: TokenStream,
) -> Result<TokenStream> {
    let options = Options::parse(attribute, arguments)?;
    let signature = Signature::parse(attribute, item.clone())?;
    let edited_conditions = crate::conditions::check(item)?;
    let plumbing = plumbing();
    let name = signature.name.unraw().to_string();
    let variant = format_ident!("{attribute:?}");
    let call = call(attribute, &signature);
    let resource = resource(&options, &signature);
    let returns_a_value =
        signature.returns_a_value().then(|| quote!(__entry.returns_a_value = true;));
    let settings = options.given.iter().map(|given| setting(given, &signature));
    let declarations = signature
        .extractors
        .iter()
        .map(|extractor| quote_spanned!(extractor.span()=> __plumbing::declare::<#extractor>(&mut __entry);));
    let (index_type, index_entry) = if attribute == Attribute::Index {
        index(&signature, &plumbing)
    } else {
        Default::default()
    };
    let server = matches!(attribute, Attribute::Validate | Attribute::Mutate | Attribute::Convert)
        .then(|| {
            quote! {
                #[__plumbing::linkme::distributed_slice(#plumbing::SERVERS)]
                #[linkme(crate = #plumbing::linkme)]
                static __SERVER: __plumbing::Server = __plumbing::SERVER;
            }
        });
    Ok(with_own_locals(quote! {
        #index_type
        const _: () = {
            use #plumbing as __plumbing;
            #server
            #[__plumbing::linkme::distributed_slice(#plumbing::REGISTRY)]
            #[linkme(crate = #plumbing::linkme)]
            static __ENTRY: fn() -> __plumbing::Registration = || {
                let __place = (::core::module_path!(), ::core::file!(), ::core::line!());
                let mut __entry = __plumbing::Registration::new(__plumbing::Attribute::#variant, #name, __place, #call);
                #resource
                #returns_a_value
                __entry.crate_version = ::core::option_env!("CARGO_PKG_VERSION");
                #index_entry
                __entry.options.edited_conditions = &[#(#edited_conditions),*];
                #(#settings)*
                #(#declarations)*
                __entry
            };
        };
    }))
}

/// Gives the generated `__` identifiers call-site hygiene. Inside a `macro_rules!`, the user's
/// tokens may each have their own hygiene, and identifiers that borrow their spans would not
/// resolve to each other.
fn with_own_locals(tokens: TokenStream) -> TokenStream {
    let respan = |token| match token {
        TokenTree::Ident(mut local) if local.to_string().starts_with("__") => {
            local.set_span(local.span().resolved_at(Span::call_site()));
            local.into()
        }
        TokenTree::Group(group) => {
            let mut inner = Group::new(group.delimiter(), with_own_locals(group.stream()));
            inner.set_span(group.span());
            inner.into()
        }
        other => other,
    };
    tokens.into_iter().map(respan).collect()
}

/// Emits the closure that extracts the arguments, calls the handler and converts its return value.
fn call(attribute: Attribute, signature: &Signature) -> TokenStream {
    let function = &signature.name;
    let object = signature.object.iter().map(|object| {
        let borrowed = quote_spanned!(object.span()=> __plumbing::object::<#object>(&__context)?);
        if signature.by_value {
            quote_spanned!(object.span()=> ::core::clone::Clone::clone(#borrowed))
        } else {
            borrowed
        }
    });
    let extractors = signature
        .extractors
        .iter()
        .map(|extractor| quote_spanned!(extractor.span()=> __plumbing::extract::<#extractor>(&__context)?));
    let arguments = object.chain(extractors);
    let span = signature.output_span();
    let reader = match attribute {
        Attribute::Reconcile => "reconciled",
        Attribute::Index => "indexed",
        Attribute::Startup => "started",
        Attribute::Cleanup | Attribute::Source | Attribute::Validate | Attribute::Mutate => {
            "nothing"
        }
        Attribute::Convert => "converted",
        Attribute::Login => "logged_in",
        _ => "status",
    };
    let reader = Ident::new(reader, span);
    let output = Ident::new("output", span);
    let wait = signature.is_async.then(|| quote!(.await));
    let read = quote_spanned! {span=>
        let __value = (&#output).__shape().split(#output);
        __value.map(__plumbing::#reader)
    };
    quote_spanned! {function.span()=>
        __plumbing::callable(|__context: __plumbing::Context| async move {
            #[allow(unused_imports)]
            use __plumbing::{Fallible as _, Infallible as _};
            let #output = #function(#(#arguments),*) #wait;
            #read
        })
    }
}

fn resource(options: &Options, signature: &Signature) -> Option<TokenStream> {
    let object = signature.object.as_ref()?;
    Some(match &options.resource {
        Some([group, version, plural]) => {
            quote_spanned!(object.span()=> __plumbing::named::<#object>(&mut __entry, #group, #version, #plural);)
        }
        None => quote_spanned!(object.span()=> __plumbing::typed::<#object>(&mut __entry);),
    })
}

fn setting(Given { name, shape, value }: &Given, signature: &Signature) -> TokenStream {
    let object = &signature.object;
    match value {
        Value::Text(text) => quote!(__entry.options.#name = ::core::option::Option::Some(#text);),
        Value::Texts(texts) => quote!(__entry.options.#name = &[#(#texts),*];),
        Value::Code(code) => quote!(__entry.options.#name = ::core::option::Option::Some(#code);),
        Value::Variant(of, variant) => {
            let of = Ident::new(of, Span::call_site());
            quote!(__entry.options.#name = ::core::option::Option::Some(__plumbing::#of::#variant);)
        }
        Value::Function(path) if *shape == Shape::Predicate => {
            quote_spanned!(path.span()=> __plumbing::when::<#object>(&mut __entry, #path);)
        }
        Value::Function(path) => quote_spanned! {path.span()=>
            __entry.options.#name = ::core::option::Option::Some(__plumbing::hook::<#object, _, _>(&mut __entry, #path));
        },
        Value::Watch(related, None) => {
            quote_spanned!(related.span()=> __plumbing::watches_all::<#related>(&mut __entry);)
        }
        Value::Watch(related, Some(map)) => {
            quote_spanned!(map.span()=> __plumbing::watches::<#related, _, _>(&mut __entry, #map);)
        }
    }
}

/// A type with the function's name, so that handlers can write `Index<the_fn>`.
fn index(signature: &Signature, plumbing: &TokenStream) -> (TokenStream, TokenStream) {
    let Signature { name, visibility, output, .. } = signature;
    let marker = quote_spanned! {signature.output_span()=>
        #[doc(hidden)]
        #[allow(non_camel_case_types)]
        #visibility struct #name {}
        impl #plumbing::IndexFn for #name {
            type Key = <#output as #plumbing::Entries>::Key;
            type Value = <#output as #plumbing::Entries>::Value;
        }
    };
    (marker, quote!(__plumbing::index::<#name>(&mut __entry);))
}
