//! Which object gets a worker next. An object is queued once, and worked on by one worker at a
//! time.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use operator_core::time::Time;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;

use super::{EntryState, Priority, QueueState, StoreEntry, fair::FairQueue};
use crate::clock;

#[derive(Default)]
pub(crate) struct Queue {
    waiting: Mutex<FairQueue<Arc<StoreEntry>>>,
    work: Notify,
    delayed: Mutex<BTreeMap<(Time, usize), Arc<StoreEntry>>>,
    earlier_requeue: Notify,
}

impl Queue {
    pub(crate) fn wake(&self, entry: &Arc<StoreEntry>, priority: Priority) {
        self.wake_locked(entry, entry.lock(), priority);
    }

    /// For a caller whose entry must not look idle in between.
    fn wake_locked(
        &self,
        entry: &Arc<StoreEntry>,
        mut state: MutexGuard<'_, EntryState>,
        priority: Priority,
    ) {
        let EntryState { queue_state, since, .. } = &mut *state;
        if *queue_state == QueueState::Idle {
            *since = clock::now();
        }
        match queue_state {
            QueueState::Running(again) => {
                *again = Some(again.map_or(priority, |known| known.min(priority)));
                return;
            }
            QueueState::Queued(known) if *known <= priority => return,
            // Its place in a lower-priority queue stays, and `take` skips it.
            _ => *queue_state = QueueState::Queued(priority),
        }
        drop(state);
        self.waiting.lock().push(entry, priority, entry.clone());
        self.work.notify_one();
    }

    /// The next object to work on.
    pub(crate) async fn next(&self) -> Arc<StoreEntry> {
        loop {
            if let Some(entry) = self.take() {
                return entry;
            }
            let mut notified = pin!(self.work.notified());
            notified.as_mut().enable();
            match self.take() {
                Some(entry) => return entry,
                None => notified.await,
            }
        }
    }

    fn take(&self) -> Option<Arc<StoreEntry>> {
        loop {
            let (entry, priority) = self.waiting.lock().pop()?;
            let mut state = entry.lock();
            if state.queue_state == QueueState::Queued(priority) {
                (state.queue_state, state.since) = (QueueState::Running(None), clock::now());
                state.served_as = priority;
                drop(state);
                return Some(entry);
            }
        }
    }

    /// Ends a worker's pass on `entry`. It is queued again at `requeue_at`, or now if it was woken
    /// meanwhile.
    pub(crate) fn release(&self, entry: &Arc<StoreEntry>, requeue_at: Option<Time>) {
        let mut state = entry.lock();
        let earlier = std::mem::replace(&mut state.requeue_at, requeue_at);
        if earlier != requeue_at {
            let id = Arc::as_ptr(entry).addr();
            let mut delayed = self.delayed.lock();
            earlier.and_then(|time| delayed.remove(&(time, id)));
            if let Some(time) = requeue_at {
                if delayed.first_key_value().is_none_or(|((first, _), _)| time < *first) {
                    self.earlier_requeue.notify_one();
                }
                delayed.insert((time, id), entry.clone());
            }
        }
        if let QueueState::Running(Some(priority)) = std::mem::take(&mut state.queue_state) {
            self.wake_locked(entry, state, priority);
        }
    }

    /// Queues each object when its requeue time comes.
    pub(crate) async fn requeue_delayed(&self) -> ! {
        loop {
            let now = clock::now();
            let (due, next) = {
                let mut delayed = self.delayed.lock();
                let due: Vec<_> = delayed.extract_if(..=(now, usize::MAX), |_, _| true).collect();
                (due, delayed.first_key_value().map(|((time, _), _)| *time))
            };
            for ((time, _), entry) in due {
                let mut state = entry.lock();
                state.requeue_at.take_if(|requeue_at| *requeue_at == time);
                self.wake_locked(&entry, state, Priority::Timed);
            }
            tokio::select! {
                () = clock::sleep_until(next) => {}
                () = self.earlier_requeue.notified() => {}
            }
        }
    }
}

#[cfg(test)]
mod tests;
