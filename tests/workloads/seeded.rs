//! Random edits, crashes, lagging watches and dying pods, for sets of one member to seven.
//!
//! It plays seven seeds, from `SEED` or from 0.

use k8s_openapi::api::core::v1::Pod;
use operator_tests::{
    workloads::{claim_template, with_image},
    *,
};

use super::ring::{PODS, Scene, careless_stops, is_up, name};

const MOVES: usize = 24;

struct Game {
    scene: Scene,
    random: fastrand::Rng,
    /// The size of the volumes, in GiB.
    size: u32,
    /// The UIDs of the pods that the test has deleted.
    evicted: Vec<Value>,
    /// How many injected faults have fired.
    faults: usize,
}

impl Game {
    fn claims(&self) -> Value {
        let resources = json!({"requests": {"storage": format!("{}Gi", self.size)}});
        json!({"volumeClaimTemplates": [claim_template(json!({"spec": {"resources": resources}}))]})
    }

    async fn edit(&mut self) {
        let change = match self.random.u8(..8) {
            0..3 => with_image(&format!("app:{}", self.random.u8(1..5))),
            3 => with_image("crash:1"),
            4..7 => json!({"replicas": self.random.u8(1..=7)}),
            _ => {
                self.size += 1;
                self.claims()
            }
        };
        self.scene.edit(change).await;
    }

    /// A pod crashes or is evicted. That may come after the handler's choice, but not within `stop`: no
    /// operator can rule out a death between its last read and its write.
    async fn kill_a_pod(&mut self) {
        let _stopping = self.scene.stage.stopping.lock().await;
        // The controller carries out a scale-down that has just been written.
        self.scene.harness.workloads().step().await.unwrap();
        let pods = self.scene.harness.objects::<Pod>();
        let mut up = pods.list().await.unwrap();
        up.retain(is_up);
        let Some(pod) = self.random.choice(up) else { return };
        if self.random.bool() {
            self.scene.crash(&pod).await;
        } else {
            self.evicted.push(pod["metadata"]["uid"].clone());
            pods.delete(name(&pod)).await.unwrap();
        }
    }

    /// The operator crashes at one of its next writes, before or after the server has stored that.
    async fn crash_at_a_write(&mut self) {
        let allowed = self.random.usize(..6);
        let fault = if self.random.bool() {
            refuse_writes_after(allowed)
        } else {
            let writes = std::sync::atomic::AtomicUsize::new(0);
            Fault::cut(0).on(move |request| {
                request.method != "GET"
                    && writes.fetch_add(1, std::sync::atomic::Ordering::SeqCst) >= allowed
            })
        };
        let fault = self.scene.harness.inject(fault);
        self.edit().await;
        let has_fired = async || (fault.hits() > 0).then_some(());
        self.faults +=
            usize::from(until_within(Duration::from_secs(1), "a write", has_fired).await.is_ok());
        let stopping = self.scene.stage.stopping.clone().lock_owned().await;
        self.scene.harness.crash().await.unwrap();
        drop((stopping, fault));
        self.scene.harness.restart().await.unwrap();
    }

    /// The operator acts on an edit while one of its watches stands still.
    async fn lag(&mut self) {
        let resource =
            self.random.choice(["/pods", "/statefulsets", "/persistentvolumeclaims"]).unwrap();
        let stall =
            Fault::stall().on(move |request| request.is_watch() && request.uri.contains(resource));
        let stall = self.scene.harness.inject(stall);
        self.kill_a_pod().await;
        for _ in 0..2 {
            let calls = self.scene.harness.calls_of("serve").len();
            self.edit().await;
            let has_run =
                async || (self.scene.harness.calls_of("serve").len() > calls).then_some(());
            // An edit that repeats the spec runs no handler.
            let _ = until_within(Duration::from_secs(1), "a run", has_run).await;
        }
        self.faults += usize::from(stall.hits() > 0);
    }

    async fn make_a_move(&mut self) {
        match self.random.u8(..10) {
            0..2 => self.edit().await,
            2 => self.kill_a_pod().await,
            3..5 => self.crash_at_a_write().await,
            5 => self.lag().await,
            6 => self.scene.stage.crashed.lock().clear(),
            _ => {
                for _ in 0..self.random.u8(1..4) {
                    self.scene.harness.advance(Duration::from_secs(2)).await.unwrap();
                }
            }
        }
    }
}

/// Returns how many members were offered, and how many faults fired.
async fn play(seed: u64) -> (usize, usize) {
    let replicas = 1 + seed % 7;
    let policy = if seed.is_multiple_of(3) { "OrderedReady" } else { "Parallel" };
    let random = fastrand::Rng::with_seed(seed);
    let mut game =
        Game { scene: Scene::empty().await, random, size: 1, evicted: Vec::new(), faults: 0 };
    let history = History::of(&game.scene.harness, PODS).await;
    let mut set = game.claims();
    set["replicas"] = replicas.into();
    set["podManagementPolicy"] = policy.into();
    game.scene.edit(set).await;
    game.scene.until_ready().await;
    for _ in 0..MOVES {
        game.make_a_move().await;
    }

    let Game { mut scene, size, evicted, faults, .. } = game;
    scene.stage.crashed.lock().clear();
    let mut last = with_image("app:last");
    last["replicas"] = replicas.into();
    scene.edit(last).await;
    // A write that has failed is tried again only after its back-off.
    scene.come_to_rest().await;
    scene.harness.advance(Duration::from_secs(60)).await.unwrap();
    let ready = scene.come_to_rest().await;
    assert_eq!(ready["status"], "True", "seed {seed}: {ready}");
    assert_eq!(scene.images().await, vec!["app:last"; replicas as usize], "seed {seed}");
    assert_eq!(
        scene.capacities().await[..replicas as usize],
        vec![json!(format!("{size}Gi")); replicas as usize]
    );
    assert_eq!(scene.stateful_set().await["spec"]["podManagementPolicy"], policy, "seed {seed}");
    assert_eq!(careless_stops(&history.all(), &evicted), [""; 0], "seed {seed}");
    (scene.take_offers().len(), faults)
}

#[tokio::test]
async fn no_ready_member_is_stopped_while_another_is_down_and_each_roll_ends() {
    let first = std::env::var("SEED").map_or(0, |seed| seed.parse().unwrap());
    let results = futures::future::join_all((first..first + 7).map(play)).await;
    let offers: usize = results.iter().map(|(offers, _)| offers).sum();
    let faults: usize = results.iter().map(|(_, faults)| faults).sum();
    println!("{offers} members were offered, and {faults} faults fired");
    assert!(offers >= 28 && faults >= 7, "{offers} offers, {faults} faults");
}
