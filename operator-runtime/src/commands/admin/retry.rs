//! `retry`: writes a retry request into an object's record, for the running operator to act on.

use operator_core::{
    object::Object,
    stored::record::{Found, Record},
};
use serde_json::json;

use super::{CommandContext, Report, amend::amend, cannot, objects::label};
use crate::{Error, clock};

pub(crate) async fn run(context: &CommandContext, target: &str) -> Result<Report, Error> {
    let scopes = context.scopes(context.handled(), Some(target)).await?;
    let (id, object) = context.the_one(&scopes, target).await?;
    let (name, key) = (label(&object), context.registry.name.record());
    let read = |object: &Object| match object
        .annotation(key)
        .map(|text| Record::decode(text, object.uid()))
    {
        Some(Found::Own(record)) => Some(record),
        None => Some(Record::default()),
        // The record is another object's, a later release's, or unreadable, so it must not be
        // rewritten.
        Some(_) => None,
    };
    let failed = |record: &Record| -> Vec<String> {
        let open =
            record.entries.iter().filter_map(|(key, entry)| Some((key, entry.open.as_ref()?)));
        open.filter(|(_, open)| open.error.is_some()).map(|(key, _)| key.to_owned()).collect()
    };
    let Some(recorded) = read(&object).as_ref().map(failed) else {
        return Err(Error::Setup(format!(
            "the record on {name} is another object's, a later release's, or unreadable; see \
             `inspect {name}`"
        )));
    };
    let rules = context.registry.find(&id).map(|functions| &functions.spec.rules);
    let has_unrecorded =
        rules.is_some_and(|rules| rules.handlers.iter().any(|handler| !handler.kind.is_recorded()));
    let is_paused = object.is_paused_for(&context.registry.name);
    // Keep `seq`, so that a running operator does not treat this record as newer than its own copy.
    let ask = |object: &Object| {
        let record = Record { retry: Some(clock::now()), ..read(object)? };
        Some(json!({"annotations": {key: record.encode(object.uid())}}))
    };
    let asked = (!recorded.is_empty() || has_unrecorded)
        && amend(&context.api, &id, object, ask).await.map_err(cannot(format!("write {name}")))?;
    let mut text = match (asked, recorded.is_empty()) {
        (false, _) => {
            format!("{name} has no handler that has failed or waits; nothing was changed\n")
        }
        (true, true) => format!(
            "no failure is recorded for {name}; asked the operator to retry any handler that \
             keeps no record and has failed\n"
        ),
        (true, false) => {
            format!("asked the operator to retry {} for {name}\n", recorded.join(", "))
        }
    };
    if is_paused {
        text += "It is paused, so nothing runs until that ends.\n";
    }
    Ok(Report {
        text,
        json: json!({"object": name, "asked": asked, "handlers": recorded}),
        is_well: asked,
    })
}
