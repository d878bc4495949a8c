//! What the planner needs to know from the `managedFields` of an object that has handlers.
//!
//! The store drops `managedFields`, which can be larger than the rest of an object. Two answers are
//! taken from them first, and stored in their place as the member [`KEY`] of `metadata`:
//!
//! ```json
//! {"results": {"serve": {"f:url": {}}}, "record": "kubectl-client-side-apply"}
//! ```
//!
//! - `results` has, for each reconciler or timer, the fields of the status that it owns.
//!   A map or a list with an empty field set is atomic: see `mark_shared`.
//! - `record` names the field manager that wrote the record, if that was not this operator.
//!
//! The member is absent if it would be empty. `ObjectMeta` has no such field, so it is ignored when
//! the object is decoded for a handler.

use std::borrow::Cow;

use serde_json::{Value, json};

use super::Object;
use crate::{
    json::{self, Reader, digest::DigestKey, patch},
    name::OperatorName,
};

/// No field of Kubernetes begins with `$`.
pub const KEY: &str = "$writers";

/// The API server refuses a longer name of a field manager.
const LONGEST_MANAGER: usize = 128;
/// The API server puts these in place of managers whose names it no longer knows.
const UNKNOWN_MANAGERS: [&str; 2] = ["before-first-apply", "ancient-changes"];

/// The field manager under which the results of the function `name` are written: `operator/name`.
///
/// This is a stored format. Under another name, the fields of earlier results would never go.
pub fn result_manager(operator: &OperatorName, name: &str) -> String {
    let plain = format!("{}/{name}", operator.as_str());
    if plain.len() <= LONGEST_MANAGER {
        return plain;
    }
    let digest = DigestKey::default().salted(name).of(None);
    format!("{}/{digest}", operator.as_str())
}

/// The members of a `managedFields` entry that matter here.
#[derive(Default)]
struct Entry<'a> {
    manager: Cow<'a, str>,
    /// The JSON of `fieldsV1`.
    fields: &'a str,
}

impl<'a> Entry<'a> {
    fn read(reader: &mut Reader<'a>) -> Option<Self> {
        let mut entry = Self::default();
        reader.map(|reader, key| {
            match &*key {
                "manager" => entry.manager = reader.string()?,
                "fieldsV1" => entry.fields = reader.skip()?,
                _ => _ = reader.skip()?,
            }
            Some(())
        })?;
        Some(entry)
    }

    /// What follows the operator's name in the manager: nothing, `/serve` or `-migrate`. `None` for
    /// somebody else's manager.
    fn own_suffix(&self, operator: &OperatorName) -> Option<&str> {
        let suffix = self.manager.strip_prefix(operator.as_str())?;
        if suffix.is_empty() || suffix.starts_with(['/', '-']) { Some(suffix) } else { None }
    }
}

/// The JSON to store under [`KEY`] for the JSON of `managedFields`; `None` if there is nothing.
pub fn summarize(managed_fields: &str, operator: &OperatorName) -> Option<String> {
    if !managed_fields.contains(operator.as_str()) {
        return None;
    }
    let entries = Reader::whole(managed_fields, |list| list.list(Entry::read))?;
    // This runs for each watch event, so the field sets are copied as text.
    let mut results = Vec::new();
    for entry in &entries {
        if let Some(name) = entry.own_suffix(operator).and_then(|rest| rest.strip_prefix('/'))
            && let Some(fields) = json::find(entry.fields.as_bytes(), &["f:status"])
        {
            let fields = field_set_to_store(fields, &entries, &entry.manager);
            // A manager has an entry for each API version in which it has written. The newest
            // entry is the last, and of two equal keys the last counts.
            results.push(format!("{}:{fields}", Value::from(name)));
        }
    }
    let mut members = Vec::new();
    if !results.is_empty() {
        members.push(format!("\"results\":{{{}}}", results.join(",")));
    }
    if let Some(manager) = foreign_writer_of_record(&entries, operator) {
        members.push(format!("\"record\":{}", Value::from(manager)));
    }
    if members.is_empty() { None } else { Some(format!("{{{}}}", members.join(","))) }
}

/// The JSON to store for `fields`, which is the field set that `manager` has in the status.
fn field_set_to_store<'a>(fields: &'a str, entries: &[Entry], manager: &str) -> Cow<'a, str> {
    // A manager that has made the status, and has lost all of its fields since, owns none of them.
    if fields == "{}" {
        return r#"{".":{}}"#.into();
    }
    let others = entries.iter().filter(|entry| entry.manager != manager);
    let mut others: Vec<_> =
        others.filter_map(|entry| json::find(entry.fields.as_bytes(), &["f:status"])).collect();
    others.retain(|other| may_share_a_member(fields, other));
    if others.is_empty() {
        return fields.into();
    }
    let mut marked = json::parse(fields).unwrap_or_default();
    for other in others.into_iter().filter_map(json::parse) {
        mark_shared(&mut marked, &other);
    }
    marked.to_string().into()
}

/// A quick test that decodes no field set: whether `other` has something inside a member of `fields`.
fn may_share_a_member(fields: &str, other: &str) -> bool {
    let mut may_share = false;
    Reader::whole(other, |reader| {
        reader.map(|reader, key| {
            let has_inside = reader.skip()? != "{}";
            // The server escapes some characters, so only a plain key can be looked for as text.
            let is_plain =
                key.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == ':');
            may_share = may_share
                || (has_inside && key != "f:conditions" && (!is_plain || fields.contains(&*key)));
            Some(())
        })
    });
    may_share
}

/// The server writes an empty field set both for an atomic map, which is owned whole, and for a map
/// that this manager has made and whose keys are all others'. This gives the latter the key `.`.
fn mark_shared(fields: &mut Value, other: &Value) {
    let Some(members) = fields.as_object_mut() else { return };
    if members.is_empty() && patch::members(other).next().is_some() {
        members.insert(".".into(), json!({}));
    }
    for (key, inside) in members {
        mark_shared(inside, &other[key]);
    }
}

fn foreign_writer_of_record<'e>(entries: &'e [Entry], operator: &OperatorName) -> Option<&'e str> {
    let mut foreign = None;
    for entry in entries {
        if !entry.fields.contains(operator.record()) {
            continue;
        }
        // Somebody who applies the same value shares the field, and has changed nothing.
        if entry.own_suffix(operator).is_some() || UNKNOWN_MANAGERS.contains(&&*entry.manager) {
            return None;
        }
        let field = format!("f:{}", operator.record());
        if json::find(entry.fields.as_bytes(), &["f:metadata", "f:annotations", &field]).is_some() {
            foreign = Some(&*entry.manager);
        }
    }
    foreign
}

/// The field managers of others that have written `object` last. There can be several, since the
/// times are in whole seconds. `object` is as the API server sent it, with its `managedFields`.
pub fn last_foreign_writers<'o>(object: &'o Value, operator: &OperatorName) -> Vec<&'o str> {
    let entries = patch::items(&object["metadata"]["managedFields"]).iter();
    let mut writers: Vec<_> = entries
        .filter_map(|entry| Some((entry["time"].as_str(), entry["manager"].as_str()?)))
        .filter(|(_, manager)| !manager.starts_with(operator.as_str()))
        .collect();
    // The times are all in UTC, so their order is that of their text.
    writers.sort_unstable();
    writers.dedup();
    let latest = writers.last().map(|(time, _)| *time);
    writers.into_iter().filter(|(time, _)| Some(*time) == latest).map(|(_, name)| name).collect()
}

impl Object {
    /// The field set of the status fields that the results of the function `name` own.
    pub(crate) fn fields_of_results(&self, operator: &OperatorName, name: &str) -> Option<&Value> {
        let results = self.meta(KEY).get("results")?;
        let manager = result_manager(operator, name);
        results.get(&manager[operator.as_str().len() + 1..])
    }

    /// The field sets of all functions' results.
    pub(crate) fn fields_of_all_results(&self) -> impl Iterator<Item = &Value> {
        patch::members(&self.meta(KEY)["results"]).map(|(_, fields)| fields)
    }

    /// The field manager that wrote the record, if that was not this operator.
    pub(crate) fn foreign_writer_of_record(&self) -> Option<&str> {
        self.meta(KEY)["record"].as_str()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(entries: &[(&str, Value)]) -> Value {
        let entries: Value = entries
            .iter()
            .map(|(manager, fields)| json!({"manager": manager, "fieldsV1": fields}))
            .collect();
        let operator = OperatorName::new("op.example.com").unwrap();
        summarize(&entries.to_string(), &operator).and_then(json::parse).unwrap_or_default()
    }

    #[test]
    fn only_the_status_fields_of_the_operators_reconcilers_are_stored() {
        let fields = |field: &str| json!({"f:status": {field: {}}, "f:spec": {}});
        let entries = [
            ("op.example.com", fields("f:id")),
            ("op.example.com/serve", fields("f:url")),
            ("op.example.com/probe", fields("f:port")),
            ("op.example.community/serve", fields("f:theirs")),
        ];
        assert_eq!(
            summary(&entries),
            json!({"results": {"serve": {"f:url": {}}, "probe": {"f:port": {}}}})
        );
    }

    #[test]
    fn a_map_whose_keys_are_all_others_does_not_pass_for_an_atomic_one() {
        let entries = [
            ("op.example.com/serve", json!({"f:status": {"f:atomic": {}, "f:shared": {}}})),
            ("op.example.com/probe", json!({"f:status": {}})),
            ("other", json!({"f:status": {"f:shared": {"f:a": {}}}})),
        ];
        let serve = json!({"f:atomic": {}, "f:shared": {".": {}}});
        assert_eq!(summary(&entries), json!({"results": {"serve": serve, "probe": {".": {}}}}));
    }

    #[test]
    fn a_record_is_foreign_only_if_no_manager_of_the_operator_has_it() {
        let record = json!({"f:metadata": {"f:annotations": {"f:op.example.com/record": {}}}});
        let kubectl = ("kubectl", record.clone());
        assert_eq!(summary(std::slice::from_ref(&kubectl)), json!({"record": "kubectl"}));
        for trusted in ["op.example.com", "op.example.com-migrate", "before-first-apply"] {
            assert_eq!(summary(&[kubectl.clone(), (trusted, record.clone())]), Value::Null);
        }
    }

    #[test]
    fn the_name_of_a_manager_is_fixed_and_short_enough() {
        let operator = OperatorName::new("op.example.com").unwrap();
        assert_eq!(result_manager(&operator, "serve"), "op.example.com/serve");
        assert_eq!(result_manager(&operator, &"x".repeat(200)).len(), 31);
    }
}
