//! The benchmark's part `contention`: how long an operator that is far from the server takes to
//! handle an object, while another client keeps writing that object's status and so causes
//! conflicts. The figures call that client's writes *foreign*.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use operator_testkit::{ControlPlane, Fault, FaultProxy, Objects, Process, until};
use serde_json::{Value, json};

use super::{
    contender,
    report::{Table, figure},
    things,
};

/// How long each request of the operator takes to reach the server.
const LATENCY: Duration = Duration::from_millis(30);
const FOREIGN_WRITES_PER_SECOND: u32 = 30;
const TRIES: usize = 10;
const NAME: &str = "busy";

/// The seconds that each stage took, in each try.
#[derive(Default)]
struct Times {
    create: Vec<f64>,
    update: Vec<f64>,
    delete: Vec<f64>,
}

pub async fn measure() -> Result<String> {
    let mut command = contender::sdk("lifecycle")?;
    let plane = ControlPlane::start().await?;
    things::install_crd(&plane).await?;
    let things = things::in_namespace(&plane, "default")?;
    let proxy = FaultProxy::start(&plane).await?;
    let user = plane.user("distant").await?;
    let latency = proxy.inject(Fault::latency(LATENCY));
    let log = plane.kubeconfig().with_file_name("distant");
    let _operator = Process::spawn(command.env("KUBECONFIG", proxy.kubeconfig(&user)?), log)?;
    until("the watch", async || {
        plane.requests_by(&user.name()).into_iter().find(|request| request.verb == "watch")
    })
    .await?;

    let began = Instant::now();
    let mut foreign_writes = 0;
    let times = tokio::select! {
        times = time_each_try(&things) => times?,
        never = keep_writing_status(&things, &mut foreign_writes) => never,
    };
    let requests = plane.requests_by(&user.name());
    let conflicts = requests.iter().filter(|request| request.code == 409).count();
    ensure!(conflicts > 0 && latency.hits() > 0, "nothing got in the operator's way");

    let mut table =
        Table::new(&["Until its record is stored, or it is gone", "Median (s)", "Longest (s)"]);
    let stages = [("Create", times.create), ("Update", times.update), ("Delete", times.delete)];
    for (stage, mut seconds) in stages {
        seconds.sort_by(f64::total_cmp);
        table.add_row(&[stage.to_owned(), figure(seconds[TRIES / 2]), figure(seconds[TRIES - 1])]);
    }
    let rate = figure(f64::from(foreign_writes) / began.elapsed().as_secs_f64());
    Ok(format!(
        "{}\n{TRIES} tries, with {rate} foreign writes a second and {conflicts} conflicts.\n",
        table.markdown()
    ))
}

/// Writes the object's status for ever, and counts in `written` the writes that succeed. A write
/// fails between two tries, when there is no object.
async fn keep_writing_status(things: &Objects, written: &mut u32) -> ! {
    let status = format!("{NAME}/status");
    let mut ticks = tokio::time::interval(Duration::from_secs(1) / FOREIGN_WRITES_PER_SECOND);
    loop {
        ticks.tick().await;
        if things.patch(&status, json!({"status": {"foreign": *written}})).await.is_ok() {
            *written += 1;
        }
    }
}

/// Each try creates the object, updates it and deletes it.
async fn time_each_try(things: &Objects) -> Result<Times> {
    let mut times = Times::default();
    for _ in 0..TRIES {
        things.create(things::manifest(NAME, 1, 0)).await?;
        // The clock starts after the request, since the API server delays a creation by 2 s while
        // the CRD is new.
        let began = Instant::now();
        things.until(NAME, |thing| is_handled(thing, 1)).await?;
        times.create.push(began.elapsed().as_secs_f64());

        let began = Instant::now();
        things.patch(NAME, json!({"spec": {"size": 2}})).await?;
        things.until(NAME, |thing| is_handled(thing, 2)).await?;
        times.update.push(began.elapsed().as_secs_f64());

        let began = Instant::now();
        things.delete(NAME).await?;
        things.until_gone(NAME).await?;
        times.delete.push(began.elapsed().as_secs_f64());
    }
    Ok(times)
}

/// Whether the operator has finished with this `size`. The status must have the size. And the
/// *record*, the annotation in which the operator stores its progress, must say that the create
/// handler is `done` and that no change is still `open`. docs/record.md describes both words.
fn is_handled(thing: &Value, size: u32) -> bool {
    let Some(record) = thing["metadata"]["annotations"]["bench.example.com/record"].as_str() else {
        return false;
    };
    thing["status"]["size"] == size && record.contains("done") && !record.contains("open")
}
