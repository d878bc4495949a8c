//! Decodes one object as the types that its handlers take, and calls their `when` functions.
//!
//! Core's planner, which decides what runs next, works on JSON and knows none of the user's types,
//! so it asks a [`Matcher`] whether a handler can take the object. Decoding is costly: it happens
//! only when a handler needs it, and at most once for each type.

use std::{any::TypeId, sync::Arc};

use operator_core::{
    json,
    object::Object,
    planner::{Handler, LostStatus, Matcher},
};

use super::Function;
use crate::{
    decode::{BadStatus, Decoder, Erased},
    panic,
};

/// The [`Matcher`] for one object at one `resourceVersion`.
pub(crate) struct ObjectMatcher<'a> {
    /// The resource's functions, indexed by `Handler::tag`.
    functions: &'a [Function],
    json: Arc<[u8]>,
    /// An earlier state of the object, to use if `json` does not decode. With the fallback, the
    /// delete handlers can still run for an object that a later edit has broken. The fallback's
    /// metadata and status are replaced with those of `json`.
    fallback: Option<Arc<[u8]>>,
    /// Whether the object nests more deeply than the JSON parser allows.
    is_too_deep: bool,
    /// The result for each type that has been tried.
    results: Vec<(TypeId, Result<Erased, String>)>,
    /// Whether `json` has failed to decode as some type, so that `fallback` was tried.
    has_tried_fallback: bool,
    /// Whether some type was decoded without the members of the status that do not fit it.
    is_partial: bool,
    /// The types that decode only if the whole status is left out, each with the reason.
    lost_statuses: Vec<(TypeId, LostStatus)>,
}

impl<'a> ObjectMatcher<'a> {
    pub(crate) fn new(
        functions: &'a [Function],
        json: Arc<[u8]>,
        fallback: Option<Arc<[u8]>>,
        object: &Object,
    ) -> Self {
        Self {
            functions,
            json,
            fallback,
            is_too_deep: object.body_missing(),
            results: Vec::new(),
            has_tried_fallback: false,
            is_partial: false,
            lost_statuses: Vec::new(),
        }
    }

    /// The object as the type of the handler's first parameter, or why it does not decode.
    pub(crate) fn decoded(&mut self, handler: &Handler) -> Result<Erased, String> {
        let registration = &self.functions[handler.tag].registration;
        let Some((_, decoder)) = registration.subject else {
            // The built-in handler that deletes children takes no object.
            return Ok(Erased::new(Arc::new(())));
        };
        if let Some((_, known)) = self.results.iter().find(|(tried, _)| *tried == decoder.id) {
            return known.clone();
        }
        let bad_status = if registration.attribute.is_webhook() {
            BadStatus::Refuse
        } else {
            BadStatus::LeaveOut
        };
        let result = self.decode(decoder, bad_status);
        self.results.push((decoder.id, result.clone()));
        result
    }

    /// Whether at least one type was tried, and the current state decoded as every such type. The
    /// current state can then be the fallback for a later state.
    pub(crate) fn all_decoded(&self) -> bool {
        !self.results.is_empty()
            && !self.has_tried_fallback
            && self.results.iter().all(|(_, result)| result.is_ok())
    }

    /// Whether the object was decoded without some members of its status.
    pub(crate) fn is_partial(&self) -> bool {
        self.is_partial
    }

    /// The object's current JSON.
    pub(crate) fn json(&self) -> Arc<[u8]> {
        self.json.clone()
    }

    /// Decodes the current state, or else the fallback. If neither decodes, the error is that of
    /// the current state.
    fn decode(&mut self, decoder: Decoder, bad_status: BadStatus) -> Result<Erased, String> {
        let mut result = if self.is_too_deep {
            Err("the object nests too deeply to be decoded".into())
        } else {
            (decoder.decode)(&self.json, bad_status)
        };
        if result.is_err()
            && let Some(fallback) = &self.fallback
        {
            self.has_tried_fallback = true;
            if let Some(state) = with_present_metadata_and_status(fallback, &self.json) {
                result = (decoder.decode)(&state, bad_status).or(result);
            }
        }
        let decoded = result?;
        self.is_partial |= decoded.is_partial;
        if let Some(lost) = decoded.lost_status {
            self.lost_statuses.push((decoder.id, lost));
        }
        Ok(decoded.object)
    }
}

/// The state `earlier` with the metadata and the status of `present`, or `None` if one of those
/// nests too deeply. The last state that decoded may be from before the create handler ran, and the
/// delete handler needs the id that the create handler has stored since.
fn with_present_metadata_and_status(earlier: &[u8], present: &[u8]) -> Option<Vec<u8>> {
    let mut state = json::parse(earlier)?;
    let members = state.as_object_mut()?;
    for key in ["metadata", "status"] {
        if let Some(text) = json::find(present, &[key]) {
            members.insert(key.into(), json::parse(text)?);
        }
    }
    Some(state.to_string().into_bytes())
}

impl Matcher for ObjectMatcher<'_> {
    fn decodes(&mut self, handler: &Handler) -> Result<(), String> {
        self.decoded(handler)?;
        Ok(())
    }

    fn lost_status(&mut self, handler: &Handler) -> Option<LostStatus> {
        self.decoded(handler).ok()?;
        let wanted = self.functions[handler.tag].object_type()?;
        self.lost_statuses.iter().find(|(tried, _)| *tried == wanted).map(|(_, lost)| *lost)
    }

    fn accepts(&mut self, handler: &Handler) -> Result<bool, String> {
        let Some(when) = &self.functions[handler.tag].registration.when else { return Ok(true) };
        let object = self.decoded(handler)?;
        panic::catch(|| when(&object))
            .map_err(|panic| format!("the `when` of {} {panic}", handler.key))
    }
}
