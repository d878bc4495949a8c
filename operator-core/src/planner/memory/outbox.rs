//! What handlers have returned and the API server has yet to store. Nothing here is ever lost while
//! the process runs, and the handler does not run again for it: only the write is retried.
//!
//! A change to the status has these states:
//!
//! - **Queued:** it goes out next, before any handler runs. If it is stored, or turns out to change
//!   nothing, it leaves the outbox.
//! - **Queued behind a back-off:** the write has failed, as with a 503 or a 403. Handlers go on, and
//!   see the change laid over the object.
//! - **Shelved:** the API server has answered, but has pruned or rejected the change; or a rival
//!   keeps undoing it. It holds up nothing, and is tried less and less often. Handlers still see it.
//!
//! An edit to the rest of the object has only the first two states. An edit that the API server
//! rejects as invalid is dropped, since a user's later edit must win over it. The attempt that made
//! the edit then counts as failed: see `writes/rejection.rs`.

use std::{collections::VecDeque, time::Duration};

use super::{
    EditDelivery, Shelved, StatusDelivery, Success,
    lean::{Lean, idle, push_bounded},
};
use crate::{
    brake::Brake,
    json::patch,
    object::Object,
    planner::{HandlerIndex, Run, Write},
    resource::Version,
    status::{StatusPatch, Target},
    time::Time,
};

/// The least time between retries of a refused write, even if the object changes constantly.
const LEAST_SPACING: Duration = Duration::from_secs(1);

/// A kind of write. Each has its own back-off, since RBAC and admission can refuse one kind alone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lane {
    Status,
    Edit,
    /// The record and the finalizer.
    Record,
}

/// The back-off after a failed write. It lasts until a write of the same lane succeeds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Retry {
    pub(crate) failed_at: Time,
    pub(crate) until: Time,
    pub(crate) failures: u32,
    /// The API server refused the write, and was not just unavailable. So another state of the
    /// object, or another write, may get another answer.
    pub(crate) is_refusal: bool,
}

impl Retry {
    fn cut_short(&mut self) {
        if self.is_refusal {
            self.until = self.until.min(self.failed_at + LEAST_SPACING);
        }
    }
}

#[derive(Debug, Default)]
pub(crate) struct Outbox {
    busy: Lean<Busy>,
}

#[derive(Debug, Default)]
struct Busy {
    statuses: VecDeque<StatusDelivery>,
    edits: Vec<EditDelivery>,
    shelf: Vec<Shelved>,
    /// At most one for each handler.
    lost_edits: Vec<LostEdit>,
    /// By [`Lane`].
    retries: [Option<Retry>; 3],
    /// Writes that got no answer and so may have been stored, each with the state it was made for.
    unanswered: Vec<(Write, Object)>,
    /// The versions that `on::event` handlers have written, until the watch has delivered them.
    event_writes: Vec<(HandlerIndex, Version)>,
    /// Writes in a row after which the object had to be read, and reads that have failed.
    misses: u32,
    /// When the object is to be read, if the last request calls for that.
    reread_at: Option<Time>,
    /// The last write had a `resourceVersion` that was out of date.
    had_conflict: bool,
    /// The API server has refused the record for its size.
    has_no_room: bool,
    /// A write that combined several things has failed, so each now goes out by itself.
    is_one_by_one: bool,
}
idle!(Busy);

#[derive(Debug)]
struct LostEdit {
    author: HandlerIndex,
    why: String,
    /// The server has found the edit invalid, and has not just left out a part of it.
    is_rejected: bool,
    /// A `commit` has failed for it.
    is_told: bool,
}

impl Outbox {
    /// Whether all that is not on the shelf has been stored.
    pub(crate) fn is_flushed(&self) -> bool {
        self.authors().next().is_none() && self.retry(Lane::Status).is_none()
    }

    /// The authors of the queued changes.
    pub(crate) fn authors(&self) -> impl Iterator<Item = HandlerIndex> {
        let of_statuses = self.busy.statuses.iter().map(|delivery| delivery.author);
        of_statuses.chain(self.busy.edits.iter().map(|delivery| delivery.author))
    }

    pub(crate) fn statuses(&self) -> &VecDeque<StatusDelivery> {
        &self.busy.statuses
    }

    pub(crate) fn edits(&self) -> &[EditDelivery] {
        &self.busy.edits
    }

    pub(crate) fn shelf(&self) -> &[Shelved] {
        &self.busy.shelf
    }

    /// A handler has at most two deliveries in the queue: its result, and its other changes.
    pub(crate) fn push_status(&mut self, delivery: StatusDelivery, target: &Target<'_>) {
        let busy = &mut *self.busy;
        let mut same = None;
        for (position, earlier) in busy.statuses.iter_mut().enumerate() {
            if earlier.author == delivery.author && earlier.is_owned == delivery.is_owned {
                same = Some(position);
            } else {
                earlier.yield_to(&delivery.patches, target);
            }
        }
        match same {
            Some(position) => busy.statuses[position].absorb(delivery),
            None => busy.statuses.push_back(delivery),
        }
        self.cut_short(Lane::Status);
    }

    pub(crate) fn push_edit(&mut self, delivery: EditDelivery) {
        let edits = &mut self.busy.edits;
        for earlier in edits.iter_mut().filter(|earlier| earlier.author != delivery.author) {
            for earlier_patch in &mut earlier.patches {
                for later_patch in &delivery.patches {
                    patch::drop_contradicted(earlier_patch, later_patch);
                }
            }
        }
        match edits.iter_mut().find(|earlier| earlier.author == delivery.author) {
            Some(earlier) => earlier.absorb(delivery),
            None => edits.push(delivery),
        }
        self.cut_short(Lane::Edit);
    }

    /// Takes the first delivery out of the queue. Whatever it contradicts leaves the shelf.
    pub(crate) fn pop_status(&mut self, target: &Target<'_>) -> Option<StatusDelivery> {
        let busy = self.busy.if_any()?;
        let delivery = busy.statuses.pop_front()?;
        for shelved in &mut busy.shelf {
            shelved.yield_to(&delivery.patches, target);
        }
        Some(delivery)
    }

    pub(crate) fn take_edit(&mut self, author: HandlerIndex) -> Option<EditDelivery> {
        let edits = &mut self.busy.if_any()?.edits;
        let position = edits.iter().position(|delivery| delivery.author == author)?;
        Some(edits.remove(position))
    }

    /// Whether the handler has a queued edit.
    pub(crate) fn has_edit_of(&self, author: HandlerIndex) -> bool {
        self.busy.edits.iter().any(|delivery| delivery.author == author)
    }

    /// Says which attempt fails if the handler's queued edit is rejected.
    pub(crate) fn set_success(&mut self, author: HandlerIndex, success: Option<Box<Success>>) {
        let mut edits = self.busy.if_any().into_iter().flat_map(|busy| &mut busy.edits);
        if let Some(delivery) = edits.find(|delivery| delivery.author == author) {
            delivery.success = success;
        }
    }

    /// The handler's queued edit can fail neither its last attempt nor the one that begins now.
    pub(crate) fn begin_attempt(&mut self, author: HandlerIndex) {
        let mut edits = self.busy.if_any().into_iter().flat_map(|busy| &mut busy.edits);
        if let Some(delivery) = edits.find(|delivery| delivery.author == author) {
            delivery.success = None;
            delivery.is_of_an_earlier_attempt = true;
        }
    }

    /// The attempts that fail if their queued edits are rejected.
    pub(crate) fn revocable_runs(&mut self) -> impl Iterator<Item = &mut Run> {
        let edits = self.busy.if_any().into_iter().flat_map(|busy| &mut busy.edits);
        edits.filter_map(|delivery| Some(&mut delivery.success.as_mut()?.run))
    }

    pub(crate) fn shelved(&self, key: &str, is_owned: bool) -> Option<&Shelved> {
        self.busy.shelf.iter().find(|shelved| *shelved.key == *key && shelved.is_owned == is_owned)
    }

    pub(crate) fn take_shelved(&mut self, key: &str, is_owned: bool) -> Option<Shelved> {
        let shelf = &mut self.busy.if_any()?.shelf;
        let position = shelf
            .iter()
            .position(|shelved| *shelved.key == *key && shelved.is_owned == is_owned)?;
        Some(shelf.remove(position))
    }

    /// Puts `newer` on the shelf, together with what its author has there already.
    pub(crate) fn shelve(&mut self, mut newer: Shelved) {
        if let Some(mut earlier) = self.take_shelved(&newer.key, newer.is_owned) {
            earlier.yield_to(&newer.patches(), &Target::default());
            if let Some(both) = patch::compose(&earlier.status, &newer.status) {
                newer.status = both;
            }
            newer.conditions.splice(..0, earlier.conditions);
            newer.secret_members.extend(earlier.secret_members);
            newer.secret_members.sort_unstable();
            newer.secret_members.dedup();
        }
        push_bounded(&mut self.busy.shelf, newer);
    }

    /// Drops what later changes have emptied, and what `is_stored` finds on the object by now.
    pub(crate) fn tidy_shelf(&mut self, is_stored: impl Fn(&[StatusPatch]) -> bool) {
        if let Some(busy) = self.busy.if_any() {
            busy.shelf.retain(|shelved| !shelved.is_empty() && !is_stored(&shelved.patches()));
        }
    }

    /// See [`Shelved::supersede_rejection`]. `is_author` picks the handlers of that function.
    pub(crate) fn supersede_rejections(
        &mut self,
        is_author: impl Fn(HandlerIndex) -> bool,
        most_bytes: usize,
    ) {
        for shelved in self.busy.if_any().into_iter().flat_map(|busy| &mut busy.shelf) {
            if !shelved.is_owned && shelved.author.is_some_and(&is_author) {
                shelved.supersede_rejection(most_bytes);
            }
        }
    }

    /// The server has not kept an edit of this handler's, so the handler's next `commit` must fail.
    pub(crate) fn note_lost_edit(&mut self, author: HandlerIndex, why: String, is_rejected: bool) {
        if is_rejected || self.untold_rejection(author).is_none() {
            self.forget_lost_edit(author);
            self.busy.lost_edits.push(LostEdit { author, why, is_rejected, is_told: false });
        }
    }

    /// Why the server has rejected an edit of this running handler, if no `commit` has said so.
    pub(crate) fn untold_rejection(&self, author: HandlerIndex) -> Option<&str> {
        let lost = self.busy.lost_edits.iter().find(|lost| lost.author == author)?;
        if lost.is_rejected && !lost.is_told { Some(&lost.why) } else { None }
    }

    /// Why the server has not kept an edit of this handler's, which the handler is now told.
    pub(crate) fn tell_of_lost_edit(&mut self, author: HandlerIndex) -> Option<String> {
        let lost = self.busy.if_any()?.lost_edits.iter_mut().find(|lost| lost.author == author)?;
        lost.is_told = true;
        Some(lost.why.clone())
    }

    /// The handler's attempt is over, or another has begun.
    pub(crate) fn forget_lost_edit(&mut self, author: HandlerIndex) {
        if let Some(busy) = self.busy.if_any() {
            busy.lost_edits.retain(|lost| lost.author != author);
        }
    }

    /// The handler has made other edits. If it knew of the lost edit, these are its answer.
    pub(crate) fn forget_told_lost_edit(&mut self, author: HandlerIndex) {
        if let Some(busy) = self.busy.if_any() {
            busy.lost_edits.retain(|lost| lost.author != author || !lost.is_told);
        }
    }

    /// For the command `retry`: all that is on the shelf is tried now.
    pub(crate) fn release_shelf(&mut self) {
        for shelved in self.busy.if_any().into_iter().flat_map(|busy| &mut busy.shelf) {
            shelved.brake = Brake::default();
        }
    }

    pub(crate) fn retry(&self, lane: Lane) -> Option<Retry> {
        self.busy.retries[lane as usize]
    }

    /// When the lane's back-off ends; `None` if a write may be sent now.
    pub(crate) fn blocked_until(&self, lane: Lane, now: Time) -> Option<Time> {
        self.retry(lane).map(|retry| retry.until).filter(|until| *until > now)
    }

    pub(crate) fn has_failed_write(&self) -> bool {
        self.busy.retries.iter().any(Option::is_some)
    }

    pub(crate) fn back_off(&mut self, lane: Lane, retry: Retry) {
        self.busy.retries[lane as usize] = Some(retry);
    }

    /// Returns whether the lane had a back-off.
    pub(crate) fn end_back_off(&mut self, lane: Lane) -> bool {
        self.busy.if_any().is_some_and(|busy| busy.retries[lane as usize].take().is_some())
    }

    /// The object or the write has changed, so a refused write is tried again soon.
    pub(crate) fn cut_short(&mut self, lane: Lane) {
        if let Some(retry) =
            self.busy.if_any().and_then(|busy| busy.retries[lane as usize].as_mut())
        {
            retry.cut_short();
        }
    }

    pub(crate) fn note_unanswered(&mut self, write: &Write, before: &Object) {
        let unanswered = &mut self.busy.unanswered;
        if unanswered.iter().all(|(known, _)| known.change != write.change) {
            push_bounded(unanswered, (write.clone(), before.clone()));
        }
    }

    /// Takes the unanswered writes that were made for a state other than `newest`.
    pub(crate) fn take_unanswered(&mut self, newest: Version) -> Vec<(Write, Object)> {
        let Some(busy) = self.busy.if_any() else { return Vec::new() };
        busy.unanswered.extract_if(.., |(_, before)| before.version() != newest).collect()
    }

    /// `write` has been stored, which ends a run of conflicts.
    pub(crate) fn note_success(&mut self, write: &Write) {
        let Some(busy) = self.busy.if_any() else { return };
        busy.unanswered.retain(|(earlier, _)| earlier.change != write.change);
        busy.misses = 0;
        busy.reread_at = None;
        busy.had_conflict = false;
        if write.seq.is_some() {
            busy.has_no_room = false;
        }
    }

    pub(crate) fn note_event_write(&mut self, handler: HandlerIndex, version: Version) {
        push_bounded(&mut self.busy.event_writes, (handler, version));
    }

    pub(super) fn is_event_write(&self, handler: HandlerIndex, version: Version) -> bool {
        self.busy.event_writes.contains(&(handler, version))
    }

    pub(crate) fn forget_event_write(&mut self, version: Version) {
        if let Some(busy) = self.busy.if_any() {
            busy.event_writes.retain(|(_, written)| *written != version);
        }
    }

    /// Counts one more miss, and returns how many there have been in a row.
    pub(crate) fn count_miss(&mut self) -> u32 {
        self.busy.misses = self.busy.misses.saturating_add(1);
        self.busy.misses
    }

    pub(crate) fn reread_at(&self) -> Option<Time> {
        self.busy.reread_at
    }

    pub(crate) fn set_reread_at(&mut self, time: Option<Time>) {
        self.busy.reread_at = time;
    }

    pub(crate) fn had_conflict(&self) -> bool {
        self.busy.had_conflict
    }

    pub(crate) fn set_had_conflict(&mut self, had_conflict: bool) {
        self.busy.had_conflict = had_conflict;
    }

    pub(crate) fn has_no_room(&self) -> bool {
        self.busy.has_no_room
    }

    pub(crate) fn note_no_room(&mut self) {
        self.busy.has_no_room = true;
    }

    pub(crate) fn is_one_by_one(&self) -> bool {
        self.busy.is_one_by_one
    }

    pub(crate) fn go_one_by_one(&mut self) {
        self.busy.is_one_by_one = true;
    }

    pub(super) fn rest(&mut self) {
        let has_work = self.authors().next().is_some() || self.has_failed_write();
        if !has_work && let Some(busy) = self.busy.if_any() {
            busy.is_one_by_one = false;
            busy.unanswered.clear();
        }
        self.busy.free_if(|busy| {
            !has_work
                && busy.shelf.is_empty()
                && busy.event_writes.is_empty()
                && busy.lost_edits.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::{super::Unstored, *};

    fn delivery(author: u32, change: Value) -> StatusDelivery {
        let mut delivery = StatusDelivery::new(HandlerIndex(author), false);
        delivery.add(StatusPatch::Merge(change, Vec::new()));
        delivery
    }

    fn shelved(status: Value) -> Shelved {
        Shelved {
            key: "f/create".into(),
            author: None,
            is_owned: false,
            status,
            conditions: Vec::new(),
            secret_members: Vec::new(),
            cause: Unstored::Untried,
            brake: Brake::default(),
        }
    }

    #[test]
    fn while_writes_fail_the_queue_does_not_grow_and_the_newest_value_wins() {
        let mut outbox = Outbox::default();
        for n in 0..100 {
            outbox.push_status(delivery(0, json!({"a": n, "shared": 0})), &Target::default());
            outbox.push_status(delivery(1, json!({"b": n, "shared": 1})), &Target::default());
        }
        outbox.push_status(delivery(0, json!({"shared": 2})), &Target::default());
        let queued: Vec<_> = outbox.statuses().iter().map(|queued| &queued.patches).collect();
        let expected = [delivery(0, json!({"a": 99, "shared": 2})), delivery(1, json!({"b": 99}))];
        assert_eq!(queued, [&expected[0].patches, &expected[1].patches]);
    }

    #[test]
    fn a_shelved_value_yields_to_a_newer_value_and_not_to_an_echo() {
        let mut outbox = Outbox::default();
        outbox.shelve(shelved(json!({"id": 7, "phase": "New"})));
        outbox.push_status(delivery(1, json!({"id": 7, "phase": "Ready"})), &Target::default());
        outbox.pop_status(&Target::default());
        outbox.rest();
        assert_eq!(outbox.shelf()[0].status, json!({"id": 7}));
        assert!(outbox.is_flushed());
    }

    #[test]
    fn a_change_cuts_short_the_back_off_of_a_refusal_and_not_that_of_an_outage() {
        for (is_refusal, until) in [(true, Time(1000)), (false, Time(60_000))] {
            let mut outbox = Outbox::default();
            let retry = Retry { failed_at: Time(0), until: Time(60_000), failures: 1, is_refusal };
            outbox.back_off(Lane::Status, retry);
            outbox.push_status(delivery(0, json!({"a": 1})), &Target::default());
            assert_eq!(outbox.blocked_until(Lane::Status, Time(0)), Some(until));
        }
    }
}
