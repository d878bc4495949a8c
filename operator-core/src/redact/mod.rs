//! Keeps secret values out of everything that the SDK writes.
//!
//! A handler's error may quote a password from its object. The SDK copies that error into the log,
//! an Event and a condition, all of which more people can read than can read a Secret. So:
//!
//! - [`Secrecy`] knows which *fields* of a resource are secret, and collects their values from an
//!   object.
//! - [`Scrubber`] knows those *values*, and replaces them in any text with [`HIDDEN`].
//! - [`redact_quoted_values`] hides whatever the API server quotes when it refuses a write.
//! - [`one_line`] and [`truncated`] make the text fit for a log line or a field of limited size.

mod quoted;
mod scrubber;
mod secrecy;
mod text;

use serde_json::Value;

pub use self::{
    quoted::redact_quoted_values,
    scrubber::Scrubber,
    secrecy::{Secrecy, SecretKinds},
    text::{one_line, truncated},
};
use crate::json;

/// What stands in for a value that is not shown.
pub const HIDDEN: &str = "[hidden]";

/// A value of fewer bytes is not searched for, because it would match all over ordinary text.
const SHORTEST_SCRUBBED: usize = 4;

/// Whether a Secret with its values is anywhere in `value`. A mere reference to a Secret does not
/// count.
pub fn holds_a_secret(value: &Value) -> bool {
    match value {
        Value::Object(members) => is_a_secret(value) || members.values().any(holds_a_secret),
        Value::Array(items) => items.iter().any(holds_a_secret),
        _ => false,
    }
}

/// Removes each Secret with its values from the map or list that it is in. If `value` itself is
/// such a Secret, it becomes null.
pub fn remove_secrets(value: &mut Value) {
    if is_a_secret(value) {
        *value = Value::Null;
    }
    match value {
        Value::Object(members) => {
            members.retain(|_, member| !is_a_secret(member));
            members.values_mut().for_each(remove_secrets);
        }
        Value::Array(items) => {
            items.retain(|item| !is_a_secret(item));
            items.iter_mut().for_each(remove_secrets);
        }
        _ => {}
    }
}

/// Whether `value` is a Secret that has `data` or `stringData`.
fn is_a_secret(value: &Value) -> bool {
    let has_values = value["data"].is_object() || value["stringData"].is_object();
    value["apiVersion"] == "v1" && value["kind"] == "Secret" && has_values
}

/// The objects to search for secret values in the body of a request or a reply. The body may be one
/// object, a list, or an event of a watch. A body that is not a JSON map has no objects.
pub fn objects_in(json: &[u8]) -> Vec<Value> {
    let Some(Value::Object(mut body)) = json::parse(json) else { return Vec::new() };
    let kind = body.get("kind").and_then(Value::as_str);
    let may_be_watch_event = kind.is_none();
    let is_list = kind.is_some_and(|kind| kind.ends_with("List"));
    if may_be_watch_event && let Some(object) = body.remove("object") {
        return vec![object];
    }
    if is_list && let Some(Value::Array(items)) = body.remove("items") {
        return items;
    }
    vec![Value::Object(body)]
}

#[cfg(test)]
mod tests {
    use base64::{Engine, prelude::BASE64_STANDARD};
    use serde_json::json;

    use super::*;
    use crate::resource::ResourceId;

    #[test]
    fn secret_values_are_scrubbed_in_every_spelling() {
        let secrecy = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
        let scrubber =
            secrecy.values_in(&json!({"data": {"a": BASE64_STANDARD.encode("hunter2\n")}}));
        let text = format!("hunter2 {} {:?}", BASE64_STANDARD.encode("hunter2\n"), b"hunter2\n");
        assert_eq!(scrubber.scrub(&text), "[hidden] [hidden] [hidden]");
    }

    #[test]
    fn a_sensitive_value_is_scrubbed_however_it_is_quoted() {
        let secret = "it's \"a\" p@ss\u{1}\nand a second, longer line";
        let secrecy =
            Secrecy::new(&ResourceId::new("a.b", "v1", "c"), ["spec.key".parse().unwrap()]);
        let applied = json!({"spec": {"key": "the one before"}}).to_string();
        let scrubber = secrecy.values_in(
            &json!({"metadata": {"annotations": {"a": applied}}, "spec": {"key": secret}}),
        );
        for text in [
            format!("{secret:?}"),
            format!("{:?}", json!(secret).to_string()),
            BASE64_STANDARD.encode(secret),
            "it%27s%20%22a%22%20p%40ss%01%0Aand%20a%20second%2C%20longer%20line".into(),
            "and a second, longer line".into(),
            "the one before".into(),
        ] {
            assert_eq!(scrubber.scrub(&text).trim_matches(['"', '\\']), HIDDEN, "{text}");
        }
    }

    #[test]
    fn sensitive_paths_reach_through_lists() {
        let secrecy = Secrecy::new(
            &ResourceId::new("a.b", "v1", "c"),
            ["spec.users.password".parse().unwrap()],
        );
        let scrubber = secrecy
            .values_in(&json!({"spec": {"users": [{"name": "alice", "password": "hunter2"}]}}));
        assert_eq!(scrubber.scrub("alice: hunter2"), "alice: [hidden]");
    }
}
