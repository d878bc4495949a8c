//! Compares this release's CRDs with the installed ones, for `plan`.
//!
//! A new schema can harm objects that are already stored: the server drops a field that the schema
//! no longer names, and rejects updates of an object that has become invalid. So if a CRD changes,
//! its objects are checked against the new schema too.

use operator_core::{
    client::Selection,
    failure::Cause,
    json::raw::RawObject,
    object::{Object, managed_fields},
    plan::{CrdChange, Misfit, misfits},
    resource::{CRDS, ResourceId},
    schema::{has_descriptions, remove_descriptions},
};
use serde_json::Value;

use super::findings::{Action, Change, Findings, Subject};
use crate::{
    Error,
    commands::{
        admin::{CommandContext, cannot, crd::InstalledCrd},
        manifests::{self, Crd},
    },
    config::Namespaces,
};

/// The `resource` of a finding that is about a CRD itself.
const RESOURCE: &str = "customresourcedefinitions";

/// Adds the findings about each CRD that this release would create or change.
pub(super) async fn compare(
    context: &CommandContext,
    findings: &mut Findings,
) -> Result<(), Error> {
    // An operator may have no CRD of its own. `manifests::crds` would return an error for that.
    if context.config.crds.is_empty() {
        return Ok(());
    }
    for mut crd in manifests::crds(&context.config)? {
        let subject = Subject::named(crd.name.clone());
        match context.api.get_optional(&format!("{CRDS}/{}", crd.name)).await {
            Ok(Some(installed)) => {
                // An installed CRD without descriptions came from `chart --no-descriptions`. So
                // compare without them, unless the operator installs the CRD itself.
                if !context.config.install_crds && !has_descriptions(&installed) {
                    remove_descriptions(&mut crd.value);
                }
                let difference = CrdChange::between(&installed, &crd.value);
                if !difference.fields.is_empty() {
                    add_difference(difference, &subject, findings);
                    check_objects(context, &installed, &crd, findings).await?;
                }
            }
            Ok(None) => findings.change(&subject, Change::new(Action::Create, RESOURCE.into())),
            Err(failure) => {
                findings.cannot_predict(&subject, format!("how the CRD changes: {failure}"));
            }
        }
    }
    Ok(())
}

/// Adds the findings about a CRD that this release changes: the diff, the reasons why the server
/// would refuse the new CRD, and what a plan cannot know until the new CRD is installed.
fn add_difference(difference: CrdChange, subject: &Subject<'_>, findings: &mut Findings) {
    if difference.has_unchecked_rules() {
        let message = "whether stored objects meet the CRD's new patterns, formats and rules";
        findings.cannot_predict(subject, message.into());
    }
    let message = "what depends on the new CRD: the server checks dry runs against the old";
    findings.cannot_predict(subject, message.into());
    for why in &difference.refusals {
        findings.problem(subject, format!("the server would refuse the CRD: {why}"));
    }
    let fields = difference.fields;
    findings.change(subject, Change { fields, ..Change::new(Action::Change, RESOURCE.into()) });
}

/// Checks the stored objects against the schema of `wanted`. The objects are read in the installed
/// CRD's storage version, since the server may not serve the release's newest version yet.
async fn check_objects(
    context: &CommandContext,
    installed: &Value,
    wanted: &Crd,
    findings: &mut Findings,
) -> Result<(), Error> {
    let action = format!("read the CRD {}", wanted.name);
    let decoded = InstalledCrd::decode(installed).map_err(cannot(action))?;
    let version = decoded.storage_version();
    // If either CRD has no schema for that version, there is nothing to compare.
    let Some(old_schema) = CrdChange::schema(installed, version) else {
        return Ok(());
    };
    let Some(new_schema) = CrdChange::schema(&wanted.value, version) else {
        return Ok(());
    };
    let id = ResourceId { version: version.to_owned(), ..wanted.id.clone() };
    let subject = Subject::named(wanted.name.clone());
    let Some(resource) = context.target_resources(vec![&id], None).await?.pop() else {
        let message = format!("whether stored objects fit the CRD: {version} is not served");
        findings.cannot_predict(&subject, message);
        return Ok(());
    };
    let mut check = |raw: &RawObject<'_>| {
        let object = resource.parse(raw);
        check_object(&object, old_schema, new_schema, findings);
        check_managed_fields(raw, &object, wanted, findings);
    };
    // A CRD applies to the whole cluster, so the objects of all namespaces are checked. If the user
    // may not list those, only the namespaces that the operator watches are checked.
    let all = Selection::default();
    match context.for_each_selected(&resource, &Namespaces::All, &all, &mut check).await {
        Err(failure) if *failure.cause() == Cause::Rbac => {
            context.for_each_object(&resource, check).await?;
            let message =
                format!("whether objects outside the operator's scope fit the CRD: {failure}");
            findings.cannot_predict(&subject, message);
            Ok(())
        }
        listed => listed.map_err(cannot(format!("list {id}"))),
    }
}

/// Adds a problem if the object's `managedFields` name a version that the new CRD drops. Once that
/// version is gone, every server-side apply to the object would fail.
fn check_managed_fields(
    raw: &RawObject<'_>,
    object: &Object,
    wanted: &Crd,
    findings: &mut Findings,
) {
    let versions = managed_fields::versions_named_by(raw);
    let dropped = versions.iter().find(|name| CrdChange::schema(&wanted.value, name).is_none());
    if let Some(version) = dropped {
        let message = format!(
            "a client has written this object in {version}, which the new CRD drops; run `migrate` \
             with the release that has both versions"
        );
        findings.problem(&Subject::of_object(object), message);
    }
}

/// Adds a problem for each *misfit*: a stored field that the new schema would drop or refuse.
fn check_object(object: &Object, old_schema: &Value, new_schema: &Value, findings: &mut Findings) {
    let subject = Subject::of_object(object);
    // Skip the misfits that the installed schema has too. This release did not cause them.
    let existing = misfits(old_schema, object.value());
    for misfit in misfits(new_schema, object.value()) {
        if existing.contains(&misfit) {
            continue;
        }
        let message = match misfit {
            Misfit::Lost(path) => format!("the new CRD loses the stored field {path}"),
            Misfit::Invalid(path, rule) => {
                format!("the new CRD makes {path} invalid, by its `{rule}`")
            }
        };
        findings.problem(&subject, message);
    }
}
