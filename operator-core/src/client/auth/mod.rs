//! Finds the cluster and the user as kubectl does, and never falls back to anonymous access by
//! accident.
//!
//! `Environment::locate` looks for a kubeconfig, and then for a pod's service account.
//! `Located::source` then says where the user's credentials come from.
//!
//! No error here quotes a file's contents or a plugin's output.

mod credentials;
pub(crate) mod exec;
mod files;
mod kubeconfig;
mod kubeconfig_file;
mod validation;

use std::{collections::HashMap, ffi::OsString, path::PathBuf};

use kube::config::{AuthInfo, Cluster, ExecConfig};

use crate::client::is_loopback;

pub(crate) use self::credentials::ClientAuth;
pub use self::files::{pem, text};
pub(crate) use self::kubeconfig_file::store_in_auth_provider;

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
    /// The API server's host and port in a pod: `KUBERNETES_SERVICE_HOST` and
    /// `KUBERNETES_SERVICE_PORT`.
    pub service: Option<(String, String)>,
    /// Where a pod's token, CA and namespace are mounted.
    pub service_account: PathBuf,
}

/// The cluster and the user that [`Environment::locate`] has found, with paths made absolute.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    /// Where the cluster and the user were found, for messages.
    pub(crate) origin: String,
    /// The context's name; `None` in a pod.
    pub(crate) context: Option<String>,
    /// The server's address and its TLS settings.
    pub(crate) cluster: Cluster,
    /// The default namespace.
    pub(crate) namespace: Option<String>,
    /// The user, or why there is none.
    pub(crate) user: Result<AuthInfo, AuthError>,
    /// Where the user is defined; `None` in a pod, or if there is no user.
    pub(crate) user_entry: Option<UserEntry>,
}

/// A user's entry in a kubeconfig file.
#[derive(Clone, Debug)]
pub(crate) struct UserEntry {
    file: PathBuf,
    name: String,
}

/// Where a user's credentials come from.
pub(crate) enum Source<'a> {
    /// They are in the kubeconfig, or in files that it names.
    Static(ClientAuth),
    /// A plugin prints them.
    Exec(&'a ExecConfig),
    /// An OIDC provider refreshes them; this is its `config`.
    Oidc(&'a HashMap<String, String>),
}

/// Why credentials are asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LoginReason {
    /// There are no credentials yet, or it is time to renew them.
    Routine,
    /// The server has refused the previous credentials.
    Refused,
}

impl Environment {
    /// The environment of this process.
    pub fn of_process() -> Self {
        let service_account = variable("OPERATOR_SERVICE_ACCOUNT_DIR")
            .unwrap_or_else(|| "/var/run/secrets/kubernetes.io/serviceaccount".into());
        let service =
            match (variable("KUBERNETES_SERVICE_HOST"), variable("KUBERNETES_SERVICE_PORT")) {
                (Some(host), Some(port)) => Some((host, port)),
                _ => None,
            };
        Self {
            kubeconfig_list: std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()),
            home: std::env::home_dir(),
            service,
            service_account: service_account.into(),
            ..Self::default()
        }
    }

    /// Finds the cluster. A broken kubeconfig is an error, with no fallback to the in-cluster
    /// settings.
    pub(crate) fn locate(&self) -> Result<Located, AuthError> {
        let mut places_tried = Vec::new();
        if let Some(located) = kubeconfig::locate(self, &mut places_tried)? {
            return Ok(located);
        }
        // A user who has named a kubeconfig or a context does not want the cluster of the pod.
        if self.kubeconfig.is_none() && self.context.is_none() {
            if let Some((host, port)) = &self.service {
                return Ok(self.in_cluster(host, port));
            }
            places_tried.push(
                "in-cluster: KUBERNETES_SERVICE_HOST is not set, so this is not a pod".into(),
            );
        }
        let advice = match self.kubeconfig {
            Some(_) => "Fix that path",
            None => "Set KUBECONFIG, pass --kubeconfig, or run in a pod",
        };
        Err(AuthError(format!("looked in {}. {advice}", places_tried.join("; "))))
    }

    /// The cluster that this pod runs in, with the pod's service account as the user.
    fn in_cluster(&self, host: &str, port: &str) -> Located {
        let is_ipv6 = host.contains(':');
        let host = if is_ipv6 { format!("[{host}]") } else { host.into() };
        let authority = self.service_account.join("ca.crt");
        let cluster = Cluster {
            server: Some(format!("https://{host}:{port}")),
            certificate_authority: Some(authority.to_string_lossy().into_owned()),
            ..Cluster::default()
        };
        let namespace = text(&self.service_account.join("namespace")).ok();
        let namespace = namespace.map(|namespace| namespace.trim().to_owned());
        let token = self.service_account.join("token");
        let user = if token.exists() {
            let token_file = Some(token.to_string_lossy().into_owned());
            Ok(AuthInfo { token_file, ..AuthInfo::default() })
        } else {
            let advice = "set automountServiceAccountToken to true";
            Err(AuthError(format!("{} is missing; {advice}", token.display())))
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

/// An environment variable. An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

impl Located {
    /// Where the user's credentials come from. As in kubectl, static credentials take precedence
    /// over a plugin.
    pub(crate) fn source(&self) -> Result<Source<'_>, AuthError> {
        let server = self.cluster.server.as_deref();
        let plain_http_host = server.and_then(|server| server.strip_prefix("http://"));
        if plain_http_host.is_some_and(|host| !is_loopback(host)) {
            // Never send credentials over a network unencrypted.
            return Ok(Source::Static(ClientAuth::default()));
        }
        // Plain HTTP on this machine is `kubectl proxy`, which adds credentials of its own.
        let is_kubectl_proxy = plain_http_host.is_some();
        let user = match &self.user {
            Ok(user) => user,
            Err(_) if is_kubectl_proxy => return Ok(Source::Static(ClientAuth::default())),
            Err(why) => return Err(why.clone()),
        };
        let written = ClientAuth::written_in(user)?;
        if !written.is_empty() {
            return Ok(Source::Static(written));
        }
        match (&user.exec, &user.auth_provider) {
            (Some(exec), _) => Ok(Source::Exec(exec)),
            (None, Some(provider)) if provider.name == "oidc" => Ok(Source::Oidc(&provider.config)),
            (None, Some(provider)) => Err(AuthError(format!(
                "kubectl no longer supports the auth-provider {:?}, and neither do we; use its \
                 exec plugin",
                provider.name
            ))),
            (None, None) if is_kubectl_proxy => Ok(Source::Static(written)),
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
