//! Sits between the operator's proxy and the API server, and in the scenario's client. It notes
//! their writes, and strikes at the fault point.

use std::{
    collections::BTreeSet,
    future::pending,
    io,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, request::Parts};
use kube::{Client, client::Body};
use operator_core::plan::Target;
use operator_runtime::__private::ObservedOperator;
use parking_lot::Mutex;
use tokio::sync::{RwLock, RwLockWriteGuard, watch};

use super::{
    point::{FaultPoint, Mishap},
    write::{ObjectKey, StableNames, Write},
};

/// An operator that writes more than this in one run is in a loop.
pub(super) const MOST_WRITES: usize = 2000;
const LONGEST_WRITE: Duration = Duration::from_secs(15);
const WEBHOOK_TRIES: usize = 100;
const WEBHOOK_PAUSE: Duration = Duration::from_millis(100);

/// Where the operator is in its life. A run has one fault, so no phase comes twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::harness) enum Phase {
    Starting,
    Up,
    Crashing,
    Down,
    Restarting,
    UpAgain,
}

impl Phase {
    pub(in crate::harness) fn is_up(self) -> bool {
        matches!(self, Self::Up | Self::UpAgain)
    }
}

pub(in crate::harness) struct Interceptor {
    namespace: String,
    stable: Arc<StableNames>,
    pub(super) phase: watch::Sender<Phase>,
    pub(super) seen: Mutex<Seen>,
    /// Each write of the operator holds it for reading, until it is noted.
    writing: RwLock<()>,
}

#[derive(Default)]
pub(super) struct Seen {
    /// `None` once it has struck.
    pub(super) armed: Option<FaultPoint>,
    /// How many writes came before it struck.
    pub(super) struck_at: Option<usize>,
    /// Those that the server accepted.
    pub(super) writes: Vec<Write>,
    pub(super) last_write: Option<Instant>,
    pub(super) watched: BTreeSet<String>,
}

impl Seen {
    pub(super) fn strike(&mut self) {
        (self.armed, self.struck_at) = (None, Some(self.writes.len()));
    }
}

type Reply = Result<Response<Body>, kube::Error>;

impl Interceptor {
    pub(super) fn new(
        namespace: &str,
        stable: Arc<StableNames>,
        armed: Option<FaultPoint>,
    ) -> Self {
        let seen = Mutex::new(Seen { armed, ..Seen::default() });
        let phase = watch::Sender::new(Phase::Starting);
        Self { namespace: namespace.into(), stable, phase, seen, writing: RwLock::default() }
    }

    /// Waits for the operator's writes that are under way, and holds back new ones.
    pub(super) async fn hold_writes(&self) -> Option<RwLockWriteGuard<'_, ()>> {
        tokio::time::timeout(LONGEST_WRITE, self.writing.write()).await.ok()
    }

    pub(in crate::harness) fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub(super) async fn until(&self, holds: impl Fn(Phase) -> bool) {
        // The sender is ours, so this cannot fail.
        let _ = self.phase.subscribe().wait_for(|phase| holds(*phase)).await;
    }

    pub(in crate::harness) fn for_operator(
        self: Arc<Self>,
        client: Client,
        operator: Weak<ObservedOperator>,
    ) -> Client {
        let namespace = client.default_namespace().to_owned();
        let send =
            move |request| self.clone().of_operator(client.clone(), operator.clone(), request);
        Client::new(tower::service_fn(send), namespace)
    }

    pub(super) fn for_scenario(self: Arc<Self>, client: Client) -> Client {
        let namespace = client.default_namespace().to_owned();
        let send = move |request| self.clone().of_scenario(client.clone(), request);
        Client::new(tower::service_fn(send), namespace)
    }

    /// Whether `mishap` is to befall `write`. It says so once.
    fn strikes(&self, mishap: Mishap, write: &Write, seen: &mut Seen) -> bool {
        let is_here = |point: &FaultPoint| {
            point.mishap == mishap && point.at == write.name(&seen.writes, &self.stable)
        };
        let strikes = seen.armed.as_ref().is_some_and(is_here);
        if strikes {
            seen.strike();
            if mishap != Mishap::LostReply {
                self.phase.send_replace(Phase::Crashing);
            }
        }
        strikes
    }

    async fn of_operator(
        self: Arc<Self>,
        client: Client,
        operator: Weak<ObservedOperator>,
        request: Request<Body>,
    ) -> Reply {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        // The operator has crashed, but its thread may run for a moment longer, and its last
        // requests may still be in the proxy. None of them may reach the server.
        if self.phase() == Phase::Crashing || operator.strong_count() == 0 {
            return pending().await;
        }
        let Some(write) = Write::of(&head, &body, &self.namespace) else {
            let is_watch = head.uri.query().is_some_and(|query| query.contains("watch=true"));
            let watched = Target::parse(head.uri.path()).filter(|_| is_watch);
            self.seen.lock().watched.extend(watched.map(|target| target.id.to_string()));
            return client.send(Request::from_parts(head, body.into())).await;
        };
        if self.strikes(Mishap::CrashBefore, &write, &mut self.seen.lock()) {
            return pending().await;
        }
        let writing = self.writing.read().await;
        // The operator may have been crashed while this write was held back.
        if operator.strong_count() == 0 {
            drop(writing);
            return pending().await;
        }
        let (reply, bytes) = exchange(&client, &head, &body).await?;
        let mishap = self.note(write, reply.status, &bytes);
        drop(writing);
        match mishap {
            Some(Mishap::CrashAfter) => pending().await,
            Some(_) => {
                Err(kube::Error::Service(io::Error::from(io::ErrorKind::ConnectionReset).into()))
            }
            None => Ok(Response::from_parts(reply, bytes.into())),
        }
    }

    /// Notes a write that the server has accepted. Returns what is to befall its reply.
    fn note(&self, mut write: Write, status: StatusCode, reply: &[u8]) -> Option<Mishap> {
        let mut seen = self.seen.lock();
        seen.last_write = Some(Instant::now());
        if !status.is_success() || seen.writes.len() >= MOST_WRITES {
            return None;
        }
        write.reply = serde_json::from_slice(reply).unwrap_or_default();
        write.has_created = status == StatusCode::CREATED && write.target.subresource.is_none();
        if let Some(name) = write.reply["metadata"]["name"].as_str().filter(|_| write.has_created) {
            write.object = ObjectKey::new(&write.target, name, &self.namespace);
        }
        let mishap = [Mishap::CrashAfter, Mishap::LostReply]
            .into_iter()
            .find(|mishap| !write.is_scenarios && self.strikes(*mishap, &write, &mut seen));
        seen.writes.push(write);
        if mishap.is_some() {
            seen.strike();
        }
        mishap
    }

    async fn of_scenario(self: Arc<Self>, client: Client, request: Request<Body>) -> Reply {
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await?;
        let write = Write::of(&head, &body, &self.namespace)
            .map(|write| Write { is_scenarios: true, ..write });
        if head.uri.query().is_some_and(|query| query.contains("watch=true")) {
            return client.send(Request::from_parts(head, body.into())).await;
        }
        let mut is_down = false;
        if let Some(write) = &write {
            self.until(Phase::is_up).await;
            is_down = self.strikes(Mishap::Downtime, write, &mut self.seen.lock());
        }
        if is_down {
            self.until(|phase| phase == Phase::Down).await;
        }
        let mut answer = exchange(&client, &head, &body).await;
        if is_down {
            self.phase.send_replace(Phase::Restarting);
            self.until(Phase::is_up).await;
        }
        // A person would try again until the operator's webhooks are back.
        for _ in 0..WEBHOOK_TRIES {
            if self.phase() == Phase::Up || !answer.as_ref().is_ok_and(is_for_want_of_a_webhook) {
                break;
            }
            tokio::time::sleep(WEBHOOK_PAUSE).await;
            self.until(Phase::is_up).await;
            answer = exchange(&client, &head, &body).await;
        }
        let (reply, bytes) = answer?;
        if let Some(write) = write {
            self.note(write, reply.status, &bytes);
        }
        Ok(Response::from_parts(reply, bytes.into()))
    }
}

fn is_for_want_of_a_webhook((reply, bytes): &(http::response::Parts, Bytes)) -> bool {
    reply.status.is_server_error() && String::from_utf8_lossy(bytes).contains("webhook")
}

async fn exchange(
    client: &Client,
    head: &Parts,
    body: &Bytes,
) -> Result<(http::response::Parts, Bytes), kube::Error> {
    let (reply, bytes) =
        client.send(Request::from_parts(head.clone(), body.clone().into())).await?.into_parts();
    Ok((reply, bytes.collect_bytes().await?))
}
