//! A volume provisioner, which the node lacks. Each volume is a folder in the node's memory.

use std::{fs, os::unix::fs::PermissionsExt, path::Path, time::Duration};

use kube::Client;
use operator_testkit::Objects;
use serde_json::{Value, json};

use crate::scenarios::{EARLY_CLASS, storage_classes};

/// The controller sets this annotation on a claim once it wants a volume for it.
const WANTS_VOLUME: &str = "volume.kubernetes.io/storage-provisioner";

/// The scenarios' classes. The one that binds at once is the default.
pub(super) async fn apply_classes(client: &Client) {
    let classes = Objects::new(client.clone(), "/apis/storage.k8s.io/v1/storageclasses");
    for mut class in storage_classes() {
        let is_default = class["metadata"]["name"] == EARLY_CLASS;
        class["metadata"]["annotations"] =
            json!({"storageclass.kubernetes.io/is-default-class": is_default.to_string()});
        classes.apply(class).await.unwrap();
    }
}

/// Makes a volume for each claim of the namespace that wants one. It never ends.
pub(super) async fn provision(client: Client, namespace: String) {
    let path = format!("/api/v1/namespaces/{namespace}/persistentvolumeclaims");
    let claims = Objects::new(client.clone(), path);
    let volumes = Objects::new(client, "/api/v1/persistentvolumes");
    loop {
        for claim in claims.list().await.unwrap() {
            let is_wanted = claim["metadata"]["annotations"][WANTS_VOLUME].is_string();
            if is_wanted && claim["spec"]["volumeName"].is_null() {
                volumes.apply(new_volume(&claim)).await.unwrap();
            }
        }
        tokio::time::sleep(Duration::from_millis(300)).await;
    }
}

fn new_volume(claim: &Value) -> Value {
    let metadata = &claim["metadata"];
    let uid = metadata["uid"].as_str().unwrap();
    let folder = Path::new(xtask::node::STATE).join("volumes").join(uid);
    fs::create_dir_all(&folder).unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777)).unwrap();
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": uid},
        "spec": {
            "claimRef": {"namespace": metadata["namespace"], "name": metadata["name"], "uid": uid},
            "storageClassName": claim["spec"]["storageClassName"],
            "accessModes": claim["spec"]["accessModes"],
            "capacity": claim["spec"]["resources"]["requests"],
            "hostPath": {"path": folder},
        },
    })
}
