//! An object's JSON, split into members that are each decoded when they are first asked for.
//!
//! Most turns read a name, a version and the status. To build and free a tree of all the rest
//! would cost more than the planning.

use std::{ops::Range, sync::OnceLock};

use serde_json::Value;

use super::shape::{self, Shape};
use crate::wire::Wire;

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
    value: Range<usize>,
    shape: Shape,
    decoded: OnceLock<Value>,
}

/// One member of an [`Outline`].
#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    json: &'a str,
    place: &'a Place,
}

impl Outline {
    /// `None` unless all of it is sure to decode.
    pub(super) fn of(json: &[u8]) -> Option<Self> {
        let json = std::str::from_utf8(json).ok()?;
        let wire: Wire = serde_json::from_str(json).ok()?;
        // A key with an escape is a copy, and so has no place in the text.
        let range = |piece: &str| {
            let start = piece.as_ptr().addr().checked_sub(json.as_ptr().addr())?;
            Some(start..start + piece.len()).filter(|range| range.end <= json.len())
        };
        let [body, metadata] = wire.levels().map(|members| {
            let mut places = Vec::with_capacity(members.len());
            for (key, value) in members {
                let shape = shape::of(value).filter(|_| !key.starts_with('$'))?;
                places.push(Place {
                    key: range(key)?,
                    value: range(value)?,
                    shape,
                    decoded: OnceLock::new(),
                });
            }
            Some(places)
        });
        Some(Self { body: body?, metadata: metadata.filter(|places| !places.is_empty())?, json: json.into() })
    }

    pub(super) fn decode(&self) -> Value {
        serde_json::from_str(&self.json).unwrap_or_default()
    }

    pub(super) fn body(&self) -> impl Iterator<Item = Member<'_>> {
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

    fn text(self) -> &'a str {
        &self.json[self.place.value.clone()]
    }

    pub(super) fn canonical_text(self) -> Option<&'a str> {
        (self.place.shape == Shape::Canonical).then(|| self.text())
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
