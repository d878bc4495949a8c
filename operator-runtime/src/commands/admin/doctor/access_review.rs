//! Asks the API server whether a user has a permission, as `kubectl auth can-i` does.

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReviewSpec, SubjectAccessReviewSpec,
};
use operator_core::{
    client::{Api, Verb, garbled},
    failure::Failure,
    resource::rbac::Permission,
};
use serde::Deserialize;
use serde_json::{Value, json};

pub(super) const SERVICE_ACCOUNT_PREFIX: &str = "system:serviceaccount:";

/// The parts of the user name `system:serviceaccount:NAMESPACE:NAME`.
pub(super) struct ServiceAccount<'a> {
    pub(super) namespace: &'a str,
    pub(super) name: &'a str,
}

impl<'a> ServiceAccount<'a> {
    /// Splits a user name into its parts. Returns `None` if the user is not a ServiceAccount.
    pub(super) fn from_user(user: &'a str) -> Option<Self> {
        let (namespace, name) = user.strip_prefix(SERVICE_ACCOUNT_PREFIX)?.split_once(':')?;
        Some(Self { namespace, name })
    }
}

/// The server's answer to either kind of access review.
#[derive(Deserialize)]
struct Review {
    status: ReviewStatus,
}

#[derive(Deserialize)]
struct ReviewStatus {
    allowed: bool,
}

/// Whether `user` has `permission`. With no `user`, it asks for the user who is logged in.
pub(super) async fn is_allowed(
    api: &Api,
    user: Option<&str>,
    permission: &Permission,
) -> Result<bool, Failure> {
    let resource_attributes = Some(attributes_of(permission));
    match user {
        None => {
            let spec = SelfSubjectAccessReviewSpec { resource_attributes, ..Default::default() };
            review(api, "selfsubjectaccessreviews", json!({"spec": spec})).await
        }
        Some(user) => {
            let spec = SubjectAccessReviewSpec {
                resource_attributes,
                user: Some(user.to_owned()),
                groups: Some(groups_of(user)),
                ..Default::default()
            };
            review(api, "subjectaccessreviews", json!({"spec": spec})).await
        }
    }
}

/// Creates an access review of the resource `plural`, and returns whether the access is allowed.
async fn review(api: &Api, plural: &str, body: Value) -> Result<bool, Failure> {
    let path = format!("/apis/authorization.k8s.io/v1/{plural}");
    let reply = api.write_unqueued(Verb::CREATE, &path, &body).await?;
    let review: Review = serde_json::from_slice(&reply).map_err(|_| garbled())?;
    Ok(review.status.allowed)
}

fn attributes_of(permission: &Permission) -> ResourceAttributes {
    let (resource, subresource) = permission.parts();
    ResourceAttributes {
        namespace: permission.namespace.clone(),
        group: Some(permission.group.clone()),
        resource: Some(resource.to_owned()),
        subresource: subresource.map(str::to_owned),
        name: permission.name.clone(),
        verb: Some(permission.verb.clone()),
        ..Default::default()
    }
}

/// The groups that the server gives `user` at login. A SubjectAccessReview does not add them by
/// itself, and a role may be bound to one of these groups instead of the user.
fn groups_of(user: &str) -> Vec<String> {
    let mut groups = Vec::new();
    if let Some(account) = ServiceAccount::from_user(user) {
        groups.push("system:serviceaccounts".to_owned());
        groups.push(format!("system:serviceaccounts:{}", account.namespace));
    }
    groups.push("system:authenticated".to_owned());
    groups
}
