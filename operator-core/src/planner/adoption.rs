//! Takes an object over from a kopf operator. One write stores a record converted from kopf's
//! state, removes kopf's annotations and swaps its finalizer. No handler runs until that write
//! succeeds.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    Handler, HandlerKind, Matcher, Planner, Rules, Severity, Step,
    state::{FinalizerOwner, Hold},
};
use crate::{
    json,
    object::{
        Object,
        kopf::{KopfProgress, KopfState, Marks},
    },
    stored::record,
};

const ADOPTED: &str = "Adopted";

/// A step result larger than this is left in the status and not copied to the record.
const RESULT_LIMIT: usize = 1024;

impl Rules {
    /// Whether there is any handler other than event handlers.
    pub fn acts(&self) -> bool {
        self.handlers.iter().any(|handler| !matches!(handler.kind, HandlerKind::Event))
    }

    /// Only an object that our handlers select is adopted, since kopf operators share their default
    /// names.
    fn marks_for(&self, object: &Object) -> Option<&Marks> {
        let acting = self.of_kind(|kind| {
            !matches!(kind, HandlerKind::Event | HandlerKind::Finally(_) | HandlerKind::Sweep)
        });
        let mut filters = acting.map(|handler| &handler.filter);
        // A delete handler's own patch may remove the label that it matched.
        let has_begun =
            || object.is_deleting() && object.annotation(self.operator.record()).is_some();
        self.kopf.as_ref().filter(|_| filters.any(|filter| filter.selects(object)) || has_begun())
    }

    /// Whether we may remove this finalizer. An object that is being deleted cannot gain a
    /// finalizer, so on such an object kopf's counts as ours.
    pub(super) fn owns_finalizer(&self, object: &Object, finalizer: &str) -> bool {
        let is_kopfs = || self.marks_for(object).is_some_and(|marks| marks.is_finalizer(finalizer));
        finalizer == self.operator.finalizer() || (object.is_deleting() && is_kopfs())
    }

    /// Whether `object` has a finalizer that we own.
    pub(super) fn has_finalizer(&self, object: &Object) -> bool {
        object.finalizers().any(|finalizer| self.owns_finalizer(object, finalizer))
    }
}

/// The ids that this handler may have had in kopf, which adds the field to the function's name.
fn kopf_ids(handler: &Handler) -> impl Iterator<Item = String> {
    let with_field = handler
        .filter
        .fields
        .iter()
        .map(|field| format!("{}/{}", handler.name, field.keys().join(".")));
    [handler.name.to_string()].into_iter().chain(with_field)
}

impl Planner<'_> {
    /// The next step of the adoption, if one is needed.
    pub(super) fn adopt_from_kopf(
        &mut self,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> Option<Step> {
        let marks = self.rules.marks_for(object)?;
        let leaving = object.is_deleting() || self.memory.gone;
        if self.memory.adopted && !leaving {
            self.memory.resolve(ADOPTED);
            // Removing them again would make a running kopf operator rerun its create handlers.
            if marks.are_on(object) {
                let message =
                    "kopf's marks have come back, and are left there; stop the kopf operator";
                self.warn_once("KopfStillRunning", None, message.into());
            }
            return None;
        }
        let kopf_state = if self.memory.kept { Ok(None) } else { marks.read(object) };
        if leaving {
            // Unreadable state is ignored, since holding the object would block its deletion
            // forever.
            if let Ok(Some(kopf_state)) = &kopf_state {
                self.inherit_deletion(kopf_state);
            }
            return None;
        }
        let kopf_state = match kopf_state {
            Ok(None) if !marks.are_on(object) => {
                self.memory.resolve(ADOPTED);
                self.memory.clear_hold(Hold::KopfStateUnreadable);
                return None;
            }
            Ok(kopf_state) => kopf_state,
            Err(why) => {
                let message = format!(
                    "held, since kopf's state cannot be read: {why}. Mend that, or remove kopf's \
                     annotations to have it created anew"
                );
                self.set_hold(Hold::KopfStateUnreadable, None, message);
                return Some(Step::Wait(None));
            }
        };
        self.memory.clear_hold(Hold::KopfStateUnreadable);
        let ours = marks.taken_over(object);
        let was_kept = self.memory.kept;
        if let Some(kopf_state) = &kopf_state {
            self.inherit(kopf_state, &ours);
        }
        self.memory.finalizer_owner = FinalizerOwner::Us;
        let finalizer = self.evaluate(&ours, matcher).finalizer.unwrap_or_default();
        let swaps = object.finalizers().any(|finalizer| marks.is_finalizer(finalizer));
        let change =
            Some(finalizer).filter(|wanted| swaps || *wanted != self.rules.has_finalizer(object));
        let write = self.save(object, change, Some(marks))?;
        // Until the record is stored, kopf's state is read again on each pass.
        self.memory.kept = was_kept;
        if !self.can_save() {
            return Some(Step::Wait(self.memory.rest()));
        }
        if self.memory.first_report(ADOPTED, "") {
            self.notify(
                Severity::Info,
                ADOPTED,
                None,
                describe(kopf_state.as_ref(), swaps, finalizer),
            );
        }
        Some(Step::Write(write))
    }

    fn inherit(&mut self, kopf_state: &KopfState, object: &Object) {
        let (rules, memory) = (self.rules, &mut *self.memory);
        memory.record.entries.retain(|_, _| false);
        memory.kept = true;
        for handler in &rules.handlers {
            let progress = kopf_ids(handler).find_map(|id| kopf_state.progress_of(&id));
            match (&handler.kind, &kopf_state.handled) {
                (HandlerKind::Create, Some(_)) => memory.entry(handler).done = true,
                (HandlerKind::Create, None) => match progress {
                    Some(state) if state.is_finished() => memory.entry(handler).done = true,
                    Some(state) => {
                        memory.open(handler).steps = finished_steps(kopf_state, state, object)
                    }
                    None => {}
                },
                (HandlerKind::Update | HandlerKind::Field, Some(handled)) => {
                    rules.set_baseline(handler, memory.entry(handler), handled);
                    // kopf began this update, so the handler is due even if the edit has since been
                    // reverted.
                    let began =
                        progress.is_some_and(|state| state.purpose.as_deref() == Some("update"));
                    memory.entry(handler).open = began.then(Box::default);
                }
                (HandlerKind::Field, None) if progress.is_some_and(KopfProgress::is_finished) => {
                    rules.set_baseline(handler, memory.entry(handler), object)
                }
                _ => {}
            }
        }
        // An unknown finished handler may be one of ours, renamed. Recording it puts the object on
        // hold.
        let steps =
            || kopf_state.progress.values().flat_map(|state| state.subrefs.iter().flatten());
        let ids = steps().cloned().chain(rules.handlers.iter().flat_map(kopf_ids));
        let known: BTreeSet<_> = ids.map(|id| kopf_state.name_of(&id)).collect();
        let finished = kopf_state.progress.iter().filter(|(_, state)| state.is_finished());
        for (name, _) in
            finished.filter(|(name, _)| kopf_state.handled.is_none() && !known.contains(*name))
        {
            let function = kopf_state.function_in(name);
            let key = format!("{function}/create");
            // A sub-handler's id begins with its parent's, which may not list it yet.
            let is_parent = |handler: &Handler| {
                *handler.name == *function
                    && kopf_ids(handler).any(|id| kopf_state.progress_of(&id).is_some())
            };
            let is_known = rules.handlers.iter().any(is_parent)
                || rules.retired.iter().any(|name| record::names(name, &key));
            if !is_known {
                memory.record.entries.entry(&key.into()).done = true;
            }
        }
    }

    fn inherit_deletion(&mut self, kopf_state: &KopfState) {
        let deleted =
            |state: &KopfProgress| state.succeeded() && state.purpose.as_deref() == Some("delete");
        for handler in self.rules.of_kind(|kind| matches!(kind, HandlerKind::Delete { .. })) {
            if kopf_ids(handler).any(|id| kopf_state.progress_of(&id).is_some_and(deleted)) {
                self.memory.entry(handler).done = true;
            }
        }
    }
}

/// kopf's sub-handlers that succeeded, with the results that it put in the status.
fn finished_steps(
    kopf_state: &KopfState,
    parent: &KopfProgress,
    object: &Object,
) -> BTreeMap<String, Value> {
    let succeeded = |id: &&String| kopf_state.progress_of(id).is_some_and(KopfProgress::succeeded);
    let step = |id: &String| {
        let result = &object.value()["status"][id];
        let text = result.to_string();
        let kept = if text.len() <= RESULT_LIMIT && json::is_safe_in_a_record(&text) {
            result.clone()
        } else {
            Value::Null
        };
        Some((id.split_once('/')?.1.to_owned(), kept))
    };
    parent.subrefs.iter().flatten().filter(succeeded).filter_map(step).collect()
}

fn describe(kopf_state: Option<&KopfState>, had_finalizer: bool, needs_finalizer: bool) -> String {
    let state = match kopf_state {
        Some(KopfState { handled: Some(_), .. }) => "it counts as created",
        Some(_) => "its creation is unfinished",
        None => "there is no state to inherit",
    };
    let finalizer = match (had_finalizer, needs_finalizer) {
        (true, true) => "; ours is the finalizer from now on",
        (true, false) => "; the finalizer is dropped",
        (false, _) => "",
    };
    format!("taking it over from kopf: {state}{finalizer}")
}
