//! The time of the simulated node: the real time, plus what `Harness::advance` has added.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use serde_json::Value;

use super::object::time;

/// The last second that an object can hold, at the end of the year 9999.
const LATEST: Timestamp = Timestamp::MAX;

/// The moment at which a round looks at the objects.
#[derive(Clone, Copy)]
pub(super) struct Now(pub(super) Timestamp);

impl Now {
    pub(super) fn ahead_by(offset: Duration) -> Self {
        Self(Timestamp::now().checked_add(offset).unwrap_or(LATEST))
    }

    /// As the server stores a time: in whole seconds.
    pub(super) fn to_json(self) -> Value {
        self.0.strftime("%Y-%m-%dT%H:%M:%SZ").to_string().into()
    }

    /// Whether `duration` has passed since `start`.
    pub(super) fn is_past(self, start: Timestamp, duration: Duration) -> bool {
        start.checked_add(duration).is_ok_and(|end| end <= self.0)
    }

    /// [`is_past`](Self::is_past) for two fields of an object. It is false if either is absent.
    pub(super) fn is_past_seconds(self, start: &Value, seconds: &Value) -> bool {
        match (time(start), seconds.as_u64()) {
            (Some(start), Some(seconds)) => self.is_past(start, Duration::from_secs(seconds)),
            _ => false,
        }
    }
}
