//! Wakes the reconcilers of other objects when an object that they depend on changes.
//!
//! A changed child wakes its parent. A changed object also wakes each [`Follower`] of its resource,
//! which is a reconciler with a `watches(..)` on that resource. The `map` function of the
//! `watches(..)` names the objects to reconcile. With no `map`, all of them are reconciled.
//!
//! `ingest.rs` calls this code for each change. Nobody is woken if only an operator's own
//! bookkeeping has changed, such as the annotation with its handlers' progress. Otherwise two
//! operators could wake each other without end.

use std::{collections::BTreeSet, sync::Arc};

use k8s_openapi::api::apps::v1::StatefulSet;
use operator_core::{
    backoff::fingerprint,
    children::ParentLink,
    object::Object,
    planner::{HandlerKind, Related, Trigger},
    redact::one_line,
    resource::ResourceId,
};

use crate::{
    cluster::{Cluster, Resource, View},
    handler::{Context, Env},
    panic,
    registry::{Follower, Registry},
    store::{self, ChildChange, Delta, INBOX_LIMIT, Priority, StoreEntry},
};

/// Which followers a change wakes.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Followers {
    /// Every follower.
    All,
    /// Only those whose `watches(..)` has a `map`. The caller wakes the others later, with
    /// [`wake_followers_without_map`].
    WithMap,
    /// Every follower, for the second time: another watch of the kind did not yet show the change
    /// the first time. See `catch_up.rs`.
    AllAgain,
}

/// Wakes the parents and the followers that a change of one object of `resource` concerns.
pub(super) fn wake(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
    delta: &Delta,
    which: Followers,
) {
    let followers = &registry.by_resource[resource.index].followers;
    let watches_members = resource.view == View::Members;
    if followers.is_empty() && !resource.is_child_kind() && !watches_members {
        return;
    }
    // A creation or a deletion has one state, and any other change has two.
    let stored = delta.before.iter().chain(&delta.after);
    let texts: Vec<_> = stored.map(|stored| stored.json.text()).collect();
    let states: Vec<_> = texts.iter().map(Object::shared).collect();

    // A watch of only metadata cannot tell whether the rest of the object has changed.
    if let [before, after] = &states[..]
        && !resource.selection.metadata_only
        && is_only_bookkeeping(before, after)
    {
        // Finalizers count as bookkeeping. But a parent's handler may manage its child's
        // finalizers, so a change of those still wakes the parent.
        if resource.is_child_kind() && !have_same_other_finalizers(&env.cluster, before, after) {
            wake_parents(&env.cluster, resource, &states, delta, which);
        }
        return;
    }

    if resource.is_child_kind() {
        wake_parents(&env.cluster, resource, &states, delta, which);
    }
    if watches_members && let Some(member) = states.last() {
        wake_parent_of_member(&env.cluster, resource, member, delta);
    }
    for follower in followers {
        if which != Followers::WithMap || has_map(registry, follower) {
            let entries = objects_to_wake(env, registry, resource, follower, &texts);
            let trigger = Trigger::Watched(resource.related(&delta.entry.key));
            trigger_follower(&env.cluster, follower, entries, trigger);
        }
    }
}

/// Wakes every object of each reconciler whose `watches(..)` on `resource` has no `map`.
pub(super) fn wake_followers_without_map(env: &Env, registry: &Registry, resource: &Resource) {
    for follower in &registry.by_resource[resource.index].followers {
        if !has_map(registry, follower) {
            let entries = env.cluster.resources[follower.resource].store.entries(None);
            trigger_follower(&env.cluster, follower, entries, whole_resource_changed(resource));
        }
    }
}

/// Wakes every reconciler that reads `resource`, for all of its objects.
pub(super) fn wake_reconcilers(cluster: &Cluster, registry: &Registry, resource: &Resource) {
    for functions in &registry.by_resource {
        for (index, handler) in functions.spec.rules.indexed() {
            let sources = registry.sources_of(functions.function(index));
            if matches!(handler.kind, HandlerKind::Reconcile) && sources.contains(&resource.index) {
                let entries = cluster.resources[functions.spec.index].store.entries(None);
                let readers: Vec<_> = entries.into_iter().map(|entry| (entry, index)).collect();
                cluster.trigger(&readers, whole_resource_changed(resource));
            }
        }
    }
}

/// A trigger that names the kind, and no single object.
fn whole_resource_changed(resource: &Resource) -> Trigger {
    Trigger::Watched(resource.related(""))
}

/// Whether nothing has changed but operators' bookkeeping, such as their progress annotations and
/// the finalizers.
fn is_only_bookkeeping(before: &Object, after: &Object) -> bool {
    before.uid() == after.uid()
        && before.is_deleting() == after.is_deleting()
        && before.has_same_content(after)
        && before.meta("ownerReferences") == after.meta("ownerReferences")
}

/// Whether two states have the same finalizers, apart from this operator's own.
fn have_same_other_finalizers(cluster: &Cluster, before: &Object, after: &Object) -> bool {
    let ours = cluster.name.finalizer();
    let others_before = before.finalizers().filter(|name| *name != ours);
    let others_after = after.finalizers().filter(|name| *name != ours);
    others_before.eq(others_after)
}

/// Wakes the parent that a child had before the change, and the parent that it has now. `states`
/// are the child's states before and after the change, as far as they exist.
fn wake_parents(
    cluster: &Cluster,
    child_kind: &Resource,
    states: &[Object],
    delta: &Delta,
    which: Followers,
) {
    let Some(last_state) = states.last() else { return };
    let is_gone = delta.after.is_none();
    let change = if which == Followers::AllAgain {
        ChildChange::Unknown
    } else if is_gone {
        ChildChange::Gone(fingerprint(last_state.uid()))
    } else if last_state.is_deleting() {
        ChildChange::Terminating(fingerprint(last_state.uid()))
    } else {
        ChildChange::Written(last_state.version())
    };
    let link = if is_gone { None } else { ParentLink::of(last_state, &cluster.name) };
    let mut parents: Vec<_> =
        states.iter().filter_map(|child| cluster.parent_of(child_kind, child)).collect();
    parents.dedup_by(|one, other| Arc::ptr_eq(one, other));

    for parent in &parents {
        let must_claim = link.as_ref().is_some_and(|link| must_claim(parent, link));
        wake_parent(cluster, parent, change, child_kind.related(&delta.entry.key), must_claim);
    }
}

/// Wakes the parent of the StatefulSet that `member` belongs to. A *member* is a pod or a
/// PersistentVolumeClaim that the `Members` extractor has labelled with its StatefulSet's name.
fn wake_parent_of_member(cluster: &Cluster, kind: &Resource, member: &Object, delta: &Delta) {
    if let Some(set_name) = member.label(&cluster.name.member_label())
        && let Some(sets) = cluster.resource(&ResourceId::of::<StatefulSet>())
        && let Some(entry) = sets.store.get(&store::key(member.namespace(), set_name))
        && let Some(set) = entry.present()
        && let Some(parent) = cluster.parent_of(sets, &Object::shared(&set.json.text()))
    {
        // A handler is not woken by its own change of a child, but must be woken when a pod that it
        // has deleted goes. So the change is given as `Unknown`, which has no author.
        let change = ChildChange::Unknown;
        let must_claim = false;
        wake_parent(cluster, &parent, change, kind.related(&delta.entry.key), must_claim);
    }
}

/// Puts a child's change into the parent's inbox, and queues the parent. With `must_claim`, the
/// parent's worker also labels and annotates its children again.
fn wake_parent(
    cluster: &Cluster,
    parent: &Arc<StoreEntry>,
    change: ChildChange,
    child: Related,
    must_claim: bool,
) {
    let trigger = Arc::new(Trigger::Child(child));
    cluster.wake_with(parent, Priority::Live, |inbox| {
        inbox.must_claim_children |= must_claim;
        if inbox.children.len() < INBOX_LIMIT {
            inbox.children.push((change, trigger));
        } else {
            // The inbox is full. One `Unknown` stands for all of its changes.
            inbox.children = vec![(ChildChange::Unknown, trigger)];
        }
    });
}

/// Whether `parent` must label and annotate a child as its own again. That is so if the child has
/// lost its label, or if the child names a parent UID that `parent` does not have, as after a
/// restore from a backup.
fn must_claim(parent: &StoreEntry, link: &ParentLink) -> bool {
    !link.is_labelled || parent.lock().tracked(&link.uid).is_none()
}

fn has_map(registry: &Registry, follower: &Follower) -> bool {
    let function = registry.by_resource[follower.resource].function(follower.handler);
    function.registration.watches[follower.watch].map.is_some()
}

/// The follower's objects that a change of an object of `watched` concerns. `states` are the JSON
/// of that object before and after the change, as far as it existed.
fn objects_to_wake(
    env: &Env,
    registry: &Registry,
    watched: &Resource,
    follower: &Follower,
    states: &[Arc<[u8]>],
) -> Vec<Arc<StoreEntry>> {
    let reconciled = &env.cluster.resources[follower.resource];
    let function = registry.by_resource[follower.resource].function(follower.handler);
    let Some(map) = &function.registration.watches[follower.watch].map else {
        return reconciled.store.entries(None);
    };
    let context = Context::from(function.call_in(env, None));
    let is_namespaced = reconciled.served().is_some_and(|served| served.namespaced);
    let mut keys = BTreeSet::new();
    for json in states {
        let changed = Object::shared(json);
        let mapped = panic::catch(|| map(json, &context).map_err(|error| error.to_string()));
        let names = match mapped.flatten() {
            Ok(names) => names,
            Err(why) => {
                context.note_secrets(&watched.rules.secrecy, json);
                warn_of_failed_map(&context, watched, &changed, &why);
                continue;
            }
        };
        for name in &names {
            // A name with no namespace means an object in the changed object's namespace.
            let namespace =
                if is_namespaced { name.namespace().or(changed.namespace()) } else { None };
            keys.insert(store::key(namespace, name.name()));
        }
    }
    keys.iter().filter_map(|key| reconciled.store.get(key)).collect()
}

fn warn_of_failed_map(context: &Context, watched: &Resource, changed: &Object, why: &str) {
    let why = context.secrets().scrub(why);
    tracing::warn!(
        namespace = changed.namespace(),
        name = changed.name(),
        handler = context.handler(),
        "cannot map this {}: {}",
        watched.id,
        one_line(&why)
    );
}

fn trigger_follower(
    cluster: &Cluster,
    follower: &Follower,
    entries: Vec<Arc<StoreEntry>>,
    trigger: Trigger,
) {
    let readers: Vec<_> = entries.into_iter().map(|entry| (entry, follower.handler)).collect();
    cluster.trigger(&readers, trigger);
}
