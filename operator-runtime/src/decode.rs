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
    note = "use a resource's type, `DynamicObject`, or a type of your own with \
            `#[derive(Deserialize)]`"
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
    let explained = |json: &[u8]| {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
    };
    let attempt = || {
        // Tracking the path is slow, so it is done only to explain a failure.
        serde_json::from_slice(json).or_else(|_| explained(json)).or_else(|error| {
            match without_incomplete_status(json, &error) {
                Some(rest) => explained(&rest),
                None => Err(error),
            }
        })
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

/// Each writer sends only its own part of a status, so one that still lacks a field counts as none.
fn without_incomplete_status(
    json: &[u8],
    error: &serde_path_to_error::Error<serde_json::Error>,
) -> Option<Vec<u8>> {
    let text = error.inner().to_string();
    let is_incomplete = ["missing field", "no variant of enum", "data did not match"]
        .iter()
        .any(|start| text.starts_with(start));
    let mut object = operator_core::json::parse(json)
        .filter(|_| is_incomplete && error.path().to_string() == "status")?;
    object.as_object_mut()?.remove("status");
    Some(object.to_string().into_bytes())
}

#[cfg(test)]
mod tests {
    use serde::Deserialize;

    use super::*;

    #[derive(Debug, Deserialize, PartialEq)]
    struct Size {
        size: u32,
    }

    #[derive(Debug, Deserialize)]
    struct Thing {
        status: Option<Size>,
        spec: Option<Size>,
    }

    #[test]
    fn an_incomplete_status_is_none_and_a_wrong_one_is_an_error() {
        let thing = decode::<Thing>(br#"{"status":{"conditions":[]},"spec":{"size":1}}"#).unwrap();
        assert_eq!((thing.status, thing.spec), (None, Some(Size { size: 1 })));
        let why = |json: &str| decode::<Thing>(json.as_bytes()).unwrap_err();
        assert!(why(r#"{"status":{"size":"big"}}"#).ends_with("status.size: expected u32"));
        assert!(why(r#"{"status":{},"spec":{}}"#).ends_with("spec: missing field `size`"));
    }
}
