//! Runs one reflector for each namespace of the scope, which is the set of namespaces that the
//! operator works in. A [`Reflector`] lists and watches one resource, as in client-go. `supervise`
//! calls this code once discovery has found the resource.
//!
//! The scope can change while the operator runs, as when a namespace gains a label. Each reflector
//! lists, fails and retries by itself, so one forbidden namespace does not hold up the others.

use std::{collections::HashMap, convert::Infallible, pin::pin, time::Duration};

use futures::{
    StreamExt,
    future::{AbortHandle, Abortable, abortable},
    stream::FuturesUnordered,
};
use operator_core::failure::Failure;

use super::{Reflector, reflector::Shared, related};
use crate::{Error, cluster::Resource, handler::Env, health::WatchHealth, registry::Registry};

/// A `watches(..)` with no `map` wakes every object of its reconciler. While namespaces keep
/// entering or leaving the scope, that happens at most this often.
const BETWEEN_WAKES: Duration = Duration::from_secs(2);

/// What is needed to stop a running reflector.
struct Running {
    abort_handle: AbortHandle,
    health: WatchHealth,
}

/// Runs the resource's reflectors until one of them ends, and returns what [`Reflector::run`]
/// returned. A cluster-scoped resource, or a scope of all namespaces, needs only one reflector.
pub(super) async fn follow(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
    is_namespaced: bool,
    health: &WatchHealth,
) -> Result<Failure, Error> {
    let cluster = &env.cluster;
    let shared = Shared::new();
    let mut waking = pin!(wake_when_namespaces_change(env, registry, resource, &shared));
    // The key `None` stands for all namespaces.
    let mut running: HashMap<Option<String>, Running> = HashMap::new();
    let mut reflectors = FuturesUnordered::new();
    let mut scopes = cluster.follow_namespaces();
    let ended = loop {
        // A scope that depends on the cluster is unknown until namespaces have been listed.
        let is_scope_known = scopes.borrow_and_update().is_some();
        if is_scope_known || !is_namespaced {
            let scope = cluster.namespaces();
            let wanted = scope.to_list(is_namespaced);
            resource.lists.set_namespaces(&wanted, &cluster.queue);

            // Stop the reflectors of the namespaces that have left the scope.
            let unwanted = running.extract_if(|namespace, _| !scope.contains(namespace.as_deref()));
            for (_, reflector) in unwanted {
                reflector.abort_handle.abort();
                reflector.health.remove();
            }

            // Start a reflector for each namespace that has entered the scope.
            for namespace in &wanted {
                let key = namespace.map(str::to_owned);
                if running.contains_key(&key) {
                    continue;
                }
                let health = health.for_namespace(*namespace);
                let reflector = Reflector::new(env, registry, resource, &shared, key.clone());
                let (run, abort_handle) = abortable(reflector.run(health.clone()));
                reflectors.push(run);
                running.insert(key, Running { abort_handle, health });
            }

            let watches_all_namespaces = wanted == [None];
            if !watches_all_namespaces {
                // Each namespace now has a line on `/readyz`, in place of the resource's line.
                health.remove();
                // This reflector never runs. It only drops the objects of the namespaces that left.
                Reflector::new(env, registry, resource, &shared, None).evict_outside(&scope).await;
            }
        }
        tokio::select! {
            Ok(()) = scopes.changed(), if is_namespaced => {}
            Some(ended) = first_to_end(&mut reflectors) => break ended,
            never = &mut waking => match never {},
        }
    };
    // All reflectors end here, so `/readyz` goes back to one line for the whole resource.
    health.merge(running.into_values().map(|reflector| reflector.health));
    ended
}

/// Drives the reflectors, and returns the result of the first that ends without having been
/// aborted. Returns `None` if there is no reflector left.
async fn first_to_end<F: Future>(
    reflectors: &mut FuturesUnordered<Abortable<F>>,
) -> Option<F::Output> {
    loop {
        if let Ok(ended) = reflectors.next().await? {
            return Some(ended);
        }
    }
}

/// Wakes the reconcilers whose `watches(..)` has no `map`, each time that a reflector reports
/// through [`Shared::namespace_changed`] that a whole namespace has come or gone.
async fn wake_when_namespaces_change(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
    shared: &Shared,
) -> Infallible {
    loop {
        shared.namespace_changed.notified().await;
        related::wake_followers_without_map(env, registry, resource);
        tokio::time::sleep(BETWEEN_WAKES).await;
    }
}
