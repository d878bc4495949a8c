//! A mutating webhook that changes each child on its way into the cluster, as a policy engine does.
//!
//! So no stored child equals what the operator under test applied. If the operator took that for
//! drift, it would never stop writing. The soak's own binary runs as this webhook when [`VARIABLE`]
//! is set, and no fault is injected into that process.

use std::{net::TcpListener, process::Command};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use operator_runtime::prelude::*;
use operator_testkit::{ControlPlane, Objects, Process, until};

use super::{
    children::PARENT_UID_LABEL,
    subject::{CHILD_NAMESPACE, IMAGE},
};

pub const VARIABLE: &str = "SOAK_ADMISSION";
/// The annotation that the webhook adds to each child.
const ADMITTED: &str = "admission.example.com/admitted";
/// What the webhook puts in place of [`IMAGE`].
const MIRRORED_IMAGE: &str = "mirror.example.com/driver";

/// Changes a field that the operator applies, and adds another.
#[on::mutate(labels = "soak.example.com/parent-uid")]
async fn mirror(_map: &ConfigMap, edit: Edit) {
    edit.merge(json!({"data": {"image": MIRRORED_IMAGE}})).annotation(ADMITTED, "true");
}

#[on::mutate(labels = "soak.example.com/parent-uid")]
async fn stamp(_secret: &Secret, edit: Edit) {
    edit.annotation(ADMITTED, "true");
}

pub async fn main() -> ExitCode {
    Operator::new("admission.example.com").module(module_path!()).cli().await
}

/// Starts the webhook, and waits until the API server calls it.
pub async fn start(plane: &ControlPlane) -> Result<Process> {
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?;
    let mut command = Command::new(std::env::current_exe()?);
    command.env_clear().env(VARIABLE, "1").env("KUBECONFIG", plane.kubeconfig());
    // The rivals tamper with the Secrets in `default`, so the webhook's certificate goes elsewhere.
    command.args(["--health-addr=off", "--own-namespace=kube-system"]);
    command.arg(format!("--webhook-url=https://{address}"));
    let process = Process::spawn(&mut command, plane.kubeconfig().with_file_name("admission.log"))?;

    let dry_run = format!("/api/v1/namespaces/{CHILD_NAMESPACE}/configmaps?dryRun=All");
    let dry_run = Objects::new(plane.client()?, dry_run);
    let probe = json!({
        "metadata": {"name": "probe", "labels": {PARENT_UID_LABEL: "none"}},
        "data": {"image": IMAGE},
    });
    let in_effect = until("the API server to call the webhook", async || {
        let map = serde_json::from_value(dry_run.create(probe.clone()).await.ok()?).ok()?;
        is_mirrored(&map).then_some(())
    });
    in_effect.await.with_context(|| format!("the webhook's log is:\n{}", process.log()))?;
    Ok(process)
}

/// Fails unless the webhook has changed children of both kinds.
pub fn require_fired(maps: &[ConfigMap], secrets: &[Secret]) -> Result<()> {
    ensure!(maps.iter().any(is_mirrored), "admission has changed no ConfigMap");
    let has_stamp = secrets.iter().any(|secret| secret.annotations().contains_key(ADMITTED));
    ensure!(has_stamp, "admission has changed no Secret");
    Ok(())
}

fn is_mirrored(map: &ConfigMap) -> bool {
    let image = map.data.as_ref().and_then(|data| data.get("image"));
    image.is_some_and(|image| image == MIRRORED_IMAGE)
}
