//! Decides which Leases one replica should take or give up, from what the replica has seen.
//!
//! Objects are split into *shards*, and a replica handles a shard's objects only while it holds
//! the shard's Lease. A leader election has one shard. There are three kinds of Lease:
//!
//! - A *shard Lease* names the replica that handles the shard.
//! - A *membership Lease* announces a replica that wants a share of the shards. Each replica counts
//!   the members and works out its own share, so no coordinator is needed.
//! - The *take-over Lease* announces a *local run*: a developer's process that was started with
//!   `--take-over`. The deployed replicas give it every shard, and stand by until it ends.
//!
//! To this replica, a Lease of another replica is in one of these states:
//!
//! - **Unconfirmed.** The Lease names a holder, but has not changed since that holder was first
//!   seen. The holder may be running or may have crashed, so its shard is not taken.
//! - **Renewed.** The Lease has changed and names the same holder, so the holder is running.
//! - **Deleted.** Somebody has deleted a shard Lease before it expired. Its holder may still be at
//!   work, so the shard is not taken until the Lease would have expired.
//! - **Free.** The Lease names nobody, or has not changed for its whole duration.
//!
//! A Lease that is not free is *live*. Durations are measured on this replica's clock alone, so
//! the clocks of the replicas need not match. The runtime's `election` sends the requests.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use crate::{
    name::OperatorName,
    stored::lease::{Lease, LeaseWrite, Mode, Scope, Timing, take_over_name},
    time::Time,
};

/// The newest version of a Lease that this replica has seen.
struct Observed {
    lease: Lease,
    /// When this version was first seen.
    seen_at: Time,
    /// The previous version of the Lease had the same holder. So the holder has renewed the Lease,
    /// and the Lease is not left over from a crash.
    was_renewed: bool,
}

impl Observed {
    fn expiry(&self) -> Time {
        self.seen_at + Duration::from_secs(self.lease.seconds)
    }

    fn is_live(&self, now: Time) -> bool {
        self.lease.has_holder() && now < self.expiry()
    }

    fn as_rival(&self) -> Rival<'_> {
        if self.was_renewed { Rival::Running(&self.lease) } else { Rival::Unconfirmed }
    }
}

/// Another process that has a live Lease, and that would handle the same objects as this replica.
/// The two must not run together.
pub enum Rival<'a> {
    /// The process was seen to renew this Lease.
    Running(&'a Lease),
    /// The process may have crashed. Its Lease will either be renewed or expire.
    Unconfirmed,
}

/// The shards that should change owner.
#[derive(Debug, Default, PartialEq)]
pub struct Moves {
    /// The free shards that this replica should claim.
    pub take: Vec<u32>,
    /// The shards that this replica should release, once their running handlers have finished.
    pub give: Vec<u32>,
}

/// What one replica knows about the operator's Leases.
pub struct Election {
    operator: OperatorName,
    /// What this replica writes into `holderIdentity`.
    identity: String,
    mode: Mode,
    timing: Timing,
    /// Which objects this replica handles. It is written into the replica's Leases.
    scope: Scope,
    /// The Leases by name.
    seen: BTreeMap<String, Observed>,
    /// This replica is a local run with `--take-over`.
    takes_over: bool,
}

impl Election {
    /// `identity` must be unique to the process, and valid as the suffix of an object name.
    pub fn new(operator: OperatorName, identity: String, mode: Mode, timing: Timing) -> Self {
        Self {
            operator,
            identity,
            mode,
            timing,
            scope: Scope::default(),
            seen: BTreeMap::new(),
            takes_over: false,
        }
    }

    /// Sets whether this replica is a local run that asks for every shard.
    #[must_use]
    pub fn taking_over(self, takes_over: bool) -> Self {
        Self { takes_over, ..self }
    }

    /// Sets which objects this replica handles. Its Leases tell that to the other replicas.
    #[must_use]
    pub fn watching(self, scope: Scope) -> Self {
        Self { scope, ..self }
    }

    /// Which objects the holder of a shard handles, if its Lease says so and they differ from the
    /// objects of this replica.
    pub fn other_scope(&self, shard: u32) -> Option<&Scope> {
        let scope = self.seen.get(&self.name_of(shard))?.lease.scope.as_ref()?;
        if *scope == self.scope { None } else { Some(scope) }
    }

    /// The name of a shard's Lease.
    pub fn name_of(&self, shard: u32) -> String {
        match self.mode {
            Mode::Leader => self.operator.as_str().into(),
            Mode::Shards(_) => format!("{}-shard-{shard}", self.operator.as_str()),
        }
    }

    /// The name of the Lease that announces this replica: its membership Lease, or the take-over
    /// Lease.
    pub fn membership(&self) -> String {
        if self.takes_over {
            take_over_name(&self.operator)
        } else {
            self.member_prefix() + &self.identity
        }
    }

    fn member_prefix(&self) -> String {
        format!("{}-member-", self.operator.as_str())
    }

    /// Records a list of Leases, and ignores those of other programs. Returns whether each of the
    /// operator's Leases has the operator's label, so that the next list may select by that label.
    pub fn listed(&mut self, mut leases: Vec<Lease>, now: Time) -> bool {
        let shard_names: Vec<_> =
            (0..self.mode.shards()).map(|shard| self.name_of(shard)).collect();
        leases.retain(|lease| lease.labelled || shard_names.contains(&lease.name));

        for (name, known) in std::mem::take(&mut self.seen) {
            if leases.iter().any(|lease| lease.name == name) {
                self.seen.insert(name, known);
            } else if shard_names.contains(&name) && known.is_live(now) {
                // Someone has deleted the Lease, but its holder may still be at work. So remember
                // the Lease until it expires. Its `resourceVersion` is cleared, so that the next
                // claim creates the Lease and does not patch it.
                let lease = Lease { version: String::new(), ..known.lease };
                self.seen.insert(name, Observed { lease, ..known });
            }
        }

        let are_all_labelled = leases.iter().all(|lease| lease.labelled);
        for lease in leases {
            self.saw(lease, now);
        }
        are_all_labelled
    }

    /// Records one Lease, such as the reply to a write. The expiry moves only if the Lease has a
    /// new `resourceVersion`.
    pub fn saw(&mut self, lease: Lease, now: Time) {
        let was_renewed = match self.seen.get(&lease.name) {
            Some(known) if known.lease.version == lease.version => return,
            Some(known) => known.lease.holder == lease.holder,
            None => false,
        };
        self.seen.insert(lease.name.clone(), Observed { lease, seen_at: now, was_renewed });
    }

    /// Who was last seen to hold a shard; empty for nobody.
    pub fn holder(&self, shard: u32) -> &str {
        self.seen.get(&self.name_of(shard)).map_or("", |known| &known.lease.holder)
    }

    /// Whether this replica was last seen to hold the shard.
    pub fn names_us(&self, shard: u32) -> bool {
        self.holder(shard) == self.identity
    }

    /// The live Leases of all other processes.
    fn live_others(&self, now: Time) -> impl Iterator<Item = &Observed> {
        self.seen
            .values()
            .filter(move |known| known.is_live(now) && known.lease.holder != self.identity)
    }

    /// The Lease of this name, if the Lease is live and another process holds it.
    fn live_other(&self, name: &str, now: Time) -> Option<&Observed> {
        self.live_others(now).find(|known| known.lease.name == name)
    }

    /// The identity of the local run to which this replica must leave all shards, if there is such
    /// a run. An unconfirmed take-over Lease does not count. Otherwise the Lease that a killed run
    /// has left behind would delay each start of a replica.
    pub fn taken_over_by(&self, now: Time) -> Option<&str> {
        let take_over = self.live_other(&take_over_name(&self.operator), now)?;
        if take_over.was_renewed { Some(&take_over.lease.holder) } else { None }
    }

    /// If this replica is a local run, another local run that already holds the take-over Lease.
    pub fn other_take_over(&self, now: Time) -> Option<Rival<'_>> {
        if !self.takes_over {
            return None;
        }
        self.live_other(&take_over_name(&self.operator), now).map(Observed::as_rival)
    }

    /// A replica with a different [`Mode`], which would handle the same objects under other Leases.
    /// A running rival is returned in preference to an unconfirmed rival.
    pub fn rival(&self, now: Time) -> Option<Rival<'_>> {
        // The take-over Lease is skipped. A killed local run leaves that Lease behind for good, so
        // its mode does not show how any running replica divides the work.
        let take_over = take_over_name(&self.operator);
        self.live_others(now)
            .filter(|known| known.lease.mode != self.mode && known.lease.name != take_over)
            .max_by_key(|known| known.was_renewed)
            .map(Observed::as_rival)
    }

    /// When the next Lease of another process expires, unless it is renewed first.
    pub fn next_expiry(&self, now: Time) -> Option<Time> {
        self.live_others(now).map(Observed::expiry).min()
    }

    /// The expired membership Leases of replicas that exited without deleting them.
    pub fn dead_members(&self, now: Time) -> Vec<Lease> {
        let prefix = self.member_prefix();
        let own_name = self.membership();
        self.seen
            .values()
            .filter(|known| known.lease.name.starts_with(&prefix) && known.lease.name != own_name)
            .filter(|known| !known.is_live(now))
            .map(|known| known.lease.clone())
            .collect()
    }

    /// The moves that give this replica its share of the shards. The replica handles the shards in
    /// `active`, and is letting the handlers of the shards in `draining` finish.
    pub fn moves(&self, active: &[u32], draining: &[u32], now: Time) -> Moves {
        if self.taken_over_by(now).is_some() {
            return Moves { take: Vec::new(), give: active.to_vec() };
        }
        // With 8 shards and 3 members, the ranks 0 and 1 get 3 shards each, and the rank 2 gets 2.
        let members = self.ranked_members(now);
        let rank = members.iter().take_while(|member| **member != self.identity).count();
        let shard_count = self.mode.shards() as usize;
        let mut share = shard_count / members.len();
        if rank < shard_count % members.len() {
            share += 1;
        }

        let mut free: Vec<u32> = (0..self.mode.shards())
            .filter(|shard| !active.contains(shard) && !draining.contains(shard))
            .filter(|shard| self.live_other(&self.name_of(*shard), now).is_none())
            .collect();
        // Replicas that start together see the same free shards. Each begins at another place in
        // the list, so that two replicas seldom try to claim the same Lease.
        let start = rank * free.len() / members.len();
        free.rotate_left(start);
        // The shards whose Leases still name this replica come first, since `false` sorts before
        // `true`.
        free.sort_by_key(|shard| !self.names_us(*shard));
        // A draining shard counts towards the share, since this replica still holds its Lease.
        free.truncate(share.saturating_sub(active.len() + draining.len()));
        Moves { take: free, give: active.iter().skip(share).copied().collect() }
    }

    /// The replicas that share the shards, this replica included. If the shards do not divide
    /// evenly, the first members get one more each. The members with the most shards come first,
    /// so that the fewest shards move.
    fn ranked_members(&self, now: Time) -> Vec<&str> {
        let mut members = vec![self.identity.as_str()];
        // A local run shares with nobody.
        if self.takes_over {
            return members;
        }
        let prefix = self.member_prefix();
        for Observed { lease, .. } in self.live_others(now) {
            if lease.name.starts_with(&prefix) && lease.mode == self.mode {
                members.push(&lease.holder);
            }
        }
        members.sort_by_cached_key(|member| (Reverse(self.count_shards_of(member)), *member));
        members
    }

    fn count_shards_of(&self, member: &str) -> usize {
        (0..self.mode.shards()).filter(|shard| self.holder(*shard) == member).count()
    }

    /// The write that takes or renews the Lease of this name.
    pub fn claim(&self, name: String, now: Time) -> LeaseWrite {
        let lease = match self.seen.get(&name) {
            Some(known) => known.lease.clone(),
            None => Lease::absent(name, self.mode),
        };
        lease.claim(&self.operator, &self.identity, self.mode, &self.scope, self.timing, now)
    }

    /// The write that gives up a shard's Lease, if the Lease exists and names this replica.
    pub fn release(&self, shard: u32) -> Option<LeaseWrite> {
        let lease = &self.seen.get(&self.name_of(shard))?.lease;
        if lease.holder == self.identity && lease.exists() { Some(lease.release()) } else { None }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn operator() -> OperatorName {
        OperatorName::new("op.example.com").unwrap()
    }

    fn replica(identity: &str, mode: Mode) -> Election {
        Election::new(operator(), identity.into(), mode, Timing(Duration::from_secs(15)))
    }

    /// Stands in for the API server.
    #[derive(Default)]
    struct Leases {
        stored: BTreeMap<String, Value>,
        version: u64,
    }

    impl Leases {
        fn list(&self) -> Vec<Lease> {
            self.stored.values().map(|lease| Lease::read(lease, &operator())).collect()
        }

        fn write(&mut self, write: LeaseWrite) -> bool {
            let lease = self.stored.entry(write.name).or_default();
            let fits =
                lease["metadata"]["resourceVersion"] == write.body["metadata"]["resourceVersion"];
            if fits {
                self.version += 1;
                crate::json::patch::merge(lease, &write.body);
                lease["metadata"]["resourceVersion"] = json!(self.version.to_string());
            }
            fits
        }
    }

    #[test]
    fn a_lease_expires_by_the_observers_clock_whatever_time_its_holder_wrote() {
        for holders_clock in [Time(0), Time(4_000_000_000_000)] {
            let mut leases = Leases::default();
            let mut standby = replica("b", Mode::Leader);
            leases.write(replica("a", Mode::Leader).claim("op.example.com".into(), holders_clock));
            standby.listed(leases.list(), Time(1_000_000));
            // Deleting the Lease does not shorten that wait.
            standby.listed(Vec::new(), Time(1_001_000));
            assert_eq!(standby.moves(&[], &[], Time(1_014_999)).take, [0; 0]);
            assert_eq!(standby.moves(&[], &[], Time(1_015_000)).take, [0]);
        }
    }

    #[test]
    fn a_take_over_counts_only_while_it_is_seen_to_be_renewed() {
        let mut leases = Leases::default();
        let mut leader = replica("a", Mode::Leader);
        let mut laptop = replica("laptop", Mode::Leader).taking_over(true);
        for (now, given) in [(Time(0), 0), (Time(2_000), 1)] {
            laptop.listed(leases.list(), now);
            assert!(leases.write(laptop.claim(laptop.membership(), now)));
            leader.listed(leases.list(), now);
            assert_eq!(leader.moves(&[0], &[], now).give.len(), given);
        }
        assert_eq!(leader.moves(&[], &[], Time(16_999)).take, [0; 0]);
        assert_eq!(leader.moves(&[], &[], Time(17_000)).take, [0]);
    }

    #[test]
    fn replicas_that_come_and_go_settle_on_an_even_share() {
        for seed in 0..100 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mode = Mode::Shards(rng.u32(1..12));
            let mut leases = Leases::default();
            let mut now = Time(0);
            let mut replicas: Vec<(Election, Vec<u32>)> = Vec::new();
            for epoch in 0..4 {
                replicas.retain(|_| rng.bool());
                replicas.extend(
                    (0..rng.u32(1..3))
                        .map(|n| (replica(&format!("r{epoch}-{n}"), mode), Vec::new())),
                );
                for _ in 0..15 {
                    now = now + Duration::from_secs(2);
                    rng.shuffle(&mut replicas);
                    // All replicas list before any of them writes, so that they contend.
                    for (election, _) in &mut replicas {
                        election.listed(leases.list(), now);
                    }
                    for (election, held) in &mut replicas {
                        leases.write(election.claim(election.membership(), now));
                        let Moves { take, give } = election.moves(held, &[], now);
                        for shard in &give {
                            assert!(leases.write(election.release(*shard).unwrap()));
                        }
                        held.retain(|shard| !give.contains(shard));
                        for shard in held.iter() {
                            let renewal = election.claim(election.name_of(*shard), now);
                            assert!(leases.write(renewal), "seed {seed}");
                        }
                        for shard in take {
                            if leases.write(election.claim(election.name_of(shard), now)) {
                                held.push(shard);
                            }
                        }
                    }
                }
                let shares: Vec<_> = replicas.iter().map(|(_, held)| held.len()).collect();
                assert_eq!(shares.iter().sum::<usize>(), mode.shards() as usize, "seed {seed}");
                let spread = shares.iter().max().unwrap() - shares.iter().min().unwrap();
                assert!(spread <= 1, "seed {seed}");
            }
        }
    }
}
