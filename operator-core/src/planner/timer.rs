//! When a timer ticks.
//!
//! A timer has a [`Schedule`], which may name a field of the object. For one object, that gives a
//! [`Period`]. Times here are on the timer's own clock: see [`Timer::skew`].

use std::{borrow::Cow, hash::Hash, time::Duration};

use serde_json::Value;

use crate::{
    backoff::fraction,
    json::digest::{Digest, DigestKey},
    name::OperatorName,
    object::Object,
    syntax::{cron::Cron, path::FieldPath},
    time::{Skew, Time},
};

/// Caps the spread of first ticks. With more, an operator that restarts often would never reach
/// some objects.
const WIDEST_SPREAD: Duration = Duration::from_secs(60);

/// If the wall clock is set back by more than this, its earlier time was wrong, and cron ticks start
/// afresh. After a smaller step, no tick is repeated. Vixie cron has the same limit.
const LARGEST_STEP_BACK: Duration = Duration::from_secs(3 * 3600);

/// The ticks of a shorter interval are not stored. Each would cost a write, and a restart of the
/// operator moves them by little.
const SHORTEST_STORED_INTERVAL: Duration = Duration::from_secs(3600);

/// When a timer ticks, as its attribute says.
#[derive(Clone, Debug)]
pub enum Schedule {
    /// After a fixed time.
    Interval(Duration),
    /// As a cron expression says.
    Cron(Cron),
    /// As the cron expression in this field of each object says.
    Field(FieldPath),
}

/// What becomes of the ticks that have fallen while the timer could not run.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Missed {
    /// The latest of them is made up for.
    #[default]
    Once,
    /// None of them runs.
    Skip,
}

/// A timer's options.
#[derive(Clone, Debug)]
pub struct Timer {
    /// When it ticks.
    pub schedule: Schedule,
    /// The time zone of a cron expression. The default is UTC.
    pub zone: Option<&'static str>,
    /// The field that has an object's own time zone, which wins over `zone`.
    pub zone_field: Option<FieldPath>,
    /// What becomes of missed ticks, if the ticks are stored.
    pub missed: Missed,
    /// The least wait before the first tick.
    pub initial_delay: Duration,
    /// How long the object must have been unchanged.
    pub idle: Option<Duration>,
    /// The interval runs from tick to tick, however long the handler takes.
    pub sharp: bool,
}

/// How far apart one object's ticks are.
#[derive(Clone, Debug)]
pub(crate) enum Period {
    Interval(Duration),
    Cron(Cron),
}

impl Period {
    /// Whether its ticks are far enough apart to be stored in the record.
    pub(super) fn is_stored(&self) -> bool {
        match self {
            Self::Interval(interval) => *interval >= SHORTEST_STORED_INTERVAL,
            Self::Cron(cron) => !cron.matches_within_a_minute(),
        }
    }

    /// Shows when an edit or a release has changed the schedule. It is a stored format.
    pub(super) fn digest(&self) -> Digest {
        let text = match self {
            Self::Interval(interval) => format!("{}ms", interval.as_millis()),
            Self::Cron(cron) => cron.describe(),
        };
        DigestKey::default().salted("").of(Some(&text.into()))
    }

    /// The tick that follows `time`.
    pub(super) fn after(&self, time: Time) -> Time {
        match self {
            Self::Interval(interval) => time + *interval,
            Self::Cron(cron) => Time(cron.next_after(time.0).unwrap_or(u64::MAX)),
        }
    }

    /// The latest tick that has come by `now`, counting on from `tick`.
    pub(super) fn latest(&self, tick: Time, now: Time) -> Time {
        if now < self.after(tick) {
            return tick;
        }
        match self {
            Self::Interval(interval) => {
                let step = (Time(0) + *interval).0.max(1);
                Time(now.0 - now.0.saturating_sub(tick.0) % step)
            }
            Self::Cron(cron) => cron.last_until(now.0).map_or(tick, Time),
        }
    }
}

impl Timer {
    /// A timer with the default options.
    pub fn new(schedule: Schedule) -> Self {
        Self {
            schedule,
            zone: None,
            zone_field: None,
            missed: Missed::default(),
            initial_delay: Duration::ZERO,
            idle: None,
            sharp: false,
        }
    }

    /// Whether the ticks of any object may be stored in its record.
    pub fn may_store_ticks(&self) -> bool {
        match &self.schedule {
            Schedule::Interval(interval) => Period::Interval(*interval).is_stored(),
            Schedule::Cron(cron) => Period::Cron(cron.clone()).is_stored(),
            Schedule::Field(_) => true,
        }
    }

    /// Whether the object lacks the field with its schedule, and so does not tick.
    pub(super) fn lacks_schedule(&self, object: &Object, operator: &OperatorName) -> bool {
        matches!(&self.schedule, Schedule::Field(path) if field(object, path, operator).is_none())
    }

    /// The object's period. The error names the field whose value is invalid.
    pub(super) fn period(
        &self,
        object: &Object,
        operator: &OperatorName,
    ) -> Result<Period, String> {
        let text_in = |path: &FieldPath| match field(object, path, operator).as_deref() {
            None => Ok(None),
            Some(Value::String(text)) => Ok(Some(text.clone())),
            Some(_) => Err(format!("{path} must be a string")),
        };
        let cron = match &self.schedule {
            Schedule::Interval(interval) => return Ok(Period::Interval(*interval)),
            Schedule::Cron(cron) => cron.clone(),
            Schedule::Field(path) => {
                let text = text_in(path)?.unwrap_or_default();
                // Once that year is over, the ticks would stop in silence.
                if text.split_whitespace().count() > 6 {
                    return Err(format!("{path} has more than six fields; leave out the year"));
                }
                Cron::parse(&text).map_err(|why| format!("{path}: {why}"))?
            }
        };
        if let Some(path) = &self.zone_field
            && let Some(zone) = text_in(path)?
        {
            return cron.in_zone(&zone).map(Period::Cron).map_err(|why| format!("{path}: {why}"));
        }
        match self.zone {
            Some(zone) => cron.in_zone(zone).map(Period::Cron).map_err(|why| why.to_string()),
            None => Ok(Period::Cron(cron)),
        }
    }

    /// How far the clock of this timer's ticks is ahead of the steady clock. Cron ticks are worked
    /// out and remembered on the wall clock, so that they move when that clock is set.
    pub(super) fn skew(&self, of_wall_clock: Skew) -> Skew {
        match self.schedule {
            Schedule::Interval(_) => Skew::default(),
            Schedule::Cron(_) | Schedule::Field(_) => of_wall_clock,
        }
    }

    /// How far the wall clock is ahead of the clock of this timer's ticks.
    pub(super) fn skew_of_wall_clock(&self, of_wall_clock: Skew) -> Skew {
        Skew(of_wall_clock.0.saturating_sub(self.skew(of_wall_clock).0))
    }

    /// `crowd` seeds a random offset, so that objects that start together do not all tick together.
    pub(super) fn first_tick(&self, period: &Period, now: Time, crowd: Option<impl Hash>) -> Time {
        let earliest = now + self.initial_delay;
        let offset = crowd.map_or(0.0, fraction);
        match period {
            Period::Interval(interval) => earliest + WIDEST_SPREAD.min(*interval).mul_f64(offset),
            Period::Cron(_) => period.after(earliest),
        }
    }

    /// The tick to wait for in place of `tick`, if the wall clock has been set far back since `tick`
    /// was worked out. The timer would otherwise be silent for as long as that step.
    pub(super) fn tick_after_step_back(
        &self,
        period: &Period,
        tick: Time,
        now: Time,
    ) -> Option<Time> {
        let idle = self.idle.unwrap_or_default();
        let horizon = now + LARGEST_STEP_BACK + self.initial_delay + idle;
        if tick > horizon && tick > period.after(horizon) {
            Some(period.after(now).max(now + idle))
        } else {
            None
        }
    }

    /// The tick after one that was due at `tick` and has ended at `now`. It is in the past if a tick
    /// has fallen meanwhile and is to be made up for.
    pub(super) fn tick_after(&self, period: &Period, tick: Time, now: Time) -> Time {
        let makes_up = self.missed == Missed::Once && period.is_stored();
        match period {
            Period::Interval(_) if !self.sharp => period.after(now),
            _ if makes_up => period.after(tick),
            _ => period.after(period.latest(tick, now)),
        }
    }
}

/// The value of a field. A null counts as absent.
fn field<'o>(
    object: &'o Object,
    path: &FieldPath,
    operator: &OperatorName,
) -> Option<Cow<'o, Value>> {
    object.field(path, operator).filter(|value| !value.is_null())
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Period = Period::Interval(Duration::from_secs(1));

    fn timer(sharp: bool) -> Timer {
        Timer { sharp, ..Timer::new(Schedule::Interval(Duration::from_secs(1))) }
    }

    #[test]
    fn a_sharp_timer_keeps_its_beat_and_skips_missed_ticks() {
        assert_eq!(timer(true).tick_after(&SECOND, Time(500), Time(800)), Time(1500));
        assert_eq!(timer(true).tick_after(&SECOND, Time(500), Time(3700)), Time(4500));
        assert_eq!(timer(false).tick_after(&SECOND, Time(500), Time(800)), Time(1800));
    }

    #[test]
    #[cfg(feature = "cron")]
    fn cron_starts_afresh_only_after_a_large_step_back() {
        let hour = |count: u64| Time(count * 3_600_000);
        let cron = |text: &str| Period::Cron(Cron::parse(text).unwrap());
        let after_step = |period, tick, now| timer(false).tick_after_step_back(&period, tick, now);
        assert_eq!(after_step(cron("0 * * * *"), hour(100), hour(97)), None);
        assert_eq!(after_step(cron("0 * * * *"), hour(100), hour(50)), Some(hour(51)));
        assert_eq!(after_step(cron("0 0 * * *"), hour(48), hour(25)), None);
    }

    #[test]
    fn timers_that_start_together_are_spread_evenly() {
        let mut tenths = [0; 10];
        for seed in 0..5000 {
            tenths[timer(false).first_tick(&SECOND, Time(0), Some(seed)).0 as usize / 100] += 1;
        }
        assert!(tenths.iter().all(|count| (400..600).contains(count)), "{tenths:?}");
    }
}
