//! The token or client certificate that authenticates the operator.

use std::{
    fmt,
    path::Path,
    time::{Duration, SystemTime},
};

use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use kube::config::AuthInfo;
use secrecy::{ExposeSecret, SecretString};

use super::{AuthError, pem, text};

/// A token or a client certificate, or both. `Debug` shows neither.
#[derive(Clone, Default)]
pub(crate) struct ClientAuth {
    /// The value of the `Authorization` header.
    pub(crate) authorization: Option<SecretString>,
    /// The certificate and its key, as PEM.
    pub(crate) identity: Option<(Vec<u8>, SecretString)>,
    /// When they stop working, if that is known.
    pub(crate) expires: Option<SystemTime>,
}

impl ClientAuth {
    /// A bearer token. White space around it, such as a file's last newline, is no part of it.
    pub(crate) fn bearer(token: &str) -> Result<Self, AuthError> {
        match token.trim() {
            "" => Err(AuthError("the token is empty".into())),
            token if !token.bytes().all(|byte| byte.is_ascii_graphic()) => Err(AuthError(
                "the token has a space, a line break or a non-ASCII character inside it; keep it \
                 alone on one line"
                    .into(),
            )),
            token => Ok(Self {
                authorization: Some(format!("Bearer {token}").into()),
                ..Self::default()
            }),
        }
    }

    /// An OIDC ID token. Its expiry comes from the `exp` claim.
    pub(crate) fn id_token(token: &str) -> Result<Self, AuthError> {
        let expiry = || {
            let claims = token.trim().split('.').nth(1)?;
            let claims = BASE64_URL_SAFE_NO_PAD.decode(claims.trim_end_matches('=')).ok()?;
            let seconds =
                serde_json::from_slice::<serde_json::Value>(&claims).ok()?["exp"].as_f64()?;
            SystemTime::UNIX_EPOCH.checked_add(Duration::try_from_secs_f64(seconds).ok()?)
        };
        Ok(Self { expires: expiry(), ..Self::bearer(token)? })
    }

    /// Whether there is neither a token nor a certificate.
    pub(crate) fn is_empty(&self) -> bool {
        self.authorization.is_none() && self.identity.is_none()
    }

    pub(super) fn written_in(user: &AuthInfo) -> Result<Self, AuthError> {
        let from_file = user.token_file.as_ref().map(|file| {
            let token =
                text(Path::new(file)).map_err(|why| AuthError(format!("tokenFile {why}")))?;
            Self::bearer(&token).map_err(|why| AuthError(format!("tokenFile {file}: {why}")))
        });
        let mut credentials =
            match (from_file, &user.token, user.username.as_ref().zip(user.password.as_ref())) {
                (Some(Ok(from_file)), ..) => from_file,
                (_, Some(token), _) => Self::bearer(token.expose_secret())?,
                (Some(Err(why)), ..) => return Err(why),
                (None, None, Some((name, password))) => {
                    let encoded =
                        BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
                    Self {
                        authorization: Some(format!("Basic {encoded}").into()),
                        ..Self::default()
                    }
                }
                (None, None, None) => Self::default(),
            };
        let certificate_data = user.client_certificate_data.as_deref();
        let certificate =
            pem("client-certificate", certificate_data, user.client_certificate.as_deref())?;
        let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
        let key = pem("client-key", key_data, user.client_key.as_deref())?;
        if certificate.is_some() && key.is_none() {
            return Err(AuthError("the user has a client-certificate and no client-key".into()));
        }
        credentials.identity =
            certificate.zip(key.map(|key| String::from_utf8_lossy(&key).into_owned().into()));
        Ok(credentials)
    }
}

impl fmt::Debug for ClientAuth {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials").field("expires", &self.expires).finish_non_exhaustive()
    }
}
