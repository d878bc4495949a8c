//! What the proxy can do to a request.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
use tokio::sync::watch;

/// A request on its way through the proxy.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Proxied {
    /// Such as `GET` or `PATCH`.
    pub method: String,
    /// The path and the query.
    pub uri: String,
}

impl Proxied {
    /// Whether it is a watch.
    pub fn is_watch(&self) -> bool {
        self.uri.contains("watch=true")
    }
}

type Rewrite = dyn Fn(&[u8]) -> Vec<u8> + Send + Sync;

#[derive(Clone)]
pub(crate) enum Action {
    Refuse,
    Reply { code: u16, headers: Vec<(String, String)>, body: Bytes },
    Stall,
    Cut(usize),
    Delay(Duration),
    Latency(Duration),
    Rewrite(Arc<Rewrite>),
}

impl Action {
    /// Whether it acts before the request is forwarded. The other actions change the reply.
    pub(crate) fn replaces_the_server(&self) -> bool {
        matches!(self, Self::Refuse | Self::Reply { .. })
    }
}

/// Something for [`FaultProxy::inject`](crate::FaultProxy::inject) to do, to every request unless
/// [`on`](Self::on) or [`times`](Self::times) narrows it.
#[must_use]
pub struct Fault {
    pub(crate) action: Action,
    applies: Box<dyn Fn(&Proxied) -> bool + Send + Sync>,
    limit: usize,
    hits: AtomicUsize,
}

impl Fault {
    fn new(action: Action) -> Self {
        Self { action, applies: Box::new(|_| true), limit: usize::MAX, hits: AtomicUsize::new(0) }
    }

    /// Closes the connection without asking the server. Open watches are cut too.
    pub fn refuse() -> Self {
        Self::new(Action::Refuse)
    }

    /// Answers in the server's place.
    pub fn reply(code: u16, body: impl ToString) -> Self {
        Self::new(Action::Reply { code, headers: Vec::new(), body: body.to_string().into() })
    }

    /// Adds a header to a [`reply`](Self::reply).
    pub fn header(mut self, name: &str, value: &str) -> Self {
        if let Action::Reply { headers, .. } = &mut self.action {
            headers.push((name.into(), value.into()));
        }
        self
    }

    /// Holds back the bodies of replies, those of open watches too, until the fault is lifted.
    pub fn stall() -> Self {
        Self::new(Action::Stall)
    }

    /// Lets the server act, passes on this many bytes of its next reply or event, and closes the
    /// connection.
    pub fn cut(after_bytes: usize) -> Self {
        Self::new(Action::Cut(after_bytes))
    }

    /// Holds each request back before it goes on, as the way to a distant server does.
    pub fn latency(by: Duration) -> Self {
        Self::new(Action::Latency(by))
    }

    /// Delays each reply and each watch event.
    pub fn delay(by: Duration) -> Self {
        Self::new(Action::Delay(by))
    }

    /// Changes the body of each reply, and each line of a watch.
    pub fn rewrite(change: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::new(Action::Rewrite(Arc::new(change)))
    }

    /// Only for requests that `applies` accepts.
    pub fn on(self, applies: impl Fn(&Proxied) -> bool + Send + Sync + 'static) -> Self {
        Self { applies: Box::new(applies), ..self }
    }

    /// Only this many times.
    pub fn times(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    pub(crate) fn strikes(&self, request: &Proxied) -> bool {
        let count = |hits: usize| (hits < self.limit).then_some(hits + 1);
        (self.applies)(request)
            && self.hits.fetch_update(Ordering::SeqCst, Ordering::SeqCst, count).is_ok()
    }
}

/// A fault that is in force until this is dropped.
#[must_use = "the fault is lifted when this is dropped"]
pub struct Injected {
    pub(crate) fault: Arc<Fault>,
    pub(crate) faults: watch::Sender<Vec<Arc<Fault>>>,
}

impl Injected {
    /// How many times the fault has been applied.
    pub fn hits(&self) -> usize {
        self.fault.hits.load(Ordering::SeqCst)
    }
}

impl Drop for Injected {
    fn drop(&mut self) {
        self.faults.send_modify(|faults| faults.retain(|fault| !Arc::ptr_eq(fault, &self.fault)));
    }
}
