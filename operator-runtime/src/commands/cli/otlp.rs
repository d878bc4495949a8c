//! Sends a span for each handler call to an OpenTelemetry collector, over HTTP or HTTPS.
//!
//! The standard `OTEL_*` environment variables configure it, and nothing is sent unless they name
//! an endpoint. The requests go through the SDK's own HTTP transport, so the binary needs no second
//! HTTP client.

use std::{fmt, num::NonZeroU32, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, Uri};
use http_body_util::{BodyExt, Limited};
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::trace::SdkTracerProvider;
use operator_core::client::{Transport, auth::pem};
use tokio::runtime::Handle;
use tracing::Subscriber;
use tracing_subscriber::{Layer, registry::LookupSpan};

/// The limit for one request to the collector, and for the last export at shutdown, unless a
/// variable sets another. It is short, so that a collector that is down does not hold up a restart.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(3);
/// The most bytes that are read of the collector's reply.
const REPLY_LIMIT: usize = 64 * 1024;

/// Collects spans, and exports them in batches.
pub(super) struct Traces {
    provider: SdkTracerProvider,
    timeout: Duration,
}

impl Traces {
    /// Sets up the exporter from the `OTEL_*` variables. Returns `None` if no endpoint is set, or
    /// tracing is turned off. The caller logs an error as a warning and goes on, because
    /// OpenTelemetry's specification says that a wrong setting must not stop the program.
    pub(super) fn from_environment() -> Result<Option<Self>, String> {
        if is_set_to("OTEL_SDK_DISABLED", "true") || is_set_to("OTEL_TRACES_EXPORTER", "none") {
            return Ok(None);
        }
        let Some(endpoint) = Setting::read("ENDPOINT") else {
            return Ok(None);
        };
        let transport = Arc::new(transport_to(&endpoint)?);
        let timeout = read_timeout()?;
        let sender = Sender { transport, timeout, runtime: Handle::current() };
        let exporter = SpanExporter::builder().with_http().with_http_client(sender).build();
        let exporter = exporter.map_err(|error| format!("{}: {error}", endpoint.variable))?;
        let provider = SdkTracerProvider::builder().with_batch_exporter(exporter).build();
        Ok(Some(Self { provider, timeout }))
    }

    /// The layer that hands the spans of `tracing` to the exporter.
    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer().with_tracer(self.provider.tracer("operator-runtime"))
    }

    /// Exports the remaining spans, and shuts the exporter down.
    pub(super) async fn flush(self) {
        // Shutdown blocks on an export request that needs this runtime, so it runs on another
        // thread.
        let Self { provider, timeout } = self;
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(timeout)).await;
    }
}

/// One of the exporter's environment variables.
struct Setting {
    /// The variable's full name, for an error message.
    variable: String,
    value: String,
}

impl Setting {
    /// Reads the variable for traces that ends in `suffix`, or else the general variable that also
    /// covers metrics and logs. An empty variable counts as not set.
    fn read(suffix: &str) -> Option<Self> {
        for prefix in ["OTEL_EXPORTER_OTLP_TRACES_", "OTEL_EXPORTER_OTLP_"] {
            let variable = format!("{prefix}{suffix}");
            if let Ok(value) = std::env::var(&variable)
                && !value.is_empty()
            {
                return Some(Self { variable, value });
            }
        }
        None
    }
}

fn is_set_to(variable: &str, word: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value.trim().eq_ignore_ascii_case(word))
}

fn read_timeout() -> Result<Duration, String> {
    let Some(Setting { variable, value }) = Setting::read("TIMEOUT") else {
        return Ok(DEFAULT_TIMEOUT);
    };
    match value.trim().parse::<NonZeroU32>() {
        Ok(milliseconds) => Ok(Duration::from_millis(milliseconds.get().into())),
        Err(_) => Err(format!("{variable} must be a positive number of milliseconds, like 10000")),
    }
}

/// A transport to the collector, with the CA and the client certificate that the variables name.
fn transport_to(endpoint: &Setting) -> Result<Transport, String> {
    let variable = &endpoint.variable;
    let url = match endpoint.value.parse::<Uri>() {
        Ok(url) if matches!(url.scheme_str(), Some("http" | "https")) => url,
        _ => {
            return Err(format!(
                "{variable} must begin with http:// or https://, like http://localhost:4318"
            ));
        }
    };
    let key = read_pem_file("CLIENT_KEY")?;
    let authority = read_pem_file("CERTIFICATE")?;
    let certificate = read_pem_file("CLIENT_CERTIFICATE")?;
    let identity = match (certificate, key) {
        (Some(certificate), Some(key)) => {
            Some((certificate, String::from_utf8_lossy(&key).into_owned().into()))
        }
        (None, None) => None,
        _ => {
            let why = "set both OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and \
                       OTEL_EXPORTER_OTLP_CLIENT_KEY, or neither";
            return Err(why.into());
        }
    };
    Transport::to_host_of(&url, authority, identity, "operator-runtime")
        .map_err(|why| format!("{variable}: {why}"))
}

/// The content of the file that the [`Setting`] with this suffix names, if it is set.
fn read_pem_file(suffix: &str) -> Result<Option<Vec<u8>>, String> {
    let Some(Setting { variable, value: path }) = Setting::read(suffix) else {
        return Ok(None);
    };
    // `pem` also takes inline data, as a kubeconfig has. These variables only name files.
    let inline_data = None;
    pem(&variable, inline_data, Some(&path)).map_err(|why| why.0)
}

/// The exporter's HTTP client. It runs each request on the operator's runtime, since the exporter's
/// own thread has no async runtime.
struct Sender {
    transport: Arc<Transport>,
    timeout: Duration,
    runtime: Handle,
}

impl fmt::Debug for Sender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Sender").finish_non_exhaustive()
    }
}

#[async_trait::async_trait]
impl HttpClient for Sender {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let exchange = exchange(self.transport.clone(), request);
        let limit = self.timeout;
        let task = self.runtime.spawn(async move { tokio::time::timeout(limit, exchange).await });
        let reply_or_timeout = task.await?;
        reply_or_timeout?
    }
}

async fn exchange(
    transport: Arc<Transport>,
    request: Request<Bytes>,
) -> Result<Response<Bytes>, HttpError> {
    let response = transport.send(request.map(Into::into)).await.map_err(|error| error.failure)?;
    let (head, body) = response.into_parts();
    let body = Limited::new(body, REPLY_LIMIT).collect().await?.to_bytes();
    Ok(Response::from_parts(head, body))
}
