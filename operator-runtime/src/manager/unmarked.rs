//! Warns about children that a kopf operator has made, and that this operator does not see.
//!
//! This operator finds its children by a *mark*: a label and an annotation that it puts on each
//! child. A child that a kopf operator made has an owner reference but no mark. With `--adopt-kopf`
//! alone, the parents are taken over and their children are not, so a handler may make each child a
//! second time. `--adopt-children` marks those children, and the warning points to that flag.

use std::time::Duration;

use operator_core::{
    children,
    client::{Pages, Selection},
    failure::Failure,
    object::Object,
};

use crate::{
    cluster::{Cluster, Resource},
    store,
};

/// How often `warn` checks whether the first lists are complete.
const SYNC_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Warns once for each kind that has unmarked children. It does nothing unless `--adopt-kopf` is
/// given without `--adopt-children`.
pub(super) async fn warn(cluster: &Cluster) {
    if cluster.config.kopf.is_none() || cluster.config.adopt_children {
        return;
    }
    // A child's parent is looked up in the store, so the parents must have been listed.
    while !cluster.resources.iter().all(Resource::has_synced) {
        tokio::time::sleep(SYNC_POLL_INTERVAL).await;
    }
    for resource in cluster.resources.iter().filter(|resource| resource.is_child_kind()) {
        let id = &resource.id;
        match first_unmarked_child(cluster, resource).await {
            Ok(None) => {}
            Ok(Some(key)) => tracing::warn!(
                "some {id} are controlled by handled objects and lack this operator's marks, such \
                 as {key}. `list` and `sync` do not see them, so they may be made twice. Preview \
                 with `inspect --adopt-children`, and pass --adopt-children"
            ),
            Err(failure) => tracing::warn!("cannot look for {id} that kopf made: {failure}"),
        }
    }
}

/// The `namespace/name` of an object of `resource` that has no mark, and whose controller is a
/// handled object. The store has only marked children, so this asks the server.
async fn first_unmarked_child(
    cluster: &Cluster,
    resource: &Resource,
) -> Result<Option<String>, Failure> {
    let Some(served) = resource.served() else { return Ok(None) };
    for namespace in cluster.namespaces().to_list(served.namespaced) {
        let without_our_label = Selection {
            labels: format!("!{}", cluster.name.parent_label()),
            metadata_only: true,
            ..Selection::default()
        };
        let mut pages = Pages::new(resource.id.collection_path(namespace), without_our_label);
        while let Some(page) = pages.fetch(&cluster.api).await? {
            for raw in pages.read(&page)? {
                let child = Object::parse(&resource.compact(&raw.without_body()));
                if children::is_adoptable(&child) && cluster.parent_of(resource, &child).is_some() {
                    return Ok(Some(store::key(child.namespace(), child.name())));
                }
            }
        }
    }
    Ok(None)
}
