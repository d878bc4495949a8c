//! Kubernetes' field selectors, such as `spec.nodeName=a,status.phase!=Failed`.

use std::{borrow::Cow, fmt, str::FromStr};

use serde_json::Value;

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldSelector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    field: String,
    value: String,
    is_equal: bool,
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

    /// Whether an object meets every requirement, as the server would judge. `part` gives its
    /// top-level members.
    pub fn matches<'a>(&self, part: impl Fn(&str) -> Option<&'a Value>) -> bool {
        self.0.iter().all(|it| (value_of(&it.field, &part) == it.value) == it.is_equal)
    }

    /// The requirements that all `selectors` share: what one of them matches, this matches too.
    pub fn common<'a>(selectors: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut selectors = selectors.into_iter();
        let mut common = selectors.next().cloned().unwrap_or_default();
        selectors
            .for_each(|selector| common.0.retain(|requirement| selector.0.contains(requirement)));
        common
    }
}

/// A field as the server spells it. A few of the built-in ones are not plain paths, or are never
/// empty.
fn value_of<'a>(field: &str, part: &impl Fn(&str) -> Option<&'a Value>) -> Cow<'a, str> {
    let text = |key| part(key).and_then(Value::as_str).unwrap_or_default();
    let (paths, absent): (&[&str], _) = match (text("apiVersion"), text("kind"), field) {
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
    let at = |path: &&str| {
        let mut keys = path.split('.');
        let root = part(keys.next()?)?;
        keys.try_fold(root, |value, key| value.get(key))
            .filter(|value| !value.is_null() && *value != "")
    };
    match paths.iter().find_map(at) {
        Some(Value::String(text)) => text.into(),
        Some(other) => other.to_string().into(),
        None => absent.into(),
    }
}

impl FromStr for FieldSelector {
    type Err = FieldSelectorError;

    fn from_str(text: &str) -> Result<Self, FieldSelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut is_escaped = false;
        let terms = text.split(|c| {
            let splits = c == ',' && !is_escaped;
            is_escaped = c == '\\' && !is_escaped;
            splits
        });
        terms.map(|term| requirement(term.trim())).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(term: &str) -> Result<Requirement, FieldSelectorError> {
    let refuse = |problem| FieldSelectorError { term: term.into(), problem };
    let (field, rest) = term.split_once('=').ok_or_else(|| refuse("has no operator (= or !=)"))?;
    let (field, is_equal, rest) = match field.strip_suffix('!') {
        Some(field) => (field.trim(), false, rest),
        None => (field.trim(), true, rest.strip_prefix('=').unwrap_or(rest)),
    };
    let is_key = |key: &str| {
        !key.is_empty() && key.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    if !field.split('.').all(is_key) {
        return Err(refuse("does not start with a field's path"));
    }
    let (mut value, mut rest) = (String::new(), rest.trim().chars());
    while let Some(c) = rest.next() {
        let plain = if c == '\\' {
            rest.next().filter(|c| SPECIAL.contains(c))
        } else {
            (c != '=').then_some(c)
        };
        value
            .push(plain.ok_or_else(|| {
                refuse("needs a `\\` before each `=`, `,` and `\\` in its value")
            })?);
    }
    Ok(Requirement { field: field.into(), value, is_equal })
}

/// The backslash comes first, so that escaping one after the other is right.
const SPECIAL: [char; 3] = ['\\', ',', '='];

impl fmt::Display for FieldSelector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|Requirement { field, value, is_equal }| {
            let value =
                SPECIAL.iter().fold(value.clone(), |value, c| value.replace(*c, &format!("\\{c}")));
            format!("{field}{}{value}", if *is_equal { "=" } else { "!=" })
        });
        out.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn fields_are_compared_as_text_and_a_missing_one_is_empty() {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "spec": {"nodeName": "a,=\\", "priority": 3}});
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
        let (mut rng, mut parsed) = (fastrand::Rng::with_seed(17), 0);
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
