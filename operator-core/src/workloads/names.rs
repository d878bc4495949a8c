//! Valid names for children, whatever their parent is called.
//!
//! A name is a stored format. If a release gave a parent's StatefulSet another name, the members
//! would come back with empty volumes. So what [`child_name`] returns never changes.

use serde_json::json;

use crate::{json::digest::DigestKey, resource::ResourceId};

/// The controller puts a StatefulSet's name and a hash of up to 11 characters into a label of each
/// pod, and a label's value has at most 63.
pub const LONGEST_STATEFUL_SET_NAME: usize = 52;
const HASH_LENGTH: usize = 8;

/// What a kind allows as a name.
struct Rule {
    longest: usize,
    allows_dots: bool,
    begins_with_letter: bool,
}

impl Rule {
    fn of(resource: &ResourceId) -> Self {
        let label = |longest| Self { longest, allows_dots: false, begins_with_letter: false };
        let subdomain = |longest| Self { longest, allows_dots: true, begins_with_letter: false };
        match (&*resource.group, &*resource.plural) {
            ("apps", "statefulsets") => label(LONGEST_STATEFUL_SET_NAME),
            ("", "services") => Self { begins_with_letter: true, ..label(63) },
            ("", "namespaces") => label(63),
            // A CronJob adds 11 characters for each Job, whose name goes into a label.
            ("batch", "cronjobs") => subdomain(52),
            ("batch", "jobs") => subdomain(63),
            _ => subdomain(253),
        }
    }

    fn accepts(&self, name: &str) -> bool {
        // Unlike DNS, Kubernetes does not limit the length of the parts between the dots.
        let is_plain = |part: &str| !part.is_empty() && plain_prefix(part, usize::MAX) == part;
        let is_well_formed =
            if self.allows_dots { name.split('.').all(is_plain) } else { is_plain(name) };
        is_well_formed && name.len() <= self.longest && self.accepts_start(name)
    }

    fn accepts_start(&self, name: &str) -> bool {
        !self.begins_with_letter || name.starts_with(|first: char| first.is_ascii_lowercase())
    }
}

/// `parent-suffix` if that is a valid name for `resource`. Otherwise as much of both as fits, with a
/// hash of the two in between. An empty suffix adds no dash.
pub fn child_name(resource: &ResourceId, parent: &str, suffix: &str) -> String {
    let rule = Rule::of(resource);
    let whole = if suffix.is_empty() { parent.to_owned() } else { format!("{parent}-{suffix}") };
    if rule.accepts(&whole) {
        return whole;
    }
    let hash = short_hash(&[parent, suffix]);
    // Two dashes join the three parts. The suffix gets at most half of the room.
    let room = rule.longest - HASH_LENGTH - 2;
    let end = plain_prefix(suffix, room / 2);
    let mut start = plain_prefix(parent, room - end.len());
    if !rule.accepts_start(&start) {
        start = plain_prefix(&format!("x{start}"), room - end.len());
    }
    let parts = [start, hash, end];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-")
}

/// Eight hex digits that tell apart the texts which a shortened name stands for.
pub(super) fn short_hash(texts: &[&str]) -> String {
    let mut hash = DigestKey::default().salted("").of(Some(&json!(texts))).to_hex();
    hash.truncate(HASH_LENGTH);
    hash
}

/// Up to `longest` characters of `text`, in lower case, with a dash for each character that a DNS
/// label cannot have, and with no dash at either end.
pub fn plain_prefix(text: &str, longest: usize) -> String {
    let plain = |it: char| if it.is_ascii_alphanumeric() { it.to_ascii_lowercase() } else { '-' };
    let prefix: String = text.chars().map(plain).take(longest).collect();
    prefix.trim_matches('-').to_owned()
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn any_parent_gets_a_valid_name_of_its_own() {
        let resources =
            [("apps", "statefulsets"), ("", "services"), ("batch", "jobs"), ("", "secrets")];
        let mut random = fastrand::Rng::with_seed(1);
        for (group, plural) in resources {
            let resource = ResourceId::new(group, "v1", plural);
            let mut parents_by_name = HashMap::new();
            for _ in 0..2_000 {
                let mut text = |longest| -> String {
                    let length = random.usize(..=longest);
                    (0..length)
                        .map(|_| random.choice(['a', 'b', '1', '-', '.', ':', 'A', 'é']).unwrap())
                        .collect()
                };
                let parent = format!("{}{}", "p".repeat(text(60).len()), text(200));
                for suffix in ["", "headless", &text(300)] {
                    let name = child_name(&resource, &parent, suffix);
                    assert!(Rule::of(&resource).accepts(&name), "{plural}: {name}");
                }
                let name = child_name(&resource, &parent, "db");
                assert_eq!(*parents_by_name.entry(name).or_insert(parent.clone()), parent);
            }
        }
    }
}
