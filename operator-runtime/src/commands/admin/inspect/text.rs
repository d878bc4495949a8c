//! The result of `inspect` as text: a table with a row for each note and each handler, and then the
//! totals.
//!
//! A *note* is a remark about a whole object, such as that the object is paused. A handler with no
//! work and no error is *at rest*, and gets a row only if the user named the object.

use operator_core::{planner::State, time::rounded};
use serde_json::{Value, json};

use super::{Inspection, MAX_SHOWN, handler::InspectedHandler, object::InspectedObject};
use crate::{clock, commands::admin::table};

const HEADER: [&str; 7] =
    ["NAMESPACE", "OBJECT", "HANDLER", "STATE", "FAILURES", "NEXT TRY", "DETAIL"];

type Row = [String; HEADER.len()];

pub(super) fn render(inspection: &Inspection) -> String {
    let mut rows = Vec::new();
    for object in &inspection.objects {
        for note in &object.notes {
            rows.push(note_row(object, note));
        }
        for handler in &object.handlers {
            if inspection.shows_all || !handler.is_at_rest() {
                rows.push(handler_row(object, handler));
            }
        }
    }

    let mut text = String::new();
    if !rows.is_empty() {
        text += &table::render(HEADER, rows);
        text.push('\n');
    }
    let Inspection { total, waiting, in_trouble, .. } = inspection;
    text += &format!(
        "Objects: {total}. With something to do or to say: {waiting}. In trouble: {in_trouble}.\n"
    );
    for resource in &inspection.not_inspected {
        text += &format!("Not inspected: {resource}.\n");
    }
    if *waiting > MAX_SHOWN {
        text +=
            &format!("Only the first {MAX_SHOWN} are shown; narrow it down with -n or a kind.\n");
    }
    text
}

/// A note is about no handler, so the four columns for a handler are empty.
fn note_row(object: &InspectedObject, note: &str) -> Row {
    let namespace = object.namespace.as_deref().unwrap_or_default();
    [namespace, &object.object, "", "", "", "", note].map(str::to_owned)
}

fn handler_row(object: &InspectedObject, handler: &InspectedHandler) -> Row {
    [
        object.namespace.clone().unwrap_or_default(),
        object.object.clone(),
        handler.handler.clone(),
        state_name(handler.state),
        handler.failures.to_string(),
        next_try(handler),
        detail(handler),
    ]
}

/// A timer's ticks, and the handler's last error.
fn detail(handler: &InspectedHandler) -> String {
    let last = handler.last_tick.as_ref().map(|time| format!("last tick {time}"));
    let next = handler.next_tick.as_ref().map(|time| format!("next tick {time}"));
    let parts: Vec<_> = [last, next, handler.last_error.clone()].into_iter().flatten().collect();
    parts.join("; ")
}

/// The table uses the same word for a state as the JSON does.
fn state_name(state: State) -> String {
    match json!(state) {
        Value::String(name) => name,
        other => other.to_string(),
    }
}

fn next_try(handler: &InspectedHandler) -> String {
    // A parked handler has failed for good, so no retry is scheduled.
    if handler.state == State::Parked && handler.next_tick.is_some() {
        return "after `retry`, or at its next tick".into();
    }
    if handler.state == State::Parked {
        return "after `retry` or an edit".into();
    }
    let Some(time) = handler.next_try_at else {
        return String::new();
    };
    let wait = time.since(clock::now());
    if wait.as_secs() > 0 { format!("in {}", rounded(wait)) } else { "now".into() }
}
