//! Decides what the API server's refusal of a dry run means for the command `plan`.
//!
//! There are three kinds of refusal. Most would happen to the real write too, so `plan` reports
//! them even if the handler ignores the error. Some, such as AlreadyExists, are answers that a
//! handler expects, and are not reported. And some happen only because the plan's earlier writes
//! were dry runs, as when a Pod is created in a Namespace that was never stored.

use super::Target;
use crate::failure::{Cause, Failure};

/// Whether a refusal is an answer that handlers expect: the object exists already, has changed, or
/// is gone. `creates` says whether the write would create the object. NotFound then means that the
/// namespace is missing, which is a real problem.
pub fn is_plain_answer(refusal: &Failure, creates: bool) -> bool {
    match refusal.cause() {
        Cause::AlreadyExists => true,
        // A stale `resourceVersion` is gone after a retry. But a conflict with another field
        // manager comes back however often the handler tries.
        Cause::Conflict => !refusal.is_owned_by_another,
        Cause::Gone => !creates,
        _ => false,
    }
}

/// Whether the server has refused a write because it lacks the object `needed`, such as a Pod's
/// Namespace or its ServiceAccount. Only the message names that object, in words such as
/// `namespaces "shop" not found` or `serviceaccount "web" not found`.
pub fn is_for_lack_of(refusal: &Failure, needed: &Target) -> bool {
    let Some(name) = &needed.name else { return false };
    if !matches!(refusal.cause(), Cause::Gone | Cause::Forbidden) {
        return false;
    }
    let Some((before, _)) = refusal.message().split_once(&format!(" {name:?} not found")) else {
        return false;
    };
    // The word before the name is a plural, a plural with its group, or a singular.
    let resource = before.rsplit(' ').next().unwrap_or(before);
    let noun = resource.split('.').next().unwrap_or(resource);
    needed.id.plural == noun || needed.id.plural.strip_suffix('s') == Some(noun)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_names_the_object_that_the_server_lacks() {
        let namespace = "/api/v1/namespaces/a";
        let account = "/api/v1/namespaces/shop/serviceaccounts/a";
        let no_account =
            r#"pods "p" is forbidden: error looking up shop/a: serviceaccount "a" not found"#;
        for (cause, message, path, expected) in [
            (Cause::Gone, r#"namespaces "a" not found"#, namespace, true),
            (Cause::Gone, r#"namespaces "b" not found"#, namespace, false),
            (Cause::Gone, r#"namespaces "a" not found"#, account, false),
            (Cause::Forbidden, no_account, account, true),
            (Cause::Invalid, no_account, account, false),
        ] {
            let needed = Target::parse(path).unwrap();
            assert_eq!(is_for_lack_of(&Failure::new(cause, message), &needed), expected, "{path}");
        }
    }
}
