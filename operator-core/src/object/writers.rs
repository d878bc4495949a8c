//! Summarizes who has written what, from the `managedFields` of an object that has handlers.
//!
//! The runtime's store drops `managedFields`, which can be larger than the rest of an object. The
//! planner needs two facts from them, so the runtime first calls `summarize`, and stores the
//! summary as the member [`KEY`] of `metadata`:
//!
//! ```json
//! {"results": {"serve": {"f:url": {}}}, "record": "kubectl-client-side-apply"}
//! ```
//!
//! - `results` has, for each reconciler or timer, the status fields that its results own. They are
//!   given as a *field set*: the `fieldsV1` tree, in which `f:url` stands for the field `url`. If
//!   the field set of a map or a list is empty, the handler owns all of that map or list.
//! - `record` names the field manager that wrote the record (the annotation with the operator's
//!   progress), if that was not this operator. `kubectl apply` of a saved copy does that.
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

/// The key of the summary in `metadata`. It cannot clash with a real field, since no field of
/// Kubernetes begins with `$`.
pub const KEY: &str = "$writers";

/// The most bytes that the API server accepts in a field manager's name.
const LONGEST_MANAGER: usize = 128;
/// The API server puts these in place of managers whose names it no longer knows.
const UNKNOWN_MANAGERS: [&str; 2] = ["before-first-apply", "ancient-changes"];

/// The field manager under which the results of the handler `name` are written: `operator/name`. If
/// that is too long, a digest takes the place of `name`.
///
/// The manager's name must never change. Fields that earlier results have set would stay with the
/// old manager, and would not be removed when a result omits them.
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

    /// If the manager is one of this operator's, the rest of its name after the operator's name,
    /// such as `/serve`, `-migrate` or nothing. `None` for anybody else's manager.
    fn own_suffix(&self, operator: &OperatorName) -> Option<&str> {
        suffix_after_operator(&self.manager, operator)
    }
}

/// What follows the operator's name in the name of one of its own field managers. `None` for
/// somebody else's manager, even if its name begins like the operator's.
fn suffix_after_operator<'m>(manager: &'m str, operator: &OperatorName) -> Option<&'m str> {
    let suffix = manager.strip_prefix(operator.as_str())?;
    if suffix.is_empty() || suffix.starts_with(['/', '-']) { Some(suffix) } else { None }
}

/// The summary to store under [`KEY`], given the JSON of `managedFields`. `None` if the summary
/// would be empty.
pub fn summarize(managed_fields: &str, operator: &OperatorName) -> Option<String> {
    if !managed_fields.contains(operator.as_str()) {
        return None;
    }
    let entries = Reader::whole(managed_fields, |list| list.list(Entry::read))?;
    // This runs for each watch event, so the field sets are copied as text and not decoded.
    let mut results = Vec::new();
    for entry in &entries {
        if let Some(name) = entry.own_suffix(operator).and_then(|rest| rest.strip_prefix('/'))
            && let Some(fields) = json::find(entry.fields.as_bytes(), &["f:status"])
        {
            let fields = field_set_to_store(fields, &entries, &entry.manager);
            // A manager has an entry for each API version in which it has written, so `name` may
            // occur twice. The newest entry comes last, and wins when the summary is decoded.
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
    // This manager created the status, and others have since taken over all of its fields. An empty
    // field set would read as "owns the whole status", so store one that owns no field.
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

/// Whether the field set `other` may own something inside a status member that `fields` lists. This
/// only searches the text: `false` is certain, and saves decoding both field sets. The conditions
/// are ignored, since they are never removed by their field set.
fn may_share_a_member(fields: &str, other: &str) -> bool {
    let mut may_share = false;
    Reader::whole(other, |reader| {
        reader.map(|reader, key| {
            let has_inside = reader.skip()? != "{}";
            // The server escapes some characters, so only a plain key can be searched for as text.
            // Any other key is assumed to be in `fields`.
            let is_plain =
                key.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == ':');
            may_share = may_share
                || (has_inside && key != "f:conditions" && (!is_plain || fields.contains(&*key)));
            Some(())
        })
    });
    may_share
}

/// Adds the key `.` to each empty field set in `fields` inside which `other` owns something.
///
/// The API server writes an empty field set in two cases: for an atomic map, which the manager owns
/// whole, and for a map that the manager created and whose keys all belong to other managers. With
/// the `.`, the second case is not mistaken for the first, so the other managers' keys are not
/// removed.
fn mark_shared(fields: &mut Value, other: &Value) {
    let Some(members) = fields.as_object_mut() else { return };
    if members.is_empty() && patch::members(other).next().is_some() {
        members.insert(".".into(), json!({}));
    }
    for (key, inside) in members {
        mark_shared(inside, &other[key]);
    }
}

/// The field manager that wrote the record annotation; `None` if this operator wrote it, or may
/// have.
fn foreign_writer_of_record<'e>(entries: &'e [Entry], operator: &OperatorName) -> Option<&'e str> {
    let mut foreign = None;
    for entry in entries {
        if !entry.fields.contains(operator.record()) {
            continue;
        }
        // If this operator still owns the annotation, any other owner has only applied the same
        // value. A manager whose name is lost may have been this operator.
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

/// The field managers, other than this operator's, that wrote `object` most recently. There can be
/// several, since the times are in whole seconds. `object` must be as the API server sent it, with
/// its `managedFields`.
pub fn last_foreign_writers<'o>(object: &'o Value, operator: &OperatorName) -> Vec<&'o str> {
    let entries = patch::items(&object["metadata"]["managedFields"]).iter();
    let mut writers: Vec<_> = entries
        .filter_map(|entry| Some((entry["time"].as_str(), entry["manager"].as_str()?)))
        .filter(|(_, manager)| suffix_after_operator(manager, operator).is_none())
        .collect();
    // The times are all in UTC, so their order is that of their text.
    writers.sort_unstable();
    writers.dedup();
    let latest = writers.last().map(|(time, _)| *time);
    writers.into_iter().filter(|(time, _)| Some(*time) == latest).map(|(_, name)| name).collect()
}

impl Object {
    /// The field set of the status fields that the results of the handler `name` own.
    pub(crate) fn fields_of_results(&self, operator: &OperatorName, name: &str) -> Option<&Value> {
        let results = self.meta(KEY).get("results")?;
        let manager = result_manager(operator, name);
        results.get(&manager[operator.as_str().len() + 1..])
    }

    /// The field sets of all handlers' results.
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
    fn a_manager_whose_name_only_begins_like_the_operators_is_a_foreign_writer() {
        let entries = ["op.example.com", "op.example.com-children", "op.example.community"]
            .map(|manager| json!({"manager": manager, "time": "2026-01-01T00:00:00Z"}));
        let object = json!({"metadata": {"managedFields": entries}});
        let operator = OperatorName::new("op.example.com").unwrap();
        assert_eq!(last_foreign_writers(&object, &operator), ["op.example.community"]);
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
