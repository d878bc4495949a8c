//! `plan`: shows what this release would do to the cluster, and changes nothing.
//!
//! A person runs it before an upgrade, to learn which objects would change and which pods would
//! restart. It works in these steps:
//!
//! 1. It compares the release's CRDs with the installed ones (`crds`), and checks the permissions
//!    and the namespaces.
//! 2. It builds the operator in memory, and lists each resource once (`start_up`).
//! 3. It gives each object one *pass*: the same loop in which a running operator calls the handlers
//!    that are due and writes their results (`passes`). Every write is sent as a server-side dry
//!    run, and `writes` turns the replies into diffs.
//!
//! Only a handler that is declared `plannable` is called, since any other may have effects outside
//! the cluster. Whatever the command cannot know is reported as not predicted, and never as "no
//! change". `findings` collects the results, and `text` prints them.

mod crds;
mod findings;
mod passes;
mod start_up;
mod text;
mod thread;
mod writes;

use std::time::Duration;

use operator_core::{
    client::{DryRun, Lister},
    failure::Failure,
    syntax::selector::Selector,
};
use serde_json::{Value, json};

use self::{
    findings::{Action, Change, Findings, Subject},
    writes::Differ,
};
use super::{CommandContext, doctor, objects::is_one_object, webhook_configuration};
use crate::{Error, cluster::Cluster, handler::States, plan_mode};

/// After the last pass, tasks that handlers have spawned get this long to send their writes.
const WAIT_FOR_LATE_WRITES: Duration = Duration::from_millis(500);

/// The arguments of `plan`.
pub(crate) struct Options<'a> {
    /// `KIND/NAME` or `KIND`; `None` for every handled object.
    pub(crate) target: Option<&'a str>,
    /// A label selector; empty for all objects.
    pub(crate) selector: &'a str,
    /// The text may have terminal colours.
    pub(crate) is_coloured: bool,
    /// Whose permissions to check, if `--as` is given.
    pub(crate) permissions: doctor::Options<'a>,
}

/// The result of `plan`, in both output formats.
pub(crate) struct Plan {
    pub(crate) text: String,
    pub(crate) json: Value,
    pub(crate) verdict: Verdict,
}

/// What a plan amounts to. It sets the exit code.
#[derive(Clone, Copy)]
pub(crate) enum Verdict {
    /// Everything was predicted, and nothing would change.
    NoChange,
    /// Something would change, or is wrong.
    ChangesOrProblems,
    /// No change was found, but something could not be predicted.
    Unpredicted,
}

pub(crate) async fn run(
    context: CommandContext,
    states: States,
    options: Options<'_>,
) -> Result<Plan, Error> {
    // `begin` returns the dry run that all writes of this process go through. Any call after the
    // first changes nothing.
    plan_mode::begin().set_secret_kinds(context.registry.secret_kinds());
    // A plan hides each secret value that a handler may have read. `Lister::Plan` says that the
    // command itself sends the list requests below, and not a handler. A Secret in those lists
    // therefore counts as read only once a handler is given that Secret.
    let collecting = Box::pin(collect_findings(context, states, &options));
    let findings = DryRun::listing_as(Lister::Plan, collecting).await?;

    let verdict = if !findings.changes.is_empty() || !findings.problems.is_empty() {
        Verdict::ChangesOrProblems
    } else if !findings.unpredicted.is_empty() {
        Verdict::Unpredicted
    } else {
        Verdict::NoChange
    };
    Ok(Plan { text: text::render(&findings, &options), json: json!(findings), verdict })
}

/// Carries out the three steps that are listed at the top of this file.
async fn collect_findings(
    context: CommandContext,
    states: States,
    options: &Options<'_>,
) -> Result<Findings, Error> {
    let selector = Selector::for_labels(options.selector).map_err(Error::setup)?;
    context.registry.check_states(&states)?;
    let resources = context.target_resources(context.handled_resources(), options.target).await?;

    let mut findings = Findings::default();
    crds::compare(&context, &mut findings).await?;
    check_installation(&context, options, &mut findings).await?;
    let unread_namespaces = check_namespaces(&context, &mut findings).await;

    // This error is made ahead of its use, because `assemble` takes the context apart.
    let not_found = options.target.map(|target| context.not_found(target));
    let (env, registry) = start_up::assemble(context, states);
    start_up::call_handlers(&env, &registry, &mut findings).await;
    start_up::list_resources(&env, &registry).await?;
    // The user may not be allowed to read Namespaces. A namespace in which objects were listed
    // certainly exists, but an empty namespace may be a typing mistake.
    for (name, failure) in unread_namespaces {
        if !has_objects_in(&env.cluster, &name) {
            let message =
                format!("whether the namespace {name} exists, since it has no objects: {failure}");
            findings.cannot_predict(&Subject::whole_plan(), message);
        }
    }

    let entries = passes::select(&env.cluster, &resources, &selector);
    // Without these two checks, a mistyped name or label would look like "no change".
    if entries.is_empty() {
        if let Some(not_found) = not_found
            && is_one_object(&resources)
        {
            return Err(not_found);
        }
        if !selector.is_empty() {
            let message = format!("no object matches -l {selector}, so none was planned");
            findings.cannot_predict(&Subject::whole_plan(), message);
        }
    }
    passes::run(&env, &registry, entries, &mut findings).await?;

    // A startup handler, or a task that a handler has spawned, writes outside any pass. Such writes
    // belong to no object.
    tokio::time::sleep(WAIT_FOR_LATE_WRITES).await;
    let writes_outside_passes = plan_mode::begin().untraced().await;
    Differ::new(&env.cluster).add_findings(
        writes_outside_passes,
        Vec::new(),
        &Subject::whole_plan(),
        &mut findings,
    );
    Ok(findings)
}

/// Adds the findings that are about no object: missing permissions, webhooks, resources that are
/// not served, and a scope with no namespace.
async fn check_installation(
    context: &CommandContext,
    options: &Options<'_>,
    findings: &mut Findings,
) -> Result<(), Error> {
    let whole_plan = Subject::whole_plan();
    for line in doctor::missing_permissions(context, &options.permissions).await? {
        findings.problem(&whole_plan, line);
    }
    for webhook in &context.registry.webhooks {
        let key = &webhook.handler.key;
        let message =
            format!("{key} is a webhook, and dry runs meet only the one that is deployed");
        findings.cannot_predict(&whole_plan, message);
    }
    for resource in webhook_configuration::left_over(context).await {
        let subject = Subject::named(context.config.name.to_string());
        findings.change(&subject, Change::new(Action::Delete, resource.into()));
    }
    for unserved in context.unserved_among(context.registry.specs().map(|spec| &spec.id)).await? {
        let crd_name = unserved.id.to_string();
        let is_in_release = context.config.crds.iter().any(|crd| crd.id.to_string() == crd_name);
        // If this release has the CRD, the resource will be served once the release is deployed.
        // But any objects that exist today in another version cannot be planned.
        if !is_in_release {
            findings.problem(&whole_plan, format!("the operator cannot watch {unserved}"));
        } else if unserved.other_version.is_some() {
            findings.cannot_predict(&whole_plan, format!("what handlers do with {unserved}"));
        }
    }
    if context.namespaces().await?.len() == Some(0) {
        let message = format!("no namespace matches {}", context.config.namespaces);
        findings.cannot_predict(&whole_plan, message);
    }
    Ok(())
}

/// Adds a problem for each namespace in the flags that does not exist. Otherwise the plan for a
/// mistyped namespace, which has no objects, would look like "no change". Returns the namespaces
/// that could not be read, each with the reason.
async fn check_namespaces(
    context: &CommandContext,
    findings: &mut Findings,
) -> Vec<(String, Failure)> {
    let mut unread = Vec::new();
    for name in &context.config.namespaces.names {
        let is_pattern = name.contains(['*', '?']);
        if is_pattern {
            continue;
        }
        match context.has_namespace(name).await {
            Ok(true) => {}
            Ok(false) => {
                let message = format!("there is no namespace {name}; check -n");
                findings.problem(&Subject::whole_plan(), message);
            }
            Err(failure) => unread.push((name.clone(), failure)),
        }
    }
    unread
}

fn has_objects_in(cluster: &Cluster, namespace: &str) -> bool {
    cluster.resources.iter().any(|resource| !resource.store.entries(Some(namespace)).is_empty())
}
