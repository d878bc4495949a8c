//! Decides for which kinds the operator maintains kstatus, the status fields by which tools such as
//! Helm and Flux tell whether an object is ready.
//!
//! The generated CRDs, the RBAC rules, the planner and the conversion webhook must agree on those
//! kinds, so all of them take the answer from here.

use operator_core::{resource::ResourceId, schema::add_kstatus};
use serde_json::{Value, json};

use super::registration::REGISTRY;
use crate::config::{Config, CrdSource, is_same_in_any_version, versions_by_name};

/// The condition that says that an object works, by convention.
const READY: &str = "Ready";

/// The kinds with kstatus: those that `Operator::kstatus` names, and each of the operator's own
/// CRDs that has a handler with `condition = "Ready"`.
pub(crate) struct KstatusKinds(Vec<ResourceId>);

impl KstatusKinds {
    /// Finds the kinds. This reads the attributes themselves and not a `Registry`, since the
    /// command `crds` builds no registry.
    pub(crate) fn new(config: &Config) -> Self {
        let mut crds_with_ready_handler = Vec::new();
        for register in REGISTRY.iter() {
            let registration = register();
            if config.selects(registration.module())
                && registration.options.condition == Some(READY)
                && let Some((id, _)) = &registration.subject
            {
                crds_with_ready_handler.push(id.to_string());
            }
        }
        let mut kinds = config.kstatus.clone();
        for (crd_name, versions) in versions_by_name(&config.crds) {
            if crds_with_ready_handler.contains(&crd_name)
                && versions.iter().copied().all(can_hold_kstatus)
            {
                kinds.extend(versions.iter().map(|version| version.id.clone()));
            }
        }
        Self(kinds)
    }

    /// Whether the kind of `id` has kstatus. All versions of a kind have it, or none has.
    pub(crate) fn contains(&self, id: &ResourceId) -> bool {
        self.0.iter().any(|kind| is_same_in_any_version(kind, id))
    }
}

/// Whether this version's status can take the fields of kstatus. A status that is a map cannot, nor
/// can a status whose `conditions` are strings. The user has not asked for kstatus, so such a kind
/// goes without it, and that is no error.
fn can_hold_kstatus(version: &CrdSource) -> bool {
    let Ok(definition) = version.definition() else { return false };
    definition.spec.versions.iter().all(|version| {
        let mut version = json!(version);
        !has_fixed_condition_types(&version) && add_kstatus(&mut version).is_ok()
    })
}

/// Whether the schema makes a condition's `type` an enum. The server would then refuse the
/// conditions that kstatus adds, such as `Reconciling`.
fn has_fixed_condition_types(version: &Value) -> bool {
    let status = &version["schema"]["openAPIV3Schema"]["properties"]["status"];
    status.pointer("/properties/conditions/items/properties/type/enum").is_some()
}
