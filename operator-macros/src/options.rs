//! Parses and checks an attribute's arguments.

use operator_core::syntax::{
    condition, field_selector::FieldSelector, nearest::likely, path::FieldPath, schedule, selector,
};
use proc_macro2::{Span, TokenStream};
use quote::{ToTokens, quote};
use syn::{
    Error, Expr, Ident, Lit, LitStr, Path, Result, Token, Type,
    ext::IdentExt,
    parse::{ParseStream, Parser},
    spanned::Spanned,
};

use crate::attribute::{Attribute, OPTIONS, OptionSpec, Shape};

/// A checked value.
pub(crate) enum Value {
    Text(LitStr),
    Texts(Vec<LitStr>),
    /// A plain Rust expression.
    Code(TokenStream),
    /// A variant of the runtime's enum of this name.
    Variant(&'static str, TokenStream),
    Function(Path),
    Watch(Box<Type>, Option<Path>),
}

pub(crate) struct Given {
    pub(crate) name: Ident,
    pub(crate) shape: Shape,
    pub(crate) value: Value,
}

#[derive(Default)]
pub(crate) struct Options {
    /// Group, version and plural.
    pub(crate) resource: Option<[Expr; 3]>,
    pub(crate) given: Vec<Given>,
}

const COORDINATES: [&str; 3] = ["group", "version", "plural"];
const NAME_A_RESOURCE: &str = "name a resource with three strings, like (\"velero.io\", \"v1\", \
                               \"backups\"), or with `group`, `version` and `plural`; the core \
                               group is \"\"";

impl Options {
    pub(crate) fn parse(attribute: Attribute, arguments: TokenStream) -> Result<Self> {
        let mut options = Self::default();
        let mut strings = Vec::new();
        let parser = |input: ParseStream| {
            while !input.is_empty() {
                if (input.peek(LitStr) || is_at_a_constant(input))
                    && options.given.is_empty()
                    && attribute.is_for_objects()
                {
                    strings.push(input.parse()?);
                } else {
                    options.add(attribute, input)?;
                }
                if !input.is_empty() {
                    input.parse::<Token![,]>()?;
                }
            }
            Ok(())
        };
        parser.parse2(arguments)?;
        options.take_resource(strings)?;
        options.check_together(attribute)?;
        Ok(options)
    }

    fn find(&self, name: &str) -> Option<&Given> {
        self.given.iter().find(|given| given.name == name)
    }

    fn add(&mut self, attribute: Attribute, input: ParseStream) -> Result<()> {
        let name = Ident::parse_any(input).map_err(|error| {
            Error::new(error.span(), "expected an option, like `id = \"name\"`")
        })?;
        let spec = spec_of(attribute, &name)?;
        if spec.shape != Shape::Watches && self.find(spec.name).is_some() {
            return Err(Error::new(name.span(), format!("`{name}` is given twice; keep one")));
        }
        let value = match spec.shape {
            Shape::Watches => watch(&name, input)?,
            Shape::Flag if !input.peek(Token![=]) => Value::Code(quote!(true)),
            _ => {
                let usage = |span| Error::new(span, format!("write `{name} = {}`", spec.example));
                input.parse::<Token![=]>().map_err(|_| usage(name.span()))?;
                let span = input.span();
                value(spec, &input.parse().map_err(|_| usage(span))?)?
            }
        };
        self.given.push(Given { name, shape: spec.shape, value });
        Ok(())
    }

    fn take_resource(&mut self, mut strings: Vec<Expr>) -> Result<()> {
        let positional = !strings.is_empty();
        for coordinate in COORDINATES {
            let given = self.given.extract_if(.., |given| given.name == coordinate).next();
            if let Some(Given { name, value: Value::Code(text), .. }) = given {
                if positional {
                    let message = "the strings before it name the resource already; keep one form";
                    return Err(Error::new(name.span(), message));
                }
                strings.push(syn::parse2(text)?);
            }
        }
        let Some(last) = strings.last().map(Spanned::span) else { return Ok(()) };
        let [group, version, plural]: [Expr; 3] =
            strings.try_into().map_err(|_| Error::new(last, NAME_A_RESOURCE))?;
        // A constant's value is not known here. A wrong one is reported as not served.
        let check = |given: &Expr, is_valid: fn(&str) -> bool, message: &str| match literal(given) {
            Some(Lit::Str(text)) if !is_valid(&text.value()) => {
                Err(Error::new(text.span(), message))
            }
            _ => Ok(()),
        };
        let message =
            "not an API group; write it without the version, like \"apps\" or \"velero.io\"";
        check(&group, |group| group.is_empty() || selector::is_subdomain(group), message)?;
        check(
            &version,
            selector::is_dns_label,
            "not an API version; write it without the group, like \"v1\"",
        )?;
        check(
            &plural,
            selector::is_dns_label,
            "not a resource's plural; write it in lower case, like \"backups\"",
        )?;
        self.resource = Some([group, version, plural]);
        Ok(())
    }

    fn check_together(&self, attribute: Attribute) -> Result<()> {
        let refuse = |given: &Given, message: &str| Err(Error::new(given.name.span(), message));
        let missing = |message: &str| Err(Error::new(Span::call_site(), message));
        if self.find("field").is_none() {
            if let Some(given) =
                ["value", "old", "new"].into_iter().find_map(|name| self.find(name))
            {
                let message =
                    format!("`{}` is about a field; add `field = \"status.phase\"`", given.name);
                return refuse(given, &message);
            }
            if attribute == Attribute::Field {
                return missing("name the field: `#[on::field(field = \"spec.size\")]`");
            }
        }
        let is_several =
            |field: &Given| matches!(&field.value, Value::Texts(paths) if paths.len() > 1);
        let is_recorded = matches!(attribute, Attribute::Update | Attribute::Field);
        if let Some(old) =
            self.find("old").filter(|_| is_recorded && self.find("field").is_some_and(is_several))
        {
            return refuse(old, "`old` is about one field; stack an attribute for each");
        }
        if let (Some(_), Some(new)) = (self.find("value"), self.find("new")) {
            return refuse(new, "`value` and `new` both say what the field holds now; keep one");
        }
        match (self.find("interval"), self.find("cron"), self.find("sharp")) {
            (None, None, _) if attribute == Attribute::Timer => {
                missing("say when it ticks: `interval = \"30s\"` or `cron = \"0 3 * * *\"`")
            }
            (Some(_), Some(cron), _) => {
                refuse(cron, "a timer has an `interval` or a `cron`; keep one")
            }
            (_, Some(_), Some(sharp)) => {
                refuse(sharp, "a `cron` timer is always sharp; remove this")
            }
            _ => Ok(()),
        }
    }
}

/// Whether a path like `GROUP` or `api::GROUP` comes next, with no value after it.
fn is_at_a_constant(input: ParseStream) -> bool {
    let ahead = input.fork();
    let last =
        ahead.parse::<Path>().ok().and_then(|path| Some(path.segments.last()?.ident.to_string()));
    last.is_some_and(|name| name == name.to_uppercase())
        && (ahead.is_empty() || ahead.peek(Token![,]))
}

fn spec_of(attribute: Attribute, name: &Ident) -> Result<&'static OptionSpec> {
    let own = || OPTIONS.iter().filter(|spec| spec.on.contains(&attribute)).map(|spec| spec.name);
    let message = match OPTIONS.iter().find(|spec| name == spec.name) {
        Some(spec) if spec.on.contains(&attribute) => return Ok(spec),
        Some(spec) => {
            let takers: Vec<_> = spec.on.iter().map(|attribute| attribute.name()).collect();
            format!(
                "`{}` has no `{name}`; remove it, or use one of: {}",
                attribute.name(),
                takers.join(", ")
            )
        }
        None => match likely(&name.to_string(), own()) {
            Some(meant) => format!("unknown option `{name}`; did you mean `{meant}`?"),
            None if name.to_string().starts_with(char::is_uppercase) => {
                format!(
                    "the resource is the first parameter's type; remove this and write `object: \
                     &{name}`"
                )
            }
            None => {
                let options = own().collect::<Vec<_>>().join(", ");
                format!("unknown option `{name}`; `{}` takes: {options}", attribute.name())
            }
        },
    };
    Err(Error::new(name.span(), message))
}

fn watch(name: &Ident, input: ParseStream) -> Result<Value> {
    let usage =
        |span| Error::new(span, "write `watches(Secret)` or `watches(Secret, map = users_of)`");
    if !input.peek(syn::token::Paren) {
        return Err(usage(name.span()));
    }
    let inner;
    syn::parenthesized!(inner in input);
    let parse = || {
        let kind = inner.parse()?;
        inner.parse::<Option<Token![,]>>()?;
        if inner.is_empty() {
            return Ok(Value::Watch(kind, None));
        }
        let key: Ident = inner.parse()?;
        if key != "map" {
            return Err(Error::new(key.span(), ""));
        }
        inner.parse::<Token![=]>()?;
        let map = inner.parse()?;
        inner.parse::<Option<Token![,]>>()?;
        Ok(Value::Watch(kind, Some(map)))
    };
    parse().map_err(|error: Error| usage(error.span()))
}

fn value(spec: &OptionSpec, expr: &Expr) -> Result<Value> {
    let usage = || Error::new_spanned(expr, format!("write `{} = {}`", spec.name, spec.example));
    let word = match expr {
        Expr::Path(path) => path.path.get_ident().map(Ident::to_string),
        _ => None,
    };
    let keyword =
        if let Some(Lit::Str(text)) = literal(expr) { Some(text.value()) } else { word.clone() };
    match (spec.shape, expr, literal(expr)) {
        (_, Expr::Group(group), _) => value(spec, &group.expr),
        (_, Expr::Path(_), _) | (_, _, Some(Lit::Str(_))) if COORDINATES.contains(&spec.name) => {
            Ok(Value::Code(expr.to_token_stream()))
        }
        (Shape::Predicate | Shape::Hook, Expr::Path(path), _) => {
            Ok(Value::Function(path.path.clone()))
        }
        (Shape::Flag, _, Some(Lit::Bool(flag))) => Ok(Value::Code(flag.to_token_stream())),
        (Shape::Count, _, Some(Lit::Int(count))) => {
            Ok(Value::Code(count.base10_parse::<u32>().map_err(|_| usage())?.to_token_stream()))
        }
        (Shape::PositiveCount, _, Some(Lit::Int(count))) => {
            let count = count.base10_parse::<std::num::NonZeroU32>().map_err(|_| usage())?;
            Ok(Value::Code(count.get().to_token_stream()))
        }
        (Shape::Errors, ..) => match keyword.as_deref() {
            Some("retry") => Ok(Value::Variant("Errors", quote!(Retry))),
            Some("permanent") => Ok(Value::Variant("Errors", quote!(Permanent))),
            Some("ignore") => Ok(Value::Variant("Errors", quote!(Ignore))),
            _ => Err(Error::new_spanned(expr, "write \"retry\", \"permanent\" or \"ignore\"")),
        },
        (Shape::Policy, ..) => match keyword.map(|text| text.to_lowercase()).as_deref() {
            Some("fail") => Ok(Value::Variant("FailurePolicy", quote!(Fail))),
            Some("ignore") => Ok(Value::Variant("FailurePolicy", quote!(Ignore))),
            _ => Err(Error::new_spanned(expr, "write \"Fail\" or \"Ignore\"")),
        },
        (Shape::Operations, ..) => operations(expr).map(Value::Texts),
        (Shape::Expected, ..) => Ok(Value::Variant("Expect", expected(expr)?)),
        (Shape::Paths | Shape::Field, Expr::Array(list), _)
            if spec.shape == Shape::Paths || !list.elems.is_empty() =>
        {
            let path = |item| match literal(item) {
                Some(Lit::Str(path)) => checked(spec.shape, path).map(|_| path.clone()),
                _ => Err(usage()),
            };
            list.elems.iter().map(path).collect::<Result<_>>().map(Value::Texts)
        }
        (
            Shape::Predicate | Shape::Hook | Shape::Flag | Shape::Count | Shape::PositiveCount,
            ..,
        ) => Err(usage()),
        (Shape::Text, _, Some(Lit::Str(text))) if text.value().is_empty() => Err(usage()),
        (shape, _, Some(Lit::Str(text))) => checked(shape, text),
        _ => Err(usage()),
    }
}

fn literal(expr: &Expr) -> Option<&Lit> {
    match expr {
        Expr::Lit(literal) => Some(&literal.lit),
        Expr::Group(group) => literal(&group.expr),
        _ => None,
    }
}

/// A list of strings, or one string with commas.
fn operations(expr: &Expr) -> Result<Vec<LitStr>> {
    let refuse = |at: &Expr| {
        Error::new_spanned(at, "write some of [\"CREATE\", \"UPDATE\", \"DELETE\", \"CONNECT\"]")
    };
    let items: Vec<_> =
        if let Expr::Array(list) = expr { list.elems.iter().collect() } else { vec![expr] };
    let mut operations: Vec<LitStr> = Vec::new();
    for item in items {
        let Some(Lit::Str(text)) = literal(item) else { return Err(refuse(item)) };
        for name in text.value().to_uppercase().split(',').map(str::trim) {
            if !["CREATE", "UPDATE", "DELETE", "CONNECT"].contains(&name) {
                return Err(refuse(item));
            }
            operations.push(LitStr::new(name, text.span()));
        }
    }
    if operations.is_empty() { Err(refuse(expr)) } else { Ok(operations) }
}

fn expected(expr: &Expr) -> Result<TokenStream> {
    if let Expr::Array(list) = expr
        && !list.elems.is_empty()
    {
        let all = list.elems.iter().map(expected).collect::<Result<Vec<_>>>()?;
        return Ok(quote!(AnyOf(::std::vec![#(__plumbing::Expect::#all),*])));
    }
    let word = if let Expr::Path(path) = expr {
        path.path.get_ident().map(Ident::to_string)
    } else {
        None
    };
    let unsigned = if let Expr::Unary(negated) = expr { &negated.expr } else { expr };
    match (word.as_deref(), literal(unsigned)) {
        (Some("present"), _) => Ok(quote!(Present)),
        (Some("absent"), _) => Ok(quote!(Absent)),
        (_, Some(Lit::Int(_))) => Ok(quote!(Equal(::core::convert::From::<i64>::from(#expr)))),
        (_, Some(Lit::Str(_) | Lit::Float(_) | Lit::Bool(_))) => {
            Ok(quote!(Equal(::core::convert::From::from(#expr))))
        }
        _ => Err(Error::new_spanned(
            expr,
            "write a string, a number, `true`, `false`, `present`, `absent`, or a list of those",
        )),
    }
}

/// Checks a string with the same parsers that the runtime reads it with.
fn checked(shape: Shape, literal: &LitStr) -> Result<Value> {
    let text = literal.value();
    let refuse = |why: &dyn std::fmt::Display| Error::new(literal.span(), why);
    let is_id_char = |c: char| c.is_alphanumeric() || "_-.".contains(c);
    match shape {
        Shape::Id if text.is_empty() || text.len() > 100 || !text.chars().all(is_id_char) => {
            return Err(refuse(
                &"an id is made of letters, digits, `_`, `-` and `.`, like \"provision\"",
            ));
        }
        Shape::Subresource if !selector::is_dns_label(&text) => {
            return Err(refuse(&"name one subresource, like \"status\" or \"scale\""));
        }
        Shape::Labels => drop(selector::Selector::for_labels(&text).map_err(|why| refuse(&why))?),
        Shape::Annotations => drop(text.parse::<selector::Selector>().map_err(|why| refuse(&why))?),
        Shape::Fields => drop(text.parse::<FieldSelector>().map_err(|why| refuse(&why))?),
        Shape::Field | Shape::Paths => {
            if text.parse::<FieldPath>().map_err(|why| refuse(&why))?.is_bookkeeping() {
                return Err(refuse(
                    &"the operator's own writes change this field; name the one that you care \
                      about, like \"spec\"",
                ));
            }
            return Ok(Value::Texts(vec![literal.clone()]));
        }
        Shape::ConditionType => condition::check_type(&text).map_err(|why| refuse(&why))?,
        Shape::Rate => _ = text.parse::<schedule::Rate>().map_err(|why| refuse(&why))?,
        Shape::Cron => _ = schedule::Cron::parse(&text).map_err(|why| refuse(&why))?,
        Shape::Duration | Shape::PositiveDuration => {
            let duration = schedule::duration(&text).map_err(|why| refuse(&why))?;
            let millis = u64::try_from(duration.as_millis()).unwrap_or(u64::MAX);
            if millis == 0 && shape == Shape::PositiveDuration {
                return Err(refuse(&"write a duration of at least \"1ms\""));
            }
            return Ok(Value::Code(quote!(::core::time::Duration::from_millis(#millis))));
        }
        _ => {}
    }
    Ok(Value::Text(literal.clone()))
}
