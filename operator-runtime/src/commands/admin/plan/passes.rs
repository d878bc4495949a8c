//! Gives each object its pass for `plan`, and turns the results into findings.
//!
//! A *pass* calls the handlers that are due for one object. It has two results. The [`Prediction`]
//! says which handlers ran and what became of the object itself. The [`Trace`] has the dry runs of
//! the handlers' other writes, such as those to children.
//!
//! Passes run concurrently, but their results are read in the order of the objects' names. So two
//! plans of an unchanged cluster print the same text.

use std::{collections::BTreeSet, pin::pin, sync::Arc};

use futures::{StreamExt, stream};
use operator_core::{
    client::Trace, object::Object, planner::Cause, resource::ResourceId,
    syntax::selector::Selector, time::rounded,
};

use super::{
    findings::{Findings, Subject},
    thread::{ThreadResult, on_own_thread},
    writes::Differ,
};
use crate::{
    Error,
    cluster::Cluster,
    commands::admin::{objects::TargetResource, progress},
    handler::Env,
    plan_mode,
    registry::Registry,
    store::StoreEntry,
    worker::{LONGEST_CALL, Prediction, predict},
};

/// Each running pass has a thread of its own, so this limits those threads too.
const CONCURRENT_PASSES: usize = 32;
/// A line of progress is printed each time that this many more objects have been planned.
const PROGRESS_EVERY: usize = 500;

/// The listed objects that match the command's target and its label selector, sorted by resource
/// and name.
pub(super) fn select(
    cluster: &Cluster,
    targets: &[TargetResource],
    selector: &Selector,
) -> Vec<Arc<StoreEntry>> {
    let mut entries = Vec::new();
    for target in targets {
        let Some(resource) = cluster.resource(&target.id) else { continue };
        for entry in resource.store.entries(None) {
            let has_name = target.object_name.as_ref().is_none_or(|name| name == entry.name());
            if has_name && has_labels(&entry, selector) {
                entries.push(entry);
            }
        }
    }
    entries.sort_by(|one, other| (one.resource, &one.key).cmp(&(other.resource, &other.key)));
    entries
}

fn has_labels(entry: &StoreEntry, selector: &Selector) -> bool {
    if selector.is_empty() {
        return true;
    }
    let Some(stored) = entry.present() else {
        return false;
    };
    let object = Object::shared(&stored.json.text());
    selector.matches(|key| object.label(key))
}

/// Gives each of `entries` its pass, and adds the results to `findings`.
pub(super) async fn run(
    env: &Env,
    registry: &Arc<Registry>,
    entries: Vec<Arc<StoreEntry>>,
    findings: &mut Findings,
) -> Result<(), Error> {
    let total = entries.len();
    let passes = stream::iter(entries).map(async |entry| {
        let pass = traced_pass(env.clone(), registry.clone(), entry.clone());
        (entry, on_own_thread(pass).await)
    });
    let mut passes = pin!(passes.buffered(CONCURRENT_PASSES));
    while let Some((entry, result)) = passes.next().await {
        findings.summary.objects += 1;
        match result? {
            ThreadResult::Finished((Some(prediction), trace)) => {
                let id = &env.cluster.resources[entry.resource].id;
                add_findings(&env.cluster, id, prediction, trace, findings);
            }
            ThreadResult::Finished((None, _)) => {
                let message = "its handlers wait for a resource that is served in another version";
                findings.cannot_predict(&Subject::named(entry.key.to_string()), message.into());
            }
            ThreadResult::Blocked => {
                let message =
                    format!("a handler has blocked its thread for {}", rounded(LONGEST_CALL));
                findings.problem(&Subject::named(entry.key.to_string()), message);
            }
        }
        if findings.summary.objects.is_multiple_of(PROGRESS_EVERY) {
            progress(format!("planned {} of {total} objects", findings.summary.objects));
        }
    }
    Ok(())
}

/// Runs one object's pass, and collects the dry runs that its handlers send. There is no prediction
/// if a resource that the object's handlers read is served only in another version.
async fn traced_pass(
    env: Env,
    registry: Arc<Registry>,
    entry: Arc<StoreEntry>,
) -> (Option<Prediction>, Trace) {
    plan_mode::begin().trace(predict(&env, &registry, &entry)).await
}

/// Adds all that one pass has found. `id` is the resource of the pass's object.
fn add_findings(
    cluster: &Cluster,
    id: &ResourceId,
    prediction: Prediction,
    trace: Trace,
    findings: &mut Findings,
) {
    let Prediction { live, last, runs, problems, unpredicted, is_status_unknown } = prediction;
    let subject = Subject::of_object(&live);
    let added_before = findings.added;
    // The trace is added first, because the differ learns from the trace which values are secret.
    // The differ then hides those values in the diff and in the messages below.
    let mut differ = Differ::new(cluster);
    differ.add_findings(trace, problems, &subject, findings);

    // A handler that ran twice for the same cause counts once for this object.
    let runs: BTreeSet<_> =
        runs.into_iter().map(|(handler, cause)| (handler, cause_name(cause))).collect();
    for (handler, cause) in runs {
        findings.handler_runs(&handler, cause);
    }

    // `live` is the object as it is in the cluster, and `last` is the object as the pass would
    // leave it.
    let mut predicted = last.value().clone();
    if is_status_unknown {
        // The status also depends on something that was not predicted, such as a handler that was
        // not called. A diff of the status would mislead, so the status is shown as unchanged.
        predicted["status"] = live.value()["status"].clone();
    }
    if let Some(change) = differ.update(id, live.value().clone(), predicted) {
        findings.change(&subject, change);
    }
    for message in &unpredicted {
        findings.cannot_predict(&subject, differ.scrub(message));
    }
    // A create handler may change nothing that a diff shows. The real run would still call that
    // handler and record it, so the plan must not say that nothing happens.
    if findings.added == added_before
        && let Some(change) = differ.bookkeeping(id, live.value(), last.value())
    {
        findings.change(&subject, change);
    }
}

/// The word for why a handler would run, as in "3 objects on start-up".
fn cause_name(cause: Cause) -> String {
    match cause {
        // These handlers run for every object when the new release starts, whether or not the
        // object has changed.
        Cause::Reconcile | Cause::Resume | Cause::Daemon | Cause::Event(_) => "start-up".into(),
        Cause::Timer => "tick".into(),
        cause => format!("{cause:?}").to_lowercase(),
    }
}
