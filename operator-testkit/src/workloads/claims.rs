//! Stands in for the controllers that provision, bind, grow and release volume claims.
//!
//! A test's control plane runs none of those controllers. [`Workloads`] calls this file for each
//! claim, again and again, and each call makes at most one change to the claim.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use serde_json::{Value, json};

use super::{Workloads, object::is_deleting};
use crate::{Error, Objects};

/// The class for claims that name none. The server lets a claim grow only if its class allows that.
const STORAGE_CLASS: &str = "operator-testkit";
const STORAGE_CLASSES: &str = "/apis/storage.k8s.io/v1/storageclasses";
/// The server puts this finalizer on each claim, so that no claim goes while a pod uses it.
const PROTECTION_FINALIZER: &str = "kubernetes.io/pvc-protection";

impl Workloads {
    /// Takes a claim one step further:
    ///
    /// - A claim that is being deleted goes at once, even if a pod uses it.
    /// - A claim with no storage class gets the testkit's class.
    /// - Any other claim is bound, with the capacity that it asks for.
    pub(super) async fn advance_claim(&self, claim: &Value) -> Result<(), Error> {
        let claims = self.objects::<PersistentVolumeClaim>();
        if is_deleting(claim) {
            return self.remove_finalizer(&claims, claim, PROTECTION_FINALIZER).await;
        }
        if claim["spec"]["storageClassName"].is_null() {
            self.apply_storage_class().await?;
            let patch = json!({"spec": {"storageClassName": STORAGE_CLASS}});
            return self.patch(&claims, claim, patch).await;
        }
        let requested = &claim["spec"]["resources"]["requests"];
        self.set_status(&claims, claim, json!({"phase": "Bound", "capacity": requested})).await
    }

    async fn apply_storage_class(&self) -> Result<(), Error> {
        let class = json!({
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": STORAGE_CLASS},
            "provisioner": "example.com/none",
            "allowVolumeExpansion": true,
        });
        Objects::new(self.0.client.clone(), STORAGE_CLASSES).apply(class).await?;
        Ok(())
    }
}
