//! What one replica has seen of the Leases, and which it should take or give up.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use crate::{
    name::OperatorName,
    stored::lease::{Lease, LeaseWrite, Mode, Timing, take_over_name},
    time::Time,
};

struct Observed {
    lease: Lease,
    /// When this version was first seen.
    at: Time,
    /// Its holder was seen to renew it, so it is not left over from a crash.
    renewed: bool,
}

impl Observed {
    fn expiry(&self) -> Time {
        self.at + Duration::from_secs(self.lease.seconds)
    }

    fn is_live(&self, now: Time) -> bool {
        !self.lease.holder.is_empty() && now < self.expiry()
    }
}

/// The shards that should change owner.
#[derive(Debug, Default, PartialEq)]
pub struct Moves {
    /// Free ones that this replica should claim.
    pub take: Vec<u32>,
    /// Its own, which it should drain and release.
    pub give: Vec<u32>,
}

/// One replica's view.
pub struct Election {
    operator: OperatorName,
    identity: String,
    mode: Mode,
    timing: Timing,
    seen: BTreeMap<String, Observed>,
    takes_over: bool,
}

impl Election {
    /// `identity` must be unique to the process, and valid as the suffix of an object name.
    pub fn new(operator: OperatorName, identity: String, mode: Mode, timing: Timing) -> Self {
        Self { operator, identity, mode, timing, seen: BTreeMap::new(), takes_over: false }
    }

    /// Makes this a local run that asks for every shard.
    #[must_use]
    pub fn taking_over(self, takes_over: bool) -> Self {
        Self { takes_over, ..self }
    }

    /// The name of a shard's Lease.
    pub fn name_of(&self, shard: u32) -> String {
        match self.mode {
            Mode::Leader => self.operator.as_str().into(),
            Mode::Shards(_) => format!("{}-shard-{shard}", self.operator.as_str()),
        }
    }

    /// The name of the Lease that announces this replica, so that it is given a share of the
    /// shards, or all.
    pub fn membership(&self) -> String {
        if self.takes_over {
            take_over_name(&self.operator)
        } else {
            self.member_prefix() + &self.identity
        }
    }

    /// The local run for which this replica stands by. A Lease that was never seen renewed does not
    /// count, or one that a killed run has left would delay each start.
    pub fn taken_over_by(&self, now: Time) -> Option<&str> {
        let name = take_over_name(&self.operator);
        let taker = self.live_others(now).find(|known| known.lease.name == name && known.renewed);
        taker.map(|known| &*known.lease.holder)
    }

    /// For a local run that takes over: the live take-over Lease of another run, and whether that
    /// Lease was seen to be renewed.
    pub fn other_take_over(&self, now: Time) -> Option<(&Lease, bool)> {
        if !self.takes_over {
            return None;
        }
        let name = take_over_name(&self.operator);
        let other = self.live_others(now).find(|known| known.lease.name == name)?;
        Some((&other.lease, other.renewed))
    }

    fn member_prefix(&self) -> String {
        format!("{}-member-", self.operator.as_str())
    }

    /// Records a list of Leases. Returns whether all the relevant ones have the label that we
    /// select on.
    pub fn listed(&mut self, mut leases: Vec<Lease>, now: Time) -> bool {
        let shards: Vec<_> = (0..self.mode.shards()).map(|shard| self.name_of(shard)).collect();
        leases.retain(|lease| lease.labelled || shards.contains(&lease.name));
        self.seen.retain(|name, known| {
            if leases.iter().any(|lease| lease.name == *name) {
                return true;
            }
            // A deleted Lease counts until it expires, since its holder may still be working.
            known.lease.version.clear();
            shards.contains(name) && known.is_live(now)
        });
        let labelled = leases.iter().all(|lease| lease.labelled);
        leases.into_iter().for_each(|lease| self.saw(lease, now));
        labelled
    }

    /// Records one Lease, such as the reply to a write.
    pub fn saw(&mut self, lease: Lease, now: Time) {
        let known = self.seen.get(&lease.name).map(|known| &known.lease);
        if known.is_none_or(|known| known.version != lease.version) {
            let renewed = known.is_some_and(|known| known.holder == lease.holder);
            self.seen.insert(lease.name.clone(), Observed { lease, at: now, renewed });
        }
    }

    /// Who was last seen to hold a shard.
    pub fn holder(&self, shard: u32) -> &str {
        self.seen.get(&self.name_of(shard)).map_or("", |known| &known.lease.holder)
    }

    /// Whether this replica was last seen to hold the shard.
    pub fn names_us(&self, shard: u32) -> bool {
        self.holder(shard) == self.identity
    }

    fn live_others(&self, now: Time) -> impl Iterator<Item = &Observed> {
        self.seen
            .values()
            .filter(move |known| known.is_live(now) && known.lease.holder != self.identity)
    }

    /// A live Lease of a replica with a different [`Mode`], and whether it was seen to be renewed.
    pub fn rival(&self, now: Time) -> Option<(&Lease, bool)> {
        // A killed run leaves that Lease for good.
        let take_over = take_over_name(&self.operator);
        let rivals = self
            .live_others(now)
            .filter(|known| known.lease.mode != self.mode && known.lease.name != take_over);
        rivals.max_by_key(|known| known.renewed).map(|known| (&known.lease, known.renewed))
    }

    /// When the next of the others' Leases runs out.
    pub fn next_expiry(&self, now: Time) -> Option<Time> {
        self.live_others(now).map(Observed::expiry).min()
    }

    /// The expired membership Leases of replicas that exited without deleting them.
    pub fn dead_members(&self, now: Time) -> Vec<Lease> {
        let (prefix, own) = (self.member_prefix(), self.membership());
        let others =
            self.seen.iter().filter(|(name, _)| name.starts_with(&prefix) && **name != own);
        others
            .filter(|(_, known)| !known.is_live(now))
            .map(|(_, known)| known.lease.clone())
            .collect()
    }

    /// The moves that balance the shards, for a replica that works on `active` and is draining
    /// `draining`.
    pub fn moves(&self, active: &[u32], draining: &[u32], now: Time) -> Moves {
        if self.taken_over_by(now).is_some() {
            return Moves { take: Vec::new(), give: active.to_vec() };
        }
        let (prefix, shards) = (self.member_prefix(), 0..self.mode.shards());
        let is_member = |lease: &Lease| lease.name.starts_with(&prefix) && lease.mode == self.mode;
        let others =
            self.live_others(now).filter(|known| !self.takes_over && is_member(&known.lease));
        let mut members: Vec<_> =
            others.map(|known| &*known.lease.holder).chain([&*self.identity]).collect();
        // The replicas with the most shards get the remainder, so that the fewest shards move.
        let held_by =
            |member: &str| shards.clone().filter(|shard| self.holder(*shard) == member).count();
        members.sort_by_cached_key(|member| (Reverse(held_by(member)), *member));
        let rank = members.iter().position(|member| *member == self.identity).unwrap_or_default();
        let quota = shards.len() / members.len() + usize::from(rank < shards.len() % members.len());

        let is_taken = |shard: &u32| {
            let name = self.name_of(*shard);
            let is_ours = active.contains(shard) || draining.contains(shard);
            is_ours || self.live_others(now).any(|known| known.lease.name == name)
        };
        let mut free: Vec<_> = shards.filter(|shard| !is_taken(shard)).collect();
        // Replicas start at different offsets to avoid contention, and prefer shards that they held
        // before.
        let start = rank * free.len() / members.len();
        free.rotate_left(start);
        free.sort_by_key(|shard| !self.names_us(*shard));
        free.truncate(quota.saturating_sub(active.len() + draining.len()));
        Moves { take: free, give: active.iter().skip(quota).copied().collect() }
    }

    /// Takes or renews the Lease of this name.
    pub fn claim(&self, name: String, now: Time) -> LeaseWrite {
        let known = self.seen.get(&name).map(|known| known.lease.clone());
        let lease = known.unwrap_or_else(|| Lease::absent(name, self.mode));
        lease.claim(&self.operator, &self.identity, self.mode, self.timing, now)
    }

    /// Gives up a shard's Lease, if it names this replica.
    pub fn release(&self, shard: u32) -> Option<LeaseWrite> {
        let lease = &self.seen.get(&self.name_of(shard))?.lease;
        (lease.holder == self.identity && !lease.version.is_empty()).then(|| lease.release())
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

    #[derive(Default)]
    struct Leases(BTreeMap<String, Value>, u64);

    impl Leases {
        fn list(&self) -> Vec<Lease> {
            self.0.values().map(|lease| Lease::read(lease, &operator())).collect()
        }

        fn write(&mut self, write: LeaseWrite) -> bool {
            let lease = self.0.entry(write.name).or_default();
            let fits =
                lease["metadata"]["resourceVersion"] == write.body["metadata"]["resourceVersion"];
            if fits {
                self.1 += 1;
                crate::json::patch::merge(lease, &write.body);
                lease["metadata"]["resourceVersion"] = json!(self.1.to_string());
            }
            fits
        }
    }

    #[test]
    fn a_lease_expires_by_the_observers_clock_whatever_time_its_holder_wrote() {
        for holders_clock in [Time(0), Time(4_000_000_000_000)] {
            let (mut leases, mut standby) = (Leases::default(), replica("b", Mode::Leader));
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
        let (mut leases, mut leader) = (Leases::default(), replica("a", Mode::Leader));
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
            let (mode, mut leases, mut now) =
                (Mode::Shards(rng.u32(1..12)), Leases::default(), Time(0));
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
                    replicas
                        .iter_mut()
                        .for_each(|(election, _)| _ = election.listed(leases.list(), now));
                    for (election, held) in &mut replicas {
                        leases.write(election.claim(election.membership(), now));
                        let Moves { take, give } = election.moves(held, &[], now);
                        give.iter().for_each(|shard| {
                            assert!(leases.write(election.release(*shard).unwrap()))
                        });
                        held.retain(|shard| !give.contains(shard));
                        held.iter().for_each(|shard| {
                            assert!(
                                leases.write(election.claim(election.name_of(*shard), now)),
                                "seed {seed}"
                            )
                        });
                        held.extend(take.iter().filter(|shard| {
                            leases.write(election.claim(election.name_of(**shard), now))
                        }));
                    }
                }
                let shares = || replicas.iter().map(|(_, held)| held.len());
                assert_eq!(shares().sum::<usize>(), mode.shards() as usize, "seed {seed}");
                assert!(shares().max().unwrap() - shares().min().unwrap() <= 1, "seed {seed}");
            }
        }
    }
}
