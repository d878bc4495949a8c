//! Cron expressions, such as `"0 3 * * *"`, and the time zones in which they are read.
//!
//! When daylight saving time skips or repeats an hour, an expression that names its times of day,
//! such as `30 2 * * *`, still matches once on that day: at the end of the skipped hour, or in the
//! first pass of the repeated hour. An expression with `*` or a step in its time, such as
//! `*/15 * * * *`, keeps its beat in real time.
//!
//! [`Cron`] exists without the `cron` feature too, so that its users need no `cfg`. It then refuses
//! every expression with a message that names the feature.

/// The most bytes of an expression, and of the name of a zone. Both can come from a spec.
const LONGEST_TEXT: usize = 256;

/// Why a text is not a cron expression or a time zone.
#[derive(Debug, thiserror::Error)]
pub enum CronError {
    /// The text is not a cron expression, for the reason in the second field.
    #[error(
        "`{0}` is not a usable cron expression ({1}); write five fields, like \"*/15 9-17 * * \
         MON-FRI\""
    )]
    Expression(String, String),
    /// The text names no time zone.
    #[error("`{0}` is not a time zone; write its IANA name, like \"Europe/Berlin\" or \"UTC\"")]
    Zone(String),
    /// The text is too long to be either, and to be quoted.
    #[error("it is longer than {LONGEST_TEXT} bytes")]
    TooLong,
    /// Cron support is compiled out.
    #[error("`cron` needs the `cron` feature of operator-runtime")]
    Disabled,
}

/// A cron expression, with the time zone in which it is read. Times are Unix milliseconds.
#[derive(Clone, Debug)]
pub struct Cron {
    #[cfg(feature = "cron")]
    expression: std::sync::Arc<croner::Cron>,
    #[cfg(feature = "cron")]
    zone: jiff::tz::TimeZone,
}

#[cfg(feature = "cron")]
impl Cron {
    /// Parses five fields, or six with seconds first. The zone is UTC.
    pub fn parse(text: &str) -> Result<Self, CronError> {
        use croner::parser::{CronParser, FixedTimeRule};
        if text.len() > LONGEST_TEXT {
            return Err(CronError::TooLong);
        }
        let refuse = |why: String| CronError::Expression(text.into(), why);
        let parser = CronParser::builder().fixed_time_rule(FixedTimeRule::NoWildcard).build();
        let expression = parser.parse(text).map_err(|error| refuse(error.to_string()))?;
        let cron = Self { expression: expression.into(), zone: jiff::tz::TimeZone::UTC };
        // "0 0 30 2 *" is well formed, but February has no 30th day.
        if cron.next_after(0).is_none() {
            return Err(refuse("it never matches a date".into()));
        }
        Ok(cron)
    }

    /// The same expression, read in the zone with this IANA name.
    pub fn in_zone(self, name: &str) -> Result<Self, CronError> {
        if name.len() > LONGEST_TEXT {
            return Err(CronError::TooLong);
        }
        match jiff::tz::TimeZoneDatabase::bundled().get(name) {
            Ok(zone) if !zone.is_unknown() => Ok(Self { zone, ..self }),
            _ => Err(CronError::Zone(name.into())),
        }
    }

    /// The expression and its zone, as a text that differs for any other schedule.
    pub fn describe(&self) -> String {
        format!("{} {}", self.expression.as_str(), self.zone.iana_name().unwrap_or("UTC"))
    }

    /// Whether some matches are less than a minute apart, because the seconds have several values.
    pub fn matches_within_a_minute(&self) -> bool {
        let fields: Vec<_> = self.expression.as_str().split_whitespace().collect();
        fields.len() > 5 && fields[0].parse::<u8>().is_err()
    }

    /// The first match after `time`.
    pub fn next_after(&self, time: u64) -> Option<u64> {
        let inclusive = false;
        let next = self.expression.find_next_occurrence(&self.second_of(time)?, inclusive).ok()?;
        next.timestamp().as_millisecond().try_into().ok()
    }

    /// The last match that is not after `time`.
    pub fn last_until(&self, time: u64) -> Option<u64> {
        let inclusive = true;
        let last = self.expression.find_previous_occurrence(&self.second_of(time)?, inclusive);
        last.ok()?.timestamp().as_millisecond().try_into().ok()
    }

    fn second_of(&self, time: u64) -> Option<jiff::ZonedDateTime> {
        let second = jiff::Timestamp::from_second((time / 1000).try_into().ok()?).ok()?;
        Some(second.to_zoned_datetime(self.zone.clone()))
    }
}

#[cfg(not(feature = "cron"))]
impl Cron {
    /// Always fails: the `cron` feature is off.
    pub fn parse(_text: &str) -> Result<Self, CronError> {
        Err(CronError::Disabled)
    }

    /// Always fails: the `cron` feature is off.
    pub fn in_zone(self, _name: &str) -> Result<Self, CronError> {
        Err(CronError::Disabled)
    }

    /// Empty: the `cron` feature is off.
    pub fn describe(&self) -> String {
        String::new()
    }

    /// Never: the `cron` feature is off.
    pub fn matches_within_a_minute(&self) -> bool {
        false
    }

    /// Never matches: the `cron` feature is off.
    pub fn next_after(&self, _time: u64) -> Option<u64> {
        None
    }

    /// Never matches: the `cron` feature is off.
    pub fn last_until(&self, _time: u64) -> Option<u64> {
        None
    }
}

#[cfg(all(test, feature = "cron"))]
mod tests {
    use super::*;

    fn at(text: &str) -> u64 {
        text.parse::<jiff::Timestamp>().unwrap().as_millisecond() as u64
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
        for text in ["", "* * *", "61 * * * *", "0 0 30 2 *", &"1,".repeat(200)] {
            assert!(Cron::parse(text).is_err(), "{text}");
        }
        for zone in ["", "Europe/Nowhere", "Etc/Unknown", "../etc/passwd", "+02:00"] {
            assert!(Cron::parse("* * * * *").unwrap().in_zone(zone).is_err(), "{zone}");
        }
    }

    #[test]
    fn only_several_seconds_match_within_a_minute() {
        let is_frequent = |text| Cron::parse(text).unwrap().matches_within_a_minute();
        assert_eq!(["* * * * *", "30 * * * * *", "@hourly"].map(is_frequent), [false; 3]);
        assert_eq!(["*/5 * * * * *", "0,30 0 0 * * *"].map(is_frequent), [true; 2]);
    }

    #[test]
    fn a_time_of_day_matches_once_on_the_days_that_skip_it_and_repeat_it() {
        let nightly = Cron::parse("30 2 * * *").unwrap().in_zone("Europe/Berlin").unwrap();
        for days in [
            ["2027-03-27T01:30:00Z", "2027-03-28T01:00:00Z", "2027-03-29T00:30:00Z"],
            ["2027-10-30T00:30:00Z", "2027-10-31T00:30:00Z", "2027-11-01T01:30:00Z"],
        ] {
            let days = days.map(at);
            for pair in days.windows(2) {
                // Searches forward and back agree, from each minute between two matches.
                for time in (pair[0]..pair[1]).step_by(60_000) {
                    assert_eq!(nightly.next_after(time), Some(pair[1]), "{time}");
                    assert_eq!(nightly.last_until(time), Some(pair[0]), "{time}");
                }
            }
        }
    }
}
