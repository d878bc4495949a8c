//! The credentials that a program supplies in place of the kubeconfig's.

use std::time::{Duration, SystemTime};

use super::auth::{AuthError, ClientAuth};

/// What an `on::login` handler returns. `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct Credentials {
    /// The token or the certificate, or why the token is malformed. That error is reported when the
    /// session logs in, so that the constructors need not return a `Result`.
    pub(crate) auth: Result<ClientAuth, AuthError>,
    /// When the credentials stop working, from `expires_in`.
    pub(crate) expires: Option<SystemTime>,
    /// The API server's URL, if it replaces that of the kubeconfig or the pod.
    pub(crate) server: Option<String>,
    /// The server's CA as PEM, if the handler has given one.
    pub(crate) certificate_authority: Option<Vec<u8>>,
}

impl Credentials {
    /// A bearer token.
    pub fn token(token: impl AsRef<str>) -> Self {
        Self::new(ClientAuth::bearer(token.as_ref()))
    }

    /// A client certificate and its key, both as PEM.
    pub fn certificate(certificate: impl Into<Vec<u8>>, key: impl AsRef<[u8]>) -> Self {
        let key = String::from_utf8_lossy(key.as_ref()).into_owned();
        let identity = Some((certificate.into(), key.into()));
        Self::new(Ok(ClientAuth { identity, ..ClientAuth::default() }))
    }

    fn new(auth: Result<ClientAuth, AuthError>) -> Self {
        Self { auth, expires: None, server: None, certificate_authority: None }
    }

    /// Says how long the credentials last. The handler is called again shortly before they expire.
    /// Without this, the handler is called again only when the server refuses the credentials.
    pub fn expires_in(self, life: Duration) -> Self {
        Self { expires: SystemTime::now().checked_add(life), ..self }
    }

    /// The API server's URL. Without it, the server is that of the kubeconfig or the pod.
    pub fn server(self, url: impl Into<String>) -> Self {
        Self { server: Some(url.into()), ..self }
    }

    /// The CA that signed the server's certificate, as PEM.
    pub fn certificate_authority(self, pem: impl Into<Vec<u8>>) -> Self {
        Self { certificate_authority: Some(pem.into()), ..self }
    }
}
