//! Runs the pod of a generated Deployment with no kubelet, so that a test sees whether the pod's
//! arguments, mounts, probes and security context work.

use std::{
    fs,
    path::Path,
    process::{Command, Output},
    time::Duration,
};

use k8s_openapi::{
    api::{
        apps::v1::Deployment,
        core::v1::{Container, PodSpec},
    },
    apimachinery::pkg::util::intstr::IntOrString,
};
use kube::{Client, config::Kubeconfig};
use operator_testkit::{Harness, until};
use serde::Deserialize;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{ClusterExt, Program, ask_health, tool};

const ACCOUNT_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// What a distroless `cc` image has.
const LIBRARIES: [&str; 7] =
    ["ld-linux", "libc.", "libm.", "libgcc_s.", "libdl.", "libpthread.", "librt."];

/// One pod of a Deployment, with bubblewrap as its container runtime. The network is the host's.
pub struct SandboxedPod {
    pub program: Program,
    spec: PodSpec,
    /// Has a folder for each volume, and `account` for the ServiceAccount's files.
    files: TempDir,
}

impl SandboxedPod {
    /// Starts the pod, and waits until both probes pass. Each volume gets the files in `volume`.
    pub async fn start(
        harness: &Harness,
        deployment: &Value,
        binary: &str,
        volume: &[(&str, String)],
    ) -> Self {
        let deployment = Deployment::deserialize(deployment).unwrap();
        let spec = deployment.spec.unwrap().template.spec.unwrap();
        let files = tempfile::tempdir().unwrap();
        let mut bwrap =
            container_command(harness, &spec, binary, files.path(), volume, "first-token");
        let pod = Self { program: Program::spawn(&mut bwrap), spec, files };
        pod.until_probes_pass().await;
        pod
    }

    /// Runs the pod of a Job to its end.
    pub fn run_job(harness: &Harness, job: &Value, binary: &str) -> Output {
        let spec = PodSpec::deserialize(&job["spec"]["template"]["spec"]).unwrap();
        let files = tempfile::tempdir().unwrap();
        let token = job["metadata"]["uid"].as_str().unwrap();
        container_command(harness, &spec, binary, files.path(), &[], token).output().unwrap()
    }

    pub async fn until_probes_pass(&self) {
        let container = &self.spec.containers[0];
        for probe in [&container.liveness_probe, &container.readiness_probe] {
            let request = probe.as_ref().unwrap().http_get.as_ref().unwrap();
            let address = format!("address=127.0.0.1:{}", port_number(container, &request.port));
            until("a probe to pass", async || {
                let (code, _) = ask_health(&address, request.path.as_ref().unwrap()).await?;
                (code == 200).then_some(())
            })
            .await
            .unwrap();
        }
    }

    pub fn update_volume(&self, volume: &str, files: &[(&str, String)]) {
        replace_files(&self.files.path().join(volume), files);
    }

    /// Gives the pod a new token, and waits until the server refuses the old token.
    pub async fn rotate_token(&self, harness: &Harness) {
        let file = self.files.path().join("account/token");
        let old_token = fs::read_to_string(&file).unwrap();
        replace_file(&file, &issue_token(harness, &self.spec, "second-token"));
        harness.kubectl(&["delete", "secret", "first-token"]);

        let kubeconfig = harness.plane().kubeconfig_with(json!({"token": old_token}));
        let client = Client::try_from(Kubeconfig::deserialize(kubeconfig).unwrap()).unwrap();
        until("the old token to be refused", async || match client.list_api_groups().await {
            Err(kube::Error::Api(status)) if status.code == 401 => Some(()),
            _ => None,
        })
        .await
        .unwrap();
    }

    /// Sends SIGTERM to the container's process, which must succeed within the pod's grace period.
    pub async fn terminate(mut self) {
        let sandbox = self.program.id();
        let child = fs::read_to_string(format!("/proc/{sandbox}/task/{sandbox}/children")).unwrap();
        let sent = Command::new("sh").args(["-c", "kill -TERM $1", "sh", child.trim()]).status();
        assert!(sent.unwrap().success());

        let seconds = self.spec.termination_grace_period_seconds.unwrap();
        let grace_period = Duration::from_secs(seconds.try_into().unwrap());
        let exited = tokio::time::timeout(grace_period, self.program.exited()).await.unwrap();
        assert!(exited.unwrap().success());
    }
}

/// Runs the pod's container, whose volumes are folders in `files`. `token` names the Secret that its
/// token is bound to.
fn container_command(
    harness: &Harness,
    spec: &PodSpec,
    binary: &str,
    files: &Path,
    volume: &[(&str, String)],
    token: &str,
) -> Command {
    let container = &spec.containers[0];
    let mut bwrap = sandbox(spec);
    mount_image(&mut bwrap, binary);
    mount_account(&mut bwrap, harness, spec, &files.join("account"), token);
    for mount in container.volume_mounts.iter().flatten() {
        let folder = files.join(&mount.name);
        fs::create_dir(&folder).unwrap();
        replace_files(&folder, volume);
        bwrap.arg("--ro-bind").arg(folder).arg(&mount.mount_path);
    }
    let security = container.security_context.as_ref().unwrap();
    assert_eq!(security.read_only_root_filesystem, Some(true));
    bwrap.args(["--remount-ro", "/", "--chdir", "/", "/operator"]);
    // The kubelet reads `$$` as an escaped `$`.
    bwrap.args(container.args.iter().flatten().map(|argument| argument.replace("$$", "$")));
    set_environment(&mut bwrap, harness, container);
    bwrap
}

/// bubblewrap with an empty root, no capabilities, and the pod's user and group.
fn sandbox(spec: &PodSpec) -> Command {
    let security = spec.security_context.as_ref().unwrap();
    let user = security.run_as_user.unwrap();
    let group = security.run_as_group.unwrap();
    assert_ne!(user, 0);

    let mut bwrap = Command::new(tool("bubblewrap=0.11", "bwrap"));
    bwrap.env_clear();
    bwrap.args(["--unshare-user", "--unshare-pid", "--as-pid-1", "--die-with-parent"]);
    bwrap.args(["--cap-drop", "ALL", "--uid", &user.to_string(), "--gid", &group.to_string()]);
    bwrap.args(["--proc", "/proc", "--dev", "/dev"]);
    bwrap
}

/// Mounts the binary, and the shared libraries that it needs and the image would have.
fn mount_image(bwrap: &mut Command, binary: &str) {
    bwrap.args(["--ro-bind", binary, "/operator"]);
    let ldd = Command::new("ldd").arg(binary).output().unwrap();
    let linked = String::from_utf8(ldd.stdout).unwrap();
    for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
        assert!(LIBRARIES.iter().any(|known| library.contains(known)), "the image lacks {library}");
        bwrap.args(["--ro-bind", library, library]);
    }
}

fn mount_account(
    bwrap: &mut Command,
    harness: &Harness,
    spec: &PodSpec,
    folder: &Path,
    token: &str,
) {
    fs::create_dir(folder).unwrap();
    fs::copy(harness.plane().certificate_authority(), folder.join("ca.crt")).unwrap();
    replace_file(&folder.join("namespace"), harness.namespace());
    replace_file(&folder.join("token"), &issue_token(harness, spec, token));
    bwrap.arg("--ro-bind").arg(folder).arg(ACCOUNT_MOUNT);
}

fn set_environment(bwrap: &mut Command, harness: &Harness, container: &Container) {
    let url = harness.plane().url();
    let (host, port) = url.trim_start_matches("https://").rsplit_once(':').unwrap();
    bwrap.env("KUBERNETES_SERVICE_HOST", host).env("KUBERNETES_SERVICE_PORT", port);
    bwrap.env("HOSTNAME", "pod-0");
    for variable in container.env.iter().flatten() {
        bwrap.env(&variable.name, variable.value.as_ref().unwrap());
    }
}

/// The number of the container's port that a probe names.
fn port_number(container: &Container, port: &IntOrString) -> i32 {
    let IntOrString::String(name) = port else { panic!("the probe's port has no name") };
    let mut ports = container.ports.iter().flatten();
    ports.find(|port| port.name.as_ref() == Some(name)).unwrap().container_port
}

/// A token of the pod's ServiceAccount. Deleting the Secret `secret` revokes the token.
fn issue_token(harness: &Harness, spec: &PodSpec, secret: &str) -> String {
    harness.kubectl(&["create", "secret", "generic", secret]);
    let account = spec.service_account_name.as_ref().unwrap();
    let name = format!("--bound-object-name={secret}");
    let token = harness.kubectl(&["create", "token", account, "--bound-object-kind=Secret", &name]);
    token.trim().into()
}

fn replace_files(folder: &Path, files: &[(&str, String)]) {
    for (name, content) in files {
        replace_file(&folder.join(name), content);
    }
}

/// Writes and renames, as the kubelet does, so that a reader never sees half a file.
fn replace_file(file: &Path, content: &str) {
    fs::write(file.with_extension("new"), content).unwrap();
    fs::rename(file.with_extension("new"), file).unwrap();
}
