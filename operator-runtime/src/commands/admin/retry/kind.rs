//! `retry KIND`: asks for a retry of each object of a kind that may have a failed handler.
//!
//! A retry is asked for by writing the time into the object's *record*, the annotation in which the
//! operator stores each handler's progress. The objects are listed a page at a time, and only the
//! metadata of the objects to write to is kept in memory.

use futures::{StreamExt, stream};
use operator_core::{
    object::Object,
    planner::{Handler, Rules},
    resource::ResourceId,
    status::conditions,
};
use serde::Serialize;
use serde_json::json;

use super::{failed_handlers, retry_request, writable_record};
use crate::{
    Error,
    commands::admin::{
        CommandContext, Report,
        amend::amend,
        objects::{TargetResource, kind_and_name},
        progress, table,
    },
};

const CONCURRENT_WRITES: usize = 16;
/// A line of progress is printed each time that this many more objects have been written.
const PROGRESS_EVERY: usize = 500;

/// An object that may have a failed handler.
struct Candidate<'a> {
    id: &'a ResourceId,
    /// The object, with only its metadata.
    object: Object,
    /// The handlers whose failure is in the record.
    failed: Vec<String>,
    /// A child that a handler made with `keeping().ensure`, such as a Secret with a generated
    /// password, has been deleted. A retry would create that child again.
    has_missing_child: bool,
}

/// One row of the report.
#[derive(Serialize)]
struct Row {
    namespace: Option<String>,
    /// `kind/name`
    object: String,
    handlers: Vec<String>,
    /// Why no retry was asked for; `None` if a retry was asked for.
    error: Option<String>,
}

pub(super) async fn run(
    context: &CommandContext,
    resources: &[TargetResource],
) -> Result<Report, Error> {
    let mut candidates = Vec::new();
    for resource in resources {
        candidates.extend(find_candidates(context, resource).await?);
    }
    let total = candidates.len();
    let mut results = stream::iter(candidates)
        .map(|candidate| ask_for_retry(context, candidate))
        .buffered(CONCURRENT_WRITES);
    let mut rows = Vec::new();
    while let Some(row) = results.next().await {
        rows.push(row);
        if rows.len() % PROGRESS_EVERY == 0 {
            progress(format!("wrote {} of {total} objects", rows.len()));
        }
    }
    Ok(report(&rows))
}

async fn find_candidates<'a>(
    context: &CommandContext,
    resource: &'a TargetResource,
) -> Result<Vec<Candidate<'a>>, Error> {
    let mut candidates = Vec::new();
    let Some(functions) = context.registry.find(&resource.id) else { return Ok(candidates) };
    let annotation = context.registry.name.record();
    let listed = context.for_each_object(resource, |raw| {
        let object = resource.parse(raw);
        let Some(record) = writable_record(&object, annotation) else { return };
        let failed = failed_handlers(&record);
        if !failed.is_empty() || may_have_unrecorded_failure(&functions.spec.rules, &object) {
            candidates.push(Candidate {
                id: &resource.id,
                object: resource.parse(&raw.without_body()),
                failed,
                has_missing_child: !record.children().notes().missing.is_empty(),
            });
        }
    });
    listed.await?;
    Ok(candidates)
}

/// Whether a handler that keeps no record, such as a reconciler, may have failed for the object.
/// Only the running operator knows for sure. But if the handler maintains a status condition, and
/// that condition is `True`, the handler has not failed.
fn may_have_unrecorded_failure(rules: &Rules, object: &Object) -> bool {
    rules.handlers.iter().any(|handler| {
        !handler.kind.is_recorded()
            && handler.filter.selects(object)
            && !has_true_condition(handler, object)
    })
}

fn has_true_condition(handler: &Handler, object: &Object) -> bool {
    let Some(condition_type) = &handler.condition else { return false };
    let condition = conditions::find(object.part("status"), condition_type);
    condition.is_some_and(|condition| condition["status"] == "True")
}

async fn ask_for_retry(context: &CommandContext, candidate: Candidate<'_>) -> Row {
    let Candidate { id, object, failed, has_missing_child } = candidate;
    let mut row = Row {
        namespace: object.namespace().map(str::to_owned),
        object: kind_and_name(&object),
        handlers: failed,
        error: None,
    };
    // Creating the child again may mean a new password for existing data. So a person must ask for
    // that by naming the object.
    if has_missing_child {
        row.error = Some("a missing child would be made anew; name this object to do that".into());
        return row;
    }
    let annotation = context.registry.name.record();
    let written = amend(&context.api, id, object, |object| retry_request(object, annotation));
    row.error = match written.await {
        Ok(true) => None,
        Ok(false) => Some("it is gone, or its record has been replaced; see `inspect`".into()),
        Err(failure) => Some(failure.to_string()),
    };
    row
}

fn report(rows: &[Row]) -> Report {
    let asked = rows.iter().filter(|row| row.error.is_none()).count();
    let text = if rows.is_empty() {
        "No object has a handler that has failed or waits; nothing was changed.\n".into()
    } else {
        let cells = rows.iter().map(cells).collect();
        let table = table::render(["NAMESPACE", "OBJECT", "HANDLERS", "RESULT"], cells);
        format!("{table}\nAsked the operator to retry {asked} of {} objects.\n", rows.len())
    };
    let json = json!({"asked": asked, "objects": rows});
    Report { text, json, needs_attention: asked < rows.len() }
}

fn cells(row: &Row) -> [String; 4] {
    let handlers = if row.handlers.is_empty() {
        "any that keeps no record".into()
    } else {
        row.handlers.join(", ")
    };
    let result = match &row.error {
        Some(error) => format!("NOT ASKED: {error}"),
        None => "asked".into(),
    };
    [row.namespace.clone().unwrap_or_default(), row.object.clone(), handlers, result]
}
