//! The [`Events`] extractor: posts Kubernetes Events from a handler.
//!
//! Secret values are removed from an Event's reason and text before the Event is queued.

use std::{fmt, sync::Arc};

use operator_core::{
    events::{Note, Subject},
    object::Object,
    redact::redact_quoted_values,
};
use parking_lot::Mutex;
use serde::Serialize;

use super::{Context, Extract, Needs};
use crate::{cluster::EventRecorder, handler::Secrets};

/// Posts Kubernetes Events about the object. Posting happens in the background: it never delays or
/// fails a handler, and repeats become one Event with a count.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::Node;
/// #[on::create]
/// async fn welcome(_node: &Node, events: Events) {
///     events.normal("Welcomed", "the node has joined");
/// }
///
/// # #[tokio::main] async fn main() {
/// let events = Events::default();
/// welcome(&Node::default(), events.clone()).await;
/// assert_eq!(events.posted()[0].reason, "Welcomed");
/// # }
/// ```
#[derive(Clone, Default)]
pub struct Events {
    sink: Sink,
    /// The object that the Events are about. `None` in a call that has no object.
    subject: Option<Subject>,
    /// The secret values to remove from each Event. `None` in a unit test.
    secrets: Option<Arc<Secrets>>,
}

/// The `type` of an Event.
#[derive(Clone, Copy, PartialEq)]
enum EventType {
    Normal,
    Warning,
}

/// Where the Events go.
#[derive(Clone)]
enum Sink {
    Cluster(Arc<EventRecorder>),
    /// A list that a unit test reads with [`Events::posted`].
    Test(Arc<Mutex<Vec<PostedEvent>>>),
}

impl Default for Sink {
    fn default() -> Self {
        Self::Test(Arc::default())
    }
}

/// An event that a handler posted in a unit test.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PostedEvent {
    /// Whether it is a warning.
    pub warning: bool,
    /// Its reason.
    pub reason: String,
    /// Its text.
    pub note: String,
    /// The name of the object that was given to [`Events::about`].
    pub about: Option<String>,
}

impl Events {
    /// Posts a `Normal` event. The reason is a short CamelCase word; the note is cut at 1 KiB.
    pub fn normal(&self, reason: impl Into<String>, note: impl fmt::Display) {
        self.post(EventType::Normal, reason.into(), &note.to_string());
    }

    /// Posts a `Warning` event.
    pub fn warning(&self, reason: impl Into<String>, note: impl fmt::Display) {
        self.post(EventType::Warning, reason.into(), &note.to_string());
    }

    /// Returns an `Events` that posts about `other`, and not about the handler's object.
    #[must_use]
    pub fn about<K: kube::Resource + Serialize>(&self, other: &K) -> Self {
        let subject = match serde_json::to_value(other) {
            Ok(json) => Some(Subject::of(&Object::from(json))),
            Err(_) => {
                tracing::warn!("the object given to `Events::about` is not JSON");
                None
            }
        };
        Self { subject, ..self.clone() }
    }

    /// For a unit test: what has been posted through an `Events::default()`.
    pub fn posted(&self) -> Vec<PostedEvent> {
        match &self.sink {
            Sink::Test(events) => events.lock().clone(),
            Sink::Cluster(_) => Vec::new(),
        }
    }

    /// `text` without secret values.
    fn scrub(&self, text: &str) -> String {
        match &self.secrets {
            Some(secrets) => secrets.scrub(text),
            None => redact_quoted_values(text),
        }
    }

    fn post(&self, event_type: EventType, reason: String, note: &str) {
        let warning = event_type == EventType::Warning;
        let reason = self.scrub(&reason);
        let message = self.scrub(note);
        match (&self.sink, self.subject.clone()) {
            (Sink::Cluster(recorder), Some(subject)) => {
                recorder.post(Note { subject, warning, reason, message })
            }
            (Sink::Cluster(_), None) => {
                tracing::warn!(
                    "the event {reason:?} is about no object; use `events.about(&object)`"
                )
            }
            (Sink::Test(events), subject) => {
                let about = subject.map(|subject| subject.name);
                events.lock().push(PostedEvent { warning, reason, note: message, about });
            }
        }
    }
}

impl fmt::Debug for Events {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Events").field("subject", &self.subject).finish_non_exhaustive()
    }
}

impl Extract for Events {
    fn declare(needs: &mut Needs) {
        needs.events = true;
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let sink = Sink::Cluster(context.cluster()?.recorder.clone());
        Ok(Self {
            sink,
            subject: context.subject().map(Subject::of),
            secrets: Some(context.secrets().clone()),
        })
    }
}
