//! Removes known secret values from text.
//!
//! A message seldom quotes a secret as it is. The secret may have gone through `{:?}`, into JSON,
//! into a URL or into base64 on the way. Each such form is a *spelling*. A [`Scrubber`] works out
//! the likely spellings of a secret in advance, and then searches text for all of them.

use std::{cmp::Reverse, collections::HashSet};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use super::{HIDDEN, SHORTEST_SCRUBBED, quoted::redact_quoted_values};

/// A parser's error may quote one line of a secret, such as a private key. So each line of at least
/// this many bytes is a spelling too, up to [`MOST_LINES`] of them.
const SHORTEST_LINE: usize = 16;
const MOST_LINES: usize = 256;

/// How many bytes of earlier spellings survive a call of [`Scrubber::remember`].
const REMEMBERED_BYTES: usize = 256 * 1024;

/// Removes known secret values from text. It has no `Debug`, because it is full of secrets.
#[derive(Clone, Default)]
pub struct Scrubber {
    /// What to search for, oldest first.
    spellings: Vec<String>,
    /// The length of the text to scrub, if this scrubber was made by `for_text`. A longer secret
    /// cannot occur in that text.
    text_length: Option<usize>,
}

impl Scrubber {
    /// A scrubber for `text` alone. It saves the work of computing spellings for secrets that are
    /// too long to occur in `text`: a Secret can have a megabyte of data, and the text is often one
    /// line.
    pub(super) fn for_text(text: &str) -> Self {
        Self { spellings: Vec::new(), text_length: Some(text.len()) }
    }

    /// Whether a secret of this length fits into the text that this scrubber is made for.
    fn could_occur(&self, secret_length: usize) -> bool {
        self.text_length.is_none_or(|text_length| secret_length <= text_length)
    }

    /// Learns `secret`: as it is, line by line, and as Rust, JSON, base64 and URLs spell it.
    pub fn add(&mut self, secret: &str) {
        let secret = secret.trim();
        if secret.len() < SHORTEST_SCRUBBED {
            return;
        }
        let lines = secret.lines().map(str::trim);
        let long_lines = lines.filter(|line| line.len() >= SHORTEST_LINE && *line != secret);
        self.spellings.extend(long_lines.take(MOST_LINES).map(str::to_owned));
        if self.could_occur(secret.len()) {
            self.spellings.extend(spellings_of(secret));
        }
    }

    /// Learns the decoded value of a Secret's key, which need not be text.
    pub(super) fn add_bytes(&mut self, secret: &[u8]) {
        self.add(&String::from_utf8_lossy(secret));
        if self.could_occur(secret.len()) {
            // `{:?}` prints the data of a typed Secret as a list of numbers.
            let as_numbers = format!("{secret:?}");
            if as_numbers.len() >= SHORTEST_SCRUBBED {
                self.spellings.push(as_numbers);
            }
        }
    }

    /// Learns all that `other` knows.
    pub fn extend(&mut self, other: Self) {
        self.spellings.extend(other.spellings);
    }

    /// Like [`Self::extend`], for a long-lived scrubber, which learns secrets again and again and
    /// must not grow without bound. It learns all that `newer` knows. Of its other spellings, it
    /// forgets the oldest until at most 256 KiB of them are left.
    pub fn remember(&mut self, newer: Self) {
        let in_newer: HashSet<_> = newer.spellings.iter().collect();
        self.spellings.retain(|spelling| !in_newer.contains(spelling));

        let mut bytes: usize = self.spellings.iter().map(String::len).sum();
        let mut forgotten = 0;
        while bytes > REMEMBERED_BYTES {
            bytes -= self.spellings[forgotten].len();
            forgotten += 1;
        }
        self.spellings.drain(..forgotten);
        self.extend(newer);
    }

    /// Forgets the spellings that do not occur in `text`.
    pub(super) fn forget_unless_in(&mut self, text: &str) {
        self.spellings.retain(|spelling| text.contains(spelling));
    }

    pub(super) fn into_spellings(self) -> Vec<String> {
        self.spellings
    }

    /// `text` without the known secrets, and without the values that the API server has quoted.
    pub fn scrub(&self, text: &str) -> String {
        let mut found: Vec<_> =
            self.spellings.iter().filter(|spelling| text.contains(*spelling)).collect();
        // One secret may contain another. If the shorter were replaced first, the rest of the
        // longer would no longer match, and would stay visible.
        found.sort_by_key(|spelling| Reverse(spelling.len()));
        let mut scrubbed = redact_quoted_values(text);
        for spelling in found {
            scrubbed = scrubbed.replace(spelling, HIDDEN);
        }
        scrubbed
    }
}

/// The spellings of the whole of `secret`, each once.
fn spellings_of(secret: &str) -> Vec<String> {
    let in_debug = escaped_by_debug(secret);
    let in_json = without_quotes(&Value::from(secret).to_string());
    let in_query: String = form_urlencoded::byte_serialize(secret.as_bytes()).collect();
    let mut spellings = vec![
        secret.to_owned(),
        secret.escape_debug().to_string(),
        // An error that quotes the secret is often printed with `{:?}` in its turn.
        escaped_by_debug(&in_debug),
        escaped_by_debug(&in_json),
        in_debug,
        in_json,
        // A URL has a space as `%20` in its path, and as `+` in its query.
        in_query.replace('+', "%20"),
        in_query,
        BASE64_STANDARD.encode(secret),
        format!("{:?}", secret.as_bytes()),
    ];
    spellings.extend(inside_base64(secret.as_bytes()));
    spellings.sort_unstable();
    spellings.dedup();
    spellings
}

fn escaped_by_debug(text: &str) -> String {
    without_quotes(&format!("{text:?}"))
}

fn without_quotes(quoted: &str) -> String {
    quoted[1..quoted.len() - 1].to_owned()
}

/// How `secret` looks inside a longer text that is in base64, such as a ConfigMap's `binaryData`.
/// Base64 encodes three bytes at a time, so there is one spelling for each of three offsets. Up to
/// two bytes at each end are mixed with their neighbours, and are left out.
fn inside_base64(secret: &[u8]) -> Vec<String> {
    let mut spellings = Vec::new();
    for offset in 0..3 {
        let rest = secret.get(offset..).unwrap_or_default();
        let whole_groups = &rest[..rest.len() - rest.len() % 3];
        if whole_groups.len() >= SHORTEST_SCRUBBED {
            spellings.push(BASE64_STANDARD.encode(whole_groups));
        }
    }
    spellings
}
