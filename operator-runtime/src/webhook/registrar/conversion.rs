//! Keeps the conversion webhook of each CRD with several versions pointing at this operator.
//!
//! The command `crds` prints a conversion webhook that names the operator's Service and has no
//! `caBundle`. A running operator *claims* it, by writing its own address and CAs there. The
//! operator then removes those fields from its entry in `managedFields`. Otherwise they would stay
//! behind when a later release applies the CRD without a conversion.
//!
//! A CRD has only one conversion webhook for the whole cluster. So a *local run*, which is an
//! operator started with `--webhook-url`, never takes that webhook away from a deployed operator.

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::{
    ByteString,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::{
        CustomResourceConversion, ServiceReference, WebhookClientConfig,
    },
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use operator_core::{
    admission::disown_ca_bundle,
    client::{Verb, garbled},
    failure::{Cause, Failure},
    json::patch,
    resource::CRDS,
};
use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::{OwnWebhooks, service};
use crate::{commands::manifests::Crd, webhook::read::get_if_exists};

/// The part of an installed CRD that we read. Its schemas are skipped.
#[derive(Default, Deserialize)]
#[serde(default)]
struct InstalledCrd {
    metadata: ObjectMeta,
    spec: InstalledSpec,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct InstalledSpec {
    conversion: Option<CustomResourceConversion>,
    versions: Vec<IgnoredAny>,
}

impl InstalledCrd {
    fn client_config(&self) -> Option<&WebhookClientConfig> {
        self.spec.conversion.as_ref()?.webhook.as_ref()?.client_config.as_ref()
    }

    fn ca_bundle(&self) -> Option<&ByteString> {
        self.client_config()?.ca_bundle.as_ref()
    }

    /// The Service that converts the CRD's objects, if a Service does.
    fn service(&self) -> Option<&ServiceReference> {
        self.client_config()?.service.as_ref()
    }
}

/// Gets the CRD from the cluster. `None` if the CRD is not installed.
async fn read(own: &OwnWebhooks, crd_name: &str) -> Result<Option<InstalledCrd>, Failure> {
    get_if_exists(&own.cluster.api, &format!("{CRDS}/{crd_name}")).await
}

/// Fails if this is a local run, and a deployed operator converts one of its CRDs.
pub(super) async fn check_all_can_be_claimed(own: &OwnWebhooks) -> Result<(), Failure> {
    for conversion in &own.registry.conversions {
        let crd_name = conversion.stored.to_string();
        if let Some(crd) = read(own, &crd_name).await? {
            check_can_be_claimed(own, &crd_name, &crd).await?;
        }
    }
    Ok(())
}

/// Fails if a local run would take the conversion from a deployed operator. Where the CRD's
/// conversion names a Service, a local run may replace it only if no operator is deployed: the
/// conversion must still be as `crds` printed it, and its Service must not exist.
async fn check_can_be_claimed(
    own: &OwnWebhooks,
    crd_name: &str,
    crd: &InstalledCrd,
) -> Result<(), Failure> {
    if !own.is_local_run() {
        return Ok(());
    }
    let Some(ServiceReference { namespace, name, .. }) = crd.service() else { return Ok(()) };
    if is_as_printed(own, crd) && !service::exists(&own.cluster.api, namespace, name).await? {
        return Ok(());
    }
    let why = format!(
        "{crd_name} is converted through the Service {namespace}/{name}, and a local run does not \
         replace that; use another cluster"
    );
    Err(Failure::new(Cause::Invalid, why))
}

/// Whether the CRD's conversion is still as the command `crds` printed it, so that no operator has
/// claimed it.
fn is_as_printed(own: &OwnWebhooks, crd: &InstalledCrd) -> bool {
    let config = &own.cluster.config;
    let operator = own.cluster.name.as_str();
    let printed = config.webhooks.unclaimed_conversion(operator, config.printed_namespace());
    printed.is_ok_and(|printed| printed == json!(crd.spec.conversion))
}

/// Claims the conversion webhook of the CRD, if the CRD is installed. Installed or not, it returns
/// the `spec.conversion` that leads to this operator.
pub(super) async fn reconcile(own: &OwnWebhooks, crd_name: &str) -> Result<Value, Failure> {
    let Some(mut crd) = read(own, crd_name).await? else { return Ok(own_conversion(own, None)) };
    check_can_be_claimed(own, crd_name, &crd).await?;
    let wanted = own_conversion(own, crd.ca_bundle());
    // An installed CRD with one version needs no conversion, so leave it alone. Either a rollback
    // has removed the other versions, and this replica is about to stop, or the CRD with several
    // versions has yet to be applied.
    if crd.spec.versions.len() == 1 {
        return Ok(wanted);
    }
    let path = format!("{CRDS}/{crd_name}");
    if let Some(change) = patch::between(&json!(crd.spec.conversion), &wanted) {
        let patch = json!({
            "metadata": {"resourceVersion": crd.metadata.resource_version},
            "spec": {"conversion": change},
        });
        let reply = own.cluster.api.write_unqueued(Verb::MERGE, &path, &patch).await?;
        crd = serde_json::from_slice(&reply).map_err(|_| garbled())?;
    }
    // Give up the ownership of the fields that were just written. That takes a second write,
    // because the API server makes a writer the owner of each field that the write changes.
    if let Some(patch) = disown_ca_bundle(&json!(crd.metadata)) {
        own.cluster.api.write_unqueued(Verb::MERGE, &path, &patch).await?;
    }
    Ok(wanted)
}

/// Puts this operator's conversion webhook into a CRD that `--install-crds` is about to apply.
/// Otherwise applying the CRD would undo the claim.
pub(super) async fn claim_before_install(own: &OwnWebhooks, crd: &mut Crd) {
    crd.value["spec"]["conversion"] = match reconcile(own, &crd.name).await {
        Ok(conversion) => conversion,
        // The failure is not lost: either installing the CRD fails too, or the registrar calls
        // `reconcile` again in a few seconds and reports the failure then.
        Err(_) => own_conversion(own, None),
    };
}

/// The `spec.conversion` that leads to this operator, for a CRD that now has `stored_bundle`.
fn own_conversion(own: &OwnWebhooks, stored_bundle: Option<&ByteString>) -> Value {
    let ca_bundle = own.certificates.ca_bundle(stored_bundle);
    own.endpoint.conversion(Some(&BASE64_STANDARD.encode(ca_bundle)))
}

/// Warns of each CRD that the operator converts but that nobody has installed. Without the warning,
/// an operator that only converts would run and do nothing.
pub(super) async fn warn_of_missing_crds(own: &OwnWebhooks) {
    for conversion in &own.registry.conversions {
        let crd_name = conversion.stored.to_string();
        let is_missing = matches!(read(own, &crd_name).await, Ok(None));
        if is_missing && !own.cluster.config.install_crds {
            tracing::warn!("the CRD {crd_name} is not installed; apply it, or pass --install-crds");
        }
    }
}
