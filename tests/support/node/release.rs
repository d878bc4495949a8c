//! An operator that Helm has installed on the node, and the things that happen to its pods.

use std::{path::Path, process::Command};

use kube::{Client, config::Kubeconfig};
use operator_testkit::until_within;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{PATIENCE, TestNamespace, namespace::run_beside};
use crate::{Program, condition};

const ACCOUNT_MOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/NS/leases";

pub struct Release {
    pub namespace: TestNamespace,
    /// Has the chart, and is Helm's home.
    folder: TempDir,
}

impl Release {
    /// Installs the chart that `binary` writes, into a new namespace that enforces `restricted`.
    pub async fn install(binary: &Path, image: &str) -> Self {
        let namespace = TestNamespace::new().await;
        let level = "pod-security.kubernetes.io/enforce=restricted";
        namespace.kubectl(&["label", "namespace", &namespace.name, level]).await;
        let folder = tempfile::tempdir().unwrap();
        let mut chart = Program::command(binary);
        chart.env_remove("OPERATOR_HEALTH_ADDR").current_dir(&folder);
        chart.args(["chart", "--dir=chart", "--image", image]);
        run_beside(chart).await.unwrap();

        let release = Self { namespace, folder };
        release.helm(&["install", "op", "chart"]).await;
        release
    }

    /// Helm waits until the pods are ready.
    async fn helm(&self, arguments: &[&str]) {
        let mut helm = Command::new(xtask::node::conda_prefix().join("bin/helm"));
        helm.env("HOME", self.folder.path()).env("KUBECONFIG", xtask::node::kubeconfig());
        helm.current_dir(&self.folder).args(arguments);
        helm.args(["--namespace", &self.namespace.name, "--wait", "--timeout=3m"]);
        run_beside(helm).await.unwrap();
    }

    /// A rolling update to these values. It returns once the old pods are gone.
    pub async fn upgrade(&self, values: Value) {
        std::fs::write(self.folder.path().join("values.json"), values.to_string()).unwrap();
        self.replace_pods(&["upgrade", "op", "chart", "--values=values.json"]).await;
    }

    /// A rolling update back to the first revision, after the chart's hook has run as a pod.
    pub async fn roll_back(&self) {
        self.replace_pods(&["rollback", "op", "1"]).await;
    }

    async fn replace_pods(&self, helm_arguments: &[&str]) {
        let old = self.pods().await;
        self.helm(helm_arguments).await;
        for pod in &old {
            self.namespace.pods().until_gone(name(pod)).await.unwrap();
        }
    }

    /// The Deployment's pods, once there are two and both are ready.
    pub async fn pods(&self) -> Vec<Value> {
        let are_ready = async || {
            let mut pods = self.namespace.pods().list().await.unwrap();
            pods.retain(|pod| pod["metadata"]["ownerReferences"][0]["kind"] == "ReplicaSet");
            let is_ready = |pod| condition(pod, "Ready")["status"] == "True";
            (pods.len() == 2 && pods.iter().all(is_ready)).then_some(pods)
        };
        until_within(PATIENCE, "two ready pods", are_ready).await.unwrap()
    }

    /// The Lease's `holderIdentity`, and the pod that it names.
    async fn leader(&self) -> (String, Value) {
        let find = async || {
            let lease = self.namespace.at(LEASES).list().await.unwrap().pop()?;
            let holder = lease["spec"]["holderIdentity"].as_str()?.to_owned();
            let pod = self.pods().await.into_iter().find(|pod| holder.starts_with(name(pod)))?;
            Some((holder, pod))
        };
        until_within(PATIENCE, "a leader", find).await.unwrap()
    }

    async fn until_another_leads(&self, holder: &str) {
        let has_moved = async || (self.leader().await.0 != holder).then_some(());
        until_within(PATIENCE, "another leader", has_moved).await.unwrap();
    }

    /// Sends SIGKILL to the leader's process. The kubelet then starts its container again.
    pub async fn kill_leader(&self) {
        let (holder, pod) = self.leader().await;
        self.namespace.kill_container(&pod).await;
        self.until_another_leads(&holder).await;
    }

    /// Deletes the leader's pod, as the drain of its node would.
    pub async fn delete_leader(&self) {
        let (holder, pod) = self.leader().await;
        self.namespace.kubectl(&["delete", "pod", name(&pod)]).await;
        self.until_another_leads(&holder).await;
    }

    /// A rolling update to pods whose token [`rotate_token`](Self::rotate_token) can replace.
    ///
    /// The kubelet renews a token of its own after eight minutes at the earliest. So the token comes
    /// from a Secret, in a projected volume at the usual path.
    pub async fn upgrade_to_a_token_from_a_secret(&self) {
        self.issue_token("first").await;
        let own_namespace =
            json!({"path": "namespace", "fieldRef": {"fieldPath": "metadata.namespace"}});
        let sources = json!([
            {"secret": {"name": "token"}},
            {"configMap": {"name": "kube-root-ca.crt"}},
            {"downwardAPI": {"items": [own_namespace]}},
        ]);
        let values = json!({
            "extraVolumes": [{"name": "token", "projected": {"sources": sources}}],
            "extraVolumeMounts": [{"name": "token", "mountPath": ACCOUNT_MOUNT}],
        });
        self.upgrade(values).await;
    }

    /// Has the kubelet replace the pods' token, and revokes the old one. The same processes must go
    /// on, and the leader must renew its Lease with the new token.
    pub async fn rotate_token(&self) {
        let before = self.pods().await;
        let old = self.token_in(&before[0]);
        let new = self.issue_token("second").await;
        let has_arrived = async || before.iter().all(|pod| self.token_in(pod) == new).then_some(());
        until_within(PATIENCE, "the new token", has_arrived).await.unwrap();
        self.namespace.at(SECRETS).delete("first").await.unwrap();
        until_refused(&old).await;

        let leases = self.namespace.at(LEASES);
        let lease = leases.list().await.unwrap().remove(0);
        let is_renewed = |now: &Value| now["spec"]["renewTime"] != lease["spec"]["renewTime"];
        self.namespace.until(LEASES, name(&lease), is_renewed).await;
        let containers = |pods: &[Value]| -> Vec<Value> {
            pods.iter()
                .map(|pod| pod["status"]["containerStatuses"][0]["containerID"].clone())
                .collect()
        };
        assert_eq!(containers(&self.pods().await), containers(&before));
    }

    /// The token as the pod sees it, read from the kubelet's folder.
    fn token_in(&self, pod: &Value) -> String {
        let uid = pod["metadata"]["uid"].as_str().unwrap();
        let file =
            format!("/var/lib/kubelet/pods/{uid}/volumes/kubernetes.io~projected/token/token");
        std::fs::read_to_string(file).unwrap()
    }

    /// Puts a token of the pods' ServiceAccount into the Secret `token`. Deleting the Secret `label`
    /// revokes it.
    async fn issue_token(&self, label: &str) -> String {
        let secrets = self.namespace.at(SECRETS);
        secrets.create(json!({"metadata": {"name": label}})).await.unwrap();
        let pod = self.pods().await.remove(0);
        let account = pod["spec"]["serviceAccountName"].as_str().unwrap();
        let binding = ["--bound-object-kind=Secret", "--bound-object-name", label];
        let token =
            self.namespace.kubectl(&[&["create", "token", account], &binding[..]].concat()).await;
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": "token"},
            "stringData": {"token": token},
        });
        secrets.apply(secret).await.unwrap();
        token
    }

    /// The lines at ERROR in the logs of the present pods.
    pub async fn errors(&self) -> Vec<String> {
        let mut errors = Vec::new();
        for pod in self.pods().await {
            let log = self.namespace.kubectl(&["logs", name(&pod)]).await;
            assert!(log.contains("INFO"), "{log}");
            errors.extend(log.lines().filter(|line| line.contains("ERROR")).map(str::to_owned));
        }
        errors
    }

    pub async fn uninstall(self) {
        self.helm(&["uninstall", "op"]).await;
    }
}

async fn until_refused(token: &str) {
    let mut kubeconfig = Kubeconfig::read_from(xtask::node::kubeconfig()).unwrap();
    kubeconfig.auth_infos[0].auth_info.as_mut().unwrap().token = Some(token.to_owned().into());
    let client = Client::try_from(kubeconfig).unwrap();
    let is_refused = async || match client.list_api_groups().await {
        Err(kube::Error::Api(status)) if status.code == 401 => Some(()),
        _ => None,
    };
    until_within(PATIENCE, "the old token to be refused", is_refused).await.unwrap();
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}
