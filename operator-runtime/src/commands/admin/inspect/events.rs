//! Reads the Kubernetes Events that the operator has posted about its objects, for `inspect`.
//!
//! Some failures leave no trace on an object: the server rejected a write, or the failed handler
//! stores nothing in the *record*, which is the annotation with the handlers' progress. The
//! operator's Warning is then the only evidence. Events only add detail, so the command goes on
//! without them if they cannot be listed.

use std::collections::HashMap;

use operator_core::{
    client::{Pages, Selection},
    failure::Failure,
    json::raw::RawObject,
    planner::Reason,
    resource::ResourceId,
};
use serde::Deserialize;

use crate::{
    commands::admin::{CommandContext, progress},
    config::Namespaces,
};

/// The fields of a core/v1 Event that `inspect` reads. The server leaves out an empty field.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Event {
    #[serde(rename = "type")]
    severity: String,
    pub(super) reason: String,
    pub(super) message: String,
    last_timestamp: Option<String>,
    involved_object: ObjectReference,
    /// A timestamp has only whole seconds, so Events of the same second are ordered by this field.
    #[serde(skip)]
    resource_version: Option<u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ObjectReference {
    uid: String,
}

impl Event {
    /// Parses a listed Event. Returns `None` unless the Event is a Warning, or says that a handler
    /// has recovered.
    fn decode(raw: &RawObject<'_>) -> Option<Self> {
        let mut event: Self = serde_json::from_slice(&raw.compact("v1", "Event")).ok()?;
        if event.severity != "Warning" && event.reason != Reason::HandlerRecovered.as_str() {
            return None;
        }
        event.resource_version = raw.meta("resourceVersion").parse().ok();
        Some(event)
    }

    /// When the Event last happened, in RFC 3339 and UTC. Such texts sort in the order of time.
    pub(super) fn time(&self) -> &str {
        self.last_timestamp.as_deref().unwrap_or_default()
    }

    /// The message without its prefix `HANDLER: `, or `None` if the Event is not about this
    /// handler. An Event has no field for a handler's key, so the operator begins the message with
    /// the key.
    pub(super) fn message_about(&self, handler: &str) -> Option<&str> {
        self.message.strip_prefix(handler)?.strip_prefix(": ")
    }
}

/// The operator's Warnings and recoveries, by the UID of the object that they are about.
#[derive(Default)]
pub(super) struct Events {
    by_uid: HashMap<String, Vec<Event>>,
}

impl Events {
    /// The Events about one object, oldest first.
    pub(super) fn about(&self, uid: &str) -> &[Event] {
        self.by_uid.get(uid).map_or(&[], Vec::as_slice)
    }
}

/// Lists the Events in `scope`, which are the namespaces that the operator would watch.
pub(super) async fn list(context: &CommandContext, scope: &Namespaces) -> Events {
    let namespaced = true;
    let mut namespaces = scope.to_list(namespaced);
    let is_cluster_wide = namespaces.contains(&None);
    // The Events about cluster-scoped objects are in `default`.
    if !is_cluster_wide && !namespaces.contains(&Some("default")) {
        namespaces.push(Some("default"));
    }

    let mut events = Events::default();
    for namespace in namespaces {
        if let Err(failure) = list_in(context, namespace, &mut events).await {
            progress(format!("going on without events: {failure}"));
        }
    }
    for of_object in events.by_uid.values_mut() {
        of_object.sort_by(|one, other| {
            one.time().cmp(other.time()).then(one.resource_version.cmp(&other.resource_version))
        });
    }
    events
}

async fn list_in(
    context: &CommandContext,
    namespace: Option<&str>,
    events: &mut Events,
) -> Result<(), Failure> {
    let path = ResourceId::new("", "v1", "events").collection_path(namespace);
    let from_operator = Selection::by_fields(format!("source={}", context.registry.name.as_str()));
    let mut pages = Pages::new(path, from_operator);
    while let Some(page) = pages.fetch(&context.api).await? {
        for raw in pages.read(&page)? {
            if let Some(event) = Event::decode(&raw) {
                events.by_uid.entry(event.involved_object.uid.clone()).or_default().push(event);
            }
        }
    }
    Ok(())
}
