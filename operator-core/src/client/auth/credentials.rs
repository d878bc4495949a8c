//! The token or client certificate that authenticates the operator.
//!
//! Every source of credentials ends in a [`ClientAuth`]. A malformed token is refused here, where
//! the error can still say where the token came from.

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
    /// When the credentials stop working, if that is known.
    pub(crate) expires: Option<SystemTime>,
}

impl ClientAuth {
    /// A bearer token. White space around it, such as a file's last newline, is no part of it.
    pub(crate) fn bearer(token: &str) -> Result<Self, AuthError> {
        let token = token.trim();
        if token.is_empty() {
            return Err(AuthError("the token is empty".into()));
        }
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(AuthError(
                "the token has a space, a line break or a non-ASCII character inside it; keep it \
                 alone on one line"
                    .into(),
            ));
        }
        Ok(Self { authorization: Some(format!("Bearer {token}").into()), ..Self::default() })
    }

    /// An OIDC ID token, which is a bearer token that says when it expires.
    pub(crate) fn id_token(token: &str) -> Result<Self, AuthError> {
        Ok(Self { expires: expiry_of_jwt(token), ..Self::bearer(token)? })
    }

    /// Whether there is neither a token nor a certificate.
    pub(crate) fn is_empty(&self) -> bool {
        self.authorization.is_none() && self.identity.is_none()
    }

    /// The credentials that a kubeconfig's user has in its own fields, or in files that it names.
    pub(super) fn written_in(user: &AuthInfo) -> Result<Self, AuthError> {
        let credentials = Self::token_or_password_of(user)?;
        Ok(Self { identity: client_certificate_of(user)?, ..credentials })
    }

    /// The user's bearer token, or else its user name and password; empty if it has neither.
    ///
    /// As in kubectl, `tokenFile` takes precedence. If that file cannot be read or holds no valid
    /// token, the user's `token` is used instead.
    fn token_or_password_of(user: &AuthInfo) -> Result<Self, AuthError> {
        if let Some(file) = &user.token_file {
            let from_file = Self::bearer_from_file(file);
            if from_file.is_ok() || user.token.is_none() {
                return from_file;
            }
        }
        if let Some(token) = &user.token {
            return Self::bearer(token.expose_secret());
        }
        if let (Some(name), Some(password)) = (&user.username, &user.password) {
            let encoded = BASE64_STANDARD.encode(format!("{name}:{}", password.expose_secret()));
            let authorization = Some(format!("Basic {encoded}").into());
            return Ok(Self { authorization, ..Self::default() });
        }
        Ok(Self::default())
    }

    fn bearer_from_file(file: &str) -> Result<Self, AuthError> {
        let token = text(Path::new(file)).map_err(|why| AuthError(format!("tokenFile {why}")))?;
        Self::bearer(&token).map_err(|why| AuthError(format!("tokenFile {file}: {why}")))
    }
}

/// The user's certificate and its key, as PEM. A key without a certificate is ignored.
fn client_certificate_of(user: &AuthInfo) -> Result<Option<(Vec<u8>, SecretString)>, AuthError> {
    let certificate_data = user.client_certificate_data.as_deref();
    let certificate =
        pem("client-certificate", certificate_data, user.client_certificate.as_deref())?;
    let key_data = user.client_key_data.as_ref().map(ExposeSecret::expose_secret);
    let key = pem("client-key", key_data, user.client_key.as_deref())?;
    let Some(certificate) = certificate else { return Ok(None) };
    let Some(key) = key else {
        return Err(AuthError("the user has a client-certificate and no client-key".into()));
    };
    Ok(Some((certificate, String::from_utf8_lossy(&key).into_owned().into())))
}

/// When a token in the form `header.claims.signature` expires, by its `exp` claim. The signature is
/// not checked, since the API server does that.
fn expiry_of_jwt(token: &str) -> Option<SystemTime> {
    let encoded = token.trim().split('.').nth(1)?;
    let json = BASE64_URL_SAFE_NO_PAD.decode(encoded.trim_end_matches('=')).ok()?;
    let claims: serde_json::Value = serde_json::from_slice(&json).ok()?;
    let since_epoch = Duration::try_from_secs_f64(claims["exp"].as_f64()?).ok()?;
    SystemTime::UNIX_EPOCH.checked_add(since_epoch)
}

impl fmt::Debug for ClientAuth {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Credentials").field("expires", &self.expires).finish_non_exhaustive()
    }
}
