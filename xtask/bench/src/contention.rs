//! One object whose status another client keeps writing, and an operator that is far from the
//! server.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use operator_testkit::{ControlPlane, Fault, FaultProxy, Objects, Process, until};
use serde_json::{Value, json};

use super::{arena, figure, table};

const LATENCY: Duration = Duration::from_millis(30);
const WRITES_A_SECOND: u32 = 30;
const TRIES: usize = 10;

pub async fn measure() -> Result<String> {
    let mut command = arena::sdk("lifecycle")?;
    let plane = ControlPlane::start().await?;
    arena::install_things(&plane).await?;
    let things = Objects::new(plane.client()?, arena::THINGS);
    let (proxy, user) = (FaultProxy::start(&plane).await?, plane.user("distant").await?);
    let latency = proxy.inject(Fault::latency(LATENCY));
    let log = plane.kubeconfig().with_file_name("distant");
    let _operator = Process::spawn(command.env("KUBECONFIG", proxy.kubeconfig(&user)?), log)?;
    until("the watch", async || {
        plane.requests_by(&user.name()).into_iter().find(|it| it.verb == "watch")
    })
    .await?;

    let (mut lives, mut written, began) = (Vec::new(), 0_u32, Instant::now());
    let writing = async {
        let mut ticks = tokio::time::interval(Duration::from_secs(1) / WRITES_A_SECOND);
        loop {
            ticks.tick().await;
            written += u32::from(
                things.patch("busy/status", json!({"status": {"foreign": written}})).await.is_ok(),
            );
        }
    };
    let living = async {
        while lives.len() < TRIES {
            lives.push(life(&things).await?);
        }
        anyhow::Ok(())
    };
    tokio::select! { done = living => done?, () = writing => {} }
    let conflicts =
        plane.requests_by(&user.name()).iter().filter(|request| request.code == 409).count();
    ensure!(conflicts > 0 && latency.hits() > 0, "nothing got in the operator's way");

    let mut rows = vec![
        ["Until its record is stored, or it is gone", "Median (s)", "Longest (s)"]
            .map(String::from)
            .into(),
    ];
    for (index, stage) in ["Create", "Update", "Delete"].into_iter().enumerate() {
        let mut times: Vec<_> = lives.iter().map(|life| life[index]).collect();
        times.sort_by(f64::total_cmp);
        rows.push(vec![stage.into(), figure(times[TRIES / 2]), figure(times[TRIES - 1])]);
    }
    let rate = figure(f64::from(written) / began.elapsed().as_secs_f64());
    Ok(format!(
        "{}\n{TRIES} tries, with {rate} foreign writes a second and {conflicts} conflicts.\n",
        table(&rows)
    ))
}

/// The seconds that a creation, an update and a deletion take.
async fn life(things: &Objects) -> Result<[f64; 3]> {
    let is_handled = |size: u32| {
        move |thing: &Value| {
            let record = thing["metadata"]["annotations"]["bench.example.com/record"]
                .as_str()
                .unwrap_or_default();
            thing["status"]["size"] == size && record.contains("done") && !record.contains("open")
        }
    };
    let spec = json!({"size": 1, "payload": ""});
    things.create(json!({"apiVersion": "bench.example.com/v1", "kind": "Thing", "metadata": {"name": "busy"}, "spec": spec})).await?;
    // Only now, since the API server holds a creation back for 2 s while its CRD is new.
    let began = Instant::now();
    things.until("busy", is_handled(1)).await?;
    let created = Instant::now();
    things.patch("busy", json!({"spec": {"size": 2}})).await?;
    things.until("busy", is_handled(2)).await?;
    let updated = Instant::now();
    things.delete("busy").await?;
    things.until_gone("busy").await?;
    Ok([created - began, updated - created, updated.elapsed()].map(|time| time.as_secs_f64()))
}
