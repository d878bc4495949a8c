//! The task that keeps paced restarts moving. `operator_core::workloads::pacing` explains the words.
//!
//! Handlers take turns themselves, when they apply a workload. The pacer does all that must happen
//! while no handler runs. It works in *rounds*, and makes one when the Lease, a workload with a turn
//! or that workload's parent has changed, and when a timeout is due. A round has two steps:
//!
//! 1. It reviews the turns whose parents this replica handles, in `review.rs`.
//! 2. It wakes the handlers of those waiting workloads for which there is news.
//!
//! `lease_watch.rs` follows the Lease, which other replicas and the command `rollout` write too.

mod lease_watch;
mod review;

use std::{sync::Arc, time::Duration};

use operator_core::{
    failure::Cause,
    planner::{Related, Trigger},
    stored::lease::Mode,
    time::Time,
    workloads::pacing::Turns,
};

use self::review::Reviewer;
use crate::{
    Error, clock,
    cluster::{Cluster, Waiter},
};

/// How soon a request for the Lease or for a workload is tried again.
const RETRY: Duration = Duration::from_secs(10);
/// How often the line is cleared of deleted workloads, at most.
const TIDY_EVERY: Duration = Duration::from_secs(60);

/// Runs for as long as the operator does.
pub(crate) async fn run(cluster: Arc<Cluster>) -> Error {
    until_needed(&cluster).await;
    let pacer = Pacer {
        cluster: &cluster,
        reviewer: Reviewer::new(&cluster),
        announced: Turns::default(),
        obstacle_changes: 0,
        was_failing: false,
        retry_at: None,
        reported: None,
        tidied_at: clock::wall(),
    };
    tokio::select! {
        never = lease_watch::follow(&cluster) => never,
        never = pacer.run() => never,
    }
}

/// An operator whose handlers never call `paced()` sends no request for the Lease. With shards,
/// though, this replica may have to end the turn of a deleted parent while it has no paced workload
/// of its own. So it begins at once, if it is allowed to read the Lease.
async fn until_needed(cluster: &Cluster) {
    if matches!(cluster.config.election, Some(Mode::Shards(_))) {
        let read = cluster.api.get_optional(&cluster.turns_path()).await;
        if !read.is_err_and(|failure| *failure.cause() == Cause::Rbac) {
            cluster.pacing.is_in_use.send_replace(true);
        }
    }
    // The wait fails only if the sender is dropped, and the sender is part of `cluster`.
    let _ = cluster.pacing.is_in_use.subscribe().wait_for(|is_in_use| *is_in_use).await;
}

/// What the pacer remembers between rounds. Times are on the wall clock.
struct Pacer<'a> {
    cluster: &'a Cluster,
    reviewer: Reviewer<'a>,
    /// The turns as they were when handlers were last woken for them.
    announced: Turns,
    /// How often the pause and the halt had changed by then.
    obstacle_changes: u64,
    /// The Lease could not be read or written then.
    was_failing: bool,
    /// When to read the Lease again, after a request for it has failed.
    retry_at: Option<Time>,
    /// The last failure that was logged.
    reported: Option<String>,
    tidied_at: Time,
}

impl Pacer<'_> {
    async fn run(mut self) -> Error {
        let pacing = &self.cluster.pacing;
        let mut requests = pacing.requested_round.subscribe();
        let mut acquisitions = self.cluster.ownership.acquisitions();
        loop {
            let round = *requests.borrow_and_update();
            self.recover_from_failure().await;
            let next_review = self.reviewer.review_own_turns().await;
            let next_wake = self.wake_handlers().await;
            pacing.finished_round.send_replace(round);

            let next = Time::sooner(Time::sooner(next_review, next_wake), self.retry_at);
            tokio::select! {
                _ = requests.changed() => {}
                _ = acquisitions.changed() => {}
                () = clock::sleep_until(next.map(|wall| clock::skew().to_steady(wall))) => {}
            }
        }
    }

    /// After a failed request, reads the Lease again every [`RETRY`].
    async fn recover_from_failure(&mut self) {
        let Some(failure) = self.cluster.pacing.known(|known| known.failure.clone()) else {
            self.retry_at = None;
            return;
        };
        if self.reported.as_ref() != Some(&failure) {
            tracing::warn!(
                reason = "TurnsUnavailable",
                "{failure}; until that works, nothing restarts unless somebody asks for it"
            );
            self.reported = Some(failure);
        }
        let now = clock::wall();
        if now >= *self.retry_at.get_or_insert(now + RETRY) {
            self.retry_at = Some(now + RETRY);
            // If this fails too, the next round finds the failure.
            let _ = self.cluster.access_turns().await.read().await;
        }
    }

    /// Returns when there is next somebody to wake.
    async fn wake_handlers(&mut self) -> Option<Time> {
        let cluster = self.cluster;
        // A handler that has just been refused a turn joins the line before this gets access.
        let _access = cluster.access_turns().await;
        let known = cluster.pacing.known(Clone::clone);
        let turns = known.turns;
        let can_take_turns = known.was_read && known.failure.is_none() && !turns.paused;
        let free = if can_take_turns { turns.free(cluster.config.restarts_at_once) } else { 0 };
        let now = clock::wall();

        let mut line = cluster.pacing.line.lock();
        if now.since(self.tidied_at) >= TIDY_EVERY {
            self.tidied_at = now;
            line.retain(|waiter| waiter.is_wanted(cluster));
        }
        let mut to_wake = line.take_due_alarms(now);
        if known.obstacle_changes != self.obstacle_changes {
            // Each waiting parent's condition gets another reason.
            to_wake.extend(line.waiters().cloned());
        }
        for turn in &turns.turns {
            // `rollout release` has given a waiting workload a turn, or the workload had its turn
            // all along while the Lease could not be read.
            if let Some(waiter) = line.get(&turn.parent.uid, &turn.workload)
                && known.failure.is_none()
                && !turn.urgent_only
                && (self.announced.of(&turn.workload) != Some(turn) || self.was_failing)
            {
                to_wake.push(waiter.clone());
            }
        }
        to_wake.extend(line.take_next(free, now, |waiter| waiter.is_wanted(cluster)));
        let next = line.next_deadline(free);
        drop(line);

        wake(cluster, &to_wake);
        self.announced = turns;
        self.obstacle_changes = known.obstacle_changes;
        self.was_failing = known.failure.is_some();
        next
    }
}

fn wake(cluster: &Cluster, waiters: &[Waiter]) {
    let handlers = waiters.iter().filter_map(|it| Some((it.parent.clone(), it.handler?)));
    let handlers: Vec<_> = handlers.collect();
    if !handlers.is_empty() {
        let name = Turns::lease_name(&cluster.name);
        let lease = Related::new("Lease", Some(cluster.own_namespace()), &name);
        cluster.trigger(&handlers, Trigger::Watched(lease));
    }
}

/// For the testkit: whether the pacer knows the Lease as `api` reads it, and has done all that is
/// due.
#[cfg(feature = "testkit")]
pub(crate) async fn has_caught_up(cluster: &Cluster, api: &operator_core::client::Api) -> bool {
    let pacing = &cluster.pacing;
    if !*pacing.is_in_use.borrow() {
        return true;
    }
    let Ok(lease) = api.get_optional(&cluster.turns_path()).await else { return false };
    let version = lease.as_ref().and_then(|lease| lease["metadata"]["resourceVersion"].as_str());
    let is_known =
        || pacing.known(|known| known.failure.is_some() || known.version.as_deref() == version);
    if !is_known() {
        return false;
    }
    let round = pacing.request_round();
    let mut finished = pacing.finished_round.subscribe();
    let finishing = finished.wait_for(|finished| *finished >= round);
    let has_finished = tokio::time::timeout(Duration::from_secs(1), finishing).await.is_ok();
    has_finished && is_known()
}
