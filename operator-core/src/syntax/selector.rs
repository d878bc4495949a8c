//! Kubernetes' label selectors, such as `app=db,tier in (a,b),!skip`. The option `annotations` uses
//! the same syntax.
//!
//! Handlers with different selectors share one watch, so the operator must also match objects
//! itself. It matches as the API server does, and prints a selector in a form that the API server
//! accepts.

use std::{fmt, str::FromStr};

use serde_json::{Value, json};

pub use super::names::{is_dns_label, is_subdomain};
use super::{
    names::{is_label_key, is_label_value},
    terms::{BadTerm, parse_terms},
};

/// Requirements that an object must all meet. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<Requirement>);

/// One term of a selector, such as `tier in (a,b)`.
#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    test: Test,
}

/// What a requirement asks of the value under its key.
#[derive(Clone, Debug, PartialEq)]
enum Test {
    /// `key`
    Present,
    /// `!key`
    Absent,
    /// `key=a` or `key in (a,b)`
    In(Vec<String>),
    /// `key!=a` or `key notin (a,b)`. An object without the key passes.
    NotIn(Vec<String>),
    /// `key>1`
    Above(i64),
    /// `key<1`
    Below(i64),
}

/// Why a text is not a selector.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{term}` {problem}; write a selector like \"app=db,tier in (a,b),!skip\"")]
pub struct SelectorError {
    term: String,
    problem: &'static str,
}

impl Selector {
    /// Parses a selector for labels, and refuses a value that no label can have. [`FromStr`] takes
    /// any value, as a selector for annotations must.
    pub fn for_labels(text: &str) -> Result<Self, SelectorError> {
        let selector: Self = text.parse()?;
        for requirement in &selector.0 {
            let values = match &requirement.test {
                Test::In(values) | Test::NotIn(values) => values.clone(),
                Test::Above(bound) | Test::Below(bound) => vec![bound.to_string()],
                Test::Present | Test::Absent => continue,
            };
            if let Some(invalid) = values.iter().find(|value| !is_label_value(value)) {
                let problem = "is not a valid label value";
                return Err(SelectorError { term: invalid.clone(), problem });
            }
        }
        Ok(selector)
    }

    /// Whether there is no requirement.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an object meets every requirement. `lookup` returns the value of the object's label
    /// or annotation with a given key.
    pub fn matches<'a>(&self, lookup: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|requirement| requirement.test.passes(lookup(&requirement.key)))
    }

    /// The selector as a `LabelSelector`. That type cannot compare numbers, so for `>` and `<` it
    /// only asks that the key exists.
    pub fn to_json(&self) -> Value {
        if self.is_empty() {
            return json!({});
        }
        let expressions: Vec<_> = self.0.iter().map(Requirement::to_json).collect();
        json!({"matchExpressions": expressions})
    }

    /// The requirements that all `selectors` share. The result matches every object that any of
    /// `selectors` matches, so one watch with the result can serve them all.
    pub fn common<'a>(selectors: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut selectors = selectors.into_iter();
        let Some(mut common) = selectors.next().cloned() else { return Self::default() };
        for selector in selectors {
            common.0.retain(|requirement| selector.0.contains(requirement));
        }
        common
    }
}

impl Requirement {
    /// The requirement as a `LabelSelectorRequirement`.
    fn to_json(&self) -> Value {
        let key = &self.key;
        match &self.test {
            Test::Present | Test::Above(_) | Test::Below(_) => {
                json!({"key": key, "operator": "Exists"})
            }
            Test::Absent => json!({"key": key, "operator": "DoesNotExist"}),
            Test::In(values) => json!({"key": key, "operator": "In", "values": values}),
            Test::NotIn(values) => json!({"key": key, "operator": "NotIn", "values": values}),
        }
    }
}

impl Test {
    /// Whether the object's `value` for the key passes the test. `None` means that the object lacks
    /// the key.
    fn passes(&self, value: Option<&str>) -> bool {
        let Some(value) = value else { return matches!(self, Self::Absent | Self::NotIn(_)) };
        match self {
            Self::Present => true,
            Self::Absent => false,
            Self::In(values) => values.iter().any(|listed| listed == value),
            Self::NotIn(values) => values.iter().all(|listed| listed != value),
            Self::Above(bound) => value.parse::<i64>().is_ok_and(|number| number > *bound),
            Self::Below(bound) => value.parse::<i64>().is_ok_and(|number| number < *bound),
        }
    }
}

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        match parse_terms(text, split_terms, parse_requirement) {
            Ok(requirements) => Ok(Self(requirements)),
            Err(BadTerm { term, problem }) => Err(SelectorError { term, problem }),
        }
    }
}

/// Splits a selector at each comma that is outside the parentheses of a set.
fn split_terms(text: &str) -> Vec<&str> {
    let mut terms = Vec::new();
    let mut start = 0;
    let mut in_parentheses = false;
    for (position, character) in text.char_indices() {
        match character {
            // In `note=a(b`, the parenthesis is part of an annotation's value and opens no set.
            '(' => in_parentheses = !text[start..position].contains('='),
            ')' => in_parentheses = false,
            ',' if !in_parentheses => {
                terms.push(&text[start..position]);
                start = position + 1;
            }
            _ => {}
        }
    }
    terms.push(&text[start..]);
    terms
}

/// Parses one term, or says what is wrong with the term.
fn parse_requirement(term: &str) -> Result<Requirement, &'static str> {
    let (key, test) = match term.strip_prefix('!') {
        Some(key) => (key.trim(), Test::Absent),
        None => {
            let end_of_key = term.find([' ', '=', '!', '<', '>', '(']).unwrap_or(term.len());
            let (key, rest) = term.split_at(end_of_key);
            (key, parse_test(rest.trim())?)
        }
    };
    if !is_label_key(key) {
        return Err("does not start with a valid key");
    }
    Ok(Requirement { key: key.into(), test })
}

/// Parses what follows the key: an operator and its operand, or nothing.
fn parse_test(text: &str) -> Result<Test, &'static str> {
    if text.is_empty() {
        Ok(Test::Present)
    } else if let Some(operand) = text.strip_prefix("==").or(text.strip_prefix('=')) {
        Ok(Test::In(vec![parse_value(operand)?]))
    } else if let Some(operand) = text.strip_prefix("!=") {
        Ok(Test::NotIn(vec![parse_value(operand)?]))
    } else if let Some(operand) = text.strip_prefix("in") {
        Ok(Test::In(parse_set(operand)?))
    } else if let Some(operand) = text.strip_prefix("notin") {
        Ok(Test::NotIn(parse_set(operand)?))
    } else if let Some(operand) = text.strip_prefix('>') {
        Ok(Test::Above(parse_number(operand)?))
    } else if let Some(operand) = text.strip_prefix('<') {
        Ok(Test::Below(parse_number(operand)?))
    } else {
        Err("has no operator (=, !=, in, notin)")
    }
}

fn parse_value(text: &str) -> Result<String, &'static str> {
    let value = text.trim();
    if value.starts_with('=') {
        return Err("has too many `=`");
    }
    Ok(value.to_owned())
}

/// Parses `(a, b)`.
fn parse_set(text: &str) -> Result<Vec<String>, &'static str> {
    let inner = text.trim().strip_prefix('(').and_then(|rest| rest.strip_suffix(')'));
    let Some(inner) = inner else { return Err("needs its values in parentheses") };
    Ok(inner.split(',').map(|value| value.trim().to_owned()).collect())
}

fn parse_number(text: &str) -> Result<i64, &'static str> {
    text.trim().parse().map_err(|_| "needs a whole number")
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms: Vec<_> = self.0.iter().map(Requirement::to_string).collect();
        out.write_str(&terms.join(","))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.test {
            Test::Present => write!(out, "{key}"),
            Test::Absent => write!(out, "!{key}"),
            Test::In(values) if values.len() == 1 => write!(out, "{key}={}", values[0]),
            Test::NotIn(values) if values.len() == 1 => write!(out, "{key}!={}", values[0]),
            Test::In(values) => write!(out, "{key} in ({})", values.join(",")),
            Test::NotIn(values) => write!(out, "{key} notin ({})", values.join(",")),
            Test::Above(bound) => write!(out, "{key}>{bound}"),
            Test::Below(bound) => write!(out, "{key}<{bound}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn every_operator_matches_as_kubernetes_does() {
        let labels = BTreeMap::from([("app", "db"), ("tier", "a"), ("n", "5"), ("x.io/empty", "")]);
        for (text, expected) in [
            ("", true),
            ("app=db,tier in (a, b),!skip", true),
            ("app == db", true),
            ("app!=db", false),
            ("missing!=db", true),
            ("missing notin (a)", true),
            ("tier notin (a,b)", false),
            ("x.io/empty=", true),
            ("missing", false),
            ("n>4,n<6", true),
            ("app>4", false),
        ] {
            let selector = Selector::for_labels(text).unwrap();
            assert_eq!(selector.matches(|key| labels.get(key).copied()), expected, "{text}");
            assert_eq!(Selector::for_labels(&selector.to_string()).unwrap(), selector);
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in [
            "a,", "=b", "a in b", "a in (b", "a b", "a===b", "app: db", "a=b c", "A.io/x", "!a=b",
            "a>x", "a>-1",
        ] {
            assert!(Selector::for_labels(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_parenthesis_in_a_value_hides_no_comma() {
        assert_eq!(split_terms("note=a(b,tier in (x,y)"), ["note=a(b", "tier in (x,y)"]);
    }

    #[test]
    fn the_common_selector_keeps_only_shared_requirements() {
        let one: Selector = "app=db,tier=a".parse().unwrap();
        let two: Selector = "!skip,app=db".parse().unwrap();
        assert_eq!(Selector::common([&one, &two]).to_string(), "app=db");
        assert!(Selector::common([&one, &Selector::default()]).is_empty());
    }
}
