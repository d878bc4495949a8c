//! Installs the operator's CRDs at start.

use std::time::Duration;

use operator_core::{backoff::Backoff, failure::Policy, resource::CRDS};

use crate::{
    Error,
    client::{self, Verb},
    clock,
    cluster::Cluster,
    manifests::Crd,
};

const ESTABLISH_POLL: Duration = Duration::from_millis(100);

/// Applies each CRD, and waits a little for it to be served.
pub(crate) async fn install(cluster: &Cluster, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = cluster.config.give_up_after.map(|limit| clock::now() + limit);
    for Crd { name, id, value } in crds {
        let path = format!("{CRDS}/{name}");
        for failures in 1.. {
            let Err(failure) = cluster.api.write(Verb::Apply, &path, value).await else { break };
            let problem = format!("cannot install the CRD {name}: {failure}");
            let is_overdue = give_up_at.is_some_and(|time| time <= clock::now());
            if is_overdue || matches!(failure.policy(), Policy::GiveUp | Policy::Hold) {
                return Err(Error::Startup(problem));
            }
            tracing::warn!("{problem}; retrying");
            cluster.health.starting(problem);
            tokio::time::sleep(Backoff::CONNECTION.delay(failures, name)).await;
        }
        for _ in 0..50 {
            if client::is_served(&cluster.api, id).await {
                break;
            }
            tokio::time::sleep(ESTABLISH_POLL).await;
        }
        tracing::info!("installed the CRD {name}");
    }
    Ok(())
}
