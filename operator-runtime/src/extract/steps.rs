//! The [`Steps`] extractor: lets a handler resume in the middle.
//!
//! A finished step's result is written into the *record*, the annotation in which the operator
//! stores each handler's progress. [`Steps::run`] returns only after that write, so the next step
//! never begins before the previous step is stored.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result, anyhow};
use operator_core::time::rounded;
use parking_lot::Mutex;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Context, Extract, Needs};
use crate::{
    Permanent,
    handler::{Checkpoint, ObjectExtractor},
};

/// Splits a handler into steps that are each recorded on the object, so that a retry or a restart
/// resumes after the last step that finished.
///
/// If the object is edited meanwhile, an update handler starts again from its first step, and a
/// create handler keeps its finished steps. For a step that must run however the work ends, see the
/// attribute's `finally` option.
///
/// Results are kept in an annotation, so anybody who may edit the object can forge them, as with
/// [`Old`](super::Old).
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::apps::v1::StatefulSet;
/// # use std::time::Duration;
/// # async fn snapshot() -> Result<String> { Ok(String::new()) }
/// # async fn migrate(_from: &str) -> Result<()> { Ok(()) }
/// #[on::update(field = "spec.template")]
/// async fn upgrade(_set: &StatefulSet, steps: Steps) -> Result<()> {
///     let backup = steps.run("snapshot", snapshot()).await?;
///     steps.timeout(Duration::from_secs(600)).run("migrate", migrate(&backup)).await
/// }
/// ```
#[derive(Clone, Default)]
pub struct Steps {
    /// The handler's call, through which a finished step is stored. `None` in a unit test, where
    /// nothing is written.
    context: Option<Context>,
    log: Arc<Mutex<StepLog>>,
    /// The time limit of each step.
    timeout: Option<Duration>,
}

/// What one attempt knows about its steps. The clones of a [`Steps`] share it.
#[derive(Default)]
struct StepLog {
    /// The result of each step that has finished, in this attempt or an earlier one, by id.
    finished: BTreeMap<String, Value>,
    /// The ids of the steps that this attempt has run, or has skipped because they were finished.
    ids_used: BTreeSet<String>,
}

impl Steps {
    /// Runs `step` and records its result; or, if that was done before, returns the recorded result
    /// without polling `step`. The id and the result may take at most 2 KiB as JSON, and must not
    /// be secret.
    pub async fn run<T>(
        &self,
        id: impl Into<String>,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let id = id.into();
        let result = match self.recorded_result(&id)? {
            Some(json) => decode_result(&id, json)?,
            None => {
                let result =
                    self.within_timeout(step).await.with_context(|| format!("step {id:?}"))?;
                let json = serde_json::to_value(&result).map_err(|error| {
                    refusal(&id, &format!("has a result that is not JSON: {error}"))
                })?;
                self.record(&id, json).await?;
                result
            }
        };
        self.log.lock().ids_used.insert(id);
        Ok(result)
    }

    /// The same steps, with a time limit for each step that is run through the returned value.
    #[must_use]
    pub fn timeout(&self, limit: Duration) -> Self {
        Self { timeout: Some(limit), ..self.clone() }
    }

    /// The ids of the finished steps, in alphabetical order.
    pub fn finished(&self) -> Vec<String> {
        self.log.lock().finished.keys().cloned().collect()
    }

    /// For a unit test: the `Steps` that the next attempt would get.
    #[must_use]
    pub fn next_attempt(&self) -> Self {
        Self::resuming(None, self.log.lock().finished.clone())
    }

    /// The `Steps` of a new attempt. `finished` has the results of the earlier attempts' steps.
    fn resuming(context: Option<Context>, finished: BTreeMap<String, Value>) -> Self {
        let log = StepLog { finished, ids_used: BTreeSet::new() };
        Self { context, log: Arc::new(Mutex::new(log)), timeout: None }
    }

    /// The step's result, if the step has finished. Fails if this attempt has used the id before.
    fn recorded_result(&self, id: &str) -> Result<Option<Value>> {
        let log = self.log.lock();
        if log.ids_used.contains(id) {
            return Err(refusal(id, "is run twice; give each step an id of its own"));
        }
        Ok(log.finished.get(id).cloned())
    }

    async fn within_timeout<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(limit) = self.timeout else { return step.await };
        let ended = tokio::time::timeout(limit, step).await;
        ended.unwrap_or_else(|_| Err(anyhow!("timed out after {}", rounded(limit))))
    }

    /// Writes a finished step into the record, and waits until it is stored.
    async fn record(&self, id: &str, result: Value) -> Result<()> {
        if let Some(context) = &self.context {
            if context.secrets().are_in(&format!("{id} {result}")) {
                let why = "would put a secret value in the record; return a name or an id instead";
                return Err(refusal(id, why));
            }
            let step = Checkpoint::Step(id.to_owned(), result.clone());
            context.checkpoint(step).await.with_context(|| format!("cannot record step {id:?}"))?;
        }
        self.log.lock().finished.insert(id.to_owned(), result);
        Ok(())
    }
}

/// Decodes the result that an earlier attempt recorded for the step `id`.
fn decode_result<T: DeserializeOwned>(id: &str, recorded: Value) -> Result<T> {
    // A step that was adopted from a kopf sub-handler may have recorded a value that the Rust step
    // does not return. So a step that returns `()`, or another type of size zero, accepts any
    // recorded result.
    if size_of::<T>() == 0
        && let Ok(unit) = serde_json::from_value(Value::Null)
    {
        return Ok(unit);
    }
    serde_json::from_value(recorded)
        .map_err(|_| refusal(id, "was recorded with a result of another type; give it a new id"))
}

/// The error for a mistake in the handler's use of the step `id`, which no retry can fix.
fn refusal(id: &str, why: &str) -> anyhow::Error {
    Permanent::new(format!("step {id:?} {why}")).into()
}

impl Extract for Steps {
    fn declare(needs: &mut Needs) {
        needs.steps = true;
        needs.bound_to_object.push(ObjectExtractor::Steps);
    }

    fn extract(context: &Context) -> Result<Self> {
        Ok(Self::resuming(Some(context.clone()), context.call.run.steps.clone()))
    }
}
