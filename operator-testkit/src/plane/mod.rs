//! etcd and kube-apiserver on loopback.

use std::{
    collections::VecDeque,
    fs,
    net::TcpListener,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::Duration,
};

use kube::{Client, Config, config::Kubeconfig};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Audited, Error, Process,
    audit::{self, AuditLog},
    binaries,
    certificates::Authority,
    error::Doing,
    process::Watchdog,
    until_within,
};

const A_YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
const START_LIMIT: Duration = Duration::from_secs(120);

/// How a [`ControlPlane`] is to be started.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ControlPlaneBuilder {
    /// `Some` to run kube-controller-manager; `Some(true)` if a missing binary is an error.
    controllers: Option<bool>,
    flags: Vec<String>,
}

/// A real API server with an empty etcd. It has no nodes, so pods never run.
///
/// Its processes and files are removed when it is dropped or this process ends, even by a panic or
/// a signal.
pub struct ControlPlane {
    // Fields are dropped in this order, which matters.
    controllers: Option<Process>,
    server: Mutex<Option<Process>>,
    etcd: Mutex<Option<Process>>,
    folder: TempDir,
    _janitor: Watchdog,
    binaries: PathBuf,
    flags: Vec<String>,
    /// The API server's port, then etcd's client and peer ports.
    ports: [u16; 3],
    admin_token: String,
    clients: Authority,
    audit: Mutex<AuditLog>,
}

impl ControlPlaneBuilder {
    /// Also runs kube-controller-manager's garbage collector and namespace controller.
    /// conda-forge has that program, and the envtest archive does not.
    pub fn garbage_collection(self) -> Self {
        Self { controllers: Some(true), ..self }
    }

    /// The same if that program is there, and nothing otherwise.
    pub fn garbage_collection_if_available(self) -> Self {
        Self { controllers: Some(false), ..self }
    }

    /// Adds a flag for kube-apiserver.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Starts it, installing the programs first if need be.
    ///
    /// # Errors
    /// If they cannot be had, or do not come up.
    pub async fn start(self) -> Result<ControlPlane, Error> {
        let binaries =
            binaries::find_or_install().map_err(|error| Error::Other(format!("{error:#}")))?;
        let mut attempts = 1..3;
        loop {
            match self.start_once(binaries.clone()).await {
                Err(error)
                    if error.to_string().contains("address already in use")
                        && attempts.next().is_some() => {}
                started => return started,
            }
        }
    }

    pub(crate) fn start_once_for_all(
        self,
        shared: &'static OnceLock<Result<ControlPlane, Error>>,
    ) -> Result<&'static ControlPlane, Error> {
        let start = || runtime()?.block_on(self.start());
        let panicked = |_| Err(Error::Other("the control plane's start panicked".into()));
        // On a thread of its own, since the caller's may be inside a runtime.
        let shared =
            shared.get_or_init(|| std::thread::spawn(start).join().unwrap_or_else(panicked));
        shared.as_ref().map_err(|error| Error::Other(error.to_string()))
    }

    async fn start_once(&self, binaries: PathBuf) -> Result<ControlPlane, Error> {
        let folder = TempDir::with_prefix("operator-testkit-").doing("make a temporary folder")?;
        let mut plane = ControlPlane {
            controllers: None,
            server: Mutex::default(),
            etcd: Mutex::default(),
            _janitor: Watchdog::new("sleep 1; rm -rf \"$1\"", folder.path())?,
            folder,
            binaries,
            flags: self.flags.clone(),
            ports: [free_port()?, free_port()?, free_port()?],
            admin_token: secret()?,
            clients: Authority::new()?,
            audit: Mutex::default(),
        };
        let signer = rcgen::KeyPair::generate().doing("make a key")?;
        plane.write("accounts.key", signer.serialize_pem())?;
        plane.write("accounts.pub", signer.public_key_pem())?;
        plane.write("clients.crt", plane.clients.pem())?;
        plane.write("tokens.csv", format!("{},admin,admin,system:masters\n", plane.admin_token))?;
        plane.write("audit-policy.json", audit::POLICY)?;
        plane.write(
            "kubeconfig",
            plane.kubeconfig_with(json!({"token": plane.admin_token})).to_string(),
        )?;
        plane.replace_certificate_authority()?;
        plane.start_etcd()?;
        plane.start_api_server().await?;
        let is_available = || plane.program("kube-controller-manager").is_ok();
        if self.controllers.is_some_and(|required| required || is_available()) {
            let mut command = plane.command("kube-controller-manager")?;
            command.args(["--kubeconfig=kubeconfig", "--secure-port=0", "--leader-elect=false"]);
            command.arg("--controllers=garbagecollector,namespace");
            plane.controllers = Some(Process::spawn(&mut command, plane.path("controllers.log"))?);
        }
        Ok(plane)
    }
}

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start a runtime")
}

pub(crate) fn secret() -> Result<String, Error> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new()).doing("make a token")?;
    Ok(format!("{:032x}", u128::from_le_bytes(random.expose())))
}

/// Picks a port below the ephemeral range, so that a restarted server finds its port still free.
pub(crate) fn free_port() -> Result<u16, Error> {
    // These may not be bound yet, or not while their owner restarts.
    static RECENT: Mutex<VecDeque<u16>> = Mutex::new(VecDeque::new());
    let mut recent = RECENT.lock();
    let mut candidates = std::iter::repeat_with(|| fastrand::u16(15_000..32_000)).take(1000);
    let free = candidates
        .find(|port| !recent.contains(port) && TcpListener::bind(("127.0.0.1", *port)).is_ok());
    let port = free.ok_or_else(|| Error::Other("no loopback port is free".into()))?;
    recent.push_front(port);
    recent.truncate(4000);
    Ok(port)
}

impl ControlPlane {
    /// Starts a private control plane, for a test that stops or breaks it.
    ///
    /// # Errors
    /// As [`ControlPlaneBuilder::start`].
    pub async fn start() -> Result<Self, Error> {
        Self::builder().start().await
    }

    /// A builder, for other settings.
    pub fn builder() -> ControlPlaneBuilder {
        ControlPlaneBuilder::default()
    }

    /// The one that all tests of this process share. The first call starts it.
    ///
    /// # Errors
    /// As [`ControlPlaneBuilder::start`].
    pub fn shared() -> Result<&'static Self, Error> {
        static SHARED: OnceLock<Result<ControlPlane, Error>> = OnceLock::new();
        Self::builder().start_once_for_all(&SHARED)
    }

    /// Whether owned objects and deleted namespaces are garbage-collected, as in a full cluster.
    pub fn collects_garbage(&self) -> bool {
        self.controllers.is_some()
    }

    /// The API server's URL.
    pub fn url(&self) -> String {
        format!("https://127.0.0.1:{}", self.ports[0])
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.path("kubeconfig")
    }

    /// The CA that signed the server's certificate, as a PEM file.
    pub fn certificate_authority(&self) -> PathBuf {
        self.path("ca.crt")
    }

    /// A kubeconfig for this server, with `user` as its user's entry.
    #[doc(hidden)]
    pub fn kubeconfig_with(&self, user: Value) -> Value {
        kubeconfig(
            json!({"server": self.url(), "certificate-authority": self.certificate_authority()}),
            user,
        )
    }

    /// An administrator's client, for the runtime that calls this.
    ///
    /// # Errors
    /// If the plane's files have been tampered with.
    pub fn client(&self) -> Result<Client, Error> {
        client(self.kubeconfig_with(json!({"token": self.admin_token})))
    }

    /// kubectl, as the administrator.
    ///
    /// # Errors
    /// If there is no kubectl beside the server or on PATH.
    pub fn kubectl(&self) -> Result<Command, Error> {
        let mut command = Command::new(self.program("kubectl")?);
        command
            .env("KUBECONFIG", self.kubeconfig())
            .env("KUBECACHEDIR", self.path("kubectl-cache"));
        Ok(command)
    }

    /// A client certificate for `user` and its key, as PEM.
    ///
    /// # Errors
    /// If no key can be made.
    #[doc(hidden)]
    pub fn client_certificate(
        &self,
        user: &str,
        life: Duration,
    ) -> Result<(String, String), Error> {
        self.clients.issue(user, life)
    }

    /// The requests of the user with this name, oldest first. The server logs each just after its
    /// reply. It logs none of the administrator's, so count those of a [`user`](Self::user).
    pub fn requests_by(&self, user: &str) -> Vec<Audited> {
        let mut audit = self.audit.lock();
        // There is no file before the first request.
        let _ = audit.catch_up(&self.path("audit.log"));
        audit.requests.iter().filter(|request| request.user == user).cloned().collect()
    }

    /// Kills the API server.
    pub fn stop_api_server(&self) {
        self.server.lock().take();
    }

    /// Starts the API server at its address, after killing one that runs, and waits until it is
    /// ready.
    ///
    /// # Errors
    /// If it does not come up; the text has the end of its log.
    pub async fn start_api_server(&self) -> Result<(), Error> {
        self.stop_api_server();
        let mut command = self.command("kube-apiserver")?;
        command
            .arg(format!("--secure-port={}", self.ports[0]))
            .arg(format!("--etcd-servers=http://127.0.0.1:{}", self.ports[1]))
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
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
                "--disable-admission-plugins=ServiceAccount",
                "--audit-policy-file=audit-policy.json",
                "--audit-log-path=audit.log",
                "--audit-log-maxsize=100000",
            ]);
        *self.server.lock() =
            Some(Process::spawn(command.args(&self.flags), self.path("kube-apiserver.log"))?);
        let client = self.client()?;
        let answers = async |path| {
            client
                .request_text(http::Request::get(path).body(Vec::new()).unwrap_or_default())
                .await
                .is_ok()
        };
        let ready = until_within(START_LIMIT, "kube-apiserver to be ready", async || {
            for (name, process) in [("etcd", &self.etcd), ("kube-apiserver", &self.server)] {
                if let Some(process) = process.lock().as_mut()
                    && let Some(status) = process.status()
                {
                    let log = process.last_lines();
                    return Some(Err(Error::Other(format!("{name} ended with {status}:\n{log}"))));
                }
            }
            (answers("/readyz").await && answers("/api/v1/namespaces/default").await)
                .then_some(Ok(()))
        });
        ready.await.map_err(|error| {
            Error::Other(format!(
                "{error}:\n{}",
                self.server.lock().as_ref().map(Process::last_lines).unwrap_or_default()
            ))
        })?
    }

    /// Gives the server a certificate from a new CA, and rewrites the CA's file. Restart it next.
    ///
    /// # Errors
    /// If the files cannot be written.
    #[doc(hidden)]
    pub fn replace_certificate_authority(&self) -> Result<(), Error> {
        let authority = Authority::new()?;
        let (certificate, key) = authority.issue("kube-apiserver", A_YEAR)?;
        self.write("server.crt", certificate)?;
        self.write("server.key", key)?;
        self.write("ca.crt", authority.pem())
    }

    /// Copies etcd's data for [`restore_etcd`](Self::restore_etcd). The plane restarts for that.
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

    fn start_etcd(&self) -> Result<(), Error> {
        let [clients, peers] =
            [1, 2].map(|index| format!("http://127.0.0.1:{}", self.ports[index]));
        let mut command = self.command("etcd")?;
        command.args(["--data-dir=etcd", "--unsafe-no-fsync"]);
        command.args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients]);
        command.args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers]);
        command.arg(format!("--initial-cluster=default={peers}"));
        if cfg!(target_arch = "aarch64") {
            command.env("ETCD_UNSUPPORTED_ARCH", "arm64");
        }
        *self.etcd.lock() = Some(Process::spawn(&mut command, self.path("etcd.log"))?);
        Ok(())
    }

    fn program(&self, name: &str) -> Result<PathBuf, Error> {
        let Some(path) = binaries::program(&self.binaries, name) else {
            let folder = self.binaries.display();
            return Err(Error::Other(format!(
                "{name} is neither in {folder} nor on PATH; conda-forge has it"
            )));
        };
        std::path::absolute(path).doing(format_args!("find {name}"))
    }

    fn command(&self, name: &str) -> Result<Command, Error> {
        let mut command = Command::new(self.program(name)?);
        command.current_dir(&self.folder);
        Ok(command)
    }

    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<(), Error> {
        fs::write(self.path(name), content).doing(format_args!("write {name}"))
    }
}

pub(crate) fn kubeconfig(cluster: Value, user: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "testkit",
        "contexts": [{"name": "testkit", "context": {"cluster": "testkit", "user": "testkit"}}],
        "clusters": [{"name": "testkit", "cluster": cluster}],
        "users": [{"name": "testkit", "user": user}],
    })
}

pub(crate) fn client(kubeconfig: Value) -> Result<Client, Error> {
    let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig).doing("read the kubeconfig")?;
    let mut config = Config::try_from(kubeconfig).doing("use the kubeconfig")?;
    // A test must see each fault that it injects, and loopback needs no proxy.
    config.default_retry = false;
    config.proxy_url = None;
    config.root_cert.get_or_insert_default();
    Ok(Client::try_from(config)?)
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a_port_that_is_not_bound_yet_is_not_picked_again() {
        let ports: HashSet<_> = (0..1000).map(|_| free_port().unwrap()).collect();
        assert_eq!(ports.len(), 1000);
    }
}
