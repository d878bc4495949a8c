//! Starts the operator that `plan` runs in memory.
//!
//! This does what `manager` does for a real run, with three differences. No task is started, so
//! nothing is watched and each resource is listed once. No Lease is taken, so the deployed replicas
//! are not disturbed. And a handler is called only if it has the option `plannable`, by which its
//! author says that it has no effect outside the cluster.

use std::{any::TypeId, sync::Arc};

use operator_core::client::{DryRun, Lister};

use super::findings::{Findings, Subject};
use crate::{
    Error,
    cluster::{Cluster, View},
    commands::admin::{CommandContext, cannot, progress},
    handler::{Env, States, invoke},
    health::Health,
    ownership::HeldLease,
    registry::{Function, Registry, registration::Attribute},
    watch::list_once,
    worker::LONGEST_CALL,
};

/// Builds an operator that is responsible for every object. Its stores, which hold the listed
/// objects, are empty until [`list_resources`] has run.
pub(super) fn assemble(context: CommandContext, states: States) -> (Env, Arc<Registry>) {
    let CommandContext { mut config, registry, api, .. } = context;
    config.election = None;

    // A handler's `rate` and `concurrency` protect systems outside the cluster. A plan does not
    // touch those systems, so it need not wait.
    let mut resources = registry.resources();
    for resource in &mut resources {
        for limiter in &mut resource.limiters {
            *limiter = None;
        }
    }
    // An index is filled by the user's code, so an index is built only if a handler that the plan
    // may call reads that index.
    let mut indexes = registry.indexes();
    indexes.retain(|index, _| is_read_by_plannable_handler(&registry, *index));

    let name = registry.name.clone();
    let metrics = Arc::default();
    let cluster = Cluster::new(name, config, api, metrics, resources, indexes, Health::new());
    // An object is handled only while the Lease of its *shard*, or share of the objects, is held.
    // With no election there is one shard with every object. Its Lease exists only in memory.
    let only_shard = 0;
    let no_deadline = None;
    cluster.ownership.begin(&[HeldLease::new(&cluster.stopping, only_shard, no_deadline)]);
    (Env { cluster: Arc::new(cluster), states, on_call: None }, Arc::new(registry))
}

fn is_read_by_plannable_handler(registry: &Registry, index: TypeId) -> bool {
    registry.functions().any(|function| {
        let read = &function.registration.needs.indexes;
        function.is_plannable() && read.iter().any(|(id, _)| *id == index)
    })
}

/// Calls each `on::startup` handler that is `plannable`. The other startup handlers, and every
/// `on::source`, are reported as not predicted.
pub(super) async fn call_handlers(env: &Env, registry: &Registry, findings: &mut Findings) {
    for function in registry.process_handlers(Attribute::Startup) {
        // A startup handler may list Secrets and pass their values on in a `State`.
        // `Lister::Handler` makes those values count as read, so that the plan hides them.
        DryRun::listing_as(Lister::Handler, call_once(env, function, findings)).await;
    }
    for source in registry.process_handlers(Attribute::Source) {
        let message = format!("{} is a source", source.handler.key);
        findings.cannot_predict(&Subject::whole_plan(), message);
    }
}

/// Calls one startup handler if the plan may, and stores the `State` that the handler returns.
/// Unlike a real run, a plan does not retry a startup handler that fails.
async fn call_once(env: &Env, function: &Function, findings: &mut Findings) {
    let key = &function.handler.key;
    if !function.is_plannable() || !has_needed_states(env, function) {
        let message = format!("{key} is not `plannable`, or needs the state of one that is not");
        findings.cannot_predict(&Subject::whole_plan(), message);
        return;
    }
    let mut call = function.call_in(env, None);
    call.run.time_limit.get_or_insert(LONGEST_CALL);
    match invoke(&function.registration.call, &call.into()).await {
        Ok(returned) => {
            if let Some(state) = returned.value {
                env.states.insert(state.into());
            }
        }
        Err(fault) => {
            findings.problem(&Subject::whole_plan(), format!("{key} fails: {}", fault.message));
        }
    }
}

/// Whether each `State<T>` that the function takes is present. A state is missing if the startup
/// handler that returns it was not called, or has failed.
fn has_needed_states(env: &Env, function: &Function) -> bool {
    let needed = &function.registration.needs.states;
    needed.iter().all(|(id, _)| env.states.types().any(|present| present == *id))
}

/// Fills the stores, with one list of each resource.
pub(super) async fn list_resources(env: &Env, registry: &Arc<Registry>) -> Result<(), Error> {
    // The namespaces come first, since they decide where the other resources are listed.
    let (namespaces, others): (Vec<_>, Vec<_>) =
        env.cluster.resources.iter().partition(|resource| resource.view == View::Scope);
    for resource in namespaces.into_iter().chain(others) {
        progress(format!("listing {}", resource.label));
        let listed = list_once(env, registry, resource).await;
        listed.map_err(cannot(format!("list {}", resource.id)))?;
    }
    Ok(())
}
