//! Takes, renews and releases Leases, and records in `Ownership` which shards this replica holds.

pub(crate) mod deployed;
mod drain;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use operator_core::{
    client::{Verb, garbled},
    election::{Election, Moves},
    failure::{Cause, Failure, Policy},
    stored::lease::{self, Lease, LeaseWrite, Mode, Timing},
    time::{Time, rounded},
};
use serde_json::{Value, json};
use tokio::{
    sync::oneshot,
    task::{JoinError, JoinSet},
};

use crate::{
    Error, clock,
    cluster::Cluster,
    health::{LEASES, WatchHealth},
    ownership::HeldLease,
};

/// Holds Leases until shutdown has drained their shards. `begun` is dropped after the first
/// election round.
pub(crate) async fn run(cluster: Arc<Cluster>, begun: oneshot::Sender<()>) -> Result<(), Error> {
    let Some(mode) = cluster.ownership.mode else {
        let lease = HeldLease::new(&cluster.stopping, 0, None);
        cluster.ownership.begin(std::slice::from_ref(&lease));
        drop(begun);
        drain::hold(&cluster, &lease).await;
        return Ok(());
    };
    let mut elector = Elector::new(cluster, mode);
    elector.round().await?;
    drop(begun);
    while !(elector.leaving && elector.leases.is_empty()) {
        elector.pause().await;
        elector.round().await?;
    }
    Ok(())
}

struct Elector {
    cluster: Arc<Cluster>,
    mode: Mode,
    timing: Timing,
    election: Election,
    collection: String,
    health: WatchHealth,
    /// One task per held Lease. It returns its shard, and whether that was drained.
    leases: JoinSet<(u32, bool)>,
    /// When each of our Leases is next renewed.
    renewals: HashMap<String, Time>,
    /// A Lease of ours lacks the label, so the selector would hide it.
    unlabelled: bool,
    /// The first failure of this round.
    failure: Option<Failure>,
    /// The leader that the last "standing by" log line named, and whether it was taking over.
    waiting_for: Option<(String, bool)>,
    panic: Option<JoinError>,
    leaving: bool,
}

/// The pod's name, and a part that differs after a restart.
fn identity() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_default().to_lowercase();
    let host: String =
        host.chars().take(63).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    let host = host.trim_matches('-');
    format!("{}-{:08x}", if host.is_empty() { "local" } else { host }, fastrand::u32(..))
}

fn cannot_take_over(Lease { holder, .. }: &Lease) -> Error {
    Error::TakeOver(format!("{holder} has taken over already; stop that one first"))
}

impl Elector {
    fn new(cluster: Arc<Cluster>, mode: Mode) -> Self {
        let (timing, identity) = (Timing(cluster.config.lease_duration), identity());
        tracing::info!(
            identity,
            namespace = cluster.own_namespace(),
            "joining the election, with {mode}"
        );
        Self {
            election: Election::new(cluster.name.clone(), identity, mode, timing)
                .taking_over(cluster.config.take_over),
            collection: lease::collection_path(Some(cluster.own_namespace())),
            health: cluster.health.watch(LEASES.into()),
            cluster,
            mode,
            timing,
            leases: JoinSet::new(),
            renewals: HashMap::new(),
            unlabelled: false,
            failure: None,
            waiting_for: None,
            panic: None,
            leaving: false,
        }
    }

    async fn pause(&mut self) {
        let now = clock::now();
        let renewal = self.renewals.values().copied().filter(|time| *time > now).min();
        let poll = now + self.timing.poll_period();
        let next =
            [Some(poll), self.election.next_expiry(now), renewal].into_iter().flatten().min();
        tokio::select! {
            () = clock::sleep_until(next) => {}
            () = self.cluster.stopping.cancelled(), if !self.leaving => {}
            Some(ended) = self.leases.join_next() => self.end(ended),
        }
    }

    fn end(&mut self, ended: Result<(u32, bool), JoinError>) {
        // A panic stops the operator, which would otherwise keep a shard that it never handles
        // again.
        let (shard, was_drained) = match ended {
            Ok(ended) => ended,
            Err(panic) => return self.panic = Some(panic),
        };
        let name = self.election.name_of(shard);
        self.cluster.ownership.end(shard);
        self.renewals.remove(&name);
        if was_drained {
            tracing::info!("handing over the Lease {name}");
        } else {
            self.cluster.metrics.lost_a_lease();
            tracing::warn!(
                "lost the Lease {name}, which was not renewed within {} or was taken; its \
                 handlers are cancelled",
                rounded(self.timing.renew_deadline())
            );
        }
    }

    async fn round(&mut self) -> Result<(), Error> {
        while let Some(ended) = self.leases.try_join_next() {
            self.end(ended);
        }
        if let Some(panic) = self.panic.take() {
            return Err(Error::Panicked(panic));
        }
        let begins_to_leave = !self.leaving && self.cluster.stopping.is_cancelled();
        self.leaving |= begins_to_leave;
        let listed_leases = self.list_leases().await;
        self.renew().await;
        if begins_to_leave && self.renewals.remove(&self.election.membership()).is_some() {
            // Leave the membership first, so that the other replicas raise their share and take
            // each shard as it is released.
            self.delete(&self.election.membership(), json!({})).await;
        }
        if listed_leases && !self.leaving {
            self.rebalance().await?;
        }
        self.release().await;
        match self.failure.take() {
            Some(failure) => self.health.failing(&failure, self.timing.poll_period()),
            None => {
                self.health.connected();
                self.health.working();
            }
        }
        Ok(())
    }

    /// The limit for one request. It leaves time for a retry before the renew deadline.
    fn time_limit(&self) -> Duration {
        self.timing.renew_deadline() / 3
    }

    async fn list_leases(&mut self) -> bool {
        let (api, operator) = (&self.cluster.api, &self.cluster.name);
        let selector = if self.unlabelled { String::new() } else { lease::selector(operator) };
        let path = format!("{}?labelSelector={selector}", self.collection);
        let listed = api.with_timeout("list", self.time_limit(), api.list_as::<Value>(&path)).await;
        let items = listed.and_then(|mut list| {
            list.get_mut("items")
                .and_then(Value::as_array_mut)
                .map(std::mem::take)
                .ok_or_else(garbled)
        });
        let leases = match items {
            Ok(items) => items.iter().map(|lease| Lease::read(lease, operator)).collect(),
            Err(failure) => {
                self.failure.get_or_insert(failure);
                return false;
            }
        };
        self.unlabelled = !self.election.listed(leases, clock::now());
        for lease in self
            .cluster
            .ownership
            .leases()
            .iter()
            .filter(|lease| !self.election.names_us(lease.shard))
        {
            lease.halt();
        }
        true
    }

    /// Returns which of the writes succeeded.
    async fn send(&mut self, writes: Vec<LeaseWrite>) -> Vec<bool> {
        let (api, time_limit, collection) =
            (&self.cluster.api, self.time_limit(), &self.collection);
        let send = |LeaseWrite { name, creates, body }| async move {
            let verb = if creates { Verb::CREATE } else { Verb::MERGE };
            let path = if creates { collection.clone() } else { format!("{collection}/{name}") };
            let reply = api
                .with_timeout(verb.word(), time_limit, api.write_at_once(verb, &path, &body))
                .await?;
            serde_json::from_slice::<Value>(&reply).map_err(|_| garbled())
        };
        let replies = join_all(writes.into_iter().map(send)).await;
        let take_in = |reply: Result<Value, Failure>| {
            match &reply {
                Ok(lease) => {
                    self.election.saw(Lease::read(lease, &self.cluster.name), clock::now())
                }
                // Another replica was quicker.
                Err(failure) if failure.policy() == Policy::Reread => {
                    self.unlabelled |= *failure.cause() == Cause::AlreadyExists
                }
                Err(failure) => _ = self.failure.get_or_insert(failure.clone()),
            }
            reply.is_ok()
        };
        replies.into_iter().map(take_in).collect()
    }

    /// Takes or renews Leases. Returns the new renew deadline of each, or `None` if its write
    /// failed.
    async fn claim(&mut self, names: Vec<String>) -> Vec<Option<Time>> {
        // Count from before the request, so that our deadline precedes the expiry that the others
        // compute.
        let sent = clock::now();
        let writes = names.iter().map(|name| self.election.claim(name.clone(), sent)).collect();
        let landed = self.send(writes).await;
        let note = |(name, landed): (String, bool)| {
            landed.then(|| {
                self.renewals.insert(name, sent + self.timing.retry_period());
                sent + self.timing.renew_deadline()
            })
        };
        names.into_iter().zip(landed).map(note).collect()
    }

    fn is_due(&self, name: &str) -> bool {
        self.renewals.get(name).is_none_or(|time| *time <= clock::now())
    }

    async fn renew(&mut self) {
        let mut leases = self.cluster.ownership.leases();
        leases.retain(|lease| lease.is_held() && self.is_due(&self.election.name_of(lease.shard)));
        let names = leases.iter().map(|lease| self.election.name_of(lease.shard)).collect();
        for (lease, until) in leases.iter().zip(self.claim(names).await) {
            if let Some(until) = until {
                lease.extend(until);
            }
        }
    }

    async fn rebalance(&mut self) -> Result<(), Error> {
        let leases = self.cluster.ownership.leases();
        match self.election.rival(clock::now()) {
            Some((rival, true)) if leases.is_empty() => return Err(self.refusal(rival)),
            // A replica with another mode holds a Lease. Wait: it keeps running, or its Lease
            // expires if it crashed.
            Some(_) if leases.is_empty() => return Ok(()),
            _ => {}
        }
        match self.election.other_take_over(clock::now()) {
            Some((lease, true)) => return Err(cannot_take_over(lease)),
            Some(_) => return Ok(()),
            None => {}
        }
        if self.mode != Mode::Leader || self.cluster.config.take_over {
            if self.is_due(&self.election.membership()) {
                self.claim(vec![self.election.membership()]).await;
            }
            for dead in self.election.dead_members(clock::now()) {
                self.delete(
                    &dead.name,
                    json!({"preconditions": {"resourceVersion": dead.version}}),
                )
                .await;
            }
        }
        let shards = |stopping: bool| -> Vec<_> {
            let matching = leases.iter().filter(|lease| lease.stopping.is_cancelled() == stopping);
            matching.map(|lease| lease.shard).collect()
        };
        let Moves { take, give } = self.election.moves(&shards(false), &shards(true), clock::now());
        leases
            .iter()
            .filter(|lease| give.contains(&lease.shard))
            .for_each(|lease| lease.stopping.cancel());
        if !take.is_empty() && self.election.rival(clock::now()).is_none() {
            self.take(take).await;
        }
        let taker = self.election.taken_over_by(clock::now());
        let leader = taker.unwrap_or(self.election.holder(0));
        let is_standby = taker.is_some()
            || (self.mode == Mode::Leader && !self.election.names_us(0) && !leader.is_empty());
        let waiting_for = Some((leader.to_owned(), taker.is_some()));
        if is_standby && self.waiting_for != waiting_for {
            tracing::info!(
                leader,
                "standing by{}",
                if taker.is_some() { " for --take-over" } else { "" }
            );
            self.waiting_for = waiting_for;
        }
        Ok(())
    }

    async fn take(&mut self, shards: Vec<u32>) {
        let untils =
            self.claim(shards.iter().map(|shard| self.election.name_of(*shard)).collect()).await;
        let claimed_any = untils.iter().any(Option::is_some);
        // If two replicas with different modes claim at once, at least one sees the other in this
        // list.
        if !claimed_any || !self.list_leases().await || self.election.rival(clock::now()).is_some()
        {
            return;
        }
        let leases: Vec<_> = std::iter::zip(shards, untils)
            .filter(|(shard, until)| until.is_some() && self.election.names_us(*shard))
            .map(|(shard, until)| HeldLease::new(&self.cluster.stopping, shard, until))
            .collect();
        self.cluster.ownership.begin(&leases);
        self.waiting_for = None;
        for lease in leases {
            tracing::info!("took the Lease {}", self.election.name_of(lease.shard));
            let cluster = self.cluster.clone();
            self.leases.spawn(async move { (lease.shard, drain::hold(&cluster, &lease).await) });
        }
    }

    /// Releases the Leases that name this replica but have no `HeldLease`. If that fails, they
    /// expire.
    async fn release(&mut self) {
        let leases = self.cluster.ownership.leases();
        let idle = (0..self.mode.shards())
            .filter(|shard| leases.iter().all(|lease| lease.shard != *shard));
        self.send(idle.filter_map(|shard| self.election.release(shard)).collect()).await;
    }

    async fn delete(&mut self, name: &str, options: Value) {
        let (api, path) = (&self.cluster.api, format!("{}/{name}", self.collection));
        let request = api.write_at_once(Verb::DELETE, &path, &options);
        if let Err(failure) = api.with_timeout("delete", self.time_limit(), request).await
            && !matches!(failure.policy(), Policy::Reread | Policy::Forget)
        {
            self.failure.get_or_insert(failure);
        }
    }

    fn refusal(&self, rival: &Lease) -> Error {
        Error::Setup(format!(
            "this replica has {}, and {} runs with {}, so both would handle the same objects; \
             give all replicas one setting, and stop them all before you change it",
            self.mode, rival.holder, rival.mode
        ))
    }
}
