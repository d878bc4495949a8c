//! Gets one set of credentials, from the program's `on::login` handler, the kubeconfig or the pod's
//! service account. `renewal.rs` decides when.
//!
//! The kubeconfig is read again each time, so that a replaced token or CA is picked up. But an edit
//! of the kubeconfig never moves a running operator to another server.

use std::time::SystemTime;

use futures::future::BoxFuture;
use http::HeaderValue;
use kube::config::{AuthInfo, Cluster};
use secrecy::{ExposeSecret, SecretString};

use super::{
    Credentials,
    auth::{AuthError, ClientAuth, Environment, Located, LoginReason, Source},
    oidc::Oidc,
    plugin,
    route::Route,
};

/// Supplies credentials in place of the kubeconfig's user.
pub trait CredentialSource: Send + Sync {
    /// The source's name in messages.
    fn name(&self) -> &str;

    /// Obtains fresh credentials.
    fn credentials(&self) -> BoxFuture<'_, Result<Credentials, AuthError>>;
}

/// All that is needed to send requests as the user.
pub(super) struct Access {
    pub(super) route: Route,
    /// The value of the `Authorization` header.
    pub(super) authorization: Option<HeaderValue>,
    /// When the credentials stop working, if that is known.
    pub(super) expires: Option<SystemTime>,
    /// The credentials were read from files, which may be replaced at any time.
    pub(super) from_files: bool,
}

/// Knows where the server is, and obtains credentials for it again and again.
pub struct Provider {
    environment: Environment,
    /// The cluster and the user that were found in the kubeconfig or the pod. Finding none is not
    /// fatal yet, because the `login` handler may name a server of its own.
    located: Result<Located, AuthError>,
    /// The program's `on::login` handler.
    login: Option<Box<dyn CredentialSource>>,
    user_agent: String,
    oidc: Oidc,
    /// The last `Authorization` header, whose token must be hidden in an exec plugin's errors.
    last_authorization: Option<SecretString>,
}

impl Provider {
    /// Finds the cluster. If `login` is given, it supplies the credentials in place of the
    /// kubeconfig's user or the pod's service account. `operator` is the operator's name, for the
    /// `User-Agent` header.
    pub fn new(
        mut environment: Environment,
        login: Option<Box<dyn CredentialSource>>,
        operator: &str,
    ) -> Self {
        let located = environment.locate();
        // A later `kubectl config use-context` must not move a running operator.
        environment.context = located.as_ref().ok().and_then(|located| located.context.clone());
        let user_agent = format!("{operator} operator-runtime/{}", env!("CARGO_PKG_VERSION"));
        Self {
            environment,
            located,
            login,
            user_agent,
            oidc: Oidc::default(),
            last_authorization: None,
        }
    }

    /// The namespace of the kubeconfig's context, or of the pod.
    pub(super) fn namespace(&self) -> &str {
        match &self.located {
            Ok(Located { namespace: Some(namespace), .. }) => namespace,
            _ => "default",
        }
    }

    /// Where the credentials come from, for messages.
    pub(super) fn origin(&self) -> &str {
        match (&self.login, &self.located) {
            (Some(login), _) => login.name(),
            (None, Ok(located)) => &located.origin,
            (None, Err(_)) => "nowhere",
        }
    }

    /// Obtains credentials from the login handler if there is one, and otherwise from the
    /// kubeconfig or the pod.
    pub(super) async fn access(&mut self, reason: LoginReason) -> Result<Access, AuthError> {
        self.locate_again();
        let access = match &self.login {
            Some(login) => match login.credentials().await {
                Ok(credentials) => self.access_with_supplied(credentials),
                Err(why) => Err(why),
            },
            None => self.access_as_located_user(self.located.clone()?, reason).await,
        };
        access.map_err(|why| AuthError(format!("{}: {why}", self.origin())))
    }

    /// Takes in changes to the kubeconfig, unless the file is now broken or names another server.
    fn locate_again(&mut self) {
        if let Ok(known) = &mut self.located
            && let Ok(reread) = self.environment.locate()
            && reread.cluster.server == known.cluster.server
        {
            *known = reread;
        }
    }

    /// Logs in as the kubeconfig's user, or as the pod's service account.
    async fn access_as_located_user(
        &mut self,
        located: Located,
        reason: LoginReason,
    ) -> Result<Access, AuthError> {
        let source = located.source()?;
        let from_files = matches!(source, Source::Static(_));
        let credentials = match source {
            Source::Static(credentials) => credentials,
            Source::Exec(exec) => plugin::run(exec, &located, self.previous_token()).await?,
            Source::Oidc(config) => {
                self.oidc.credentials(config, &located, reason, &self.user_agent).await?
            }
        };
        self.last_authorization.clone_from(&credentials.authorization);
        let authority = located.certificate_authority()?;
        let user = located.user.as_ref().ok();
        let access = self.assemble(&located.cluster, user, authority, credentials)?;
        Ok(Access { from_files, ..access })
    }

    /// The token of the last login, without its `Bearer ` prefix.
    fn previous_token(&self) -> Option<&str> {
        let header = self.last_authorization.as_ref()?;
        Some(header.expose_secret().trim_start_matches("Bearer "))
    }

    /// Logs in with what the login handler has returned. Nothing of the kubeconfig's user applies.
    /// If the handler names a server, nothing of the kubeconfig's cluster applies either.
    fn access_with_supplied(&self, supplied: Credentials) -> Result<Access, AuthError> {
        let mut authority = supplied.certificate_authority;
        let cluster = match supplied.server {
            Some(server) => Cluster { server: Some(server), ..Cluster::default() },
            None => {
                let located = self.located.as_ref().map_err(|why| {
                    AuthError(format!("it names no server, and none was found: {why}"))
                })?;
                if authority.is_none() {
                    authority = located.certificate_authority()?;
                }
                located.cluster.clone()
            }
        };
        let credentials = ClientAuth { expires: supplied.expires, ..supplied.auth? };
        self.assemble(&cluster, None, authority, credentials)
    }

    /// Puts the connection settings and the credentials together. `authority` is the server's CA
    /// bundle as PEM, and `user` is needed only for its impersonation settings.
    fn assemble(
        &self,
        cluster: &Cluster,
        user: Option<&AuthInfo>,
        authority: Option<Vec<u8>>,
        credentials: ClientAuth,
    ) -> Result<Access, AuthError> {
        let authorization = credentials.authorization.as_ref().map(sensitive_header).transpose()?;
        let route = Route::new(cluster, user, authority, credentials.identity, &self.user_agent)?;
        Ok(Access { route, authorization, expires: credentials.expires, from_files: false })
    }
}

/// A header value that `Debug` does not show.
fn sensitive_header(secret: &SecretString) -> Result<HeaderValue, AuthError> {
    let mut header = HeaderValue::from_str(secret.expose_secret())
        .map_err(|_| AuthError("the credentials do not fit in a header".into()))?;
    header.set_sensitive(true);
    Ok(header)
}
