//! The types that `Operator::crd` registers.

use std::{any::TypeId, collections::BTreeMap};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, core::ApiResource};
use operator_core::{resource::ResourceId, schema::make_exact, syntax::path::FieldPath};
use serde_json::{Value, json};

use super::schema;
use crate::{Error, error::short_name, panic};

pub(crate) struct CrdSource {
    pub(crate) type_name: String,
    pub(crate) type_id: TypeId,
    pub(crate) kind: String,
    pub(crate) id: ResourceId,
    generate: fn() -> CustomResourceDefinition,
}

impl CrdSource {
    pub(crate) fn of<K: CustomResourceExt + 'static>() -> Self {
        let ApiResource { group, version, plural, kind, .. } = K::api_resource();
        let id = ResourceId::new(&group, &version, &plural);
        Self {
            type_name: short_name::<K>(),
            type_id: TypeId::of::<K>(),
            kind,
            id,
            generate: K::crd,
        }
    }

    pub(crate) fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::Setup(format!("`{}` has no CRD that Kubernetes would accept: {why}", self.type_name))
    }

    /// The reason why the schema cannot have this field, if it cannot.
    pub(crate) fn rules_out(&self, field: &FieldPath) -> Option<String> {
        let in_schema =
            !["apiVersion", "kind", "metadata"].contains(&field.keys().first()?.as_str());
        let definition = self.definition().ok().filter(|_| in_schema)?;
        let validation = json!(definition.spec.versions.first()?.schema);
        let why = schema::rules_out(&validation["openAPIV3Schema"], field.keys())?;
        Some(format!("the schema of `{}` {why}", self.type_name))
    }

    /// The schema as kube derives it.
    pub(crate) fn derived_schema(&self) -> Option<Value> {
        Some(
            json!(panic::catch(self.generate).ok()?.spec.versions.first()?.schema)
                .get_mut("openAPIV3Schema")?
                .take(),
        )
    }

    /// The status's schema, if it has variants that a merge must not mix.
    pub(crate) fn status_with_enums(&self) -> Option<Value> {
        let status = self.derived_schema()?.pointer_mut("/properties/status")?.take();
        let text = status.to_string();
        ["\"oneOf\":", "\"anyOf\":", "\"not\":"]
            .iter()
            .any(|keyword| text.contains(keyword))
            .then_some(status)
    }

    pub(crate) fn definition(&self) -> Result<CustomResourceDefinition, Error> {
        let derived = panic::catch(self.generate)
            .map_err(|panic| self.refuse(schema::explain_panic(&panic)))?;
        let mut definition = json!(derived);
        for version in definition["spec"]["versions"].as_array_mut().into_iter().flatten() {
            if let Some(root) = version.pointer_mut("/schema/openAPIV3Schema") {
                make_exact(root);
                schema::check(root, "").map_err(|why| self.refuse(why))?;
            }
        }
        serde_json::from_value(definition).map_err(|why| self.refuse(why))
    }
}

/// The versions of each kind by its CRD's name, with the stored one first.
pub(crate) fn versions_by_name(sources: &[CrdSource]) -> BTreeMap<String, Vec<&CrdSource>> {
    let mut kinds: BTreeMap<_, Vec<&CrdSource>> = BTreeMap::new();
    for source in sources {
        let versions = kinds.entry(source.id.to_string()).or_default();
        if versions.iter().all(|known| known.type_id != source.type_id) {
            versions.push(source);
        }
    }
    kinds
}
