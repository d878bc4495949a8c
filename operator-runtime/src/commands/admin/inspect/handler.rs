//! What `inspect` says about one handler of one object: a row of its table.

use operator_core::{planner::State, time::Time};
use serde::Serialize;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct InspectedHandler {
    /// The handler's key.
    pub(super) handler: String,
    pub(super) state: State,
    /// How many attempts have failed since the handler began its present work.
    pub(super) failures: u32,
    pub(super) last_error: Option<String>,
    /// When the next attempt is due, as a timestamp for the JSON.
    pub(super) next_try: Option<String>,
    /// The same time, from which the table shows how long the wait is.
    #[serde(skip)]
    pub(super) next_try_at: Option<Time>,
    /// For a timer: when its last finished tick was due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) last_tick: Option<String>,
    /// For a timer: when the tick that is under way was due, or the next one is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) next_tick: Option<String>,
}

impl InspectedHandler {
    /// Whether the handler has no work that the command knows of, and no error.
    pub(super) fn is_at_rest(&self) -> bool {
        matches!(self.state, State::Unmatched | State::Idle | State::Done | State::Unrecorded)
            && self.last_error.is_none()
    }

    pub(super) fn is_failing(&self) -> bool {
        matches!(self.state, State::Retrying | State::Parked)
    }
}
