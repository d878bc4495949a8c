//! Reading, patching and digesting the JSON of Kubernetes objects.
//!
//! An operator sees far more JSON than it needs: of most watch events it only reads the name and
//! the `resourceVersion`. So this file's `Reader` goes through JSON text one level at a time, and
//! the parts that nobody asks for are never decoded.
//!
//! serde_json checks the syntax and decodes scalars, but maps are read here. serde_json reserves
//! some keys, such as `$serde_json::private::RawValue`: its `RawValue` refuses a map with such a
//! key, and its `Value` misreads the map. Any user can put such a key in an object, so always
//! decode a cluster's objects with [`parse`].
//!
//! A *member* is one key of a JSON map, together with its value.

pub mod digest;
mod escape;
pub(crate) mod float;
pub mod json_patch;
pub(crate) mod lazy;
pub(crate) mod leaves;
pub(crate) mod outline;
pub mod patch;
pub mod raw;
mod split;

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

pub(crate) use self::escape::quote;
pub use self::escape::to_yaml_safe;

/// How many maps and lists may lie inside each other. This is serde_json's limit too, so that what
/// decodes here can also decode as a handler's type.
const MAX_DEPTH: u8 = 127;

/// The depth that is left for a member of an object or of its `metadata`, which lies up to two
/// levels down.
const MAX_DEPTH_OF_MEMBER: u8 = MAX_DEPTH - 2;

/// The depth that is left for a value inside a record, whose own structure takes five levels. The
/// *record* is the annotation in which an operator stores its progress.
const MAX_DEPTH_IN_RECORD: u8 = MAX_DEPTH - 5;

/// How every record begins, whatever its format. By this text, operators recognise each other's
/// records and ignore them.
pub(crate) const RECORD_SIGNATURE: &str = "{\"v\":";

/// A position in JSON text. Each method reads one value and moves past it, or returns `None` if
/// the value is malformed.
pub(crate) struct Reader<'a> {
    /// The text that has not been read yet.
    rest: &'a str,
}

/// A JSON string, borrowed from the text unless it has escapes. A bare `Cow` would always copy.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Reader<'a> {
    /// Reads `json` with `read`. Returns `None` if `read` fails or leaves text over.
    pub(crate) fn whole<T>(json: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut reader = Self { rest: json };
        let value = read(&mut reader)?;
        if reader.peek().is_some() {
            return None;
        }
        Some(value)
    }

    /// Reads a map; null counts as an empty map. `member` is called with each key, and must read or
    /// skip that key's value.
    pub(crate) fn map(
        &mut self,
        mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Option<()>,
    ) -> Option<()> {
        self.sequence(b'{', b'}', |reader| {
            let key = reader.string()?;
            if !reader.consume(b':') {
                return None;
            }
            member(reader, key)
        })
    }

    /// Reads a list, each item with `item`; null counts as an empty list.
    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        self.sequence(b'[', b']', |reader| {
            items.push(item(reader)?);
            Some(())
        })?;
        Some(items)
    }

    /// Reads a string. It is copied only if it has escapes.
    pub(crate) fn string(&mut self) -> Option<Cow<'a, str>> {
        let Text(text) = self.decode()?;
        Some(text)
    }

    /// Skips a value of any depth, and returns its text.
    pub(crate) fn skip(&mut self) -> Option<&'a str> {
        let start = self.rest.trim_ascii_start();
        self.rest = start;
        self.decode::<IgnoredAny>()?;
        Some(&start[..start.len() - self.rest.len()])
    }

    /// Decodes a value with serde_json. `T` must not contain a `Value`, because serde_json would
    /// misread its reserved keys there.
    pub(crate) fn decode<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = values.next()?.ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(value)
    }

    /// Decodes a value whose maps and lists are at most `depth_left` levels deep.
    fn value(&mut self, depth_left: u8) -> Option<Value> {
        match self.peek()? {
            b'{' => {
                let depth_left = depth_left.checked_sub(1)?;
                let mut members = Map::new();
                self.map(|reader, key| {
                    members.insert(key.into(), reader.value(depth_left)?);
                    Some(())
                })?;
                Some(Value::Object(members))
            }
            b'[' => {
                let depth_left = depth_left.checked_sub(1)?;
                self.list(|reader| reader.value(depth_left)).map(Value::Array)
            }
            _ => self.decode(),
        }
    }

    /// Reads what maps and lists have in common: `open`, items with commas between them, `close`.
    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if !self.consume(open) {
            // Only null decodes as `()`. Go writes null for a map or a list that was never filled.
            return self.decode::<()>();
        }
        if self.consume(close) {
            return Some(());
        }
        loop {
            item(self)?;
            if !self.consume(b',') {
                return if self.consume(close) { Some(()) } else { None };
            }
        }
    }

    /// Moves past `punctuation` if it comes next, and says whether it did.
    fn consume(&mut self, punctuation: u8) -> bool {
        let is_next = self.peek() == Some(punctuation);
        if is_next {
            self.rest = &self.rest[1..];
        }
        is_next
    }

    /// Moves past white space, and returns the next byte without reading it.
    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }
}

/// Decodes JSON that may contain users' objects. `None` if it is malformed or nests too deeply.
pub fn parse(json: impl AsRef<[u8]>) -> Option<Value> {
    let text = str::from_utf8(json.as_ref()).ok()?;
    Reader::whole(text, |reader| reader.value(MAX_DEPTH))
}

/// Like [`parse`], for the value of a member of an object or of its `metadata`. What this accepts
/// is also shallow enough to be decoded as part of the whole object.
pub(crate) fn parse_member(json: &str) -> Option<Value> {
    Reader::whole(json, |reader| reader.value(MAX_DEPTH_OF_MEMBER))
}

/// Whether `json` may nest too deeply for [`parse_member`]. This only counts brackets: `false` is
/// certain, and `true` means that the caller must decode the text to know.
pub(crate) fn may_be_too_deep(json: &str) -> bool {
    if is_too_short_to_exceed(json, MAX_DEPTH_OF_MEMBER) {
        return false;
    }
    let opening_brackets = json.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count();
    opening_brackets > usize::from(MAX_DEPTH_OF_MEMBER)
}

/// Whether `json` is too short to nest more than `depth` levels. Each level takes two brackets.
fn is_too_short_to_exceed(json: &str, depth: u8) -> bool {
    json.len() <= 2 * usize::from(depth)
}

/// Whether this JSON can be read back from inside a record. Records are decoded by serde_json,
/// which misreads its reserved keys and limits the depth.
pub(crate) fn is_safe_in_a_record(json: &str) -> bool {
    if json.contains("\"$serde_json::") {
        return false;
    }
    is_too_short_to_exceed(json, MAX_DEPTH_IN_RECORD)
        || Reader::whole(json, |reader| reader.value(MAX_DEPTH_IN_RECORD)).is_some()
}

/// The text of the value at the path `keys`, such as `["spec", "size"]`. `None` if the value is
/// absent or null, or if the JSON is malformed.
pub fn find<'a>(json: &'a [u8], keys: &[&str]) -> Option<&'a str> {
    let mut text = str::from_utf8(json).ok()?;
    for key in keys {
        text = find_member(text, key)?;
        if text == "null" {
            return None;
        }
    }
    Some(text)
}

/// The text of the first value that `map` has under the key `wanted`.
fn find_member<'a>(map: &'a str, wanted: &str) -> Option<&'a str> {
    let mut found = None;
    Reader::whole(map, |reader| {
        reader.map(|reader, key| {
            let text = reader.skip()?;
            if found.is_none() && key == wanted {
                found = Some(text);
            }
            Some(())
        })
    })?;
    found
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_reserved_key_is_a_key_like_any_other() {
        let value = json!({"a": {"$serde_json::private::RawValue": "1"}});
        assert_ne!(serde_json::from_str::<Value>(&value.to_string()).ok().as_ref(), Some(&value));
        assert_eq!(parse(value.to_string()), Some(value));
    }

    #[test]
    fn damaged_text_is_accepted_or_refused_as_serde_json_does() {
        let sample = br#"{"a":[1,-2.5e3,true,null,[],{}], "b\n":{"c":"\u00e9\"","d":[{"e":0}]}}"#;
        let mut rng = fastrand::Rng::with_seed(1);
        let mut accepted = 0;
        for _ in 0..20_000 {
            let mut text = sample.to_vec();
            for _ in 0..rng.u8(..3) {
                let place = rng.usize(..text.len());
                match rng.choice(b"{}[],:\"\\ 1n---") {
                    Some(b'-') | None => {
                        text.remove(place);
                    }
                    Some(byte) => text.insert(place, *byte),
                }
            }
            let expected = serde_json::from_slice::<Value>(&text).ok();
            accepted += usize::from(expected.is_some());
            assert_eq!(parse(&text), expected, "{}", String::from_utf8_lossy(&text));
        }
        assert!((5000..15_000).contains(&accepted), "{accepted}");
    }

    #[test]
    fn the_depth_limit_is_serde_jsons() {
        for depth in [127, 128] {
            let text = format!("{}{}", "[".repeat(depth), "]".repeat(depth));
            assert_eq!(parse(&text).is_some(), depth == 127);
            assert_eq!(serde_json::from_str::<Value>(&text).is_ok(), depth == 127);
        }
    }
}
