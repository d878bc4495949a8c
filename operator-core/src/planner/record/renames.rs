//! Finds a handler's entry when a release has renamed the handler or changed its `field`.
//!
//! An entry's key has the handler's name and field in it, so after such a release the handler has
//! no entry, and the record has an entry with no handler. That entry has *vanished*.

use crate::{
    planner::{Handler, HandlerKind, Planner},
    stored::record::{self, Entry, Progress, Record},
};

/// The update or field handler that has this key, as far as the key tells.
pub(super) fn handler_in(key: &str) -> Option<Handler> {
    let kind = [HandlerKind::Update, HandlerKind::Field]
        .into_iter()
        .find(|kind| kind.word() == record::cause_in(key))?;
    let (name, _) = key.split_once('/')?;
    let (_, fields) = record::split_field(key);
    let fields = fields.into_iter().flat_map(|fields| fields.split(", "));
    let fields: Vec<_> = fields.map(str::parse).collect::<Result<_, _>>().ok()?;
    Some(Handler::new(name, kind, fields))
}

/// A copy of the entry under `old_key`, for another key. An unfinished change remembers the old
/// key, so that its idempotency key stays the same.
fn moved(entry: &Entry, old_key: &str) -> Entry {
    let mut entry = entry.clone();
    if let Some(open) = &mut entry.open {
        open.key.get_or_insert_with(|| old_key.into());
    }
    entry
}

impl Planner<'_> {
    /// A handler that runs once is the same handler when it gains, loses or changes its `field`.
    pub(super) fn follow_changed_fields(&self, record: &mut Record) {
        let mut followed = Vec::new();
        for handler in &self.rules.handlers {
            let runs_once = matches!(
                handler.kind,
                HandlerKind::Create | HandlerKind::Delete { .. } | HandlerKind::Finally(_)
            );
            if runs_once
                && let Some((key, entry)) = self.rules.predecessor(handler, &record.entries)
            {
                // After a rollback, the earlier release looks for a finished create under its key.
                if !entry.done {
                    followed.push(key.to_owned());
                }
                *record.entries.entry(&handler.key) = moved(entry, key);
            }
        }
        record.entries.retain(|key, _| followed.iter().all(|followed| followed != key));
    }

    /// For an update or field handler that has no entry: the same function with its earlier `field`,
    /// and its entry.
    pub(super) fn with_earlier_field(&self, handler: &Handler) -> Option<(Handler, &Entry)> {
        if !handler.kind.needs_intent() {
            return None;
        }
        let (key, entry) =
            self.rules.predecessor(handler, &self.memory.handlers.record().entries)?;
        Some((handler_in(key)?, entry))
    }

    /// The update and field handlers whose entries have vanished, each with its entry.
    pub(super) fn vanished_handlers(&self) -> impl Iterator<Item = (Handler, &Entry)> {
        let entries = self.memory.handlers.record().entries.iter();
        let vanished = entries.filter(|(key, _)| self.rules.by_key(key).is_none());
        vanished.filter_map(|(key, entry)| Some((handler_in(key)?, entry)))
    }

    /// The spec is edited while the operator is down, and the next release renames the update
    /// handler. A handler with no entry would take the edited spec as its baseline, and the edit
    /// would be lost. So it inherits the change that a vanished handler had yet to handle.
    pub(crate) fn inherit_change(&mut self, handler: &Handler) {
        if self.memory.handlers.has(handler) {
            return;
        }
        let Some((before, entry)) = self.likeliest_predecessor(handler) else { return };
        let was = self.rules.input(&before, self.object);
        if entry.open.is_none() && entry.digest == Some(was) {
            return;
        }
        // Attempts on the same input go on, with their steps and their idempotency key. But under
        // another name this may be another function, to which those steps mean nothing.
        let is_same_function = before.name == handler.name;
        let open = match moved(entry, &before.key).open {
            Some(open) if is_same_function && open.input == Some(was) => {
                Progress { input: Some(self.rules.input(handler, self.object)), ..*open }
            }
            _ => Progress::default(),
        };
        let has_same_input = before.filter.fields == handler.filter.fields;
        let old = if has_same_input { entry.old.clone() } else { None };
        *self.memory.handlers.entry(handler) =
            Entry { digest: entry.digest, old, open: Some(open.into()), ..Entry::default() };
        // An entry under another name stays, since a peer or a rollback may still have that handler.
        if is_same_function {
            self.memory.handlers.record_mut().entries.remove(&before.key);
        }
    }

    /// The vanished handler that `handler` most likely was.
    fn likeliest_predecessor(&self, handler: &Handler) -> Option<(Handler, &Entry)> {
        let with_same_input = self
            .vanished_handlers()
            .find(|(before, _)| before.filter.fields == handler.filter.fields);
        // A field handler with no entry runs anyway, unless its field has been removed.
        if matches!(handler.kind, HandlerKind::Field) {
            return with_same_input;
        }
        self.with_earlier_field(handler).or(with_same_input).or_else(|| {
            // Both the name and the field may have changed, so any unhandled change counts. The
            // entry of a function that is still there has only lost its field, and does not count.
            self.vanished_handlers().find(|(before, entry)| {
                let has_change = entry.open.is_some()
                    || entry.digest != Some(self.rules.input(before, self.object));
                has_change && !self.rules.has_with_any_field(&before.key)
            })
        })
    }

    /// A release renames the handler `a` to `b`, and handles an edit. Then the edit and the release
    /// are both rolled back. The baseline of `a` fits again, so `a` would not run. To prevent that,
    /// the change of `a` is opened now, as if `a` were there.
    pub(crate) fn open_changes_of_vanished_handlers(&mut self) {
        let mut changed = Vec::new();
        for (handler, entry) in self.vanished_handlers() {
            if entry.open.is_none() && entry.digest != Some(self.rules.input(&handler, self.object))
            {
                changed.push(handler);
            }
        }
        for handler in changed {
            self.memory.handlers.open(&handler);
        }
    }

    pub(super) fn is_retired(&self, key: &str) -> bool {
        self.rules.retired.iter().any(|retired| record::names(retired, key))
    }

    /// Each new handler has had its chance to inherit, so the entries of retired handlers can go.
    pub(crate) fn drop_retired_entries(&mut self) {
        if self.rules.retired.is_empty() {
            return;
        }
        let entries = self.memory.handlers.record().entries.iter();
        let retired =
            entries.filter(|(key, _)| self.is_retired(key) && self.rules.by_key(key).is_none());
        let retired: Vec<_> = retired.map(|(key, _)| key.to_owned()).collect();
        for key in retired {
            self.memory.handlers.record_mut().entries.remove(&key);
        }
        let timers = self.memory.handlers.record().ticks.clone();
        for key in timers.iter().flat_map(|ticks| ticks.keys()) {
            if self.is_retired(key) && self.rules.by_key(key).is_none() {
                self.memory.handlers.record_mut().set_ticks(key, None);
            }
        }
    }

    /// The key of a create handler that the record names and the operator no longer has.
    pub(crate) fn vanished_create(&self) -> Option<&str> {
        let mut keys = self.memory.handlers.record().entries.iter().map(|(key, _)| key);
        keys.find(|key| {
            record::cause_in(key) == HandlerKind::Create.word()
                && !self.rules.has_with_any_field(key)
        })
    }
}
