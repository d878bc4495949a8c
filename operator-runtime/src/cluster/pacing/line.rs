//! The line of this replica's workloads that wait to restart.
//!
//! A waiting workload costs no timer and no request. Its handler is woken only when there is news
//! for it: a turn is free and the workload is next, its window opens or closes, or the rollout is
//! paused, halted or resumed. The line is only in memory. After a restart of the operator, each
//! reconciler runs anyway and its workloads join again.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    planner::HandlerIndex,
    time::Time,
    workloads::pacing::{Wait, WorkloadRef},
};

use crate::{
    cluster::Cluster,
    store::{self, StoreEntry},
};

/// How long a free turn is kept for a workload whose handler has been woken. That handler may never
/// get as far as `apply`, as when its object is paused, and must not hold up the line.
const TIME_TO_TAKE_A_TURN: Duration = Duration::from_secs(10);

/// A workload that waits, or whose window is invalid.
#[derive(Clone)]
pub(crate) struct Waiter {
    pub(crate) workload: WorkloadRef,
    pub(crate) parent: Arc<StoreEntry>,
    pub(crate) parent_uid: String,
    /// The handler that applies the workload. `None` if it keeps its own time and cannot be woken,
    /// as a timer does.
    pub(crate) handler: Option<HandlerIndex>,
    pub(crate) wait: Wait,
    /// The workload has a restart to make. Otherwise it is listed only for its invalid window.
    pub(crate) is_pending: bool,
    /// The restart is for renewed data, such as a certificate, and goes ahead of the others.
    pub(crate) is_urgent: bool,
    /// When the workload's window next opens or closes, on the wall clock.
    pub(crate) window_changes_at: Option<Time>,
}

impl Waiter {
    fn key(&self) -> Key {
        (self.parent_uid.clone(), self.workload.clone())
    }

    /// Whether this replica still handles the parent, and the workload is still there.
    pub(crate) fn is_wanted(&self, cluster: &Cluster) -> bool {
        let WorkloadRef { namespace, name, .. } = &self.workload;
        let workloads = cluster.resource(&self.workload.id());
        let entry = workloads.and_then(|kind| kind.store.get(&store::key(Some(namespace), name)));
        let has_parent = self.parent.lock().tracked(&self.parent_uid).is_some();
        has_parent
            && entry.is_some_and(|entry| entry.undeleted_child().is_some())
            && cluster.ownership.lease_of(&self.parent_uid).is_some()
    }

    /// The message for the parent's condition.
    pub(crate) fn describe(&self) -> String {
        match &self.wait {
            Wait::InvalidWindow(why) if !self.is_pending => {
                format!("{} has an invalid window; correct {why}", self.workload)
            }
            wait => format!("{} {wait}", self.workload),
        }
    }
}

/// The parent's UID, and the workload.
type Key = (String, WorkloadRef);

/// A place in the line. The least goes first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    is_ordinary: bool,
    /// Counts the workloads as they begin to wait.
    arrival: u64,
}

/// A workload that lacks nothing but a turn.
struct Candidate {
    key: Key,
    /// When its handler was woken to take a free turn.
    woken_at: Option<Time>,
}

/// It has at most one waiter for each workload. Times are on the wall clock.
#[derive(Default)]
pub(crate) struct Line {
    waiters: BTreeMap<Key, (Waiter, Place)>,
    candidates: BTreeMap<Place, Candidate>,
    /// The waiters that have a window, by the time at which it next opens or closes.
    alarms: BTreeSet<(Time, Key)>,
    arrivals: u64,
}

impl Line {
    /// Adds a waiter, or updates it. A workload keeps its place for as long as it waits.
    pub(crate) fn join(&mut self, waiter: Waiter) {
        let key = waiter.key();
        let place = self.place_of(&key, waiter.is_urgent);
        self.arrivals += 1;
        self.remove(&key);
        if waiter.wait.is_for_a_turn() && waiter.handler.is_some() {
            self.candidates.insert(place, Candidate { key: key.clone(), woken_at: None });
        }
        if let Some(time) = waiter.window_changes_at {
            self.alarms.insert((time, key.clone()));
        }
        self.waiters.insert(key, (waiter, place));
    }

    /// Takes a workload out of the line. Returns whether it was there.
    pub(crate) fn leave(&mut self, parent_uid: &str, workload: &WorkloadRef) -> bool {
        !self.waiters.is_empty() && self.remove(&(parent_uid.into(), workload.clone()))
    }

    fn remove(&mut self, key: &Key) -> bool {
        let Some((waiter, place)) = self.waiters.remove(key) else { return false };
        self.candidates.remove(&place);
        if let Some(time) = waiter.window_changes_at {
            self.alarms.remove(&(time, key.clone()));
        }
        true
    }

    /// The place that a workload has, or would get if it joined now.
    fn place_of(&self, key: &Key, is_urgent: bool) -> Place {
        let arrival = self.waiters.get(key).map_or(self.arrivals, |(_, place)| place.arrival);
        Place { is_ordinary: !is_urgent, arrival }
    }

    /// How many workloads are to get a turn before this one, counted up to `most`.
    pub(crate) fn ahead_of(
        &self,
        parent_uid: &str,
        workload: &WorkloadRef,
        is_urgent: bool,
        most: usize,
    ) -> usize {
        let place = self.place_of(&(parent_uid.into(), workload.clone()), is_urgent);
        self.candidates.range(..place).take(most).count()
    }

    pub(crate) fn get(&self, parent_uid: &str, workload: &WorkloadRef) -> Option<&Waiter> {
        self.waiters.get(&(parent_uid.into(), workload.clone())).map(|(waiter, _)| waiter)
    }

    pub(crate) fn waiters(&self) -> impl Iterator<Item = &Waiter> {
        self.waiters.values().map(|(waiter, _)| waiter)
    }

    pub(super) fn of_parent(&self, uid: &str) -> Vec<Waiter> {
        let from_first = self.waiters.range((uid.to_owned(), WorkloadRef::default())..);
        let own = from_first.take_while(|((parent, _), _)| parent == uid);
        own.map(|(_, (waiter, _))| waiter.clone()).collect()
    }

    /// Drops the waiters that `is_wanted` refuses.
    pub(crate) fn retain(&mut self, is_wanted: impl Fn(&Waiter) -> bool) {
        let unwanted = self.waiters().filter(|waiter| !is_wanted(waiter));
        for key in unwanted.map(Waiter::key).collect::<Vec<_>>() {
            self.remove(&key);
        }
    }

    /// The waiters whose window has opened or closed by `now`. Each is returned once.
    pub(crate) fn take_due_alarms(&mut self, now: Time) -> Vec<Waiter> {
        let mut due = Vec::new();
        while self.alarms.first().is_some_and(|(time, _)| *time <= now)
            && let Some((_, key)) = self.alarms.pop_first()
        {
            due.extend(self.waiters.get(&key).map(|(waiter, _)| waiter.clone()));
        }
        due
    }

    /// Keeps `free` turns for the first candidates, and returns those of them that have yet to be
    /// woken. A candidate that has not taken its turn in time is passed over until it joins again.
    pub(crate) fn take_next(
        &mut self,
        free: usize,
        now: Time,
        is_wanted: impl Fn(&Waiter) -> bool,
    ) -> Vec<Waiter> {
        let mut to_wake = Vec::new();
        let mut passed_over = Vec::new();
        let mut kept = 0;
        for (place, candidate) in &mut self.candidates {
            if kept == free {
                break;
            }
            let Some((waiter, _)) = self.waiters.get(&candidate.key) else { continue };
            let is_late = candidate.woken_at.is_some_and(|at| now >= at + TIME_TO_TAKE_A_TURN);
            if is_late || !is_wanted(waiter) {
                passed_over.push(*place);
                continue;
            }
            if candidate.woken_at.is_none() {
                candidate.woken_at = Some(now);
                to_wake.push(waiter.clone());
            }
            kept += 1;
        }
        for place in passed_over {
            self.candidates.remove(&place);
        }
        to_wake
    }

    /// When [`take_due_alarms`](Self::take_due_alarms), or [`take_next`](Self::take_next) with this
    /// many free turns, next has something to do.
    pub(crate) fn next_deadline(&self, free: usize) -> Option<Time> {
        let woken = self.candidates.values().take(free).filter_map(|candidate| candidate.woken_at);
        let first_late = woken.min().map(|at| at + TIME_TO_TAKE_A_TURN);
        Time::sooner(first_late, self.alarms.first().map(|(time, _)| *time))
    }
}
