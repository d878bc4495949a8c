//! The fields of an installed CustomResourceDefinition that the commands read.
//!
//! k8s-openapi has a type for the whole CRD, but the code that decodes its schemas would add much
//! to every operator's binary.

use operator_core::{client::garbled, failure::Failure, schema::has_kstatus_default};
use serde::Deserialize;
use serde_json::Value;

/// A CRD as the API server returned it.
#[derive(Deserialize)]
pub(super) struct InstalledCrd {
    metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    uid: String,
    resource_version: String,
}

#[derive(Deserialize)]
struct Spec {
    versions: Vec<Version>,
    conversion: Option<Conversion>,
}

#[derive(Deserialize)]
struct Conversion {
    strategy: String,
}

#[derive(Deserialize, PartialEq)]
struct Version {
    name: String,
    #[serde(default)]
    storage: bool,
    #[serde(default)]
    served: bool,
    /// All other fields of the version, such as its schema.
    #[serde(flatten)]
    definition: Value,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    stored_versions: Option<Vec<String>>,
}

impl InstalledCrd {
    pub(super) fn decode(crd: &Value) -> Result<Self, Failure> {
        let crd = Self::deserialize(crd).map_err(|_| garbled())?;
        // The API server accepts no CRD without a storage version.
        if !crd.spec.versions.iter().any(|version| version.storage) {
            return Err(garbled());
        }
        Ok(crd)
    }

    pub(super) fn resource_version(&self) -> &str {
        &self.metadata.resource_version
    }

    /// The version in which the server stores an object that is written now.
    pub(super) fn storage_version(&self) -> &str {
        let storage = self.spec.versions.iter().find(|version| version.storage);
        // `decode` has checked that there is a storage version.
        storage.map_or("", |version| &version.name)
    }

    pub(super) fn served_versions(&self) -> impl Iterator<Item = &str> {
        self.spec.versions.iter().filter(|version| version.served).map(|version| &*version.name)
    }

    /// Whether the server calls a webhook to convert between the versions.
    pub(super) fn needs_webhook(&self) -> bool {
        let has_webhook = self.spec.conversion.as_ref().is_some_and(|it| it.strategy == "Webhook");
        has_webhook && self.spec.versions.len() > 1
    }

    /// `status.storedVersions`: every version in which etcd may still have objects.
    pub(super) fn stored_versions(&self) -> &[String] {
        self.status.stored_versions.as_deref().unwrap_or_default()
    }

    /// Whether this is the same CRD as `earlier`, with the same `spec.versions`. Comparing
    /// `metadata.generation` would not do, because the generation also rises when a conversion
    /// webhook's CA bundle is renewed.
    pub(super) fn has_same_versions_as(&self, earlier: &Self) -> bool {
        self.metadata.uid == earlier.metadata.uid && self.spec.versions == earlier.spec.versions
    }

    /// Whether some version gives `status.observedGeneration` a default. Without the default, tools
    /// such as Flux take a new object for ready before the operator has seen the object.
    pub(super) fn has_default_observed_generation(&self) -> bool {
        self.spec.versions.iter().any(|version| has_kstatus_default(&version.definition))
    }
}
