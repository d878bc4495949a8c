//! Notes each write of one run, and injects the run's fault when its write comes.
//!
//! In a crash test, each *run* plays the test's function, the *scenario*, with at most one fault. A
//! [`FaultPoint`] says what goes wrong (a [`Mishap`]) and at which write. The interceptor does not
//! end the operator itself: it moves the run to the [`Phase`] `Crashing`, which `supervisor.rs`
//! waits for.
//!
//! ```text
//! operator --> fault proxy --> interceptor --> API server
//! scenario ------------------> interceptor --> API server
//! ```
//!
//! A request of an operator that has crashed is never answered, and never reaches the server.
//! Answering with an error would be unrealistic: the operator's code could react to the error,
//! which a dead process cannot do.

use std::{
    collections::{BTreeMap, BTreeSet},
    future::pending,
    io,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response, request::Parts};
use kube::{Client, client::Body};
use operator_core::plan::Target;
use operator_runtime::__private::ObservedOperator;
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockWriteGuard, watch};

use super::{
    outcome::Outcome,
    phase::Phase,
    point::{FaultPoint, Mishap},
    report,
    write::{Author, ObjectKey, StableNames, Write},
};
use crate::Harness;

/// No more writes than this are noted in one run. An operator that makes so many is in a loop.
pub(super) const MAX_WRITES: usize = 2000;
/// How long [`Interceptor::block_writes`] waits for the writes that are under way.
const WRITE_TIMEOUT: Duration = Duration::from_secs(15);
/// How often a request of the scenario is sent again while the operator's webhooks are down.
const MAX_WEBHOOK_RETRIES: usize = 100;
const WEBHOOK_RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Sees each request of one run, from the operator and from the scenario.
pub(in crate::harness) struct Interceptor {
    /// The run's own namespace.
    namespace: String,
    /// The objects whose names are the same in each run. Where a write is named, as in a fault
    /// point, the name of any other object is replaced by `*`.
    stable: Arc<StableNames>,
    phase: watch::Sender<Phase>,
    so_far: Mutex<SoFar>,
    /// Each write of the operator holds this lock shared, from before the write is sent until it is
    /// noted. So whoever holds the lock exclusively knows that each write of the operator which the
    /// server has stored has also been noted.
    write_gate: RwLock<()>,
}

/// What has happened in the run so far.
#[derive(Default)]
struct SoFar {
    /// The fault that is still to come. `None` in a clean run, after the fault has been injected,
    /// and once the scenario is over.
    coming_fault: Option<FaultPoint>,
    /// How many of `writes` came before the fault. `None` until the fault is injected.
    writes_before_fault: Option<usize>,
    /// The writes that the server has accepted, oldest first.
    writes: Vec<Write>,
    /// When the server last answered a write, even with a refusal.
    last_write: Option<Instant>,
    /// The resources that the operator has watched.
    watched: BTreeSet<String>,
}

type Reply = Result<Response<Body>, kube::Error>;

impl Interceptor {
    /// An interceptor for the run in `namespace`, which will inject `fault`. `fault` is `None` for
    /// a clean run, which is a run without a fault.
    pub(super) fn new(
        namespace: &str,
        stable: Arc<StableNames>,
        fault: Option<FaultPoint>,
    ) -> Self {
        Self {
            namespace: namespace.into(),
            stable,
            phase: watch::Sender::new(Phase::Starting),
            so_far: Mutex::new(SoFar { coming_fault: fault, ..SoFar::default() }),
            write_gate: RwLock::default(),
        }
    }

    /// Has the requests of the harness's operator and client go through this interceptor.
    pub(super) fn attach_to(self: &Arc<Self>, harness: &mut Harness) {
        harness.client = self.clone().for_scenario(harness.admin.clone());
        harness.interceptor = Some(self.clone());
    }

    /// The lines of a report with the last writes up to a `resourceVersion`.
    pub(in crate::harness) fn last_writes_up_to(&self, version: &str) -> String {
        let version = version.parse().unwrap_or(u64::MAX);
        let mut writes = self.writes();
        writes.truncate(writes.iter().take_while(|write| write.version() <= Some(version)).count());
        report::last_writes(&writes)
    }

    pub(in crate::harness) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.phase.send_replace(phase);
    }

    /// Moves from `Starting` to `Up`, unless the operator has crashed while it started.
    pub(super) fn finish_starting(&self) {
        self.phase.send_if_modified(|phase| {
            if *phase != Phase::Starting {
                return false;
            }
            *phase = Phase::Up;
            true
        });
    }

    /// Waits until the run is in a phase that `is_wanted` accepts.
    pub(in crate::harness) async fn until(&self, is_wanted: impl Fn(Phase) -> bool) {
        // The wait fails only if the sender is dropped, and `self` owns the sender.
        let _ = self.phase.subscribe().wait_for(|phase| is_wanted(*phase)).await;
    }

    /// Waits for the operator's writes that are under way, and blocks new writes until the guard is
    /// dropped. `None` if a write hangs, in which case nothing is blocked.
    pub(super) async fn block_writes(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        tokio::time::timeout(WRITE_TIMEOUT, self.write_gate.write()).await.ok()
    }

    /// The writes that the server has accepted so far, oldest first.
    pub(super) fn writes(&self) -> Vec<Write> {
        self.so_far.lock().writes.clone()
    }

    /// The object with the most writes so far, and their number.
    pub(super) fn most_written(&self) -> Option<(ObjectKey, usize)> {
        let so_far = self.so_far.lock();
        let mut counts = BTreeMap::new();
        for write in &so_far.writes {
            *counts.entry(&write.object).or_insert(0) += 1;
        }
        counts.into_iter().max_by_key(|(_, count)| *count).map(|(key, count)| (key.clone(), count))
    }

    pub(super) fn last_write(&self) -> Option<Instant> {
        self.so_far.lock().last_write
    }

    pub(super) fn has_injected_fault(&self) -> bool {
        self.so_far.lock().writes_before_fault.is_some()
    }

    /// Notes that `late_watch.rs` has delayed a watch event, so the run has had its fault. A late
    /// watch lasts for the whole run, so no write counts as coming before it.
    pub(super) fn note_late_event(&self) {
        self.so_far.lock().writes_before_fault.get_or_insert(0);
    }

    /// Cancels the run's fault, if it has not been injected yet.
    pub(super) fn cancel_fault(&self) {
        self.so_far.lock().coming_fault = None;
    }

    /// An outcome that has the writes and watches so far, and no end state yet.
    pub(super) fn outcome_so_far(&self) -> Outcome {
        let so_far = self.so_far.lock();
        Outcome {
            writes: so_far.writes.clone(),
            writes_before_fault: so_far.writes_before_fault,
            watched: so_far.watched.clone(),
            ..Outcome::default()
        }
    }

    /// Wraps the client that forwards the requests of one start of the operator. Once that operator
    /// has ended, the `Weak` is dead, and the wrapper answers no more requests.
    pub(in crate::harness) fn for_operator(
        self: Arc<Self>,
        client: Client,
        operator: Weak<ObservedOperator>,
    ) -> Client {
        let namespace = client.default_namespace().to_owned();
        let service = tower::service_fn(move |request| {
            self.clone().send_for_operator(client.clone(), operator.clone(), request)
        });
        Client::new(service, namespace)
    }

    /// Wraps the client that the scenario uses.
    fn for_scenario(self: Arc<Self>, client: Client) -> Client {
        let namespace = client.default_namespace().to_owned();
        let service = tower::service_fn(move |request| {
            self.clone().send_for_scenario(client.clone(), request)
        });
        Client::new(service, namespace)
    }

    /// Forwards one request of the operator, and injects the run's fault if it is due at this
    /// request. `pending().await` leaves the request unanswered for ever.
    async fn send_for_operator(
        self: Arc<Self>,
        client: Client,
        operator: Weak<ObservedOperator>,
        request: Request<Body>,
    ) -> Reply {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        // The operator has crashed, but its thread may run for a moment longer, and its last
        // requests may still be in the proxy. None of them may reach the server.
        if self.phase() == Phase::Crashing || has_ended(&operator) {
            return pending().await;
        }
        let Some(write) = Write::of(Author::Operator, &head, &body, &self.namespace) else {
            self.note_if_watch(&head);
            return client.send(Request::from_parts(head, body.into())).await;
        };
        let exchange = async { exchange(&client, &head, &body).await.map_err(io::Error::other) };
        let reply = self.send_write_of_operator(write, || has_ended(&operator), exchange).await;
        reply.map(|reply| reply.map(Body::from)).map_err(|error| kube::Error::Service(error.into()))
    }

    /// Forwards a call of the operator that can change something in an outside system.
    pub(in crate::harness) async fn send_outside(
        &self,
        head: &Parts,
        body: &[u8],
        exchange: impl Future<Output = io::Result<Response<Bytes>>>,
    ) -> io::Result<Response<Bytes>> {
        let write = Write::outside(head, body, &self.namespace);
        // Once the operator has ended, its connection closes, and that drops this call.
        self.send_write_of_operator(write, || self.phase() == Phase::Crashing, exchange).await
    }

    /// Makes `write` by awaiting `exchange`, with the run's fault if that is due.
    async fn send_write_of_operator(
        &self,
        write: Write,
        has_crashed: impl Fn() -> bool,
        exchange: impl Future<Output = io::Result<Response<Bytes>>>,
    ) -> io::Result<Response<Bytes>> {
        if self.inject_if_due(Mishap::CrashBefore, &write) {
            return pending().await;
        }

        let gate = self.write_gate.read().await;
        // The operator may have been crashed while this write waited at the gate.
        if has_crashed() {
            drop(gate);
            return pending().await;
        }
        let reply = exchange.await?;
        let mishap = self.note_write(write, &reply);
        drop(gate);

        match mishap {
            Some(Mishap::CrashAfter) => pending().await,
            Some(Mishap::LostReply) => Err(io::ErrorKind::ConnectionReset.into()),
            _ => Ok(reply),
        }
    }

    /// Forwards one request of the scenario, and notes it if it is a write.
    async fn send_for_scenario(self: Arc<Self>, client: Client, request: Request<Body>) -> Reply {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        // The reply to a watch has no end, so it cannot be read whole.
        if is_watch(&head) {
            return client.send(Request::from_parts(head, body.into())).await;
        }
        let write = Write::of(Author::Scenario, &head, &body, &self.namespace);
        let mut reply = match &write {
            Some(write) => self.send_write_of_scenario(write, &client, &head, &body).await?,
            None => exchange(&client, &head, &body).await?,
        };
        // After a crash, the server refuses whatever needs a webhook of the operator. A person
        // would try again until the webhook is back, so do that for the scenario. In the phase `Up`
        // there has been no crash, so a webhook's failure is real and is passed on.
        for _ in 0..MAX_WEBHOOK_RETRIES {
            if self.phase() == Phase::Up || !is_webhook_failure(&reply) {
                break;
            }
            tokio::time::sleep(WEBHOOK_RETRY_PAUSE).await;
            self.until(Phase::is_up).await;
            reply = exchange(&client, &head, &body).await?;
        }
        if let Some(write) = write {
            self.note_write(write, &reply);
        }
        Ok(reply.map(Body::from))
    }

    /// Sends a write of the scenario while the operator is up. If the run's fault is downtime
    /// during this write, sends it while the operator is down, and waits for the restart.
    async fn send_write_of_scenario(
        &self,
        write: &Write,
        client: &Client,
        head: &Parts,
        body: &Bytes,
    ) -> Result<Response<Bytes>, kube::Error> {
        self.until(Phase::is_up).await;
        if !self.inject_if_due(Mishap::Downtime, write) {
            return exchange(client, head, body).await;
        }
        self.until(|phase| phase == Phase::Down).await;
        let reply = exchange(client, head, body).await;
        self.enter(Phase::Restarting);
        self.until(Phase::is_up).await;
        reply
    }

    fn note_if_watch(&self, head: &Parts) {
        if is_watch(head)
            && let Some(target) = Target::parse(head.uri.path())
        {
            self.so_far.lock().watched.insert(target.id.to_string());
        }
    }

    /// Notes a write, if the server has accepted it. If the run's fault is a crash after this write
    /// or the loss of its reply, injects the fault and returns its mishap.
    fn note_write(&self, mut write: Write, reply: &Response<Bytes>) -> Option<Mishap> {
        let mut so_far = self.so_far.lock();
        so_far.last_write = Some(Instant::now());
        if !reply.status().is_success() || so_far.writes.len() >= MAX_WRITES {
            return None;
        }
        write.set_reply(reply.status(), reply.body(), &self.namespace);
        write.set_outside_reply(reply, &so_far.writes);
        let due = match write.author {
            Author::Operator => [Mishap::CrashAfter, Mishap::LostReply]
                .into_iter()
                .find(|mishap| self.is_due(*mishap, &write, &so_far)),
            Author::Scenario => None,
        };
        // The write is added first, since it counts as coming before the fault.
        so_far.writes.push(write);
        if let Some(mishap) = due {
            self.inject(mishap, &mut so_far);
        }
        due
    }

    /// Injects the run's fault if it is `mishap` at `write`, which has not been sent yet. Returns
    /// whether it did.
    fn inject_if_due(&self, mishap: Mishap, write: &Write) -> bool {
        let mut so_far = self.so_far.lock();
        let is_due = self.is_due(mishap, write, &so_far);
        if is_due {
            self.inject(mishap, &mut so_far);
        }
        is_due
    }

    /// Whether the fault that is still to come is `mishap` at `write`.
    fn is_due(&self, mishap: Mishap, write: &Write, so_far: &SoFar) -> bool {
        let Some(fault) = &so_far.coming_fault else { return false };
        fault.mishap == mishap && fault.at == write.name(&so_far.writes, &self.stable)
    }

    /// Notes that the fault happens now, and has the supervisor crash the operator if the mishap
    /// calls for that.
    fn inject(&self, mishap: Mishap, so_far: &mut SoFar) {
        so_far.coming_fault = None;
        so_far.writes_before_fault = Some(so_far.writes.len());
        if mishap != Mishap::LostReply {
            self.enter(Phase::Crashing);
        }
    }
}

impl Harness {
    /// Has the writes of an ordinary test noted, for the report of an `always`.
    pub(in crate::harness) fn note_writes(&mut self) {
        let interceptor = Arc::new(Interceptor::new(self.namespace(), Arc::default(), None));
        interceptor.finish_starting();
        interceptor.attach_to(self);
    }
}

fn has_ended(operator: &Weak<ObservedOperator>) -> bool {
    operator.strong_count() == 0
}

fn is_watch(head: &Parts) -> bool {
    head.uri.query().is_some_and(|query| query.contains("watch=true"))
}

/// Whether the server could not call a webhook. The server has no code or reason for that case, so
/// the message is searched.
fn is_webhook_failure(reply: &Response<Bytes>) -> bool {
    reply.status().is_server_error() && String::from_utf8_lossy(reply.body()).contains("webhook")
}

/// Sends a request, and reads its reply whole.
async fn exchange(
    client: &Client,
    head: &Parts,
    body: &Bytes,
) -> Result<Response<Bytes>, kube::Error> {
    let request = Request::from_parts(head.clone(), body.clone().into());
    let (reply_head, reply_body) = client.send(request).await?.into_parts();
    Ok(Response::from_parts(reply_head, reply_body.collect_bytes().await?))
}
