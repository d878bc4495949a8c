//! Looks for a running replica that still needs what `uninstall` would remove.
//!
//! A replica of the installation that is being removed would put everything back. Another
//! installation of the operator uses the same finalizer, so its objects could be deleted without
//! their delete handlers. Each Lease says which namespaces its holder watches.

use std::collections::HashMap;

use operator_core::{
    client::{Pages, Selection},
    failure::{Cause, Failure},
    object::Object,
    resource::ResourceId,
    stored::lease::{self, Lease, Scope},
};

use super::Options;
use crate::{
    Error,
    commands::admin::{CommandContext, cannot, progress},
    config::{NamespaceFilter, Namespaces},
    election::deployed::Deployed,
};

/// Why nothing may be removed, if such a replica is still renewing a Lease. `named` is the one
/// object to free, if the user has named one.
pub(super) async fn reason_to_refuse(
    context: &CommandContext,
    options: &Options<'_>,
    named: Option<&Object>,
) -> Result<Option<String>, Error> {
    let to_free = match named.and_then(Object::namespace) {
        Some(namespace) => Namespaces::Only([namespace.to_owned()].into()),
        None => context.namespaces().await?.clone(),
    };
    // Not every user may list namespaces. Without their labels, each selector is taken to match.
    let namespaces = match to_free {
        Namespaces::All => HashMap::new(),
        Namespaces::Only(_) => list_namespaces(context).await.unwrap_or_default(),
    };
    let own_namespace = context.config.own_namespace.as_deref();
    // With `--from-namespace` the installation stays, and only its scope matters.
    let is_being_removed = |lease: &Lease| {
        options.namespace.is_none() && own_namespace.is_none_or(|own| own == lease.namespace)
    };
    let is_in_the_way = |lease: &Lease| {
        is_being_removed(lease) || covers_any(scope_of(lease, options), &to_free, &namespaces)
    };

    let mut searched = None;
    if !may_list_all_leases(context).await {
        progress("you may not list Leases in all namespaces, so no other installation can be seen");
        searched = Some(context.own_namespace());
    }
    let deployed =
        Deployed { api: &context.api, operator: &context.registry.name, namespace: searched };
    let lease = match deployed.wait_for_renewal(is_in_the_way, announce_wait).await {
        Ok(Some(lease)) => lease,
        Ok(None) => return Ok(None),
        // A team may free its own namespace, and have no rights where the operator is.
        Err(failure) if *failure.cause() == Cause::Rbac && options.namespace.is_some() => {
            return Ok(None);
        }
        Err(failure) => return Err(cannot("look for the operator's Lease")(failure)),
    };
    let Lease { holder, name, namespace, scope, .. } = &lease;
    if is_being_removed(&lease) {
        return Ok(Some(format!(
            "the operator is running: {holder} holds the Lease {name}. Scale it to zero first, or \
             it would put everything back"
        )));
    }
    let scope = scope.as_ref().map_or("a scope that its Lease does not name", |it| &it.namespaces);
    Ok(Some(format!(
        "the installation in {namespace} may still handle these objects: {holder} holds the Lease \
         {name}, and runs with {scope}. Name only namespaces that it does not watch, or scale it \
         to zero first"
    )))
}

/// The namespaces that the holder of `lease` watches. If the Lease does not tell, they may be any.
fn scope_of(lease: &Lease, options: &Options<'_>) -> NamespaceFilter {
    let Some(Scope { namespaces, .. }) = &lease.scope else { return NamespaceFilter::default() };
    // Of a long list, the Lease has only a digest. This command may have been given the same list.
    if *namespaces == options.operators_scope.for_lease() {
        return options.operators_scope.clone();
    }
    NamespaceFilter::from_lease(namespaces).unwrap_or_default()
}

fn covers_any(
    scope: NamespaceFilter,
    to_free: &Namespaces,
    namespaces: &HashMap<String, Object>,
) -> bool {
    match to_free {
        Namespaces::All => true,
        Namespaces::Only(names) => {
            names.iter().any(|name| scope.may_cover(name, namespaces.get(name)))
        }
    }
}

/// The metadata of each namespace, by its name.
async fn list_namespaces(context: &CommandContext) -> Result<HashMap<String, Object>, Failure> {
    let selection = Selection { metadata_only: true, ..Selection::default() };
    let mut pages = Pages::new(ResourceId::namespaces().collection_path(None), selection);
    let mut namespaces = HashMap::new();
    while let Some(page) = pages.fetch(&context.api).await? {
        for raw in pages.read(&page)? {
            let namespace = Object::parse(&raw.compact("v1", "Namespace"));
            namespaces.insert(namespace.name().to_owned(), namespace);
        }
    }
    Ok(namespaces)
}

/// Any failure other than a refusal is left for the search itself to report.
async fn may_list_all_leases(context: &CommandContext) -> bool {
    let path = format!("{}?limit=1", lease::collection_path(None));
    !context.api.get(&path).await.is_err_and(|failure| *failure.cause() == Cause::Rbac)
}

fn announce_wait(seconds: u64) {
    progress(format!(
        "a Lease names a holder; watching it for up to {seconds}s to see whether it is renewed"
    ));
}
