//! Lets an enum's new variant displace the old one. A plain merge would store the fields of both.
//!
//! JSON does not show where an enum is. serde shows it for a tagged enum, and the CRD's schema for
//! an untagged or flattened one.

use std::{borrow::Cow, fmt::Error};

use serde::{
    Serialize, Serializer,
    ser::{Impossible, SerializeMap, SerializeStruct, SerializeStructVariant},
};
use serde_json::Value;

use crate::json::patch;

/// Where a value holds an enum.
#[derive(Clone, Debug, PartialEq)]
pub struct Variant {
    path: Vec<Cow<'static, str>>,
    /// The field that names the variant; `None` if the only key does.
    tag: Option<&'static str>,
}

impl Variant {
    /// The same enum, once its value is put under `key`.
    pub fn under(mut self, key: &'static str) -> Self {
        self.path.insert(0, key.into());
        self
    }
}

/// The tagged enums in `value`. Those in lists are left out, since a merge replaces a list whole.
pub fn variants_in(value: &impl Serialize) -> Vec<Variant> {
    let mut finder = Finder::default();
    let _ = value.serialize(&mut finder);
    finder.found
}

/// Removes from `stored` the variants that `change` has others for.
pub(super) fn displace(
    stored: &mut Value,
    change: &Value,
    variants: &[Variant],
    schema: Option<&Value>,
) {
    // Other handlers write beside an enum at the top level, so only the schema says what belongs to
    // it.
    for Variant { path, tag } in variants.iter().filter(|variant| !variant.path.is_empty()) {
        let new = path.iter().fold(change, |value, key| &value[&**key]);
        let old = path.iter().try_fold(&mut *stored, |value, key| value.get_mut(&**key));
        match (old.and_then(Value::as_object_mut), tag) {
            (Some(old), None) => old.retain(|key, _| new.get(key).is_some()),
            (Some(old), Some(tag)) if old.get(*tag) != new.get(tag) => old.clear(),
            _ => {}
        }
    }
    if let Some(schema) = schema {
        displace_by_schema(stored, change, schema);
    }
}

fn displace_by_schema(stored: &mut Value, change: &Value, schema: &Value) {
    let Value::Object(old) = stored else { return };
    let branches =
        ["oneOf", "anyOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
    // `structural_enum` writes its `anyOf` as `not`, `allOf` and `not`.
    let negated =
        schema["not"]["allOf"].as_array().into_iter().flatten().map(|branch| &branch["not"]);
    let mut required = branches.chain(negated).filter_map(|branch| branch["required"].as_array());
    let is_set = |key: &Value| key.as_str().is_some_and(|key| !change[key].is_null());
    let keys_of_variants: Vec<_> = required.clone().flatten().collect();
    if required.any(|keys| keys.iter().all(is_set)) {
        old.retain(|key, _| {
            !change[key].is_null() || keys_of_variants.iter().all(|known| *known != key)
        });
    }
    for (key, change) in patch::members(change) {
        if let Some(stored) = old.get_mut(key) {
            displace_by_schema(
                stored,
                change,
                schema["properties"].get(key).unwrap_or(&schema["additionalProperties"]),
            );
        }
    }
}

/// A serializer that writes nothing. An error only means that there is nothing more to find in a
/// value.
#[derive(Default)]
struct Finder {
    path: Vec<Cow<'static, str>>,
    found: Vec<Variant>,
    /// The name of the struct that was just begun.
    begun: Option<&'static str>,
    /// The name of the enum whose unit variant was just seen.
    unit_of: Option<&'static str>,
}

impl Finder {
    fn note(&mut self, tag: Option<&'static str>) {
        self.found.push(Variant { path: self.path.clone(), tag });
    }

    fn enter<T: Serialize + ?Sized>(
        &mut self,
        key: Cow<'static, str>,
        value: &T,
    ) -> Result<(), Error> {
        let depth = self.path.len();
        self.path.push(key);
        let _ = value.serialize(&mut *self);
        self.path.truncate(depth);
        Ok(())
    }
}

macro_rules! nothing_to_find {
    ($($name:ident($($argument:ty),*) -> $output:ty;)*) => {$(
        fn $name(self, $(_: $argument),*) -> Result<$output, Error> {
            Err(Error)
        }
    )*};
}

type Never = Impossible<(), Error>;

impl Serializer for &mut Finder {
    type Ok = ();
    type Error = Error;
    type SerializeSeq = Never;
    type SerializeTuple = Never;
    type SerializeTupleStruct = Never;
    type SerializeTupleVariant = Never;
    type SerializeMap = Self;
    type SerializeStruct = Self;
    type SerializeStructVariant = Self;

    nothing_to_find! {
        serialize_bool(bool) -> (); serialize_char(char) -> (); serialize_str(&str) -> (); serialize_bytes(&[u8]) -> ();
        serialize_i8(i8) -> (); serialize_i16(i16) -> (); serialize_i32(i32) -> (); serialize_i64(i64) -> ();
        serialize_u8(u8) -> (); serialize_u16(u16) -> (); serialize_u32(u32) -> (); serialize_u64(u64) -> ();
        serialize_f32(f32) -> (); serialize_f64(f64) -> ();
        serialize_none() -> (); serialize_unit() -> (); serialize_unit_struct(&'static str) -> ();
        serialize_seq(Option<usize>) -> Never; serialize_tuple(usize) -> Never;
        serialize_tuple_struct(&'static str, usize) -> Never;
    }

    fn serialize_some<T: Serialize + ?Sized>(self, value: &T) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_newtype_struct<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        value.serialize(self)
    }

    fn serialize_unit_variant(
        self,
        name: &'static str,
        _: u32,
        _: &'static str,
    ) -> Result<(), Error> {
        self.unit_of = Some(name);
        Ok(())
    }

    fn serialize_newtype_variant<T: Serialize + ?Sized>(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        self.note(None);
        self.enter(variant.into(), value)
    }

    fn serialize_tuple_variant(
        self,
        _: &'static str,
        _: u32,
        _: &'static str,
        _: usize,
    ) -> Result<Never, Error> {
        self.note(None);
        Err(Error)
    }

    fn serialize_struct_variant(
        self,
        _: &'static str,
        _: u32,
        variant: &'static str,
        _: usize,
    ) -> Result<Self, Error> {
        self.note(None);
        self.path.push(variant.into());
        Ok(self)
    }

    fn serialize_map(self, _: Option<usize>) -> Result<Self, Error> {
        Ok(self)
    }

    fn serialize_struct(self, name: &'static str, _: usize) -> Result<Self, Error> {
        self.begun = Some(name);
        Ok(self)
    }
}

impl SerializeStruct for &mut Finder {
    type Ok = ();
    type Error = Error;

    fn serialize_field<T: Serialize + ?Sized>(
        &mut self,
        key: &'static str,
        value: &T,
    ) -> Result<(), Error> {
        let begun = self.begun.take();
        self.unit_of = None;
        self.enter(key.into(), value)?;
        // serde writes a tag as the first field. With `tag` alone it is a bare `str`, which no real
        // field can be. With `content` too, it is a unit variant of an enum that is named like the
        // struct.
        let is_unsized = size_of::<&T>() > size_of::<usize>();
        if begun.is_some() && (is_unsized || self.unit_of == begun) {
            self.note(Some(key));
        }
        Ok(())
    }

    fn end(self) -> Result<(), Error> {
        self.begun = None;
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
        self.enter(key.into(), value)
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

impl SerializeMap for &mut Finder {
    type Ok = ();
    type Error = Error;

    fn serialize_key<T: Serialize + ?Sized>(&mut self, key: &T) -> Result<(), Error> {
        self.path.push(match serde_json::to_value(key).map_err(|_| Error)? {
            Value::String(text) => text.into(),
            number => number.to_string().into(),
        });
        Ok(())
    }

    fn serialize_value<T: Serialize + ?Sized>(&mut self, value: &T) -> Result<(), Error> {
        let key = self.path.pop().ok_or(Error)?;
        self.enter(key, value)
    }

    fn end(self) -> Result<(), Error> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde_json::json;

    use super::*;

    fn merged(stored: Value, result: impl Serialize, schema: Option<&Value>) -> Value {
        let (mut status, change) = (stored, json!(result));
        displace(&mut status, &change, &variants_in(&result), schema);
        patch::merge(&mut status, &change);
        status
    }

    #[test]
    fn each_tagged_form_displaces_another_variant_and_merges_with_its_own() {
        #[derive(Serialize)]
        enum External {
            New { b: u8 },
        }
        #[derive(Serialize)]
        #[serde(tag = "t")]
        enum Internal {
            New { b: u8 },
        }
        #[derive(Serialize)]
        #[serde(tag = "t", content = "c")]
        enum Adjacent {
            New { b: u8 },
        }
        #[derive(Serialize)]
        struct Plain {
            t: &'static str,
        }
        fn check(new: impl Serialize, stored: Value, expected: Value) {
            assert_eq!(
                merged(json!({"x": stored}), BTreeMap::from([("x", Some(new))]), None)["x"],
                expected
            );
        }
        check(External::New { b: 2 }, json!({"Old": {"a": 1}}), json!({"New": {"b": 2}}));
        check(External::New { b: 2 }, json!({"New": {"a": 1}}), json!({"New": {"a": 1, "b": 2}}));
        check(Internal::New { b: 2 }, json!({"t": "Old", "a": 1}), json!({"t": "New", "b": 2}));
        check(
            Internal::New { b: 2 },
            json!({"t": "New", "a": 1}),
            json!({"t": "New", "a": 1, "b": 2}),
        );
        check(
            Adjacent::New { b: 2 },
            json!({"t": "Old", "c": {"a": 1}}),
            json!({"t": "New", "c": {"b": 2}}),
        );
        check(Plain { t: "New" }, json!({"t": "Old", "a": 1}), json!({"t": "New", "a": 1}));
    }

    #[test]
    fn the_schema_finds_a_flattened_enum_and_leaves_its_neighbours() {
        let schema = json!({"oneOf": [{"required": ["Old"]}, {"required": ["New"]}]});
        let stored = json!({"Old": 1, "other": 1});
        assert_eq!(
            merged(stored.clone(), json!({"New": 2}), Some(&schema)),
            json!({"New": 2, "other": 1})
        );
        assert_eq!(
            merged(stored, json!({"other": 2}), Some(&schema)),
            json!({"Old": 1, "other": 2})
        );
    }
}
