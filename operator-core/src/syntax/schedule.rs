//! Durations, rates and cron expressions as people write them.

use std::{fmt, str::FromStr, time::Duration};

/// A limiter remembers each start within the period.
const MOST_STARTS: u32 = 100_000;

/// Why a text is not a duration, a rate or a cron expression.
#[derive(Debug, thiserror::Error)]
pub enum ScheduleError {
    /// Not a duration.
    #[error(
        "`{0}` is not a duration; write a number and a unit, like \"500ms\", \"30s\", \"5m\" or \
         \"1h30m\""
    )]
    Duration(String),
    /// Not a rate.
    #[error(
        "`{0}` is not a rate; write 1 to {MOST_STARTS} runs and a period, like \"10/s\", \
         \"100/m\" or \"1/5s\""
    )]
    Rate(String),
    /// Not a cron expression.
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

/// At most `count` in any span of `period`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rate {
    /// How many.
    pub count: u32,
    /// In how long.
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        let parse = || {
            let (count, period) = text.split_once('/')?;
            let count =
                count.trim().parse().ok().filter(|count| (1..=MOST_STARTS).contains(count))?;
            let one = if period.trim().starts_with(char::is_alphabetic) { "1" } else { "" };
            let period = duration(&format!("{one}{}", period.trim())).ok()?;
            (period.as_millis() > 0).then_some(Self { count, period })
        };
        parse().ok_or_else(|| ScheduleError::Rate(text.into()))
    }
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
        let refused = |why: String| ScheduleError::Cron(text.into(), why);
        let cron = Self(Box::new(
            text.parse::<croner::Cron>().map_err(|error| refused(error.to_string()))?,
        ));
        cron.next_after(0).ok_or_else(|| refused("it never matches a date".into()))?;
        Ok(cron)
    }

    /// The first match after a time, both in Unix milliseconds.
    pub fn next_after(&self, millis: u64) -> Option<u64> {
        let second = chrono::DateTime::from_timestamp(i64::try_from(millis / 1000).ok()?, 0)?;
        let next = self.0.find_next_occurrence(&second, false).ok()?;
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

    #[test]
    fn a_rate_is_a_count_and_a_period() {
        let read = |text: &str| {
            text.parse::<Rate>().ok().map(|rate| (rate.count, rate.period.as_millis()))
        };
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
