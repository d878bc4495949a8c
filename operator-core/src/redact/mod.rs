//! Keeps secret values out of everything that the SDK writes.

mod quoted;

use std::{borrow::Cow, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::Value;

use crate::{
    json::{self, patch},
    object::Object,
    resource::ResourceId,
    syntax::path::FieldPath,
};

pub use self::quoted::redact_quoted_values;

/// What stands in for a value that is not shown.
pub const HIDDEN: &str = "[hidden]";

/// Shorter values would match all over ordinary text.
const SHORTEST_SCRUBBED: usize = 4;

/// One line of a longer secret is scrubbed by itself if it is this long.
const SHORTEST_LINE: usize = 16;
const MOST_LINES: usize = 256;
/// How much a [`Scrubber`] keeps of earlier states' secrets.
const REMEMBERED_BYTES: usize = 256 << 10;

/// The fields of a resource whose values are secret.
#[derive(Clone, Debug, Default)]
pub struct Secrecy {
    paths: Arc<[FieldPath]>,
    is_secret: bool,
}

impl Secrecy {
    /// A Secret's data, and whatever handlers call `sensitive`.
    pub fn new(resource: &ResourceId, sensitive: impl IntoIterator<Item = FieldPath>) -> Self {
        let mut paths: Vec<_> = sensitive.into_iter().collect();
        let is_secret = resource.is_secret();
        if is_secret {
            paths.extend([FieldPath::of(["data"]), FieldPath::of(["stringData"])]);
        }
        Self { paths: paths.into(), is_secret }
    }

    /// Whether the value at `keys` is secret as a whole.
    pub fn covers(&self, keys: &[String]) -> bool {
        // Deployment tools copy a Secret's values into its annotations.
        let annotation =
            matches!(keys, [root, map, ..] if root == "metadata" && map == "annotations");
        (self.is_secret && annotation)
            || self.paths.iter().any(|path| keys.starts_with(path.keys()))
    }

    /// Whether the value at `keys` is secret or may hold something secret.
    pub fn touches(&self, keys: &[String]) -> bool {
        self.covers(keys) || self.paths.iter().any(|path| path.keys().starts_with(keys))
    }

    /// The secret values of `object`, in each spelling that a message might use.
    pub fn values_in(&self, object: &Value) -> Scrubber {
        let mut scrubber = Scrubber::default();
        self.add_fields(object, &mut scrubber);
        self.add_annotations(object, &mut scrubber);
        scrubber
    }

    /// Those spellings of the secret values of `object` that `text` holds.
    pub fn values_quoted(&self, object: &Value, text: &str) -> Scrubber {
        let mut scrubber = Scrubber::for_text(text);
        self.add_fields(object, &mut scrubber);
        self.add_annotations(object, &mut scrubber);
        scrubber.spellings.retain(|spelling| text.contains(spelling));
        scrubber
    }

    /// Whether `text` holds the value of a secret field of `object`. Annotations do not count,
    /// since they only may be secret.
    pub fn is_field_quoted(&self, object: &Value, text: &str) -> bool {
        let mut scrubber = Scrubber::for_text(text);
        self.add_fields(object, &mut scrubber);
        scrubber.spellings.iter().any(|spelling| text.contains(spelling))
    }

    fn add_annotations(&self, object: &Value, scrubber: &mut Scrubber) {
        for (_, annotation) in patch::members(&object["metadata"]["annotations"]) {
            let Some(text) =
                annotation.as_str().filter(|text| !text.starts_with(json::RECORD_SIGNATURE))
            else {
                continue;
            };
            if self.is_secret && !["true", "false"].contains(&text) {
                scrubber.add(text);
            }
            // `last-applied-configuration` and its like hold the object as it once was.
            if let Some(copy) =
                (text.starts_with('{') && !self.is_empty()).then(|| json::parse(text)).flatten()
            {
                self.add_fields(&copy, scrubber);
            }
        }
    }

    fn add_fields(&self, object: &Value, scrubber: &mut Scrubber) {
        for path in self.paths.iter() {
            self.collect(object, path.keys(), scrubber);
        }
    }

    /// Whether nothing is secret.
    pub fn is_empty(&self) -> bool {
        self.paths.is_empty()
    }

    /// The same, with no decoding if nothing is secret.
    pub fn values_of(&self, object: &Object) -> Scrubber {
        if self.is_empty() { Scrubber::default() } else { self.values_in(object.value()) }
    }

    fn collect(&self, value: &Value, keys: &[String], scrubber: &mut Scrubber) {
        match (value, keys) {
            (Value::Array(items), _) => {
                items.iter().for_each(|item| self.collect(item, keys, scrubber))
            }
            (_, [key, rest @ ..]) => self.collect(&value[key], rest, scrubber),
            (Value::Object(map), []) => {
                map.values().for_each(|member| self.collect(member, &[], scrubber))
            }
            (Value::String(text), []) => {
                scrubber.add(text);
                if self.is_secret
                    && let Ok(bytes) = BASE64_STANDARD.decode(text)
                {
                    scrubber.add(&String::from_utf8_lossy(&bytes));
                    if scrubber.could_meet(bytes.len()) {
                        // How `{:?}` prints a typed Secret.
                        scrubber.add_spelling(format!("{bytes:?}"));
                    }
                }
            }
            (Value::Number(number), []) => scrubber.add(&number.to_string()),
            _ => {}
        }
    }
}

/// The kinds that have secret fields: Secrets, and the kinds with a `sensitive` field.
#[derive(Clone, Debug, Default)]
pub struct SecretKinds(Arc<[(ResourceId, Secrecy)]>);

impl SecretKinds {
    /// Secrets count whether or not they are among `kinds`.
    pub fn new(kinds: impl IntoIterator<Item = (ResourceId, Secrecy)>) -> Self {
        Self(kinds.into_iter().filter(|(_, secrecy)| !secrecy.is_empty()).collect())
    }

    /// The secret fields of a resource, in any of its versions.
    pub fn of(&self, resource: &ResourceId) -> Secrecy {
        for (id, secrecy) in self.0.iter() {
            if id.group == resource.group && id.plural == resource.plural {
                return secrecy.clone();
            }
        }
        Secrecy::new(resource, [])
    }
}

/// The objects in the body of a request or a reply: one object, a list, or an event of a watch.
pub fn objects_in(json: &[u8]) -> Vec<Value> {
    let Some(Value::Object(mut body)) = json::parse(json) else { return Vec::new() };
    let kind = body.get("kind").and_then(Value::as_str);
    let is_list = kind.is_some_and(|kind| kind.ends_with("List"));
    if kind.is_none()
        && let Some(object) = body.remove("object")
    {
        return vec![object];
    }
    if is_list && let Some(Value::Array(items)) = body.remove("items") {
        return items;
    }
    vec![Value::Object(body)]
}

/// Removes known secret values from text.
#[derive(Clone, Default)]
pub struct Scrubber {
    spellings: Vec<String>,
    /// The length of the text, if the scrubber is made for only one text.
    text_length: Option<usize>,
}

impl Scrubber {
    fn for_text(text: &str) -> Self {
        Self { spellings: Vec::new(), text_length: Some(text.len()) }
    }

    /// A Secret can hold a megabyte, which is not worth spelling out for a message of one line.
    fn could_meet(&self, secret_length: usize) -> bool {
        self.text_length.is_none_or(|text_length| secret_length <= text_length)
    }

    /// Makes `secret` known: as it is, line by line, and as Rust, JSON, base64 and URLs spell it.
    pub fn add(&mut self, secret: &str) {
        let plain = secret.trim();
        if plain.len() < SHORTEST_SCRUBBED {
            return;
        }
        let lines = plain.lines().map(str::trim).filter(|line| line.len() >= SHORTEST_LINE);
        let other_lines = lines.filter(|line| *line != plain).take(MOST_LINES);
        self.spellings.extend(other_lines.map(str::to_owned));
        if !self.could_meet(plain.len()) {
            return;
        }
        let unquoted = |quoted: String| quoted[1..quoted.len() - 1].to_owned();
        let (debug, json) =
            (unquoted(format!("{plain:?}")), unquoted(Value::from(plain).to_string()));
        let in_query: String = form_urlencoded::byte_serialize(plain.as_bytes()).collect();
        let mut spellings = vec![
            plain.into(),
            plain.escape_debug().to_string(),
            unquoted(format!("{debug:?}")),
            unquoted(format!("{json:?}")),
            debug,
            json,
            in_query.replace('+', "%20"),
            in_query,
            BASE64_STANDARD.encode(plain),
            format!("{:?}", plain.as_bytes()),
        ];
        spellings.extend(inside_base64(plain.as_bytes()));
        spellings.sort_unstable();
        spellings.dedup();
        self.spellings.append(&mut spellings);
    }

    fn add_spelling(&mut self, spelling: String) {
        self.spellings.extend((spelling.len() >= SHORTEST_SCRUBBED).then_some(spelling));
    }

    /// Makes all that `other` knows known.
    pub fn extend(&mut self, other: Self) {
        self.spellings.extend(other.spellings);
    }

    /// The same for a scrubber that is kept. Past a bound, it forgets the oldest of what it knew
    /// before.
    pub fn remember(&mut self, newer: Self) {
        let fresh: std::collections::HashSet<_> = newer.spellings.iter().collect();
        self.spellings.retain(|known| !fresh.contains(known));
        let mut excess =
            self.spellings.iter().map(String::len).sum::<usize>().saturating_sub(REMEMBERED_BYTES);
        self.spellings.retain(|known| {
            let stays = excess == 0;
            excess = excess.saturating_sub(known.len());
            stays
        });
        self.extend(newer);
    }

    /// `text` without the known secrets, and without values that the API server quoted.
    pub fn scrub(&self, text: &str) -> String {
        let mut longest_first: Vec<_> =
            self.spellings.iter().filter(|secret| text.contains(*secret)).collect();
        longest_first.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        let redacted = redact_quoted_values(text);
        longest_first.into_iter().fold(redacted, |text, secret| text.replace(secret, HIDDEN))
    }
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

/// `text` with its line breaks and other control characters escaped, so that it cannot forge a log
/// line.
pub fn one_line(text: &str) -> Cow<'_, str> {
    let is_unsafe = |c: char| c.is_control() || matches!(c, '\u{2028}' | '\u{2029}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    text.chars()
        .map(|c| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// `text`, cut at a character so that it takes at most `limit` bytes.
pub fn truncated(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.into();
    }
    format!("{}...", &text[..text.floor_char_boundary(limit.saturating_sub(3))])
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn secret_values_are_scrubbed_in_every_spelling() {
        let secrecy = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
        let scrubber =
            secrecy.values_in(&json!({"data": {"a": BASE64_STANDARD.encode("hunter2\n")}}));
        let text = format!("hunter2 {} {:?}", BASE64_STANDARD.encode("hunter2\n"), b"hunter2\n");
        assert_eq!(scrubber.scrub(&text), "[hidden] [hidden] [hidden]");
    }

    #[test]
    fn a_sensitive_value_is_scrubbed_however_it_is_quoted() {
        let secret = "it's \"a\" p@ss\u{1}\nand a second, longer line";
        let secrecy =
            Secrecy::new(&ResourceId::new("a.b", "v1", "c"), ["spec.key".parse().unwrap()]);
        let applied = json!({"spec": {"key": "the one before"}}).to_string();
        let scrubber = secrecy.values_in(
            &json!({"metadata": {"annotations": {"a": applied}}, "spec": {"key": secret}}),
        );
        for text in [
            format!("{secret:?}"),
            format!("{:?}", json!(secret).to_string()),
            BASE64_STANDARD.encode(secret),
            "it%27s%20%22a%22%20p%40ss%01%0Aand%20a%20second%2C%20longer%20line".into(),
            "and a second, longer line".into(),
            "the one before".into(),
        ] {
            assert_eq!(scrubber.scrub(&text).trim_matches(['"', '\\']), HIDDEN, "{text}");
        }
    }

    #[test]
    fn sensitive_paths_reach_through_lists() {
        let secrecy = Secrecy::new(
            &ResourceId::new("a.b", "v1", "c"),
            ["spec.users.password".parse().unwrap()],
        );
        let scrubber = secrecy
            .values_in(&json!({"spec": {"users": [{"name": "alice", "password": "hunter2"}]}}));
        assert_eq!(scrubber.scrub("alice: hunter2"), "alice: [hidden]");
    }

    #[test]
    fn text_is_cut_at_a_character() {
        assert_eq!(truncated("ééééé", 8), "éé...");
        assert_eq!(truncated("short", 8), "short");
    }
}
