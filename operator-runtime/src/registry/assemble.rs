//! Builds the operator's handlers from the registry and its settings. It needs no cluster.

use std::{
    any::TypeId,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use operator_core::{
    children::PARENT_LABEL,
    digest::DigestKey,
    kopf::Marks,
    name::OperatorName,
    nearest::nearest,
    plan::{Handler, Kind, Period, Retry, Rules, Timer},
    record,
    redact::Secrecy,
    resource::ResourceId,
    schedule::Cron,
    selector::Selector,
};

use super::{
    check,
    conversions::{self, Conversion},
    registration::{Attribute, REGISTRY, Registration},
};
use crate::{
    Error, Operator,
    cluster::{Follower, Function, Watched},
    extract::{children, index::AnyIndex},
    metrics::HandlerLabels,
    store::{Duties, Store},
};

const DAEMON_GRACE: Duration = Duration::from_secs(10);

/// Everything that an operator will do.
pub(crate) struct Blueprint {
    pub(crate) name: OperatorName,
    pub(crate) resources: Vec<Watched>,
    /// The handlers that are about no object, in order.
    pub(crate) process: Vec<Function>,
    pub(crate) webhooks: Vec<Function>,
    #[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
    pub(crate) conversions: Vec<Conversion>,
    pub(crate) indexes: HashMap<TypeId, Arc<dyn AnyIndex>>,
    pub(crate) kopf: Option<Marks>,
}

impl Blueprint {
    pub(crate) fn new(operator: &Operator) -> Result<Self, Error> {
        let name = OperatorName::new(&operator.name).map_err(Error::setup)?;
        let mut functions =
            selected(operator)?.into_iter().map(Function::new).collect::<Result<Vec<_>, _>>()?;
        configure(operator, &mut functions)?;
        check::handlers(&functions)?;
        check::fields(&functions, &operator.crds)?;

        let indexes = functions.iter().filter_map(|function| function.entry.index.clone()).collect();
        let mut by_resource: BTreeMap<ResourceId, Vec<Function>> = BTreeMap::new();
        let (mut process, mut webhooks) = (Vec::new(), Vec::new());
        for function in functions {
            for id in function.resources() {
                by_resource.entry(id.clone()).or_default();
            }
            match &function.entry.subject {
                _ if function.entry.attribute.is_webhook() => webhooks.push(function),
                Some((id, _)) => by_resource.entry(id.clone()).or_default().push(function),
                None => process.push(function),
            }
        }
        let kopf = operator
            .settings
            .kopf
            .as_ref()
            .map(|names| Marks::new(names, &name))
            .transpose()
            .map_err(Error::Setup)?;
        let resources = by_resource.into_iter().map(|(id, functions)| {
            let mut watched = watched(operator, &name, id, functions, &webhooks);
            watched.rules.kopf.clone_from(&kopf);
            watched
        });
        let (resources, conversions) = (resources.collect(), conversions::plan(&operator.crds, &webhooks)?);
        let mut blueprint = Self { resources, name, process, webhooks, conversions, indexes, kopf };
        blueprint.link();
        Ok(blueprint)
    }

    pub(crate) fn position(&self, id: &ResourceId) -> Option<usize> {
        self.resources.iter().position(|resource| resource.id == *id)
    }

    pub(crate) fn process_handlers(
        &self,
        attribute: Attribute,
    ) -> impl DoubleEndedIterator<Item = &Function> {
        self.process.iter().filter(move |function| function.entry.attribute == attribute)
    }

    pub(crate) fn functions(&self) -> impl Iterator<Item = &Function> {
        let for_objects =
            self.resources.iter().flat_map(|resource| resource.functions.iter().chain(&resource.indexers));
        self.process.iter().chain(for_objects).chain(&self.webhooks)
    }

    /// The resources that must have been listed before `function` is called.
    pub(crate) fn sources_of(&self, function: &Function) -> BTreeSet<usize> {
        let needs = &function.entry.needs;
        let feeds = |indexer: &Function| {
            needs.indexes.iter().any(|(id, _)| indexer.entry.index.as_ref().is_some_and(|(own, _)| own == id))
        };
        let indexed =
            (0..self.resources.len()).filter(|index| self.resources[*index].indexers.iter().any(feeds));
        function.resources().filter_map(|id| self.position(id)).chain(indexed).collect()
    }

    /// Tells each resource who needs it.
    fn link(&mut self) {
        let cached = self.functions().flat_map(|function| &function.entry.needs.caches);
        for index in cached.filter_map(|id| self.position(id)).collect::<Vec<_>>() {
            self.resources[index].cached = true;
        }
        for own in 0..self.resources.len() {
            let resource = &self.resources[own];
            let depends_on: BTreeSet<_> =
                resource.functions.iter().flat_map(|function| self.sources_of(function)).collect();
            let children = resource.functions.iter().flat_map(|function| &function.entry.needs.children);
            let child_kinds: BTreeSet<_> = children.filter_map(|id| self.position(id)).collect();
            let mut followed = Vec::new();
            for handler in 0..resource.rules.handlers.len() {
                for (watch, related) in resource.function(handler).entry.watches.iter().enumerate() {
                    followed.extend(
                        self.position(&related.resource)
                            .map(|index| (index, Follower { resource: own, handler, watch })),
                    );
                }
            }
            for (index, follower) in followed {
                self.resources[index].cached = true;
                self.resources[index].followers.push(follower);
            }
            child_kinds
                .iter()
                .for_each(|index| self.resources[*index].child_label = Some(self.name.key(PARENT_LABEL)));
            self.resources[own].depends_on = depends_on.into_iter().collect();
            self.resources[own].child_kinds = child_kinds.into_iter().collect();
        }
        self.resources.iter_mut().enumerate().for_each(|(index, resource)| resource.choose_selector(index));
    }
}

fn is_in(path: &str, module: &str) -> bool {
    path.strip_prefix(module).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"))
}

impl Operator {
    /// Whether it takes what is registered in the module at `path`.
    pub(crate) fn selects(&self, path: &str) -> bool {
        self.modules.is_empty() || self.modules.iter().any(|module| is_in(path, module))
    }
}

fn selected(operator: &Operator) -> Result<Vec<Registration>, Error> {
    let mut entries: Vec<_> = REGISTRY.iter().map(|entry| entry()).collect();
    if let Some(empty) =
        operator.modules.iter().find(|module| !entries.iter().any(|entry| is_in(entry.place.0, module)))
    {
        let hint = nearest(empty, entries.iter().map(|entry| entry.place.0))
            .map(|near| format!("; the nearest module with one is `{near}`"));
        return Err(Error::Setup(format!(
            "there is no handler in the module `{empty}`{}",
            hint.unwrap_or_default()
        )));
    }
    entries.retain(|entry| operator.selects(entry.place.0));
    entries.sort_by_key(|entry| (entry.place, entry.function));
    Ok(entries)
}

fn configure(operator: &Operator, functions: &mut [Function]) -> Result<(), Error> {
    if let Some(first) = operator.default_backoff {
        functions.iter_mut().for_each(|function| _ = function.handler.retry.backoff.get_or_insert(first));
    }
    for (id, options) in &operator.configured {
        let refuse = |why: String| Error::Setup(format!("`.configure({id:?}, ..)`: {why}"));
        let is_named = |function: &Function| record::names(id, &function.handler.key);
        let kinds: Vec<_> = functions
            .iter()
            .filter(|function| is_named(function))
            .map(|function| &function.handler.kind)
            .collect();
        if kinds.is_empty() {
            let names =
                functions.iter().flat_map(|function| [&*function.handler.name, &*function.handler.key]);
            return Err(refuse(format!(
                "there is no such handler; the nearest is {:?}",
                nearest(id, names).unwrap_or_default()
            )));
        }
        if let Some(option) = options.unused(&kinds) {
            return Err(refuse(format!("that handler has no `{option}`")));
        }
        for function in functions.iter_mut().filter(|function| is_named(function)) {
            options.apply(&mut function.handler).map_err(refuse)?;
            function.grace = options.grace.unwrap_or(function.grace);
        }
    }
    Ok(())
}

/// What any of `functions` calls sensitive in a resource, whatever its version.
pub(crate) fn secrecy<'a>(functions: impl Iterator<Item = &'a Function>, resource: &ResourceId) -> Secrecy {
    let is_for_it = |function: &&Function| {
        function
            .entry
            .subject
            .as_ref()
            .is_some_and(|(id, _)| (&id.group, &id.plural) == (&resource.group, &resource.plural))
    };
    let paths = functions.filter(is_for_it).flat_map(|function| function.entry.options.sensitive);
    Secrecy::new(resource, paths.filter_map(|path| path.parse().ok()))
}

fn watched(
    operator: &Operator,
    name: &OperatorName,
    id: ResourceId,
    functions: Vec<Function>,
    webhooks: &[Function],
) -> Watched {
    let secrecy = secrecy(functions.iter().chain(webhooks), &id);
    let (indexers, mut functions): (Vec<_>, Vec<_>) =
        functions.into_iter().partition(|function| function.entry.index.is_some());
    if functions.iter().any(|function| !function.entry.needs.children.is_empty()) {
        functions.push(children::sweeper(&id));
    }
    let handlers =
        functions.iter().enumerate().map(|(tag, function)| Handler { tag, ..function.handler.clone() });
    let rules = Rules {
        retired: operator.retired.clone(),
        key: operator.digest_key.as_deref().map(DigestKey::new).unwrap_or_default(),
        secrecy,
        ..Rules::new(name.clone(), handlers.collect())
    };
    Watched {
        id,
        has_delete_handler: rules.handlers.iter().any(|handler| matches!(handler.kind, Kind::Delete { .. })),
        rules,
        functions,
        indexers,
        followers: Vec::new(),
        depends_on: Vec::new(),
        child_kinds: Vec::new(),
        cached: false,
        child_label: None,
        selector: Selector::default(),
        store: Store::new(0, Duties::default()),
        served: Default::default(),
        listed: Default::default(),
    }
}

impl Function {
    fn new(entry: Registration) -> Result<Self, Error> {
        let options = &entry.options;
        let field = options.field.map(str::parse).transpose().map_err(Error::setup)?;
        let mut handler = Handler::new(entry.name(), kind(&entry)?, field);
        // A key names the attribute, which for some is not the kind of handler that it is run as.
        let cause = format!("/{:?}", entry.attribute).to_lowercase();
        handler.key = format!(
            "{}{cause}{}",
            handler.name,
            &handler.key[handler.name.len() + 1 + handler.kind.word().len()..]
        )
        .into();
        let filter = &mut handler.filter;
        filter.labels = options.labels.unwrap_or_default().parse().map_err(Error::setup)?;
        filter.annotations = options.annotations.unwrap_or_default().parse().map_err(Error::setup)?;
        (filter.old, filter.new) =
            (options.old.clone(), options.new.clone().or_else(|| options.value.clone()));
        filter.when = entry.when.is_some();
        let errors = options.errors.unwrap_or_default();
        handler.retry = Retry {
            retries: options.retries,
            backoff: options.backoff,
            timeout: options.timeout,
            deadline: options.deadline,
            errors,
        };
        handler.previous = entry.needs.previous;
        handler.condition = options.condition.map(str::to_owned);
        handler.closes = options.finally.is_some();
        let resource = entry.subject.as_ref().map(|(id, _)| id.to_string()).unwrap_or_default();
        let labels = Arc::new(HandlerLabels { resource, handler: handler.key.to_string() });
        Ok(Self { grace: options.grace.unwrap_or(DAEMON_GRACE), entry, handler, labels })
    }

    /// The resources that it reads besides its own object.
    pub(super) fn resources(&self) -> impl Iterator<Item = &ResourceId> {
        let Registration { needs, watches, .. } = &self.entry;
        needs.caches.iter().chain(&needs.children).chain(watches.iter().map(|watch| &watch.resource))
    }
}

fn kind(entry: &Registration) -> Result<Kind, Error> {
    let options = &entry.options;
    let initial_delay = options.initial_delay.unwrap_or_default();
    Ok(match entry.attribute {
        Attribute::Create => Kind::Create,
        Attribute::Update => Kind::Update,
        Attribute::Field => Kind::Field,
        Attribute::Delete => Kind::Delete {
            optional: options.optional == Some(true),
            unmatched: options.unmatched == Some(true),
        },
        // Like a resume handler, it is tried until it has succeeded once.
        Attribute::Resume | Attribute::Startup => Kind::Resume,
        Attribute::Reconcile => Kind::Reconcile,
        Attribute::Daemon => Kind::Daemon { initial_delay },
        Attribute::Timer => {
            let period = match options.cron {
                Some(cron) => Period::Cron(Cron::parse(cron).map_err(Error::setup)?),
                None => Period::Interval(options.interval.unwrap_or_default()),
            };
            Kind::Timer(Timer {
                period,
                initial_delay,
                idle: options.idle,
                sharp: options.sharp == Some(true),
            })
        }
        // Like an event handler, these get one attempt.
        Attribute::Event
        | Attribute::Index
        | Attribute::Cleanup
        | Attribute::Login
        | Attribute::Probe
        | Attribute::Validate
        | Attribute::Mutate
        | Attribute::Convert => Kind::Event,
    })
}
