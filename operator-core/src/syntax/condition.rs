//! The rules of `metav1.Condition` for a condition's type and reason.
//!
//! The API server refuses a whole status if one condition breaks these rules. So the macros check
//! literals at compile time, and the runtime checks other values before it writes them.

use super::names::{is_name, is_subdomain};

/// The key of the status's list of conditions.
pub const CONDITIONS: &str = "conditions";
/// The key of the generation that a status, or a condition, describes.
pub const OBSERVED_GENERATION: &str = "observedGeneration";

/// The most bytes that the API server allows in a condition's type.
const TYPE_LIMIT: usize = 316;
/// The most bytes that the API server allows in a condition's reason.
const REASON_LIMIT: usize = 1024;

/// Checks that `text` can be a condition's type. The error says what to write instead.
pub fn check_type(text: &str) -> Result<(), String> {
    let is_well_formed = match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
        None => is_name(text),
    };
    if is_well_formed && text.len() <= TYPE_LIMIT {
        return Ok(());
    }
    Err(format!(
        "{text:.80?} is not a condition type; write it like \"Ready\" or \
         \"example.com/BackedUp\", in at most {TYPE_LIMIT} letters and digits, with `-`, `_` or \
         `.` only between them"
    ))
}

/// Checks that `text` can be a condition's reason. The error says what to write instead.
pub fn check_reason(text: &str) -> Result<(), String> {
    let is_well_formed = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text.ends_with(is_word_character)
        && text.chars().all(|c| is_word_character(c) || c == ',' || c == ':');
    if is_well_formed && text.len() <= REASON_LIMIT {
        return Ok(());
    }
    Err(format!(
        "{text:.80?} is not a condition reason; write one word like \"DiskFull\" that begins with \
         a letter and has at most {REASON_LIMIT} letters, digits and `_`, and put sentences in \
         the message"
    ))
}

fn is_word_character(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn types_and_reasons_follow_the_patterns_of_metav1() {
        for good in ["Ready", "a", "db.example.com/Backed-Up_1.0"] {
            assert_eq!(check_type(good), Ok(()));
        }
        for bad in
            ["", "Not Ready", "-a", "a.", "Example.com/A", "a/b/c", "/a", "é", &"a".repeat(317)]
        {
            assert!(check_type(bad).is_err(), "{bad}");
        }
        for good in ["A", "DiskFull", "a_b,c:d_"] {
            assert_eq!(check_reason(good), Ok(()));
        }
        for bad in ["", "disk full", "1st", "Disk-Full", "A:", &"a".repeat(1025)] {
            assert!(check_reason(bad).is_err(), "{bad}");
        }
    }
}
