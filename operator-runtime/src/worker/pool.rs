//! Runs the workers, and replaces a worker whose call does not end.
//!
//! There are as many workers as the operator's `concurrency`. If that many calls hung, no other
//! object would be handled. So a call that has run for [`LONGEST_SEATED`] gives up its worker's
//! *seat*: a new worker starts, and the old worker ends with its pass. The call itself runs on.

use std::{sync::Arc, time::Duration};

use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, mpsc},
    task::{JoinError, JoinSet},
};

use super::Pass;
use crate::{handler::Env, registry::Registry};

/// How long a call may occupy a seat.
pub(super) const LONGEST_SEATED: Duration = Duration::from_secs(30);
/// The most calls that run without a seat. Any further slow call keeps its seat until one of those
/// calls ends.
const MOST_UNSEATED: usize = 1024;

/// One worker's place in the pool.
pub(super) struct Seat {
    /// Asks the pool for a new worker.
    vacancies: mpsc::Sender<()>,
    /// Has a permit for each further call that may run without a seat.
    room_for_unseated: Arc<Semaphore>,
    /// The permit from `room_for_unseated`. It is `Some` once the worker has given up the seat.
    unseated: Option<OwnedSemaphorePermit>,
}

impl Seat {
    pub(super) fn is_given_up(&self) -> bool {
        self.unseated.is_some()
    }

    /// Waits until there is room for another call without a seat, and gives up the seat.
    pub(super) async fn give_up(&mut self) {
        // The semaphore is never closed.
        self.unseated = self.room_for_unseated.clone().acquire_owned().await.ok();
        // The channel has room for every unseated worker, and closes only when the pool has ended.
        let _ = self.vacancies.try_send(());
    }
}

/// Runs the workers until its future is dropped. It returns only if a worker has panicked.
pub(crate) async fn run(env: Env, registry: Arc<Registry>) -> JoinError {
    let (vacancies, mut vacant) = mpsc::channel(MOST_UNSEATED);
    let room_for_unseated = Arc::new(Semaphore::new(MOST_UNSEATED));
    let mut workers = JoinSet::new();
    let mut to_start = env.cluster.config.concurrency;
    loop {
        for _ in 0..std::mem::take(&mut to_start) {
            let seat = Seat {
                vacancies: vacancies.clone(),
                room_for_unseated: room_for_unseated.clone(),
                unseated: None,
            };
            workers.spawn(work(env.clone(), registry.clone(), seat));
        }
        tokio::select! {
            Some(()) = vacant.recv() => to_start = 1,
            Some(ended) = workers.join_next() => {
                if let Err(panic) = ended {
                    return panic;
                }
            }
        }
    }
}

/// One worker. It makes one pass after another, for as long as it has its seat.
async fn work(env: Env, registry: Arc<Registry>, mut seat: Seat) {
    let queue = &env.cluster.queue;
    while !seat.is_given_up() {
        let entry = queue.next().await;
        let mut requeue_at = None;
        if let Some(mut pass) = Pass::begin(&env, &registry, &entry) {
            pass.seat = Some(&mut seat);
            let lease = pass.lease.clone();
            // If the Lease is lost, `fence` cancels the pass. `Pass::end` is then not called, so
            // the worker state is dropped and not put back into the store.
            if let Some(end) = lease.fence(pass.run()).await {
                requeue_at = pass.end(end);
            }
        }
        queue.release(&entry, requeue_at);
    }
}
