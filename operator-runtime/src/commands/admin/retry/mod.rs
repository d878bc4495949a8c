//! `retry`: asks the running operator to try an object's failed handlers again now.
//!
//! A person has fixed the cause of a failure outside the object, so no edit wakes the object. This
//! command runs no handler. It writes the current time into the object's [`Record`], which is the
//! annotation where the operator stores each handler's progress. The operator sees that write in
//! its watch, and retries. [`kind`] does the same for all objects of a kind.

mod kind;

use operator_core::{
    object::Object,
    resource::ResourceId,
    stored::record::{Found, Record},
};
use serde_json::json;

use super::{
    CommandContext, Report,
    amend::{MetadataPatch, amend},
    cannot,
    objects::{is_one_object, kind_and_name},
};
use crate::{Error, clock};

pub(crate) async fn run(context: &CommandContext, target: &str) -> Result<Report, Error> {
    let resources = context.target_resources(context.handled_resources(), Some(target)).await?;
    if !is_one_object(&resources) {
        return kind::run(context, &resources).await;
    }
    let (id, object) = context.find_one_object(&resources, target).await?;
    let name = kind_and_name(&object);
    let annotation = context.registry.name.record();
    let Some(record) = writable_record(&object, annotation) else {
        return Err(Error::Setup(format!(
            "the record on {name} is another object's, a later release's, or unreadable; see \
             `inspect {name}`"
        )));
    };
    let failed = failed_handlers(&record);
    // The children from `keeping().ensure` that somebody has deleted. A retry creates them again.
    let missing_children = record.children().notes().missing.clone();
    let is_paused = object.is_paused_for(&context.registry.name);

    let mut has_asked = false;
    if !failed.is_empty() || has_unrecorded_handler(context, &id) {
        let written = amend(&context.api, &id, object, |object| retry_request(object, annotation));
        has_asked = written.await.map_err(cannot(format!("write {name}")))?;
    }

    let mut text = if !has_asked {
        format!("{name} has no handler that has failed or waits; nothing was changed\n")
    } else if failed.is_empty() {
        format!(
            "no failure is recorded for {name}; asked the operator to retry any handler that \
             keeps no record and has failed\n"
        )
    } else {
        format!("asked the operator to retry {} for {name}\n", failed.join(", "))
    };
    if has_asked {
        for child in missing_children {
            text.push_str(&format!("the missing child {child} will be made anew\n"));
        }
    }
    if is_paused {
        text += "It is paused, so nothing runs until that ends.\n";
    }
    let json = json!({"object": name, "asked": has_asked, "handlers": failed});
    Ok(Report { text, json, needs_attention: !has_asked })
}

/// The object's record, or an empty record if the object has none. `None` if the record must not be
/// rewritten: it was copied from another object, a later release wrote it, or it is unreadable.
fn writable_record(object: &Object, annotation: &str) -> Option<Record> {
    let Some(text) = object.annotation(annotation) else {
        return Some(Record::default());
    };
    match Record::decode(text, object.uid()) {
        Found::Own(record) => Some(record),
        _ => None,
    }
}

/// The keys of the handlers whose last attempt failed, or returned `Waiting`.
fn failed_handlers(record: &Record) -> Vec<String> {
    let mut keys = Vec::new();
    for (key, entry) in record.entries.iter() {
        if entry.open.as_ref().is_some_and(|unfinished| unfinished.error.is_some()) {
            keys.push(key.to_owned());
        }
    }
    let timers = record.ticks.iter().flat_map(|ticks| ticks.iter());
    keys.extend(timers.filter(|(_, ticks)| ticks.trouble.is_some()).map(|(key, _)| key.clone()));
    keys
}

/// Whether the resource has a handler that stores nothing in the record, such as a reconciler. Only
/// the running operator knows whether such a handler has failed, so a retry is always worth asking.
fn has_unrecorded_handler(context: &CommandContext, id: &ResourceId) -> bool {
    let Some(functions) = context.registry.find(id) else {
        return false;
    };
    functions.spec.rules.handlers.iter().any(|handler| !handler.kind.is_recorded())
}

/// The patch that asks for a retry, by putting the current time into the record. `None` if the
/// record must not be rewritten.
fn retry_request(object: &Object, annotation: &str) -> Option<MetadataPatch> {
    let mut record = writable_record(object, annotation)?;
    // The record's sequence number `seq` is not raised. A running operator may have a newer copy in
    // memory, and a higher `seq` would make the operator prefer this older record.
    record.retry = Some(clock::now());
    let mut patch = MetadataPatch::default();
    patch.annotations.insert(annotation.to_owned(), record.encode(object.uid()).into());
    Some(patch)
}
