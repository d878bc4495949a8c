//! Which `on::convert` functions lead from each version of a kind to the stored one, and back.

use std::collections::HashMap;

use operator_core::{admission::chain, resource::ResourceId};

use serde_json::Value;

use super::{Function, registration::Attribute};
use crate::{
    Error,
    config::{CrdSource, versions_by_name},
};

/// A kind with several versions. The numbers are indexes into `Registry::webhooks`.
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub(crate) struct Conversion {
    pub(crate) stored: ResourceId,
    pub(crate) kind: String,
    /// By `apiVersion`: the functions that lead to the stored version, and those that lead from it.
    pub(crate) routes: HashMap<String, [Vec<usize>; 2]>,
    /// By `apiVersion`: the schema of the Rust type, with every field that it requires.
    pub(crate) schemas: HashMap<String, Value>,
}

pub(super) fn plan(sources: &[CrdSource], webhooks: &[Function]) -> Result<Vec<Conversion>, Error> {
    let mut steps: Vec<(usize, &ResourceId, &ResourceId)> = Vec::new();
    let version_of =
        |id| sources.iter().find(|source| source.type_id == id).map(|source| &source.id);
    for (index, Function { registration, .. }) in webhooks.iter().enumerate() {
        if registration.attribute != Attribute::Convert {
            continue;
        }
        let refuse = |why: &str| Error::Setup(format!("{} {why}", registration.describe()));
        let from = registration.subject.as_ref().and_then(|(_, decoder)| version_of(decoder.id));
        let to = registration.call.provides.as_ref().and_then(|(id, _)| version_of(*id));
        let (Some(from), Some(to)) = (from, to) else {
            return Err(refuse(
                "converts a type that the operator does not have; add `.crd::<..>()` for each \
                 version, the stored one first",
            ));
        };
        if from.to_string() != to.to_string() || from == to {
            let why = "must take one version of a kind and return another version of the same kind";
            return Err(refuse(why));
        }
        if steps.iter().any(|(_, known_from, known_to)| (*known_from, *known_to) == (from, to)) {
            let why =
                format!("is a second conversion from {} to {}; keep one", from.version, to.version);
            return Err(refuse(&why));
        }
        steps.push((index, from, to));
    }
    let several = versions_by_name(sources).into_iter().filter(|(_, versions)| versions.len() > 1);
    let conversion = |(name, versions): (String, Vec<&CrdSource>)| {
        let own: Vec<_> = steps.iter().filter(|(_, from, _)| from.to_string() == name).collect();
        let edges: Vec<_> =
            own.iter().map(|(_, from, to)| (&*from.version, &*to.version)).collect();
        let route = |from: &str, to: &str| {
            let missing = || {
                Error::Setup(format!(
                    "nothing converts {name} from {from} to {to}; add an `#[on::convert]` \
                     function that does"
                ))
            };
            let path = chain(&edges, from, to).ok_or_else(missing)?;
            Ok::<_, Error>(path.into_iter().map(|step| own[step].0).collect())
        };
        let stored = &versions[0].id;
        let mut routes = HashMap::new();
        for CrdSource { id, .. } in &versions {
            let both_ways =
                [route(&id.version, &stored.version)?, route(&stored.version, &id.version)?];
            routes.insert(id.api_version(), both_ways);
        }
        let schemas = versions
            .iter()
            .filter_map(|version| Some((version.id.api_version(), version.derived_schema()?)))
            .collect();
        Ok(Conversion { stored: stored.clone(), kind: versions[0].kind.clone(), routes, schemas })
    };
    several.map(conversion).collect()
}
