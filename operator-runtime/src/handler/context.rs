//! Everything that extractors are built from.

use std::sync::{Arc, OnceLock};

use anyhow::{Context as _, Result, bail};
use operator_core::{
    object::Object,
    planner::{Fault, Run},
    redact::{Scrubber, Secrecy},
    status::Patch,
    stored::record::ChildRecord,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{Admission, PatchSink, Readable, Secrets, States};
use crate::{
    cluster::{Cluster, Resource},
    decode::Erased,
    metrics::HandlerLabels,
    ownership::HeldLease,
    store::{Dependencies, INBOX_LIMIT, Memos, NewChildren, OwnWrites, Priority, StoreEntry},
};

/// Called after each handler call, with its fault if it had one.
pub(crate) type CallHook = Arc<dyn Fn(&Context, Option<&Fault>) + Send + Sync>;

/// What a running operator gives to every handler call.
#[derive(Clone)]
pub(crate) struct Env {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) states: States,
    pub(crate) on_call: Option<CallHook>,
}

/// One call of one handler; what [`Extract`](super::Extract) builds from.
#[derive(Clone)]
pub struct Context(pub(crate) Arc<Call>);

#[derive(Clone)]
pub(crate) struct Call {
    /// `None` while logging in.
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) states: States,
    pub(crate) on_call: Option<CallHook>,
    pub(crate) key: Arc<str>,
    pub(crate) labels: Arc<HandlerLabels>,
    pub(crate) run: Run,
    pub(crate) stop: CancellationToken,
    /// The first parameter.
    pub(crate) decoded: Erased,
    pub(crate) scope: Option<ObjectScope>,
    pub(crate) admission: Option<Arc<Admission>>,
    pub(crate) readable: Arc<Readable>,
    /// Made at its first use, since most calls meet no secret and have no text to scrub.
    pub(crate) secrets: OnceLock<Arc<Secrets>>,
    /// Bad input to a method that returns no `Result`, such as a name with a `/` for
    /// `Children::get`. The attempt fails with this message, whatever the handler returns.
    pub(crate) misuse: OnceLock<String>,
}

impl Call {
    /// A call for an object must have its `scope` by now.
    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        match &self.admission {
            Some(admission) => &admission.secrets,
            None => self.secrets.get_or_init(|| Arc::new(Secrets::of(self))),
        }
    }

    /// Takes what the handler has put into its `Edit`, with the messages of conditions scrubbed.
    pub(crate) fn take_edits(&self) -> Vec<Patch> {
        let Some(scope) = &self.scope else { return Vec::new() };
        let mut edits = scope.edit.take();
        for message in edits.iter_mut().filter_map(Patch::condition_message) {
            *message = self.secrets().scrub(message);
        }
        edits
    }
}

/// The part of a call that is about an object.
#[derive(Clone)]
pub(crate) struct ObjectScope {
    pub(crate) entry: Arc<StoreEntry>,
    pub(crate) lease: Arc<HeldLease>,
    pub(crate) object: Arc<Object>,
    pub(crate) edit: Arc<PatchSink>,
    pub(crate) memos: Option<Memos>,
    pub(crate) own_writes: Option<OwnWrites>,
    /// The worker keeps it up to date.
    pub(crate) child_record: Option<Arc<Mutex<ChildRecord>>>,
    /// The channel for checkpoint requests to the object's worker; `None` for a daemon.
    pub(crate) checkpoints: Option<mpsc::Sender<CheckpointRequest>>,
    /// The secret values of earlier calls; `None` if the handler cannot carry a value over.
    pub(crate) earlier_secrets: Option<Arc<Mutex<Scrubber>>>,
    pub(crate) dependencies: Option<RunDependencies>,
}

/// What a handler reads through `Refs`.
#[derive(Clone)]
pub(crate) struct RunDependencies {
    pub(crate) current: Dependencies,
    /// Those of its last run are held until this one ends, so that what it reads again is still in
    /// memory.
    pub(crate) _previous: Option<Dependencies>,
}

/// Something that must be in the stored record before the handler goes on.
pub(crate) enum Checkpoint {
    Step(String, Value),
    Children(NewChildren),
}

pub(crate) type CheckpointRequest = (Checkpoint, oneshot::Sender<Result<()>>);

impl Context {
    /// The object as JSON; `None` for a function that runs for the process.
    pub fn object(&self) -> Option<&Value> {
        self.subject().map(Object::value)
    }

    pub(crate) fn subject(&self) -> Option<&Object> {
        let reviewed = self.0.admission.as_ref().map(|admission| &admission.object);
        self.0.scope.as_ref().map(|scope| &*scope.object).or(reviewed)
    }

    /// The handler's key, such as `provision/create`.
    pub fn handler(&self) -> &str {
        &self.0.key
    }

    pub(crate) fn cluster(&self) -> Result<&Arc<Cluster>> {
        self.0.cluster.as_ref().context("there is no cluster to talk to before logging in")
    }

    pub(crate) fn scope(&self) -> Result<(&ObjectScope, &Resource)> {
        let scope = self
            .0
            .scope
            .as_ref()
            .context("this extractor needs an object, and the call has none")?;
        Ok((scope, &self.cluster()?.resources[scope.entry.resource]))
    }

    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        self.0.secrets()
    }

    /// Notes an object that the handler is handed, or hands over, if its kind has secret fields.
    pub(crate) fn note_secrets(&self, secrecy: &Secrecy, json: &[u8]) {
        if !secrecy.is_empty() {
            self.secrets().note(secrecy, json);
        }
    }

    pub(crate) async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        const OVER: &str = "the record can be written only while the handler runs";
        let (scope, (reply, answer)) = (self.scope()?.0, oneshot::channel());
        match (scope.checkpoints.as_ref().filter(|worker| !worker.is_closed()), checkpoint) {
            (Some(worker), checkpoint) => {
                worker.send((checkpoint, reply)).await.ok().context(OVER)?
            }
            (None, Checkpoint::Step(..)) if scope.checkpoints.is_some() => bail!(OVER),
            // A daemon has no worker, nor has a task that outlives its handler, so they queue the
            // object for one.
            (None, Checkpoint::Children(children)) => {
                let queued = scope.entry.with_tracked(scope.object.uid(), |tracked| {
                    tracked.signal();
                    let requests = &mut tracked.inbox().checkpoints;
                    (requests.len() < INBOX_LIMIT).then(|| requests.push((children, reply)))
                });
                queued
                    .context("the object is gone")?
                    .context("too many children wait for the record")?;
                self.cluster()?.queue.wake(&scope.entry, Priority::Live);
            }
            (None, Checkpoint::Step(..)) => bail!("a daemon cannot record a step"),
        }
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
    crate::Permanent::new(format!(
        "`{extractor}` was not declared; call its `declare` from your extractor's"
    ))
    .into()
}
