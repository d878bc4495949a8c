//! Reads JSON text one level at a time, so that the parts that nobody needs are never decoded.
//!
//! serde_json checks the syntax and decodes scalars, but maps are read here. Its `RawValue` refuses
//! a map with one of its reserved keys, and its `Value` misreads one. Any user can put such a key
//! in an object.

pub mod digest;
pub(crate) mod float;
pub mod json_patch;
pub(crate) mod lazy;
pub mod patch;
pub mod raw;

use std::borrow::Cow;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Map, Value};

/// The same limit as serde_json's, so that what decodes here can also decode as a handler's type.
const MAX_DEPTH: u8 = 127;

/// How every record of every format begins, so that operators can ignore each other's.
pub(crate) const RECORD_SIGNATURE: &str = "{\"v\":";

/// A position in JSON text. Each method reads one value, and returns `None` if it is malformed.
pub(crate) struct Reader<'a> {
    rest: &'a str,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Reader<'a> {
    /// Reads `json` with `read`, which must leave nothing over.
    pub(crate) fn whole<T>(json: &'a str, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut reader = Self { rest: json };
        read(&mut reader).filter(|_| reader.peek().is_none())
    }

    /// Reads a map; null counts as an empty one. `member` gets each key, and must read the value.
    pub(crate) fn map(
        &mut self,
        mut member: impl FnMut(&mut Self, Cow<'a, str>) -> Option<()>,
    ) -> Option<()> {
        self.sequence(b'{', b'}', |reader| {
            let key = reader.string()?;
            reader.punctuation(b':')?;
            member(reader, key)
        })
    }

    /// Reads a list; null counts as an empty one.
    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        let mut items = Vec::new();
        self.sequence(b'[', b']', |reader| item(reader).map(|item| items.push(item)))?;
        Some(items)
    }

    pub(crate) fn string(&mut self) -> Option<Cow<'a, str>> {
        self.decode().map(|Text(text)| text)
    }

    /// Skips a value of any depth, and returns its text.
    pub(crate) fn skip(&mut self) -> Option<&'a str> {
        self.peek();
        let start = self.rest;
        self.decode::<IgnoredAny>()?;
        Some(&start[..start.len() - self.rest.len()])
    }

    /// Decodes a value with serde_json. `T` must not hold a `Value`.
    pub(crate) fn decode<T: Deserialize<'a>>(&mut self) -> Option<T> {
        let mut values = serde_json::Deserializer::from_str(self.rest).into_iter();
        let value = values.next()?.ok()?;
        self.rest = &self.rest[values.byte_offset()..];
        Some(value)
    }

    fn value(&mut self, depth_left: u8) -> Option<Value> {
        match self.peek()? {
            b'{' => {
                let depth_left = depth_left.checked_sub(1)?;
                let mut members = Map::new();
                self.map(|reader, key| {
                    members.insert(key.into(), reader.value(depth_left)?);
                    Some(())
                })?;
                Some(members.into())
            }
            b'[' => {
                let depth_left = depth_left.checked_sub(1)?;
                self.list(|reader| reader.value(depth_left)).map(Value::Array)
            }
            _ => self.decode(),
        }
    }

    fn sequence(
        &mut self,
        open: u8,
        close: u8,
        mut item: impl FnMut(&mut Self) -> Option<()>,
    ) -> Option<()> {
        if self.punctuation(open).is_none() {
            return self.decode::<()>();
        }
        if self.punctuation(close).is_some() {
            return Some(());
        }
        loop {
            item(self)?;
            if self.punctuation(b',').is_none() {
                return self.punctuation(close);
            }
        }
    }

    fn punctuation(&mut self, byte: u8) -> Option<()> {
        (self.peek()? == byte).then(|| self.rest = &self.rest[1..])
    }

    fn peek(&mut self) -> Option<u8> {
        self.rest = self.rest.trim_ascii_start();
        self.rest.bytes().next()
    }
}

/// Decodes JSON that may hold users' objects. `None` if it is malformed or nests too deeply.
pub fn parse(json: impl AsRef<[u8]>) -> Option<Value> {
    Reader::whole(str::from_utf8(json.as_ref()).ok()?, |reader| reader.value(MAX_DEPTH))
}

/// Like [`parse`] for a member of an object or of its `metadata`, which lies up to two levels down.
pub(crate) fn parse_member(json: &str) -> Option<Value> {
    Reader::whole(json, |reader| reader.value(MAX_DEPTH - 2))
}

/// `false` if [`parse_member`] is sure not to find this text too deep.
pub(crate) fn may_be_too_deep(json: &str) -> bool {
    let limit = usize::from(MAX_DEPTH - 2);
    json.len() > 2 * limit
        && json.bytes().filter(|byte| matches!(byte, b'[' | b'{')).count() > limit
}

/// The text of the value at `keys`, if there is one and it is not null.
pub fn find<'a>(json: &'a [u8], keys: &[&str]) -> Option<&'a str> {
    keys.iter().try_fold(str::from_utf8(json).ok()?, |json, wanted| {
        let mut found = None;
        Reader::whole(json, |reader| {
            reader.map(|reader, key| {
                let text = reader.skip()?;
                found = found.or((key == *wanted).then_some(text));
                Some(())
            })
        })?;
        found.filter(|text| *text != "null")
    })
}

/// Whether this JSON can be read back from inside a record. serde_json reads those: it misreads its
/// reserved keys, and limits the depth.
pub(crate) fn is_safe_in_a_record(json: &str) -> bool {
    const DEPTH_LEFT: u8 = MAX_DEPTH - 5;
    let is_short = json.len() <= 2 * usize::from(DEPTH_LEFT);
    !json.contains("\"$serde_json::")
        && (is_short || Reader::whole(json, |it| it.value(DEPTH_LEFT)).is_some())
}

/// JSON that means the same as YAML, which is how the server reads the body of an apply. YAML
/// refuses some characters that JSON leaves unescaped, and takes others for line breaks.
pub fn to_yaml_safe(value: &Value) -> Vec<u8> {
    let json = serde_json::to_string(value).unwrap_or_default();
    if json.is_ascii() && !json.contains('\u{7f}') {
        return json.into_bytes();
    }
    let is_unsafe = |c: char| {
        matches!(
            c,
            '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
        )
    };
    let mut safe = String::with_capacity(json.len());
    let mut copied = 0;
    for (at, found) in json.char_indices().filter(|(_, c)| is_unsafe(*c)) {
        safe.extend([&json[copied..at], &format!("\\u{:04x}", u32::from(found))]);
        copied = at + found.len_utf8();
    }
    safe.push_str(&json[copied..]);
    safe.into_bytes()
}

/// Appends `text` as a JSON string.
pub(crate) fn quote(out: &mut Vec<u8>, text: &str) {
    // No early exit, so that the check is vectorised.
    if text
        .bytes()
        .fold(true, |plain, byte| plain & (byte >= b' ') & (byte != b'"') & (byte != b'\\'))
    {
        return [b"\"", text.as_bytes(), b"\""]
            .into_iter()
            .for_each(|piece| out.extend_from_slice(piece));
    }
    // Writing a string to memory cannot fail.
    let _ = serde_json::to_writer(out, text);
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
        let (mut rng, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut text = sample.to_vec();
            for _ in 0..rng.u8(..3) {
                let place = rng.usize(..text.len());
                match rng.choice(b"{}[],:\"\\ 1n---") {
                    Some(b'-') | None => drop(text.remove(place)),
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
