//! An object's JSON, split into members that are each decoded on first use.
//!
//! Most passes read only a name, a version and the status. Compared with decoding the whole object,
//! this saves 6% of the CPU in the benchmark of docs/performance.md.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, OnceLock},
};

use serde_json::Value;

use crate::json::{self, Reader};

#[derive(Clone, Debug)]
pub(crate) struct LazyJson {
    /// Valid UTF-8, and mostly the store's own copy.
    json: Arc<[u8]>,
    /// The top level without `metadata`.
    body: Vec<Member>,
    metadata: Vec<Member>,
}

/// Where a key and its value are in the text.
#[derive(Clone, Debug)]
struct Member {
    key: Range<usize>,
    text: Range<usize>,
    decoded: OnceLock<Value>,
}

impl Member {
    fn read(json: &str, reader: &mut Reader<'_>, key: Cow<'_, str>) -> Option<Self> {
        let Cow::Borrowed(key) = key else { return None };
        let (text, decoded) = (reader.skip()?, OnceLock::new());
        // Deep values are decoded now, since a decoding failure must be known when the object is
        // parsed.
        if json::may_be_too_deep(text) {
            decoded.set(json::parse_member(text)?).ok()?;
        }
        let place = |part: &str| {
            let start = part.as_ptr().addr() - json.as_ptr().addr();
            start..start + part.len()
        };
        Some(Self { key: place(key), text: place(text), decoded })
    }
}

impl LazyJson {
    /// `None` for the rare object that has to be decoded whole: one with an escape in a key, say.
    pub(crate) fn of(shared: &Arc<[u8]>) -> Option<Self> {
        let json = str::from_utf8(shared).ok()?;
        let (mut body, mut metadata) = (Vec::with_capacity(5), Vec::with_capacity(10));
        Reader::whole(json, |reader| {
            reader.map(|reader, key| match &*key {
                "metadata" => reader
                    .map(|reader, key| Member::read(json, reader, key).map(|it| metadata.push(it))),
                _ => Member::read(json, reader, key).map(|it| body.push(it)),
            })
        })?;
        (!metadata.is_empty()).then(|| Self { body, metadata, json: shared.clone() })
    }

    pub(crate) fn json(&self) -> &Arc<[u8]> {
        &self.json
    }

    /// The keys and the texts of the top level without `metadata`, and those of `metadata`.
    pub(crate) fn texts(&self) -> [impl Iterator<Item = (&[u8], &[u8])>; 2] {
        [&self.body, &self.metadata].map(|members| {
            members
                .iter()
                .map(|member| (&self.json[member.key.clone()], &self.json[member.text.clone()]))
        })
    }

    fn text(&self, place: &Range<usize>) -> &str {
        str::from_utf8(&self.json[place.clone()]).unwrap_or_default()
    }

    pub(crate) fn decode(&self) -> Value {
        json::parse(&*self.json).unwrap_or_default()
    }

    /// The keys of the top level, other than `metadata`.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.body.iter().map(|member| self.text(&member.key))
    }

    pub(crate) fn part(&self, key: &str) -> Option<&Value> {
        self.find(&self.body, key).map(|member| self.value(member))
    }

    pub(crate) fn part_text(&self, key: &str) -> Option<&[u8]> {
        self.find(&self.body, key).map(|member| &self.json[member.text.clone()])
    }

    pub(crate) fn meta(&self, key: &str) -> Option<&Value> {
        self.find(&self.metadata, key).map(|member| self.value(member))
    }

    pub(crate) fn has_map_in_metadata(&self, key: &str) -> bool {
        self.find(&self.metadata, key)
            .is_some_and(|member| self.json[member.text.clone()].starts_with(b"{"))
    }

    pub(crate) fn kind(&self) -> Option<&str> {
        self.string(self.find(&self.body, "kind")?)
    }

    pub(crate) fn meta_text(&self, key: &str) -> Option<&str> {
        self.string(self.find(&self.metadata, key)?)
    }

    /// If a key occurs twice the later one counts, as in decoding.
    fn find<'a>(&self, members: &'a [Member], key: &str) -> Option<&'a Member> {
        members.iter().rfind(|member| {
            member.key.len() == key.len() && self.json[member.key.clone()] == *key.as_bytes()
        })
    }

    fn value<'a>(&self, member: &'a Member) -> &'a Value {
        member
            .decoded
            .get_or_init(|| json::parse(&self.json[member.text.clone()]).unwrap_or_default())
    }

    fn string<'a>(&'a self, member: &'a Member) -> Option<&'a str> {
        match self.text(&member.text).strip_prefix('"')?.strip_suffix('"')? {
            plain if !plain.contains('\\') => Some(plain),
            _ => self.value(member).as_str(),
        }
    }
}
