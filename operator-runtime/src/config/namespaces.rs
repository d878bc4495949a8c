//! The namespaces that an operator works in: its scope.

use std::{collections::BTreeSet, fmt};

use operator_core::syntax::selector::{Selector, is_dns_label};
use wildmatch::WildMatch;

use crate::Error;

/// The scope as it was asked for. A namespace must match both parts.
#[derive(Clone, Default)]
pub(crate) struct NamespaceFilter {
    /// Names, and patterns with `*` and `?`. Empty for all.
    pub(crate) names: Vec<String>,
    /// A label selector.
    pub(crate) selector: String,
}

/// The scope at one moment.
#[derive(Clone, PartialEq)]
pub(crate) enum Namespaces {
    All,
    Only(BTreeSet<String>),
}

impl NamespaceFilter {
    pub(crate) fn only(name: &str) -> Result<Self, Error> {
        if !is_dns_label(name) {
            return Err(Error::Setup(format!(
                "{name:?} is not a namespace's name; give one name in full"
            )));
        }
        Ok(Self { names: vec![name.into()], selector: String::new() })
    }

    /// Also removes repeated names.
    pub(super) fn check(&mut self) -> Result<(), Error> {
        self.names.sort();
        self.names.dedup();
        if let Some(wrong) =
            self.names.iter().find(|name| !is_dns_label(&name.replace(['*', '?'], "a")))
        {
            return Err(Error::Setup(format!(
                "{wrong:?} is not a namespace's name; give a name or a pattern like 'team-*', in \
                 lower case, or none for all"
            )));
        }
        let selector = Selector::for_labels(&self.selector);
        self.selector = selector
            .map_err(|why| Error::Setup(format!("--namespace-selector: {why}")))?
            .to_string();
        if self.selector.contains(['<', '>']) {
            return Err(Error::setup(
                "--namespace-selector cannot have `<` or `>`, which webhooks lack; use `in`",
            ));
        }
        Ok(())
    }

    pub(crate) fn has_patterns(&self) -> bool {
        self.names.iter().any(|name| name.contains(['*', '?']))
    }

    /// The scope, unless it depends on the cluster's namespaces.
    pub(crate) fn fixed(&self) -> Option<Namespaces> {
        if self.has_patterns() || !self.selector.is_empty() {
            None
        } else if self.names.is_empty() {
            Some(Namespaces::All)
        } else {
            Some(Namespaces::Only(self.names.iter().cloned().collect()))
        }
    }

    /// The scope, given the names of the namespaces that match the selector.
    pub(crate) fn among(&self, selected: impl IntoIterator<Item = String>) -> Namespaces {
        let patterns: Vec<_> = self.names.iter().map(|pattern| WildMatch::new(pattern)).collect();
        let matches = |name: &String| {
            patterns.is_empty() || patterns.iter().any(|pattern| pattern.matches(name))
        };
        Namespaces::Only(selected.into_iter().filter(matches).collect())
    }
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
    /// What has no namespace is in every scope.
    pub(crate) fn contains(&self, namespace: Option<&str>) -> bool {
        match (self, namespace) {
            (Self::Only(names), Some(namespace)) => names.contains(namespace),
            _ => true,
        }
    }

    /// `None` for all.
    pub(crate) fn len(&self) -> Option<usize> {
        if let Self::Only(names) = self { Some(names.len()) } else { None }
    }

    /// The namespaces to list a resource in; `None` stands for all.
    pub(crate) fn to_list(&self, namespaced: bool) -> Vec<Option<&str>> {
        match self {
            Self::Only(names) if namespaced => names.iter().map(|name| Some(&**name)).collect(),
            _ => vec![None],
        }
    }
}
