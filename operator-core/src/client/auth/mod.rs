//! Finds the cluster and the user as kubectl does, and never falls back to anonymous access by
//! accident.
//!
//! No error here quotes a file's contents or a plugin's output.

mod credentials;
pub(crate) mod exec;
mod files;
mod kubeconfig;
mod validation;

use std::{ffi::OsString, path::PathBuf};

use kube::config::{AuthInfo, Cluster, ExecConfig};

use crate::client::is_loopback;

pub(crate) use self::credentials::ClientAuth;
pub use self::files::{pem, text};
pub(crate) use self::kubeconfig::store_in_auth_provider;

/// Says what is wrong with a source of credentials, and where.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub struct AuthError(pub String);

/// The flags, variables and paths that decide where to look for the cluster.
#[derive(Clone, Debug, Default)]
pub struct Environment {
    /// `--kubeconfig`.
    pub kubeconfig: Option<PathBuf>,
    /// `--context`.
    pub context: Option<String>,
    /// The `KUBECONFIG` variable.
    pub kubeconfig_list: Option<OsString>,
    /// The home directory.
    pub home: Option<PathBuf>,
    /// `KUBERNETES_SERVICE_HOST` and `KUBERNETES_SERVICE_PORT`.
    pub service: Option<(String, String)>,
    /// Where a pod's token, CA and namespace are mounted.
    pub service_account: PathBuf,
}

/// A cluster and a user, with paths made absolute.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    /// Where they were found, for messages.
    pub(crate) origin: String,
    /// The context's name; `None` in a pod.
    pub(crate) context: Option<String>,
    /// The server.
    pub(crate) cluster: Cluster,
    /// The default namespace.
    pub(crate) namespace: Option<String>,
    /// The user, or why there is none.
    pub(crate) user: Result<AuthInfo, AuthError>,
    /// The file that holds the user, and its name there.
    pub(crate) user_entry: Option<(PathBuf, String)>,
}

/// Where a user's credentials come from.
pub(crate) enum Source<'a> {
    /// They are in the kubeconfig, or in files that it names.
    Static(ClientAuth),
    /// A plugin prints them.
    Exec(&'a ExecConfig),
    /// An OIDC provider refreshes them; this is its `config`.
    Oidc(&'a std::collections::HashMap<String, String>),
}

impl Environment {
    /// The environment of this process.
    pub fn of_process() -> Self {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let mounted = variable("OPERATOR_SERVICE_ACCOUNT_DIR")
            .unwrap_or_else(|| "/var/run/secrets/kubernetes.io/serviceaccount".into());
        Self {
            kubeconfig_list: std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()),
            home: std::env::home_dir(),
            service: variable("KUBERNETES_SERVICE_HOST").zip(variable("KUBERNETES_SERVICE_PORT")),
            service_account: mounted.into(),
            ..Self::default()
        }
    }

    /// Finds the cluster. A broken kubeconfig is an error, with no fallback to the in-cluster
    /// settings.
    pub(crate) fn locate(&self) -> Result<Located, AuthError> {
        let mut looked = Vec::new();
        if let Some(located) = kubeconfig::locate(self, &mut looked)? {
            return Ok(located);
        }
        if self.kubeconfig.is_none() && self.context.is_none() {
            if let Some((host, port)) = &self.service {
                return Ok(self.in_cluster(host, port));
            }
            looked.push(
                "in-cluster: KUBERNETES_SERVICE_HOST is not set, so this is not a pod".into(),
            );
        }
        let advice = match self.kubeconfig {
            Some(_) => "Fix that path",
            None => "Set KUBECONFIG, pass --kubeconfig, or run in a pod",
        };
        Err(AuthError(format!("looked in {}. {advice}", looked.join("; "))))
    }

    fn in_cluster(&self, host: &str, port: &str) -> Located {
        let file = |name: &str| self.service_account.join(name);
        let path = |name: &str| Some(file(name).to_string_lossy().into_owned());
        let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
        let server = Some(format!("https://{host}:{port}"));
        let cluster =
            Cluster { server, certificate_authority: path("ca.crt"), ..Cluster::default() };
        let namespace = text(&file("namespace")).ok().map(|namespace| namespace.trim().to_owned());
        let user = if file("token").exists() {
            Ok(AuthInfo { token_file: path("token"), ..AuthInfo::default() })
        } else {
            let advice = "set automountServiceAccountToken to true";
            Err(AuthError(format!("{} is missing; {advice}", file("token").display())))
        };
        Located {
            origin: "the pod's service account".into(),
            context: None,
            cluster,
            namespace,
            user,
            user_entry: None,
        }
    }
}

impl Located {
    /// Picks the source as kubectl does: static credentials take precedence over a plugin.
    pub(crate) fn source(&self) -> Result<Source<'_>, AuthError> {
        // `kubectl proxy` adds credentials of its own.
        let plain_host =
            self.cluster.server.as_ref().and_then(|server| server.strip_prefix("http://"));
        let proxied = plain_host.is_some();
        // Never send credentials over a network unencrypted.
        let is_exposed = plain_host.is_some_and(|host| !is_loopback(host));
        if is_exposed || (proxied && self.user.is_err()) {
            return Ok(Source::Static(ClientAuth::default()));
        }
        let user = self.user.as_ref().map_err(Clone::clone)?;
        let written = ClientAuth::written_in(user)?;
        match (&user.exec, &user.auth_provider) {
            _ if !written.is_empty() => Ok(Source::Static(written)),
            (Some(exec), _) => Ok(Source::Exec(exec)),
            (None, Some(provider)) if provider.name == "oidc" => Ok(Source::Oidc(&provider.config)),
            (None, Some(provider)) => Err(AuthError(format!(
                "kubectl no longer supports the auth-provider {:?}, and neither do we; use its \
                 exec plugin",
                provider.name
            ))),
            (None, None) if proxied => Ok(Source::Static(written)),
            (None, None) => Err(AuthError(
                "the user has no token, tokenFile, client certificate, exec plugin or \
                 auth-provider"
                    .into(),
            )),
        }
    }

    /// The server's CA bundle, read afresh; `None` means the system's roots.
    pub(crate) fn certificate_authority(&self) -> Result<Option<Vec<u8>>, AuthError> {
        let data = self.cluster.certificate_authority_data.as_deref();
        pem("certificate-authority", data, self.cluster.certificate_authority.as_deref())
    }
}
