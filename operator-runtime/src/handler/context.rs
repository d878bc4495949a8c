//! Everything that the *extractors* of one handler call are built from. An extractor is a handler's
//! parameter after the object, such as `Events` or `Children<Secret>`.
//!
//! A call is about a stored object ([`ObjectScope`]), about an admission request ([`Admission`]),
//! or about no object, as an `on::startup` handler is. An extractor may outlive its call, for
//! example in a task that the handler has spawned, so a [`Context`] owns all that it refers to.

use std::sync::{Arc, OnceLock, Weak};

use anyhow::{Context as _, Result, bail, ensure};
use futures::future::BoxFuture;
use operator_core::{
    object::Object,
    planner::{Cause, Changes, Fault, Run},
    redact::{Scrubber, Secrecy},
    status::{Patch, StatusPatch},
    stored::child_record::ChildRecordChange,
};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::{Admission, Omissions, PatchSink, Readable, Secrets, States};
use crate::{
    cluster::{Cluster, Resource},
    decode::Erased,
    metrics::HandlerLabels,
    ownership::HeldLease,
    store::{
        DaemonCheckpoint, DaemonRequest, Dependencies, INBOX_LIMIT, Memos, OwnWrites, ParentState,
        Priority, StoreEntry,
    },
};

/// Lets the testkit observe each call that has ended, with its error, panic or timeout if it had
/// one.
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
pub struct Context {
    pub(crate) call: Arc<Call>,
}

/// The contents of a [`Context`], which can still be changed before the call begins.
#[derive(Clone)]
pub(crate) struct Call {
    /// The running operator's client and stores. `None` for `on::login`, which runs before there is
    /// a client.
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) states: States,
    pub(crate) on_call: Option<CallHook>,
    /// The handler's key, such as `provision/create`.
    pub(crate) key: Arc<str>,
    /// The labels of the handler's metrics.
    pub(crate) labels: Arc<HandlerLabels>,
    /// What is known about this attempt: why the handler runs, its time limit, its finished steps.
    pub(crate) run: Run,
    /// The token behind the `Stop` extractor.
    pub(crate) stop: CancellationToken,
    /// The handler's first parameter: the object, decoded as the handler's type.
    pub(crate) decoded: Erased,
    /// The stored object that the call is about, if it is about a stored object.
    pub(crate) scope: Option<ObjectScope>,
    /// The admission request that the call is about, if the handler is a webhook.
    pub(crate) admission: Option<Arc<Admission>>,
    /// The kinds that the handler can read, and which of their fields are secret.
    pub(crate) readable: Arc<Readable>,
    /// The secret values that the handler may have seen. This is made on first use, since most
    /// calls meet no secret and have no text to scrub.
    pub(crate) secrets: OnceLock<Arc<Secrets>>,
    /// The message about a *misuse*: bad input to a method that returns no `Result`, such as a name
    /// with a `/` for `Children::get`. The attempt fails with this message, whatever the handler
    /// returns.
    pub(crate) misuse: OnceLock<String>,
}

impl Call {
    /// The secret values that the handler may have seen. The first use reads `scope`, so `scope`
    /// must be set before then.
    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        match &self.admission {
            Some(admission) => &admission.secrets,
            None => self.secrets.get_or_init(|| Arc::new(self.new_secrets())),
        }
    }

    fn new_secrets(&self) -> Secrets {
        let Some(scope) = &self.scope else { return Secrets::default() };
        let Some(cluster) = &self.cluster else { return Secrets::default() };
        let earlier = scope.earlier_secrets.clone();
        Secrets::of_stored_object(cluster, &scope.entry, &scope.object, earlier)
    }

    /// Pairs `patches` with the names of the status members in them that hold a secret value.
    ///
    /// If the server does not store a handler's result in the status, the result may be saved in
    /// the record, the operator's annotation on the object. The members that are named here are
    /// kept out of the record.
    pub(crate) fn changes(&self, patches: Vec<Patch>) -> Changes {
        let is_never_recorded = matches!(
            self.run.cause,
            Cause::Reconcile | Cause::Timer | Cause::Daemon | Cause::Event(_)
        );
        if is_never_recorded {
            return patches.into();
        }
        let mut secret_members = Vec::new();
        for patch in &patches {
            for (member, value) in patch.status_members() {
                if self.secrets().are_in(&value.to_string()) {
                    secret_members.push(member.to_owned());
                }
            }
        }
        Changes { patches, secret_members }
    }

    /// Takes what the handler has put into its `Edit`, with secret values removed from the
    /// conditions.
    pub(crate) fn take_edits(&self) -> Vec<Patch> {
        let Some(scope) = &self.scope else { return Vec::new() };
        let mut edits = scope.edit.take();
        for edit in &mut edits {
            if matches!(edit, Patch::Status(StatusPatch::SetCondition(_))) {
                self.secrets().scrub_condition(edit);
            }
        }
        edits
    }
}

/// The part of a call that is about a stored object.
#[derive(Clone)]
pub(crate) struct ObjectScope {
    pub(crate) entry: Arc<StoreEntry>,
    /// The Lease under which this replica handles the object.
    pub(crate) lease: Arc<HeldLease>,
    /// The state of the object that the handler is called with.
    pub(crate) object: Arc<Object>,
    pub(crate) edit: Arc<PatchSink>,
    /// The values behind the object's `Memo`s. `None` if the handler needs none.
    pub(crate) memos: Option<Arc<Memos>>,
    /// Where the handler's writes of children are noted, so that they do not wake it again.
    pub(crate) own_writes: Option<OwnWrites>,
    /// What the object's handlers share about its children. `None` if the handler has no
    /// `Children`.
    pub(crate) parent_state: Option<Arc<Mutex<ParentState>>>,
    /// Whether the handler got the object without some members of its status, which do not decode.
    pub(crate) is_partial: bool,
    /// The objects that the handler's reads have left out, such as those that do not decode. `None`
    /// if the handler has no `Children`.
    pub(crate) omissions: Option<Arc<Omissions>>,
    /// Says which pod of its `Members` the handler has been offered to stop. The text is added to
    /// the message if the handler ends in `Waiting`. `None` if the handler has no `Members`.
    pub(crate) wait_note: Option<Arc<Mutex<Option<String>>>>,
    /// What to do once the handler has succeeded. `None` if its children include no Jobs.
    pub(crate) after_success: Option<Arc<Mutex<Vec<AfterSuccess>>>>,
    /// The channel on which the handler asks the object's worker to store a [`Checkpoint`]. `None`
    /// for a daemon, which has no worker of its own.
    pub(crate) checkpoints: Option<mpsc::Sender<CheckpointRequest>>,
    /// The secret values of the object's earlier calls. `None` if the handler cannot carry a value
    /// from one call to the next.
    pub(crate) earlier_secrets: Option<Arc<Mutex<Scrubber>>>,
    /// The objects that the handler reads through `Refs`. `None` if no change of such an object can
    /// make the handler run again.
    pub(crate) dependencies: Option<RunDependencies>,
}

/// Work that a call leaves to be done once the handler has returned `Ok`. It is given the call's
/// context, since to hold one itself would keep the call alive for ever.
pub(crate) type AfterSuccess = Box<dyn FnOnce(Context) -> BoxFuture<'static, Result<()>> + Send>;

/// What a handler reads through `Refs`.
#[derive(Clone)]
pub(crate) struct RunDependencies {
    /// What this run has read so far.
    pub(crate) current: Dependencies,
    /// What the previous run read. It stays in memory until this run ends, so that reading the same
    /// object again needs no request.
    pub(crate) _previous: Option<Dependencies>,
}

/// Something that must be stored on the object before the handler goes on.
pub(crate) enum Checkpoint {
    /// A finished step's id and result.
    Step(String, Value),
    /// A change to what is stored on the parent about its children, such as the namespace in which
    /// a child is about to be created.
    Children(ChildRecordChange),
    /// What the handler has put into its `Edit` so far.
    Commit,
}

/// A checkpoint, and the channel on which the worker says whether it was stored.
pub(crate) type CheckpointRequest = (Checkpoint, oneshot::Sender<Result<()>>);

impl Context {
    /// The object as JSON; `None` for a function that has no object, such as `on::startup`.
    pub fn object(&self) -> Option<&Value> {
        self.subject().map(Object::value)
    }

    /// The stored object that the call is about, or the object of its admission request.
    pub(crate) fn subject(&self) -> Option<&Object> {
        match &self.call.scope {
            Some(scope) => Some(&scope.object),
            None => self.call.admission.as_ref().map(|admission| &admission.object),
        }
    }

    /// The handler's key, such as `provision/create`.
    pub fn handler(&self) -> &str {
        &self.call.key
    }

    pub(crate) fn cluster(&self) -> Result<&Arc<Cluster>> {
        self.call.cluster.as_ref().context("there is no cluster to talk to before logging in")
    }

    /// The call's stored object and that object's resource. Fails if the call has no such object.
    pub(crate) fn scope(&self) -> Result<(&ObjectScope, &Resource)> {
        let scope = self
            .call
            .scope
            .as_ref()
            .context("this extractor needs an object, and the call has none")?;
        Ok((scope, &self.cluster()?.resources[scope.entry.resource]))
    }

    pub(crate) fn secrets(&self) -> &Arc<Secrets> {
        self.call.secrets()
    }

    /// Notes an object that the handler reads or writes, so that its secret values are removed from
    /// the call's messages. `secrecy` names the secret fields of the object's kind.
    pub(crate) fn note_secrets(&self, secrecy: &Secrecy, json: &[u8]) {
        if !secrecy.is_empty() {
            self.secrets().note(secrecy, json);
        }
    }

    /// Has a worker write `checkpoint` to the object, and waits until it is stored.
    pub(crate) async fn checkpoint(&self, checkpoint: Checkpoint) -> Result<()> {
        const HANDLER_HAS_ENDED: &str = "the object can be written only while the handler runs";
        let (scope, _) = self.scope()?;
        let (reply, answer) = oneshot::channel();
        if let Some(worker) = &scope.checkpoints
            && !worker.is_closed()
        {
            worker.send((checkpoint, reply)).await.ok().context(HANDLER_HAS_ENDED)?;
        } else {
            // No worker is waiting for this call: it is a daemon, or a task that has outlived its
            // handler.
            let is_daemon = scope.checkpoints.is_none();
            match checkpoint {
                Checkpoint::Children(children) => {
                    self.queue_for_worker(scope, (DaemonCheckpoint::Children(children), reply))?;
                }
                Checkpoint::Commit if is_daemon => {
                    self.queue_for_worker(
                        scope,
                        (DaemonCheckpoint::Commit(self.call.run.handler), reply),
                    )?;
                }
                Checkpoint::Step(..) if is_daemon => bail!("a daemon cannot record a step"),
                Checkpoint::Step(..) | Checkpoint::Commit => bail!(HANDLER_HAS_ENDED),
            }
        }
        answer.await.context(HANDLER_HAS_ENDED)?
    }

    /// Where a read from memory notes what it has left out, if the handler has `Children`. The
    /// pointer is weak, since a `Cache` that is stored in a `State` outlives its call.
    pub(crate) fn omissions(&self) -> Weak<Omissions> {
        let omissions = self.call.scope.as_ref().and_then(|scope| scope.omissions.as_ref());
        omissions.map(Arc::downgrade).unwrap_or_default()
    }

    /// Leaves `request` in the object's inbox, and queues the object so that a worker finds it.
    fn queue_for_worker(&self, scope: &ObjectScope, request: DaemonRequest) -> Result<()> {
        let left_in_inbox = scope.entry.with_tracked(scope.object.uid(), |tracked| {
            tracked.signal();
            let requests = &mut tracked.inbox().checkpoints;
            ensure!(requests.len() < INBOX_LIMIT, "too many writes wait for the object");
            requests.push(request);
            Ok(())
        });
        left_in_inbox.context("the object is gone")??;
        self.cluster()?.queue.wake(&scope.entry, Priority::Live);
        Ok(())
    }
}

impl From<Call> for Context {
    fn from(call: Call) -> Self {
        Self { call: Arc::new(call) }
    }
}

/// The error for a user's own extractor that is built from `extractor`, but whose `declare` does
/// not call the `declare` of `extractor`.
pub(crate) fn undeclared(extractor: &str) -> anyhow::Error {
    crate::Permanent::new(format!(
        "`{extractor}` was not declared; call its `declare` from your extractor's"
    ))
    .into()
}
