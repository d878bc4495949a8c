//! The handlers of one resource, as data.

use std::{ops::Index, sync::Arc, time::Duration};

use serde_json::Value;

use super::Timer;
use crate::{
    json::{digest::DigestKey, patch},
    name::OperatorName,
    object::{Object, kopf::KopfKeys},
    redact::Secrecy,
    stored::record::{Entries, Entry, Selectors, split_field},
    syntax::{field_selector::FieldSelector, path::FieldPath, schedule::Rate, selector::Selector},
};

/// What makes a handler run.
#[derive(Clone, Debug)]
pub enum HandlerKind {
    /// The `finally` of the handler with this key.
    Finally(Arc<str>),
    /// Deletion.
    Delete {
        /// It adds no finalizer.
        optional: bool,
        /// It also runs when the object stops matching.
        unmatched: bool,
    },
    /// Deletion of an object that has children which no owner reference covers.
    Sweep,
    /// The first match.
    Create,
    /// The start of the process.
    Resume,
    /// A change.
    Update,
    /// A change of a field, or its being there at first sight.
    Field,
    /// The start, a change, a related change or a requeue.
    Reconcile,
    /// A match, for as long as it lasts.
    Daemon {
        /// The wait before it starts.
        initial_delay: Duration,
    },
    /// The clock.
    Timer(Timer),
    /// A watch event. The caller runs these; the planner only writes their outcome.
    Event,
    /// The start of the process, before any object. It is retried, and the planner never sees it.
    Startup,
    /// This replica's beginning to handle objects. It is restarted, and the planner never sees it.
    Source,
    /// A single attempt outside the planner, such as a webhook call. Holds its
    /// [`word`](Self::word).
    Unplanned(&'static str),
}

impl HandlerKind {
    /// The cause in a handler's key. Records store keys, so these words never change.
    pub fn word(&self) -> &'static str {
        match self {
            Self::Finally(_) => "finally",
            Self::Delete { .. } => "delete",
            Self::Sweep => "sweep",
            Self::Create => "create",
            Self::Resume => "resume",
            Self::Update => "update",
            Self::Field => "field",
            Self::Reconcile => "reconcile",
            Self::Daemon { .. } => "daemon",
            Self::Timer(_) => "timer",
            Self::Event => "event",
            Self::Startup => "startup",
            Self::Source => "source",
            Self::Unplanned(word) => word,
        }
    }

    /// Handlers that are due together start in the order of this number.
    fn phase(&self) -> u8 {
        match self {
            Self::Finally(_) => 0,
            Self::Delete { .. } => 1,
            Self::Sweep => 2,
            Self::Create => 3,
            Self::Resume => 4,
            Self::Update | Self::Field => 5,
            Self::Reconcile => 6,
            Self::Daemon { .. } => 7,
            Self::Timer(_) => 8,
            Self::Event | Self::Startup | Self::Source | Self::Unplanned(_) => 9,
        }
    }

    /// Whether the handler's state is kept on the object.
    pub fn is_recorded(&self) -> bool {
        self.needs_intent()
            || matches!(self, Self::Finally(_) | Self::Delete { .. } | Self::Sweep | Self::Create)
    }

    /// Whether the handler compares with a baseline, and so records each change before it runs.
    pub fn needs_intent(&self) -> bool {
        matches!(self, Self::Update | Self::Field)
    }

    /// Whether the object has not reached its spec while the handler has work.
    pub(super) fn converges(&self) -> bool {
        self.follows_field() || matches!(self, Self::Create | Self::Resume)
    }

    /// Whether an edit or a deletion can end the handler's change before the handler has finished.
    pub(super) fn can_be_overtaken(&self) -> bool {
        matches!(self, Self::Create | Self::Update | Self::Field)
    }

    /// Whether a write by another handler can make the handler run again, and so close a loop.
    pub(super) fn can_loop(&self) -> bool {
        self.follows_field() || matches!(self, Self::Event)
    }

    /// Whether `field` names the handler's input, rather than something that must be there.
    pub fn follows_field(&self) -> bool {
        self.needs_intent() || matches!(self, Self::Reconcile)
    }
}

/// What a field must hold.
#[derive(Clone, Debug, PartialEq)]
pub enum Expect {
    /// Anything.
    Present,
    /// Nothing.
    Absent,
    /// This.
    Equal(Value),
    /// Any of these.
    AnyOf(Vec<Expect>),
}

impl Expect {
    /// Whether `value` is as expected.
    pub fn holds(&self, value: Option<&Value>) -> bool {
        match self {
            Self::Present => value.is_some(),
            Self::Absent => value.is_none(),
            Self::Equal(expected) => value.is_some_and(|value| patch::same(value, expected)),
            Self::AnyOf(all) => all.iter().any(|expect| expect.holds(value)),
        }
    }
}

/// Which objects and changes a handler is for.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// Required labels.
    pub labels: Selector,
    /// Required annotations.
    pub annotations: Selector,
    /// The option `fields`.
    pub field_selector: FieldSelector,
    /// The fields that `old` and `new` are about. Any one of them will do.
    pub fields: Vec<FieldPath>,
    /// What the field held at the baseline.
    pub old: Option<Expect>,
    /// What the field holds now: the options `new` and `value`.
    pub new: Option<Expect>,
    /// Whether there is a `when` function for the matcher to call.
    pub when: bool,
}

impl Filter {
    /// Whether its three selectors match.
    pub fn selects(&self, object: &Object) -> bool {
        self.labels.matches(|key| object.label(key))
            && self.annotations.matches(|key| object.annotation(key))
            && self.field_selector.matches(|key| object.part(key))
    }

    /// Whether it has no selector.
    pub fn selects_all(&self) -> bool {
        self.labels.is_empty() && self.annotations.is_empty() && self.field_selector.is_empty()
    }
}

/// What an error that says nothing about retrying leads to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Errors {
    /// Another attempt, after a back-off.
    #[default]
    Retry,
    /// The handler is parked.
    Permanent,
    /// The handler counts as finished.
    Ignore,
}

/// How often and how long a handler may try.
#[derive(Clone, Debug, Default)]
pub struct Retry {
    /// Attempts after the first; `None` for no limit.
    pub retries: Option<u32>,
    /// The first wait.
    pub backoff: Option<Duration>,
    /// The limit for one attempt.
    pub timeout: Option<Duration>,
    /// The limit for all attempts.
    pub deadline: Option<Duration>,
    /// What plain errors lead to.
    pub errors: Errors,
}

/// What may make a handler that is due wait.
#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    /// The most calls at once.
    pub concurrency: Option<u32>,
    /// The most calls that start in a period.
    pub rate: Option<Rate>,
    /// How long nothing must have changed.
    pub debounce: Option<Duration>,
}

/// How much of the previous state a handler asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Previous {
    /// None.
    #[default]
    Nothing,
    /// Its input, for `Diff`.
    Input,
    /// The object, for `Old`.
    Object,
}

/// One handler.
#[derive(Clone, Debug)]
pub struct Handler {
    /// The function's name or the `id`. Handlers of one name do not trigger each other with their
    /// patches.
    pub name: Arc<str>,
    /// `name/cause[/field]`.
    pub key: Arc<str>,
    /// What makes it run.
    pub kind: HandlerKind,
    /// Which objects and changes it applies to.
    pub filter: Filter,
    /// Its selectors, if they were set at start-up and so may differ in another installation.
    pub configured_selectors: Option<Arc<Selectors>>,
    /// How it is retried.
    pub retry: Retry,
    /// What may make it wait although it is due.
    pub limits: Limits,
    /// How much of the previous state is stored for it.
    pub previous: Previous,
    /// The type of the status condition that it sets.
    pub condition: Option<String>,
    /// Whether it takes `Children`, so that a change of a child wakes it while it is unfinished.
    pub has_children: bool,
    /// Whether it takes `Refs`.
    pub has_references: bool,
    /// For a reconciler: it also runs while a deletion waits for a delete handler.
    pub while_deleting: bool,
    /// Whether it has a `finally`.
    pub has_finally: bool,
    /// The caller's own number for it.
    pub tag: usize,
}

impl Handler {
    /// A handler with default options.
    pub fn new(name: &str, kind: HandlerKind, fields: impl IntoIterator<Item = FieldPath>) -> Self {
        let fields: Vec<_> = fields.into_iter().collect();
        let suffix: String = fields
            .iter()
            .enumerate()
            .map(|(index, field)| format!("{}{field}", if index == 0 { "/" } else { ", " }))
            .collect();
        Self {
            name: name.into(),
            key: format!("{name}/{}{suffix}", kind.word()).into(),
            kind,
            filter: Filter { fields, ..Filter::default() },
            configured_selectors: None,
            retry: Retry::default(),
            limits: Limits::default(),
            previous: Previous::Nothing,
            condition: None,
            has_children: false,
            has_references: false,
            while_deleting: false,
            has_finally: false,
            tag: 0,
        }
    }

    /// Whether a change of the status can be a change of the handler's input.
    pub(super) fn follows_status(&self) -> bool {
        let fields = &self.filter.fields;
        let names_status =
            fields.iter().any(|field| field.keys().first().is_some_and(|key| key == "status"));
        match self.kind {
            HandlerKind::Reconcile => fields.is_empty() || names_status,
            HandlerKind::Update | HandlerKind::Field => names_status,
            _ => false,
        }
    }

    /// The handler for the `finally` function, which is retried until it succeeds or returns
    /// `Permanent`.
    fn finally(&self) -> Self {
        let retry =
            Retry { backoff: self.retry.backoff, timeout: self.retry.timeout, ..Retry::default() };
        let key = self.key.replacen('/', "/finally/", 1).into();
        Self {
            key,
            retry,
            tag: self.tag,
            ..Self::new(&self.name, HandlerKind::Finally(self.key.clone()), None)
        }
    }
}

/// A handler's place in [`Rules::handlers`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct HandlerIndex(pub u32);

impl Index<HandlerIndex> for Vec<Handler> {
    type Output = Handler;

    fn index(&self, index: HandlerIndex) -> &Handler {
        &self[index.0 as usize]
    }
}

/// Everything that is the same for all objects of a resource.
#[derive(Clone, Debug)]
pub struct Rules {
    /// The operator's name.
    pub operator: OperatorName,
    /// The resource as a command takes it, such as `databases.example.com`.
    pub resource: String,
    /// The handlers in the order in which they start.
    pub handlers: Vec<Handler>,
    /// Names and keys of handlers that were removed on purpose.
    pub retired: Vec<String>,
    /// The key of digests.
    pub key: DigestKey,
    /// The fields that are secret.
    pub secrecy: Secrecy,
    /// The keys of the kopf operator to take over from, if that was asked for.
    pub kopf: Option<KopfKeys>,
    /// The API version in which the handlers see objects.
    pub version: Option<Arc<str>>,
    /// The CRD stores another version than that, so the handlers are likely to move.
    pub is_other_version_stored: bool,
    /// Whether `observedGeneration`, `Reconciling` and `Stalled` are kept.
    pub kstatus: bool,
    /// The status's schema, if the operator has the CRD and the status holds an enum or a map.
    pub status_schema: Option<Value>,
    /// Whether a CRD defines the resource, so that the server stores zeros like any other value.
    pub is_custom: bool,
    /// The finalizers of an earlier operator, which this operator takes over.
    pub inherited_finalizers: Vec<String>,
    /// Gives an id that differs from one build of the operator to the next. It may be costly, and
    /// is called only for a parked handler.
    pub binary: fn() -> &'static str,
}

impl Rules {
    /// Rules for `handlers`, given in source order.
    pub fn new(operator: OperatorName, mut handlers: Vec<Handler>) -> Self {
        let with_finally = handlers.iter().filter(|handler| handler.has_finally);
        handlers.extend(with_finally.map(Handler::finally).collect::<Vec<_>>());
        handlers.sort_by_key(|handler| handler.kind.phase());
        Self {
            operator,
            resource: String::new(),
            handlers,
            retired: Vec::new(),
            key: DigestKey::default(),
            secrecy: Secrecy::default(),
            kopf: None,
            version: None,
            is_other_version_stored: false,
            kstatus: false,
            status_schema: None,
            is_custom: false,
            inherited_finalizers: Vec::new(),
            binary: || "",
        }
    }

    /// Each handler with its index.
    pub fn indexed(&self) -> impl Iterator<Item = (HandlerIndex, &Handler)> {
        (0..).map(HandlerIndex).zip(&self.handlers)
    }

    pub(super) fn of_kind(
        &self,
        wanted: impl Fn(&HandlerKind) -> bool,
    ) -> impl Iterator<Item = &Handler> {
        self.handlers.iter().filter(move |handler| wanted(&handler.kind))
    }

    /// Whether the SDK keeps any condition of the resource's objects.
    pub(super) fn has_conditions(&self) -> bool {
        self.kstatus || self.handlers.iter().any(|handler| handler.condition.is_some())
    }

    /// Whether there is any handler other than event handlers.
    pub fn acts(&self) -> bool {
        self.handlers.iter().any(|handler| !matches!(handler.kind, HandlerKind::Event))
    }

    /// Whether `object` is one to take over from an earlier operator. Any other object of the kind
    /// may still be that operator's, or another installation's.
    pub(super) fn takes_over(&self, object: &Object) -> bool {
        let mut acting = self.of_kind(|kind| {
            !matches!(kind, HandlerKind::Event | HandlerKind::Finally(_) | HandlerKind::Sweep)
        });
        // A delete handler's own edit may remove the label that it matched.
        acting.any(|handler| handler.filter.selects(object))
            || (object.is_deleting() && object.annotation(self.operator.record()).is_some())
    }

    /// The operator's own handler for children, if any handler takes `Children`.
    pub(super) fn sweep(&self) -> Option<&Handler> {
        self.of_kind(|kind| matches!(kind, HandlerKind::Sweep)).next()
    }

    /// The index of the handler with this key.
    pub fn index_of(&self, key: &str) -> Option<HandlerIndex> {
        self.indexed().find(|(_, handler)| *handler.key == *key).map(|(index, _)| index)
    }

    pub(super) fn by_key(&self, key: &str) -> Option<&Handler> {
        self.handlers.iter().find(|handler| *handler.key == *key)
    }

    pub(super) fn has_with_any_field(&self, key: &str) -> bool {
        self.handlers.iter().any(|handler| split_field(&handler.key).0 == split_field(key).0)
    }

    /// If `handler` has no entry: that of a handler that is gone, and whose key differs only in its
    /// field.
    pub(super) fn predecessor<'a>(
        &self,
        handler: &Handler,
        entries: &'a Entries,
    ) -> Option<(&'a str, &'a Entry)> {
        if entries.get(&handler.key).is_some() {
            return None;
        }
        let is_its = |key: &str| split_field(key).0 == split_field(&handler.key).0;
        entries.iter().find(|(key, _)| is_its(key) && self.by_key(key).is_none())
    }

    pub(super) fn finally_of(&self, handler: &Handler) -> Option<&Handler> {
        self.of_kind(|kind| matches!(kind, HandlerKind::Finally(key) if *key == handler.key)).next()
    }

    /// Whether objects that stop matching must still be seen, so the watch cannot use a selector.
    pub fn follows_unmatched_objects(&self) -> bool {
        let mut followers = self.of_kind(|kind| {
            matches!(
                kind,
                HandlerKind::Delete { .. }
                    | HandlerKind::Sweep
                    | HandlerKind::Daemon { .. }
                    | HandlerKind::Event
            )
        });
        // A retired handler's finalizer may be on any object.
        let has_retired = !self.retired.is_empty() && !self.handlers.is_empty();
        followers.next().is_some()
            || has_retired
            || self.handlers.iter().any(|handler| handler.has_finally)
    }

    /// The filters that users wrote.
    pub fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.of_kind(|kind| !matches!(kind, HandlerKind::Finally(_) | HandlerKind::Sweep))
            .map(|handler| &handler.filter)
    }
}
