//! Asks the server for the operator's user name, and refuses to run as `system:anonymous`.
//!
//! Without this check at start-up, credentials that the server ignores would show only as a 403 on
//! every request, which looks like a missing RBAC rule.

use serde_json::{Value, json};
use tokio::sync::watch;

use super::{Api, LOG_TARGET, Retried, Verb, auth::AuthError, retry};
use crate::failure::{Cause, Failure, Policy};

const REVIEWS: &str = "/apis/authentication.k8s.io/v1/selfsubjectreviews";
/// How many 401s are retried. A server that has just started may not know service accounts yet.
const TOLERATED_REFUSALS: u32 = 3;

/// Asks the server as which user the operator is logged in; empty if the reply names no user.
pub async fn who_am_i(api: &Api) -> Result<String, Failure> {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    let reply = api.write_unqueued(Verb::CREATE, REVIEWS, &review).await?;
    let reply: Value = serde_json::from_slice(&reply).unwrap_or(Value::Null);
    Ok(reply["status"]["userInfo"]["username"].as_str().unwrap_or_default().into())
}

/// Logs the user's name at start-up, and sends it to `known_as`, from which the webhooks learn to
/// recognise the operator's own requests. This waits for a server that is unavailable.
///
/// It fails if the server refuses or ignores the credentials. A server that does not offer
/// SelfSubjectReview is no error.
pub async fn announce(
    api: &Api,
    known_as: &watch::Sender<Option<String>>,
) -> Result<(), AuthError> {
    let from = match api.session().origin() {
        Some(origin) => format!(" from {origin}"),
        None => String::new(),
    };
    let anonymous = format!("the server takes the client{from} for system:anonymous");
    match retry(AskWhoAmI { api, refusals: 0 }).await {
        Ok(user) if user == "system:anonymous" => return Err(AuthError(anonymous)),
        Ok(user) => {
            tracing::info!(target: LOG_TARGET, user, "logged in{from}");
            known_as.send_replace(Some(user));
        }
        Err(failure) if *failure.cause() == Cause::Anonymous => {
            return Err(AuthError(anonymous));
        }
        Err(failure) if failure.policy() == Policy::Login => {
            let why = failure.message();
            return Err(AuthError(format!("the server refuses those{from}: {why}")));
        }
        Err(failure) => {
            tracing::info!(
                target: LOG_TARGET,
                "logged in{from}; the server does not say as whom: {failure}"
            )
        }
    }
    Ok(())
}

/// [`who_am_i`], as work for [`retry`].
struct AskWhoAmI<'a> {
    api: &'a Api,
    /// How often the server has refused the credentials.
    refusals: u32,
}

impl Retried for AskWhoAmI<'_> {
    type Output = String;

    async fn attempt(&mut self) -> Result<String, Failure> {
        who_am_i(self.api).await
    }

    fn gives_up(&mut self, failure: &Failure) -> bool {
        match failure.cause() {
            Cause::Unavailable | Cause::Throttled => false,
            Cause::Expired => {
                self.refusals += 1;
                self.refusals > TOLERATED_REFUSALS
            }
            _ => true,
        }
    }

    /// Reports nothing, since the watches already report a server that is unavailable.
    fn report_retry(&mut self, _failure: Failure) {}
}
