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
/// resumes after the last one that finished.
///
/// An edit clears an update's finished steps and keeps a create's. For a closing step, see the
/// attribute's `finally` option.
///
/// Results are kept in the record, so they are [no safer than the object](super::Old).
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
    context: Option<Context>,
    log: Arc<Mutex<StepLog>>,
    timeout: Option<Duration>,
}

#[derive(Default)]
struct StepLog {
    finished: BTreeMap<String, Value>,
    /// The ids of the steps that this attempt has run or skipped as finished.
    passed: BTreeSet<String>,
}

impl Steps {
    /// Runs `step` and records its result; or, if that was done before, returns the recorded result
    /// without polling `step`. The id and the result may take 2 KiB as JSON, and must not be
    /// secret.
    pub async fn run<T>(
        &self,
        id: impl Into<String>,
        step: impl Future<Output = Result<T>>,
    ) -> Result<T>
    where
        T: Serialize + DeserializeOwned,
    {
        let id = id.into();
        let refuse = |why: &str| anyhow!(Permanent::new(format!("step {id:?} {why}")));
        let recorded = {
            let log = self.log.lock();
            if log.passed.contains(&id) {
                return Err(refuse("is run twice; give each step an id of its own"));
            }
            log.finished.get(&id).cloned()
        };
        let result = if let Some(json) = recorded {
            // A step adopted from a kopf sub-handler may have recorded a value, so let `()` accept
            // any result.
            serde_json::from_value(if size_of::<T>() == 0 { Value::Null } else { json.clone() })
                .or_else(|_| serde_json::from_value(json))
                .map_err(|_| {
                    refuse("was recorded with a result of another type; give it a new id")
                })?
        } else {
            let result = self.limited(step).await.with_context(|| format!("step {id:?}"))?;
            let json = serde_json::to_value(&result)
                .map_err(|error| refuse(&format!("has a result that is not JSON: {error}")))?;
            if let Some(context) = &self.context {
                let text = format!("{id} {json}");
                let unrecordable =
                    |why: &str| refuse(&format!("{why}; return a name or an id instead"));

                if context.secrets().are_in(&text) {
                    return Err(unrecordable("would put a secret value in the record"));
                }
                let step = Checkpoint::Step(id.clone(), json.clone());
                context
                    .checkpoint(step)
                    .await
                    .with_context(|| format!("cannot record step {id:?}"))?;
            }
            self.log.lock().finished.insert(id.clone(), json);
            result
        };
        self.log.lock().passed.insert(id);
        Ok(result)
    }

    /// The same steps, with a time limit for each one that is run through the returned value.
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

    fn resuming(context: Option<Context>, finished: BTreeMap<String, Value>) -> Self {
        let log = StepLog { finished, passed: BTreeSet::new() };
        Self { context, log: Arc::new(Mutex::new(log)), timeout: None }
    }

    async fn limited<T>(&self, step: impl Future<Output = Result<T>>) -> Result<T> {
        let Some(limit) = self.timeout else { return step.await };
        let ended = tokio::time::timeout(limit, step).await;
        ended.unwrap_or_else(|_| Err(anyhow!("timed out after {}", rounded(limit))))
    }
}

impl Extract for Steps {
    fn declare(needs: &mut Needs) {
        needs.steps = true;
        needs.bound_to_object.push(ObjectExtractor::Steps);
    }

    fn extract(context: &Context) -> Result<Self> {
        Ok(Self::resuming(Some(context.clone()), context.0.run.steps.clone()))
    }
}
