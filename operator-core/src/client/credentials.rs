//! The credentials that a program supplies in place of the kubeconfig's.

use std::time::{Duration, SystemTime};

use super::auth::{self, AuthError};

/// What an `on::login` handler returns. `Debug` shows no secret.
#[derive(Clone, Debug)]
#[must_use]
pub struct Credentials {
    pub(crate) auth: Result<auth::ClientAuth, AuthError>,
    pub(crate) expires: Option<SystemTime>,
    pub(crate) server: Option<String>,
    pub(crate) certificate_authority: Option<Vec<u8>>,
}

impl Credentials {
    /// A bearer token.
    pub fn token(token: impl AsRef<str>) -> Self {
        Self::of(auth::ClientAuth::bearer(token.as_ref()))
    }

    /// A client certificate and its key, both as PEM.
    pub fn certificate(certificate: impl Into<Vec<u8>>, key: impl AsRef<[u8]>) -> Self {
        let identity =
            Some((certificate.into(), String::from_utf8_lossy(key.as_ref()).into_owned().into()));
        Self::of(Ok(auth::ClientAuth { identity, ..Default::default() }))
    }

    fn of(auth: Result<auth::ClientAuth, AuthError>) -> Self {
        Self { auth, expires: None, server: None, certificate_authority: None }
    }

    /// Has the handler called again shortly before this much time has passed. Without it, the
    /// handler is called again only when the server refuses the credentials.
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
