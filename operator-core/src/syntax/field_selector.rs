//! Kubernetes' field selectors, such as `spec.nodeName=a,status.phase!=Failed`.
//!
//! Handlers with different selectors share one watch, so the operator must also match objects
//! itself. It matches as the API server does: each field is compared as text, and a missing field
//! is the empty text.

use std::{borrow::Cow, fmt, str::FromStr};

use serde_json::Value;

use super::terms::{BadTerm, parse_terms};

/// The characters that need a backslash before them in a value.
const ESCAPED: [char; 3] = ['\\', ',', '='];

/// Requirements that an object must all meet. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldSelector(Vec<Requirement>);

/// One term of a selector, such as `status.phase!=Failed`.
#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    field: String,
    operator: Operator,
    /// The value without its backslashes.
    value: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operator {
    Equal,
    NotEqual,
}

/// Why a text is not a field selector.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("`{term}` {problem}; write a field selector like \"spec.nodeName=a,status.phase!=Failed\"")]
pub struct FieldSelectorError {
    term: String,
    problem: &'static str,
}

impl FieldSelector {
    /// Whether there is no requirement.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether an object meets every requirement. `part` returns a top-level member of the object,
    /// such as `spec`, so that the caller need not parse the whole object.
    pub fn matches<'a>(&self, part: impl Fn(&str) -> Option<&'a Value>) -> bool {
        self.0.iter().all(|requirement| {
            let actual = text_of_field(&requirement.field, &part);
            match requirement.operator {
                Operator::Equal => actual == requirement.value,
                Operator::NotEqual => actual != requirement.value,
            }
        })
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

/// The text that the API server compares for a field.
///
/// Most fields are a path into the object. A few fields of built-in kinds are read from another
/// path, or have a default such as `false` or `0`.
fn text_of_field<'a>(field: &str, part: &impl Fn(&str) -> Option<&'a Value>) -> Cow<'a, str> {
    let api_version = part("apiVersion").and_then(Value::as_str).unwrap_or_default();
    let kind = part("kind").and_then(Value::as_str).unwrap_or_default();
    // The first of `paths` that has a value is used, and `default` if none has.
    let (paths, default): (&[&str], &str) = match (api_version, kind, field) {
        ("v1", "Pod", "spec.host") => (&["spec.nodeName"], ""),
        ("v1", "Pod", "spec.serviceAccountName") => (&[field, "spec.serviceAccount"], ""),
        ("v1", "Pod", "spec.hostNetwork") | ("v1", "Node", "spec.unschedulable") => {
            (&[field], "false")
        }
        ("v1", "Event", "source") => (&["source.component", "reportingComponent"], ""),
        ("v1", "ReplicationController", "status.replicas")
        | ("apps/v1", "ReplicaSet", "status.replicas") => (&[field], "0"),
        ("batch/v1", "Job", "status.successful") => (&["status.succeeded"], "0"),
        _ => (&[field], ""),
    };
    match paths.iter().find_map(|path| value_at(path, part)) {
        Some(Value::String(text)) => text.into(),
        Some(other) => other.to_string().into(),
        None => default.into(),
    }
}

/// The value at a dotted path. Null and the empty string count as no value.
fn value_at<'a>(path: &str, part: &impl Fn(&str) -> Option<&'a Value>) -> Option<&'a Value> {
    let mut keys = path.split('.');
    let mut value = part(keys.next()?)?;
    for key in keys {
        value = value.get(key)?;
    }
    if value.is_null() || *value == "" { None } else { Some(value) }
}

impl FromStr for FieldSelector {
    type Err = FieldSelectorError;

    fn from_str(text: &str) -> Result<Self, FieldSelectorError> {
        match parse_terms(text, split_terms, parse_requirement) {
            Ok(requirements) => Ok(Self(requirements)),
            Err(BadTerm { term, problem }) => Err(FieldSelectorError { term, problem }),
        }
    }
}

/// Splits a selector at each comma that no backslash escapes.
fn split_terms(text: &str) -> Vec<&str> {
    let mut terms = Vec::new();
    let mut start = 0;
    let mut is_escaped = false;
    for (position, character) in text.char_indices() {
        if is_escaped {
            is_escaped = false;
        } else if character == '\\' {
            is_escaped = true;
        } else if character == ',' {
            terms.push(&text[start..position]);
            start = position + 1;
        }
    }
    terms.push(&text[start..]);
    terms
}

/// Parses `field=value`, `field==value` or `field!=value`, or says what is wrong with the term.
fn parse_requirement(term: &str) -> Result<Requirement, &'static str> {
    let Some((before, after)) = term.split_once('=') else {
        return Err("has no operator (= or !=)");
    };
    let (field, operator, value) = match before.strip_suffix('!') {
        Some(field) => (field, Operator::NotEqual, after),
        None => (before, Operator::Equal, after.strip_prefix('=').unwrap_or(after)),
    };
    let field = field.trim();
    if !field.split('.').all(is_key) {
        return Err("does not start with a field's path");
    }
    let Some(value) = unescape(value.trim()) else {
        return Err("needs a `\\` before each `=`, `,` and `\\` in its value");
    };
    Ok(Requirement { field: field.into(), operator, value })
}

fn is_key(key: &str) -> bool {
    !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')
}

/// Removes the backslashes. Returns `None` if an `=` has no backslash before it, or if a backslash
/// escapes an ordinary character.
fn unescape(text: &str) -> Option<String> {
    let mut value = String::new();
    let mut characters = text.chars();
    while let Some(character) = characters.next() {
        match character {
            '=' => return None,
            '\\' => {
                let escaped = characters.next()?;
                if !ESCAPED.contains(&escaped) {
                    return None;
                }
                value.push(escaped);
            }
            ordinary => value.push(ordinary),
        }
    }
    Some(value)
}

impl fmt::Display for FieldSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms: Vec<_> = self.0.iter().map(Requirement::to_string).collect();
        out.write_str(&terms.join(","))
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.operator {
            Operator::Equal => write!(out, "{}=", self.field)?,
            Operator::NotEqual => write!(out, "{}!=", self.field)?,
        }
        for character in self.value.chars() {
            if ESCAPED.contains(&character) {
                out.write_str("\\")?;
            }
            write!(out, "{character}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_are_compared_as_text_and_a_missing_one_is_empty() {
        let pod = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "spec": {"nodeName": "a,=\\", "priority": 3},
        });
        for (text, expected) in [
            ("", true),
            (r"spec.nodeName=a\,\=\\,spec.priority==3", true),
            ("spec.priority != 3", false),
            ("status.phase=", true),
            ("status.phase!=Failed", true),
            ("spec.hostNetwork=false", true),
            ("spec.host=", false),
        ] {
            assert_eq!(
                text.parse::<FieldSelector>().unwrap().matches(|key| pod.get(key)),
                expected,
                "{text}"
            );
        }
        for text in ["a", "=b", "a=b,", "a in (b)", "a=b=c", r"a=\b", "a..b=c", "!a"] {
            assert!(text.parse::<FieldSelector>().is_err(), "{text}");
        }
    }

    #[test]
    fn what_parses_is_written_so_that_it_parses_the_same() {
        let mut rng = fastrand::Rng::with_seed(17);
        let mut parsed = 0;
        for _ in 0..20_000 {
            let pieces = ["a", "a", "a=", "a!=", ".", ",", "=", "\\", "!", " ", "é"];
            let text: String =
                (0..rng.usize(..7)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            if let Ok(selector) = text.parse::<FieldSelector>() {
                assert_eq!(selector.to_string().parse(), Ok(selector), "{text}");
                parsed += 1;
            }
        }
        assert!(parsed > 4000, "{parsed}");
    }
}
