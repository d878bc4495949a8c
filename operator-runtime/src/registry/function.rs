//! A user's function, with the options that its attribute gave it.

use std::{sync::Arc, time::Duration};

use operator_core::{
    planner::{Cause, Handler, HandlerIndex, HandlerKind, Limits, Period, Retry, Run, Timer},
    resource::ResourceId,
    syntax::schedule::Cron,
};
use tokio_util::sync::CancellationToken;

use super::registration::{Attribute, Options, Registration};
use crate::{
    Error,
    children::sweep::sweep,
    clock,
    config::CacheKey,
    decode::Erased,
    handler::{Call, Env, Readable, States, callable::callable},
    metrics::HandlerLabels,
};

/// A user's function with its final options.
pub(crate) struct Function {
    pub(crate) registration: Registration,
    pub(crate) handler: Handler,
    pub(crate) grace: Duration,
    pub(crate) labels: Arc<HandlerLabels>,
    pub(super) readable: Arc<Readable>,
}

const GRACE: Duration = Duration::from_secs(10);

impl Function {
    pub(super) fn new(registration: Registration) -> Result<Self, Error> {
        let options = &registration.options;
        let fields: Vec<_> = options
            .field
            .iter()
            .map(|field| field.parse())
            .collect::<Result<_, _>>()
            .map_err(Error::setup)?;
        let mut handler = Handler::new(registration.name(), kind(&registration)?, fields);

        let filter = &mut handler.filter;
        filter.labels = options.labels.unwrap_or_default().parse().map_err(Error::setup)?;
        filter.annotations =
            options.annotations.unwrap_or_default().parse().map_err(Error::setup)?;
        filter.field_selector = options.fields.unwrap_or_default().parse().map_err(Error::setup)?;
        filter.old = options.old.clone();
        filter.new = options.new.clone().or_else(|| options.value.clone());
        filter.when = registration.when.is_some();
        let errors = options.errors.unwrap_or_default();
        let Options { retries, backoff, timeout, deadline, .. } = *options;
        handler.retry = Retry { retries, backoff, timeout, deadline, errors };
        let rate = options.rate.map(str::parse).transpose().map_err(Error::setup)?;
        handler.limits =
            Limits { concurrency: options.concurrency, rate, debounce: options.debounce };
        handler.previous = registration.needs.previous;
        handler.condition = options.condition.map(str::to_owned);
        handler.edited_conditions = options.edited_conditions;
        handler.has_finally = options.finally.is_some();
        let resource =
            registration.subject.as_ref().map(|(id, _)| id.to_string()).unwrap_or_default();
        let labels = Arc::new(HandlerLabels { resource, handler: handler.key.to_string() });
        Ok(Self {
            grace: options.grace.unwrap_or(GRACE),
            registration,
            handler,
            labels,
            readable: Arc::default(),
        })
    }

    /// Whether it is a webhook with selectors, for a subresource whose own object has no labels.
    pub(crate) fn selects_by_parent(&self) -> bool {
        const WITH_THE_PARENT: [&str; 5] =
            ["status", "approval", "ephemeralcontainers", "finalize", "resize"];
        self.registration
            .options
            .subresource
            .is_some_and(|subresource| !WITH_THE_PARENT.contains(&subresource))
            && !self.handler.filter.selects_all()
    }

    /// Whether a change of what it reads through `Refs` can make it run.
    pub(crate) fn follows_references(&self) -> bool {
        let is_planned = self.registration.subject.is_some()
            && !matches!(self.handler.kind, HandlerKind::Event | HandlerKind::Unplanned(_));
        is_planned && !self.registration.needs.references.is_empty()
    }

    /// Whether `plan` may call it.
    pub(crate) fn is_plannable(&self) -> bool {
        self.registration.options.plannable == Some(true)
            || matches!(self.handler.kind, HandlerKind::Sweep)
    }

    /// The resource whose objects it handles, if any.
    pub(crate) fn resource_id(&self) -> Option<&ResourceId> {
        self.registration.subject.as_ref().map(|(id, _)| id)
    }

    /// A call with no stored object. For an object's handler, the worker fills in the rest.
    pub(crate) fn call_in(&self, env: &Env, decoded: Option<Erased>) -> Call {
        Call {
            cluster: Some(env.cluster.clone()),
            on_call: env.on_call.clone(),
            ..self.call_without_cluster(env.states.clone(), decoded, env.cluster.stopping.clone())
        }
    }

    pub(crate) fn call_without_cluster(
        &self,
        states: States,
        decoded: Option<Erased>,
        stop: CancellationToken,
    ) -> Call {
        let timeout = self.handler.retry.timeout;
        Call {
            cluster: None,
            states,
            on_call: None,
            key: self.handler.key.clone(),
            labels: self.labels.clone(),
            run: Run::unplanned(HandlerIndex::default(), Cause::Process, clock::now(), timeout),
            stop,
            decoded: decoded.unwrap_or_else(|| Erased::new(Arc::new(()))),
            scope: None,
            admission: None,
            readable: self.readable.clone(),
            secrets: Default::default(),
            misuse: Default::default(),
        }
    }

    /// The resources that it reads besides its own object.
    pub(super) fn resources(&self) -> impl Iterator<Item = &ResourceId> {
        self.caches().map(|cache| &cache.id).chain(&self.registration.needs.children)
    }

    /// Those of its `Cache`s and its `watches(..)`.
    pub(super) fn caches(&self) -> impl Iterator<Item = &CacheKey> {
        let Registration { needs, watches, .. } = &self.registration;
        needs.caches.iter().chain(watches.iter().map(|watch| &watch.cache))
    }
}

fn kind(registration: &Registration) -> Result<HandlerKind, Error> {
    let options = &registration.options;
    let initial_delay = options.initial_delay.unwrap_or_default();
    Ok(match registration.attribute {
        Attribute::Create => HandlerKind::Create,
        Attribute::Update => HandlerKind::Update,
        Attribute::Field => HandlerKind::Field,
        Attribute::Delete => HandlerKind::Delete {
            optional: options.optional == Some(true),
            unmatched: options.unmatched == Some(true),
        },
        Attribute::Resume => HandlerKind::Resume,
        Attribute::Reconcile => HandlerKind::Reconcile,
        Attribute::Daemon => HandlerKind::Daemon { initial_delay },
        Attribute::Timer => {
            let period = match options.cron {
                Some(cron) => Period::Cron(Cron::parse(cron).map_err(Error::setup)?),
                None => Period::Interval(options.interval.unwrap_or_default()),
            };
            let sharp = options.sharp == Some(true);
            HandlerKind::Timer(Timer { period, initial_delay, idle: options.idle, sharp })
        }
        Attribute::Event => HandlerKind::Event,
        Attribute::Startup => HandlerKind::Startup,
        Attribute::Source => HandlerKind::Source,
        Attribute::Index => HandlerKind::Unplanned("index"),
        Attribute::Cleanup => HandlerKind::Unplanned("cleanup"),
        Attribute::Login => HandlerKind::Unplanned("login"),
        Attribute::Probe => HandlerKind::Unplanned("probe"),
        Attribute::Validate => HandlerKind::Unplanned("validate"),
        Attribute::Mutate => HandlerKind::Unplanned("mutate"),
        Attribute::Convert => HandlerKind::Unplanned("convert"),
    })
}

const NAME: &str = "children";

pub(crate) fn sweeper(parents: &ResourceId) -> Function {
    let registration = Registration::new(
        Attribute::Delete,
        NAME,
        (module_path!(), file!(), line!()),
        callable(sweep),
    );
    Function {
        registration,
        handler: Handler::new(NAME, HandlerKind::Sweep, None),
        grace: Duration::ZERO,
        readable: Arc::default(),
        labels: Arc::new(HandlerLabels {
            resource: parents.to_string(),
            handler: format!("{NAME}/sweep"),
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handlers_key_is_as_records_store_it() {
        use Attribute::*;
        let key = |attribute| {
            let mut registration = Registration::new(attribute, "f", ("", "", 0), callable(sweep));
            registration.options.field = if attribute == Field { &["spec.size"] } else { &[] };
            Function::new(registration).unwrap().handler.key
        };
        let attributes = [
            Create, Update, Field, Delete, Resume, Event, Reconcile, Timer, Daemon, Index, Startup,
            Cleanup, Login, Probe, Validate, Mutate, Convert,
        ];
        assert_eq!(
            attributes.map(key).join(" "),
            "f/create f/update f/field/spec.size f/delete f/resume f/event f/reconcile f/timer \
             f/daemon f/index f/startup f/cleanup f/login f/probe f/validate f/mutate f/convert"
        );
    }
}
