//! Works out which fields of which resources are secret, from the option `sensitive`.
//!
//! A field that one handler marks as sensitive is secret for the whole operator: for every other
//! handler of that resource, in every version of the resource, and for each handler that reads such
//! an object through a `Cache`, an `Index` or `Client`. `Registry::new` works this out once. A
//! [`Secrecy`] names the secret fields of one resource, and [`SecretKinds`] has those of all
//! resources.

use std::{any::TypeId, collections::BTreeSet, sync::Arc};

use operator_core::{
    redact::{Secrecy, SecretKinds},
    resource::ResourceId,
};

use super::{Function, Registry};
use crate::{config::is_same_in_any_version, handler::Readable};

impl Registry {
    /// The secret fields of each resource.
    pub(crate) fn secret_kinds(&self) -> SecretKinds {
        secret_kinds(&self.functions().collect::<Vec<_>>())
    }

    /// Stores in each watch's rules which fields of its objects are secret.
    pub(super) fn set_secrecy(&mut self) {
        for position in 0..self.by_resource.len() {
            let secrecy = secrecy(self.functions(), &self.by_resource[position].spec.id);
            self.by_resource[position].spec.rules.secrecy = secrecy;
        }
    }
}

/// Tells each function which fields are secret in the objects that the function can read.
pub(super) fn set_readable(functions: &mut [Function]) {
    let secret_kinds = secret_kinds(&functions.iter().collect::<Vec<_>>());
    let secret_indexes = secret_indexes(functions, &secret_kinds);
    for function in functions {
        function.readable = Arc::new(Readable {
            secret_kinds: secret_kinds.clone(),
            references: function.registration.needs.references.clone(),
            secret_indexes: secret_indexes.clone(),
        });
    }
}

/// The fields that any of `functions` marks `sensitive` in any version of `resource`.
pub(crate) fn secrecy<'a>(
    functions: impl Iterator<Item = &'a Function>,
    resource: &ResourceId,
) -> Secrecy {
    let mut paths = Vec::new();
    for function in functions {
        if let Some(id) = function.resource_id()
            && is_same_in_any_version(id, resource)
        {
            paths.extend(function.sensitive.iter().cloned());
        }
    }
    Secrecy::new(resource, paths)
}

fn secret_kinds(functions: &[&Function]) -> SecretKinds {
    let handled: BTreeSet<_> =
        functions.iter().filter_map(|function| function.resource_id()).collect();
    SecretKinds::new(
        handled.into_iter().map(|id| (id.clone(), secrecy(functions.iter().copied(), id))),
    )
}

/// Each index that is made from a resource with secret fields, and that resource.
fn secret_indexes(functions: &[Function], kinds: &SecretKinds) -> Vec<(TypeId, ResourceId)> {
    let mut indexes = Vec::new();
    for function in functions {
        if let Some(index_type) = function.index_type()
            && let Some(id) = function.resource_id()
            && !kinds.of(id).is_empty()
        {
            indexes.push((index_type, id.clone()));
        }
    }
    indexes
}
