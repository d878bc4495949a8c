//! Decides which watches an operator needs, while `Registry::new` builds the registry.
//!
//! All functions that use a resource share one watch of it, unless some function wants other
//! objects or less of each object. For example, a `Cache<PartialObjectMeta<Secret>>` gets a watch
//! of metadata only, and a cache that `Operator::cache` has narrowed gets a watch with those
//! selectors. A [`View`] names the purpose of a watch, and a resource has at most one watch for
//! each view.

use std::collections::BTreeMap;

use operator_core::{client::Selection, name::OperatorName, resource::ResourceId};

use super::Function;
use crate::{
    Error,
    cluster::View,
    config::{CacheKey, CacheOptions, Config},
};

/// One watch, and the functions and caches that use it.
#[derive(Default)]
pub(super) struct SharedWatch {
    pub(super) handlers: Vec<Function>,
    /// The `on::index` functions.
    pub(super) indexers: Vec<Function>,
    /// The `Cache`s and `watches(..)` that the watch fills.
    pub(super) caches: Vec<CacheKey>,
    /// What the API server is asked for. The handlers' selectors may narrow this later.
    pub(super) selection: Selection,
}

/// The watches that are known so far.
pub(super) struct Watches {
    pub(super) by_view: BTreeMap<(ResourceId, View), SharedWatch>,
    /// The resources of which every object is stored whole anyway. A second watch of only their
    /// metadata would save nothing.
    stored_whole: Vec<ResourceId>,
}

impl Watches {
    /// Starts the list with the watches that `functions` read other objects from, as through a
    /// `Cache`. [`add_function`](Self::add_function) adds the watch of a function's own objects.
    pub(super) fn read_by(
        config: &Config,
        operator: &OperatorName,
        functions: &[Function],
    ) -> Result<Self, Error> {
        let mut watches =
            Self { by_view: BTreeMap::new(), stored_whole: stored_whole(config, functions) };
        for (cache, options) in &config.caches {
            watches
                .add_narrowed_cache(cache, options, functions)
                .map_err(|why| Error::Setup(format!("`.cache()` of {}: {why}", cache.id)))?;
        }
        for function in functions {
            watches.add_reads_of(function, config);
            for id in &function.registration.needs.member_kinds {
                watches.get_or_add(id, View::Members).selection =
                    Selection { labels: operator.member_label(), ..Selection::default() };
            }
        }
        // With a pattern or a selector, the operator must follow namespaces as they come and go.
        if config.namespaces.fixed().is_none() {
            let watch = watches.get_or_add(&ResourceId::namespaces(), View::Scope);
            watch.selection.labels.clone_from(&config.namespaces.selector);
        }
        Ok(watches)
    }

    /// Adds a handler or an indexer of the resource `id`.
    pub(super) fn add_function(&mut self, id: &ResourceId, function: Function) {
        let view =
            if needs_only_metadata(&function) { self.metadata_view(id) } else { View::Whole };
        let watch = self.get_or_add(id, view);
        if function.index_type().is_some() {
            watch.indexers.push(function);
        } else {
            watch.handlers.push(function);
        }
    }

    /// Adds the watch for a cache that `Operator::cache` has narrowed with selectors.
    fn add_narrowed_cache(
        &mut self,
        cache: &CacheKey,
        options: &CacheOptions,
        functions: &[Function],
    ) -> Result<(), String> {
        let (labels, fields) = options.selectors()?;
        if !functions.iter().flat_map(Function::caches).any(|used| used == cache) {
            let why = "no handler has a `Cache` or a `watches(..)` of this type; name the same \
                       type in both, with or without `PartialObjectMeta`";
            return Err(why.into());
        }
        let metadata_only = cache.metadata_only;
        let watch = self.get_or_add(&cache.id, View::Narrowed { metadata_only });
        watch.selection =
            Selection { labels: labels.to_string(), fields: fields.to_string(), metadata_only };
        watch.caches.push(cache.clone());
        Ok(())
    }

    /// Adds the watches for a function's `Cache`s, `watches(..)`, `Children` and `Refs`.
    fn add_reads_of(&mut self, function: &Function, config: &Config) {
        for cache in function.caches() {
            // `add_narrowed_cache` has already added the watch of a narrowed cache.
            if config.narrows(cache) {
                continue;
            }
            let view =
                if cache.metadata_only { self.metadata_view(&cache.id) } else { View::Whole };
            self.get_or_add(&cache.id, view).caches.push(cache.clone());
        }
        let needs = &function.registration.needs;
        for id in &needs.children {
            self.get_or_add(id, View::Whole);
        }
        if function.follows_references() {
            for id in &needs.references {
                self.get_or_add(id, View::References);
            }
        }
    }

    /// The view for a reader that needs only the metadata of a resource.
    fn metadata_view(&self, id: &ResourceId) -> View {
        if self.stored_whole.contains(id) { View::Whole } else { View::Metadata }
    }

    fn get_or_add(&mut self, id: &ResourceId, view: View) -> &mut SharedWatch {
        self.by_view.entry((id.clone(), view)).or_insert_with(|| {
            let selection =
                Selection { metadata_only: view != View::Whole, ..Selection::default() };
            SharedWatch { selection, ..SharedWatch::default() }
        })
    }
}

/// The resources of which some cache or function needs every object, and needs each object whole.
fn stored_whole(config: &Config, functions: &[Function]) -> Vec<ResourceId> {
    let mut resources = Vec::new();
    for function in functions {
        for cache in function.caches() {
            if !cache.metadata_only && !config.narrows(cache) {
                resources.push(cache.id.clone());
            }
        }
        if let Some(id) = function.watched_resource()
            && function.handler.filter.selects_all()
            && !needs_only_metadata(function)
        {
            resources.push(id.clone());
        }
    }
    resources
}

/// Whether a watch of metadata is enough for the function. That can be so only for an `on::index`
/// function. For a handler, the operator detects edits by a digest of the whole object, even if the
/// handler takes a `PartialObjectMeta`.
fn needs_only_metadata(function: &Function) -> bool {
    let filter = &function.handler.filter;
    let reads_fields = !filter.fields.is_empty() || !filter.field_selector.is_empty();
    function.index_type().is_some() && function.registration.metadata_only && !reads_fields
}
