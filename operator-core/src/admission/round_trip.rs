//! Keeps what a conversion would lose on the way to another version and back.
//!
//! The API server converts an object there and back whenever a client edits it in a version other
//! than the stored one. These would not survive that:
//!
//! - a field of the spec that the conversion functions do not carry;
//! - a *member* of the status, which is a top-level field of it, that only one version has;
//! - a serde alias in use. The object would come back with the field's main name, and the server
//!   would refuse the user's unchanged manifest, which adds the alias beside it.
//!
//! So the converted object carries them in an annotation, the [`Note`], until it is converted back.
//! The annotation's key ends in `/record`, and its value begins with `{"v":`, like the record in
//! which an operator stores its progress. Every release of the SDK therefore treats the note as a
//! record: a change to the note does not count as an edit, and the note is not copied to children.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::spec_loss::{LostField, lost_fields};
use crate::{
    json::patch,
    name::OperatorName,
    schema::{PRESERVE, use_aliases, use_main_names},
    status::set_member,
};

/// The most bytes that a note keeps of one version. Kubernetes limits all annotations of an object
/// to 256 KiB together.
const LARGEST_NOTE: usize = 64 * 1024;

/// The content of the annotation. It is stored in clusters, so its format must stay readable.
#[derive(Serialize, Deserialize)]
struct Note {
    /// The version of this format.
    v: u8,
    /// The UID of the object that the note was written for. If a user copies the object with its
    /// annotations, the UID differs: the copy gets the kept spec, but not the original's status.
    uid: Value,
    /// What is kept, by the `apiVersion` that the object was converted from.
    versions: BTreeMap<String, Kept>,
}

/// What is kept of one version.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Kept {
    /// The paths of the aliases that the object had.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    aliases: BTreeSet<String>,
    /// The fields of the spec that the conversion functions lose.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    spec: Vec<LostField>,
    /// The members of the status that the other version lacks wholly or in part, by name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<String, Member>,
}

/// A member of the status that is kept in the note.
#[derive(Serialize, Deserialize)]
struct Member {
    /// The whole value, in the version that the object was converted from.
    value: Value,
    /// The part of `value` that the other version has; null if that version lacks the member. If
    /// the member differs from this when the object is converted back, somebody has written the
    /// member in the other version, and `value` is not restored.
    shown: Value,
}

/// The fields that only one version has are too large to be kept.
#[derive(Debug, thiserror::Error)]
#[error(
    "the fields that only {0} has are over 64 KiB, so an edit in another version erases \
     them; add them to each version"
)]
pub struct TooLarge(String);

/// What is needed to restore and to write the note when one object is converted.
pub struct RoundTrip<'a> {
    /// The annotation's key is made from this name.
    pub operator: &'a OperatorName,
    /// The schema of the version that the object comes from.
    pub source_schema: &'a Value,
    /// The schema of the version that the object is converted to.
    pub target_schema: &'a Value,
    /// The spec that comes out when the converted object is converted straight back. Comparing it
    /// with the original's spec shows which fields are lost. `None` if converting back has failed.
    pub returned_spec: Option<&'a Value>,
    /// Whether the conversion functions have returned a status. If so, they are responsible for all
    /// of the status, and the note neither keeps nor restores any member.
    pub is_status_returned: bool,
    /// The members that the SDK itself adds to the status of each version. They are never lost, so
    /// the note does not keep them even if a schema lacks them.
    pub common_members: &'a [&'a str],
}

impl RoundTrip<'_> {
    /// Restores into `converted` what the note has kept from an earlier conversion out of the
    /// target version. Then writes into the note what `converted` lacks of `original`.
    ///
    /// After an error, `converted` can still be used, but the note lacks the fields that were too
    /// large.
    pub fn complete(&self, original: &Value, converted: &mut Value) -> Result<(), TooLarge> {
        let key = format!("conversion.{}/record", self.operator.as_str());
        let mut note = Note::read(original, &key);
        let mut original = original.clone();
        let aliases = use_main_names(&mut original, self.source_schema);
        let spec_schema = field_schema(self.source_schema, "spec");
        let spec = self
            .returned_spec
            .map(|returned| lost_fields(&original["spec"], returned, spec_schema));
        let status = self.missing_members(&original, converted);
        let mut kept = Kept { aliases, spec: spec.unwrap_or_default(), status };

        if let Some(earlier) = note.versions.remove(&api_version(converted)) {
            self.restore(earlier, &original, converted);
        }

        let source = api_version(&original);
        let mut result = Ok(());
        let is_too_large = |kept: &Kept| json!(kept).to_string().len() > LARGEST_NOTE;
        if is_too_large(&kept) {
            result = Err(TooLarge(source.clone()));
            // Drop the spec first. The user can apply the spec again from a manifest, but the
            // status may have the only copy of a value, such as the ID of a cloud resource.
            kept.spec.clear();
            if is_too_large(&kept) {
                kept.status.clear();
            }
        }
        note.versions.insert(source, kept);
        note.write(converted, &key);
        result
    }

    /// Puts the `kept` status, spec and aliases back into `converted`. A field that somebody has
    /// edited in the other version keeps its edited value.
    fn restore(&self, kept: Kept, original: &Value, converted: &mut Value) {
        for (name, Member { value, shown }) in kept.status {
            if !self.is_status_returned && patch::same(&original["status"][&name], &shown) {
                set_member(&mut converted["status"], &name, value);
            }
        }
        if let Some(spec) = converted.get_mut("spec") {
            for field in kept.spec {
                field.restore(spec);
            }
        }
        use_aliases(converted, self.target_schema, &kept.aliases);
    }

    /// The members of the status of `original` that `converted` will lack, wholly or in part.
    fn missing_members(&self, original: &Value, converted: &Value) -> BTreeMap<String, Member> {
        let mut missing = BTreeMap::new();
        if self.is_status_returned {
            return missing;
        }
        let member_schema = |schema, name| field_schema(field_schema(schema, "status"), name);
        for (name, value) in patch::members(&original["status"]) {
            let shown = pruned(&converted["status"][name], member_schema(self.target_schema, name));
            let is_whole = shown == pruned(value, member_schema(self.source_schema, name));
            if !is_whole && !self.common_members.contains(&name.as_str()) {
                missing.insert(name.clone(), Member { value: value.clone(), shown });
            }
        }
        missing
    }
}

impl Note {
    /// Reads the note in the annotation `key`. The note is empty if that annotation is missing or
    /// cannot be parsed.
    fn read(object: &Value, key: &str) -> Self {
        let uid = object["metadata"]["uid"].clone();
        let text = object["metadata"]["annotations"][key].as_str().unwrap_or_default();
        let Ok(mut note) = serde_json::from_str::<Self>(text) else {
            return Self { v: 1, uid, versions: BTreeMap::new() };
        };
        // The object is a copy of another object, whose status it must not inherit.
        if note.uid != uid {
            note.uid = uid;
            for kept in note.versions.values_mut() {
                kept.status.clear();
            }
        }
        note
    }

    /// Stores the note in the annotation `key`, or removes that annotation if nothing is kept.
    fn write(mut self, object: &mut Value, key: &str) {
        self.versions.retain(|_, kept| {
            !kept.aliases.is_empty() || !kept.spec.is_empty() || !kept.status.is_empty()
        });
        if self.versions.is_empty() {
            if let Some(Value::Object(annotations)) = object.pointer_mut("/metadata/annotations") {
                annotations.remove(key);
            }
        } else if let Ok(text) = serde_json::to_string(&self) {
            patch::merge(object, &json!({"metadata": {"annotations": {key: text}}}));
        }
    }
}

fn api_version(object: &Value) -> String {
    object["apiVersion"].as_str().unwrap_or_default().into()
}

/// The schema of the field `name` in an object or a map; null if `schema` has no such field.
fn field_schema<'a>(schema: &'a Value, name: &str) -> &'a Value {
    schema["properties"].get(name).unwrap_or(&schema["additionalProperties"])
}

/// `value` without the fields that the API server prunes under `schema`.
fn pruned(value: &Value, schema: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(|item| pruned(item, &schema["items"])).collect(),
        Value::Object(fields) if schema.is_object() => {
            let is_stored =
                |name: &str| schema[PRESERVE] == true || !field_schema(schema, name).is_null();
            let stored = fields.iter().filter(|(name, _)| is_stored(name));
            stored.map(|(name, field)| (name, pruned(field, field_schema(schema, name)))).collect()
        }
        _ => value.clone(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{admission::shared_status, object::Object};

    fn schema(version: &str) -> Value {
        let alias = json!({"description": "Another name for `size`."});
        let (spec, status) = match version {
            "v1" => {
                (json!({"size": {}, "meters": alias}), json!({"disk": {"properties": {"a": {}}}}))
            }
            _ => {
                (json!({"size": {}}), json!({"disk": {"properties": {"a": {}, "b": {}}}, "id": {}}))
            }
        };
        json!({"properties": {"spec": {"properties": spec}, "status": {"properties": status}}})
    }

    /// Converts with a function that returns no status, and prunes the result as the server does.
    fn convert(object: &Value, to: &str) -> Value {
        let (source_schema, target_schema) = (&schema(&api_version(object)), &schema(to));
        let mut converted = object.clone();
        use_main_names(&mut converted, source_schema);
        converted["apiVersion"] = to.into();
        converted["status"] = shared_status(object, source_schema, target_schema).into();
        let operator = &OperatorName::new("example.com").unwrap();
        let trip = RoundTrip {
            operator,
            source_schema,
            target_schema,
            returned_spec: None,
            is_status_returned: false,
            common_members: &[],
        };
        trip.complete(object, &mut converted).unwrap();
        converted["status"] = pruned(&converted["status"], field_schema(target_schema, "status"));
        converted
    }

    fn in_v2() -> Value {
        let status = json!({"id": "x", "disk": {"a": 1, "b": 2}});
        json!({"apiVersion": "v2", "metadata": {"uid": "u", "annotations": {}}, "status": status})
    }

    #[test]
    fn what_only_one_version_has_comes_back_and_is_no_edit_meanwhile() {
        let in_v1 = convert(&in_v2(), "v1");
        assert_eq!(in_v1["status"], json!({"disk": {"a": 1}}));
        assert!(Object::from(in_v1.clone()).user_content().is_empty());
        assert_eq!(convert(&in_v1, "v2"), in_v2());
    }

    #[test]
    fn a_member_that_was_written_in_the_other_version_stays_as_written() {
        let mut in_v1 = convert(&in_v2(), "v1");
        in_v1["status"]["disk"]["a"] = 5.into();
        assert_eq!(convert(&in_v1, "v2")["status"], json!({"id": "x", "disk": {"a": 5}}));
    }

    #[test]
    fn a_copy_gets_no_status_from_the_note() {
        let mut copy = convert(&in_v2(), "v1");
        copy["metadata"]["uid"] = "another".into();
        assert_eq!(convert(&copy, "v2")["status"], json!({"disk": {"a": 1}}));
    }

    #[test]
    fn a_field_comes_back_under_the_name_that_its_user_wrote() {
        let written = json!({"apiVersion": "v1", "metadata": {}, "spec": {"meters": 7}});
        let mut stored = convert(&written, "v2");
        stored["spec"]["size"] = 8.into();
        assert_eq!(convert(&stored, "v1")["spec"], json!({"meters": 8}));
    }
}
