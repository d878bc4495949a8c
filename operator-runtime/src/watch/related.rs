//! Wakes the reconcilers that a child or a watched object concerns.

use std::{collections::BTreeSet, sync::Arc};

use operator_core::{children::Mark, object::Object, plan::Kind};

use crate::{
    cluster::{Cluster, Resource},
    handler::Env,
    panic,
    registry::Registry,
    store::{self, Delta, INBOX_LIMIT, Inbox, Priority, StoreEntry},
};

/// Waking more objects than this at once is a backlog, not a live change.
const FEW: usize = 16;

pub(super) fn wake(env: &Env, registry: &Registry, resource: &Resource, delta: &Delta) {
    let cluster = &*env.cluster;
    let followers = &registry.by_resource[resource.index].followers;
    if followers.is_empty() && resource.child_label.is_none() {
        return;
    }
    let states: Vec<_> = [&delta.before, &delta.after]
        .into_iter()
        .flatten()
        .map(|stored| (stored, Object::parse(&stored.json)))
        .collect();
    if let [(_, before), (_, after)] = &states[..]
        && is_bookkeeping(before, after)
    {
        return;
    }
    if resource.child_label.is_some() {
        let marks = states.iter().filter_map(|(_, child)| Mark::on(child, &cluster.name));
        for (resource, key, uid) in
            marks.map(|mark| (mark.resource, mark.key, mark.uid)).collect::<BTreeSet<_>>()
        {
            let parents = cluster.resources.iter().find(|parents| parents.id.to_string() == resource);
            let reconciled = parents.filter(|parents| {
                parents.rules.handlers.iter().any(|handler| matches!(handler.kind, Kind::Reconcile))
            });
            if let Some(entry) = reconciled.and_then(|parents| parents.store.get(&key)) {
                let version = delta.after.as_ref().map(|after| after.version);
                wake_with(cluster, &entry, Some(&uid), Priority::Live, |inbox| match inbox.children.len() {
                    ..INBOX_LIMIT => inbox.children.push(version),
                    _ => inbox.children = vec![None],
                });
            }
        }
    }
    for follower in followers {
        let parents = &cluster.resources[follower.resource];
        let function = registry.by_resource[follower.resource].function(follower.handler);
        let entries = match &function.registration.watches[follower.watch].map {
            None => parents.store.entries(None),
            Some(map) => {
                let context = function.call_in(env, None).into();
                let namespaced = parents.served().is_some_and(|served| served.namespaced);
                let mut keys = BTreeSet::new();
                for (stored, related) in &states {
                    match panic::catch(|| map(&stored.json, &context).map_err(|error| error.to_string()))
                        .flatten()
                    {
                        Ok(names) => keys.extend(names.iter().map(|name| {
                            store::key(
                                name.namespace().or(related.namespace()).filter(|_| namespaced),
                                name.name(),
                            )
                        })),
                        Err(why) => {
                            let why = resource.rules.secrecy.values_of(related).scrub(&why);
                            tracing::warn!(
                                namespace = related.namespace(),
                                name = related.name(),
                                handler = &*function.handler.key,
                                "cannot map this {}: {why}",
                                resource.id
                            );
                        }
                    }
                }
                keys.iter().filter_map(|key| parents.store.get(key)).collect()
            }
        };
        let priority = if entries.len() > FEW { Priority::Timed } else { Priority::Live };
        for entry in &entries {
            wake_with(cluster, entry, None, priority, |inbox| {
                if !inbox.triggers.contains(&follower.handler) {
                    inbox.triggers.push(follower.handler);
                }
            });
        }
    }
}

/// Whether nothing changed but what operators write for themselves.
fn is_bookkeeping(before: &Object, after: &Object) -> bool {
    let identity = |object: &Object| {
        (object.uid().to_owned(), object.is_deleting(), object.meta("ownerReferences").clone())
    };
    identity(before) == identity(after) && before.user_content_and_status() == after.user_content_and_status()
}

fn wake_with(
    cluster: &Cluster,
    entry: &Arc<StoreEntry>,
    uid: Option<&str>,
    priority: Priority,
    note: impl FnOnce(&mut Inbox),
) {
    // One that has had no turn yet will reconcile anyway.
    let told = entry
        .lock()
        .current
        .as_mut()
        .filter(|tracked| tracked.visited && uid.is_none_or(|uid| *tracked.uid == *uid))
        .map(|tracked| note(tracked.inbox()));
    if told.is_some() {
        cluster.queue.wake(entry, priority);
    }
}
