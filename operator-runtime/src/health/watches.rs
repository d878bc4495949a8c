//! Whether each watch works, what is logged when it stops working, and when a failing watch makes
//! the operator give up.
//!
//! Each watch has one *line* on `/readyz`: its name and its [`Status`]. The watch updates that line
//! through a [`WatchHealth`]. The leader election has a line too, and counts as a watch here.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
    time::Duration,
};

use operator_core::{
    failure::{Cause, Failure},
    time::rounded,
};
use tokio::time::Instant;

use super::Health;
use crate::Error;

/// The name of the leader election's line on `/readyz`.
pub(crate) const ELECTION: &str = "the election";

/// While a watch keeps failing for one cause, the warning is repeated this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);
/// The server throttles the watches of a new CRD until its cache is filled. Throttling that is
/// shorter than this gets no warning.
const BRIEF_THROTTLING: Duration = Duration::from_secs(10);

/// Names a watch. It is shown as `pods`, or as `pods in shop`.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct WatchKey<'a> {
    /// The resource's *label*, which is its name in the log and in metrics, or [`ELECTION`].
    resource: Cow<'a, str>,
    /// The watched namespace. `None` for a watch of all namespaces.
    namespace: Option<Cow<'a, str>>,
}

impl WatchKey<'_> {
    fn is_election(&self) -> bool {
        self.resource == ELECTION
    }

    /// The words after "cannot" in a message, such as `watch pods in shop`.
    fn task(&self) -> String {
        if self.is_election() { format!("take part in {self}") } else { format!("watch {self}") }
    }
}

impl fmt::Display for WatchKey<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{} in {namespace}", self.resource),
            None => out.write_str(&self.resource),
        }
    }
}

/// The state of one watch. The operator is ready only while each watch is `Live` or `Absent`.
///
/// A watch begins as `NotListed`. Each other state can follow any state. The comment on a state
/// names the method of [`WatchHealth`] that enters the state.
#[derive(Clone, Default, PartialEq)]
enum Status {
    /// The watch has neither worked nor failed yet.
    #[default]
    NotListed,
    /// The server has accepted the watch ([`WatchHealth::connected`]). An [`Outage`] goes on until
    /// the watch also proves to work ([`WatchHealth::working`]).
    Live,
    /// The last request failed with this text, and will be tried again ([`WatchHealth::failing`]).
    /// This begins an [`Outage`], or continues one.
    Failing(String),
    /// The server has stopped serving the resource, and discovery will say why
    /// ([`WatchHealth::merge`]). An [`Outage`] goes on.
    NoLongerServed,
    /// Discovery does not name the resource, for this reason ([`WatchHealth::waiting`]). This ends
    /// an [`Outage`], so the operator waits for a CRD without limit.
    WaitingForCrd(String),
    /// The resource is optional and not installed, so there is no watch and no problem
    /// ([`WatchHealth::absent`]). This ends an [`Outage`].
    Absent,
}

impl Status {
    fn is_ready(&self) -> bool {
        matches!(self, Self::Live | Self::Absent)
    }
}

/// The text on `/readyz`.
impl fmt::Display for Status {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotListed => out.write_str("not listed yet"),
            Self::Live => out.write_str("live"),
            Self::Failing(failure) => out.write_str(failure),
            Self::NoLongerServed => out.write_str("no longer served"),
            Self::WaitingForCrd(why) => write!(out, "waiting for its CRD: {why}"),
            Self::Absent => out.write_str("optional, and not installed"),
        }
    }
}

#[derive(Clone, Default)]
struct WatchState {
    status: Status,
    outage: Option<Outage>,
}

/// A run of failures of one watch. The outage does not end when the watch reconnects, since a
/// server that accepts each watch and closes it at once has not recovered.
#[derive(Clone)]
struct Outage {
    began: Instant,
    /// From when the outage counts towards giving up. [`Watches::check_outages`] moves this forward
    /// for as long as a restart would not help.
    counts_since: Instant,
    /// When the last warning was logged. `None` if the cause of `last_failure` has had no warning
    /// yet.
    warned: Option<Instant>,
    last_failure: Failure,
}

/// How a failure of a watch is logged.
enum Logged {
    AsWarning,
    AsInfo,
    NotAtAll,
}

impl WatchState {
    /// Begins or continues an outage. A new cause gets a warning at once, and the same cause at
    /// most once in each [`WARNING_INTERVAL`]. Brief throttling gets only one line, at the level
    /// INFO.
    fn record_failure(&mut self, failure: &Failure) -> Logged {
        let now = Instant::now();
        self.status = Status::Failing(failure.to_string());
        let is_first = self.outage.is_none();
        let outage = self.outage.get_or_insert_with(|| Outage {
            began: now,
            counts_since: now,
            warned: None,
            last_failure: failure.clone(),
        });
        if outage.last_failure.cause() != failure.cause() {
            outage.warned = None;
        }
        outage.last_failure = failure.clone();

        let has_just_warned = outage.warned.is_some_and(|at| at.elapsed() < WARNING_INTERVAL);
        let is_brief_throttling =
            *failure.cause() == Cause::Throttled && outage.began.elapsed() < BRIEF_THROTTLING;
        if !has_just_warned && !is_brief_throttling {
            outage.warned = Some(now);
            Logged::AsWarning
        } else if is_first {
            Logged::AsInfo
        } else {
            Logged::NotAtAll
        }
    }
}

/// The states of all watches.
#[derive(Default)]
pub(super) struct Watches {
    lines: BTreeMap<WatchKey<'static>, WatchState>,
}

impl Watches {
    pub(super) fn are_ready(&self) -> bool {
        self.lines.values().all(|watch| watch.status.is_ready())
    }

    /// Each watch's name and status, as `/readyz` shows them.
    pub(super) fn report(&self) -> BTreeMap<String, String> {
        self.lines.iter().map(|(key, watch)| (key.to_string(), watch.status.to_string())).collect()
    }

    /// Fails with the error to stop with, if a watch has been failing for `limit`.
    ///
    /// Giving up makes the kubelet restart the pod, which interrupts all that still works. So an
    /// outage does not count while it is of a kind that a restart cannot fix: while the resource is
    /// live in another namespace, or while RBAC forbids the watch and another watch is live.
    pub(super) fn check_outages(&mut self, limit: Duration) -> Result<(), Error> {
        let mut is_any_watch_live = false;
        let mut live_in_some_namespace = BTreeSet::new();
        for (key, watch) in &self.lines {
            if watch.status == Status::Live && !key.is_election() {
                is_any_watch_live = true;
            }
            if watch.status.is_ready() && key.namespace.is_some() {
                live_in_some_namespace.insert(key.resource.clone());
            }
        }
        for (key, watch) in &mut self.lines {
            if watch.status.is_ready() {
                continue;
            }
            let Some(outage) = &mut watch.outage else { continue };
            let is_live_elsewhere =
                key.namespace.is_some() && live_in_some_namespace.contains(&key.resource);
            let is_forbidden = *outage.last_failure.cause() == Cause::Rbac;
            if is_live_elsewhere || (is_forbidden && is_any_watch_live) {
                outage.counts_since = Instant::now();
                continue;
            }
            let lasted = outage.counts_since.elapsed();
            if lasted >= limit {
                return Err(Error::GaveUp(format!(
                    "giving up: cannot {} after {}: {}",
                    key.task(),
                    rounded(lasted),
                    outage.last_failure
                )));
            }
        }
        Ok(())
    }
}

impl Health {
    /// Returns the line of the resource with this label, or of the election. The line is added to
    /// the report if it is not there yet.
    pub(crate) fn register_watch(self: &Arc<Self>, label: String) -> WatchHealth {
        let key = WatchKey { resource: label.into(), namespace: None };
        self.watches.lock().lines.entry(key.clone()).or_default();
        WatchHealth { health: self.clone(), key }
    }

    /// Whether a change in `namespace` of the resource with this label would be noticed.
    pub(crate) fn is_live(&self, label: &str, namespace: Option<&str>) -> bool {
        let everywhere = WatchKey { resource: label.into(), namespace: None };
        let in_namespace = WatchKey { resource: label.into(), namespace: namespace.map(Cow::from) };
        let watches = self.watches.lock();
        let watch = watches.lines.get(&everywhere).or_else(|| watches.lines.get(&in_namespace));
        watch.is_some_and(|watch| watch.status.is_ready())
    }

    /// Each watch's name, and whether the watch is live. Absent resources are left out.
    #[cfg(feature = "metrics")]
    pub(crate) fn watches(&self) -> Vec<(String, bool)> {
        let mut lines = Vec::new();
        for (key, watch) in &self.watches.lock().lines {
            if watch.status != Status::Absent {
                lines.push((key.to_string(), watch.status == Status::Live));
            }
        }
        lines.sort();
        lines
    }
}

/// One watch's line on `/readyz`, through which the watch reports what happens to it.
#[derive(Clone)]
pub(crate) struct WatchHealth {
    health: Arc<Health>,
    key: WatchKey<'static>,
}

impl WatchHealth {
    fn update<T>(&self, change: impl FnOnce(&mut WatchState) -> T) -> T {
        change(self.health.watches.lock().lines.entry(self.key.clone()).or_default())
    }

    /// Enters `status` and ends any outage. Returns whether the status has changed.
    fn reset_to(&self, status: Status) -> bool {
        self.update(|watch| {
            let has_changed = watch.status != status;
            *watch = WatchState { status, outage: None };
            has_changed
        })
    }

    /// Records that the server has accepted the watch. An outage does not end yet.
    pub(crate) fn connected(&self) {
        self.update(|watch| watch.status = Status::Live);
    }

    /// Ends any outage, because the watch has delivered an event or has stayed open.
    pub(crate) fn working(&self) {
        let ended_outage = self.update(|watch| watch.outage.take());
        if ended_outage.is_some() {
            let doing = if self.key.is_election() { "taking part in" } else { "watching" };
            tracing::info!("{doing} {} again", self.key);
        }
    }

    /// Records that the resource's CRD is not installed. The operator is then unready, but does not
    /// give up.
    pub(crate) fn waiting(&self, why: String) {
        let status = Status::WaitingForCrd(why);
        let has_changed = self.reset_to(status.clone());
        if has_changed {
            tracing::warn!("{} is {status}", self.key);
        }
    }

    /// Records that the resource is optional and its CRD is not installed. The operator can still
    /// be ready.
    pub(crate) fn absent(&self) {
        let has_changed = self.reset_to(Status::Absent);
        if has_changed {
            tracing::info!("going on without {}, which is optional and not installed", self.key);
        }
    }

    /// Records and logs that a request has failed, and will be made again after `retry_in`.
    pub(crate) fn failing(&self, failure: &Failure, retry_in: Duration) {
        let logged = self.update(|watch| watch.record_failure(failure));
        let line =
            format!("cannot {}: {failure}; retrying in {}", self.key.task(), rounded(retry_in));
        match logged {
            Logged::AsWarning => tracing::warn!("{line}"),
            Logged::AsInfo => tracing::info!("{line}"),
            Logged::NotAtAll => {}
        }
    }

    /// Gives the resource's watch in `namespace` a line of its own. The new line starts in this
    /// line's state, or as `NotListed` if this line has been removed. With `None`, the result is
    /// this line.
    pub(crate) fn for_namespace(&self, namespace: Option<&str>) -> Self {
        let key = WatchKey {
            resource: self.key.resource.clone(),
            namespace: namespace.map(|name| name.to_owned().into()),
        };
        let mut watches = self.health.watches.lock();
        let state = watches.lines.get(&self.key).cloned().unwrap_or_default();
        watches.lines.insert(key.clone(), state);
        Self { health: self.health.clone(), key }
    }

    /// Takes the line out of the report.
    pub(crate) fn remove(&self) {
        self.health.watches.lock().lines.remove(&self.key);
    }

    /// Records that the server has stopped serving the resource, as when its CRD was deleted. The
    /// lines of the resource's `namespaces` are replaced by this one line, which takes over the
    /// longest outage among them.
    pub(crate) fn merge(&self, namespaces: impl Iterator<Item = Self>) {
        let mut watches = self.health.watches.lock();
        let mut outages = Vec::new();
        for line in namespaces {
            if let Some(state) = watches.lines.remove(&line.key) {
                outages.extend(state.outage);
            }
        }
        let outage = outages.into_iter().min_by_key(|outage| outage.counts_since);
        watches
            .lines
            .insert(self.key.clone(), WatchState { status: Status::NoLongerServed, outage });
    }
}
