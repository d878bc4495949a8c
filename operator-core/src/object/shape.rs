//! What can be told about valid JSON text without decoding it.

/// Well within what serde_json decodes.
const DEEPEST: u8 = 64;
/// Any whole number this short fits an `i64`.
const LONGEST_NUMBER: usize = 18;
/// serde_json gives keys that begin like this a meaning of its own.
const RESERVED: &[u8] = b"$serde_json";

/// The form of a text that is sure to decode.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Shape {
    /// It is what a digest would make of it, as the parts of a custom resource mostly are.
    Canonical,
    Other,
}

/// `None` for anything unusual: only decoding tells whether that works.
pub(super) fn of(json: &str) -> Option<Shape> {
    let mut scan = Scan { rest: json.as_bytes(), shape: Shape::Canonical };
    scan.value(DEEPEST)?;
    Some(scan.shape)
}

struct Scan<'a> {
    rest: &'a [u8],
    shape: Shape,
}

impl<'a> Scan<'a> {
    fn value(&mut self, levels_left: u8) -> Option<()> {
        match self.rest.first()? {
            b'"' => self.string().map(drop),
            b'[' => self.items(b']', |scan| scan.value(levels_left.checked_sub(1)?)),
            b'{' => {
                let mut last = None;
                self.items(b'}', |scan| {
                    let key = scan.string().filter(|key| !key.starts_with(RESERVED))?;
                    // An escape does not sort as what it stands for.
                    if last.replace(key) >= Some(key) || key.contains(&b'\\') {
                        scan.shape = Shape::Other;
                    }
                    scan.skip(b':')?;
                    scan.value(levels_left.checked_sub(1)?)
                })
            }
            _ => self.scalar(),
        }
    }

    fn items(&mut self, end: u8, mut item: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.rest.split_off_first();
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
                    self.shape = Shape::Other;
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
        if word == b"-0" || word.contains(&b'.') {
            self.shape = Shape::Other;
        }
        let is_plain = word.iter().all(|byte| matches!(byte, b'0'..=b'9' | b'-' | b'.'));
        (is_plain && (1..=LONGEST_NUMBER).contains(&length)).then_some(())
    }
}
