//! The Secret in which the operator's replicas share the webhook certificates that they issue. The
//! Service may send a request to any replica, so the API server must trust them all.
//!
//! Its key `generations` holds a JSON list of [`Issued`], with the oldest first. Replicas of
//! different releases use the same Secret, so this format must not change.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString, api::core::v1::Secret, apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use operator_core::{
    client::{Api, Verb},
    failure::Failure,
};
use serde_json::json;

use super::issued::Issued;
use crate::webhook::read::get_if_exists;

const DATA_KEY: &str = "generations";

/// The namespace and the name of the Secret.
pub(in crate::webhook) struct SharedSecret {
    pub(in crate::webhook) namespace: String,
    pub(in crate::webhook) name: String,
}

/// What a read of the Secret has found.
pub(super) struct Stored {
    /// The Secret's metadata. `None` if the Secret does not exist.
    metadata: Option<ObjectMeta>,
    /// The stored certificates. `None` if the Secret does not exist, or has no readable list.
    pub(super) certificates: Option<Vec<Issued>>,
}

impl SharedSecret {
    fn collection_path(&self) -> String {
        format!("/api/v1/namespaces/{}/secrets", self.namespace)
    }

    fn path(&self) -> String {
        format!("{}/{}", self.collection_path(), self.name)
    }

    pub(super) async fn read(&self, api: &Api) -> Result<Stored, Failure> {
        let Some(secret) = get_if_exists::<Secret>(api, &self.path()).await? else {
            return Ok(Stored { metadata: None, certificates: None });
        };
        let certificates = self.certificates_in(&secret);
        Ok(Stored { metadata: Some(secret.metadata), certificates })
    }

    /// Decodes the list of certificates. `None` if the list is missing or malformed, and the caller
    /// then writes a new list.
    fn certificates_in(&self, secret: &Secret) -> Option<Vec<Issued>> {
        let ByteString(list) = secret.data.as_ref()?.get(DATA_KEY)?;
        let certificates = serde_json::from_slice(list).ok();
        if certificates.is_none() {
            // The parser's message is left out, because it may quote a private key.
            let Self { namespace, name } = self;
            tracing::warn!("replacing the unreadable certificates in Secret {namespace}/{name}");
        }
        certificates
    }

    /// Stores `certificates`. It fails with a conflict if another replica has written the Secret
    /// since `last_read`.
    pub(super) async fn write(
        &self,
        api: &Api,
        last_read: &Stored,
        certificates: &[Issued],
    ) -> Result<(), Failure> {
        let list = json!(certificates).to_string();
        let data = BTreeMap::from([(DATA_KEY, ByteString(list.into_bytes()))]);
        let mut metadata = ObjectMeta::default();
        let (verb, path) = match &last_read.metadata {
            Some(stored) => {
                metadata.resource_version = stored.resource_version.clone();
                (Verb::MERGE, self.path())
            }
            None => {
                metadata.name = Some(self.name.clone());
                (Verb::CREATE, self.collection_path())
            }
        };
        api.write_unqueued(verb, &path, &json!({"metadata": metadata, "data": data})).await?;
        Ok(())
    }
}
