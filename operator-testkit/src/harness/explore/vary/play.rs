//! One run of `vary`: applies the subject with each spec in turn, and lets the operator come to rest
//! after each.

use std::{cell::RefCell, collections::BTreeSet, time::Duration};

use anyhow::{Result, bail};
use operator_core::{
    json::patch, name::OperatorName, object::Object, stored::mark::Mark,
    workloads::pacing::PodCounts,
};
use operator_runtime::__private::WaitFor;
use serde_json::{Value, json};

use crate::{
    Error, Harness, Objects,
    harness::explore::{
        fields::is_time,
        outcome::Outcome,
        run::{BRAKE_REASONS, EarlierRuns, Setup},
        write::{ObjectKey, Write},
    },
};

/// How far the clock moves in one round. `Members` gives an unready pod ten minutes to recover.
const ROUND: Duration = Duration::from_secs(11 * 60);
/// A run is at rest once this many rounds in a row have changed nothing.
const QUIET_ROUNDS: usize = 3;
/// Each member of a roll may take two rounds.
const MAX_ROUNDS: usize = 100;
/// No edit takes this many writes to one object.
const MAX_WRITES_TO_ONE: usize = 300;

/// The objects in the test's YAML.
pub(super) struct Subject {
    /// The object whose fields are edited.
    pub(super) object: Value,
    /// The objects that it needs.
    pub(super) others: Vec<Value>,
}

/// How things stand after one spec.
#[derive(Clone, PartialEq)]
pub(super) enum Standing {
    Well,
    /// The API server or a webhook has refused the spec, with this message.
    Refused(String),
    /// A handler waits or fails, or a workload is not ready.
    Trouble(String),
}

/// One run.
#[derive(Clone)]
pub(super) struct Played {
    /// Its `end` has only the objects that the run has created, and no status but the subject's.
    pub(super) outcome: Outcome,
    /// The standing after each spec. A run ends at a spec that is refused.
    pub(super) standings: Vec<Standing>,
}

impl Played {
    pub(super) fn last_standing(&self) -> &Standing {
        self.standings.last().unwrap_or(&Standing::Well)
    }

    /// The outcome without what an edited object need not share with a new object: the children that
    /// are made once or kept, and each child's `replicas`, which stays when a handler drops it.
    pub(super) fn comparable(&self, operator: &OperatorName) -> Outcome {
        let mut outcome = self.outcome.clone();
        let is_lasting = |write: &&Write| {
            let mark = write.state().and_then(|it| Mark::on(&Object::from(it.clone()), operator));
            mark.is_some_and(|mark| mark.ensured || mark.keep)
        };
        let lasting = self.outcome.writes.iter().filter(is_lasting);
        let lasting: BTreeSet<_> = lasting.map(|write| &write.object).collect();
        outcome.end.retain(|object| !lasting.contains(&object.key));
        for object in &mut outcome.end {
            object.fields.remove("spec.replicas");
        }
        outcome
    }

    /// The subject is the last object that the scenario writes.
    pub(super) fn subject(&self) -> Option<&ObjectKey> {
        self.outcome.writes.iter().rfind(|write| !write.is_by_operator()).map(|write| &write.object)
    }

    /// Runs may differ in any time, but not in one that the operator has copied from a spec.
    fn pin_times_from(&mut self, specs: &[Value]) {
        let specs = Value::from(specs).to_string();
        for value in self.outcome.end.iter_mut().flat_map(|object| object.fields.values_mut()) {
            if is_time(value) && specs.contains(&value.to_string()) {
                *value = format!("{} from the spec", value.as_str().unwrap_or_default()).into();
            }
        }
    }

    /// Whether a run has written to an object such as a pod is a matter of the way that it took. And a
    /// child's status counts the revisions on that way.
    fn keep_only_what_it_has_made(&mut self) {
        let subject = self.subject().cloned();
        let Outcome { end, writes, .. } = &mut self.outcome;
        end.retain(|it| writes.iter().any(|write| write.has_created && write.object == it.key));
        for child in end.iter_mut().filter(|it| Some(&it.key) != subject.as_ref()) {
            child.fields.retain(|path, _| !path.starts_with("status."));
        }
    }
}

impl Subject {
    /// Makes one run. With `hides_second`, it is as if the operator were down while the subject has
    /// the second spec. It is paused and restarted instead, since the edit may need its webhooks.
    pub(super) async fn play(
        &self,
        setup: &Setup<'_>,
        earlier: &EarlierRuns<'_>,
        specs: &[Value],
        hides_second: bool,
    ) -> Result<Played, Error> {
        let standings = RefCell::new(Vec::new());
        let scenario = async |harness: &Harness| {
            for other in &self.others {
                harness.collection_of(other).await?.apply(in_namespace(other, harness)?).await?;
            }
            let subjects = harness.collection_of(&self.object).await?;
            let name = self.object["metadata"]["name"].as_str().unwrap_or_default();
            for (step, spec) in specs.iter().enumerate() {
                let is_hidden = hides_second && step == 1;
                let written = if step == 0 {
                    let mut object = self.object.clone();
                    object["spec"] = spec.clone();
                    subjects.apply(in_namespace(&object, harness)?).await
                } else {
                    let change = patch::between(&specs[step - 1], spec).unwrap_or(json!({}));
                    let paused = if is_hidden { json!("true") } else { Value::Null };
                    let metadata = json!({"annotations": {setup.name.paused(): paused}});
                    let patch = json!({"metadata": metadata, "spec": change});
                    subjects.patch(name, in_namespace(&patch, harness)?).await
                };
                if is_hidden {
                    harness.restart().await?;
                }
                let standing = match written {
                    Ok(_) => tokio::select! {
                        standing = come_to_rest(harness, setup) => standing?,
                        object = until_a_loop(harness) => bail!("it writes in a loop to {object}"),
                    },
                    Err(Error::Api(kube::Error::Api(status))) if is_refusal(status.code) => {
                        Standing::Refused(status.message.clone())
                    }
                    Err(error) => return Err(error.into()),
                };
                let is_refused = matches!(standing, Standing::Refused(_));
                standings.borrow_mut().push(standing);
                if is_refused {
                    break;
                }
            }
            require_no_panic_and_no_loop(harness).await
        };
        let outcome = setup.run(&scenario, earlier, None).await?;
        setup.require_own_namespace(&outcome)?;
        let mut played = Played { outcome, standings: standings.into_inner() };
        played.keep_only_what_it_has_made();
        played.pin_times_from(specs);
        Ok(played)
    }
}

/// Returns an object once the operator has written it [`MAX_WRITES_TO_ONE`] times. The wait for the
/// operator would otherwise last until its time is up.
async fn until_a_loop(harness: &Harness) -> ObjectKey {
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        let most = harness.interceptor.as_ref().and_then(|it| it.most_written());
        if let Some((object, MAX_WRITES_TO_ONE..)) = most {
            return object;
        }
    }
}

/// `object` with the run's namespace for each value that is `$(TEST_NAMESPACE)`.
fn in_namespace(object: &Value, harness: &Harness) -> Result<Value> {
    let namespace = json!(harness.namespace()).to_string();
    Ok(serde_json::from_str(&object.to_string().replace(r#""$(TEST_NAMESPACE)""#, &namespace))?)
}

/// The codes with which a schema, a policy or a webhook refuses an object.
fn is_refusal(code: u16) -> bool {
    matches!(code, 400 | 403 | 422)
}

/// Moves the clock on for as long as that helps: through back-offs, and through the time that scripted
/// pods take.
async fn come_to_rest(harness: &Harness, setup: &Setup<'_>) -> Result<Standing> {
    let mut before = None;
    let mut quiet_rounds = 0;
    for _ in 0..MAX_ROUNDS {
        harness.until_idle(WaitFor::DueWorkAndLimits).await?;
        let (unfinished, unready) = (harness.unfinished_calls(), unready_workloads(harness).await?);
        let trouble = unfinished.iter().chain(&unready).next();
        if trouble.is_none() && !setup.builder.scripts_pods() {
            return Ok(Standing::Well);
        }
        let now = Some((harness.workloads().changes(), unfinished.len()));
        quiet_rounds = if now == before { quiet_rounds + 1 } else { 0 };
        if quiet_rounds == QUIET_ROUNDS {
            return Ok(trouble.map_or(Standing::Well, |why| Standing::Trouble(why.clone())));
        }
        before = now;
        harness.advance(ROUND).await?;
    }
    bail!("its workloads keep changing, as in a loop of writes")
}

async fn unready_workloads(harness: &Harness) -> Result<Vec<String>> {
    let mut unready = Vec::new();
    for kind in ["Deployment", "StatefulSet", "DaemonSet"] {
        let path =
            format!("/apis/apps/v1/namespaces/{}/{}s", harness.namespace(), kind.to_lowercase());
        for mut workload in Objects::new(harness.client(), path).list().await? {
            // The items of a list have no kind.
            workload["kind"] = kind.into();
            let workload = Object::from(workload);
            if !workload.is_deleting() && !PodCounts::of(&workload).is_healthy() {
                unready.push(format!("{kind} {} has pods that are not ready", workload.name()));
            }
        }
    }
    Ok(unready)
}

async fn require_no_panic_and_no_loop(harness: &Harness) -> Result<()> {
    for call in harness.calls() {
        if let Some(error) = call.error.filter(|error| error.starts_with("panicked")) {
            bail!("{} {error}", call.handler);
        }
    }
    for event in harness.events().await? {
        if event.reason.is_some_and(|reason| BRAKE_REASONS.contains(&&*reason)) {
            bail!("it writes in a loop: {}", event.message.unwrap_or_default());
        }
    }
    Ok(())
}
