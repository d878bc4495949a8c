// Keeps a check at an uptime-monitoring service for each `UptimeCheck`, and shows in its status
// whether the URL is up.
//
// The service's API is made up, but of the usual shape. For a real one, change `Provider`.

use std::{path::PathBuf, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use operator_runtime::prelude::*;
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};

/// A URL that is checked from outside the cluster.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "example.com",
    version = "v1",
    kind = "UptimeCheck",
    namespaced,
    status = "CheckStatus"
)]
#[kube(printcolumn = r#"{"name": "Up", "type": "boolean", "jsonPath": ".status.up"}"#)]
struct CheckSpec {
    url: String,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
struct CheckStatus {
    /// The provider's name for the check.
    id: Option<String>,
    /// The UID of the object that the check was made for. A restored object has a new UID.
    owner: Option<String>,
    up: Option<bool>,
    conditions: Option<Vec<Condition>>,
}

/// After a crash this runs again with the same key, so the provider makes one check. The key also
/// outlasts an edit, so the provider must remember it only for a request that it has accepted.
#[on::create(condition = "Ready", rate = "5/s")]
async fn register(
    check: &UptimeCheck,
    attempt: Attempt,
    provider: State<Provider>,
) -> Result<CheckStatus> {
    let id = provider.create(check, attempt.idempotency_key()).await?.id;
    Ok(CheckStatus { id: Some(id), owner: check.uid(), ..Default::default() })
}

/// A restart runs this for every object, so `rate` keeps it within the provider's quota.
#[on::reconcile(condition = "Ready", rate = "20/s", replace)]
async fn update(check: &UptimeCheck, provider: State<Provider>) -> Result<CheckStatus> {
    let id = match &check.status {
        Some(CheckStatus { id: Some(id), owner, .. }) if *owner == check.uid() => id,
        _ => bail!(Waiting::new("it is not registered yet")),
    };
    let remote = match provider.update(id, check).await? {
        Some(remote) => remote,
        // Somebody has deleted the check at the provider. A reconciler's own idempotency key
        // changes with a restart, so the key is made from the old id.
        None => provider.create(check, &format!("replaces-{id}")).await?,
    };
    Ok(CheckStatus { id: Some(remote.id), owner: check.uid(), up: remote.up, conditions: None })
}

/// By owner, since a crash may have kept the id out of the status.
#[on::delete(rate = "5/s")]
async fn unregister(check: &UptimeCheck, provider: State<Provider>) -> Result<()> {
    provider.delete_owned_by(check).await
}

/// Wakes `update` when a check goes up or down, or is changed at the provider.
#[on::source]
async fn follow(provider: State<Provider>, checks: Wake<UptimeCheck>) -> Result<()> {
    let mut cursor = provider.changes(None).await?.cursor;
    checks.all(); // for what changed while nobody was listening
    loop {
        let changes = provider.changes(Some(cursor)).await?;
        for name in changes.names {
            checks.object(name);
        }
        cursor = changes.cursor;
    }
}

#[derive(clap::Args)]
struct Flags {
    /// The provider's API, like https://uptime.example.com/v1
    #[arg(long)]
    provider_url: Url,
    /// The file with its token. It is read for each request, so a mounted Secret can be rotated
    #[arg(long, default_value = "/var/run/secrets/uptime/token")]
    provider_token_file: PathBuf,
}

struct Provider {
    http: reqwest::Client,
    flags: State<Flags>,
}

#[derive(Deserialize)]
struct RemoteCheck {
    id: String,
    up: Option<bool>,
}

#[derive(Deserialize)]
struct Changes {
    cursor: u64,
    names: Vec<String>,
}

#[on::startup]
async fn connect(flags: State<Flags>) -> Result<Provider> {
    // This fails only if it is installed already.
    #[allow(
        deprecated,
        reason = "the SDK uses ring too, and a second TLS library would only add to the build"
    )]
    let _ = rustls::crypto::ring::default_provider().install_default();
    Ok(Provider {
        http: reqwest::Client::builder().timeout(Duration::from_secs(60)).build()?,
        flags,
    })
}

impl Provider {
    async fn create(&self, check: &UptimeCheck, key: &str) -> Result<RemoteCheck> {
        let request = self.request(Method::POST, &["checks"])?.header("Idempotency-Key", key);
        Ok(accepted(request.json(&body(check)).send().await?).await?.json().await?)
    }

    /// `None` if the provider has no such check of this owner.
    async fn update(&self, id: &str, check: &UptimeCheck) -> Result<Option<RemoteCheck>> {
        let request = self.request(Method::PUT, &["checks", id])?.query(&[("owner", check.uid())]);
        match request.json(&body(check)).send().await? {
            reply if reply.status() == StatusCode::NOT_FOUND => Ok(None),
            reply => Ok(Some(accepted(reply).await?.json().await?)),
        }
    }

    async fn delete_owned_by(&self, check: &UptimeCheck) -> Result<()> {
        let owner = check.uid().context("the object has no UID")?;
        let request = self.request(Method::DELETE, &["checks"])?.query(&[("owner", owner)]);
        accepted(request.send().await?).await?;
        Ok(())
    }

    /// With a cursor, the provider answers at the next change, or after 30 s.
    async fn changes(&self, after: Option<u64>) -> Result<Changes> {
        let request = self.request(Method::GET, &["changes"])?.query(&[("after", after)]);
        Ok(accepted(request.send().await?).await?.json().await?)
    }

    fn request(&self, method: Method, path: &[&str]) -> Result<RequestBuilder> {
        let mut url = self.flags.provider_url.clone();
        url.path_segments_mut()
            .ok()
            .context("--provider-url is not an HTTP URL")?
            .pop_if_empty()
            .extend(path);
        let file = &self.flags.provider_token_file;
        let token = std::fs::read_to_string(file)
            .with_context(|| format!("cannot read {}", file.display()))?;
        Ok(self.http.request(method, url).bearer_auth(token.trim()))
    }
}

fn body(check: &UptimeCheck) -> serde_json::Value {
    let name = format!("{}/{}", check.namespace().unwrap_or_default(), check.name_any());
    json!({"name": name, "owner": check.uid(), "url": check.spec.url})
}

/// Turns a refusal into the error that says what should follow.
async fn accepted(reply: Response) -> Result<Response> {
    match reply.status() {
        StatusCode::UNPROCESSABLE_ENTITY => {
            bail!(
                Permanent::new(format!("the provider refuses it: {}", reply.text().await?))
                    .reason("Refused")
            )
        }
        StatusCode::TOO_MANY_REQUESTS => {
            let header = reply.headers().get("Retry-After");
            let seconds = header.and_then(|value| value.to_str().ok()?.parse().ok());
            bail!(
                Temporary::new("over the provider's quota")
                    .after(Duration::from_secs(seconds.unwrap_or(30)))
            )
        }
        _ => Ok(reply.error_for_status()?),
    }
}

#[tokio::main]
async fn main() -> ExitCode {
    let operator = Operator::new("uptime.example.com").crd::<UptimeCheck>();
    operator.cli_with(|operator, flags: Flags| operator.state(flags)).await
}
