//! Runs a reflector for each namespace of the scope, as they come and go. Each lists and fails by
//! itself.

use std::{collections::HashMap, pin::pin, sync::atomic::AtomicBool, time::Duration};

use futures::{
    StreamExt,
    future::{AbortHandle, abortable},
    stream::FuturesUnordered,
};
use operator_core::failure::Failure;
use tokio::sync::{Notify, Semaphore};

use super::{Reflector, related};
use crate::{Error, cluster::Resource, handler::Env, health::WatchHealth, registry::Registry};

/// Each request for a page takes a socket, and its reply a few MiB.
const REQUESTS_AT_ONCE: usize = 4;
const BETWEEN_LATE_LISTS: Duration = Duration::from_secs(2);

/// What the reflectors of one resource share.
pub(super) struct Shared {
    /// For each page of a list. No other resource, no write and no Lease waits for it.
    pub(super) lists: Semaphore,
    /// For opening a watch, which must not wait behind slow lists.
    pub(super) watches: Semaphore,
    /// The server has accepted the field selectors.
    pub(super) fields_are_checked: AtomicBool,
    /// A whole namespace has come or gone since handlers began. Followers with no `map` are woken
    /// once for that, and not for each object.
    pub(super) late_list: Notify,
}

impl Shared {
    pub(super) fn new() -> Self {
        Self {
            lists: Semaphore::new(REQUESTS_AT_ONCE),
            watches: Semaphore::new(REQUESTS_AT_ONCE),
            fields_are_checked: AtomicBool::new(false),
            late_list: Notify::new(),
        }
    }
}

/// Returns when the resource is no longer served, and fails if it can never be watched as it was
/// asked for.
pub(super) async fn follow(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
    namespaced: bool,
    health: &WatchHealth,
) -> Result<Failure, Error> {
    let cluster = &env.cluster;
    let shared = Shared::new();
    let reflector = |namespace| Reflector::new(env, registry, resource, &shared, namespace);
    let mut late_lists = pin!(async {
        loop {
            shared.late_list.notified().await;
            related::wake_unmapped_followers(env, registry, resource);
            tokio::time::sleep(BETWEEN_LATE_LISTS).await;
        }
    });
    let mut running: HashMap<Option<String>, (AbortHandle, WatchHealth)> = HashMap::new();
    let (mut reflectors, mut scopes) = (FuturesUnordered::new(), cluster.follow_namespaces());
    let ended = loop {
        let is_known = scopes.borrow_and_update().is_some();
        if is_known || !namespaced {
            let scope = cluster.namespaces();
            let wanted = scope.to_list(namespaced);
            resource.lists.set_namespaces(&wanted, &cluster.queue);
            for (_, (reflector, health)) in
                running.extract_if(|name, _| !scope.contains(name.as_deref()))
            {
                reflector.abort();
                health.remove();
            }
            for namespace in &wanted {
                running.entry(namespace.map(str::to_owned)).or_insert_with_key(|namespace| {
                    let part = health.part(namespace.as_deref());
                    let (following, handle) =
                        abortable(reflector(namespace.clone()).follow(part.clone()));
                    reflectors.push(following);
                    (handle, part)
                });
            }
            if wanted != [None] {
                health.remove();
                reflector(None).evict(&scope).await;
            }
        }
        let first_to_end = async {
            loop {
                if let Ok(ended) = reflectors.next().await? {
                    return Some(ended);
                }
            }
        };
        tokio::select! {
            Ok(()) = scopes.changed(), if namespaced => {}
            Some(ended) = first_to_end => break ended,
            never = &mut late_lists => match never {},
        }
    };
    health.join(running.into_values().map(|(_, part)| part));
    ended
}
