//! What can be told about valid JSON text without decoding it.

use std::ops::Range;

/// Well within what serde_json decodes.
const DEEPEST: u8 = 64;
/// Any whole number this short fits an `i64`.
const LONGEST_NUMBER: usize = 18;
/// serde_json gives keys that begin like this a meaning of its own.
const RESERVED: &[u8] = b"$serde_json";

/// A walk through the text. It gives up, with `None`, at anything unusual: only decoding tells whether that works.
pub(super) struct Scan<'a> {
    length: usize,
    rest: &'a [u8],
    /// Whether the value in hand has the form that a digest would give it.
    canonical: bool,
}

/// Where a value is in the text.
#[derive(Clone, Debug)]
pub(super) struct Span {
    pub(super) range: Range<usize>,
    /// It has the form that a digest would give it, as the parts of a custom resource mostly have.
    pub(super) canonical: bool,
}

impl<'a> Scan<'a> {
    pub(super) fn new(json: &'a str) -> Self {
        Self { length: json.len(), rest: json.as_bytes(), canonical: true }
    }

    /// Walks a map. `member` gets each key's place, and must walk the value.
    pub(super) fn members(
        &mut self,
        mut member: impl FnMut(&mut Self, Range<usize>) -> Option<()>,
    ) -> Option<()> {
        self.skip(b'{')?;
        self.items(b'}', |scan| {
            let start = scan.position() + 1;
            let key = scan.key().filter(|key| !key.contains(&b'\\'))?;
            member(scan, start..start + key.len())
        })
    }

    /// Walks a value that is sure to decode.
    pub(super) fn span(&mut self) -> Option<Span> {
        let start = self.position();
        self.canonical = true;
        self.value(DEEPEST)?;
        Some(Span { range: start..self.position(), canonical: self.canonical })
    }

    fn position(&self) -> usize {
        self.length - self.rest.len()
    }

    fn value(&mut self, levels_left: u8) -> Option<()> {
        if self.skip(b'[').is_some() {
            self.items(b']', |scan| scan.value(levels_left.checked_sub(1)?))
        } else if self.skip(b'{').is_some() {
            let mut last = None;
            self.items(b'}', |scan| {
                let key = scan.key()?;
                // An escape does not sort as what it stands for.
                scan.canonical &= last.replace(key) < Some(key) && !key.contains(&b'\\');
                scan.value(levels_left.checked_sub(1)?)
            })
        } else if self.rest.starts_with(b"\"") {
            self.string().map(drop)
        } else {
            self.scalar()
        }
    }

    fn key(&mut self) -> Option<&'a [u8]> {
        let key = self.string().filter(|key| !key.starts_with(RESERVED))?;
        self.skip(b':').map(|()| key)
    }

    fn items(&mut self, end: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        while self.skip(end).is_none() {
            item(self)?;
            self.skip(b',');
        }
        Some(())
    }

    fn skip(&mut self, byte: u8) -> Option<()> {
        self.rest = self.rest.strip_prefix(&[byte])?;
        Some(())
    }

    /// The text between the quotes, still escaped.
    fn string(&mut self) -> Option<&'a [u8]> {
        self.skip(b'"')?;
        let start = self.rest;
        loop {
            self.rest = match &self.rest[memchr::memchr2(b'"', b'\\', self.rest)?..] {
                [b'"', after @ ..] => {
                    self.rest = after;
                    return Some(&start[..start.len() - after.len() - 1]);
                }
                [_, b'"' | b'\\' | b'n' | b'r' | b't', after @ ..] => after,
                // How the server writes `<`, `>` and `&`.
                [_, b'u', b'0', b'0', b'3', b'c' | b'e', after @ ..]
                | [_, b'u', b'0', b'0', b'2', b'6', after @ ..] => {
                    self.canonical = false;
                    after
                }
                _ => return None,
            };
        }
    }

    fn scalar(&mut self) -> Option<()> {
        let length = self.rest.iter().take_while(|byte| !matches!(byte, b',' | b']' | b'}')).count();
        let word = self.rest.split_off(..length)?;
        if matches!(word, b"true" | b"false" | b"null") {
            return Some(());
        }
        self.canonical &= word != b"-0" && !word.contains(&b'.');
        let is_plain = word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'.'));
        (is_plain && (1..=LONGEST_NUMBER).contains(&length)).then_some(())
    }
}
