//! Why a resource is watched, and so which of its objects the operator needs.
//!
//! A resource is watched because it has handlers or indexes, because a handler reads it, or because
//! handlers make children of its kind. The registry sums those reasons up in a [`ResourceSpec`] at
//! start-up. The watch gets two filters from the spec, and neither may hide an object that some
//! handler needs:
//!
//! - [`ResourceSpec::server_selection`] gives the selectors that are sent to the API server.
//! - [`ResourceSpec::is_relevant`] and [`ResourceSpec::is_needed`] say which of the objects that
//!   arrive are stored.

use std::{any::TypeId, cell::LazyCell, collections::BTreeSet};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use operator_core::{
    children::ParentLink,
    client::{Api, Selection},
    failure::{Cause, Failure},
    json::raw::RawObject,
    object::Object,
    planner::{Filter, HandlerKind, Rules},
    resource::ResourceId,
    syntax::{field_selector::FieldSelector, selector::Selector},
};

use crate::{config::CacheKey, ownership::Ownership, store::ResourceIndex};

/// What a watch of a resource is for. A resource can have one watch for each view.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum View {
    /// Handlers, children, and the caches and indexes of whole objects.
    Whole,
    /// Caches and indexes of `PartialObjectMeta`.
    Metadata,
    /// A cache that `Operator::cache` has narrowed with selectors.
    Narrowed { metadata_only: bool },
    /// The objects that handlers read through `Refs`. They are in `Resource::references`, and the
    /// store stays empty.
    References,
    /// The pods or the PersistentVolumeClaims of StatefulSets, which the `Members` extractor has
    /// labelled.
    Members,
    /// The Namespaces that may be in the operator's scope.
    Scope,
}

impl View {
    /// The view's name in [`ResourceSpec::label`].
    pub(crate) fn word(self) -> &'static str {
        match self {
            Self::Whole => "whole",
            Self::Metadata => "metadata",
            Self::Narrowed { metadata_only: false } => "cache",
            Self::Narrowed { metadata_only: true } => "metadata cache",
            Self::References => "references",
            Self::Members => "members",
            Self::Scope => "scope",
        }
    }
}

/// What the handlers need from one watch of a resource. It does not depend on the cluster.
#[derive(Clone)]
pub(crate) struct ResourceSpec {
    pub(crate) index: ResourceIndex,
    pub(crate) id: ResourceId,
    pub(crate) view: View,
    /// The watch's name in the log, on `/readyz` and in metrics. A second watch of a resource has
    /// its view in the name.
    pub(crate) label: String,
    /// What the view itself asks the server for, such as the selectors of `Operator::cache`.
    /// [`server_selection`](Self::server_selection) may narrow this by the handlers' selectors.
    pub(crate) view_selection: Selection,
    /// The resource's handlers and their options, in the form in which core decides what to run.
    pub(crate) rules: Rules,
    /// The filters of the resource's `on::index` functions.
    pub(crate) index_filters: Vec<Filter>,
    /// The types that those functions declare.
    pub(crate) index_types: Vec<TypeId>,
    /// Resources that this resource's handlers read through a `Cache` or an `Index`.
    pub(crate) read: Vec<ResourceIndex>,
    /// Resources that this resource's reconcilers have a `watches(..)` on, or that `Members` reads.
    pub(crate) watched: Vec<ResourceIndex>,
    /// Resources that this resource's handlers make children of.
    pub(crate) child_kinds: Vec<ResourceIndex>,
    /// The `Cache`s and `watches(..)` that this watch serves. They need every object that the
    /// server sends.
    pub(crate) caches: Vec<CacheKey>,
    /// The resources whose handlers make children of this kind.
    pub(crate) parents: Vec<ResourceId>,
    /// An object whose controller is of a kind in `parents` counts as a child, even without the
    /// operator's label and annotation.
    pub(crate) adopts_children: bool,
    /// The operator works even if the resource is not installed.
    pub(crate) optional: bool,
}

impl ResourceSpec {
    /// The filters of all handlers and index functions.
    fn filters(&self) -> impl Iterator<Item = &Filter> {
        self.rules.filters().chain(&self.index_filters)
    }

    pub(crate) fn has_handler(&self, is_kind: impl Fn(&HandlerKind) -> bool) -> bool {
        self.rules.handlers.iter().any(|handler| is_kind(&handler.kind))
    }

    /// Whether the resource has handlers, so that workers take its objects.
    pub(crate) fn is_handled(&self) -> bool {
        !self.rules.handlers.is_empty()
    }

    /// Whether every object that the server sends is needed.
    pub(crate) fn is_cached(&self) -> bool {
        !self.caches.is_empty() || matches!(self.view, View::Scope | View::Members)
    }

    /// Whether some handler makes children of this kind.
    pub(crate) fn is_child_kind(&self) -> bool {
        !self.parents.is_empty()
    }

    /// Whether some handler makes children of this kind, and could pace their restarts.
    pub(crate) fn has_paceable_children(&self) -> bool {
        self.is_child_kind() && self.id.is_workload()
    }

    /// Whether a replica that takes a Lease must list the resource again, to see everything that
    /// the previous holder wrote.
    pub(crate) fn relists_on_takeover(&self) -> bool {
        self.is_handled() || self.is_child_kind()
    }

    /// The narrowest selectors that hide no object that we need.
    pub(crate) fn server_selection(&self) -> Selection {
        let mut selection = self.view_selection.clone();
        // A cache needs every object. And some handlers, such as a delete handler, need the
        // operator to see an object that stops matching their filters, which a selector would hide.
        if self.is_cached() || self.rules.follows_unmatched_objects() {
            return selection;
        }
        if self.is_child_kind() {
            // A selector cannot say "children, or what a handler selects". So the watch selects by
            // the children's label only if no other object is needed.
            let has_filters = self.filters().next().is_some();
            if !has_filters && !self.adopts_children {
                selection.labels = self.rules.operator.parent_label().into();
            }
        } else {
            let labels = self.filters().map(|filter| &filter.labels);
            let fields = self.filters().map(|filter| &filter.field_selector);
            selection.labels = Selector::common(labels).to_string();
            selection.fields = FieldSelector::common(fields).to_string();
        }
        selection
    }

    /// Asks the server about each field selector. Returns the message for the first selector that
    /// the server does not support, if any.
    ///
    /// The selectors that the watch does not send are checked too. Otherwise, removing one handler
    /// could cause another handler's selector to be sent, and break the watch.
    pub(crate) async fn unsupported_fields(
        &self,
        api: &Api,
        namespace: Option<&str>,
    ) -> Result<Option<String>, Failure> {
        let mut selectors: BTreeSet<_> =
            self.filters().map(|filter| filter.field_selector.to_string()).collect();
        selectors.insert(self.server_selection().fields);
        selectors.remove("");
        let collection = self.id.collection_path(namespace);
        for fields in selectors {
            // The made-up name makes the request cheap: the server validates the selector, looks up
            // one object, and scans nothing.
            let probe = Selection::by_fields(format!("metadata.name=none,{fields}"));
            match api.page(&probe.url(&collection, &[("limit", "1")])).await {
                Ok(_) => {}
                Err(failure) if *failure.cause() == Cause::Invalid => {
                    return Ok(Some(self.explain_unsupported(&fields, &failure)));
                }
                Err(failure) => return Err(failure),
            }
        }
        Ok(None)
    }

    /// The error message for the field selector `fields`, which the server has refused.
    fn explain_unsupported(&self, fields: &str, failure: &Failure) -> String {
        let place = if self.view_selection.fields == fields {
            "`.cache()`"
        } else {
            "a handler's `fields`"
        };
        let other_fix =
            if self.rules.is_custom { ", or list it in the CRD's `selectableFields`" } else { "" };
        format!(
            "{} cannot be selected by \"{fields}\": {}; take that field out of {place}{other_fix}",
            self.id,
            failure.message()
        )
    }

    /// Whether the operator has any use for an object, whichever replica handles it. `kind` is the
    /// object's kind, which the items of a list lack.
    pub(crate) fn is_relevant(&self, object: &RawObject<'_>, kind: &str) -> bool {
        if self.is_cached() || self.filters().any(Filter::selects_all) {
            return true;
        }
        let labels = object.strings("labels");
        let annotations = object.strings("annotations");
        // Only a field selector needs the whole object to be parsed.
        let parsed = LazyCell::new(|| Object::parse(&object.compact(&self.id.api_version(), kind)));
        let is_selected = self.filters().any(|filter| {
            filter.labels.matches(|key| labels.get(key))
                && filter.annotations.matches(|key| annotations.get(key))
                && filter.field_selector.matches(|key| parsed.part(key))
        });
        if is_selected || self.may_be_child(object) {
            return true;
        }
        // An object that no longer matches is still needed if it has the operator's finalizer, or
        // the annotation with the handlers' progress.
        let operator = &self.rules.operator;
        self.is_handled()
            && (object.has_finalizer(operator.finalizer())
                || annotations.get(operator.record()).is_some())
    }

    /// Whether this replica must store an object that [`is_relevant`](Self::is_relevant). With
    /// `--shards`, a replica handles only some of the objects, and needs only those and their
    /// children.
    pub(crate) fn is_needed(
        &self,
        ownership: &Ownership,
        uid: &str,
        parent: Option<&ParentLink>,
    ) -> bool {
        // Caches and indexes are complete on every replica.
        if self.is_cached() || !self.index_filters.is_empty() {
            return true;
        }
        if self.is_handled() && ownership.covers(uid) {
            return true;
        }
        let Some(parent) = parent else { return false };
        // A child with no controller is linked to its parent by name. A new parent of that name may
        // adopt the child, and that parent can be in any shard.
        parent.name.is_some() || ownership.covers(&parent.uid)
    }

    /// A quick test of whether an object has the label or the annotation that the operator puts on
    /// its children, or could be adopted. Only `Resource::child_meta`, which parses the object,
    /// knows for sure.
    pub(crate) fn may_be_child(&self, object: &RawObject<'_>) -> bool {
        if !self.is_child_kind() {
            return false;
        }
        let operator = &self.rules.operator;
        object.strings("labels").get(operator.parent_label()).is_some()
            || object.strings("annotations").get(operator.mark()).is_some()
            || (self.adopts_children && self.has_controller_in_parent_group(object))
    }

    /// Whether the object's controller is in the API group of one of `parents`.
    fn has_controller_in_parent_group(&self, object: &RawObject<'_>) -> bool {
        let Some(json) = object.meta_json("ownerReferences") else { return false };
        // The API server validates owner references, so in practice only `null` fails here.
        let Ok(owners) = serde_json::from_slice::<Vec<OwnerReference>>(json.as_bytes()) else {
            return false;
        };
        owners.iter().any(|owner| {
            // The core group's `apiVersion` is a bare `v1`.
            let group = owner.api_version.split_once('/').map_or("", |(group, _)| group);
            owner.controller == Some(true) && self.parents.iter().any(|id| id.group == group)
        })
    }
}
