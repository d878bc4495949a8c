//! Users whose permissions a test controls, and whose requests it can count.
//!
//! An operator under test logs in as such a user. The test can then take away a permission or
//! revoke a token, and see what the operator does. The audit log tells the user's requests from
//! those of other tests on the same control plane.

use std::path::PathBuf;

use kube::Client;
use serde_json::{Value, json};

use crate::{ControlPlane, Error, Objects, plane, until};

const RBAC_GROUP: &str = "rbac.authorization.k8s.io";
const RBAC_VERSION: &str = "rbac.authorization.k8s.io/v1";
const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const RULES_REVIEWS: &str = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews";
const TOKEN_LIFE_SECONDS: u32 = 24 * 3600;

/// A service account in the `default` namespace.
#[derive(Clone)]
pub struct User {
    /// The administrator's client, which makes the user's tokens and roles.
    admin: Client,
    /// The name of the ServiceAccount.
    account: String,
    token: String,
    kubeconfig: Value,
    /// The file that `kubeconfig` has been written to.
    kubeconfig_path: PathBuf,
}

impl ControlPlane {
    /// Makes a service account that may do everything, until [`User::allow`] says otherwise.
    ///
    /// # Errors
    /// If the name is not valid or is taken.
    pub async fn user(&self, account: &str) -> Result<User, Error> {
        let admin = self.client()?;
        let accounts = Objects::new(admin.clone(), ACCOUNTS);
        accounts.create(json!({"metadata": {"name": account}})).await?;
        let token = issue_token(&admin, account, None).await?;

        let kubeconfig = self.kubeconfig_with(json!({"token": token}));
        let file = format!("{account}.kubeconfig");
        self.write(&file, kubeconfig.to_string())?;

        let kubeconfig_path = self.path(file);
        let user = User { admin, account: account.into(), token, kubeconfig, kubeconfig_path };
        user.allow_everything().await?;
        Ok(user)
    }
}

impl User {
    /// The name that the server knows the user by.
    pub fn name(&self) -> String {
        format!("system:serviceaccount:default:{}", self.account)
    }

    /// The user's token, which lasts a day.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// The path of the user's kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig_path.clone()
    }

    /// A client that logs in as the user.
    ///
    /// # Errors
    /// If the control plane's files have been tampered with.
    pub fn client(&self) -> Result<Client, Error> {
        plane::client(self.kubeconfig.clone())
    }

    /// Issues another token. To revoke it, give the same `label` to
    /// [`revoke_token`](Self::revoke_token).
    ///
    /// # Errors
    /// If the label is in use.
    pub async fn revocable_token(&self, label: &str) -> Result<String, Error> {
        // Kubernetes cannot revoke a token as such. But a token can be bound to a Secret, and is
        // then valid only while that Secret exists.
        let secret = self.secret_name(label);
        self.secrets().create(json!({"metadata": {"name": secret}})).await?;
        issue_token(&self.admin, &self.account, Some(&secret)).await
    }

    /// Revokes a [`revocable_token`](Self::revocable_token). The server may honour it for ten more
    /// seconds.
    ///
    /// # Errors
    /// If there is no token with this label.
    pub async fn revoke_token(&self, label: &str) -> Result<(), Error> {
        self.secrets().delete(&self.secret_name(label)).await
    }

    fn secrets(&self) -> Objects {
        Objects::new(self.admin.clone(), SECRETS)
    }

    /// The name of the Secret that the revocable token with this label is bound to.
    fn secret_name(&self, label: &str) -> String {
        format!("{}-{label}", self.account)
    }

    /// Lets the user do everything.
    ///
    /// # Errors
    /// If the server refuses.
    pub async fn allow_everything(&self) -> Result<(), Error> {
        self.allow(None, json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])).await
    }

    /// Replaces the user's RBAC rules in one namespace, or with `None` its cluster-wide rules, and
    /// waits until they take effect. Open watches stay open, as they do in any cluster.
    ///
    /// # Errors
    /// If the rules are not valid.
    pub async fn allow(&self, namespace: Option<&str>, rules: Value) -> Result<(), Error> {
        // The server's authorizer reads roles from a cache, so new rules count a moment after they
        // are stored. To learn when, add a rule for a made-up API group, and wait until the
        // authorizer reports that rule.
        let marker_group = format!("{:x}.operator-testkit.invalid", fastrand::u64(..));
        let mut rules = match rules {
            Value::Array(rules) => rules,
            Value::Null => Vec::new(),
            other => {
                return Err(Error::Other(format!("the RBAC rules are {other}; write a list")));
            }
        };
        rules
            .push(json!({"apiGroups": [marker_group], "resources": ["beacons"], "verbs": ["get"]}));
        self.apply_role(namespace, rules).await?;
        self.until_has_rule_for(&marker_group, namespace.unwrap_or("default")).await
    }

    /// Applies the user's Role in `namespace`, or else its ClusterRole, and the binding to it.
    async fn apply_role(&self, namespace: Option<&str>, rules: Vec<Value>) -> Result<(), Error> {
        // The prefix is completed below, as in `../namespaces/a/roles` or `../clusterroles`.
        let (kind, prefix) = match namespace {
            Some(namespace) => ("Role", format!("/apis/{RBAC_VERSION}/namespaces/{namespace}/")),
            None => ("ClusterRole", format!("/apis/{RBAC_VERSION}/cluster")),
        };
        let roles = Objects::new(self.admin.clone(), format!("{prefix}roles"));
        let bindings = Objects::new(self.admin.clone(), format!("{prefix}rolebindings"));

        let name = format!("testkit:{}", self.account);
        let role = json!({
            "apiVersion": RBAC_VERSION,
            "kind": kind,
            "metadata": {"name": name},
            "rules": rules,
        });
        let binding = json!({
            "apiVersion": RBAC_VERSION,
            "kind": format!("{kind}Binding"),
            "metadata": {"name": name},
            "roleRef": {"apiGroup": RBAC_GROUP, "kind": kind, "name": name},
            "subjects": [{"kind": "User", "name": self.name()}],
        });
        roles.apply(role).await?;
        bindings.apply(binding).await?;
        Ok(())
    }

    /// Waits until the server's authorizer says that the user has a rule for `api_group`.
    async fn until_has_rule_for(&self, api_group: &str, namespace: &str) -> Result<(), Error> {
        let reviews = Objects::new(self.client()?, RULES_REVIEWS);
        let review = json!({"spec": {"namespace": namespace}});
        let check = async || match reviews.create(review.clone()).await {
            Ok(reply) if reply.to_string().contains(api_group) => Some(()),
            _ => None,
        };
        until("the new rules to count", check).await
    }
}

/// Asks for a token of the ServiceAccount `account`. With `bound_to_secret`, the token is valid
/// only while the Secret of that name exists.
async fn issue_token(
    admin: &Client,
    account: &str,
    bound_to_secret: Option<&str>,
) -> Result<String, Error> {
    let bound_to =
        bound_to_secret.map(|name| json!({"apiVersion": "v1", "kind": "Secret", "name": name}));
    let spec = json!({"expirationSeconds": TOKEN_LIFE_SECONDS, "boundObjectRef": bound_to});
    let tokens = Objects::new(admin.clone(), format!("{ACCOUNTS}/{account}/token"));
    let reply = tokens.create(json!({"spec": spec})).await?;
    match reply["status"]["token"].as_str() {
        Some(token) => Ok(token.to_owned()),
        None => Err(Error::Other(format!("the API server sent no token for {account}"))),
    }
}
