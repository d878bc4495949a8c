//! Gets one set of credentials, from the login handler, the kubeconfig or the pod's service
//! account.

use std::time::SystemTime;

use futures::future::BoxFuture;
use http::HeaderValue;
use kube::config::Cluster;
use secrecy::{ExposeSecret, SecretString};

use super::{
    Credentials,
    auth::{self, AuthError, Environment, Located, Source},
    oidc::Oidc,
    plugin,
    transport::Route,
};

/// Supplies credentials in place of the kubeconfig's user.
pub trait CredentialSource: Send + Sync {
    /// The source's name in messages.
    fn name(&self) -> &str;

    /// Obtains fresh credentials.
    fn credentials(&self) -> BoxFuture<'_, Result<Credentials, AuthError>>;
}

pub(super) struct Access {
    pub(super) route: Route,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) expires: Option<SystemTime>,
    pub(super) from_files: bool,
}

/// Knows where the server is, and obtains credentials for it again and again.
pub struct Provider {
    environment: Environment,
    located: Result<Located, AuthError>,
    login: Option<Box<dyn CredentialSource>>,
    user_agent: String,
    oidc: Oidc,
    last_authorization: Option<SecretString>,
}

impl Provider {
    /// Finds the cluster. `login`, if given, replaces the user that was found with it.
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

    pub(super) fn namespace(&self) -> &str {
        self.located
            .as_ref()
            .ok()
            .and_then(|located| located.namespace.as_deref())
            .unwrap_or("default")
    }

    pub(super) fn origin(&self) -> &str {
        match (&self.login, &self.located) {
            (Some(login), _) => login.name(),
            (None, located) => located.as_ref().map_or("nowhere", |located| &located.origin),
        }
    }

    /// `refused` says that the server rejected the previous credentials.
    pub(super) async fn access(&mut self, refused: bool) -> Result<Access, AuthError> {
        if let (Ok(known), Ok(reread)) = (&mut self.located, self.environment.locate())
            && reread.cluster.server == known.cluster.server
        {
            *known = reread;
        }
        let access = match &self.login {
            Some(login) => {
                login.credentials().await.and_then(|credentials| self.supplied(credentials))
            }
            None => self.configured(self.located.clone()?, refused).await,
        };
        access.map_err(|why| AuthError(format!("{}: {why}", self.origin())))
    }

    async fn configured(&mut self, located: Located, refused: bool) -> Result<Access, AuthError> {
        let source = located.source()?;
        let from_files = matches!(source, Source::Static(_));
        let last = self.last_authorization.as_ref();
        let earlier = last.map(|header| header.expose_secret().trim_start_matches("Bearer "));
        let credentials = match source {
            Source::Static(credentials) => credentials,
            Source::Exec(exec) => plugin::run(exec, &located, earlier).await?,
            Source::Oidc(config) => {
                self.oidc.credentials(config, &located, refused, &self.user_agent).await?
            }
        };
        self.last_authorization.clone_from(&credentials.authorization);
        Ok(Access {
            from_files,
            ..self.assemble(&located, located.certificate_authority()?, credentials)?
        })
    }

    fn supplied(&self, supplied: Credentials) -> Result<Access, AuthError> {
        let no_server = |why| AuthError(format!("it names no server, and none was found: {why}"));
        let located = match supplied.server {
            Some(server) => Located {
                origin: String::new(),
                context: None,
                cluster: Cluster { server: Some(server), ..Cluster::default() },
                namespace: None,
                user_entry: None,
                user: Ok(Default::default()),
            },
            None => self.located.clone().map_err(no_server)?,
        };
        let authority = match supplied.certificate_authority {
            Some(pem) => Some(pem),
            None => located.certificate_authority()?,
        };
        let located = Located { user: Ok(Default::default()), ..located };
        self.assemble(
            &located,
            authority,
            auth::ClientAuth { expires: supplied.expires, ..supplied.auth? },
        )
    }

    fn assemble(
        &self,
        located: &Located,
        authority: Option<Vec<u8>>,
        credentials: auth::ClientAuth,
    ) -> Result<Access, AuthError> {
        let mut authorization = None;
        if let Some(secret) = &credentials.authorization {
            let header = HeaderValue::from_str(secret.expose_secret())
                .map_err(|_| AuthError("the credentials do not fit in a header".into()))?;
            authorization.insert(header).set_sensitive(true);
        }
        let user = located.user.as_ref().ok();
        let route =
            Route::new(&located.cluster, user, authority, credentials.identity, &self.user_agent)?;
        Ok(Access { route, authorization, expires: credentials.expires, from_files: false })
    }
}
