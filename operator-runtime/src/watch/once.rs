//! Fills a store with one list and no watch, for the command `plan`.

use operator_core::{
    client::{Discovered, discover},
    failure::Failure,
};

use super::{Reflector, on_missing, reflector::Shared};
use crate::{
    cluster::{Resource, View},
    handler::Env,
    registry::Registry,
};

/// Lists `resource` in each namespace that the operator works in. If that set of namespaces depends
/// on the cluster, as with a namespace selector, the caller must first list the Namespaces
/// ([`View::Scope`]).
pub(crate) async fn list_once(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
) -> Result<(), Failure> {
    let cluster = &env.cluster;
    let served = match discover(&cluster.api, &resource.id).await? {
        Discovered::Served(served) => resource.set_served(served),
        Discovered::Missing(why) => {
            let health = cluster.health.register_watch(resource.label.clone());
            return on_missing(cluster, resource, &health, why).await;
        }
    };
    let scope = cluster.namespaces();
    let namespaces = scope.to_list(served.namespaced);
    resource.lists.set_namespaces(&namespaces, &cluster.queue);

    let shared = Shared::new();
    let mut lists = Vec::new();
    for namespace in namespaces {
        let mut reflector =
            Reflector::new(env, registry, resource, &shared, namespace.map(str::to_owned));
        let asked = reflector.list().await?;
        lists.push((namespace, asked));
    }
    if resource.view == View::Scope {
        cluster.update_scope(resource);
    }
    // No namespace is marked as listed until all have been read. Otherwise the objects of the later
    // namespaces would count as changes, and the `map` functions of `watches(..)` would be called
    // for them.
    for (namespace, asked) in lists {
        resource.lists.mark_listed(namespace, asked, &cluster.queue);
    }
    Ok(())
}
