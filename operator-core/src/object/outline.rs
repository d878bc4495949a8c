//! An object's JSON, split into members that are each decoded when they are first asked for.
//!
//! Most turns read a name, a version and the status. To build and free a tree of all the rest
//! would cost more than the planning.

use std::{ops::Range, sync::OnceLock};

use serde_json::Value;

use super::scan::{Scan, Span};

#[derive(Clone, Debug)]
pub(super) struct Outline {
    json: Box<str>,
    /// The top level without `metadata`.
    body: Vec<Place>,
    metadata: Vec<Place>,
}

#[derive(Clone, Debug)]
struct Place {
    key: Range<usize>,
    value: Span,
    decoded: OnceLock<Value>,
}

/// One member of an [`Outline`].
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    json: &'a str,
    place: &'a Place,
}

impl Place {
    fn add(places: &mut Vec<Self>, scan: &mut Scan<'_>, key: Range<usize>) -> Option<()> {
        places.push(Self { key, value: scan.span()?, decoded: OnceLock::new() });
        Some(())
    }
}

impl Outline {
    /// Splits valid JSON. `None` unless all of it is sure to decode.
    pub(super) fn of(json: &[u8]) -> Option<Self> {
        let json = std::str::from_utf8(json).ok()?;
        let (mut body, mut metadata) = (Vec::with_capacity(5), None);
        Scan::new(json).members(|scan, key| {
            if &json[key.clone()] != "metadata" {
                return Place::add(&mut body, scan, key);
            }
            let places = metadata.insert(Vec::with_capacity(10));
            scan.members(|scan, key| Place::add(places, scan, key))
        })?;
        Some(Self { body, metadata: metadata?, json: json.into() })
    }

    pub(super) fn decode(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    pub(super) fn body(&self) -> impl Iterator<Item = Member<'_>> + Clone {
        self.body.iter().map(|place| Member { json: &self.json, place })
    }

    /// A member of the top level, other than `metadata`.
    pub(super) fn part(&self, key: &str) -> Option<Member<'_>> {
        self.find(&self.body, key)
    }

    pub(super) fn meta(&self, key: &str) -> Option<Member<'_>> {
        self.find(&self.metadata, key)
    }

    /// Of two with the same key the later counts, as in decoding.
    fn find<'a>(&'a self, places: &'a [Place], key: &str) -> Option<Member<'a>> {
        let is_it = |place: &&Place| place.key.len() == key.len() && self.json[place.key.clone()] == *key;
        places.iter().rfind(is_it).map(|place| Member { json: &self.json, place })
    }
}

impl<'a> Member<'a> {
    pub(super) fn key(self) -> &'a str {
        &self.json[self.place.key.clone()]
    }

    pub(super) fn text(self) -> &'a str {
        &self.json[self.place.value.range.clone()]
    }

    pub(super) fn is_canonical(self) -> bool {
        self.place.value.canonical
    }

    pub(super) fn value(self) -> &'a Value {
        self.place.decoded.get_or_init(|| serde_json::from_str(self.text()).unwrap_or_default())
    }

    pub(super) fn as_str(self) -> Option<&'a str> {
        match self.text().strip_prefix('"')?.strip_suffix('"')? {
            plain if !plain.contains('\\') => Some(plain),
            _ => self.value().as_str(),
        }
    }
}
