//! Children for a unit test, with no cluster.

use std::{collections::BTreeMap, sync::Arc};

use operator_core::{children::bookkeeping, json::patch, object::Object};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::client::name_of;
use crate::object_name::ObjectName;

/// Each child, and whether `ensure` has returned it.
#[derive(Clone, Default)]
pub(super) struct InMemory(Arc<Mutex<BTreeMap<ObjectName, (Object, bool)>>>);

impl InMemory {
    pub(super) fn list(&self) -> Vec<Object> {
        self.0.lock().values().map(|(child, _)| child.clone()).collect()
    }

    /// An existing child keeps its status, as in a cluster.
    pub(super) fn apply(&self, mut wanted: Value) -> Object {
        bookkeeping::strip(&mut wanted);
        if let (None, Some(prefix)) =
            (wanted["metadata"]["name"].as_str(), wanted["metadata"]["generateName"].as_str())
        {
            wanted["metadata"]["name"] = format!("{prefix}{:05x}", fastrand::u32(..1 << 20)).into();
        }
        let (name, mut children) = (name_of(&wanted.clone().into()), self.0.lock());
        let known = children.remove(&name);
        if let Some(status) = known
            .as_ref()
            .and_then(|(known, _)| known.part("status"))
            .filter(|_| wanted["status"].is_null())
        {
            patch::merge(&mut wanted, &json!({"status": status}));
        }
        let child = Object::from(wanted);
        children.insert(name, (child.clone(), known.is_some_and(|(_, ensured)| ensured)));
        child
    }

    pub(super) fn ensure(
        &self,
        name: ObjectName,
        make: impl FnOnce() -> anyhow::Result<Value>,
    ) -> anyhow::Result<Object> {
        let child = match self.list().into_iter().find(|child| name.matches(child)) {
            Some(child) => child,
            None => {
                let mut wanted = make()?;
                patch::merge(
                    &mut wanted,
                    &json!({"metadata": {"name": name.name(), "namespace": name.namespace()}}),
                );
                wanted.into()
            }
        };
        self.0.lock().insert(name_of(&child), (child.clone(), true));
        Ok(child)
    }

    pub(super) fn remove(&self, name: &ObjectName) {
        self.0.lock().remove(name);
    }

    pub(super) fn prune(&self, is_wanted: impl Fn(&ObjectName) -> bool) {
        self.0.lock().retain(|name, (_, ensured)| *ensured || is_wanted(name));
    }
}
