//! The replies to a list and to a watch, read without decoding or copying the objects in them.
//!
//! A watch's stream is cut into [`Lines`], and each line is a [`WatchLine`]. A list comes as
//! [`Page`]s. Both contain [`RawObject`]s, which point into the reply's text.
//!
//! Nothing here depends on an object's contents. So an object that does not fit its Rust type, or
//! that nests too deeply to decode, cannot break the list or the watch for the other objects.

use std::borrow::Cow;

use serde::Deserialize;

use crate::json::{
    Reader, quote,
    split::{Member, SplitObject, split_map},
};

/// Room for `apiVersion`, `kind`, `spec` and `status`.
const USUAL_BODY_MEMBERS: usize = 4;

/// Cuts a watch's stream into lines, wherever its chunks happen to end.
#[derive(Default)]
pub struct Lines {
    /// The start of a line whose end has not arrived yet.
    partial: Vec<u8>,
}

impl Lines {
    /// The lines that `chunk` completes. A line that lies wholly inside `chunk` is not copied.
    pub fn split<'a>(&mut self, chunk: &'a [u8]) -> Vec<Cow<'a, [u8]>> {
        let mut lines = Vec::new();
        for piece in chunk.split_inclusive(|byte| *byte == b'\n') {
            if !piece.ends_with(b"\n") {
                self.partial.extend_from_slice(piece);
            } else if self.partial.is_empty() {
                lines.push(Cow::Borrowed(piece));
            } else {
                self.partial.extend_from_slice(piece);
                lines.push(Cow::Owned(std::mem::take(&mut self.partial)));
            }
        }
        lines
    }

    /// How many bytes have arrived of a line that has not ended yet.
    pub fn pending(&self) -> usize {
        self.partial.len()
    }
}

/// One line of a watch, which is one event.
pub struct WatchLine<'a> {
    /// The event's `type`: `ADDED`, `MODIFIED`, `DELETED`, `BOOKMARK` or `ERROR`.
    pub kind: Cow<'a, str>,
    /// The object, or for `ERROR` a Status.
    pub object: RawObject<'a>,
}

impl<'a> WatchLine<'a> {
    /// Reads one line of a watch. `None` if `json` is not a watch event.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let mut kind = None;
        let mut object = None;
        read_map(json, |reader, key| {
            match &*key {
                "type" => kind = Some(reader.string()?),
                "object" => object = Some(RawObject::read(reader)?),
                _ => {
                    reader.skip()?;
                }
            }
            Some(())
        })?;
        Some(Self { kind: kind?, object: object? })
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

/// The `metadata` of a [`Page`].
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PageMeta {
    /// The version to start the watch from. It is empty for some aggregated APIs.
    pub resource_version: String,
    /// The continue token that asks for the next page. It is empty on the last page.
    #[serde(rename = "continue")]
    pub next: String,
}

impl<'a> Page<'a> {
    /// Reads the reply to a list request. `None` if `json` is not a Kubernetes list.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        let mut page = Self::default();
        let mut has_list_kind = false;
        let mut has_items = false;
        read_map(json, |reader, key| {
            match &*key {
                "metadata" => page.metadata = reader.decode()?,
                "kind" => has_list_kind = reader.string()?.ends_with("List"),
                "items" => {
                    page.items = reader.list(RawObject::read)?;
                    has_items = true;
                }
                _ => {
                    reader.skip()?;
                }
            }
            Some(())
        })?;
        // A proxy may answer with some other JSON. If that were read as an empty list, the operator
        // would believe that all objects have been deleted. So the reply must have a
        // `resourceVersion`, or else both `items` and a kind that ends in `List`.
        let has_version = !page.metadata.resource_version.is_empty();
        if has_version || (has_list_kind && has_items) { Some(page) } else { None }
    }
}

/// Reads `json`, which must be one map, and calls `member` as [`Reader::map`] does.
fn read_map<'a>(
    json: &'a [u8],
    member: impl FnMut(&mut Reader<'a>, Cow<'a, str>) -> Option<()>,
) -> Option<()> {
    Reader::whole(str::from_utf8(json).ok()?, |reader| reader.map(member))
}

/// An object whose top level and `metadata` are split into *members*, each a key with its value.
/// The values are still JSON text, borrowed from the reply.
#[derive(Default)]
pub struct RawObject<'a>(SplitObject<Member<'a>>);

impl<'a> RawObject<'a> {
    /// Splits an object. `None` if `json` is not a JSON map.
    pub fn parse(json: &'a [u8]) -> Option<Self> {
        Reader::whole(str::from_utf8(json).ok()?, Self::read)
    }

    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        SplitObject::read(reader, USUAL_BODY_MEMBERS, Some).map(Self)
    }

    /// A string at the top level, such as `kind`; empty if there is no such string.
    pub fn text(&self, key: &str) -> Cow<'a, str> {
        string_under(&self.0.body, key).unwrap_or_default()
    }

    /// A string in `metadata`, such as `name`; empty if there is no such string.
    pub fn meta(&self, key: &str) -> Cow<'a, str> {
        string_under(&self.0.metadata, key).unwrap_or_default()
    }

    /// The JSON text of a value in `metadata`.
    pub fn meta_json(&self, key: &str) -> Option<&'a str> {
        json_under(&self.0.metadata, key)
    }

    /// A map of strings in `metadata`: `labels` or `annotations`.
    pub fn strings(&self, key: &str) -> Strings<'a> {
        let Some(members) = self.meta_json(key).and_then(split_map) else {
            return Strings::default();
        };
        let pairs = members
            .into_iter()
            .filter_map(|member| Some((member.key, decode_string(member.text)?)));
        Strings(pairs.collect())
    }

    /// Whether `metadata.finalizers` contains `finalizer`.
    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        let Some(json) = self.meta_json("finalizers") else { return false };
        let finalizers = Reader::whole(json, |reader| reader.list(Reader::string));
        finalizers.is_some_and(|finalizers| finalizers.iter().any(|entry| entry == finalizer))
    }

    /// The object's text as the operator caches it: without `managedFields`, and with the given
    /// `apiVersion` and `kind`, which the items of a list may lack.
    pub fn compact(&self, api_version: &str, kind: &str) -> Vec<u8> {
        self.compact_with(api_version, kind, None)
    }

    /// Like [`Self::compact`], with one more member of `metadata`: its key and its JSON.
    pub fn compact_with(
        &self,
        api_version: &str,
        kind: &str,
        extra: Option<(&str, &str)>,
    ) -> Vec<u8> {
        /// Two quotes, a colon and a comma.
        const PUNCTUATION_OF_MEMBER: usize = 4;
        /// Room for the keys `apiVersion`, `kind` and `metadata`, with their punctuation.
        const FRAME: usize = 48;

        let SplitObject { body, metadata } = &self.0;
        let body = body.iter().filter(|member| member.key != "apiVersion" && member.key != "kind");
        let extra = extra.map(|(key, text)| Member { key: key.into(), text });
        let metadata = metadata.iter().filter(|member| member.key != "managedFields").chain(&extra);
        let mut size = FRAME + api_version.len() + kind.len();
        for member in body.clone().chain(metadata.clone()) {
            size += member.key.len() + member.text.len() + PUNCTUATION_OF_MEMBER;
        }

        let mut out = Vec::with_capacity(size);
        out.extend_from_slice(b"{\"apiVersion\":");
        quote(&mut out, api_version);
        out.extend_from_slice(b",\"kind\":");
        quote(&mut out, kind);
        out.extend_from_slice(b",\"metadata\":{");
        for member in metadata {
            append_member(&mut out, member);
        }
        out.push(b'}');
        for member in body {
            append_member(&mut out, member);
        }
        out.push(b'}');
        out
    }

    /// The same object with nothing but its `metadata`.
    pub fn without_body(&self) -> Self {
        Self(SplitObject { body: Vec::new(), metadata: self.0.metadata.clone() })
    }
}

/// The labels or the annotations of a [`RawObject`], as keys and values.
#[derive(Default)]
pub struct Strings<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl Strings<'_> {
    /// The value under `key`.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.0.iter().find(|(name, _)| name == key).map(|(_, value)| &**value)
    }
}

fn json_under<'a>(members: &[Member<'a>], key: &str) -> Option<&'a str> {
    members.iter().find(|member| member.key == key).map(|member| member.text)
}

fn string_under<'a>(members: &[Member<'a>], key: &str) -> Option<Cow<'a, str>> {
    decode_string(json_under(members, key)?)
}

fn decode_string(json: &str) -> Option<Cow<'_, str>> {
    Reader::whole(json, Reader::string)
}

/// Appends `member` to the map that is open at the end of `out`.
fn append_member(out: &mut Vec<u8>, member: &Member<'_>) {
    let is_first = out.last() == Some(&b'{');
    if !is_first {
        out.push(b',');
    }
    quote(out, &member.key);
    out.push(b':');
    out.extend_from_slice(member.text.as_bytes());
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn compacting_drops_managed_fields_and_adds_the_type() {
        let metadata = json!({
            "name": "a", "labels": {"k\"": "v\n"}, "finalizers": ["x/y"], "managedFields": [{}],
        });
        let sent =
            json!({"metadata": metadata, "da\"ta": {"metadata": {"managedFields": 1}}}).to_string();
        let raw = RawObject::parse(sent.as_bytes()).unwrap();
        assert_eq!(raw.strings("labels").get("k\""), Some("v\n"));
        assert!(raw.has_finalizer("x/y") && !raw.has_finalizer("x/z"));
        assert_eq!(
            serde_json::from_slice::<Value>(&raw.compact("v1", "ConfigMap")).unwrap(),
            json!({
                "apiVersion": "v1", "kind": "ConfigMap",
                "da\"ta": {"metadata": {"managedFields": 1}},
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
