//! Finds the fields that the operator's own CRD has and the CRD in the cluster lacks. Start-up and
//! `doctor` report them.
//!
//! If a release is deployed before its CRD, the API server silently prunes each field that is new.
//! The installed schema is read from the server's OpenAPI documents. Every user may read those, so
//! the operator needs no access to CRDs.

use operator_core::{
    client::Api,
    plan::{CrdChange, lost_fields},
    resource::ResourceId,
};
use serde_json::Value;

use super::fields::{find_schema, openapi_document};

/// How many of the missing fields a message names.
const NAMES_SHOWN: usize = 10;

/// Compares the installed CRD of `id` with the CRD `wanted`, version by version. Returns a text
/// such as `v1 lacks spec.size`, or `None` if nothing is missing. A version that is not served, or
/// whose schema cannot be read, is skipped.
pub(crate) async fn stale_crd(api: &Api, id: &ResourceId, wanted: &Value) -> Option<String> {
    let mut lacking = Vec::new();
    for version in wanted["spec"]["versions"].as_array()? {
        let Some(name) = version["name"].as_str() else { continue };
        let id = ResourceId { version: name.to_owned(), ..id.clone() };
        let Some(document) = openapi_document(api, &id).await else { continue };
        let Some(installed_schema) = find_schema(&document, &id) else { continue };
        let Some(wanted_schema) = CrdChange::schema(wanted, name) else { continue };

        let mut missing = Vec::new();
        if version["subresources"]["status"].is_object() && !has_status_path(&document, &id) {
            missing.push("the status subresource".to_owned());
        }
        missing.extend(lost_fields(installed_schema, wanted_schema));
        if missing.len() > NAMES_SHOWN {
            let more = missing.split_off(NAMES_SHOWN).len();
            missing.push(format!("and {more} more"));
        }
        if !missing.is_empty() {
            lacking.push(format!("{name} lacks {}", missing.join(", ")));
        }
    }
    if lacking.is_empty() { None } else { Some(lacking.join("; ")) }
}

/// Whether the OpenAPI document has requests for the resource's status subresource.
fn has_status_path(document: &Value, id: &ResourceId) -> bool {
    let ending = format!("/{}/{{name}}/status", id.plural);
    let Some(paths) = document["paths"].as_object() else { return false };
    paths.keys().any(|path| path.ends_with(&ending))
}
