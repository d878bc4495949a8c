//! Checks that a function can be a handler, and finds its parts: the object, the extractors and the
//! return type. An *extractor* is a parameter after the object, such as `Events`, which the runtime
//! fills in.
//!
//! A macro sees only how types are spelled. So this file refuses the mistakes that show in the
//! spelling, such as `&mut Database`, and the trait bounds of the generated code refuse the rest.

use operator_core::syntax::attribute::Attribute;
use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::{
    Error, FnArg, GenericArgument, Ident, ItemFn, PathArguments, Result, ReturnType, Type,
    Visibility, spanned::Spanned,
};

/// The extractors that learn from their type parameter which resource they are for.
const EXTRACTORS_OF_A_RESOURCE: [&str; 4] = ["Cache", "Children", "Refs", "Wake"];

/// The parts of a handler's signature.
pub(crate) struct Signature {
    pub(crate) name: Ident,
    pub(crate) visibility: Visibility,
    /// Whether the function is an `async fn`. Only an `on::convert` handler may be a plain `fn`.
    pub(crate) is_async: bool,
    /// The first parameter, if the attribute takes an object.
    pub(crate) object: Option<ObjectParameter>,
    /// The types of the other parameters.
    pub(crate) extractors: Vec<Type>,
    /// The return type, if the function names one.
    pub(crate) output: Option<Type>,
}

/// The parameter that receives the object, such as `db: &Database`.
pub(crate) struct ObjectParameter {
    /// The type without its `&`.
    pub(crate) kind: Type,
    /// Whether the type has no `&`. Only an `on::convert` handler may take its object by value.
    pub(crate) is_by_value: bool,
}

impl Signature {
    pub(crate) fn parse(attribute: Attribute, item: TokenStream) -> Result<Self> {
        let ItemFn { sig: function, vis: visibility, .. } = syn::parse2(item).map_err(|_| {
            Error::new(Span::call_site(), format!("`#[{attribute}]` goes on an `async fn`"))
        })?;
        let is_async = function.asyncness.is_some();
        if !is_async && attribute != Attribute::Convert {
            return Err(Error::new(function.fn_token.span, "a handler is async: write `async fn`"));
        }
        if let Some(parameter) = function.generics.type_params().next() {
            let message =
                "a handler cannot be generic; call this function from one that names the type";
            return Err(Error::new_spanned(parameter, message));
        }

        let mut parameters = parameter_types(&function)?.into_iter();
        let mut object = None;
        if attribute.takes_an_object() {
            let Some(first) = parameters.next() else {
                let message = "the first parameter is the object, like `db: &Database`";
                return Err(Error::new(function.paren_token.span.join(), message));
            };
            object = Some(ObjectParameter::parse(attribute, first)?);
        }
        let extractors: Vec<_> = parameters.collect();
        for extractor in &extractors {
            check_extractor(attribute, extractor)?;
        }

        let output = output_type(attribute, &function)?;
        Ok(Self { name: function.ident, visibility, is_async, object, extractors, output })
    }

    /// Whether the handler may return a status, so that the operator needs RBAC to write one. A
    /// macro cannot resolve a type alias, so an alias counts as a status.
    pub(crate) fn returns_a_value(&self) -> bool {
        self.output.as_ref().is_some_and(may_be_a_status)
    }

    /// Where an error about the return type is shown.
    pub(crate) fn output_span(&self) -> Span {
        match &self.output {
            Some(output) => output.span(),
            None => self.name.span(),
        }
    }
}

impl ObjectParameter {
    fn parse(attribute: Attribute, parameter: Type) -> Result<Self> {
        match &parameter {
            Type::Reference(reference) if reference.mutability.is_some() => {
                let kind = spelling(&reference.elem);
                let message = format!(
                    "the object is read-only: write `&{kind}`, and take `Edit` to change it"
                );
                Err(Error::new_spanned(&parameter, message))
            }
            Type::Reference(reference) => {
                Ok(Self { kind: Type::clone(&reference.elem), is_by_value: false })
            }
            _ if attribute == Attribute::Convert => Ok(Self { kind: parameter, is_by_value: true }),
            _ => {
                let message =
                    "the first parameter is a reference to the object, like `db: &Database`";
                Err(Error::new_spanned(&parameter, message))
            }
        }
    }
}

fn parameter_types(function: &syn::Signature) -> Result<Vec<Type>> {
    let mut types = Vec::new();
    for input in &function.inputs {
        let FnArg::Typed(parameter) = input else {
            let message = "a handler is a free function; take `State<T>` instead of `self`";
            return Err(Error::new_spanned(input, message));
        };
        types.push(ungrouped(&parameter.ty).clone());
    }
    Ok(types)
}

fn check_extractor(attribute: Attribute, extractor: &Type) -> Result<()> {
    let message = match extractor {
        // A reference is most likely meant to be the object.
        Type::Reference(_) if !attribute.takes_an_object() => {
            format!("`{attribute}` runs for the process and gets no object; remove this")
        }
        Type::Reference(reference) => {
            format!("an extractor is taken by value: write `{}`", spelling(&reference.elem))
        }
        Type::ImplTrait(_) => "a handler cannot be generic; name the extractor's type".into(),
        Type::Path(named) if is_for_dynamic_objects(&named.path) => {
            "`DynamicObject` does not say which resource this is for; declare a type like \
             `resource!(Backup, \"velero.io/v1\", \"backups\", namespaced);` and use it here"
                .into()
        }
        _ => return Ok(()),
    };
    Err(Error::new_spanned(extractor, message))
}

/// Whether `extractor` is spelled like `Children<DynamicObject>`. The macro refuses that type
/// itself, because rustc would only report a mismatch of two associated types.
fn is_for_dynamic_objects(extractor: &syn::Path) -> bool {
    let Some(last) = extractor.segments.last() else { return false };
    if EXTRACTORS_OF_A_RESOURCE.iter().any(|name| last.ident == name)
        && let PathArguments::AngleBracketed(generics) = &last.arguments
        && let Some(GenericArgument::Type(Type::Path(kind))) = generics.args.first()
    {
        return kind.path.segments.last().is_some_and(|kind| kind.ident == "DynamicObject");
    }
    false
}

/// The return type, if the function names one. A conversion, an index or a login exists only to
/// return something, so for those a missing return type is an error.
fn output_type(attribute: Attribute, function: &syn::Signature) -> Result<Option<Type>> {
    if let ReturnType::Type(_, output) = &function.output {
        return Ok(Some(Type::clone(output)));
    }
    let required = match attribute {
        Attribute::Convert => "the other version, like `-> v1::Database`",
        Attribute::Index => "something, like `-> Option<(Key, Value)>`",
        Attribute::Login => "something, like `-> Result<Credentials>`",
        _ => return Ok(None),
    };
    Err(Error::new(function.ident.span(), format!("`{attribute}` returns {required}")))
}

/// Whether a value of this type may be written to the status. Any type may, except `()` and
/// `Requeue`, either alone or inside a `Result` or an `Option`.
fn may_be_a_status(output: &Type) -> bool {
    let path = match ungrouped(output) {
        Type::Tuple(tuple) => return !tuple.elems.is_empty(),
        Type::Path(named) => &named.path,
        _ => return true,
    };
    let Some(last) = path.segments.last() else { return true };
    if (last.ident == "Result" || last.ident == "Option")
        && let PathArguments::AngleBracketed(generics) = &last.arguments
        && let Some(GenericArgument::Type(inner)) = generics.args.first()
    {
        return may_be_a_status(inner);
    }
    last.ident != "Requeue"
}

/// Sees through the invisible group that `macro_rules!` puts around a type.
fn ungrouped(parameter: &Type) -> &Type {
    match parameter {
        Type::Group(group) => ungrouped(&group.elem),
        other => other,
    }
}

/// A type as an error message shows it: `State<Pool>`, where tokens print as `State < Pool >`.
fn spelling(parameter: &Type) -> String {
    parameter.to_token_stream().to_string().replace(' ', "")
}
