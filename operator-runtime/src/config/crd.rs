//! The Rust types that `Operator::crd` registers, and the CRDs that kube derives from them.
//!
//! kube's derive panics on some enums. So the CRD is derived only when it is needed, and a panic
//! becomes an error that says how to change the type.

use std::{any::TypeId, collections::BTreeMap, fmt::Display};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSONSchemaProps,
};
use kube::{CustomResourceExt, core::ApiResource};
use operator_core::{
    resource::ResourceId,
    schema::{Probed, add_aliases, make_exact},
    syntax::path::FieldPath,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{schema, structural};
use crate::{Error, error::short_name, panic};

/// The fields that every object has, whether or not its CRD's schema lists them.
const IMPLICIT_FIELDS: [&str; 3] = ["apiVersion", "kind", "metadata"];

/// The keywords with which a schema describes the variants of an enum.
const VARIANT_KEYWORDS: [&str; 3] = ["oneOf", "anyOf", "not"];

/// A `#[derive(CustomResource)]` type, which is one version of one CRD.
pub(crate) struct CrdSource {
    /// The Rust type's name, for error messages.
    pub(crate) type_name: String,
    pub(crate) type_id: TypeId,
    pub(crate) kind: String,
    pub(crate) id: ResourceId,
    /// Makes a CRD with only this version. It may panic.
    derive: fn() -> CustomResourceDefinition,
    /// Finds each `#[serde(alias)]` of the type's fields, which the derived CRD lacks. It does so
    /// by calling the type's `Deserialize` with a *probe*, a deserializer that has no real data.
    probed: Probed,
}

impl CrdSource {
    pub(crate) fn of<K: CustomResourceExt + DeserializeOwned + 'static>() -> Self {
        let ApiResource { group, version, plural, kind, .. } = K::api_resource();
        Self {
            type_name: short_name::<K>(),
            type_id: TypeId::of::<K>(),
            kind,
            id: ResourceId::new(&group, &version, &plural),
            derive: K::crd,
            probed: Probed::of::<K>(),
        }
    }

    /// The CRD for this version, with its schema corrected by `make_exact` and then checked.
    pub(crate) fn definition(&self) -> Result<CustomResourceDefinition, Error> {
        let mut definition = panic::catch(self.derive)
            .map_err(|panic| self.refuse(structural::explain_panic(&panic)))?;
        for version in &mut definition.spec.versions {
            let Some(validation) = &mut version.schema else { continue };
            let Some(derived) = &validation.open_api_v3_schema else { continue };
            let mut schema = self.with_aliases(derived);
            if let Some(scale) = version.subresources.as_ref().and_then(|it| it.scale.as_ref()) {
                self.check_scale_has_no_alias(&scale.spec_replicas_path)?;
            }
            make_exact(&mut schema);
            structural::check(&schema).map_err(|why| self.refuse(why))?;
            let corrected = serde_json::from_value(schema).map_err(|why| self.refuse(why))?;
            validation.open_api_v3_schema = Some(corrected);
        }
        Ok(definition)
    }

    /// Refuses an alias on the field that the `scale` subresource changes. The CRD names only one
    /// path for that field, so `kubectl scale` and autoscalers could not scale an object that uses
    /// the other name.
    fn check_scale_has_no_alias(&self, replicas_path: &str) -> Result<(), Error> {
        let path = FieldPath::of(replicas_path.split('.').skip(1));
        let Some(other) = self.other_names(&path).pop() else { return Ok(()) };
        Err(self.refuse(format!(
            "an object with {other} could not be scaled through {path}; rename that field in a new \
             version of the CRD, and not with an alias"
        )))
    }

    /// The `derived` schema as JSON, with a field added for each `#[serde(alias)]`.
    fn with_aliases(&self, derived: &JSONSchemaProps) -> Value {
        let mut schema = json!(derived);
        // A hand-written `Deserialize` may panic at the probe's errors. The aliases that have been
        // found until then stay.
        let _ = panic::catch(|| add_aliases(&mut schema, self.probed));
        schema
    }

    /// The error for a type from which no valid CRD can be made.
    pub(crate) fn refuse(&self, why: impl Display) -> Error {
        Error::Setup(format!("`{}` has no CRD that Kubernetes would accept: {why}", self.type_name))
    }

    /// Says why no object of this type can have `field`. Returns `None` if an object can have it,
    /// and also if the type has no valid CRD, which [`definition`](Self::definition) reports.
    pub(crate) fn rules_out(&self, field: &FieldPath) -> Option<String> {
        let top_level_key = field.keys().first()?;
        if IMPLICIT_FIELDS.contains(&top_level_key.as_str()) {
            return None;
        }
        let definition = self.definition().ok()?;
        let why = schema::rules_out(&json!(first_schema(&definition)?), field.keys())?;
        Some(format!("the schema of `{}` {why}", self.type_name))
    }

    /// The other paths under which an object can have `field`, because of `#[serde(alias)]`.
    pub(crate) fn other_names(&self, field: &FieldPath) -> Vec<FieldPath> {
        let Some(schema) = self.derived_schema() else { return Vec::new() };
        schema::other_names(&schema, field.keys())
    }

    /// The schema as kube derives it, with the aliases but without the corrections of `make_exact`.
    pub(crate) fn derived_schema(&self) -> Option<Value> {
        let definition = panic::catch(self.derive).ok()?;
        Some(self.with_aliases(first_schema(&definition)?))
    }

    /// Whether the type's own status has a list of conditions, which a handler could return.
    pub(crate) fn has_conditions_in_status(&self) -> bool {
        let schema = self.derived_schema();
        schema.is_some_and(|schema| {
            schema.pointer("/properties/status/properties/conditions").is_some()
        })
    }

    /// The status's schema, if the status contains an enum, an alias or a map. The planner then
    /// needs the schema to merge a handler's result into the stored status. Without it, the status
    /// could end up with the fields of two variants, or with two names of one field. The schema
    /// also tells a map, from which single keys can be removed, from a struct.
    pub(crate) fn status_for_planner(&self) -> Option<Value> {
        let status = self.derived_schema()?.pointer_mut("/properties/status")?.take();
        if has_variants(&status) || has_a_map(&status) { Some(status) } else { None }
    }
}

/// The schema of the only version of a derived CRD.
fn first_schema(definition: &CustomResourceDefinition) -> Option<&JSONSchemaProps> {
    definition.spec.versions.first()?.schema.as_ref()?.open_api_v3_schema.as_ref()
}

/// Whether `schema` describes a map, or a struct with a map in it at any depth.
fn has_a_map(schema: &Value) -> bool {
    let mut fields = schema["properties"].as_object().into_iter().flatten();
    schema["additionalProperties"].is_object() || fields.any(|(_, field)| has_a_map(field))
}

/// Whether one of [`VARIANT_KEYWORDS`] occurs anywhere in `schema`.
fn has_variants(schema: &Value) -> bool {
    match schema {
        Value::Object(members) => members
            .iter()
            .any(|(key, inner)| VARIANT_KEYWORDS.contains(&key.as_str()) || has_variants(inner)),
        Value::Array(items) => items.iter().any(has_variants),
        _ => false,
    }
}

/// Groups the types by their CRD's name, such as `backups.example.com`. Each group is in the order
/// of the calls to `Operator::crd`, so the stored version is first. A repeated type counts once.
pub(crate) fn versions_by_name(sources: &[CrdSource]) -> BTreeMap<String, Vec<&CrdSource>> {
    let mut crds: BTreeMap<_, Vec<&CrdSource>> = BTreeMap::new();
    for source in sources {
        let versions = crds.entry(source.id.to_string()).or_default();
        if versions.iter().all(|known| known.type_id != source.type_id) {
            versions.push(source);
        }
    }
    crds
}

/// Whether two IDs name the same resource, perhaps in different versions.
pub(crate) fn is_same_in_any_version(one: &ResourceId, other: &ResourceId) -> bool {
    one.group == other.group && one.plural == other.plural
}
