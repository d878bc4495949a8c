//! Takes, renews and gives up Leases, and begins and ends terms accordingly.

mod drain;

use std::{collections::HashMap, sync::Arc, time::Duration};

use futures::future::join_all;
use operator_core::{
    failure::{Cause, Failure, Policy},
    lease::{self, Election, Lease, LeaseWrite, Mode, Moves, Timing},
    time::{Time, rounded},
};
use serde_json::{Value, json};
use tokio::{
    sync::oneshot,
    task::{JoinError, JoinSet},
};

use crate::{
    Error,
    client::{Verb, garbled},
    clock,
    cluster::Cluster,
    error::broken,
    health::{LEASES, WatchHealth},
    ownership::Term,
};

/// Holds terms until the cluster has stopped and they are drained. `begun` is told after the first try.
pub(crate) async fn run(cluster: Arc<Cluster>, begun: oneshot::Sender<()>) -> Result<(), Error> {
    let Some(mode) = cluster.tenure.mode else {
        let term = Term::new(&cluster.stopping, 0, None);
        cluster.tenure.begin(std::slice::from_ref(&term));
        drop(begun);
        drain::hold(&cluster, &term).await;
        return Ok(());
    };
    let mut elector = Elector::new(cluster, mode);
    elector.round().await?;
    drop(begun);
    while !elector.has_left {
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
    /// Each term's task, which returns its shard and whether it was drained.
    terms: JoinSet<(u32, bool)>,
    /// When each of our Leases is next renewed.
    renewals: HashMap<String, Time>,
    /// A Lease of ours lacks the label, so the selector would hide it.
    unlabelled: bool,
    /// The first failure of this round.
    failure: Option<Failure>,
    /// The Lease whose holder we last said that we wait for.
    waiting_for: String,
    panic: Option<JoinError>,
    leaving: bool,
    has_left: bool,
}

/// The pod's name, and a part that differs after a restart.
fn identity() -> String {
    let host = std::env::var("HOSTNAME").unwrap_or_default().to_lowercase();
    let host: String =
        host.chars().take(63).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
    format!(
        "{}-{:08x}",
        Some(host.trim_matches('-')).filter(|host| !host.is_empty()).unwrap_or("local"),
        fastrand::u32(..)
    )
}

impl Elector {
    fn new(cluster: Arc<Cluster>, mode: Mode) -> Self {
        let (timing, identity) = (Timing(cluster.config.lease_duration), identity());
        tracing::info!(identity, namespace = cluster.own_namespace(), "joining the election, with {mode}");
        Self {
            election: Election::new(cluster.name.clone(), identity, mode, timing),
            collection: lease::collection_path(Some(cluster.own_namespace())),
            health: cluster.health.watch(LEASES.into()),
            cluster,
            mode,
            timing,
            terms: JoinSet::new(),
            renewals: HashMap::new(),
            unlabelled: false,
            failure: None,
            waiting_for: String::new(),
            panic: None,
            leaving: false,
            has_left: false,
        }
    }

    async fn pause(&mut self) {
        let now = clock::now();
        let renewal = self.renewals.values().copied().filter(|time| *time > now).min();
        let next = [Some(now + self.timing.look_period()), self.election.next_expiry(now), renewal]
            .into_iter()
            .flatten()
            .min();
        tokio::select! {
            () = clock::sleep_until(next) => {}
            () = self.cluster.stopping.cancelled(), if !self.leaving => {}
            Some(ended) = self.terms.join_next() => self.end(ended),
        }
    }

    fn end(&mut self, ended: Result<(u32, bool), JoinError>) {
        // To go on would be to keep a shard that is never handled again.
        let (shard, was_drained) = match ended {
            Ok(ended) => ended,
            Err(panic) => return self.panic = Some(panic),
        };
        let name = self.election.name_of(shard);
        self.cluster.tenure.end(shard);
        self.renewals.remove(&name);
        if was_drained {
            tracing::info!("handing over the Lease {name}");
        } else {
            self.cluster.api.metrics.lost_a_lease();
            tracing::warn!(
                "lost the Lease {name}, which was not renewed within {} or was taken; its handlers are cancelled",
                rounded(self.timing.renew_deadline())
            );
        }
    }

    async fn round(&mut self) -> Result<(), Error> {
        while let Some(ended) = self.terms.try_join_next() {
            self.end(ended);
        }
        self.panic.take().map_or(Ok(()), |panic| Err(broken(&panic)))?;
        let begins_to_leave = !self.leaving && self.cluster.stopping.is_cancelled();
        self.leaving |= begins_to_leave;
        let looked = self.look().await;
        self.renew().await;
        if begins_to_leave && self.renewals.remove(&self.election.membership()).is_some() {
            // First, so that the others raise their share and take each shard as it is released.
            self.delete(&self.election.membership(), json!({})).await;
        }
        if looked && !self.leaving {
            self.rebalance().await?;
        }
        self.release().await;
        self.has_left = self.leaving && self.terms.is_empty();
        match self.failure.take() {
            Some(failure) => self.health.failing(&failure, self.timing.look_period()),
            None => {
                self.health.connected();
                self.health.working();
            }
        }
        Ok(())
    }

    /// A request must leave time for another before the deadline.
    fn patience(&self) -> Duration {
        self.timing.renew_deadline() / 3
    }

    async fn look(&mut self) -> bool {
        let (api, operator) = (&self.cluster.api, &self.cluster.name);
        let selector = if self.unlabelled { String::new() } else { lease::selector(operator) };
        let path = format!("{}?labelSelector={selector}", self.collection);
        let listed = api.promptly("list", self.patience(), api.list_as::<Value>(&path)).await;
        match listed.and_then(|mut list| {
            list.get_mut("items").and_then(Value::as_array_mut).map(std::mem::take).ok_or_else(garbled)
        }) {
            Ok(items) => {
                let leases = items.iter().map(|lease| Lease::read(lease, operator)).collect();
                self.unlabelled = !self.election.listed(leases, clock::now());
            }
            Err(failure) => {
                self.failure.get_or_insert(failure);
                return false;
            }
        }
        self.cluster
            .tenure
            .terms()
            .iter()
            .filter(|term| !self.election.names_us(term.shard))
            .for_each(|term| term.halt());
        true
    }

    /// Returns which of the writes landed.
    async fn send(&mut self, writes: Vec<LeaseWrite>) -> Vec<bool> {
        let (api, patience, collection) = (&self.cluster.api, self.patience(), &self.collection);
        let send = |LeaseWrite { name, creates, body }| async move {
            let (verb, path) = if creates {
                (Verb::Create, collection.clone())
            } else {
                (Verb::Merge, format!("{collection}/{name}"))
            };
            let reply = api.promptly(verb.word(), patience, api.write_at_once(verb, &path, &body)).await?;
            serde_json::from_slice::<Value>(&reply).map_err(|_| garbled())
        };
        let replies = join_all(writes.into_iter().map(send)).await;
        let take_in = |reply: Result<Value, Failure>| {
            match &reply {
                Ok(lease) => self.election.saw(Lease::read(lease, &self.cluster.name), clock::now()),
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

    /// Takes or renews Leases. For each, returns until when it lets us act.
    async fn claim(&mut self, names: Vec<String>) -> Vec<Option<Time>> {
        // From before the request: the others count from when they see it, which is later.
        let sent = clock::now();
        let landed =
            self.send(names.iter().map(|name| self.election.claim(name.clone(), sent)).collect()).await;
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
        let mut terms = self.cluster.tenure.terms();
        terms.retain(|term| term.is_held() && self.is_due(&self.election.name_of(term.shard)));
        let untils = self.claim(terms.iter().map(|term| self.election.name_of(term.shard)).collect()).await;
        terms
            .iter()
            .zip(untils)
            .for_each(|(term, until)| until.into_iter().for_each(|until| term.extend(until)));
    }

    async fn rebalance(&mut self) -> Result<(), Error> {
        let terms = self.cluster.tenure.terms();
        match self.election.rival(clock::now()) {
            Some((rival, true)) if terms.is_empty() => return Err(self.refusal(rival)),
            // Those who were there first go on, and a leftover from a crash runs out.
            Some(_) if terms.is_empty() => return Ok(()),
            _ => {}
        }
        if self.mode != Mode::Leader {
            if self.is_due(&self.election.membership()) {
                self.claim(vec![self.election.membership()]).await;
            }
            for dead in self.election.dead_members(clock::now()) {
                self.delete(&dead.name, json!({"preconditions": {"resourceVersion": dead.version}})).await;
            }
        }
        let shards = |stopping: bool| -> Vec<_> {
            terms
                .iter()
                .filter(|term| term.stopping.is_cancelled() == stopping)
                .map(|term| term.shard)
                .collect()
        };
        let Moves { take, give } = self.election.moves(&shards(false), &shards(true), clock::now());
        terms.iter().filter(|term| give.contains(&term.shard)).for_each(|term| term.stopping.cancel());
        if !take.is_empty() && self.election.rival(clock::now()).is_none() {
            self.take(take).await;
        }
        let leader = self.election.holder(0);
        if self.mode == Mode::Leader
            && !self.election.names_us(0)
            && !leader.is_empty()
            && self.waiting_for != leader
        {
            tracing::info!(leader, "standing by");
            self.waiting_for = leader.into();
        }
        Ok(())
    }

    async fn take(&mut self, shards: Vec<u32>) {
        let untils = self.claim(shards.iter().map(|shard| self.election.name_of(*shard)).collect()).await;
        // Of two rivals that claim at once, at least one sees the other in a list made afterwards.
        if untils.iter().all(Option::is_none)
            || !self.look().await
            || self.election.rival(clock::now()).is_some()
        {
            return;
        }
        let claimed = shards
            .into_iter()
            .zip(untils)
            .filter(|(shard, until)| until.is_some() && self.election.names_us(*shard));
        let terms: Vec<_> =
            claimed.map(|(shard, until)| Term::new(&self.cluster.stopping, shard, until)).collect();
        self.cluster.tenure.begin(&terms);
        self.waiting_for.clear();
        for term in terms {
            tracing::info!("took the Lease {}", self.election.name_of(term.shard));
            let cluster = self.cluster.clone();
            self.terms.spawn(async move { (term.shard, drain::hold(&cluster, &term).await) });
        }
    }

    /// Frees the Leases that name us and have no term. One that cannot be freed runs out.
    async fn release(&mut self) {
        let terms = self.cluster.tenure.terms();
        let idle = (0..self.mode.shards()).filter(|shard| terms.iter().all(|term| term.shard != *shard));
        self.send(idle.filter_map(|shard| self.election.release(shard)).collect()).await;
    }

    async fn delete(&mut self, name: &str, options: Value) {
        let (api, path) = (&self.cluster.api, format!("{}/{name}", self.collection));
        let deleted =
            api.promptly("delete", self.patience(), api.write_at_once(Verb::Delete, &path, &options)).await;
        let failure =
            deleted.err().filter(|failure| !matches!(failure.policy(), Policy::Reread | Policy::Forget));
        self.failure = self.failure.take().or(failure);
    }

    fn refusal(&self, rival: &Lease) -> Error {
        Error::Setup(format!(
            "this replica has {}, and {} runs with {}, so both would handle the same objects; \
             give all replicas one setting, and stop them all before you change it",
            self.mode, rival.holder, rival.mode
        ))
    }
}
