//! Sets up logging for the command `run`: lines on stderr, as text or as JSON.
//!
//! `RUST_LOG` sets the level. Whatever the level, no reply of the API server is logged whole, since
//! it could be a Secret. With the feature `otlp`, spans are also sent to a collector.

use std::{fmt, io::IsTerminal};

use serde_json::{Map, Value};
use tracing::{Event, Metadata, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter, Layer, Registry,
    filter::filter_fn,
    fmt::{
        FmtContext, FormatEvent, FormattedFields,
        format::{JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

/// The value of `--log-format`.
#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

/// What must be flushed before the process exits.
pub(super) struct Logging {
    #[cfg(feature = "otlp")]
    traces: Option<super::otlp::Traces>,
}

impl Logging {
    /// Exports the buffered spans.
    pub(super) async fn flush(self) {
        #[cfg(feature = "otlp")]
        if let Some(traces) = self.traces {
            traces.flush().await;
        }
    }
}

/// Installs the global `tracing` subscriber. If the user's program has already installed a
/// subscriber, the user's subscriber stays.
pub(super) fn install(format: Format) -> Logging {
    #[cfg(feature = "otlp")]
    let (traces, wrong_setting) = match super::otlp::Traces::from_environment() {
        Ok(traces) => (traces, None),
        Err(why) => (None, Some(why)),
    };

    let subscriber = tracing_subscriber::registry().with(lines(format));
    #[cfg(feature = "otlp")]
    let subscriber = subscriber.with(traces.as_ref().map(super::otlp::Traces::layer));
    let _ = subscriber.with(levels()).with(filter_fn(is_safe_to_log)).try_init();

    // This warning had to wait until there is a log to write it to.
    #[cfg(feature = "otlp")]
    if let Some(why) = wrong_setting {
        tracing::warn!("no traces are sent: {why}");
    }
    Logging {
        #[cfg(feature = "otlp")]
        traces,
    }
}

/// The layer that writes the lines.
fn lines(format: Format) -> Box<dyn Layer<Registry> + Send + Sync> {
    // Internal errors are off, because reporting a closed stderr on stderr would panic.
    let layer =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    match format {
        Format::Text => {
            let is_coloured =
                std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
            layer.with_target(false).with_ansi(is_coloured).boxed()
        }
        Format::Json => layer.fmt_fields(JsonFields::new()).event_format(FlatJson).boxed(),
    }
}

/// The filter of `RUST_LOG`, which is `info` by default.
fn levels() -> EnvFilter {
    let levels =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // The crate rustls-platform-verifier logs every failed TLS handshake at ERROR. The operator
    // reports the same failure itself, and only once.
    match "rustls_platform_verifier=off".parse() {
        Ok(directive) => levels.add_directive(directive),
        Err(_) => levels,
    }
}

/// Whether a log line may be written. kube's client logs whole responses, including Secrets, so
/// none of its lines is written. No error is lost by that, since the client also returns its
/// errors.
fn is_safe_to_log(line: &Metadata<'_>) -> bool {
    !line.target().starts_with("kube_client::client")
}

/// Writes one JSON object on each line. The fields of the enclosing spans, such as the object's
/// name, are at the top level beside the event's own fields, so a log query needs no nested path.
struct FlatJson;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = JsonLine { fields: Map::new() };
        // The outermost span comes first, so that an inner field replaces one of the same name.
        if let Some(spans) = context.event_scope() {
            for span in spans.from_root() {
                // `JsonFields` has stored the span's fields as the text of a JSON object.
                if let Some(text) = span.extensions().get::<FormattedFields<JsonFields>>()
                    && let Ok(fields) = serde_json::from_str::<Map<_, _>>(text)
                {
                    line.fields.extend(fields);
                }
            }
        }
        event.record(&mut line);
        line.set("timestamp", format!("{:.3}", k8s_openapi::jiff::Timestamp::now()));
        line.set("level", event.metadata().level().as_str());
        line.set("target", event.metadata().target());
        writeln!(writer, "{}", Value::Object(line.fields))
    }
}

/// The fields of one line. Numbers and booleans keep their JSON types.
struct JsonLine {
    fields: Map<String, Value>,
}

impl JsonLine {
    fn set(&mut self, name: &str, value: impl Into<Value>) {
        self.fields.insert(name.into(), value.into());
    }
}

impl tracing::field::Visit for JsonLine {
    fn record_str(&mut self, field: &Field, value: &str) {
        self.set(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.set(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.set(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.set(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.set(field.name(), value);
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.set(field.name(), format!("{value:?}"));
    }
}
