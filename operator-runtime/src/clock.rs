//! The runtime's only source of time.
//!
//! [`now`] is the *steady clock*. It reads the wall clock once and then counts the time that
//! passes, so a jump in the system time moves no deadline and expires no Lease. [`wall`] follows
//! such a jump, and is for times that a person or another machine reads.
//!
//! Both advance with tokio's clock, so unit tests can pause them. The testkit can move them ahead,
//! so that a test of a one-hour timer need not take an hour.

use std::{
    cell::OnceCell,
    sync::{
        LazyLock,
        atomic::{AtomicI64, AtomicU64, Ordering},
    },
    time::{Duration, SystemTime},
};

use operator_core::time::{Skew, Time};
use tokio::sync::watch;

/// The moment at which the clock was first read, on the monotonic clock and on the wall clock.
struct Start {
    /// This is `std`'s instant, since each paused tokio runtime has a clock of its own.
    instant: std::time::Instant,
    since_epoch: Duration,
}

static START: LazyLock<Start> = LazyLock::new(|| Start {
    instant: std::time::Instant::now(),
    since_epoch: SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO),
});

/// How many milliseconds the wall clock was ahead of the steady clock after its last jump; see
/// [`Skew`].
static SKEW: AtomicI64 = AtomicI64::new(0);

/// How often the wall clock is compared with the steady clock. A change of less than this duration
/// does not count as a jump.
const SKEW_PRECISION: Duration = Duration::from_secs(1);

thread_local! {
    /// How far a test has advanced the clock. The testkit gives each operator one thread.
    static AHEAD: OnceCell<watch::Receiver<Duration>> = const { OnceCell::new() };
}

/// Lets a test move the clock of this thread ahead. Only the first call on a thread has an effect.
#[cfg(feature = "testkit")]
pub(crate) fn follow_on_this_thread(ahead: watch::Receiver<Duration>) {
    AHEAD.with(|cell| {
        cell.get_or_init(|| ahead);
    });
}

/// Reads [`AHEAD`]. Returns `None` outside the testkit, and while the thread is being torn down.
fn with_ahead<T>(read: impl FnOnce(&watch::Receiver<Duration>) -> T) -> Option<T> {
    AHEAD.try_with(|cell| cell.get().map(read)).ok().flatten()
}

/// The time on the steady clock, including what a test has skipped.
pub(crate) fn now() -> Time {
    steady() + with_ahead(|ahead| *ahead.borrow()).unwrap_or(Duration::ZERO)
}

/// The time on the wall clock, including what a test has skipped.
pub(crate) fn wall() -> Time {
    skew().to_wall(now())
}

/// The time on the wall clock, without what a test has skipped. Use it for a time that another
/// machine checks, such as a certificate's, since a test cannot advance that machine's clock.
#[cfg(feature = "webhooks")]
pub(crate) fn real() -> Time {
    skew().to_wall(steady())
}

/// How far the wall clock is ahead of the steady clock.
pub(crate) fn skew() -> Skew {
    Skew(SKEW.load(Ordering::Relaxed))
}

/// Waits until the wall clock has jumped away from `known`, and returns the new skew. [`skew`]
/// changes only while some task waits here.
pub(crate) async fn next_jump(known: Skew) -> Skew {
    loop {
        tokio::time::sleep(SKEW_PRECISION).await;
        let Some(measured) = measure_skew() else { continue };
        if Duration::from_millis(measured.0.abs_diff(known.0)) >= SKEW_PRECISION {
            SKEW.store(measured.0, Ordering::Relaxed);
            return measured;
        }
    }
}

/// Measures how far the wall clock is ahead of the steady clock. `None` if the thread was held up
/// between reading the two clocks, since the delay would look like a jump.
fn measure_skew() -> Option<Skew> {
    let before = START.instant.elapsed();
    let wall = SystemTime::UNIX_EPOCH.elapsed().ok()?;
    if START.instant.elapsed().saturating_sub(before) > SKEW_PRECISION / 10 {
        return None;
    }
    let wall = i64::try_from(wall.as_millis()).ok()?;
    let steady = i64::try_from((START.since_epoch + before).as_millis()).ok()?;
    Some(Skew(wall - steady))
}

/// The time on the steady clock, without what a test has skipped.
pub(crate) fn steady() -> Time {
    let start = &*START;
    let now = tokio::time::Instant::now().into_std();
    // `now` is usually after the start. But a test may have paused tokio's clock before `START` was
    // first read, and `now` is then before the start. At least one of the two durations is zero.
    let after_start = now.duration_since(start.instant);
    let before_start = start.instant.duration_since(now);
    Time(0) + (start.since_epoch + after_start).saturating_sub(before_start)
}

/// Sleeps until `time`. With `None`, it sleeps for ever.
pub(crate) async fn sleep_until(time: Option<Time>) {
    match time {
        Some(time) => sleep(time.since(now())).await,
        None => std::future::pending().await,
    }
}

/// Sleeps for `duration`. Time that a test skips counts as slept.
pub(crate) async fn sleep(duration: Duration) {
    match with_ahead(Clone::clone) {
        None => tokio::time::sleep(duration).await,
        Some(ahead) => Box::pin(sleep_in_a_test(duration, ahead)).await,
    }
}

async fn sleep_in_a_test(duration: Duration, mut ahead: watch::Receiver<Duration>) {
    let began = tokio::time::Instant::now();
    let ahead_at_first = *ahead.borrow_and_update();
    loop {
        let skipped = ahead.borrow_and_update().saturating_sub(ahead_at_first);
        let remaining = duration.saturating_sub(began.elapsed()).saturating_sub(skipped);
        tokio::select! {
            () = tokio::time::sleep(remaining) => return,
            Ok(()) = ahead.changed() => {}
        }
    }
}

/// Converts `time` to a `SystemTime`. A time that `SystemTime` cannot hold, as from a forged
/// record, becomes the epoch.
pub(crate) fn to_system(time: Time) -> SystemTime {
    SystemTime::UNIX_EPOCH
        .checked_add(Duration::from_millis(time.0))
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

/// A moment in this process, as a counter. It says which of two things happened first here, such as
/// the acquisition of a Lease and the request for a list. `resourceVersion` cannot say that, since
/// it goes backwards after an etcd restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LocalSeq(u64);

impl LocalSeq {
    /// Later than every other moment.
    pub(crate) const LAST: Self = Self(u64::MAX);

    /// A moment that is later than each one returned before.
    pub(crate) fn now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}
