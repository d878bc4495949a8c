//! Asks a type which names it accepts, by watching how the type deserializes itself.
//!
//! A [`Probe`] is a serde deserializer that has no data. It leads the type's `Deserialize` down one
//! path, to a struct or an enum. There serde passes it the names of all fields or variants, aliases
//! included. The probe then offers one name, and notes which field or variant the type takes that
//! name for.
//!
//! A probe always ends in an error, which is no failure: it is the only way to stop a
//! `Deserialize`. serde reads flattened fields, and enums with a tag field or with no tag, into a
//! buffer first. A probe does not get past that buffer, and has no answer for what is behind it.

use std::{
    cell::Cell,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    mem::discriminant,
};

use serde::{
    Deserializer,
    de::{
        DeserializeOwned, DeserializeSeed, EnumAccess, Error as _, MapAccess, SeqAccess,
        VariantAccess, Visitor,
        value::{Error, StrDeserializer},
    },
    forward_to_deserialize_any,
};

/// A Rust type that can be asked for its aliases.
#[derive(Clone, Copy)]
pub struct Probed(fn(Probe<'_>));

impl Probed {
    /// The type `T`.
    pub fn of<T: DeserializeOwned>() -> Self {
        Self(|probe| drop(T::deserialize(probe)))
    }

    /// Offers `name` to the struct or the enum at `path`. In a list or a map, any key of the path
    /// stands for each element.
    pub(super) fn ask(self, path: &[String], name: &str) -> Answer {
        let answer = Cell::default();
        self.0(Probe { path, name, answer: &answer });
        answer.get()
    }
}

/// What a probe has learned. It is empty if the path leads to neither a struct nor an enum.
#[derive(Clone, Copy, Default)]
pub(super) struct Answer {
    /// All names that the struct or the enum accepts for its fields or variants, aliases included.
    pub(super) names: &'static [&'static str],
    pub(super) is_enum: bool,
    /// Identifies the field or variant that the type took the offered name for: a name and its
    /// aliases give the same number. `None` if the type refused the name.
    pub(super) member: Option<u64>,
}

/// A deserializer that leads a type along `path`, offers it `name`, and fills in `answer`.
#[derive(Clone, Copy)]
struct Probe<'a> {
    /// The keys that are still to follow.
    path: &'a [String],
    /// What is offered at the end of the path.
    name: &'a str,
    answer: &'a Cell<Answer>,
}

/// Ends the probe, with an error that nobody reads.
fn stop<T>() -> Result<T, Error> {
    Err(Error::custom(""))
}

impl Probe<'_> {
    /// Gives `seed` the next key of the path. At the end of the path, it offers the name and stops.
    fn give_key<'de, S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        if let Some(key) = self.path.first() {
            return seed.deserialize(StrDeserializer::new(key));
        }
        // serde's derive reads a name into a private enum that has a variant for each member.
        let identifier = seed.deserialize(StrDeserializer::<Error>::new(self.name))?;
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let member = Some(hasher.hash_one(discriminant(&identifier)));
        self.answer.set(Answer { member, ..self.answer.get() });
        stop()
    }

    /// The probe for the value under the next key.
    fn below(self) -> Result<Self, Error> {
        match self.path.split_first() {
            Some((_key, path)) => Ok(Self { path, ..self }),
            None => stop(),
        }
    }

    /// Continues the probe in the value that `seed` deserializes, and then stops. It must stop even
    /// if that value's type ignores the probe's error: otherwise a list would ask for items for
    /// ever.
    fn descend<'de, S: DeserializeSeed<'de>, T>(self, seed: S) -> Result<T, Error> {
        seed.deserialize(self.below()?)?;
        stop()
    }

    /// Stores `answer` if the probe is at the end of its path, and not just passing through.
    fn note_at_end_of_path(self, answer: Answer) {
        if self.path.is_empty() {
            self.answer.set(answer);
        }
    }
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 i128 u8 u16 u32 u64 u128 f32 f64 char str string bytes byte_buf unit
        unit_struct tuple tuple_struct identifier ignored_any
    }

    fn deserialize_any<V: Visitor<'de>>(self, _visitor: V) -> Result<V::Value, Error> {
        stop()
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        visitor: V,
    ) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_seq(self)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_map(self)
    }

    fn deserialize_struct<V: Visitor<'de>>(
        self,
        _name: &'static str,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.note_at_end_of_path(Answer { names: fields, is_enum: false, member: None });
        visitor.visit_map(self)
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _name: &'static str,
        variants: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.note_at_end_of_path(Answer { names: variants, is_enum: true, member: None });
        visitor.visit_enum(self)
    }
}

impl<'de> SeqAccess<'de> for Probe<'_> {
    type Error = Error;

    fn next_element_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.descend(seed)
    }
}

impl<'de> MapAccess<'de> for Probe<'_> {
    type Error = Error;

    fn next_key_seed<S: DeserializeSeed<'de>>(
        &mut self,
        seed: S,
    ) -> Result<Option<S::Value>, Error> {
        self.give_key(seed).map(Some)
    }

    fn next_value_seed<S: DeserializeSeed<'de>>(&mut self, seed: S) -> Result<S::Value, Error> {
        self.descend(seed)
    }
}

impl<'de> EnumAccess<'de> for Probe<'_> {
    type Error = Error;
    type Variant = Self;

    fn variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<(S::Value, Self), Error> {
        Ok((self.give_key(seed)?, self))
    }
}

impl<'de> VariantAccess<'de> for Probe<'_> {
    type Error = Error;

    fn unit_variant(self) -> Result<(), Error> {
        stop()
    }

    fn newtype_variant_seed<S: DeserializeSeed<'de>>(self, seed: S) -> Result<S::Value, Error> {
        self.descend(seed)
    }

    fn tuple_variant<V: Visitor<'de>>(
        self,
        _length: usize,
        _visitor: V,
    ) -> Result<V::Value, Error> {
        stop()
    }

    fn struct_variant<V: Visitor<'de>>(
        self,
        fields: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        self.below()?.deserialize_struct("", fields, visitor)
    }
}
