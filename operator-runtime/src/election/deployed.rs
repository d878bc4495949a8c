//! Finds the replicas that are deployed, by their Leases.

use std::time::Duration;

use operator_core::{
    client::Api,
    failure::{Cause, Failure},
    name::OperatorName,
    stored::lease::{self, Lease},
};
use serde_json::Value;

use crate::{Error, clock, cluster::Cluster, config::Config};

const POLL: Duration = Duration::from_millis(250);
/// Caps the wait, in seconds, since a Lease can state any duration.
const LONGEST_LEASE: u64 = 3600;

/// The Leases of an operator, in all namespaces unless its own is given.
pub(crate) struct Deployed<'a> {
    pub(crate) api: &'a Api,
    pub(crate) operator: &'a OperatorName,
    pub(crate) namespace: Option<&'a str>,
}

impl Deployed<'_> {
    async fn leases(&self) -> Result<Vec<Lease>, Failure> {
        let Self { api, operator, namespace } = *self;
        let path = |namespace| {
            format!(
                "{}?labelSelector={}",
                lease::collection_path(namespace),
                lease::selector(operator)
            )
        };
        let listed: Value = match api.list_as(&path(namespace)).await {
            Err(failure) if *failure.cause() == Cause::Rbac && namespace.is_none() => {
                api.list_as(&path(Some(api.client().default_namespace()))).await?
            }
            listed => listed?,
        };
        let items = listed["items"].as_array().into_iter().flatten();
        let leases: Vec<_> = items.map(|lease| Lease::read(lease, operator)).collect();
        // A run that was killed leaves its Lease of `--take-over`, and the replicas may not delete
        // that.
        let is_left_over = |lease: &Lease| {
            lease.name == lease::take_over_name(operator)
                && !leases
                    .iter()
                    .any(|other| other.name != lease.name && other.holder == lease.holder)
        };
        Ok(leases.iter().filter(|lease| !is_left_over(lease)).cloned().collect())
    }

    /// Finds a Lease that `counts` and is still being renewed. Clocks may differ, so it ignores
    /// timestamps and polls until one changes or its duration passes. `waits` is told how many
    /// seconds that may take.
    pub(crate) async fn renewed(
        &self,
        counts: impl Fn(&Lease) -> bool,
        waits: impl FnOnce(u64),
    ) -> Result<Option<Lease>, Failure> {
        let held = |leases: Vec<Lease>| -> Vec<_> {
            leases.into_iter().filter(|lease| !lease.holder.is_empty() && counts(lease)).collect()
        };
        let (first, began) = (held(self.leases().await?), clock::now());
        let Some(longest) = first.iter().map(|lease| lease.seconds.min(LONGEST_LEASE)).max() else {
            return Ok(None);
        };
        waits(longest);
        while clock::now().since(began).as_secs() < longest {
            tokio::time::sleep(POLL).await;
            let now = held(self.leases().await?);
            if now.is_empty() || now.iter().any(|lease| !first.contains(lease)) {
                return Ok(now.into_iter().find(|lease| !first.contains(lease)));
            }
        }
        Ok(None)
    }
}

/// For `--take-over`: takes the namespace and the kind of election from the deployed replicas.
pub(crate) async fn join(
    api: &Api,
    operator: &OperatorName,
    config: &mut Config,
) -> Result<(), Error> {
    let deployed = Deployed { api, operator, namespace: config.own_namespace.as_deref() };
    let mut leases =
        deployed.leases().await.map_err(|failure| Error::request("take over", failure))?;
    // Those that are held say how it runs now.
    if leases.iter().any(|lease| !lease.holder.is_empty()) {
        leases.retain(|lease| !lease.holder.is_empty());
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
        let (one, other) = (&first.namespace, &other.namespace);
        return Err(Error::TakeOver(format!(
            "it is installed in {one} and in {other}; name one with --own-namespace"
        )));
    }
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
    Ok(())
}

/// Warns a local run of replicas that it holds no election with. It says nothing if it may not list
/// Leases.
pub(crate) async fn warn(cluster: &Cluster) {
    let Cluster { api, name, config, .. } = cluster;
    let deployed = Deployed { api, operator: name, namespace: config.own_namespace.as_deref() };
    let is_apart =
        |lease: &Lease| config.election.is_none() || lease.namespace != cluster.own_namespace();
    if let Ok(Some(Lease { holder, namespace, .. })) = deployed.renewed(is_apart, drop).await {
        tracing::warn!(
            "this operator is also running as {holder} in {namespace}, and both handle the \
             objects that they both watch; pass --take-over to make that one stand by"
        );
    }
}
