//! Checks the invariants from `HarnessBuilder::always` at each change of their objects.
//!
//! Each invariant has a *monitor*: a task that watches the objects of one kind, and so sees every
//! state that the server has had, however short. It stops at the first state that breaks the
//! invariant. The harness's waits then fail, and a harness that was never asked panics when dropped.

use std::{
    collections::{BTreeMap, VecDeque},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::StreamExt;
use kube::{Client, Resource, api::WatchEvent};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::task::JoinSet;

use super::{Harness, HarnessBuilder, checks::Always, objects::collection_path};
use crate::{Error, error::Doing, until_within};

/// How many of the changes that led to a broken invariant are shown.
const CHANGES_SHOWN: usize = 8;
/// The pause before a watch that has ended is opened again.
const REWATCH_PAUSE: Duration = Duration::from_millis(100);

impl HarnessBuilder {
    /// Adds an invariant that is checked at each change of a `K`, in any test and in each run of
    /// [`explore`](Self::explore) and [`vary`](Self::vary). `holds` gets all objects of that kind
    /// in the test's namespace, by name, including those that are being deleted.
    ///
    /// Once it is broken, `settle`, `advance`, `until` and `finish` fail, with the writes that led
    /// there. If the test calls none of them, the harness panics when it is dropped.
    pub fn always<K: Resource<DynamicType = ()> + DeserializeOwned + 'static>(
        mut self,
        name: impl Into<String>,
        holds: impl Fn(&[K]) -> bool + Send + Sync + 'static,
    ) -> Self {
        let check = move |objects: &[&Value]| {
            let decoded: Result<Vec<K>, _> = objects.iter().map(|it| K::deserialize(*it)).collect();
            let decoded = decoded.map_err(|error| format!("cannot decode an object: {error}"))?;
            match catch_unwind(AssertUnwindSafe(|| holds(&decoded))) {
                Ok(true) => Ok(()),
                Ok(false) => Err("is broken".into()),
                Err(_) => Err("has panicked".into()),
            }
        };
        let always =
            Always { name: name.into(), path: collection_path::<K>, check: Arc::new(check) };
        self.checks.always.push(always);
        self
    }
}

/// The monitors of one harness.
#[derive(Default)]
pub(super) struct Monitors {
    monitors: Vec<Arc<Monitor>>,
    /// The test has been given an error for a broken invariant.
    has_reported: AtomicBool,
    /// Dropping the set ends the tasks.
    tasks: JoinSet<()>,
}

struct Monitor {
    always: Always,
    path: String,
    seen: Mutex<Seen>,
}

/// What a monitor has seen so far.
#[derive(Default)]
struct Seen {
    /// The objects, by name.
    objects: BTreeMap<String, Value>,
    /// The `resourceVersion` up to which the watch has come.
    version: String,
    /// The latest changes, oldest first.
    changes: VecDeque<String>,
    /// Why the invariant has failed, as the end of a sentence.
    failure: Option<String>,
}

/// The objects at `path` now.
async fn list(client: &Client, path: &str) -> Result<Seen, Error> {
    let request = http::Request::get(path).body(Vec::new()).doing("make the request")?;
    let list: Value = client.request(request).await?;
    let mut objects = BTreeMap::new();
    for object in list["items"].as_array().into_iter().flatten() {
        objects.insert(meta(object, "name").to_owned(), object.clone());
    }
    Ok(Seen { objects, version: meta(&list, "resourceVersion").into(), ..Seen::default() })
}

fn meta<'a>(object: &'a Value, field: &str) -> &'a str {
    object["metadata"][field].as_str().unwrap_or_default()
}

impl Monitor {
    /// Watches until the invariant has failed. A watch that ends goes on where it was.
    async fn watch(self: Arc<Self>, client: Client) {
        while self.seen.lock().failure.is_none() {
            let version = self.seen.lock().version.clone();
            let uri = format!(
                "{}?watch=true&allowWatchBookmarks=true&resourceVersion={version}",
                self.path
            );
            if let Ok(request) = http::Request::get(uri).body(Vec::new())
                && let Ok(events) = client.request_events::<Value>(request).await
            {
                let mut events = pin!(events);
                while let Some(Ok(event)) = events.next().await {
                    self.take_in(event);
                }
            }
            tokio::time::sleep(REWATCH_PAUSE).await;
        }
    }

    fn take_in(&self, event: WatchEvent<Value>) {
        let mut seen = self.seen.lock();
        if seen.failure.is_some() {
            return;
        }
        let (verb, object) = match event {
            WatchEvent::Added(object) => ("was created", object),
            WatchEvent::Modified(object) if meta(&object, "deletionTimestamp").is_empty() => {
                ("changed", object)
            }
            WatchEvent::Modified(object) => ("is being deleted", object),
            WatchEvent::Deleted(object) => (GONE, object),
            WatchEvent::Bookmark(mark) => return seen.version = mark.metadata.resource_version,
            // An invariant that has missed some states must not pass.
            WatchEvent::Error(error) if error.code == 410 => {
                return seen.failure = Some(format!("has missed some changes ({error})"));
            }
            WatchEvent::Error(_) => return,
        };
        let name = meta(&object, "name").to_owned();
        seen.version = meta(&object, "resourceVersion").into();
        if seen.changes.len() == CHANGES_SHOWN {
            seen.changes.pop_front();
        }
        seen.changes.push_back(format!("\n  {name} {verb}"));
        if verb == GONE {
            seen.objects.remove(&name);
        } else {
            seen.objects.insert(name, object);
        }
        let objects: Vec<_> = seen.objects.values().collect();
        seen.failure = (self.always.check)(&objects).err();
    }

    /// Whether the watch has delivered each state in `listed`, or has stopped.
    fn has_seen(&self, listed: &Seen) -> bool {
        let versions = |seen: &Seen| -> Vec<String> {
            seen.objects.values().map(|object| meta(object, "resourceVersion").into()).collect()
        };
        let seen = self.seen.lock();
        seen.failure.is_some() || versions(&seen) == versions(listed)
    }
}

const GONE: &str = "is gone";

impl Harness {
    pub(super) async fn start_monitors(&mut self, all: &[Always]) -> Result<(), Error> {
        for always in all {
            let path = (always.path)(&self.namespace);
            let what = format!("the objects of `always({:?})` to be served", always.name);
            let listed = async || list(&self.admin, &path).await.ok();
            let seen = Mutex::new(until_within(self.patience, &what, listed).await?);
            let monitor = Arc::new(Monitor { always: always.clone(), path, seen });
            self.monitors.tasks.spawn(monitor.clone().watch(self.admin.clone()));
            self.monitors.monitors.push(monitor);
        }
        Ok(())
    }

    /// Waits until the monitors have seen each change so far, and fails if an invariant is broken.
    pub(super) async fn check_always(&self) -> Result<(), Error> {
        for monitor in &self.monitors.monitors {
            let has_caught_up = async || {
                let listed = list(&self.admin, &monitor.path).await.ok()?;
                monitor.has_seen(&listed).then_some(())
            };
            until_within(self.patience, "the watch of an `always`", has_caught_up).await?;
        }
        self.check_always_so_far()
    }

    /// Fails if a monitor has found its invariant broken.
    pub(super) fn check_always_so_far(&self) -> Result<(), Error> {
        for monitor in &self.monitors.monitors {
            let seen = monitor.seen.lock();
            let Some(failure) = &seen.failure else { continue };
            self.monitors.has_reported.store(true, Ordering::Relaxed);
            let changes: String = seen.changes.iter().map(String::as_str).collect();
            let writes = self.interceptor.as_ref().map(|it| it.last_writes_up_to(&seen.version));
            return Err(Error::Other(format!(
                "`always({:?})` {failure}. The last changes of its objects:{changes}\n\
                 The writes that led there:{}",
                monitor.always.name,
                writes.unwrap_or_default(),
            )));
        }
        Ok(())
    }

    /// For the end of a test that has never been told that an invariant is broken.
    pub(super) fn panic_if_always_is_broken(&self) {
        if !self.monitors.has_reported.load(Ordering::Relaxed)
            && let Err(error) = self.check_always_so_far()
        {
            panic!("{error}");
        }
    }
}
