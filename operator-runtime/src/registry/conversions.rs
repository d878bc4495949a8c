//! Which `on::convert` functions lead from each version of a kind to the stored one, and back.

use std::collections::HashMap;

use operator_core::{admission::chain, resource::ResourceId};

use super::{Function, registration::Attribute};
use crate::{
    Error,
    config::{CrdSource, versions_by_name},
};

/// A kind with several versions. The numbers are places in the registry's webhooks.
#[cfg_attr(not(feature = "webhooks"), allow(dead_code))]
pub(crate) struct Conversion {
    pub(crate) stored: ResourceId,
    pub(crate) kind: String,
    /// By `apiVersion`: the functions that lead to the stored version, and those that lead from it.
    pub(crate) routes: HashMap<String, [Vec<usize>; 2]>,
}

pub(super) fn plan(sources: &[CrdSource], webhooks: &[Function]) -> Result<Vec<Conversion>, Error> {
    let mut steps: Vec<(usize, &ResourceId, &ResourceId)> = Vec::new();
    for (index, Function { registration, .. }) in webhooks
        .iter()
        .enumerate()
        .filter(|(_, function)| function.registration.attribute == Attribute::Convert)
    {
        let refuse = |why: &str| Error::Setup(format!("{} {why}", registration.describe()));
        let types = [
            registration.subject.as_ref().map(|(_, decoder)| decoder.id),
            registration.call.provides.as_ref().map(|(id, _)| *id),
        ];
        let [Some(from), Some(to)] =
            types.map(|id| sources.iter().find(|source| Some(source.type_id) == id).map(|source| &source.id))
        else {
            return Err(refuse(
                "converts a type that the operator does not have; add `.crd::<..>()` for each version, the stored one first",
            ));
        };
        if from.to_string() != to.to_string() || from == to {
            return Err(refuse(
                "must take one version of a kind and return another version of the same kind",
            ));
        }
        if steps.iter().any(|(_, known_from, known_to)| (*known_from, *known_to) == (from, to)) {
            return Err(refuse(&format!(
                "is a second conversion from {} to {}; keep one",
                from.version, to.version
            )));
        }
        steps.push((index, from, to));
    }
    let several = versions_by_name(sources).into_iter().filter(|(_, versions)| versions.len() > 1);
    let conversion = |(name, versions): (String, Vec<&CrdSource>)| {
        let own: Vec<_> = steps.iter().filter(|(_, from, _)| from.to_string() == name).collect();
        let edges: Vec<_> = own.iter().map(|(_, from, to)| (&*from.version, &*to.version)).collect();
        let route = |from: &str, to: &str| {
            let missing = || {
                Error::Setup(format!(
                    "nothing converts {name} from {from} to {to}; add an `#[on::convert]` function that does"
                ))
            };
            Ok::<_, Error>(
                chain(&edges, from, to).ok_or_else(missing)?.into_iter().map(|step| own[step].0).collect(),
            )
        };
        let stored = &versions[0].id;
        let both_ways = |CrdSource { id, .. }: &&CrdSource| {
            Ok((
                id.api_version(),
                [route(&id.version, &stored.version)?, route(&stored.version, &id.version)?],
            ))
        };
        Ok(Conversion {
            stored: stored.clone(),
            kind: versions[0].kind.clone(),
            routes: versions.iter().map(both_ways).collect::<Result<_, Error>>()?,
        })
    };
    several.map(conversion).collect()
}
