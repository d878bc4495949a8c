//! A user's function together with one of its attributes. A function with two attributes makes two
//! [`Function`]s.
//!
//! A [`Registration`] has the options as the user wrote them. [`Function::new`] parses them into a
//! [`Handler`], which is all that core's planner, the code that decides what runs next, knows about
//! the function. `Operator::configure` then changes the `Handler` and not the registration, so an
//! option that can be configured must be read from the `Handler`.

use std::{any::TypeId, str::FromStr, sync::Arc, time::Duration};

use operator_core::{
    planner::{Cause, Handler, HandlerIndex, HandlerKind, Limits, Retry, Run, Schedule, Timer},
    resource::ResourceId,
    syntax::{cron::Cron, path::FieldPath},
};
use tokio_util::sync::CancellationToken;

use super::registration::{Attribute, Options, Place, Registration};
use crate::{
    Error,
    children::sweep::sweep,
    clock,
    config::CacheKey,
    decode::Erased,
    handler::{Call, Env, Readable, States, callable::callable},
    metrics::HandlerLabels,
};

/// The default of the option `grace`. See [`Function::grace`].
const DEFAULT_GRACE: Duration = Duration::from_secs(10);

/// The name of the built-in handler of [`Function::sweeper`]. It is stored on objects, so it must
/// never change.
const SWEEPER_NAME: &str = "children";

/// The subresources whose admission requests carry the whole parent object, with its labels.
const SUBRESOURCES_WITH_THE_PARENT: [&str; 5] =
    ["status", "approval", "ephemeralcontainers", "finalize", "resize"];

/// A user's function with its final options.
pub(crate) struct Function {
    pub(crate) registration: Registration,
    pub(crate) handler: Handler,
    /// How long a daemon or a source may take to stop before it is cancelled.
    pub(crate) grace: Duration,
    /// The labels of the function's metrics.
    pub(crate) labels: Arc<HandlerLabels>,
    /// The fields that the option `sensitive` marks as secret.
    pub(super) sensitive: Vec<FieldPath>,
    /// Which fields are secret in the objects that the function can read. Any other function may
    /// mark a field as `sensitive`, so `secrets::set_readable` sets this once all functions exist.
    pub(super) readable: Arc<Readable>,
}

impl Function {
    pub(super) fn new(registration: Registration) -> Result<Self, Error> {
        let handler = parse_handler(&registration)?;
        let resource = match &registration.subject {
            Some((id, _)) => id.to_string(),
            None => String::new(),
        };
        Ok(Self {
            grace: registration.options.grace.unwrap_or(DEFAULT_GRACE),
            labels: Arc::new(HandlerLabels { resource, handler: handler.key.to_string() }),
            sensitive: parse_paths(registration.options.sensitive)?,
            readable: Arc::default(),
            registration,
            handler,
        })
    }

    /// The built-in delete handler of a resource whose handlers make children. It deletes the
    /// children that the garbage collector cannot find, such as those in another namespace.
    pub(super) fn sweeper(parents: &ResourceId) -> Self {
        let place = Place { module: module_path!(), file: file!(), line: line!() };
        let handler = Handler::new(SWEEPER_NAME, HandlerKind::Sweep, None);
        let labels =
            HandlerLabels { resource: parents.to_string(), handler: handler.key.to_string() };
        Self {
            registration: Registration::new(
                Attribute::Delete,
                SWEEPER_NAME,
                place,
                callable(sweep),
            ),
            handler,
            grace: Duration::ZERO,
            labels: Arc::new(labels),
            sensitive: Vec::new(),
            readable: Arc::default(),
        }
    }

    /// The resource of the function's object, if the function has an object.
    pub(crate) fn resource_id(&self) -> Option<&ResourceId> {
        self.registration.subject.as_ref().map(|(id, _)| id)
    }

    /// The resource that must be watched for the function to run. A webhook needs no watch.
    pub(super) fn watched_resource(&self) -> Option<&ResourceId> {
        if self.registration.attribute.is_webhook() { None } else { self.resource_id() }
    }

    /// The `TypeId` of the first parameter's type, if the function has an object.
    pub(super) fn object_type(&self) -> Option<TypeId> {
        self.registration.subject.as_ref().map(|(_, decoder)| decoder.id)
    }

    /// The type that identifies the function's index, if this is an `on::index` function.
    pub(super) fn index_type(&self) -> Option<TypeId> {
        self.registration.index.map(|(index_type, _)| index_type)
    }

    /// Whether this function takes the `Index` that `indexer` fills.
    pub(super) fn reads_index_of(&self, indexer: &Self) -> bool {
        let Some(filled) = indexer.index_type() else { return false };
        self.registration.needs.indexes.iter().any(|(read, _)| *read == filled)
    }

    /// The types of the function's `Cache`s and `watches(..)`.
    pub(super) fn caches(&self) -> impl Iterator<Item = &CacheKey> {
        let Registration { needs, watches, .. } = &self.registration;
        needs.caches.iter().chain(watches.iter().map(|watch| &watch.cache))
    }

    /// The resources of the function's `Cache`s, `watches(..)` and `Children`.
    pub(super) fn related_resources(&self) -> impl Iterator<Item = &ResourceId> {
        self.caches().map(|cache| &cache.id).chain(&self.registration.needs.children)
    }

    /// Whether this is a webhook that must read the parent object to apply its selectors. A request
    /// for a subresource such as `scale` carries a `Scale`, which lacks the Deployment's labels.
    pub(crate) fn selects_by_parent(&self) -> bool {
        let Some(subresource) = self.registration.options.subresource else { return false };
        !SUBRESOURCES_WITH_THE_PARENT.contains(&subresource) && !self.handler.filter.selects_all()
    }

    /// Whether the function is woken when an object that it has read through `Refs` changes. An
    /// `on::event` handler, an indexer, a webhook and a function with no object are never woken.
    pub(crate) fn follows_references(&self) -> bool {
        let is_planned = self.registration.subject.is_some()
            && !matches!(self.handler.kind, HandlerKind::Event | HandlerKind::Unplanned(_));
        is_planned && !self.registration.needs.references.is_empty()
    }

    /// Whether the function owns the status fields that it returns, so that a field which its next
    /// result omits is removed from the status. That is so for a reconciler or a timer, unless the
    /// option `replace` is given.
    pub(crate) fn owns_its_result(&self) -> bool {
        matches!(self.handler.kind, HandlerKind::Reconcile | HandlerKind::Timer(_))
            && self.registration.options.replace.is_none()
    }

    /// Whether the command `plan` may call the function.
    pub(crate) fn is_plannable(&self) -> bool {
        self.registration.options.plannable == Some(true)
            || matches!(self.handler.kind, HandlerKind::Sweep)
    }

    /// Prepares a call that can use the cluster. `decoded` is the first argument, if the function
    /// has an object. For a handler of a watched object, the worker fills in the rest.
    pub(crate) fn call_in(&self, env: &Env, decoded: Option<Erased>) -> Call {
        let stop = env.cluster.stopping.clone();
        Call {
            cluster: Some(env.cluster.clone()),
            on_call: env.on_call.clone(),
            ..self.call_without_cluster(env.states.clone(), decoded, stop)
        }
    }

    /// Prepares a call with no cluster, as for `on::login`, which runs before there is a client.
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
}

/// Parses the options into the planner's description of the function.
fn parse_handler(registration: &Registration) -> Result<Handler, Error> {
    let options = &registration.options;
    let kind = handler_kind(registration.attribute, options)?;
    let mut handler = Handler::new(registration.name(), kind, parse_paths(options.field)?);

    // No selector is the same as the empty selector, which matches everything.
    let filter = &mut handler.filter;
    filter.labels = parse(options.labels.unwrap_or_default())?;
    filter.annotations = parse(options.annotations.unwrap_or_default())?;
    filter.field_selector = parse(options.fields.unwrap_or_default())?;
    filter.old = options.old.clone();
    filter.new = options.new.as_ref().or(options.value.as_ref()).cloned();
    filter.when = registration.when.is_some();

    handler.retry = Retry {
        retries: options.retries,
        backoff: options.backoff,
        timeout: options.timeout,
        deadline: options.deadline,
        errors: options.errors.unwrap_or_default(),
    };
    handler.limits = Limits {
        concurrency: options.concurrency,
        rate: options.rate.map(parse).transpose()?,
        debounce: options.debounce,
    };
    handler.previous = registration.needs.previous;
    handler.condition = options.condition.map(str::to_owned);
    handler.has_children = !registration.needs.children.is_empty();
    handler.has_references = !registration.needs.references.is_empty();
    handler.while_deleting = options.while_deleting == Some(true);
    handler.has_finally = options.finally.is_some();
    Ok(handler)
}

fn handler_kind(attribute: Attribute, options: &Options) -> Result<HandlerKind, Error> {
    let initial_delay = options.initial_delay.unwrap_or(Duration::ZERO);
    Ok(match attribute {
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
        Attribute::Timer => HandlerKind::Timer(Timer {
            schedule: schedule(options)?,
            zone: options.zone,
            zone_field: options.zone_field.map(parse).transpose()?,
            missed: options.missed.unwrap_or_default(),
            initial_delay,
            idle: options.idle,
            sharp: options.sharp == Some(true),
        }),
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

fn schedule(options: &Options) -> Result<Schedule, Error> {
    match (options.cron, options.cron_field, options.interval) {
        (Some(cron), ..) => Ok(Schedule::Cron(Cron::parse(cron).map_err(Error::setup)?)),
        (_, Some(field), _) => Ok(Schedule::Field(parse(field)?)),
        (.., Some(interval)) => Ok(Schedule::Interval(interval)),
        _ => Err(Error::setup("a timer needs an `interval`, a `cron` or a `cron_field`")),
    }
}

/// Parses an option's text. The macro has already accepted the text with the same parser.
fn parse<T: FromStr<Err: ToString>>(text: &str) -> Result<T, Error> {
    text.parse().map_err(Error::setup)
}

fn parse_paths(paths: &[&str]) -> Result<Vec<FieldPath>, Error> {
    paths.iter().map(|path| parse(path)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The key of a function named `f` with this attribute, and only the options that it requires.
    fn key(attribute: Attribute) -> Arc<str> {
        let mut registration = Registration::new(attribute, "f", Place::default(), callable(sweep));
        match attribute {
            Attribute::Field => registration.options.field = &["spec.size"],
            Attribute::Timer => registration.options.interval = Some(Duration::from_secs(1)),
            _ => {}
        }
        Function::new(registration).unwrap().handler.key
    }

    #[test]
    fn a_handlers_key_is_as_records_store_it() {
        use operator_core::syntax::attribute::Attribute::*;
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
