//! The annotation that says who made a child, and for whom.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{json::digest::Digest, name::OperatorName, object::Object};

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
    /// The child's own `namespace/name`, so that a copy of it is not taken for ours. A generated
    /// name is not known in advance, so then this ends with the prefix and a `*`.
    pub child: String,
    /// The child's own kind, like `Secret` or `Deployment.apps`, so that an object of another kind
    /// with the same name and copied annotations is not taken for ours. Older marks lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kind: Option<String>,
    /// The digest of what the handler asked for.
    pub applied: Digest,
    /// Other handlers that apply the same content.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
    /// It has no owner reference, and is released where another child would be deleted.
    #[serde(default, skip_serializing_if = "is_false")]
    pub keep: bool,
    /// `ensure` has returned it, so `sync` never prunes it.
    #[serde(default, skip_serializing_if = "is_false")]
    pub ensured: bool,
    /// It was taken back from an earlier parent of this name, and has not been applied since.
    #[serde(default, skip_serializing_if = "is_false")]
    pub restored: bool,
}

fn is_false(flag: &bool) -> bool {
    !flag
}

impl Mark {
    /// The mark on `child`, unless it was copied there from another object.
    pub fn on(child: &Object, operator: &OperatorName) -> Option<Self> {
        Self::parse(child.annotation(operator.mark())?).filter(|mark| mark.names(child))
    }

    pub(crate) fn parse(annotation: &str) -> Option<Self> {
        serde_json::from_str(annotation).ok()
    }

    pub(crate) fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }

    pub(crate) fn names(&self, child: &Object) -> bool {
        let Some((namespace, name)) = self.child.split_once('/') else { return false };
        if self.kind.as_ref().is_some_and(|kind| *kind != kind_of(child)) {
            return false;
        }
        let is_generated =
            || name.strip_suffix('*').is_some_and(|prefix| child.meta("generateName") == prefix);
        namespace == child.namespace().unwrap_or_default()
            && (name == child.name() || is_generated())
    }

    /// The mark to write in place of `live`. Handlers that run again and again (`repeats`) share a
    /// child on whose content they agree. Otherwise each would rewrite the mark after the other.
    pub fn replacing(mut self, live: &Self, repeats: impl Fn(&str) -> bool) -> Self {
        self.ensured |= live.ensured;
        // An upgrade does not write to a child only to add the kind.
        if self.applied == live.applied {
            self.kind.clone_from(&live.kind);
        }
        if self.applied == live.applied && repeats(&self.handler) && repeats(&live.handler) {
            let own = std::mem::replace(&mut self.handler, live.handler.clone());
            self.also.clone_from(&live.also);
            if !self.handlers().any(|known| known == own) {
                self.also.push(own);
            }
        }
        self
    }

    /// Every handler that applies the child.
    pub fn handlers(&self) -> impl Iterator<Item = &str> {
        std::iter::once(&self.handler).chain(&self.also).map(String::as_str)
    }

    /// Whether this handler's `sync` may let go of the child.
    pub fn is_prunable_by(&self, handler: &str) -> bool {
        !self.ensured && !self.restored && self.handlers().any(|known| known == handler)
    }

    /// The mark without `handler`, if a reconciler remains that still applies the child.
    pub fn left_by(&self, handler: &str, is_reconciler: impl Fn(&str) -> bool) -> Option<Self> {
        let mut others: Vec<_> =
            self.handlers().filter(|known| *known != handler).map(str::to_owned).collect();
        let heir = others.remove(others.iter().position(|other| is_reconciler(other))?);
        Some(Self { handler: heir, also: others, ..self.clone() })
    }
}

/// A kind as a [`Mark`] names it.
pub fn qualified_kind(api_version: &str, kind: &str) -> String {
    match api_version.split_once('/') {
        Some((group, _)) => format!("{kind}.{group}"),
        None => kind.into(),
    }
}

fn kind_of(child: &Object) -> String {
    let api_version = child.part("apiVersion").and_then(Value::as_str);
    qualified_kind(api_version.unwrap_or_default(), child.kind().unwrap_or_default())
}

/// Whether a mark that names no kind was put on the object by somebody else. `managers` are the
/// object's `managedFields` entries.
pub fn is_copied(mark: &Mark, managers: &[Value], operator: &OperatorName) -> bool {
    let field = format!("f:{}", operator.mark());
    let patcher = format!("{}-children", operator.as_str());
    let writers: Vec<_> = managers
        .iter()
        .filter(|entry| entry["fieldsV1"]["f:metadata"]["f:annotations"].get(&field).is_some())
        .map(|entry| &entry["manager"])
        .collect();
    let is_ours = writers.iter().any(|name| **name == operator.as_str() || **name == patcher);
    mark.kind.is_none() && !writers.is_empty() && !is_ours
}

/// The owner reference of the object that controls `child`.
pub fn controller(child: &Object) -> Option<&Value> {
    child.meta("ownerReferences").as_array()?.iter().find(|owner| owner["controller"] == true)
}

/// The keys under which the store finds a child for its parent.
#[derive(Clone, Debug, PartialEq)]
pub struct ParentLink {
    /// The UID of its controller, or else the one in its mark.
    pub uid: Box<str>,
    /// If it has no controller: the [`name`](Self::name) of the parent that could take it back.
    pub name: Option<Box<str>>,
    /// Whether its label has that UID. Without the label, the watch may not see it.
    pub is_labelled: bool,
}

impl ParentLink {
    /// `None` for an object with no controller and no mark.
    pub fn of(child: &Object, operator: &OperatorName) -> Option<Self> {
        let (uid, name): (Box<str>, _) = match controller(child) {
            Some(owner) => (owner["uid"].as_str()?.into(), None),
            None => {
                let mark = Mark::on(child, operator)?;
                (mark.uid.into(), Some(Self::name(&mark.resource, &mark.key).into()))
            }
        };
        Some(Self { is_labelled: child.label(operator.parent_label()) == Some(&uid), uid, name })
    }

    /// Names a parent by its resource and its `namespace/name`. No UID looks like this.
    pub fn name(resource: &str, key: &str) -> String {
        format!("{resource}/{key}")
    }
}

#[cfg(test)]
mod tests {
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
}
