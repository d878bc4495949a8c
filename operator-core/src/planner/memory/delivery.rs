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
            self.patches.retain(|earlier| !change.makes_pointless(earlier));
            for earlier in self.patches.iter_mut().filter_map(StatusPatch::merge_patch_mut) {
                change.overrule(earlier, target);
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
        Self { author, patches: Vec::new(), conditions: Vec::new(), success: None }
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
    /// A merge patch for the status, without the conditions.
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

    /// Takes out the members of the status that the server has found invalid. If it has named no
    /// member, the status was too large, and the members of more than `most_bytes` go.
    fn drop_rejected_members(&mut self, most_bytes: usize) {
        let Unstored::Rejected(failure) = &self.cause else { return };
        let paths =
            failure.invalid_fields().iter().filter_map(|field| field.strip_prefix("status."));
        let invalid: Vec<_> = paths.filter_map(|path| path.split(['.', '[']).next()).collect();
        if let Some(members) = self.status.as_object_mut() {
            members.retain(|member, value| match invalid[..] {
                [] => value.to_string().len() <= most_bytes,
                _ => !invalid.contains(&member.as_str()),
            });
        }
        if invalid.contains(&CONDITIONS) {
            self.conditions.clear();
        }
    }

    /// The function that returned this has succeeded again. What was invalid in its earlier result
    /// no longer counts, and the rest is tried now.
    pub(super) fn supersede_rejection(&mut self, most_bytes: usize) {
        if matches!(self.cause, Unstored::Rejected(_)) {
            self.drop_rejected_members(most_bytes);
            self.cause = Unstored::Untried;
            self.brake = Brake::default();
        }
    }

    /// Takes out whatever the newer `changes` contradict.
    pub(super) fn yield_to(&mut self, changes: &[StatusPatch], target: &Target<'_>) {
        for change in changes {
            change.overrule(&mut self.status, target);
            self.conditions.retain(|earlier| !change.supersedes(earlier));
        }
    }
}
