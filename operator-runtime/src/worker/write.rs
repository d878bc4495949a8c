//! The one place where a watched object is written, or read outside its watch.

use operator_core::{
    backoff::Backoff,
    failure::{Cause, Failure},
    object::Object,
    plan::Write,
    resource::{ResourceId, Version},
    wire::Wire,
};
use serde_json::{Value, json};

use crate::{
    client::{self, Api, Verb, garbled},
    cluster::Watched,
    store::{Slot, Stamp, Stored},
    watch,
};

const AMEND_TRIES: u32 = 8;

/// Sends a patch, and returns the state that it made.
pub(crate) async fn patch(
    api: &Api,
    watched: &Watched,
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
        client::rediscover(api, watched).await;
    }
    keep(watched, slot, uid, &reply?, asked)
}

/// For a command: sends the patch that `change` works out for `metadata`, and does so anew if the
/// object has changed meanwhile. Returns whether there was anything to send.
pub(crate) async fn amend(
    api: &Api,
    id: &ResourceId,
    mut object: Object,
    change: impl Fn(&Object) -> Option<Value>,
) -> Result<bool, Failure> {
    let path = id.object_path(object.namespace(), object.name());
    let mut failures = 0;
    while let Some(mut metadata) = change(&object) {
        (metadata["uid"], metadata["resourceVersion"]) =
            (object.uid().into(), object.resource_version().into());
        let Err(failure) = api.write(Verb::Merge, &path, &json!({"metadata": metadata})).await else {
            return Ok(true);
        };
        failures += 1;
        let may_pass =
            matches!(failure.cause(), Cause::Conflict | Cause::Gone | Cause::Throttled | Cause::Unavailable);
        if !may_pass || failures >= AMEND_TRIES {
            return Err(failure);
        }
        tokio::time::sleep(
            Backoff::CONTENTION.delay(failures, &path).max(failure.retry_after().unwrap_or_default()),
        )
        .await;
        match api.get(&path).await.map(|json| Object::parse(&json)) {
            Ok(newer) if newer.uid() == object.uid() => object = newer,
            Err(failure) if *failure.cause() != Cause::Gone => return Err(failure),
            _ => break,
        }
    }
    Ok(false)
}

/// Reads the object afresh. [`Cause::Gone`] means that this UID no longer exists.
pub(crate) async fn reread(api: &Api, watched: &Watched, slot: &Slot, uid: &str) -> Result<Stored, Failure> {
    let asked = Stamp::now();
    keep(watched, slot, uid, &api.get(&watched.id.object_path(slot.namespace(), slot.name())).await?, asked)
}

fn keep(watched: &Watched, slot: &Slot, uid: &str, reply: &[u8], asked: Stamp) -> Result<Stored, Failure> {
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
