//! One object's life under the `database` example. Each step is checked, not just shown.

use std::{path::Path, process::Command};

use anyhow::{Context, Result, ensure};
use operator_testkit::{ControlPlane, Objects, Process, until};
use serde_json::{Value, json};

use crate::cargo;

struct Demo<'a> {
    plane: &'a ControlPlane,
    executable: &'a Path,
    log: &'a Path,
    databases: Objects,
    events: Objects,
}

pub async fn run(keep: bool) -> Result<()> {
    heading("Building the database example");
    let executable = cargo::build_examples()?.remove("database").context("there is no database example")?;
    heading("Starting etcd and kube-apiserver");
    let plane = match ControlPlane::builder().garbage_collection().start().await {
        Ok(plane) => plane,
        Err(error) => {
            println!("Going on without garbage collection: {error}");
            ControlPlane::start().await?
        }
    };
    let scratch = plane.kubeconfig().with_file_name("database.log");
    let demo = Demo {
        plane: &plane,
        executable: &executable,
        log: &scratch,
        databases: Objects::new(plane.client()?, "/apis/example.com/v1/namespaces/default/databases"),
        events: Objects::new(plane.client()?, "/api/v1/namespaces/default/events"),
    };
    let played = demo.play().await;
    heading("The operator's log");
    print!("{}", std::fs::read_to_string(&scratch).unwrap_or_default());
    let _operator = played?;
    heading("Every step happened");
    if keep {
        println!(
            "The plane, which runs no pods, and the operator stay up until Ctrl-C. In another terminal:\n"
        );
        println!("    export KUBECONFIG={}", plane.kubeconfig().display());
        println!("    alias kubectl={}", plane.kubectl()?.get_program().display());
        println!("    kubectl apply -f {}", cargo::root().join("examples/database.yaml").display());
        println!("    kubectl describe database orders\n    tail -f {}", scratch.display());
        tokio::signal::ctrl_c().await?;
    }
    Ok(())
}

fn heading(text: &str) {
    println!("\n== {text}");
}

impl Demo<'_> {
    async fn play(&self) -> Result<Process> {
        let mut operator = self.start_operator()?;
        until("the CRD to be served", async || self.databases.list().await.ok()).await?;

        heading("Creating the Database orders, with size 10");
        self.databases.create(json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": "orders"}, "spec": {"size": 10}})).await?;
        self.show(10, "Provisioned", "orders.default.svc").await?;

        heading("Changing its size to 20");
        self.databases.patch("orders", json!({"spec": {"size": 20}})).await?;
        self.show(20, "Resized", "10 -> 20").await?;

        heading("Stopping the operator, changing the size to 30, and starting it again");
        operator.terminate();
        ensure!(operator.exited().await?.success(), "the operator did not stop cleanly");
        self.databases.patch("orders", json!({"spec": {"size": 30}})).await?;
        operator = self.start_operator()?;
        self.show(30, "Resized", "20 -> 30").await?;
        ensure!(
            operator.log().matches("provision/create").count() == 1,
            "the create handler did not run exactly once"
        );
        println!("The change was handled, and the create handler did not run again.");

        heading("Deleting it");
        self.databases.delete("orders").await?;
        self.databases.until_gone("orders").await?;
        self.show_event("Retired", "orders").await?;
        println!("The finalizer is off, and the object is gone.");
        Ok(operator)
    }

    fn start_operator(&self) -> Result<Process> {
        let mut command = Command::new(self.executable);
        command
            .args(["--install-crds", "--health-addr", "127.0.0.1:0", "--kubeconfig"])
            .arg(self.plane.kubeconfig());
        Ok(Process::spawn(command.env("RUST_LOG", "info"), self.log)?)
    }

    async fn show(&self, size: u32, reason: &str, text: &str) -> Result<()> {
        let is_done = |db: &Value| {
            let ready = &db["status"]["conditions"][0];
            db["status"]["size"] == size
                && ready["status"] == "True"
                && ready["observedGeneration"] == db["metadata"]["generation"]
        };
        let status = self.databases.until("orders", is_done).await?["status"].take();
        println!(
            "status: endpoint={} size={} version={} Ready={}",
            status["endpoint"], status["size"], status["version"], status["conditions"][0]["status"]
        );
        self.show_event(reason, text).await
    }

    async fn show_event(&self, reason: &str, text: &str) -> Result<()> {
        let is_it = |event: &Value| {
            event["reason"] == reason
                && event["message"].as_str().is_some_and(|message| message.contains(text))
        };
        let event = until(&format!("the event {reason}"), async || {
            self.events.list().await.ok()?.into_iter().find(is_it)
        })
        .await?;
        println!("event:  {reason}: {}", event["message"].as_str().unwrap_or_default());
        Ok(())
    }
}
