//! Outcomes that are not yet written. Only the write is retried: the handler does not run again.

use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};

use super::{MetadataPatch, is_only_status, rebase::Rebase};
use crate::{
    backoff::fingerprint,
    object::Object,
    patch,
    plan::{
        HandlerIndex, Kind, Planner,
        memory::push_bounded,
        state::{Block, Condition, LoopDetector, Part, Pending, Write},
    },
    record::Record,
};

const FUTILE_FOR: Duration = Duration::from_secs(600);

impl Pending {
    fn append(&mut self, patch: Value) {
        let own_last = self.patches.last_mut().filter(|(author, _)| *author == self.author);
        match own_last.and_then(|(_, last)| Some((patch::compose(last, &patch)?, last))) {
            Some((both, last)) => *last = both,
            None => push_bounded(&mut self.patches, (self.author, patch)),
        }
    }

    pub(super) fn authors(&self) -> BTreeSet<HandlerIndex> {
        self.patches.iter().map(|(author, _)| *author).chain([self.author]).collect()
    }

    pub(super) fn drop_status(&mut self) {
        self.status_done = true;
        for patch in self.patches.iter_mut().filter_map(|(_, patch)| patch.as_object_mut()) {
            patch.remove("status");
        }
    }

    pub(super) fn drop_edit(&mut self) {
        for patch in self.patches.iter_mut().filter_map(|(_, patch)| patch.as_object_mut()) {
            patch.retain(|key, _| key == "status");
        }
    }
}

impl Planner<'_> {
    /// Queues changes that a daemon made while it runs.
    pub fn edited(&mut self, daemon: HandlerIndex, patches: Vec<Value>) {
        self.memory.loops = LoopDetector::default();
        self.enqueue(daemon, patches, None);
    }

    pub(in crate::plan) fn enqueue(
        &mut self,
        author: HandlerIndex,
        patches: Vec<Value>,
        condition: Option<Condition>,
    ) {
        if (patches.is_empty() && condition.is_none()) || self.memory.gone {
            return;
        }
        let in_flight = self.memory.in_flight();
        // A refused patch may be accepted once it is merged with the newer one.
        let joins_refused = in_flight.outcome_block.as_mut().is_some_and(Block::superseded);
        let queue = &mut in_flight.pending;
        let existing = queue.iter().position(|pending| joins_refused || pending.author == author);
        let place = existing.unwrap_or_else(|| {
            queue.push_back(Pending::default());
            queue.len() - 1
        });
        let pending = &mut queue[place];
        pending.author = author;
        pending.status_done = false;
        pending.condition = condition.or(pending.condition.take());
        for patch in patches {
            pending.append(patch);
        }
    }

    /// The next write of an outcome, if one is needed and may be tried now.
    pub(in crate::plan) fn deliver(&mut self, object: &Object) -> Option<Write> {
        loop {
            let mut pending = self.memory.in_flight.as_mut()?.pending.pop_front()?;
            let Some((part, change)) = self.remainder(&mut pending, object) else {
                self.unblock(Part::Edit);
                continue;
            };
            self.slow_a_loop(&mut pending, object);
            let write = (!self.is_blocked(part)).then(|| {
                let last = part == Part::Edit && !self.memory.has_outcome();
                let record = if last { self.record_after(&pending, &change, object) } else { None };
                Write::new(part, change, record.unwrap_or_default(), object)
            });
            self.memory.in_flight().pending.push_front(pending);
            return write.map(|write| self.issue(write));
        }
    }

    /// What is left to write of `pending`.
    fn remainder(&mut self, pending: &mut Pending, object: &Object) -> Option<(Part, Value)> {
        if let Some(unconfirmed) = pending.unconfirmed.take_if(|sent| sent.1.version() != object.version()) {
            let (Write { change, .. }, before) = &*unconfirmed;
            if object.effect_of(change).is_none() {
                let after = &before.patched(change);
                Rebase { rules: self.rules, pending, change, before, after }.apply(self.memory);
            }
        }
        let is_simple = pending.condition.is_none() && object.has_metadata();
        let mut change = match &pending.patches[..] {
            // The usual outcome needs no copy of the object.
            [(_, result)] if is_simple && is_only_status(result) => object.effect_of(result)?,
            _ => patch::between(object.value(), &self.wanted(pending, object))?,
        };
        if self.status_subresource
            && let Some(status) = change.as_object_mut().and_then(|change| change.remove("status"))
        {
            let status = patch::under("status", status);
            if !self.is_futile(&status) {
                return Some((Part::Status, status));
            }
        }
        let is_empty = change.as_object().is_some_and(|members| members.is_empty());
        (!is_empty && !self.is_futile(&change)).then_some((Part::Edit, change))
    }

    /// The object with the handler's patches applied, except to fields that handlers may not change.
    fn wanted(&self, pending: &Pending, object: &Object) -> Value {
        let mut wanted = object.value().clone();
        for (_, patch) in &pending.patches {
            patch::merge(&mut wanted, patch);
        }
        if !wanted.is_object() || !object.has_metadata() {
            return object.value().clone();
        }
        let edited = std::mem::replace(&mut wanted["metadata"], object.value()["metadata"].clone());
        let record = self.rules.operator.record();
        for key in ["labels", "annotations"] {
            let mut map = edited[key].as_object().cloned().unwrap_or_default();
            if key == "annotations" {
                map.remove(record);
                map.extend(object.annotation(record).map(|stored| (record.to_owned(), stored.into())));
            }
            if !map.is_empty() || wanted["metadata"].get(key).is_some() {
                wanted["metadata"][key] = map.into();
            }
        }
        patch::merge(&mut wanted["metadata"], &json!({"ownerReferences": edited["ownerReferences"]}));
        if let Some(condition) = pending.condition.as_ref().filter(|_| !pending.status_done) {
            condition.set_in(&mut wanted, object, self.now);
            // Without a status subresource, this write itself raises the generation.
            let body = || patch::members(&wanted).filter(|(key, _)| *key != "metadata");
            let raises = || body().any(|(key, value)| *value != object.value()[key]);
            if !self.status_subresource && condition.generation == object.generation() && raises() {
                let mut next = condition.clone();
                next.generation = next.generation.map(|generation| generation.saturating_add(1));
                next.set_in(&mut wanted, object, self.now);
            }
        }
        wanted
    }

    /// The record as it will be once `change` is applied, to be sent in the same patch.
    fn record_after(&self, pending: &Pending, change: &Value, object: &Object) -> Option<MetadataPatch> {
        if !self.memory.kept {
            return None;
        }
        let after = &object.patched(change);
        let rebase = Rebase { rules: self.rules, pending, change, before: object, after };
        let record = Record { entries: rebase.preview(self.memory), ..self.memory.record.clone() };
        self.record_to_write(&record, object)
    }

    fn slow_a_loop(&mut self, pending: &mut Pending, object: &Object) {
        let kind = &self.rules.handlers[pending.author].kind;
        let repeats = matches!(kind, Kind::Update | Kind::Field | Kind::Reconcile | Kind::Event);
        if !repeats || std::mem::replace(&mut pending.counted, true) {
            return;
        }
        self.memory.loops.count(pending.author);
        if let Some(delay) = self.slowdown(object.uid()) {
            self.memory.in_flight().outcome_block = Some(Block::pause(self.now, self.now + delay));
        }
    }

    fn is_futile(&mut self, change: &Value) -> bool {
        let (now, futile) = (self.now, &mut self.memory.in_flight().futile);
        futile.retain(|(_, until)| *until > now);
        !futile.is_empty() && futile.iter().any(|(known, _)| *known == fingerprint(change))
    }

    pub(super) fn landed(&mut self, write: &Write, before: &Object, after: &Object) {
        let Some(mut pending) = self.memory.in_flight().pending.pop_front() else { return };
        let author = pending.author;
        pending.unconfirmed = None;
        let change = &write.change;
        Rebase { rules: self.rules, pending: &pending, change, before, after }.apply(self.memory);
        if matches!(self.rules.handlers[author].kind, Kind::Event) && after.version() != before.version() {
            push_bounded(&mut self.memory.in_flight().authored, (after.version(), author));
        }
        if let Some(unstored) = after.effect_of(&write.change) {
            let futile = (fingerprint(&unstored), self.now + FUTILE_FOR);
            push_bounded(&mut self.memory.in_flight().futile, futile);
            let pruned = patch::pruned(change, after.value());
            if !pruned.is_empty() {
                let fields = pruned.iter().take(20).map(ToString::to_string).collect::<Vec<_>>().join(", ");
                let message = format!("the server dropped {fields}; add that to the schema, or leave it out");
                self.warn_once("FieldsDropped", Some(author), message);
            }
        }
        if write.part == Part::Status {
            pending.drop_status();
            if pending.patches.iter().any(|(_, patch)| *patch != json!({})) {
                self.memory.in_flight().pending.push_front(pending);
            }
        } else if let Some(condition) = pending.condition.as_mut().filter(|_| self.status_subresource)
            && condition.generation == before.generation()
            && after.generation() != before.generation()
        {
            // The handler's own edit raised the generation, so it counts as observed.
            condition.generation = after.generation();
            pending.patches = Vec::new();
            pending.status_done = false;
            self.memory.in_flight().pending.push_front(pending);
        }
    }
}
