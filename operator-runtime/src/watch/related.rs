//! Triggers reconcilers when a child, or an object named by `watches(..)`, changes.

use std::{collections::BTreeSet, sync::Arc};

use operator_core::{
    backoff::fingerprint,
    object::Object,
    planner::{HandlerKind, Trigger},
    redact::one_line,
    stored::mark::ParentLink,
};

use crate::{
    cluster::{Cluster, Resource},
    extract::ObjectName,
    handler::{Context, Env},
    panic,
    registry::{Follower, Registry},
    store::{self, ChildChange, Delta, INBOX_LIMIT, Priority},
};

pub(super) fn wake(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
    delta: &Delta,
    unmapped_too: bool,
) {
    let followers = &registry.by_resource[resource.index].followers;
    if followers.is_empty() && !resource.is_child_kind() {
        return;
    }
    let changed = delta.before.iter().chain(&delta.after);
    let texts: Vec<_> = changed.map(|stored| stored.json.text()).collect();
    let states: Vec<_> = texts.iter().map(Object::shared).collect();
    let unchanged = match &states[..] {
        // Metadata alone does not show whether the rest has changed.
        [before, after] if !resource.selection.metadata_only && is_bookkeeping(before, after) => {
            Some((before, after))
        }
        _ => None,
    };
    // A handler may have set the child's finalizers.
    let ours = env.cluster.name.finalizer();
    let same_finalizers = |(before, after): (&Object, &Object)| {
        before
            .finalizers()
            .filter(|name| *name != ours)
            .eq(after.finalizers().filter(|name| *name != ours))
    };
    if resource.is_child_kind() && !unchanged.is_some_and(same_finalizers) {
        wake_parents(&env.cluster, resource, &states, delta);
    }
    for follower in followers.iter().filter(|_| unchanged.is_none()) {
        if unmapped_too || is_mapped(registry, follower) {
            wake_follower(env, registry, resource, follower, &texts, &delta.entry.key);
        }
    }
}

fn is_mapped(registry: &Registry, follower: &Follower) -> bool {
    let function = registry.by_resource[follower.resource].function(follower.handler);
    function.registration.watches[follower.watch].map.is_some()
}

/// Wakes the reconcilers whose `watches(..)` on `resource` has no `map`.
pub(super) fn wake_unmapped_followers(env: &Env, registry: &Registry, resource: &Resource) {
    for follower in
        registry.by_resource[resource.index].followers.iter().filter(|it| !is_mapped(registry, it))
    {
        wake_follower(env, registry, resource, follower, &[], "");
    }
}

/// Wakes the parent that a child had before the change, and the one that it has now.
fn wake_parents(cluster: &Cluster, kind: &Resource, states: &[Object], delta: &Delta) {
    let is_gone = delta.after.is_none();
    let Some(last) = states.last() else { return };
    let change = match fingerprint(last.uid()) {
        uid if is_gone => ChildChange::Gone(uid),
        uid if last.is_deleting() => ChildChange::Terminating(uid),
        _ => ChildChange::Written(last.version()),
    };
    let link = ParentLink::of(last, &cluster.name).filter(|_| !is_gone);
    let mut parents: Vec<_> =
        states.iter().filter_map(|child| cluster.parent_of(kind, child)).collect();
    parents.dedup_by(|one, other| Arc::ptr_eq(one, other));
    for parent in &parents {
        let is_claimed = |link: &ParentLink| {
            link.is_labelled && parent.with_tracked(&link.uid, |_| ()).is_some()
        };
        let must_claim = link.as_ref().is_some_and(|link| !is_claimed(link));
        if must_claim
            || cluster.resources[parent.resource]
                .has_handler(|kind| matches!(kind, HandlerKind::Reconcile))
        {
            let trigger = Arc::new(Trigger::Child(kind.related(&delta.entry.key)));
            cluster.wake_with(parent, Priority::Live, |inbox| {
                inbox.must_claim_children |= must_claim;
                match inbox.children.len() {
                    ..INBOX_LIMIT => inbox.children.push((change, trigger)),
                    _ => inbox.children = vec![(ChildChange::Many, trigger)],
                }
            });
        }
    }
}

/// Triggers every reconciler that reads `resource`, which is served again or for the first time.
pub(super) fn wake_readers(cluster: &Cluster, registry: &Registry, resource: &Resource) {
    for functions in &registry.by_resource {
        for (index, handler) in functions.spec.rules.indexed() {
            let reads_it = registry.sources_of(functions.function(index)).contains(&resource.index);
            if matches!(handler.kind, HandlerKind::Reconcile) && reads_it {
                let entries = cluster.resources[functions.spec.index].store.entries(None);
                let readers: Vec<_> = entries.into_iter().map(|entry| (entry, index)).collect();
                cluster.trigger(&readers, Trigger::Watched(resource.related("")));
            }
        }
    }
}

/// Wakes a reconciler for the objects that its `watches(..)` maps the change to. `states` are those
/// before and after it, as far as they exist.
fn wake_follower(
    env: &Env,
    registry: &Registry,
    related: &Resource,
    follower: &Follower,
    states: &[Arc<[u8]>],
    changed: &str,
) {
    let own = &env.cluster.resources[follower.resource];
    let function = registry.by_resource[follower.resource].function(follower.handler);
    let entries = match &function.registration.watches[follower.watch].map {
        None => own.store.entries(None),
        Some(map) => {
            let context = Context::from(function.call_in(env, None));
            let namespaced = own.served().is_some_and(|served| served.namespaced);
            let mut keys = BTreeSet::new();
            for json in states {
                let object = &Object::shared(json);
                let key = |name: &ObjectName| {
                    store::key(
                        name.namespace().or(object.namespace()).filter(|_| namespaced),
                        name.name(),
                    )
                };
                let mapped =
                    panic::catch(|| map(json, &context).map_err(|error| error.to_string()));
                match mapped.flatten() {
                    Ok(names) => keys.extend(names.iter().map(key)),
                    Err(why) => {
                        context.note_secrets(&related.rules.secrecy, json);
                        let why = context.secrets().scrub(&why);
                        let (namespace, name) = (object.namespace(), object.name());
                        let handler = &*function.handler.key;
                        tracing::warn!(
                            namespace,
                            name,
                            handler,
                            "cannot map this {}: {}",
                            related.id,
                            one_line(&why)
                        );
                    }
                }
            }
            keys.iter().filter_map(|key| own.store.get(key)).collect()
        }
    };
    let readers: Vec<_> = entries.into_iter().map(|entry| (entry, follower.handler)).collect();
    env.cluster.trigger(&readers, Trigger::Watched(related.related(changed)));
}

/// Whether nothing changed but what operators write for themselves.
fn is_bookkeeping(before: &Object, after: &Object) -> bool {
    before.uid() == after.uid()
        && before.is_deleting() == after.is_deleting()
        && before.has_same_content(after)
        && before.meta("ownerReferences") == after.meta("ownerReferences")
}
