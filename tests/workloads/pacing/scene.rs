//! A fleet of Ships under an operator in the test's process. A pod's image says what it does.

use k8s_openapi::api::core::v1::Pod;
use operator_testkit::{HarnessBuilder, PodBehavior};
use operator_tests::*;

use super::fleet::{self, Release, Ship};

pub const PODS: &str = "/api/v1/namespaces/NS/pods";
pub const SHIPS: &str = "/apis/fleet.example.com/v1/namespaces/NS/ships";
pub const SETS: &str = "/apis/apps/v1/namespaces/NS/statefulsets";
pub const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/NS/deployments";
pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/NS/leases";
pub const LEASE: &str = "test.example.com-restarts";
pub const TIMEOUT: Duration = Duration::from_secs(600);

/// A window that no test lives to see.
pub fn closed_window() -> Value {
    json!({"start": "0 0 0 1 1 * 2100", "duration": "1h"})
}

pub fn builder() -> HarnessBuilder {
    Harness::builder().control_plane(ControlPlane::shared().unwrap()).pods(|pod: &Pod| {
        match pod.spec.as_ref().unwrap().containers[0].image.as_deref() {
            Some("crash:1") => PodBehavior::CrashLoop,
            Some("slow:1") => PodBehavior::ReadyAfter(Duration::from_secs(400)),
            _ => PodBehavior::ReadyAfter(Duration::from_millis(100)),
        }
    })
}

/// A Ship of this kind with two replicas, and with `spec` merged into its spec.
pub fn ship(name: &str, kind: &str, spec: Value) -> Value {
    let mut ship = json!({
        "apiVersion": "fleet.example.com/v1",
        "kind": "Ship",
        "metadata": {"name": name},
        "spec": {"kind": kind, "replicas": 2},
    });
    operator_core::json::patch::merge(&mut ship["spec"], &spec);
    ship
}

pub fn image_of(pod: &Value) -> &str {
    pod["spec"]["containers"][0]["image"].as_str().unwrap()
}

pub struct Scene {
    pub harness: Harness,
    release: Release,
}

impl Scene {
    /// The operator has `turns` turns, and its release has the image `app:1`. The Ships are ready.
    pub async fn new(turns: usize, ships: impl IntoIterator<Item = Value>) -> Self {
        let release = Release::new("app:1");
        let shared = release.clone();
        let operator = move || {
            let operator = Operator::new(OPERATOR).module("behaviour::workloads::pacing::fleet");
            fleet::add(operator.restarts_at_once(turns), shared.clone())
        };
        let scene = Self { harness: builder().start(operator).await.unwrap(), release };
        let settings = json!({"metadata": {"name": "settings"}, "data": {"key": "first"}});
        scene.harness.at("/api/v1/namespaces/NS/configmaps").create(settings).await.unwrap();
        for ship in ships {
            scene.harness.apply(&ship.to_string()).await.unwrap();
        }
        scene.come_to_rest().await;
        scene
    }

    /// Replaces the operator by a release with this image. No time passes.
    pub async fn start_release(&mut self, image: &str) {
        self.harness.stop().await.unwrap();
        *self.release.0.lock() = image.into();
        self.harness.restart().await.unwrap();
        self.harness.settle().await.unwrap();
    }

    /// The same, and lets time pass until nothing changes.
    pub async fn release(&mut self, image: &str) {
        self.start_release(image).await;
        self.come_to_rest().await;
    }

    /// Lets time pass in steps of two seconds, until nothing changes.
    pub async fn come_to_rest(&self) {
        let mut before = Vec::new();
        loop {
            self.harness.advance(Duration::from_secs(2)).await.unwrap();
            let mut now = Vec::new();
            for path in [PODS, SHIPS, SETS, LEASES] {
                now.push(self.harness.at(path).list().await.unwrap());
            }
            if now == before {
                return;
            }
            before = now;
        }
    }

    pub async fn pass(&self, time: Duration) {
        self.harness.advance(time).await.unwrap();
        self.come_to_rest().await;
    }

    pub async fn edit(&self, name: &str, spec: Value) {
        self.harness.objects::<Ship>().patch(name, json!({"spec": spec})).await.unwrap();
        self.come_to_rest().await;
    }

    pub async fn change_settings(&self, value: &str) {
        let maps = self.harness.at("/api/v1/namespaces/NS/configmaps");
        maps.patch("settings", json!({"data": {"key": value}})).await.unwrap();
        self.come_to_rest().await;
    }

    pub async fn condition(&self, name: &str, kind: &str) -> Value {
        condition(&self.harness.at(SHIPS).get(name).await.unwrap().unwrap(), kind).clone()
    }

    /// Each Ship's reason in `RestartPending`, or `-` if it lacks the condition.
    pub async fn reasons(&self) -> Vec<String> {
        let ships = self.harness.at(SHIPS).list().await.unwrap();
        let reasons = ships.iter().map(|ship| condition(ship, "RestartPending")["reason"].as_str());
        reasons.map(|reason| reason.unwrap_or("-").to_owned()).collect()
    }

    async fn pods(&self, ship: &str) -> Vec<Value> {
        let mut pods = self.harness.at(PODS).list().await.unwrap();
        pods.retain(|pod| pod["metadata"]["labels"]["ship"] == ship);
        pods
    }

    /// The images of a Ship's pods, sorted.
    pub async fn images(&self, ship: &str) -> Vec<String> {
        let mut images: Vec<_> =
            self.pods(ship).await.iter().map(|it| image_of(it).into()).collect();
        images.sort();
        images
    }

    pub async fn uids(&self, ship: &str) -> Vec<Value> {
        self.pods(ship).await.iter().map(|pod| pod["metadata"]["uid"].clone()).collect()
    }

    /// The names of the workloads that hold a turn.
    pub async fn holders(&self) -> Vec<String> {
        let Some(lease) = self.harness.at(LEASES).get(LEASE).await.unwrap() else { return vec![] };
        let text = lease["metadata"]["annotations"]["test.example.com/turns"].as_str().unwrap();
        let turns: Value = serde_json::from_str(text).unwrap();
        let turns = turns["turns"].as_array().unwrap().iter();
        turns.map(|turn| turn["workload"]["name"].as_str().unwrap().into()).collect()
    }

    /// Runs a command of a release with this image, as its own process.
    pub fn command(&self, image: &str, arguments: &[&str]) -> (i32, String) {
        let mut command = crate::fixture_in(&self.harness, "fleet");
        command.env("IMAGE", image).args(arguments);
        crate::outcome(command.args(["--own-namespace", self.harness.namespace()]))
    }
}
