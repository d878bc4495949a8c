//! Which tick of a timer is due.
//!
//! The `wake` in a timer's entry is the tick that is under way, or else the one that comes next. When
//! a later tick comes while that tick is unfinished:
//!
//! | The unfinished tick | The later tick |
//! |---|---|
//! | Has not begun, as after downtime | Takes its place, so only the latest is made up for |
//! | Is being retried | Takes its place, and goes on with its count of failures |
//! | Has failed for good | Starts afresh |
//! | Is `Waiting`, as for its Job | Follows once that tick has finished |

use super::Evaluation;
use crate::{
    json::digest::DigestKey,
    planner::{Cause, Handler, HandlerIndex, Timer, input::FilterResult, timer::Period},
    stored::record::Entry,
    time::Time,
};

impl Evaluation<'_, '_> {
    /// `may_tick` is false while a create handler is unfinished.
    pub(super) fn timer(
        &mut self,
        index: HandlerIndex,
        handler: &Handler,
        timer: &Timer,
        may_tick: bool,
    ) {
        let filter_result = self.filter_result(handler);
        if filter_result != FilterResult::Matches {
            return self.stop_timer(handler, &filter_result);
        }
        if !may_tick {
            return;
        }
        let period = match timer.period(self.object, &self.planner.rules.operator) {
            Ok(period) => period,
            Err(why) => return self.offer_invalid_schedule(index, handler, why),
        };
        let now = timer.skew(self.planner.skew).to_wall(self.planner.now);
        if self.planner.memory.handlers.get(handler).is_none_or(|entry| entry.wake.is_none()) {
            self.planner.start_timer(handler, timer, &period);
        }
        self.follow_schedule(handler, timer, &period, now);
        self.wait_for_idleness(handler, timer, now);
        self.catch_up(handler, timer, &period, now);
        self.offer(index, Cause::Timer);
        self.planner.store_ticks(handler, timer, &period, None);
    }

    /// A timer that matches again starts from then, and makes up for nothing.
    fn stop_timer(&mut self, handler: &Handler, filter_result: &FilterResult) {
        let forgets_ticks = match filter_result {
            // An object that this timer has never selected may be another installation's.
            FilterResult::NotSelected => {
                self.planner.memory.handlers.has(handler) || handler.configured_selectors.is_none()
            }
            FilterResult::NotMatched => true,
            // The ticks that an object misses while it does not decode are made up for.
            FilterResult::Unknown(_) | FilterResult::Matches => false,
        };
        self.planner.memory.handlers.remove(handler);
        if forgets_ticks {
            self.planner.set_ticks(handler, None);
        }
    }

    /// Offers one attempt at once, which fails for good with the message `why`.
    fn offer_invalid_schedule(&mut self, index: HandlerIndex, handler: &Handler, why: String) {
        let schedule = Some(DigestKey::default().salted("").of(Some(&why.into())));
        let entry = self.planner.memory.handlers.entry(handler);
        if entry.schedule != schedule {
            entry.schedule = schedule;
            entry.wake = None;
            entry.open = None;
        }
        self.offer(index, Cause::Timer);
    }

    /// A new schedule starts from now, so an edit causes no tick. A tick that is due already and has
    /// not failed is finished first, and the entry has the old schedule until then.
    fn follow_schedule(&mut self, handler: &Handler, timer: &Timer, period: &Period, now: Time) {
        let schedule = Some(period.digest());
        let entry = self.planner.memory.handlers.entry(handler);
        let Some(tick) = entry.wake else { return };
        let begun = entry.open.as_ref().and_then(|open| open.tick);
        let has_failed = begun.is_some_and(|begun| !begun.is_waiting);
        if entry.schedule != schedule && (tick > now || has_failed) {
            entry.schedule = schedule;
            entry.open = None;
            entry.done &= !has_failed;
            entry.wake = Some(match period {
                // A longer interval must not put off a tick that is about to come.
                Period::Interval(_) if !has_failed => period.after(now).min(tick),
                _ => period.after(now),
            });
        } else if let Some(sooner) = timer.tick_after_step_back(period, tick, now) {
            entry.wake = Some(sooner);
        }
    }

    /// With the option `idle`, each change of the object puts off a tick that is not `Waiting`.
    fn wait_for_idleness(&mut self, handler: &Handler, timer: &Timer, now: Time) {
        let Some(idle) = timer.idle else { return };
        let input = Some(self.planner.rules.input(handler, self.object));
        let idle_at = self.planner.now + idle;
        let is_stored = self.planner.memory.handlers.record().ticks_of(&handler.key).is_some();
        let entry = self.planner.memory.handlers.entry(handler);
        let is_first_sight = entry.digest.is_none();
        if std::mem::replace(&mut entry.digest, input) == input || is_waiting(entry) {
            return;
        }
        if is_first_sight && is_stored && entry.wake <= Some(now) {
            // The last process may have died in this tick, so the tick keeps its time and its key.
            entry.open.get_or_insert_default().next = Some(idle_at);
        } else {
            entry.wake = entry.wake.max(Some(now + idle));
        }
    }

    /// Moves on to the latest tick that has come, by the table at the top of the file.
    fn catch_up(&mut self, handler: &Handler, timer: &Timer, period: &Period, now: Time) {
        let entry = self.planner.memory.handlers.entry(handler);
        let Some(tick) = entry.wake else { return };
        if is_waiting(entry) || entry.schedule != Some(period.digest()) {
            return;
        }
        let latest = if tick < now { period.latest(tick, now) } else { tick };
        entry.wake = Some(latest);
        if latest > tick {
            entry.open.take_if(|open| open.parked);
            if let Some(open) = &mut entry.open {
                open.tick = None;
            }
        }
        if entry.open.as_ref().is_some_and(|open| open.parked) {
            let next = timer.skew(self.planner.skew).to_steady(period.after(latest));
            self.due.wake = Time::sooner(self.due.wake, Some(next));
        }
    }
}

fn is_waiting(entry: &Entry) -> bool {
    entry.open.as_ref().and_then(|open| open.tick).is_some_and(|tick| tick.is_waiting)
}
