//! `Window`, the field by which the author of a spec says when the operator may restart its pods.

use std::time::SystemTime;

use anyhow::{Result, bail};
use operator_core::{time::Time, workloads::pacing::WindowState};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Permanent;

/// A maintenance window, as a field for a spec. A restart that nobody has asked for begins only
/// inside the window, and not in its last tenth.
///
/// ```
/// # use std::time::{Duration, SystemTime};
/// # use operator_runtime::{prelude::*, workloads::Window};
/// # fn main() -> Result<()> {
/// let spec = json!({"start": "0 22 * * 6", "duration": "6h", "timeZone": "Europe/Berlin"});
/// let window: Window = serde_json::from_value(spec)?;
/// let sunday_at_midnight_in_utc = SystemTime::UNIX_EPOCH + Duration::from_secs(3 * 86_400);
/// assert!(window.allows_restart_at(sunday_at_midnight_in_utc)?);
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
#[schemars(description = "When the operator may restart the pods without being asked to.")]
pub struct Window {
    /// When the window opens, as a cron expression such as `0 22 * * 6`.
    #[schemars(length(max = 256))]
    pub start: String,
    /// How long it stays open, such as `6h`.
    #[schemars(length(max = 64))]
    pub duration: String,
    /// The time zone of `start`, such as `Europe/Berlin`. The default is UTC.
    #[schemars(length(max = 64))]
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub time_zone: Option<String>,
}

impl Window {
    /// Whether a restart may begin at `time`. It is for unit tests, and for a webhook that refuses a
    /// bad window.
    ///
    /// # Errors
    /// [`Permanent`], if the window does not parse or never opens again.
    pub fn allows_restart_at(&self, time: SystemTime) -> Result<bool> {
        let since_epoch = time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        match self.state_at(Time(0) + since_epoch) {
            WindowState::Invalid(why) => {
                bail!(Permanent::new(format!("the window is invalid; correct {why}")))
            }
            state => Ok(matches!(state, WindowState::OpenUntil(_))),
        }
    }

    pub(super) fn state_at(&self, time: Time) -> WindowState {
        WindowState::of(&self.start, &self.duration, self.time_zone.as_deref(), time)
    }
}
