//! A handler's `concurrency` and `rate`. An object that must wait holds a ticket, and no worker.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use operator_core::{planner::Limits, syntax::schedule::Rate};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Priority, Queue, StoreEntry, fair::FairQueue};

pub(crate) struct Limiter {
    concurrency: usize,
    rate: Option<Rate>,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// It may hold tickets that were dropped, or granted from another place in it.
    queue: FairQueue<Weak<Ticket>>,
    waiting: usize,
    /// Tickets whose call has yet to start. They count against both limits.
    granted: usize,
    running: usize,
    /// When the calls of the last period started.
    starts: VecDeque<Instant>,
}

/// An object's claim to one call. Dropping it frees its place.
pub(crate) struct Ticket {
    limiter: Arc<Limiter>,
    entry: Weak<StoreEntry>,
    /// Locked after the limiter's state.
    stage: Mutex<Stage>,
    /// It has lost its place once, and keeps the next.
    has_missed: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Waiting(Priority),
    /// It keeps its place while another handler of its object runs, and is passed over if its turn
    /// comes.
    Busy(Priority),
    /// That has happened.
    Missed,
    Granted,
    Running,
}

impl Limiter {
    pub(crate) fn new(Limits { concurrency, rate, .. }: Limits) -> Option<Arc<Self>> {
        (concurrency.is_some() || rate.is_some()).then(|| {
            let concurrency = concurrency.map_or(usize::MAX, |most| most as usize);
            Arc::new(Self { concurrency, rate, state: Mutex::default(), changed: Notify::new() })
        })
    }

    pub(crate) fn ticket(
        self: &Arc<Self>,
        entry: &Arc<StoreEntry>,
        priority: Priority,
    ) -> Arc<Ticket> {
        let mut state = self.state.lock();
        let is_free = state.waiting == 0 && self.has_room(&mut state);
        let stage = Mutex::new(if is_free { Stage::Granted } else { Stage::Waiting(priority) });
        let ticket = Arc::new(Ticket {
            limiter: self.clone(),
            entry: Arc::downgrade(entry),
            stage,
            has_missed: false.into(),
        });
        if is_free {
            state.granted += 1;
            return ticket;
        }
        state.waiting += 1;
        if state.queue.len() > 4 * state.waiting {
            state.queue.retain(|ticket| ticket.strong_count() > 0);
        }
        state.queue.push(entry, priority, Arc::downgrade(&ticket));
        self.changed.notify_one();
        ticket
    }

    fn has_room(&self, state: &mut State) -> bool {
        let fits_rate = self.rate.is_none_or(|Rate { count, period }| {
            while state.starts.front().is_some_and(|start| start.elapsed() >= period) {
                state.starts.pop_front();
            }
            state.starts.len() + state.granted < count as usize
        });
        fits_rate && state.running + state.granted < self.concurrency
    }

    /// Grants tickets as room comes free, and queues their objects.
    pub(crate) async fn run(&self, queue: &Queue) -> ! {
        loop {
            // Dropped after the lock is released, since dropping a ticket takes it.
            let mut popped = Vec::new();
            let expiry = {
                let mut state = self.state.lock();
                while self.has_room(&mut state)
                    && let Some((ticket, _)) = state.queue.pop()
                {
                    let Some(ticket) = ticket.upgrade() else { continue };
                    let stage = *ticket.stage.lock();
                    match stage {
                        Stage::Waiting(_) => {
                            *ticket.stage.lock() = Stage::Granted;
                            state.waiting -= 1;
                            state.granted += 1;
                        }
                        Stage::Busy(_) => *ticket.stage.lock() = Stage::Missed,
                        Stage::Missed | Stage::Granted | Stage::Running => {}
                    }
                    popped.push(ticket);
                }
                let oldest = state.starts.front().filter(|_| state.waiting > 0);
                oldest
                    .zip(self.rate)
                    .map(|(start, rate)| rate.period.saturating_sub(start.elapsed()))
            };
            for entry in popped.into_iter().filter_map(|ticket| ticket.entry.upgrade()) {
                // Its place is unused until it has a worker.
                queue.wake(&entry, Priority::Live);
            }
            match expiry {
                Some(wait) => drop(tokio::time::timeout(wait, self.changed.notified()).await),
                None => self.changed.notified().await,
            }
        }
    }
}

impl Ticket {
    /// If it is not granted, it moves up to `priority`.
    pub(crate) fn is_granted(self: &Arc<Self>, entry: &StoreEntry, priority: Priority) -> bool {
        let mut state = self.limiter.state.lock();
        let mut stage = self.stage.lock();
        match *stage {
            Stage::Granted | Stage::Running => return true,
            Stage::Waiting(known) | Stage::Busy(known) if known <= priority => {
                *stage = Stage::Waiting(known)
            }
            Stage::Waiting(_) | Stage::Busy(_) | Stage::Missed => {
                self.has_missed.fetch_or(*stage == Stage::Missed, Ordering::Relaxed);
                *stage = Stage::Waiting(priority);
                state.queue.push(entry, priority, Arc::downgrade(self));
                self.limiter.changed.notify_one();
            }
        }
        false
    }

    /// Notes that another handler of the object starts. It may take long, and others should not
    /// wait for that.
    pub(crate) fn set_busy(&self) {
        let mut state = self.limiter.state.lock();
        let mut stage = self.stage.lock();
        match *stage {
            _ if self.has_missed.load(Ordering::Relaxed) => {}
            Stage::Waiting(priority) => *stage = Stage::Busy(priority),
            Stage::Granted => {
                *stage = Stage::Missed;
                state.granted -= 1;
                state.waiting += 1;
                self.limiter.changed.notify_one();
            }
            Stage::Busy(_) | Stage::Missed | Stage::Running => {}
        }
    }

    /// Notes that the call of a granted ticket starts.
    pub(crate) fn start(&self) {
        let mut state = self.limiter.state.lock();
        *self.stage.lock() = Stage::Running;
        state.granted -= 1;
        state.running += 1;
        if self.limiter.rate.is_some() {
            state.starts.push_back(Instant::now());
            self.limiter.changed.notify_one();
        }
    }
}

/// It only notifies, since it may run under an entry's lock.
impl Drop for Ticket {
    fn drop(&mut self) {
        let mut state = self.limiter.state.lock();
        match self.stage.get_mut() {
            Stage::Waiting(_) | Stage::Busy(_) | Stage::Missed => state.waiting -= 1,
            Stage::Granted => state.granted -= 1,
            Stage::Running => state.running -= 1,
        }
        self.limiter.changed.notify_one();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::FutureExt;

    use super::*;
    use crate::store::ResourceIndex;

    #[tokio::test(start_paused = true)]
    async fn no_limit_is_exceeded_and_no_ticket_is_left_waiting() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (most, rate) =
                (rng.u32(1..4), Rate { count: rng.u32(1..5), period: Duration::from_secs(1) });
            let limits = Limits { concurrency: Some(most), rate: Some(rate), debounce: None };
            let (limiter, queue) = (Limiter::new(limits).unwrap(), Arc::new(Queue::default()));
            let (own, own_queue) = (limiter.clone(), queue.clone());
            let task = tokio::spawn(async move { own.run(&own_queue).await });
            let (mut waiting, mut running, mut starts) = (Vec::new(), Vec::new(), Vec::new());
            let mut busy = Vec::new();
            for step in 0.. {
                if step < 40 {
                    let entry = Arc::new(StoreEntry::new(
                        ResourceIndex(0),
                        format!("{}/a", step % 3).into(),
                    ));
                    waiting.push((limiter.ticket(&entry, Priority::Backlog), entry.clone()));
                    queue.wake(&entry, Priority::Live);
                } else if waiting.is_empty() {
                    break;
                }
                assert!(step < 2000, "seed {seed}: {} never ran", waiting.len());
                busy.extract_if(.., |_| rng.bool())
                    .for_each(|entry| queue.wake(&entry, Priority::Live));
                // As a worker would, it looks only at the objects that were queued.
                while let Some(entry) = queue.next().now_or_never() {
                    queue.release(&entry, None);
                    let Some(at) = waiting.iter().position(|(_, own)| Arc::ptr_eq(own, &entry))
                    else {
                        continue;
                    };
                    if rng.u8(..8) == 0 {
                        waiting.remove(at);
                    } else if rng.u8(..4) == 0 {
                        waiting[at].0.set_busy();
                        busy.push(entry);
                    } else if waiting[at]
                        .0
                        .is_granted(&entry, [Priority::Live, Priority::Backlog][rng.usize(..2)])
                    {
                        waiting[at].0.start();
                        running.push(waiting.remove(at));
                        starts.push(Instant::now());
                    }
                }
                assert!(running.len() <= most as usize, "seed {seed}");
                running.retain(|_| rng.bool());
                tokio::time::sleep(Duration::from_millis(rng.u64(1..200))).await;
            }
            let mut windows = starts.windows(rate.count as usize + 1);
            assert!(windows.all(|all| all[all.len() - 1] - all[0] >= rate.period), "seed {seed}");
            task.abort();
        }
    }
}
