//! Installs the operator's CRDs at start for `--install-crds`, and otherwise warns of an installed
//! CRD that is out of date.
//!
//! Each CRD is sent as a server-side apply, so an upgrade changes the CRD that is installed. A
//! failure that may pass, such as an API server that is restarting, is retried until
//! `give_up_after`. A CRD that the server refuses stops the operator, and so does a CRD that would
//! lose stored data, as by dropping a field.

use std::time::Duration;

use operator_core::{
    client::{self, Api, Retried, Verb, retry},
    failure::{Cause, Failure, Policy},
    json,
    resource::{CRDS, ResourceId},
    time::Time,
};
use serde_json::{Value, json};

use crate::{
    Error, clock,
    cluster::Cluster,
    commands::manifests::{Crd, crds_if_any},
    crd_losses,
    registry::stale_crd,
};

/// The server takes a moment to serve a new CRD. It is asked this often, and this many times.
const SERVED_POLL_INTERVAL: Duration = Duration::from_millis(100);
const SERVED_POLLS: u32 = 50;

/// The advice in the error for a CRD that is not installed because it would drop a field.
const DROPPED_FIELD_ADVICE: &str = "To keep the installed CRD, start without --install-crds. To \
                                    drop the field, apply the output of the command `crds` \
                                    yourself";

/// Applies each of `crds`, and waits a moment for the server to serve it.
pub(super) async fn install(cluster: &Cluster, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = cluster.config.give_up_after.map(|limit| clock::now() + limit);
    // All are checked before any is applied, so that a refusal leaves every CRD as it is.
    for crd in crds {
        let check = || crd_losses::find(&cluster.api, crd);
        if let Some(loss) = (Attempts { cluster, crd, give_up_at, work: check }).run().await? {
            let why = loss.explain(DROPPED_FIELD_ADVICE);
            return Err(Error::Setup(format!("cannot install the CRD {}: {why}", crd.name)));
        }
    }
    for crd in crds {
        let path = format!("{CRDS}/{}", crd.name);
        let work = || apply(&cluster.api, &path, &crd.value);
        Attempts { cluster, crd, give_up_at, work }.run().await?;
        wait_until_served(&cluster.api, &crd.id).await;
        tracing::info!("installed the CRD {}", crd.name);
    }
    Ok(())
}

/// Warns of each installed CRD that lacks something which this release's CRD has.
pub(super) async fn warn_of_stale(cluster: &Cluster) {
    // With `--install-crds`, the CRDs were applied a moment ago. The server may still publish their
    // old schemas, which would give a false warning.
    if cluster.config.install_crds {
        return;
    }
    // If no valid CRD can be derived from a type, the user has written the CRD by hand, and there
    // is nothing to compare with.
    let Ok(crds) = crds_if_any(&cluster.config) else { return };
    for crd in crds {
        if let Some(lacking) = stale_crd(&cluster.api, &crd.id, &crd.value).await {
            tracing::warn!(
                "the installed CRD {} is out of date: {lacking}. The server drops the fields that \
                 it does not know, so apply the output of this release's `crds`",
                crd.name
            );
        }
    }
}

/// Waits a few seconds at most for the server to serve a new CRD. Otherwise the first list of the
/// resource would fail, and be logged. If the time runs out, the operator goes on, and the
/// resource's watch keeps trying.
async fn wait_until_served(api: &Api, id: &ResourceId) {
    for _ in 0..SERVED_POLLS {
        if client::is_served(api, id).await {
            return;
        }
        tokio::time::sleep(SERVED_POLL_INTERVAL).await;
    }
}

/// One step of installing a CRD, which `run` retries until it succeeds or the operator gives up.
struct Attempts<'a, Work> {
    cluster: &'a Cluster,
    crd: &'a Crd,
    /// When to stop retrying. `None` if the operator never gives up.
    give_up_at: Option<Time>,
    /// Makes one attempt at the step.
    work: Work,
}

impl<Work> Attempts<'_, Work>
where
    Self: Retried,
{
    async fn run(self) -> Result<<Self as Retried>::Output, Error> {
        let name = self.crd.name.clone();
        retry(self).await.map_err(|source| Error::InstallCrd { name, source })
    }
}

impl<Work, Attempt, T> Retried for Attempts<'_, Work>
where
    Work: Fn() -> Attempt + Send,
    Attempt: Future<Output = Result<T, Failure>> + Send,
    T: Send,
{
    type Output = T;

    async fn attempt(&mut self) -> Result<T, Failure> {
        (self.work)().await
    }

    fn gives_up(&mut self, failure: &Failure) -> bool {
        let is_overdue = self.give_up_at.is_some_and(|time| time <= clock::now());
        // The CRD is invalid, or admission has denied it. Sending it again would not help.
        let is_refused = matches!(failure.policy(), Policy::GiveUp | Policy::Hold);
        is_overdue || is_refused
    }

    fn report_retry(&mut self, failure: Failure) {
        let problem = Error::InstallCrd { name: self.crd.name.clone(), source: failure };
        tracing::warn!("{problem}; retrying");
        self.cluster.health.set_not_ready(problem.to_string());
    }
}

/// Applies the CRD, and removes a conversion webhook that the CRD no longer needs.
///
/// An earlier release with several versions has patched its webhook's address into the CRD. An
/// apply removes only fields that an apply has set, so that address stays when this release has one
/// version. The server then either stores a webhook that nobody serves, or rejects the CRD.
async fn apply(api: &Api, path: &str, crd: &Value) -> Result<(), Failure> {
    let applied = api.write(Verb::APPLY, path, crd).await;
    let needs_conversion = crd.pointer("/spec/conversion").is_some();
    let has_conversion_webhook = match &applied {
        Ok(stored) => json::find(stored, &["spec", "conversion", "webhook"]).is_some(),
        Err(failure) => is_invalid_conversion(failure),
    };
    if needs_conversion || !has_conversion_webhook {
        return applied.map(|_stored| ());
    }

    // The same patch removes the old versions, so that the CRD never has several versions and
    // nothing to convert between them.
    let patch = json!({"spec": {
        "versions": crd["spec"]["versions"],
        "conversion": {"strategy": "None", "webhook": null},
    }});
    api.write(Verb::MERGE, path, &patch).await?;
    api.write(Verb::APPLY, path, crd).await?;
    Ok(())
}

/// Whether validation has rejected a field under the CRD's `spec.conversion`.
fn is_invalid_conversion(failure: &Failure) -> bool {
    *failure.cause() == Cause::Invalid && failure.message().contains("spec.conversion")
}
