//! Finds a validating webhook that can be bypassed: the field that it validates can be changed
//! through a subresource, and the webhook is then not called.
//!
//! `kubectl scale` and autoscalers change `spec.replicas` through the subresource `scale`, and
//! controllers change a status through `status`. The API server does not send those requests to a
//! webhook for the resource itself, so the field needs a second webhook, for the subresource.

use operator_core::{
    resource::{ResourceId, rbac::BuiltIn},
    syntax::path::FieldPath,
};

use crate::{
    config::{CrdSource, is_same_in_any_version},
    registry::{Function, registration::Attribute},
};

/// The groups and plurals of the built-in resources that have the subresource `scale`.
const SCALABLE: [(&str, &str); 4] = [
    ("", "replicationcontrollers"),
    ("apps", "deployments"),
    ("apps", "replicasets"),
    ("apps", "statefulsets"),
];

/// A subresource, and the field of the object that a write to it changes.
pub(in crate::registry) struct Subresource {
    pub(in crate::registry) name: &'static str,
    field: FieldPath,
}

impl Subresource {
    pub(in crate::registry) fn status() -> Self {
        Self { name: "status", field: FieldPath::of(["status"]) }
    }

    /// The `scale` of the built-in resources, and of most custom resources.
    pub(in crate::registry) fn usual_scale() -> Self {
        Self { name: "scale", field: FieldPath::of(["spec", "replicas"]) }
    }

    /// The subresources of `kubectl debug` and of a resize in place.
    fn of_pods() -> [Self; 2] {
        [
            Self {
                name: "ephemeralcontainers",
                field: FieldPath::of(["spec", "ephemeralContainers"]),
            },
            Self { name: "resize", field: FieldPath::of(["spec", "containers"]) },
        ]
    }

    /// Describes the bypass and the webhook to add, if `function` validates a field that this
    /// subresource changes and none of `all` validates the subresource. The text continues a
    /// sentence that begins with the function's name.
    pub(in crate::registry) fn bypasses(
        &self,
        function: &Function,
        all: &[Function],
    ) -> Option<String> {
        let id = function.resource_id()?;
        if !validates_updates(function, id, None) {
            return None;
        }
        let fields = &function.handler.filter.fields;
        let field = fields
            .iter()
            .find(|field| field.contains(&self.field) || self.field.contains(field))?;
        let name = self.name;
        if all.iter().any(|other| validates_updates(other, id, Some(name))) {
            return None;
        }
        let ResourceId { group, version, plural } = id;
        Some(format!(
            "validates {field}, but is not asked when {} changes through the subresource `{name}`; \
             add a webhook with `#[on::validate({group:?}, {version:?}, {plural:?}, subresource = \
             {name:?})]` that takes a `&DynamicObject`",
            self.field
        ))
    }
}

/// Whether `function` validates updates of `subresource` of the resource `id`. With `None`, that is
/// updates of the resource itself.
fn validates_updates(function: &Function, id: &ResourceId, subresource: Option<&str>) -> bool {
    let options = &function.registration.options;
    function.registration.attribute == Attribute::Validate
        && function.resource_id().is_some_and(|own| is_same_in_any_version(own, id))
        && options.subresource == subresource
        && (options.operations.is_empty() || options.operations.contains(&"UPDATE"))
}

/// Fails if a subresource bypasses `function`, which is one of `all`. This covers built-in
/// resources and the operator's own CRDs. Only the cluster knows the subresources of any other
/// resource.
pub(super) fn check(
    function: &Function,
    all: &[Function],
    crds: &[CrdSource],
) -> Result<(), String> {
    let Some(id) = function.resource_id() else { return Ok(()) };
    // Deriving a CRD takes time, so that is done only for a function that validates updates of
    // particular fields.
    if !validates_updates(function, id, None) || function.handler.filter.fields.is_empty() {
        return Ok(());
    }
    let subresources = match crds.iter().find(|crd| crd.id == *id) {
        Some(crd) => of_own_crd(crd),
        None => of_built_in(id),
    };
    for subresource in subresources {
        if let Some(problem) = subresource.bypasses(function, all) {
            return Err(problem);
        }
    }
    Ok(())
}

/// A warning for each subresource of Pods that bypasses `function`, if `function` validates Pods.
/// These are only warnings, since a validator of the containers' images, say, has nothing to fear
/// from a resize.
pub(in crate::registry) fn warnings_for_pods(function: &Function, all: &[Function]) -> Vec<String> {
    if !function.resource_id().is_some_and(|id| id.group.is_empty() && id.plural == "pods") {
        return Vec::new();
    }
    Subresource::of_pods()
        .iter()
        .filter_map(|subresource| subresource.bypasses(function, all))
        .map(|problem| format!("{} {problem}", function.registration.describe()))
        .collect()
}

/// The `scale` and the `status` of a built-in resource, as far as the resource has them.
fn of_built_in(id: &ResourceId) -> Vec<Subresource> {
    let mut subresources = Vec::new();
    if SCALABLE.contains(&(id.group.as_str(), id.plural.as_str())) {
        subresources.push(Subresource::usual_scale());
    }
    if BuiltIn::of(&id.group, &id.plural).is_some_and(|built_in| built_in.may_have_status) {
        subresources.push(Subresource::status());
    }
    subresources
}

/// The subresources that one of the operator's own CRDs declares.
fn of_own_crd(crd: &CrdSource) -> Vec<Subresource> {
    let mut subresources = Vec::new();
    // A type with no valid CRD is reported when its CRD is printed or installed.
    let Ok(definition) = crd.definition() else { return subresources };
    for declared in definition.spec.versions.into_iter().filter_map(|version| version.subresources)
    {
        if let Some(scale) = declared.scale {
            // The CRD writes the path like `.spec.size`.
            let keys = scale.spec_replicas_path.trim_start_matches('.').split('.');
            subresources.push(Subresource { name: "scale", field: FieldPath::of(keys) });
        }
        if declared.status.is_some() {
            subresources.push(Subresource::status());
        }
    }
    subresources
}
