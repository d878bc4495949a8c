//! Enforces one handler's `concurrency` and `rate` across all objects.
//!
//! Say a handler has `concurrency = 2`, and a thousand objects are due. If each waited inside a
//! worker, no worker would be left for other handlers. So an object takes a [`Ticket`] and gives up
//! its worker. When there is room, [`Limiter::run`] grants the ticket and queues the object again.
//! The worker uses its tickets in `worker/limits.rs`.

use std::{
    collections::VecDeque,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use operator_core::{planner::Limits, syntax::schedule::Rate};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{Priority, Queue, StoreEntry, fair::FairQueue};

/// When a ticket is dropped, a dead pointer stays in `State::line`. The dead pointers are cleared
/// out once the line is this many times as long as the number of waiting tickets.
const PLACES_PER_WAITING_TICKET: usize = 4;

/// The limits of one handler, and the objects that wait for them.
pub(crate) struct Limiter {
    concurrency: usize,
    rate: Option<Rate>,
    state: Mutex<State>,
    /// Tells `run` to look again at what can be granted.
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The tickets in the order of their turns. A ticket that is dropped, or that moves up to a
    /// more urgent priority, leaves a stale item in the line, which is skipped when its turn comes.
    line: FairQueue<Weak<Ticket>>,
    /// How many tickets are `Waiting`, `Busy` or `Missed`.
    waiting: usize,
    /// How many tickets are `Granted`. They count against both limits.
    granted: usize,
    /// How many tickets are `Running`.
    running: usize,
    /// When the calls in the last period of the rate started, oldest first.
    starts: VecDeque<Instant>,
}

/// An object's claim to one call of the handler. Dropping the ticket, in any stage, ends the claim.
pub(crate) struct Ticket {
    limiter: Arc<Limiter>,
    entry: Weak<StoreEntry>,
    /// Take this lock after `Limiter::state`, never before.
    stage: Mutex<Stage>,
    /// The ticket has missed a turn, so it never becomes `Busy` again. Otherwise an object whose
    /// other handlers run all the time would miss every turn.
    has_missed: AtomicBool,
}

/// A ticket starts as `Granted` if there is room and nobody waits, and otherwise as `Waiting`.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The ticket is in the line, at this priority.
    ///
    /// - To `Granted`: its turn comes.
    /// - To `Busy`: another handler of the object starts.
    Waiting(Priority),

    /// The ticket is in the line, but the object is running another handler and could not use it.
    ///
    /// - To `Waiting`, without losing its place: the object asks for the ticket again.
    /// - To `Missed`: its turn comes before the object has asked again.
    Busy(Priority),

    /// The turn went to the next ticket, because the object was running another handler.
    ///
    /// - To `Waiting`, at the back of the line: the object asks for the ticket again.
    Missed,

    /// Room is reserved for the call, and the object waits for a worker.
    ///
    /// - To `Running`: the call starts.
    /// - To `Missed`: another handler of the object starts first.
    Granted,

    /// The handler is running. The worker drops the ticket when the call ends.
    Running,
}

impl Limiter {
    /// Makes the limiter of a handler. Returns `None` if the handler has neither limit.
    pub(crate) fn new(limits: Limits) -> Option<Arc<Self>> {
        if limits.concurrency.is_none() && limits.rate.is_none() {
            return None;
        }
        Some(Arc::new(Self {
            concurrency: limits.concurrency.map_or(usize::MAX, |most| most as usize),
            rate: limits.rate,
            state: Mutex::default(),
            changed: Notify::new(),
        }))
    }

    /// A new ticket for the object in `entry`.
    pub(crate) fn ticket(
        self: &Arc<Self>,
        entry: &Arc<StoreEntry>,
        priority: Priority,
    ) -> Arc<Ticket> {
        let mut state = self.state.lock();
        if state.waiting == 0 && self.has_room(&mut state) {
            state.granted += 1;
            return Ticket::new(self, entry, Stage::Granted);
        }
        let ticket = Ticket::new(self, entry, Stage::Waiting(priority));
        state.waiting += 1;
        if state.line.len() > PLACES_PER_WAITING_TICKET * state.waiting {
            state.line.retain(|ticket| ticket.strong_count() > 0);
        }
        state.line.push(entry, priority, Arc::downgrade(&ticket));
        self.changed.notify_one();
        ticket
    }

    /// Whether both limits allow one more grant. This also drops the starts that are older than the
    /// rate's period.
    fn has_room(&self, state: &mut State) -> bool {
        if let Some(Rate { count, period }) = self.rate {
            while state.starts.front().is_some_and(|start| start.elapsed() >= period) {
                state.starts.pop_front();
            }
            if state.starts.len() + state.granted >= count as usize {
                return false;
            }
        }
        state.running + state.granted < self.concurrency
    }

    /// The task that grants tickets as room comes free, and queues their objects.
    pub(crate) async fn run(&self, queue: &Queue) -> ! {
        loop {
            match self.serve_line(queue) {
                Some(until_room) => {
                    // Whether a change or the timeout comes first, it is time to look again.
                    let _ = tokio::time::timeout(until_room, self.changed.notified()).await;
                }
                None => self.changed.notified().await,
            }
        }
    }

    /// Gives turns while there is room. Returns how long it is until the rate makes more room, if
    /// any ticket waits for that.
    fn serve_line(&self, queue: &Queue) -> Option<Duration> {
        let mut had_turn = Vec::new();
        let mut state = self.state.lock();
        while self.has_room(&mut state)
            && let Some((ticket, _)) = state.line.pop()
        {
            if let Some(ticket) = ticket.upgrade() {
                ticket.take_turn(&mut state);
                had_turn.push(ticket);
            }
        }
        let until_room = self.until_oldest_start_expires(&state);
        // Unlock first: the loop may drop a ticket's last reference, which takes this lock.
        drop(state);
        for ticket in had_turn {
            let entry = ticket.entry.upgrade();
            drop(ticket);
            if let Some(entry) = entry {
                // The reserved room is unused until the object has a worker, so this is urgent.
                queue.wake(&entry, Priority::Live);
            }
        }
        until_room
    }

    fn until_oldest_start_expires(&self, state: &State) -> Option<Duration> {
        if state.waiting == 0 {
            return None;
        }
        let oldest = state.starts.front()?;
        Some(self.rate?.period.saturating_sub(oldest.elapsed()))
    }
}

impl Ticket {
    fn new(limiter: &Arc<Limiter>, entry: &Arc<StoreEntry>, stage: Stage) -> Arc<Self> {
        Arc::new(Self {
            limiter: limiter.clone(),
            entry: Arc::downgrade(entry),
            stage: Mutex::new(stage),
            has_missed: AtomicBool::new(false),
        })
    }

    /// Grants the ticket, which has reached the front of the line while there is room. A `Busy`
    /// ticket misses its turn instead.
    fn take_turn(&self, state: &mut State) {
        let mut stage = self.stage.lock();
        match *stage {
            Stage::Waiting(_) => {
                *stage = Stage::Granted;
                state.waiting -= 1;
                state.granted += 1;
            }
            Stage::Busy(_) => *stage = Stage::Missed,
            // This place in the line is stale: the ticket was given a second, more urgent place,
            // and has had its turn there.
            Stage::Missed | Stage::Granted | Stage::Running => {}
        }
    }

    /// Asks to make the call now, and returns whether the ticket is granted. If not, the ticket is
    /// `Waiting` afterwards, at `priority` or at a more urgent priority that it already had.
    pub(crate) fn ask(self: &Arc<Self>, entry: &StoreEntry, priority: Priority) -> bool {
        let mut state = self.limiter.state.lock();
        let mut stage = self.stage.lock();
        match *stage {
            Stage::Granted | Stage::Running => return true,
            Stage::Waiting(in_line_at) | Stage::Busy(in_line_at) if in_line_at <= priority => {
                *stage = Stage::Waiting(in_line_at);
                return false;
            }
            // The new priority is more urgent, so the ticket gets a second place in the line.
            Stage::Waiting(_) | Stage::Busy(_) => {}
            Stage::Missed => self.has_missed.store(true, Ordering::Relaxed),
        }
        *stage = Stage::Waiting(priority);
        state.line.push(entry, priority, Arc::downgrade(self));
        self.limiter.changed.notify_one();
        false
    }

    /// Notes that another handler of the object starts. That handler may take long, and other
    /// objects should have the room meanwhile.
    pub(crate) fn set_busy(&self) {
        let mut state = self.limiter.state.lock();
        if self.has_missed.load(Ordering::Relaxed) {
            return;
        }
        let mut stage = self.stage.lock();
        match *stage {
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

impl Drop for Ticket {
    /// Frees the ticket's room. Waking the next object takes an entry's lock, and this may already
    /// run under such a lock. So the waking is left to `Limiter::run`.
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
    use futures::FutureExt;

    use super::*;
    use crate::store::ResourceIndex;

    /// Forty objects take tickets. At random, each gives up, runs another handler, or asks to run.
    #[tokio::test(start_paused = true)]
    async fn no_limit_is_exceeded_and_no_ticket_is_left_waiting() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let concurrency = rng.u32(1..4);
            let rate = Rate { count: rng.u32(1..5), period: Duration::from_secs(1) };
            let limits =
                Limits { concurrency: Some(concurrency), rate: Some(rate), debounce: None };
            let limiter = Limiter::new(limits).unwrap();
            let queue = Arc::new(Queue::default());
            let task = tokio::spawn({
                let limiter = limiter.clone();
                let queue = queue.clone();
                async move { limiter.run(&queue).await }
            });
            let mut waiting = Vec::new();
            let mut busy = Vec::new();
            let mut running = Vec::new();
            let mut starts = Vec::new();
            for step in 0.. {
                if step < 40 {
                    let key = format!("{}/a", step % 3);
                    let entry = Arc::new(StoreEntry::new(ResourceIndex(0), key.into()));
                    waiting.push((limiter.ticket(&entry, Priority::Backlog), entry.clone()));
                    queue.wake(&entry, Priority::Live);
                } else if waiting.is_empty() {
                    break;
                }
                assert!(step < 2000, "seed {seed}: {} never ran", waiting.len());
                for entry in busy.extract_if(.., |_| rng.bool()) {
                    queue.wake(&entry, Priority::Live);
                }
                // As a worker would, the test looks only at the objects that were queued.
                while let Some(entry) = queue.next().now_or_never() {
                    queue.release(&entry, None);
                    let Some(at) = waiting.iter().position(|(_, own)| Arc::ptr_eq(own, &entry))
                    else {
                        continue;
                    };
                    let (ticket, _) = &waiting[at];
                    if rng.u8(..8) == 0 {
                        waiting.remove(at);
                    } else if rng.u8(..4) == 0 {
                        ticket.set_busy();
                        busy.push(entry);
                    } else {
                        let priority = [Priority::Live, Priority::Backlog][rng.usize(..2)];
                        if ticket.ask(&entry, priority) {
                            ticket.start();
                            running.push(waiting.remove(at));
                            starts.push(Instant::now());
                        }
                    }
                }
                assert!(running.len() <= concurrency as usize, "seed {seed}");
                running.retain(|_| rng.bool());
                tokio::time::sleep(Duration::from_millis(rng.u64(1..200))).await;
            }
            for one_too_many in starts.windows(rate.count as usize + 1) {
                let span = one_too_many[rate.count as usize] - one_too_many[0];
                assert!(span >= rate.period, "seed {seed}");
            }
            task.abort();
        }
    }
}
