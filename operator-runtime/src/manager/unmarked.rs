//! Warns about children that a kopf operator made, which `list` and `sync` do not see.

use std::{sync::Arc, time::Duration};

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

const SYNC_POLL: Duration = Duration::from_millis(200);

/// Warns once for each kind that has such objects. It does nothing unless `--adopt-kopf` is given
/// alone.
pub(super) async fn warn(cluster: Arc<Cluster>) {
    if cluster.config.kopf.is_none() || cluster.config.adopt_children {
        return;
    }
    while !cluster.resources.iter().all(Resource::has_synced) {
        tokio::time::sleep(SYNC_POLL).await;
    }
    for kind in cluster.resources.iter().filter(|kind| kind.is_child_kind()) {
        match find_one(&cluster, kind).await {
            Ok(None) => {}
            Ok(Some(key)) => tracing::warn!(
                "some {} are controlled by handled objects and lack this operator's marks, such \
                 as {key}. `list` and `sync` do not see them, so they may be made twice. Preview \
                 with `inspect --adopt-children`, and pass --adopt-children",
                kind.id
            ),
            Err(failure) => tracing::warn!("cannot look for {} that kopf made: {failure}", kind.id),
        }
    }
}

async fn find_one(cluster: &Cluster, kind: &Resource) -> Result<Option<String>, Failure> {
    let Some(served) = kind.served() else { return Ok(None) };
    for namespace in cluster.namespaces().to_list(served.namespaced) {
        let labels = format!("!{}", cluster.name.parent_label());
        let unlabelled = Selection { labels, metadata_only: true, ..Selection::default() };
        let mut pages = Pages::new(kind.id.collection_path(namespace), unlabelled);
        while let Some(body) = pages.fetch(&cluster.api).await? {
            for raw in pages.read(&body)? {
                let child = Object::parse(&kind.compact(&raw.without_body()));
                if children::is_adoptable(&child) && cluster.parent_of(kind, &child).is_some() {
                    return Ok(Some(store::key(child.namespace(), child.name())));
                }
            }
        }
    }
    Ok(None)
}
