//! The time of the simulated node: the real time, plus what `Harness::advance` has added.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::object::time;

/// The latest time there is, at the end of the year 9999. The clock stops there if a test advances
/// it further.
const LATEST: Timestamp = Timestamp::MAX;

/// The simulated time at which the controllers look at one snapshot of the namespace.
#[derive(Clone, Copy)]
pub(super) struct Now(pub(super) Timestamp);

impl Now {
    /// The real time plus `offset`.
    pub(super) fn ahead_by(offset: Duration) -> Self {
        Self(Timestamp::now().checked_add(offset).unwrap_or(LATEST))
    }

    /// The time as the API server stores it: RFC 3339, in whole seconds.
    pub(super) fn to_json(self) -> Value {
        self.0.strftime("%Y-%m-%dT%H:%M:%SZ").to_string().into()
    }

    /// Whether `duration` has passed since `start`.
    pub(super) fn is_past(self, start: Timestamp, duration: Duration) -> bool {
        start.checked_add(duration).is_ok_and(|end| end <= self.0)
    }

    /// Whether `seconds` have passed since `start`, where both are JSON fields, such as a Job's
    /// `activeDeadlineSeconds` and `startTime`. It is false if either field is absent.
    pub(super) fn is_past_seconds(self, start: &Value, seconds: &Value) -> bool {
        match (time(start), seconds.as_u64()) {
            (Some(start), Some(seconds)) => self.is_past(start, Duration::from_secs(seconds)),
            _ => false,
        }
    }
}
