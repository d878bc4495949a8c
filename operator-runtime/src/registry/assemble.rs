//! Builds the `Registry` from the registered attributes and the operator's settings. It needs no
//! cluster.

use std::{any::TypeId, collections::BTreeSet, sync::Arc};

use operator_core::{
    json::digest::DigestKey,
    name::OperatorName,
    object::kopf::Marks,
    planner::{Handler, Rules},
    redact::{Secrecy, SecretKinds},
    resource::{ResourceId, rbac::BuiltIn},
    stored::record,
    syntax::nearest::nearest,
};

use super::{
    Follower, Function, Functions, Registry, check, conversions,
    function::sweeper,
    registration::{Attribute, REGISTRY, Registration},
    views::{SharedWatch, Watches},
};
use crate::{
    Error,
    cluster::{Indexes, Resource, ResourceSpec, View},
    config::{CacheKey, Config, CrdSource, is_in_module, versions_by_name},
    handler::Readable,
    store::ResourceIndex,
};

impl Registry {
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let name = OperatorName::new(&config.name).map_err(Error::setup)?;
        let mut functions =
            selected(config)?.into_iter().map(Function::new).collect::<Result<Vec<_>, _>>()?;
        configure(config, &mut functions)?;
        check::handlers(&functions)?;
        check::fields(&functions, &config.crds)?;
        check::kstatus(&functions, config)?;

        let secret_kinds = secret_kinds(&functions.iter().collect::<Vec<_>>());
        let secret_indexes = secret_indexes(&functions, &secret_kinds);
        for function in &mut functions {
            function.readable = Arc::new(Readable {
                secret_kinds: secret_kinds.clone(),
                references: function.registration.needs.references.clone(),
                secret_indexes: secret_indexes.clone(),
            });
        }
        let mut watches = Watches::new(config, &functions)?;
        let (mut process, mut webhooks) = (Vec::new(), Vec::new());
        for function in functions {
            match function.resource_id().cloned() {
                _ if function.registration.attribute.is_webhook() => webhooks.push(function),
                Some(id) => watches.add(&id, function),
                None => process.push(function),
            }
        }
        let kopf = config
            .kopf
            .as_ref()
            .map(|names| Marks::new(names, &name))
            .transpose()
            .map_err(Error::Setup)?;
        let all = || watches.by_view.values().flat_map(|watch| &watch.functions).chain(&webhooks);
        let secrecies: Vec<_> = watches.by_view.keys().map(|(id, _)| secrecy(all(), id)).collect();
        let mut by_resource: Vec<Functions> = Vec::new();
        for (((id, view), watch), secrecy) in watches.by_view.into_iter().zip(secrecies) {
            let mut functions =
                for_watch(config, &name, ResourceIndex(by_resource.len()), id, view, watch);
            let spec = &mut functions.spec;
            spec.rules.kopf.clone_from(&kopf);
            spec.rules.secrecy = secrecy;
            if by_resource.iter().any(|earlier| earlier.spec.label == spec.label) {
                spec.label = format!("{} ({})", spec.id, view.word());
            }
            by_resource.push(functions);
        }
        let conversions = conversions::plan(&config.crds, &webhooks)?;
        let mut registry = Self { by_resource, name, process, webhooks, conversions, kopf };
        registry.link();
        Ok(registry)
    }

    pub(crate) fn secret_kinds(&self) -> SecretKinds {
        secret_kinds(&self.functions().collect::<Vec<_>>())
    }

    /// Empty stores, for one cluster.
    pub(crate) fn resources(&self) -> Vec<Resource> {
        self.specs().cloned().map(Resource::new).collect()
    }

    /// Empty index tables, for one cluster.
    pub(crate) fn indexes(&self) -> Indexes {
        let tables = self.functions().filter_map(|function| function.registration.index);
        tables.map(|(id, new)| (id, new())).collect()
    }

    pub(crate) fn specs(&self) -> impl Iterator<Item = &ResourceSpec> {
        self.by_resource.iter().map(|functions| &functions.spec)
    }

    /// The handlers of a resource.
    pub(crate) fn find(&self, id: &ResourceId) -> Option<&Functions> {
        self.by_resource
            .iter()
            .find(|functions| functions.spec.id == *id && functions.spec.view == View::Whole)
    }

    fn cache(&self, key: &CacheKey) -> Option<ResourceIndex> {
        self.specs().find(|spec| spec.caches.contains(key)).map(|spec| spec.index)
    }

    fn position(&self, id: &ResourceId) -> Option<ResourceIndex> {
        self.find(id).map(|functions| functions.spec.index)
    }

    pub(crate) fn process_handlers(
        &self,
        attribute: Attribute,
    ) -> impl DoubleEndedIterator<Item = &Function> {
        self.process.iter().filter(move |function| function.registration.attribute == attribute)
    }

    pub(crate) fn functions(&self) -> impl Iterator<Item = &Function> {
        let for_objects =
            self.by_resource.iter().flat_map(|own| own.handlers.iter().chain(&own.indexers));
        self.process.iter().chain(for_objects).chain(&self.webhooks)
    }

    /// The resources that `function` can read in every namespace, through a `Cache` or an `Index`.
    fn read_by(&self, function: &Function) -> Vec<ResourceIndex> {
        let needs = &function.registration.needs;
        let is_read = |index| needs.indexes.iter().any(|(id, _)| *id == index);
        let feeds =
            |indexer: &Function| indexer.registration.index.is_some_and(|(id, _)| is_read(id));
        let indexed =
            self.by_resource.iter().filter(|functions| functions.indexers.iter().any(feeds));
        let cached = needs.caches.iter().filter_map(|key| self.cache(key));
        cached.chain(indexed.map(|functions| functions.spec.index)).collect()
    }

    /// Those, and the resources of its `Children` and its `watches(..)`.
    pub(crate) fn sources_of(&self, function: &Function) -> Vec<ResourceIndex> {
        let Registration { needs, watches, .. } = &function.registration;
        let children = needs.children.iter().filter_map(|id| self.position(id));
        let watched = watches.iter().filter_map(|watch| self.cache(&watch.cache));
        children.chain(watched).chain(self.read_by(function)).collect()
    }

    /// Records the dependencies between resources: caches, indexes, children and `watches(..)`.
    fn link(&mut self) {
        for own in 0..self.by_resource.len() {
            let functions = &self.by_resource[own];
            let read: BTreeSet<_> =
                functions.handlers.iter().flat_map(|function| self.read_by(function)).collect();
            let children = functions
                .handlers
                .iter()
                .flat_map(|function| &function.registration.needs.children);
            let child_kinds: BTreeSet<_> = children.filter_map(|id| self.position(id)).collect();
            let mut followed = Vec::new();
            for (handler, _) in functions.spec.rules.indexed() {
                for (watch, related) in
                    functions.function(handler).registration.watches.iter().enumerate()
                {
                    let follower = Follower { resource: functions.spec.index, handler, watch };
                    followed.extend(self.cache(&related.cache).map(|index| (index, follower)));
                }
            }
            let watched: BTreeSet<_> = followed.iter().map(|(index, _)| *index).collect();
            for (index, follower) in followed {
                self.by_resource[index.0].followers.push(follower);
            }
            for index in &child_kinds {
                let parents = self.by_resource[own].spec.id.clone();
                self.by_resource[index.0].spec.parents.push(parents);
            }
            let spec = &mut self.by_resource[own].spec;
            spec.read = read.into_iter().collect();
            spec.watched = watched.into_iter().collect();
            spec.child_kinds = child_kinds.into_iter().collect();
        }
    }
}

fn selected(config: &Config) -> Result<Vec<Registration>, Error> {
    let mut registrations: Vec<_> = REGISTRY.iter().map(|register| register()).collect();
    let modules = || registrations.iter().map(|registration| registration.place.0);
    if let Some(empty) =
        config.modules.iter().find(|module| !modules().any(|own| is_in_module(own, module)))
    {
        let hint = nearest(empty, modules())
            .map(|near| format!("; the nearest module with one is `{near}`"));
        let hint = hint.unwrap_or_default();
        return Err(Error::Setup(format!("there is no handler in the module `{empty}`{hint}")));
    }
    registrations.retain(|registration| config.selects(registration.place.0));
    registrations.sort_by_key(|registration| (registration.place, registration.function));
    Ok(registrations)
}

fn configure(config: &Config, functions: &mut [Function]) -> Result<(), Error> {
    if let Some(first) = config.default_backoff {
        functions
            .iter_mut()
            .for_each(|function| _ = function.handler.retry.backoff.get_or_insert(first));
    }
    for (id, options) in &config.configured {
        let refuse = |why: String| Error::Setup(format!("`.configure({id:?}, ..)`: {why}"));
        let is_named = |function: &Function| record::names(id, &function.handler.key);
        let named = functions.iter().filter(|function| is_named(function));
        let kinds: Vec<_> = named.map(|function| &function.handler.kind).collect();
        if kinds.is_empty() {
            let names = functions
                .iter()
                .flat_map(|function| [&*function.handler.name, &*function.handler.key]);
            let nearest = nearest(id, names).unwrap_or_default();
            return Err(refuse(format!("there is no such handler; the nearest is {nearest:?}")));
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

/// The fields that any of `functions` marks `sensitive` in any version of `resource`.
pub(crate) fn secrecy<'a>(
    functions: impl Iterator<Item = &'a Function>,
    resource: &ResourceId,
) -> Secrecy {
    let is_same = |id: &ResourceId| id.group == resource.group && id.plural == resource.plural;
    let is_for_it = |function: &&Function| function.resource_id().is_some_and(is_same);
    let paths =
        functions.filter(is_for_it).flat_map(|function| function.registration.options.sensitive);
    Secrecy::new(resource, paths.filter_map(|path| path.parse().ok()))
}

fn secret_kinds(functions: &[&Function]) -> SecretKinds {
    let handled: BTreeSet<_> = functions.iter().filter_map(|it| it.resource_id()).collect();
    SecretKinds::new(
        handled.into_iter().map(|id| (id.clone(), secrecy(functions.iter().copied(), id))),
    )
}

/// Each index that is made from a kind with secret fields, and that kind.
fn secret_indexes(functions: &[Function], kinds: &SecretKinds) -> Vec<(TypeId, ResourceId)> {
    let mut indexes = Vec::new();
    for function in functions {
        if let Some((index, _)) = function.registration.index
            && let Some(id) = function.resource_id()
            && !kinds.of(id).is_empty()
        {
            indexes.push((index, id.clone()));
        }
    }
    indexes
}

fn for_watch(
    config: &Config,
    name: &OperatorName,
    index: ResourceIndex,
    id: ResourceId,
    view: View,
    SharedWatch { functions, caches, selection }: SharedWatch,
) -> Functions {
    let (indexers, mut functions): (Vec<_>, Vec<_>) =
        functions.into_iter().partition(|function| function.registration.index.is_some());
    if functions.iter().any(|function| !function.registration.needs.children.is_empty()) {
        functions.push(sweeper(&id));
    }
    let handlers = functions
        .iter()
        .enumerate()
        .map(|(tag, function)| Handler { tag, ..function.handler.clone() });
    let rules = Rules {
        retired: config.retired.clone(),
        key: config.digest_key.as_deref().map(DigestKey::new).unwrap_or_default(),
        version: Some(id.version.as_str().into()),
        is_other_version_stored: versions_by_name(&config.crds)
            .get(&id.to_string())
            .is_some_and(|all| all[0].id != id),
        kstatus: config.has_kstatus(&id),
        status_schema: config
            .crds
            .iter()
            .find(|crd| crd.id == id)
            .and_then(CrdSource::status_with_enums),
        is_custom: BuiltIn::of(&id.group, &id.plural).is_none(),
        ..Rules::new(name.clone(), handlers.collect())
    };
    let spec = ResourceSpec {
        optional: config.optional.contains(&id),
        label: id.to_string(),
        index,
        id,
        view,
        rules,
        index_filters: indexers.iter().map(|indexer| indexer.handler.filter.clone()).collect(),
        read: Vec::new(),
        watched: Vec::new(),
        child_kinds: Vec::new(),
        caches,
        given: selection,
        parents: Vec::new(),
        adopts_children: config.adopt_children,
    };
    Functions { spec, handlers: functions, indexers, followers: Vec::new() }
}
