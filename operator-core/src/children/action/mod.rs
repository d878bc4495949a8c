//! What to do next for one desired object: the one decision about applying a child.
//!
//! The runtime asks, carries the action out, and asks again with what it has learnt, until the
//! child is right or the answer is to wait or to refuse. The first row that fits decides:
//!
//! | What is known of the live object | Action |
//! |---|---|
//! | There is none | `Create` |
//! | It is being deleted | `Wait` |
//! | It is somebody else's, or nobody's and the policy does not adopt it | `Refuse` |
//! | It is the child of an earlier parent of this name | `Take` it back |
//! | The server has refused the apply | See below |
//! | It is nobody's, and the policy adopts it | `Take` it |
//! | Its mark has another digest | `Apply` |
//! | Its label, mark or owner reference is wrong | `Apply` |
//! | `kubectl rollout undo` has changed its pod template | `Apply` |
//! | We have no entry in its `managedFields`, or ours lacks a desired field | `Apply` |
//! | Otherwise it is right | `Nothing` |
//!
//! After a refusal:
//!
//! | The refusal | Action |
//! |---|---|
//! | Names no field: it is from admission or RBAC, say | `Refuse` |
//! | May come from an edited list or a default that no longer fits | `Repair` by a merge patch |
//! | May come from what admission did to the child | `Repair` by applying it as admitted |
//! | Stays, and the policy does not replace | `Refuse` |
//! | Is of a custom resource, and does not say "immutable" | `Refuse` |
//! | Stays, and the desired body is not known to have changed | `Refuse` |
//! | Stays, and data or pods would go with the child | `Refuse` |
//! | Otherwise | `Replace` |
//!
//! The unit test in `tests.rs` has a case for each row.

mod body_change;

use self::body_change::{BodyChange, body_change};
use super::{
    Claim, Desired, Drift, LiveChild, Parent, Propagation,
    drift::{self, Schema},
    fields, replacement,
};
use crate::{failure::Failure, json::digest::DigestKey, resource::ResourceId, stored::mark::Mark};

/// All that [`decide`] goes by. None of it is about what this process has done before this call of
/// `apply`, so a restart changes no decision.
#[derive(Clone, Copy)]
pub struct Situation<'a> {
    /// The desired object.
    pub desired: &'a Desired<'a>,
    /// The mark that the child is to have.
    pub mark: &'a Mark,
    /// What the handler allows.
    pub policy: Policy,
    /// The handler's object.
    pub parent: Parent<'a>,
    /// The key of the digests in marks.
    pub key: &'a DigestKey,
    /// The child's resource.
    pub resource: &'a ResourceId,
    /// Whether a CRD defines that resource.
    pub is_custom_resource: bool,
    /// Whether that resource's API keeps `managedFields`, as all but some aggregated APIs do.
    pub has_managed_fields: bool,
    /// The object that has the child's name, if there is one.
    pub live: Option<&'a LiveChild>,
    /// Set once the server has refused to apply the desired object over `live`.
    pub refusal: Option<&'a Refusal>,
}

impl Situation<'_> {
    fn schema(&self) -> Schema {
        if self.is_custom_resource { Schema::Custom } else { Schema::BuiltIn }
    }
}

/// What the handler allows for this live object.
#[derive(Clone, Copy, Debug, Default)]
pub struct Policy {
    /// It may be taken if it is nobody's.
    pub adopts: bool,
    /// It may be deleted and made again.
    pub replaces: bool,
}

/// A refused apply, and what has been tried about it.
#[derive(Debug)]
pub struct Refusal {
    /// The server's latest answer.
    pub failure: Failure,
    /// The repairs after which the apply was still refused.
    pub tried: Vec<Repair>,
}

/// The next thing to do for a child.
#[derive(Debug, PartialEq)]
pub enum Action {
    /// The child is right.
    Nothing,
    /// Create it.
    Create,
    /// Apply the desired object over it.
    Apply(Reason),
    /// Make it this parent's.
    Take(Take),
    /// Get round a refusal that comes from the live object, and apply again.
    Repair(Repair),
    /// Delete it and create it, if the server would take the create.
    Replace(Propagation),
    /// It is being deleted, so its successor cannot be made yet.
    Wait,
    /// Leave it as it is, and fail.
    Refuse(Refused),
}

/// Why a child is applied.
#[derive(Clone, Debug, PartialEq)]
pub enum Reason {
    /// Its mark has another digest, or none.
    Changed,
    /// Another writer has undone part of our last apply.
    Drift(Drift),
    /// We have no entry in its `managedFields`, so nothing would show drift.
    Unmanaged,
}

/// How an object becomes a parent's child.
#[derive(Debug, PartialEq)]
pub enum Take {
    /// Give it this mark, which it had under an earlier parent, with the present parent's UID.
    Back(Box<Mark>),
    /// Apply the desired object over it, and take over the fields of those who made it.
    Adopt,
}

/// A way round a refused apply that destroys nothing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Repair {
    /// See [`refusal::merge_patch`](super::refusal::merge_patch).
    MergePatch,
    /// Apply the refused fields with the values that they have, where they are still ours. This is
    /// for an unchanged body: see [`admitted`](super::admitted).
    AsStored,
    /// Apply the refused fields with the values that admission gives them in a new object.
    AsAdmitted,
}

/// Why a child is left as it is.
#[derive(Debug, PartialEq)]
pub enum Refused {
    /// It is somebody else's. The text says whose.
    Foreign(String),
    /// It is nobody's, and the policy does not adopt it.
    Unowned,
    /// The server's refusal stands.
    ByServer,
    /// The server's refusal stands, although the policy replaces. The text says why.
    NotReplaced(&'static str),
}

/// Decides by the tables at the top of this module.
pub fn decide(situation: &Situation<'_>) -> Action {
    let Some(live) = situation.live else { return Action::Create };
    if live.object.is_deleting() {
        return Action::Wait;
    }
    let is_ours = match situation.parent.claim(live) {
        Claim::Foreign(whose) => return Action::Refuse(Refused::Foreign(whose)),
        Claim::Unowned if !situation.policy.adopts => return Action::Refuse(Refused::Unowned),
        Claim::Restored(mark) | Claim::RestoredOrCopied(mark) => {
            return Action::Take(Take::Back(Box::new(mark)));
        }
        Claim::Unowned => false,
        Claim::Ours => true,
    };
    if let Some(refusal) = situation.refusal {
        // An object that is being adopted was made from no desired object of ours.
        let body = if is_ours { body_change(situation, live) } else { BodyChange::Changed };
        return after_refusal(situation, live, refusal, body);
    }
    if !is_ours {
        return Action::Take(Take::Adopt);
    }
    match reason_to_apply(situation, live) {
        Some(reason) => Action::Apply(reason),
        None => Action::Nothing,
    }
}

/// `None` if the child is right.
fn reason_to_apply(situation: &Situation<'_>, live: &LiveChild) -> Option<Reason> {
    let Situation { desired, mark, parent, .. } = situation;
    if live.mark.as_ref().is_none_or(|known| known.applied != mark.applied) {
        return Some(Reason::Changed);
    }
    if let Some(field) = parent.wrong_marking(live, mark, desired) {
        return Some(Reason::Drift(Drift { field: field.into(), manager: None }));
    }
    // A StatefulSet's rollback may only have added to the template. Under a mark of format 1 it may
    // be long past, and undoing it now would have an upgrade restart pods.
    if live.mark.as_ref().is_some_and(|known| known.body.is_some()) && fields::is_rolled_back(live)
    {
        let manager = Some("kubectl rollout undo".into());
        return Some(Reason::Drift(Drift { field: "spec.template".into(), manager }));
    }
    match &live.managers.our_fields {
        Some(ours) => {
            drift::by_ownership(desired, live, ours, situation.schema()).map(Reason::Drift)
        }
        None if situation.has_managed_fields => Some(Reason::Unmanaged),
        None => drift::by_value(desired, live).map(Reason::Drift),
    }
}

fn after_refusal(
    situation: &Situation<'_>,
    live: &LiveChild,
    Refusal { failure, tried }: &Refusal,
    body: BodyChange,
) -> Action {
    if failure.invalid_fields().is_empty() {
        return Action::Refuse(Refused::ByServer);
    }
    let repairs = [
        (Repair::MergePatch, !failure.is_immutable()),
        (Repair::AsStored, body == BodyChange::Unchanged && live.managers.our_fields.is_some()),
        (Repair::AsAdmitted, true),
    ];
    for (repair, may_help) in repairs {
        if may_help && !tried.contains(&repair) {
            return Action::Repair(repair);
        }
    }
    // A built-in kind's validation refuses an update and takes a create only if the field is
    // immutable, whatever its words. A CRD's rules can also forbid a step, such as a downgrade.
    let resource = situation.resource;
    let is_built_in = situation.schema() == Schema::BuiltIn;
    if !situation.policy.replaces || !(is_built_in || failure.is_immutable()) {
        return Action::Refuse(Refused::ByServer);
    }
    let propagation = match body {
        BodyChange::Changed => replacement::propagation(resource, live, situation.desired),
        BodyChange::Unchanged => {
            Err("it is not replaced, since the handler wants the same content \
                                      as before; delete it to have it made anew")
        }
        BodyChange::Unknown => Err("it is not replaced, since its mark does not show whether the \
                                    handler wants other content than before; delete it to have it \
                                    made anew"),
    };
    match propagation {
        Ok(propagation) => Action::Replace(propagation),
        Err(why) => Action::Refuse(Refused::NotReplaced(why)),
    }
}

#[cfg(test)]
mod tests;
