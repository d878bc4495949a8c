//! The one place where a watched object is written, or read outside its watch.

use operator_core::{
    failure::{Cause, Failure},
    plan::Write,
    raw::Wire,
    resource::Version,
};

use crate::{
    client::{Api, Verb, garbled},
    clock::Stamp,
    cluster::Resource,
    store::{Slot, Stored},
};

/// Sends a patch, and returns the state that it made.
pub(crate) async fn patch(
    api: &Api,
    watched: &Resource,
    slot: &Slot,
    uid: &str,
    write: &Write,
) -> Result<Stored, Failure> {
    let mut path = watched.id.object_path(slot.namespace(), slot.name());
    if write.to_status() {
        path.push_str("/status");
    }
    let asked = Stamp::now();
    let reply = api.write(Verb::Merge, &path, &write.patch).await;
    if write.to_status()
        && reply.as_ref().is_err_and(|failure| matches!(failure.cause(), Cause::Gone | Cause::NotServed))
        && slot.present().is_some()
    {
        // A CRD that has lost its status subresource answers as if the object were gone.
        watched.rediscover(api).await;
    }
    keep(watched, slot, uid, &reply?, asked)
}

/// Reads the object afresh. [`Cause::Gone`] means that this UID no longer exists.
pub(crate) async fn reread(api: &Api, watched: &Resource, slot: &Slot, uid: &str) -> Result<Stored, Failure> {
    let asked = Stamp::now();
    keep(watched, slot, uid, &api.get(&watched.id.object_path(slot.namespace(), slot.name())).await?, asked)
}

fn keep(watched: &Resource, slot: &Slot, uid: &str, reply: &[u8], asked: Stamp) -> Result<Stored, Failure> {
    let wire = Wire::parse(reply).filter(|wire| !wire.meta("uid").is_empty()).ok_or_else(garbled)?;
    if wire.meta("uid") != uid {
        return Err(Failure::new(Cause::Gone, "the name now belongs to another object"));
    }
    let stored = Stored {
        json: watched.compact(&wire).into(),
        version: Version::parse(&wire.meta("resourceVersion")),
    };
    slot.with_life(uid, |life| life.offer(&stored, Some(asked)));
    Ok(stored)
}
