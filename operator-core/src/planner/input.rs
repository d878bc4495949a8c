//! What one handler sees of an object.
//!
//! A handler's *input* is the part of the object that it follows: its `field`, or else all that
//! users write. The input's digest, when the handler last handled it, is the handler's *baseline*.
//! The handler has a change to handle when the two differ.

use std::sync::Arc;

use serde_json::Value;

use super::{Cause, Expect, Handler, HandlerKind, Previous, Rules, Run};
use crate::{
    backoff::fingerprint,
    json::{
        digest::{Digest, DigestKey, Digester},
        patch,
    },
    object::{Object, user_content::to_value},
    stored::{
        diff::{Change, Snapshot},
        record::Entry,
    },
    syntax::path::FieldPath,
};

/// Answers the questions about an object that need the user's types. An error says what is wrong.
pub trait Matcher {
    /// Whether the object decodes as the handler's type.
    fn decodes(&mut self, handler: &Handler) -> Result<(), String>;
    /// What the handler's `when` says.
    fn accepts(&mut self, handler: &Handler) -> Result<bool, String>;
    /// Why the handler would get the object with no status, although the status has data.
    fn lost_status(&mut self, _handler: &Handler) -> Option<LostStatus> {
        None
    }
}

/// Why an object decodes only without its status.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LostStatus {
    /// The status lacks a field that its type requires.
    Incomplete,
    /// A field that the type requires does not decode.
    Undecodable,
}

/// The result of applying a handler's filter to an object.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum FilterResult {
    /// One of its selectors does not match, so the handler ignores it.
    NotSelected,
    /// They match, but a field's value or `when` does not.
    NotMatched,
    Matches,
    /// `when` could not be evaluated, for this reason.
    Unknown(String),
}

/// The fields that are the handler's input; none if that is the whole object.
fn followed(handler: &Handler) -> &[FieldPath] {
    if handler.kind.follows_field() { &handler.filter.fields } else { &[] }
}

impl Rules {
    pub(super) fn digester<'a>(&'a self, object: &'a Object) -> Digester<'a> {
        self.key.salted(object.uid())
    }

    /// The digest of the handler's input in `object`.
    pub(super) fn input(&self, handler: &Handler, object: &Object) -> Digest {
        if !followed(handler).is_empty() {
            return self.input_under(&self.key, handler, object);
        }
        // Most handlers follow the whole object, so the object caches that digest.
        let with_status = matches!(handler.kind, HandlerKind::Reconcile);
        let identity = fingerprint((self.operator.as_str(), self.key.name()));
        let (made_for, cached) = *object.digests[usize::from(with_status)]
            .get_or_init(|| (identity, self.input_under(&self.key, handler, object)));
        if made_for == identity { cached } else { self.input_under(&self.key, handler, object) }
    }

    /// The same digest, made with `key`.
    pub(super) fn input_under(
        &self,
        key: &DigestKey,
        handler: &Handler,
        object: &Object,
    ) -> Digest {
        let digester = key.salted(object.uid());
        match followed(handler) {
            [] => {
                let with_status = matches!(handler.kind, HandlerKind::Reconcile);
                object.digest(digester, &self.operator, with_status)
            }
            [field] => digester.of(object.field(field, &self.operator).as_deref()),
            fields => {
                let values: Vec<_> =
                    fields.iter().map(|field| object.field(field, &self.operator)).collect();
                if values.iter().all(Option::is_none) {
                    return digester.of(None);
                }
                digester.of(Some(&serde_json::json!(values)))
            }
        }
    }

    /// What the record keeps of `object` for the handler's `Diff` or `Old`, if it takes either.
    pub(super) fn snapshot(&self, handler: &Handler, object: &Object) -> Option<Arc<Snapshot>> {
        if handler.previous == Previous::Nothing || !handler.kind.needs_intent() {
            return None;
        }
        let whole = handler.filter.fields.is_empty() || handler.previous == Previous::Object;
        let content =
            if whole { object.user_content_for(&self.operator) } else { Default::default() };
        let mut state = to_value(content);
        for field in &handler.filter.fields {
            if let Some(value) = object.field(field, &self.operator)
                && field.get(&state).is_none_or(|present| *present != *value)
            {
                patch::merge(&mut state, &field.nest(value.into_owned()));
            }
        }
        Some(Arc::new(Snapshot::take(&state, &self.secrecy, self.digester(object))))
    }

    /// Records `object` as the state that the handler last handled.
    pub(super) fn set_baseline(&self, handler: &Handler, entry: &mut Entry, object: &Object) {
        entry.digest = Some(self.input(handler, object));
        entry.old = self.snapshot(handler, object);
    }

    pub(super) fn filter_result(
        &self,
        handler: &Handler,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> FilterResult {
        let filter = &handler.filter;
        if !filter.selects(object) {
            return FilterResult::NotSelected;
        }
        if let HandlerKind::Timer(timer) = &handler.kind
            && timer.lacks_schedule(object, &self.operator)
        {
            return FilterResult::NotMatched;
        }
        // For an update handler, `wants_change` tests the field's value once there is a change.
        let implied = if handler.kind.follows_field() { None } else { Some(&Expect::Present) };
        if !handler.kind.needs_intent()
            && !self.field_is(handler, filter.new.as_ref().or(implied), object)
        {
            return FilterResult::NotMatched;
        }
        match if filter.when { matcher.accepts(handler) } else { Ok(true) } {
            Ok(true) => FilterResult::Matches,
            Ok(false) => FilterResult::NotMatched,
            Err(why) => FilterResult::Unknown(why),
        }
    }

    /// Whether the filter matches; for handlers that are run outside the plan.
    pub fn matches(
        &self,
        handler: &Handler,
        object: &Object,
        matcher: &mut dyn Matcher,
    ) -> Result<bool, String> {
        match self.filter_result(handler, object, matcher) {
            FilterResult::Matches => matcher.decodes(handler).map(|()| true),
            FilterResult::NotSelected | FilterResult::NotMatched => Ok(false),
            FilterResult::Unknown(why) => Err(why),
        }
    }

    fn field_is(&self, handler: &Handler, expect: Option<&Expect>, object: &Object) -> bool {
        let fields = &handler.filter.fields;
        let Some(expect) = expect else { return true };
        fields.is_empty()
            || fields
                .iter()
                .any(|field| expect.holds(object.field(field, &self.operator).as_deref()))
    }

    /// Whether the change from `baseline` to `object` passes the `old` and `new` filters.
    pub(super) fn wants_change(
        &self,
        handler: &Handler,
        baseline: Digest,
        object: &Object,
    ) -> bool {
        fn was_met(expect: &Expect, was: &dyn Fn(Option<&Value>) -> bool) -> bool {
            match expect {
                Expect::Present => !was(None),
                Expect::Absent => was(None),
                Expect::Equal(value) => was(Some(value)),
                Expect::AnyOf(all) => all.iter().any(|expect| was_met(expect, was)),
            }
        }
        let was = |value: Option<&Value>| self.digester(object).of(value) == baseline;
        handler.filter.old.as_ref().is_none_or(|old| was_met(old, &was))
            && self.field_is(handler, handler.filter.new.as_ref(), object)
    }

    /// What `Diff` reports for a run on `object`.
    pub fn changes(&self, run: &Run, object: &Object) -> Vec<Change> {
        match followed(&self.handlers[run.handler]) {
            [] => self.changes_in(None, run, object),
            fields => {
                fields.iter().flat_map(|field| self.changes_in(Some(field), run, object)).collect()
            }
        }
    }

    fn changes_in(&self, field: Option<&FieldPath>, run: &Run, object: &Object) -> Vec<Change> {
        let now = match field {
            Some(field) => object.field(field, &self.operator).map(|value| value.into_owned()),
            None => Some(to_value(object.user_content_for(&self.operator))),
        };
        let root = FieldPath::default();
        let path = field.unwrap_or(&root);
        let since =
            |old: &Snapshot| old.changes(path, now.as_ref(), &self.secrecy, self.digester(object));
        match (&run.old, run.cause, run.baseline) {
            (Some(old), ..) => since(old),
            (None, Cause::Create, _) | (None, Cause::Field, None) => {
                since(&Snapshot::plain(to_value(Default::default())))
            }
            (None, Cause::Update | Cause::Field, Some(baseline)) if baseline != run.input => {
                vec![Change::unavailable(path, now.as_ref(), &self.secrecy)]
            }
            _ => Vec::new(),
        }
    }
}
