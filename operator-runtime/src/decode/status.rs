//! Finds the members of a status that a user's type cannot decode, and leaves them out. A *member*
//! is a key of a JSON map. `decode_with` calls this code after an object has failed to decode.
//!
//! serde stops at the first error. So the member at the error's path is removed and the object is
//! decoded again, until it decodes. If the removed member was required, the next error is at the
//! struct that needed it, and that struct goes too. Only the handler's copy loses anything: the
//! stored status stays as it is.

use std::collections::BTreeSet;

use operator_core::{backoff::fingerprint, object::Object, redact::one_line};
use parking_lot::Mutex;
use serde_json::Value;
use serde_path_to_error::Segment;

use super::{PathError, is_incomplete, problem};

/// How many bad members are removed one by one. Each removal decodes the object again, so a long
/// list in which every item is bad would take too long. After this many removals, the whole
/// top-level member of the status that has the error is removed. After twice as many, the whole
/// status is removed.
const MOST_EXACT_REMOVALS: usize = 64;
/// How many members of one map are tried, when an error does not say which member is bad.
const MOST_SUSPECTS: usize = 64;
/// How many members the warning names.
const NAMES_SHOWN: usize = 10;
/// How many warnings are remembered. Beyond that, all are forgotten and may be given once more.
const MOST_REMEMBERED: usize = 100_000;

/// Decodes an object as the user's type, and returns the error if there is one.
type Check = fn(&[u8]) -> Option<PathError>;

/// One segment of a path into an object: a key of a map, or an index of a list.
#[derive(Clone)]
enum Step {
    Member(String),
    Item(usize),
}

/// Returns `json` without the members of its status that do not decode, and warns of them. `error`
/// is why `json` does not decode. This fails if something outside the status does not decode.
pub(super) fn leave_out_bad_members(
    json: &[u8],
    mut error: PathError,
    check: Check,
) -> Result<Vec<u8>, PathError> {
    if !is_in_status(&error) {
        return Err(error);
    }
    let Some(mut object) = operator_core::json::parse(json) else { return Err(error) };
    let mut left_out = BTreeSet::new();
    let mut removals = 0;
    while is_in_status(&error) {
        let mut path = existing_path(&object, &error);
        if removals >= 2 * MOST_EXACT_REMOVALS {
            // Only `status` is left of the path.
            path.truncate(1);
        } else if removals >= MOST_EXACT_REMOVALS {
            // Only `status.<member>` is left of the path.
            path.truncate(2);
        } else if let Some(member) = find_bad_member(&object, &path, &error, check) {
            path.push(member);
        }
        if remove(&mut object, &path).is_none() {
            break;
        }
        removals += 1;
        left_out.insert(describe(&path));

        let rest = object.to_string().into_bytes();
        match check(&rest) {
            Some(next_error) => error = next_error,
            None => {
                warn_once(&Object::from(object), &left_out);
                return Ok(rest);
            }
        }
    }
    Err(error)
}

fn is_in_status(error: &PathError) -> bool {
    matches!(error.path().iter().next(), Some(Segment::Map { key }) if key == "status")
}

/// The error's path, as far as `object` has it. For example, the path may end in the name of an
/// enum's variant where the JSON has a plain string.
fn existing_path(object: &Value, error: &PathError) -> Vec<Step> {
    let mut path = Vec::new();
    let mut value = object;
    for segment in error.path() {
        let (step, inner) = match segment {
            Segment::Map { key } | Segment::Enum { variant: key } => {
                (Step::Member(key.clone()), value.get(key))
            }
            Segment::Seq { index } => (Step::Item(*index), value.get(index)),
            Segment::Unknown => break,
        };
        let Some(inner) = inner else { break };
        path.push(step);
        value = inner;
    }
    path
}

/// The member that causes `error`, if `path` leads to a map.
///
/// For `#[serde(flatten)]` and for a tagged enum, serde reports only the path of the whole map. So
/// the map's members are removed from a copy, one after another, until the error changes. The
/// member that was removed last is then the bad member.
fn find_bad_member(object: &Value, path: &[Step], error: &PathError, check: Check) -> Option<Step> {
    // No removal can supply a missing member.
    if is_incomplete(error) {
        return None;
    }
    let mut copy = object.clone();
    let map = value_at(&mut copy, path)?.as_object()?;
    let suspects: Vec<_> = map.keys().take(MOST_SUSPECTS).cloned().collect();
    for name in suspects {
        let value = value_at(&mut copy, path)?.as_object_mut()?.remove(&name)?;
        let Some(next_error) = check(copy.to_string().as_bytes()) else {
            return Some(Step::Member(name));
        };
        if next_error.path().to_string() != error.path().to_string() {
            return Some(Step::Member(name));
        }
        if is_incomplete(&next_error) {
            // The member is required, so leaving it out would not save the map.
            value_at(&mut copy, path)?.as_object_mut()?.insert(name, value);
        } else if problem(&next_error) != problem(error) {
            return Some(Step::Member(name));
        }
    }
    None
}

fn value_at<'a>(mut value: &'a mut Value, path: &[Step]) -> Option<&'a mut Value> {
    for step in path {
        value = match step {
            Step::Member(name) => value.get_mut(name)?,
            Step::Item(index) => value.get_mut(index)?,
        };
    }
    Some(value)
}

/// Removes the value at `path`. Returns that value, or `None` if there is nothing at `path`.
fn remove(object: &mut Value, path: &[Step]) -> Option<Value> {
    let (last, parents) = path.split_last()?;
    match (value_at(object, parents)?, last) {
        (Value::Object(members), Step::Member(name)) => members.remove(name),
        (Value::Array(items), Step::Item(index)) if *index < items.len() => {
            Some(items.remove(*index))
        }
        _ => None,
    }
}

/// The path as text, such as `status.members[].role`. An index would mislead, since each removal
/// shifts the items.
fn describe(path: &[Step]) -> String {
    let mut text = String::new();
    for step in path {
        match step {
            Step::Member(name) if text.is_empty() => text += name,
            Step::Member(name) => text += &format!(".{name}"),
            Step::Item(_) => text += "[]",
        }
    }
    text
}

/// Warns that these members were left out. An object is decoded for each call and each read of a
/// cache, so the warning is given only once for the same object and members.
fn warn_once(object: &Object, left_out: &BTreeSet<String>) {
    static WARNED: Mutex<BTreeSet<u64>> = Mutex::new(BTreeSet::new());
    let mut warned = WARNED.lock();
    if warned.len() >= MOST_REMEMBERED {
        warned.clear();
    }
    let is_new = warned.insert(fingerprint((object.uid(), left_out)));
    drop(warned);
    if !is_new {
        return;
    }
    let mut names: Vec<_> = left_out.iter().take(NAMES_SHOWN).map(String::as_str).collect();
    if left_out.len() > NAMES_SHOWN {
        names.push("and more");
    }
    tracing::warn!(
        kind = object.kind(),
        namespace = object.namespace(),
        name = object.name(),
        "handlers get this object without what does not decode, which another release may have \
         written: {}",
        one_line(&names.join(", "))
    );
}

#[cfg(test)]
mod tests {
    use serde::{Deserialize, Serialize, de::DeserializeOwned};
    use serde_json::json;

    use super::*;
    use crate::decode::decode;

    #[derive(Debug, Deserialize)]
    struct Thing<S> {
        status: Option<S>,
        #[expect(dead_code, reason = "it only has to decode")]
        zone: Option<String>,
    }

    #[derive(Debug, Deserialize, Serialize)]
    enum Role {
        Primary,
    }

    #[derive(Debug, Deserialize, Serialize)]
    struct Member {
        name: String,
        role: Role,
    }

    #[derive(Debug, Deserialize, Serialize)]
    struct Roles {
        first: Option<Role>,
        second: Option<Role>,
        third: Option<Role>,
    }

    #[derive(Debug, Deserialize, Serialize)]
    struct Status {
        id: String,
        #[serde(default)]
        members: Vec<Member>,
        nested: Option<Roles>,
    }

    #[derive(Debug, Deserialize, Serialize)]
    struct Flattened {
        id: String,
        #[serde(flatten)]
        roles: Roles,
    }

    /// What a handler gets of `status`.
    fn seen<S: DeserializeOwned + Serialize>(status: Value) -> Value {
        let json = json!({"status": status}).to_string();
        let mut seen = json!(decode::<Thing<S>>(json.as_bytes()).unwrap().status);
        operator_core::json::patch::drop_nulls(&mut seen);
        seen
    }

    #[test]
    fn nested_members_and_the_items_that_need_them_are_left_out() {
        let good = json!({"name": "b", "role": "Primary"});
        let status = json!({
            "id": "1",
            "members": [{"name": "a", "role": "Witness"}, good, {"name": "c"}, 7],
            "nested": {"first": "Witness", "second": "Primary", "third": {"Witness": {}}},
        });
        let expected = json!({"id": "1", "members": [good], "nested": {"second": "Primary"}});
        assert_eq!(seen::<Status>(status), expected);
    }

    #[test]
    fn a_flattened_status_loses_only_its_bad_members() {
        let status =
            json!({"id": "1", "first": "Witness", "second": "Primary", "third": "Witness"});
        assert_eq!(seen::<Flattened>(status), json!({"id": "1", "second": "Primary"}));
    }

    #[test]
    fn a_long_list_of_bad_items_goes_whole_and_the_rest_stays() {
        let status = json!({"id": "1", "members": vec![7; 1000]});
        assert_eq!(seen::<Status>(status), json!({"id": "1", "members": []}));
    }

    #[test]
    fn a_status_whose_required_member_is_bad_is_none() {
        assert_eq!(seen::<Status>(json!({"id": 1})), Value::Null);
    }

    #[test]
    fn a_bad_field_outside_the_status_is_still_an_error() {
        let json = br#"{"status":{"id":"1","nested":7},"zone":7}"#;
        assert!(decode::<Thing<Status>>(json).unwrap_err().ends_with("zone: expected a string"));
    }
}
