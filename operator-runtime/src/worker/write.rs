//! The one place where a watched object is written, or read outside its watch.

use operator_core::{
    client::{Api, Verb, garbled},
    failure::{Cause, Failure},
    json::{json_patch, raw::RawObject},
    object::Object,
    planner::Write,
    resource::Version,
};

use crate::{
    clock::LocalSeq,
    cluster::Resource,
    store::{StoreEntry, StoredObject},
};

/// Sends a patch, and returns the state that it made.
pub(crate) async fn patch(
    api: &Api,
    resource: &Resource,
    entry: &StoreEntry,
    object: &Object,
    write: &Write,
) -> Result<StoredObject, Failure> {
    let mut path = resource.id.object_path(entry.namespace(), entry.name());
    if write.to_status() {
        path.push_str("/status");
    }

    let asked = LocalSeq::now();
    let operations = write.is_json_patch.then(|| json_patch::guarded(&write.patch, object.value()));
    let (verb, body) =
        operations.as_ref().map_or((Verb::MERGE, &write.patch), |all| (Verb::JSON_PATCH, all));
    let reply = api.write(verb, &path, body).await;
    let looks_gone = |failure: &Failure| matches!(failure.cause(), Cause::Gone | Cause::NotServed);
    if write.to_status() && reply.as_ref().is_err_and(looks_gone) && entry.present().is_some() {
        // A CRD that has lost its status subresource answers as if the object were gone.
        resource.rediscover(api).await;
    }
    keep(resource, entry, object.uid(), &reply?, asked)
}

/// Reads the object afresh. [`Cause::Gone`] means that this UID no longer exists.
pub(crate) async fn reread(
    api: &Api,
    resource: &Resource,
    entry: &StoreEntry,
    uid: &str,
) -> Result<StoredObject, Failure> {
    let asked = LocalSeq::now();
    let reply = api.get(&resource.id.object_path(entry.namespace(), entry.name())).await?;
    keep(resource, entry, uid, &reply, asked)
}

fn keep(
    resource: &Resource,
    entry: &StoreEntry,
    uid: &str,
    reply: &[u8],
    asked: LocalSeq,
) -> Result<StoredObject, Failure> {
    let raw =
        RawObject::parse(reply).filter(|raw| !raw.meta("uid").is_empty()).ok_or_else(garbled)?;
    if raw.meta("uid") != uid {
        return Err(Failure::new(Cause::Gone, "the name now belongs to another object"));
    }
    let version = Version::parse(&raw.meta("resourceVersion"));
    let stored = StoredObject { json: resource.compact(&raw).into(), version };
    entry.with_tracked(uid, |tracked| tracked.offer(&stored, Some(asked)));
    Ok(stored)
}
