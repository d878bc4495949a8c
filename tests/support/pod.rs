use std::{fs, path::Path, process::Command};

use operator_testkit::until;
use serde_json::Value;
use tempfile::TempDir;

use crate::{ClusterExt, Duration, Harness, Program, ask_health, tool};

const ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
/// What a distroless `cc` image has.
const LIBRARIES: [&str; 7] =
    ["ld-linux", "libc.", "libm.", "libgcc_s.", "libdl.", "libpthread.", "librt."];

/// Plays the kubelet for one pod of a Deployment, with bubblewrap for the container. The network is
/// the host's.
pub struct SandboxedPod {
    pub program: Program,
    spec: Value,
    /// A folder for each volume, and `account`.
    files: TempDir,
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// As the kubelet does it, so that a reader never sees half a file.
fn replace(file: &Path, content: &str) {
    fs::write(file.with_extension("new"), content).unwrap();
    fs::rename(file.with_extension("new"), file).unwrap();
}

/// A token of the pod's account that lasts as long as the Secret `anchor`.
fn token(harness: &Harness, spec: &Value, anchor: &str) -> String {
    harness.kubectl(&["create", "secret", "generic", anchor]);
    let bound = ["--bound-object-kind=Secret", "--bound-object-name", anchor];
    harness
        .kubectl(&[&["create", "token", text(&spec["serviceAccountName"])], &bound[..]].concat())
        .trim()
        .into()
}

impl SandboxedPod {
    /// Waits until both probes pass. `volume` is the content of each volume.
    pub async fn start(
        harness: &Harness,
        deployment: &Value,
        binary: &str,
        volume: &[(&str, String)],
    ) -> Self {
        let (spec, files) =
            (deployment["spec"]["template"]["spec"].clone(), tempfile::tempdir().unwrap());
        let (container, account) = (&spec["containers"][0], files.path().join("account"));
        fs::create_dir(&account).unwrap();
        fs::copy(harness.plane().certificate_authority(), account.join("ca.crt")).unwrap();
        replace(&account.join("namespace"), harness.namespace());
        replace(&account.join("token"), &token(harness, &spec, "first-token"));

        let mut command = Command::new(tool("bubblewrap=0.11", "bwrap"));
        command.env_clear().args([
            "--unshare-user",
            "--unshare-pid",
            "--as-pid-1",
            "--die-with-parent",
            "--cap-drop",
            "ALL",
        ]);
        assert_ne!(spec["securityContext"]["runAsUser"].as_u64().unwrap(), 0);
        for (flag, member) in [("--uid", "runAsUser"), ("--gid", "runAsGroup")] {
            command.args([flag, &spec["securityContext"][member].to_string()]);
        }
        command
            .args([
                "--proc",
                "/proc",
                "--dev",
                "/dev",
                "--ro-bind",
                binary,
                "/operator",
                "--ro-bind",
            ])
            .arg(&account)
            .arg(ACCOUNT);
        let linked =
            String::from_utf8(Command::new("ldd").arg(binary).output().unwrap().stdout).unwrap();
        for library in linked.split_whitespace().filter(|word| word.starts_with('/')) {
            assert!(
                LIBRARIES.iter().any(|known| library.contains(known)),
                "the image lacks {library}"
            );
            command.args(["--ro-bind", library, library]);
        }
        for mount in items(&container["volumeMounts"]) {
            let folder = files.path().join(text(&mount["name"]));
            fs::create_dir(&folder).unwrap();
            volume.iter().for_each(|(name, content)| replace(&folder.join(name), content));
            command.arg("--ro-bind").arg(folder).arg(text(&mount["mountPath"]));
        }
        assert_eq!(container["securityContext"]["readOnlyRootFilesystem"], true);
        command.args(["--remount-ro", "/", "--chdir", "/", "/operator"]);
        command.args(items(&container["args"]).map(|argument| text(argument).replace("$$", "$")));
        let url = harness.plane().url();
        let (host, port) = url.trim_start_matches("https://").rsplit_once(':').unwrap();
        command.envs([
            ("KUBERNETES_SERVICE_HOST", host),
            ("KUBERNETES_SERVICE_PORT", port),
            ("HOSTNAME", "pod-0"),
        ]);
        command.envs(
            items(&container["env"])
                .map(|variable| (text(&variable["name"]), text(&variable["value"]))),
        );

        let pod = Self { program: Program::spawn(&mut command), spec, files };
        pod.until_probes_pass().await;
        pod
    }

    pub async fn until_probes_pass(&self) {
        let container = &self.spec["containers"][0];
        for probe in ["livenessProbe", "readinessProbe"].map(|probe| &container[probe]["httpGet"]) {
            let port =
                items(&container["ports"]).find(|port| port["name"] == probe["port"]).unwrap();
            let address = format!("address=127.0.0.1:{}", port["containerPort"]);
            let passes = async || {
                ask_health(&address, text(&probe["path"])).await.filter(|(code, _)| *code == 200)
            };
            until("a probe to pass", passes).await.unwrap();
        }
    }

    pub fn update_volume(&self, volume: &str, files: &[(&str, String)]) {
        files.iter().for_each(|(name, content)| {
            replace(&self.files.path().join(volume).join(name), content)
        });
    }

    /// Gives it a new token, and waits until the server refuses the old one.
    pub async fn rotate_token(&self, harness: &Harness) {
        let file = self.files.path().join("account/token");
        let old = fs::read_to_string(&file).unwrap();
        replace(&file, &token(harness, &self.spec, "second-token"));
        harness.kubectl(&["delete", "secret", "first-token"]);
        let kubeconfig = self.files.path().join("old-kubeconfig");
        fs::write(
            &kubeconfig,
            harness.plane().kubeconfig_with(serde_json::json!({"token": old})).to_string(),
        )
        .unwrap();
        let is_refused = async || {
            let output = harness
                .plane()
                .kubectl()
                .unwrap()
                .arg("--kubeconfig")
                .arg(&kubeconfig)
                .args(["get", "--raw", "/api"])
                .output();
            tokio::time::sleep(Duration::from_millis(500)).await;
            String::from_utf8_lossy(&output.unwrap().stderr).contains("Unauthorized").then_some(())
        };
        until("the old token to be refused", is_refused).await.unwrap();
    }

    /// Sends SIGTERM to the container's process, which must end well within the pod's grace period.
    pub async fn terminate(mut self) {
        let sandbox = self.program.id();
        let inside =
            fs::read_to_string(format!("/proc/{sandbox}/task/{sandbox}/children")).unwrap();
        assert!(
            Command::new("sh")
                .args(["-c", "kill -TERM $1", "sh", inside.trim()])
                .status()
                .unwrap()
                .success()
        );
        let grace =
            Duration::from_secs(self.spec["terminationGracePeriodSeconds"].as_u64().unwrap());
        assert!(
            tokio::time::timeout(grace, self.program.exited()).await.unwrap().unwrap().success()
        );
    }
}
