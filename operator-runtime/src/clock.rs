//! The one clock. It reads the wall clock once, so a step of the system time moves no deadline.

use std::{
    sync::LazyLock,
    time::{Duration, Instant, SystemTime},
};

use operator_core::time::Time;

static START: LazyLock<(Instant, Time)> =
    LazyLock::new(|| (Instant::now(), Time(0) + SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()));

pub(crate) fn now() -> Time {
    START.1 + START.0.elapsed()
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
