//! Parses and checks the value of one option, by the option's [`ValueKind`].
//!
//! A string such as a selector is checked with the parser that the runtime will read it with, so a
//! value that compiles cannot be refused at start-up.
//!
//! In the generated code, `__plumbing` is the runtime's hidden module: see `plumbing.rs`.

use std::fmt::Display;

use operator_core::syntax::{
    condition,
    cron::Cron,
    field_selector::FieldSelector,
    option::{OptionSpec, ValueKind},
    path::FieldPath,
    schedule::{self, Rate},
    selector::{Selector, is_dns_label},
};
use proc_macro2::TokenStream;
use quote::{ToTokens, quote};
use syn::{Error, Expr, Ident, Lit, LitStr, Path, Result, Token, Type, parse::ParseStream};

/// A handler's `id` is stored in an annotation of each object that it handles, so it must be short.
const LONGEST_ID: usize = 100;
const OPERATIONS: [&str; 4] = ["CREATE", "UPDATE", "DELETE", "CONNECT"];

/// A checked value. The variant decides how `expand` passes the value to the runtime.
pub(crate) enum Value {
    /// An expression for a field of the runtime's `Options` that is an `Option`.
    Single(TokenStream),
    /// The strings for a field of the runtime's `Options` that is a slice.
    List(Vec<LitStr>),
    /// The value of `group`, `version` or `plural`.
    ResourcePart(Box<Expr>),
    /// The function of `when`.
    Predicate(Path),
    /// The function of `on_failure` or `finally`.
    Hook(Path),
    /// `watches(related)` or `watches(related, map = function)`.
    Watch { related: Box<Type>, map: Option<Path> },
}

impl Value {
    /// Parses what follows the option's `name`, which for most options is `= value`.
    pub(crate) fn parse(spec: &OptionSpec, name: &Ident, input: ParseStream) -> Result<Self> {
        if spec.kind == ValueKind::Watches {
            return parse_watch(name, input);
        }
        if spec.kind == ValueKind::Flag && !input.peek(Token![=]) {
            return Ok(Self::Single(quote!(true)));
        }
        input.parse::<Token![=]>().map_err(|_| Error::new(name.span(), usage(spec)))?;
        let span = input.span();
        let expr: Expr = input.parse().map_err(|_| Error::new(span, usage(spec)))?;
        from_expr(spec, ungrouped(&expr))
    }
}

/// The message for a value of the wrong form, such as "write `retries = 5`".
fn usage(spec: &OptionSpec) -> String {
    format!("write `{} = {}`", spec.name, spec.example)
}

fn wrong_form(spec: &OptionSpec, expr: &Expr) -> Error {
    Error::new_spanned(expr, usage(spec))
}

/// Checks the expression after an option's `=`, according to the option's kind.
fn from_expr(spec: &OptionSpec, expr: &Expr) -> Result<Value> {
    match spec.kind {
        ValueKind::ResourcePart => resource_part(spec, expr),
        ValueKind::Predicate => function(spec, expr).map(Value::Predicate),
        ValueKind::Hook => function(spec, expr).map(Value::Hook),
        ValueKind::Flag => flag(spec, expr).map(Value::Single),
        ValueKind::Count | ValueKind::PositiveCount => count(spec, expr).map(Value::Single),
        ValueKind::Duration | ValueKind::PositiveDuration => {
            duration(spec, expr).map(Value::Single)
        }
        ValueKind::Errors => errors(expr).map(Value::Single),
        ValueKind::FailurePolicy => failure_policy(expr).map(Value::Single),
        ValueKind::Expected => expected(expr).map(Value::Single),
        ValueKind::Operations => operations(expr).map(Value::List),
        ValueKind::Paths | ValueKind::NonEmptyPaths => paths(spec, expr).map(Value::List),
        ValueKind::Text => string(spec, expr, |text| match text {
            "" => Err(usage(spec)),
            _ => Ok(()),
        }),
        ValueKind::Id => string(spec, expr, check_id),
        ValueKind::Subresource => string(spec, expr, check_subresource),
        ValueKind::ConditionType => string(spec, expr, condition::check_type),
        ValueKind::LabelSelector => string(spec, expr, Selector::for_labels),
        ValueKind::AnnotationSelector => string(spec, expr, str::parse::<Selector>),
        ValueKind::FieldSelector => string(spec, expr, str::parse::<FieldSelector>),
        ValueKind::Rate => string(spec, expr, str::parse::<Rate>),
        ValueKind::Cron => string(spec, expr, Cron::parse),
        ValueKind::Zone => string(spec, expr, |name| Cron::parse("* * * * *")?.in_zone(name)),
        ValueKind::Path => string(spec, expr, str::parse::<FieldPath>),
        ValueKind::Missed => missed(expr).map(Value::Single),
        // Never reached: `watches(..)` has no `= value`, so `Value::parse` handles it earlier.
        ValueKind::Watches => Err(wrong_form(spec, expr)),
    }
}

/// Sees through the invisible group that `macro_rules!` puts around an expression.
fn ungrouped(expr: &Expr) -> &Expr {
    match expr {
        Expr::Group(group) => ungrouped(&group.expr),
        other => other,
    }
}

fn literal(expr: &Expr) -> Option<&Lit> {
    match ungrouped(expr) {
        Expr::Lit(literal) => Some(&literal.lit),
        _ => None,
    }
}

pub(crate) fn string_literal(expr: &Expr) -> Option<&LitStr> {
    match literal(expr)? {
        Lit::Str(text) => Some(text),
        _ => None,
    }
}

/// The name, if `expr` is a single name without quotes, such as `present`.
fn bare_word(expr: &Expr) -> Option<String> {
    match expr {
        Expr::Path(path) => path.path.get_ident().map(Ident::to_string),
        _ => None,
    }
}

/// A word that the user may write with or without quotes: `"ignore"` or `ignore`.
fn keyword(expr: &Expr) -> Option<String> {
    match string_literal(expr) {
        Some(text) => Some(text.value()),
        None => bare_word(expr),
    }
}

/// The items of `[a, b]`. Any other expression counts as a list of one item.
fn items(expr: &Expr) -> Vec<&Expr> {
    match expr {
        Expr::Array(list) => list.elems.iter().collect(),
        single => vec![single],
    }
}

/// A string literal that `check` accepts. The runtime gets the string, and parses it again.
fn string<T, E: Display>(
    spec: &OptionSpec,
    expr: &Expr,
    check: impl Fn(&str) -> std::result::Result<T, E>,
) -> Result<Value> {
    let Some(text) = string_literal(expr) else { return Err(wrong_form(spec, expr)) };
    match check(&text.value()) {
        Ok(_) => Ok(Value::Single(text.to_token_stream())),
        Err(why) => Err(Error::new(text.span(), why)),
    }
}

fn check_id(text: &str) -> std::result::Result<(), String> {
    if text.len() > LONGEST_ID {
        return Err(format!("an id has at most {LONGEST_ID} bytes, and this has {}", text.len()));
    }
    let has_valid_characters =
        text.chars().all(|c| c.is_alphanumeric() || matches!(c, '_' | '-' | '.'));
    if text.is_empty() || !has_valid_characters {
        return Err("an id is made of letters, digits, `_`, `-` and `.`, like \"provision\"".into());
    }
    Ok(())
}

fn check_subresource(text: &str) -> std::result::Result<(), &'static str> {
    if !is_dns_label(text) {
        return Err("name one subresource, like \"status\" or \"scale\"");
    }
    Ok(())
}

/// Parses the value of `group`, `version` or `plural`, which is a string or a constant.
/// `Resource::from_parts` checks the string's content later.
fn resource_part(spec: &OptionSpec, expr: &Expr) -> Result<Value> {
    if matches!(expr, Expr::Path(_)) || string_literal(expr).is_some() {
        return Ok(Value::ResourcePart(Box::new(expr.clone())));
    }
    Err(wrong_form(spec, expr))
}

/// Parses the name of a function, as in `when = is_large`.
fn function(spec: &OptionSpec, expr: &Expr) -> Result<Path> {
    match expr {
        Expr::Path(function) => Ok(function.path.clone()),
        _ => Err(wrong_form(spec, expr)),
    }
}

fn flag(spec: &OptionSpec, expr: &Expr) -> Result<TokenStream> {
    match literal(expr) {
        Some(Lit::Bool(flag)) => Ok(flag.to_token_stream()),
        _ => Err(wrong_form(spec, expr)),
    }
}

fn count(spec: &OptionSpec, expr: &Expr) -> Result<TokenStream> {
    let Some(Lit::Int(number)) = literal(expr) else { return Err(wrong_form(spec, expr)) };
    let count: u32 = number.base10_parse().map_err(|_| wrong_form(spec, expr))?;
    if count == 0 && spec.kind == ValueKind::PositiveCount {
        return Err(wrong_form(spec, expr));
    }
    Ok(quote!(#count))
}

fn duration(spec: &OptionSpec, expr: &Expr) -> Result<TokenStream> {
    let Some(text) = string_literal(expr) else { return Err(wrong_form(spec, expr)) };
    let duration = schedule::duration(&text.value()).map_err(|why| Error::new(text.span(), why))?;
    let millis = u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
    if millis == 0 && spec.kind == ValueKind::PositiveDuration {
        return Err(Error::new(text.span(), "write a duration of at least \"1ms\""));
    }
    Ok(quote!(::core::time::Duration::from_millis(#millis)))
}

/// Parses the value of the option `errors`.
fn errors(expr: &Expr) -> Result<TokenStream> {
    match keyword(expr).as_deref() {
        Some("retry") => Ok(quote!(__plumbing::Errors::Retry)),
        Some("permanent") => Ok(quote!(__plumbing::Errors::Permanent)),
        Some("ignore") => Ok(quote!(__plumbing::Errors::Ignore)),
        _ => Err(Error::new_spanned(expr, "write \"retry\", \"permanent\" or \"ignore\"")),
    }
}

fn missed(expr: &Expr) -> Result<TokenStream> {
    match keyword(expr).as_deref() {
        Some("once") => Ok(quote!(__plumbing::Missed::Once)),
        Some("skip") => Ok(quote!(__plumbing::Missed::Skip)),
        _ => Err(Error::new_spanned(expr, "write \"once\" or \"skip\"")),
    }
}

fn failure_policy(expr: &Expr) -> Result<TokenStream> {
    match keyword(expr).map(|word| word.to_lowercase()).as_deref() {
        Some("fail") => Ok(quote!(__plumbing::FailurePolicy::Fail)),
        Some("ignore") => Ok(quote!(__plumbing::FailurePolicy::Ignore)),
        _ => Err(Error::new_spanned(expr, "write \"Fail\" or \"Ignore\"")),
    }
}

/// Parses the options `value`, `old` and `new`, which say what a handler's `field` must contain.
/// The result is code that builds the runtime's `Expect`.
fn expected(expr: &Expr) -> Result<TokenStream> {
    if let Expr::Array(list) = expr
        && !list.elems.is_empty()
    {
        let choices = list.elems.iter().map(expected).collect::<Result<Vec<_>>>()?;
        return Ok(quote!(__plumbing::Expect::AnyOf(::std::vec![#(#choices),*])));
    }
    match bare_word(expr).as_deref() {
        Some("present") => return Ok(quote!(__plumbing::Expect::Present)),
        Some("absent") => return Ok(quote!(__plumbing::Expect::Absent)),
        _ => {}
    }
    // To the parser, `-1` is the operator `-` and the literal `1`.
    let without_sign = match expr {
        Expr::Unary(negative) => &negative.expr,
        other => other,
    };
    match literal(without_sign) {
        // Without the `i64`, a literal would be an `i32`, and a larger number would not compile.
        Some(Lit::Int(_)) => {
            Ok(quote!(__plumbing::Expect::Equal(::core::convert::From::<i64>::from(#expr))))
        }
        Some(Lit::Str(_) | Lit::Float(_) | Lit::Bool(_)) => {
            Ok(quote!(__plumbing::Expect::Equal(::core::convert::From::from(#expr))))
        }
        _ => Err(Error::new_spanned(
            expr,
            "write a string, a number, `true`, `false`, `present`, `absent`, or a list of those",
        )),
    }
}

/// Parses `["CREATE", "DELETE"]` or `"CREATE, DELETE"`, in upper or lower case.
fn operations(expr: &Expr) -> Result<Vec<LitStr>> {
    let advice = "write some of [\"CREATE\", \"UPDATE\", \"DELETE\", \"CONNECT\"]";
    let mut operations = Vec::new();
    for item in items(expr) {
        let Some(text) = string_literal(item) else { return Err(Error::new_spanned(item, advice)) };
        for operation in text.value().to_uppercase().split(',').map(str::trim) {
            if !OPERATIONS.contains(&operation) {
                return Err(Error::new_spanned(item, advice));
            }
            operations.push(LitStr::new(operation, text.span()));
        }
    }
    if operations.is_empty() {
        return Err(Error::new_spanned(expr, advice));
    }
    Ok(operations)
}

/// Parses `"spec.size"` or `["spec.size", "spec.tier"]`.
fn paths(spec: &OptionSpec, expr: &Expr) -> Result<Vec<LitStr>> {
    let mut paths = Vec::new();
    for item in items(expr) {
        let Some(text) = string_literal(item) else { return Err(wrong_form(spec, expr)) };
        let path: FieldPath = text.value().parse().map_err(|why| Error::new(text.span(), why))?;
        if path.is_bookkeeping() {
            let message = "the operator's own writes change this field; name the one that you \
                           care about, like \"spec\"";
            return Err(Error::new(text.span(), message));
        }
        paths.push(text.clone());
    }
    if paths.is_empty() && spec.kind == ValueKind::NonEmptyPaths {
        return Err(wrong_form(spec, expr));
    }
    Ok(paths)
}

/// Parses the parentheses after `watches`.
fn parse_watch(name: &Ident, input: ParseStream) -> Result<Value> {
    let advice = "write `watches(Secret)` or `watches(Secret, map = users_of)`";
    if !input.peek(syn::token::Paren) {
        return Err(Error::new(name.span(), advice));
    }
    let arguments;
    syn::parenthesized!(arguments in input);
    parse_watch_arguments(&arguments).map_err(|error| Error::new(error.span(), advice))
}

/// Parses `Secret` or `Secret, map = users_of`.
fn parse_watch_arguments(input: ParseStream) -> Result<Value> {
    let related = input.parse()?;
    input.parse::<Option<Token![,]>>()?;
    if input.is_empty() {
        return Ok(Value::Watch { related, map: None });
    }
    let key: Ident = input.parse()?;
    if key != "map" {
        return Err(Error::new(key.span(), "expected `map`"));
    }
    input.parse::<Token![=]>()?;
    let map = input.parse()?;
    input.parse::<Option<Token![,]>>()?;
    Ok(Value::Watch { related, map: Some(map) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_error_for_a_long_id_names_the_limit() {
        assert_eq!(check_id(&"a".repeat(100)), Ok(()));
        let why = check_id(&"a".repeat(101)).unwrap_err();
        assert_eq!(why, "an id has at most 100 bytes, and this has 101");
    }
}
