//! The first start of a control plane: its settings, its folder and its credentials.

use std::{path::PathBuf, sync::OnceLock};

use parking_lot::Mutex;
use serde_json::json;
use tempfile::TempDir;

use super::{ControlPlane, access::random_token, ports::Ports, runtime};
use crate::{Error, audit, binaries, certificates::Authority, error::Doing, process::Watchdog};

/// How many times a start is tried, if other processes keep taking one of its ports.
const MAX_ATTEMPTS: u32 = 3;

/// How a [`ControlPlane`] is to be started.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct ControlPlaneBuilder {
    controllers: Controllers,
    /// Further flags for kube-apiserver.
    flags: Vec<String>,
}

/// Whether to run kube-controller-manager.
#[derive(Clone, Copy, Debug, Default)]
enum Controllers {
    #[default]
    Off,
    /// Run the program if it is installed.
    IfAvailable,
    /// The start fails if the program is not installed.
    Required,
}

impl ControlPlaneBuilder {
    /// Also runs kube-controller-manager's garbage collector and namespace controller.
    /// conda-forge has that program, and the envtest archive does not.
    pub fn garbage_collection(self) -> Self {
        Self { controllers: Controllers::Required, ..self }
    }

    /// Like [`garbage_collection`](Self::garbage_collection), but does nothing if
    /// kube-controller-manager is not installed.
    pub fn garbage_collection_if_available(self) -> Self {
        Self { controllers: Controllers::IfAvailable, ..self }
    }

    /// Adds a flag for kube-apiserver.
    pub fn flag(mut self, flag: impl Into<String>) -> Self {
        self.flags.push(flag.into());
        self
    }

    /// Starts the control plane, installing its programs first if need be.
    ///
    /// # Errors
    /// If the programs cannot be installed, or do not become ready.
    pub async fn start(self) -> Result<ControlPlane, Error> {
        let binaries =
            binaries::find_or_install().map_err(|error| Error::Other(format!("{error:#}")))?;
        let mut attempt = 1;
        loop {
            match self.try_start(binaries.clone()).await {
                Err(error) if is_port_taken(&error) && attempt < MAX_ATTEMPTS => attempt += 1,
                started => return started,
            }
        }
    }

    /// Returns the control plane in `shared`, which the first caller starts. If that start fails,
    /// every caller gets its error.
    pub(crate) fn start_once_for_all(
        self,
        shared: &'static OnceLock<Result<ControlPlane, Error>>,
    ) -> Result<&'static ControlPlane, Error> {
        match shared.get_or_init(|| self.start_blocking()) {
            Ok(plane) => Ok(plane),
            Err(error) => Err(Error::Other(error.to_string())),
        }
    }

    /// Starts the control plane on another thread, and waits for it. The caller's thread may be
    /// inside a runtime already, and tokio allows no second runtime there.
    fn start_blocking(self) -> Result<ControlPlane, Error> {
        let thread = std::thread::spawn(|| runtime()?.block_on(self.start()));
        match thread.join() {
            Ok(started) => started,
            Err(_) => Err(Error::Other("the control plane's start panicked".into())),
        }
    }

    /// Makes one attempt to start, with a new folder and new ports.
    async fn try_start(&self, binaries: PathBuf) -> Result<ControlPlane, Error> {
        let folder = TempDir::with_prefix("operator-testkit-").doing("make a temporary folder")?;
        // If the test's process is killed, this watchdog removes the folder. It first sleeps for a
        // second, so that the programs' own watchdogs can kill whatever still writes to the folder.
        let folder_watchdog = Watchdog::new("sleep 1; rm -rf \"$1\"", folder.path())?;
        let mut plane = ControlPlane {
            controllers: None,
            api_server: Mutex::default(),
            etcd: Mutex::default(),
            folder,
            _folder_watchdog: folder_watchdog,
            binaries,
            flags: self.flags.clone(),
            ports: Ports::pick()?,
            admin_token: random_token()?,
            client_authority: Authority::new()?,
            audit: Mutex::default(),
        };
        write_files(&plane)?;
        plane.start_etcd()?;
        plane.start_api_server().await?;
        let runs_controllers = match self.controllers {
            Controllers::Off => false,
            Controllers::IfAvailable => plane.program("kube-controller-manager").is_ok(),
            Controllers::Required => true,
        };
        if runs_controllers {
            plane.start_controllers()?;
        }
        Ok(plane)
    }
}

/// Whether another process bound a port between its being picked and its being used. etcd and
/// kube-apiserver report that only in their logs, whose last lines are in the error.
fn is_port_taken(error: &Error) -> bool {
    error.to_string().contains("address already in use")
}

/// Writes the keys, certificates and settings that the programs' flags name.
fn write_files(plane: &ControlPlane) -> Result<(), Error> {
    // This key signs the tokens of ServiceAccounts.
    let signer = rcgen::KeyPair::generate().doing("make a key")?;
    plane.write("accounts.key", signer.serialize_pem())?;
    plane.write("accounts.pub", signer.public_key_pem())?;
    plane.write("clients.crt", plane.client_authority.pem())?;
    // The columns are the token, the user's name, its UID and its group.
    plane.write("tokens.csv", format!("{},admin,admin,system:masters\n", plane.admin_token))?;
    plane.write("audit-policy.json", audit::POLICY)?;
    let kubeconfig = plane.kubeconfig_with(json!({"token": plane.admin_token}));
    plane.write("kubeconfig", kubeconfig.to_string())?;
    // There is no CA to replace yet, so this call writes the first CA and server certificate.
    plane.replace_certificate_authority()
}
