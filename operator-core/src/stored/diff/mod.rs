//! An object's previous state as the record stores it, and what has changed since.
//!
//! An update handler that takes `Diff` or `Old` needs the state that it last handled, even after a
//! restart. So that state is stored in the record, the operator's annotation on the object, as a
//! [`Snapshot`]. Comparing the snapshot with the present state gives a list of [`Change`]s.
//!
//! An annotation is small, and is readable by anyone who can read the object. So a snapshot never
//! contains a secret value, and never takes more than [`SNAPSHOT_LIMIT`] bytes. It has a digest in
//! the place of each value that it leaves out, which still shows *whether* that value has changed.

mod change;
mod comparison;
mod snapshot;

pub use self::{
    change::{Change, OldValue},
    snapshot::{SNAPSHOT_LIMIT, Snapshot},
};

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        json::digest::DigestKey, redact::Secrecy, resource::ResourceId, syntax::path::FieldPath,
    };

    /// Returns the snapshot of `old` as it is stored, and the changes from there to `new`.
    fn compare(old: &Value, new: &Value, secrecy: &Secrecy) -> (String, String) {
        let key = DigestKey::default();
        let snapshot = Snapshot::take(old, secrecy, key.salted("u"));
        assert!(!snapshot.exposes(secrecy));
        let changes = snapshot.changes(&FieldPath::default(), Some(new), secrecy, key.salted("u"));
        (serde_json::to_string(&snapshot).unwrap(), format!("{changes:?}"))
    }

    #[test]
    fn changes_are_reported_leaf_by_leaf() {
        let old = json!({"spec": {"a": 1, "b": false, "same": [1], "shape": {"x": 1}}});
        let new = json!({"spec": {"a": 2, "c": {"d": ""}, "same": [1], "shape": 1}});
        assert_eq!(
            compare(&old, &new, &Secrecy::default()).1,
            concat!(
                r#"[spec.a: 1 -> 2, spec.b: false -> absent, spec.c.d: absent -> "", "#,
                r#"spec.shape: {"x":1} -> 1]"#
            )
        );
    }

    #[test]
    fn a_secret_reports_changed_keys_and_keeps_no_value() {
        let secrecy = Secrecy::new(&ResourceId::new("", "v1", "secrets"), []);
        let old = json!({"data": {"kept": "MARKER", "changed": "MARKER", "removed": "MARKER"}});
        let new = json!({"data": {"kept": "MARKER", "changed": "MARKER2", "added": "MARKER"}});
        let (stored, changes) = compare(&old, &new, &secrecy);
        assert!(!stored.contains("MARKER"));
        assert_eq!(
            changes,
            "[data.added: absent -> [hidden], data.changed: unavailable -> [hidden], \
             data.removed: unavailable -> absent]"
        );
        assert!(Snapshot::plain(old).exposes(&secrecy));
    }

    #[test]
    fn a_large_state_fits_and_keeps_its_small_values() {
        let old = json!({"data": {"big": "x".repeat(100_000), "small": 1}});
        let (stored, changes) =
            compare(&old, &json!({"data": {"big": "y", "small": 2}}), &Secrecy::default());
        assert!(stored.len() < 200);
        assert_eq!(changes, r#"[data.big: unavailable -> "y", data.small: 1 -> 2]"#);

        let many = json!({"data": (0..5000).map(|n| (format!("key{n}"), n)).collect::<Value>()});
        let (stored, changes) = compare(&many, &many, &Secrecy::default());
        assert!(stored.len() <= SNAPSHOT_LIMIT);
        assert_eq!(changes, "[]");
    }
}
