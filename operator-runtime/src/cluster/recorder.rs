//! Posts Kubernetes Events in the background, so that posting never delays or fails a handler.
//!
//! Core's [`Correlator`] decides what to send and when: it builds each Event, counts repeats into
//! one Event, and limits the rate. This file is the task that sends the Events. A [`Note`] is an
//! Event as its caller describes it, and a [`Post`] is an Event that is ready to be sent. An Event
//! that cannot be posted is dropped and counted, and never retried.

use std::{
    collections::HashSet,
    mem::{Discriminant, discriminant},
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use operator_core::{
    client::{Api, Verb},
    events::{Correlator, Note, Post},
    failure::{Cause, Failure},
    time::Time,
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{EventPolicy, clock};

#[derive(Default)]
pub(crate) struct EventRecorder {
    /// Which Events the operator posts.
    pub(crate) policy: EventPolicy,
    correlator: Mutex<Correlator>,
    /// Tells `run` that a note has been added.
    arrived: Notify,
    /// How many Events were over the rate limit, or failed to post.
    dropped: AtomicU64,
    /// Some Event may be due, or is being sent. The testkit waits until this is `false`. It changes
    /// only under the lock of `correlator`.
    busy: AtomicBool,
}

impl EventRecorder {
    pub(crate) fn new(policy: EventPolicy) -> Self {
        Self { policy, ..Self::default() }
    }

    /// Queues an Event, and returns at once.
    pub(crate) fn post(&self, note: Note) {
        if self.policy == EventPolicy::None {
            return;
        }
        let mut correlator = self.correlator.lock();
        let was_queued = correlator.add(note, clock::now());
        if was_queued {
            self.busy.store(true, Ordering::SeqCst);
            self.arrived.notify_one();
            return;
        }
        let dropped_before = self.dropped.fetch_add(1, Ordering::Relaxed);
        if dropped_before == 0 {
            tracing::warn!(
                "events come faster than they may be posted, so some are dropped; this is said \
                 once"
            );
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Whether every Event has been posted, apart from those that the correlator holds back until
    /// later.
    #[cfg(feature = "testkit")]
    pub(crate) fn is_idle(&self) -> bool {
        !self.busy.load(Ordering::SeqCst)
    }

    /// The task that posts Events in the name of `operator`. After `closing` is cancelled, the task
    /// sends the repeated Events that it was holding back, and returns when nothing is left.
    pub(crate) async fn run(&self, api: &Api, operator: &str, closing: &CancellationToken) {
        let mut warned_of = HashSet::new();
        loop {
            let is_closing = closing.is_cancelled();
            match self.next_post(operator, is_closing) {
                Ok(post) => {
                    if let Err(failure) = send(api, &post).await {
                        self.note_failure(&post, &failure, &mut warned_of);
                    }
                }
                Err(None) if is_closing => return,
                Err(next_due) => tokio::select! {
                    () = clock::sleep_until(next_due) => {}
                    () = self.arrived.notified() => {}
                    () = closing.cancelled(), if !is_closing => {}
                },
            }
        }
    }

    /// Takes the next Event from the correlator. `Ok` has the Event to send now. `Err` means that
    /// no Event is due, and has the time at which the next is due, or `None` if no Event waits.
    fn next_post(&self, operator: &str, is_closing: bool) -> Result<Post, Option<Time>> {
        let mut correlator = self.correlator.lock();
        let next = correlator.next(operator, clock::now(), clock::skew(), is_closing);
        if next.is_err() {
            self.busy.store(false, Ordering::SeqCst);
        }
        next
    }

    /// Counts an Event that could not be posted, and warns once for each cause of failure.
    fn note_failure(
        &self,
        post: &Post,
        failure: &Failure,
        warned_of: &mut HashSet<Discriminant<Cause>>,
    ) {
        self.dropped.fetch_add(1, Ordering::Relaxed);
        let is_new_cause = warned_of.insert(discriminant(failure.cause()));
        if is_new_cause {
            tracing::warn!(
                namespace = post.namespace,
                "cannot post events: {failure}; handlers are not affected, and this is said once"
            );
        }
    }
}

/// Creates the Event, or for a repeat patches its count.
async fn send(api: &Api, post: &Post) -> Result<(), Failure> {
    let collection = format!("/api/v1/namespaces/{}/events", post.namespace);
    if post.repeat {
        let path = format!("{collection}/{}", post.name);
        match api.write_unqueued(Verb::MERGE, &path, &post.event).await {
            Ok(_) => return Ok(()),
            // The Event has expired, or its first post failed, so create it.
            Err(failure) if *failure.cause() == Cause::Gone => {}
            Err(failure) => return Err(failure),
        }
    }
    api.write_unqueued(Verb::CREATE, &collection, &post.event).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc, time::Duration};

    use k8s_openapi::api::core::v1::Event;
    use kube::{Client, client::Body};
    use operator_core::{client::Session, events::Subject};
    use tokio::time::{Instant, sleep};

    use super::*;

    fn note(message: &str) -> Note {
        let subject = Subject { name: "a".into(), ..Subject::default() };
        Note { subject, warning: true, reason: "Failed".into(), message: message.into() }
    }

    /// Each request that a recorder makes until `scenario` ends: the second, the method, the
    /// message and the count.
    async fn requests(
        policy: EventPolicy,
        scenario: impl AsyncFnOnce(&EventRecorder),
    ) -> Vec<String> {
        let sent = Arc::new(Mutex::new(Vec::new()));
        let began = Instant::now();
        let log = sent.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let log = log.clone();
            async move {
                let (head, body) = request.into_parts();
                let body = body.collect_bytes().await.unwrap();
                let event: Event = serde_json::from_slice(&body).unwrap();
                let second = began.elapsed().as_secs();
                let message = event.message.unwrap();
                let count = event.count.unwrap();
                log.lock().push(format!("{second} {} {message} x{count}", head.method));
                Ok::<_, Infallible>(http::Response::new(Body::empty()))
            }
        });
        let api = Api::new(Session::from_client(Client::new(service, "default")), "op");
        let recorder = EventRecorder::new(policy);
        let closing = CancellationToken::new();
        tokio::join!(recorder.run(&api, "op", &closing), async {
            scenario(&recorder).await;
            closing.cancel();
        });
        sent.lock().clone()
    }

    #[tokio::test(start_paused = true)]
    async fn repeats_are_merged_into_one_patch_and_do_not_delay_other_events() {
        let sent = requests(EventPolicy::Warnings, async |recorder| {
            for message in ["same", "same", "same", "other", "same"] {
                recorder.post(note(message));
                sleep(Duration::from_secs(1)).await;
            }
            sleep(Duration::from_secs(60)).await;
        });
        assert_eq!(sent.await, ["0 POST same x1", "3 POST other x1", "10 PATCH same x4"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_shutdown_sends_waiting_repeats_at_once() {
        let sent = requests(EventPolicy::Warnings, async |recorder| {
            recorder.post(note("same"));
            sleep(Duration::from_secs(1)).await;
            recorder.post(note("same"));
        });
        assert_eq!(sent.await, ["0 POST same x1", "1 PATCH same x2"]);
    }

    #[tokio::test(start_paused = true)]
    async fn nothing_is_sent_when_events_are_off() {
        assert_eq!(
            requests(EventPolicy::None, async |recorder| recorder.post(note("a"))).await,
            [""; 0]
        );
    }
}
