//! Asks the server for our user name, and refuses to run as `system:anonymous`.

use operator_core::{
    backoff::Backoff,
    failure::{Cause, Failure, Policy},
};
use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Api, Verb};
use crate::Error;

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";

pub(crate) async fn who_am_i(api: &Api) -> Result<String, Failure> {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let reply = api.write_at_once(Verb::CREATE, REVIEWS, &review).await?;
    let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
    Ok(reply["status"]["userInfo"]["username"].as_str().unwrap_or_default().into())
}

/// Logs the user's name. It retries silently while the server is unavailable, since the watches
/// report that.
pub(crate) async fn announce(
    api: &Api,
    known_as: &watch::Sender<Option<String>>,
) -> Result<(), Error> {
    let from = api.session().origin().map(|origin| format!(" from {origin}")).unwrap_or_default();
    let anonymous =
        || Error::Credentials(format!("the server takes the client{from} for system:anonymous"));
    let is_transient = |failure: &Failure| {
        failure.policy() == Policy::Login
            || matches!(failure.cause(), Cause::Unavailable | Cause::Throttled)
    };
    let mut tolerated_refusals = 0..3;
    for failures in 1.. {
        match who_am_i(api).await {
            Ok(user) if user == "system:anonymous" => return Err(anonymous()),
            Ok(user) => {
                tracing::info!(user, "logged in{from}");
                known_as.send_replace(Some(user));
            }
            Err(failure) if *failure.cause() == Cause::Anonymous => return Err(anonymous()),
            // A server that has just started may not know service accounts yet.
            Err(failure)
                if failure.policy() == Policy::Login && tolerated_refusals.next().is_none() =>
            {
                let why = failure.message();
                return Err(Error::Credentials(format!("the server refuses those{from}: {why}")));
            }
            Err(failure) if is_transient(&failure) => {
                tokio::time::sleep(Backoff::CONNECTION.delay(failures, REVIEWS)).await;
                continue;
            }
            Err(failure) => {
                tracing::info!("logged in{from}; the server does not say as whom: {failure}")
            }
        }
        break;
    }
    Ok(())
}
