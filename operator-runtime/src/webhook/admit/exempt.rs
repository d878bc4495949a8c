//! The three kinds of update that are allowed without calling a handler.
//!
//! A stored object may break a rule that was added later, so that a handler denies every update of
//! that object. It must still be possible to:
//!
//! - rewrite the object in the CRD's stored version, with the command `migrate`;
//! - remove its finalizers, so that its deletion can finish;
//! - let the operator store its *bookkeeping* on the object: its own annotations and finalizer, and
//!   the status.

use std::time::Duration;

use operator_core::{admission, client::MIGRATOR, object::Object};
use tokio::time::timeout;

use super::request::Request;
use crate::{cluster::Cluster, registry::Registry};

/// How long a review waits for the operator's own user name, which is unknown just after the start.
const IDENTITY_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether the update from `old` to `new` is one of the three kinds.
pub(super) async fn is_exempt(
    cluster: &Cluster,
    registry: &Registry,
    request: &Request,
    old: &Object,
    new: &Object,
) -> bool {
    // If an object is nested too deeply, only its metadata was decoded. The update could then have
    // changed anything.
    if old.body_missing() || new.body_missing() {
        return false;
    }
    // Any client can claim the field manager of `migrate`. But such a client gains nothing, because
    // the update must also change nothing but `managedFields`.
    if has_field_manager_of_migrate(cluster, request) && admission::only_managed_fields(old, new) {
        return true;
    }
    if admission::only_removes_finalizers(old, new) {
        return true;
    }
    // Any client could change only the bookkeeping, for example to forge the operator's record. So
    // the request must also come from the operator's own user.
    admission::only_bookkeeping(old, new, &cluster.name, registry.kopf.as_ref())
        && is_own_user(cluster, request.username()).await
}

/// Whether the request has the field manager of `migrate`, which is the operator's name followed by
/// [`MIGRATOR`].
fn has_field_manager_of_migrate(cluster: &Cluster, request: &Request) -> bool {
    let Some(field_manager) = request.field_manager() else { return false };
    field_manager.strip_suffix(MIGRATOR) == Some(cluster.name.as_str())
}

/// Whether the API server knows the operator as `username`. It is `false` if the API server has not
/// told us our user name in time.
async fn is_own_user(cluster: &Cluster, username: &str) -> bool {
    let mut known_as = cluster.known_as.subscribe();
    match timeout(IDENTITY_TIMEOUT, known_as.wait_for(Option::is_some)).await {
        Ok(Ok(own_name)) => own_name.as_deref() == Some(username),
        _ => false,
    }
}
