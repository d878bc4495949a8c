//! Finds the *symptoms* of an object, for `inspect`: the problems that no handler's state shows.
//!
//! There are four sources. A status condition may be `False`, and if several handlers share the
//! condition, it does not say which handler fails. An Event may warn that another controller keeps
//! undoing the operator's writes, although no handler fails. A paced restart may be waiting.
//! And a deletion may be waiting for another controller's finalizer.

use std::{collections::BTreeMap, time::Duration};

use operator_core::{
    object::Object,
    planner::{Reason, Rules, State},
    status::conditions,
    time::{Time, rounded},
    workloads::pacing,
};

use super::{events::Event, handler::InspectedHandler};

/// A deletion that has taken this long counts as stuck. A handler that was running when the
/// deletion began has been cancelled by then, unless that handler has its own `timeout`.
const SLOW_DELETION: Duration = Duration::from_secs(600);

/// The reasons of the Events that say that the operator's work keeps being undone.
const CONTESTS: [&str; 4] = [
    "FieldContested",
    Reason::Contested.as_str(),
    Reason::RecordContested.as_str(),
    Reason::HandlersLooping.as_str(),
];
/// The reasons of the Events that say that a deletion waits for a person.
const BLOCKED_DELETIONS: [&str; 2] = ["DeletionBlocked", Reason::FinalizerKept.as_str()];

/// A finding about a whole object, and not about one of its handlers.
pub(super) struct Symptom {
    /// The text to show. `None` if a handler's row of the table already shows the same message.
    pub(super) note: Option<String>,
    /// The object needs a person's attention, so it counts as "in trouble".
    pub(super) is_trouble: bool,
}

/// A symptom for each status condition that is `False`, and that a handler maintains through its
/// option `condition`.
pub(super) fn false_conditions(
    rules: &Rules,
    object: &Object,
    handlers: &[InspectedHandler],
) -> Vec<Symptom> {
    let mut handlers_by_type: BTreeMap<&str, Vec<&InspectedHandler>> = BTreeMap::new();
    for inspected in handlers {
        if inspected.state != State::Unmatched
            && let Some(index) = rules.index_of(&inspected.handler)
            && let Some(condition_type) = &rules.handlers[index].condition
        {
            handlers_by_type.entry(condition_type).or_default().push(inspected);
        }
    }

    let mut symptoms = Vec::new();
    for (condition_type, sharing) in handlers_by_type {
        let Some(condition) = conditions::find(object.part("status"), condition_type) else {
            continue;
        };
        if condition["status"] != "False" {
            continue;
        }
        let reason = condition["reason"].as_str().unwrap_or_default();
        let message = condition["message"].as_str().unwrap_or_default();
        let only_waits = is_a_wait(reason, message, &sharing);
        let note = format!("{condition_type} is False ({reason}): {message}");
        symptoms.push(Symptom {
            note: if is_shown_for_a_handler(message, handlers) { None } else { Some(note) },
            is_trouble: !only_waits && !object.is_paused_for(&rules.operator),
        });
    }
    symptoms
}

/// A symptom if a paced restart of one of the object's workloads waits, or if its window is invalid.
pub(super) fn pending_restart(object: &Object) -> Option<Symptom> {
    let condition = conditions::find(object.part("status"), pacing::CONDITION)?;
    let reason = condition["reason"].as_str()?;
    let message = condition["message"].as_str()?;
    let is_trouble = reason == pacing::Wait::InvalidWindow(String::new()).reason();
    Some(Symptom { note: Some(format!("{} ({reason}): {message}", pacing::CONDITION)), is_trouble })
}

/// Whether a condition is `False` only because a handler is waiting, and not because a handler has
/// failed. `sharing` are the handlers that maintain the condition. One of them may be waiting while
/// another fails, so it is not enough that some handler is waiting.
fn is_a_wait(reason: &str, message: &str, sharing: &[&InspectedHandler]) -> bool {
    match State::of_condition(reason) {
        State::Waiting => true,
        State::Parked | State::Retrying => false,
        // A handler has chosen the reason itself, such as `NoVolume`. That reason does not say
        // whether the handler waits or fails, so look for a waiting handler with the same message.
        _ => sharing.iter().any(|handler| {
            let error = handler.last_error.as_deref().unwrap_or_default();
            handler.state == State::Waiting && (quotes(error, message) || quotes(message, error))
        }),
    }
}

/// A symptom for the newest Event of each reason that a person must act on.
pub(super) fn warnings(
    object: &Object,
    events: &[Event],
    handlers: &[InspectedHandler],
) -> Vec<Symptom> {
    let mut reasons = CONTESTS.to_vec();
    if object.is_deleting() {
        reasons.extend(BLOCKED_DELETIONS);
    }
    let mut symptoms = Vec::new();
    for reason in reasons {
        let Some(event) = events.iter().rfind(|event| event.reason == reason) else { continue };
        // A handler's row has the message without the handler's key.
        let message_without_key =
            handlers.iter().find_map(|handler| event.message_about(&handler.handler));
        let is_shown =
            message_without_key.is_some_and(|message| is_shown_for_a_handler(message, handlers));
        let note = format!("warned at {}: {}", event.time(), event.message);
        symptoms.push(Symptom { note: if is_shown { None } else { Some(note) }, is_trouble: true });
    }
    symptoms
}

/// Whether some handler's row of the table already shows `message` as its last error.
fn is_shown_for_a_handler(message: &str, handlers: &[InspectedHandler]) -> bool {
    let mut errors = handlers.iter().filter_map(|handler| handler.last_error.as_deref());
    errors.any(|error| quotes(error, message))
}

/// Whether `text` contains `part`. An empty `part` does not count.
fn quotes(text: &str, part: &str) -> bool {
    !part.is_empty() && text.contains(part)
}

/// The symptom that says what the object's deletion is waiting for. Returns `None` if the object is
/// not being deleted.
pub(super) fn deletion(object: &Object, now: Time) -> Option<Symptom> {
    let age = now.since(Time::parse(object.meta("deletionTimestamp"))?);
    let finalizers = object.finalizers().collect::<Vec<_>>().join(", ");
    // An object that is terminating without a finalizer is normally a pod, which waits for the
    // kubelet to stop its containers.
    let awaited = if finalizers.is_empty() { "its node" } else { &finalizers };
    let is_trouble = age >= SLOW_DELETION;
    let duration = if is_trouble { format!(" for {}", rounded(age)) } else { String::new() };
    let note = format!("being deleted{duration}; it waits for {awaited}");
    Some(Symptom { note: Some(note), is_trouble })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_handler_that_waits_does_not_excuse_anothers_failure() {
        let waiting = InspectedHandler {
            last_tick: None,
            next_tick: None,
            handler: "provision/create".into(),
            state: State::Waiting,
            failures: 0,
            last_error: Some("for the volume".into()),
            next_try: None,
            next_try_at: None,
        };
        for reason in ["Retrying", "Failed", "ProviderDown"] {
            assert!(!is_a_wait(reason, "the provider is down", &[&waiting]), "{reason}");
        }
        for reason in ["Waiting", "NoVolume"] {
            assert!(is_a_wait(reason, "for the volume", &[&waiting]), "{reason}");
        }
        assert!(!is_a_wait("ProviderDown", "", &[&waiting]));
        let silent = InspectedHandler { last_error: None, ..waiting };
        assert!(!is_a_wait("ProviderDown", "the provider is down", &[&silent]));
    }

    #[test]
    fn a_deletion_is_stuck_after_ten_minutes() {
        let began = Time(1_800_000_000_000);
        let metadata = json!({"deletionTimestamp": began.to_string(), "finalizers": ["a.io/b"]});
        let object = Object::from(json!({"metadata": metadata}));
        assert!(!deletion(&object, began + Duration::from_secs(599)).unwrap().is_trouble);
        let stuck = deletion(&object, began + Duration::from_secs(600)).unwrap();
        assert_eq!(stuck.note.unwrap(), "being deleted for 10m; it waits for a.io/b");
        assert!(stuck.is_trouble);
    }
}
