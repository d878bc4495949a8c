//! Starts the node's programs in order, and waits until a pod could run.
//!
//! Nothing here stops a program. They all end with the node's PID namespace.

use std::{
    fs::{self, File},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};

use super::{
    Image, STATE, conda_prefix, debian_root,
    isolation::{NODE_ADDRESS, POD_RANGE, SERVICE_RANGE},
    shell::{command, output},
};
use crate::progress;

const START_LIMIT: Duration = Duration::from_secs(120);
const POLL_PAUSE: Duration = Duration::from_millis(200);
/// The image that holds each pod's namespaces. `containerd.toml` names it too.
const PAUSE_IMAGE: &str = "local.test/pause:1";

const CONFIG_FILES: [(&str, &str); 6] = [
    ("Corefile", include_str!("config/Corefile")),
    ("containerd.toml", include_str!("config/containerd.toml")),
    ("kubeconfig", include_str!("config/kubeconfig.yaml")),
    ("kubelet.yaml", include_str!("config/kubelet.yaml")),
    ("cni/pods.conflist", include_str!("config/pods.conflist")),
    // Nothing outside the node can reach its API server, so the token need not be secret.
    ("tokens.csv", "admin,admin,admin,system:masters\n"),
];

/// The kubeconfig of the node's administrator.
pub fn kubeconfig() -> PathBuf {
    Path::new(STATE).join("kubeconfig")
}

pub(super) fn kubectl_cache() -> PathBuf {
    Path::new(STATE).join("kubectl-cache")
}

/// Each program's output goes to a file in `logs`.
pub(super) fn start(logs: &Path) -> Result<()> {
    let _starting = progress::report("starting the node");
    write_files()?;
    let mut node = Programs { logs, running: Vec::new() };

    node.spawn(command("etcd --data-dir=etcd --unsafe-no-fsync"))?;
    node.spawn(command("containerd --config=containerd.toml"))?;
    node.spawn(api_server())?;
    node.until_succeeds(command("ctr version"))?;
    Image::new(PAUSE_IMAGE)?.busybox()?.load(&["sleep", "2147483647"])?;
    node.until_succeeds(kubectl("get --raw /readyz"))?;

    node.spawn(controller_manager())?;
    node.spawn(command("kube-scheduler --kubeconfig=kubeconfig --leader-elect=false"))?;
    node.spawn(kubelet())?;
    node.spawn(core_dns())?;
    node.until_succeeds(kubectl("wait node/node --for=condition=Ready --timeout=1s"))?;
    node.spawn(kube_proxy())?;
    node.until_succeeds(command("nft list table ip kube-proxy"))?;
    node.until_succeeds(kubectl("get serviceaccount default"))
}

fn write_files() -> Result<()> {
    let state = Path::new(STATE);
    fs::create_dir(state.join("cni"))?;
    for (name, text) in CONFIG_FILES {
        fs::write(state.join(name), text)?;
    }
    symlink(debian_root().join("usr/lib/cni"), state.join("cni-plugins"))?;
    // This key signs the tokens of ServiceAccounts.
    let mut openssl = Command::new(conda_prefix().join("bin/openssl"));
    output(openssl.args(["genrsa", "-out", "accounts.key", "2048"]).current_dir(state))?;
    Ok(())
}

fn api_server() -> Command {
    command(&format!(
        "kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address={NODE_ADDRESS} \
         --cert-dir=certs --token-auth-file=tokens.csv --authorization-mode=RBAC \
         --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
         --service-account-issuer=https://kubernetes.default.svc \
         --service-cluster-ip-range={SERVICE_RANGE} --kubelet-preferred-address-types=InternalIP"
    ))
}

/// The default rate of 20 requests a second would hold up tests that run side by side.
fn controller_manager() -> Command {
    command(&format!(
        "kube-controller-manager --kubeconfig=kubeconfig --leader-elect=false --secure-port=0 \
         --root-ca-file=certs/apiserver.crt --service-account-private-key-file=accounts.key \
         --flex-volume-plugin-dir={STATE}/volume-plugins --kube-api-qps=200 --kube-api-burst=200 \
         --pvclaimbinder-sync-period=2s"
    ))
}

fn kubelet() -> Command {
    command(&format!(
        "kubelet --config=kubelet.yaml --kubeconfig=kubeconfig --hostname-override=node \
         --node-ip={NODE_ADDRESS}"
    ))
}

/// The zeros keep kube-proxy from changing settings of the machine's kernel.
fn kube_proxy() -> Command {
    command(&format!(
        "kube-proxy --kubeconfig=kubeconfig --hostname-override=node --proxy-mode=nftables \
         --cluster-cidr={POD_RANGE} --oom-score-adj=0 --conntrack-max-per-core=0 \
         --conntrack-tcp-timeout-established=0 --conntrack-tcp-timeout-close-wait=0"
    ))
}

fn core_dns() -> Command {
    Command::new(conda_prefix().join("bin/coredns"))
}

fn kubectl(arguments: &str) -> Command {
    let mut kubectl = command(&format!("kubectl {arguments}"));
    kubectl.env("KUBECONFIG", kubeconfig()).env("KUBECACHEDIR", kubectl_cache());
    kubectl
}

struct Programs<'a> {
    logs: &'a Path,
    /// Each program with the path of its log.
    running: Vec<(Child, PathBuf)>,
}

impl Programs<'_> {
    fn spawn(&mut self, mut command: Command) -> Result<()> {
        let program = PathBuf::from(command.get_program());
        let name = program.file_name().context("a program has no name")?;
        let path = self.logs.join(name).with_extension("log");
        let log =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        command.current_dir(STATE).stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
        let child = command.spawn().with_context(|| format!("cannot run {}", name.display()))?;
        self.running.push((child, path));
        Ok(())
    }

    /// Runs `check` again and again until it succeeds. Fails at once if a program has ended.
    fn until_succeeds(&mut self, mut check: Command) -> Result<()> {
        let began = Instant::now();
        while let Err(error) = output(&mut check) {
            for (child, log) in &mut self.running {
                if let Some(status) = child.try_wait()? {
                    bail!("a program of the node ended with {status}; see {}", log.display());
                }
            }
            if began.elapsed() > START_LIMIT {
                bail!("the node does not start: {error}; see {}", self.logs.display());
            }
            thread::sleep(POLL_PAUSE);
        }
        Ok(())
    }
}
