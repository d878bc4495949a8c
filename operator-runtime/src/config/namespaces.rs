//! The operator's *scope*: the namespaces that it works in.
//!
//! The user asks for a scope with names, patterns such as `team-*`, and a label selector. Names
//! alone fix the scope. With a pattern or a selector, the scope changes as namespaces come and go.

use std::{collections::BTreeSet, fmt};

use operator_core::{
    json::digest::DigestKey,
    object::Object,
    syntax::selector::{Selector, is_dns_label},
};
use wildmatch::WildMatch;

use crate::Error;

const WILDCARDS: [char; 2] = ['*', '?'];
/// The most bytes of a scope's text in a Lease. A Lease is written every few seconds, so a longer
/// text is replaced by its digest.
const LONGEST_IN_A_LEASE: usize = 512;

/// The scope as the user asked for it. A namespace must match both `names` and `selector`.
#[derive(Clone, Default)]
pub(crate) struct NamespaceFilter {
    /// Names, and patterns with `*` and `?`. If there is none, every name matches.
    pub(crate) names: Vec<String>,
    /// A label selector. If it is empty, every namespace matches.
    pub(crate) selector: String,
}

/// The scope at one moment.
#[derive(Clone, PartialEq)]
pub(crate) enum Namespaces {
    All,
    Only(BTreeSet<String>),
}

impl NamespaceFilter {
    /// What [`Self::for_lease`] returns for all namespaces.
    pub(crate) const ALL_IN_A_LEASE: &str = "--all-namespaces";

    /// The filter for exactly one namespace. A pattern is refused.
    pub(crate) fn only(name: &str) -> Result<Self, Error> {
        if !is_dns_label(name) {
            return Err(Error::Setup(format!(
                "{name:?} is not a namespace's name; give one name in full"
            )));
        }
        Ok(Self { names: vec![name.into()], selector: String::new() })
    }

    /// Refuses a malformed name or selector. It also sorts the names, removes repeated names, and
    /// rewrites the selector in its standard form.
    pub(super) fn check_and_normalize(&mut self) -> Result<(), Error> {
        self.names.sort();
        self.names.dedup();
        if let Some(wrong) = self.names.iter().find(|name| !is_name_or_pattern(name)) {
            return Err(Error::Setup(format!(
                "{wrong:?} is not a namespace's name; give a name or a pattern like 'team-*', in \
                 lower case, or none for all"
            )));
        }
        let selector = Selector::for_labels(&self.selector)
            .map_err(|why| Error::Setup(format!("--namespace-selector: {why}")))?;
        self.selector = selector.to_string();
        // The selector also becomes the webhooks' `namespaceSelector`, which has no `<` or `>`.
        if self.selector.contains(['<', '>']) {
            return Err(Error::setup(
                "--namespace-selector cannot have `<` or `>`, which webhooks lack; use `in`",
            ));
        }
        Ok(())
    }

    /// The flags that give this scope, or their digest if they are long. Replicas store this text
    /// in their Leases and compare it with other releases' text, so its format must not change.
    pub(crate) fn for_lease(&self) -> String {
        let mut flags = Vec::new();
        if !self.names.is_empty() {
            flags.push(format!("--namespace={}", self.names.join(",")));
        }
        if !self.selector.is_empty() {
            flags.push(format!("--namespace-selector={}", self.selector));
        }
        let flags = flags.join(" ");
        if flags.is_empty() {
            Self::ALL_IN_A_LEASE.into()
        } else if flags.len() <= LONGEST_IN_A_LEASE {
            flags
        } else {
            // The flags go in as the salt, so there is no value to digest.
            let digest = DigestKey::default().salted(&flags).of(None).to_hex();
            format!("a long list of namespaces ({digest})")
        }
    }

    /// The reverse of [`Self::for_lease`]. `None` for the digest of a long list.
    pub(crate) fn from_lease(scope: &str) -> Option<Self> {
        if scope == Self::ALL_IN_A_LEASE {
            return Some(Self::default());
        }
        let (names, selector) = scope.split_once("--namespace-selector=").unwrap_or((scope, ""));
        let names = match names.trim_end() {
            "" => Vec::new(),
            flag => flag.strip_prefix("--namespace=")?.split(',').map(str::to_owned).collect(),
        };
        Some(Self { names, selector: selector.into() })
    }

    /// Whether the namespace `name` is in the scope. `object` is that Namespace, whose labels the
    /// selector needs. If it is `None`, the selector is taken to match.
    pub(crate) fn may_cover(&self, name: &str, object: Option<&Object>) -> bool {
        let is_named = self.names.is_empty()
            || self.names.iter().any(|pattern| WildMatch::new(pattern).matches(name));
        match (Selector::for_labels(&self.selector), object) {
            (Ok(selector), Some(object)) => is_named && selector.matches(|key| object.label(key)),
            _ => is_named,
        }
    }

    pub(crate) fn has_patterns(&self) -> bool {
        self.names.iter().any(|name| name.contains(WILDCARDS))
    }

    /// The scope, or `None` if the scope depends on which namespaces the cluster has.
    pub(crate) fn fixed(&self) -> Option<Namespaces> {
        if self.has_patterns() || !self.selector.is_empty() {
            None
        } else if self.names.is_empty() {
            Some(Namespaces::All)
        } else {
            Some(Namespaces::Only(self.names.iter().cloned().collect()))
        }
    }

    /// The scope, given the names of the cluster's namespaces that match the selector.
    pub(crate) fn among(&self, selected: impl IntoIterator<Item = String>) -> Namespaces {
        let mut names: BTreeSet<_> = selected.into_iter().collect();
        if !self.names.is_empty() {
            let patterns: Vec<_> = self.names.iter().map(|name| WildMatch::new(name)).collect();
            names.retain(|name| patterns.iter().any(|pattern| pattern.matches(name)));
        }
        Namespaces::Only(names)
    }
}

/// Whether `text` would be a namespace's name if each wildcard were a letter.
fn is_name_or_pattern(text: &str) -> bool {
    is_dns_label(&text.replace(WILDCARDS, "a"))
}

impl fmt::Display for NamespaceFilter {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = if self.names.is_empty() { "all".into() } else { self.names.join(", ") };
        if self.selector.is_empty() {
            out.write_str(&names)
        } else {
            write!(out, "{names} with {}", self.selector)
        }
    }
}

impl Namespaces {
    /// Whether an object in `namespace` is in the scope. A cluster-scoped object, whose namespace
    /// is `None`, is in every scope.
    pub(crate) fn contains(&self, namespace: Option<&str>) -> bool {
        match (self, namespace) {
            (Self::Only(names), Some(namespace)) => names.contains(namespace),
            (Self::All, _) | (_, None) => true,
        }
    }

    /// How many namespaces the scope has, or `None` if it has all of them.
    pub(crate) fn len(&self) -> Option<usize> {
        match self {
            Self::All => None,
            Self::Only(names) => Some(names.len()),
        }
    }

    /// The namespace of each list request that a resource needs. `namespaced` says whether the
    /// resource is namespaced. The entry `None` stands for one request across the whole cluster.
    pub(crate) fn to_list(&self, namespaced: bool) -> Vec<Option<&str>> {
        match self {
            Self::Only(names) if namespaced => {
                names.iter().map(|name| Some(name.as_str())).collect()
            }
            _ => vec![None],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_scope_in_a_lease_is_read_back() {
        for names in [Vec::new(), vec!["a".to_owned(), "team-*".to_owned()]] {
            for selector in ["", "tier in (a,b),team=x"] {
                let filter = NamespaceFilter { names: names.clone(), selector: selector.into() };
                let read = NamespaceFilter::from_lease(&filter.for_lease()).unwrap();
                assert_eq!((read.names, read.selector), (filter.names, filter.selector));
            }
        }
        assert!(NamespaceFilter::from_lease("a long list of namespaces (00)").is_none());
    }
}
