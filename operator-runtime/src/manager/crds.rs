//! Installs the operator's CRDs at start.

use std::time::Duration;

use operator_core::{
    client::{self, Api, Retried, Verb, retry},
    failure::{Cause, Failure, Policy},
    json,
    resource::CRDS,
    time::Time,
};
use serde_json::{Value, json};

use crate::{Error, clock, cluster::Cluster, commands::manifests::Crd};

const ESTABLISH_POLL: Duration = Duration::from_millis(100);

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

struct Install<'a> {
    cluster: &'a Cluster,
    crd: &'a Crd,
    give_up_at: Option<Time>,
}

impl Retried for Install<'_> {
    type Output = ();

    async fn attempt(&mut self) -> Result<(), Failure> {
        let path = format!("{CRDS}/{}", self.crd.name);
        apply(&self.cluster.api, &path, &self.crd.value).await
    }

    fn gives_up(&mut self, failure: &Failure) -> bool {
        let is_overdue = self.give_up_at.is_some_and(|time| time <= clock::now());
        is_overdue || matches!(failure.policy(), Policy::GiveUp | Policy::Hold)
    }

    fn report_retry(&mut self, failure: Failure) {
        let problem = Error::InstallCrd { name: self.crd.name.clone(), source: failure };
        tracing::warn!("{problem}; retrying");
        self.cluster.health.starting(problem.to_string());
    }
}

/// Applies each CRD, and waits a little for it to be served.
pub(crate) async fn install(cluster: &Cluster, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = cluster.config.give_up_after.map(|limit| clock::now() + limit);
    for crd in crds {
        let Crd { name, id, .. } = crd;
        let installed = retry(Install { cluster, crd, give_up_at }).await;
        installed.map_err(|source| Error::InstallCrd { name: name.clone(), source })?;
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
