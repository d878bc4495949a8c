//! Checks the literal condition types and reasons in a handler's body.
//!
//! It reads tokens, so that it sees inside `bail!` too. A macro knows no types, so it looks only at
//! calls on a parameter of type `Edit`, and on `Waiting::new(..)` and its like.

use operator_core::syntax::condition::{check_reason, check_type};
use proc_macro2::{Ident, TokenStream, TokenTree};
use syn::{Error, FnArg, ItemFn, LitStr, Pat, Result, Type};

type Check = fn(&str) -> std::result::Result<(), String>;

/// The calls to check: the method, the argument's place, and its rule.
const ON_EDIT: [(&str, usize, Check); 3] = [
    ("condition", 0, check_type),
    ("condition", 2, check_reason),
    ("remove_condition", 0, check_type),
];
const ON_ERROR: [(&str, usize, Check); 1] = [("reason", 0, check_reason)];

/// Returns the types that the function sets.
pub(crate) fn check(function: TokenStream) -> Result<Vec<String>> {
    let ItemFn { sig, .. } = syn::parse2(function.clone())?;
    let edits = sig.inputs.iter().filter_map(|input| {
        let FnArg::Typed(typed) = input else { return None };
        let (Pat::Ident(name), Type::Path(of)) = (&*typed.pat, &*typed.ty) else { return None };
        (of.path.segments.last()?.ident == "Edit").then_some(&name.ident)
    });
    let mut types = Vec::new();
    scan(function, &edits.collect::<Vec<_>>(), &mut types)?;
    Ok(types)
}

fn scan(tokens: TokenStream, edits: &[&Ident], types: &mut Vec<String>) -> Result<()> {
    use TokenTree::{Group, Ident, Punct};
    let tokens: Vec<_> = tokens.into_iter().collect();
    for start in 0..tokens.len() {
        match &tokens[start..] {
            [Group(group), ..] => scan(group.stream(), edits, types)?,
            [Ident(name), calls @ ..] if edits.contains(&name) => {
                check_calls(calls, &ON_EDIT, types)?
            }
            [Ident(name), Punct(_), Punct(_), Ident(new), Group(_), calls @ ..]
                if new == "new"
                    && ["Waiting", "Temporary", "Permanent"].iter().any(|error| name == error) =>
            {
                check_calls(calls, &ON_ERROR, types)?
            }
            _ => {}
        }
    }
    Ok(())
}

/// Checks the chain of `.method(..)` at the start of `tokens`.
fn check_calls(
    mut tokens: &[TokenTree],
    rules: &[(&str, usize, Check)],
    types: &mut Vec<String>,
) -> Result<()> {
    while let [
        TokenTree::Punct(dot),
        TokenTree::Ident(method),
        TokenTree::Group(arguments),
        rest @ ..,
    ] = tokens
        && dot.as_char() == '.'
    {
        let parser = syn::punctuated::Punctuated::<syn::Expr, syn::Token![,]>::parse_terminated;
        let arguments = syn::parse::Parser::parse2(parser, arguments.stream()).unwrap_or_default();
        for (_, place, check) in rules.iter().filter(|(name, ..)| method == name) {
            let argument = arguments.iter().nth(*place).map(quote::ToTokens::to_token_stream);
            if let Some(literal) =
                argument.and_then(|argument| syn::parse2::<LitStr>(argument).ok())
            {
                check(&literal.value()).map_err(|why| Error::new(literal.span(), why))?;
                types.extend((method == "condition" && *place == 0).then(|| literal.value()));
            }
        }
        tokens = rest;
    }
    Ok(())
}
