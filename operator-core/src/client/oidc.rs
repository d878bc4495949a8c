//! The kubeconfig's `oidc` auth-provider: an ID token, which is renewed with a refresh token.
//!
//! The kubeconfig is shared with kubectl, and an issuer may accept each refresh token only once.
//! So tokens that kubectl has written there replace those in memory, and a new refresh token from
//! the issuer is written back. No error here quotes a token.

use std::{
    collections::HashMap,
    fmt::Display,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, Request, Uri, header};
use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{
    LOG_TARGET,
    auth::{AuthError, ClientAuth, Located, LoginReason, pem, store_in_auth_provider},
    body::collect,
    transport::Transport,
};
use crate::backoff::fingerprint;

/// The limit for all requests of one refresh together.
const TIMEOUT: Duration = Duration::from_secs(20);
/// The most bytes that a reply of the issuer may have.
const REPLY_LIMIT: usize = 1 << 20;

/// What is remembered from one login to the next.
#[derive(Default)]
pub(super) struct Oidc {
    /// The fingerprint of the tokens that the kubeconfig had when it was last read or written.
    kubeconfig_fingerprint: Option<u64>,
    /// The newest refresh token. The issuer may hand out another with each refresh.
    refresh_token: Option<SecretString>,
}

/// The auth-provider's `config` in the kubeconfig.
#[derive(Clone, Copy)]
struct Settings<'a>(&'a HashMap<String, String>);

impl<'a> Settings<'a> {
    /// The value of a setting. An empty value counts as absent.
    fn get(self, key: &str) -> Option<&'a str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    fn require(self, key: &str) -> Result<&'a str, AuthError> {
        self.get(key).ok_or_else(|| missing(key))
    }
}

fn missing(key: &str) -> AuthError {
    AuthError(format!("the auth-provider has no {key}; log in again"))
}

impl Oidc {
    /// The kubeconfig's ID token if that is still of use, and otherwise a new token from the
    /// issuer. `provider.rs` calls this for each login.
    pub(super) async fn credentials(
        &mut self,
        config: &HashMap<String, String>,
        located: &Located,
        reason: LoginReason,
        user_agent: &str,
    ) -> Result<ClientAuth, AuthError> {
        let settings = Settings(config);
        let tokens = fingerprint((settings.get("id-token"), settings.get("refresh-token")));
        let has_new_tokens = self.kubeconfig_fingerprint != Some(tokens);
        if has_new_tokens {
            self.kubeconfig_fingerprint = Some(tokens);
            self.refresh_token = settings.get("refresh-token").map(Into::into);
        }
        if let Some(id_token) = settings.get("id-token") {
            let id_token = ClientAuth::id_token(id_token)?;
            let is_unexpired = id_token.expires.is_none_or(|expires| expires > SystemTime::now());
            // If the kubeconfig's token is not new, this login has come about because that token is
            // about to expire or was refused. The token is used again only if it was not refused
            // and there is no refresh token with which to get another.
            let may_use_again = self.refresh_token.is_none() && reason != LoginReason::Refused;
            if is_unexpired && (has_new_tokens || may_use_again) {
                return Ok(id_token);
            }
        }

        let id_token = tokio::time::timeout(TIMEOUT, self.refresh(settings, user_agent))
            .await
            .unwrap_or_else(|_| Err(AuthError("the issuer does not answer".into())))
            .map_err(|why| AuthError(format!("cannot refresh the OIDC id-token: {why}")))?;
        self.store_new_refresh_token(settings, located, &id_token);
        ClientAuth::id_token(&id_token)
    }

    /// Writes the tokens to the kubeconfig if the refresh token has changed, since kubectl and the
    /// next process need the new refresh token.
    fn store_new_refresh_token(
        &mut self,
        settings: Settings<'_>,
        located: &Located,
        id_token: &str,
    ) {
        let refresh_token = self.refresh_token.as_ref().map(ExposeSecret::expose_secret);
        if refresh_token == settings.get("refresh-token") {
            return;
        }
        let tokens = json!({"id-token": id_token, "refresh-token": refresh_token});
        match store_in_auth_provider(located, &tokens) {
            Ok(()) => {
                self.kubeconfig_fingerprint = Some(fingerprint((Some(id_token), refresh_token)))
            }
            Err(why) => tracing::warn!(
                target: LOG_TARGET,
                "the new OIDC refresh token is kept only in memory: {why}"
            ),
        }
    }

    /// Exchanges the refresh token for a new ID token.
    async fn refresh(
        &mut self,
        settings: Settings<'_>,
        user_agent: &str,
    ) -> Result<String, AuthError> {
        let refresh_token = self.refresh_token.as_ref().ok_or_else(|| missing("refresh-token"))?;
        let authority = pem(
            "idp-certificate-authority",
            settings.get("idp-certificate-authority-data"),
            settings.get("idp-certificate-authority"),
        )?;
        let issuer = Issuer { authority, user_agent };
        let endpoint = issuer.token_endpoint(settings.require("idp-issuer-url")?).await?;
        let grant = RefreshGrant {
            refresh_token: refresh_token.expose_secret(),
            client_id: settings.require("client-id")?,
            client_secret: settings.get("client-secret"),
        };

        // Issuers take the client's secret in a header or in the form, and do not reliably say
        // which. So try the header first, and then the form.
        let mut reply = issuer.ask(&endpoint, Some(grant.with_secret_in_header())).await;
        if reply.is_err() && grant.client_secret.is_some() {
            reply = issuer.ask(&endpoint, Some(grant.with_secret_in_form())).await;
        }
        let reply = reply?;
        if let Some(new_refresh_token) = reply["refresh_token"].as_str() {
            self.refresh_token = Some(new_refresh_token.into());
        }
        match reply["id_token"].as_str() {
            Some(id_token) => Ok(id_token.to_owned()),
            None => Err(AuthError("the issuer returned no id_token".into())),
        }
    }
}

/// What OAuth's token endpoint needs for a refresh.
struct RefreshGrant<'a> {
    refresh_token: &'a str,
    client_id: &'a str,
    client_secret: Option<&'a str>,
}

/// The content of a POST to the issuer.
struct FormPost {
    form: String,
    /// The `Authorization` header.
    authorization: Option<String>,
}

impl RefreshGrant<'_> {
    fn with_secret_in_header(&self) -> FormPost {
        let authorization = self.client_secret.map(|secret| {
            let login = format!("{}:{}", url_encoded(self.client_id), url_encoded(secret));
            format!("Basic {}", BASE64_STANDARD.encode(login))
        });
        FormPost { form: self.form_without_secret().finish(), authorization }
    }

    fn with_secret_in_form(&self) -> FormPost {
        let mut form = self.form_without_secret();
        if let Some(secret) = self.client_secret {
            form.append_pair("client_secret", secret);
        }
        FormPost { form: form.finish(), authorization: None }
    }

    fn form_without_secret(&self) -> form_urlencoded::Serializer<'static, String> {
        let mut form = form_urlencoded::Serializer::new(String::new());
        form.append_pair("grant_type", "refresh_token");
        form.append_pair("refresh_token", self.refresh_token);
        form.append_pair("client_id", self.client_id);
        form
    }
}

fn url_encoded(text: &str) -> String {
    form_urlencoded::byte_serialize(text.as_bytes()).collect()
}

/// How to talk to the OIDC issuer.
struct Issuer<'a> {
    /// The issuer's CA bundle as PEM; `None` means the system's roots.
    authority: Option<Vec<u8>>,
    user_agent: &'a str,
}

impl Issuer<'_> {
    /// Looks the endpoint up in the issuer's discovery document.
    async fn token_endpoint(&self, issuer_url: &str) -> Result<String, AuthError> {
        let url = format!("{}/.well-known/openid-configuration", issuer_url.trim_end_matches('/'));
        let discovery = self.ask(&url, None).await?;
        match discovery["token_endpoint"].as_str() {
            Some(endpoint) => Ok(endpoint.to_owned()),
            None => Err(AuthError("the issuer names no token_endpoint".into())),
        }
    }

    /// Sends `post`, or without it a GET, and returns the JSON of a successful reply.
    async fn ask(&self, url: &str, post: Option<FormPost>) -> Result<Value, AuthError> {
        let uri: Uri = url.parse().map_err(|why| error_at(url, why))?;
        let transport = Transport::to_host_of(&uri, self.authority.clone(), None, self.user_agent)
            .map_err(|why| error_at(url, why))?;
        let mut request = Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
        let mut body = Vec::new();
        if let Some(FormPost { form, authorization }) = post {
            request = request
                .method(Method::POST)
                .header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
            if let Some(authorization) = authorization {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            body = form.into_bytes();
        }
        let request = request.body(body.into()).map_err(|why| error_at(url, why))?;

        let response = transport.send(request).await.map_err(|why| error_at(url, why.failure))?;
        let (head, body) = response.into_parts();
        let body = collect(body, REPLY_LIMIT).await.map_err(|why| error_at(url, why))?;
        // If the reply is not JSON, the error names the HTTP code or the field that is missing.
        let reply: Value = serde_json::from_slice(&body).unwrap_or(Value::Null);
        if head.status.is_success() {
            return Ok(reply);
        }
        // Only OAuth's fixed error codes are shown: the description may repeat the token.
        let code = reply["error"].as_str().filter(|code| is_oauth_error_code(code)).unwrap_or("");
        Err(error_at(url, format!("HTTP {} {code}", head.status.as_u16())))
    }
}

/// Whether the text looks like `invalid_grant`, and so cannot be a token.
fn is_oauth_error_code(text: &str) -> bool {
    text.len() < 32 && text.chars().all(|c| c.is_ascii_lowercase() || c == '_')
}

fn error_at(url: &str, why: impl Display) -> AuthError {
    AuthError(format!("{url}: {why}"))
}
