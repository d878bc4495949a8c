//! Registers the webhooks with the API server, and repairs that registration while the operator
//! runs.
//!
//! Every few seconds the registrar makes a *round*. It refreshes the certificates, and then
//! reconciles the two webhook [`configuration`]s and each CRD's [`conversion`] webhook. With
//! `--webhooks static` the manifests contain those objects, so a round only reads the certificate.
//!
//! A *local run* is an operator that was started with `--webhook-url`. The API server calls that
//! URL instead of a Service.
//!
//! Every replica has a registrar, and the registrars need no election. Each write carries the
//! `resourceVersion` that was read, and the replica that loses a race tries again in its next
//! round.

mod configuration;
mod conversion;
mod local_run;
mod owner;
mod releases;
mod service;

use std::{sync::Arc, time::Duration};

use operator_core::{
    client::{Retried, retry},
    failure::{Failure, Policy},
    time::Time,
};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use self::configuration::Configuration;
pub(super) use self::releases::DroppedWebhooks;
use super::certificates::{Certificates, Origin, ServedCertificate, SharedSecret};
use crate::{
    Error, clock,
    cluster::Cluster,
    commands::manifests::Crd,
    config::webhooks::{Endpoint, WebhookMode, secret_name},
    registry::Registry,
};

/// The pause between two rounds.
const ROUND_INTERVAL: Duration = Duration::from_secs(5);
/// If certificates are very short-lived, the pause is shortened so that there are this many rounds
/// in a certificate's lifetime.
const ROUNDS_PER_CERTIFICATE: u32 = 20;

/// Keeps the API server calling this operator's webhooks.
pub(super) struct Registrar {
    own: OwnWebhooks,
    /// The mutating and the validating webhook configuration.
    configurations: [Configuration; 2],
    dropped: Arc<DroppedWebhooks>,
}

/// The webhooks that this process serves, and how the API server reaches and trusts them.
struct OwnWebhooks {
    cluster: Arc<Cluster>,
    registry: Arc<Registry>,
    endpoint: Endpoint,
    certificates: Certificates,
}

impl OwnWebhooks {
    /// Whether the operator was started with `--webhook-url`.
    fn is_local_run(&self) -> bool {
        matches!(self.endpoint, Endpoint::Url { .. })
    }
}

impl Registrar {
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        registry: &Arc<Registry>,
        endpoint: Endpoint,
    ) -> Result<Self, Error> {
        let settings = &cluster.config.webhooks;
        let origin = match (&settings.webhook_cert_dir, &endpoint) {
            (Some(folder), _) => Origin::Files(folder.clone()),
            (None, Endpoint::Url { .. }) => Origin::Memory,
            (None, Endpoint::Service { namespace, name, .. }) => Origin::Shared(SharedSecret {
                namespace: namespace.clone(),
                name: secret_name(name),
            }),
        };
        let certificates = Certificates::new(origin, endpoint.host(), settings.lifetime()?);
        let name = endpoint.configuration(cluster.name.as_str());
        Ok(Self {
            own: OwnWebhooks {
                cluster: cluster.clone(),
                registry: registry.clone(),
                endpoint,
                certificates,
            },
            configurations: [Configuration::mutating(&name), Configuration::validating(&name)],
            dropped: Arc::default(),
        })
    }

    /// The webhooks that an earlier release has registered. During a rolling update the server gets
    /// requests for such webhooks, and allows a request for a webhook that this release lacks.
    pub(super) fn dropped_webhooks(&self) -> Arc<DroppedWebhooks> {
        self.dropped.clone()
    }

    /// The certificate that the server presents. A round replaces it when its successor is due.
    pub(super) fn served_certificate(&self) -> Arc<ServedCertificate> {
        self.own.certificates.served.clone()
    }

    /// Whether the operator runs with `--webhooks static`. The registrar then only reads
    /// certificates, and writes nothing to the cluster.
    fn is_static(&self) -> bool {
        self.own.cluster.config.webhooks.mode == WebhookMode::Static
    }

    /// Checks that registering the webhooks is safe, and gets a certificate for the server. It
    /// retries failures that may pass, such as an API server that cannot be reached.
    pub(super) async fn prepare(&mut self) -> Result<(), Error> {
        let give_up_at = self.own.cluster.config.give_up_after.map(|limit| clock::now() + limit);
        let prepared = retry(Preparation { registrar: self, give_up_at }).await;
        prepared.map_err(Error::PrepareWebhooks)
    }

    async fn try_to_prepare(&mut self) -> Result<(), Failure> {
        if !self.is_static() {
            service::check_and_read_port(&self.own.cluster.api, &mut self.own.endpoint).await?;
            conversion::check_all_can_be_claimed(&self.own).await?;
        }
        self.own.certificates.refresh(&self.own.cluster.api).await
    }

    /// Points the conversion webhooks of `crds`, which are about to be installed, at this operator.
    pub(super) async fn claim_conversions(&self, crds: &mut [Crd]) {
        for crd in crds {
            if crd.has_conversion() {
                conversion::claim_before_install(&self.own, crd).await;
            }
        }
    }

    /// Makes rounds until `stop` is cancelled. A local run then deletes its webhook configurations.
    /// A deployed operator leaves them, since other replicas or the next release will serve them.
    /// The garbage collector deletes those configurations when their [`owner`] is deleted.
    pub(super) async fn maintain(mut self, stop: CancellationToken) {
        let pause = ROUND_INTERVAL.min(self.own.certificates.lifetime / ROUNDS_PER_CERTIFICATE);
        if !self.is_static() {
            stop.run_until_cancelled(self.log_likely_mistakes()).await;
        }
        let mut is_first_round = true;
        while !stop.is_cancelled() {
            // A round is never cancelled. Otherwise one of its writes could still be on its way,
            // and recreate a configuration after the deletion below.
            let result = self.round().await;
            if result.is_ok() {
                self.own.certificates.mark_published();
            }
            self.report(result);
            // A local run tests once whether its URL leads back to this process.
            if is_first_round {
                is_first_round = false;
                stop.run_until_cancelled(local_run::check_own_url(&self.own)).await;
            }
            stop.run_until_cancelled(sleep(pause)).await;
        }
        if self.own.is_local_run() && !self.is_static() {
            local_run::unregister(&self.own, &self.configurations).await;
        }
    }

    /// Logs the webhooks that other local runs have left behind, and the CRDs that this operator
    /// converts but that are not installed.
    async fn log_likely_mistakes(&self) {
        if self.own.is_local_run() {
            local_run::log_other_runs(&self.own, &self.configurations).await;
        }
        conversion::warn_of_missing_crds(&self.own).await;
    }

    /// Reconciles everything once. It continues after a failure, and returns the first failure.
    async fn round(&mut self) -> Result<(), Failure> {
        let mut result = self.own.certificates.refresh(&self.own.cluster.api).await;
        // If another replica has just written the Secret, this replica's list of CAs is out of
        // date, and must not be published.
        if self.is_static() || result.as_ref().is_err_and(is_lost_race) {
            return result;
        }
        for configuration in &mut self.configurations {
            let reconciled = configuration.reconcile(&self.own, &self.dropped).await;
            result = result.and(reconciled);
        }
        for conversion in &self.own.registry.conversions {
            let reconciled = conversion::reconcile(&self.own, &conversion.stored.to_string()).await;
            if let Err(failure) = reconciled
                && result.is_ok()
            {
                result = Err(failure);
            }
        }
        result
    }

    /// Shows the result of a round or of a call of `try_to_prepare` on `/readyz`. A problem is
    /// logged when it first appears, and not again in each round.
    fn report(&self, result: Result<(), Failure>) {
        let problem = match result {
            Ok(()) => None,
            Err(failure) if is_lost_race(&failure) => return,
            Err(failure) => Some(failure.to_string()),
        };
        let health = &self.own.cluster.health.webhooks;
        let previous = std::mem::replace(&mut health.lock().problem, problem.clone());
        if problem != previous
            && let Some(problem) = problem
        {
            tracing::warn!("cannot keep the webhooks up to date: {problem}; retrying");
        }
    }
}

/// Whether a write failed only because another replica wrote the same object first.
fn is_lost_race(failure: &Failure) -> bool {
    failure.policy() == Policy::Reread
}

/// [`Registrar::try_to_prepare`], as work that [`retry`] can repeat.
struct Preparation<'a> {
    registrar: &'a mut Registrar,
    /// When to stop retrying. `None` if there is no time limit.
    give_up_at: Option<Time>,
}

impl Retried for Preparation<'_> {
    type Output = ();

    async fn attempt(&mut self) -> Result<(), Failure> {
        self.registrar.try_to_prepare().await
    }

    fn gives_up(&mut self, failure: &Failure) -> bool {
        let is_overdue = self.give_up_at.is_some_and(|time| time <= clock::now());
        is_overdue || failure.policy() == Policy::GiveUp
    }

    fn report_retry(&mut self, failure: Failure) {
        self.registrar.report(Err(failure));
    }
}
