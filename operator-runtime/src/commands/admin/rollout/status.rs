//! Finds the paced workloads for `rollout`, and prints how far each has come.
//!
//! A workload's annotation says whether a template waits, and the Lease says who has a turn. Only the
//! operator knows a workload's window, so the reason for a wait comes from the parent's condition.

use std::collections::HashMap;

use operator_core::{
    client::Selection,
    json::raw::RawObject,
    object::Object,
    status::conditions,
    stored::mark::Mark,
    time::rounded,
    workloads::{
        members::spec_of,
        pacing::{CONDITION, ParentRef, PodCounts, TemplateState, Turn, Turns, Wait, WorkloadRef},
    },
};
use serde::Serialize;
use serde_json::json;

use crate::{
    Error, clock,
    commands::admin::{
        CommandContext, Report, cannot,
        objects::{is_one_object, kind_and_name},
        table,
    },
};

/// Workloads beyond this limit are counted but not shown.
const MAX_SHOWN: usize = 10_000;

/// How far a workload has come. The table lists them in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub(super) enum Stage {
    /// It has not become ready in its turn.
    Halted,
    /// It restarts in its turn.
    Running,
    /// Its pods are changing with no turn, as after an edit, or some are not ready.
    Unsettled,
    /// Its restart waits.
    Waiting,
    /// Every pod is current and ready.
    Done,
}

/// A workload whose restarts are paced.
pub(super) struct Workload {
    pub(super) name: WorkloadRef,
    pub(super) parent: ParentRef,
    pub(super) state: TemplateState,
    pub(super) pods: PodCounts,
    pub(super) stage: Stage,
}

/// What the table shows of a parent.
struct Parent {
    /// As `rollout release` takes it.
    name: String,
    /// The reason and the message of its condition `RestartPending`.
    pending: Option<(String, String)>,
}

/// A line of the table, and an item of the JSON.
#[derive(Serialize)]
struct Row {
    namespace: String,
    object: String,
    workload: String,
    stage: Stage,
    reason: String,
    message: String,
}

/// The paced workloads of the parents whose UID `has_parent` accepts.
pub(super) async fn workloads(
    context: &CommandContext,
    turns: &Turns,
    has_parent: impl Fn(&str) -> bool,
) -> Result<Vec<Workload>, Error> {
    let operator = &context.registry.name;
    let selection = Selection { labels: operator.parent_label().into(), ..Selection::default() };
    let kinds = context.registry.specs().filter(|spec| spec.has_paceable_children());
    let namespaces = context.namespaces().await?;
    let mut found = Vec::new();
    for resource in context.target_resources(kinds.map(|spec| &spec.id).collect(), None).await? {
        let visit = |raw: &RawObject<'_>| {
            let object = resource.parse(raw);
            if let Some(state) = TemplateState::read(object.meta("annotations"), operator)
                && let Some(Mark { resource: parents, key, uid, .. }) = Mark::on(&object, operator)
                && has_parent(&uid)
            {
                let name = WorkloadRef {
                    resource: resource.id.plural.clone(),
                    namespace: object.namespace().unwrap_or_default().into(),
                    name: object.name().into(),
                };
                let stage = stage_of(&object, &state, turns.of(&name));
                let parent = ParentRef { resource: parents, key, uid };
                found.push(Workload { name, parent, state, pods: PodCounts::of(&object), stage });
            }
        };
        let listed = context.for_each_selected(&resource, namespaces, &selection, visit).await;
        listed.map_err(cannot(format!("list {}", resource.id)))?;
    }
    Ok(found)
}

fn stage_of(workload: &Object, state: &TemplateState, turn: Option<&Turn>) -> Stage {
    let pods = PodCounts::of(workload);
    // The set of `Members` may have its template, and need a turn for its pods.
    let has_outdated_members = spec_of(workload)["updateStrategy"]["type"] == "OnDelete"
        && pods.is_observed
        && pods.updated < pods.existing.min(pods.wanted)
        && !state.asked;
    match turn {
        Some(turn) if turn.halted => Stage::Halted,
        Some(turn) if !turn.urgent_only || state.waiting.is_none() => Stage::Running,
        _ if state.waiting.is_some() || has_outdated_members => Stage::Waiting,
        _ if pods.is_rolled_out() => Stage::Done,
        _ => Stage::Unsettled,
    }
}

/// The objects that `target` names, by UID.
async fn parents(
    context: &CommandContext,
    target: Option<&str>,
) -> Result<HashMap<String, Parent>, Error> {
    let resources = context.target_resources(context.handled_resources(), target).await?;
    let mut parents = HashMap::new();
    for resource in &resources {
        let listed = context.for_each_object(resource, |raw| {
            let object = resource.parse(raw);
            let pending = conditions::find(object.part("status"), CONDITION).and_then(|found| {
                Some((found["reason"].as_str()?.to_owned(), found["message"].as_str()?.to_owned()))
            });
            parents.insert(object.uid().into(), Parent { name: kind_and_name(&object), pending });
        });
        listed.await?;
    }
    match target {
        Some(target) if parents.is_empty() && is_one_object(&resources) => {
            Err(context.not_found(target))
        }
        _ => Ok(parents),
    }
}

pub(super) async fn report(
    context: &CommandContext,
    turns: &Turns,
    target: Option<&str>,
) -> Result<Report, Error> {
    let parents = parents(context, target).await?;
    let mut workloads = workloads(context, turns, |uid| parents.contains_key(uid)).await?;
    workloads.sort_by_key(|workload| workload.stage);
    let count = |stage| workloads.iter().filter(|workload| workload.stage == stage).count();
    let [done, running, waiting, halted, unsettled] =
        [Stage::Done, Stage::Running, Stage::Waiting, Stage::Halted, Stage::Unsettled].map(count);
    let mut rows = Vec::new();
    for workload in workloads.iter().filter(|it| it.stage != Stage::Done).take(MAX_SHOWN) {
        rows.extend(parents.get(&workload.parent.uid).map(|parent| row(workload, parent, turns)));
    }

    let mut text = format!(
        "{done} done, {running} running, {waiting} waiting, {halted} halted, {unsettled} unsettled.\n"
    );
    if turns.paused {
        text += "The rollout is paused; go on with `rollout resume`.\n";
    }
    if let Some(workload) = turns.halted_by() {
        text += &format!("The rollout is halted by {workload}; repair it, or roll back.\n");
    }
    if !rows.is_empty() {
        let header = ["NAMESPACE", "OBJECT", "WORKLOAD", "STAGE", "REASON", "MESSAGE"];
        text += &format!("\n{}", table::render(header, rows.iter().map(cells).collect()));
    }
    let json = json!({
        "paused": turns.paused,
        "done": done,
        "running": running,
        "waiting": waiting,
        "halted": halted,
        "unsettled": unsettled,
        "workloads": rows,
    });
    Ok(Report { text, json, needs_attention: turns.halted_by().is_some() })
}

fn row(workload: &Workload, parent: &Parent, turns: &Turns) -> Row {
    let PodCounts { wanted, updated, available, .. } = workload.pods;
    let mut reason = String::new();
    let mut message = format!("{updated} of {wanted} pods are updated, and {available} ready");
    if workload.stage == Stage::Waiting {
        (reason, message) = why_waiting(workload, parent, turns);
    } else if let Some(turn) = turns.of(&workload.name) {
        let idle = rounded(clock::wall().since(turn.progressed_at));
        message += &format!("; the last progress was {idle} ago");
    }
    let WorkloadRef { resource, namespace, name } = &workload.name;
    Row {
        namespace: namespace.clone(),
        object: parent.name.clone(),
        workload: format!("{}/{name}", resource.trim_end_matches('s')),
        stage: workload.stage,
        reason,
        message,
    }
}

/// A parent whose kind has no conditions says nothing, so then the Lease has to do.
fn why_waiting(workload: &Workload, parent: &Parent, turns: &Turns) -> (String, String) {
    if let Some((reason, message)) = &parent.pending {
        let own_name = format!("{} ", workload.name);
        return (reason.clone(), message.strip_prefix(&own_name).unwrap_or(message).into());
    }
    let wait = match turns.halted_by() {
        _ if turns.paused => Wait::Paused,
        Some(other) => Wait::Halted(other.clone()),
        None => return (String::new(), "waits for its turn or for its window".into()),
    };
    (wait.reason().into(), wait.to_string())
}

fn cells(row: &Row) -> [String; 6] {
    let stage = format!("{:?}", row.stage);
    [&row.namespace, &row.object, &row.workload, &stage, &row.reason, &row.message]
        .map(Clone::clone)
}
