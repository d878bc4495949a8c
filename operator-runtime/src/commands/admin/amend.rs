//! Patches an object's metadata for `retry` and `uninstall`, while others may be writing the same
//! object.
//!
//! Each patch carries the UID and the `resourceVersion` that it was worked out from. So it never
//! overwrites a concurrent change, and never reaches a new object of the same name.

use operator_core::{
    backoff::Backoff,
    client::{Api, Verb},
    failure::{Cause, Failure},
    object::Object,
    resource::ResourceId,
};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// The server goes on calling a webhook for a moment after `uninstall` has removed the webhook's
/// configuration, and writes fail meanwhile. This many attempts take about two seconds, which
/// outlasts that moment.
const MAX_ATTEMPTS: u32 = 12;

/// A change to an object's metadata. It is sent as a merge patch.
#[derive(Default, Serialize)]
pub(super) struct MetadataPatch {
    /// The whole new list of finalizers, if that list changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) finalizers: Option<Vec<String>>,
    /// The annotations to set. A null value removes its annotation.
    #[serde(skip_serializing_if = "Map::is_empty")]
    pub(super) annotations: Map<String, Value>,
}

/// A [`MetadataPatch`] that the server applies only to one state of one object.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ConditionalPatch<'a> {
    uid: &'a str,
    resource_version: &'a str,
    #[serde(flatten)]
    patch: MetadataPatch,
}

/// Writes the patch that `patch_for` returns for `object`. After a conflict or a transient error,
/// it reads the object again and asks `patch_for` again.
///
/// Returns whether a patch was written. No patch is written if `patch_for` returns `None`, or if
/// the object has been deleted meanwhile.
pub(super) async fn amend(
    api: &Api,
    id: &ResourceId,
    mut object: Object,
    patch_for: impl Fn(&Object) -> Option<MetadataPatch>,
) -> Result<bool, Failure> {
    let path = id.object_path(object.namespace(), object.name());
    let mut failures = 0;
    while let Some(patch) = patch_for(&object) {
        let metadata = ConditionalPatch {
            uid: object.uid(),
            resource_version: object.resource_version(),
            patch,
        };
        let body = json!({"metadata": metadata});
        let Err(failure) = api.write(Verb::MERGE, &path, &body).await else {
            return Ok(true);
        };
        failures += 1;
        // `Gone` is a 404. The read below then finds that the object was deleted, which is no
        // error.
        let is_worth_rereading = matches!(
            failure.cause(),
            Cause::Conflict | Cause::Gone | Cause::Throttled | Cause::Unavailable
        );
        if !is_worth_rereading || failures >= MAX_ATTEMPTS {
            return Err(failure);
        }
        back_off(failures, &failure, &path).await;
        match read_again(api, &path, object.uid()).await? {
            Some(newer) => object = newer,
            None => return Ok(false),
        }
    }
    Ok(false)
}

/// Reads the object at `path` again. Returns `None` if the object with this UID is gone, even if
/// another object has taken its name.
async fn read_again(api: &Api, path: &str, uid: &str) -> Result<Option<Object>, Failure> {
    let object = match api.get(path).await {
        Ok(json) => Object::parse(&json),
        Err(failure) if *failure.cause() == Cause::Gone => return Ok(None),
        Err(failure) => return Err(failure),
    };
    if object.uid() == uid { Ok(Some(object)) } else { Ok(None) }
}

/// Waits before a write is tried again, at least for as long as the server's `Retry-After` asks.
/// The jitter is derived from `jitter_seed`, so that objects that fail together retry apart.
pub(super) async fn back_off(failures: u32, last_failure: &Failure, jitter_seed: &str) {
    let mut wait = Backoff::CONTENTION.delay(failures, jitter_seed);
    if let Some(retry_after) = last_failure.retry_after() {
        wait = wait.max(retry_after);
    }
    tokio::time::sleep(wait).await;
}
