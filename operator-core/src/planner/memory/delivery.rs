//! One handler's changes to its object, on their way to the API server. `outbox.rs` has their states.

use std::{fmt, sync::Arc};

use serde_json::Value;

use crate::{
    brake::Brake,
    failure::Failure,
    json::patch,
    object::Object,
    planner::{HandlerIndex, Run},
    status::{CONDITIONS, StatusPatch, Target},
    stored::record::Entry,
};

/// While writes fail, this many of one handler's patches are kept. Past that, the oldest go.
const MOST_PATCHES: usize = 1024;

/// One handler's queued changes to the status. They go out in one write.
#[derive(Debug)]
pub(crate) struct StatusDelivery {
    pub(crate) author: HandlerIndex,
    /// The changes are a reconciler's or a timer's result, and have a field manager of their own.
    pub(crate) is_owned: bool,
    pub(crate) patches: Vec<StatusPatch>,
    /// The members of the status that hold a secret value.
    pub(crate) secret_members: Vec<String>,
}

impl StatusDelivery {
    pub(crate) fn new(author: HandlerIndex, is_owned: bool) -> Self {
        Self { author, is_owned, patches: Vec::new(), secret_members: Vec::new() }
    }

    /// Adds a change. Earlier changes that it makes pointless are dropped.
    pub(crate) fn add(&mut self, mut change: StatusPatch) {
        if let Some(conditions) = change.split_off_conditions() {
            self.add(change);
            return self.add(conditions);
        }
        self.patches.retain(|earlier| !change.supersedes(earlier));
        if let (Some(StatusPatch::Merge(last, _)), StatusPatch::Merge(next, variants)) =
            (self.patches.last_mut(), &change)
            && variants.is_empty()
            && let Some(both) = patch::compose(last, next)
        {
            *last = both;
        } else {
            self.patches.push(change);
        }
    }

    /// Adds the changes of a later outcome of the same handler.
    pub(super) fn absorb(&mut self, later: Self) {
        self.patches.drain(..self.patches.len().saturating_sub(MOST_PATCHES));
        for change in later.patches {
            self.add(change);
        }
        for member in later.secret_members {
            if !self.secret_members.contains(&member) {
                self.secret_members.push(member);
            }
        }
    }

    /// Takes out of these changes whatever the newer `changes` contradict.
    pub(crate) fn yield_to(&mut self, changes: &[StatusPatch], target: &Target<'_>) {
        for change in changes {
            self.patches.retain(|earlier| !change.supersedes_another_handlers(earlier));
            for earlier in self.patches.iter_mut().filter_map(StatusPatch::merge_patch_mut) {
                change.remove_contradicted_from(earlier, target);
            }
        }
    }
}

/// One handler's queued changes to the rest of the object. They go out in one write.
#[derive(Debug)]
pub(crate) struct EditDelivery {
    pub(crate) author: HandlerIndex,
    /// Merge patches, in order.
    pub(crate) patches: Vec<Value>,
    /// The conditions that the handler has set beside these changes. If the changes raise the
    /// generation, those conditions are written again for the new generation.
    pub(crate) conditions: Vec<StatusPatch>,
    /// The handler's last attempt, if that has succeeded and fails should these changes be rejected.
    pub(crate) success: Option<Box<Success>>,
    /// The handler has begun another attempt, which has added nothing to these changes.
    pub(crate) is_of_an_earlier_attempt: bool,
}

/// What it takes to count an attempt as failed after it has been counted as a success.
#[derive(Debug)]
pub(crate) struct Success {
    pub(crate) run: Run,
    /// The state that the attempt was made on.
    pub(crate) seen: Object,
    /// The handler's entry before the success, with its baseline and its finished steps.
    pub(crate) entry: Entry,
}

impl EditDelivery {
    pub(crate) fn new(author: HandlerIndex) -> Self {
        Self {
            author,
            patches: Vec::new(),
            conditions: Vec::new(),
            success: None,
            is_of_an_earlier_attempt: false,
        }
    }

    pub(crate) fn add(&mut self, edit: Value) {
        if let Some(last) = self.patches.last_mut()
            && let Some(both) = patch::compose(last, &edit)
        {
            *last = both;
        } else {
            self.patches.push(edit);
        }
    }

    /// Adds the changes of a later outcome of the same handler.
    pub(super) fn absorb(&mut self, later: Self) {
        self.patches.drain(..self.patches.len().saturating_sub(MOST_PATCHES));
        for edit in later.patches {
            self.add(edit);
        }
        self.conditions = later.conditions;
        self.is_of_an_earlier_attempt = false;
    }
}

/// Why a status that was sent is not on the object.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Unstored {
    /// The API server has pruned these fields, since the CRD lacks them.
    Pruned(String),
    /// The API server has found the status invalid, and has said this.
    Rejected(Failure),
    /// Somebody keeps undoing it.
    Undone,
    /// It was read from the record, and this process has yet to try it.
    Untried,
}

impl fmt::Display for Unstored {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pruned(fields) => write!(out, "the CRD lacks {fields}"),
            Self::Rejected(failure) => failure.fmt(out),
            Self::Undone => out.write_str("somebody keeps undoing it"),
            Self::Untried => out.write_str("it has yet to be tried"),
        }
    }
}

/// What is left of a [`StatusDelivery`] that the API server has not kept.
#[derive(Debug)]
pub(crate) struct Shelved {
    /// The author's key. An earlier release may have had a handler that this release lacks.
    pub(crate) key: Arc<str>,
    pub(crate) author: Option<HandlerIndex>,
    pub(crate) is_owned: bool,
    /// A merge patch for the status, without the conditions. It is what was sent, so a renamed field
    /// has its stored name, and not the name that the handler has returned.
    pub(crate) status: Value,
    pub(crate) conditions: Vec<StatusPatch>,
    pub(crate) secret_members: Vec<String>,
    pub(crate) cause: Unstored,
    /// Says when the next try is due.
    pub(crate) brake: Brake,
}

impl Shelved {
    pub(crate) fn is_empty(&self) -> bool {
        patch::members(&self.status).next().is_none() && self.conditions.is_empty()
    }

    pub(crate) fn patches(&self) -> Vec<StatusPatch> {
        let mut patches = vec![StatusPatch::Merge(self.status.clone(), Vec::new())];
        patches.extend_from_slice(&self.conditions);
        patches
    }

    /// Takes out the fields that the server has found invalid. If it has named none, the status was
    /// too large, and the members of more than `most_bytes` go.
    fn drop_rejected_fields(&mut self, most_bytes: usize) {
        let Unstored::Rejected(failure) = &self.cause else { return };
        let fields = failure.invalid_fields().iter();
        let mut paths: Vec<_> = fields.filter_map(|field| field.strip_prefix("status")).collect();
        paths.retain(|path| path.starts_with(['.', '[']));
        if paths.is_empty()
            && let Some(members) = self.status.as_object_mut()
        {
            members.retain(|_, value| value.to_string().len() <= most_bytes);
        }
        for path in paths {
            drop_field(&mut self.status, path);
            if path_inside(path, CONDITIONS).is_some() {
                self.conditions.clear();
            }
        }
    }

    /// The function that returned this has succeeded again. What was invalid in its earlier result
    /// no longer counts, and the rest is tried now.
    pub(super) fn supersede_rejection(&mut self, most_bytes: usize) {
        if matches!(self.cause, Unstored::Rejected(_)) {
            self.drop_rejected_fields(most_bytes);
            self.cause = Unstored::Untried;
            self.brake = Brake::default();
        }
    }

    /// Takes out whatever the newer `changes` contradict.
    pub(super) fn yield_to(&mut self, changes: &[StatusPatch], target: &Target<'_>) {
        for change in changes {
            let change = change.with_names_of(target.stored.unwrap_or(&Value::Null), target.schema);
            change.remove_contradicted_from(&mut self.status, target);
            self.conditions.retain(|earlier| !change.supersedes(earlier));
        }
    }
}

/// The rest of `path`, if its first step is `key`. The API server writes a step as `.key` or `[key]`.
fn path_inside<'a>(path: &'a str, key: &str) -> Option<&'a str> {
    let rest = match path.strip_prefix('.') {
        Some(path) => path.strip_prefix(key)?,
        None => path.strip_prefix('[')?.strip_prefix(key)?.strip_prefix(']')?,
    };
    if rest.is_empty() || rest.starts_with(['.', '[']) { Some(rest) } else { None }
}

/// Takes the field at `path`, such as `.net.port`, out of the merge patch `change`. A list goes
/// whole, and so does a map that has nothing left.
fn drop_field(change: &mut Value, path: &str) {
    let Some(members) = change.as_object_mut() else { return };
    members.retain(|key, value| match path_inside(path, key) {
        None => true,
        Some("") => false,
        Some(rest) if value.is_object() => {
            drop_field(value, rest);
            patch::members(value).next().is_some()
        }
        // A key may have dots in it, so the path of `a.b` also begins with the key `a`.
        Some(_) => !value.is_array(),
    });
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_the_field_that_the_server_names_is_dropped() {
        let mut change = json!({
            "net": {"id": 1, "port": 1, "ports": 1},
            "hosts": {"a": 1, "a.b": 1, "c": 1},
            "list": [{"n": 1}],
            "emptied": {"n": 1},
        });
        for path in [".net.port", ".net.ip", ".hosts.a.b", ".hosts[c]", ".list[0].n", ".emptied.n"]
        {
            drop_field(&mut change, path);
        }
        assert_eq!(change, json!({"net": {"id": 1, "ports": 1}, "hosts": {"a": 1}}));
    }
}
