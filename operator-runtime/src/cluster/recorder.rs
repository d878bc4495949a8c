//! Posts Events in the background, so that posting never delays or fails a handler.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use operator_core::{
    events::{Correlator, Note, Post},
    failure::{Cause, Failure},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    EventPolicy,
    client::{Api, Verb},
    clock,
};

#[derive(Default)]
pub(crate) struct EventRecorder {
    pub(crate) policy: EventPolicy,
    correlator: Mutex<Correlator>,
    arrived: Notify,
    dropped: AtomicU64,
    busy: AtomicBool,
}

impl EventRecorder {
    pub(crate) fn new(policy: EventPolicy) -> Self {
        Self { policy, ..Self::default() }
    }

    pub(crate) fn post(&self, note: Note) {
        if self.policy == EventPolicy::None {
            return;
        }
        let mut correlator = self.correlator.lock();
        if correlator.add(note, clock::now()) {
            self.busy.store(true, Ordering::SeqCst);
            self.arrived.notify_one();
        } else if self.dropped.fetch_add(1, Ordering::Relaxed) == 0 {
            tracing::warn!(
                "events come faster than they may be posted, so some are dropped; this is said once"
            );
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Whether every event has been posted, repeats aside.
    pub(crate) fn is_idle(&self) -> bool {
        !self.busy.load(Ordering::SeqCst)
    }

    /// Posts until `closing` is cancelled and nothing is left.
    pub(crate) async fn run(&self, api: &Api, operator: &str, closing: &CancellationToken) {
        let mut reported = HashSet::new();
        loop {
            let closed = closing.is_cancelled();
            let next = {
                let mut correlator = self.correlator.lock();
                let next = correlator.next(operator, clock::now(), closed);
                next.inspect_err(|_| self.busy.store(false, Ordering::SeqCst))
            };
            match next {
                Ok(post) => {
                    if let Err(failure) = send(api, &post).await {
                        self.dropped.fetch_add(1, Ordering::Relaxed);
                        if reported.insert(std::mem::discriminant(failure.cause())) {
                            tracing::warn!(
                                namespace = post.namespace,
                                "cannot post events: {failure}; handlers are not affected, and this is said once"
                            );
                        }
                    }
                }
                Err(None) if closed => return,
                Err(time) => tokio::select! {
                    () = clock::sleep_until(time) => {}
                    () = self.arrived.notified() => {}
                    () = closing.cancelled(), if !closed => {}
                },
            }
        }
    }
}

async fn send(api: &Api, post: &Post) -> Result<(), Failure> {
    let collection = format!("/api/v1/namespaces/{}/events", post.namespace);
    if post.repeat {
        match api.write_at_once(Verb::Merge, &format!("{collection}/{}", post.name), &post.event).await {
            // The Event has expired, or its first post failed, so create it.
            Err(failure) if *failure.cause() == Cause::Gone => {}
            patched => return patched.map(drop),
        }
    }
    api.write_at_once(Verb::Create, &collection, &post.event).await.map(drop)
}
