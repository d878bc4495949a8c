//! Paths to fields, such as `spec.size` or `data["tls.crt"]`.

use std::{fmt, str::FromStr};

use serde_json::Value;

/// A path through nested maps. A list is a single value: a path cannot enter one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct FieldPath(Vec<String>);

/// Why a text is not a field path.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum PathError {
    /// A segment is empty or holds white space.
    #[error("`{0}` is not a field path; write keys joined by dots, like \"spec.size\"")]
    Malformed(String),
    /// Brackets hold something other than a quoted key.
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

    /// Whether `other` is this field or lies inside it.
    pub fn contains(&self, other: &Self) -> bool {
        other.0.starts_with(&self.0)
    }

    /// The value at this path.
    pub fn get<'a>(&self, root: &'a Value) -> Option<&'a Value> {
        self.0.iter().try_fold(root, |value, key| value.get(key))
    }

    /// `value`, wrapped in maps so that it sits at this path.
    pub fn nest(&self, value: Value) -> Value {
        let wrap =
            |inner, key: &String| Value::Object([(key.clone(), inner)].into_iter().collect());
        self.0.iter().rev().fold(value, wrap)
    }

    /// Whether the operator's own writes change this field, so that a handler on it would loop
    /// forever.
    pub fn is_bookkeeping(&self) -> bool {
        matches!(&self.0[..], [root, key, ..] if root == "metadata" && BOOKKEEPING.contains(&key.as_str()))
    }
}

/// Keys of `metadata` that change as a side effect of writing.
pub(crate) const BOOKKEEPING: [&str; 3] = ["resourceVersion", "generation", "managedFields"];

impl FromStr for FieldPath {
    type Err = PathError;

    fn from_str(text: &str) -> Result<Self, PathError> {
        let mut keys: Vec<String> = Vec::new();
        let mut rest = text;
        loop {
            let key;
            if let Some(bracketed) = rest.strip_prefix('[') {
                (key, rest) =
                    quoted_key(bracketed).ok_or_else(|| PathError::Brackets(text.into()))?;
            } else {
                let plain =
                    rest.strip_prefix('.').or(keys.is_empty().then_some(rest)).unwrap_or_default();
                let end = if names_a_label_map(&keys) { None } else { plain.find(['.', '[']) };
                (key, rest) = plain.split_at(end.unwrap_or(plain.len()));
                if key.is_empty()
                    || key.contains(char::is_whitespace)
                    || key.contains(['*', '$', ']'])
                {
                    return Err(PathError::Malformed(text.into()));
                }
            }
            keys.push(key.into());
            if rest.is_empty() {
                return Ok(Self(keys));
            }
        }
    }
}

/// Whether `keys` is the label or annotation map, whose keys may contain dots and have no children.
fn names_a_label_map(keys: &[String]) -> bool {
    matches!(keys, [root, map] if root == "metadata" && (map == "labels" || map == "annotations"))
}

fn quoted_key(after_bracket: &str) -> Option<(&str, &str)> {
    let (inner, closing) = match after_bracket.split_at_checked(1)? {
        ("'", inner) => (inner, "']"),
        ("\"", inner) => (inner, "\"]"),
        _ => return None,
    };
    inner.split_once(closing)
}

impl fmt::Display for FieldPath {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (depth, key) in self.0.iter().enumerate() {
            let plain =
                key.chars().all(|c| c.is_alphanumeric() || "-_/".contains(c)) && !key.is_empty();
            match (plain || names_a_label_map(&self.0[..depth]), depth) {
                (true, 0) => write!(out, "{key}")?,
                (true, _) => write!(out, ".{key}")?,
                (false, _) => write!(out, "['{key}']")?,
            }
        }
        Ok(())
    }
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
