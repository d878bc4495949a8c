//! Points in time, as Unix milliseconds.
//!
//! Times such as that of the next retry are stored on objects and read by other processes, so they
//! cannot be `Instant`s. A stored time may have been edited to any number, so the arithmetic here
//! stops at the limits of the type and never overflows. Nothing here reads a clock.

use std::{fmt, ops::Add, time::Duration};

use k8s_openapi::jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// Milliseconds since the Unix epoch.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Time(pub u64);

impl Time {
    /// Reads a time in an object, such as its `creationTimestamp`. `None` if the field is absent,
    /// is not an RFC 3339 time, or is before 1970.
    pub fn parse(field: &serde_json::Value) -> Option<Self> {
        let timestamp: Timestamp = field.as_str()?.parse().ok()?;
        Some(Self(timestamp.as_millisecond().try_into().ok()?))
    }

    /// How long after `earlier` this time is; zero if `earlier` is not earlier.
    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    /// The sooner of two times, where `None` stands for "never".
    pub fn sooner(one: Option<Self>, other: Option<Self>) -> Option<Self> {
        match (one, other) {
            (Some(one), Some(other)) => Some(one.min(other)),
            (time, None) | (None, time) => time,
        }
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, span: Duration) -> Self {
        let milliseconds = u64::try_from(span.as_millis()).unwrap_or(u64::MAX);
        Self(self.0.saturating_add(milliseconds))
    }
}

/// How many milliseconds the wall clock is ahead of the *steady clock*.
///
/// The steady clock starts at the wall clock's time and never jumps, so waits and deadlines are
/// measured on it. The two differ once the system's clock has been set, or the machine has slept.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Skew(pub i64);

impl Skew {
    /// What the wall clock shows when the steady clock shows `steady`.
    pub fn to_wall(self, steady: Time) -> Time {
        Time(steady.0.saturating_add_signed(self.0))
    }

    /// What the steady clock shows when the wall clock shows `wall`.
    pub fn to_steady(self, wall: Time) -> Time {
        Time(wall.0.saturating_sub_signed(self.0))
    }
}

/// RFC 3339 to the second, as Kubernetes writes times: `2026-01-31T12:00:00Z`.
impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let second = i64::try_from(self.0 / 1000).unwrap_or(i64::MAX);
        Timestamp::from_second(second).unwrap_or(Timestamp::MAX).fmt(out)
    }
}

/// A duration for a message, such as `1m 30s`. It is rounded down to whole seconds, or to whole
/// milliseconds if it is shorter than a second.
pub fn rounded(span: Duration) -> impl fmt::Display {
    let rounded = match span.as_secs() {
        0 => Duration::from_millis(span.subsec_millis().into()),
        seconds => Duration::from_secs(seconds),
    };
    humantime::format_duration(rounded)
}
