//! Checks that a function can be a handler, and finds its parts.

use proc_macro2::{Span, TokenStream};
use quote::ToTokens;
use syn::{
    Error, FnArg, GenericArgument, Ident, ItemFn, PathArguments, Result, ReturnType, Type,
    Visibility, spanned::Spanned,
};

use crate::attribute::Attribute;

pub(crate) struct Signature {
    pub(crate) name: Ident,
    pub(crate) visibility: Visibility,
    /// The `K` of the first parameter.
    pub(crate) object: Option<Type>,
    /// A conversion may take its object by value, and need not be async.
    pub(crate) by_value: bool,
    pub(crate) is_async: bool,
    pub(crate) extractors: Vec<Type>,
    pub(crate) output: Option<Type>,
}

impl Signature {
    pub(crate) fn parse(attribute: Attribute, item: TokenStream) -> Result<Self> {
        let name = attribute.name();
        let ItemFn { sig, vis, .. } = syn::parse2(item).map_err(|_| {
            Error::new(Span::call_site(), format!("`#[{name}]` goes on an `async fn`"))
        })?;
        let converts = attribute == Attribute::Convert;
        if sig.asyncness.is_none() && !converts {
            return Err(Error::new(sig.fn_token.span, "a handler is async: write `async fn`"));
        }
        if let Some(parameter) = sig.generics.type_params().next() {
            let message =
                "a handler cannot be generic; call this function from one that names the type";
            return Err(Error::new_spanned(parameter, message));
        }
        let mut types = Vec::new();
        for input in &sig.inputs {
            let FnArg::Typed(typed) = input else {
                let message = "a handler is a free function; take `State<T>` instead of `self`";
                return Err(Error::new_spanned(input, message));
            };
            types.push(ungrouped(&typed.ty).clone());
        }
        let by_value =
            converts && types.first().is_some_and(|first| !matches!(first, Type::Reference(_)));
        let object = match (attribute.is_for_objects() || converts, types.is_empty()) {
            (false, _) => None,
            (true, false) if by_value => Some(types.remove(0)),
            (true, false) => Some(object_type(&types.remove(0))?),
            (true, true) => {
                let message = "the first parameter is the object, like `db: &Database`";
                return Err(Error::new(sig.paren_token.span.join(), message));
            }
        };
        types.iter().try_for_each(|extractor| check_extractor(attribute, extractor))?;
        let must_return =
            |what| Err(Error::new(sig.ident.span(), format!("`{name}` returns {what}")));
        let output = match (sig.output, attribute) {
            (ReturnType::Type(_, output), _) => Some(*output),
            (_, Attribute::Convert) => {
                return must_return("the other version, like `-> v1::Database`");
            }
            (_, Attribute::Index) => {
                return must_return("something, like `-> Option<(Key, Value)>`");
            }
            (_, Attribute::Login) => {
                return must_return("something, like `-> Result<Credentials>`");
            }
            _ => None,
        };
        let is_async = sig.asyncness.is_some();
        Ok(Self {
            name: sig.ident,
            visibility: vis,
            object,
            by_value,
            is_async,
            extractors: types,
            output,
        })
    }

    /// `false` if the return type is clearly not a status. A macro cannot resolve type aliases.
    pub(crate) fn returns_a_value(&self) -> bool {
        self.output.as_ref().is_some_and(is_a_value)
    }

    /// Where an error about the return type is shown.
    pub(crate) fn output_span(&self) -> Span {
        self.output.as_ref().map_or(self.name.span(), Spanned::span)
    }
}

/// Sees through the invisible group that `macro_rules!` puts around a type.
fn ungrouped(parameter: &Type) -> &Type {
    if let Type::Group(group) = parameter { ungrouped(&group.elem) } else { parameter }
}

fn is_a_value(output: &Type) -> bool {
    let last = match ungrouped(output) {
        Type::Tuple(tuple) => return !tuple.elems.is_empty(),
        Type::Path(named) => named.path.segments.last(),
        _ => None,
    };
    last.is_none_or(|last| match &last.arguments {
        PathArguments::AngleBracketed(generics) if last.ident == "Result" || last.ident == "Option" => {
            !matches!(generics.args.first(), Some(GenericArgument::Type(inner)) if !is_a_value(inner))
        }
        _ => last.ident != "Requeue",
    })
}

fn spelled(parameter: &Type) -> String {
    parameter.to_token_stream().to_string().replace(' ', "")
}

fn object_type(first: &Type) -> Result<Type> {
    let message = match first {
        Type::Reference(reference) if reference.mutability.is_none() => {
            return Ok((*reference.elem).clone());
        }
        Type::Reference(reference) => {
            let object = spelled(&reference.elem);
            format!("the object is read-only: write `&{object}`, and take `Edit` to change it")
        }
        _ => "the first parameter is a reference to the object, like `db: &Database`".into(),
    };
    Err(Error::new_spanned(first, message))
}

fn check_extractor(attribute: Attribute, extractor: &Type) -> Result<()> {
    let message = match extractor {
        Type::Reference(_) if !attribute.is_for_objects() && attribute != Attribute::Convert => {
            format!("`{}` runs for the process and gets no object; remove this", attribute.name())
        }
        Type::Reference(reference) => {
            format!("an extractor is taken by value: write `{}`", spelled(&reference.elem))
        }
        Type::ImplTrait(_) => "a handler cannot be generic; name the extractor's type".into(),
        _ => return Ok(()),
    };
    Err(Error::new_spanned(extractor, message))
}
