//! The mark: the annotation `<operator name>/parent` on a child.
//!
//! A *child* is an object that a handler has made for its own object, the *parent*. The mark says
//! which handler made the child, for which parent, and from which *desired object*: the object that
//! the handler passed to `Children`. The operator reads the mark to decide whether it may update or
//! delete the child.
//!
//! Annotations get copied: by controllers that pass them on, by backup tools and by people. So a
//! mark also names the child that it was written on, and counts on no other object.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{json::digest::Digest, name::OperatorName, object::Object};

/// How many characters of a `generateName` the API server keeps.
const LONGEST_PREFIX: usize = 58;
/// How many random characters the API server adds to a `generateName`.
const GENERATED_CHARACTERS: usize = 5;

/// Who made a child, and for whom. It is stored on users' objects: see docs/record.md.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Mark {
    /// The parent's resource, like `databases.example.com`.
    pub resource: String,
    /// The parent's `namespace/name`.
    pub key: String,
    /// The parent's UID.
    pub uid: String,
    /// The name of the handler that made the child; empty if that is not known.
    pub handler: String,
    /// The child's own `namespace/name`. A generated name is not known in advance, so then this
    /// ends with the prefix and a `*`.
    pub child: String,
    /// The child's own kind, like `Secret` or `Deployment.apps`. Marks that the first release wrote
    /// lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The digest (a short hash) of the desired object, which shows whether the handler now wants
    /// something else.
    pub applied: Digest,
    /// Shows whether the desired object has changed outside its metadata. Marks that the first
    /// release wrote lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub body: Option<BodyDigest>,
    /// Other handlers that apply the same desired object.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
    /// The child was made through `Children::keeping`, and so outlives its parent. It has no owner
    /// reference. Where the operator would delete an ordinary child, it stops managing this child
    /// and leaves it in the cluster.
    #[serde(default, skip_serializing_if = "is_false")]
    pub keep: bool,
    /// `Children::ensure` has returned the child. `Children::sync`, which removes the children that
    /// a handler no longer lists, leaves such a child alone.
    #[serde(default, skip_serializing_if = "is_false")]
    pub ensured: bool,
    /// The child was made for an earlier parent of the same name, as before a restore from a
    /// backup. The present parent has taken the child back, and no handler has applied it since.
    #[serde(default, skip_serializing_if = "is_false")]
    pub restored: bool,
    /// The child was made during the parent's foreground deletion, when the garbage collector would
    /// have deleted it at once. So it has no owner reference, and the operator deletes it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub swept: bool,
}

/// The digest of a desired object without its metadata.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct BodyDigest {
    /// The digest.
    pub digest: Digest,
    /// Identifies the parent's UID and the digest key that `digest` was made with: it is the digest
    /// of an absent value. Two `digest`s can be compared only if their salts are equal, since
    /// otherwise they differ even for equal objects.
    pub salt: Digest,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

/// A kind with its group, as a [`Mark`] stores it: `Deployment.apps`, or `Secret` in the core
/// group.
pub fn qualified_kind(api_version: &str, kind: &str) -> String {
    match api_version.split_once('/') {
        Some((group, _)) => format!("{kind}.{group}"),
        None => kind.into(),
    }
}

impl Mark {
    /// The mark on `child`, unless it was copied there from another object.
    pub fn on(child: &Object, operator: &OperatorName) -> Option<Self> {
        let mark = Self::parse(child.annotation(operator.mark())?)?;
        if mark.names(child) { Some(mark) } else { None }
    }

    /// Reads the mark of a `child` that was restored from a backup, and that the mark no longer
    /// names: the child and its parent are in another namespace now, or the child has lost its
    /// `generateName`. The result names the child and the parent as they are now. `None` if a
    /// restore does not explain the difference.
    pub fn after_restore(child: &Object, operator: &OperatorName) -> Option<Self> {
        let mut mark = Self::parse(child.annotation(operator.mark())?)?;
        let (old_namespace, old_name) = mark.child.split_once('/')?;
        let has_name = match old_name.strip_suffix('*') {
            Some(prefix) => is_generated_from(child.name(), prefix),
            None => old_name == child.name(),
        };
        if !has_name || !mark.names_kind_of(child) {
            return None;
        }
        let namespace = child.namespace().unwrap_or_default();
        if namespace != old_namespace {
            let (parents_namespace, parents_name) = mark.key.split_once('/')?;
            // A restore moves a whole namespace. If the parent was not in the child's old
            // namespace, nothing says where the parent is now.
            if parents_namespace != old_namespace {
                return None;
            }
            mark.key = format!("{namespace}/{parents_name}");
        }
        mark.child = format!("{namespace}/{}", child.name());
        Some(mark)
    }

    pub(crate) fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    pub(crate) fn encode(&self) -> String {
        // Strings and booleans always serialize.
        serde_json::to_string(self).unwrap_or_default()
    }

    /// Whether this mark was written on `child`, and not on another object.
    pub(crate) fn names(&self, child: &Object) -> bool {
        let Some((namespace, name)) = self.child.split_once('/') else { return false };
        let has_name = match name.strip_suffix('*') {
            Some(prefix) => child.meta("generateName") == prefix,
            None => name == child.name(),
        };
        has_name && namespace == child.namespace().unwrap_or_default() && self.names_kind_of(child)
    }

    fn names_kind_of(&self, child: &Object) -> bool {
        // A mark that the first release wrote has no kind to compare.
        let Some(kind) = &self.kind else { return true };
        let api_version = child.part("apiVersion").and_then(Value::as_str).unwrap_or_default();
        *kind == qualified_kind(api_version, child.kind().unwrap_or_default())
    }

    /// Turns this mark, which a handler has made for its desired object, into the mark to write.
    /// `live` is the mark that the child has now.
    ///
    /// A reconciler and a timer may apply the same desired object. If each wrote its own name, they
    /// would rewrite the mark in turn for ever. So two such handlers share the child: the handler
    /// that came first stays in `handler`, and the newcomer is added to `also`. `repeats` says
    /// whether the handler of a given name runs again and again, as reconcilers and timers do.
    pub fn replacing(mut self, live: &Self, repeats: impl Fn(&str) -> bool) -> Self {
        self.ensured |= live.ensured;
        self.swept = live.swept;
        let has_no_other_handler = live.handler == self.handler && live.also.is_empty();
        if has_no_other_handler || self.applied != live.applied {
            return self;
        }
        if repeats(&self.handler) && repeats(&live.handler) {
            let newcomer = std::mem::replace(&mut self.handler, live.handler.clone());
            self.also.clone_from(&live.also);
            if !self.handlers().any(|known| known == newcomer) {
                self.also.push(newcomer);
            }
        }
        self
    }

    /// Whether `live`, the mark that the child has now, can stay in place of this mark. `kind` and
    /// `body` are not compared: the first release did not write them, and an upgrade must not cause
    /// a write to every child.
    pub fn is_met_by(&self, live: &Self) -> bool {
        self.resource == live.resource
            && self.key == live.key
            && self.uid == live.uid
            && self.handler == live.handler
            && self.also == live.also
            && self.child == live.child
            && self.applied == live.applied
            && self.keep == live.keep
            && self.ensured == live.ensured
            && self.restored == live.restored
            && self.swept == live.swept
    }

    /// Every handler that applies the child.
    pub fn handlers(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.handler).chain(&self.also).map(String::as_str)
    }

    /// Whether `Children::sync` may remove the child when `handler` no longer lists it.
    pub fn is_prunable_by(&self, handler: &str) -> bool {
        !self.ensured && !self.restored && self.handlers().any(|known| known == handler)
    }

    /// The mark to write when `handler` stops applying a child that it shares with other handlers.
    /// A reconciler among those becomes the mark's `handler`. `None` if none of them is a
    /// reconciler.
    pub fn left_by(&self, handler: &str, is_reconciler: impl Fn(&str) -> bool) -> Option<Self> {
        let mut others: Vec<_> =
            self.handlers().filter(|known| *known != handler).map(str::to_owned).collect();
        let position = others.iter().position(|other| is_reconciler(other))?;
        let reconciler = others.remove(position);
        Some(Self { handler: reconciler, also: others, ..self.clone() })
    }
}

/// Whether the API server could have made `name` from the `generateName` `prefix`.
fn is_generated_from(name: &str, prefix: &str) -> bool {
    let prefix = prefix.get(..LONGEST_PREFIX).unwrap_or(prefix);
    name.strip_prefix(prefix).is_some_and(|added| added.len() == GENERATED_CHARACTERS)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn by(handler: &str) -> Mark {
        Mark { handler: handler.into(), ..Mark::default() }
    }

    #[test]
    fn a_mark_of_format_1_is_written_back_unchanged() {
        let stored = concat!(
            r#"{"resource":"as.b.c","key":"home/p","uid":"u","handler":"h","#,
            r#""child":"away/c","applied":"AAECAwQFBgcICQoL"}"#,
        );
        assert_eq!(Mark::parse(stored).unwrap().encode(), stored);
    }

    #[test]
    fn handlers_that_repeat_settle_on_one_mark() {
        let repeats = |name: &str| name != "create";
        let shared = by("timer").replacing(&by("serve"), repeats);
        for handler in ["serve", "timer"] {
            assert_eq!(by(handler).replacing(&shared, repeats), shared);
            assert!(shared.is_prunable_by(handler));
        }
        assert_eq!(by("serve").replacing(&by("create"), repeats), by("serve"));
    }

    #[test]
    fn a_shared_child_is_left_only_to_a_reconciler() {
        let shared = by("timer").replacing(&by("serve"), |_| true);
        assert_eq!(shared.left_by("timer", |name| name == "serve"), Some(by("serve")));
        assert_eq!(shared.left_by("serve", |name| name == "serve"), None);
    }

    #[test]
    fn a_restore_may_move_a_child_with_its_parent_or_strip_its_generate_name() {
        let operator = OperatorName::new("op.io").unwrap();
        for (marked_as, kind, found_as, expected) in [
            ("home/c", "Secret", "new/c", Some("new/p")),
            ("home/c-*", "Secret", "home/c-x7k2q", Some("home/p")),
            ("home/c-*", "Secret", "new/c-x7k2q", Some("new/p")),
            ("home/c-*", "Secret", "home/c-copy", None),
            ("home/c", "ConfigMap", "new/c", None),
            ("away/c", "Secret", "new/c", None),
        ] {
            let mark = Mark {
                key: "home/p".into(),
                child: marked_as.into(),
                kind: Some("Secret".into()),
                ..Mark::default()
            };
            let (namespace, name) = found_as.split_once('/').unwrap();
            let annotations = json!({operator.mark(): mark.encode()});
            let metadata =
                json!({"namespace": namespace, "name": name, "annotations": annotations});
            let child = json!({"apiVersion": "v1", "kind": kind, "metadata": metadata}).into();
            assert_eq!(Mark::on(&child, &operator), None);
            let restored = Mark::after_restore(&child, &operator);
            assert_eq!(restored.as_ref().map(|mark| &*mark.key), expected, "{found_as}");
            assert!(restored.is_none_or(|mark| mark.names(&child)));
        }
    }
}
