//! One object's life under the `database` example. Each step is checked, not just shown.

use std::{
    env,
    path::Path,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use operator_testkit::{ControlPlane, Objects, Process, Workloads, until};
use serde_json::{Value, json};
use xtask::{cargo, heading, progress};

struct Demo<'a> {
    plane: &'a ControlPlane,
    executable: &'a Path,
    log: &'a Path,
    databases: Objects,
    workloads: Workloads,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // `cargo xtask demo` has checked the arguments.
    xtask::exit_code(run(env::args_os().any(|argument| argument == "--keep")).await)
}

async fn run(keep: bool) -> Result<()> {
    let executable = env::current_exe()?.with_file_name("demo-database");
    heading("Starting etcd and kube-apiserver");
    let starting = progress::report("starting");
    let plane = ControlPlane::builder().garbage_collection_if_available().start().await?;
    drop(starting);
    let scratch = plane.kubeconfig().with_file_name("database.log");
    let demo = Demo {
        plane: &plane,
        executable: &executable,
        log: &scratch,
        databases: Objects::new(
            plane.client()?,
            "/apis/example.com/v1/namespaces/default/databases",
        ),
        workloads: Workloads::new(plane.client()?, "default"),
    };
    let waiting = progress::report("playing");
    let played = demo.play().await;
    drop(waiting);
    heading("The operator's log");
    print!("{}", std::fs::read_to_string(&scratch).unwrap_or_default());
    demo.plan(played?).await?;
    heading("Every step happened");
    if keep {
        let (_operator, _running) = (demo.start_operator()?, demo.workloads.run());
        println!(
            "The plane, the operator and the stand-in for the kubelet stay up until Ctrl-C. In \
             another terminal:\n"
        );
        println!("    export KUBECONFIG={}", plane.kubeconfig().display());
        println!("    alias kubectl={}", plane.kubectl()?.get_program().display());
        println!("    kubectl apply -f {}", cargo::root().join("examples/database.yaml").display());
        println!("    kubectl describe database orders\n    tail -f {}", scratch.display());
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

impl Demo<'_> {
    async fn play(&self) -> Result<Process> {
        let mut operator = self.start_operator()?;
        until("the CRD to be served", async || self.databases.list().await.ok()).await?;

        heading("Creating the Database orders, with size 10");
        self.create(10).await?;
        let is_waiting = |db: &Value| db["status"]["conditions"][0]["reason"] == "Waiting";
        let waiting = self.databases.until("orders", is_waiting).await?;
        println!("status: Ready=\"False\": {}", waiting["status"]["conditions"][0]["message"]);

        heading(
            "Playing the kubelet: there are no nodes, so the demo marks pods ready and Jobs \
             complete",
        );
        let _running = self.workloads.run();
        self.show(10).await?;
        let (secret, pod) = (self.uid("secrets/orders").await?, self.uid("pods/orders-0").await?);

        heading("Changing its size to 20");
        self.databases.patch("orders", json!({"spec": {"size": 20}})).await?;
        self.show(20).await?;

        heading("Stopping the operator, changing the size to 30, and starting it again");
        operator.terminate();
        ensure!(operator.exited().await?.success(), "the operator did not stop cleanly");
        self.databases.patch("orders", json!({"spec": {"size": 30}})).await?;
        operator = self.start_operator()?;
        self.show(30).await?;
        ensure!(self.uid("pods/orders-0").await? == pod, "the pod was replaced");
        println!("The StatefulSet was replaced twice, and its pod kept running.");

        heading("Deleting it");
        self.databases.delete("orders").await?;
        self.databases.until_gone("orders").await?;
        ensure!(self.uid("secrets/orders").await? == secret, "the password was replaced");
        println!("The Database is gone. Its volume and its first password are kept.");
        heading("Creating it again, on that volume");
        self.create(30).await?;
        self.show(30).await?;
        Ok(operator)
    }

    async fn create(&self, size: u32) -> Result<Value> {
        let (metadata, spec) = (json!({"name": "orders"}), json!({"size": size}));
        let orders = json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": metadata, "spec": spec});
        Ok(self.databases.create(orders).await?)
    }

    async fn plan(&self, mut operator: Process) -> Result<()> {
        heading(
            "Stopping the operator, changing the version to 17.6, and asking `plan` what a start \
             would do",
        );
        operator.terminate();
        operator.exited().await?;
        self.databases.patch("orders", json!({"spec": {"version": "17.6"}})).await?;
        let mut command = Command::new(self.executable);
        let output =
            command.args(["plan", "--kubeconfig"]).arg(self.plane.kubeconfig()).output()?;
        let plan = String::from_utf8_lossy(&output.stdout);
        print!("{plan}");
        ensure!(
            plan.contains("RESTARTS PODS"),
            "it shows no restart: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        let image = &self.read("pods/orders-0").await?["spec"]["containers"][0]["image"];
        ensure!(image == "postgres:17.5", "the plan changed the pod's image to {image}");
        Ok(())
    }

    fn start_operator(&self) -> Result<Process> {
        let mut command = Command::new(self.executable);
        command
            .args(["--install-crds", "--health-addr", "127.0.0.1:0", "--kubeconfig"])
            .arg(self.plane.kubeconfig());
        Ok(Process::spawn(command.env("RUST_LOG", "info"), self.log)?)
    }

    async fn show(&self, size: u32) -> Result<()> {
        let is_done = |db: &Value| {
            let ready = &db["status"]["conditions"][0];
            db["status"]["size"] == size
                && ready["status"] == "True"
                && ready["observedGeneration"] == db["metadata"]["generation"]
        };
        let status = self.databases.until("orders", is_done).await?["status"].take();
        println!(
            "status: endpoint={} size={} version={} Ready={}",
            status["endpoint"],
            status["size"],
            status["version"],
            status["conditions"][0]["status"]
        );
        let claim = self.read("persistentvolumeclaims/data-orders-0").await?;
        let storage = &claim["spec"]["resources"]["requests"]["storage"];
        ensure!(*storage == format!("{size}Gi"), "the volume claim asks for {storage}");
        println!("claim:  {storage}");
        Ok(())
    }

    async fn read(&self, path: &str) -> Result<Value> {
        let namespace = Objects::new(self.plane.client()?, "/api/v1/namespaces/default");
        namespace.get(path).await?.with_context(|| format!("{path} is missing"))
    }

    async fn uid(&self, path: &str) -> Result<Value> {
        Ok(self.read(path).await?["metadata"]["uid"].take())
    }
}
