//! Parses an attribute's arguments, such as `labels = "app=db", retries = 5`, and checks them
//! against the table in `operator_core::syntax::option`.
//!
//! This file checks the options' names, and which options go together. `value` checks each value.
//! Every error points at the user's own token, and says what to write there.

use operator_core::syntax::{
    attribute::Attribute,
    nearest::nearest_if_close,
    option::{OPTIONS, OptionSpec, REQUIREMENTS, ValueKind},
};
use proc_macro2::{Span, TokenStream};
use syn::{
    Error, Expr, Ident, LitStr, Path, Result, Token,
    ext::IdentExt,
    parse::{ParseStream, Parser},
};

use crate::{resource::Resource, value::Value};

/// An option that the user gave.
pub(crate) struct Given {
    pub(crate) name: Ident,
    pub(crate) value: Value,
}

/// An attribute's checked arguments.
pub(crate) struct Options {
    /// The resource, if the attribute names it. Otherwise the type of the object names it.
    pub(crate) resource: Option<Resource>,
    /// The options, in the user's order.
    pub(crate) given: Vec<Given>,
}

impl Options {
    pub(crate) fn parse(attribute: Attribute, arguments: TokenStream) -> Result<Self> {
        let mut options = Self { resource: None, given: Vec::new() };
        let positional =
            Parser::parse2(|input: ParseStream| options.parse_list(attribute, input), arguments)?;
        options.resource = Resource::from_parts(options.resource_parts(positional)?)?;
        options.check_old_has_one_field(attribute)?;
        options.check_needs()?;
        options.check_requirements(attribute)?;
        options.check_exclusions()?;
        Ok(options)
    }

    fn find(&self, name: &str) -> Option<&Given> {
        self.given.iter().find(|given| given.name == name)
    }

    fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    /// Adds each option to `self`, and returns the positional arguments before the first option,
    /// as in `("velero.io", "v1", "backups", retries = 5)`.
    fn parse_list(&mut self, attribute: Attribute, input: ParseStream) -> Result<Vec<Expr>> {
        let mut positional = Vec::new();
        while !input.is_empty() {
            let allows_positional = attribute.is_for_objects() && self.given.is_empty();
            if allows_positional && (input.peek(LitStr) || is_at_a_constant(input)) {
                positional.push(input.parse()?);
            } else {
                self.parse_option(attribute, input)?;
            }
            if !input.is_empty() {
                input.parse::<Token![,]>()?;
            }
        }
        Ok(positional)
    }

    fn parse_option(&mut self, attribute: Attribute, input: ParseStream) -> Result<()> {
        let name = Ident::parse_any(input).map_err(|error| {
            Error::new(error.span(), "expected an option, like `id = \"name\"`")
        })?;
        let spec = look_up(attribute, &name)?;
        if self.has(spec.name) && spec.kind != ValueKind::Watches {
            return Err(Error::new(name.span(), format!("`{name}` is given twice; keep one")));
        }
        let value = Value::parse(spec, &name, input)?;
        self.given.push(Given { name, value });
        Ok(())
    }

    /// The arguments that name the resource: either the positional arguments, or the values of
    /// `group`, `version` and `plural` in that order.
    fn resource_parts(&self, positional: Vec<Expr>) -> Result<Vec<Expr>> {
        let mut named = Vec::new();
        for option in ["group", "version", "plural"] {
            let Some(Given { name, value: Value::ResourcePart(part) }) = self.find(option) else {
                continue;
            };
            if !positional.is_empty() {
                let message = "the strings before it name the resource already; keep one form";
                return Err(Error::new(name.span(), message));
            }
            named.push(Expr::clone(part));
        }
        Ok(if named.is_empty() { positional } else { named })
    }

    /// Refuses `old` on an `on::update` or `on::field` whose `field` lists several paths. The table
    /// of options cannot express this rule, because the rule depends on an option's value.
    fn check_old_has_one_field(&self, attribute: Attribute) -> Result<()> {
        if matches!(attribute, Attribute::Update | Attribute::Field)
            && let Some(old) = self.find("old")
            && let Some(Given { value: Value::List(paths), .. }) = self.find("field")
            && paths.len() > 1
        {
            let message = "`old` is about one field; stack an attribute for each";
            return Err(Error::new(old.name.span(), message));
        }
        Ok(())
    }

    /// Refuses an option without the option that it needs, such as `value` without `field`.
    fn check_needs(&self) -> Result<()> {
        for spec in OPTIONS {
            if let Some(given) = self.find(spec.name)
                && let Some(need) = &spec.needs
                && !self.has(need.option)
            {
                let message = format!("`{}` {}", spec.name, need.advice);
                return Err(Error::new(given.name.span(), message));
            }
        }
        Ok(())
    }

    /// Refuses an attribute without an option that it requires, such as a timer with no schedule.
    fn check_requirements(&self, attribute: Attribute) -> Result<()> {
        for requirement in REQUIREMENTS {
            let is_met = requirement.one_of.iter().any(|name| self.has(name));
            if requirement.attribute == attribute && !is_met {
                return Err(Error::new(Span::call_site(), requirement.advice));
            }
        }
        Ok(())
    }

    /// Refuses two options that contradict each other, such as `interval` and `cron`.
    fn check_exclusions(&self) -> Result<()> {
        for spec in OPTIONS {
            if let Some(given) = self.find(spec.name)
                && let Some(exclusion) = &spec.excludes
                && self.has(exclusion.option)
            {
                let message = format!("{}; {}", exclusion.reason, exclusion.fix);
                return Err(Error::new(given.name.span(), message));
            }
        }
        Ok(())
    }
}

/// Whether the next argument is a constant such as `GROUP` or `api::GROUP`: a path that ends in an
/// upper-case name, with no value after it.
fn is_at_a_constant(input: ParseStream) -> bool {
    let ahead = input.fork();
    let Ok(path) = ahead.parse::<Path>() else { return false };
    let Some(last) = path.segments.last() else { return false };
    let name = last.ident.to_string();
    name == name.to_uppercase() && (ahead.is_empty() || ahead.peek(Token![,]))
}

/// The option's row in the table, or an error if `attribute` takes no such option.
fn look_up(attribute: Attribute, name: &Ident) -> Result<&'static OptionSpec> {
    let Some(spec) = OptionSpec::named(&name.to_string()) else {
        return Err(Error::new(name.span(), explain_unknown(attribute, &name.to_string())));
    };
    if !spec.is_taken_by(attribute) {
        let others: Vec<_> = spec.attributes.iter().map(Attribute::to_string).collect();
        let others = others.join(", ");
        let message = format!("`{attribute}` has no `{name}`; remove it, or use one of: {others}");
        return Err(Error::new(name.span(), message));
    }
    Ok(spec)
}

/// The message for a name that is not an option of any attribute.
fn explain_unknown(attribute: Attribute, name: &str) -> String {
    let taken = OPTIONS.iter().filter(|spec| spec.is_taken_by(attribute));
    let known: Vec<_> = taken.map(|spec| spec.name).collect();
    if let Some(meant) = nearest_if_close(name, known.iter().copied()) {
        format!("unknown option `{name}`; did you mean `{meant}`?")
    } else if name.starts_with(char::is_uppercase) {
        // The user wrote a type, as in `#[on::create(Widget)]`.
        format!(
            "the resource is the first parameter's type; remove this and write `object: &{name}`"
        )
    } else {
        format!("unknown option `{name}`; `{attribute}` takes: {}", known.join(", "))
    }
}
