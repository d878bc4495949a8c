//! Paths to fields, such as `spec.size` or `data["tls.crt"]`.
//!
//! A path is keys joined by dots. A key that itself contains a dot is quoted in brackets, except
//! for the key of a label or an annotation: in `metadata.labels.app.kubernetes.io/name`, all that
//! follows `labels.` is one key.
//!
//! The printed form of a path is stored on objects: the progress of an update handler is filed
//! under a key such as `resize/update/spec.size`. So that form must not change.

use std::{fmt, str::FromStr};

use serde_json::{Map, Value};

/// The keys of `metadata` that the API server changes as a side effect of a write.
pub(crate) const BOOKKEEPING: [&str; 3] = ["resourceVersion", "generation", "managedFields"];

/// A path through nested maps. A list is a single value: a path cannot enter a list.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FieldPath(Vec<String>);

/// Why a text is not a field path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PathError {
    /// A key is empty, or contains white space or a character of JSONPath such as `*`.
    #[error("`{0}` is not a field path; write keys joined by dots, like \"spec.size\"")]
    Malformed(String),
    /// Brackets contain something other than a quoted key.
    #[error(
        "`{0}`: a path cannot enter a list; name the whole list, or quote a key, like \
         data['tls.crt']"
    )]
    Brackets(String),
}

impl FieldPath {
    /// A path made of these keys, taken literally.
    pub fn of<S: Into<String>>(keys: impl IntoIterator<Item = S>) -> Self {
        Self(keys.into_iter().map(Into::into).collect())
    }

    /// The keys, outermost first.
    pub fn keys(&self) -> &[String] {
        &self.0
    }

    /// Whether `other` is this field or lies inside this field.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    /// The value at this path in `root`.
    pub fn get<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(root, |value, key| value.get(key))
    }

    /// Wraps `value` in maps so that it sits at this path: `a.b` gives `{"a": {"b": value}}`.
    pub fn nest(&self, value: Value) -> Value {
        let mut nested = value;
        for key in self.0.iter().rev() {
            nested = Value::Object(Map::from_iter([(key.clone(), nested)]));
        }
        nested
    }

    /// Whether the operator's own writes change this field, so that a handler of the field would
    /// trigger itself forever.
    pub fn is_bookkeeping(&self) -> bool {
        let [root, key, ..] = self.keys() else { return false };
        root == "metadata" && BOOKKEEPING.contains(&key.as_str())
    }
}

impl FromStr for FieldPath {
    type Err = PathError;

    fn from_str(text: &str) -> Result<Self, PathError> {
        let mut keys: Vec<String> = Vec::new();
        let mut rest = text;
        loop {
            let (key, after_key) = match rest.strip_prefix('[') {
                Some(after_bracket) => split_quoted_key(after_bracket)
                    .ok_or_else(|| PathError::Brackets(text.into()))?,
                None => {
                    split_plain_key(rest, &keys).ok_or_else(|| PathError::Malformed(text.into()))?
                }
            };
            keys.push(key.into());
            if after_key.is_empty() {
                return Ok(Self(keys));
            }
            rest = after_key;
        }
    }
}

/// Splits `.key.rest` into `key` and `.rest`. `parents` are the keys before this key.
fn split_plain_key<'a>(text: &'a str, parents: &[String]) -> Option<(&'a str, &'a str)> {
    let text = match text.strip_prefix('.') {
        Some(after_dot) => after_dot,
        // Only the first key can do without a dot before it.
        None if parents.is_empty() => text,
        None => return None,
    };
    let end = if is_label_map(parents) {
        text.len()
    } else {
        text.find(['.', '[']).unwrap_or(text.len())
    };
    let (key, rest) = text.split_at(end);
    if key.is_empty() || key.contains(char::is_whitespace) || key.contains(['*', '$', ']']) {
        return None;
    }
    Some((key, rest))
}

/// Splits `'key']rest` or `"key"]rest` into `key` and `rest`.
fn split_quoted_key(after_bracket: &str) -> Option<(&str, &str)> {
    if let Some(quoted) = after_bracket.strip_prefix('\'') {
        return quoted.split_once("']");
    }
    after_bracket.strip_prefix('"')?.split_once("\"]")
}

/// Whether `keys` lead to the map of labels or of annotations. The keys in those maps may contain
/// dots, and nothing is nested below them.
fn is_label_map(keys: &[String]) -> bool {
    let [root, map] = keys else { return false };
    root == "metadata" && (map == "labels" || map == "annotations")
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, key) in self.0.iter().enumerate() {
            let parents = &self.0[..depth];
            if needs_quotes(key) && !is_label_map(parents) {
                write!(out, "['{key}']")?;
            } else if parents.is_empty() {
                write!(out, "{key}")?;
            } else {
                write!(out, ".{key}")?;
            }
        }
        Ok(())
    }
}

fn needs_quotes(key: &str) -> bool {
    key.is_empty() || !key.chars().all(|c| c.is_alphanumeric() || matches!(c, '-' | '_' | '/'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_parse_and_print_back() {
        for (text, keys) in [
            ("spec.size", &["spec", "size"][..]),
            (".spec.size", &["spec", "size"]),
            ("data['tls.crt']", &["data", "tls.crt"]),
            ("spec[\"a.b\"].c", &["spec", "a.b", "c"]),
            (
                "metadata.labels.app.kubernetes.io/name",
                &["metadata", "labels", "app.kubernetes.io/name"],
            ),
        ] {
            let path: FieldPath = text.parse().unwrap();
            assert_eq!(path.keys(), keys);
            assert_eq!(path.to_string().parse::<FieldPath>().unwrap(), path);
        }
    }

    #[test]
    fn malformed_paths_are_refused() {
        for text in
            ["", ".", "spec..size", "spec.", "spec size", "a[0]", "a['b", "a['b']c", "a.*", "a[é"]
        {
            assert!(text.parse::<FieldPath>().is_err(), "{text}");
        }
    }
}
