//! Looks for a running replica that still needs what `uninstall` would remove.
//!
//! Two sorts of replica are in the way. A replica of the installation that is being removed would
//! put the finalizers and webhooks back. A replica of another installation of the same operator
//! uses the same finalizer. If that finalizer were removed from its objects, they could be deleted
//! without their delete handlers. Replicas are found by their Leases, and each Lease says which
//! namespaces its holder watches: the holder's *scope*.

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

/// Returns why nothing may be removed, if a replica that is in the way is still renewing its Lease.
/// `named` is the one object to free, if the user has named one.
pub(super) async fn reason_to_refuse(
    context: &CommandContext,
    options: &Options<'_>,
    named: Option<&Object>,
) -> Result<Option<String>, Error> {
    let to_free = match named.and_then(Object::namespace) {
        Some(namespace) => Namespaces::Only([namespace.to_owned()].into()),
        None => context.namespaces().await?.clone(),
    };
    // A Lease's scope may be a label selector, which is matched against the namespaces' labels. If
    // the user may not list namespaces, every selector is taken to match.
    let namespaces = match to_free {
        Namespaces::All => HashMap::new(),
        Namespaces::Only(_) => list_namespaces(context).await.unwrap_or_default(),
    };
    let own_namespace = context.config.own_namespace.as_deref();
    // With `--from-namespace` no installation is removed, so a replica is in the way only if it
    // watches that namespace. Otherwise the installation in `--own-namespace` is removed, or every
    // installation if that flag is not given.
    let is_being_removed = |lease: &Lease| {
        options.namespace.is_none() && own_namespace.is_none_or(|own| own == lease.namespace)
    };
    let is_in_the_way = |lease: &Lease| {
        is_being_removed(lease) || covers_any(scope_of(lease, options), &to_free, &namespaces)
    };

    // `None` looks for Leases in all namespaces.
    let mut lease_namespace = None;
    if !may_list_all_leases(context).await {
        progress("you may not list Leases in all namespaces, so no other installation can be seen");
        lease_namespace = Some(context.own_namespace());
    }
    let deployed = Deployed {
        api: &context.api,
        operator: &context.registry.name,
        namespace: lease_namespace,
    };
    let lease = match deployed.wait_for_renewal(is_in_the_way, announce_wait).await {
        Ok(Some(lease)) => lease,
        Ok(None) => return Ok(None),
        // A team that frees its own namespace with `--from-namespace` may not be allowed to read
        // the Leases in the operator's namespace. The command then goes on without this check.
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

/// The namespaces that the holder of `lease` watches. If the Lease does not say, the holder is
/// taken to watch all namespaces.
fn scope_of(lease: &Lease, options: &Options<'_>) -> NamespaceFilter {
    let Some(Scope { namespaces, .. }) = &lease.scope else { return NamespaceFilter::default() };
    // If the list of namespaces is long, the Lease has only a digest of the list. If this command's
    // own flags give the same digest, they are the holder's list.
    if *namespaces == options.operators_scope.for_lease() {
        return options.operators_scope.clone();
    }
    NamespaceFilter::from_lease(namespaces).unwrap_or_default()
}

/// Whether `scope` may include one of the namespaces `to_free`. `namespaces` has each Namespace by
/// its name, for the labels.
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

/// Whether RBAC lets the user list Leases in all namespaces. Any other failure counts as "yes", so
/// that the search for the Leases then meets that failure and reports it.
async fn may_list_all_leases(context: &CommandContext) -> bool {
    let path = format!("{}?limit=1", lease::collection_path(None));
    !context.api.get(&path).await.is_err_and(|failure| *failure.cause() == Cause::Rbac)
}

fn announce_wait(seconds: u64) {
    progress(format!(
        "a Lease names a holder; watching it for up to {seconds}s to see whether it is renewed"
    ));
}
