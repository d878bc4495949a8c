//! Outcomes that are not yet written. Only the write is retried: the handler does not run again.

use std::{collections::BTreeSet, time::Duration};

use serde_json::Value;

use super::{MetadataPatch, rebase::Rebase};
use crate::{
    backoff::fingerprint,
    json::patch,
    object::Object,
    planner::{
        HandlerIndex, HandlerKind, Planner, Severity,
        memory::push_bounded,
        state::{Block, Derived, LoopDetector, Part, Pending, Write},
    },
    status::{Patch, StatusPatch, conditions},
    stored::record::Record,
};

const FUTILE_FOR: Duration = Duration::from_secs(600);
/// How many unwritten changes of earlier outcomes are kept beside a new one's.
const EARLIER_CHANGES: usize = 1024;
/// Stands for the SDK in the count of writers that wake each other.
const NO_HANDLER: HandlerIndex = HandlerIndex(u32::MAX);

/// Identifies a change together with what it replaces: once that differs, it may have an effect
/// again.
fn futility(change: &Value, object: &Object) -> u64 {
    let undo = patch::between(object.patched(change).value(), object.value()).unwrap_or_default();
    fingerprint([change, &undo].map(conditions::without_times))
}

impl Pending {
    fn add(&mut self, author: HandlerIndex, patch: Patch) {
        match patch {
            Patch::Status(change) => self.add_status(author, change),
            Patch::Object(Value::Object(mut members)) => {
                if let Some(status) = members.remove("status") {
                    self.add_status(author, StatusPatch::Merge(status, Vec::new()));
                }
                if !members.is_empty() {
                    self.add_edit(author, members.into());
                }
            }
            Patch::Object(_) => {}
        }
    }

    fn add_edit(&mut self, author: HandlerIndex, edit: Value) {
        let own_last = self.edits.last_mut().filter(|(by, _)| *by == author);
        match own_last.and_then(|(_, last)| Some((patch::compose(last, &edit)?, last))) {
            Some((both, last)) => *last = both,
            None => self.edits.push((author, edit)),
        }
    }

    fn add_status(&mut self, author: HandlerIndex, mut change: StatusPatch) {
        if let Some(conditions) = change.split_off_conditions() {
            self.add_status(author, change);
            return self.add_status(author, conditions);
        }
        self.status.retain(|(_, earlier)| !change.supersedes(earlier));
        if let (Some((by, StatusPatch::Merge(last, _))), StatusPatch::Merge(next, variants)) =
            (self.status.last_mut(), &change)
            && *by == author
            && variants.is_empty()
            && let Some(both) = patch::compose(last, next)
        {
            *last = both;
        } else {
            self.status.push((author, change));
        }
    }

    pub(in crate::planner) fn patch_authors(&self) -> impl Iterator<Item = HandlerIndex> {
        self.status
            .iter()
            .map(|(author, _)| *author)
            .chain(self.edits.iter().map(|(author, _)| *author))
    }

    pub(super) fn authors(&self) -> BTreeSet<HandlerIndex> {
        self.patch_authors().chain(self.author).collect()
    }
}

impl Planner<'_> {
    /// Queues changes that a daemon made while it runs.
    pub fn edited(&mut self, daemon: HandlerIndex, patches: Vec<Patch>) {
        self.memory.loops = LoopDetector::default();
        self.enqueue(daemon, patches);
    }

    /// Queues what `author` asked for.
    pub(in crate::planner) fn enqueue(
        &mut self,
        author: HandlerIndex,
        mut patches: Vec<Patch>,
    ) -> Option<&mut Pending> {
        if self.memory.gone {
            return None;
        }
        patches.retain(|patch| self.accept(author, patch));
        let in_flight = self.memory.in_flight();
        in_flight
            .status_rejected_at
            .take_if(|_| patches.iter().any(|patch| matches!(patch, Patch::Status(_))));
        // A refused patch may be accepted once it is merged with the newer one.
        let joins_refused = in_flight.outcome_block.as_mut().is_some_and(Block::superseded);
        let queue = &mut in_flight.pending;
        let existing = queue
            .iter()
            .position(|pending| joins_refused || pending.author.is_none_or(|own| own == author));
        let place = existing.unwrap_or_else(|| {
            queue.push_back(Pending::default());
            queue.len() - 1
        });
        let pending = &mut queue[place];
        pending.author = Some(author);
        pending.status.drain(..pending.status.len().saturating_sub(EARLIER_CHANGES));
        pending.edits.drain(..pending.edits.len().saturating_sub(EARLIER_CHANGES));
        for patch in patches {
            pending.add(author, patch);
        }
        Some(pending)
    }

    /// Checks a condition that a handler sets itself.
    fn accept(&mut self, author: HandlerIndex, patch: &Patch) -> bool {
        let Patch::Status(StatusPatch::SetCondition(condition)) = patch else { return true };
        if let Err(why) = condition.check() {
            self.refuse_condition(author, &why);
            return false;
        }

        let edited = &mut self.memory.in_flight().edited_conditions;
        if !edited.contains(&condition.kind) {
            push_bounded(edited, condition.kind.clone());
        }
        true
    }

    pub(in crate::planner) fn refuse_condition(&mut self, author: HandlerIndex, why: &str) {
        self.warn_once("InvalidCondition", Some(author), format!("not written: {why}"));
    }

    /// The next write of an outcome, if one is needed and may be tried now.
    pub(in crate::planner) fn deliver(&mut self, object: &Object) -> Option<Write> {
        loop {
            let mut pending = self.memory.in_flight.as_mut()?.pending.pop_front()?;
            let Some((part, change)) = self.remainder(&mut pending, object) else {
                self.unblock(Part::Edit);
                self.forget_decided();
                continue;
            };
            self.slow_a_loop(&mut pending, object);
            let write = (!self.is_blocked(part)).then(|| {
                // A record must not call a handler finished while a crash could still lose its
                // condition.
                let awaits_condition = self
                    .memory
                    .in_flight()
                    .outdated
                    .iter()
                    .any(|it| !it.is_decided && it.part != Derived::Kstatus);
                let last = part == Part::Edit && !self.memory.has_outcome() && !awaits_condition;
                let record = if last { self.record_after(&pending, &change, object) } else { None };
                Write::new(part, change, record.unwrap_or_default(), object)
            });
            self.memory.in_flight().pending.push_front(pending);
            return write.map(|write| self.issue(write));
        }
    }

    /// Once no outcome is pending, the conditions that went with the last one are up to date.
    pub(super) fn forget_decided(&mut self) {
        let in_flight = self.memory.in_flight();
        if in_flight.pending.is_empty() {
            in_flight.outdated.retain(|outdated| !outdated.is_decided);
            in_flight.derived.clear();
        }
    }

    /// What is left to write of `pending`, which is out of the queue.
    fn remainder(&mut self, pending: &mut Pending, object: &Object) -> Option<(Part, Value)> {
        if let Some(unconfirmed) =
            pending.unconfirmed.take_if(|sent| sent.1.version() != object.version())
        {
            let (Write { change, .. }, before) = &*unconfirmed;
            if object.effect_of(change).is_none() {
                self.rebase(pending, change, before, &before.patched(change));
            }
        }
        let in_flight = self.memory.in_flight.as_ref().filter(|_| object.has_metadata())?;
        let derived = if in_flight.pending.is_empty() { &in_flight.derived[..] } else { &[] };
        let mut status = self.status_change(pending, derived, object, false);
        let mut edit = self.edit_change(pending, object);
        if !self.status_subresource {
            let edits_body = edit.iter().flat_map(patch::members).any(|(key, _)| key != "metadata");
            if status.is_some() || edits_body {
                status = self.status_change(pending, derived, object, true);
            }
            if let Some(status) = status.take() {
                edit.get_or_insert_default()["status"] = status;
            }
        }
        let status = status.map(|status| (Part::Status, patch::under("status", status)));
        status
            .into_iter()
            .chain(edit.map(|edit| (Part::Edit, edit)))
            .find(|(_, change)| !self.is_futile(change, object))
    }

    fn rebase(&mut self, pending: &Pending, change: &Value, before: &Object, after: &Object) {
        Rebase { rules: self.rules, pending, change, before, after }.apply(self.memory);
        if let Some(handler) = pending
            .author
            .filter(|_| pending.is_for_step)
            .map(|author| &self.rules.handlers[author])
            && self
                .memory
                .progress(handler)
                .is_some_and(|open| open.input == Some(self.rules.input(handler, after)))
        {
            self.memory.in_flight().after_steps = Some(Box::new(after.clone()));
        }
    }

    /// The record as it will be once `change` is applied, to be sent in the same patch.
    fn record_after(
        &self,
        pending: &Pending,
        change: &Value,
        object: &Object,
    ) -> Option<MetadataPatch> {
        if !self.memory.kept {
            return None;
        }
        let after = &object.patched(change);
        let rebase = Rebase { rules: self.rules, pending, change, before: object, after };
        let record = Record { entries: rebase.preview(self.memory), ..self.memory.record.clone() };
        self.record_to_write(&record, object)
    }

    fn slow_a_loop(&mut self, pending: &mut Pending, object: &Object) {
        let kind = pending.author.map(|author| &self.rules.handlers[author].kind);
        let repeats = matches!(
            kind,
            None | Some(
                HandlerKind::Update
                    | HandlerKind::Field
                    | HandlerKind::Reconcile
                    | HandlerKind::Event
            )
        );
        if !repeats || std::mem::replace(&mut pending.counted, true) {
            return;
        }
        self.memory.loops.count(pending.author.unwrap_or(NO_HANDLER));
        if let Some(delay) = self.slowdown(object.uid()) {
            self.memory.in_flight().outcome_block = Some(Block::pause(self.now, self.now + delay));
        }
    }

    fn is_futile(&mut self, change: &Value, object: &Object) -> bool {
        let (now, futile) = (self.now, &mut self.memory.in_flight().futile);
        futile.retain(|(_, until)| *until > now);
        let this = (!futile.is_empty()).then(|| futility(change, object));
        futile.iter().any(|(known, _)| Some(*known) == this)
    }

    pub(super) fn mark_futile(&mut self, change: &Value, object: &Object) {
        let futile = (futility(change, object), self.now + FUTILE_FOR);
        push_bounded(&mut self.memory.in_flight().futile, futile);
    }

    pub(super) fn landed(&mut self, write: &Write, before: &Object, after: &Object) {
        let Some(mut pending) = self.memory.in_flight().pending.pop_front() else { return };
        pending.unconfirmed = None;
        self.rebase(&pending, &write.change, before, after);
        if let Some(author) = pending
            .author
            .filter(|author| matches!(self.rules.handlers[*author].kind, HandlerKind::Event))
            && after.version() != before.version()
        {
            push_bounded(&mut self.memory.in_flight().authored, (after.version(), author));
        }
        if let Some(unstored) = after.effect_of(&write.change) {
            self.mark_futile(&unstored, after);
            self.report_pruned(pending.author, &write.change, after);
        }
        let in_flight = self.memory.in_flight();
        if write.part == Part::Status && !pending.edits.is_empty() {
            // The handler's own conditions are kept, in case that its edit raises the generation.
            pending.status.retain(|(_, patch)| matches!(patch, StatusPatch::SetCondition(_)));
            return in_flight.pending.push_front(pending);
        }
        if write.part == Part::Edit
            && self.status_subresource
            && after.generation() != before.generation()
        {
            // The handler's own edit raised the generation, so it counts as observed.
            pending.edits.clear();
            pending.status.retain(|(_, patch)| matches!(patch, StatusPatch::SetCondition(_)));
            let edited = pending.status.iter_mut().filter_map(|(_, patch)| match patch {
                StatusPatch::SetCondition(condition) => Some(&mut condition.generation),
                _ => None,
            });
            let derived = in_flight.outdated.iter_mut().map(|outdated| &mut outdated.generation);
            for generation in
                edited.chain(derived).filter(|generation| **generation == before.generation())
            {
                *generation = after.generation();
            }
            return in_flight.pending.push_front(pending);
        }
        self.forget_decided();
    }

    /// Names each field that the server did not store, once.
    fn report_pruned(&mut self, author: Option<HandlerIndex>, change: &Value, after: &Object) {
        const REASON: &str = "FieldsDropped";
        let pruned = patch::pruned(change, after.value(), self.rules.is_custom);
        let names = pruned.iter().take(20).map(ToString::to_string);
        let names: Vec<_> = names.filter(|name| self.memory.first_report(REASON, name)).collect();
        if !names.is_empty() {
            let message = format!(
                "the server dropped {}; add that to the schema, or leave it out",
                names.join(", ")
            );
            self.notify(Severity::Warning, REASON, author, message);
        }
    }
}
