//! Durations and rates as people write them: `"1h30m"` and `"10/s"`.

use std::{fmt, str::FromStr, time::Duration};

/// The highest count of a [`Rate`]. To enforce a rate, the operator remembers when each call within
/// the period started, so the limit bounds the memory that a rate uses.
const MOST_STARTS: u32 = 100_000;

/// Why a text is not a duration or a rate.
#[derive(Debug, thiserror::Error)]
pub enum ScheduleError {
    /// The text is not a duration.
    #[error(
        "`{0}` is not a duration; write a number and a unit, like \"500ms\", \"30s\", \"5m\" or \
         \"1h30m\""
    )]
    Duration(String),
    /// The text is not a rate.
    #[error(
        "`{0}` is not a rate; write 1 to {MOST_STARTS} runs and a period, like \"10/s\", \
         \"100/m\" or \"1/5s\""
    )]
    Rate(String),
}

/// Parses `"30s"`, `"1h30m"` and the like.
pub fn duration(text: &str) -> Result<Duration, ScheduleError> {
    humantime::parse_duration(text).map_err(|_| ScheduleError::Duration(text.into()))
}

/// A limit on how often a handler starts: at most `count` times in any span of `period`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// How many starts are allowed.
    pub count: u32,
    /// The span of time in which starts are counted.
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        parse_rate(text).ok_or_else(|| ScheduleError::Rate(text.into()))
    }
}

fn parse_rate(text: &str) -> Option<Rate> {
    let (count, period) = text.split_once('/')?;
    let count = count.trim().parse().ok()?;
    let period = period.trim();
    let period = if period.starts_with(char::is_alphabetic) {
        // A unit alone, as in "10/s", means one of that unit.
        duration(&format!("1{period}")).ok()?
    } else {
        duration(period).ok()?
    };
    if !(1..=MOST_STARTS).contains(&count) || period.as_millis() == 0 {
        return None;
    }
    Some(Rate { count, period })
}

impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}/{}", self.count, humantime::format_duration(self.period))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A rate's count, and its period in milliseconds.
    fn read(text: &str) -> Option<(u32, u128)> {
        let rate: Rate = text.parse().ok()?;
        Some((rate.count, rate.period.as_millis()))
    }

    #[test]
    fn a_rate_is_a_count_and_a_period() {
        assert_eq!(
            ["10/s", "100 / min", "1/250ms"].map(read),
            [(10, 1000), (100, 60_000), (1, 250)].map(Some)
        );
        for text in ["", "10", "0/s", "-1/s", "1.5/s", "10/", "10/0s", "10/5", "10/s/s", "100001/s"]
        {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
