//! Sends a span for each handler call to an OpenTelemetry collector, over HTTP or HTTPS.

use std::{fmt, sync::Arc, time::Duration};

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

const TIMEOUT: Duration = Duration::from_secs(3);
const REPLY_LIMIT: usize = 64 << 10;

pub(super) struct Traces(SdkTracerProvider);

/// The name and the value of an exporter's variable. The one for traces comes first.
fn setting(name: &str) -> Option<(String, String)> {
    let names = [format!("OTEL_EXPORTER_OTLP_TRACES_{name}"), format!("OTEL_EXPORTER_OTLP_{name}")];
    names.into_iter().find_map(|name| {
        std::env::var(&name).ok().filter(|value| !value.is_empty()).map(|value| (name, value))
    })
}

impl Traces {
    /// The error is for a warning: the specification lets no wrong setting stop the program.
    pub(super) fn from_environment() -> Result<Option<Self>, String> {
        let says = |name, word| {
            std::env::var(name).is_ok_and(|value| value.trim().eq_ignore_ascii_case(word))
        };
        let is_off = says("OTEL_SDK_DISABLED", "true") || says("OTEL_TRACES_EXPORTER", "none");
        let Some((variable, url)) = setting("ENDPOINT").filter(|_| !is_off) else {
            return Ok(None);
        };
        let url = url
            .parse::<Uri>()
            .ok()
            .filter(|url| matches!(url.scheme_str(), Some("http" | "https")));
        let url = url.ok_or(format!(
            "{variable} must begin with http:// or https://, like http://localhost:4318"
        ))?;
        let file = |name| {
            setting(name)
                .map_or(Ok(None), |(name, path)| pem(&name, None, Some(&path)))
                .map_err(|why| why.0)
        };
        let key = file("CLIENT_KEY")?.map(|key| String::from_utf8_lossy(&key).into_owned().into());
        let transport = Transport::to_host_of(
            &url,
            file("CERTIFICATE")?,
            file("CLIENT_CERTIFICATE")?.zip(key),
            "operator-runtime",
        );
        let sender = Sender {
            transport: transport.map_err(|why| format!("{variable}: {why}"))?.into(),
            runtime: Handle::current(),
        };
        let exporter = SpanExporter::builder().with_http().with_http_client(sender).build();
        let exporter = exporter.map_err(|error| format!("{variable}: {error}"))?;
        Ok(Some(Self(SdkTracerProvider::builder().with_batch_exporter(exporter).build())))
    }

    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer().with_tracer(self.0.tracer("operator-runtime"))
    }

    pub(super) async fn flush(self) {
        // Shutdown blocks on an export request that needs this runtime, so it runs on another
        // thread.
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(TIMEOUT)).await;
    }
}

/// Runs requests on the operator's runtime, since the exporter's own thread has none.
struct Sender {
    transport: Arc<Transport>,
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
        let transport = self.transport.clone();
        let exchange = async move {
            let (head, body) = transport
                .send(request.map(Into::into))
                .await
                .map_err(|error| error.failure)?
                .into_parts();
            Ok(Response::from_parts(
                head,
                Limited::new(body, REPLY_LIMIT).collect().await?.to_bytes(),
            ))
        };
        self.runtime.spawn(async { tokio::time::timeout(TIMEOUT, exchange).await }).await??
    }
}
