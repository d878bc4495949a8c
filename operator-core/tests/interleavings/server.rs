//! A model of one name on the API server, with the history that a watch delivers.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use operator_core::{
    failure::{Cause, Failure},
    json::{json_patch, patch},
    object::{Object, writers},
    planner::Write,
};
use serde_json::{Value, json};

pub const OURS: &str = "op.example.com/finalizer";
pub const RECORD: &str = "op.example.com/record";
const THEIRS: &str = "other.example.com/finalizer";

pub struct State {
    pub object: Object,
    /// The handler whose edit made this state.
    pub author: Option<String>,
}

#[derive(Default)]
pub struct Server {
    pub object: Option<Object>,
    pub history: Vec<State>,
    /// Undelivered events: a state, and whether it was the last.
    pub events: VecDeque<(Object, bool)>,
    pub status_subresource: bool,
    pub requests: u32,
    /// Somebody has wiped the record or rolled it back, and the operator has not written it since.
    pub record_tampered: bool,
    /// The CRD is older than the operator, and lacks `status.id`.
    pub prunes_id: bool,
    /// RBAC refuses each write that changes the status.
    pub refuses_status: bool,
    /// For each member of the status, the reconciler or timer under whose field manager it was set.
    owners: BTreeMap<String, String>,
    pub trace: bool,
    version: u64,
}

impl Server {
    pub fn new(status_subresource: bool) -> Self {
        Self { status_subresource, ..Self::default() }
    }

    /// Updates the generation, and what the store would keep of `managedFields`.
    fn track_changes(&mut self, value: &mut Value, owner: Option<&str>) {
        let before = self.object.as_ref().map_or(Value::Null, |object| object.value().clone());
        let has_changed = |pointer: &str| before.pointer(pointer) != value.pointer(pointer);
        if has_changed("/spec")
            || has_changed("/metadata/deletionTimestamp")
            || (!self.status_subresource && has_changed("/status"))
        {
            value["metadata"]["generation"] =
                (before["metadata"]["generation"].as_i64().unwrap_or(0) + 1).into();
        }
        self.owners.retain(|member, _| before["status"][member] == value["status"][member]);
        for (member, stored) in value["status"].as_object().unwrap() {
            if let Some(owner) = owner
                && before["status"][member] != *stored
            {
                self.owners.insert(member.clone(), owner.into());
            }
        }
        let mut results = json!({});
        for (member, owner) in &self.owners {
            results[owner][format!("f:{member}")] = json!({});
        }
        value["metadata"][writers::KEY]["results"] = results;
    }

    fn store(&mut self, mut value: Value, author: Option<String>, owner: Option<&str>) -> Object {
        if let Some(unchanged) = self.object.clone().filter(|object| *object.value() == value) {
            return unchanged;
        }
        self.track_changes(&mut value, owner);
        self.version += 1;
        value["metadata"]["resourceVersion"] = self.version.to_string().into();
        let object = Object::from(value);
        let gone = object.is_deleting() && object.finalizers().next().is_none();
        if self.trace {
            println!("server gone={gone} {}", object.value());
        }
        self.events.push_back((object.clone(), gone));
        self.history.push(State { object: object.clone(), author });
        self.object = (!gone).then(|| object.clone());
        object
    }

    pub fn edit(&mut self, change: Value) {
        if let Some(mut value) = self.object.as_ref().map(|object| object.value().clone()) {
            patch::merge(&mut value, &change);
            self.store(value, None, None);
        }
    }

    pub fn create(&mut self, from_a_backup: bool) {
        if self.object.is_none() {
            let copied = self
                .history
                .last()
                .filter(|_| from_a_backup)
                .and_then(|state| state.object.annotation(RECORD));
            let metadata = json!({
                "uid": format!("uid-{}", self.version),
                "labels": {},
                "annotations": {RECORD: copied},
            });
            let mut value = json!({"metadata": metadata, "spec": {"a": 0}, "status": {}});
            patch::drop_nulls(&mut value);
            self.record_tampered = false;
            self.store(value, None, None);
        }
    }

    pub fn delete(&mut self) {
        self.edit(json!({"metadata": {"deletionTimestamp": "2026-01-01T00:00:00Z"}}));
    }

    pub fn toggle_foreign_finalizer(&mut self) {
        let Some(object) = &self.object else { return };
        let add = !object.is_deleting() && !object.finalizers().any(|entry| entry == THEIRS);
        let others = object.finalizers().filter(|entry| *entry != THEIRS);
        let finalizers: Value = add.then_some(THEIRS).into_iter().chain(others).collect();
        self.edit(json!({"metadata": {"finalizers": finalizers}}));
    }

    /// As `kubectl replace` does.
    pub fn replace(&mut self) {
        if self.object.as_ref().is_some_and(|object| !object.is_deleting()) {
            self.record_tampered = true;
            self.edit(json!({"metadata": {"finalizers": null, "annotations": {RECORD: null}, writers::KEY: {"record": null}}}));
        }
    }

    /// As `kubectl rollout undo` does.
    pub fn roll_record_back(&mut self, rng: &mut Rng) {
        let earlier = self.history[rng.usize(..self.history.len())].object.clone();
        if self.object.as_ref().is_some_and(|object| object.uid() == earlier.uid()) {
            self.record_tampered = true;
            let spec = json!({"a": earlier.value()["spec"]["a"]});
            let annotations = json!({RECORD: earlier.annotation(RECORD)});
            let mut metadata = json!({"annotations": annotations});
            if self.object.as_ref().unwrap().annotation(RECORD) != earlier.annotation(RECORD) {
                metadata[writers::KEY] =
                    json!({"record": earlier.annotation(RECORD).map(|_| "kubectl")});
            }
            self.edit(json!({"spec": spec, "metadata": metadata}));
        }
    }

    pub fn repeat_an_old_event(&mut self, rng: &mut Rng) {
        let delivered = self.history.len().saturating_sub(self.events.len());
        let current = self.object.as_ref().map(Object::uid);
        if let Some(state) = rng
            .choice(&self.history[..delivered])
            .filter(|state| Some(state.object.uid()) == current)
        {
            self.events.push_front((state.object.clone(), false));
        }
    }

    /// Like a custom resource's `/status`, it checks the version and ignores the UID.
    pub fn patch(
        &mut self,
        write: &Write,
        meant_for: &Object,
        author: Option<String>,
    ) -> Result<Object, Failure> {
        let before = self.object.clone().ok_or_else(|| Failure::new(Cause::Gone, "not found"))?;
        let holds = |operation: &Value| {
            let found = before.value().pointer(operation["path"].as_str().unwrap());
            operation["op"] != "test" || *found.unwrap_or(&Value::Null) == operation["value"]
        };
        let applies = match write.is_json_patch {
            true => json_patch::guarded(&write.patch, meant_for.value())
                .as_array()
                .unwrap()
                .iter()
                .all(holds),
            false => write.patch["metadata"]["resourceVersion"] == before.resource_version(),
        };
        if !applies {
            return Err(Failure::new(Cause::Conflict, "modified"));
        }
        assert_eq!(before.uid(), meant_for.uid(), "guarantee 4: a write landed on another object");
        let mut change = write.patch.clone();
        change["metadata"]["resourceVersion"] = before.resource_version().into();
        if self.status_subresource {
            change.as_object_mut().unwrap().retain(|key, _| (key == "status") == write.to_status);
        }
        if self.refuses_status && change.get("status").is_some() {
            return Err(Failure::new(Cause::Rbac, "may not patch the status"));
        }
        if self.prunes_id
            && change
                .get_mut("status")
                .and_then(|status| status.as_object_mut()?.remove("id"))
                .is_some()
            && write.is_strict
        {
            return Err(Failure::new(Cause::Invalid, "unknown field status.id"));
        }
        if change["metadata"]["annotations"].get(RECORD).is_some() {
            self.record_tampered = false;
            change["metadata"][writers::KEY] = json!({"record": null});
        }
        let mut value = before.value().clone();
        patch::merge(&mut value, &change);
        let after = self.store(value, author, write.owner.as_deref());

        let theirs = |object: &Object| object.finalizers().filter(|entry| *entry != OURS).count();
        assert_eq!(theirs(&before), theirs(&after), "guarantee 5: another finalizer was touched");
        let added = after.finalizers().count() > before.finalizers().count();
        assert!(
            !(added && before.is_deleting()),
            "guarantee 5: a finalizer was added during deletion"
        );
        Ok(after)
    }
}
