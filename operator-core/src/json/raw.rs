//! Objects as the server sends them, read one level deep and without copying.
//!
//! Nothing here depends on an object's contents, so no object can break a list or a watch.

use std::borrow::Cow;

use serde::Deserialize;

use crate::json::{Reader, quote};

/// One line of a watch.
pub struct WatchLine<'a> {
    /// `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`.
    pub kind: Cow<'a, str>,
    /// The object, or a Status.
    pub object: RawObject<'a>,
}

/// Cuts a watch's stream into lines, wherever its chunks happen to end.
#[derive(Default)]
pub struct Lines {
    partial: Vec<u8>,
}

impl Lines {
    /// The lines that `chunk` completes.
    pub fn split<'a>(&mut self, chunk: &'a [u8]) -> Vec<Cow<'a, [u8]>> {
        let mut lines = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            if piece.ends_with(b"\n") && self.partial.is_empty() {
                lines.push(piece.into());
                continue;
            }
            self.partial.extend_from_slice(piece);
            if piece.ends_with(b"\n") {
                lines.push(std::mem::take(&mut self.partial).into());
            }
        }
        lines
    }

    /// How many bytes there are of a line that has not ended.
    pub fn pending(&self) -> usize {
        self.partial.len()
    }
}

/// One page of a list.
#[derive(Default)]
pub struct Page<'a> {
    /// The list's version and continue token.
    pub metadata: PageMeta,
    /// The objects.
    pub items: Vec<RawObject<'a>>,
}

/// The position of a [`Page`].
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    /// The version to start the watch from. Some aggregated APIs give none.
    pub resource_version: String,
    /// The token of the next page; empty on the last.
    #[serde(rename = "continue")]
    pub next: String,
}

impl<'a> WatchLine<'a> {
    /// `None` if it is not a watch event.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let (mut kind, mut object) = (None, None);
        read_map(json, |reader, key| {
            match &*key {
                "type" => kind = Some(reader.string()?),
                "object" => object = Some(RawObject::read(reader)?),
                _ => _ = reader.skip()?,
            }
            Some(())
        })?;
        Some(Self { kind: kind?, object: object? })
    }
}

impl<'a> Page<'a> {
    /// `None` if it is not a list. Otherwise any JSON would read as an empty list, with all objects
    /// deleted.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let (mut page, mut is_a_list, mut has_items) = (Self::default(), false, false);
        read_map(json, |reader, key| {
            match &*key {
                "metadata" => page.metadata = reader.decode()?,
                "kind" => is_a_list = reader.string()?.ends_with("List"),
                "items" => (page.items, has_items) = (reader.list(RawObject::read)?, true),
                _ => _ = reader.skip()?,
            }
            Some(())
        })?;
        (!page.metadata.resource_version.is_empty() || (is_a_list && has_items)).then_some(page)
    }
}

fn read_map<'a>(
    json: &'a [u8],
    member: impl FnMut(&mut Reader<'a>, Cow<'a, str>) -> Option<()>,
) -> Option<()> {
    Reader::whole(str::from_utf8(json).ok()?, |reader| reader.map(member))
}

/// A JSON map whose values are still text.
#[derive(Default)]
struct Members<'a>(Vec<(Cow<'a, str>, &'a str)>);

/// An object whose top level and `metadata` are split into members.
#[derive(Default)]
pub struct RawObject<'a> {
    members: Members<'a>,
    metadata: Members<'a>,
}

/// The labels or annotations of a [`RawObject`].
#[derive(Default)]
pub struct Strings<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl Strings<'_> {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }
}

impl<'a> Members<'a> {
    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let mut members = Vec::with_capacity(10);
        reader.map(|reader, key| reader.skip().map(|value| members.push((key, value))))?;
        Some(Self(members))
    }

    fn get(&self, key: &str) -> Option<&'a str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| *value)
    }
}

fn text(json: &str) -> Option<Cow<'_, str>> {
    Reader::whole(json, Reader::string)
}

impl<'a> RawObject<'a> {
    /// Splits an object. `None` if it is not a JSON map.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        Reader::whole(str::from_utf8(json).ok()?, Self::read)
    }

    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let mut object = Self::default();
        reader.map(|reader, key| {
            if key == "metadata" {
                object.metadata = Members::read(reader)?;
            } else {
                object.members.0.push((key, reader.skip()?));
            }
            Some(())
        })?;
        Some(object)
    }

    /// A string at the top level; empty if there is none.
    pub fn text(&self, key: &str) -> Cow<'a, str> {
        self.members.get(key).and_then(text).unwrap_or_default()
    }

    /// A string in `metadata`; empty if there is none.
    pub fn meta(&self, key: &str) -> Cow<'a, str> {
        self.metadata.get(key).and_then(text).unwrap_or_default()
    }

    /// A map of strings in `metadata`.
    pub fn strings(&self, key: &str) -> Strings<'a> {
        let members = self.metadata.get(key).and_then(|raw| Reader::whole(raw, Members::read));
        let pairs = members.unwrap_or_default().0.into_iter();
        Strings(pairs.filter_map(|(key, value)| Some((key, text(value)?))).collect())
    }

    /// Whether `metadata.finalizers` holds `finalizer`.
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        let Some(raw) = self.metadata.get("finalizers") else { return false };
        let listed = Reader::whole(raw, |list| list.list(Reader::string));
        listed.is_some_and(|listed| listed.iter().any(|entry| entry == finalizer))
    }

    /// The JSON of a member of `metadata`.
    pub fn meta_json(&self, key: &str) -> Option<&'a str> {
        self.metadata.get(key)
    }

    /// The entries of `managedFields` as a JSON list, without those for the status and that of
    /// `applier`'s server-side apply. `None` if no other is left, as is usual for a child.
    pub fn other_managers(&self, applier: &str) -> Option<String> {
        let mut entries =
            Reader::whole(self.metadata.get("managedFields")?, |list| list.list(Reader::skip))?;
        entries.retain(|entry| {
            let members = Reader::whole(entry, Members::read).unwrap_or_default();
            let is = |key, value: &str| {
                members.get(key).and_then(text).is_some_and(|text| text == value)
            };
            !(is("subresource", "status") || (is("manager", applier) && is("operation", "Apply")))
        });
        (!entries.is_empty()).then(|| format!("[{}]", entries.join(",")))
    }

    /// The object without `managedFields`, and with the type fields that items of a list may lack.
    pub fn compact(&self, api_version: &str, kind: &str) -> Vec<u8> {
        let members =
            || self.members.0.iter().filter(|(key, _)| key != "apiVersion" && key != "kind");
        let metadata = || self.metadata.0.iter().filter(|(key, _)| key != "managedFields");
        let size: usize =
            members().chain(metadata()).map(|(key, value)| key.len() + value.len() + 4).sum();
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

fn member(out: &mut Vec<u8>, key: &str, value: &str) {
    if out.last() != Some(&b'{') {
        out.push(b',');
    }
    quote(out, key);
    out.push(b':');
    out.extend_from_slice(value.as_bytes());
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn compacting_drops_managed_fields_and_adds_the_type() {
        let metadata = json!({"name": "a", "labels": {"k\"": "v\n"}, "finalizers": ["x/y"], "managedFields": [{}]});
        let sent =
            json!({"metadata": metadata, "da\"ta": {"metadata": {"managedFields": 1}}}).to_string();
        let raw = RawObject::parse(sent.as_bytes()).unwrap();
        assert_eq!(raw.strings("labels").get("k\""), Some("v\n"));
        assert!(raw.has_finalizer("x/y") && !raw.has_finalizer("x/z"));
        assert_eq!(
            serde_json::from_slice::<Value>(&raw.compact("v1", "ConfigMap")).unwrap(),
            json!({
                "apiVersion": "v1", "kind": "ConfigMap", "da\"ta": {"metadata": {"managedFields": 1}},
                "metadata": {"name": "a", "labels": {"k\"": "v\n"}, "finalizers": ["x/y"]},
            })
        );
    }

    #[test]
    fn nesting_too_deep_to_decode_does_not_break_a_page() {
        let deep = format!("{}{}", "[".repeat(5000), "]".repeat(5000));
        let item = format!(r#"{{"spec":{deep},"metadata":{{"name":"a"}}}}"#);
        let page = format!(r#"{{"metadata":{{"resourceVersion":"1"}},"items":[{item}]}}"#);
        assert_eq!(Page::parse(page.as_bytes()).unwrap().items[0].meta("name"), "a");
    }
}
