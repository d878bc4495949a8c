//! Reconciles the certificates, the webhook configurations and the CRDs' conversion webhooks.

use std::{collections::HashMap, sync::Arc, time::Duration};

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_core::{
    backoff::fingerprint,
    client::{Api, Retried, Transport, Verb, retry},
    failure::{Cause, Failure, Policy},
    json::patch,
    resource::CRDS,
    time::Time,
};
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use super::{
    certificates::{Certificates, Origin, Presented},
    releases::{Dropped, Releases},
};
use crate::{
    Error, clock,
    cluster::Cluster,
    commands::manifests::{Crd, admission::hooks},
    config::webhooks::{Endpoint, WebhookMode, secret_name},
    net::in_a_pod,
    registry::{Registry, conversions::Conversion, registration::Attribute},
};

const ROUND: Duration = Duration::from_secs(5);
const CONFIGURATIONS: [(Attribute, &str); 2] = [
    (Attribute::Mutate, "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations"),
    (Attribute::Validate, "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations"),
];

pub(super) struct Registrar {
    cluster: Arc<Cluster>,
    registry: Arc<Registry>,
    endpoint: Endpoint,
    certificates: Certificates,
    /// The configurations' name.
    name: String,
    /// By collection: a hash of the last write and of what the server stored. Some clusters add
    /// fields, which must not count as drift.
    written: HashMap<&'static str, u64>,
    releases: HashMap<&'static str, Releases>,
    dropped: Dropped,
}

struct Prepare<'a> {
    registrar: &'a mut Registrar,
    give_up_at: Option<Time>,
}

impl Retried for Prepare<'_> {
    type Output = ();

    async fn attempt(&mut self) -> Result<(), Failure> {
        self.registrar.try_to_prepare().await
    }

    fn gives_up(&mut self, failure: &Failure) -> bool {
        let is_overdue = self.give_up_at.is_some_and(|time| time <= clock::now());
        is_overdue || failure.policy() == Policy::GiveUp
    }

    fn report_retry(&mut self, failure: Failure) {
        self.registrar.report(Some(failure));
    }
}

impl Registrar {
    pub(super) fn new(
        cluster: &Arc<Cluster>,
        registry: &Arc<Registry>,
        endpoint: Endpoint,
    ) -> Result<Self, Error> {
        let (settings, operator) = (&cluster.config.webhooks, cluster.name.as_str());
        let name = endpoint.configuration(operator);
        let origin = match &endpoint {
            Endpoint::Url { .. } => Origin::Memory,
            Endpoint::Service { namespace, name, .. } => Origin::Shared {
                secrets: format!("/api/v1/namespaces/{namespace}/secrets"),
                name: secret_name(name),
            },
        };
        let origin = settings.webhook_cert_dir.clone().map_or(origin, Origin::Files);
        let certificates = Certificates::new(origin, endpoint.host(), settings.lifetime()?);
        let (cluster, registry) = (cluster.clone(), registry.clone());
        let (written, releases, dropped) = Default::default();
        Ok(Self { cluster, registry, endpoint, certificates, name, written, releases, dropped })
    }

    pub(super) fn dropped(&self) -> Dropped {
        self.dropped.clone()
    }

    pub(super) fn presented(&self) -> Arc<Presented> {
        self.certificates.presented.clone()
    }

    /// Whether it only reads certificates, and leaves the cluster alone.
    fn is_static(&self) -> bool {
        self.cluster.config.webhooks.mode == WebhookMode::Static
    }

    /// Checks that registering the webhooks is safe, then gets a certificate.
    pub(super) async fn prepare(&mut self) -> Result<(), Error> {
        let give_up_at = self.cluster.config.give_up_after.map(|limit| clock::now() + limit);
        let prepared = retry(Prepare { registrar: self, give_up_at }).await;
        prepared.map_err(Error::PrepareWebhooks)
    }

    async fn try_to_prepare(&mut self) -> Result<(), Failure> {
        if !self.is_static() {
            self.find_service().await?;
            for conversion in &self.registry.conversions {
                self.replaceable_conversion(&conversion.stored.to_string()).await?;
            }
        }
        self.certificates.refresh(&self.cluster.api).await
    }

    /// Checks that the Service exists and reads its port. A webhook with a missing Service rejects
    /// every write.
    async fn find_service(&mut self) -> Result<(), Failure> {
        let Endpoint::Service { namespace, name, port } = &mut self.endpoint else { return Ok(()) };
        let Some(service) = get_service(&self.cluster.api, namespace, name).await? else {
            let advice = "create it or name another with --webhook-service; outside a cluster, pass --webhook-url https://HOST:9443";
            // In a pod, retry: the Service may be in manifests that are still being applied.
            let cause = if in_a_pod() { Cause::Gone } else { Cause::Invalid };
            return Err(Failure::new(
                cause,
                format!("there is no Service {namespace}/{name}; {advice}"),
            ));
        };
        let ports = service["spec"]["ports"].as_array().cloned().unwrap_or_default();
        let chosen = ports.iter().find(|port| port["name"] == "webhooks").or(ports.first());
        *port =
            chosen.and_then(|chosen| u16::try_from(chosen["port"].as_u64()?).ok()).unwrap_or(*port);
        Ok(())
    }

    /// The CRD, if it is installed. A local run must not take conversion away from a deployed
    /// operator.
    async fn replaceable_conversion(&self, name: &str) -> Result<Option<Value>, Failure> {
        let (api, operator) = (&self.cluster.api, self.cluster.name.as_str());
        let Some(crd) = api.get_optional(&format!("{CRDS}/{name}")).await? else { return Ok(None) };
        let conversion = &crd["spec"]["conversion"];
        let service = &conversion["webhook"]["clientConfig"]["service"];
        if let (Endpoint::Url { .. }, Some(namespace), Some(service)) =
            (&self.endpoint, service["namespace"].as_str(), service["name"].as_str())
        {
            let config = &self.cluster.config;
            let printed =
                config.webhooks.unclaimed_conversion(operator, config.printed_namespace());
            let as_printed = printed.is_ok_and(|printed| printed == *conversion);
            if !as_printed || get_service(api, namespace, service).await?.is_some() {
                let why = format!(
                    "{name} is converted through the Service {namespace}/{service}, and a local \
                     run does not replace that; use another cluster"
                );
                return Err(Failure::new(Cause::Invalid, why));
            }
        }
        Ok(Some(crd))
    }

    /// Returns the conversion that the CRD has now, or should get.
    async fn keep_conversion(&self, name: &str) -> Result<Value, Failure> {
        let crd = self.replaceable_conversion(name).await?.unwrap_or_default();
        let present = &crd["spec"]["conversion"];
        let bundle = self.certificates.bundle(&present["webhook"]["clientConfig"]["caBundle"]);
        let wanted = self.endpoint.conversion(Some(&bundle));
        if let Some(change) = patch::between(present, &wanted).filter(|_| !crd.is_null()) {
            let patch = json!({"metadata": {"resourceVersion": crd["metadata"]["resourceVersion"]}, "spec": {"conversion": change}});
            self.cluster.api.write_at_once(Verb::MERGE, &format!("{CRDS}/{name}"), &patch).await?;
        }
        Ok(wanted)
    }

    pub(super) async fn claim_conversions(&self, crds: &mut [Crd]) {
        for crd in crds.iter_mut().filter(|crd| crd.value["spec"].get("conversion").is_some()) {
            // On failure, either installing the CRD fails too, or the next round reports the error.
            let kept = self.keep_conversion(&crd.name).await;
            crd.value["spec"]["conversion"] = kept.unwrap_or_else(|_| {
                self.endpoint.conversion(Some(&self.certificates.bundle(&Value::Null)))
            });
        }
    }

    async fn keep_configuration(
        &mut self,
        attribute: Attribute,
        collection: &'static str,
    ) -> Result<(), Failure> {
        let (cluster, path) = (&self.cluster, format!("{collection}/{}", self.name));
        let hooks = hooks(&self.registry, attribute);
        let present = match cluster.api.get_optional(&path).await {
            // An operator that never had this kind of webhook needs no permission for it.
            Err(failure) if hooks.is_empty() && *failure.cause() == Cause::Rbac => return Ok(()),
            present => present?.unwrap_or_default(),
        };
        self.check_not_anothers(&present["webhooks"][0]["clientConfig"]["service"]).await?;
        if hooks.is_empty() {
            // Delete an earlier release's configuration. Its replicas may recreate it until they
            // are gone.
            if !present.is_null() {
                cluster.api.write_at_once(Verb::DELETE, &path, &json!({})).await?;
            }
            return Ok(());
        }
        let bundle =
            self.certificates.bundle_pem(&present["webhooks"][0]["clientConfig"]["caBundle"]);
        let ours: Vec<_> = hooks
            .iter()
            .map(|hook| hook.entry(&cluster.config.namespaces, &self.endpoint, &bundle))
            .collect();
        let key = cluster.name.key("releases");
        let noted = present["metadata"]["annotations"][&key].as_str().unwrap_or_default();
        let releases = self.releases.entry(collection).or_default();
        let (wanted, annotation) =
            releases.merge(&present["webhooks"], noted, &ours, &self.dropped);
        let is_as_written =
            self.written.get(collection) == Some(&fingerprint((&wanted, &present["webhooks"])));
        let is_same = present["webhooks"] == wanted || is_as_written;
        if is_same && annotation == noted {
            return Ok(());
        }
        let mut body = json!({"metadata": {"name": self.name, "resourceVersion": present["metadata"]["resourceVersion"]}, "webhooks": wanted});
        body["metadata"]["annotations"] = json!({key: annotation});
        patch::drop_nulls(&mut body);
        let (verb, path) =
            if present.is_null() { (Verb::CREATE, collection) } else { (Verb::MERGE, &*path) };
        let stored: Value =
            serde_json::from_slice(&cluster.api.write_at_once(verb, path, &body).await?)
                .unwrap_or_default();
        self.written.insert(collection, fingerprint((&wanted, &stored["webhooks"])));
        if !is_same {
            tracing::info!("wrote {}", kubectl_name(collection, &self.name));
        }
        Ok(())
    }

    /// Fails if another installation owns the configuration, since the two would keep overwriting
    /// it.
    async fn check_not_anothers(&self, service: &Value) -> Result<(), Failure> {
        let (Endpoint::Service { namespace, name, .. }, Some(their_namespace), Some(their_name)) =
            (&self.endpoint, service["namespace"].as_str(), service["name"].as_str())
        else {
            return Ok(());
        };
        if (&**namespace, &**name) == (their_namespace, their_name) {
            return Ok(());
        }
        let theirs = get_service(&self.cluster.api, their_namespace, their_name).await;
        if theirs.is_ok_and(|service| service.is_none()) {
            return Ok(());
        }
        let why = format!(
            "the configuration {} belongs to an installation behind the Service \
             {their_namespace}/{their_name}; give this operator another name, or delete that \
             configuration if its operator is gone",
            self.name
        );
        Err(Failure::new(Cause::Invalid, why))
    }

    /// Reconciles everything once. It continues after a failure, and returns the first.
    async fn round(&mut self) -> Option<Failure> {
        let mut failure = self.certificates.refresh(&self.cluster.api).await.err();
        if self.is_static()
            || failure.as_ref().is_some_and(|failure| failure.policy() == Policy::Reread)
        {
            return failure;
        }
        for (attribute, collection) in CONFIGURATIONS {
            failure = failure.or(self.keep_configuration(attribute, collection).await.err());
        }
        for conversion in &self.registry.conversions {
            failure = failure.or(self.keep_conversion(&conversion.stored.to_string()).await.err());
        }
        failure
    }

    fn report(&self, failure: Option<Failure>) {
        // Another replica wrote first, which is not a problem.
        if failure.as_ref().is_some_and(|failure| failure.policy() == Policy::Reread) {
            return;
        }
        let problem = failure.map(|failure| failure.to_string());
        let before =
            std::mem::replace(&mut self.cluster.health.webhooks.lock().problem, problem.clone());
        if let Some(problem) = problem.filter(|problem| before.as_ref() != Some(problem)) {
            tracing::warn!("cannot keep the webhooks up to date: {problem}; retrying");
        }
    }

    pub(super) async fn maintain(mut self, unregister: CancellationToken) {
        let pause = ROUND.min(self.certificates.lifetime / 20);
        if !self.is_static() {
            unregister.run_until_cancelled(self.warn_of_leftovers()).await;
        }
        let mut is_first = true;
        // A round is never cancelled, so that none of its writes can arrive after the removal
        // below.
        while !unregister.is_cancelled() {
            let failure = self.round().await;
            if failure.is_none() {
                self.certificates.mark_published();
            }
            self.report(failure);
            if std::mem::take(&mut is_first) {
                unregister.run_until_cancelled(self.try_own_url()).await;
            }
            unregister.run_until_cancelled(sleep(pause)).await;
        }
        if matches!(self.endpoint, Endpoint::Url { .. }) && !self.is_static() {
            self.unregister().await;
        }
    }

    /// The configuration collections in which this operator has webhooks.
    fn collections(&self) -> impl Iterator<Item = &'static str> {
        let used = CONFIGURATIONS
            .iter()
            .filter(|(attribute, _)| !hooks(&self.registry, *attribute).is_empty());
        used.map(|(_, collection)| *collection)
    }

    /// Logs other local runs' webhooks and missing CRDs, which otherwise cause confusing rejections
    /// or silence.
    async fn warn_of_leftovers(&self) {
        let (api, prefix) = (&self.cluster.api, format!("{}.local-", self.cluster.name.as_str()));
        for collection in
            self.collections().filter(|_| matches!(self.endpoint, Endpoint::Url { .. }))
        {
            let listed: Value = api.get_as(collection).await.unwrap_or_default();
            let items = listed["items"].as_array().into_iter().flatten();
            let names = items.filter_map(|item| item["metadata"]["name"].as_str());
            for other in names.filter(|name| name.starts_with(&prefix) && *name != self.name) {
                let other = kubectl_name(collection, other);
                tracing::info!(
                    "another local run has webhooks here; if it is over: kubectl delete {other}"
                );
            }
        }
        for Conversion { stored, .. } in &self.registry.conversions {
            let is_missing =
                api.get_optional(&format!("{CRDS}/{stored}")).await.is_ok_and(|crd| crd.is_none());
            if is_missing && !self.cluster.config.install_crds {
                tracing::warn!(
                    "the CRD {stored} is not installed; apply it, or pass --install-crds"
                );
            }
        }
    }

    /// Only this process has a certificate of its CA, so any answer comes from it.
    async fn try_own_url(&self) {
        let Endpoint::Url { base, .. } = &self.endpoint else { return };
        let authority = BASE64_STANDARD.decode(self.certificates.bundle(&Value::Null)).ok();
        let ask = async {
            let url = base.parse().map_err(|_| "it is not a URL")?;
            let transport =
                Transport::to_host_of(&url, authority, None, self.cluster.name.as_str())
                    .map_err(|why| why.0)?;
            transport
                .send(http::Request::new(Vec::new().into()))
                .await
                .map_err(|error| error.failure.to_string())
        };
        if let Err(why) =
            tokio::time::timeout(ROUND, ask).await.unwrap_or(Err("there is no answer".into()))
        {
            tracing::warn!(
                "from here, --webhook-url {base} does not lead to this operator: {why}. Unless it \
                 does from the API server, writes will fail; check it and --webhook-addr"
            );
        }
    }

    async fn unregister(&self) {
        for collection in self.collections() {
            let name = kubectl_name(collection, &self.name);
            let path = format!("{collection}/{}", self.name);
            match self.cluster.api.write_at_once(Verb::DELETE, &path, &json!({})).await {
                Err(failure) if *failure.cause() != Cause::Gone => {
                    tracing::warn!("cannot remove {name}: {failure}; delete it with kubectl")
                }
                _ => tracing::info!("removed {name}"),
            }
        }
        for Conversion { stored, .. } in &self.registry.conversions {
            tracing::info!("until the next run, {stored} can be used only as {}", stored.version);
        }
    }
}

async fn get_service(api: &Api, namespace: &str, name: &str) -> Result<Option<Value>, Failure> {
    api.get_optional(&format!("/api/v1/namespaces/{namespace}/services/{name}")).await
}

fn kubectl_name(collection: &str, name: &str) -> String {
    format!("{}/{name}", collection.rsplit('/').next().unwrap_or(collection))
}
