//! The faults that a [`FaultProxy`](crate::FaultProxy) can inject.
//!
//! A request passes three stages in the proxy, and each fault belongs to one of them:
//!
//! 1. On the way to the server: `latency`.
//! 2. In the server's place: `refuse` and `reply`. The server never sees the request.
//! 3. On the way back: `stall`, `cut`, `delay` and `rewrite`. The server has acted already. These
//!    apply to the whole body of a reply, or to each event of a watch.
//!
//! At each stage at most one fault applies: the earliest injected that matches the request.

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
    /// Whether the request is a watch.
    pub fn is_watch(&self) -> bool {
        self.uri.contains("watch=true")
    }
}

/// Turns the body of a reply, or a line of a watch, into what the client gets.
type Rewrite = dyn Fn(&[u8]) -> Vec<u8> + Send + Sync;

/// The faults that are in force, in the order in which they were injected.
pub(crate) type Faults = Vec<Arc<Fault>>;

/// What a fault does. The constructor of [`Fault`] with the same name describes each action.
#[derive(Clone)]
pub(crate) enum Action {
    Refuse,
    Reply { code: u16, headers: Vec<(String, String)>, body: Bytes },
    Stall,
    Cut { after_bytes: usize },
    Delay(Duration),
    Latency(Duration),
    Rewrite(Arc<Rewrite>),
}

impl Action {
    /// Whether the action belongs to stage 1, on the way to the server.
    pub(crate) fn delays_the_request(&self) -> bool {
        matches!(self, Self::Latency(_))
    }

    /// Whether the action belongs to stage 2, in the server's place.
    pub(crate) fn replaces_the_server(&self) -> bool {
        matches!(self, Self::Refuse | Self::Reply { .. })
    }

    /// Whether the action belongs to stage 3, on the way back.
    pub(crate) fn changes_the_reply(&self) -> bool {
        matches!(self, Self::Stall | Self::Cut { .. } | Self::Delay(_) | Self::Rewrite(_))
    }

    /// Whether the action also ends a reply that is under way, such as an open watch.
    pub(crate) fn ends_open_replies(&self) -> bool {
        matches!(self, Self::Refuse)
    }
}

/// A failure to give to [`FaultProxy::inject`](crate::FaultProxy::inject). It applies to every
/// request, unless [`on`](Self::on) or [`times`](Self::times) narrows it.
#[must_use]
pub struct Fault {
    pub(crate) action: Action,
    /// The filter that says which requests the fault applies to.
    applies: Box<dyn Fn(&Proxied) -> bool + Send + Sync>,
    /// How many times the fault may be applied.
    limit: usize,
    /// How many times the fault has been applied.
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

    /// Adds a header to a [`reply`](Self::reply). It has no effect on any other fault.
    pub fn header(mut self, name: &str, value: &str) -> Self {
        if let Action::Reply { headers, .. } = &mut self.action {
            headers.push((name.into(), value.into()));
        }
        self
    }

    /// Passes on no body of a reply, and no event of a watch, until the fault is lifted.
    pub fn stall() -> Self {
        Self::new(Action::Stall)
    }

    /// Lets the server act, passes on this many bytes of its next reply or event, and closes the
    /// connection.
    pub fn cut(after_bytes: usize) -> Self {
        Self::new(Action::Cut { after_bytes })
    }

    /// Delays each request before the server gets it, as the way to a distant server does.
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

    /// Limits the fault to requests that `applies` accepts.
    pub fn on(self, applies: impl Fn(&Proxied) -> bool + Send + Sync + 'static) -> Self {
        Self { applies: Box::new(applies), ..self }
    }

    /// Applies the fault at most this many times.
    pub fn times(self, limit: usize) -> Self {
        Self { limit, ..self }
    }

    /// Counts one more use of the fault, or returns `false` if the fault has reached its limit.
    /// Several requests may race for the last use, so the check and the count are one atomic step.
    fn try_count_hit(&self) -> bool {
        let counted = self.hits.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |hits| {
            if hits < self.limit { Some(hits + 1) } else { None }
        });
        counted.is_ok()
    }
}

/// Finds the fault to apply to `request` at one stage, and counts a *hit*, which is one use of the
/// fault. `is_of_stage` picks the actions of that stage, as [`Action::delays_the_request`] does.
pub(crate) fn claim(
    faults: &Faults,
    request: &Proxied,
    is_of_stage: fn(&Action) -> bool,
) -> Option<Arc<Fault>> {
    for fault in faults {
        if !is_of_stage(&fault.action) || !(fault.applies)(request) {
            continue;
        }
        if fault.try_count_hit() {
            return Some(fault.clone());
        }
    }
    None
}

/// A fault that is in force until this value is dropped.
#[must_use = "the fault is lifted when this is dropped"]
pub struct Injected {
    pub(crate) fault: Arc<Fault>,
    /// The proxy's list, from which `Drop` removes the fault.
    pub(crate) faults: watch::Sender<Faults>,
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
