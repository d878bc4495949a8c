//! Checks a resource that an attribute names by group, version and plural, as in
//! `#[on::create("velero.io", "v1", "backups")]`. Users do that for a resource with no Rust type.

use operator_core::syntax::selector::{is_dns_label, is_subdomain};
use syn::{Error, Expr, Result, spanned::Spanned};

use crate::value::string_literal;

/// A resource that the attribute names. Each part is a string literal or a constant.
pub(crate) struct Resource {
    pub(crate) group: Expr,
    pub(crate) version: Expr,
    pub(crate) plural: Expr,
}

impl Resource {
    /// Checks the group, the version and the plural in `parts`. Returns `None` if `parts` is empty,
    /// which means that the attribute names no resource.
    pub(crate) fn from_parts(parts: Vec<Expr>) -> Result<Option<Self>> {
        let Some(last_span) = parts.last().map(Spanned::span) else { return Ok(None) };
        let Ok([group, version, plural]) = <[Expr; 3]>::try_from(parts) else {
            let message = "name a resource with three strings, like (\"velero.io\", \"v1\", \
                           \"backups\"), or with `group`, `version` and `plural`; the core group \
                           is \"\"";
            return Err(Error::new(last_span, message));
        };
        check_part(
            &group,
            is_api_group,
            "not an API group; write it without the version, like \"apps\" or \"velero.io\"",
        )?;
        check_part(
            &version,
            is_dns_label,
            "not an API version; write it without the group, like \"v1\"",
        )?;
        check_part(
            &plural,
            is_dns_label,
            "not a resource's plural; write it in lower case, like \"backups\"",
        )?;
        Ok(Some(Self { group, version, plural }))
    }
}

fn is_api_group(text: &str) -> bool {
    text.is_empty() || is_subdomain(text)
}

/// Checks a part that is a literal. A macro cannot see the value of a constant; if that value is
/// wrong, the running operator reports that the API server does not serve the resource.
fn check_part(part: &Expr, is_valid: fn(&str) -> bool, message: &str) -> Result<()> {
    match string_literal(part) {
        Some(text) if !is_valid(&text.value()) => Err(Error::new(text.span(), message)),
        _ => Ok(()),
    }
}
