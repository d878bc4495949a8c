//! The benchmark's part `pods`: what it costs to cache and index every Pod, whole or as metadata
//! only, and then to take a burst of status changes. Each of the two jobs is done by an operator on
//! this SDK and by one on kube-rs, which makes four *contenders*.

use anyhow::Result;
use operator_testkit::Objects;
use serde_json::json;

use super::{
    Size,
    arena::{Arena, RunningContender},
    comparison::Comparison,
    contender::{Pair, Side},
    growth::Growth,
    plain_client::Task,
};

const PODS: usize = 50_000;

/// A contender that has listed the Pods.
struct Watcher {
    /// "Whole" or "Metadata".
    job: &'static str,
    side: Side,
    running: RunningContender,
}

pub async fn measure(size: Size) -> Result<String> {
    let mut whole = Pair::new("pods")?;
    let mut metadata = Pair::new("pod_metadata")?;
    let pods = size.scale(PODS);
    let tenth = pods / 10;
    let mut arena = Arena::new().await?;

    // This SDK alone, with no Pod and with a tenth of them.
    let idle = arena.start_and_watch(&mut whole.sdk, &["pods"]).await?.cost()?;
    let mut growth = Growth::new("whole Pod that is listed", idle);
    eprintln!("creating {pods} Pods");
    arena.run(Task::CreatePods { first: 0 }, tenth)?;
    growth.add(tenth, arena.start_and_watch(&mut whole.sdk, &["pods"]).await?.cost()?);

    arena.run(Task::CreatePods { first: tenth }, pods - tenth)?;
    let mut comparison = Comparison::default();
    for round in 1..=size.rounds {
        // All four contenders run at once, so that they take the same burst.
        let mut watchers = Vec::new();
        for (job, pair) in [("Whole", &mut whole), ("Metadata", &mut metadata)] {
            for (side, command) in pair.sides() {
                let running = arena.start_and_watch(command, &["pods"]).await?;
                watchers.push(Watcher { job, side, running });
            }
        }
        if round == 1 {
            // The first watcher is this SDK with whole Pods.
            growth.add(pods, watchers[0].running.cost()?);
        }
        // The burst: a tenth of the Pods get a new restart count.
        arena.run(Task::RestartPods { restarts: round }, tenth)?;

        // Label one Pod after the burst. A contender prints the label when it sees that Pod's
        // event. Events come in order, so the contender has then seen the whole burst.
        let all_pods = Objects::new(arena.plane.client()?, "/api/v1/namespaces/default/pods");
        let mark = round.to_string();
        all_pods.patch("t0", json!({"metadata": {"labels": {"mark": mark}}})).await?;
        for Watcher { job, side, running } in &mut watchers {
            while !running.process.log().contains(&format!("mark {mark}")) {
                running.poll().await?;
            }
            let cost = running.cost()?;
            comparison.add(&format!("{job}: peak memory (MiB)"), *side, cost.peak_mib);
            let label = format!("{job}: CPU for the list and the burst (s)");
            comparison.add(&label, *side, cost.cpu_seconds);
        }
    }
    Ok(format!("{}\n{}", comparison.table_with_ratios(), growth.sentence()))
}
