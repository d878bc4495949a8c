//! Fills a store with one list and no watch, for `plan`.

use operator_core::{
    client::{Discovered, discover},
    failure::Failure,
};

use super::{Reflector, namespaces::Shared, on_missing};
use crate::{
    cluster::{Resource, View},
    handler::Env,
    registry::Registry,
};

/// The scope's own resource must come first.
pub(crate) async fn list_once(
    env: &Env,
    registry: &Registry,
    resource: &Resource,
) -> Result<(), Failure> {
    let cluster = &env.cluster;
    let served = match discover(&cluster.api, &resource.id).await? {
        Discovered::Served(served) => resource.set_served(served),
        Discovered::Missing(why) => {
            return on_missing(
                cluster,
                resource,
                &cluster.health.watch(resource.label.clone()),
                why,
            )
            .await;
        }
    };
    let (scope, shared, mut lists) = (cluster.namespaces(), Shared::new(), Vec::new());
    let namespaces = scope.to_list(served.namespaced);
    resource.lists.set_namespaces(&namespaces, &cluster.queue);
    for namespace in namespaces {
        let mut reflector =
            Reflector::new(env, registry, resource, &shared, namespace.map(str::to_owned));
        lists.push((namespace, reflector.list().await?));
    }
    if resource.view == View::Scope {
        cluster.update_scope(resource);
    }
    // Last, or a later namespace would count as news, and call the functions of `watches(..)`.
    for (namespace, asked) in lists {
        resource.lists.mark_listed(namespace, asked, &cluster.queue);
    }
    Ok(())
}
