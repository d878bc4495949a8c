//! A shorter way to tracing's own text for fields that are plain strings.
//!
//! Each handler call has a span, whose fields are formatted whether or not anything is logged in it.

use std::fmt;

use tracing::field::{Field, Visit};
use tracing_subscriber::{
    field::RecordFields,
    fmt::{
        FormatFields,
        format::{DefaultFields, Writer},
    },
};

const USUAL_LENGTH: usize = 128;

pub(super) struct PlainFields;

impl<'writer> FormatFields<'writer> for PlainFields {
    fn format_fields<R: RecordFields>(&self, mut writer: Writer<'writer>, fields: R) -> fmt::Result {
        let mut plain = Text((!writer.has_ansi_escapes()).then(String::new));
        fields.record(&mut plain);
        match plain.0 {
            Some(text) => writer.write_str(&text),
            None => DefaultFields::new().format_fields(writer, fields),
        }
    }
}

/// `None` once a field has needed more than quotes.
struct Text(Option<String>);

impl Visit for Text {
    fn record_str(&mut self, field: &Field, value: &str) {
        let name = field.name();
        let is_plain = name != "message"
            && name.bytes().all(|byte| byte.is_ascii_lowercase())
            && value.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'"' && byte != b'\\');
        match &mut self.0 {
            Some(text) if is_plain => {
                text.reserve(USUAL_LENGTH.saturating_sub(text.len()));
                text.extend([if text.is_empty() { "" } else { " " }, name, "=\"", value, "\""]);
            }
            _ => self.0 = None,
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {
        self.0 = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn logged(fields: impl for<'w> FormatFields<'w> + Send + Sync + 'static, ansi: bool) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        let lines = tracing_subscriber::fmt().with_ansi(ansi).without_time().fmt_fields(fields);
        tracing::subscriber::with_default(lines.with_writer(file.reopen().unwrap()).finish(), || {
            for name in ["db-1", "", "it's", "a b", "a\"b", "a\\b", "a\nb", "\u{1b}[0m", "é"] {
                let span = tracing::info_span!(
                    "object",
                    name,
                    absent = None::<&str>,
                    late = tracing::field::Empty,
                    kind = "Pod"
                );
                span.record("late", name).in_scope(|| {
                    tracing::info!(r#type = name, "{name}");
                    tracing::info!(message = name);
                    tracing::info!(name, count = 1);
                });
            }
        });
        std::fs::read_to_string(file).unwrap()
    }

    #[test]
    fn the_text_is_that_of_the_default_format() {
        assert!(logged(PlainFields, false).contains(r#"object{name="db-1" kind="Pod" late="db-1"}"#));
        for ansi in [false, true] {
            assert_eq!(logged(PlainFields, ansi), logged(DefaultFields::new(), ansi));
        }
    }
}
