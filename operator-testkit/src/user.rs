//! Users whose permissions a test controls, and whose requests it can count.

use std::path::PathBuf;

use kube::Client;
use serde_json::{Value, json};

use crate::{ControlPlane, Error, Objects, plane, until};

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1";
const ACCOUNTS: &str = "/api/v1/namespaces/default/serviceaccounts";

/// A service account in the `default` namespace.
#[derive(Clone)]
pub struct User {
    admin: Client,
    account: String,
    token: String,
    kubeconfig: (PathBuf, Value),
}

impl ControlPlane {
    /// Makes a service account that may do everything, until [`User::allow`] says otherwise.
    ///
    /// # Errors
    /// If the name is not valid or is taken.
    pub async fn user(&self, account: &str) -> Result<User, Error> {
        let admin = self.client()?;
        Objects::new(admin.clone(), ACCOUNTS)
            .create(json!({"metadata": {"name": account}}))
            .await?;
        let mut user = User {
            admin,
            account: account.into(),
            token: String::new(),
            kubeconfig: Default::default(),
        };
        user.token = user.issue_token(None).await?;
        let file = format!("{account}.kubeconfig");
        let kubeconfig = self.kubeconfig_with(json!({"token": user.token}));
        self.write(&file, kubeconfig.to_string())?;
        user.kubeconfig = (self.path(file), kubeconfig);
        user.allow_everything().await?;
        Ok(user)
    }
}

impl User {
    /// The name that the server knows it by.
    pub fn name(&self) -> String {
        format!("system:serviceaccount:default:{}", self.account)
    }

    /// Its token, which lasts a day.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Its kubeconfig.
    pub fn kubeconfig(&self) -> PathBuf {
        self.kubeconfig.0.clone()
    }

    /// Its client.
    ///
    /// # Errors
    /// If the plane's files have been tampered with.
    pub fn client(&self) -> Result<Client, Error> {
        plane::client(self.kubeconfig.1.clone())
    }

    /// Another token, which [`revoke_token`](Self::revoke_token) ends under this `label`.
    ///
    /// # Errors
    /// If the label is in use.
    pub async fn revocable_token(&self, label: &str) -> Result<String, Error> {
        let name = format!("{}-{label}", self.account);
        self.anchors().create(json!({"metadata": {"name": name}})).await?;
        self.issue_token(Some(json!({"apiVersion": "v1", "kind": "Secret", "name": name}))).await
    }

    /// Ends a [`revocable_token`](Self::revocable_token). The server may honour it for ten more
    /// seconds.
    ///
    /// # Errors
    /// If there is no token with this label.
    pub async fn revoke_token(&self, label: &str) -> Result<(), Error> {
        self.anchors().delete(&format!("{}-{label}", self.account)).await
    }

    fn anchors(&self) -> Objects {
        Objects::new(self.admin.clone(), "/api/v1/namespaces/default/secrets")
    }

    async fn issue_token(&self, bound_to: Option<Value>) -> Result<String, Error> {
        let tokens = Objects::new(self.admin.clone(), format!("{ACCOUNTS}/{}/token", self.account));
        let reply = tokens
            .create(json!({"spec": {"expirationSeconds": 86_400, "boundObjectRef": bound_to}}))
            .await?;
        Ok(reply["status"]["token"].as_str().unwrap_or_default().into())
    }

    /// Lets it do everything.
    ///
    /// # Errors
    /// If the server refuses.
    pub async fn allow_everything(&self) -> Result<(), Error> {
        self.allow(None, json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["*"]}])).await
    }

    /// Replaces its RBAC rules in one namespace, or its cluster-wide ones, and waits until they
    /// take effect. Open watches stay open, as they do in any cluster.
    ///
    /// # Errors
    /// If the rules are not valid.
    pub async fn allow(&self, namespace: Option<&str>, rules: Value) -> Result<(), Error> {
        let (kind, base) = match namespace {
            Some(namespace) => ("Role", format!("{RBAC}/namespaces/{namespace}/role")),
            None => ("ClusterRole", format!("{RBAC}/clusterrole")),
        };
        // Add a rule for a made-up API group. Once a rules review shows it, the authorizer has read
        // the role.
        let beacon = format!("{:x}.operator-testkit.invalid", fastrand::u64(..));
        let beacon_rule =
            json!({"apiGroups": [beacon], "resources": ["beacons"], "verbs": ["get"]});
        let rules: Value =
            rules.as_array().into_iter().flatten().cloned().chain([beacon_rule]).collect();
        let api_version = "rbac.authorization.k8s.io/v1";
        let metadata = json!({"name": format!("testkit:{}", self.account)});
        let role =
            json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": rules});
        Objects::new(self.admin.clone(), format!("{base}s")).apply(role).await?;
        let binding = json!({
            "apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": metadata["name"]},
            "subjects": [{"kind": "User", "name": self.name()}],
        });
        Objects::new(self.admin.clone(), format!("{base}bindings")).apply(binding).await?;
        let reviews =
            Objects::new(self.client()?, "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews");
        let review = json!({"spec": {"namespace": namespace.unwrap_or("default")}});
        let has_beacon = |rules: &Value| rules.to_string().contains(&beacon);
        let check = async || reviews.create(review.clone()).await.ok().filter(has_beacon);
        until("the new rules to count", check).await.map(drop)
    }
}
