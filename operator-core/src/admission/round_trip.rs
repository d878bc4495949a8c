//! Keeps what a conversion would lose on the way to another version and back.
//!
//! The API server converts an object there and back whenever a client edits it in a version other
//! than the stored one. These would not survive that:
//!
//! - a field of the spec that the conversion functions do not carry;
//! - a member of the status that only one of the versions has;
//! - the use of an alias. The object would come back with the field's main name, and the server
//!   would refuse the user's unchanged manifest, which adds the alias beside it.
//!
//! So the converted object carries them in an annotation, the [`Note`], until it is converted back.
//! The annotation's key ends in `/record`, and its value begins as a record's does. Every release of
//! the SDK therefore takes it for bookkeeping, which is no edit and is not passed on to children.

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

/// All annotations of an object have 256 KiB together.
const LARGEST_NOTE: usize = 64 * 1024;

/// The annotation. This is a stored format.
#[derive(Serialize, Deserialize)]
struct Note {
    v: u8,
    /// A copy of an object has its annotations. It gets the spec from them, but not the status.
    uid: Value,
    /// By the `apiVersion` that the object has come from.
    versions: BTreeMap<String, Kept>,
}

/// What is kept of one version.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Kept {
    /// The paths of the aliases that the object had.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    aliases: BTreeSet<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    spec: Vec<LostField>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    status: BTreeMap<String, Member>,
}

#[derive(Serialize, Deserialize)]
struct Member {
    value: Value,
    /// What the other version has of the value. If that has changed on the way back, somebody has
    /// written the member in that version, and their value stays.
    shown: Value,
}

/// The fields that only one version has are too large to be kept.
#[derive(Debug, thiserror::Error)]
#[error(
    "the fields that only {0} has are over 64 KiB, so an edit in another version erases \
     them; add them to each version"
)]
pub struct TooLarge(String);

/// One conversion.
pub struct RoundTrip<'a> {
    /// The annotation's key is made from this name.
    pub operator: &'a OperatorName,
    /// The schema of the version that the object comes from.
    pub source_schema: &'a Value,
    /// The schema of the version that the object is converted to.
    pub target_schema: &'a Value,
    /// The spec of the converted object, converted back. `None` if that has failed.
    pub returned_spec: Option<&'a Value>,
    /// Whether the conversion functions have returned the status. Then it is theirs to keep whole.
    pub is_status_returned: bool,
    /// The members of the status that each version has, whatever its schema says.
    pub common_members: &'a [&'a str],
}

impl RoundTrip<'_> {
    /// Gives `converted` what has been kept of its version, and a note of what it lacks of
    /// `original`. After an error, `converted` is complete, but its note is not.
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
            // The user has a manifest with the spec, but nobody else may know an id in the status.
            kept.spec.clear();
            if is_too_large(&kept) {
                kept.status.clear();
            }
        }
        note.versions.insert(source, kept);
        note.write(converted, &key);
        result
    }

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
    /// An empty note if the object has none.
    fn read(object: &Value, key: &str) -> Self {
        let uid = object["metadata"]["uid"].clone();
        let text = object["metadata"]["annotations"][key].as_str().unwrap_or_default();
        let Ok(mut note) = serde_json::from_str::<Self>(text) else {
            return Self { v: 1, uid, versions: BTreeMap::new() };
        };
        if note.uid != uid {
            note.uid = uid;
            for kept in note.versions.values_mut() {
                kept.status.clear();
            }
        }
        note
    }

    /// An empty note is removed.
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
