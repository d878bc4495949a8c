//! Wakes the reconcilers that a child or a watched object concerns.

use std::{collections::BTreeSet, sync::Arc};

use operator_core::{children::Mark, object::Object, plan::Kind};

use crate::{
    cluster::{Cluster, Resource},
    handler::Env,
    panic,
    registry::Registry,
    store::{self, INBOX_LIMIT, Inbox, Lane, News, Slot},
};

/// Waking more objects than this at once is a backlog, not a live change.
const FEW: usize = 16;

pub(super) fn wake(env: &Env, registry: &Registry, watched: &Resource, news: &News) {
    let cluster = &*env.cluster;
    let followers = &registry.by_resource[watched.index].followers;
    if followers.is_empty() && watched.child_label.is_none() {
        return;
    }
    let states: Vec<_> = [&news.before, &news.after]
        .into_iter()
        .flatten()
        .map(|stored| (stored, Object::parse(&stored.json)))
        .collect();
    if let [(_, before), (_, after)] = &states[..]
        && is_bookkeeping(before, after)
    {
        return;
    }
    if watched.child_label.is_some() {
        let marks = states.iter().filter_map(|(_, child)| Mark::on(child, &cluster.name));
        for (resource, key, uid) in
            marks.map(|mark| (mark.resource, mark.key, mark.uid)).collect::<BTreeSet<_>>()
        {
            let parents = cluster.resources.iter().find(|parents| parents.id.to_string() == resource);
            let reconciled = parents.filter(|parents| {
                parents.rules.handlers.iter().any(|handler| matches!(handler.kind, Kind::Reconcile))
            });
            if let Some(slot) = reconciled.and_then(|parents| parents.store.get(&key)) {
                let version = news.after.as_ref().map(|after| after.version);
                tell(cluster, &slot, Some(&uid), Lane::Live, |inbox| match inbox.children.len() {
                    ..INBOX_LIMIT => inbox.children.push(version),
                    _ => inbox.children = vec![None],
                });
            }
        }
    }
    for follower in followers {
        let parents = &cluster.resources[follower.resource];
        let function = registry.by_resource[follower.resource].function(follower.handler);
        let slots = match &function.entry.watches[follower.watch].map {
            None => parents.store.slots(None),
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
                            let why = watched.rules.secrecy.values_of(related).scrub(&why);
                            tracing::warn!(
                                namespace = related.namespace(),
                                name = related.name(),
                                handler = &*function.handler.key,
                                "cannot map this {}: {why}",
                                watched.id
                            );
                        }
                    }
                }
                keys.iter().filter_map(|key| parents.store.get(key)).collect()
            }
        };
        let lane = if slots.len() > FEW { Lane::Timed } else { Lane::Live };
        for slot in &slots {
            tell(cluster, slot, None, lane, |inbox| {
                if !inbox.pokes.contains(&follower.handler) {
                    inbox.pokes.push(follower.handler);
                }
            });
        }
    }
}

/// Whether nothing changed but what operators write for themselves.
fn is_bookkeeping(before: &Object, after: &Object) -> bool {
    let standing = |object: &Object| {
        (object.uid().to_owned(), object.is_deleting(), object.meta("ownerReferences").clone())
    };
    standing(before) == standing(after) && before.essence_and_status() == after.essence_and_status()
}

fn tell(cluster: &Cluster, slot: &Arc<Slot>, uid: Option<&str>, lane: Lane, note: impl FnOnce(&mut Inbox)) {
    // One that has had no turn yet will reconcile anyway.
    let told = slot
        .lock()
        .current
        .as_mut()
        .filter(|life| life.visited && uid.is_none_or(|uid| *life.uid == *uid))
        .map(|life| note(life.inbox()));
    if told.is_some() {
        cluster.queue.wake(slot, lane);
    }
}
