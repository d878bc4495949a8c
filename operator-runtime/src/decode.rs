//! Decodes an object's JSON as a user's type.

use std::{
    any::{Any, TypeId},
    sync::Arc,
};

use serde::de::DeserializeOwned;

use crate::{error::short_name, panic::Isolated};

/// A value of one of the user's types.
pub(crate) type Erased = Isolated<Arc<dyn Any + Send + Sync>>;

#[doc(hidden)]
#[diagnostic::on_unimplemented(
    message = "an object cannot be decoded as `{Self}`",
    note = "use a resource's type, `DynamicObject`, or a type of your own with `#[derive(Deserialize)]`"
)]
pub trait Decodable: DeserializeOwned + Send + Sync + 'static {}

#[diagnostic::do_not_recommend]
impl<K: DeserializeOwned + Send + Sync + 'static> Decodable for K {}

/// Decodes an object as a handler's type.
#[derive(Clone, Copy)]
pub(crate) struct Decoder {
    pub(crate) id: TypeId,
    pub(crate) decode: fn(&[u8]) -> Result<Erased, String>,
}

pub(crate) fn decoder<K: Decodable>() -> Decoder {
    Decoder { id: TypeId::of::<K>(), decode: |json| Ok(Erased::new(Arc::new(decode::<K>(json)?))) }
}

/// The error names the field and what was expected there, never the value, which may be secret.
pub(crate) fn decode<K: DeserializeOwned>(json: &[u8]) -> Result<K, String> {
    let attempt = || {
        // Tracking the path is slow, so it is done only to explain a failure.
        serde_json::from_slice(json)
            .or_else(|_| serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json)))
    };
    let why = match crate::panic::catch(attempt) {
        Ok(Ok(object)) => return Ok(object),
        Ok(Err(error)) => {
            let text = error.inner().to_string();
            let text = text.rsplit_once(" at line ").map_or(&*text, |(text, _)| text);
            let safe_prefixes = ["missing field", "recursion limit", "data did not match"];
            let problem = match text.rsplit_once(", expected ") {
                Some((_, expected)) => format!("expected {expected}"),
                None if safe_prefixes.iter().any(|safe| text.starts_with(safe)) => text.into(),
                None => "the value is not valid".into(),
            };
            format!("{}: {problem}", error.path())
        }
        Err(_) => "its `Deserialize` panicked".into(),
    };
    Err(format!("the object does not decode as {}: {why}", short_name::<K>()))
}
