//! Kubernetes' rules for names: DNS labels, DNS subdomains, and the keys and values of labels.

/// The limit for a DNS label, for a label's value, and for a label's key after its prefix.
const LONGEST_LABEL: usize = 63;
const LONGEST_SUBDOMAIN: usize = 253;

/// Whether `text` is a DNS label, as a namespace's name must be.
pub fn is_dns_label(text: &str) -> bool {
    text.len() <= LONGEST_LABEL
        && has_alphanumeric_ends(text)
        && text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// Whether `text` is a DNS subdomain, as an API group or a key's prefix must be.
pub fn is_subdomain(text: &str) -> bool {
    text.len() <= LONGEST_SUBDOMAIN && text.split('.').all(is_dns_label)
}

/// Whether `text` can be the key of a label or an annotation, such as `example.com/tier`.
pub(super) fn is_label_key(text: &str) -> bool {
    match text.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_short_name(name),
        None => is_short_name(text),
    }
}

/// Whether `text` can be the value of a label.
pub(super) fn is_label_value(text: &str) -> bool {
    text.is_empty() || is_short_name(text)
}

/// Whether `text` is made of letters and digits, with `-`, `_` or `.` only between them.
pub(super) fn is_name(text: &str) -> bool {
    has_alphanumeric_ends(text)
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.'))
}

fn is_short_name(text: &str) -> bool {
    text.len() <= LONGEST_LABEL && is_name(text)
}

fn has_alphanumeric_ends(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.ends_with(|c: char| c.is_ascii_alphanumeric())
}
