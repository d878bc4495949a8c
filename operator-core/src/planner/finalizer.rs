//! When the finalizer goes on and comes off.
//!
//! It comes off once no delete handler, daemon or `finally` needs it, in this process or in a peer:
//! another release or installation of the operator. A delete handler is "armed" once it has an
//! entry in the record, meaning that it matched before deletion.

use std::time::Duration;

use super::{
    Cause, Handler, HandlerKind, Planner, evaluation::Evaluation, input::FilterResult,
    state::FinalizerOwner,
};
use crate::{
    object::Object,
    stored::record::{self, Entry},
    time::rounded,
};

/// How long a deletion waits for a peer to show in the record that its delete handler is at work.
const PEER_GRACE: Duration = Duration::from_secs(30);
/// A delete handler that runs this long is noted in the record, so that peers go on waiting.
pub const ANNOUNCE_AFTER: Duration = Duration::from_secs(10);

fn is_cleanup(key: &str) -> bool {
    ["delete", "sweep"].contains(&record::cause_in(key))
}

impl Planner<'_> {
    /// Whether this entry is of a handler that a peer has armed or begun.
    fn is_a_peers(&self, key: &str, entry: &Entry, object: &Object) -> bool {
        let Some(handler) = self.rules.by_key(key) else {
            return !self.rules.has_with_any_field(key);
        };
        let was_armed_elsewhere =
            || entry.selectors.as_ref().is_some_and(|theirs| theirs.select(object));
        !handler.filter.selects(object)
            && (self.memory.finalizer_owner == FinalizerOwner::Peer || was_armed_elsewhere())
    }

    pub(super) fn is_left_to_a_peer(&self, handler: &Handler, object: &Object) -> bool {
        self.memory.known(handler).is_some_and(|entry| self.is_a_peers(&handler.key, entry, object))
    }

    fn unfinished_of_peers(&self, object: &Object) -> impl Iterator<Item = (&str, &Entry)> {
        let unfinished =
            self.memory.record.entries.iter().filter(|(key, entry)| !entry.done && is_cleanup(key));
        unfinished.filter(|(key, entry)| self.is_a_peers(key, entry, object))
    }

    /// A peer's daemon has no entry, so only the way in which the finalizer came tells of it.
    pub(super) fn keeps_finalizer_for_a_peer(&self, object: &Object) -> bool {
        let has_cleaned_up =
            || self.memory.record.entries.iter().any(|(key, entry)| entry.done && is_cleanup(key));
        self.rules.has_finalizer(object)
            && (self.unfinished_of_peers(object).next().is_some()
                || (self.memory.finalizer_owner == FinalizerOwner::Peer && !has_cleaned_up()))
    }

    /// Whether a deletion has waited for a peer that gave no sign.
    pub(super) fn has_given_up_on_peers(&self, object: &Object) -> bool {
        let since =
            self.memory.in_flight.as_ref().and_then(|in_flight| in_flight.awaits_peer_since);
        since.is_some_and(|since| since + PEER_GRACE <= self.now)
            && self.rules.has_finalizer(object)
            && self.unfinished_of_peers(object).all(|(_, entry)| entry.open.is_none())
    }
}

impl Evaluation<'_, '_> {
    /// Before deletion: arms delete handlers, offers those with `unmatched`, and decides on the
    /// finalizer.
    pub(super) fn plan_finalizer(&mut self) {
        let (rules, object) = (self.planner.rules, self.object);
        let has_finalizer = rules.has_finalizer(object);
        let is_first_sight = self.planner.memory.finalizer_owner == FinalizerOwner::Unknown;
        self.note_finalizer_owner(has_finalizer);
        let mut guards: Vec<&Handler> =
            self.due.daemons.iter().map(|index| &rules.handlers[*index]).collect();
        let mut needed = self.planner.memory.has_daemons();
        let mut cleaning = false;
        for (index, handler) in
            self.handlers(|kind| matches!(kind, HandlerKind::Delete { .. } | HandlerKind::Sweep))
        {
            let armed = self.planner.memory.known(handler).is_some();
            let HandlerKind::Delete { optional, unmatched } = handler.kind else {
                needed |= armed;
                continue;
            };
            match self.filter_result(handler) {
                FilterResult::Unknown(_) => needed |= has_finalizer && !optional,
                FilterResult::Matches if !optional || unmatched => {
                    self.arm(handler, is_first_sight);
                    guards.extend((!optional).then_some(handler));
                    let creating = self.due.ready.iter().any(|(_, cause)| *cause == Cause::Create);
                    let is_settled = !creating && self.due.undecodable.is_none();
                    self.planner.memory.kept |= is_settled && (has_finalizer || optional);
                }
                _ if self.planner.is_left_to_a_peer(handler, object) => {}
                FilterResult::NotSelected | FilterResult::NotMatched if armed && unmatched => {
                    needed |= !optional;
                    if !std::mem::replace(&mut cleaning, true) && self.wind_down() {
                        self.offer(index, handler, Cause::Unmatched);
                    }
                }
                _ => self.planner.memory.record.entries.remove(&handler.key),
            }
        }
        // The finalizer is not added yet if no handler can decode the object.
        let acting = has_finalizer || !self.due.ready.is_empty();
        for handler in guards {
            match if acting { Ok(()) } else { self.matcher.decodes(handler) } {
                Ok(()) => needed = true,
                Err(why) => self.due.undecodable = Some(why),
            }
        }
        if needed && (!has_finalizer || self.due.undecodable.is_none()) {
            self.planner.memory.finalizer_owner = FinalizerOwner::Us;
        }
        self.due.finalizer = Some(
            needed
                || (has_finalizer && self.owes_finally())
                || self.planner.keeps_finalizer_for_a_peer(object),
        );
    }

    fn note_finalizer_owner(&mut self, has_finalizer: bool) {
        let memory = &mut *self.planner.memory;
        let came_meanwhile = !memory.existed_at_start && memory.record.copied_from.is_none();
        memory.finalizer_owner = match memory.finalizer_owner {
            _ if !has_finalizer => FinalizerOwner::Nobody,
            FinalizerOwner::Nobody => FinalizerOwner::Peer,
            FinalizerOwner::Unknown if came_meanwhile => FinalizerOwner::Peer,
            known => known,
        };
    }

    fn arm(&mut self, handler: &Handler, is_first_sight: bool) {
        self.abandon(handler);
        let entry = self.planner.memory.entry(handler);
        entry.done = false;
        // Installations whose selectors overlap must not keep rewriting this.
        if is_first_sight
            || !entry.selectors.as_ref().is_some_and(|stored| stored.select(self.object))
        {
            entry.selectors.clone_from(&handler.configured_selectors);
        }
    }

    /// During deletion: waits for a peer's delete handler or daemon. Returns whether the wait goes
    /// on.
    pub(super) fn wait_for_peer(&mut self) -> bool {
        let (planner, object) = (&mut *self.planner, self.object);
        if planner.memory.gone || !planner.keeps_finalizer_for_a_peer(object) {
            return false;
        }
        let until =
            *planner.memory.in_flight().awaits_peer_since.get_or_insert(planner.now) + PEER_GRACE;
        if planner.now < until {
            self.due.wake = Some(until);
            return true;
        }
        let key = planner.unfinished_of_peers(object).next().map(|(key, _)| key.to_owned());
        let advice = match key.as_deref().filter(|key| planner.rules.by_key(key).is_none()) {
            Some(key) => {
                format!("; if no release has it any more, add `.retired({key:?})` to the operator")
            }
            None => String::new(),
        };
        let whose = format!(
            "{} of another release or installation",
            key.as_deref().unwrap_or("the clean-up")
        );
        let has_given_up = planner.has_given_up_on_peers(object);
        if has_given_up {
            planner.warn_once(
                "CleanupSkipped",
                None,
                format!("waited {} in vain for {whose}{advice}", rounded(PEER_GRACE)),
            );
        } else {
            planner.warn_once(
                "FinalizerKept",
                None,
                format!("waiting for {whose}, which has begun{advice}"),
            );
        }
        !has_given_up
    }
}
