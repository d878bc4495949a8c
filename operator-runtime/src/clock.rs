//! The runtime's only clock. It reads the wall clock once, so a jump in the system time moves no
//! deadline.
//!
//! It advances with tokio's clock, so unit tests can pause it.

use std::{
    cell::OnceCell,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use operator_core::time::Time;
use tokio::sync::watch;

/// Uses `std`'s clock, since each paused tokio runtime has a clock of its own.
static START: LazyLock<(std::time::Instant, Duration)> = LazyLock::new(|| {
    (std::time::Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default())
});

thread_local! {
    /// How far a test has advanced the clock. The testkit gives each operator one thread.
    static AHEAD: OnceCell<watch::Receiver<Duration>> = const { OnceCell::new() };
}

#[cfg(feature = "testkit")]
pub(crate) fn follow_on_this_thread(ahead: watch::Receiver<Duration>) {
    AHEAD.with(|cell| drop(cell.set(ahead)));
}

fn with_ahead<T>(read: impl FnOnce(&watch::Receiver<Duration>) -> T) -> Option<T> {
    AHEAD.try_with(|cell| cell.get().map(read)).ok().flatten()
}

pub(crate) fn now() -> Time {
    real() + with_ahead(|ahead| *ahead.borrow()).unwrap_or_default()
}

/// For a time that another machine checks, since a test cannot advance that one's clock.
pub(crate) fn real() -> Time {
    let (start, since_epoch) = *START;
    let now = tokio::time::Instant::now().into_std();
    // A clock that was paused before `START` was first read is behind it.
    Time(0) + (since_epoch + now.duration_since(start)).saturating_sub(start.duration_since(now))
}

/// Sleeps until `time`, or for ever.
pub(crate) async fn sleep_until(time: Option<Time>) {
    match time {
        Some(time) => sleep(time.since(now())).await,
        None => std::future::pending().await,
    }
}

pub(crate) async fn sleep(duration: Duration) {
    match with_ahead(Clone::clone) {
        None => tokio::time::sleep(duration).await,
        Some(ahead) => Box::pin(sleep_in_a_test(duration, ahead)).await,
    }
}

async fn sleep_in_a_test(duration: Duration, mut ahead: watch::Receiver<Duration>) {
    let (began, before) = (tokio::time::Instant::now(), *ahead.borrow_and_update());
    loop {
        let skipped = ahead.borrow_and_update().saturating_sub(before);
        tokio::select! {
            () = tokio::time::sleep(duration.saturating_sub(began.elapsed()).saturating_sub(skipped)) => return,
            Ok(()) = ahead.changed() => {}
        }
    }
}

pub(crate) fn to_system(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH
        .checked_add(Duration::from_millis(time.0))
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

/// A process-local counter that orders requests and updates. `resourceVersion` cannot, since it
/// goes backwards after an etcd restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LocalSeq(u64);

impl LocalSeq {
    pub(crate) const LAST: Self = Self(u64::MAX);
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
