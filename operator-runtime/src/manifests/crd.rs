//! The CRDs of an operator: checked, printed and installed.

use std::{any::TypeId, collections::BTreeMap, time::Duration};

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, core::crd::merge_crds};
use operator_core::{
    backoff::Backoff,
    failure::Policy,
    path::FieldPath,
    resource::{CRDS, ResourceId},
};
use serde_json::{Value, json};

use crate::{
    Error, Operator,
    client::{self, Verb},
    clock,
    config::schema,
    manager::Engine,
    panic,
    registry::registration::short_name,
    watch,
};

const ESTABLISH_POLL: Duration = Duration::from_millis(100);

pub(crate) struct CrdSource {
    pub(crate) type_name: String,
    pub(crate) type_id: TypeId,
    pub(crate) kind: String,
    pub(crate) id: ResourceId,
    generate: fn() -> CustomResourceDefinition,
}

impl CrdSource {
    pub(crate) fn of<K: CustomResourceExt + 'static>() -> Self {
        let resource = K::api_resource();
        let id = ResourceId::new(&resource.group, &resource.version, &resource.plural);
        Self {
            type_name: short_name::<K>(),
            type_id: TypeId::of::<K>(),
            kind: resource.kind,
            id,
            generate: K::crd,
        }
    }

    fn refuse(&self, why: impl std::fmt::Display) -> Error {
        Error::Setup(format!("`{}` has no CRD that Kubernetes would accept: {why}", self.type_name))
    }

    /// Says why its objects can never have this field.
    pub(crate) fn rules_out(&self, field: &FieldPath) -> Option<String> {
        let in_schema = field
            .keys()
            .first()
            .is_some_and(|root| !["apiVersion", "kind", "metadata"].contains(&root.as_str()));
        let definition = self.definition().ok().filter(|_| in_schema)?;
        let why = schema::rules_out(
            &json!(definition.spec.versions.first()?.schema)["openAPIV3Schema"],
            field.keys(),
        )?;
        Some(format!("the schema of `{}` {why}", self.type_name))
    }

    pub(super) fn definition(&self) -> Result<CustomResourceDefinition, Error> {
        let definition =
            panic::catch(self.generate).map_err(|panic| self.refuse(schema::explain_panic(&panic)))?;
        for version in &definition.spec.versions {
            schema::check(&json!(version.schema)["openAPIV3Schema"], "").map_err(|why| self.refuse(why))?;
        }
        Ok(definition)
    }
}

/// The versions of each kind by its CRD's name, with the stored one first.
pub(crate) fn versions_by_name(sources: &[CrdSource]) -> BTreeMap<String, Vec<&CrdSource>> {
    let mut kinds: BTreeMap<_, Vec<&CrdSource>> = BTreeMap::new();
    for source in sources {
        let versions = kinds.entry(source.id.to_string()).or_default();
        if versions.iter().all(|known| known.type_id != source.type_id) {
            versions.push(source);
        }
    }
    kinds
}

pub(crate) struct Crd {
    pub(crate) name: String,
    pub(crate) id: ResourceId,
    pub(crate) value: Value,
}

/// The CRDs by name, or an error that names the type whose schema the server would refuse.
pub(crate) fn crds(operator: &Operator) -> Result<Vec<Crd>, Error> {
    if operator.crds.is_empty() {
        return Err(Error::setup("this operator has no CRD; add one with `.crd::<YourType>()`"));
    }
    let merge = |(name, versions): (String, Vec<&CrdSource>)| {
        let stored = versions[0];
        if let Some(twin) =
            versions.iter().find(|one| versions.iter().filter(|other| other.id == one.id).count() > 1)
        {
            return Err(
                twin.refuse(format!("another type is also {name} {}; register one of them", twin.id.version))
            );
        }
        let definitions = versions.iter().map(|version| version.definition()).collect::<Result<_, _>>()?;
        let mut value = json!(merge_crds(definitions, &stored.id.version).map_err(|why| stored.refuse(why))?);
        if versions.len() > 1 {
            value["spec"]["conversion"] = operator
                .settings
                .webhooks
                .unclaimed_conversion(&operator.name, operator.settings.printed_namespace())?;
        }
        value.sort_all_objects();
        Ok(Crd { name, id: stored.id.clone(), value })
    };
    versions_by_name(&operator.crds).into_iter().map(merge).collect()
}

/// Applies each CRD, and waits a little for it to be served.
pub(crate) async fn install(engine: &Engine, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = engine.settings.give_up_after.map(|limit| clock::now() + limit);
    for Crd { name, id, value } in crds {
        let path = format!("{CRDS}/{name}");
        for failures in 1.. {
            let Err(failure) = engine.api.write(Verb::Apply, &path, value).await else { break };
            let problem = format!("cannot install the CRD {name}: {failure}");
            if matches!(failure.policy(), Policy::GiveUp | Policy::Hold)
                || give_up_at.is_some_and(|time| time <= clock::now())
            {
                return Err(Error::Startup(problem));
            }
            tracing::warn!("{problem}; retrying");
            engine.health.starting(problem);
            tokio::time::sleep(Backoff::CONNECTION.delay(failures, name)).await;
        }
        for _ in 0..50 {
            if client::is_served(&engine.api, id).await {
                break;
            }
            tokio::time::sleep(ESTABLISH_POLL).await;
        }
        tracing::info!("installed the CRD {name}");
    }
    Ok(())
}
