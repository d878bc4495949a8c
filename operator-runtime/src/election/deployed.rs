//! Finds out from the Leases whether an operator is deployed and running.
//!
//! This is for processes outside the election: commands such as `uninstall`, and a *local run*,
//! which is the operator on a developer's machine. With `--take-over`, a local run announces itself
//! in the *take-over Lease*, and the deployed replicas hand their Leases to that run. This module
//! only reads.

use std::time::Duration;

use operator_core::{
    client::Api,
    failure::{Cause, Failure},
    name::OperatorName,
    stored::lease::{self, Lease, Scope},
};
use serde_json::Value;

use crate::{
    Error, clock,
    cluster::Cluster,
    config::{Config, NamespaceFilter},
};

/// How often the Leases are listed while waiting for a renewal.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// Caps the wait for a renewal, since a Lease can state any duration.
const LONGEST_WAIT_SECONDS: u64 = 3600;

/// How long a local run waits at its start for a renewal. With the default `--lease-duration`, a
/// holder that has not renewed its Lease for this long has stopped its handlers.
const LONGEST_WAIT_AT_START: Duration = Duration::from_secs(10);

/// Says where to look for an operator's Leases.
pub(crate) struct Deployed<'a> {
    pub(crate) api: &'a Api,
    pub(crate) operator: &'a OperatorName,
    /// The operator's own namespace. With `None`, all namespaces are searched.
    pub(crate) namespace: Option<&'a str>,
}

impl Deployed<'_> {
    /// The operator's Leases, without a take-over Lease that a killed run has left behind.
    async fn leases(&self) -> Result<Vec<Lease>, Failure> {
        let mut leases = match self.list_in(self.namespace).await {
            // A user who may not list in all namespaces may still list in the context's namespace.
            Err(failure) if *failure.cause() == Cause::Rbac && self.namespace.is_none() => {
                self.list_in(Some(self.api.client().default_namespace())).await?
            }
            listed => listed?,
        };
        // If a local run is killed, its take-over Lease stays, since the replicas do not delete
        // that Lease. A run that has really taken over also holds one of the replicas' Leases. So a
        // take-over Lease is ignored if its holder holds no other Lease.
        let take_over = lease::take_over_name(self.operator);
        let other_holders: Vec<String> = leases
            .iter()
            .filter(|lease| lease.name != take_over)
            .map(|lease| lease.holder.clone())
            .collect();
        leases.retain(|lease| lease.name != take_over || other_holders.contains(&lease.holder));
        Ok(leases)
    }

    async fn list_in(&self, namespace: Option<&str>) -> Result<Vec<Lease>, Failure> {
        let collection = lease::collection_path(namespace);
        let path = format!("{collection}?labelSelector={}", lease::selector(self.operator));
        let list: Value = self.api.list_as(&path).await?;
        let items = list["items"].as_array().into_iter().flatten();
        Ok(items.map(|item| Lease::read(item, self.operator)).collect())
    }

    async fn held_leases(&self, is_wanted: impl Fn(&Lease) -> bool) -> Result<Vec<Lease>, Failure> {
        let mut leases = self.leases().await?;
        leases.retain(|lease| lease.has_holder() && is_wanted(lease));
        Ok(leases)
    }

    /// Finds a Lease for which `is_wanted` is true and which is still being renewed.
    ///
    /// Clocks may differ, so this ignores `renewTime`, and polls until a Lease changes or its
    /// duration has passed. Before the wait, `announce_wait` is told how many seconds it may take.
    pub(crate) async fn wait_for_renewal(
        &self,
        is_wanted: impl Fn(&Lease) -> bool,
        announce_wait: impl FnOnce(u64),
    ) -> Result<Option<Lease>, Failure> {
        let first_listed = self.held_leases(&is_wanted).await?;
        let began = clock::now();
        let Some(longest) = first_listed.iter().map(|lease| lease.seconds).max() else {
            return Ok(None);
        };
        let wait_seconds = longest.min(LONGEST_WAIT_SECONDS);
        announce_wait(wait_seconds);
        while clock::now().since(began).as_secs() < wait_seconds {
            tokio::time::sleep(POLL_INTERVAL).await;
            let current = self.held_leases(&is_wanted).await?;
            if current.is_empty() {
                return Ok(None);
            }
            if let Some(changed) = current.into_iter().find(|lease| !first_listed.contains(lease)) {
                return Ok(Some(changed));
            }
        }
        Ok(None)
    }
}

/// For `--take-over`: copies the deployed replicas' namespace and kind of election into `config`,
/// so that this run competes for the same Leases.
pub(crate) async fn join(
    api: &Api,
    operator: &OperatorName,
    config: &mut Config,
) -> Result<(), Error> {
    let deployed = Deployed { api, operator, namespace: config.own_namespace.as_deref() };
    let mut leases =
        deployed.leases().await.map_err(|failure| Error::request("take over", failure))?;
    // A released Lease may date from an earlier installation, so prefer the Leases that are held.
    if leases.iter().any(Lease::has_holder) {
        leases.retain(Lease::has_holder);
    }
    let Some(first) = leases.first() else {
        return Err(Error::TakeOver(
            "no Lease of this operator was found. If it is deployed, check --own-namespace; \
             without an election it cannot stand by, so scale it to zero. If it is not, leave out \
             --take-over"
                .into(),
        ));
    };
    if let Some(other) = leases.iter().find(|lease| lease.namespace != first.namespace) {
        return Err(Error::TakeOver(format!(
            "it is installed in {} and in {}; name one with --own-namespace",
            first.namespace, other.namespace
        )));
    }
    // Leases of different kinds remain after a change from `--leader-elect` to `--shards`, for
    // example. Then only the user's own flag can say which kind to join.
    if leases.iter().all(|lease| lease.mode == first.mode) {
        config.election = Some(first.mode);
    } else if config.election.is_none() {
        return Err(Error::TakeOver(
            "its Leases are from different kinds of election. If it is deployed, add its \
             --leader-elect or --shards; if not, leave out --take-over"
                .into(),
        ));
    }
    config.own_namespace = Some(first.namespace.clone());
    for lease in &leases {
        if lease.has_holder() && Some(lease.mode) == config.election {
            check_covers(&config.namespaces, lease)?;
        }
    }
    Ok(())
}

/// Fails if this run is limited to other namespaces than the holder of `lease` watches.
///
/// A local run takes every shard. If it watched fewer namespaces than that holder, nobody would
/// handle the objects in the other namespaces.
fn check_covers(namespaces: &NamespaceFilter, lease: &Lease) -> Result<(), Error> {
    let own_scope = namespaces.for_lease();
    if own_scope == NamespaceFilter::ALL_IN_A_LEASE {
        return Ok(());
    }
    let holder = &lease.holder;
    match &lease.scope {
        Some(scope) if scope.namespaces == own_scope => Ok(()),
        Some(Scope { namespaces, .. }) => Err(Error::TakeOver(format!(
            "{holder} runs with {namespaces}, and would stop in the namespaces that this run does \
             not watch; give this run the same namespaces"
        ))),
        // The holder's namespaces are unknown, so only warn. After an error, the user could only
        // take over for all namespaces, and the run would then handle objects that the deployed
        // operator was never meant to touch.
        None => {
            tracing::warn!(
                "{holder} is of an earlier release, which does not say which namespaces it \
                 watches. Unless this run has the -n of the Deployment, some objects wait until \
                 this run ends"
            );
            Ok(())
        }
    }
}

/// Refuses a local run while deployed replicas are known to handle the same namespaces, and the run
/// is not in their election. The run goes on if the Leases cannot be read, as for a user who may
/// not list them.
pub(crate) async fn check_not_running(
    api: &Api,
    operator: &OperatorName,
    config: &Config,
) -> Result<(), Error> {
    let deployed = Deployed { api, operator, namespace: config.own_namespace.as_deref() };
    let own_namespace = deployed.namespace.unwrap_or(api.client().default_namespace());
    let own_scope = config.namespaces.for_lease();
    let renewal = deployed.wait_for_renewal(
        |lease| {
            let is_in_our_election = config.election.is_some() && lease.namespace == own_namespace;
            !is_in_our_election && surely_overlaps(lease, &own_scope)
        },
        |_seconds| tracing::info!("checking whether this operator is also running in the cluster"),
    );
    let Ok(Ok(Some(Lease { holder, namespace, .. }))) =
        tokio::time::timeout(LONGEST_WAIT_AT_START, renewal).await
    else {
        return Ok(());
    };
    let alternative = match config.election {
        Some(_) => format!("--own-namespace={namespace} to join its election"),
        None => "--leader-elect=false to run beside it".into(),
    };
    Err(Error::Setup(format!(
        "this operator is running as {holder} in {namespace}, and both would handle the same \
         objects; pass --take-over to make that one stand by, or {alternative}"
    )))
}

/// Whether the holder of `lease` is known to watch a namespace that this run watches too.
/// `own_scope` is this run's namespaces, in the form that a Lease stores.
///
/// The Lease of an earlier release does not say which namespaces its holder watches. Such a holder
/// is known to overlap only with a run that watches all namespaces.
fn surely_overlaps(lease: &Lease, own_scope: &str) -> bool {
    const ALL: &str = NamespaceFilter::ALL_IN_A_LEASE;
    match &lease.scope {
        _ if own_scope == ALL => true,
        Some(scope) => scope.namespaces == own_scope || scope.namespaces == ALL,
        None => false,
    }
}

/// Warns a local run if deployed replicas are running and the run is not in their election, since
/// both then handle the same objects. Nothing is said if the user may not list Leases.
pub(crate) async fn warn(cluster: &Cluster) {
    let Cluster { api, name, config, .. } = cluster;
    let deployed = Deployed { api, operator: name, namespace: config.own_namespace.as_deref() };
    let in_another_election = deployed.wait_for_renewal(
        |lease| config.election.is_none() || lease.namespace != cluster.own_namespace(),
        |_seconds| {},
    );
    if let Ok(Some(Lease { holder, namespace, .. })) = in_another_election.await {
        tracing::warn!(
            "this operator is also running as {holder} in {namespace}, and both handle the \
             objects that they both watch; pass --take-over to make that one stand by"
        );
    }
}
