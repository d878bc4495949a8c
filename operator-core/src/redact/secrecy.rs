//! Which fields of a resource are secret, and how their values are collected from an object.
//!
//! The secret fields are the `data`, `stringData` and annotations of a Secret, and every field that
//! one of a resource's handlers declares with `sensitive = "spec.password"`. Their values go into a
//! [`Scrubber`], which removes them from errors, Events and log lines.

use std::sync::Arc;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::scrubber::Scrubber;
use crate::{
    json::{self, patch},
    object::Object,
    resource::ResourceId,
    syntax::path::FieldPath,
};

/// The fields of one resource whose values are secret. The default has none.
#[derive(Clone, Debug, Default)]
pub struct Secrecy {
    /// Everything at or below one of these paths is secret.
    paths: Arc<[FieldPath]>,
    /// The resource is Kubernetes' own `secrets`.
    is_for_secrets: bool,
}

impl Secrecy {
    /// The secret fields of `resource`: those that its handlers declare as `sensitive`, and also
    /// `data` and `stringData` if the resource is `secrets`.
    pub fn new(resource: &ResourceId, sensitive: impl IntoIterator<Item = FieldPath>) -> Self {
        let mut paths: Vec<_> = sensitive.into_iter().collect();
        let is_for_secrets = resource.is_secret();
        if is_for_secrets {
            paths.extend([FieldPath::of(["data"]), FieldPath::of(["stringData"])]);
        }
        Self { paths: paths.into(), is_for_secrets }
    }

    /// Whether no field is secret.
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// Whether the value at the path `keys` is secret as a whole. If `spec.auth` is sensitive, that
    /// is true of `spec.auth` and `spec.auth.token`, but not of `spec`.
    pub fn covers(&self, keys: &[impl AsRef<str>]) -> bool {
        // Deployment tools copy a Secret's values into its annotations.
        if self.is_for_secrets && starts_with(keys, &["metadata", "annotations"]) {
            return true;
        }
        self.paths.iter().any(|path| starts_with(keys, path.keys()))
    }

    /// Whether the value at the path `keys` is secret, or may contain something secret. If
    /// `spec.auth` is sensitive, that is true of `spec` too.
    pub fn touches(&self, keys: &[impl AsRef<str>]) -> bool {
        let has_annotations_of_a_secret = matches!(keys, [key] if key.as_ref() == "metadata");
        self.covers(keys)
            || (self.is_for_secrets && has_annotations_of_a_secret)
            || self.paths.iter().any(|path| starts_with(path.keys(), keys))
    }

    /// A scrubber that knows the secret values of `object`.
    pub fn values_in(&self, object: &Value) -> Scrubber {
        let mut scrubber = Scrubber::default();
        self.add_fields(object, &mut scrubber);
        self.add_annotations(object, &mut scrubber);
        scrubber
    }

    /// Like [`Self::values_in`], but does not decode the object if no field is secret.
    pub fn values_of(&self, object: &Object) -> Scrubber {
        if self.is_empty() { Scrubber::default() } else { self.values_in(object.value()) }
    }

    /// Like [`Self::values_in`], but the scrubber knows only what occurs in `text`.
    pub fn values_quoted(&self, object: &Value, text: &str) -> Scrubber {
        let mut scrubber = Scrubber::for_text(text);
        self.add_fields(object, &mut scrubber);
        self.add_annotations(object, &mut scrubber);
        scrubber.forget_unless_in(text);
        scrubber
    }

    /// The values of the secret fields of `object` that `text` contains, as `text` spells them.
    /// Annotations do not count here: a Secret's annotations are hidden as a precaution, but most
    /// of them are not secret.
    pub fn fields_quoted(&self, object: &Value, text: &str) -> Vec<String> {
        let mut scrubber = Scrubber::for_text(text);
        self.add_fields(object, &mut scrubber);
        scrubber.forget_unless_in(text);
        scrubber.into_spellings()
    }

    /// Adds the values of the secret fields of `object` to `scrubber`.
    fn add_fields(&self, object: &Value, scrubber: &mut Scrubber) {
        for path in self.paths.iter() {
            self.add_values_at(object, path.keys(), scrubber);
        }
    }

    /// Adds to `scrubber` the annotations of a Secret, and the secret values in any annotation that
    /// is a copy of the object.
    fn add_annotations(&self, object: &Value, scrubber: &mut Scrubber) {
        for (_, annotation) in patch::members(&object["metadata"]["annotations"]) {
            let Some(text) = annotation.as_str() else { continue };
            // Skip the annotation in which an operator stores its progress. It has only digests of
            // secret values, and never the values.
            if text.starts_with(json::RECORD_SIGNATURE) {
                continue;
            }
            // Hiding each "true" and "false" would garble messages, and protect nothing.
            if self.is_for_secrets && text != "true" && text != "false" {
                scrubber.add(text);
            }
            // An annotation such as `last-applied-configuration` is a copy of the object, with the
            // secret values that the object had earlier.
            if !self.is_empty()
                && text.starts_with('{')
                && let Some(copy) = json::parse(text)
            {
                self.add_fields(&copy, scrubber);
            }
        }
    }

    /// Adds each string and number at or below the path `keys` in `value`. Where the path meets a
    /// list, it continues in every item: `spec.users.password` is the password of each user.
    fn add_values_at(&self, value: &Value, keys: &[String], scrubber: &mut Scrubber) {
        match (value, keys) {
            (Value::Array(items), _) => {
                for item in items {
                    self.add_values_at(item, keys, scrubber);
                }
            }
            (_, [key, other_keys @ ..]) => self.add_values_at(&value[key], other_keys, scrubber),
            (Value::Object(members), []) => {
                for member in members.values() {
                    self.add_values_at(member, &[], scrubber);
                }
            }
            (Value::String(text), []) => {
                scrubber.add(text);
                // A Secret's `data` is in base64, and a handler works with the decoded bytes.
                if self.is_for_secrets
                    && let Ok(bytes) = BASE64_STANDARD.decode(text)
                {
                    scrubber.add_bytes(&bytes);
                }
            }
            (Value::Number(number), []) => scrubber.add(&number.to_string()),
            (Value::Null | Value::Bool(_), []) => {}
        }
    }
}

/// Whether `path` is `prefix`, or lies below it.
fn starts_with(path: &[impl AsRef<str>], prefix: &[impl AsRef<str>]) -> bool {
    path.len() >= prefix.len()
        && path.iter().zip(prefix).all(|(key, wanted)| key.as_ref() == wanted.as_ref())
}

/// The [`Secrecy`] of every resource that has secret fields.
#[derive(Clone, Debug, Default)]
pub struct SecretKinds(Arc<[(ResourceId, Secrecy)]>);

impl SecretKinds {
    /// Collects the resources that have secret fields. The resource `secrets` need not be among
    /// `kinds`: [`Self::of`] always knows its secret fields.
    pub fn new(kinds: impl IntoIterator<Item = (ResourceId, Secrecy)>) -> Self {
        Self(kinds.into_iter().filter(|(_, secrecy)| !secrecy.is_empty()).collect())
    }

    /// The secret fields of `resource`. Its API version does not matter.
    pub fn of(&self, resource: &ResourceId) -> Secrecy {
        for (id, secrecy) in self.0.iter() {
            if id.group == resource.group && id.plural == resource.plural {
                return secrecy.clone();
            }
        }
        Secrecy::new(resource, [])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_metadata_of_a_secret_may_hold_secret_values_in_its_annotations() {
        let secrets = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
        assert!(secrets.touches(&["metadata"]) && !secrets.covers(&["metadata"]));
        assert!(!secrets.touches(&["metadata", "labels"]));
    }
}
