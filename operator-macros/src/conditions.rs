//! Checks the literal condition types and reasons in a handler's body, so that
//! `edit.condition("Not Ready", ..)` is a compile error and not a failure in the cluster.
//!
//! The scan reads tokens and not a syntax tree, so that it also sees inside macros such as `bail!`.
//! A macro knows no types, so the scan recognises only two things: calls on a parameter of the
//! type `Edit`, and calls on `Waiting::new(..)`, `Temporary::new(..)` or `Permanent::new(..)`.

use operator_core::syntax::condition::{check_reason, check_type};
use proc_macro2::{Group, Ident, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{
    Error, Expr, FnArg, ItemFn, LitStr, Pat, Result, Token, Type, parse::Parser,
    punctuated::Punctuated,
};

/// The error types that have the method `reason`.
const ERRORS_WITH_REASON: [&str; 3] = ["Waiting", "Temporary", "Permanent"];

/// What a chain of method calls begins with.
#[derive(Clone, Copy)]
enum Receiver {
    /// A parameter of the type `Edit`.
    Edit,
    /// A new value of one of [`ERRORS_WITH_REASON`].
    Error,
}

/// The state of the scan of one function.
struct Scan {
    /// The names of the function's parameters of the type `Edit`.
    edits: Vec<Ident>,
}

/// Checks each literal type and reason of a condition in the function.
pub(crate) fn check(function: TokenStream) -> Result<()> {
    let parsed: ItemFn = syn::parse2(function.clone())?;
    let edits = parsed.sig.inputs.iter().filter_map(name_of_edit).collect();
    Scan { edits }.check_tokens(function)
}

/// The parameter's name, if its type is `Edit`.
fn name_of_edit(input: &FnArg) -> Option<Ident> {
    if let FnArg::Typed(parameter) = input
        && let Pat::Ident(name) = &*parameter.pat
        && let Type::Path(kind) = &*parameter.ty
        && kind.path.segments.last()?.ident == "Edit"
    {
        return Some(name.ident.clone());
    }
    None
}

impl Scan {
    /// Looks for a receiver at each position in `tokens`, and inside each pair of brackets.
    fn check_tokens(&self, tokens: TokenStream) -> Result<()> {
        use TokenTree::{Group, Ident, Punct};
        let tokens: Vec<_> = tokens.into_iter().collect();
        for start in 0..tokens.len() {
            match &tokens[start..] {
                [Group(group), ..] => self.check_tokens(group.stream())?,
                // `edit`
                [Ident(name), calls @ ..] if self.edits.contains(name) => {
                    self.check_chain(Receiver::Edit, calls)?;
                }
                // `Waiting::new(..)`, in which `::` is two tokens.
                [Ident(error), Punct(_), Punct(_), Ident(function), Group(_), calls @ ..]
                    if function == "new" && ERRORS_WITH_REASON.iter().any(|name| error == name) =>
                {
                    self.check_chain(Receiver::Error, calls)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Checks each `.method(..)` in the chain at the start of `tokens`.
    fn check_chain(&self, receiver: Receiver, mut tokens: &[TokenTree]) -> Result<()> {
        use TokenTree::{Group, Ident, Punct};
        while let [Punct(dot), Ident(method), Group(arguments), rest @ ..] = tokens
            && dot.as_char() == '.'
        {
            self.check_call(receiver, &method.to_string(), arguments)?;
            tokens = rest;
        }
        Ok(())
    }

    /// Checks the literal arguments of one method call, if the method takes a type or a reason.
    fn check_call(&self, receiver: Receiver, method: &str, arguments: &Group) -> Result<()> {
        match (receiver, method) {
            // `condition(type, status, reason, message)`
            (Receiver::Edit, "condition") => {
                if let Some(condition_type) = literal_argument(arguments, 0) {
                    check_literal(&condition_type, check_type)?;
                }
                if let Some(reason) = literal_argument(arguments, 2) {
                    check_literal(&reason, check_reason)?;
                }
            }
            (Receiver::Edit, "remove_condition") => {
                if let Some(condition_type) = literal_argument(arguments, 0) {
                    check_literal(&condition_type, check_type)?;
                }
            }
            (Receiver::Error, "reason") => {
                if let Some(reason) = literal_argument(arguments, 0) {
                    check_literal(&reason, check_reason)?;
                }
            }
            _ => {}
        }
        Ok(())
    }
}

/// The argument at `position`, if that argument is a string literal. Arguments that do not parse
/// are left for rustc to report.
fn literal_argument(arguments: &Group, position: usize) -> Option<LitStr> {
    let parser = Punctuated::<Expr, Token![,]>::parse_terminated;
    let arguments = parser.parse2(arguments.stream()).ok()?;
    let argument = arguments.iter().nth(position)?;
    syn::parse2(argument.to_token_stream()).ok()
}

fn check_literal(
    literal: &LitStr,
    check: fn(&str) -> std::result::Result<(), String>,
) -> Result<()> {
    check(&literal.value()).map_err(|why| Error::new(literal.span(), why))
}
