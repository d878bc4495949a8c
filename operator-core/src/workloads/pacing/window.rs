//! Whether a maintenance window lets a restart begin.
//!
//! A window opens at each match of a cron expression, and lasts for a duration in real time. So it
//! can cross midnight, and it is as long on the night when the clocks change as on any other.

use std::time::Duration;

use crate::{
    syntax::{cron::Cron, schedule},
    time::Time,
};

/// In a shorter window, the operator might not even notice that it has opened.
const SHORTEST: Duration = Duration::from_secs(10);

/// What a window says about one moment.
#[derive(Clone, Debug, PartialEq)]
pub enum WindowState {
    /// There is no window, so a restart may begin at any time.
    Absent,
    /// A restart may begin before this time.
    OpenUntil(Time),
    /// No restart may begin before this time.
    ClosedUntil(Time),
    /// The window does not parse or never opens, for this reason.
    Invalid(String),
}

impl WindowState {
    /// The state at `now`, on the wall clock, of the window with these fields.
    pub fn of(start: &str, duration: &str, zone: Option<&str>, now: Time) -> Self {
        Self::read(start, duration, zone, now).unwrap_or_else(Self::Invalid)
    }

    fn read(start: &str, duration: &str, zone: Option<&str>, now: Time) -> Result<Self, String> {
        let mut cron = Cron::parse(start).map_err(|why| format!("its start: {why}"))?;
        if let Some(zone) = zone {
            cron = cron.in_zone(zone).map_err(|why| format!("its timeZone: {why}"))?;
        }
        let length = schedule::duration(duration).map_err(|why| format!("its duration: {why}"))?;
        if length < SHORTEST {
            return Err(format!("its duration: it must be at least {}s", SHORTEST.as_secs()));
        }
        // Nothing begins in the last tenth, so that most restarts also end inside the window.
        if let Some(opened) = cron.last_until(now.0) {
            let last_start = Time(opened) + (length - length / 10);
            if now < last_start {
                return Ok(Self::OpenUntil(last_start));
            }
        }
        match cron.next_after(now.0) {
            Some(opens) => Ok(Self::ClosedUntil(Time(opens))),
            None => Err("its start matches no date in the future".into()),
        }
    }

    /// When the state has to be worked out again.
    pub fn changes_at(&self) -> Option<Time> {
        match self {
            Self::OpenUntil(time) | Self::ClosedUntil(time) => Some(*time),
            Self::Absent | Self::Invalid(_) => None,
        }
    }
}
