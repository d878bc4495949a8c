//! Splits an object's JSON text into the [`Member`]s of its top level and those of its `metadata`.
//!
//! Those two levels have all that is needed to store and queue an object. The split reads the text
//! once, and decodes no value. `RawObject` builds on it for text that is borrowed from a reply, and
//! `LazyJson` for text that is shared with the runtime's cache of objects.

use std::borrow::Cow;

use crate::json::Reader;

/// Room for the members of a usual `metadata`, so that they take one allocation.
const USUAL_METADATA_MEMBERS: usize = 10;

/// One key of a map, and its value as JSON text.
#[derive(Clone)]
pub(super) struct Member<'a> {
    /// Borrowed from the text, unless the key has an escape.
    pub(super) key: Cow<'a, str>,
    pub(super) text: &'a str,
}

/// The members of an object, in the order of its text. `M` is the form in which they are stored.
#[derive(Clone, Debug)]
pub(super) struct SplitObject<M> {
    /// The top level without `metadata`: `apiVersion`, `kind`, `spec`, `status` and so on.
    pub(super) body: Vec<M>,
    /// Empty if the object has no `metadata`.
    pub(super) metadata: Vec<M>,
}

impl<M> Default for SplitObject<M> {
    fn default() -> Self {
        Self { body: Vec::new(), metadata: Vec::new() }
    }
}

impl<M> SplitObject<M> {
    /// Reads one object, with room for `body_capacity` members beside `metadata`. `convert` gives
    /// each member its stored form. `None` if the text is malformed, or if `convert` fails.
    pub(super) fn read<'a>(
        reader: &mut Reader<'a>,
        body_capacity: usize,
        convert: impl Fn(Member<'a>) -> Option<M>,
    ) -> Option<Self> {
        let mut body = Vec::with_capacity(body_capacity);
        let mut metadata = Vec::new();
        reader.map(|reader, key| {
            if key == "metadata" {
                metadata = read_members(reader, &convert)?;
            } else {
                body.push(convert(Member { key, text: reader.skip()? })?);
            }
            Some(())
        })?;
        Some(Self { body, metadata })
    }
}

/// Splits a map that lies inside `metadata`, such as the labels. `None` if `json` is not a map.
pub(super) fn split_map(json: &str) -> Option<Vec<Member<'_>>> {
    Reader::whole(json, |reader| read_members(reader, Some))
}

fn read_members<'a, M>(
    reader: &mut Reader<'a>,
    convert: impl Fn(Member<'a>) -> Option<M>,
) -> Option<Vec<M>> {
    let mut members = Vec::with_capacity(USUAL_METADATA_MEMBERS);
    reader.map(|reader, key| {
        members.push(convert(Member { key, text: reader.skip()? })?);
        Some(())
    })?;
    Some(members)
}
