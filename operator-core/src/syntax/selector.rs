//! Kubernetes selector syntax, for labels and for annotations.

use std::{fmt, str::FromStr};

use serde_json::json;

/// Requirements that must all hold. The empty selector matches everything.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector(Vec<Requirement>);

#[derive(Clone, Debug, PartialEq)]
struct Requirement {
    key: String,
    test: Test,
}

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Present,
    Absent,
    In(Vec<String>),
    NotIn(Vec<String>),
    Above(i64),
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
    /// Parses a selector for labels, whose values are restricted. [`FromStr`] takes any value.
    pub fn for_labels(text: &str) -> Result<Self, SelectorError> {
        let selector: Self = text.parse()?;
        for requirement in &selector.0 {
            if let Test::In(values) | Test::NotIn(values) = &requirement.test
                && let Some(value) =
                    values.iter().find(|value| !value.is_empty() && !is_name(value))
            {
                return Err(SelectorError {
                    term: value.clone(),
                    problem: "is not a valid label value",
                });
            }
        }
        Ok(selector)
    }

    /// Whether there is no requirement.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the map behind `lookup` meets every requirement.
    pub fn matches<'a>(&self, lookup: impl Fn(&str) -> Option<&'a str>) -> bool {
        self.0.iter().all(|Requirement { key, test }| {
            let value = lookup(key);
            let among =
                |values: &[String]| values.iter().any(|listed| Some(listed.as_str()) == value);
            let number = || value.and_then(|value| value.parse::<i64>().ok());
            match test {
                Test::Present => value.is_some(),
                Test::Absent => value.is_none(),
                Test::In(values) => among(values),
                Test::NotIn(values) => !among(values),
                Test::Above(bound) => number().is_some_and(|number| number > *bound),
                Test::Below(bound) => number().is_some_and(|number| number < *bound),
            }
        })
    }

    /// As a `LabelSelector`, which cannot compare numbers and so only asks for those keys.
    pub fn to_json(&self) -> serde_json::Value {
        let expressions = self.0.iter().map(|Requirement { key, test }| match test {
            Test::Present | Test::Above(_) | Test::Below(_) => {
                json!({"key": key, "operator": "Exists"})
            }
            Test::Absent => json!({"key": key, "operator": "DoesNotExist"}),
            Test::In(values) => json!({"key": key, "operator": "In", "values": values}),
            Test::NotIn(values) => json!({"key": key, "operator": "NotIn", "values": values}),
        });
        if self.is_empty() {
            json!({})
        } else {
            json!({"matchExpressions": expressions.collect::<Vec<_>>()})
        }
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

impl FromStr for Selector {
    type Err = SelectorError;

    fn from_str(text: &str) -> Result<Self, SelectorError> {
        if text.trim().is_empty() {
            return Ok(Self::default());
        }
        let mut in_set = false;
        let terms = text.split(|c| {
            in_set = (in_set || c == '(') && c != ')';
            c == ',' && !in_set
        });
        terms.map(|term| requirement(term.trim())).collect::<Result<_, _>>().map(Self)
    }
}

fn requirement(term: &str) -> Result<Requirement, SelectorError> {
    let refuse = |problem| SelectorError { term: term.into(), problem };
    let set = |text: &str| {
        let inner = text.trim().strip_prefix('(').and_then(|text| text.strip_suffix(')'));
        let inner = inner.ok_or_else(|| refuse("needs its values in parentheses"))?;
        Ok(inner.split(',').map(|value| value.trim().to_owned()).collect())
    };
    let one = |text: &str| match text.trim() {
        value if value.starts_with('=') => Err(refuse("has too many `=`")),
        value => Ok(vec![value.to_owned()]),
    };
    let number = |text: &str| text.trim().parse().map_err(|_| refuse("needs a whole number"));

    let (key, test) = if let Some(key) = term.strip_prefix('!') {
        (key.trim(), Test::Absent)
    } else {
        let (key, rest) =
            term.split_at(term.find([' ', '=', '!', '<', '>', '(']).unwrap_or(term.len()));
        let rest = rest.trim();
        let operator =
            ["==", "=", "!=", "in", "notin", ">", "<"].into_iter().find(|op| rest.starts_with(op));
        let operand = &rest[operator.map_or(0, str::len)..];
        let test = match operator {
            None if rest.is_empty() => Test::Present,
            None => return Err(refuse("has no operator (=, !=, in, notin)")),
            Some("==" | "=") => Test::In(one(operand)?),
            Some("!=") => Test::NotIn(one(operand)?),
            Some("in") => Test::In(set(operand)?),
            Some("notin") => Test::NotIn(set(operand)?),
            Some(">") => Test::Above(number(operand)?),
            Some(_) => Test::Below(number(operand)?),
        };
        (key, test)
    };
    if !is_key(key) {
        return Err(refuse("does not start with a valid key"));
    }
    Ok(Requirement { key: key.into(), test })
}

fn is_key(key: &str) -> bool {
    key.split_once('/').map_or(is_name(key), |(prefix, name)| is_subdomain(prefix) && is_name(name))
}

fn is_word(text: &str, inner: impl Fn(u8) -> bool) -> bool {
    let edge = |byte: Option<u8>| byte.is_some_and(|byte| byte.is_ascii_alphanumeric());
    text.len() <= 63
        && edge(text.bytes().next())
        && edge(text.bytes().last())
        && text.bytes().all(inner)
}

fn is_name(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
}

/// Whether `text` is a DNS label, as a namespace's name must be.
pub fn is_dns_label(text: &str) -> bool {
    is_word(text, |byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-')
}

/// Whether `text` is a DNS subdomain, as an API group or a key's prefix must be.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= 253 && text.split('.').all(is_dns_label)
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let terms = self.0.iter().map(|Requirement { key, test }| match test {
            Test::Present => key.clone(),
            Test::Absent => format!("!{key}"),
            Test::In(values) if values.len() == 1 => format!("{key}={}", values[0]),
            Test::NotIn(values) if values.len() == 1 => format!("{key}!={}", values[0]),
            Test::In(values) => format!("{key} in ({})", values.join(",")),
            Test::NotIn(values) => format!("{key} notin ({})", values.join(",")),
            Test::Above(bound) => format!("{key}>{bound}"),
            Test::Below(bound) => format!("{key}<{bound}"),
        });
        out.write_str(&terms.collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_operator_matches_as_kubernetes_does() {
        let labels = [("app", "db"), ("tier", "a"), ("n", "5"), ("x.io/empty", "")];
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
            let lookup =
                |key: &str| labels.iter().find(|(name, _)| *name == key).map(|(_, value)| *value);
            assert_eq!(selector.matches(lookup), expected, "{text}");
            assert_eq!(Selector::for_labels(&selector.to_string()).unwrap(), selector);
        }
    }

    #[test]
    fn malformed_selectors_are_refused() {
        for text in [
            "a,", "=b", "a in b", "a in (b", "a b", "a===b", "app: db", "a=b c", "A.io/x", "!a=b",
            "a>x",
        ] {
            assert!(Selector::for_labels(text).is_err(), "{text}");
        }
    }

    #[test]
    fn the_common_selector_keeps_only_shared_requirements() {
        let [one, two] =
            ["app=db,tier=a", "!skip,app=db"].map(|text| text.parse::<Selector>().unwrap());
        assert_eq!(Selector::common([&one, &two]).to_string(), "app=db");
        assert!(Selector::common([&one, &Selector::default()]).is_empty());
    }
}
