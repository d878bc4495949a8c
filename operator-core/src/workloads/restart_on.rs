//! The annotation by which a pod template changes with the data of a Secret or a ConfigMap.
//!
//! Its key and its value are a stored format. If a release computed others, each pod would restart.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::names::{plain_prefix, short_hash};
use crate::json::digest::DigestKey;

/// What the key of each such annotation begins with.
pub(super) const KEY_PREFIX: &str = "restart-on.";
/// An annotation's key without a prefix has at most this many characters.
const LONGEST_KEY: usize = 63;
/// The value begins with this for a Secret that has no UID. Such a digest has no salt, so a weak
/// password could be guessed from it, and `apply` refuses to send it.
const UNSALTED: &str = "unsalted-secret:";

/// The object that pods restart on.
pub struct Source<'a> {
    /// Whether it is a Secret, and not a ConfigMap.
    pub is_secret: bool,
    /// Its name.
    pub name: &'a str,
    /// `None` if it does not come from the server.
    pub uid: Option<&'a str>,
    /// Its data, with each value as bytes.
    pub data: Vec<(&'a str, &'a [u8])>,
}

impl Source<'_> {
    /// Such as `restart-on.secret.orders-tls`.
    pub fn key(&self) -> String {
        let start = format!("{KEY_PREFIX}{}.", if self.is_secret { "secret" } else { "configmap" });
        let room = LONGEST_KEY - start.len();
        if !self.name.is_empty() && self.name.len() <= room {
            return format!("{start}{}", self.name);
        }
        let hash = short_hash(&[self.name]);
        format!("{start}{}-{hash}", plain_prefix(self.name, room - hash.len() - 1))
    }

    /// The digest of the data. Its salt is the object's UID, which a reader of the pod does not see.
    pub fn value(&self) -> String {
        let encoded =
            |(key, bytes): &(&str, &[u8])| (key.to_string(), json!(BASE64_STANDARD.encode(bytes)));
        let data: Value = self.data.iter().map(encoded).collect();
        let digest = DigestKey::default().salted(self.uid.unwrap_or_default()).of(Some(&data));
        let warning = if self.is_secret && self.uid.is_none() { UNSALTED } else { "" };
        format!("{warning}{}", digest.to_hex())
    }
}

/// Whether the JSON of a desired object has a digest from which a password could be guessed.
pub fn has_unsalted_digest(json: &[u8]) -> bool {
    str::from_utf8(json).is_ok_and(|json| json.contains(UNSALTED) && json.contains(KEY_PREFIX))
}
