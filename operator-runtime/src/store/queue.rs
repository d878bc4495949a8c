//! The work queue: which entry gets a worker next.
//!
//! An *entry* is one `namespace/name` of one resource, and a *pass* is one worker's turn with an
//! entry. As in client-go's workqueue, an entry that is woken many times is queued once, and never
//! has two workers at a time. A wake-up during a pass leads to another pass. [`QueueState`] has the
//! transitions.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use operator_core::time::Time;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{EntryState, Priority, StoreEntry, fair::FairQueue};
use crate::clock;

/// Where an entry is in the [`Queue`]. Every entry starts as `Idle`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum QueueState {
    /// The entry needs no worker now.
    ///
    /// - To `Queued`: it is woken, or its `requeue_at` comes.
    #[default]
    Idle,

    /// The entry waits for a worker, at this priority.
    ///
    /// - To `Queued` at a more urgent priority: it is woken at that priority. Any other wake-up
    ///   changes nothing.
    /// - To `Running(None)`: a worker takes it with [`Queue::next`].
    Queued(Priority),

    /// A worker is making a pass. The priority is that of the most urgent wake-up during the pass.
    ///
    /// - To `Running(Some(..))`: the entry is woken. No second worker takes it.
    /// - To `Idle`: the worker calls [`Queue::release`], and there was no wake-up.
    /// - To `Queued`: the worker calls [`Queue::release`], and there was a wake-up.
    Running(Option<Priority>),
}

/// The one queue of all resources.
#[derive(Default)]
pub(crate) struct Queue {
    /// The `Queued` entries. An entry that moves up to a more urgent priority is pushed a second
    /// time, and `take` skips the stale first item.
    waiting: Mutex<FairQueue<Arc<StoreEntry>>>,
    /// Tells one idle worker that `waiting` has grown.
    work: Notify,
    /// The entries that have a `requeue_at`, by that time. The entry's address breaks ties.
    delayed: Mutex<BTreeMap<(Time, usize), Arc<StoreEntry>>>,
    /// Tells `requeue_delayed` that it must wake earlier than it had planned.
    earlier_requeue: Notify,
}

impl Queue {
    /// Asks for a pass on `entry`.
    pub(crate) fn wake(&self, entry: &Arc<StoreEntry>, priority: Priority) {
        self.wake_locked(entry, entry.lock(), priority);
    }

    /// Like `wake`, for a caller that has the entry's lock. A replica that gives up a Lease waits
    /// until its entries are idle. If the caller unlocked first, the entry would seem idle for a
    /// moment, and that wait could end too soon.
    fn wake_locked(
        &self,
        entry: &Arc<StoreEntry>,
        mut state: MutexGuard<'_, EntryState>,
        priority: Priority,
    ) {
        match state.queue_state {
            QueueState::Idle => state.since = clock::now(),
            // The new priority is more urgent, so the entry gets a second place in the queue.
            QueueState::Queued(queued_at) if priority < queued_at => {}
            QueueState::Queued(_) => return,
            QueueState::Running(woken_at) => {
                let most_urgent = woken_at.map_or(priority, |woken_at| woken_at.min(priority));
                state.queue_state = QueueState::Running(Some(most_urgent));
                return;
            }
        }
        state.queue_state = QueueState::Queued(priority);
        drop(state);
        self.waiting.lock().push(entry, priority, entry.clone());
        self.work.notify_one();
    }

    /// Waits for the next entry to work on. The worker must [`release`](Self::release) it.
    pub(crate) async fn next(&self) -> Arc<StoreEntry> {
        loop {
            if let Some(entry) = self.take() {
                return entry;
            }
            // Start to listen and then look again, so that no entry slips in between.
            let mut notified = pin!(self.work.notified());
            notified.as_mut().enable();
            if let Some(entry) = self.take() {
                return entry;
            }
            notified.await;
        }
    }

    fn take(&self) -> Option<Arc<StoreEntry>> {
        loop {
            let (entry, priority) = self.waiting.lock().pop()?;
            let mut state = entry.lock();
            if state.queue_state != QueueState::Queued(priority) {
                // This place is stale: the entry was queued again at a more urgent priority.
                continue;
            }
            state.queue_state = QueueState::Running(None);
            state.since = clock::now();
            state.served_as = priority;
            drop(state);
            return Some(entry);
        }
    }

    /// Ends a worker's pass on `entry`. The entry is queued again at `requeue_at`, which replaces
    /// any earlier such time. If the entry was woken during the pass, it is also queued now.
    pub(crate) fn release(&self, entry: &Arc<StoreEntry>, requeue_at: Option<Time>) {
        let mut state = entry.lock();
        if state.requeue_at != requeue_at {
            self.reschedule(entry, &mut state, requeue_at);
        }
        let during_pass = std::mem::replace(&mut state.queue_state, QueueState::Idle);
        if let QueueState::Running(Some(priority)) = during_pass {
            self.wake_locked(entry, state, priority);
        }
    }

    /// Sets the entry's `requeue_at`, and moves the entry to that time in `delayed`.
    fn reschedule(&self, entry: &Arc<StoreEntry>, state: &mut EntryState, to: Option<Time>) {
        let address = Arc::as_ptr(entry).addr();
        let mut delayed = self.delayed.lock();
        if let Some(old_time) = state.requeue_at {
            delayed.remove(&(old_time, address));
        }
        state.requeue_at = to;
        let Some(time) = to else { return };
        let is_earliest = delayed.first_key_value().is_none_or(|((first, _), _)| time < *first);
        if is_earliest {
            self.earlier_requeue.notify_one();
        }
        delayed.insert((time, address), entry.clone());
    }

    /// The task that queues each entry when its `requeue_at` comes.
    pub(crate) async fn requeue_delayed(&self) -> ! {
        loop {
            let next_due = self.wake_due_entries(clock::now());
            tokio::select! {
                () = clock::sleep_until(next_due) => {}
                () = self.earlier_requeue.notified() => {}
            }
        }
    }

    /// Queues each entry that has a `requeue_at`, so that a pass works that time out again. This is
    /// needed after the system's clock has jumped.
    pub(crate) fn wake_all_delayed(&self) {
        self.wake_due_entries(Time(u64::MAX));
    }

    /// Queues the entries whose time has come by `now`. Returns when the next entry is due.
    fn wake_due_entries(&self, now: Time) -> Option<Time> {
        let until_now = ..=(now, usize::MAX);
        let mut delayed = self.delayed.lock();
        let due: Vec<_> = delayed.extract_if(until_now, |_, _| true).collect();
        let next_due = delayed.first_key_value().map(|((time, _), _)| *time);
        // An entry's lock must not be taken under the queue's.
        drop(delayed);
        for ((time, _), entry) in due {
            let mut state = entry.lock();
            // A pass may have set another time meanwhile.
            if state.requeue_at == Some(time) {
                state.requeue_at = None;
            }
            self.wake_locked(&entry, state, Priority::Timed);
        }
        next_due
    }
}

#[cfg(test)]
mod tests;
