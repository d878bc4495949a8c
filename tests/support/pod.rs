//! Runs the container of a generated Deployment or Job as a plain process, with the container's
//! arguments, environment and volumes, and with the rights of the pod's ServiceAccount.
//!
//! It lets a test without root go through releases. What only a real pod has, such as its security
//! context and its mounted token, is tested on the node.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
    time::Duration,
};

use k8s_openapi::api::core::v1::PodSpec;
use operator_testkit::Harness;
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ClusterExt, Program};

pub struct PodProcess {
    pub program: Program,
    spec: PodSpec,
    /// Has the kubeconfig, and a folder for each volume.
    files: TempDir,
}

impl PodProcess {
    /// Starts the pod, and waits until both probes pass. Each volume gets the files in `volume`.
    pub async fn start(
        harness: &Harness,
        deployment: &Value,
        binary: &str,
        volume: &[(&str, String)],
    ) -> Self {
        let spec = PodSpec::deserialize(&deployment["spec"]["template"]["spec"]).unwrap();
        let files = tempfile::tempdir().unwrap();
        let mut command = container_command(harness, &spec, binary, files.path(), volume);
        let pod = Self { program: Program::spawn(&mut command), spec, files };
        pod.until_probes_pass().await;
        pod
    }

    /// Runs the pod of a Job to its end.
    pub fn run_job(harness: &Harness, job: &Value, binary: &str) -> Output {
        let spec = PodSpec::deserialize(&job["spec"]["template"]["spec"]).unwrap();
        let files = tempfile::tempdir().unwrap();
        container_command(harness, &spec, binary, files.path(), &[]).output().unwrap()
    }

    pub async fn until_probes_pass(&self) {
        let container = &self.spec.containers[0];
        for probe in [&container.liveness_probe, &container.readiness_probe] {
            let request = probe.as_ref().unwrap().http_get.as_ref().unwrap();
            self.program.until_health(request.path.as_ref().unwrap(), 200, "").await;
        }
    }

    pub fn update_volume(&self, volume: &str, files: &[(&str, String)]) {
        replace_files(&self.files.path().join(volume), files);
    }

    /// Sends SIGTERM. The process must succeed within the pod's grace period.
    pub async fn terminate(mut self) {
        let seconds = self.spec.termination_grace_period_seconds.unwrap();
        let grace_period = Duration::from_secs(seconds.try_into().unwrap());
        tokio::time::timeout(grace_period, self.program.stop()).await.unwrap();
    }
}

fn container_command(
    harness: &Harness,
    spec: &PodSpec,
    binary: &str,
    files: &Path,
    volume: &[(&str, String)],
) -> Command {
    let container = &spec.containers[0];
    // The kubelet reads `$$` as an escaped `$`.
    let mut arguments: Vec<_> =
        container.args.iter().flatten().map(|argument| argument.replace("$$", "$")).collect();
    for mount in container.volume_mounts.iter().flatten() {
        let folder = files.join(&mount.name);
        fs::create_dir(&folder).unwrap();
        replace_files(&folder, volume);
        for argument in &mut arguments {
            *argument = argument.replace(&mount.mount_path, folder.to_str().unwrap());
        }
    }
    let account = spec.service_account_name.as_ref().unwrap();
    let token = harness.kubectl(&["create", "token", account]);
    let kubeconfig = harness.plane().kubeconfig_with(json!({"token": token.trim()}));
    fs::write(files.join("kubeconfig"), kubeconfig.to_string()).unwrap();

    let mut command = Command::new(binary);
    command.args(arguments).env_clear().env("KUBECONFIG", files.join("kubeconfig"));
    // By the first variable the operator knows that it is in a pod.
    command.env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("OPERATOR_OWN_NAMESPACE", harness.namespace()).env("HOSTNAME", "pod-0");
    for variable in container.env.iter().flatten() {
        command.env(&variable.name, variable.value.as_ref().unwrap());
    }
    command
}

/// Writes and renames, as the kubelet does, so that a reader never sees half a file.
fn replace_files(folder: &Path, files: &[(&str, String)]) {
    for (name, content) in files {
        let draft = folder.join(name).with_extension("new");
        fs::write(&draft, content).unwrap();
        fs::rename(draft, folder.join(name)).unwrap();
    }
}
