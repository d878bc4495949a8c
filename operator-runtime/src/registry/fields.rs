//! Holds handlers' fields against the schemas of other people's CRDs.

use std::collections::BTreeSet;

use operator_core::client::Api;

use super::{Function, Registry};
use crate::config::{Config, schema};

impl Registry {
    /// A warning for each field that an installed schema lacks. Any user may read the OpenAPI
    /// document, and one that cannot be read is passed over.
    pub(crate) async fn unknown_fields(&self, api: &Api, config: &Config) -> Vec<String> {
        let with_fields = || {
            let is_own = |function: &Function| function.registration.options.subresource.is_none();
            self.functions().filter(move |function| {
                !function.handler.filter.fields.is_empty() && is_own(function)
            })
        };
        let ids: BTreeSet<_> = with_fields().filter_map(Function::resource_id).collect();
        let is_others = |id: &&_| config.crds.iter().all(|crd| crd.id != **id);
        let mut warnings = Vec::new();
        for id in ids
            .into_iter()
            .filter(is_others)
            .filter(|id| id.could_be_custom() && !id.group.ends_with(".k8s.io"))
        {
            let Ok(Some(document)) =
                api.get_optional(&format!("/openapi/v3{}", id.discovery_path())).await
            else {
                continue;
            };
            let kind = &document["paths"][id.collection_path(None)]["get"]["x-kubernetes-group-version-kind"];
            let mut schemas = document["components"]["schemas"]
                .as_object()
                .into_iter()
                .flatten()
                .map(|(_, schema)| schema);
            let Some(root) = schemas.find(|schema| {
                kind.is_object() && schema["x-kubernetes-group-version-kind"][0] == *kind
            }) else {
                continue;
            };
            for function in with_fields().filter(|function| function.resource_id() == Some(id)) {
                for field in &function.handler.filter.fields {
                    warnings.extend(schema::rules_out(root, field.keys()).map(|why| {
                        format!(
                            "{} names the field {field}, but the installed schema of {id} {why}",
                            function.registration.describe()
                        )
                    }));
                }
            }
        }
        warnings
    }
}
