//! Reads an object that the webhooks depend on and that may not exist yet, such as their Service,
//! their Secret or a CRD.

use operator_core::{
    client::Api,
    failure::{Cause, Failure},
};
use serde::de::DeserializeOwned;

/// Gets the object at `path`. Returns `None` if the API server answers with NotFound.
pub(super) async fn get_if_exists<T: DeserializeOwned>(
    api: &Api,
    path: &str,
) -> Result<Option<T>, Failure> {
    match api.get_as(path).await {
        Ok(object) => Ok(Some(object)),
        Err(failure) if *failure.cause() == Cause::Gone => Ok(None),
        Err(failure) => Err(failure),
    }
}
