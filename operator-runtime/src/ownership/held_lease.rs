//! Lets a shard's handlers run only while this replica holds the shard's Lease.
//!
//! A *shard* is the objects that one Lease covers. Once a Lease expires, another replica takes over
//! the shard's objects. This replica must have stopped by then, even if it cannot reach the API
//! server or its process was frozen. So all work on a shard is *fenced*: it runs inside
//! [`HeldLease::fence`], which checks the Lease each time that the work is polled. A [`HeldLease`]
//! only moves forward through these states:
//!
//! - **Active.** Handlers start and run. Each renewal moves the *renew deadline*, which comes well
//!   before the time at which other replicas take the Lease for expired.
//! - **Draining.** `stopping` is cancelled. The Lease is still held, and running handlers finish.
//! - **Lapsed.** The renew deadline has passed, or [`HeldLease::halt`] was called. Fenced work is
//!   not polled again. If this replica takes the Lease again, the shard gets a new [`HeldLease`].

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

/// The deadline of the one shard of an operator that runs without an election.
const NO_DEADLINE: u64 = u64::MAX;
/// The deadline after a halt, which is always in the past.
const HALTED: u64 = 0;

/// One period during which this replica holds one shard's Lease.
pub(crate) struct HeldLease {
    pub(crate) shard: u32,
    /// When the Lease was taken. A list of objects that was requested before then may lack the
    /// previous holder's last writes, so no handler starts from such a list.
    pub(crate) acquired: LocalSeq,
    /// Cancelled when a drain begins: no new handler starts, and running handlers have their `Stop`
    /// set.
    pub(crate) stopping: CancellationToken,
    /// The renew deadline as the milliseconds of a [`Time`], or [`NO_DEADLINE`], or [`HALTED`].
    deadline: AtomicU64,
    /// Cancelled by a halt, to wake the fenced work that is waiting for something else.
    halted: CancellationToken,
    /// The tasks of the shard's `on::daemon` handlers, each of which runs for as long as its object
    /// exists.
    daemons: TaskTracker,
}

impl HeldLease {
    /// Cancelling `shutdown` begins a drain. Without a `deadline`, only a halt ends the Lease.
    pub(crate) fn new(
        shutdown: &CancellationToken,
        shard: u32,
        deadline: Option<Time>,
    ) -> Arc<Self> {
        Arc::new(Self {
            shard,
            acquired: LocalSeq::now(),
            stopping: shutdown.child_token(),
            deadline: AtomicU64::new(deadline.map_or(NO_DEADLINE, |time| time.0)),
            halted: CancellationToken::new(),
            daemons: TaskTracker::new(),
        })
    }

    /// Whether the Lease is still held. This reads the clock instead of trusting a timer. When a
    /// frozen process resumes, a handler's task may run before the timer for the deadline fires.
    pub(crate) fn is_held(&self) -> bool {
        self.deadline().is_none_or(|deadline| clock::now() < deadline)
    }

    fn deadline(&self) -> Option<Time> {
        match self.deadline.load(Ordering::SeqCst) {
            NO_DEADLINE => None,
            deadline => Some(Time(deadline)),
        }
    }

    /// Moves the renew deadline after a renewal. A deadline that has passed stays as it is, since
    /// some of the shard's work may have been cancelled already.
    pub(crate) fn extend(&self, new_deadline: Time) {
        let _ = self.deadline.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |deadline| {
            if clock::now() < Time(deadline) { Some(new_deadline.0) } else { None }
        });
    }

    /// Makes the Lease lapse now, which cancels all fenced work.
    pub(crate) fn halt(&self) {
        self.deadline.store(HALTED, Ordering::SeqCst);
        self.stopping.cancel();
        self.halted.cancel();
    }

    /// Checks the Lease from inside a [`fence`](Self::fence), as before a write. If the Lease has
    /// lapsed, this never returns, and the fence cancels the work. The fence itself checks only
    /// between polls, and one poll can outlast a Lease: a handler may block its thread, and a
    /// process may be frozen.
    pub(crate) async fn check(&self) {
        if !self.is_held() {
            self.halt();
            std::future::pending().await
        }
    }

    /// Runs `work` while the Lease is held. Once the Lease has lapsed, this returns `None` without
    /// polling `work` again, so that `work` starts no later write.
    pub(crate) async fn fence<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        let mut halted = pin!(self.halted.cancelled());
        std::future::poll_fn(|context| {
            if !self.is_held() {
                self.halt();
                return Poll::Ready(None);
            }
            if let Poll::Ready(output) = work.as_mut().poll(context) {
                return Poll::Ready(Some(output));
            }
            match halted.as_mut().poll(context) {
                Poll::Ready(()) => Poll::Ready(None),
                Poll::Pending => Poll::Pending,
            }
        })
        .await
    }

    /// Runs a daemon in a task of its own, inside a [`fence`](Self::fence).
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
        // A renewal may move the deadline during the sleep, so check again after it.
        while self.is_held() {
            self.halted.run_until_cancelled(clock::sleep_until(self.deadline())).await;
        }
    }
}
