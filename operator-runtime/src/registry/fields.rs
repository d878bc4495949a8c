//! Warns if a handler's option `field` names a field that the installed CRD does not have. This is
//! for CRDs that another project installs.
//!
//! A handler of a misspelt field would never run. For the operator's own CRDs, `registry/check/`
//! refuses such a field without a cluster. For other custom resources only the cluster has the
//! schema, in its OpenAPI document. That schema may be older or newer than the one the user wrote
//! for, so a missing field is only a warning.
//!
//! The OpenAPI document also lists the resource's subresources. So this file also warns if a field
//! that a webhook validates can be changed through a subresource, for which the webhook is not
//! called.

use std::collections::BTreeSet;

use operator_core::{client::Api, resource::ResourceId};
use serde_json::Value;

use super::{
    Function, Registry,
    check::subresources::{Subresource, warnings_for_pods},
};
use crate::config::{Config, schema};

/// The key under which an OpenAPI document names the kind of a request or of a schema.
const KIND_KEY: &str = "x-kubernetes-group-version-kind";

impl Registry {
    /// A warning for each field that an installed schema lacks, or that a subresource can change
    /// without a call of the webhook that validates the field. Every user may read the OpenAPI
    /// documents, so this needs no RBAC rule. A document that cannot be read gives no warning.
    pub(crate) async fn unknown_fields(&self, api: &Api, config: &Config) -> Vec<String> {
        let functions: Vec<_> = self.functions().filter(|function| has_fields(function)).collect();
        let resources: BTreeSet<_> =
            functions.iter().filter_map(|function| function.resource_id()).collect();
        let mut warnings = Vec::new();
        for function in &functions {
            warnings.extend(warnings_for_pods(function, &self.webhooks));
        }
        for id in resources {
            if !is_foreign_custom_resource(id, config) {
                continue;
            }
            let Some(document) = openapi_document(api, id).await else { continue };
            let Some(schema) = find_schema(&document, id) else { continue };
            for function in &functions {
                if function.resource_id() == Some(id) {
                    warnings.extend(warnings_for(function, id, schema));
                    warnings.extend(self.bypass_warning(function, id, &document));
                }
            }
        }
        warnings
    }

    /// A warning if `function` validates a field that the resource's `scale` or `status` can change
    /// without calling it. The document does not say which field `scale` changes, so
    /// `spec.replicas` is assumed.
    fn bypass_warning(
        &self,
        function: &Function,
        id: &ResourceId,
        document: &Value,
    ) -> Option<String> {
        let paths = document["paths"].as_object()?;
        for subresource in [Subresource::usual_scale(), Subresource::status()] {
            let ending = format!("/{}/{{name}}/{}", id.plural, subresource.name);
            if paths.keys().any(|path| path.ends_with(&ending))
                && let Some(problem) = subresource.bypasses(function, &self.webhooks)
            {
                return Some(format!("{} {problem}", function.registration.describe()));
            }
        }
        None
    }
}

/// The OpenAPI document of the resource's group and version; `None` if it cannot be read.
pub(super) async fn openapi_document(api: &Api, id: &ResourceId) -> Option<Value> {
    api.get_optional(&format!("/openapi/v3{}", id.discovery_path())).await.ok()?
}

/// Whether the function names fields of its resource. The fields of a webhook for a subresource
/// belong to another kind, such as `Scale`.
fn has_fields(function: &Function) -> bool {
    !function.handler.filter.fields.is_empty()
        && function.registration.options.subresource.is_none()
}

/// Whether a CRD other than the operator's own may define the resource.
fn is_foreign_custom_resource(id: &ResourceId, config: &Config) -> bool {
    let is_own = config.crds.iter().any(|crd| crd.id == *id);
    !is_own && id.could_be_custom() && !id.group.ends_with(".k8s.io")
}

/// The resource's schema in the OpenAPI document of its group and version. Schemas are marked with
/// a kind and not a plural, so the kind is first read from the resource's list request.
pub(super) fn find_schema<'a>(document: &'a Value, id: &ResourceId) -> Option<&'a Value> {
    let list_request = document.get("paths")?.get(id.collection_path(None))?.get("get")?;
    let kind = list_request.get(KIND_KEY)?;
    let schemas = document.pointer("/components/schemas")?.as_object()?;
    schemas.values().find(|schema| first_kind(schema) == Some(kind))
}

/// The first kind that a schema is marked with. A custom resource's schema has exactly one.
fn first_kind(schema: &Value) -> Option<&Value> {
    schema.get(KIND_KEY)?.get(0)
}

/// A warning for each field that `function` names and `schema` lacks.
fn warnings_for(function: &Function, id: &ResourceId, schema: &Value) -> Vec<String> {
    let mut warnings = Vec::new();
    for field in &function.handler.filter.fields {
        if let Some(why) = schema::rules_out(schema, field.keys()) {
            let handler = function.registration.describe();
            warnings.push(format!(
                "{handler} names the field {field}, but the installed schema of {id} {why}"
            ));
        }
    }
    warnings
}
