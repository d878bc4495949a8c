//! Lists the objects that exist at the end of a run. A crash test, or *exploration*, plays one
//! scenario in many *runs*, and compares these objects with those of the *clean runs*, which have
//! no fault.
//!
//! An exploration is not told which resources matter. It lists each *collection*, which is one
//! resource in one namespace, that this run or an earlier run has written to.

use std::collections::{BTreeMap, BTreeSet};

use operator_core::plan::Target;
use serde_json::Value;

use super::write::{NAMESPACE, ObjectKey, Write};
use crate::{Error, Harness, Objects};

/// An object as the server has listed it.
pub(super) struct ListedObject {
    pub(super) key: ObjectKey,
    pub(super) object: Value,
}

impl ListedObject {
    pub(super) fn uid(&self) -> Option<&str> {
        self.object["metadata"]["uid"].as_str()
    }

    /// The items of a list in the object's metadata. The server leaves out a list that is empty.
    fn metadata_list(&self, field: &str) -> &[Value] {
        match &self.object["metadata"][field] {
            Value::Array(items) => items,
            _ => &[],
        }
    }

    /// Whether the object is being deleted, and waits for nothing but the garbage collector.
    fn is_about_to_go(&self) -> bool {
        let finalizers = self.metadata_list("finalizers");
        self.object["metadata"]["deletionTimestamp"].is_string()
            && finalizers.iter().all(|finalizer| finalizer == "foregroundDeletion")
    }

    /// Whether the object has owners, and the UID of each is among `gone`.
    fn has_lost_all_owners(&self, gone: &BTreeSet<String>) -> bool {
        let owners = self.metadata_list("ownerReferences");
        let mut uids = owners.iter().map(|owner| owner["uid"].as_str());
        !owners.is_empty() && uids.all(|uid| uid.is_some_and(|uid| gone.contains(uid)))
    }
}

/// Each collection that `writes` went to, by its URL path in the run that has `own_namespace`. The
/// writes may be those of another run, which had another namespace.
pub(super) fn collections<'a>(
    writes: impl Iterator<Item = &'a Write>,
    own_namespace: &str,
) -> BTreeMap<String, Target> {
    let mut collections = BTreeMap::new();
    for write in writes {
        // `write.object` has the placeholder `NAMESPACE` for the namespace of the write's run.
        let Some(target) = &write.target else { continue };
        let is_namespaced = target.namespace.is_some();
        let namespace = if is_namespaced {
            Some(write.object.namespace.replace(NAMESPACE, own_namespace))
        } else {
            None
        };
        let id = target.id.clone();
        let collection = Target { id, namespace, name: None, subresource: None };
        collections.insert(collection.path(), collection);
    }
    collections
}

/// Adds to `listed` the objects of each collection that `earlier_writes` or `writes` went to.
///
/// `earlier_writes` are the writes of the earlier clean runs, and empty in the first run. If a
/// later run writes to a collection that the clean runs did not list, only the objects that the run
/// wrote are added from it. Otherwise every object that was there all along would be reported as a
/// difference.
pub(super) async fn add_objects(
    harness: &Harness,
    earlier_writes: &[&Write],
    writes: &[Write],
    listed: &mut Vec<ListedObject>,
) -> Result<(), Error> {
    let namespace = harness.namespace();
    let is_first_run = earlier_writes.is_empty();
    let earlier_collections = collections(earlier_writes.iter().copied(), namespace);
    for (path, collection) in collections(earlier_writes.iter().copied().chain(writes), namespace) {
        let takes_every_object = is_first_run || earlier_collections.contains_key(&path);
        for object in Objects::new(harness.client(), path).list().await? {
            let Some(name) = object["metadata"]["name"].as_str() else { continue };
            let key = ObjectKey::new(&collection, name, namespace);
            let is_wanted = takes_every_object || writes.iter().any(|write| write.object == key);
            let is_new = listed.iter().all(|other| other.key != key);
            if is_wanted && is_new {
                listed.push(ListedObject { key, object });
            }
        }
    }
    Ok(())
}

/// Leaves out the objects that only wait for the garbage collector. The collector takes its own
/// time, or does not run at all, so such objects would differ between runs by chance.
pub(super) fn without_garbage(
    mut listed: Vec<ListedObject>,
    writes: &[Write],
) -> Vec<ListedObject> {
    // An owner counts as gone only if the run has written or listed that owner, and it is not in
    // the list now. An owner that the run has never seen may exist in a collection that was not
    // listed.
    let mut seen = uids(&listed);
    for write in writes {
        if write.subresource().is_none()
            && let Some(uid) = write.uid()
        {
            seen.insert(uid.to_owned());
        }
    }
    // Leaving out an object can make garbage of its children, so repeat until nothing changes.
    loop {
        let gone = seen.difference(&uids(&listed)).cloned().collect();
        let count_before = listed.len();
        listed.retain(|object| !object.is_about_to_go() && !object.has_lost_all_owners(&gone));
        if listed.len() == count_before {
            return listed;
        }
    }
}

pub(super) fn uids(listed: &[ListedObject]) -> BTreeSet<String> {
    listed.iter().filter_map(ListedObject::uid).map(str::to_owned).collect()
}
