//! Compares this release's CRDs with those that are installed, and the stored objects with the new
//! schemas.

use operator_core::{
    json::raw::RawObject,
    plan::{CrdChange, Misfit, misfits},
    resource::{CRDS, ResourceId},
};
use serde_json::Value;

use super::findings::{About, Action, Change, Findings};
use crate::{
    Error,
    commands::{
        admin::CommandContext,
        manifests::{self, Crd},
    },
};

pub(super) async fn compare(
    context: &CommandContext,
    findings: &mut Findings,
) -> Result<(), Error> {
    let crds =
        if context.config.crds.is_empty() { Vec::new() } else { manifests::crds(&context.config)? };
    for Crd { name, id, value } in crds {
        let about = About { label: name.clone(), own: Vec::new() };
        let change = |action, fields| Change {
            action,
            resource: "customresourcedefinitions".into(),
            restarts_pods: false,
            fields,
            more_fields: 0,
        };
        let installed = match context.api.get_optional(&format!("{CRDS}/{name}")).await {
            Ok(Some(installed)) => installed,
            Ok(None) => {
                findings.change(&about, change(Action::Create, Vec::new()));
                continue;
            }
            Err(failure) => {
                findings.cannot_predict(&about, format!("how the CRD changes: {failure}"));
                continue;
            }
        };
        let difference = CrdChange::between(&installed, &value);
        if difference.fields.is_empty() {
            continue;
        }
        if difference.has_unchecked_rules() {
            findings.cannot_predict(
                &about,
                "whether stored objects meet the CRD's new patterns, formats and rules".into(),
            );
        }
        findings.cannot_predict(
            &about,
            "what depends on the new CRD: the server checks dry runs against the old".into(),
        );
        difference.refusals.iter().for_each(|why| {
            findings.problem(&about, format!("the server would refuse the CRD: {why}"))
        });
        findings.change(&about, change(Action::Change, difference.fields));
        check_objects(context, &id, &installed, &value, findings).await?;
    }
    Ok(())
}

/// Reads them in the version that they are stored in.
async fn check_objects(
    context: &CommandContext,
    id: &ResourceId,
    installed: &Value,
    wanted: &Value,
    findings: &mut Findings,
) -> Result<(), Error> {
    let (version, _) = crate::commands::admin::migrate::versions_of(installed);
    let Some((old, new)) =
        CrdChange::schema(installed, &version).zip(CrdChange::schema(wanted, &version))
    else {
        return Ok(());
    };
    let id = ResourceId { version: version.to_string(), ..id.clone() };
    for scope in context.scopes(vec![&id], None).await? {
        let visit = |raw: &RawObject<'_>| {
            let object = scope.parse(raw);
            let (about, known) = (super::about(&object), misfits(old, object.value()));
            for misfit in
                misfits(new, object.value()).into_iter().filter(|misfit| !known.contains(misfit))
            {
                findings.problem(
                    &about,
                    match misfit {
                        Misfit::Lost(path) => format!("the new CRD loses the stored field {path}"),
                        Misfit::Invalid(path, rule) => {
                            format!("the new CRD makes {path} invalid, by its `{rule}`")
                        }
                    },
                );
            }
        };
        context.each(&scope, visit).await?;
    }
    Ok(())
}
