//! Builds the operator's handlers from the registry and its settings. It needs no cluster.

use std::{
    any::TypeId,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use operator_core::{
    children::PARENT_LABEL,
    digest::DigestKey,
    kopf::Marks,
    name::OperatorName,
    nearest::nearest,
    plan::{Handler, Kind, Rules},
    record,
    redact::Secrecy,
    resource::ResourceId,
    selector::Selector,
};

use super::{
    Function, check,
    conversions::{self, Conversion},
    function::sweeper,
    registration::{Attribute, REGISTRY, Registration},
};
use crate::{
    Error,
    cluster::{Follower, Watched},
    config::{Config, is_in_module},
    store::{AnyIndex, Duties, Store},
};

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
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let name = OperatorName::new(&config.name).map_err(Error::setup)?;
        let mut functions =
            selected(config)?.into_iter().map(Function::new).collect::<Result<Vec<_>, _>>()?;
        configure(config, &mut functions)?;
        check::handlers(&functions)?;
        check::fields(&functions, &config.crds)?;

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
        let kopf =
            config.kopf.as_ref().map(|names| Marks::new(names, &name)).transpose().map_err(Error::Setup)?;
        let resources = by_resource.into_iter().map(|(id, functions)| {
            let mut watched = watched(config, &name, id, functions, &webhooks);
            watched.rules.kopf.clone_from(&kopf);
            watched
        });
        let (resources, conversions) = (resources.collect(), conversions::plan(&config.crds, &webhooks)?);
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

fn selected(config: &Config) -> Result<Vec<Registration>, Error> {
    let mut entries: Vec<_> = REGISTRY.iter().map(|entry| entry()).collect();
    if let Some(empty) =
        config.modules.iter().find(|module| !entries.iter().any(|entry| is_in_module(entry.place.0, module)))
    {
        let hint = nearest(empty, entries.iter().map(|entry| entry.place.0))
            .map(|near| format!("; the nearest module with one is `{near}`"));
        return Err(Error::Setup(format!(
            "there is no handler in the module `{empty}`{}",
            hint.unwrap_or_default()
        )));
    }
    entries.retain(|entry| config.selects(entry.place.0));
    entries.sort_by_key(|entry| (entry.place, entry.function));
    Ok(entries)
}

fn configure(config: &Config, functions: &mut [Function]) -> Result<(), Error> {
    if let Some(first) = config.default_backoff {
        functions.iter_mut().for_each(|function| _ = function.handler.retry.backoff.get_or_insert(first));
    }
    for (id, options) in &config.configured {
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
    config: &Config,
    name: &OperatorName,
    id: ResourceId,
    functions: Vec<Function>,
    webhooks: &[Function],
) -> Watched {
    let secrecy = secrecy(functions.iter().chain(webhooks), &id);
    let (indexers, mut functions): (Vec<_>, Vec<_>) =
        functions.into_iter().partition(|function| function.entry.index.is_some());
    if functions.iter().any(|function| !function.entry.needs.children.is_empty()) {
        functions.push(sweeper(&id));
    }
    let handlers =
        functions.iter().enumerate().map(|(tag, function)| Handler { tag, ..function.handler.clone() });
    let rules = Rules {
        retired: config.retired.clone(),
        key: config.digest_key.as_deref().map(DigestKey::new).unwrap_or_default(),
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
