//! Writes JSON text with the escapes that the API server needs in each kind of request.
//!
//! JSON allows several spellings of one string, and the API server does not treat them alike. Each
//! function here changes only the spelling, never the value.

use serde_json::Value;

/// Appends `text` as a JSON string, with its quotes.
pub(crate) fn quote(out: &mut Vec<u8>, text: &str) {
    if needs_no_escape(text) {
        out.push(b'"');
        out.extend_from_slice(text.as_bytes());
        out.push(b'"');
    } else {
        // Writing a string to memory cannot fail.
        let _ = serde_json::to_writer(out, text);
    }
}

fn needs_no_escape(text: &str) -> bool {
    // The loop has no early exit and no `&&`, so that the compiler can check many bytes at once.
    let mut is_plain = true;
    for byte in text.bytes() {
        is_plain &= (byte >= b' ') & (byte != b'"') & (byte != b'\\');
    }
    is_plain
}

/// `value` as JSON that means the same when it is read as YAML, which is how the API server reads
/// the body of a server-side apply.
pub fn to_yaml_safe(value: &Value) -> Vec<u8> {
    // Serializing a `Value` cannot fail, and this is faster than its `Display`.
    let json = serde_json::to_string(value).unwrap_or_default();
    if json.is_ascii() && !json.contains('\u{7f}') {
        return json.into_bytes();
    }
    escape_characters(json, is_special_in_yaml).into_bytes()
}

/// Whether `character` must be escaped for YAML. YAML refuses some characters that JSON leaves
/// unescaped, and reads others as line breaks.
fn is_special_in_yaml(character: char) -> bool {
    matches!(
        character,
        '\u{7f}'..='\u{9f}' | '\u{2028}' | '\u{2029}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}'
    )
}

/// `value` as JSON whose strings are spelled as Go's encoder spells them, such as `\u003c` for `<`.
/// A JSON patch needs this, since the server may compare the value of a `test` as text.
pub(super) fn to_go_spelling(value: &Value) -> Vec<u8> {
    escape_characters(value.to_string(), is_escaped_by_go).into_bytes()
}

fn is_escaped_by_go(character: char) -> bool {
    matches!(character, '<' | '>' | '&' | '\u{2028}' | '\u{2029}')
}

/// Writes each character that `needs_escape` picks as `\uXXXX`. `needs_escape` must only pick
/// characters up to U+FFFF, and none of JSON's own punctuation.
fn escape_characters(json: String, needs_escape: impl Fn(char) -> bool) -> String {
    if !json.contains(&needs_escape) {
        return json;
    }
    let mut escaped = String::with_capacity(json.len());
    let mut copied_up_to = 0;
    for (position, character) in json.char_indices() {
        if needs_escape(character) {
            escaped.push_str(&json[copied_up_to..position]);
            escaped.push_str(&format!("\\u{:04x}", u32::from(character)));
            copied_up_to = position + character.len_utf8();
        }
    }
    escaped.push_str(&json[copied_up_to..]);
    escaped
}
