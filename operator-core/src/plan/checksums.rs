//! Finds the checksums in a diff, so that the command `plan` can group diffs that differ only in
//! their checksums.
//!
//! Operators put a hash of a workload's configuration into its pod template. That hash differs from
//! object to object, and tells the reader of a diff nothing.

/// A field whose own key has one of these words holds a checksum, in whichever encoding.
const KEY_WORDS: [&str; 3] = ["checksum", "digest", "hash"];
/// The least length of a checksum under such a key, with its JSON quotes. A shorter value is a
/// setting, such as `true` or `"sha256"`.
const SHORTEST_UNDER_SUCH_A_KEY: usize = 9;
/// Under any other key, a word of at least this many hexadecimal digits is taken for a checksum.
const SHORTEST_HEX_WORD: usize = 12;
/// A word with no letter must be longer, since it could be a number of bytes or an account's id.
const SHORTEST_WITHOUT_A_LETTER: usize = 16;

/// The value of the field at `path`, without its checksums. The result is for comparing only.
pub fn without_checksums(path: &str, value: &str) -> String {
    let key = last_key(path).to_lowercase();
    // An image's digest or tag is kept: a different image is a difference that the reader must see.
    if key.contains("image") || value.contains("@sha256:") {
        return value.to_owned();
    }
    if KEY_WORDS.iter().any(|word| key.contains(word)) && value.len() >= SHORTEST_UNDER_SUCH_A_KEY {
        return String::new();
    }
    let is_separator = |letter: char| !letter.is_ascii_alphanumeric();
    let mut rest = String::new();
    for piece in value.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        rest += if is_checksum(word) { &piece[word.len()..] } else { piece };
    }
    rest
}

/// The last key of a path such as `spec.image` or `metadata.annotations["example.com/hash"]`.
fn last_key(path: &str) -> &str {
    let separator = if path.ends_with("\"]") { '[' } else { '.' };
    path.rsplit(separator).next().unwrap_or(path)
}

fn is_checksum(word: &str) -> bool {
    let has_letter = word.contains(char::is_alphabetic);
    let shortest = if has_letter { SHORTEST_HEX_WORD } else { SHORTEST_WITHOUT_A_LETTER };
    word.len() >= shortest && word.chars().all(|letter| letter.is_ascii_hexdigit())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_checksums_are_ignored() {
        for (path, one, other, are_alike) in [
            ("env[0].value", "config-0123456789abcdef", "config-fedcba9876543210", true),
            (r#"annotations["a.io/checksum"]"#, "q83vEjRWeJA=", "3q2+7wEjRWc=", true),
            ("env[0].value", "one-0123456789abcdef", "other-0123456789abcdef", false),
            ("containers[0].image", "app:0123456789abcdef", "app:fedcba9876543210", false),
            ("spec.bytes", "107374182400", "214748364800", false),
            ("spec.useHash", "true", "false", false),
        ] {
            let found = without_checksums(path, one) == without_checksums(path, other);
            assert_eq!(found, are_alike, "{path}: {one}");
        }
    }
}
