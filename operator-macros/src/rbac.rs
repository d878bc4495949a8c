//! `#[rbac(Pod, get, list)]` and `#[rbac("pods/exec", create)]`.

use operator_core::syntax::{nearest::likely, selector::is_subdomain};
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    Error, Expr, Ident, ItemFn, LitStr, Result, Token, Type,
    ext::IdentExt,
    parse::{ParseStream, Parser},
    spanned::Spanned,
};

use crate::expand::plumbing;

const VERBS: [&str; 15] = [
    "get",
    "list",
    "watch",
    "create",
    "update",
    "patch",
    "delete",
    "deletecollection",
    "use",
    "bind",
    "escalate",
    "impersonate",
    "approve",
    "sign",
    "attest",
];
const FORM: &str = "write a resource and its verbs, like `#[rbac(Pod, get, list)]` or \
                    `#[rbac(\"pods/exec\", create)]`";

pub(crate) fn grant(arguments: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let function: ItemFn = syn::parse2(item)
        .map_err(|_| Error::new(Span::call_site(), "`#[rbac]` goes on a function"))?;
    let (name, plumbing) = (function.sig.ident.unraw().to_string(), plumbing());
    let declaration = declaration.parse2(arguments)?;
    Ok(quote! {
        const _: () = {
            use #plumbing as __plumbing;
            #[__plumbing::linkme::distributed_slice(#plumbing::GRANTS)]
            #[linkme(crate = #plumbing::linkme)]
            static __GRANT: __plumbing::Grant = __plumbing::Grant {
                module: ::core::module_path!(),
                function: #name,
                declare: #declaration,
            };
        };
    })
}

fn declaration(input: ParseStream) -> Result<TokenStream> {
    // An empty `#[rbac]` declares that the function needs no permissions.
    if input.is_empty() {
        return Ok(quote!(|_| ()));
    }
    let span = input.span();
    if input.peek(LitStr) {
        let (target, (verbs, names)) = (target(input.parse()?)?, verbs(input, span)?);
        return Ok(quote!(|needs| needs.rbac_named(#target, &[#(#verbs),*], &[#(#names),*])));
    }
    let kind: Type = input.parse().map_err(|_| Error::new(span, FORM))?;
    let (verbs, names) = verbs(input, span)?;
    Ok(
        quote_spanned!(kind.span()=> |needs| __plumbing::typed_rbac::<#kind>(needs, &[#(#verbs),*], &[#(#names),*])),
    )
}

fn target(text: LitStr) -> Result<LitStr> {
    let value = text.value();
    if value.split('/').count() <= 2 && value.split('/').all(is_subdomain) {
        return Ok(text);
    }
    let message = "name one resource by its plural, like \"pods\", \"pods/exec\" or \
                   \"deployments.apps/scale\"; there are no wildcards";
    Err(Error::new(text.span(), message))
}

/// `["view", "edit"]`, or one name alone.
fn names(input: ParseStream) -> Result<Vec<Expr>> {
    input.parse::<Token![=]>()?;
    match input.parse()? {
        Expr::Array(list) if list.elems.is_empty() => {
            Err(Error::new(list.span(), "name some, like `names = [\"view\"]`"))
        }
        Expr::Array(list) => Ok(list.elems.into_iter().collect()),
        one => Ok(vec![one]),
    }
}

/// The verbs, and the names of the objects that they are limited to.
fn verbs(input: ParseStream, resource: Span) -> Result<(Vec<String>, Vec<Expr>)> {
    let (mut verbs, mut named) = (Vec::new(), Vec::new());
    while input.parse::<Option<Token![,]>>()?.is_some() && !input.is_empty() {
        let verb = input.call(Ident::parse_any).map_err(|error| Error::new(error.span(), FORM))?;
        let word = verb.unraw().to_string();
        if word == "names" {
            named.extend(names(input)?);
            continue;
        }
        if !VERBS.contains(&&*word) {
            let advice = likely(&word, VERBS).map_or_else(
                || format!("the verbs are {}", VERBS.join(", ")),
                |near| format!("write `{near}`"),
            );
            return Err(Error::new(verb.span(), format!("`{word}` is not a verb; {advice}")));
        }
        verbs.push(word);
    }
    if verbs.is_empty() || !input.is_empty() {
        Err(Error::new(resource, FORM))
    } else {
        Ok((verbs, named))
    }
}
