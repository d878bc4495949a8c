//! Removes the values that the API server quotes when it refuses a write.
//!
//! A refusal such as `spec.token: Invalid value: "hunter2": must be a date` repeats what was sent.
//! The operator cannot know which of those values are secret: a password may be in a pod's `env`.
//! So every quoted value is hidden, and so is every diff. The field and the reason stay.
//!
//! Where the end of a value cannot be found for certain, the rest of the text is hidden too.

use super::{HIDDEN, SHORTEST_SCRUBBED};

/// How a message of the API server introduces a value.
struct LeadIn {
    /// The words just before the value.
    words: &'static str,
    /// How the value must begin. This tells a value from prose that has the same words.
    value_starts_with: &'static str,
}

const LEAD_INS: [LeadIn; 5] = [
    LeadIn { words: "Invalid value: ", value_starts_with: "" },
    LeadIn { words: "Unsupported value: ", value_starts_with: "" },
    LeadIn { words: "Duplicate value: ", value_starts_with: "" },
    // Server-side apply dumps a value that has the wrong type.
    LeadIn { words: ", got ", value_starts_with: "&" },
    // A strategic merge patch dumps a list item that lacks its key.
    LeadIn { words: "map: ", value_starts_with: "map[" },
];

/// How many of a text's quoted strings are also searched for in the rest of it. Each search reads
/// the whole text, and a refusal can quote thousands of values.
const MOST_SEARCHED_AGAIN: usize = 16;

/// `text` without the values, dumps of objects and diffs that the API server put into it.
pub fn redact_quoted_values(text: &str) -> String {
    let text = without_diffs(text);
    // If the text has been through `{:?}` or `one_line`, its line breaks are a backslash and an
    // `n`, just like those inside a value. `without_diffs` misses a diff in such a text. The end of
    // that diff cannot be found, so all that follows its start is hidden.
    match diff_start(&text, "\\n") {
        Some(start) => without_values(&format!("{} {HIDDEN}", &text[..start])),
        None => without_values(&text),
    }
}

/// Hides each diff. The refusal to update a Pod, a volume or a claim ends in a diff of the old and
/// the new spec.
fn without_diffs(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = diff_start(rest, "\n") {
        out.extend([&rest[..start], " ", HIDDEN]);
        rest = skip_diff_lines(&rest[start..]);
    }
    out.push_str(rest);
    out
}

/// What follows the diff that `text` begins with. `text` starts at the line break before the diff.
fn skip_diff_lines(mut text: &str) -> &str {
    while let Some(lines) = text.strip_prefix('\n') {
        let line_length = lines.find('\n').unwrap_or(lines.len());
        if !is_diff_line(&lines[..line_length]) {
            break;
        }
        text = &lines[line_length..];
    }
    text
}

/// The position of the `line_break` before the first diff in `text`.
fn diff_start(text: &str, line_break: &str) -> Option<usize> {
    if !text.contains(line_break) {
        return None;
    }
    // A diff has a line that begins with `-` or `+`, so none starts after the last such line.
    let last_changed_line = ["-", "+"]
        .into_iter()
        .filter_map(|sign| text.rfind(&format!("{line_break}{sign}")))
        .max()?;
    for (start, _) in text.match_indices(line_break) {
        let line = text[start + line_break.len()..].split(line_break).next()?;
        // Text that was escaped twice has one more backslash before each line break.
        if start <= last_changed_line && opens_diff(line.trim_end_matches('\\')) {
            return Some(start);
        }
    }
    None
}

/// Whether `line` is the first line of a diff. Newer servers print a unified diff. Older servers,
/// and many webhooks, print a diff from the library go-cmp, which opens with an indented Go type
/// such as `  core.PodSpec{`.
fn opens_diff(line: &str) -> bool {
    let is_unified = line.starts_with("@@ ") || line.starts_with("--- ");
    // In escaped text, the indent may be an escape such as `\t`.
    let is_indented = is_diff_line(line) || line.starts_with('\\');
    is_unified || (is_indented && line.ends_with(['{', '(']))
}

/// Whether `line` can be part of a diff. go-cmp indents with either spaces or non-breaking spaces
/// (U+00A0).
fn is_diff_line(line: &str) -> bool {
    line.is_empty() || line.starts_with([' ', '\u{a0}', '\t', '-', '+', '@'])
}

/// Hides each value that follows one of the [`LEAD_INS`].
fn without_values(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut quoted_strings = Vec::new();
    let mut rest = text;
    while let Some(start) = value_start(rest) {
        let (before, from_value) = rest.split_at(start);
        let (value, after) = from_value.split_at(value_length(from_value));
        out.extend([before, HIDDEN]);
        // A very short string is not searched for again, since it would match ordinary text.
        if value.starts_with('"') && value.len() >= SHORTEST_SCRUBBED + "\"\"".len() {
            quoted_strings.push(value);
        }
        rest = after;
    }
    out.push_str(rest);
    // An error about a string's format quotes the string a second time, with no lead-in.
    for value in quoted_strings.into_iter().take(MOST_SEARCHED_AGAIN) {
        out = out.replace(value, HIDDEN);
    }
    out
}

/// The position of the first value in `text`.
fn value_start(text: &str) -> Option<usize> {
    LEAD_INS.iter().filter_map(|lead_in| lead_in.first_value_in(text)).min()
}

impl LeadIn {
    fn first_value_in(&self, text: &str) -> Option<usize> {
        text.match_indices(self.words)
            .map(|(position, _)| position + self.words.len())
            .find(|start| text[*start..].starts_with(self.value_starts_with))
    }
}

/// The length of the value that `text` begins with. The value ends at the first `:`, `,` or `]`
/// that is outside its own quotes and brackets.
fn value_length(text: &str) -> usize {
    // The value is `[hidden]` already, because the text has been redacted before.
    if text.starts_with(HIDDEN) {
        return HIDDEN.len();
    }
    let mut position = Position::Outside;
    let mut open_brackets = 0_usize;
    for (index, byte) in text.bytes().enumerate() {
        match (position, byte) {
            (Position::AfterBackslash, _) => position = Position::InString,
            (Position::InString, b'\\') => position = Position::AfterBackslash,
            (Position::InString, b'"') => position = Position::Outside,
            (Position::InString, _) => {}
            // The text was escaped again by `{:?}`, so the value's end is unknown: hide the rest.
            (Position::Outside, b'\\') => break,
            (Position::Outside, b'"') => position = Position::InString,
            (Position::Outside, b'{' | b'[') => open_brackets += 1,
            (Position::Outside, b'}' | b']') if open_brackets > 0 => open_brackets -= 1,
            (Position::Outside, b':' | b',' | b']') if open_brackets == 0 => return index,
            (Position::Outside, _) => {}
        }
    }
    text.len()
}

/// Where [`value_length`] is, with respect to the quoted strings in a value.
#[derive(Clone, Copy)]
enum Position {
    /// Not in a string, so punctuation counts.
    Outside,
    /// In a string, which the next quote ends.
    InString,
    /// In a string, just after a backslash. Not even a quote ends the string here.
    AfterBackslash,
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::redact::one_line;

    #[test]
    fn echoed_values_go_and_the_reason_stays() {
        let echo = r#"patch: Invalid value: "{\"data\":{\"a\":\"hunter2\"}}": illegal base64"#;
        assert_eq!(redact_quoted_values(echo), "patch: Invalid value: [hidden]: illegal base64");
        assert_eq!(redact_quoted_values(&redact_quoted_values(echo)), redact_quoted_values(echo));
        assert!(!redact_quoted_values(&format!("{echo:?}")).contains("hunter2"));
        assert!(
            !redact_quoted_values(r#"Invalid value: "hunter2": must be a date: "hunter2""#)
                .contains("hunter2")
        );
        assert_eq!(
            redact_quoted_values(r#"Invalid value: {"a":"b: c"}: no"#),
            "Invalid value: [hidden]: no"
        );
    }

    #[test]
    fn a_diff_goes_however_it_is_printed() {
        for diff in [
            "@@ -9,7 +9,7 @@\n  \"A\": \"hunter1\",\n- \"B\": \"a\\nhunter2\"\n+ \"B\": 3\n",
            "  core.PodSpec{\n  \tA: \"hunter1\",\n- \tB: \"hunter2\",\n\
             + \tB: \"hunter3\",\n  }\n",
            "\u{a0}\u{a0}core.PodSpec{\n-\u{a0}\tB: \"hunter2\",\n\u{a0}\u{a0}}\n",
        ] {
            let refusal =
                format!("[spec: Forbidden: is immutable\n{diff}, spec.a: Required value]");
            assert_eq!(
                redact_quoted_values(&refusal),
                "[spec: Forbidden: is immutable [hidden]\n, spec.a: Required value]"
            );
            let debug = format!("{refusal:?}");
            for escaped in [one_line(&refusal).into(), format!("{debug:?}"), debug] {
                let shown = redact_quoted_values(&escaped);
                assert!(shown.contains("is immutable") && !shown.contains("hunter"), "{shown}");
            }
        }
    }

    #[test]
    fn a_dump_goes() {
        for refusal in [
            r#"spec: Invalid value: core.Pod{Env:[]core.EnvVar{Value:"}hunter2"}}: is immutable"#,
            r#".data: expected map, got &value.valueUnstructured{Value:"hunter2"}"#,
            ".data: expected map, got &{hunter2}",
            "map: map[value:hunter2] does not contain declared merge key: name",
        ] {
            assert!(!redact_quoted_values(refusal).contains("hunter2"), "{refusal}");
        }
    }

    #[test]
    fn other_text_of_several_lines_stays() {
        for text in ["two faults:\n- one\n- another", "Spec {\n    a: A {\n    },\n}", "a, got b"] {
            assert_eq!(redact_quoted_values(text), text);
        }
    }
}
