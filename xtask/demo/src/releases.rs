//! The second half of the demo: a plan, a paced rollout, and a bad release that halts.
//!
//! A *release* here is the same binary with another image for its sidecar, which the `database`
//! example takes from the variable `EXPORTER_IMAGE`.

use anyhow::{Context, Result, ensure};
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Pod};
use operator_testkit::{Objects, Process, until};
use serde::Deserialize;
use xtask::heading;

use super::{Database, Demo, NAME};

const NAMES: [&str; 3] = [NAME, "stock", "users"];
pub const GOOD_IMAGE: &str = "postgres-exporter:next";
const BAD_IMAGE: &str = "postgres-exporter:broken";

impl Demo<'_> {
    /// `operator` is the running process of the first release.
    pub(super) async fn show_releases(&self, mut operator: Process) -> Result<()> {
        heading("Creating two more Databases, and asking `plan` what the next release would do");
        let running = self.workloads.run();
        for name in &NAMES[1..] {
            self.create(name, 10).await?;
        }
        self.until_all_are_ready().await?;
        let plan = self.show_command("plan", GOOD_IMAGE)?;
        ensure!(plan.contains("3 restarts would wait"), "the plan does not count three restarts");
        ensure!(self.running(GOOD_IMAGE).await?.is_empty(), "the plan has restarted a pod");

        heading("Deploying that release, with --restarts-at-once 1");
        // With the kubelet at a standstill, the first restart stays under way while it is shown.
        drop(running);
        stop(&mut operator).await?;
        operator = self.start_release(GOOD_IMAGE)?;
        self.until_rollout_says("1 running, 2 waiting").await?;
        let running = self.workloads.run();
        self.until_rollout_says("3 done").await?;
        ensure!(self.running(GOOD_IMAGE).await? == NAMES, "some pod has not restarted");
        drop(running);

        heading("Deploying a release whose sidecar crashes, with --restart-timeout 3s");
        stop(&mut operator).await?;
        let pods_before = self.pod_uids().await?;
        let mut bad_release = self.release(BAD_IMAGE);
        bad_release.arg("--restart-timeout=3s");
        operator = self.spawn(bad_release)?;
        let first = until("the first restart", async || self.set_with(BAD_IMAGE).await).await?;
        self.workloads.fail::<StatefulSet>(&first, "the exporter exits").await?;
        let _running = self.workloads.run();
        self.until_rollout_says("2 waiting, 1 halted").await?;

        heading("Rolling it back");
        stop(&mut operator).await?;
        operator = self.start_release(GOOD_IMAGE)?;
        self.until_rollout_says("3 done").await?;
        let pods_after = self.pod_uids().await?;
        let restarted = pods_before.iter().filter(|uid| !pods_after.contains(uid)).count();
        ensure!(restarted == 1, "{restarted} pods have restarted");
        println!("Only {first} was touched by the bad release, and it is ready again.");
        stop(&mut operator).await
    }

    fn release(&self, image: &str) -> std::process::Command {
        let mut command = self.command(&["--restarts-at-once=1"]);
        command.env("EXPORTER_IMAGE", image);
        command
    }

    pub(super) fn start_release(&self, image: &str) -> Result<Process> {
        self.spawn(self.release(image))
    }

    fn output_of(&self, command: &str, image: &str) -> Result<String> {
        let output = self.command(&[command]).env("EXPORTER_IMAGE", image).output()?;
        Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into())
    }

    fn show_command(&self, command: &str, image: &str) -> Result<String> {
        let output = self.output_of(command, image)?;
        println!("$ database {command}\n{output}");
        Ok(output)
    }

    /// Prints the output of `rollout`, once it has `text`.
    async fn until_rollout_says(&self, text: &str) -> Result<()> {
        let output = until(text, async || {
            self.output_of("rollout", GOOD_IMAGE).ok().filter(|output| output.contains(text))
        });
        println!("$ database rollout\n{}", output.await?);
        Ok(())
    }

    async fn until_all_are_ready(&self) -> Result<()> {
        for name in NAMES {
            let is_ready = |object: &_| Database::deserialize(object).is_ok_and(|it| it.is_ready());
            self.databases.until(name, is_ready).await?;
        }
        Ok(())
    }

    /// The Databases whose pod has this image.
    async fn running(&self, image: &str) -> Result<Vec<&'static str>> {
        let mut names = Vec::new();
        for name in NAMES {
            let pod: Pod = self.read(&format!("pods/{name}-0")).await?;
            let containers = pod.spec.context("the pod has no spec")?.containers;
            if containers.iter().any(|container| container.image.as_deref() == Some(image)) {
                names.push(name);
            }
        }
        Ok(names)
    }

    /// The name of a StatefulSet whose template has this image.
    async fn set_with(&self, image: &str) -> Option<String> {
        let path = "/apis/apps/v1/namespaces/default/statefulsets";
        let sets = Objects::new(self.plane.client().ok()?, path).list().await.ok()?;
        let set = sets.iter().find(|set| set["spec"]["template"].to_string().contains(image))?;
        set["metadata"]["name"].as_str().map(Into::into)
    }

    async fn pod_uids(&self) -> Result<Vec<String>> {
        let mut uids = Vec::new();
        for name in NAMES {
            uids.push(self.uid(&format!("pods/{name}-0")).await?);
        }
        Ok(uids)
    }
}

async fn stop(operator: &mut Process) -> Result<()> {
    operator.terminate();
    ensure!(operator.exited().await?.success(), "the operator did not stop cleanly");
    Ok(())
}
