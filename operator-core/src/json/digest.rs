//! Salted digests of canonical JSON. They are stored in records, so their definition is frozen.

use std::fmt;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use ring::{digest, hmac};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de::Error as _};
use serde_json::Value;

use crate::json::{float::as_in_format_1, quote};

/// The first 96 bits of a SHA-256 or an HMAC-SHA-256.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Digest([u8; 12]);

/// The secret that turns digests into HMACs, if there is one.
#[derive(Clone, Debug, Default)]
pub struct DigestKey(Option<(hmac::Key, String)>);

/// Makes digests for one object.
#[derive(Clone, Copy)]
pub struct Digester<'a> {
    key: &'a DigestKey,
    uid: &'a str,
}

impl DigestKey {
    /// Keys digests with `secret`.
    pub fn new(secret: &[u8]) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, secret);
        let name = Digest::truncate(hmac::sign(&key, b"key name").as_ref()).to_string();
        Self(Some((key, name)))
    }

    /// The name that identifies this key in records.
    pub fn name(&self) -> Option<&str> {
        self.0.as_ref().map(|(_, name)| name.as_str())
    }

    /// Salts digests with an object's UID.
    pub fn salted<'a>(&'a self, uid: &'a str) -> Digester<'a> {
        Digester { key: self, uid }
    }
}

impl Digester<'_> {
    /// The digest of a value, or of its absence.
    pub fn of(self, value: Option<&Value>) -> Digest {
        self.digest(|out| {
            if let Some(value) = value {
                canonical(out, value);
            }
        })
    }

    /// The digest of the JSON object with these members, which must be sorted by key.
    pub(crate) fn of_members<'v>(
        self,
        members: impl Iterator<Item = (&'v str, &'v Value)>,
    ) -> Digest {
        self.digest(|out| canonical_members(out, members))
    }

    fn digest(self, write: impl FnOnce(&mut Vec<u8>)) -> Digest {
        let mut message = Vec::with_capacity(512);
        message.extend_from_slice(self.uid.as_bytes());
        message.push(0);
        write(&mut message);
        match &self.key.0 {
            Some((key, _)) => Digest::truncate(hmac::sign(key, &message).as_ref()),
            None => Digest::truncate(digest::digest(&digest::SHA256, &message).as_ref()),
        }
    }
}

/// JSON with sorted keys, no white space, and whole numbers written without a fraction.
fn canonical(out: &mut Vec<u8>, value: &Value) {
    match value {
        Value::Object(map) if map.keys().is_sorted() => {
            canonical_members(out, map.iter().map(|(key, value)| (key.as_str(), value)))
        }
        Value::Object(map) => {
            // A dependency of the user's may switch serde_json to insertion order.
            let mut members: Vec<_> =
                map.iter().map(|(key, value)| (key.as_str(), value)).collect();
            members.sort_unstable_by_key(|(key, _)| *key);
            canonical_members(out, members.into_iter());
        }
        Value::Array(items) => {
            out.push(b'[');
            for (index, item) in items.iter().enumerate() {
                out.extend((index > 0).then_some(b','));
                canonical(out, item);
            }
            out.push(b']');
        }
        // Rust prints a float without an exponent, and a whole one without a fraction.
        Value::Number(number) if number.is_f64() => {
            let number = as_in_format_1(number.as_f64().unwrap_or_default());
            out.extend_from_slice(number.to_string().as_bytes());
        }
        Value::String(text) => quote(out, text),
        scalar => drop(serde_json::to_writer(out, scalar)),
    }
}

fn canonical_members<'a>(out: &mut Vec<u8>, members: impl Iterator<Item = (&'a str, &'a Value)>) {
    out.push(b'{');
    for (index, (key, value)) in members.enumerate() {
        out.extend((index > 0).then_some(b','));
        quote(out, key);
        out.push(b':');
        canonical(out, value);
    }
    out.push(b'}');
}

impl Digest {
    /// In lower-case hex, which is valid in Kubernetes names.
    pub fn to_hex(self) -> String {
        self.0.iter().map(|byte| format!("{byte:02x}")).collect()
    }

    fn truncate(full: &[u8]) -> Self {
        Self(std::array::from_fn(|index| full[index]))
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
        let bytes = BASE64.decode(String::deserialize(deserializer)?).ok();
        let digest = bytes.and_then(|bytes| bytes.try_into().ok()).map(Self);
        digest.ok_or_else(|| D::Error::custom("not a digest"))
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
