//! The CRDs of an operator: checked, printed and installed.

mod schema;

use std::time::Duration;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::CustomResourceExt;
use operator_core::{backoff::Backoff, failure::Policy, resource::ResourceId};
use serde_json::Value;

use crate::{Error, api::Verb, clock, engine::Engine, panic, registry::entry::short_name, watch};

const ESTABLISH_POLL: Duration = Duration::from_millis(100);

pub(crate) struct CrdSource {
    type_name: String,
    generate: fn() -> CustomResourceDefinition,
}

impl CrdSource {
    pub(crate) fn of<K: CustomResourceExt>() -> Self {
        Self { type_name: short_name::<K>(), generate: K::crd }
    }
}

pub(crate) struct Crd {
    pub(crate) name: String,
    id: ResourceId,
    value: Value,
}

/// The CRDs by name, or an error that names the type whose schema the server would refuse.
pub(crate) fn crds(sources: &[CrdSource]) -> Result<Vec<Crd>, Error> {
    if sources.is_empty() {
        return Err(Error::setup("this operator has no CRD; add one with `.crd::<YourType>()`"));
    }
    let mut crds: Vec<Crd> = Vec::new();
    for CrdSource { type_name, generate } in sources {
        let refuse = |why: String| {
            Error::Setup(format!("`{type_name}` has no CRD that Kubernetes would accept: {why}"))
        };
        let definition = panic::catch(generate).map_err(|panic| refuse(schema::explain_panic(&panic)))?;
        let mut value = serde_json::to_value(&definition).map_err(|error| refuse(error.to_string()))?;
        value.sort_all_objects();
        let mut schemas = value["spec"]["versions"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|version| &version["schema"]["openAPIV3Schema"]);
        schemas.try_for_each(|root| schema::check(root, "")).map_err(refuse)?;
        let (name, spec) = (definition.metadata.name.unwrap_or_default(), definition.spec);
        match crds.iter().find(|known| known.name == name) {
            Some(known) if known.value == value => {}
            Some(_) => return Err(refuse(format!("another type is also {name}; register one of them"))),
            None => {
                let version = spec.versions.first().map_or("", |version| &version.name);
                crds.push(Crd { name, id: ResourceId::new(&spec.group, version, &spec.names.plural), value });
            }
        }
    }
    crds.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(crds)
}

impl Crd {
    pub(crate) fn yaml(&self) -> Result<String, Error> {
        serde_saphyr::to_string(&self.value).map(|yaml| format!("---\n{yaml}")).map_err(Error::setup)
    }
}

/// Applies each CRD, and waits a little for it to be served.
pub(crate) async fn install(engine: &Engine, crds: &[Crd]) -> Result<(), Error> {
    let give_up_at = engine.settings.give_up_after.map(|limit| clock::now() + limit);
    for Crd { name, id, value } in crds {
        let path = format!("/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{name}");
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
            if watch::is_served(&engine.api, id).await {
                break;
            }
            tokio::time::sleep(ESTABLISH_POLL).await;
        }
        tracing::info!("installed the CRD {name}");
    }
    Ok(())
}
