//! What the health server answers at each path.
//!
//! | Path | Answer |
//! |---|---|
//! | `/healthz` | Whether the process is alive, for the liveness probe |
//! | `/readyz` | Whether the operator has started, and its watches work |
//! | `/readyz/webhooks` | Whether this replica can answer webhook calls |
//! | `/metrics` | The SDK's and the user's metrics, in the OpenMetrics text format |
//!
//! [`Health`] decides the first three. Each is 200 or 503, with a JSON body that says why.

use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::Full;
use serde_json::{Value, json};
#[cfg(feature = "metrics")]
use tokio::sync::Semaphore;

use crate::{cluster::Cluster, health::Health};

pub(super) type Reply = Response<Full<Bytes>>;

/// The state that the endpoints report.
pub(super) struct Endpoints {
    health: Arc<Health>,
    /// The operator's live state, which `/metrics` reports. It is unset until the operator has
    /// logged in. The reference is weak, so that the server's thread does not keep the objects of a
    /// stopped operator in memory.
    cluster: OnceLock<Weak<Cluster>>,
    /// Allows one scrape at a time. A scrape calls the user's gauge functions. If such a function
    /// hangs, only one thread is stuck, and not one more thread for each scrape.
    #[cfg(feature = "metrics")]
    scraping: Arc<Semaphore>,
}

impl Endpoints {
    pub(super) fn new(health: Arc<Health>) -> Self {
        Self {
            health,
            cluster: OnceLock::new(),
            #[cfg(feature = "metrics")]
            scraping: Arc::new(Semaphore::new(1)),
        }
    }

    pub(super) fn attach(&self, cluster: &Arc<Cluster>) {
        // An operator has one cluster, so this is set only once.
        let _ = self.cluster.set(Arc::downgrade(cluster));
    }

    pub(super) async fn answer(&self, path: &str) -> Reply {
        let (is_ok, report) = match path {
            "/healthz" => self.health.liveness().await,
            "/readyz" => self.health.readiness(),
            "/readyz/webhooks" => self.health.webhook_readiness(),
            #[cfg(feature = "metrics")]
            "/metrics" => return self.metrics().await.unwrap_or_else(cannot_render),
            _ => return not_found(),
        };
        let status = if is_ok { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE };
        json_reply(status, &report)
    }

    /// Answers `/metrics`. A scrape calls the user's code, which may be slow. So the scrape runs on
    /// another thread, and the kubelet's probes do not wait for the scrape.
    #[cfg(feature = "metrics")]
    async fn metrics(&self) -> anyhow::Result<Reply> {
        const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

        let permit = self.scraping.clone().acquire_owned().await?;
        let cluster = self.cluster.get().and_then(Weak::upgrade);
        let rendering = tokio::task::spawn_blocking(move || {
            // The thread owns the permit, since the thread goes on even if the client gives up.
            let _permit = permit;
            super::scrape::render(cluster.as_deref())
        });
        let text = rendering.await??;
        Ok(reply(StatusCode::OK, OPEN_METRICS, text))
    }
}

#[cfg(feature = "metrics")]
fn cannot_render(error: anyhow::Error) -> Reply {
    let message = format!("cannot render the metrics: {error}");
    json_reply(StatusCode::INTERNAL_SERVER_ERROR, &json!({"error": message}))
}

fn not_found() -> Reply {
    let mut paths = vec!["/healthz", "/readyz", "/readyz/webhooks"];
    if cfg!(feature = "metrics") {
        paths.push("/metrics");
    }
    json_reply(StatusCode::NOT_FOUND, &json!({"paths": paths}))
}

fn json_reply(status: StatusCode, body: &Value) -> Reply {
    reply(status, "application/json", format!("{body:#}\n"))
}

fn reply(status: StatusCode, content_type: &'static str, body: String) -> Reply {
    let mut response = Response::new(Full::from(body));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}
