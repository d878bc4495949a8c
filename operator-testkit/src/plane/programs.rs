//! Starts and stops the programs of a control plane: etcd, kube-apiserver and
//! kube-controller-manager.
//!
//! Each program runs in the control plane's folder, so its flags name files by relative paths. A
//! program that is restarted keeps its ports and its data.

use std::{fs, path::PathBuf, process::Command, time::Duration};

use kube::Client;
use parking_lot::Mutex;

use super::ControlPlane;
use crate::{Error, Process, binaries, error::Doing, until_within};

/// How long kube-apiserver may take to become ready.
const START_LIMIT: Duration = Duration::from_secs(120);

/// The flags that are the same for every control plane.
const API_SERVER_FLAGS: &[&str] = &[
    "--bind-address=127.0.0.1",
    "--advertise-address=127.0.0.1",
    // The Service `kubernetes` cannot have a loopback address as its endpoint.
    "--endpoint-reconciler-type=none",
    "--cert-dir=.",
    "--tls-cert-file=server.crt",
    "--tls-private-key-file=server.key",
    "--client-ca-file=clients.crt",
    "--token-auth-file=tokens.csv",
    "--authorization-mode=RBAC",
    "--service-account-key-file=accounts.pub",
    "--service-account-signing-key-file=accounts.key",
    "--service-account-issuer=https://kubernetes.default.svc",
    "--service-cluster-ip-range=127.0.100.0/24",
    // No controller makes the ServiceAccount `default`, without which this plugin refuses pods.
    "--disable-admission-plugins=ServiceAccount",
    "--audit-policy-file=audit-policy.json",
    "--audit-log-path=audit.log",
    // The size is in megabytes. The log is read by offset, so it must never be rotated.
    "--audit-log-maxsize=100000",
];

impl ControlPlane {
    /// Kills the API server.
    pub fn stop_api_server(&self) {
        // Dropping a `Process` kills it.
        *self.api_server.lock() = None;
    }

    /// Starts the API server at its address, and waits until it is ready. If the server is running,
    /// it is killed first.
    ///
    /// # Errors
    /// If the server does not become ready; the message has the end of its log.
    pub async fn start_api_server(&self) -> Result<(), Error> {
        self.stop_api_server();
        let mut command = self.command("kube-apiserver")?;
        command.arg(format!("--secure-port={}", self.ports.api_server));
        command.arg(format!("--etcd-servers=http://127.0.0.1:{}", self.ports.etcd_clients));
        command.args(API_SERVER_FLAGS).args(&self.flags);
        let process = Process::spawn(&mut command, self.path("kube-apiserver.log"))?;
        *self.api_server.lock() = Some(process);
        self.until_ready().await
    }

    /// Waits until the API server is ready. Fails at once if etcd or the API server exits.
    async fn until_ready(&self) -> Result<(), Error> {
        let client = self.client()?;
        // `Some` ends the wait, with success or with the error of a program that has exited.
        let check = async || {
            if let Err(exited) = self.check_running() {
                return Some(Err(exited));
            }
            if is_ready(&client).await { Some(Ok(())) } else { None }
        };
        match until_within(START_LIMIT, "kube-apiserver to be ready", check).await {
            Ok(ready_or_exited) => ready_or_exited,
            Err(timeout) => {
                let log = self.api_server.lock().as_ref().map(Process::last_lines);
                Err(Error::Other(format!("{timeout}:\n{}", log.unwrap_or_default())))
            }
        }
    }

    /// Fails if etcd or the API server has exited by itself.
    fn check_running(&self) -> Result<(), Error> {
        check_not_exited("etcd", &self.etcd)?;
        check_not_exited("kube-apiserver", &self.api_server)
    }

    pub(super) fn start_etcd(&self) -> Result<(), Error> {
        let clients = format!("http://127.0.0.1:{}", self.ports.etcd_clients);
        let peers = format!("http://127.0.0.1:{}", self.ports.etcd_peers);
        let mut command = self.command("etcd")?;
        command.args(["--data-dir=etcd", "--unsafe-no-fsync"]);
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command.arg(format!("--initial-cluster=default={peers}"));
        if cfg!(target_arch = "aarch64") {
            // Older releases of etcd refuse to start on ARM without this variable.
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        *self.etcd.lock() = Some(Process::spawn(&mut command, self.path("etcd.log"))?);
        Ok(())
    }

    /// Starts kube-controller-manager, with only the controllers that delete things.
    pub(super) fn start_controllers(&mut self) -> Result<(), Error> {
        let mut command = self.command("kube-controller-manager")?;
        command.args(["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]);
        command.arg("--controllers=garbagecollector,namespace");
        self.controllers = Some(Process::spawn(&mut command, self.path("controllers.log"))?);
        Ok(())
    }

    /// Copies etcd's data for [`restore_etcd`](Self::restore_etcd). etcd and the API server
    /// restart for that.
    ///
    /// # Errors
    /// If the copy or the restart fails.
    #[doc(hidden)]
    pub async fn back_up_etcd(&self) -> Result<(), Error> {
        self.copy_etcd("etcd", "etcd-backup").await
    }

    /// Takes etcd back to the last backup, revision and all.
    ///
    /// # Errors
    /// If there is no backup, or the restart fails.
    #[doc(hidden)]
    pub async fn restore_etcd(&self) -> Result<(), Error> {
        self.copy_etcd("etcd-backup", "etcd").await
    }

    /// Stops the control plane, replaces the data folder `to` with a copy of `from`, and starts the
    /// control plane again.
    async fn copy_etcd(&self, from: &str, to: &str) -> Result<(), Error> {
        self.stop_api_server();
        let etcd = self.etcd.lock().take();
        if let Some(mut etcd) = etcd {
            // etcd runs without fsync, so only a clean exit writes all of its data.
            etcd.terminate();
            etcd.exited().await?;
        }
        let _ = fs::remove_dir_all(self.path(to));
        let copied = Command::new("cp").args(["-R", from, to]).current_dir(&self.folder).status();
        if !copied.doing("run cp")?.success() {
            return Err(Error::Other(format!("cannot copy {from} to {to}")));
        }
        self.start_etcd()?;
        self.start_api_server().await
    }

    /// The absolute path of an installed program. A relative path would not be found from the
    /// control plane's folder.
    pub(super) fn program(&self, name: &str) -> Result<PathBuf, Error> {
        let Some(path) = binaries::program(&self.binaries, name) else {
            let folder = self.binaries.display();
            return Err(Error::Other(format!(
                "{name} is neither in {folder} nor on PATH; conda-forge has it"
            )));
        };
        std::path::absolute(path).doing(format_args!("find {name}"))
    }

    /// A command that runs an installed program in the control plane's folder.
    fn command(&self, name: &str) -> Result<Command, Error> {
        let mut command = Command::new(self.program(name)?);
        command.current_dir(&self.folder);
        Ok(command)
    }
}

/// Fails, with the end of the program's log, if the program was started and has exited.
fn check_not_exited(name: &str, process: &Mutex<Option<Process>>) -> Result<(), Error> {
    if let Some(process) = process.lock().as_mut()
        && let Some(status) = process.status()
    {
        let log = process.last_lines();
        return Err(Error::Other(format!("{name} ended with {status}:\n{log}")));
    }
    Ok(())
}

/// Whether the API server reports ready and has the namespace `default`. Tests need that namespace,
/// and the server may create it only after it reports ready.
async fn is_ready(client: &Client) -> bool {
    answers(client, "/readyz").await && answers(client, "/api/v1/namespaces/default").await
}

/// Whether a GET of `path` succeeds.
async fn answers(client: &Client, path: &str) -> bool {
    let Ok(request) = http::Request::get(path).body(Vec::new()) else { return false };
    client.request_text(request).await.is_ok()
}
