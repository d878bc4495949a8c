//! Log lines on stderr, as text or as flat JSON.

use std::{fmt, io::IsTerminal};

use serde_json::{Map, Value};
use tracing::{Event, Subscriber, field::Field, level_filters::LevelFilter};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::filter_fn,
    fmt::{
        FmtContext, FormatEvent, FormattedFields,
        format::{JsonFields, Writer},
    },
    layer::SubscriberExt,
    registry::LookupSpan,
    util::SubscriberInitExt,
};

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum Format {
    Text,
    Json,
}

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

/// A subscriber that the program has set up already is left in place.
pub(super) fn install(format: Format) -> Logging {
    // Internal errors are off, because reporting a closed stderr on stderr would panic.
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    let colored = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = match format {
        Format::Text => lines.with_target(false).with_ansi(colored).boxed(),
        Format::Json => lines.fmt_fields(JsonFields::new()).event_format(FlatJson).boxed(),
    };
    let mut levels =
        EnvFilter::builder().with_default_directive(LevelFilter::INFO.into()).from_env_lossy();
    // This crate logs every failed handshake at ERROR. The operator already reports that failure
    // once.
    if let Ok(quiet) = "rustls_platform_verifier=off".parse() {
        levels = levels.add_directive(quiet);
    }
    // kube's client logs whole responses, including Secrets. Its errors are returned to us anyway.
    let without_replies = filter_fn(|line| !line.target().starts_with("kube_client::client"));
    #[cfg(feature = "otlp")]
    let (traces, problem) = super::otlp::Traces::from_environment()
        .map_or_else(|why| (None, Some(why)), |it| (it, None));
    let logging = Logging {
        #[cfg(feature = "otlp")]
        traces,
    };
    let subscriber = tracing_subscriber::registry().with(lines);
    #[cfg(feature = "otlp")]
    let subscriber = subscriber.with(logging.traces.as_ref().map(super::otlp::Traces::layer));
    let _ = subscriber.with(levels).with(without_replies).try_init();
    #[cfg(feature = "otlp")]
    if let Some(problem) = problem {
        tracing::warn!("no traces are sent: {problem}");
    }
    logging
}

/// One JSON object per line, with the span fields merged into the event's fields.
struct FlatJson;

impl<S: Subscriber + for<'a> LookupSpan<'a>> FormatEvent<S, JsonFields> for FlatJson {
    fn format_event(
        &self,
        context: &FmtContext<'_, S, JsonFields>,
        mut writer: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        let mut line = Fields(Map::new());
        for span in context.event_scope().into_iter().flat_map(|scope| scope.from_root()) {
            let fields = span
                .extensions()
                .get::<FormattedFields<JsonFields>>()
                .and_then(|fields| serde_json::from_str::<Map<_, _>>(fields).ok());
            line.0.extend(fields.unwrap_or_default());
        }
        event.record(&mut line);
        line.0.insert(
            "timestamp".into(),
            format!("{:.3}", k8s_openapi::jiff::Timestamp::now()).into(),
        );
        line.0.insert("level".into(), event.metadata().level().as_str().into());
        line.0.insert("target".into(), event.metadata().target().into());
        writeln!(writer, "{}", Value::Object(line.0))
    }
}

struct Fields(Map<String, Value>);

macro_rules! record_as_json {
    ($($method:ident: $value:ty),*) => {$(
        fn $method(&mut self, field: &Field, value: $value) {
            self.0.insert(field.name().into(), value.into());
        }
    )*};
}

impl tracing::field::Visit for Fields {
    record_as_json!(record_str: &str, record_bool: bool, record_i64: i64, record_u64: u64, record_f64: f64);

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
