//! Objects as the server sends them, read one level deep and without copying.
//!
//! Nothing here depends on an object's contents, so no object can break a list or a watch.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, Visitor},
};
use serde_json::value::RawValue;

/// One line of a watch.
#[derive(Deserialize)]
pub struct WatchLine<'a> {
    /// `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`.
    #[serde(rename = "type")]
    pub kind: &'a str,
    /// The object, or a Status.
    #[serde(borrow)]
    pub object: Wire<'a>,
}

/// One page of a list.
#[derive(Deserialize)]
pub struct Page<'a> {
    /// Where the list stands.
    pub metadata: PageMeta,
    /// The objects.
    #[serde(borrow)]
    pub items: Option<Vec<Wire<'a>>>,
}

/// The position of a [`Page`].
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct PageMeta {
    /// Where a watch takes over.
    #[serde(default)]
    pub resource_version: String,
    /// The token of the next page; empty on the last.
    #[serde(default, rename = "continue")]
    pub next: String,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// A JSON map whose values are still text.
#[derive(Default)]
struct Members<'a>(Vec<(Cow<'a, str>, &'a RawValue)>);

/// An object whose top level and `metadata` are split into members.
#[derive(Default)]
pub struct Wire<'a> {
    members: Members<'a>,
    metadata: Members<'a>,
}

/// The labels or annotations of a [`Wire`].
#[derive(Default)]
pub struct Strings<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl Strings<'_> {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }
}

impl<'a> Members<'a> {
    fn get(&self, key: &str) -> Option<&'a RawValue> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }
}

fn text(raw: &RawValue) -> Option<Cow<'_, str>> {
    match raw.get().strip_prefix('"')?.strip_suffix('"')? {
        plain if !plain.contains('\\') => Some(plain.into()),
        _ => serde_json::from_str::<Text>(raw.get()).ok().map(|text| text.0),
    }
}

/// Checks the encoding once for all of `json`, which is quicker than for each string in it.
pub fn decode<'a, T: Deserialize<'a>>(json: &'a [u8]) -> serde_json::Result<T> {
    std::str::from_utf8(json).map_or_else(|_| serde_json::from_slice(json), serde_json::from_str)
}

impl<'a> Wire<'a> {
    /// Splits an object.
    pub fn parse(json: &'a [u8]) -> serde_json::Result<Self> {
        decode(json)
    }

    /// A string in `metadata`; empty if there is none.
    pub fn meta(&self, key: &str) -> Cow<'a, str> {
        self.metadata.get(key).and_then(text).unwrap_or_default()
    }

    /// A map of strings in `metadata`.
    pub fn strings(&self, key: &str) -> Strings<'a> {
        let members = self.metadata.get(key).and_then(|raw| serde_json::from_str::<Members>(raw.get()).ok());
        let pairs = members.unwrap_or_default().0.into_iter();
        Strings(pairs.filter_map(|(key, value)| Some((key, text(value)?))).collect())
    }

    /// Whether `metadata.finalizers` holds `finalizer`.
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        let listed =
            self.metadata.get("finalizers").and_then(|raw| serde_json::from_str::<Vec<Text>>(raw.get()).ok());
        listed.is_some_and(|listed| listed.iter().any(|entry| entry.0 == finalizer))
    }

    /// The object without `managedFields`, and with the type fields that items of a list may lack.
    pub fn compact(&self, api_version: &str, kind: &str) -> Vec<u8> {
        let members = || self.members.0.iter().filter(|(key, _)| key != "apiVersion" && key != "kind");
        let metadata = || self.metadata.0.iter().filter(|(key, _)| key != "managedFields");
        let size: usize =
            members().chain(metadata()).map(|(key, value)| key.len() + value.get().len() + 4).sum();
        let mut out = Vec::with_capacity(size + api_version.len() + kind.len() + 48);
        out.extend_from_slice(b"{\"apiVersion\":");
        quote(&mut out, api_version);
        out.extend_from_slice(b",\"kind\":");
        quote(&mut out, kind);
        out.extend_from_slice(b",\"metadata\":{");
        metadata().for_each(|(key, value)| member(&mut out, key, value));
        out.push(b'}');
        members().for_each(|(key, value)| member(&mut out, key, value));
        out.push(b'}');
        out
    }

    /// The same object with nothing but its metadata.
    pub fn without_body(&self) -> Self {
        Self { members: Members::default(), metadata: Members(self.metadata.0.clone()) }
    }
}

pub(crate) fn quote(out: &mut Vec<u8>, text: &str) {
    // No early exit, so that the check is vectorised.
    if text.bytes().fold(true, |plain, byte| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\')) {
        return [b"\"", text.as_bytes(), b"\""].into_iter().for_each(|piece| out.extend_from_slice(piece));
    }
    // Writing a string to memory cannot fail.
    let _ = serde_json::to_writer(out, text);
}

fn member(out: &mut Vec<u8>, key: &str, value: &RawValue) {
    if out.last() != Some(&b'{') {
        out.push(b',');
    }
    quote(out, key);
    out.push(b':');
    out.extend_from_slice(value.get().as_bytes());
}

/// Splits a map; `metadata` is split too when the flag is set.
struct Splitter(bool);

impl<'de> Visitor<'de> for Splitter {
    type Value = Wire<'de>;

    fn expecting(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str("a JSON object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Wire<'de>, A::Error> {
        let mut wire = Wire {
            members: Members(Vec::with_capacity(if self.0 { 4 } else { 10 })),
            metadata: Members::default(),
        };
        while let Some(Text(key)) = map.next_key()? {
            if self.0 && key == "metadata" {
                wire.metadata = map.next_value::<Option<Members>>()?.unwrap_or_default();
            } else {
                wire.members.0.push((key, map.next_value()?));
            }
        }
        Ok(wire)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Members<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Splitter(false)).map(|wire| wire.members)
    }
}

impl<'de: 'a, 'a> Deserialize<'de> for Wire<'a> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Splitter(true))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn compacting_drops_managed_fields_and_adds_the_type() {
        let metadata =
            json!({"name": "a", "labels": {"k\"": "v\n"}, "finalizers": ["x/y"], "managedFields": [{}]});
        let sent = json!({"metadata": metadata, "da\"ta": {"metadata": {"managedFields": 1}}}).to_string();
        let wire = Wire::parse(sent.as_bytes()).unwrap();
        assert_eq!(wire.strings("labels").get("k\""), Some("v\n"));
        assert!(wire.has_finalizer("x/y") && !wire.has_finalizer("x/z"));
        assert_eq!(
            serde_json::from_slice::<Value>(&wire.compact("v1", "ConfigMap")).unwrap(),
            json!({
                "apiVersion": "v1", "kind": "ConfigMap", "da\"ta": {"metadata": {"managedFields": 1}},
                "metadata": {"name": "a", "labels": {"k\"": "v\n"}, "finalizers": ["x/y"]},
            })
        );
    }

    #[test]
    fn nesting_too_deep_to_decode_does_not_break_a_page() {
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let page = format!(r#"{{"metadata":{{}},"items":[{{"spec":{deep},"metadata":{{"name":"a"}}}}]}}"#);
        let page: Page = serde_json::from_str(&page).unwrap();
        assert_eq!(page.items.unwrap()[0].meta("name"), "a");
    }
}
