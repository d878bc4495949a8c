//! Options that are set at start-up rather than in the attribute.

use std::time::Duration;

use operator_core::{
    planner::{Errors, Handler, HandlerKind, Period},
    stored::record::Selectors,
    syntax::{
        field_selector::FieldSelector,
        schedule::{Cron, Rate},
        selector::Selector,
    },
};

/// Overrides for one handler's options; see [`Operator::configure`](crate::Operator::configure).
/// Each method is named after the attribute's option.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct HandlerOptions {
    labels: Option<String>,
    annotations: Option<String>,
    fields: Option<String>,
    retries: Option<u32>,
    backoff: Option<Duration>,
    timeout: Option<Duration>,
    deadline: Option<Duration>,
    errors: Option<Errors>,
    concurrency: Option<u32>,
    rate: Option<String>,
    debounce: Option<Duration>,
    interval: Option<Duration>,
    cron: Option<String>,
    initial_delay: Option<Duration>,
    idle: Option<Duration>,
    pub(crate) grace: Option<Duration>,
}

fn is_limited(kind: &HandlerKind) -> bool {
    kind.is_recorded()
        || matches!(kind, HandlerKind::Resume | HandlerKind::Reconcile | HandlerKind::Timer(_))
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $given:ty,)*) => {
        $($(#[$doc])*
        pub fn $name(self, $name: $given) -> Self {
            Self { $name: Some($name.into()), ..self }
        })*
    };
}

impl HandlerOptions {
    setters! {
        /// Replaces the label selector.
        labels: impl Into<String>,
        /// Replaces the annotation selector.
        annotations: impl Into<String>,
        /// Replaces the field selector.
        fields: impl Into<String>,
        /// Allows this many attempts after the first.
        retries: u32,
        /// Sets the first wait between attempts.
        backoff: Duration,
        /// Limits one attempt.
        timeout: Duration,
        /// Limits all attempts together.
        deadline: Duration,
        /// Says what an ordinary error leads to.
        errors: Errors,
        /// Allows this many calls at once.
        concurrency: u32,
        /// Allows this many calls to start in a period, like `"10/s"`.
        rate: impl Into<String>,
        /// Puts a run off until nothing has changed for this long.
        debounce: Duration,
        /// Makes a timer tick at this interval.
        interval: Duration,
        /// Makes a timer tick as this cron expression says.
        cron: impl Into<String>,
        /// Delays a timer's first tick or a daemon's start.
        initial_delay: Duration,
        /// Makes a timer wait until the object has been unchanged this long.
        idle: Duration,
        /// Sets how long a daemon or a source may take to stop.
        grace: Duration,
    }

    /// Names an option that would do nothing for any of these handlers.
    pub(crate) fn unused(&self, kinds: &[&HandlerKind]) -> Option<&'static str> {
        let timer = kinds.iter().any(|kind| matches!(kind, HandlerKind::Timer(_)));
        let daemon = kinds.iter().any(|kind| matches!(kind, HandlerKind::Daemon { .. }));
        let source = kinds.iter().any(|kind| matches!(kind, HandlerKind::Source));
        let retried = kinds.iter().any(|kind| {
            !matches!(kind, HandlerKind::Event | HandlerKind::Source | HandlerKind::Unplanned(_))
        });
        let limited = kinds.iter().any(|kind| is_limited(kind));
        let options = [
            ("concurrency", self.concurrency.is_some(), limited),
            ("rate", self.rate.is_some(), limited),
            ("debounce", self.debounce.is_some(), kinds.iter().any(|kind| kind.follows_field())),
            ("interval", self.interval.is_some(), timer),
            ("cron", self.cron.is_some(), timer),
            ("idle", self.idle.is_some(), timer),
            ("initial_delay", self.initial_delay.is_some(), timer || daemon),
            ("grace", self.grace.is_some(), daemon || source),
            ("retries", self.retries.is_some(), retried),
            ("backoff", self.backoff.is_some(), retried || source),
            (
                "timeout",
                self.timeout.is_some(),
                kinds.iter().any(|kind| !matches!(kind, HandlerKind::Source)),
            ),
        ];
        options.into_iter().find(|(_, set, useful)| *set && !useful).map(|(name, ..)| name)
    }

    pub(crate) fn apply(&self, handler: &mut Handler) -> Result<(), String> {
        let Self { backoff, timeout, deadline, interval, debounce, .. } = *self;
        let spans = [
            ("backoff", backoff),
            ("timeout", timeout),
            ("deadline", deadline),
            ("interval", interval),
            ("debounce", debounce),
        ];
        let is_too_short = |span: Duration| span.as_millis() == 0;
        if let Some((name, _)) = spans.iter().find(|(_, span)| span.is_some_and(is_too_short)) {
            return Err(format!("`{name}` must be at least 1ms"));
        }
        if let Some(labels) = &self.labels {
            handler.filter.labels = Selector::for_labels(labels).map_err(|why| why.to_string())?;
        }
        if let Some(annotations) = &self.annotations {
            handler.filter.annotations =
                annotations.parse::<Selector>().map_err(|why| why.to_string())?;
        }
        if let Some(fields) = &self.fields {
            handler.filter.field_selector =
                fields.parse::<FieldSelector>().map_err(|why| why.to_string())?;
        }
        if self.labels.is_some() || self.annotations.is_some() || self.fields.is_some() {
            let filter = &handler.filter;
            let selectors = Selectors {
                labels: filter.labels.to_string(),
                annotations: filter.annotations.to_string(),
                fields: filter.field_selector.to_string(),
            };
            handler.configured_selectors = Some(selectors.into());
        }
        if self.concurrency == Some(0) {
            return Err("`concurrency` must be at least 1".into());
        }
        let rate = self
            .rate
            .as_deref()
            .map(str::parse::<Rate>)
            .transpose()
            .map_err(|why| why.to_string())?;
        let limits = &mut handler.limits;
        if is_limited(&handler.kind) {
            limits.concurrency = self.concurrency.or(limits.concurrency);
            limits.rate = rate.or(limits.rate);
        }
        if handler.kind.follows_field() {
            limits.debounce = self.debounce.or(limits.debounce);
        }
        let retry = &mut handler.retry;
        retry.retries = self.retries.or(retry.retries);
        retry.backoff = self.backoff.or(retry.backoff);
        retry.errors = self.errors.unwrap_or(retry.errors);
        if let HandlerKind::Daemon { initial_delay } = &mut handler.kind {
            *initial_delay = self.initial_delay.unwrap_or(*initial_delay);
            return Ok(());
        }
        retry.timeout = self.timeout.or(retry.timeout);
        retry.deadline = self.deadline.or(retry.deadline);
        if let HandlerKind::Timer(timer) = &mut handler.kind {
            timer.initial_delay = self.initial_delay.unwrap_or(timer.initial_delay);
            timer.idle = self.idle.or(timer.idle);
            match (self.interval, &self.cron) {
                (Some(_), Some(_)) => {
                    return Err("a timer has an `interval` or a `cron`, not both".into());
                }
                (Some(interval), None) => timer.period = Period::Interval(interval),
                (None, Some(cron)) => {
                    timer.period = Period::Cron(Cron::parse(cron).map_err(|why| why.to_string())?)
                }
                (None, None) => {}
            }
        }
        Ok(())
    }
}
