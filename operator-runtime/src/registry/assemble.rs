//! Builds the [`Registry`] from the attributes in the binary and the operator's settings. Each
//! attribute, such as `#[on::create]`, has left a [`Registration`] in the binary. [`Registry::new`]
//! parses and checks the registrations, and groups them by the watch that they need. It runs once
//! at start-up, and needs no cluster.

use operator_core::{
    json::digest::DigestKey,
    name::OperatorName,
    object::kopf::KopfKeys,
    planner::{Handler, Rules},
    resource::{ResourceId, rbac::BuiltIn},
    syntax::nearest::nearest,
};

use super::{
    Function, Functions, KstatusKinds, Registry, check, configure, conversions,
    registration::{REGISTRY, Registration},
    secrets,
    views::{SharedWatch, Watches},
};
use crate::{
    Error, binary,
    cluster::{ResourceSpec, View},
    config::{Config, CrdSource, is_in_module, versions_by_name},
    store::ResourceIndex,
};

impl Registry {
    /// Builds the registry. The first mistake in the handlers or their settings is returned as an
    /// [`Error::Setup`].
    pub(crate) fn new(config: &Config) -> Result<Self, Error> {
        let name = OperatorName::new(&config.name).map_err(Error::setup)?;
        for finalizer in &config.inherited_finalizers {
            name.check_inherited_finalizer(finalizer).map_err(Error::Setup)?;
        }
        let mut functions = Vec::new();
        for registration in selected_registrations(config)? {
            functions.push(Function::new(registration)?);
        }
        configure::apply(config, &mut functions)?;
        check::handlers(&functions, config)?;
        secrets::set_readable(&mut functions);

        let mut watches = Watches::read_by(config, &name, &functions)?;
        let kopf = match &config.kopf {
            Some(names) => Some(KopfKeys::new(names, &name).map_err(Error::Setup)?),
            None => None,
        };
        // The handlers for the whole process, such as `on::startup`, which have no object.
        let mut process = Vec::new();
        let mut webhooks = Vec::new();
        for function in functions {
            if function.registration.attribute.is_webhook() {
                webhooks.push(function);
            } else if let Some(id) = function.resource_id().cloned() {
                watches.add_function(&id, function);
            } else {
                process.push(function);
            }
        }
        let conversions = conversions::for_crds(&config.crds, &webhooks)?;
        let kstatus = KstatusKinds::new(config);

        let mut registry =
            Self { name, by_resource: Vec::new(), process, webhooks, conversions, kstatus, kopf };
        for ((id, view), watch) in watches.by_view {
            registry.add_watch(config, id, view, watch);
        }
        registry.set_secrecy();
        registry.link_dependencies();
        Ok(registry)
    }

    /// Adds one entry to `by_resource`. The entry's links to other watches stay empty until
    /// `link_dependencies` fills them in.
    fn add_watch(&mut self, config: &Config, id: ResourceId, view: View, watch: SharedWatch) {
        let SharedWatch { mut handlers, indexers, caches, selection } = watch;
        let makes_children =
            handlers.iter().any(|function| !function.registration.needs.children.is_empty());
        if makes_children {
            handlers.push(Function::sweeper(&id));
        }
        let spec = ResourceSpec {
            index: ResourceIndex(self.by_resource.len()),
            label: self.label_for(&id, view),
            rules: self.rules_for(config, &id, &handlers),
            optional: config.optional.contains(&id),
            id,
            view,
            view_selection: selection,
            caches,
            index_filters: indexers.iter().map(|indexer| indexer.handler.filter.clone()).collect(),
            index_types: indexers.iter().filter_map(Function::index_type).collect(),
            adopts_children: config.adopt_children,
            read: Vec::new(),
            watched: Vec::new(),
            child_kinds: Vec::new(),
            parents: Vec::new(),
        };
        self.by_resource.push(Functions {
            spec,
            handlers,
            indexers,
            followers: Vec::new(),
            watches_that_may_lag: Vec::new(),
            watches_that_may_lead: Vec::new(),
        });
    }

    /// The name of a new watch in logs and metrics: `secrets` for the first watch of that resource,
    /// and a name such as `secrets (metadata)` for a further watch.
    fn label_for(&self, id: &ResourceId, view: View) -> String {
        let plain = id.to_string();
        if self.specs().any(|earlier| earlier.label == plain) {
            format!("{id} ({})", view.word())
        } else {
            plain
        }
    }

    /// The resource's handlers and settings, in the form in which core's planner decides what to
    /// run.
    fn rules_for(&self, config: &Config, id: &ResourceId, functions: &[Function]) -> Rules {
        let mut handlers = Vec::new();
        for (position, function) in functions.iter().enumerate() {
            // The planner reorders its handlers, so `tag` keeps the function's position in
            // `functions`.
            handlers.push(Handler { tag: position, ..function.handler.clone() });
        }
        let own_crd = config.crds.iter().find(|crd| crd.id == *id);
        Rules {
            resource: id.to_string(),
            retired: config.retired.clone(),
            key: config.digest_key.as_deref().map(DigestKey::new).unwrap_or_default(),
            kopf: self.kopf.clone(),
            inherited_finalizers: config.inherited_finalizers.clone(),
            binary: binary::id,
            version: Some(id.version.as_str().into()),
            is_other_version_stored: is_other_version_stored(config, id),
            kstatus: self.kstatus.contains(id),
            status_schema: own_crd.and_then(CrdSource::status_for_planner),
            is_custom: BuiltIn::of(&id.group, &id.plural).is_none(),
            ..Rules::new(self.name.clone(), handlers)
        }
    }
}

/// Whether the operator has the resource's CRD, and that CRD stores a version other than `id`'s.
fn is_other_version_stored(config: &Config, id: &ResourceId) -> bool {
    let crds = versions_by_name(&config.crds);
    let stored = crds.get(&id.to_string()).and_then(|versions| versions.first());
    stored.is_some_and(|stored| stored.id != *id)
}

/// The registrations in the modules that `Operator::module` selects. The linker collects them in no
/// fixed order, so they are sorted into source order, which is the order in which handlers run.
fn selected_registrations(config: &Config) -> Result<Vec<Registration>, Error> {
    let mut registrations: Vec<_> = REGISTRY.iter().map(|register| register()).collect();
    for module in &config.modules {
        check_module_has_a_handler(module, &registrations)?;
    }
    registrations.retain(|registration| config.selects(registration.module()));
    registrations.sort_by_key(|registration| (registration.place, registration.function));
    Ok(registrations)
}

/// Fails if a module that `Operator::module` selects has no handler, which is most likely a typo.
fn check_module_has_a_handler(module: &str, registrations: &[Registration]) -> Result<(), Error> {
    if registrations.iter().any(|registration| is_in_module(registration.module(), module)) {
        return Ok(());
    }
    let mut message = format!("there is no handler in the module `{module}`");
    if let Some(near) = nearest(module, registrations.iter().map(Registration::module)) {
        message += &format!("; the nearest module with one is `{near}`");
    }
    Err(Error::Setup(message))
}
