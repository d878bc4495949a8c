//! Checks that the lazy and the decoded form of an [`Object`] give the same answers.

use std::borrow::Cow;

use serde_json::json;

use super::*;
use crate::{json::digest::DigestKey, object::user_content::to_value};

/// Values that lazy parsing could get wrong. The earlier ones are picked more often.
const SCALARS: [&str; 22] = [
    "1",
    "-7",
    "true",
    "null",
    r#""a""#,
    r#""""#,
    "false",
    "0",
    r#""é\n\"\\""#,
    r#""}],:""#,
    "2.5",
    "1.0",
    "-0",
    r#""\u003c\u0026""#,
    r#""\/""#,
    r#""\u0001\b""#,
    r#""\ud83d\ude00""#,
    "1e3",
    "999999999999999999",
    "18446744073709551616",
    " 1",
    "1 ",
];

/// Keys that lazy parsing could get wrong. The earlier ones are picked more often.
const KEYS: [&str; 10] =
    ["a", "a!", "a b", "", "é", "spec", "status", "Z", r"a\n", "$serde_json::private::RawValue"];

/// The JSON text of a random value. Now and then it is a list near the depth limit.
fn random_value(rng: &mut fastrand::Rng, depth: u8) -> String {
    let count = rng.usize(..4);
    if rng.u8(..40) == 0 {
        let levels = rng.usize(122..129);
        return format!("{}{}", "[".repeat(levels), "]".repeat(levels));
    }
    match rng.u8(..4) {
        0 | 1 if depth > 0 => format!("{{{}}}", random_members(rng, count, depth - 1)),
        2 if depth > 0 => {
            let items: Vec<_> = (0..count).map(|_| random_value(rng, depth - 1)).collect();
            format!("[{}]", items.join(","))
        }
        _ => SCALARS[rng.usize(..SCALARS.len()).min(rng.usize(..SCALARS.len() * 2))].into(),
    }
}

/// The inside of a random map. Its keys are usually sorted, and may occur twice.
fn random_members(rng: &mut fastrand::Rng, count: usize, depth: u8) -> String {
    let mut keys: Vec<_> =
        (0..count).map(|_| KEYS[rng.usize(..KEYS.len()).min(rng.usize(..16))]).collect();
    if rng.u8(..4) > 0 {
        keys.sort_unstable();
    }
    let members: Vec<_> =
        keys.iter().map(|key| format!("\"{key}\":{}", random_value(rng, depth))).collect();
    members.join(",")
}

#[test]
fn a_lazy_object_answers_as_a_decoded_one_does() {
    const FIELDS: [&str; 5] = ["name", "labels", "annotations", "deletionTimestamp", "finalizers"];
    let mut rng = fastrand::Rng::with_seed(8);
    let key = DigestKey::default();
    let digester = key.salted("u");
    let operator = OperatorName::new("db.example.com").unwrap();
    let mut lazy_count = 0;
    let mut undecodable = 0;
    for _ in 0..20_000 {
        let field = FIELDS[rng.usize(..5)];
        let value = random_value(&mut rng, 1);
        let count = rng.usize(1..3);
        let body = random_members(&mut rng, count, 3);
        let json = format!(r#"{{"kind":"K","metadata":{{"uid":"u","{field}":{value}}},{body}}}"#);
        let lazy = Object::parse(json.as_bytes());
        let decoded = Object::decode(json.as_bytes());
        lazy_count += usize::from(lazy.lazy.is_some());
        undecodable += usize::from(decoded.body_missing());

        let mut view = decoded.user_content_for(&operator);
        let without_status = digester.of(Some(&to_value(view.clone())));
        if let Some(status) = decoded.value().get("status") {
            view.insert("status", Cow::Borrowed(status));
        }
        let with_status = digester.of(Some(&to_value(view)));
        for object in [&lazy, &decoded] {
            assert_eq!(object.digest(digester, &operator, false), without_status, "{json}");
            assert_eq!(object.digest(digester, &operator, true), with_status, "{json}");
        }

        let change = format!("{{{}}}", random_members(&mut rng, 2, 1));
        let change = serde_json::from_str(&change).unwrap_or(Value::Null);
        let effect = patch::effective(decoded.value(), &change);
        assert_eq!(lazy.effect_of(&change), effect, "{json} {change}");

        assert_eq!(lazy.kind(), decoded.kind(), "{json}");
        assert_eq!(lazy.name(), decoded.name(), "{json}");
        assert_eq!(lazy.is_deleting(), decoded.is_deleting(), "{json}");
        assert_eq!(lazy.meta(field), decoded.meta(field), "{json}");
        assert_eq!(lazy.part("status"), decoded.part("status"), "{json}");
        assert_eq!(lazy, decoded, "{json}");
    }
    assert!(lazy_count > 5000 && undecodable > 500, "{lazy_count} and {undecodable}");
}

#[test]
fn planning_needs_no_tree_of_a_custom_resource() {
    let json = concat!(
        r#"{"kind":"K","metadata":{"labels":{"a":"b"},"uid":"u"},"#,
        r#""spec":{"a":[1],"b":"\n"},"status":{"n":1}}"#,
    );
    let object = Object::parse(json.as_bytes());
    let operator = OperatorName::new("db.example.com").unwrap();
    object.digest(DigestKey::default().salted(object.uid()), &operator, true);
    assert_eq!(object.effect_of(&json!({"status": {"n": 1}})), None);
    assert!(object.whole.get().is_none());
}

#[test]
fn an_object_that_nests_too_deeply_keeps_its_metadata() {
    let spec = format!("{}{}", "[".repeat(500), "]".repeat(500));
    let json = format!(r#"{{"metadata":{{"uid":"u"}},"spec":{spec}}}"#);
    let object = Object::parse(json.as_bytes());
    assert!(object.body_missing());
    assert_eq!(object.uid(), "u");
}
