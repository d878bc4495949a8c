//! The writes of the status: a queued delivery, a shelved one, or the SDK's conditions alone.

use serde_json::{Value, json};

use crate::{
    brake::Brake,
    json::{
        leaves::{for_each_leaf, value_at},
        patch,
    },
    planner::{
        HandlerIndex, Planner, Write,
        conditions::Derivation,
        memory::{Lane, Shelved, StatusDelivery, Unstored},
        write::{Derived, SentStatus},
    },
    status::{self, CONDITIONS, OBSERVED_GENERATION, StatusPatch, Target},
};

impl<'p> Planner<'p> {
    pub(super) fn stored_status(&self) -> &'p Value {
        self.object.part("status").unwrap_or(&Value::Null)
    }

    /// What the patches of `author` are applied to.
    pub(super) fn target(&self, author: Option<HandlerIndex>) -> Target<'_> {
        let name = author.map(|author| &self.rules.handlers[author].name);
        Target {
            owned: name.and_then(|name| self.object.fields_of_results(&self.rules.operator, name)),
            kept: self.memory.handlers.record().kept.as_deref(),
            ..self.target_of_merges()
        }
    }

    /// What patches that omit nothing are applied to.
    pub(super) fn target_of_merges(&self) -> Target<'p> {
        Target {
            stored: self.object.part("status"),
            schema: self.rules.status_schema.as_ref(),
            owned: None,
            kept: None,
            generation: self.object.generation(),
            has_kstatus: self.rules.kstatus,
            raises_generation: false,
            now: self.skew.to_wall(self.now),
        }
    }

    /// The merge patch for the status that a handler's `patches` amount to; `None` if they change
    /// nothing.
    pub(super) fn status_change(
        &self,
        author: Option<HandlerIndex>,
        patches: &[StatusPatch],
    ) -> Option<Value> {
        let target = self.target(author);
        let mut change = status::effect_of(patches, &target)?;
        if !self.status_subresource {
            change = status::effect_of(patches, &Target { raises_generation: true, ..target })?;
        }
        // With kstatus, that field is the SDK's.
        if self.rules.kstatus
            && let Some(members) = change.as_object_mut()
        {
            members.remove(OBSERVED_GENERATION);
            if members.is_empty() {
                return None;
            }
        }
        Some(change)
    }

    /// The change of the first queued delivery that is worth a write. Deliveries before that one
    /// are dropped or shelved.
    pub(super) fn next_queued_status(&mut self) -> Option<Value> {
        loop {
            let delivery = self.memory.outbox.statuses().front()?;
            let Some(change) = self.status_change(Some(delivery.author), &delivery.patches) else {
                self.finish_queued_status();
                continue;
            };
            if let Some(shelved) = self.shelved_alike(delivery, &change) {
                let (cause, brake) = (shelved.cause.clone(), shelved.brake);
                self.shelve_queued_status(change, cause, brake);
            } else if self.memory.redos.is_empty() {
                return Some(change);
            } else if let Some(brake) = self.memory.redos.engaged(self.key_of(&change), self.now) {
                self.shelve_queued_status(change, Unstored::Undone, brake);
            } else if self.is_stored_in_another_form(&change) {
                let stored = self.stored_status();
                self.note_unchanged_field(delivery.author, &change, stored, stored);
                self.finish_queued_status();
            } else {
                return Some(change);
            }
        }
    }

    /// Say the CRD has a default for a field that the handler removes in each run.
    fn is_stored_in_another_form(&self, change: &Value) -> bool {
        let key = self.altered_key_of(change, self.stored_status());
        self.memory.redos.engaged(key, self.now).is_some()
    }

    /// What the author has on the shelf, if `change` would get the same answer. A timer that returns
    /// a field which the CRD lacks must not cost a write at each tick.
    fn shelved_alike(&self, delivery: &StatusDelivery, change: &Value) -> Option<&Shelved> {
        let key = &self.rules.handlers[delivery.author].key;
        let shelved = self.memory.outbox.shelved(key, delivery.is_owned)?;
        let mut is_alike = true;
        for_each_leaf(change, |path, value| {
            is_alike &= match (value_at(&shelved.status, path), &shelved.cause) {
                (None, _) => path == [CONDITIONS] && !shelved.conditions.is_empty(),
                (Some(earlier), _) if patch::same(earlier, value) => true,
                // A field that the CRD lacks is pruned whatever its value.
                (Some(_), Unstored::Pruned(_)) => value_at(self.stored_status(), path).is_none(),
                (Some(_), _) => false,
            };
        });
        if is_alike { Some(shelved) } else { None }
    }

    /// Takes the first delivery out of the queue. A result takes the place of its author's earlier
    /// result on the shelf too.
    fn take_queued_status(&mut self) -> Option<StatusDelivery> {
        let target = self.target_of_merges();
        let delivery = self.memory.outbox.pop_status(&target)?;
        // Another result may have stored the same values while this delivery waited.
        self.keep_repeated_fields(&delivery);
        if delivery.is_owned {
            self.memory.outbox.take_shelved(&self.rules.handlers[delivery.author].key, true);
        }
        Some(delivery)
    }

    /// The first queued delivery is stored.
    pub(super) fn finish_queued_status(&mut self) {
        self.take_queued_status();
    }

    /// Moves the first queued delivery to the shelf. `unstored` is what is left to write of it.
    pub(super) fn shelve_queued_status(
        &mut self,
        mut unstored: Value,
        cause: Unstored,
        brake: Brake,
    ) {
        let Some(mut delivery) = self.take_queued_status() else { return };
        // The list in `unstored` is a copy that has other writers' conditions, and would go stale.
        let has_conditions =
            unstored.as_object_mut().and_then(|members| members.remove(CONDITIONS)).is_some();
        delivery.patches.retain(|patch| has_conditions && patch.is_for_conditions());
        let handler = &self.rules.handlers[delivery.author];
        if !delivery.is_owned {
            self.note_lost_edit(delivery.author, format!("the status is not stored: {cause}"));
        }
        self.memory.outbox.shelve(Shelved {
            key: handler.key.clone(),
            author: Some(delivery.author),
            is_owned: delivery.is_owned,
            status: unstored,
            conditions: delivery.patches,
            secret_members: delivery.secret_members,
            cause,
            brake,
        });
        if handler.kind.is_recorded() {
            self.wake_followers_of_status(delivery.author);
        }
    }

    /// Whether the server may well not store a status as it is sent. A write must then not claim
    /// that a handler has succeeded, so the conditions and the record follow in writes of their own.
    fn must_go_one_by_one(&self) -> bool {
        let outbox = &self.memory.outbox;
        outbox.is_one_by_one() || !outbox.shelf().is_empty() || self.memory.redos.has_altered()
    }

    /// The write of the first queued delivery, whose own patch is `change`. `None` if the SDK's
    /// conditions undo all of it.
    pub(super) fn queued_status_write(
        &self,
        change: Value,
        derivation: Derivation,
    ) -> Option<Write> {
        let delivery = self.memory.outbox.statuses().front()?;
        let can_combine = !self.must_go_one_by_one() && self.is_last_to_change_status(&change);
        let mut write = Write { to_status: self.status_subresource, ..Write::default() };
        if delivery.is_owned {
            write.owner = Some(self.rules.handlers[delivery.author].name.clone());
        }
        // Even conditions that are up to date must go along, if this write would disturb them.
        let concerns_conditions =
            derivation.is_news || !self.status_subresource || change.get(CONDITIONS).is_some();
        let mut whole = change.clone();
        if can_combine
            && concerns_conditions
            && !derivation.wanted.patches.is_empty()
            && !self.are_conditions_braked(&derivation.wanted)
        {
            whole = self.with_conditions(&change, &derivation.wanted)?;
            if whole != change {
                write.conditions = Some(derivation.wanted);
            }
        }
        write.change = patch::under("status", whole);
        write.status =
            Some(SentStatus { author: Some(delivery.author), shelved_under: None, change });
        let metadata =
            if can_combine { self.add_rest_without_subresource(&mut write) } else { Value::Null };
        write.is_strict = write.conditions.is_some() || write.seq.is_some();
        Some(self.seal(write, metadata))
    }

    /// Whether the later deliveries in the queue would change nothing after `change`.
    fn is_last_to_change_status(&self, change: &Value) -> bool {
        let queue = self.memory.outbox.statuses();
        if queue.len() == 1 {
            return true;
        }
        let mut status = self.stored_status().clone();
        patch::merge(&mut status, change);
        queue.iter().skip(1).all(|later| {
            let target = Target { stored: Some(&status), ..self.target(Some(later.author)) };
            status::effect_of(&later.patches, &target).is_none()
        })
    }

    /// The merge patch for the status that applies `change`, and then the SDK's conditions.
    fn with_conditions(&self, change: &Value, wanted: &Derived) -> Option<Value> {
        let target = Target { raises_generation: !self.status_subresource, ..self.target(None) };
        let mut status = self.stored_status().clone();
        patch::merge(&mut status, change);
        for patch in &wanted.patches {
            patch.apply(&mut status, &target);
        }
        patch::between(self.stored_status(), &status)
    }

    pub(super) fn conditions_write(&self, wanted: Derived) -> Option<Write> {
        let mut write = Write {
            to_status: self.status_subresource,
            change: patch::under("status", self.with_conditions(&json!({}), &wanted)?),
            conditions: Some(wanted),
            ..Write::default()
        };
        let can_combine = !self.memory.outbox.is_one_by_one();
        let metadata =
            if can_combine { self.add_rest_without_subresource(&mut write) } else { Value::Null };
        Some(self.seal(write, metadata))
    }

    /// Without a status subresource, a write of the status can have the edits and the record too.
    /// Returns the patch for our own `metadata`.
    fn add_rest_without_subresource(&self, write: &mut Write) -> Value {
        let outbox = &self.memory.outbox;
        let has_failed =
            [Lane::Edit, Lane::Record].iter().any(|lane| outbox.retry(*lane).is_some());
        if self.status_subresource || has_failed {
            return Value::Null;
        }
        if let Some(first) = self.sendable_edits().into_iter().next() {
            self.add_edits(write, vec![first]);
        }
        self.add_record_if_last(write)
    }

    /// The next try of something on the shelf, if one is due.
    pub(super) fn shelved_status_write(&mut self) -> Option<Write> {
        if self.memory.outbox.shelf().is_empty() {
            return None;
        }
        self.keep_shelved_fields();
        let target = self.target_of_merges();
        self.memory.outbox.tidy_shelf(|patches| status::effect_of(patches, &target).is_none());
        let mut shelf = self.memory.outbox.shelf().iter();
        let shelved = shelf.find(|shelved| shelved.brake.until(self.now).is_none())?;
        let change = status::effect_of(&shelved.patches(), &target)?;
        let mut write = Write {
            to_status: self.status_subresource,
            change: patch::under("status", change.clone()),
            status: Some(SentStatus {
                author: shelved.author,
                shelved_under: Some(shelved.key.clone()),
                change,
            }),
            ..Write::default()
        };
        if shelved.is_owned {
            write.owner = shelved.author.map(|author| self.rules.handlers[author].name.clone());
        }
        Some(self.seal(write, Value::Null))
    }
}
