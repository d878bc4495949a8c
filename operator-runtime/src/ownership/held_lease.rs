//! One unbroken hold on one shard: the fence around its handlers, and the way that it ends.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::Poll,
    time::Duration,
};

use operator_core::time::Time;
use tokio::time::{sleep, timeout};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{
    clock::{self, Stamp},
    manager::Engine,
    store::{Lane, SlotState},
};

/// How long a drain waits for writes that have failed and are being retried.
const LAST_WRITES: Duration = Duration::from_secs(5);
const DRAIN_POLL: Duration = Duration::from_millis(25);
const NO_DEADLINE: u64 = u64::MAX;

pub(crate) struct Term {
    pub(crate) shard: u32,
    pub(crate) began: Stamp,
    /// No handler starts any more, and those that run are told.
    pub(crate) stopping: CancellationToken,
    /// The renew deadline; zero once the term is over.
    until: AtomicU64,
    halted: CancellationToken,
    daemons: TaskTracker,
}

impl Term {
    pub(crate) fn new(engine: &Engine, shard: u32, until: Option<Time>) -> Arc<Self> {
        Arc::new(Self {
            shard,
            began: Stamp::now(),
            stopping: engine.stopping.child_token(),
            until: AtomicU64::new(until.map_or(NO_DEADLINE, |time| time.0)),
            halted: CancellationToken::new(),
            daemons: TaskTracker::new(),
        })
    }

    /// It asks the clock, since after a freeze any task may wake before the one that keeps the time.
    pub(crate) fn is_held(&self) -> bool {
        self.deadline().is_none_or(|deadline| clock::now() < deadline)
    }

    fn deadline(&self) -> Option<Time> {
        Some(self.until.load(Ordering::SeqCst)).filter(|until| *until != NO_DEADLINE).map(Time)
    }

    /// A renewal that comes too late revives nothing.
    pub(crate) fn extend(&self, until: Time) {
        let _ = self.until.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |old| {
            (clock::now().0 < old).then_some(until.0)
        });
    }

    pub(crate) fn halt(&self) {
        self.until.store(0, Ordering::SeqCst);
        self.stopping.cancel();
        self.halted.cancel();
    }

    /// Inside a [`fence`](Self::fence), ends the work here if the term is over. One poll can outlast
    /// a Lease: a handler may block its thread, and a process may be frozen.
    pub(crate) async fn check(&self) {
        if !self.is_held() {
            self.halt();
            std::future::pending().await
        }
    }

    /// Runs `work`, and never polls it once the term is over. So it starts no write after that.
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

    pub(crate) fn spawn_daemon(self: &Arc<Self>, daemon: impl Future<Output = ()> + Send + 'static) {
        let term = self.clone();
        self.daemons.spawn(async move { term.fence(daemon).await });
    }

    async fn lapsed(&self) {
        while self.is_held() {
            self.halted.run_until_cancelled(clock::sleep_until(self.deadline())).await;
        }
    }

    /// Returns when the term is over and nothing runs in it. Says whether it was drained, rather than lost.
    pub(crate) async fn serve(self: &Arc<Self>, engine: &Engine) -> bool {
        let drained = async {
            self.stopping.cancelled().await;
            if timeout(engine.settings.grace_period, self.drain(engine)).await.is_err() {
                tracing::warn!(
                    "cancelling the handlers that still run; they run again after a restart or on another replica"
                );
            }
        };
        let was_drained = tokio::select! {
            biased;
            () = self.lapsed() => false,
            () = drained => self.is_held(),
        };
        self.halt();
        self.daemons.close();
        self.daemons.wait().await;
        self.until_no_slot(engine, SlotState::is_running).await;
        // At shutdown, clean-up handlers may still read the caches.
        if !engine.stopping.is_cancelled() {
            for watched in &engine.blueprint.resources {
                let is_needed =
                    |uid: &str, parent: Option<&str>| watched.is_needed(&engine.tenure, uid, parent);
                watched.store.release(is_needed).iter().for_each(|slot| engine.queue.wake(slot, Lane::Live));
            }
        }
        was_drained
    }

    /// Lets running handlers end and their outcomes land.
    async fn drain(self: &Arc<Self>, engine: &Engine) {
        self.daemons.close();
        self.daemons.wait().await;
        // An object that keeps changing is always running or queued, so the rest has a limit of its own.
        self.until_no_slot(engine, SlotState::is_running).await;
        let limit = clock::now() + LAST_WRITES;
        let _ = timeout(
            LAST_WRITES,
            self.until_no_slot(engine, |slot| slot.is_running() || slot.writes_before(limit)),
        )
        .await;
    }

    async fn until_no_slot(self: &Arc<Self>, engine: &Engine, is_busy: impl Fn(&SlotState) -> bool) {
        let handled = || engine.blueprint.resources.iter().filter(|resource| resource.is_handled());
        while handled().any(|resource| resource.store.any(|slot| slot.is_in(self) && is_busy(slot))) {
            sleep(DRAIN_POLL).await;
        }
    }
}
