//! JSON whose maps and lists are split up, and whose scalars stay text.
//!
//! To tell whether a child (an object that a handler made) must be applied again, the operator
//! compares the desired object, the live object and its `managedFields`. That walks the keys of all
//! three, and needs almost none of their values decoded. An outline borrows its keys and scalars
//! from the text, so it costs a fraction of a `Value`.

use std::borrow::Cow;

use serde_json::Value;

use super::{MAX_DEPTH, Reader, patch};

/// Every whole number with this many digits fits an `i64`. A longer number may be decoded as a
/// float.
const MOST_EXACT_DIGITS: usize = 18;

/// One JSON value.
#[derive(Clone, Debug)]
pub(crate) enum Outline<'a> {
    /// The JSON text of a string, a number, a boolean or null.
    Scalar(Cow<'a, str>),
    List(Vec<Outline<'a>>),
    Map(Members<'a>),
}

/// The members of a map, sorted by key, with each key once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Members<'a>(Vec<(Cow<'a, str>, Outline<'a>)>);

impl<'a> Outline<'a> {
    /// Splits JSON text into its outline. `None` if the text is malformed or nests too deeply.
    pub(crate) fn parse(json: &'a str) -> Option<Self> {
        Reader::whole(json, |reader| Self::read(reader, MAX_DEPTH))
    }

    fn read(reader: &mut Reader<'a>, depth_left: u8) -> Option<Self> {
        match reader.peek()? {
            b'{' => {
                let depth_left = depth_left.checked_sub(1)?;
                let mut members = Members::default();
                reader.map(|reader, key| {
                    members.insert(key, Self::read(reader, depth_left)?);
                    Some(())
                })?;
                Some(Self::Map(members))
            }
            b'[' => {
                let depth_left = depth_left.checked_sub(1)?;
                reader.list(|reader| Self::read(reader, depth_left)).map(Self::List)
            }
            _ => Some(Self::Scalar(reader.skip()?.into())),
        }
    }

    /// The JSON string with this content.
    pub(crate) fn string(content: &str) -> Self {
        Self::Scalar(Value::from(content).to_string().into())
    }

    /// The content of a string.
    pub(crate) fn as_str(&self) -> Option<Cow<'_, str>> {
        match self {
            Self::Scalar(text) => Reader::whole(text, Reader::string),
            _ => None,
        }
    }

    /// A member of a map.
    pub(crate) fn get(&self, key: &str) -> Option<&Self> {
        match self {
            Self::Map(members) => members.get(key),
            _ => None,
        }
    }

    /// The items of a list; empty if this is not a list.
    pub(crate) fn items(&self) -> &[Self] {
        match self {
            Self::List(items) => items,
            _ => &[],
        }
    }

    pub(crate) fn is_null(&self) -> bool {
        matches!(self, Self::Scalar(text) if text == "null")
    }

    /// Whether both are the same scalar, even if they are spelled differently, like `1` and `1.0`.
    pub(crate) fn is_same_scalar(&self, other: &Outline<'_>) -> bool {
        let (Self::Scalar(left), Outline::Scalar(right)) = (self, other) else { return false };
        if left == right {
            return true;
        }
        if is_canonical_scalar(left) && is_canonical_scalar(right) {
            return false;
        }
        patch::same(&self.to_value(), &other.to_value())
    }

    pub(crate) fn to_value(&self) -> Value {
        match self {
            // Only a number beyond the range of `f64` fails to parse, and no serializer writes one.
            Self::Scalar(text) => super::parse(&**text).unwrap_or(Value::Null),
            Self::List(items) => items.iter().map(Self::to_value).collect(),
            Self::Map(members) => {
                members.iter().map(|(key, value)| (key, value.to_value())).collect()
            }
        }
    }
}

/// Whether the scalar is sure to be in its one standard spelling, so that it can be compared and
/// hashed as text. That is so for a string without escapes, for `true`, `false` and `null`, and for
/// a number that is only a few digits.
pub(super) fn is_canonical_scalar(text: &str) -> bool {
    match text.as_bytes() {
        [b'"', ..] => !text.contains('\\'),
        [b't' | b'f' | b'n', ..] => true,
        digits => digits.len() <= MOST_EXACT_DIGITS && digits.iter().all(u8::is_ascii_digit),
    }
}

impl<'a> Members<'a> {
    /// `Ok` with the index of `key`, or `Err` with the index at which `key` would be inserted.
    fn position(&self, key: &str) -> Result<usize, usize> {
        self.0.binary_search_by(|(known, _)| (**known).cmp(key))
    }

    pub(crate) fn get(&self, key: &str) -> Option<&Outline<'a>> {
        let (_, value) = &self.0[self.position(key).ok()?];
        Some(value)
    }

    /// The member whose key is `prefix` and then `key`, such as the `f:spec` of `managedFields`. It
    /// is found without allocating the joined key.
    pub(crate) fn get_prefixed(&self, prefix: &str, key: &str) -> Option<&Outline<'a>> {
        let position = self.0.binary_search_by(|(known, _)| match known.strip_prefix(prefix) {
            Some(rest) => rest.cmp(key),
            None => (**known).cmp(prefix),
        });
        let (_, value) = &self.0[position.ok()?];
        Some(value)
    }

    pub(crate) fn get_mut(&mut self, key: &str) -> Option<&mut Outline<'a>> {
        let position = self.position(key).ok()?;
        let (_, value) = &mut self.0[position];
        Some(value)
    }

    /// Sets a member. If a text has a key twice the later value counts, as in decoding.
    pub(crate) fn insert(&mut self, key: Cow<'a, str>, value: Outline<'a>) {
        // The keys of most maps come sorted, so the new member usually belongs at the end.
        if self.0.last().is_none_or(|(last, _)| *last < key) {
            self.0.push((key, value));
            return;
        }
        match self.position(&key) {
            Ok(position) => self.0[position].1 = value,
            Err(position) => self.0.insert(position, (key, value)),
        }
    }

    pub(crate) fn remove(&mut self, key: &str) -> Option<Outline<'a>> {
        let (_, value) = self.0.remove(self.position(key).ok()?);
        Some(value)
    }

    /// Removes the member `key`, and returns its members; empty if it is absent or not a map.
    pub(crate) fn take_map(&mut self, key: &str) -> Members<'a> {
        match self.remove(key) {
            Some(Outline::Map(members)) => members,
            _ => Members::default(),
        }
    }

    pub(crate) fn retain(&mut self, mut stays: impl FnMut(&str, &mut Outline<'a>) -> bool) {
        self.0.retain_mut(|(key, value)| stays(key, value));
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &Outline<'a>)> {
        self.0.iter().map(|(key, value)| (&**key, value))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
