//! Finds the tagged enums in a Rust value, by watching how the value serializes itself.
//!
//! [`Finder`] is a serde serializer that writes nothing. It follows structs and maps to know the
//! current path, and notes a [`Variant`] when it meets one of serde's three tagged forms:
//!
//! | Form | JSON | What the serializer is asked to write |
//! |---|---|---|
//! | External (the default) | `{"New": {..}}` | A variant, with `serialize_*_variant` |
//! | Internal (`tag`) | `{"t": "New", ..}` | A struct whose first field is a bare `str` |
//! | Adjacent (`tag`, `content`) | `{"t": "New", "c": {..}}` | See `serialize_field` below |
//!
//! An error from this serializer is no failure. It only means that there is nothing to find in the
//! current value, and is the cheapest way to skip a list.

use std::{borrow::Cow, fmt::Error};

use serde::{
    Serialize, Serializer,
    ser::{Impossible, SerializeMap, SerializeStruct, SerializeStructVariant},
};
use serde_json::Value;

use super::{Tag, Variant};

/// The state of one search.
#[derive(Default)]
pub(super) struct Finder {
    /// The keys that lead to the value that is being serialized.
    path: Vec<Cow<'static, str>>,
    found: Vec<Variant>,
    /// The name of the struct that has just begun, until its first field is serialized.
    struct_just_begun: Option<&'static str>,
    /// If the current field has serialized a unit variant, the name of that variant's enum. It is
    /// how an adjacent tag is recognised.
    enum_of_unit_variant: Option<&'static str>,
}

impl Finder {
    /// The tagged enums in `value`.
    pub(super) fn search(value: &impl Serialize) -> Vec<Variant> {
        let mut finder = Self::default();
        // An error means that `value` is a scalar or a list.
        let _ = value.serialize(&mut finder);
        finder.found
    }

    /// Notes that the value at the current path is an enum.
    fn note_enum(&mut self, tag: Tag) {
        self.found.push(Variant { path: self.path.clone(), tag });
    }

    /// Searches `value`, which is under `key` in the value at the current path.
    fn search_under<T: Serialize + ?Sized>(&mut self, key: Cow<'static, str>, value: &T) {
        let depth = self.path.len();
        self.path.push(key);
        // An error means that `value` is a scalar or a list.
        let _ = value.serialize(&mut *self);
        // One `pop` is not enough: a struct variant leaves its name on the path.
        self.path.truncate(depth);
    }
}

/// Implements the methods for values that have no enum to find: each stops with an error.
macro_rules! nothing_to_find {
    ($($name:ident($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $name(self, $(_: $argument),*) -> Result<$output, Error> {
            Err(Error)
        }
    )*};
}

/// The serializer for the items of a list or a tuple, which is never made.
type Skipped = Impossible<(), Error>;

impl Serializer for &mut Finder {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Skipped;
    type SerializeTuple = Skipped;
    type SerializeTupleStruct = Skipped;
    type SerializeTupleVariant = Skipped;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    nothing_to_find! {
        serialize_bool(bool) -> ();
        serialize_char(char) -> ();
        serialize_str(&str) -> ();
        serialize_bytes(&[u8]) -> ();
        serialize_i8(i8) -> ();
        serialize_i16(i16) -> ();
        serialize_i32(i32) -> ();
        serialize_i64(i64) -> ();
        serialize_u8(u8) -> ();
        serialize_u16(u16) -> ();
        serialize_u32(u32) -> ();
        serialize_u64(u64) -> ();
        serialize_f32(f32) -> ();
        serialize_f64(f64) -> ();
        serialize_none() -> ();
        serialize_unit() -> ();
        serialize_unit_struct(&'static str) -> ();
        serialize_seq(Option<usize>) -> Skipped;
        serialize_tuple(usize) -> Skipped;
        serialize_tuple_struct(&'static str, usize) -> Skipped;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _struct_name: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    /// A unit variant is a string in JSON, which a merge replaces whole. It matters only as the tag
    /// of an adjacently tagged enum.
    fn serialize_unit_variant(
        self,
        enum_name: &'static str,
        _index: u32,
        _variant: &'static str,
    ) -> Result<(), Error> {
        self.enum_of_unit_variant = Some(enum_name);
        Ok(())
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _enum_name: &'static str,
        _index: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        self.note_enum(Tag::OnlyKey);
        self.search_under(variant.into(), value);
        Ok(())
    }

    fn serialize_tuple_variant(
        self,
        _enum_name: &'static str,
        _index: u32,
        _variant: &'static str,
        _length: usize,
    ) -> Result<Skipped, Error> {
        self.note_enum(Tag::OnlyKey);
        Err(Error)
    }

    fn serialize_struct_variant(
        self,
        _enum_name: &'static str,
        _index: u32,
        variant: &'static str,
        _length: usize,
    ) -> Result<Self, Error> {
        self.note_enum(Tag::OnlyKey);
        self.path.push(variant.into());
        Ok(self)
    }

    fn serialize_map(self, _length: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, name: &'static str, _length: usize) -> Result<Self, Error> {
        self.struct_just_begun = Some(name);
        Ok(self)
    }
}

impl SerializeStruct for &mut Finder {
    type Ok = ();
    type Error = Error;

    /// serde writes an internally or adjacently tagged enum as a struct, with the tag as its first
    /// field. So a first field is checked for the signs that it is a tag.
    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        key: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        let struct_just_begun = self.struct_just_begun.take();
        self.enum_of_unit_variant = None;
        self.search_under(key.into(), value);
        let Some(struct_name) = struct_just_begun else { return Ok(()) };

        // An internal tag has the type `str`, where a real field would have `String` or `&str`. A
        // reference to a `str` is recognised by its size: it is a pointer and a length.
        let is_internal_tag = size_of::<&T>() > size_of::<usize>();
        // An adjacent tag is a unit variant of an enum that has the same name as the struct.
        let is_adjacent_tag = self.enum_of_unit_variant == Some(struct_name);
        if is_internal_tag || is_adjacent_tag {
            self.note_enum(Tag::Field(key));
        }
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        // If the struct had no fields, the next field is that of an outer struct.
        self.struct_just_begun = None;
        Ok(())
    }
}

impl SerializeStructVariant for &mut Finder {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        key: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        self.search_under(key.into(), value);
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

/// serde gives a map's key and value in two calls. In between, the key waits at the end of the
/// path.
impl SerializeMap for &mut Finder {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        let key = match serde_json::to_value(key).map_err(|_| Error)? {
            Value::String(text) => text,
            number => number.to_string(),
        };
        self.path.push(key.into());
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let key = self.path.pop().ok_or(Error)?;
        self.search_under(key, value);
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}
