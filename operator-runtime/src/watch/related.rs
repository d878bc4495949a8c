//! Triggers reconcilers when a child, or an object named by `watches(..)`, changes.

use std::{collections::BTreeSet, sync::Arc};

use operator_core::{children::Mark, object::Object, plan::Kind, resource::Version};

use crate::{
    cluster::{Cluster, Resource},
    extract::ObjectName,
    handler::Env,
    panic,
    registry::{Follower, Registry},
    store::{self, Delta, INBOX_LIMIT, Inbox, Priority, StoreEntry, StoredObject},
};

/// A change that wakes more objects than this queues them below `Priority::Live`.
const FEW: usize = 16;

pub(super) fn wake(env: &Env, registry: &Registry, resource: &Resource, delta: &Delta) {
    let followers = &registry.by_resource[resource.index].followers;
    if followers.is_empty() && resource.child_label.is_none() {
        return;
    }
    let changed = delta.before.iter().chain(&delta.after);
    let states: Vec<_> = changed.map(|stored| (stored, Object::parse(&stored.json))).collect();
    if let [(_, before), (_, after)] = &states[..]
        && is_bookkeeping(before, after)
    {
        return;
    }
    if resource.child_label.is_some() {
        wake_parents(&env.cluster, &states, delta.after.as_ref().map(|after| after.version));
    }
    for follower in followers {
        wake_follower(env, registry, resource, follower, &states);
    }
}

/// A changed object's states before and after the change, as far as they exist.
type States<'a> = [(&'a StoredObject, Object)];

/// Wakes the parent that a child's mark names. `version` is the child's; `None` if it is gone.
fn wake_parents(cluster: &Cluster, states: &States<'_>, version: Option<Version>) {
    let marks = states.iter().filter_map(|(_, child)| Mark::on(child, &cluster.name));
    let named: BTreeSet<_> = marks.map(|mark| (mark.resource, mark.key, mark.uid)).collect();
    for (resource, key, uid) in named {
        let parents = cluster.resources.iter().find(|parents| parents.id.to_string() == resource);
        let parents = parents.filter(|parents| parents.has_handler(|kind| matches!(kind, Kind::Reconcile)));
        if let Some(entry) = parents.and_then(|parents| parents.store.get(&key)) {
            wake_with(cluster, &entry, Some(&uid), Priority::Live, |inbox| match inbox.children.len() {
                ..INBOX_LIMIT => inbox.children.push(version),
                _ => inbox.children = vec![None],
            });
        }
    }
}

/// Wakes a reconciler for the objects that its `watches(..)` maps the change to.
fn wake_follower(
    env: &Env,
    registry: &Registry,
    related: &Resource,
    follower: &Follower,
    states: &States<'_>,
) {
    let own = &env.cluster.resources[follower.resource];
    let function = registry.by_resource[follower.resource].function(follower.handler);
    let entries = match &function.registration.watches[follower.watch].map {
        None => own.store.entries(None),
        Some(map) => {
            let context = function.call_in(env, None).into();
            let namespaced = own.served().is_some_and(|served| served.namespaced);
            let mut keys = BTreeSet::new();
            for (stored, object) in states {
                let key = |name: &ObjectName| {
                    store::key(name.namespace().or(object.namespace()).filter(|_| namespaced), name.name())
                };
                let mapped = panic::catch(|| map(&stored.json, &context).map_err(|error| error.to_string()));
                match mapped.flatten() {
                    Ok(names) => keys.extend(names.iter().map(key)),
                    Err(why) => {
                        let why = related.rules.secrecy.values_of(object).scrub(&why);
                        let (namespace, name) = (object.namespace(), object.name());
                        let handler = &*function.handler.key;
                        tracing::warn!(namespace, name, handler, "cannot map this {}: {why}", related.id);
                    }
                }
            }
            keys.iter().filter_map(|key| own.store.get(key)).collect()
        }
    };
    let priority = if entries.len() > FEW { Priority::Timed } else { Priority::Live };
    for entry in &entries {
        wake_with(&env.cluster, entry, None, priority, |inbox| {
            if !inbox.triggers.contains(&follower.handler) {
                inbox.triggers.push(follower.handler);
            }
        });
    }
}

/// Whether nothing changed but what operators write for themselves.
fn is_bookkeeping(before: &Object, after: &Object) -> bool {
    before.uid() == after.uid()
        && before.is_deleting() == after.is_deleting()
        && before.meta("ownerReferences") == after.meta("ownerReferences")
        && before.user_content_and_status() == after.user_content_and_status()
}

fn wake_with(
    cluster: &Cluster,
    entry: &Arc<StoreEntry>,
    uid: Option<&str>,
    priority: Priority,
    note: impl FnOnce(&mut Inbox),
) {
    // An object that has had no pass yet will reconcile anyway.
    let is_target = |own: &str| uid.is_none_or(|uid| uid == own);
    match &mut entry.lock().current {
        Some(tracked) if tracked.visited && is_target(&tracked.uid) => note(tracked.inbox()),
        _ => return,
    }
    cluster.queue.wake(entry, priority);
}
