//! Children for a unit test, with no cluster.

use std::{collections::BTreeMap, sync::Arc};

use operator_core::{children::Desired, object::Object};
use parking_lot::Mutex;
use serde_json::Value;

use super::{ChildPolicy, client::name_of};
use crate::object_name::ObjectName;

#[derive(Clone, Default)]
pub(super) struct InMemory(Arc<Mutex<BTreeMap<ObjectName, Stored>>>);

struct Stored {
    object: Object,
    /// `ensure` has returned it.
    is_ensured: bool,
    /// It came from `keeping()`.
    is_kept: bool,
}

impl InMemory {
    pub(super) fn list(&self) -> Vec<Object> {
        self.0.lock().values().map(|stored| stored.object.clone()).collect()
    }

    /// With no namespace in `name`, it finds the child in any.
    pub(super) fn get(&self, name: &ObjectName) -> Option<Object> {
        self.list().into_iter().find(|child| name.matches(child))
    }

    /// Adds a child that exists already. It keeps its status and all of its metadata.
    pub(super) fn seed(&self, given: &Value, desired: &Desired<'_>) {
        let mut child = desired.to_value();
        for key in ["metadata", "status"] {
            if let Some(part) = given.get(key) {
                child[key] = part.clone();
            }
        }
        self.store(child, &ChildPolicy::default());
    }

    pub(super) fn apply(&self, desired: &Desired<'_>, policy: &ChildPolicy) -> Object {
        self.store(desired.to_value(), policy)
    }

    /// As in a cluster, an existing child keeps its status, and the replicas that `child` lacks.
    pub(super) fn store(&self, mut child: Value, policy: &ChildPolicy) -> Object {
        if child["metadata"]["name"].is_null()
            && let Some(prefix) = child["metadata"]["generateName"].as_str()
        {
            child["metadata"]["name"] = format!("{prefix}{:05x}", fastrand::u32(..1 << 20)).into();
        }
        let name = name_of(&child.clone().into());
        let mut children = self.0.lock();
        let known = children.remove(&name);
        if let Some(known) = known.as_ref().map(|known| known.object.value()) {
            if child["status"].is_null() && !known["status"].is_null() {
                child["status"] = known["status"].clone();
            }
            let replicas = &known["spec"]["replicas"];
            if child["spec"].is_object()
                && child["spec"]["replicas"].is_null()
                && replicas.is_number()
            {
                child["spec"]["replicas"] = replicas.clone();
            }
        }
        let object = Object::from(child);
        let is_ensured = known.is_some_and(|known| known.is_ensured);
        children.insert(name, Stored { object: object.clone(), is_ensured, is_kept: policy.keep });
        object
    }

    pub(super) fn mark_as_ensured(&self, child: &Object, policy: &ChildPolicy) {
        if let Some(stored) = self.0.lock().get_mut(&name_of(child)) {
            stored.is_ensured = true;
            stored.is_kept |= policy.keep;
        }
    }

    pub(super) fn remove(&self, name: &ObjectName) {
        self.0.lock().remove(name);
    }

    pub(super) fn prune(&self, is_wanted: &dyn Fn(&str, &str) -> bool) {
        self.0.lock().retain(|name, stored| {
            stored.is_ensured || is_wanted(name.namespace().unwrap_or_default(), name.name())
        });
    }

    pub(super) fn delete_all(&self) {
        self.0.lock().retain(|_, stored| stored.is_kept);
    }
}
