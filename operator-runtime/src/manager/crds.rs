//! Installs the operator's CRDs at start.

use std::time::Duration;

use operator_core::{
    backoff::Backoff,
    failure::{Cause, Failure, Policy},
    json,
    resource::CRDS,
};
use serde_json::{Value, json};

use crate::{
    Error,
    client::{self, Api, Verb},
    clock,
    cluster::Cluster,
    manifests::Crd,
};

const ESTABLISH_POLL: Duration = Duration::from_millis(100);

const DROPS_A_VERSION: &str = "; objects may still be stored in a version that this release \
                               drops. While a release that has both versions is running, run the \
                               command `migrate`, then deploy this one";

async fn apply(api: &Api, path: &str, crd: &Value) -> Result<(), Failure> {
    let applied = api.write(Verb::APPLY, path, crd).await;
    // An apply leaves what an earlier release filled in. With one version that is useless, or even
    // invalid.
    let has_leftovers = match &applied {
        Ok(stored) => json::find(stored, &["spec", "conversion", "webhook"]).is_some(),
        Err(failure) => {
            *failure.cause() == Cause::Invalid && failure.message().contains("spec.conversion")
        }
    };
    if crd["spec"].get("conversion").is_none() && has_leftovers {
        let spec = json!({"versions": crd["spec"]["versions"], "conversion": {"strategy": "None", "webhook": null}});
        api.write(Verb::MERGE, path, &json!({"spec": spec})).await?;
        return api.write(Verb::APPLY, path, crd).await.map(drop);
    }
    applied.map(drop)
}

/// Applies each CRD, and waits a little for it to be served.
pub(crate) async fn install(cluster: &Cluster, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = cluster.config.give_up_after.map(|limit| clock::now() + limit);
    for Crd { name, id, value } in crds {
        let path = format!("{CRDS}/{name}");
        for failures in 1.. {
            let Err(failure) = apply(&cluster.api, &path, value).await else { break };
            let advice =
                if failure.message().contains("storedVersions") { DROPS_A_VERSION } else { "" };
            let problem = format!("cannot install the CRD {name}: {failure}{advice}");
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
