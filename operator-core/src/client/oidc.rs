//! The kubeconfig's `oidc` auth-provider: an ID token, renewed with a refresh token.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::{Method, Request, Uri, header};

use secrecy::{ExposeSecret, SecretString};
use serde_json::{Value, json};

use super::{
    LOG_TARGET,
    auth::{AuthError, ClientAuth, Located, pem, store_in_auth_provider},
    body::collect,
    transport::Transport,
};
use crate::backoff::fingerprint;

const TIMEOUT: Duration = Duration::from_secs(20);
const REPLY_LIMIT: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Oidc {
    /// The fingerprint of the kubeconfig's tokens when they were last taken from it.
    taken: Option<u64>,
    /// The provider may hand out a new one with each refresh.
    refresh_token: Option<SecretString>,
}

struct Issuer<'a> {
    authority: Option<Vec<u8>>,
    user_agent: &'a str,
}

impl Oidc {
    pub(super) async fn credentials(
        &mut self,
        config: &HashMap<String, String>,
        located: &Located,
        refused: bool,
        user_agent: &str,
    ) -> Result<ClientAuth, AuthError> {
        let get = |key: &str| config.get(key).map(String::as_str).filter(|value| !value.is_empty());
        let written = fingerprint((get("id-token"), get("refresh-token")));
        let is_new = self.taken.replace(written) != Some(written);
        if is_new {
            self.refresh_token = get("refresh-token").map(Into::into);
        }
        let is_unexpired =
            |token: &ClientAuth| token.expires.is_none_or(|at| at > SystemTime::now());
        let unexpired = get("id-token").map(ClientAuth::id_token).transpose()?.filter(is_unexpired);
        if let Some(token) =
            unexpired.filter(|_| is_new || (self.refresh_token.is_none() && !refused))
        {
            return Ok(token);
        }
        let refreshed = tokio::time::timeout(TIMEOUT, self.refresh(get, user_agent)).await;
        let refreshed =
            refreshed.unwrap_or_else(|_| Err(AuthError("the issuer does not answer".into())));
        let id_token = refreshed
            .map_err(|why| AuthError(format!("cannot refresh the OIDC id-token: {why}")))?;
        // kubectl and the next process need the new refresh token, since the issuer may accept each
        // only once.
        let refresh_token = self.refresh_token.as_ref().map(ExposeSecret::expose_secret);
        if refresh_token != get("refresh-token") {
            match store_in_auth_provider(
                located,
                &json!({"id-token": id_token, "refresh-token": refresh_token}),
            ) {
                Ok(()) => self.taken = Some(fingerprint((Some(&*id_token), refresh_token))),
                Err(why) => {
                    tracing::warn!(
                        target: LOG_TARGET,
                        "the new OIDC refresh token is kept only in memory: {why}"
                    )
                }
            }
        }
        ClientAuth::id_token(&id_token)
    }

    async fn refresh<'a>(
        &mut self,
        get: impl Fn(&str) -> Option<&'a str>,
        user_agent: &str,
    ) -> Result<String, AuthError> {
        let missing =
            |key: &str| AuthError(format!("the auth-provider has no {key}; log in again"));
        let need = |key: &str| get(key).ok_or_else(|| missing(key));
        let refresh_token =
            self.refresh_token.as_ref().ok_or_else(|| missing("refresh-token"))?.expose_secret();
        let authority_data = get("idp-certificate-authority-data");
        let authority =
            pem("idp-certificate-authority", authority_data, get("idp-certificate-authority"))?;
        let issuer = Issuer { authority, user_agent };
        let url = need("idp-issuer-url")?.trim_end_matches('/');
        let discovery =
            issuer.ask(&format!("{url}/.well-known/openid-configuration"), None, None).await?;
        let endpoint = discovery["token_endpoint"].as_str();
        let endpoint =
            endpoint.ok_or_else(|| AuthError("the issuer names no token_endpoint".into()))?;

        let (client, secret) = (need("client-id")?, get("client-secret"));
        let fields = [
            ("grant_type", "refresh_token"),
            ("refresh_token", refresh_token),
            ("client_id", client),
        ];
        let form = |secret: Option<&str>| {
            let mut form = form_urlencoded::Serializer::new(String::new());
            form.extend_pairs(fields)
                .extend_pairs(secret.map(|secret| ("client_secret", secret)))
                .finish()
        };
        let escaped =
            |text: &str| form_urlencoded::byte_serialize(text.as_bytes()).collect::<String>();
        let basic = secret.map(|secret| {
            format!(
                "Basic {}",
                BASE64_STANDARD.encode(format!("{}:{}", escaped(client), escaped(secret)))
            )
        });
        // Issuers take the client's secret in a header or in the form, and do not reliably say
        // which.
        let reply = match issuer.ask(endpoint, Some(form(None)), basic).await {
            Err(_) if secret.is_some() => issuer.ask(endpoint, Some(form(secret)), None).await?,
            reply => reply?,
        };
        if let Some(rotated) = reply["refresh_token"].as_str() {
            self.refresh_token = Some(rotated.into());
        }
        let id_token = reply["id_token"].as_str();
        id_token
            .map(str::to_owned)
            .ok_or_else(|| AuthError("the issuer returned no id_token".into()))
    }
}

impl Issuer<'_> {
    /// Sends a GET, or a POST of `form`. `basic` is the `Authorization` header.
    async fn ask(
        &self,
        url: &str,
        form: Option<String>,
        basic: Option<String>,
    ) -> Result<Value, AuthError> {
        let refuse = |why: &dyn std::fmt::Display| AuthError(format!("{url}: {why}"));
        let uri: Uri = url.parse().map_err(|error| refuse(&error))?;
        let transport = Transport::to_host_of(&uri, self.authority.clone(), None, self.user_agent)
            .map_err(|why| refuse(&why))?;
        let mut request = Request::get(uri.path_and_query().map_or("/", |path| path.as_str()));
        if form.is_some() {
            request = request.method(Method::POST);
            request = request.header(header::CONTENT_TYPE, "application/x-www-form-urlencoded");
        }
        if let Some(basic) = basic {
            request = request.header(header::AUTHORIZATION, basic);
        }
        let request = request
            .body(form.unwrap_or_default().into_bytes().into())
            .map_err(|error| refuse(&error))?;
        let response = transport.send(request).await.map_err(|error| refuse(&error.failure))?;
        let (head, body) = response.into_parts();
        let body = collect(body, REPLY_LIMIT).await.map_err(|why| refuse(&why))?;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        if head.status.is_success() {
            return Ok(reply);
        }
        // Only OAuth's fixed error codes are shown: the description may repeat the token.
        let is_code = |code: &&str| {
            code.len() < 32 && code.chars().all(|c| c.is_ascii_lowercase() || c == '_')
        };
        let code = reply["error"].as_str().filter(is_code);
        Err(refuse(&format!("HTTP {} {}", head.status.as_u16(), code.unwrap_or_default())))
    }
}
