//! Makes text from a user or a server safe to put into a log line or a field of limited size.

use std::borrow::Cow;

/// `text` with its line breaks and other control characters escaped, so that it cannot forge a
/// second log line.
pub fn one_line(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe_in_a_line) {
        return Cow::Borrowed(text);
    }
    let mut line = String::with_capacity(text.len());
    for character in text.chars() {
        if is_unsafe_in_a_line(character) {
            line.extend(character.escape_default());
        } else {
            line.push(character);
        }
    }
    Cow::Owned(line)
}

/// Whether the character could break or garble a log line. U+2028 and U+2029 are Unicode's line and
/// paragraph separators.
fn is_unsafe_in_a_line(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}' | '\u{2029}')
}

/// `text` in at most `limit` bytes. A longer text is cut between two characters, and ends in `...`.
pub fn truncated(text: &str, limit: usize) -> String {
    const ELLIPSIS: &str = "...";
    if text.len() <= limit {
        return text.into();
    }
    let end = text.floor_char_boundary(limit.saturating_sub(ELLIPSIS.len()));
    format!("{}{ELLIPSIS}", &text[..end])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_cut_at_a_character() {
        assert_eq!(truncated("ééééé", 8), "éé...");
        assert_eq!(truncated("short", 8), "short");
    }
}
