//! `inspect`: why objects are waiting. It asks the planner what an operator would do, and writes
//! nothing.

mod adoptions;

use std::{collections::HashMap, sync::Arc};

use operator_core::{
    client::{Pages, Selection},
    failure::Failure,
    object::Object,
    planner::{
        DENIED, GAVE_UP, HandlerStatus, Memory, Planner, RECORD_NOT_WRITTEN, RECOVERED, Rules,
        Severity, State,
    },
    time::{Time, rounded},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{CommandContext, Report, objects::label, progress, table};
use crate::{
    Error, clock,
    registry::{Functions, ObjectMatcher},
};

/// Objects beyond this limit are counted but not shown.
const MOST_SHOWN: usize = 10_000;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Inspected {
    namespace: Option<String>,
    object: String,
    /// Remarks about the whole object rather than one handler.
    notes: Vec<String>,
    handlers: Vec<Line>,
    /// The object needs a person's attention, or one of its handlers is failing.
    in_trouble: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Line {
    handler: String,
    state: State,
    failures: u32,
    last_error: Option<String>,
    next_try: Option<String>,
    #[serde(skip)]
    next: Option<Time>,
}

impl Line {
    fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Unmatched | State::Idle | State::Done | State::Unrecorded)
            && self.last_error.is_none()
    }
}

/// One of the operator's Warning events.
struct Warning {
    time: String,
    /// Orders those of one second.
    version: Option<u64>,
    reason: String,
    message: String,
}

/// Warning events by object UID, oldest first.
type Warnings = HashMap<String, Vec<Warning>>;

impl Warning {
    /// The message, if it is about this handler. Events have no field for the handler's key, so it
    /// is a prefix.
    fn about(&self, handler: &str) -> Option<&str> {
        self.message.strip_prefix(handler)?.strip_prefix(": ")
    }
}

pub(crate) async fn run(context: &CommandContext, target: Option<&str>) -> Result<Report, Error> {
    let scopes = context.scopes(context.handled(), target).await?;
    let is_one = scopes.iter().any(|scope| scope.name.is_some());
    let warnings = warnings(context, context.namespaces().await?.to_list(true)).await;
    let mut adoptions = adoptions::preview(context).await?;
    let (mut shown, mut total, mut waiting, mut troubled) = (Vec::new(), 0, 0, 0);
    for scope in &scopes {
        let Some(functions) = context.registry.find(&scope.id) else {
            continue;
        };
        let visit = |object: &operator_core::json::raw::RawObject<'_>| {
            if !is_one && !functions.spec.is_relevant(object, &scope.served.kind) {
                return;
            }
            let mut inspected = inspect(functions, scope.json(object).into(), &warnings);
            if let Some(candidates) = adoptions.remove(&*object.meta("uid")) {
                inspected.notes.extend(adoptions::notes(
                    functions,
                    &scope.parse(object),
                    &candidates,
                ));
            }
            let waits =
                !inspected.notes.is_empty() || !inspected.handlers.iter().all(Line::is_at_rest);
            total += 1;
            waiting += usize::from(waits);
            troubled += usize::from(inspected.in_trouble);
            if shown.len() < MOST_SHOWN && (waits || is_one) {
                shown.push(inspected);
            }
        };
        context.each(scope, visit).await?;
    }
    if let Some(target) = target.filter(|_| is_one && total == 0) {
        return Err(context.missing(target));
    }
    let rows: Vec<_> = shown.iter().flat_map(|inspected| rows(inspected, is_one)).collect();
    let header = ["NAMESPACE", "OBJECT", "HANDLER", "STATE", "FAILURES", "NEXT TRY", "DETAIL"];
    let mut text = if rows.is_empty() { String::new() } else { table::render(header, rows) + "\n" };
    text += &format!(
        "Objects: {total}. With something to do or to say: {waiting}. In trouble: {troubled}.\n"
    );
    if waiting > MOST_SHOWN {
        text +=
            &format!("Only the first {MOST_SHOWN} are shown; narrow it down with -n or a kind.\n");
    }
    let json = json!({"total": total, "waiting": waiting, "inTrouble": troubled, "objects": shown});
    Ok(Report { text, json, is_well: troubled == 0 })
}

fn inspect(functions: &Functions, json: Arc<[u8]>, warnings: &Warnings) -> Inspected {
    let (object, rules) = (Object::parse(&json), &functions.spec.rules);
    let (mut memory, mut notices) = (Memory::new(false), Vec::new());
    let now = clock::now();
    let mut planner = Planner {
        rules,
        memory: &mut memory,
        now,
        status_subresource: false,
        notices: &mut notices,
    };
    let mut matcher = ObjectMatcher::new(&functions.handlers, json, None, &object);
    let statuses = planner.explain(&object, &mut matcher);
    let trouble = planner.trouble(&object);

    let scrubber = rules.secrecy.values_of(&object);
    let mut notes: Vec<_> = notices.iter().map(|notice| scrubber.scrub(&notice.message)).collect();
    if trouble.paused {
        let annotation = rules.operator.paused();
        notes.push(format!("paused; to go on: kubectl annotate {} {annotation}-", label(&object)));
    }
    if object.is_deleting() {
        let finalizers: Vec<_> = object.finalizers().collect();
        notes.push(format!("being deleted; it waits for {}", finalizers.join(", ")));
    }
    let said = warnings.get(object.uid()).map_or(&[][..], Vec::as_slice);
    let handlers: Vec<_> =
        statuses.into_iter().map(|status| line(status, rules, &object, said)).collect();
    let is_failing = |line: &Line| matches!(line.state, State::Retrying | State::Parked);
    // A rejected write leaves no trace on the object, so look for it in the events.
    let refusal = said.iter().rfind(|warning| {
        [RECORD_NOT_WRITTEN, DENIED].contains(&&*warning.reason)
            && rules.handlers.iter().all(|handler| warning.about(&handler.key).is_none())
    });
    let waits = !notes.is_empty() || !handlers.iter().all(Line::is_at_rest);
    if waits && let Some(Warning { time, message, .. }) = refusal {
        notes.push(format!("warned at {time}: {message}"));
    }
    let in_trouble = notices.iter().any(|notice| notice.severity > Severity::Info)
        || (!trouble.paused && handlers.iter().any(is_failing));
    let namespace = object.namespace().map(str::to_owned);
    Inspected { namespace, object: label(&object), notes, handlers, in_trouble }
}

fn line(status: HandlerStatus, rules: &Rules, object: &Object, said: &[Warning]) -> Line {
    let HandlerStatus { handler, mut state, failures, mut error, next } = status;
    // A handler that keeps no record shows its state only in its condition and its events.
    let kept = rules
        .handlers
        .iter()
        .find(|known| known.key == handler)
        .and_then(|known| known.condition.as_deref());
    // A shared one does not say whose trouble it shows.
    let kept = kept.filter(|kind| {
        rules.handlers.iter().filter(|it| it.condition.as_deref() == Some(kind)).count() == 1
    });
    let mut conditions = object.value()["status"]["conditions"].as_array().into_iter().flatten();
    match conditions.find(|condition| kept.is_some() && condition["type"].as_str() == kept) {
        Some(condition) if state == State::Unrecorded => {
            state = State::of_condition(condition["reason"].as_str().unwrap_or_default());
            error = condition["message"]
                .as_str()
                .filter(|message| !message.is_empty())
                .map(str::to_owned);
        }
        _ => {}
    }
    let last = said.iter().rev().find_map(|warning| Some((warning, warning.about(&handler)?)));
    if let Some((Warning { time, reason, .. }, message)) =
        last.filter(|(last, _)| last.reason != RECOVERED)
        && matches!(state, State::Unrecorded | State::Due)
    {
        error.get_or_insert(format!("warned at {time}: {message}"));
        if state == State::Unrecorded && reason == GAVE_UP {
            state = State::Parked;
        }
    }
    let next_try = next.map(|time| time.to_string());
    Line { handler: handler.to_string(), state, failures, last_error: error, next_try, next }
}

fn rows(inspected: &Inspected, all: bool) -> Vec<[String; 7]> {
    let namespace = inspected.namespace.clone().unwrap_or_default();
    let row = |[handler, state, failures, next, detail]: [String; 5]| {
        [namespace.clone(), inspected.object.clone(), handler, state, failures, next, detail]
    };
    let notes =
        inspected.notes.iter().map(|note| row(["", "", "", "", note.as_str()].map(str::to_owned)));
    let lines = inspected.handlers.iter().filter(|line| all || !line.is_at_rest()).map(|line| {
        let next = match line.next.map(|time| time.since(clock::now())) {
            _ if line.state == State::Parked => "after `retry` or an edit".into(),
            Some(wait) if wait.as_secs() > 0 => format!("in {}", rounded(wait)),
            Some(_) => "now".into(),
            None => String::new(),
        };
        let state = json!(line.state).as_str().unwrap_or_default().to_owned();
        let detail = line.last_error.clone().unwrap_or_default();
        row([line.handler.clone(), state, line.failures.to_string(), next, detail])
    });
    notes.chain(lines).collect()
}

/// Lists the operator's Warning events. They only add detail, so a failure to list them is not an
/// error.
async fn warnings(context: &CommandContext, mut namespaces: Vec<Option<&str>>) -> Warnings {
    let selector = format!("source={}", context.registry.name.as_str());

    if !namespaces.contains(&None) && !namespaces.contains(&Some("default")) {
        namespaces.push(Some("default"));
    }
    let mut found = Warnings::new();
    for namespace in namespaces {
        let events = operator_core::resource::ResourceId::new("", "v1", "events");
        let mut pages =
            Pages::new(events.collection_path(namespace), Selection::by_fields(selector.clone()));
        let warn = |failure: &Failure| progress(format!("going on without events: {failure}"));
        while let Ok(Some(body)) = pages.fetch(&context.api).await.inspect_err(warn) {
            let Ok(items) = pages.read(&body) else { break };
            for item in items {
                let Ok(event) = serde_json::from_slice::<Value>(&item.compact("", "")) else {
                    continue;
                };
                if event["type"] != "Warning" && event["reason"] != RECOVERED {
                    continue;
                }
                let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
                found.entry(text(&event["involvedObject"]["uid"])).or_default().push(Warning {
                    time: text(&event["lastTimestamp"]),
                    version: item.meta("resourceVersion").parse().ok(),
                    reason: text(&event["reason"]),
                    message: text(&event["message"]),
                });
            }
        }
    }
    for said in found.values_mut() {
        said.sort_by(|one, other| (&one.time, one.version).cmp(&(&other.time, other.version)));
    }
    found
}
