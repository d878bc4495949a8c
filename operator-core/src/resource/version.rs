//! Tells which of two states of an object is the newer, by their `resourceVersion`s.
//!
//! The reply to a write can arrive before the watch events of earlier states. Comparing versions
//! stops the operator from going back to such an earlier state.
//!
//! kube-apiserver's versions are numbers that grow. An aggregated API server may use any text. Such
//! a version is *opaque*: it is only known to be equal to another version, or not.

use crate::backoff::fingerprint;

/// The top bit, which is set in an opaque version.
const OPAQUE: u64 = 1 << 63;

/// A `resourceVersion` in eight bytes: the number itself, or for an opaque version a hash of the
/// text with the top bit set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Version(u64);

impl Version {
    /// Reads a `resourceVersion`.
    pub fn parse(text: &str) -> Self {
        match text.parse::<u64>() {
            Ok(number) if number < OPAQUE => Self(number),
            _ => Self(fingerprint(text) | OPAQUE),
        }
    }

    /// Whether this version is sure to be newer than `other`: both are numbers, and this number is
    /// the greater.
    pub fn is_after(self, other: Self) -> bool {
        self.is_number() && other.is_number() && self.0 > other.0
    }

    /// Whether a state with this version may replace a state with the version `known`. It may
    /// unless it is the same state, or is sure to be older.
    pub fn supersedes(self, known: Self) -> bool {
        self != known && !known.is_after(self)
    }

    fn is_number(self) -> bool {
        self.0 < OPAQUE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_compare_as_numbers_when_they_are_numbers() {
        assert!(Version::parse("10").supersedes(Version::parse("9")));
        assert!(!Version::parse("9").supersedes(Version::parse("10")));
        assert!(Version::parse("a").supersedes(Version::parse("b")));
        assert!(!Version::parse("a").supersedes(Version::parse("a")));
    }
}
