//! One test's namespace on the node.

use std::process::Command;

use kube::{Client, Config};
use operator_testkit::{Objects, until_within};
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use super::{PATIENCE, output, volumes};

/// Its claims get volumes. Dropping it deletes the namespace, so that its pods stop.
pub struct TestNamespace {
    pub name: String,
    pub client: Client,
    provisioner: JoinHandle<()>,
}

impl TestNamespace {
    pub async fn new() -> Self {
        // Outside the node, the kubeconfig would be that of somebody's real cluster.
        assert!(xtask::node::is_running(), "run this test with `cargo xtask test --node`");
        let kubeconfig = kube::config::Kubeconfig::read_from(xtask::node::kubeconfig()).unwrap();
        let client = Client::try_from(Config::try_from(kubeconfig).unwrap()).unwrap();
        let name = format!("test-{:010x}", fastrand::u64(..1 << 40));
        volumes::apply_classes(&client).await;
        let provisioner = tokio::spawn(volumes::provision(client.clone(), name.clone()));

        let namespace = Self { name, client, provisioner };
        let metadata = json!({"metadata": {"name": namespace.name}});
        namespace.at("/api/v1/namespaces").create(metadata).await.unwrap();
        // The server refuses pods until a controller has made this account.
        namespace.until("/api/v1/namespaces/NS/serviceaccounts", "default", Value::is_object).await;
        namespace
    }

    /// The collection at `path`, where `NS` stands for this namespace.
    pub fn at(&self, path: &str) -> Objects {
        Objects::new(self.client.clone(), path.replace("NS", &self.name))
    }

    pub fn pods(&self) -> Objects {
        self.at("/api/v1/namespaces/NS/pods")
    }

    /// Like `Objects::until`, with the node's patience.
    pub async fn until(&self, path: &str, name: &str, holds: impl Fn(&Value) -> bool) -> Value {
        let objects = self.at(path);
        let check = async || objects.get(name).await.unwrap().filter(&holds);
        match until_within(PATIENCE, name, check).await {
            Ok(object) => object,
            Err(timeout) => panic!("{timeout}, which is {:#?}", objects.get(name).await),
        }
    }

    /// Sends SIGKILL to the pod's first container, and waits until the kubelet has noticed.
    pub async fn kill_container(&self, pod: &Value) {
        let id = &pod["status"]["containerStatuses"][0]["containerID"];
        let mut kill = Command::new("ctr");
        kill.args([
            "task",
            "kill",
            "--signal=KILL",
            id.as_str().unwrap().trim_start_matches("containerd://"),
        ]);
        run_beside(kill).await.unwrap();
        let was_killed = |pod: &Value| {
            let ended = &pod["status"]["containerStatuses"][0]["lastState"]["terminated"];
            ended["containerID"] == *id && ended["exitCode"] == 137
        };
        let name = pod["metadata"]["name"].as_str().unwrap();
        self.until("/api/v1/namespaces/NS/pods", name, was_killed).await;
    }

    /// Runs kubectl in this namespace, and returns its output.
    pub async fn try_kubectl(&self, arguments: &[&str]) -> Result<String, String> {
        let mut kubectl = self.kubectl_command();
        kubectl.args(arguments);
        run_beside(kubectl).await
    }

    pub async fn kubectl(&self, arguments: &[&str]) -> String {
        self.try_kubectl(arguments).await.unwrap()
    }

    fn kubectl_command(&self) -> Command {
        let mut kubectl = Command::new("kubectl");
        kubectl.env("KUBECONFIG", xtask::node::kubeconfig()).args(["--namespace", &self.name]);
        kubectl
    }
}

impl Drop for TestNamespace {
    fn drop(&mut self) {
        self.provisioner.abort();
        if std::thread::panicking() {
            let logs = "logs --selector=!none --all-containers --prefix --tail=30 --ignore-errors";
            for arguments in ["get pods,pvc", "get events", logs] {
                let said = output(self.kubectl_command().args(arguments.split(' ')));
                println!("{}", said.unwrap_or_else(|error| error.to_string()));
            }
        }
        let _ = output(self.kubectl_command().args(["delete", "ns", &self.name, "--wait=false"]));
    }
}

/// Runs a command on another thread, so that the test's tasks go on.
pub(super) async fn run_beside(mut command: Command) -> Result<String, String> {
    let ended = tokio::task::spawn_blocking(move || output(&mut command)).await.unwrap();
    ended.map_err(|error| error.to_string())
}
