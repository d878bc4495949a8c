//! Takes an object over from a kopf operator. One write stores a record converted from kopf's
//! state, removes kopf's annotations and swaps its finalizer. No handler runs until that write
//! succeeds.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use crate::{
    json,
    object::{
        Object,
        kopf::{KopfKeys, KopfProgress, KopfState},
    },
    planner::{
        Agenda, Handler, HandlerKind, Matcher, Planner, Reason,
        memory::{Hold, Lane},
        write::OutboxWrite,
    },
};

/// A step result larger than this is left in the status and not copied to the record.
const RESULT_LIMIT: usize = 1024;

/// The ids that this handler may have had in kopf, which adds the field to the function's name.
fn kopf_ids(handler: &Handler) -> impl Iterator<Item = String> {
    let with_field = handler
        .filter
        .fields
        .iter()
        .map(|field| format!("{}/{}", handler.name, field.keys().join(".")));
    [handler.name.to_string()].into_iter().chain(with_field)
}

impl<'p> Planner<'p> {
    /// The names of kopf's annotations and finalizer, if the object is one to take over from kopf.
    /// kopf operators share their default names, so the names alone do not tell.
    pub(crate) fn kopf_keys(&self) -> Option<&'p KopfKeys> {
        let keys = self.rules.kopf.as_ref()?;
        if self.rules.takes_over(self.object) { Some(keys) } else { None }
    }

    /// What there is to do for the adoption; `None` if the object can be handled as usual.
    pub(crate) fn adopt_from_kopf(&mut self, matcher: &mut dyn Matcher) -> Option<Agenda> {
        let keys = self.kopf_keys()?;
        // Once there is a record, the record says how far the handlers are.
        let has_record = self.memory.handlers.is_record_needed();
        let kopf_state = if has_record { Ok(None) } else { keys.read(self.object) };
        if self.lifecycle.is_deleted() {
            // Unreadable state is ignored, since a hold would block the deletion for ever.
            if let Ok(Some(kopf_state)) = &kopf_state {
                self.inherit_deletion(kopf_state);
            }
            return None;
        }
        if self.memory.finalizer.is_adopted() {
            self.memory.notices.resolve(Reason::Adopted);
            // To remove them again would make a running kopf operator rerun its create handlers.
            if keys.are_on(self.object) {
                let message =
                    "kopf's keys have come back, and are left there; stop the kopf operator";
                self.notify_once(Reason::KopfStillRunning, None, message.into());
            }
            return None;
        }
        let kopf_state = match kopf_state {
            Ok(kopf_state) => kopf_state,
            Err(why) => {
                let message = format!(
                    "held, since kopf's state cannot be read: {why}. Mend that, or remove kopf's \
                     annotations to have it created anew"
                );
                self.hold(Hold::KopfStateUnreadable, None, message);
                return Some(self.agenda_while_unadopted(matcher));
            }
        };
        self.memory.notices.clear_hold(Hold::KopfStateUnreadable);
        if kopf_state.is_none() && !keys.are_on(self.object) {
            self.memory.notices.resolve(Reason::Adopted);
            return None;
        }
        self.take_over(keys, kopf_state.as_ref(), matcher)
    }

    /// No handler starts, but what an `on::event` handler has returned is still written.
    fn agenda_while_unadopted(&mut self, matcher: &mut dyn Matcher) -> Agenda {
        if let OutboxWrite::Now(write) = self.next_outbox_write(None, matcher) {
            return Agenda::writing(write);
        }
        let mut agenda = Agenda::default();
        agenda.wake_at(self.next_outbox_retry());
        agenda.wake_at(self.memory.outbox.blocked_until(Lane::Record, self.now));
        agenda
    }

    /// Until the write has been stored, kopf's state is read and converted again in each pass.
    fn take_over(
        &mut self,
        keys: &KopfKeys,
        kopf_state: Option<&KopfState>,
        matcher: &mut dyn Matcher,
    ) -> Option<Agenda> {
        let had_record = self.memory.handlers.is_record_needed();
        let taken_over = keys.taken_over(self.object);
        if let Some(kopf_state) = kopf_state {
            self.inherit(kopf_state, &taken_over);
        }
        self.memory.finalizer.claim();
        let needs_finalizer = self.for_state(&taken_over).evaluate(matcher).finalizer == Some(true);
        let had_finalizer = self.object.finalizers().any(|finalizer| keys.is_finalizer(finalizer));
        let finalizer = if had_finalizer {
            Some(needs_finalizer)
        } else {
            self.finalizer_change(Some(needs_finalizer))
        };
        let write = self.adoption_write(keys, finalizer)?;
        if !had_record {
            self.memory.handlers.forget_need_of_record();
        }
        if self.memory.outbox.blocked_until(Lane::Record, self.now).is_some() {
            return Some(self.agenda_while_unadopted(matcher));
        }
        if self.memory.notices.is_first(Reason::Adopted, "") {
            self.notify(
                Reason::Adopted,
                None,
                describe(kopf_state, had_finalizer, needs_finalizer),
            );
        }
        Some(Agenda::writing(write))
    }

    /// Fills the record from kopf's state. `object` is without kopf's annotations.
    fn inherit(&mut self, kopf_state: &KopfState, object: &Object) {
        let rules = self.rules;
        let handlers = &mut self.memory.handlers;
        handlers.record_mut().entries = Default::default();
        handlers.need_record();
        for handler in &rules.handlers {
            let progress = kopf_ids(handler).find_map(|id| kopf_state.progress_of(&id));
            match (&handler.kind, &kopf_state.handled) {
                (HandlerKind::Create, Some(_)) => handlers.entry(handler).done = true,
                (HandlerKind::Create, None) => match progress {
                    Some(state) if state.is_finished() => handlers.entry(handler).done = true,
                    Some(state) => {
                        handlers.open(handler).steps = finished_steps(kopf_state, state, object);
                    }
                    None => {}
                },
                (HandlerKind::Update | HandlerKind::Field, Some(handled)) => {
                    rules.set_baseline(handler, handlers.entry(handler), handled);
                    // kopf began this update, so the handler is due even if the edit has since been
                    // reverted.
                    if progress.is_some_and(|state| state.purpose.as_deref() == Some("update")) {
                        handlers.open(handler);
                    }
                }
                (HandlerKind::Field, None) if progress.is_some_and(KopfProgress::is_finished) => {
                    rules.set_baseline(handler, handlers.entry(handler), object);
                }
                _ => {}
            }
        }
        if kopf_state.handled.is_none() {
            self.inherit_unknown_creates(kopf_state);
        }
    }

    /// kopf was in the middle of the creation, and has finished a handler that we do not know. That
    /// may be one of ours under another name. An entry for it holds the object until a person says.
    fn inherit_unknown_creates(&mut self, kopf_state: &KopfState) {
        let rules = self.rules;
        let steps = kopf_state.progress.values().flat_map(|state| state.subrefs.iter().flatten());
        let ids = steps.cloned().chain(rules.handlers.iter().flat_map(kopf_ids));
        let known: BTreeSet<_> = ids.map(|id| kopf_state.name_of(&id)).collect();
        for (name, state) in &kopf_state.progress {
            if !state.is_finished() || known.contains(name) {
                continue;
            }
            let function = kopf_state.function_in(name);
            let key = format!("{function}/{}", HandlerKind::Create.word());
            // A sub-handler's id begins with its parent's, which may not list it yet.
            let is_our_step = rules.handlers.iter().any(|handler| {
                *handler.name == *function
                    && kopf_ids(handler).any(|id| kopf_state.progress_of(&id).is_some())
            });
            if !is_our_step && !self.is_retired(&key) {
                self.memory.handlers.record_mut().entries.entry(&key.into()).done = true;
            }
        }
    }

    fn inherit_deletion(&mut self, kopf_state: &KopfState) {
        for handler in self.rules.of_kind(|kind| matches!(kind, HandlerKind::Delete { .. })) {
            let mut progress = kopf_ids(handler).filter_map(|id| kopf_state.progress_of(&id));
            if progress.any(|state| state.succeeded() && state.purpose.as_deref() == Some("delete"))
            {
                self.memory.handlers.entry(handler).done = true;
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
