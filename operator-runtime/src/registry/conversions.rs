//! Works out which `on::convert` functions lead from each version of a CRD to the stored version,
//! and back.
//!
//! Every conversion goes through the stored version. A *route* can have several steps: with `v3`
//! stored, a `v1` object takes the functions `v1 -> v2` and `v2 -> v3`. If a version lacks one of
//! its two routes, the operator does not start, because the API server could not serve that
//! version. The conversion webhook (`webhook/convert.rs`) follows the routes.

use std::{any::TypeId, collections::HashMap};

use operator_core::{admission::chain, resource::ResourceId};
use serde_json::Value;

use super::{Function, registration::Attribute};
use crate::{
    Error,
    config::{CrdSource, is_same_in_any_version, versions_by_name},
};

/// How to convert the objects of a CRD that has several versions.
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub(crate) struct Conversion {
    /// The resource in the version that the API server stores.
    pub(crate) stored: ResourceId,
    pub(crate) kind: String,
    /// The routes of each `apiVersion`.
    pub(crate) routes: HashMap<String, Routes>,
    /// For each `apiVersion`, the schema of the Rust type, with every field that the type requires.
    pub(crate) schemas: HashMap<String, Value>,
}

/// The functions that convert between one version and the stored version. Each list has positions
/// in `Registry::webhooks`, in calling order.
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub(crate) struct Routes {
    pub(crate) to_stored: Vec<usize>,
    pub(crate) from_stored: Vec<usize>,
}

/// One `on::convert` function.
struct Step<'a> {
    /// The function's position in `Registry::webhooks`.
    function: usize,
    from: &'a ResourceId,
    to: &'a ResourceId,
}

/// A [`Conversion`] for each of the operator's CRDs that has several versions.
pub(super) fn for_crds(
    crds: &[CrdSource],
    webhooks: &[Function],
) -> Result<Vec<Conversion>, Error> {
    let steps = checked_steps(crds, webhooks)?;
    let mut conversions = Vec::new();
    for versions in versions_by_name(crds).values() {
        if versions.len() > 1 {
            conversions.push(conversion(versions, &steps)?);
        }
    }
    Ok(conversions)
}

/// A [`Step`] for each `on::convert` function. Fails unless each function converts between two
/// versions of one of `crds`, and no two functions do the same.
fn checked_steps<'a>(crds: &'a [CrdSource], webhooks: &[Function]) -> Result<Vec<Step<'a>>, Error> {
    let mut steps: Vec<Step> = Vec::new();
    for (position, function) in webhooks.iter().enumerate() {
        let registration = &function.registration;
        if registration.attribute != Attribute::Convert {
            continue;
        }
        let returned_type = registration.call.provides.as_ref().map(|(type_id, _)| *type_id);
        let from = function.object_type().and_then(|type_id| version_of(type_id, crds));
        let to = returned_type.and_then(|type_id| version_of(type_id, crds));
        let (Some(from), Some(to)) = (from, to) else {
            return Err(registration.mistake(
                "converts a type that the operator does not have; add `.crd::<..>()` for each \
                 version, the stored one first",
            ));
        };
        if !is_same_in_any_version(from, to) || from == to {
            return Err(registration.mistake(
                "must take one version of a kind and return another version of the same kind",
            ));
        }
        if steps.iter().any(|earlier| earlier.from == from && earlier.to == to) {
            return Err(registration.mistake(format!(
                "is a second conversion from {} to {}; keep one",
                from.version, to.version
            )));
        }
        steps.push(Step { function: position, from, to });
    }
    Ok(steps)
}

/// The resource and version of a Rust type that was passed to `Operator::crd`.
fn version_of(type_id: TypeId, crds: &[CrdSource]) -> Option<&ResourceId> {
    crds.iter().find(|crd| crd.type_id == type_id).map(|crd| &crd.id)
}

/// Finds the routes for one CRD. `versions` has the stored version first.
fn conversion(versions: &[&CrdSource], steps: &[Step]) -> Result<Conversion, Error> {
    let stored = versions[0];
    let mut routes = HashMap::new();
    let mut schemas = HashMap::new();
    for version in versions {
        let to_stored = route(&version.id, &stored.id, steps)?;
        let from_stored = route(&stored.id, &version.id, steps)?;
        routes.insert(version.id.api_version(), Routes { to_stored, from_stored });
        if let Some(schema) = version.derived_schema() {
            schemas.insert(version.id.api_version(), schema);
        }
    }
    Ok(Conversion { stored: stored.id.clone(), kind: stored.kind.clone(), routes, schemas })
}

/// The fewest functions that lead from one version of a resource to another, in calling order.
fn route(from: &ResourceId, to: &ResourceId, all_steps: &[Step]) -> Result<Vec<usize>, Error> {
    let steps: Vec<_> =
        all_steps.iter().filter(|step| is_same_in_any_version(step.from, from)).collect();
    let versions: Vec<_> =
        steps.iter().map(|step| (step.from.version.as_str(), step.to.version.as_str())).collect();
    let Some(positions) = chain(&versions, &from.version, &to.version) else {
        // A `ResourceId` is displayed without its version.
        return Err(Error::Setup(format!(
            "nothing converts {from} from {} to {}; add an `#[on::convert]` function that does",
            from.version, to.version
        )));
    };
    Ok(positions.into_iter().map(|position| steps[position].function).collect())
}
