//! A shard's Lease from when it is acquired until it is released or lost. Its handlers run only in
//! that time.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Poll,
};

use operator_core::time::Time;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::clock::{self, LocalSeq};

const NO_DEADLINE: u64 = u64::MAX;

pub(crate) struct HeldLease {
    pub(crate) shard: u32,
    pub(crate) acquired: LocalSeq,
    /// Cancelled when a drain begins: no new handler starts, and running ones have their `Stop`
    /// set.
    pub(crate) stopping: CancellationToken,
    /// The renew deadline; zero once the Lease is released or lost.
    until: AtomicU64,
    halted: CancellationToken,
    daemons: TaskTracker,
}

impl HeldLease {
    pub(crate) fn new(stopping: &CancellationToken, shard: u32, until: Option<Time>) -> Arc<Self> {
        Arc::new(Self {
            shard,
            acquired: LocalSeq::now(),
            stopping: stopping.child_token(),
            until: AtomicU64::new(until.map_or(NO_DEADLINE, |time| time.0)),
            halted: CancellationToken::new(),
            daemons: TaskTracker::new(),
        })
    }

    /// Reads the clock, since after a process freeze any task may wake before the deadline's timer.
    pub(crate) fn is_held(&self) -> bool {
        self.deadline().is_none_or(|deadline| clock::now() < deadline)
    }

    fn deadline(&self) -> Option<Time> {
        Some(self.until.load(Ordering::SeqCst)).filter(|until| *until != NO_DEADLINE).map(Time)
    }

    /// Moves the renew deadline, unless it has already passed.
    pub(crate) fn extend(&self, until: Time) {
        let if_still_held = |old| (clock::now().0 < old).then_some(until.0);
        let _ = self.until.fetch_update(Ordering::SeqCst, Ordering::SeqCst, if_still_held);
    }

    pub(crate) fn halt(&self) {
        self.until.store(0, Ordering::SeqCst);
        self.stopping.cancel();
        self.halted.cancel();
    }

    /// Inside a [`fence`](Self::fence), cancels the work here if the Lease is no longer held. One
    /// poll can outlast a Lease: a handler may block its thread, and a process may be frozen.
    pub(crate) async fn check(&self) {
        if !self.is_held() {
            self.halt();
            std::future::pending().await
        }
    }

    /// Runs `work`, but stops polling it once the Lease is no longer held, so that it starts no
    /// later write.
    pub(crate) async fn fence<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let (mut work, mut halted) = (pin!(work), pin!(self.halted.cancelled()));
        std::future::poll_fn(|context| {
            if !self.is_held() {
                self.halt();
                return Poll::Ready(None);
            }
            match work.as_mut().poll(context) {
                Poll::Ready(done) => Poll::Ready(Some(done)),
                Poll::Pending => halted.as_mut().poll(context).map(|()| None),
            }
        })
        .await
    }

    pub(crate) fn spawn_daemon(
        self: &Arc<Self>,
        daemon: impl Future<Output = ()> + Send + 'static,
    ) {
        let lease = self.clone();
        self.daemons.spawn(async move { lease.fence(daemon).await });
    }

    /// Waits for every daemon to end. No more may be spawned.
    pub(crate) async fn join_daemons(&self) {
        self.daemons.close();
        self.daemons.wait().await;
    }

    /// Returns when the renew deadline has passed, or `halt` was called.
    pub(crate) async fn lapsed(&self) {
        while self.is_held() {
            self.halted.run_until_cancelled(clock::sleep_until(self.deadline())).await;
        }
    }
}
