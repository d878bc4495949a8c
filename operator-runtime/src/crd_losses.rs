//! Finds the stored data that applying a CRD would erase, for `--install-crds` and the command
//! `check-crds`.
//!
//! After a rollback, the older release would apply its older CRD. The API server accepts a schema
//! that lacks a field, and then erases that field at each object's next write. The API server also
//! accepts a CRD without a version that an object's `managedFields` still name, and then empties
//! those `managedFields` at the object's next write.
//!
//! So if the new CRD drops a field or a version, the objects are read first. They are read in all
//! namespaces, since a CRD is for the whole cluster.

use operator_core::{
    client::{Api, Pages, Selection},
    failure::{Cause, Failure},
    json::{self, raw::RawObject},
    object::managed_fields,
    plan::{CrdChange, Misfit, lost_values, possible_misfits},
    resource::{CRDS, ResourceId},
};
use serde_json::Value;

use crate::commands::manifests::Crd;

/// Why a CRD must not replace the installed CRD.
pub(crate) enum Loss {
    /// An object has a field that the CRD drops, or the objects could not be checked for such a
    /// field. The text says which.
    Field(String),
    /// The CRD drops a version that objects need. The text says what to do first.
    Version(String),
}

impl Loss {
    /// The message for the user. `ways_out` is the advice on how to keep a dropped field, which
    /// differs between `--install-crds` and `check-crds`.
    pub(crate) fn explain(&self, ways_out: &str) -> String {
        match self {
            Self::Field(what) => format!("{what}. {ways_out}"),
            Self::Version(what) => what.clone(),
        }
    }
}

/// Finds the first reason why `crd` must not replace the installed CRD. `None` if there is no such
/// reason.
pub(crate) async fn find(api: &Api, crd: &Crd) -> Result<Option<Loss>, Failure> {
    let Some(installed) = api.get_optional(&format!("{CRDS}/{}", crd.name)).await? else {
        return Ok(None);
    };
    // The API server would refuse the new CRD, for example because it drops a stored version. Stop
    // here, since this release may not even be able to read the objects.
    if let Some(refusal) = CrdChange::between(&installed, &crd.value).refusals.pop() {
        return Ok(Some(Loss::Version(refusal)));
    }
    let Some(versions) = installed["spec"]["versions"].as_array() else { return Ok(None) };
    let mut dropped: Vec<_> = versions.iter().filter_map(|it| it["name"].as_str()).collect();
    dropped.retain(|name| CrdChange::schema(&crd.value, name).is_none());

    for version in versions.iter().filter(|version| version["served"] == true) {
        let Some(name) = version["name"].as_str() else { continue };
        let Some(new_schema) = CrdChange::schema(&crd.value, name) else { continue };
        let check = Check {
            id: ResourceId { version: name.into(), ..crd.id.clone() },
            old_schema: &version["schema"]["openAPIV3Schema"],
            new_schema,
            // Each version shows the same `managedFields`, so they are checked only in the stored
            // version.
            dropped_versions: if version["storage"] == true { &dropped } else { &[] },
        };
        if let Some(loss) = check.run(api).await? {
            return Ok(Some(loss));
        }
    }
    Ok(None)
}

/// The check of the objects in one version that both CRDs have.
struct Check<'a> {
    id: ResourceId,
    old_schema: &'a Value,
    new_schema: &'a Value,
    dropped_versions: &'a [&'a str],
}

impl Check<'_> {
    async fn run(&self, api: &Api) -> Result<Option<Loss>, Failure> {
        let Some(dropped) = self.first_dropped() else { return Ok(None) };
        match self.first_loss(api).await {
            Err(failure) if *failure.cause() == Cause::Rbac => Ok(Some(Loss::Field(format!(
                "it drops {dropped}, and the operator may not list {} in all namespaces to see \
                 whether an object has that",
                self.id
            )))),
            result => result,
        }
    }

    /// A field or a version that the new CRD drops. If the CRD drops nothing, no object needs to be
    /// read.
    fn first_dropped(&self) -> Option<String> {
        for misfit in possible_misfits(self.old_schema, self.new_schema) {
            if let Misfit::Lost(path) = misfit {
                return Some(path);
            }
        }
        self.dropped_versions.first().map(|version| format!("the version {version}"))
    }

    async fn first_loss(&self, api: &Api) -> Result<Option<Loss>, Failure> {
        let mut pages = Pages::new(self.id.collection_path(None), Selection::default());
        while let Some(page) = pages.fetch(api).await? {
            if let Some(loss) = pages.read(&page)?.iter().find_map(|object| self.loss_of(object)) {
                return Ok(Some(loss));
            }
        }
        Ok(None)
    }

    fn loss_of(&self, object: &RawObject<'_>) -> Option<Loss> {
        let name = match &*object.meta("namespace") {
            "" => object.meta("name").into_owned(),
            namespace => format!("{namespace}/{}", object.meta("name")),
        };
        let mut versions = managed_fields::versions_named_by(object);
        versions.retain(|version| self.dropped_versions.contains(&version.as_str()));
        if let Some(version) = versions.first() {
            return Some(Loss::Version(format!(
                "it drops {version}, in which a client has written {name}. While a release that \
                 has both versions is running, run the command `migrate`, then deploy this one"
            )));
        }
        let Some(value) = json::parse(object.compact(&self.id.api_version(), "")) else {
            return Some(Loss::Field(format!("{name} is nested too deeply to be checked")));
        };
        let lost = lost_values(self.old_schema, self.new_schema, value);
        if lost.is_empty() {
            return None;
        }
        Some(Loss::Field(format!("it would erase {} from {name}", lost.join(", "))))
    }
}
