//! Keeps a timer's entry, which is only in memory, and its stored [`Ticks`] in step.
//!
//! The entry is read from the record when this process first sees the timer. From then on the record
//! follows the entry. `due/timer.rs` explains the entry.

use crate::{
    planner::{Handler, HandlerKind, Missed, Planner, Run, Tick, Timer, timer::Period},
    stored::{
        record::{Entry, Progress, Record},
        ticks::{BegunTick, TickTrouble, Ticks},
    },
    time::Time,
};

impl Planner<'_> {
    /// Gives a timer its entry: from the stored ticks if there are any, and else with its first tick.
    pub(crate) fn start_timer(&mut self, handler: &Handler, timer: &Timer, period: &Period) {
        let now = timer.skew(self.skew).to_wall(self.now);
        let entry = match self.memory.handlers.record().ticks_of(&handler.key) {
            Some(stored) => self.entry_from(stored, handler, timer, period),
            None => Entry {
                wake: Some(self.first_tick(handler, timer, period, now)),
                schedule: Some(period.digest()),
                ..Entry::default()
            },
        };
        *self.memory.handlers.entry(handler) = entry;
    }

    fn first_tick(&self, handler: &Handler, timer: &Timer, period: &Period, now: Time) -> Time {
        let sighting = &self.memory.sighting;
        // An earlier release has handled the object and stored no ticks. An upgrade is no reason to
        // tick, so a long interval counts from now.
        if period.is_stored() && sighting.is_as_at_start() && self.memory.handlers.stored_seq() > 0
        {
            return period.after(now).max(timer.first_tick(period, now, None::<()>));
        }
        let seed = (self.object.uid(), &handler.key);
        timer.first_tick(period, now, if sighting.existed_at_start() { Some(seed) } else { None })
    }

    fn entry_from(
        &self,
        stored: &Ticks,
        handler: &Handler,
        timer: &Timer,
        period: &Period,
    ) -> Entry {
        let on_own_clock = |time| timer.skew_of_wall_clock(self.skew).to_steady(time);
        let now = timer.skew(self.skew).to_wall(self.now);
        let mut tick = on_own_clock(stored.next);
        let is_missed = tick <= now;
        let is_overtaken = period.latest(tick, now) > tick;
        let mut open = None;
        match &stored.trouble {
            Some(TickTrouble::Waiting) => {
                let tick = Some(BegunTick { scheduled: stored.next, is_waiting: true });
                open = Some(Progress { waiting: true, tick, ..Progress::default() });
            }
            Some(TickTrouble::Retrying) if !is_overtaken => {
                let tick = Some(BegunTick { scheduled: stored.next, is_waiting: false });
                open = Some(Progress { tick, ..Progress::default() });
            }
            Some(TickTrouble::Failed { error, reason }) if !is_missed => {
                tick = stored.last.map_or(now, on_own_clock);
                open = Some(Progress {
                    input: Some(self.rules.input(handler, self.object)),
                    error: Some(error.clone()),
                    reason: reason.clone(),
                    failures: 1,
                    parked: true,
                    tick: stored.last.map(|scheduled| BegunTick { scheduled, is_waiting: false }),
                    ..Progress::default()
                });
            }
            _ if is_missed && timer.missed == Missed::Skip => {
                tick = period.after(period.latest(tick, now));
            }
            _ => {}
        }
        Entry {
            done: stored.last.is_some() && stored.trouble.is_none(),
            wake: Some(tick),
            schedule: Some(stored.schedule),
            open: open.map(Box::new),
            ..Entry::default()
        }
    }

    /// The tick that the handler's next attempt is for. `None` if the handler is no timer.
    pub(crate) fn tick_for(&self, handler: &Handler) -> Option<Result<Tick, String>> {
        let HandlerKind::Timer(timer) = &handler.kind else { return None };
        let period = match timer.period(self.object, &self.rules.operator) {
            Ok(period) => period,
            Err(why) => return Some(Err(why)),
        };
        let due = self.memory.handlers.get(handler)?.wake?;
        let begun = self.memory.handlers.progress(handler).and_then(|open| open.tick);
        let scheduled = match (begun, &period) {
            (Some(begun), _) => begun.scheduled,
            // `idle` has put the tick off, perhaps by another time after a restart.
            (None, Period::Cron(cron)) if timer.idle.is_some() => {
                cron.last_until(due.0).map_or(due, Time)
            }
            _ => timer.skew_of_wall_clock(self.skew).to_wall(due),
        };
        Some(Ok(Tick { scheduled, due, period }))
    }

    /// Stores what an attempt has done to a timer's entry.
    pub(crate) fn store_ticks_after(&mut self, run: &Run) {
        let handler = &self.rules.handlers[run.handler];
        if let HandlerKind::Timer(timer) = &handler.kind
            && let Some(Ok(tick)) = &run.tick
        {
            if let Some(open) = &mut self.memory.handlers.entry(handler).open {
                open.tick = Some(BegunTick { scheduled: tick.scheduled, is_waiting: open.waiting });
            }
            let has_ended = self.memory.handlers.progress(handler).is_none_or(|open| open.parked);
            let ended = if has_ended { Some(tick.scheduled) } else { None };
            self.store_ticks(handler, timer, &tick.period, ended);
        }
    }

    /// Makes the record say what the timer's entry says. `ended` is a tick that has just ended.
    pub(crate) fn store_ticks(
        &mut self,
        handler: &Handler,
        timer: &Timer,
        period: &Period,
        ended: Option<Time>,
    ) {
        if !period.is_stored() {
            return self.set_ticks(handler, None);
        }
        let handlers = &self.memory.handlers;
        let Some(Entry { wake: Some(tick), open, schedule, .. }) = handlers.get(handler) else {
            return;
        };
        let stored = handlers.record().ticks_of(&handler.key);
        let on_wall_clock = |time| timer.skew_of_wall_clock(self.skew).to_wall(time);
        let begun = open.as_ref().and_then(|open| open.tick);
        let mut next = begun.map_or(on_wall_clock(*tick), |begun| begun.scheduled);
        let trouble = match open.as_deref() {
            None => None,
            Some(Progress { parked: true, error, reason, .. }) => {
                next = on_wall_clock(period.after(*tick));
                let error = error.clone().unwrap_or_default();
                Some(TickTrouble::Failed { error, reason: reason.clone() })
            }
            Some(Progress { waiting: true, .. }) => Some(TickTrouble::Waiting),
            Some(Progress { error: Some(_), .. }) => Some(TickTrouble::Retrying),
            // The next attempt is about to begin. Until it has ended, the stored trouble still holds,
            // so that a tick that is woken and fails as before costs no write.
            Some(_) if stored.is_some_and(|stored| stored.trouble.is_some()) => return,
            Some(_) => None,
        };
        let ticks = Ticks {
            schedule: schedule.unwrap_or_else(|| period.digest()),
            last: ended.or(stored.and_then(|stored| stored.last)),
            next,
            trouble,
        };
        self.set_ticks(handler, Some(ticks));
    }

    pub(crate) fn set_ticks(&mut self, handler: &Handler, ticks: Option<Ticks>) {
        let handlers = &mut self.memory.handlers;
        if handlers.record().ticks_of(&handler.key) != ticks.as_ref() {
            handlers.record_mut().set_ticks(&handler.key, ticks);
            handlers.need_record();
            handlers.mark_record_behind();
        }
    }

    /// Another process has written `record`. A timer whose ticks it has changed is read from it anew.
    pub(super) fn forget_timers_that_differ_from(&mut self, record: &Record) {
        for handler in self.rules.of_kind(|kind| matches!(kind, HandlerKind::Timer(_))) {
            let known = self.memory.handlers.record().ticks_of(&handler.key);
            if record.ticks_of(&handler.key) != known {
                self.memory.handlers.remove(handler);
            }
        }
    }

    /// The ticks that fall during a pause are missed. So each timer that is to skip them is read from
    /// the record anew when the pause ends.
    pub(crate) fn forget_timers_that_skip(&mut self) {
        let skips = |kind: &HandlerKind| matches!(kind, HandlerKind::Timer(it) if it.missed == Missed::Skip);
        for handler in self.rules.of_kind(skips) {
            self.memory.handlers.remove(handler);
        }
    }

    /// The earliest time on the wall clock after which one of the object's ticks is overdue. That is
    /// the tick's own time until an attempt has ended, and then the time of the tick that follows.
    pub(crate) fn tick_overdue_after(&self) -> Option<Time> {
        if self.lifecycle.is_deleted() {
            return None;
        }
        let mut earliest = None;
        for handler in &self.rules.handlers {
            let HandlerKind::Timer(timer) = &handler.kind else { continue };
            let handlers = &self.memory.handlers;
            let has_begun = handlers.progress(handler).is_some_and(|open| open.tick.is_some());
            let on_wall_clock = |time| timer.skew_of_wall_clock(self.skew).to_wall(time);
            let time = match handlers.get(handler).and_then(|entry| entry.wake) {
                Some(tick) if !has_begun => Some(on_wall_clock(tick)),
                Some(tick) => {
                    let period = timer.period(self.object, &self.rules.operator).ok();
                    period.map(|period| on_wall_clock(period.after(tick)))
                }
                // The object is paused or does not decode, or its schedule has become invalid.
                None if handler.filter.selects(self.object) => {
                    handlers.record().ticks_of(&handler.key).map(|stored| stored.next)
                }
                None => None,
            };
            earliest = Time::sooner(earliest, time);
        }
        earliest
    }
}
