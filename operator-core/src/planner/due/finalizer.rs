//! When the finalizer goes on and comes off.
//!
//! The finalizer comes off once no delete handler, daemon or `finally` function needs it, in this
//! process or in a *peer*: another release or installation of the operator. A delete handler that
//! matches an object before its deletion gets an empty entry in the record, which tells peers so.

use std::time::Duration;

use super::Evaluation;
use crate::{
    planner::{
        Cause, Handler, HandlerIndex, HandlerKind, Planner, Reason, input::FilterResult,
        memory::FinalizerOwner,
    },
    stored::record::{self, Entry},
    time::rounded,
};

/// How long a deletion waits for a peer to show in the record that its delete handler is at work.
const PEER_GRACE: Duration = Duration::from_secs(30);
/// A delete handler that runs this long is noted in the record, so that peers go on waiting.
pub const ANNOUNCE_AFTER: Duration = Duration::from_secs(10);

/// Whether the key is that of a delete handler or of the sweep.
pub(super) fn is_cleanup(key: &str) -> bool {
    ["delete", "sweep"].contains(&record::cause_in(key))
}

impl Planner<'_> {
    /// Whether we may remove this finalizer: it is ours, or one that we take over.
    pub(crate) fn owns_finalizer(&self, finalizer: &str) -> bool {
        // An object that is being deleted cannot gain a finalizer, so there kopf's counts as ours.
        let is_kopfs = self.object.is_deleting()
            && self.kopf_keys().is_some_and(|marks| marks.is_finalizer(finalizer));
        finalizer == self.rules.operator.finalizer() || is_kopfs || self.inherits(finalizer)
    }

    fn inherits(&self, finalizer: &str) -> bool {
        self.rules.inherited_finalizers.iter().any(|inherited| inherited == finalizer)
            && self.rules.takes_over(self.object)
    }

    /// Whether the object has a finalizer that we own.
    pub(crate) fn has_finalizer(&self) -> bool {
        self.object.finalizers().any(|finalizer| self.owns_finalizer(finalizer))
    }

    fn has_inherited_finalizer(&self) -> bool {
        self.object.finalizers().any(|finalizer| self.inherits(finalizer))
    }

    /// `wanted`, if the object's finalizers must be written for that; otherwise `None`.
    pub(crate) fn finalizer_change(&self, wanted: Option<bool>) -> Option<bool> {
        let must_swap = !self.object.is_deleting() && self.has_inherited_finalizer();
        if must_swap || wanted != Some(self.has_finalizer()) { wanted } else { None }
    }

    /// Whether this entry is of a handler that only a peer has, or that only a peer's selectors match.
    fn is_a_peers(&self, key: &str, entry: &Entry) -> bool {
        let Some(handler) = self.rules.by_key(key) else {
            return !self.rules.has_with_any_field(key);
        };
        if handler.filter.selects(self.object) {
            return false;
        }
        self.memory.finalizer.owner() == FinalizerOwner::Peer
            || entry.selectors.as_ref().is_some_and(|theirs| theirs.select(self.object))
    }

    pub(super) fn is_left_to_a_peer(&self, handler: &Handler) -> bool {
        self.memory.handlers.get(handler).is_some_and(|entry| self.is_a_peers(&handler.key, entry))
    }

    fn unfinished_cleanups_of_peers(&self) -> impl Iterator<Item = (&str, &Entry)> {
        let entries = self.memory.handlers.record().entries.iter();
        entries.filter(|(key, entry)| !entry.done && is_cleanup(key) && self.is_a_peers(key, entry))
    }

    pub(crate) fn keeps_finalizer_for_a_peer(&self) -> bool {
        if !self.has_finalizer() {
            return false;
        }
        if self.unfinished_cleanups_of_peers().next().is_some() {
            return true;
        }
        // A peer's daemon has no entry. If the finalizer appeared while we did not need it, a peer is
        // taken to need it, until the record shows a finished clean-up.
        let mut entries = self.memory.handlers.record().entries.iter();
        self.memory.finalizer.owner() == FinalizerOwner::Peer
            && !entries.any(|(key, entry)| entry.done && is_cleanup(key))
    }

    /// Whether a deletion has waited in vain for a peer to begin its clean-up.
    pub(super) fn has_given_up_on_peers(&self) -> bool {
        let since = self.memory.finalizer.waits_for_peer_since();
        since.is_some_and(|since| since + PEER_GRACE <= self.now)
            && self.has_finalizer()
            && self.unfinished_cleanups_of_peers().all(|(_, entry)| entry.open.is_none())
    }
}

impl Evaluation<'_, '_> {
    /// Before deletion: notes which delete handlers match, offers one with `unmatched` if the object
    /// has stopped matching it, and decides whether the object needs the finalizer.
    pub(super) fn decide_on_finalizer(&mut self) {
        let has_finalizer = self.planner.has_finalizer();
        let is_first_sight = self.planner.memory.finalizer.owner() == FinalizerOwner::Unknown;
        self.note_finalizer_owner(has_finalizer);

        let rules = self.planner.rules;
        let memory = &*self.planner.memory;
        let mut is_needed =
            memory.has_daemons() || rules.sweep().is_some_and(|sweep| memory.handlers.has(sweep));
        // The handlers that need the finalizer, provided that they can be called.
        let mut guarded: Vec<&Handler> =
            self.due.daemons.iter().map(|index| &rules.handlers[*index]).collect();
        let mut first_unmatched = None;
        for (index, handler) in rules.indexed() {
            let HandlerKind::Delete { optional, unmatched } = handler.kind else { continue };
            let had_matched = self.planner.memory.handlers.has(handler);
            match self.filter_result(handler) {
                FilterResult::Unknown(_) => is_needed |= has_finalizer && !optional,
                FilterResult::Matches if !optional || unmatched => {
                    self.note_match(handler, is_first_sight);
                    // The entry is stored now only if no other write will carry it. Adding the
                    // finalizer carries it, and so does a create handler's outcome.
                    if (has_finalizer || optional)
                        && !self.is_creating()
                        && self.undecodable.is_none()
                    {
                        self.planner.memory.handlers.need_record();
                    }
                    if !optional {
                        guarded.push(handler);
                    }
                }
                _ if self.planner.is_left_to_a_peer(handler) => {}
                FilterResult::NotSelected | FilterResult::NotMatched
                    if had_matched && unmatched =>
                {
                    is_needed |= !optional;
                    first_unmatched = first_unmatched.or(Some(index));
                }
                _ => {
                    if had_matched && has_finalizer && !optional {
                        self.warn_of_lost_match(index, handler);
                    }
                    self.planner.memory.handlers.remove(handler);
                }
            }
        }
        if let Some(index) = first_unmatched {
            self.offer_unmatched(index);
        }
        is_needed |= self.any_can_be_called(&guarded, has_finalizer);
        if is_needed && (!has_finalizer || self.undecodable.is_none()) {
            self.planner.memory.finalizer.claim();
        }
        let must_stay =
            (has_finalizer && self.owes_finally()) || self.planner.keeps_finalizer_for_a_peer();
        self.due.finalizer = Some(is_needed || must_stay);
    }

    /// To remove a label is how people take an object away from the operator. But they may not know
    /// that what the delete handler would have removed then stays.
    pub(super) fn warn_of_lost_match(&mut self, index: HandlerIndex, handler: &Handler) {
        // The function may have a second attribute, to whose filters the object has moved.
        for (_, other) in self.handlers(|kind| matches!(kind, HandlerKind::Delete { .. })) {
            if other.name == handler.name && self.filter_result(other) == FilterResult::Matches {
                return;
            }
        }
        let message = "not run, since the object has stopped matching it; whatever it would have \
                       cleaned up stays. To have it run in this case, give it `unmatched = true`";
        // A deletion leaves the handler's entry in the record, so each evaluation comes here.
        if self.planner.lifecycle.is_deleted() {
            self.planner.notify_once(Reason::CleanupSkipped, Some(index), message.into());
        } else {
            self.planner.notify(Reason::CleanupSkipped, Some(index), message.into());
        }
    }

    fn is_creating(&self) -> bool {
        self.due.ready.iter().any(|ready| ready.cause == Cause::Create)
    }

    /// The finalizer is not added to an object that no handler can decode, since nothing will be
    /// made for that object.
    fn any_can_be_called(&mut self, guarded: &[&Handler], has_finalizer: bool) -> bool {
        if has_finalizer || !self.due.ready.is_empty() {
            return !guarded.is_empty();
        }
        let mut any = false;
        for handler in guarded {
            match self.matcher.decodes(handler) {
                Ok(()) => any = true,
                Err(why) => self.undecodable = Some(why),
            }
        }
        any
    }

    fn note_finalizer_owner(&mut self, has_finalizer: bool) {
        let is_inherited = self.planner.has_inherited_finalizer();
        let memory = &mut *self.planner.memory;
        // A restored object brings its finalizer along.
        let is_new =
            !memory.sighting.existed_at_start() && memory.handlers.record().copied_from.is_none();
        memory.finalizer.see(has_finalizer, is_new);
        if is_inherited {
            memory.finalizer.claim();
        }
    }

    /// Gives a delete handler that matches its empty entry.
    fn note_match(&mut self, handler: &Handler, is_first_sight: bool) {
        // The object may match again while the handler is being retried for `unmatched`.
        self.abandon(handler);
        let entry = self.planner.memory.handlers.entry(handler);
        entry.done = false;
        // Installations whose selectors overlap must not keep rewriting the selectors.
        let is_covered = entry.selectors.as_ref().is_some_and(|stored| stored.select(self.object));
        if is_first_sight || !is_covered {
            entry.selectors.clone_from(&handler.configured_selectors);
        }
    }

    /// As in a deletion, daemons stop and `finally` functions run before the delete handler.
    fn offer_unmatched(&mut self, index: HandlerIndex) {
        for (_, handler) in self.handlers(HandlerKind::can_be_overtaken) {
            if self.filter_result(handler) == FilterResult::NotMatched {
                self.set_aside(handler);
            }
        }
        if !self.is_stopping_daemons() && !self.owes_finally() {
            self.offer(index, Cause::Unmatched);
        }
    }

    /// During deletion: waits for a peer's delete handler or daemon. Returns whether the wait goes on.
    pub(super) fn wait_for_peer(&mut self) -> bool {
        let planner = &mut *self.planner;
        if !planner.lifecycle.exists() || !planner.keeps_finalizer_for_a_peer() {
            return false;
        }
        let until = planner.memory.finalizer.wait_for_peer(planner.now) + PEER_GRACE;
        if planner.now < until {
            self.due.wake = Some(until);
            return true;
        }
        let key = planner.unfinished_cleanups_of_peers().next().map(|(key, _)| key);
        let advice = match key {
            Some(key) if planner.rules.by_key(key).is_none() => {
                format!("; if no release has it any more, add `.retired({key:?})` to the operator")
            }
            _ => String::new(),
        };
        let whose = format!("{} of another release or installation", key.unwrap_or("the clean-up"));
        if planner.has_given_up_on_peers() {
            let message = format!("waited {} in vain for {whose}{advice}", rounded(PEER_GRACE));
            planner.notify_once(Reason::CleanupSkipped, None, message);
            return false;
        }
        let message = format!("waiting for {whose}, which has begun{advice}");
        planner.notify_once(Reason::FinalizerKept, None, message);
        true
    }
}
