//! Decodes an object for the handlers that are due, once for each type.

use std::{any::TypeId, sync::Arc};

use operator_core::{
    object::Object,
    planner::{Handler, Matcher},
};

use super::Function;
use crate::{decode::Erased, panic};

pub(crate) struct ObjectMatcher<'a> {
    functions: &'a [Function],
    json: Arc<[u8]>,
    /// An earlier state to use if `json` does not decode.
    fallback: Option<Arc<[u8]>>,
    too_deep: bool,
    decoded: Vec<(TypeId, Result<Erased, String>)>,
    fell_back: bool,
}

impl<'a> ObjectMatcher<'a> {
    pub(crate) fn new(
        functions: &'a [Function],
        json: Arc<[u8]>,
        fallback: Option<Arc<[u8]>>,
        object: &Object,
    ) -> Self {
        let too_deep = object.body_missing();
        Self { functions, json, fallback, too_deep, decoded: Vec::new(), fell_back: false }
    }

    pub(crate) fn decoded(&mut self, handler: &Handler) -> Result<Erased, String> {
        let Some((_, decoder)) = &self.functions[handler.tag].registration.subject else {
            return Ok(Erased::new(Arc::new(())));
        };
        if let Some((_, known)) = self.decoded.iter().find(|(id, _)| *id == decoder.id) {
            return known.clone();
        }
        let mut decoded = if self.too_deep {
            Err("the object nests too deeply to be decoded".into())
        } else {
            (decoder.decode)(&self.json)
        };
        if let (Err(_), Some(fallback)) = (&decoded, &self.fallback) {
            self.fell_back = true;
            decoded = (decoder.decode)(fallback).or(decoded);
        }
        self.decoded.push((decoder.id, decoded.clone()));
        decoded
    }

    /// Whether the current JSON decoded as every type that was tried (at least one), without the
    /// fallback.
    pub(crate) fn all_decoded(&self) -> bool {
        !self.decoded.is_empty()
            && !self.fell_back
            && self.decoded.iter().all(|(_, decoded)| decoded.is_ok())
    }
}

impl Matcher for ObjectMatcher<'_> {
    fn decodes(&mut self, handler: &Handler) -> Result<(), String> {
        self.decoded(handler).map(drop)
    }

    fn accepts(&mut self, handler: &Handler) -> Result<bool, String> {
        let Some(when) = &self.functions[handler.tag].registration.when else { return Ok(true) };
        let object = self.decoded(handler)?;
        panic::catch(|| when(&object))
            .map_err(|panic| format!("the `when` of {} {panic}", handler.key))
    }
}
