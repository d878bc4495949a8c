//! The runtime's only clock. It reads the wall clock once, so a jump in the system time moves no deadline.
//!
//! It advances with tokio's clock, so unit tests can pause it.

use std::{
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use operator_core::time::Time;

/// Uses `std`'s clock, since each paused tokio runtime has a clock of its own.
static START: LazyLock<(std::time::Instant, Duration)> =
    LazyLock::new(|| (std::time::Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));

pub(crate) fn now() -> Time {
    let (start, since_epoch) = *START;
    let now = tokio::time::Instant::now().into_std();
    // A clock that was paused before `START` was first read is behind it.
    Time(0) + (since_epoch + now.duration_since(start)).saturating_sub(start.duration_since(now))
}

/// Sleeps until `time`, or for ever.
pub(crate) async fn sleep_until(time: Option<Time>) {
    match time {
        Some(time) => tokio::time::sleep(time.since(now())).await,
        None => std::future::pending().await,
    }
}

pub(crate) fn to_system(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_millis(time.0)).unwrap_or(SystemTime::UNIX_EPOCH)
}

/// A process-local counter that orders requests and updates. `resourceVersion` cannot, since it goes
/// backwards after an etcd restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LocalSeq(u64);

impl LocalSeq {
    pub(crate) const LAST: Self = Self(u64::MAX);
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
