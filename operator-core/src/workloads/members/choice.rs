//! Which member is stopped next.
//!
//! The members are *in line* in this order: the leaving member with the highest ordinal, and then the
//! outdated members from the highest ordinal down, with those that the handler wants last at the end.
//! The first of them that may stop is chosen:
//!
//! | The member | May stop |
//! |---|---|
//! | Is ready | If every member is there, and has been ready for `minReadySeconds` |
//! | Is leaving, and is not ready or has no pod | At once, unless the member before it is still terminating |
//! | The same, if its claims would be deleted with it | Once it has had its time, as an outdated member does |
//! | Is outdated, and a container of it cannot start | At once, but one at a time |
//! | Is outdated, and is not ready for another reason | After ten minutes, and one at a time |
//!
//! "One at a time" is [`Roster::is_another_restarting`].

use super::{
    Member, Roster,
    health::{Health, Unready},
};

/// A member that is to stop.
#[derive(Clone, Debug, PartialEq)]
pub struct Choice {
    /// The name of its pod.
    pub name: String,
    /// The UID of its pod. A leaving member may have none.
    pub uid: Option<String>,
    /// Why it stops.
    pub purpose: Purpose,
    /// Whether its pod is ready.
    pub is_ready: bool,
}

/// Why a member stops.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Purpose {
    /// Its pod is deleted, and the controller makes a new one.
    Restart,
    /// The set's `replicas` are lowered by one.
    Leave,
}

impl Choice {
    /// Such as `db-2 is next to restart`.
    pub fn describe(&self) -> String {
        let verb = if self.purpose == Purpose::Leave { "leave" } else { "restart" };
        format!("{} is next to {verb}", self.name)
    }
}

impl Roster {
    /// The member to stop now. `goes_last` is asked about a pod's name.
    pub fn next_to_stop(&self, goes_last: &dyn Fn(&str) -> bool) -> Option<Choice> {
        let mut line = self.line(goes_last).into_iter();
        let (ordinal, purpose) =
            line.find(|(ordinal, purpose)| self.may_stop(*ordinal, *purpose))?;
        Some(self.choice(ordinal, purpose))
    }

    /// The member that is to stop next, whether or not it may yet.
    pub fn next_in_line(&self, goes_last: &dyn Fn(&str) -> bool) -> Option<Choice> {
        let (ordinal, purpose) = *self.line(goes_last).first()?;
        Some(self.choice(ordinal, purpose))
    }

    /// An outdated pod that cannot start and has no running container, if it may be replaced now.
    /// There is nothing for a handler to drain or to hand over.
    pub fn next_dead_pod(&self) -> Option<Choice> {
        if !self.is_observed {
            return None;
        }
        let is_dead =
            |member: &&Member| matches!(&member.health, Health::Unready(it) if it.is_dead());
        // Under `OrderedReady` a pod comes back only once those below it are ready.
        let lowest_first = self.outdated().filter(is_dead).map(|member| member.ordinal);
        let mut allowed = lowest_first.filter(|ordinal| self.may_stop(*ordinal, Purpose::Restart));
        Some(self.choice(allowed.next()?, Purpose::Restart))
    }

    /// Whether a choice that was made from an earlier roster holds in this one too.
    pub fn still_allows(&self, choice: &Choice) -> bool {
        self.line(&|_| false).into_iter().any(|(ordinal, purpose)| {
            self.choice(ordinal, purpose) == *choice && self.may_stop(ordinal, purpose)
        })
    }

    fn outdated(&self) -> impl DoubleEndedIterator<Item = &Member> {
        self.members.iter().filter(|it| self.ordinals.contains(&it.ordinal) && it.is_outdated())
    }

    fn line(&self, goes_last: &dyn Fn(&str) -> bool) -> Vec<(u64, Purpose)> {
        let mut line = Vec::new();
        if !self.is_observed {
            return line;
        }
        if self.first_leaving < self.ordinals.end {
            line.push((self.ordinals.end - 1, Purpose::Leave));
        }
        let mut outdated: Vec<_> = self.outdated().rev().collect();
        if self.restarts_wait {
            // A volume grows because somebody has asked for it, so that restart does not wait.
            outdated.retain(|member| member.needs_restart_to_grow);
        }
        outdated.sort_by_cached_key(|member| goes_last(&member.name));
        line.extend(outdated.iter().map(|member| (member.ordinal, Purpose::Restart)));
        line
    }

    fn choice(&self, ordinal: u64, purpose: Purpose) -> Choice {
        let member = self.member(ordinal);
        Choice {
            name: self.name(ordinal),
            uid: member.map(|member| member.uid.clone()),
            purpose,
            is_ready: member.is_some_and(|member| member.health.is_ready()),
        }
    }

    fn may_stop(&self, ordinal: u64, purpose: Purpose) -> bool {
        let health = self.member(ordinal).map(|member| &member.health);
        match (health, purpose) {
            (Some(Health::Available | Health::JustReady), _) => self.are_all_up(),
            // A member that is down for a moment could be drained a moment later.
            (Some(health), Purpose::Leave) if self.deletes_claims && !health.stays_down() => false,
            (_, Purpose::Leave) => !self.members.iter().any(|other| {
                !self.ordinals.contains(&other.ordinal) && other.health == Health::Terminating
            }),
            (Some(health @ Health::Unready(unready)), Purpose::Restart) => {
                health.stays_down() && !self.is_another_restarting(ordinal, unready)
            }
            (Some(Health::Terminating) | None, Purpose::Restart) => false,
        }
    }

    /// A pod that the set has been scaled away from is about to go, so it counts as down.
    fn are_all_up(&self) -> bool {
        let is_up =
            |it: &Member| it.health == Health::Available && self.ordinals.contains(&it.ordinal);
        self.first_missing.is_none() && self.members.iter().all(is_up)
    }

    /// Whether the unready member `ordinal` has to wait for another member that is on its way back.
    ///
    /// A member on the present template that is down holds the others up, so a bad template stops at
    /// its first member. But once any member is ready on that template, a member that stays down has
    /// a trouble of its own, and must not keep a rollback from healing the others.
    fn is_another_restarting(&self, ordinal: u64, candidate: &Unready) -> bool {
        // Under `OrderedReady` a missing pod above the candidate waits for the candidate.
        if self.first_missing.is_some_and(|missing| !self.is_ordered || missing < ordinal) {
            return true;
        }
        let is_template_proven =
            self.members.iter().any(|it| it.has_present_template && it.health.is_ready());
        let mut others = self.members.iter().filter(|other| other.ordinal != ordinal);
        others.any(|other| match &other.health {
            Health::Terminating => true,
            Health::Unready(unready) if !other.is_outdated() => {
                // Members may be ready only once a quorum of them runs. So a pod that has started
                // does not hold up a pod in which nothing runs.
                let has_started = unready.has_running_container && unready.stuck.is_none();
                let is_excused = (is_template_proven && other.health.stays_down())
                    || (candidate.is_dead() && has_started);
                !is_excused
            }
            _ => false,
        })
    }
}
