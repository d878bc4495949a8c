//! Makes sure that `uninstall` needs no conversion webhook, which stops with the operator.
//!
//! Without the webhook, two things go wrong. The API server cannot read an object that is stored in
//! an earlier version. And when an object whose `managedFields` name another version is written,
//! the server empties those `managedFields`. The command `migrate` prevents both, and must be run
//! while the operator still runs.

use operator_core::{
    failure::Cause,
    object::managed_fields,
    resource::{CRDS, ResourceId},
};

use super::Options;
use crate::{
    Error,
    commands::admin::{CommandContext, cannot, crd::InstalledCrd, objects::TargetResource},
    config::is_same_in_any_version,
};

/// Returns why nothing may be removed, if the objects of `resource` must be migrated first. If the
/// resource has a conversion webhook, this also sets `resource` to the storage version, so that the
/// command's own requests need no conversion.
pub(super) async fn prepare(
    context: &CommandContext,
    resource: &mut TargetResource,
    options: &Options<'_>,
) -> Result<Option<String>, Error> {
    let Some(crd) = converted_crd(context, &resource.id).await? else { return Ok(None) };
    resource.id.version = crd.storage_version().into();
    let refusal = format!(
        "objects of {} still need the operator to convert them from another version. Have your \
         handlers and clients use {}, and run the command `migrate` while the operator runs. Then \
         stop the operator and run this again",
        resource.id, resource.id.version
    );

    let mut needs_conversion = crd.stored_versions() != [crd.storage_version()];
    // After a whole uninstall, no webhook will ever convert the objects that are stored in an
    // earlier version. So refuse without listing the objects.
    if needs_conversion && options.is_for_everything() {
        return Ok(Some(refusal));
    }
    let mut sample = None;
    let listed = context.for_each_object(resource, |object| {
        let versions = managed_fields::versions_named_by(object);
        needs_conversion |= versions.iter().any(|version| version != crd.storage_version());
        sample.get_or_insert_with(|| resource.parse(&object.without_body()));
    });
    match listed.await {
        Err(error) if needs_conversion && is_unavailable(&error) => return Ok(Some(refusal)),
        result => result?,
    }
    if !needs_conversion {
        return Ok(None);
    }
    if options.is_for_everything() {
        return Ok(Some(refusal));
    }

    // Only some objects are being freed, so the operator may still be running and converting. To
    // find out, read one object in every served version. If a read fails, the webhook is taken to
    // be down.
    let Some(object) = sample else { return Ok(None) };
    for version in crd.served_versions() {
        let id = ResourceId { version: version.into(), ..resource.id.clone() };
        let path = id.object_path(object.namespace(), object.name());
        if context.api.get_optional(&path).await.is_err() {
            return Ok(Some(refusal));
        }
    }
    Ok(None)
}

/// The installed CRD of `id`, if it is one of the operator's and has a conversion webhook.
async fn converted_crd(
    context: &CommandContext,
    id: &ResourceId,
) -> Result<Option<InstalledCrd>, Error> {
    if !context.config.crds.iter().any(|crd| is_same_in_any_version(&crd.id, id)) {
        return Ok(None);
    }
    let conversions = &context.registry.conversions;
    let converts = conversions.iter().any(|it| is_same_in_any_version(&it.stored, id));
    let action = format!("read the CRD {id}");
    let crd = match context.api.get_optional(&format!("{CRDS}/{id}")).await {
        Ok(Some(crd)) => InstalledCrd::decode(&crd).map_err(cannot(action))?,
        Ok(None) => return Ok(None),
        // A release with one version has no permission to read its CRD.
        Err(failure) if *failure.cause() == Cause::Rbac && !converts => return Ok(None),
        Err(failure) => return Err(Error::request(action, failure)),
    };
    Ok(if crd.needs_webhook() { Some(crd) } else { None })
}

/// Whether a request has failed as it does when the conversion webhook does not answer. `Throttled`
/// counts too: without the webhook the server cannot fill its cache of the objects, and until that
/// cache is full it answers with 429.
fn is_unavailable(error: &Error) -> bool {
    let Error::Request { source, .. } = error else { return false };
    matches!(source.cause(), Cause::Unavailable | Cause::Throttled)
}
