//! Shows one object's life under the `database` example, and then two releases of that operator
//! (`releases.rs`), on a real control plane.
//!
//! `cargo xtask demo` builds and runs this program. Each step is checked as well as shown, so the
//! demo is also a test.

mod releases;

use std::{
    env, fs,
    path::PathBuf,
    process::{Command, ExitCode},
};

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    api::core::v1::PersistentVolumeClaim,
    apimachinery::pkg::apis::meta::v1::{Condition, ObjectMeta},
};
use operator_testkit::{ControlPlane, Objects, Process, Workloads, until};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::json;
use xtask::{cargo, heading, progress};

// The Database, and the paths of its children within the namespace.
const NAME: &str = "orders";
const SECRET: &str = "secrets/orders";
const POD: &str = "pods/orders-0";
const CLAIM: &str = "persistentvolumeclaims/data-orders-0";

/// The parts of a Database that the demo looks at.
#[derive(Deserialize)]
struct Database {
    metadata: ObjectMeta,
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    endpoint: Option<String>,
    size: Option<u32>,
    version: Option<String>,
    conditions: Vec<Condition>,
}

impl Database {
    fn ready_condition(&self) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.type_ == "Ready")
    }

    fn is_waiting(&self) -> bool {
        self.ready_condition().is_some_and(|ready| ready.reason == "Waiting")
    }

    fn is_ready(&self) -> bool {
        self.ready_condition().is_some_and(|ready| {
            ready.status == "True" && ready.observed_generation == self.metadata.generation
        })
    }
}

/// An object of any kind.
#[derive(Deserialize)]
struct AnyObject {
    metadata: ObjectMeta,
}

struct Demo<'a> {
    plane: &'a ControlPlane,
    /// The operator's binary.
    executable: PathBuf,
    /// The file to which each process of the operator appends its log.
    log: PathBuf,
    databases: Objects,
    /// Stands in for the kubelet and the workload controllers, since the control plane has no
    /// nodes.
    workloads: Workloads,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    // `cargo xtask demo` has checked the arguments.
    let keep = env::args_os().any(|argument| argument == "--keep");
    xtask::exit_code(run(keep).await)
}

async fn run(keep: bool) -> Result<()> {
    heading("Starting etcd and kube-apiserver");
    let starting = progress::report("starting");
    let plane = ControlPlane::builder().garbage_collection_if_available().start().await?;
    drop(starting);
    let databases = "/apis/example.com/v1/namespaces/default/databases";
    let demo = Demo {
        plane: &plane,
        // This package also builds examples/database.rs, as the binary `demo-database`.
        executable: env::current_exe()?.with_file_name("demo-database"),
        log: plane.kubeconfig().with_file_name("database.log"),
        databases: Objects::new(plane.client()?, databases),
        workloads: Workloads::new(plane.client()?, "default"),
    };

    let playing = progress::report("playing");
    let result = demo.show_life().await;
    drop(playing);
    // The log is printed before a failure is returned, since the log may explain the failure.
    heading("The operator's log");
    match fs::read_to_string(&demo.log) {
        Ok(log) => print!("{log}"),
        Err(error) => println!("cannot read {}: {error}", demo.log.display()),
    }
    let operator = result?;

    demo.show_releases(operator).await?;
    heading("Every step happened");
    if keep {
        demo.stay_up().await?;
    }
    Ok(())
}

impl Demo<'_> {
    /// Creates, resizes, deletes and recreates the Database. Returns the operator's process, which
    /// is still running.
    async fn show_life(&self) -> Result<Process> {
        let mut operator = self.start_operator()?;
        until("the CRD to be served", async || self.databases.list().await.ok()).await?;

        heading("Creating the Database orders, with size 10");
        self.create(NAME, 10).await?;
        let database = self.until_database(Database::is_waiting).await?;
        let ready = database.ready_condition().context("there is no Ready condition")?;
        println!("status: Ready=\"False\": {:?}", ready.message);

        heading(
            "Playing the kubelet: there are no nodes, so the demo marks pods ready and Jobs \
             complete",
        );
        let _running = self.workloads.run();
        self.show_when_ready(10).await?;
        let first_secret = self.uid(SECRET).await?;
        // A StatefulSet's claim templates are immutable, so each resize replaces the StatefulSet.
        // The pod must outlive those replacements.
        let first_pod = self.uid(POD).await?;

        heading("Changing its size to 20");
        self.databases.patch(NAME, json!({"spec": {"size": 20}})).await?;
        self.show_when_ready(20).await?;

        heading("Stopping the operator, changing the size to 30, and starting it again");
        operator.terminate();
        ensure!(operator.exited().await?.success(), "the operator did not stop cleanly");
        self.databases.patch(NAME, json!({"spec": {"size": 30}})).await?;
        operator = self.start_operator()?;
        self.show_when_ready(30).await?;
        ensure!(self.uid(POD).await? == first_pod, "the pod was replaced");
        println!("The StatefulSet was replaced twice, and its pod kept running.");

        heading("Deleting it");
        self.databases.delete(NAME).await?;
        self.databases.until_gone(NAME).await?;
        ensure!(self.uid(SECRET).await? == first_secret, "the password was replaced");
        println!("The Database is gone. Its volume and its first password are kept.");

        heading("Creating it again, on that volume");
        self.create(NAME, 30).await?;
        self.show_when_ready(30).await?;
        Ok(operator)
    }

    /// For `--keep`: leaves everything running until Ctrl-C, so that the user can try kubectl.
    async fn stay_up(&self) -> Result<()> {
        let _operator = self.start_release(releases::GOOD_IMAGE)?;
        let _running = self.workloads.run();
        println!(
            "The plane, the operator and the stand-in for the kubelet stay up until Ctrl-C. In \
             another terminal:\n"
        );
        println!("    export KUBECONFIG={}", self.plane.kubeconfig().display());
        println!("    alias kubectl={}", self.plane.kubectl()?.get_program().display());
        println!("    kubectl apply -f {}", cargo::root().join("examples/database.yaml").display());
        println!("    kubectl describe database orders");
        println!("    tail -f {}", self.log.display());
        Ok(tokio::signal::ctrl_c().await?)
    }

    /// The operator's binary with these arguments, for the demo's cluster.
    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.executable);
        command.args(arguments).arg("--kubeconfig").arg(self.plane.kubeconfig());
        command
    }

    fn start_operator(&self) -> Result<Process> {
        self.spawn(self.command(&[]))
    }

    fn spawn(&self, mut operator: Command) -> Result<Process> {
        operator.args(["--install-crds", "--health-addr", "127.0.0.1:0"]).env("RUST_LOG", "info");
        Ok(Process::spawn(&mut operator, &self.log)?)
    }

    async fn create(&self, name: &str, size: u32) -> Result<()> {
        let database = json!({
            "apiVersion": "example.com/v1",
            "kind": "Database",
            "metadata": {"name": name},
            "spec": {"size": size},
        });
        self.databases.create(database).await?;
        Ok(())
    }

    /// Waits until the Database is ready with `size`, and prints its status and its volume claim.
    async fn show_when_ready(&self, size: u32) -> Result<()> {
        let database = self
            .until_database(|database| database.is_ready() && database.status.size == Some(size))
            .await?;
        let endpoint = database.status.endpoint.context("the status has no endpoint")?;
        let version = database.status.version.context("the status has no version")?;
        println!("status: endpoint={endpoint:?} size={size} version={version:?} Ready=\"True\"");

        let storage = requested_storage(self.read(CLAIM).await?);
        let storage = storage.context("the volume claim asks for no storage")?;
        ensure!(storage == format!("{size}Gi"), "the volume claim asks for {storage}");
        println!("claim:  {storage:?}");
        Ok(())
    }

    /// Waits until the Database has a status with conditions, and `holds` is true of it.
    async fn until_database(&self, holds: impl Fn(&Database) -> bool) -> Result<Database> {
        let object = self
            .databases
            .until(NAME, |object| Database::deserialize(object).is_ok_and(|found| holds(&found)))
            .await?;
        Ok(serde_json::from_value(object)?)
    }

    /// Reads an object of the namespace `default`, by a path such as `pods/orders-0`.
    async fn read<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        let namespace = Objects::new(self.plane.client()?, "/api/v1/namespaces/default");
        let object = namespace.get(path).await?.with_context(|| format!("{path} is missing"))?;
        Ok(serde_json::from_value(object)?)
    }

    async fn uid(&self, path: &str) -> Result<String> {
        let object: AnyObject = self.read(path).await?;
        object.metadata.uid.with_context(|| format!("{path} has no UID"))
    }
}

fn requested_storage(claim: PersistentVolumeClaim) -> Option<String> {
    let requests = claim.spec?.resources?.requests?;
    Some(requests.get("storage")?.0.clone())
}
