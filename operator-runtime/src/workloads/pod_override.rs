//! `PodOverride`, the field by which the author of a spec adjusts the operator's pods.

use std::borrow::Cow;

use k8s_openapi::api::core::v1::PodTemplateSpec;
use operator_core::workloads::pod_override;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::Permanent;

/// A field for a spec: a strategic merge patch for the pod template, as `kubectl patch` takes it.
///
/// It is untyped in the CRD, which a typed pod template would make hundreds of KB larger. Whoever
/// can write the field can run any container, with any ServiceAccount of the namespace.
///
/// ```
/// # use k8s_openapi::api::core::v1::PodTemplateSpec;
/// # use operator_runtime::{prelude::*, workloads::PodOverride};
/// # fn main() -> Result<()> {
/// let from_spec: PodOverride = serde_json::from_value(json!({"spec": {"nodeSelector": {"disk": "ssd"}}}))?;
/// let mut template = PodTemplateSpec::default();
/// from_spec.apply_to(&mut template)?;
/// assert_eq!(json!(template)["spec"]["nodeSelector"]["disk"], "ssd");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct PodOverride(Map<String, Value>);

impl PodOverride {
    /// Patches `template`. Call it last, once the template is otherwise complete.
    ///
    /// # Errors
    /// [`Permanent`], with the template unchanged, if the patch has a field that a pod template lacks,
    /// or changes a label that the template has. A selector may need that label.
    pub fn apply_to(&self, template: &mut PodTemplateSpec) -> anyhow::Result<()> {
        if !self.0.is_empty() {
            *template = pod_override::apply(template, &self.0).map_err(|why| {
                Permanent::new(format!("cannot apply the pod override: {why}"))
                    .reason("InvalidPodOverride")
            })?;
        }
        Ok(())
    }
}

impl JsonSchema for PodOverride {
    fn schema_name() -> Cow<'static, str> {
        "PodOverride".into()
    }

    fn inline_schema() -> bool {
        true
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    }
}
