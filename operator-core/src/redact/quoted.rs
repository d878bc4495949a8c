//! Removes the values that the API server quotes when it refuses a write.
//!
//! The server does not know which values are secret, and neither do we: a password may be in a
//! pod's `env`. So every quoted value goes, and the field and the reason stay.

use super::{HIDDEN, SHORTEST_SCRUBBED};

/// The text before a quoted value, and how that value must begin.
const LEAD_INS: [(&str, &str); 5] = [
    ("Invalid value: ", ""),
    ("Unsupported value: ", ""),
    ("Duplicate value: ", ""),
    // Server-side apply dumps a value that has the wrong type.
    (", got ", "&"),
    // A strategic merge patch dumps a list item that lacks its key.
    ("map: ", "map["),
];
const MOST_ECHOED: usize = 16;

/// `text` without the values, dumps of objects and diffs that the API server put into it.
pub fn redact_quoted_values(text: &str) -> String {
    let text = without_diffs(text);
    // After `{:?}` or `one_line`, a line break looks like a `\n` inside a value. The diff's end is
    // then unknown, so all that follows its start is hidden.
    match diff_start(&text, "\\n") {
        Some(start) => without_values(&format!("{} {HIDDEN}", &text[..start])),
        None => without_values(&text),
    }
}

/// The refusal to update a Pod, a volume or a claim ends in a diff of the old and the new spec.
fn without_diffs(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(start) = diff_start(rest, "\n") {
        out.extend([&rest[..start], " ", HIDDEN]);
        rest = &rest[start..];
        while let Some(lines) = rest.strip_prefix('\n') {
            let length = lines.find('\n').unwrap_or(lines.len());
            if !is_diff_line(&lines[..length]) {
                break;
            }
            rest = &lines[length..];
        }
    }
    out + rest
}

/// Where the line break before the first diff is.
fn diff_start(text: &str, line_break: &str) -> Option<usize> {
    if !text.contains(line_break) {
        return None;
    }
    let last_change = ["-", "+"]
        .into_iter()
        .filter_map(|sign| text.rfind(&format!("{line_break}{sign}")))
        .max()?;
    for (start, _) in text.match_indices(line_break) {
        let line = text[start + line_break.len()..].split(line_break).next()?;
        // Text that was escaped twice has one more backslash before each line break.
        if start <= last_change && opens_diff(line.trim_end_matches('\\')) {
            return Some(start);
        }
    }
    None
}

/// Newer servers print a unified diff. Older servers, and many webhooks, print that of go-cmp,
/// which opens with a Go type.
fn opens_diff(line: &str) -> bool {
    let is_unified = line.starts_with("@@ ") || line.starts_with("--- ");
    let is_indented = is_diff_line(line) || line.starts_with('\\');
    is_unified || (is_indented && line.ends_with(['{', '(']))
}

/// go-cmp indents with either spaces or non-breaking spaces.
fn is_diff_line(line: &str) -> bool {
    line.is_empty() || line.starts_with([' ', '\u{a0}', '\t', '-', '+', '@'])
}

fn without_values(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    let mut echoed = Vec::new();
    let mut rest = text;
    while let Some(start) = value_start(rest) {
        let (kept, value) = rest.split_at(start);
        let (value, after) = value.split_at(quoted_length(value));
        out.extend([kept, HIDDEN]);
        if value.starts_with('"') && value.len() > SHORTEST_SCRUBBED + 1 {
            echoed.push(value);
        }
        rest = after;
    }
    out.push_str(rest);
    // A format error quotes the value a second time.
    echoed.into_iter().take(MOST_ECHOED).fold(out, |out, value| out.replace(value, HIDDEN))
}

fn value_start(text: &str) -> Option<usize> {
    let starts = LEAD_INS.iter().filter_map(|(lead_in, opening)| {
        let mut ends = text.match_indices(lead_in).map(|(at, _)| at + lead_in.len());
        ends.find(|end| text[*end..].starts_with(opening))
    });
    starts.min()
}

fn quoted_length(text: &str) -> usize {
    if text.starts_with(HIDDEN) {
        return HIDDEN.len();
    }
    let (mut quoted, mut escaped, mut depth) = (false, false, 0_usize);
    for (index, byte) in text.bytes().enumerate() {
        match byte {
            _ if escaped => escaped = false,
            b'\\' if quoted => escaped = true,
            // The text was escaped again by `{:?}`, so the value's end is unknown: hide the rest.
            b'\\' => break,
            b'"' => quoted = !quoted,
            _ if quoted => {}
            b'{' | b'[' => depth += 1,
            b'}' | b']' if depth > 0 => depth -= 1,
            b':' | b',' | b']' if depth == 0 => return index,
            _ => {}
        }
    }
    text.len()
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
            "  core.PodSpec{\n  \tA: \"hunter1\",\n- \tB: \"hunter2\",\n+ \tB: \"hunter3\",\n  }\n",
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
