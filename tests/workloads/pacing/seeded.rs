//! A release goes through 60 Ships on three sharded replicas, while replicas are killed and handed
//! over, and users edit and delete Ships. `SEED=n` plays other choices.

use std::collections::{BTreeMap, BTreeSet};

use operator_tests::*;

use super::{
    fleet::{self, Release},
    scene::*,
};
use crate::{fixture_in, workloads::ring::is_up};

const SHIP_COUNT: usize = 60;
const LIMIT: usize = 3;
const PATIENCE: Duration = Duration::from_secs(240);

async fn replica(harness: &Harness, image: &str) -> Program {
    let mut command = fixture_in(harness, "fleet");
    command.env("IMAGE", image).args(["--shards=6", "--lease-duration=3s"]);
    Program::start(command.args(["--own-namespace", harness.namespace()])).await
}

fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// The image and the tag of a pod, or of a pod template.
fn revision(pod: &Value) -> (&str, &Value) {
    (image_of(pod), &pod["spec"]["containers"][0]["env"][0]["value"])
}

/// The most workloads that were restarting unasked at one time. Such a restart lasts from a change
/// of the image alone until both pods are up with the new template. `states` are those of the Ships,
/// the workloads and the pods, in the server's order.
fn most_restarting(states: &[Value]) -> usize {
    let mut templates = BTreeMap::new();
    let mut pods: BTreeMap<&str, BTreeMap<&str, &Value>> = BTreeMap::new();
    let mut restarting = BTreeSet::new();
    let mut doomed = BTreeSet::new();
    let mut most = 0;
    for state in states {
        match state["kind"].as_str().unwrap() {
            "Ship" if state["metadata"]["labels"]["doomed"].is_string() => {
                doomed.insert(name(state));
            }
            "Ship" => {}
            "Pod" => {
                let ship = state["metadata"]["labels"]["ship"].as_str().unwrap();
                let own = pods.entry(ship).or_default();
                own.insert(name(state), state);
                let is_done = |pod| is_up(pod) && templates.get(ship) == Some(&revision(pod));
                if own.values().filter(|pod| is_done(pod)).count() == 2 {
                    restarting.remove(ship);
                }
            }
            _ => {
                let (image, tag) = revision(&state["spec"]["template"]);
                match templates.insert(name(state), (image, tag)) {
                    Some((_, old_tag)) if old_tag != tag => _ = restarting.remove(name(state)),
                    Some((old_image, _)) if old_image != image => {
                        restarting.insert(name(state));
                    }
                    _ => {}
                }
            }
        }
        most = most.max(restarting.difference(&doomed).count());
    }
    most
}

/// The Ships that are not ready with this image on both pods, or whose restart is pending.
async fn unfinished(harness: &Harness, image: &str) -> BTreeSet<String> {
    let pods = harness.at(PODS).list().await.unwrap();
    let mut ships = harness.at(SHIPS).list().await.unwrap();
    ships.retain(|ship| {
        let mut own = pods.iter().filter(|pod| pod["metadata"]["labels"]["ship"] == name(ship));
        let is_current = |pod| is_up(pod) && revision(pod) == (image, &ship["spec"]["tag"]);
        own.clone().count() != 2
            || !own.all(is_current)
            || condition(ship, "Ready")["status"] != "True"
            || !condition(ship, "RestartPending").is_null()
    });
    ships.iter().map(|ship| name(ship).into()).collect()
}

async fn until_at_most(harness: &Harness, image: &str, count: usize) -> BTreeSet<String> {
    let check = async || Some(unfinished(harness, image).await).filter(|it| it.len() <= count);
    match until_within(PATIENCE, "the rollout", check).await {
        Ok(left) => left,
        Err(error) => panic!("{error}: {:?}", unfinished(harness, image).await),
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_more_than_the_limit_restart_unasked_and_no_edit_waits_and_the_rollout_ends() {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    println!("SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let operator = || {
        let operator = Operator::new(OPERATOR).module("behaviour::workloads::pacing::fleet");
        fleet::add(operator, Release::new("app:1"))
    };
    // This operator only installs the CRD.
    let harness = builder().start(operator).await.unwrap();
    harness.stop().await.unwrap();
    let _running = harness.workloads().run();
    let ships = harness.at(SHIPS);
    let mut histories = Vec::new();
    for path in [SHIPS, SETS, DEPLOYMENTS, PODS] {
        histories.push(History::of(&harness, path).await);
    }
    for index in 0..SHIP_COUNT {
        let kind = *random.choice(&["Members", "Members", "Deployment", "StatefulSet"]).unwrap();
        ships.create(ship(&format!("s{index}"), kind, json!({}))).await.unwrap();
    }
    let mut replicas = Vec::new();
    for _ in 0..3 {
        replicas.push(replica(&harness, "app:1").await);
    }
    until_at_most(&harness, "app:1", 0).await;

    // In a rolling update, the two releases share the shards for a while.
    for old in &mut replicas {
        let mut old = std::mem::replace(old, replica(&harness, "app:2").await);
        old.stop().await;
    }
    let mut edited = Vec::new();
    let mut faults = BTreeMap::new();
    for step in 0..12 {
        // Each fault waits for some progress, so that all of them fall in mid-rollout.
        let left = until_at_most(&harness, "app:2", SHIP_COUNT - 4 * step).await;
        let Some(target) = random.choice(&left) else { panic!("the rollout ended too soon") };
        let which = random.usize(..replicas.len());
        let fault = ["kill", "edit", "handover", "deletion"][step % 4];
        match fault {
            "kill" => replicas[which].kill(),
            "handover" => replicas[which].stop().await,
            "edit" => {
                let tag = json!({"spec": {"tag": format!("edit-{step}")}});
                let generation =
                    ships.patch(target, tag).await.unwrap()["metadata"]["generation"].take();
                edited.push((target.clone(), generation));
            }
            _ => {
                // Best of all is a Ship that holds a turn.
                let lease = harness.at(LEASES).get(LEASE).await.unwrap().unwrap_or_default();
                let holds = |ship: &&String| lease.to_string().contains(&format!("/{ship}\\\""));
                let target = left.iter().find(holds).unwrap_or(target);
                ships
                    .patch(target, json!({"metadata": {"labels": {"doomed": "yes"}}}))
                    .await
                    .unwrap();
                ships.delete(target).await.unwrap();
            }
        }
        if ["kill", "handover"].contains(&fault) {
            replicas[which] = replica(&harness, "app:2").await;
        }
        *faults.entry(fault).or_insert(0) += 1;
    }
    until_at_most(&harness, "app:2", 0).await;
    let is_free = |lease: &Value| lease["metadata"]["annotations"].to_string().contains(r":[]");
    harness.at(LEASES).until(LEASE, is_free).await.unwrap();

    let mut states: Vec<_> = histories.iter().flat_map(History::all).collect();
    states
        .sort_by_key(|it| it["metadata"]["resourceVersion"].as_str().unwrap().parse::<u64>().ok());
    assert_eq!(most_restarting(&states), LIMIT, "{faults:?}");
    for (ship, generation) in edited {
        let waited = states.iter().filter(|state| state["kind"] == "Ship" && name(state) == ship);
        let mut pending = waited.map(|state| condition(state, "RestartPending"));
        assert!(pending.all(|it| it["observedGeneration"] != generation), "{ship} waited");
    }
}
