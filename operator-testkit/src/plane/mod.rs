//! A real Kubernetes control plane for tests: etcd and kube-apiserver on loopback.
//!
//! A mock of the API server would miss what operators get wrong most: conflicts, finalizers, RBAC,
//! validation and the order of watch events. Each control plane has its own ports, credentials and
//! temporary folder, so several can run side by side, and none leaves anything behind.
//!
//! This file has what a test asks of a running control plane. `builder.rs` makes the first start,
//! and `programs.rs` starts and stops each program.

mod access;
mod builder;
mod ports;
mod programs;

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
    time::Duration,
};

use kube::Client;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

pub use self::builder::ControlPlaneBuilder;
use self::ports::Ports;
pub(crate) use self::{
    access::{client, kubeconfig, random_token},
    ports::free_port,
};
use crate::{
    Audited, Error, Process, audit::AuditLog, certificates::Authority, error::Doing,
    process::Watchdog,
};

const SERVER_CERTIFICATE_LIFE: Duration = Duration::from_secs(365 * 24 * 3600);

/// A real API server with an empty etcd. It has no nodes, so pods never run.
///
/// Its processes and files are removed when it is dropped or this process ends, even by a panic or
/// a signal.
pub struct ControlPlane {
    // Fields are dropped from first to last. So each program is killed before the program that it
    // depends on, and the folder is removed once nothing writes to it.
    /// kube-controller-manager, if the builder asked for garbage collection.
    controllers: Option<Process>,
    /// kube-apiserver; `None` while a test has stopped it.
    api_server: Mutex<Option<Process>>,
    /// etcd; `None` while its data is being copied for a backup or a restore.
    etcd: Mutex<Option<Process>>,
    /// Has the keys, kubeconfigs and logs, and etcd's data.
    folder: TempDir,
    /// Removes the folder if the test's process is killed.
    _folder_watchdog: Watchdog,
    /// The folder that the programs are installed in.
    binaries: PathBuf,
    /// The test's own flags for kube-apiserver.
    flags: Vec<String>,
    ports: Ports,
    admin_token: String,
    /// The CA whose client certificates the API server accepts.
    client_authority: Authority,
    audit: Mutex<AuditLog>,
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

    /// The control plane that all tests of this process share. The first call starts it.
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
        format!("https://127.0.0.1:{}", self.ports.api_server)
    }

    /// An administrator's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.path("kubeconfig")
    }

    /// The CA that signed the server's certificate, as a PEM file.
    pub fn certificate_authority(&self) -> PathBuf {
        self.path("ca.crt")
    }

    /// A kubeconfig for this server, whose user has the fields `user`, such as `token`.
    #[doc(hidden)]
    pub fn kubeconfig_with(&self, user: Value) -> Value {
        let authority = self.certificate_authority();
        kubeconfig(json!({"server": self.url(), "certificate-authority": authority}), user)
    }

    /// An administrator's client, for the runtime that calls this.
    ///
    /// # Errors
    /// If the control plane's files have been tampered with.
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
        let issued = self.client_authority.issue(user, life)?;
        Ok((issued.certificate, issued.key))
    }

    /// The requests of the user with this name, oldest first. The server logs each request just
    /// after its reply. It logs none of the administrator's, so count those of a
    /// [`user`](Self::user).
    pub fn requests_by(&self, user: &str) -> Vec<Audited> {
        let mut audit = self.audit.lock();
        // There is no file before the first request.
        let _ = audit.catch_up(&self.path("audit.log"));
        audit.requests.iter().filter(|request| request.user == user).cloned().collect()
    }

    /// Gives the server a certificate from a new CA, and rewrites the CA's file. The server uses
    /// the new certificate once it is restarted.
    ///
    /// # Errors
    /// If the files cannot be written.
    #[doc(hidden)]
    pub fn replace_certificate_authority(&self) -> Result<(), Error> {
        let authority = Authority::new()?;
        let issued = authority.issue("kube-apiserver", SERVER_CERTIFICATE_LIFE)?;
        self.write("server.crt", issued.certificate)?;
        self.write("server.key", issued.key)?;
        self.write("ca.crt", authority.pem())
    }

    /// The path of a file in the control plane's folder.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.folder.path().join(name)
    }

    /// Writes a file in the control plane's folder.
    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) -> Result<(), Error> {
        fs::write(self.path(name), content).doing(format_args!("write {name}"))
    }
}

/// A runtime for a thread that the testkit starts.
pub(crate) fn runtime() -> Result<tokio::runtime::Runtime, Error> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().doing("start a runtime")
}
