//! Parses and expands `#[rbac(Pod, get, list)]` and `#[rbac("pods/exec", create)]`.
//!
//! The SDK cannot see which requests a function sends through a kube `Client`, so the user declares
//! them. Each attribute becomes a static `Grant`, from which the runtime generates RBAC rules.

use operator_core::syntax::{nearest::nearest_if_close, selector::is_subdomain};
use proc_macro2::{Span, TokenStream};
use quote::{quote, quote_spanned};
use syn::{
    Error, Expr, Ident, ItemFn, LitStr, Result, Token, Type,
    ext::IdentExt,
    parse::{ParseStream, Parser},
    spanned::Spanned,
};

use crate::plumbing;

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
const USAGE: &str = "write a resource and its verbs, like `#[rbac(Pod, get, list)]` or \
                     `#[rbac(\"pods/exec\", create)]`";

/// What follows the resource in the attribute.
struct Access {
    verbs: Vec<String>,
    /// The `resourceNames` that the verbs are limited to. An empty list allows every name.
    names: Vec<Expr>,
}

/// The code to put after the function `item`, or the first mistake in the attribute. The code adds
/// a `Grant` to the runtime's list `GRANTS`, which the linker collects from the whole program.
pub(crate) fn grant(arguments: TokenStream, item: TokenStream) -> Result<TokenStream> {
    let function: ItemFn = syn::parse2(item)
        .map_err(|_| Error::new(Span::call_site(), "`#[rbac]` goes on a function"))?;
    let name = function.sig.ident.unraw().to_string();
    let declaration = parse_declaration.parse2(arguments)?;
    let plumbing = plumbing::path();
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

/// Parses the attribute's arguments into the code of a closure. The runtime calls the closure with
/// its `Needs`, the list of what a function requires, and the closure adds the permissions.
fn parse_declaration(input: ParseStream) -> Result<TokenStream> {
    // An empty `#[rbac]` declares that the function needs no permissions.
    if input.is_empty() {
        return Ok(quote!(|_| ()));
    }
    let resource_span = input.span();
    if input.peek(LitStr) {
        let resource: LitStr = input.parse()?;
        check_resource_name(&resource)?;
        let Access { verbs, names } = parse_access(input, resource_span)?;
        return Ok(quote!(|needs| needs.rbac_named(#resource, &[#(#verbs),*], &[#(#names),*])));
    }
    let kind: Type = input.parse().map_err(|_| Error::new(resource_span, USAGE))?;
    let Access { verbs, names } = parse_access(input, resource_span)?;
    Ok(quote_spanned! {kind.span()=>
        |needs| __plumbing::typed_rbac::<#kind>(needs, &[#(#verbs),*], &[#(#names),*])
    })
}

/// Checks that the literal has the form `plural[.group][/subresource]`.
fn check_resource_name(literal: &LitStr) -> Result<()> {
    let text = literal.value();
    let is_valid = match text.split_once('/') {
        Some((resource, subresource)) => is_subdomain(resource) && is_subdomain(subresource),
        None => is_subdomain(&text),
    };
    if is_valid {
        return Ok(());
    }
    let message = "name one resource by its plural, like \"pods\", \"pods/exec\" or \
                   \"deployments.apps/scale\"; there are no wildcards";
    Err(Error::new(literal.span(), message))
}

/// Parses `, get, list, names = ["view"]`. If there is no verb, the error points at the resource.
fn parse_access(input: ParseStream, resource_span: Span) -> Result<Access> {
    let mut access = Access { verbs: Vec::new(), names: Vec::new() };
    while input.peek(Token![,]) {
        input.parse::<Token![,]>()?;
        if input.is_empty() {
            break;
        }
        // `parse_any` also takes a keyword, and the verb `use` is a keyword.
        let word = Ident::parse_any(input).map_err(|error| Error::new(error.span(), USAGE))?;
        if word.unraw() == "names" {
            access.names.extend(parse_names(input)?);
        } else {
            access.verbs.push(checked_verb(&word)?);
        }
    }
    if access.verbs.is_empty() || !input.is_empty() {
        return Err(Error::new(resource_span, USAGE));
    }
    Ok(access)
}

fn checked_verb(word: &Ident) -> Result<String> {
    let verb = word.unraw().to_string();
    if VERBS.contains(&verb.as_str()) {
        return Ok(verb);
    }
    let advice = match nearest_if_close(&verb, VERBS) {
        Some(meant) => format!("write `{meant}`"),
        None => format!("the verbs are {}", VERBS.join(", ")),
    };
    Err(Error::new(word.span(), format!("`{verb}` is not a verb; {advice}")))
}

/// Parses `= ["view", "edit"]` or `= "view"`.
fn parse_names(input: ParseStream) -> Result<Vec<Expr>> {
    input.parse::<Token![=]>()?;
    match input.parse()? {
        Expr::Array(list) if list.elems.is_empty() => {
            Err(Error::new(list.span(), "name some, like `names = [\"view\"]`"))
        }
        Expr::Array(list) => Ok(list.elems.into_iter().collect()),
        single => Ok(vec![single]),
    }
}
