//! An object's JSON text, split into *members* (a key with its value) that are each decoded on
//! first use. `Object` is built on this.
//!
//! Most of the time the operator reads only an object's name, its version and its status. Compared
//! with decoding the whole object, this saves 6% of the CPU in the benchmark of
//! docs/performance.md.
//!
//! A [`LazyJson`] gives the same answers as the decoded object would. Its syntax and depth are
//! checked when it is made, so the methods that decode later return no error.

use std::{
    borrow::Cow,
    ops::Range,
    sync::{Arc, OnceLock},
};

use serde_json::Value;

use crate::json::{
    self, Reader,
    split::{Member, SplitObject},
};

/// Room for `apiVersion`, `kind` and three more, such as a Secret's `data`, `type` and `immutable`.
const USUAL_BODY_MEMBERS: usize = 5;

/// The text of one object, and where its members are. In this file, the *body* is the whole top
/// level except `metadata`, so it includes `kind` and `status`.
#[derive(Clone, Debug)]
pub(crate) struct LazyJson {
    /// Valid UTF-8. It is usually shared with the runtime's cache of objects.
    json: Arc<[u8]>,
    members: SplitObject<LazyMember>,
}

/// Where a key and its value are in the object's text.
#[derive(Clone, Debug)]
struct LazyMember {
    /// The position of the key, without its quotes.
    key: Range<usize>,
    /// The position of the value's JSON text.
    text: Range<usize>,
    /// The value, once somebody has asked for it.
    decoded: OnceLock<Value>,
}

impl LazyMember {
    /// Locates `member` in `json`, from which it was split. `None` if the key has an escape or the
    /// value nests too deeply.
    fn locate(json: &str, member: Member<'_>) -> Option<Self> {
        // A key with an escape has been copied, so it has no place in the text.
        let Cow::Borrowed(key) = member.key else { return None };
        // Decoding on first use must not fail, so a member that may nest too deeply is decoded now.
        // Only decoding can tell for certain.
        let decoded = if json::may_be_too_deep(member.text) {
            OnceLock::from(json::parse_member(member.text)?)
        } else {
            OnceLock::new()
        };
        Some(Self { key: range_in(json, key), text: range_in(json, member.text), decoded })
    }
}

/// The position of `part`, which must be a slice of `whole`.
fn range_in(whole: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

impl LazyJson {
    /// Splits an object without copying its text. `None` for the rare object that has to be decoded
    /// whole: one that lacks `metadata`, has an escape in a key, or nests too deeply.
    pub(crate) fn of(shared: &Arc<[u8]>) -> Option<Self> {
        let json = str::from_utf8(shared).ok()?;
        let members = Reader::whole(json, |reader| {
            SplitObject::read(reader, USUAL_BODY_MEMBERS, |member| LazyMember::locate(json, member))
        })?;
        if members.metadata.is_empty() {
            return None;
        }
        Some(Self { json: shared.clone(), members })
    }

    /// The whole object as text.
    pub(crate) fn json(&self) -> &Arc<[u8]> {
        &self.json
    }

    /// Decodes the whole object.
    pub(crate) fn decode(&self) -> Value {
        decode_checked(&self.json)
    }

    /// The keys of the body.
    pub(crate) fn keys(&self) -> impl Iterator<Item = &str> {
        self.members.body.iter().map(|member| self.str_at(&member.key))
    }

    /// A value of the body, such as `spec`.
    pub(crate) fn part(&self, key: &str) -> Option<&Value> {
        let member = self.find(&self.members.body, key)?;
        Some(self.value(member))
    }

    /// A value of the body as text.
    pub(crate) fn part_text(&self, key: &str) -> Option<&[u8]> {
        let member = self.find(&self.members.body, key)?;
        Some(self.bytes_at(&member.text))
    }

    /// The object's `kind`.
    pub(crate) fn kind(&self) -> Option<&str> {
        self.string(self.find(&self.members.body, "kind")?)
    }

    /// A value in `metadata`, such as `labels`.
    pub(crate) fn meta(&self, key: &str) -> Option<&Value> {
        let member = self.find(&self.members.metadata, key)?;
        Some(self.value(member))
    }

    /// A string in `metadata`, such as `name`.
    pub(crate) fn meta_string(&self, key: &str) -> Option<&str> {
        self.string(self.find(&self.members.metadata, key)?)
    }

    /// Whether `metadata` has a map under `key`. The map is not decoded.
    pub(crate) fn has_map_in_metadata(&self, key: &str) -> bool {
        let member = self.find(&self.members.metadata, key);
        member.is_some_and(|member| self.bytes_at(&member.text).starts_with(b"{"))
    }

    /// The member with this key. If a key occurs twice, the later member counts, as in decoding.
    fn find<'a>(&self, members: &'a [LazyMember], key: &str) -> Option<&'a LazyMember> {
        members.iter().rfind(|member| {
            member.key.len() == key.len() && self.bytes_at(&member.key) == key.as_bytes()
        })
    }

    fn value<'a>(&self, member: &'a LazyMember) -> &'a Value {
        member.decoded.get_or_init(|| decode_checked(self.bytes_at(&member.text)))
    }

    /// The member's value, if it is a string. Only a string with escapes has to be decoded.
    fn string<'a>(&'a self, member: &'a LazyMember) -> Option<&'a str> {
        let unquoted = self.str_at(&member.text).strip_prefix('"')?.strip_suffix('"')?;
        if unquoted.contains('\\') { self.value(member).as_str() } else { Some(unquoted) }
    }

    fn bytes_at(&self, range: &Range<usize>) -> &[u8] {
        &self.json[range.clone()]
    }

    fn str_at(&self, range: &Range<usize>) -> &str {
        // Each range was taken from a `str`, so this cannot fail.
        str::from_utf8(self.bytes_at(range)).unwrap_or_default()
    }
}

/// Decodes text whose syntax and depth [`LazyJson::of`] has checked. What could still fail, such as
/// the number `1e999`, is refused by the API server too, and would read as null.
fn decode_checked(json: &[u8]) -> Value {
    json::parse(json).unwrap_or(Value::Null)
}
