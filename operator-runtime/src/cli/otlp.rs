//! Sends a span for each handler call to an OpenTelemetry collector, over plain HTTP.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use opentelemetry::trace::TracerProvider;
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithHttpConfig};
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::Handle;
use tracing::Subscriber;
use tracing_subscriber::{Layer, registry::LookupSpan};

use crate::Error;

const ENDPOINTS: [&str; 2] = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"];
const TIMEOUT: Duration = Duration::from_secs(3);
const REPLY_LIMIT: usize = 64 << 10;

pub(super) struct Traces(SdkTracerProvider);

impl Traces {
    pub(super) fn from_environment() -> Result<Option<Self>, Error> {
        let given =
            |name: &'static str| Some((name, std::env::var(name).ok().filter(|url| !url.is_empty())?));
        let Some((variable, url)) = ENDPOINTS.into_iter().find_map(given) else { return Ok(None) };
        if !url.starts_with("http://") {
            return Err(Error::Setup(format!(
                "{variable} must begin with http://, like http://localhost:4318; let a collector add TLS"
            )));
        }
        let sender =
            Sender { client: Client::builder(TokioExecutor::new()).build_http(), runtime: Handle::current() };
        let exporter = SpanExporter::builder().with_http().with_http_client(sender).build();
        let exporter =
            exporter.map_err(|error| Error::Setup(format!("cannot send traces to {variable}: {error}")))?;
        Ok(Some(Self(SdkTracerProvider::builder().with_batch_exporter(exporter).build())))
    }

    pub(super) fn layer<S: Subscriber + for<'a> LookupSpan<'a>>(&self) -> impl Layer<S> + use<S> {
        tracing_opentelemetry::layer().with_tracer(self.0.tracer("operator-runtime"))
    }

    pub(super) async fn flush(self) {
        // Shutdown blocks on an export request that needs this runtime, so it runs on another thread.
        let _ = tokio::task::spawn_blocking(move || self.0.shutdown_with_timeout(TIMEOUT)).await;
    }
}

/// Runs requests on the operator's runtime, since the exporter's own thread has none.
#[derive(Debug)]
struct Sender {
    client: Client<HttpConnector, Full<Bytes>>,
    runtime: Handle,
}

#[async_trait::async_trait]
impl HttpClient for Sender {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let client = self.client.clone();
        let exchange = async move {
            let (head, body) = client.request(request.map(Full::new)).await?.into_parts();
            Ok(Response::from_parts(head, Limited::new(body, REPLY_LIMIT).collect().await?.to_bytes()))
        };
        self.runtime.spawn(async { tokio::time::timeout(TIMEOUT, exchange).await }).await??
    }
}
