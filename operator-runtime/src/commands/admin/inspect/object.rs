//! Works out what `inspect` says about one object: the [`State`] of each handler, and notes about
//! the object as a whole.
//!
//! The [`Planner`] is the part of the operator that decides an object's next step. It reads each
//! handler's state from the object's *record*, the annotation with the handlers' progress. Some
//! handlers, such as reconcilers, store nothing in the record, and the planner calls them
//! [`State::Unrecorded`]. For such a handler, the state is read from the handler's status
//! condition, and then from its newest Event.

use std::sync::Arc;

use operator_core::{
    object::Object,
    planner::{HandlerStatus, Lifecycle, Memory, Planner, Reason, Rules, Severity, State},
};
use serde::{Deserialize, Serialize};

use super::{
    events::{Event, Events},
    handler::InspectedHandler,
    symptoms::{self, Symptom},
};
use crate::{
    clock,
    commands::admin::objects::kind_and_name,
    registry::{Functions, ObjectMatcher},
};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct InspectedObject {
    pub(super) namespace: Option<String>,
    /// `kind/name`
    pub(super) object: String,
    /// Remarks about the whole object rather than one handler.
    pub(super) notes: Vec<String>,
    pub(super) handlers: Vec<InspectedHandler>,
    /// The object needs a person's attention, or one of its handlers is failing.
    pub(super) in_trouble: bool,
}

impl InspectedObject {
    pub(super) fn add_symptoms(&mut self, symptoms: impl IntoIterator<Item = Symptom>) {
        for symptom in symptoms {
            self.notes.extend(symptom.note);
            self.in_trouble |= symptom.is_trouble;
        }
    }

    /// Whether there is nothing to do for the object, and nothing to say about it.
    pub(super) fn is_at_rest(&self) -> bool {
        self.notes.is_empty() && self.handlers.iter().all(InspectedHandler::is_at_rest)
    }
}

/// Inspects the object `json`, whose resource has the handlers `functions`.
pub(super) fn inspect(functions: &Functions, json: Arc<[u8]>, events: &Events) -> InspectedObject {
    let object = Object::parse(&json);
    let rules = &functions.spec.rules;
    let events = events.about(object.uid());

    // The planner is given an empty memory, as for an object that has just appeared. If the object
    // counted as existing at start, every `on::resume` handler would show as due.
    let existed_at_start = false;
    let mut memory = Memory::new(existed_at_start);
    let mut notices = Vec::new();
    let mut planner = Planner {
        rules,
        object: &object,
        lifecycle: Lifecycle::of(&object),
        memory: &mut memory,
        now: clock::now(),
        skew: clock::skew(),
        // This decides only how a status is written, and `inspect` writes nothing.
        status_subresource: false,
        notices: &mut notices,
    };
    let mut matcher = ObjectMatcher::new(&functions.handlers, json, None, &object);
    let statuses = planner.explain(&mut matcher);
    let is_paused = planner.trouble().paused;

    let handlers: Vec<_> = statuses
        .into_iter()
        .map(|status| inspect_handler(status, rules, &object, events))
        .collect();
    // A notice is what a running operator would log about the object. It may quote a secret value.
    let scrubber = rules.secrecy.values_of(&object);
    let mut notes: Vec<_> = notices.iter().map(|notice| scrubber.scrub(&notice.message)).collect();
    let name = kind_and_name(&object);
    if is_paused {
        let annotation = rules.operator.paused();
        notes.push(format!("paused; to go on: kubectl annotate {name} {annotation}-"));
    }

    let has_warning = notices.iter().any(|notice| notice.reason.severity() > Severity::Info);
    let has_failing_handler = handlers.iter().any(InspectedHandler::is_failing);
    let mut inspected = InspectedObject {
        namespace: object.namespace().map(str::to_owned),
        object: name,
        notes,
        handlers,
        in_trouble: has_warning || (has_failing_handler && !is_paused),
    };
    inspected.add_symptoms(symptoms::deletion(&object, clock::now()));
    inspected.add_symptoms(symptoms::false_conditions(rules, &object, &inspected.handlers));
    inspected.add_symptoms(symptoms::pending_restart(&object));
    inspected.add_symptoms(symptoms::warnings(&object, events, &inspected.handlers));
    // If the object is at rest, a later write has succeeded and the rejection no longer matters.
    if !inspected.is_at_rest()
        && let Some(event) = last_rejected_write(events, rules)
    {
        inspected.notes.push(format!("warned at {}: {}", event.time(), event.message));
    }
    inspected
}

/// The newest Event about a write of the operator's own that the server rejected. An Event that
/// names a handler is skipped here, since it belongs in that handler's row of the table.
fn last_rejected_write<'a>(events: &'a [Event], rules: &Rules) -> Option<&'a Event> {
    events.iter().rfind(|event| {
        let is_rejection = event.reason == Reason::RecordNotWritten.as_str()
            || event.reason == Reason::Denied.as_str();
        is_rejection
            && rules.handlers.iter().all(|handler| event.message_about(&handler.key).is_none())
    })
}

fn inspect_handler(
    mut status: HandlerStatus,
    rules: &Rules,
    object: &Object,
    events: &[Event],
) -> InspectedHandler {
    if status.state == State::Unrecorded
        && let Some(condition) = own_condition(&status.handler, rules, object)
    {
        status.state = State::of_condition(condition.reason.as_deref().unwrap_or_default());
        status.error = condition.message.filter(|message| !message.is_empty());
    }
    let lacks_its_error = status.state == State::Retrying && status.error.is_none();
    if matches!(status.state, State::Unrecorded | State::Due) || lacks_its_error {
        add_newest_warning(&mut status, events);
    }
    InspectedHandler {
        handler: status.handler.to_string(),
        state: status.state,
        failures: status.failures,
        last_error: status.error,
        next_try: status.next.map(|time| time.to_string()),
        next_try_at: status.next,
        last_tick: status.last_tick.map(|time| time.to_string()),
        next_tick: status.next_tick.map(|time| time.to_string()),
    }
}

/// An entry of `status.conditions`.
#[derive(Deserialize)]
struct Condition {
    #[serde(rename = "type")]
    condition_type: String,
    reason: Option<String>,
    message: Option<String>,
}

/// The status condition that the operator maintains for this handler alone. A condition that
/// several handlers share does not say which of them is failing, so it is not used.
fn own_condition(handler_key: &str, rules: &Rules, object: &Object) -> Option<Condition> {
    let handler = rules.handlers.iter().find(|handler| *handler.key == *handler_key)?;
    let condition_type = handler.condition.as_deref()?;
    let handlers_with_condition =
        rules.handlers.iter().filter(|other| other.condition == handler.condition);
    if handlers_with_condition.count() > 1 {
        return None;
    }
    // Other controllers write conditions too, so an entry of another shape is passed over.
    let conditions = object.value().pointer("/status/conditions")?.as_array()?;
    conditions
        .iter()
        .filter_map(|condition| Condition::deserialize(condition).ok())
        .find(|condition| condition.condition_type == condition_type)
}

/// Adds what the handler's newest Event says, unless that Event says that the handler recovered.
fn add_newest_warning(status: &mut HandlerStatus, events: &[Event]) {
    for event in events.iter().rev() {
        let Some(message) = event.message_about(&status.handler) else { continue };
        if event.reason == Reason::HandlerRecovered.as_str() {
            return;
        }
        if status.error.is_none() {
            status.error = Some(format!("warned at {}: {message}", event.time()));
        }
        // `Parked` means that the handler has failed for good, and no retry is scheduled.
        if status.state == State::Unrecorded && event.reason == Reason::HandlerGaveUp.as_str() {
            status.state = State::Parked;
        }
        return;
    }
}
