//! Takes, renews and releases Leases, and records in `Ownership` which shards this replica holds.
//!
//! A *shard* is the objects that one Lease covers. A leader election has one shard. With
//! `--shards`, each replica announces itself in a *membership Lease*, and takes an equal *share* of
//! the shards. The [`Mode`] says which of the two elections a replica runs. A *rival* is a replica
//! with another mode, as during a rolling update that changes `--shards`.
//!
//! [`operator_core::election`] decides which shards to move. This module carries the decisions out
//! in *rounds*, at least one a second. In this replica, a shard is in one of these states:
//!
//! - **Not held.** No handler of the shard runs. A round claims the Lease if the Lease is free and
//!   this replica has less than its share.
//! - **Claimed.** The write has succeeded. The shard becomes active if one more list shows that the
//!   Lease still names this replica, and that no replica runs in another mode.
//! - **Active.** The shard has a [`HeldLease`], its handlers run, and the rounds renew the Lease.
//! - **Draining.** The operator is shutting down, or another replica should get the shard. No new
//!   handler starts. The rounds go on renewing the Lease until the running handlers have finished.
//! - **Lost.** An active or draining shard's Lease was not renewed in time, or names another
//!   replica. The handlers are cancelled at once.
//! - **Ended.** No handler runs any more. If the Lease still names this replica, the round releases
//!   the Lease. The shard is then back in the first state.
//!
//! So a Lease is never released while a handler of its shard runs.

pub(crate) mod deployed;
mod drain;
mod leases;

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use futures::future::join_all;
use operator_core::{
    election::{Election, Moves, Rival},
    failure::{Cause, Failure, Policy},
    json::digest::DigestKey,
    stored::lease::{Lease, LeaseWrite, Mode, Scope, Timing},
    time::{Time, rounded},
};
use serde_json::json;
use tokio::{
    sync::oneshot,
    task::{JoinError, JoinSet},
};

use self::{
    drain::Ending,
    leases::{LeaseClient, ListScope},
};
use crate::{
    Error, clock,
    cluster::Cluster,
    config::Config,
    health::{ELECTION, WatchHealth},
    ownership::HeldLease,
};

/// The number of the one shard of a leader election, or of an operator without an election.
const ONLY_SHARD: u32 = 0;
/// How much of the host's name goes into this replica's identity.
const LONGEST_HOST_NAME: usize = 63;

/// Takes part in the election, and returns when the shutdown has drained every shard of this
/// replica. `first_round_done` is dropped after the first round, which tells start-up to go on.
pub(crate) async fn run(
    cluster: Arc<Cluster>,
    first_round_done: oneshot::Sender<()>,
) -> Result<(), Error> {
    let Some(mode) = cluster.ownership.mode else {
        // Without an election there is one shard, which has no Lease in the cluster to expire.
        let lease = HeldLease::new(&cluster.stopping, ONLY_SHARD, None);
        cluster.ownership.begin(std::slice::from_ref(&lease));
        drop(first_round_done);
        drain::hold(&cluster, &lease).await;
        return Ok(());
    };
    let mut elector = Elector::new(cluster, mode);
    elector.round().await?;
    drop(first_round_done);
    while !elector.has_left() {
        elector.wait_for_next_round().await;
        elector.round().await?;
    }
    Ok(())
}

/// Fails if the election is on only by default, and RBAC forbids its Leases. The check changes
/// nothing in the cluster. Start-up calls it early, so that a pod which cannot run stops before it
/// changes the webhooks or the CRDs of the release that is running.
pub(crate) async fn check_permissions(cluster: &Arc<Cluster>) -> Result<(), Error> {
    if !is_election_on_by_default(&cluster.config) {
        return Ok(());
    }
    let client = LeaseClient::new(cluster.clone(), Timing(cluster.config.lease_duration));
    match client.try_out(cluster.name.as_str()).await {
        Ok(()) => Ok(()),
        Err(failure) => refuse_if_forbidden(&cluster.config, &failure),
    }
}

/// Whether there is an election only because the operator runs in a pod. Neither the program nor a
/// flag has asked for the election.
fn is_election_on_by_default(config: &Config) -> bool {
    config.election.is_some() && config.election_is_default && !config.take_over
}

/// Turns an RBAC failure into an error that stops the operator, if the election is on only by
/// default. The pod's Role may then never have had a rule for Leases. If the pod kept retrying, it
/// would run and handle nothing.
fn refuse_if_forbidden(config: &Config, failure: &Failure) -> Result<(), Error> {
    if is_election_on_by_default(config) && *failure.cause() == Cause::Rbac {
        return Err(Error::Setup(format!(
            "cannot take part in the election, which is on by default in a pod: {failure}. Grant \
             the rules for Leases that the command `rbac` prints, or pass --leader-elect=false if \
             no two pods ever handle the same object"
        )));
    }
    Ok(())
}

/// This replica's part in the election.
struct Elector {
    cluster: Arc<Cluster>,
    mode: Mode,
    timing: Timing,
    /// What this replica has seen of the Leases. It makes the decisions, and sends nothing.
    election: Election,
    client: LeaseClient,
    /// Tells the health endpoints whether the requests for Leases succeed.
    health: WatchHealth,
    /// A task for each [`HeldLease`], which returns when the shard has ended.
    shard_tasks: JoinSet<EndedShard>,
    /// When each Lease of this replica is next renewed, by the Lease's name.
    renewals: HashMap<String, Time>,
    /// What the next list asks for.
    list_scope: ListScope,
    /// The first failure of this round.
    failure: Option<Failure>,
    /// Whether there has been a round in which every request succeeded.
    has_reached_leases: bool,
    /// What the last "standing by" log line said, so that the line is not repeated in each round.
    logged_standby: Option<Standby>,
    /// The panic of a shard's task, which the next round returns.
    panic: Option<JoinError>,
    /// Whether a round has noticed the shutdown. No more Leases are taken from then on.
    is_leaving: bool,
}

struct EndedShard {
    shard: u32,
    ending: Ending,
}

/// Why this replica handles nothing.
#[derive(PartialEq)]
enum Standby {
    /// The replica with this identity is the leader.
    Leader(String),
    /// The local run with this identity has taken over.
    TakeOver(String),
    /// Other replicas run in this mode, as during a rolling update that changes `--shards`.
    Mode(Mode),
}

/// The `holderIdentity` of this process: the pod's name, and a part that differs after a restart.
/// The identity is valid in an object's name, since the membership Lease is named after it.
fn new_identity() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_default().to_lowercase();
    let host: String = host
        .chars()
        .take(LONGEST_HOST_NAME)
        .map(|c| if c.is_ascii_alphanumeric() { c } else { '-' })
        .collect();
    let host = match host.trim_matches('-') {
        "" => "local",
        host => host,
    };
    format!("{host}-{:08x}", fastrand::u32(..))
}

/// Describes which objects this replica handles, so that a replica on standby can warn if the
/// leader handles other objects.
///
/// Two installations of one program may split the objects by namespace, or with selectors that they
/// give to `Operator::configure`. The digest of those selectors leaves out the handlers' names,
/// which a release may change.
fn scope_of(cluster: &Cluster) -> Scope {
    let mut configured = BTreeSet::new();
    for handler in cluster.resources.iter().flat_map(|resource| &resource.rules.handlers) {
        if let Some(selectors) = &handler.configured_selectors {
            configured.insert([&selectors.labels, &selectors.annotations, &selectors.fields]);
        }
    }
    let mut selectors = String::new();
    if !configured.is_empty() {
        selectors = DigestKey::default().salted(&json!(configured).to_string()).of(None).to_hex();
    }
    Scope { namespaces: cluster.config.namespaces.for_lease(), selectors }
}

impl Elector {
    fn new(cluster: Arc<Cluster>, mode: Mode) -> Self {
        let timing = Timing(cluster.config.lease_duration);
        let identity = new_identity();
        tracing::info!(
            identity,
            namespace = cluster.own_namespace(),
            "joining the election, with {mode}"
        );
        Self {
            election: Election::new(cluster.name.clone(), identity, mode, timing)
                .watching(scope_of(&cluster))
                .taking_over(cluster.config.take_over),
            client: LeaseClient::new(cluster.clone(), timing),
            health: cluster.health.register_watch(ELECTION.into()),
            cluster,
            mode,
            timing,
            shard_tasks: JoinSet::new(),
            renewals: HashMap::new(),
            list_scope: ListScope::Labelled,
            failure: None,
            has_reached_leases: false,
            logged_standby: None,
            panic: None,
            is_leaving: false,
        }
    }

    /// Whether the operator is shutting down, and the last of this replica's shards has ended.
    fn has_left(&self) -> bool {
        self.is_leaving && self.shard_tasks.is_empty()
    }

    /// Waits for the next poll, renewal or expiry, for the shutdown, or for a shard to end.
    async fn wait_for_next_round(&mut self) {
        let now = clock::now();
        let mut poll_period = self.timing.poll_period();
        if self.election.rival(now).is_some() {
            // Two rivals that start together see each other, and both stand by. If they polled at
            // the same times, they would also try again together, for ever. So the period is
            // random.
            poll_period = poll_period.mul_f64(0.5 + fastrand::f64() / 2.0);
        }
        let next_poll = now + poll_period;
        let next_renewal = self.renewals.values().copied().filter(|time| *time > now).min();
        let next_deadline = Time::sooner(next_renewal, self.election.next_expiry(now));
        tokio::select! {
            () = clock::sleep_until(Time::sooner(Some(next_poll), next_deadline)) => {}
            () = self.cluster.stopping.cancelled(), if !self.is_leaving => {}
            Some(ended) = self.shard_tasks.join_next() => self.end_shard(ended),
        }
    }

    /// Lists the Leases, renews this replica's Leases, moves shards, and releases the Leases of
    /// ended shards. A failed request is only reported to `health`, since the next round tries
    /// again.
    async fn round(&mut self) -> Result<(), Error> {
        while let Some(ended) = self.shard_tasks.try_join_next() {
            self.end_shard(ended);
        }
        if let Some(panic) = self.panic.take() {
            return Err(Error::Panicked(panic));
        }
        let begins_to_leave = !self.is_leaving && self.cluster.stopping.is_cancelled();
        if begins_to_leave {
            self.is_leaving = true;
        }

        let has_fresh_list = self.list_leases().await;
        self.renew_shards().await;
        if begins_to_leave {
            self.leave_membership().await;
        }
        if has_fresh_list && !self.is_leaving {
            self.rebalance().await?;
        }
        self.release_ended_shards().await;

        self.report_round()
    }

    /// Tells `health` whether the round's requests have succeeded. It fails only if RBAC forbids an
    /// election that is on by default.
    fn report_round(&mut self) -> Result<(), Error> {
        let Some(failure) = self.failure.take() else {
            self.has_reached_leases = true;
            // `health` treats the election as a watch. `connected` makes it ready, and `working`
            // ends an outage.
            self.health.connected();
            self.health.working();
            return Ok(());
        };
        // `check_permissions` passes if the API server is out of reach. So until a round has
        // succeeded, a missing RBAC rule may still come to light here.
        if !self.has_reached_leases {
            refuse_if_forbidden(&self.cluster.config, &failure)?;
        }
        self.health.failing(&failure, self.timing.poll_period());
        Ok(())
    }

    fn end_shard(&mut self, ended: Result<EndedShard, JoinError>) {
        let EndedShard { shard, ending } = match ended {
            Ok(ended) => ended,
            Err(panic) => {
                // The operator must stop, or it would hold a shard that it never handles again.
                self.panic = Some(panic);
                return;
            }
        };
        let name = self.election.name_of(shard);
        self.cluster.ownership.end(shard);
        self.renewals.remove(&name);
        match ending {
            Ending::Drained => tracing::info!("handing over the Lease {name}"),
            Ending::Lost => {
                self.cluster.metrics.lost_a_lease();
                tracing::warn!(
                    "lost the Lease {name}, which was not renewed within {} or was taken; its \
                     handlers are cancelled",
                    rounded(self.timing.renew_deadline())
                );
            }
        }
    }

    /// Lists the Leases, and cancels the handlers of each shard whose Lease no longer names this
    /// replica. Returns whether the list succeeded.
    async fn list_leases(&mut self) -> bool {
        let listed = match self.client.list(self.list_scope).await {
            Ok(listed) => listed,
            Err(failure) => {
                self.note_failure(failure);
                return false;
            }
        };
        let are_all_labelled = self.election.listed(listed, clock::now());
        self.list_scope = if are_all_labelled { ListScope::Labelled } else { ListScope::All };
        for lease in self.cluster.ownership.leases() {
            if !self.election.names_us(lease.shard) {
                lease.halt();
            }
        }
        true
    }

    /// Renews the Leases of the active and draining shards, where a renewal is due.
    async fn renew_shards(&mut self) {
        let mut due = self.cluster.ownership.leases();
        due.retain(|lease| {
            lease.is_held() && self.is_renewal_due(&self.election.name_of(lease.shard))
        });
        let names = due.iter().map(|lease| self.election.name_of(lease.shard)).collect();
        let deadlines = self.claim(names).await;
        for lease in due {
            if let Some(deadline) = deadlines.get(&self.election.name_of(lease.shard)) {
                lease.extend(*deadline);
            }
        }
    }

    fn is_renewal_due(&self, name: &str) -> bool {
        self.renewals.get(name).is_none_or(|time| *time <= clock::now())
    }

    /// Deletes the membership Lease. At shutdown that happens before any shard is released, so that
    /// the other replicas raise their share and take each shard as soon as it is free.
    async fn leave_membership(&mut self) {
        let name = self.election.membership();
        let was_member = self.renewals.remove(&name).is_some();
        if was_member && let Err(failure) = self.client.delete(&name).await {
            self.note_failure(failure);
        }
    }

    /// Drains the shards beyond this replica's share, or takes free shards up to that share.
    async fn rebalance(&mut self) -> Result<(), Error> {
        let leases = self.cluster.ownership.leases();
        // Of two replicas with different modes, the replica that already holds shards carries on.
        // Only the newcomer, which holds none, stands by.
        if leases.is_empty() && self.election.rival(clock::now()).is_some() {
            return self.stand_by_for_rival().await;
        }
        if self.must_wait_for_other_take_over()? {
            return Ok(());
        }
        // A leader election has no shares to work out, so its replicas need no membership Leases. A
        // run with `--take-over` announces itself in either mode, so that the replicas stand by.
        if self.mode != Mode::Leader || self.cluster.config.take_over {
            self.maintain_memberships().await;
        }

        let mut active = Vec::new();
        let mut draining = Vec::new();
        for lease in &leases {
            if lease.stopping.is_cancelled() {
                draining.push(lease.shard);
            } else {
                active.push(lease.shard);
            }
        }
        let Moves { take, give } = self.election.moves(&active, &draining, clock::now());
        for lease in &leases {
            if give.contains(&lease.shard) {
                lease.stopping.cancel();
            }
        }
        if !take.is_empty() && self.election.rival(clock::now()).is_none() {
            self.take_shards(take).await;
        }
        self.log_standby();
        Ok(())
    }

    /// Stands by for a rival, which covers the same objects with other Leases. This replica takes
    /// nothing until all Leases of its rivals are released or have expired.
    async fn stand_by_for_rival(&mut self) -> Result<(), Error> {
        if self.cluster.config.take_over {
            // The deployed replicas hand their shards only to a local run that has the same mode,
            // so waiting would not help. A rival that was not yet seen to renew its Lease may have
            // crashed, and is no error.
            return match self.election.rival(clock::now()) {
                Some(Rival::Running(Lease { holder, mode, .. })) => Err(Error::TakeOver(format!(
                    "{holder} runs with {mode}; give this run the same flag"
                ))),
                Some(Rival::Unconfirmed) | None => Ok(()),
            };
        }
        // Delete the membership Lease of this replica. Otherwise a rival that has started at the
        // same moment would see that Lease and stand by too, and neither replica would take a
        // shard.
        self.leave_membership().await;
        self.log_standby();
        Ok(())
    }

    /// Whether another local run with `--take-over` has a Lease that this run must wait for.
    ///
    /// Two such runs must not run together. If the other run was seen to renew its Lease, the
    /// result is an error. Otherwise the other run may have crashed, so this run waits until that
    /// Lease is renewed or expires.
    fn must_wait_for_other_take_over(&self) -> Result<bool, Error> {
        match self.election.other_take_over(clock::now()) {
            Some(Rival::Running(Lease { holder, .. })) => Err(Error::TakeOver(format!(
                "{holder} has taken over already; stop that one first"
            ))),
            Some(Rival::Unconfirmed) => Ok(true),
            None => Ok(false),
        }
    }

    /// Renews the Lease that announces this replica, and deletes those of crashed replicas.
    async fn maintain_memberships(&mut self) {
        let name = self.election.membership();
        if self.is_renewal_due(&name) {
            self.claim(vec![name]).await;
        }
        for dead in self.election.dead_members(clock::now()) {
            if let Err(failure) = self.client.delete_if_unchanged(&dead).await {
                self.note_failure(failure);
            }
        }
    }

    /// Claims free shards, and makes active those that this replica has won.
    async fn take_shards(&mut self, shards: Vec<u32>) {
        let names = shards.iter().map(|shard| self.election.name_of(*shard)).collect();
        let deadlines = self.claim(names).await;
        if deadlines.is_empty() {
            return;
        }
        // Two replicas with different modes may start together. They claim different Leases, so
        // both claims can succeed. So each replica lists again before it starts a handler, and at
        // least one of the two then sees its rival's Lease.
        let has_fresh_list = self.list_leases().await;
        if !has_fresh_list || self.election.rival(clock::now()).is_some() {
            return;
        }

        let mut won = Vec::new();
        for shard in shards {
            if let Some(deadline) = deadlines.get(&self.election.name_of(shard))
                && self.election.names_us(shard)
            {
                won.push(HeldLease::new(&self.cluster.stopping, shard, Some(*deadline)));
            }
        }
        self.cluster.ownership.begin(&won);
        self.logged_standby = None;
        for lease in won {
            tracing::info!("took the Lease {}", self.election.name_of(lease.shard));
            let cluster = self.cluster.clone();
            self.shard_tasks.spawn(async move {
                let ending = drain::hold(&cluster, &lease).await;
                EndedShard { shard: lease.shard, ending }
            });
        }
    }

    /// Why this replica stands by, or `None` if it does not.
    fn standby(&self) -> Option<Standby> {
        if let Some(local_run) = self.election.taken_over_by(clock::now()) {
            return Some(Standby::TakeOver(local_run.to_owned()));
        }
        if let Some(Rival::Running(rival)) = self.election.rival(clock::now())
            && self.cluster.ownership.leases().is_empty()
        {
            return Some(Standby::Mode(rival.mode));
        }
        let leader = self.election.holder(ONLY_SHARD);
        if self.mode == Mode::Leader && !self.election.names_us(ONLY_SHARD) && !leader.is_empty() {
            return Some(Standby::Leader(leader.to_owned()));
        }
        None
    }

    fn log_standby(&mut self) {
        let Some(standby) = self.standby() else { return };
        if self.logged_standby.as_ref() == Some(&standby) {
            return;
        }
        match &standby {
            Standby::Leader(leader) => match self.election.other_scope(ONLY_SHARD) {
                None => tracing::info!(leader, "standing by"),
                Some(Scope { namespaces, .. })
                    if *namespaces != self.cluster.config.namespaces.for_lease() =>
                {
                    tracing::warn!(
                        leader,
                        "standing by for a leader that watches other namespaces ({namespaces}). \
                         Unless this replica is to replace it, give one of them another \
                         --own-namespace"
                    );
                }
                Some(_) => tracing::warn!(
                    leader,
                    "standing by for a leader whose handlers have other selectors, so nobody \
                     handles this replica's objects. Unless it is to replace the leader, give one \
                     of them another --own-namespace, or pass --leader-elect=false if each pod \
                     has objects of its own, as in a DaemonSet"
                ),
            },
            Standby::TakeOver(leader) => tracing::info!(leader, "standing by for --take-over"),
            Standby::Mode(mode) => {
                tracing::info!("standing by until no replica runs with {mode} any more");
            }
        }
        self.logged_standby = Some(standby);
    }

    /// Releases the Leases that name this replica but have no [`HeldLease`]. If a release fails,
    /// the next round tries again, or the Lease expires.
    async fn release_ended_shards(&mut self) {
        let leases = self.cluster.ownership.leases();
        let releases = (0..self.mode.shards())
            .filter(|shard| leases.iter().all(|lease| lease.shard != *shard))
            .filter_map(|shard| self.election.release(shard))
            .collect();
        self.send(releases).await;
    }

    /// Takes or renews the Leases of these names. Returns the new renew deadline of each Lease
    /// whose write succeeded.
    async fn claim(&mut self, names: Vec<String>) -> HashMap<String, Time> {
        // The other replicas count the Lease's duration from when they see the write. This replica
        // counts from before the request, so it stops its handlers before any other replica
        // considers the Lease expired.
        let sent_at = clock::now();
        let stamp = clock::skew().to_wall(sent_at);
        let writes = names.into_iter().map(|name| self.election.claim(name, stamp)).collect();
        let mut deadlines = HashMap::new();
        for name in self.send(writes).await {
            self.renewals.insert(name.clone(), sent_at + self.timing.retry_period());
            deadlines.insert(name, sent_at + self.timing.renew_deadline());
        }
        deadlines
    }

    /// Sends the writes concurrently. Returns the names of the Leases whose writes succeeded.
    async fn send(&mut self, writes: Vec<LeaseWrite>) -> Vec<String> {
        let replies = join_all(writes.iter().map(|write| self.client.write(write))).await;
        let mut written = Vec::new();
        for (write, reply) in writes.into_iter().zip(replies) {
            match reply {
                Ok(lease) => {
                    self.election.saw(lease, clock::now());
                    written.push(write.name);
                }
                // Either another replica was quicker, or the Lease lacks the label and so was
                // missing from the list.
                Err(failure) if *failure.cause() == Cause::AlreadyExists => {
                    self.list_scope = ListScope::All;
                }
                // Another replica was quicker, as the next list will show.
                Err(failure) if failure.policy() == Policy::Reread => {}
                Err(failure) => self.note_failure(failure),
            }
        }
        written
    }

    fn note_failure(&mut self, failure: Failure) {
        if self.failure.is_none() {
            self.failure = Some(failure);
        }
    }
}
