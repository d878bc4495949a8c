//! The members of a StatefulSet, which are restarted and removed one at a time.
//!
//! A *member* is one ordinal of the set, with its pod and its volume claims. It is *leaving* if the
//! handler wants fewer replicas than would include it, and *outdated* if its pod has to be made anew.
//!
//! Nothing is stored about a roll. Each decision is made from a [`Roster`], which is worked out from
//! the set, its pods and its claims, so a crash at any point loses nothing.
//!
//! | To learn | Read |
//! |---|---|
//! | Which member goes next | `choice.rs` |
//! | What a set still waits for | `progress.rs` |
//! | What is applied in place of the desired set | `desired.rs` |
//! | Which claims grow | `volumes.rs` |

mod choice;
pub mod desired;
mod health;
mod progress;
#[cfg(test)]
mod tests;
pub mod volumes;

use std::{ops::Range, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::Selector;
use serde::Deserialize;
use serde_json::Value;

pub use self::choice::{Choice, Purpose};
use self::health::Health;
use crate::{children::controller, object::Object, time::Time};

/// The label in which the controller names the revision of the template that a pod was made from.
pub const REVISION_LABEL: &str = "controller-revision-hash";

/// A StatefulSet with its pods and their claims, as one read has shown them.
#[derive(Clone)]
pub struct Observed {
    /// The StatefulSet.
    pub set: Object,
    /// The pods for which [`ordinal_of`] gives a number, in that order.
    pub pods: Vec<Object>,
    /// The claims that those pods have from the set's claim templates.
    pub claims: Vec<Object>,
}

/// What the decisions need to know about a set's members.
pub struct Roster {
    set_name: String,
    /// The members that have a pod, by ordinal. It includes the pods that the set has been scaled
    /// away from, and that are not gone yet.
    members: Vec<Member>,
    /// The ordinals that the set has now.
    ordinals: Range<u64>,
    /// The lowest of those that has no pod.
    first_missing: Option<u64>,
    /// The members from this ordinal on are leaving.
    first_leaving: u64,
    /// The controller makes a pod only when all pods below it are ready.
    is_ordered: bool,
    /// The controller deletes the claims of a member that has left.
    deletes_claims: bool,
    /// The controller has seen the set's present spec, so `updateRevision` is that of its template.
    is_observed: bool,
    /// The set has no turn, so a member is not restarted for its template.
    restarts_wait: bool,
}

struct Member {
    ordinal: u64,
    name: String,
    uid: String,
    health: Health,
    /// Its pod was made from the set's present template.
    has_present_template: bool,
    /// A file system of it grows only when its pod is made anew.
    needs_restart_to_grow: bool,
}

impl Member {
    fn is_outdated(&self) -> bool {
        !self.has_present_template || self.needs_restart_to_grow
    }
}

impl Roster {
    /// `wanted` is the number of replicas that the handler has asked for, if it has. `now` is the
    /// time on the wall clock.
    pub fn new(observed: &Observed, wanted: Option<u64>, now: Time) -> Self {
        let set = &observed.set;
        let spec = spec_of(set);
        let status = set.part("status").unwrap_or(&Value::Null);
        let revision = status["updateRevision"].as_str();
        let min_ready = Duration::from_secs(spec["minReadySeconds"].as_u64().unwrap_or(0));
        let mut members = Vec::new();
        for pod in &observed.pods {
            let Some(ordinal) = ordinal_of(set, pod) else { continue };
            members.push(Member {
                ordinal,
                name: pod.name().into(),
                uid: pod.uid().into(),
                health: Health::of(pod, min_ready, now),
                has_present_template: pod.label(REVISION_LABEL) == revision,
                needs_restart_to_grow: volumes::needs_restart(observed, pod, now),
            });
        }
        members.sort_by_key(|member| member.ordinal);
        let ordinals = ordinals(spec);
        let mut roster = Self {
            first_missing: None,
            set_name: set.name().into(),
            members,
            first_leaving: wanted
                .map_or(ordinals.end, |count| ordinals.start.saturating_add(count)),
            ordinals,
            is_ordered: spec["podManagementPolicy"] != "Parallel",
            deletes_claims: spec["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Delete",
            is_observed: revision.is_some()
                && status["observedGeneration"].as_i64() == set.generation()
                && !set.is_deleting(),
            restarts_wait: false,
        };
        let first_missing = roster.missing().next();
        roster.first_missing = first_missing;
        roster
    }

    /// The same members, none of which is to be restarted for its template, since the set has to
    /// wait for a turn.
    #[must_use]
    pub fn without_restarts(self) -> Self {
        Self { restarts_wait: true, ..self }
    }

    /// Whether a pod that stays was made from another template than the set's present one.
    pub fn has_old_template(&self) -> bool {
        self.is_observed
            && self.members.iter().any(|it| {
                (self.ordinals.start..self.first_leaving).contains(&it.ordinal)
                    && !it.has_present_template
            })
    }

    fn member(&self, ordinal: u64) -> Option<&Member> {
        let index = self.members.binary_search_by_key(&ordinal, |member| member.ordinal).ok()?;
        self.members.get(index)
    }

    /// The set's ordinals that have no pod, lowest first.
    fn missing(&self) -> impl Iterator<Item = u64> {
        self.ordinals.clone().filter(|ordinal| self.member(*ordinal).is_none())
    }

    fn name(&self, ordinal: u64) -> String {
        pod_name(&self.set_name, ordinal)
    }
}

/// The `spec` of an object, or null.
pub fn spec_of(object: &Object) -> &Value {
    object.part("spec").unwrap_or(&Value::Null)
}

/// The ordinals that the `spec` of a StatefulSet asks for.
pub fn ordinals(spec: &Value) -> Range<u64> {
    let start = spec["ordinals"]["start"].as_u64().unwrap_or(0);
    start..start.saturating_add(spec["replicas"].as_u64().unwrap_or(1))
}

/// The name of a member's pod.
pub fn pod_name(set_name: &str, ordinal: u64) -> String {
    format!("{set_name}-{ordinal}")
}

/// The selector in the `spec` of a StatefulSet, as a list request takes it. `None` if it is invalid,
/// or would select every pod.
pub fn selector(spec: &Value) -> Option<String> {
    let selector = Selector::try_from(LabelSelector::deserialize(&spec["selector"]).ok()?).ok()?;
    if selector.selects_all() { None } else { Some(selector.to_string()) }
}

/// The pod's ordinal, if it is a member of `set`. A pod with no controller is one too, since a set
/// that has just been replaced has yet to adopt its pods.
pub fn ordinal_of(set: &Object, pod: &Object) -> Option<u64> {
    if controller(pod).is_some_and(|owner| owner["uid"] != set.uid()) {
        return None;
    }
    ordinal_in_name(set.name(), pod.name())
}

fn ordinal_in_name(set_name: &str, pod: &str) -> Option<u64> {
    let ordinal = pod.strip_prefix(set_name)?.strip_prefix('-')?.parse().ok()?;
    // `db-01` and `db-+1` parse too.
    (pod_name(set_name, ordinal) == pod).then_some(ordinal)
}
