//! Whether the fields of a desired object are still ours.
//!
//! The server records in `managedFields` which fields our apply has set. When another writer
//! changes or removes one of them, it leaves our entry. What admission does on our own request,
//! what the server defaults and what others add all leave our entry as it is. So the entry shows
//! drift exactly, with no value compared. The one thing that it does not show is a reordered list.
//!
//! A field set is a tree. `f:NAME` is a member of a map, `k:{..}` the item of a keyed list that has
//! those keys, and `v:VALUE` an item of a set. `{}` is a leaf: a scalar, or a map or list that the
//! server treats as one value (*atomic*).

use std::{cell::OnceCell, fmt};

use serde_json::Value;

use super::{Desired, LiveChild, field_set::is_leaf};
use crate::json::{
    outline::{Members, Outline},
    patch,
};

/// A field of the desired object that another writer has changed or removed.
#[derive(Clone, Debug, PartialEq)]
pub struct Drift {
    /// Such as `spec.replicas`.
    pub field: String,
    /// The field manager that has it now. A field that was removed has none.
    pub manager: Option<String>,
}

impl fmt::Display for Drift {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let manager = self.manager.as_deref().unwrap_or("another writer");
        write!(out, "{manager} keeps changing {}", self.field)
    }
}

/// Who defines a kind's schema.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Schema {
    BuiltIn,
    /// A CRD, which may leave parts of an object free-form.
    Custom,
}

/// The first field of `desired` that `our_fields`, the field set of our apply, no longer covers.
pub(super) fn by_ownership(
    desired: &Desired<'_>,
    live: &LiveChild,
    our_fields: &str,
    schema: Schema,
) -> Option<Drift> {
    let Some(our_fields) = Outline::parse(our_fields) else {
        return Some(Drift { field: "metadata.managedFields".into(), manager: None });
    };
    let json = live.object.json();
    let mut walk = Walk::new(live, &json, schema);
    if walk.covers_object(desired.members(), &our_fields) { None } else { Some(walk.drift()) }
}

/// The first field of `desired` that has another value in `live`. This is for an aggregated API
/// that keeps no `managedFields`, where there is nothing else to go by.
pub(super) fn by_value(desired: &Desired<'_>, live: &LiveChild) -> Option<Drift> {
    let field = difference(&desired.to_value(), live.object.value())?;
    Some(Drift { field: field.trim_start_matches('.').into(), manager: None })
}

/// The path to the first value of `desired` that `live` lacks. `live` may have more.
fn difference(desired: &Value, live: &Value) -> Option<String> {
    match (desired, live) {
        (Value::Object(members), Value::Object(_)) => members.iter().find_map(|(key, member)| {
            // The operator adds its own reference to this list.
            if key == "ownerReferences" {
                return None;
            }
            Some(format!(".{key}{}", difference(member, &live[key])?))
        }),
        (Value::Array(items), Value::Array(live_items)) if items.len() == live_items.len() => {
            items.iter().enumerate().find_map(|(index, item)| {
                Some(format!("[{index}]{}", difference(item, &live[index])?))
            })
        }
        // A server written in Go does not store `false`, `0` or `""`.
        (_, Value::Null) if patch::is_zero(desired) => None,
        _ if patch::same(desired, live) => None,
        _ => Some(String::new()),
    }
}

/// One step of a path through an object.
enum Step<'a> {
    Member(&'a str),
    /// The item with this index in the desired list, and its name in a field set, if we know it.
    Item(usize, Option<&'a str>),
}

/// The keys of one item of a keyed list, such as `{"containerPort":80,"protocol":"TCP"}`.
struct ItemKeys<'a> {
    /// As the field set has it, with the `k:`.
    name: &'a str,
    keys: Members<'a>,
}

impl<'a> ItemKeys<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        match Outline::parse(name.strip_prefix("k:")?)? {
            Outline::Map(keys) => Some(Self { name, keys }),
            _ => None,
        }
    }

    fn are_those_of(&self, item: &Outline<'_>) -> bool {
        self.keys.iter().all(|(key, value)| item.get(key).is_some_and(|v| v.is_same_scalar(value)))
    }

    /// The desired item may leave a key to its default, as a port does its `protocol`.
    fn may_be_those_of(&self, item: &Outline<'_>) -> bool {
        self.keys.iter().all(|(key, value)| item.get(key).is_none_or(|v| v.is_same_scalar(value)))
    }
}

/// Walks a desired object and our field set side by side. Where a method returns `false`, `path` is
/// left at the field that has drifted.
struct Walk<'a> {
    live: &'a LiveChild,
    live_json: &'a [u8],
    schema: Schema,
    /// Split up only when a list's order or an atomic map has to be looked at.
    live_outline: OnceCell<Option<Outline<'a>>>,
    other_entries: OnceCell<Vec<Value>>,
    path: Vec<Step<'a>>,
}

impl<'a> Walk<'a> {
    fn new(live: &'a LiveChild, live_json: &'a [u8], schema: Schema) -> Self {
        Self {
            live,
            live_json,
            schema,
            live_outline: OnceCell::new(),
            other_entries: OnceCell::new(),
            path: Vec::new(),
        }
    }

    fn covers_object(&mut self, object: &'a Members<'a>, ours: &'a Outline<'a>) -> bool {
        object.iter().all(|(key, value)| match key {
            // The server records no manager for what identifies an object.
            "apiVersion" | "kind" => true,
            "metadata" => self.covers_metadata(value, member_of(ours, key)),
            _ => self.covers_at(Step::Member(key), value, member_of(ours, key)),
        })
    }

    /// Owner references are judged by their values, beside the marks.
    fn covers_metadata(
        &mut self,
        metadata: &'a Outline<'a>,
        ours: Option<&'a Outline<'a>>,
    ) -> bool {
        self.path.push(Step::Member("metadata"));
        for key in ["labels", "annotations", "finalizers"] {
            let Some(value) = metadata.get(key) else { continue };
            let ours = ours.and_then(|ours| member_of(ours, key));
            let is_empty_map = matches!(value, Outline::Map(members) if members.is_empty());
            if !is_empty_map && !self.covers_at(Step::Member(key), value, ours) {
                return false;
            }
        }
        self.path.pop();
        true
    }

    fn covers_at(
        &mut self,
        step: Step<'a>,
        desired: &'a Outline<'a>,
        ours: Option<&'a Outline<'a>>,
    ) -> bool {
        self.path.push(step);
        let is_covered = self.covers(desired, ours);
        if is_covered {
            self.path.pop();
        }
        is_covered
    }

    fn covers(&mut self, desired: &'a Outline<'a>, ours: Option<&'a Outline<'a>>) -> bool {
        let Some(set @ Outline::Map(below)) = ours else { return self.needs_no_field(desired) };
        match desired {
            Outline::Scalar(_) => true,
            Outline::Map(members) if below.is_empty() => !self.has_lost_all_of(members),
            Outline::Map(members) => members
                .iter()
                .all(|(key, value)| self.covers_at(Step::Member(key), value, member_of(set, key))),
            Outline::List(items) if below.is_empty() => !self.has_lost_all_items(items),
            Outline::List(items) => self.covers_list(items, below),
        }
    }

    /// For a value that our entry lacks. An empty keyed list has no fields, so our entry never had
    /// it. An empty atomic list is a leaf, which whoever filled the list has taken.
    fn needs_no_field(&mut self, desired: &'a Outline<'a>) -> bool {
        let is_taken = self.others_here().any(|(_, set)| is_leaf(set));
        match desired {
            Outline::Scalar(_) => false,
            Outline::List(items) => items.is_empty() && !is_taken,
            Outline::Map(members) if members.is_empty() => false,
            Outline::Map(_) if is_taken && !has_only_empty_lists(desired) => false,
            // Going down leaves `path` at the member that is lost, such as `data.key`.
            Outline::Map(members) => {
                members.iter().all(|(key, value)| self.covers_at(Step::Member(key), value, None))
            }
        }
    }

    /// For a map that is a leaf of our entry. That is an atomic map, as a rule. But in the
    /// free-form part of a custom resource, a map stays ours as a leaf when we lose the last of its
    /// members.
    fn has_lost_all_of(&self, members: &Members<'_>) -> bool {
        if members.is_empty() || self.schema == Schema::BuiltIn {
            return false;
        }
        let live = self.live_here();
        members.iter().all(|(key, _)| {
            let is_removed = live.is_none_or(|live| live.get(key).is_none());
            is_removed || self.others_here().any(|(_, set)| set.get(format!("f:{key}")).is_some())
        })
    }

    /// For a list that is a leaf of our entry. If another manager holds items of it, the list is
    /// not atomic, and so we hold none of its items.
    fn has_lost_all_items(&self, items: &[Outline<'_>]) -> bool {
        !items.is_empty()
            && self.schema == Schema::Custom
            && self.others_here().any(|(_, set)| !is_leaf(set))
    }

    fn covers_list(&mut self, items: &'a [Outline<'a>], ours: &'a Members<'a>) -> bool {
        let all_keys: Vec<_> = ours.iter().filter_map(|(name, _)| ItemKeys::parse(name)).collect();
        let mut in_desired_order = Vec::new();
        for (index, item) in items.iter().enumerate() {
            if let Outline::Scalar(_) = item {
                if !is_in_set(item, ours) {
                    return false;
                }
                continue;
            }
            let keys = keys_of(item, items, &all_keys);
            let name = keys.map(|keys| keys.name);
            let set = name.and_then(|name| ours.get(name));
            if set.is_none() {
                self.path.push(Step::Item(index, name));
                return false;
            }
            if !self.covers_at(Step::Item(index, name), item, set) {
                return false;
            }
            in_desired_order.extend(keys);
        }
        self.has_order(&in_desired_order)
    }

    /// Whether the live list has these items in this order, with any others in between.
    fn has_order(&self, items: &[&ItemKeys<'_>]) -> bool {
        if items.len() < 2 {
            return true;
        }
        let Some(live) = self.live_here() else { return true };
        // An item that is ours and not there was taken out by admission.
        let positions = items
            .iter()
            .filter_map(|keys| live.items().iter().position(|item| keys.are_those_of(item)));
        positions.is_sorted()
    }

    /// The live object's value at `path`.
    fn live_here(&self) -> Option<&Outline<'a>> {
        let parse = || Outline::parse(str::from_utf8(self.live_json).ok()?);
        let mut value = self.live_outline.get_or_init(parse).as_ref()?;
        for step in &self.path {
            value = match step {
                Step::Member(key) => value.get(key)?,
                Step::Item(_, name) => {
                    let keys = ItemKeys::parse((*name)?)?;
                    value.items().iter().find(|item| keys.are_those_of(item))?
                }
            };
        }
        Some(value)
    }

    /// The entries of other managers that have something at `path`, each with its field set there.
    fn others_here(&self) -> impl Iterator<Item = (&Value, &Value)> {
        let entries = self.other_entries.get_or_init(|| self.live.managers.other_entries());
        entries.iter().filter_map(|entry| {
            let mut set = &entry["fieldsV1"];
            for step in &self.path {
                set = match step {
                    Step::Member(key) => set.get(format!("f:{key}"))?,
                    Step::Item(_, name) => set.get((*name)?)?,
                };
            }
            Some((entry, set))
        })
    }

    fn drift(&self) -> Drift {
        let mut field = String::new();
        for step in &self.path {
            match step {
                Step::Member(key) if field.is_empty() => field.push_str(key),
                Step::Member(key) => field.extend([".", key]),
                Step::Item(index, _) => field.push_str(&format!("[{index}]")),
            }
        }
        let manager = self.others_here().find_map(|(entry, _)| entry["manager"].as_str());
        Drift { field, manager: manager.map(Into::into) }
    }
}

/// The part of a field set that is below the member `key`.
fn member_of<'a>(set: &'a Outline<'a>, key: &str) -> Option<&'a Outline<'a>> {
    let Outline::Map(members) = set else { return None };
    members.get_prefixed("f:", key)
}

/// Whether an apply of this value owns no field, as that of `{"users": []}` may not.
fn has_only_empty_lists(value: &Outline<'_>) -> bool {
    match value {
        Outline::Scalar(_) => false,
        Outline::List(items) => items.is_empty(),
        Outline::Map(members) => {
            !members.is_empty() && members.iter().all(|(_, member)| has_only_empty_lists(member))
        }
    }
}

fn is_in_set(item: &Outline<'_>, set: &Members<'_>) -> bool {
    let mut values = set.iter().filter_map(|(name, _)| Outline::parse(name.strip_prefix("v:")?));
    values.any(|value| value.is_same_scalar(item))
}

/// The keys, among those that our entry has, of one of the desired `items`.
fn keys_of<'k, 'a>(
    item: &Outline<'_>,
    items: &[Outline<'_>],
    all_keys: &'k [ItemKeys<'a>],
) -> Option<&'k ItemKeys<'a>> {
    if let Some(exact) = all_keys.iter().find(|keys| keys.are_those_of(item)) {
        return Some(exact);
    }
    // Port 53 with no protocol must not pass for ours because port 53 for UDP still is.
    all_keys.iter().find(|keys| {
        keys.may_be_those_of(item) && !items.iter().any(|other| keys.are_those_of(other))
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{name::OperatorName, resource::ResourceId};

    /// Judges a `spec`, given the live one, the fields of it that we hold, and those that `rival`
    /// holds.
    fn judge(desired: Value, live: Value, ours: Value, rivals: Value) -> Option<String> {
        let entries = json!([
            {"manager": "op.io", "operation": "Apply", "fieldsV1": {"f:spec": ours}},
            {"manager": "rival", "operation": "Update", "fieldsV1": {"f:spec": rivals}},
        ]);
        let object = json!({"metadata": {"name": "c"}, "spec": live}).into();
        let operator = OperatorName::new("op.io").unwrap();
        let live = LiveChild::fresh(object, Some(&entries.to_string()), &operator);
        let json = json!({"metadata": {"name": "c"}, "spec": desired}).to_string();
        let desired = Desired::parse(json.as_bytes(), &ResourceId::new("", "v1", "pods")).unwrap();
        let ours = live.managers.our_fields.as_deref().unwrap();
        let drift = by_ownership(&desired, &live, ours, Schema::Custom);
        drift.as_ref().map(ToString::to_string)
    }

    #[test]
    fn a_field_is_right_while_it_is_ours_whatever_its_value() {
        let desired = json!({"image": "app", "escalate": false, "selector": {"a": "1"}});
        let admitted = json!({"image": "mirror/app", "selector": {"a": "1", "zone": "z"}});
        let ours = json!({"f:image": {}, "f:escalate": {}, "f:selector": {}});
        assert_eq!(judge(desired.clone(), admitted.clone(), ours, json!({"f:other": {}})), None);

        let ours = json!({"f:image": {}, "f:selector": {}});
        let removed = judge(desired.clone(), admitted.clone(), ours, json!({}));
        assert_eq!(removed.unwrap(), "another writer keeps changing spec.escalate");

        let ours = json!({"f:image": {}, "f:escalate": {}});
        let taken = judge(desired, admitted, ours, json!({"f:selector": {}}));
        assert_eq!(taken.unwrap(), "rival keeps changing spec.selector");
    }

    #[test]
    fn a_keyed_list_must_keep_its_order_and_may_have_more_items() {
        let env = |names: &[&str]| {
            json!({
                "env": names.iter().map(|name| json!({"name": name})).collect::<Value>(),
            })
        };
        let item = json!({".": {}, "f:name": {}});
        let ours = json!({"f:env": {r#"k:{"name":"B"}"#: item, r#"k:{"name":"\u003c"}"#: item}});
        let with = |live| judge(env(&["B", "<"]), env(live), ours.clone(), json!({}));
        assert_eq!(with(&["X", "B", "Y", "<"]), None);
        assert_eq!(with(&["<", "B"]).unwrap(), "another writer keeps changing spec.env");
    }

    #[test]
    fn a_key_may_be_left_to_its_default_but_not_borrowed_from_another_item() {
        let desired = json!({"ports": [{"port": 53}, {"port": 53, "protocol": "UDP"}]});
        let tcp = r#"k:{"port":53,"protocol":"TCP"}"#;
        let udp = r#"k:{"port":53,"protocol":"UDP"}"#;
        let item = json!({".": {}, "f:port": {}, "f:protocol": {}});
        let with = |ports| judge(desired.clone(), json!({}), json!({"f:ports": ports}), json!({}));
        assert_eq!(with(json!({tcp: item, udp: item})), None);
        assert!(with(json!({udp: item})).unwrap().ends_with("spec.ports[0]"));
    }

    #[test]
    fn a_free_form_map_that_has_lost_its_last_member_is_not_taken_for_atomic() {
        let desired = json!({"free": {"a": false}});
        let with = |live, rivals| judge(desired.clone(), live, json!({"f:free": {}}), rivals);
        assert_eq!(with(json!({"free": {"a": 1}}), json!({})), None);
        assert!(with(json!({"free": {}}), json!({})).is_some());
        assert!(with(json!({"free": {"a": 2}}), json!({"f:free": {"f:a": {}}})).is_some());
    }

    #[test]
    fn an_empty_list_has_drifted_only_if_it_is_atomic_and_was_filled() {
        let desired = json!({"a": 1, "list": []});
        let with = |rivals| judge(desired.clone(), json!({}), json!({"f:a": {}}), rivals);
        assert_eq!(with(json!({"f:list": {r#"k:{"name":"X"}"#: {}}})), None);
        assert_eq!(with(json!({"f:list": {}})).unwrap(), "rival keeps changing spec.list");
    }

    #[test]
    fn a_map_that_has_only_empty_lists_needs_no_field_of_ours() {
        let desired = json!({"a": 1, "map": {"list": []}});
        assert_eq!(judge(desired, json!({}), json!({"f:a": {}}), json!({})), None);
    }

    #[test]
    fn by_value_defaults_are_no_drift_but_edits_are() {
        let desired = json!({"spec": {"paused": false, "list": [{"a": 1}]}});
        let with = |spec| difference(&desired, &json!({"spec": spec}));
        assert_eq!(with(json!({"list": [{"a": 1.0, "defaulted": 2}]})), None);
        assert_eq!(with(json!({"list": [{"a": 2}]})).unwrap(), ".spec.list[0].a");
        assert_eq!(with(json!({"list": [{"a": 1}], "paused": true})).unwrap(), ".spec.paused");
    }
}
