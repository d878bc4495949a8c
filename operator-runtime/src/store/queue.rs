//! Which object gets a worker next. An object is queued once, and worked on by one worker at a time.

use std::{
    collections::{BTreeMap, VecDeque},
    pin::pin,
    sync::Arc,
};

use operator_core::time::Time;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{Lane, Slot, SlotState, Standing};
use crate::clock;

/// Live changes get this many turns for each one of the rest, which therefore never starve.
const LIVE_TURNS: usize = 8;

#[derive(Default)]
struct Lanes {
    waiting: [VecDeque<Arc<Slot>>; 3],
    served: usize,
}

impl Lanes {
    fn take(&mut self) -> Option<(Arc<Slot>, Lane)> {
        use Lane::{Backlog, Live, Timed};
        if self.waiting.iter().all(VecDeque::is_empty) {
            return None;
        }
        self.served = self.served.wrapping_add(1);
        let order: &[Lane] = match (self.served % (LIVE_TURNS + 1), self.served % 2) {
            (0, 0) => &[Timed, Backlog, Live],
            (0, _) => &[Backlog, Timed, Live],
            (_, 0) => &[Live, Timed, Backlog],
            _ => &[Live, Backlog, Timed],
        };
        order.iter().find_map(|lane| Some((self.waiting[*lane as usize].pop_front()?, *lane)))
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    lanes: Mutex<Lanes>,
    work: Notify,
    alarms: Mutex<BTreeMap<(Time, usize), Arc<Slot>>>,
    earlier_alarm: Notify,
}

impl Queue {
    pub(crate) fn wake(&self, slot: &Arc<Slot>, lane: Lane) {
        {
            let SlotState { standing, queued_at, .. } = &mut *slot.lock();
            if *standing == Standing::Idle {
                *queued_at = clock::now();
            }
            match standing {
                Standing::Running(again) => {
                    return *again = Some(again.map_or(lane, |known| known.min(lane)));
                }
                Standing::Queued(known) if *known <= lane => return,
                // An entry in a slower lane stays there, and is skipped when it comes up.
                _ => *standing = Standing::Queued(lane),
            }
        }
        self.lanes.lock().waiting[lane as usize].push_back(slot.clone());
        self.work.notify_one();
    }

    /// The next object to work on.
    pub(crate) async fn next(&self) -> Arc<Slot> {
        loop {
            if let Some(slot) = self.take() {
                return slot;
            }
            let mut notified = pin!(self.work.notified());
            notified.as_mut().enable();
            match self.take() {
                Some(slot) => return slot,
                None => notified.await,
            }
        }
    }

    fn take(&self) -> Option<Arc<Slot>> {
        loop {
            let (slot, lane) = self.lanes.lock().take()?;
            let mut state = slot.lock();
            if state.standing == Standing::Queued(lane) {
                state.standing = Standing::Running(None);
                drop(state);
                return Some(slot);
            }
        }
    }

    /// A worker is done with `slot` until `alarm`, unless it was woken meanwhile.
    pub(crate) fn release(&self, slot: &Arc<Slot>, alarm: Option<Time>) {
        let mut state = slot.lock();
        let earlier = std::mem::replace(&mut state.alarm, alarm);
        if earlier != alarm {
            let id = Arc::as_ptr(slot).addr();
            let mut alarms = self.alarms.lock();
            earlier.and_then(|time| alarms.remove(&(time, id)));
            if let Some(time) = alarm {
                if alarms.first_key_value().is_none_or(|((first, _), _)| time < *first) {
                    self.earlier_alarm.notify_one();
                }
                alarms.insert((time, id), slot.clone());
            }
        }
        if let Standing::Running(Some(lane)) = std::mem::take(&mut state.standing) {
            drop(state);
            self.wake(slot, lane);
        }
    }

    /// Queues objects as their alarms come due.
    pub(crate) async fn ring_alarms(&self) -> ! {
        loop {
            let now = clock::now();
            let (due, next) = {
                let mut alarms = self.alarms.lock();
                let due: Vec<_> = alarms.extract_if(..=(now, usize::MAX), |_, _| true).collect();
                (due, alarms.first_key_value().map(|((time, _), _)| *time))
            };
            for ((time, _), slot) in due {
                slot.lock().alarm.take_if(|alarm| *alarm == time);
                self.wake(&slot, Lane::Timed);
            }
            tokio::select! {
                () = clock::sleep_until(next) => {}
                () = self.earlier_alarm.notified() => {}
            }
        }
    }
}
