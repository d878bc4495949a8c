//! Durations, rates and cron expressions as people write them: `"1h30m"`, `"10/s"` and
//! `"0 3 * * *"`.
//!
//! [`Cron`] exists without the `cron` feature too, so that its users need no `cfg`. It then refuses
//! every expression with a message that names the feature.

use std::{fmt, str::FromStr, time::Duration};

/// The highest count of a [`Rate`]. To enforce a rate, the operator remembers when each call within
/// the period started, so the limit bounds the memory that a rate uses.
const MOST_STARTS: u32 = 100_000;

/// Why a text is not a duration, a rate or a cron expression.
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
    /// The text is not a cron expression, for the reason in the second field.
    #[error(
        "`{0}` is not a usable cron expression ({1}); write five fields, like \"*/15 9-17 * * \
         MON-FRI\""
    )]
    Cron(String, String),
    /// Cron support is compiled out.
    #[error("`cron` needs the `cron` feature of operator-runtime")]
    CronDisabled,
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

/// A cron expression, read in UTC.
#[derive(Clone, Debug)]
pub struct Cron(#[cfg(feature = "cron")] Box<croner::Cron>);

#[cfg(feature = "cron")]
impl Cron {
    /// Parses five fields, or six with seconds first.
    pub fn parse(text: &str) -> Result<Self, ScheduleError> {
        let cron = match text.parse::<croner::Cron>() {
            Ok(parsed) => Self(Box::new(parsed)),
            Err(error) => return Err(ScheduleError::Cron(text.into(), error.to_string())),
        };
        // "0 0 30 2 *" is well formed, but February has no 30th day.
        if cron.next_after(0).is_none() {
            return Err(ScheduleError::Cron(text.into(), "it never matches a date".into()));
        }
        Ok(cron)
    }

    /// The first match after the time `millis`. Both times are Unix milliseconds.
    pub fn next_after(&self, millis: u64) -> Option<u64> {
        let second = chrono::DateTime::from_timestamp(i64::try_from(millis / 1000).ok()?, 0)?;
        let inclusive = false;
        let next = self.0.find_next_occurrence(&second, inclusive).ok()?;
        u64::try_from(next.timestamp_millis()).ok()
    }
}

#[cfg(not(feature = "cron"))]
impl Cron {
    /// Always fails: the `cron` feature is off.
    pub fn parse(_text: &str) -> Result<Self, ScheduleError> {
        Err(ScheduleError::CronDisabled)
    }

    /// Never matches: the `cron` feature is off.
    pub fn next_after(&self, _millis: u64) -> Option<u64> {
        None
    }
}

#[cfg(all(test, feature = "cron"))]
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

    #[test]
    fn cron_gives_the_next_match_strictly_after_a_time() {
        let quarterly = Cron::parse("*/15 * * * *").unwrap();
        assert_eq!(quarterly.next_after(1), Some(900_000));
        assert_eq!(quarterly.next_after(900_000), Some(1_800_000));
        assert_eq!(quarterly.next_after(u64::MAX), None);
    }

    #[test]
    fn cron_that_is_malformed_or_never_matches_is_refused() {
        for text in ["", "* * *", "61 * * * *", "0 0 30 2 *"] {
            assert!(Cron::parse(text).is_err(), "{text}");
        }
    }
}
