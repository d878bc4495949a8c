//! Everything that extractors are built from.

use std::sync::Arc;

use anyhow::{Context as _, Result};
use operator_core::{
    diff::Change,
    object::Object,
    plan::{Cause, Run},
    redact::Scrubber,
};
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};

use super::States;
use crate::{
    clock,
    cluster::Watched,
    decode::Erased,
    engine::Engine,
    extract::{Edit, Review, Stop},
    metrics::HandlerLabels,
    ownership::Term,
    registry::Function,
    store::{Memos, OwnWrites, Slot},
};

/// One call of one handler; what [`Extract`](super::Extract) builds from.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Call>);

#[derive(Clone)]
pub(crate) struct Call {
    /// `None` while logging in.
    pub(crate) engine: Option<Arc<Engine>>,
    pub(crate) states: States,
    pub(crate) key: Arc<str>,
    pub(crate) labels: Arc<HandlerLabels>,
    pub(crate) run: Run,
    pub(crate) stop: Stop,
    /// The first parameter.
    pub(crate) decoded: Erased,
    pub(crate) visit: Option<Visit>,
    pub(crate) admission: Option<Arc<Admission>>,
}

/// The part of a call that is about an object.
#[derive(Clone)]
pub(crate) struct Visit {
    pub(crate) slot: Arc<Slot>,
    pub(crate) term: Arc<Term>,
    pub(crate) object: Arc<Object>,
    pub(crate) edit: Edit,
    pub(crate) memos: Option<Memos>,
    pub(crate) own_writes: Option<OwnWrites>,
    /// To the worker that holds the object; a daemon has none.
    pub(crate) errands: Option<mpsc::Sender<Errand>>,
}

/// Something that must be in the stored record before the handler goes on.
pub(crate) enum Checkpoint {
    Step(String, Value),
    Sweep,
}

pub(crate) type Errand = (Checkpoint, oneshot::Sender<Result<()>>);

impl Context {
    /// The object as JSON; `None` for a function that runs for the process.
    pub fn object(&self) -> Option<&Value> {
        self.subject().map(Object::value)
    }

    pub(crate) fn subject(&self) -> Option<&Object> {
        self.0.visit.as_ref().map(|visit| &*visit.object).or(self
            .0
            .admission
            .as_ref()
            .map(|admission| &admission.object))
    }

    /// The handler's key, such as `provision/create`.
    pub fn handler(&self) -> &str {
        &self.0.key
    }

    /// For a call that holds no object: one for the process, an index or a map.
    pub(crate) fn detached(engine: &Arc<Engine>, function: &Function, decoded: Option<Erased>) -> Call {
        Call {
            engine: Some(engine.clone()),
            ..Self::with_stop(engine.states.clone(), function, decoded, Stop::from(engine.stopping.clone()))
        }
    }

    pub(crate) fn bare(states: States, function: &Function, decoded: Option<Erased>) -> Call {
        Self::with_stop(states, function, decoded, Stop::default())
    }

    fn with_stop(states: States, function: &Function, decoded: Option<Erased>, stop: Stop) -> Call {
        Call {
            engine: None,
            states,
            key: function.handler.key.clone(),
            labels: function.labels.clone(),
            run: Run::unplanned(0, Cause::Process, clock::now(), function.handler.retry.timeout),
            stop,
            decoded: decoded.unwrap_or_else(|| Erased::new(Arc::new(()))),
            visit: None,
            admission: None,
        }
    }

    pub(crate) fn engine(&self) -> Result<&Arc<Engine>> {
        self.0.engine.as_ref().context("there is no cluster to talk to before logging in")
    }

    pub(crate) fn visit(&self) -> Result<(&Visit, &Watched)> {
        let visit = self.0.visit.as_ref().context("this extractor needs an object, and the call has none")?;
        Ok((visit, &self.engine()?.blueprint.resources[visit.slot.resource]))
    }

    /// Knows the secret values of the call's object.
    pub(crate) fn scrubber(&self) -> Scrubber {
        if let Some(admission) = &self.0.admission {
            return admission.scrubber.clone();
        }
        self.visit()
            .map(|(visit, watched)| watched.rules.secrecy.values_of(&visit.object))
            .unwrap_or_default()
    }

    pub(crate) async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        const OVER: &str = "the record can be written only while the handler runs, and not from a daemon";
        let (reply, answer) = oneshot::channel();
        self.visit()?.0.errands.as_ref().context(OVER)?.send((checkpoint, reply)).await.ok().context(OVER)?;
        answer.await.context(OVER)?
    }
}

impl From<Call> for Context {
    fn from(call: Call) -> Self {
        Self(Arc::new(call))
    }
}

/// The error for an extractor that was built from another without its `declare`.
pub(crate) fn undeclared(extractor: &str) -> anyhow::Error {
    crate::Permanent::new(format!("`{extractor}` was not declared; call its `declare` from your extractor's"))
        .into()
}

/// The part of a call that is about an admission request.
pub(crate) struct Admission {
    /// The object as it would be; for a deletion, as it is.
    pub(crate) object: Object,
    pub(crate) old: Option<Object>,
    pub(crate) changes: Vec<Change>,
    pub(crate) edit: Edit,
    pub(crate) review: Review,
    pub(crate) scrubber: Scrubber,
}
