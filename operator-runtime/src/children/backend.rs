//! The half of `Children<K>` that does not depend on `K`, and so is compiled once.

use std::collections::{BTreeSet, HashSet};

use anyhow::{Result, ensure};
use operator_core::{children::jobs, object::Object, resource::ResourceId};

use super::{ChildPolicy, Failures, client::ChildClient, memory::InMemory, request};
use crate::{Permanent, object_name::ObjectName};

/// Where the children are.
#[derive(Clone)]
pub(super) enum Backend {
    Cluster(ChildClient),
    /// In a unit test.
    Memory(InMemory),
}

/// An object as the handler gave it.
pub(super) struct Given {
    pub(super) json: Vec<u8>,
    /// The resource and the kind, as its Rust type has them.
    pub(super) resource: ResourceId,
    pub(super) kind: String,
}

impl Backend {
    pub(super) fn list(&self) -> Vec<Object> {
        match self {
            Self::Cluster(client) => client.list().into_iter().map(|child| child.object).collect(),
            Self::Memory(memory) => memory.list(),
        }
    }

    pub(super) fn get(&self, name: ObjectName) -> Option<Object> {
        match self {
            Self::Cluster(client) => Some(client.get(&client.locate(name).ok()?)?.object),
            Self::Memory(memory) => memory.get(&name),
        }
    }

    pub(super) async fn apply(&self, given: &Given, policy: &ChildPolicy) -> Result<Object> {
        let desired = request::parse(&given.json, &given.resource)?;
        match self {
            Self::Cluster(client) => {
                // A workload with a generated name is new each time, so it restarts nothing.
                if let Some(applier) = &policy.applier
                    && desired.meta("name").is_some()
                {
                    return applier.apply(client, &given.json, policy).await;
                }
                client.note_secrets(&given.json);
                request::check_workload(&desired, &given.json, &given.resource)?;
                if given.resource.is_job() && jobs::has_ttl_and_name(&desired) {
                    return Box::pin(client.apply_job_with_ttl(desired, policy)).await;
                }
                client.apply(&client.request(desired, &given.kind, policy)?).await
            }
            Self::Memory(memory) => Ok(memory.apply(&desired, policy)),
        }
    }

    /// The first half of `ensure`. `None` if the child is to be made.
    pub(super) async fn find_ensured(
        &self,
        name: &ObjectName,
        policy: &ChildPolicy,
    ) -> Result<Option<Object>> {
        ensure!(!name.name().is_empty(), Permanent::new("`ensure` needs a name"));
        match self {
            Self::Cluster(client) => {
                Box::pin(client.find_ensured(&client.locate(name.clone())?, policy)).await
            }
            Self::Memory(memory) => {
                let found = memory.get(name);
                if let Some(child) = &found {
                    memory.mark_as_ensured(child, policy);
                }
                Ok(found)
            }
        }
    }

    /// The second half.
    pub(super) async fn create_ensured(
        &self,
        name: &ObjectName,
        given: &Given,
        policy: &ChildPolicy,
    ) -> Result<Object> {
        let mut made = request::parse(&given.json, &given.resource)?;
        match self {
            Self::Cluster(client) => {
                client.note_secrets(&given.json);
                let name = client.locate(name.clone())?;
                made.set_meta("name", Some(name.name()));
                request::check_workload(&made, &given.json, &given.resource)?;
                Box::pin(client.create_ensured(&name, made, &given.kind, policy)).await
            }
            Self::Memory(memory) => {
                made.set_meta("name", Some(name.name()));
                made.set_meta("namespace", name.namespace());
                let child = memory.apply(&made, policy);
                memory.mark_as_ensured(&child, policy);
                Ok(child)
            }
        }
    }

    /// Where a child of this name would be. If it has no place, `apply` reports why.
    pub(super) fn locate(&self, name: ObjectName) -> ObjectName {
        match self {
            Self::Cluster(client) => client.locate(name.clone()).unwrap_or(name),
            Self::Memory(_) => name,
        }
    }

    /// Before `sync` applies: one write of the record for all of the namespaces that are new.
    pub(super) async fn prepare_sync(&self, names: &HashSet<ObjectName>, policy: &ChildPolicy) {
        let Self::Cluster(client) = self else { return };
        let mut new = BTreeSet::new();
        let mut first = None;
        for name in names {
            let is_recorded = client.parent(|parent| parent.trusts(name.namespace()));
            if !is_recorded && client.locate(name.clone()).is_ok() {
                new.insert(name.namespace());
                first.get_or_insert(name);
            }
        }
        let Some(first) = first else { return };
        // If either fails, it is tried again for each child, whose error then says so.
        let _ = client.record_namespaces(&Vec::from_iter(new), policy.keep).await;
        let mut mark = client.new_mark("", first);
        mark.keep = policy.keep;
        let _ = client.ensure_witness(first, &mark).await;
    }

    /// After `sync` has applied.
    pub(super) async fn prune(
        &self,
        wanted: &HashSet<ObjectName>,
        policy: &ChildPolicy,
    ) -> Failures {
        let wanted: HashSet<_> =
            wanted.iter().map(|name| (name.namespace().unwrap_or_default(), name.name())).collect();
        let is_wanted = |namespace: &str, name: &str| wanted.contains(&(namespace, name));
        match self {
            Self::Cluster(client) => Box::pin(client.prune(&is_wanted, policy)).await,
            Self::Memory(memory) => {
                memory.prune(&is_wanted);
                Vec::new()
            }
        }
    }
}
