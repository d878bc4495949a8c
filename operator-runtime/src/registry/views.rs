//! Which watches an operator needs. A resource has one, unless some reader wants other objects or
//! less of each.

use std::collections::BTreeMap;

use operator_core::{client::Selection, resource::ResourceId};

use super::Function;
use crate::{
    Error,
    cluster::View,
    config::{CacheKey, Config},
};

/// One watch, and those who use it.
#[derive(Default)]
pub(super) struct SharedWatch {
    /// The handlers and the indexers.
    pub(super) functions: Vec<Function>,
    pub(super) caches: Vec<CacheKey>,
    pub(super) selection: Selection,
}

pub(super) struct Watches {
    pub(super) by_view: BTreeMap<(ResourceId, View), SharedWatch>,
    /// The resources of which every object is stored whole, so that a watch of their metadata would
    /// save nothing.
    cached_whole: Vec<ResourceId>,
}

impl Watches {
    /// The watches that `functions` read. [`add`](Self::add) adds those that they handle.
    pub(super) fn new(config: &Config, functions: &[Function]) -> Result<Self, Error> {
        let caches = || functions.iter().flat_map(Function::caches);
        let is_narrowed = |cache: &CacheKey| config.caches.iter().any(|(known, _)| known == cache);
        let takes_all = |function: &&Function| {
            function.handler.filter.selects_all()
                && !function.registration.attribute.is_webhook()
                && !indexes_metadata(function)
        };
        let whole = caches()
            .filter(|cache| !cache.metadata_only && !is_narrowed(cache))
            .map(|cache| &cache.id);
        let handled = functions.iter().filter(takes_all).filter_map(Function::resource_id);
        let mut watches = Self {
            by_view: BTreeMap::new(),
            cached_whole: whole.chain(handled).cloned().collect(),
        };
        for (cache, options) in &config.caches {
            let refuse = |why: String| Error::Setup(format!("`.cache()` of {}: {why}", cache.id));
            let (labels, fields) = options.selectors().map_err(refuse)?;
            if caches().all(|used| used != cache) {
                let why = "no handler has a `Cache` or a `watches(..)` of this type; name the \
                           same type in both, with or without `PartialObjectMeta`";
                return Err(refuse(why.into()));
            }
            let metadata_only = cache.metadata_only;
            let watch = watches.of(&cache.id, View::Narrowed { metadata_only });
            watch.selection =
                Selection { labels: labels.to_string(), fields: fields.to_string(), metadata_only };
            watch.caches.push(cache.clone());
        }
        for cache in caches().filter(|cache| !is_narrowed(cache)) {
            watches
                .of(&cache.id, watches.view(&cache.id, cache.metadata_only))
                .caches
                .push(cache.clone());
        }
        for id in functions.iter().flat_map(|function| &function.registration.needs.children) {
            watches.of(id, View::Whole);
        }
        for function in functions.iter().filter(|function| function.follows_references()) {
            for id in &function.registration.needs.references {
                watches.of(id, View::References);
            }
        }
        if config.namespaces.fixed().is_none() {
            watches
                .of(&ResourceId::namespaces(), View::Scope)
                .selection
                .labels
                .clone_from(&config.namespaces.selector);
        }
        Ok(watches)
    }

    pub(super) fn add(&mut self, id: &ResourceId, function: Function) {
        self.of(id, self.view(id, indexes_metadata(&function))).functions.push(function);
    }

    fn view(&self, id: &ResourceId, metadata_only: bool) -> View {
        if metadata_only && !self.cached_whole.contains(id) { View::Metadata } else { View::Whole }
    }

    fn of(&mut self, id: &ResourceId, view: View) -> &mut SharedWatch {
        let selection = Selection { metadata_only: view != View::Whole, ..Selection::default() };
        self.by_view
            .entry((id.clone(), view))
            .or_insert_with(|| SharedWatch { selection, ..SharedWatch::default() })
    }
}

/// A handler's record has digests of the whole object, so only an indexer can do without the rest.
fn indexes_metadata(Function { registration, handler, .. }: &Function) -> bool {
    let reads_fields =
        !handler.filter.fields.is_empty() || !handler.filter.field_selector.is_empty();
    registration.index.is_some() && registration.metadata_only && !reads_fields
}
