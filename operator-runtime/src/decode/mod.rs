//! Decodes an object's JSON as a user's type.
//!
//! The store holds JSON, and each handler names a type of its own for it. An error here names the
//! field and what was expected, but never the value, which may be secret.
//!
//! After the operator is rolled back, a status can hold values that only the newer release can
//! decode, such as a new variant of an enum. Users cannot repair that by editing the spec, so
//! [`decode`] leaves out those *members* (keys of a JSON map), and the object is still handled. A
//! webhook gets [`BadStatus::Refuse`] instead: it must not judge, or convert and store, a status
//! that has lost members.

mod status;

use std::{
    any::{Any, TypeId},
    sync::Arc,
};

use operator_core::{
    planner::LostStatus,
    status::{CONDITIONS, OBSERVED_GENERATION},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::{
    error::short_name,
    panic::{self, Isolated},
};

/// A value of one of the user's types, with that type erased.
pub(crate) type Erased = Isolated<Arc<dyn Any + Send + Sync>>;

/// A type that an object can be decoded as. The trait exists for its compile error.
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
    /// The type that is decoded. Handlers that take the same type share one decoded value.
    pub(crate) id: TypeId,
    pub(crate) decode: fn(&[u8], BadStatus) -> Result<Decoded<Erased>, String>,
}

/// What becomes of a member of the status that does not decode.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum BadStatus {
    /// The member is left out, with a warning.
    LeaveOut,
    /// The object does not decode.
    Refuse,
}

/// An object as a user's type.
pub(crate) struct Decoded<K> {
    pub(crate) object: K,
    /// Whether members of the status were left out. A handler that makes a child for each item of
    /// such a member would now ask for too few children, so `Children::sync` prunes nothing after
    /// that read.
    pub(crate) is_partial: bool,
    /// Why the whole status was left out. `None` if the status was kept, or had no data to lose.
    pub(crate) lost_status: Option<LostStatus>,
}

pub(crate) fn decoder<K: Decodable>() -> Decoder {
    Decoder { id: TypeId::of::<K>(), decode: decode_erased::<K> }
}

fn decode_erased<K: Decodable>(
    json: &[u8],
    bad_status: BadStatus,
) -> Result<Decoded<Erased>, String> {
    let Decoded { object, is_partial, lost_status } = decode_with::<K>(json, bad_status)?;
    Ok(Decoded { object: Erased::new(Arc::new(object)), is_partial, lost_status })
}

/// A failure to decode, with the path of the field at which it happened.
type PathError = serde_path_to_error::Error<serde_json::Error>;

/// Decodes an object, without the members of its status that do not decode.
pub(crate) fn decode<K: DeserializeOwned>(json: &[u8]) -> Result<K, String> {
    Ok(decode_with(json, BadStatus::LeaveOut)?.object)
}

/// Decodes an object. A panic in the user's `Deserialize` becomes an error too.
pub(crate) fn decode_with<K: DeserializeOwned>(
    json: &[u8],
    bad_status: BadStatus,
) -> Result<Decoded<K>, String> {
    let why = match panic::catch(|| decode_leniently(json, bad_status)) {
        Ok(Ok(decoded)) => return Ok(decoded),
        Ok(Err(error)) => format!("{}: {}", error.path(), problem_without_value(&error)),
        Err(_) => "its `Deserialize` panicked".into(),
    };
    Err(format!("the object does not decode as {}: {why}", short_name::<K>()))
}

/// Decodes an object. A status that lacks a required field counts as no status. A member of the
/// status that does not decode is treated as `bad_status` says.
///
/// Each handler writes only its own part of the status. So the status may hold a condition while a
/// required field is still missing, and the handler that would fill in that field must still run.
fn decode_leniently<K: DeserializeOwned>(
    json: &[u8],
    bad_status: BadStatus,
) -> Result<Decoded<K>, PathError> {
    // Tracking the path is slow, so it is done only to explain a failure.
    if let Ok(object) = serde_json::from_slice(json) {
        return Ok(Decoded { object, is_partial: false, lost_status: None });
    }
    let error = match decode_with_path(json) {
        Ok(object) => return Ok(Decoded { object, is_partial: false, lost_status: None }),
        Err(error) => error,
    };
    if is_incomplete_status(&error)
        && let Some(rest) = without_status(json)
    {
        let lost_status =
            if has_data_in_status(json) { Some(LostStatus::Incomplete) } else { None };
        return Ok(Decoded { object: decode_with_path(&rest)?, is_partial: false, lost_status });
    }
    if bad_status == BadStatus::Refuse {
        return Err(error);
    }
    let rest =
        status::leave_out_bad_members(json, error, |json| decode_with_path::<K>(json).err())?;
    let is_lost = operator_core::json::find(&rest, &["status"]).is_none();
    let lost_status = if is_lost { Some(LostStatus::Undecodable) } else { None };
    Ok(Decoded { object: decode_with_path(&rest)?, is_partial: true, lost_status })
}

/// Whether the status has more than what the SDK itself writes there.
fn has_data_in_status(json: &[u8]) -> bool {
    let status = operator_core::json::find(json, &["status"]).and_then(operator_core::json::parse);
    let Some(Value::Object(members)) = status else { return false };
    members.keys().any(|member| member != CONDITIONS && member != OBSERVED_GENERATION)
}

fn decode_with_path<K: DeserializeOwned>(json: &[u8]) -> Result<K, PathError> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(json))
}

/// Whether the error is about something that is missing, and not about a wrong value. serde gives
/// its errors no kinds, so only the text tells the two apart.
fn is_incomplete(error: &PathError) -> bool {
    const INCOMPLETE: [&str; 3] = ["missing field", "no variant of enum", "data did not match"];
    let text = error.inner().to_string();
    INCOMPLETE.iter().any(|start| text.starts_with(start))
}

/// Whether the status itself lacks a required field, and not some struct inside the status.
fn is_incomplete_status(error: &PathError) -> bool {
    error.path().to_string() == "status" && is_incomplete(error)
}

/// serde's message without the line and the column. It may quote a value.
fn problem(error: &PathError) -> String {
    let message = error.inner().to_string();
    message.rsplit_once(" at line ").map_or(&*message, |(text, _position)| text).to_owned()
}

fn without_status(json: &[u8]) -> Option<Vec<u8>> {
    let mut object = operator_core::json::parse(json)?;
    object.as_object_mut()?.remove("status");
    Some(object.to_string().into_bytes())
}

/// The part of serde's message that is known not to quote the value.
///
/// A message reads like `invalid type: string "hunter2", expected u32 at line 1 column 9`.
fn problem_without_value(error: &PathError) -> String {
    const MESSAGES_WITHOUT_A_VALUE: [&str; 3] =
        ["missing field", "recursion limit", "data did not match"];
    let text = problem(error);
    if let Some((_found, expected)) = text.rsplit_once(", expected ") {
        format!("expected {expected}")
    } else if MESSAGES_WITHOUT_A_VALUE.iter().any(|start| text.starts_with(start)) {
        text
    } else {
        "the value is not valid".into()
    }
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
    fn an_incomplete_status_is_none_and_a_wrong_one_is_an_error_for_a_webhook() {
        let thing = decode::<Thing>(br#"{"status":{"conditions":[]},"spec":{"size":1}}"#).unwrap();
        assert_eq!((thing.status, thing.spec), (None, Some(Size { size: 1 })));
        let why =
            |json: &str| decode_with::<Thing>(json.as_bytes(), BadStatus::Refuse).err().unwrap();
        assert!(why(r#"{"status":{"size":"big"}}"#).ends_with("status.size: expected u32"));
        assert!(why(r#"{"status":{},"spec":{}}"#).ends_with("spec: missing field `size`"));
    }
}
