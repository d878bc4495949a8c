//! `rollout`: shows how far the paced restarts have come, and pauses, resumes or releases them.
//!
//! The command writes only the Lease that has the turns. The running replicas watch that Lease, and
//! act on it. `status.rs` finds the workloads and prints them.

mod status;

use std::{collections::BTreeSet, sync::Arc};

use clap::ValueEnum;
use operator_core::{
    stored::lease,
    workloads::pacing::{MOST_TURNS, Request, Turns, WindowState},
};
use serde_json::{Value, json};

use self::status::{Stage, Workload};
use super::{CommandContext, Report, cannot};
use crate::{Error, clock, cluster::Cluster, health::Health};

/// What the command is to do. The doc comments are its help.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum Action {
    /// Show what is done, running and waiting, and why
    Status,
    /// Let no further restart begin
    Pause,
    /// End the pause
    Resume,
    /// Let one object restart now, or stop halting the others
    Release,
}

/// `target` is the command's argument: `KIND/NAME`, `KIND`, or `None` for all handled objects.
pub(crate) async fn run(
    context: CommandContext,
    action: Action,
    target: Option<&str>,
) -> Result<Report, Error> {
    if !context.registry.specs().any(|spec| spec.has_paceable_children()) {
        return Err(Error::setup(
            "this operator paces no restarts: no handler takes `Members`, or `Children` of a \
             Deployment, a StatefulSet or a DaemonSet",
        ));
    }
    let turns = read_turns(&context).await?;
    match (action, target) {
        (Action::Status, _) => status::report(&context, &turns, target).await,
        (Action::Pause | Action::Resume, None) => {
            set_paused(context, action == Action::Pause).await
        }
        (Action::Pause | Action::Resume, Some(_)) => Err(Error::setup(
            "a pause is for all objects, so name none; to hold back one, give it a window",
        )),
        (Action::Release, Some(target)) => release(context, &turns, target).await,
        (Action::Release, None) => {
            Err(Error::setup("name the object to release, like database/orders"))
        }
    }
}

async fn read_turns(context: &CommandContext) -> Result<Turns, Error> {
    let operator = &context.registry.name;
    let path = Turns::lease_path(operator, context.own_namespace());
    let action = format!("read the Lease {}", Turns::lease_name(operator));
    let Some(lease) = context.api.get_optional(&path).await.map_err(cannot(&action))? else {
        check_own_namespace(context).await?;
        return Ok(Turns::default());
    };
    Turns::read(&lease, operator).map_err(|why| Error::Setup(format!("cannot {action}: {why}")))
}

/// With the wrong `--own-namespace`, a pause would be written where no replica looks. The Leases of
/// the election show where the operator runs, if it has an election and the user may list them.
async fn check_own_namespace(context: &CommandContext) -> Result<(), Error> {
    let selector = lease::selector(&context.registry.name);
    let path = format!("{}?labelSelector={selector}", lease::collection_path(None));
    let Ok(list) = context.api.list_as::<Value>(&path).await else { return Ok(()) };
    let leases = list["items"].as_array().into_iter().flatten();
    let namespaces: BTreeSet<_> =
        leases.filter_map(|lease| lease["metadata"]["namespace"].as_str()).collect();
    let own = context.own_namespace();
    // A namespace that was named on purpose may be for an installation that is yet to come.
    if namespaces.is_empty() || namespaces.contains(own) || context.config.own_namespace.is_some() {
        return Ok(());
    }
    Err(Error::Setup(format!(
        "the operator runs in {}, and not in {own}; say so with --own-namespace",
        Vec::from_iter(namespaces).join(" and ")
    )))
}

async fn set_paused(context: CommandContext, is_paused: bool) -> Result<Report, Error> {
    let namespace = context.own_namespace().to_owned();
    change_turns(context, |turns| turns.paused = is_paused).await?;
    let text = if is_paused {
        format!("Paused the rollout of the operator in {namespace}. What has begun is finished.\n")
    } else {
        format!("Resumed the rollout of the operator in {namespace}.\n")
    };
    Ok(Report { text, json: json!({"paused": is_paused}), needs_attention: false })
}

/// Gives each waiting workload of one parent a turn, and takes the turn of one that has halted.
async fn release(context: CommandContext, turns: &Turns, target: &str) -> Result<Report, Error> {
    let resources = context.target_resources(context.handled_resources(), Some(target)).await?;
    let (_, parent) = context.find_one_object(&resources, target).await?;
    let mut workloads = status::workloads(&context, turns, |uid| uid == parent.uid()).await?;
    workloads.retain(|workload| matches!(workload.stage, Stage::Waiting | Stage::Halted));
    let has_room = change_turns(context, |turns| {
        workloads.iter().all(|workload| release_workload(turns, workload))
    });
    if !has_room.await? {
        return Err(Error::Setup(format!(
            "{MOST_TURNS} restarts are under way, which is the most; wait until some have finished"
        )));
    }

    let mut text = String::new();
    for Workload { name, stage, .. } in &workloads {
        text += &match stage {
            Stage::Halted => format!("{name} no longer halts the rollout.\n"),
            _ => format!("{name} has a turn, and restarts now.\n"),
        };
    }
    if workloads.is_empty() {
        text = format!("No restart of {target} is waiting.\n");
    }
    let released: Vec<_> = workloads.iter().map(|workload| &workload.name).collect();
    Ok(Report { text, json: json!({"released": released}), needs_attention: false })
}

/// Returns `false` if the Lease has no room for another turn.
fn release_workload(turns: &mut Turns, workload: &Workload) -> bool {
    if workload.stage == Stage::Halted {
        turns.give_back(&workload.name);
        return true;
    }
    let state = &workload.state;
    turns.force(&Request {
        workload: &workload.name,
        parent: &workload.parent,
        applied: state.applied,
        desired: state.waiting.unwrap_or(state.applied),
        is_urgent: false,
        pods: workload.pods,
        window: &WindowState::Absent,
        now: clock::wall(),
    })
}

/// Changes the Lease in the way that a running operator does.
async fn change_turns<T>(
    CommandContext { config, registry, api, .. }: CommandContext,
    change: impl FnMut(&mut Turns) -> T,
) -> Result<T, Error> {
    let name = registry.name.clone();
    let indexes = Default::default();
    let cluster =
        Cluster::new(name, config, api, Arc::default(), Vec::new(), indexes, Health::new());
    let access = cluster.access_turns().await;
    access.read().await.map_err(cannot("read the Lease of paced restarts"))?;
    access.change(change).await.map_err(Error::Setup)
}
