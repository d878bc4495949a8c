//! Short hashes of JSON values, by which the operator tells whether the part of an object that a
//! handler follows has changed since the handler last ran.
//!
//! A value is first written as *canonical* JSON, so that equal values give equal text. The text is
//! salted with the object's UID and hashed. docs/record.md has the definition.
//!
//! Digests are stored in clusters, so the definition is frozen. If a new release computed another
//! digest for the same value, it would run the update handlers of every object.

use std::{fmt, io};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::{digest, hmac};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::Value;

use crate::json::{
    float::as_in_format_1,
    outline::{Outline, is_canonical_scalar},
    quote,
};

/// Room for the canonical JSON of a small object, so that it takes one allocation.
const USUAL_MESSAGE_BYTES: usize = 512;

/// The first 96 bits of a SHA-256 or an HMAC-SHA-256. It is printed and stored in base64.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Digest([u8; 12]);

/// The secret that turns digests into HMACs, so that nobody can guess a password from its digest.
/// The default has no secret, and gives plain SHA-256 digests.
#[derive(Clone, Debug, Default)]
pub struct DigestKey(Option<NamedKey>);

#[derive(Clone, Debug)]
struct NamedKey {
    key: hmac::Key,
    /// Identifies the key in a record. It is an HMAC of a fixed text, so it does not reveal the
    /// key.
    name: String,
}

/// Makes digests for one object.
#[derive(Clone, Copy)]
pub struct Digester<'a> {
    key: &'a DigestKey,
    /// The object's UID, which is the salt: equal values on two objects get different digests.
    uid: &'a str,
}

impl DigestKey {
    /// A key that makes digests HMACs under `secret`.
    pub fn new(secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let name = Digest::truncate(hmac::sign(&key, b"key name").as_ref()).to_string();
        Self(Some(NamedKey { key, name }))
    }

    /// A name that identifies the key without giving it away. It is stored beside the digests, so
    /// that the operator can tell when they were made with another key. `None` if there is no
    /// secret.
    pub fn name(&self) -> Option<&str> {
        self.0.as_ref().map(|named| named.name.as_str())
    }

    /// The digester for the object with this UID.
    pub fn salted<'a>(&'a self, uid: &'a str) -> Digester<'a> {
        Digester { key: self, uid }
    }
}

impl Digester<'_> {
    /// The digest of a value. `None` stands for an absent field, whose digest differs from that of
    /// every value, null included.
    pub fn of(self, value: Option<&Value>) -> Digest {
        self.digest(|out| {
            if let Some(value) = value {
                canonical(out, value);
            }
        })
    }

    /// The digest of the JSON map with these members, which must be sorted by key. This saves the
    /// caller from copying the values into a map.
    pub(crate) fn of_members<'v>(
        self,
        members: impl Iterator<Item = (&'v str, &'v Value)>,
    ) -> Digest {
        self.digest(|out| canonical_members(out, members, canonical))
    }

    /// Like [`Self::of_members`], for values that are [`Outline`]s.
    pub(crate) fn of_outlines<'v>(
        self,
        members: impl Iterator<Item = (&'v str, &'v Outline<'v>)>,
    ) -> Digest {
        self.digest(|out| canonical_members(out, members, canonical_outline))
    }

    /// Hashes the UID, a zero byte, and the canonical JSON that `write` appends.
    fn digest(self, write: impl FnOnce(&mut Vec<u8>)) -> Digest {
        let mut message = Vec::with_capacity(USUAL_MESSAGE_BYTES);
        message.extend_from_slice(self.uid.as_bytes());
        message.push(0);
        write(&mut message);
        match &self.key.0 {
            Some(named) => Digest::truncate(hmac::sign(&named.key, &message).as_ref()),
            None => Digest::truncate(digest::digest(&digest::SHA256, &message).as_ref()),
        }
    }
}

/// Appends `value` with sorted keys, no white space, and no fraction on a whole number.
fn canonical(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Object(map) if map.keys().is_sorted() => {
            canonical_members(out, map.iter().map(|(key, value)| (key.as_str(), value)), canonical)
        }
        Value::Object(map) => {
            // serde_json sorts its maps, unless some crate in the user's build has turned on its
            // feature `preserve_order`.
            let mut members: Vec<_> =
                map.iter().map(|(key, value)| (key.as_str(), value)).collect();
            members.sort_unstable_by_key(|(key, _)| *key);
            canonical_members(out, members.into_iter(), canonical);
        }
        Value::Array(items) => canonical_items(out, items, canonical),
        Value::Number(number) if number.is_f64() => {
            // The first release of the SDK read some floats inexactly, and its digests are still
            // stored in clusters. To get the same digests, apply the same rounding: see `float.rs`.
            // `as_f64` cannot fail after `is_f64`.
            let float = as_in_format_1(number.as_f64().unwrap_or_default());
            // Rust prints a float without an exponent, and a whole float without a fraction.
            out.extend_from_slice(float.to_string().as_bytes());
        }
        Value::String(text) => quote(out, text),
        Value::Null | Value::Bool(_) | Value::Number(_) => {
            // Writing a scalar to memory cannot fail.
            let _ = serde_json::to_writer(out, value);
        }
    }
}

/// Appends the map with these members, which must be sorted by key.
fn canonical_members<'a, T: 'a>(
    out: &mut Vec<u8>,
    members: impl Iterator<Item = (&'a str, &'a T)>,
    write: fn(&mut Vec<u8>, &T),
) {
    out.push(b'{');
    for (index, (key, value)) in members.enumerate() {
        if index > 0 {
            out.push(b',');
        }
        quote(out, key);
        out.push(b':');
        write(out, value);
    }
    out.push(b'}');
}

fn canonical_items<T>(out: &mut Vec<u8>, items: &[T], write: fn(&mut Vec<u8>, &T)) {
    out.push(b'[');
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            out.push(b',');
        }
        write(out, item);
    }
    out.push(b']');
}

/// Writes what [`canonical`] would for the outline's value.
fn canonical_outline(out: &mut Vec<u8>, outline: &Outline<'_>) {
    match outline {
        Outline::Map(members) => canonical_members(out, members.iter(), canonical_outline),
        Outline::List(items) => canonical_items(out, items, canonical_outline),
        Outline::Scalar(text) if is_canonical_scalar(text) => {
            out.extend_from_slice(text.as_bytes())
        }
        Outline::Scalar(_) => canonical(out, &outline.to_value()),
    }
}

/// Takes the digest of plain bytes, such as those of a file, through [`io::Write`].
pub struct BytesDigester(digest::Context);

impl Default for BytesDigester {
    fn default() -> Self {
        Self(digest::Context::new(&digest::SHA256))
    }
}

impl BytesDigester {
    /// The digest of all that was written.
    pub fn finish(self) -> Digest {
        Digest::truncate(self.0.finish().as_ref())
    }
}

impl io::Write for BytesDigester {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Digest {
    /// The digest in lower-case hex, which is valid in Kubernetes names.
    pub fn to_hex(self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The digest made of the first 12 bytes of `full`, which is the 32 bytes of a SHA-256.
    fn truncate(full: &[u8]) -> Self {
        Self(std::array::from_fn(|index| full[index]))
    }

    fn from_base64(text: &str) -> Option<Self> {
        let bytes = BASE64.decode(text).ok()?;
        Some(Self(bytes.try_into().ok()?))
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&BASE64.encode(self.0))
    }
}

impl fmt::Debug for Digest {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

impl Serialize for Digest {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Digest {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = String::deserialize(deserializer)?;
        Self::from_base64(&text).ok_or_else(|| D::Error::custom("not a digest"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn digests_follow_the_documented_definition() {
        // Worked out apart from this code, from the definition in docs/record.md.
        let value = json!({"b": [1.0, 2.5, null], "a": "é\n"});
        assert_eq!(
            DigestKey::default().salted("uid").of(Some(&value)).to_string(),
            "saymoHmHwQoXCXdv"
        );
        assert_eq!(
            DigestKey::new(b"secret").salted("uid").of(Some(&value)).to_string(),
            "hU-sVfDkuwJtDLuA"
        );
    }

    #[test]
    fn falsy_values_absence_and_other_uids_all_differ() {
        let key = DigestKey::default();
        let values = [json!(false), json!(0), json!(""), json!(null), json!({}), json!([])];
        let mut digests: Vec<_> =
            values.iter().map(|value| key.salted("a").of(Some(value))).collect();
        digests.extend([key.salted("a").of(None), key.salted("b").of(None)]);
        assert_eq!(digests.iter().collect::<std::collections::HashSet<_>>().len(), 8);
    }
}
