//! Posts Events in the background, so that posting never delays or fails a handler.

use std::{
    collections::HashSet,
    sync::atomic::{AtomicBool, AtomicU64, Ordering},
};

use operator_core::{
    client::{Api, Verb},
    events::{Correlator, Note, Post},
    failure::{Cause, Failure},
};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{EventPolicy, clock};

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
                "events come faster than they may be posted, so some are dropped; this is said \
                 once"
            );
        }
    }

    #[cfg(feature = "metrics")]
    pub(crate) fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    /// Whether every event has been posted, repeats aside.
    #[cfg(feature = "testkit")]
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
                                "cannot post events: {failure}; handlers are not affected, and \
                                 this is said once"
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
        match api
            .write_at_once(Verb::MERGE, &format!("{collection}/{}", post.name), &post.event)
            .await
        {
            // The Event has expired, or its first post failed, so create it.
            Err(failure) if *failure.cause() == Cause::Gone => {}
            patched => return patched.map(drop),
        }
    }
    api.write_at_once(Verb::CREATE, &collection, &post.event).await.map(drop)
}

#[cfg(test)]
mod tests {
    use std::{convert::Infallible, sync::Arc, time::Duration};

    use kube::{Client, client::Body};
    use operator_core::events::Subject;
    use tokio::time::{Instant, sleep};

    use super::*;
    use operator_core::client::Session;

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
        let (sent, began) = (Arc::new(Mutex::new(Vec::new())), Instant::now());
        let log = sent.clone();
        let service = tower::service_fn(move |request: http::Request<Body>| {
            let log = log.clone();
            async move {
                let (head, body) = request.into_parts();
                let event =
                    operator_core::json::parse(body.collect_bytes().await.unwrap()).unwrap();
                let (second, message) =
                    (began.elapsed().as_secs(), event["message"].as_str().unwrap());
                log.lock().push(format!("{second} {} {message} x{}", head.method, event["count"]));
                Ok::<_, Infallible>(http::Response::new(Body::empty()))
            }
        });
        let api = Api::new(Session::from_client(Client::new(service, "default")), "op");
        let (recorder, closing) = (EventRecorder::new(policy), CancellationToken::new());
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
