//! Puts a *state*, which is an object's JSON at one `resourceVersion`, into the store. The watch
//! calls this for each event and each listed object, and `Children` for the reply to each write.
//!
//! The same state often arrives twice: first in the reply to our own write, and then from the
//! watch. So two questions are answered separately. Is the state news to the operator? Then the
//! object needs a *pass*, which is a worker's turn with it. Is the state news from the watch? Then
//! indexes, related objects and `on::event` handlers must hear of it.

use std::sync::Arc;

use operator_core::{children::Cascade, planner::EventKind, resource::Version};

use super::{ChildMeta, Delta, Json, Store, StoredObject, TrackedObject, Via, objects::Contents};
use crate::ownership::HeldLease;

/// What the store needs to know about one state of an object, apart from its JSON.
pub(crate) struct Observation<'a> {
    pub(crate) key: &'a str,
    pub(crate) uid: &'a str,
    pub(crate) version: Version,
    /// The state has a `deletionTimestamp`.
    pub(crate) deleting: bool,
    /// How the object is being deleted, if its finalizers say so.
    pub(crate) cascade: Option<Cascade>,
    /// `Some` if the state names a parent that this operator handles.
    pub(crate) child: Option<ChildMeta>,
    pub(crate) via: Via,
    /// The Lease under which this replica may handle the object. `None` if the state may date from
    /// before the Lease was acquired.
    pub(crate) lease: Option<Arc<HeldLease>>,
}

impl Store {
    /// Records a state. Returns `None` if nobody needs to hear of it. `json` is called only if the
    /// store does not have that version already.
    pub(crate) fn observe(
        &self,
        observation: &Observation<'_>,
        json: impl FnOnce() -> Arc<[u8]>,
    ) -> Option<Delta> {
        let Observation { key, uid, version, via, .. } = *observation;
        let contents = &mut *self.contents.lock();
        // Ignore a reply if the watch is already past its version. The watch may have reported a
        // deletion since, and the late reply would bring the object back.
        if matches!(via, Via::Reply { .. }) && contents.watch_has_passed(key, version) {
            return None;
        }
        let entry = contents.entry(self.resource, key);
        let mut state = entry.lock();

        // If the store has another UID under this name, the older of the two objects has been
        // deleted. Ignore the new state if it is the older, and otherwise replace the stored
        // object.
        let mut before = None;
        if let Some(other) = &state.current
            && *other.uid != *uid
        {
            if !other.yields_to(version, via.asked()) {
                return None;
            }
            before = self.make_tombstone(contents, &entry, &mut state);
        }

        let stored = match &state.current {
            Some(tracked) if tracked.newest.version == version => tracked.newest.clone(),
            _ => StoredObject { json: self.encode(json(), contents), version },
        };
        let is_new_object = state.current.is_none();
        let tracked = state.current.get_or_insert_with(|| TrackedObject::new(uid, stored.clone()));

        // Is the state news to the operator?
        let has_new_lease = tracked.join(observation.lease.as_ref(), via);
        tracked.save_first_state(version, via.asked());
        let is_back = tracked.reappear(via);
        let is_newer = tracked.offer(&stored, via.asked());
        let is_news = is_new_object || has_new_lease || is_back || is_newer;
        if is_news && tracked.newest.version == version {
            contents.set_parent(&entry.key, tracked, observation.child.clone());
        }
        if observation.deleting {
            tracked.note_deletion();
        }
        // `None` sorts before `Some`, so the cascade stays known after its finalizer has gone.
        tracked.cascade = tracked.cascade.max(observation.cascade);

        // Is the state news from the watch? Under a new Lease, the object counts as just added.
        let is_new_to_watch = tracked.is_new_to_watch(version, via);
        let is_event = is_new_to_watch || has_new_lease;
        if is_event {
            let is_added = has_new_lease || tracked.last_watched.is_none();
            let kind = if is_added { EventKind::Added } else { EventKind::Modified };
            self.note_event(tracked, kind, &stored);
        }
        let mut after = None;
        if is_new_to_watch {
            before = self.replace_last_watched(tracked, &stored).or(before);
            after = Some(stored);
        }
        drop(state);

        let needs_pass = is_news || (is_event && self.options.events);
        if !needs_pass && !is_new_to_watch {
            return None;
        }
        Some(Delta { entry, before, after, needs_pass })
    }

    fn encode(&self, text: Arc<[u8]>, contents: &mut Contents) -> Json {
        if self.options.compresses {
            Json::compress(text, &mut contents.dictionary)
        } else {
            Json::Plain(text)
        }
    }

    /// Notes `stored` as the last state from the watch, and returns the state before it.
    fn replace_last_watched(
        &self,
        tracked: &mut TrackedObject,
        stored: &StoredObject,
    ) -> Option<StoredObject> {
        // While the watch lags behind our writes, this JSON is a second copy beside `newest`. So
        // the JSON is kept only if the next state will be compared with it.
        let json = if self.options.keeps_previous { stored.json.clone() } else { Json::default() };
        tracked.last_watched.replace(StoredObject { json, version: stored.version })
    }
}
