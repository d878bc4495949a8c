//! `plan`: what this release would do to the cluster. It lists once, and gives each object one pass
//! of the engine, with every write a dry run.

mod crds;
mod findings;
mod text;
mod thread;
mod writes;

use std::{pin::pin, sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use operator_core::{
    client::{DryRun, Lister, Trace},
    object::Object,
    planner::Cause,
    resource::ResourceId,
    syntax::selector::Selector,
    time::rounded,
};
use serde_json::{Value, json};

use self::{
    findings::{About, Findings},
    writes::Differ,
};
use super::{CommandContext, cannot, doctor, objects::label, progress};
use crate::{
    Error,
    cluster::{Cluster, View},
    handler::{Env, States, invoke},
    health::Health,
    ownership::HeldLease,
    plan_mode,
    registry::{Registry, registration::Attribute},
    store::StoreEntry,
    watch::list_once,
    worker::{LONGEST_CALL, Prediction, predict},
};

const AT_ONCE: usize = 32;
const PROGRESS_EVERY: usize = 500;
/// How long tasks that handlers have spawned get to send their writes.
const LATE_WRITES: Duration = Duration::from_millis(500);

pub(crate) struct Options<'a> {
    pub(crate) target: Option<&'a str>,
    pub(crate) selector: &'a str,
    pub(crate) is_coloured: bool,
    pub(crate) permissions: doctor::Options<'a>,
}

pub(crate) struct Plan {
    pub(crate) text: String,
    pub(crate) json: Value,
    /// Something would change, or is wrong.
    pub(crate) has_findings: bool,
    pub(crate) has_unpredicted: bool,
}

fn about(object: &Object) -> About<'_> {
    let label = object
        .namespace()
        .iter()
        .fold(label(object), |label, namespace| format!("{label} in {namespace}"));
    About { label, own: vec![object.uid(), object.name(), object.namespace().unwrap_or_default()] }
}

pub(crate) async fn run(
    context: CommandContext,
    states: States,
    options: Options<'_>,
) -> Result<Plan, Error> {
    plan_mode::begin().set_secret_kinds(context.registry.secret_kinds());
    DryRun::listing_as(Lister::Plan, Box::pin(make(context, states, options))).await
}

async fn make(
    context: CommandContext,
    states: States,
    options: Options<'_>,
) -> Result<Plan, Error> {
    let (dry_run, mut findings, whole) =
        (plan_mode::begin(), Findings::default(), About::default());
    let selector = Selector::for_labels(options.selector).map_err(Error::setup)?;
    context.registry.check_states(&states)?;
    let scopes = context.scopes(context.handled(), options.target).await?;
    crds::compare(&context, &mut findings).await?;
    for lack in doctor::lacking(&context, &options.permissions).await? {
        findings.problem(&whole, lack);
    }
    for webhook in &context.registry.webhooks {
        let message = format!(
            "{} is a webhook, and dry runs meet only the one that is deployed",
            webhook.handler.key
        );
        findings.cannot_predict(&whole, message);
    }
    for name in context.config.namespaces.names.iter().filter(|name| !name.contains(['*', '?'])) {
        // Not everybody who may plan may read namespaces.
        if let Ok(None) =
            context.api.get_optional(&ResourceId::namespaces().object_path(None, name)).await
        {
            findings.problem(&whole, format!("there is no namespace {name}; check -n"));
        }
    }
    let missing = options.target.map(|target| context.missing(target));
    let (env, registry) = assemble(context, states);
    DryRun::listing_as(Lister::Handler, start_up(&env, &registry, &mut findings)).await;
    let cluster = &*env.cluster;
    let (scope, others): (Vec<_>, Vec<_>) =
        cluster.resources.iter().partition(|resource| resource.view == View::Scope);
    for resource in scope.into_iter().chain(others) {
        progress(format!("listing {}", resource.label));
        list_once(&env, &registry, resource)
            .await
            .map_err(cannot(format!("list {}", resource.id)))?;
    }

    let mut entries = Vec::new();
    for scope in &scopes {
        let all = cluster
            .resource(&scope.id)
            .into_iter()
            .flat_map(|resource| resource.store.entries(None));
        let is_named =
            |entry: &Arc<StoreEntry>| scope.name.as_ref().is_none_or(|name| name == entry.name());
        entries.extend(all.filter(is_named).filter(|entry| is_selected(entry, &selector)));
    }
    if let Some(error) =
        missing.filter(|_| entries.is_empty() && scopes.iter().any(|scope| scope.name.is_some()))
    {
        return Err(error);
    }
    if entries.is_empty() && !selector.is_empty() {
        findings.cannot_predict(
            &whole,
            format!("no object matches -l {selector}, so none was planned"),
        );
    }
    entries.sort_by(|one, other| (one.resource, &one.key).cmp(&(other.resource, &other.key)));
    let total = entries.len();
    let passes = stream::iter(entries).map(async |entry| {
        let (env, registry, own) = (env.clone(), registry.clone(), entry.clone());
        (
            thread::on_own_thread(
                async move { dry_run.trace(predict(&env, &registry, &own)).await },
            )
            .await,
            entry,
        )
    });
    // In order, so that two plans of one cluster name the same examples.
    let mut passes = pin!(passes.buffered(AT_ONCE));
    while let Some((pass, entry)) = passes.next().await {
        findings.summary.objects += 1;
        let about = About { label: entry.key.to_string(), own: Vec::new() };
        match pass? {
            Some((Some(prediction), trace)) => note(
                cluster,
                &cluster.resources[entry.resource].id,
                prediction,
                trace,
                &mut findings,
            ),
            Some(_) => findings.cannot_predict(
                &about,
                "its handlers wait for a resource that is served in another version".into(),
            ),
            None => findings.problem(
                &about,
                format!("a handler has blocked its thread for {}", rounded(LONGEST_CALL)),
            ),
        }
        if findings.summary.objects % PROGRESS_EVERY == 0 {
            progress(format!("planned {} of {total} objects", findings.summary.objects));
        }
    }
    tokio::time::sleep(LATE_WRITES).await;
    Differ::new(cluster).note(dry_run.untraced().await, &whole, &mut findings);
    Ok(Plan {
        text: text::render(&findings, options.is_coloured),
        has_findings: !findings.changes.is_empty() || !findings.problems.is_empty(),
        has_unpredicted: !findings.unpredicted.is_empty(),
        json: json!(findings),
    })
}

/// An operator that holds every object without a Lease. No task of it is started.
fn assemble(context: CommandContext, states: States) -> (Env, Arc<Registry>) {
    let CommandContext { mut config, registry, api, .. } = context;
    config.election = None;
    let (mut resources, mut indexes) = (registry.resources(), registry.indexes());
    // Limits protect what is outside the cluster, which a plan does not touch.
    resources
        .iter_mut()
        .flat_map(|resource| &mut resource.limiters)
        .for_each(|limiter| *limiter = None);
    let plannable = || registry.functions().filter(|function| function.is_plannable());
    indexes.retain(|id, _| {
        plannable().any(|it| it.registration.needs.indexes.iter().any(|(read, _)| read == id))
    });
    let cluster = Cluster::new(
        registry.name.clone(),
        config,
        api,
        Arc::default(),
        resources,
        indexes,
        Health::new(),
    );
    cluster.ownership.begin(&[HeldLease::new(&cluster.stopping, 0, None)]);
    (Env { cluster: Arc::new(cluster), states, on_call: None }, Arc::new(registry))
}

/// Calls each start-up handler that is `plannable` once.
async fn start_up(env: &Env, registry: &Registry, findings: &mut Findings) {
    let whole = About::default();
    for function in registry.process_handlers(Attribute::Startup) {
        let (key, states) = (&function.handler.key, &function.registration.needs.states);
        if !function.is_plannable()
            || states.iter().any(|(id, _)| env.states.types().all(|known| known != *id))
        {
            findings.cannot_predict(
                &whole,
                format!("{key} is not `plannable`, or needs the state of one that is not"),
            );
            continue;
        }
        let mut call = function.call_in(env, None);
        call.run.time_limit.get_or_insert(LONGEST_CALL);
        match invoke(&function.registration.call, &call.into()).await {
            Ok(returned) => {
                returned.value.into_iter().for_each(|state| env.states.insert(state.into()))
            }
            Err(fault) => findings.problem(&whole, format!("{key} fails: {}", fault.message)),
        }
    }
    for source in registry.process_handlers(Attribute::Source) {
        findings.cannot_predict(&whole, format!("{} is a source", source.handler.key));
    }
}

fn is_selected(entry: &StoreEntry, selector: &Selector) -> bool {
    let matches = |object: Object| selector.matches(|key| object.label(key));
    selector.is_empty()
        || entry.present().is_some_and(|stored| matches(Object::shared(&stored.json.text())))
}

fn note(
    cluster: &Cluster,
    id: &ResourceId,
    prediction: Prediction,
    trace: Trace,
    findings: &mut Findings,
) {
    let Prediction { live, last, mut runs, problems, mut unpredicted, is_status_unknown } =
        prediction;
    let about = about(&live);
    let mut differ = Differ::new(cluster);
    differ.note(trace, &about, findings);
    runs.sort_by(|one, other| one.0.cmp(&other.0));
    runs.dedup();
    for (handler, cause) in runs {
        let why = match cause {
            Cause::Reconcile | Cause::Resume | Cause::Daemon | Cause::Event(_) => "start-up".into(),
            Cause::Timer => "tick".into(),
            cause => format!("{cause:?}").to_lowercase(),
        };
        *findings.handlers.entry(handler.to_string()).or_default().entry(why).or_default() += 1;
    }
    let mut after = last.value().clone();
    if is_status_unknown {
        after["status"] = live.value()["status"].clone();
    }
    if let Some(change) = differ.update(id, live.value().clone(), after) {
        findings.change(&about, change);
    }
    problems.iter().for_each(|problem| findings.problem(&about, differ.scrubber.scrub(problem)));
    unpredicted.dedup();
    unpredicted
        .iter()
        .for_each(|what| findings.cannot_predict(&about, differ.scrubber.scrub(what)));
}
