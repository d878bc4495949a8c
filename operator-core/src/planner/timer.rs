//! When a timer ticks.

use std::{hash::Hash, time::Duration};

use crate::{
    backoff::fraction,
    syntax::cron::Cron,
    time::{Skew, Time},
};

/// Caps the spread of first ticks. With more, an operator that restarts often would never reach
/// some objects.
const WIDEST_SPREAD: Duration = Duration::from_secs(60);

/// If the wall clock is set back by more than this, its earlier time was wrong, and cron ticks start
/// afresh. After a smaller step, no tick is repeated. Vixie cron has the same limit.
const LARGEST_STEP_BACK: Duration = Duration::from_secs(3 * 3600);

/// How far apart ticks are.
#[derive(Clone, Debug)]
pub enum Period {
    /// A fixed time.
    Interval(Duration),
    /// As a cron expression says.
    Cron(Cron),
}

/// A timer's options.
#[derive(Clone, Debug)]
pub struct Timer {
    /// How far apart ticks are.
    pub period: Period,
    /// The least wait before the first.
    pub initial_delay: Duration,
    /// How long the object must have been unchanged.
    pub idle: Option<Duration>,
    /// The interval runs from tick to tick, however long the handler takes.
    pub sharp: bool,
}

impl Timer {
    /// How far the clock of this timer's ticks is ahead of the steady clock. Cron ticks are worked
    /// out and remembered on the wall clock, so that they move when that clock is set.
    pub(super) fn skew(&self, of_wall_clock: Skew) -> Skew {
        match self.period {
            Period::Interval(_) => Skew::default(),
            Period::Cron(_) => of_wall_clock,
        }
    }

    /// `crowd` seeds a random offset, so that objects that start together do not all tick together.
    pub(super) fn first_tick(&self, now: Time, crowd: Option<impl Hash>) -> Time {
        let earliest = now + self.initial_delay;
        let offset = crowd.map_or(0.0, fraction);
        match &self.period {
            Period::Interval(interval) => earliest + WIDEST_SPREAD.min(*interval).mul_f64(offset),
            Period::Cron(_) => self.next_tick(earliest, earliest),
        }
    }

    /// The tick to wait for in place of `tick`, if the wall clock has been set far back since `tick`
    /// was worked out. The timer would otherwise be silent for as long as that step.
    pub(super) fn tick_after_step_back(&self, tick: Time, now: Time) -> Option<Time> {
        let Period::Cron(_) = self.period else { return None };
        let idle = self.idle.unwrap_or_default();
        let horizon = now + LARGEST_STEP_BACK + self.initial_delay + idle;
        if tick > horizon && tick > self.next_tick(horizon, horizon) {
            Some(self.next_tick(now, now).max(now + idle))
        } else {
            None
        }
    }

    /// The tick after one that was due at `tick` and ended at `now`. Missed ticks are skipped.
    pub(super) fn next_tick(&self, tick: Time, now: Time) -> Time {
        match &self.period {
            Period::Interval(interval) if self.sharp => {
                let step = (Time(0) + *interval).0.max(1);
                Time(now.0.saturating_add(step - now.0.saturating_sub(tick.0) % step))
            }
            Period::Interval(interval) => now + *interval,
            Period::Cron(cron) => Time(cron.next_after(now.0).unwrap_or(u64::MAX)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn every_second(sharp: bool) -> Timer {
        Timer {
            period: Period::Interval(Duration::from_secs(1)),
            initial_delay: Duration::ZERO,
            idle: None,
            sharp,
        }
    }

    #[test]
    fn a_sharp_timer_keeps_its_beat_and_skips_missed_ticks() {
        assert_eq!(every_second(true).next_tick(Time(500), Time(800)), Time(1500));
        assert_eq!(every_second(true).next_tick(Time(500), Time(3700)), Time(4500));
        assert_eq!(every_second(false).next_tick(Time(500), Time(800)), Time(1800));
    }

    #[test]
    #[cfg(feature = "cron")]
    fn cron_starts_afresh_only_after_a_large_step_back() {
        let hour = |count: u64| Time(count * 3_600_000);
        let cron = |text: &str| Timer {
            period: Period::Cron(Cron::parse(text).unwrap()),
            ..every_second(false)
        };
        assert_eq!(cron("0 * * * *").tick_after_step_back(hour(100), hour(97)), None);
        assert_eq!(cron("0 * * * *").tick_after_step_back(hour(100), hour(50)), Some(hour(51)));
        assert_eq!(cron("0 0 * * *").tick_after_step_back(hour(48), hour(25)), None);
        assert_eq!(every_second(false).tick_after_step_back(hour(100), hour(50)), None);
    }

    #[test]
    fn timers_that_start_together_are_spread_evenly() {
        let mut tenths = [0; 10];
        (0..5000).for_each(|seed| {
            tenths[every_second(false).first_tick(Time(0), Some(seed)).0 as usize / 100] += 1
        });
        assert!(tenths.iter().all(|count| (400..600).contains(count)), "{tenths:?}");
    }
}
