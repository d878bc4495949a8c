//! The checks of `doctor` on the operator's resources: the server serves each resource, supports
//! the handlers' field selectors, and has CRDs that need no attention.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use operator_core::{
    client::{self, Discovered},
    resource::{CRDS, ResourceId, Served},
};

use super::{Options, check::Check};
use crate::{
    commands::{
        admin::{CommandContext, crd::InstalledCrd},
        manifests::crds_if_any,
    },
    config::{Config, Namespaces},
    registry::{Function, stale_crd},
};

/// What the server's discovery says about the operator's resources.
pub(super) struct Discovery {
    /// For each resource, the check that the server serves the resource.
    pub(super) checks: Vec<Check>,
    /// The resources that the operator would watch, and that are served.
    pub(super) served: HashMap<ResourceId, Served>,
}

/// Looks up each resource that the operator watches, has a CRD for, or has a webhook for.
pub(super) async fn discover(context: &CommandContext, options: &Options<'_>) -> Discovery {
    let CommandContext { config, registry, api, .. } = context;
    let watched: BTreeSet<&ResourceId> = registry.specs().map(|spec| &spec.id).collect();
    let mut all = watched.clone();
    all.extend(config.crds.iter().map(|crd| &crd.id));
    all.extend(registry.webhooks.iter().filter_map(Function::resource_id));

    let mut discovery = Discovery { checks: Vec::new(), served: HashMap::new() };
    for id in all {
        let subject = format!("{id}/{} is served", id.version);
        match client::discover(api, id).await {
            Ok(Discovered::Served(served)) => {
                discovery.checks.push(Check::passed(subject, format!("as {}", served.kind)));
                if watched.contains(id) {
                    discovery.served.insert(id.clone(), served);
                }
            }
            Ok(Discovered::Missing(why)) => {
                discovery.checks.push(check_missing(config, options, id, subject, why));
            }
            Err(failure) => {
                let fix = format!("see whether `kubectl get --raw {}` works", id.discovery_path());
                discovery.checks.push(Check::failed(subject, failure, fix));
            }
        }
    }
    discovery
}

/// The check of a resource that is not served, for the reason `why`.
fn check_missing(
    config: &Config,
    options: &Options<'_>,
    id: &ResourceId,
    subject: String,
    why: impl ToString,
) -> Check {
    if config.optional.contains(id) {
        return Check::passed(subject, "no, and it is optional");
    }
    let is_own_crd = config.crds.iter().any(|crd| crd.id == *id);
    if !is_own_crd {
        let fix = format!("install what provides {id}, or correct its name in the handler");
        return Check::failed(subject, why, fix);
    }
    if config.install_crds {
        return Check::passed(subject, "not yet; --install-crds installs it");
    }
    Check::failed(subject, why, install_command(options))
}

fn install_command(options: &Options<'_>) -> String {
    format!("{} crds | kubectl apply --server-side -f -", options.program)
}

/// A check for each installed CRD that lacks something which this release's CRD has.
pub(super) async fn check_crds_are_current(
    context: &CommandContext,
    options: &Options<'_>,
) -> Vec<Check> {
    let mut checks = Vec::new();
    // If no valid CRD can be generated from one of the Rust types, the user must have written the
    // installed CRD by hand. There is then no generated CRD to compare with.
    let Ok(crds) = crds_if_any(&context.config) else { return checks };
    for crd in crds {
        let Some(lacking) = stale_crd(&context.api, &crd.id, &crd.value).await else { continue };
        let subject = format!("{} is up to date", crd.name);
        checks.push(if context.config.install_crds {
            Check::passed(subject, "not yet; --install-crds updates it")
        } else {
            Check::failed(subject, lacking, install_command(options))
        });
    }
    checks
}

/// A failed check for each resource that has a field selector which the server does not support.
pub(super) async fn check_field_selectors(
    context: &CommandContext,
    namespaces: &Namespaces,
    served: &HashMap<ResourceId, Served>,
) -> Vec<Check> {
    let mut checks = Vec::new();
    for spec in context.registry.specs() {
        let Some(served) = served.get(&spec.id) else { continue };
        // The server supports the same selectors in every namespace, so asking in one namespace is
        // enough. `None` asks across the whole cluster.
        let namespace = namespaces.to_list(served.namespaced).pop().flatten();
        // A failed request is ignored here. If RBAC refused the request, the checks of the
        // permissions report that.
        if let Ok(Some(why)) = spec.unsupported_fields(&context.api, namespace).await {
            let fix = "correct the `fields` that is named above";
            checks.push(Check::failed("field selectors", why, fix));
        }
    }
    checks
}

/// Checks the operator's own CRDs, and the CRDs of the resources whose status it maintains for
/// kstatus. kstatus is the convention by which tools such as Flux tell whether an object is ready.
pub(super) async fn check_installed_crds(
    context: &CommandContext,
    options: &Options<'_>,
) -> Vec<Check> {
    let config = &context.config;
    // The versions of one resource share a CRD, which is checked once.
    let mut ids_by_crd_name = BTreeMap::new();
    for id in config.crds.iter().map(|crd| &crd.id).chain(&config.kstatus) {
        ids_by_crd_name.insert(id.to_string(), id);
    }

    let mut checks = Vec::new();
    for (name, id) in ids_by_crd_name {
        // The operator needs no access to CRDs, so a CRD that cannot be read is passed over.
        let Ok(Some(crd)) = context.api.get_optional(&format!("{CRDS}/{name}")).await else {
            continue;
        };
        let Ok(crd) = InstalledCrd::decode(&crd) else { continue };
        checks.push(check_stored_versions(&name, &crd, options.program));
        if context.registry.kstatus.contains(id) && !crd.has_default_observed_generation() {
            let detail = "its `status.observedGeneration` has no default, so a new object passes \
                          for ready; install the CRD again, or give that field the default -1";
            checks.push(Check::warning(format!("{name} suits kstatus"), detail));
        }
    }
    checks
}

/// Warns if etcd may still have objects in an earlier version. The API server refuses a later CRD
/// that drops such a version.
fn check_stored_versions(name: &str, crd: &InstalledCrd, program: &str) -> Check {
    let subject = format!("{name} is stored in one version");
    if crd.stored_versions().iter().all(|version| version == crd.storage_version()) {
        return Check::passed(subject, crd.storage_version());
    }
    let detail = format!(
        "it may have objects in {}; run `{program} migrate {name}` before a release drops one",
        crd.stored_versions().join(", ")
    );
    Check::warning(subject, detail)
}
