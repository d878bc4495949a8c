//! Patches an object's metadata for a command, retrying on conflicts.

use operator_core::{
    backoff::Backoff,
    client::{Api, Verb},
    failure::{Cause, Failure},
    object::Object,
    resource::ResourceId,
};
use serde_json::{Value, json};

/// About two seconds, since the server goes on calling a webhook for a moment after `uninstall` has
/// removed it.
const AMEND_TRIES: u32 = 12;

/// Patches `metadata` with what `change` returns. After a conflict or a transient error, it rereads
/// the object and calls `change` again. Returns whether a patch was written.
pub(crate) async fn amend(
    api: &Api,
    id: &ResourceId,
    mut object: Object,
    change: impl Fn(&Object) -> Option<Value>,
) -> Result<bool, Failure> {
    let path = id.object_path(object.namespace(), object.name());
    let mut failures = 0;
    while let Some(mut metadata) = change(&object) {
        metadata["uid"] = object.uid().into();
        metadata["resourceVersion"] = object.resource_version().into();
        let Err(failure) = api.write(Verb::MERGE, &path, &json!({"metadata": metadata})).await
        else {
            return Ok(true);
        };
        failures += 1;
        let may_pass = matches!(
            failure.cause(),
            Cause::Conflict | Cause::Gone | Cause::Throttled | Cause::Unavailable
        );
        if !may_pass || failures >= AMEND_TRIES {
            return Err(failure);
        }
        let wait = Backoff::CONTENTION
            .delay(failures, &path)
            .max(failure.retry_after().unwrap_or_default());
        tokio::time::sleep(wait).await;
        match api.get(&path).await.map(|json| Object::parse(&json)) {
            Ok(newer) if newer.uid() == object.uid() => object = newer,
            Err(failure) if *failure.cause() != Cause::Gone => return Err(failure),
            _ => break,
        }
    }
    Ok(false)
}
