//! The operator for the tests of `Members`. A Ring's spec is merged into its StatefulSet's.

use std::collections::{BTreeSet, HashMap};

use k8s_openapi::{
    api::{
        apps::v1::StatefulSet,
        core::v1::{PersistentVolumeClaim, Pod},
    },
    apimachinery::pkg::apis::meta::v1::Condition,
};
use operator_testkit::PodBehavior;
use operator_tests::{workloads::workload, *};
use parking_lot::Mutex;

pub const PODS: &str = "/api/v1/namespaces/NS/pods";

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "rings.example.com",
    version = "v1",
    kind = "Ring",
    namespaced,
    status = "RingStatus"
)]
pub struct RingSpec {
    /// As JSON.
    set: String,
    /// The member that goes last.
    primary: Option<String>,
    /// The handler waits with this message before it stops a member.
    check: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct RingStatus {
    /// The ready pods, as a second reconciler sees them.
    up: Option<Vec<String>>,
    conditions: Option<Vec<Condition>>,
}

/// What a test shares with its handler and with its pods' script.
#[derive(Clone, Default)]
pub struct Stage {
    /// The UIDs of the pods that have crashed by themselves.
    pub crashed: Arc<Mutex<BTreeSet<String>>>,
    /// The handler holds this while it stops a member. A test that holds it acts between the handler's
    /// choice and its `stop`.
    pub stopping: Arc<tokio::sync::Mutex<()>>,
    /// Each member that the handler has been offered.
    pub offers: Arc<Mutex<Vec<String>>>,
}

#[on::reconcile(condition = "Ready")]
async fn serve(ring: &Ring, members: Members, stage: State<Stage>) -> Result<()> {
    let desired = workload("StatefulSet", serde_json::from_str(&ring.spec.set)?);
    let set = members.apply(serde_json::from_value(desired)?).await?;
    if let Some(member) = set.next_to_stop(|pod| pod.metadata.name == ring.spec.primary).await? {
        let state = if member.is_ready() { "" } else { " unready" };
        let purpose = if member.is_leaving() { " leaving" } else { "" };
        stage.offers.lock().push(format!("{}{state}{purpose}", member.pod().name_any()));
        if let Some(check) = &ring.spec.check {
            bail!(Waiting::new(check));
        }
        let _stopping = stage.stopping.lock().await;
        member.stop().await?;
    }
    set.require_ready()
}

#[on::reconcile]
async fn count(_ring: &Ring, members: Members) -> Result<RingStatus> {
    let mut pods = members.pods("w").await?;
    pods.retain(|pod| is_up(&json!(pod)));
    Ok(RingStatus { up: Some(pods.iter().map(Pod::name_any).collect()), conditions: None })
}

pub fn is_up(pod: &Value) -> bool {
    condition(pod, "Ready")["status"] == "True" && pod["metadata"]["deletionTimestamp"].is_null()
}

pub fn name(object: &Value) -> &str {
    object["metadata"]["name"].as_str().unwrap()
}

/// A running operator with the Ring `ring`, whose StatefulSet is `w`.
pub struct Scene {
    pub harness: Harness,
    pub stage: Stage,
    /// What is merged into the StatefulSet's spec.
    set: Value,
}

impl Scene {
    /// The operator runs, and there is no Ring yet. A pod's image says what it does.
    pub async fn empty() -> Self {
        let stage = Stage::default();
        let crashed = stage.crashed.clone();
        let behavior =
            move |pod: &Pod| match pod.spec.as_ref().unwrap().containers[0].image.as_deref() {
                _ if crashed.lock().contains(&pod.uid().unwrap()) => PodBehavior::CrashLoop,
                Some("crash:1") => PodBehavior::CrashLoop,
                Some("unready:1") => PodBehavior::ReadyAfter(Duration::MAX),
                Some("nowhere:1") => PodBehavior::Unschedulable,
                _ => PodBehavior::ReadyAfter(Duration::from_millis(100)),
            };
        let shared = stage.clone();
        let operator = move || {
            Operator::new("rings.example.com")
                .crd::<Ring>()
                .module(module_path!())
                .state(shared.clone())
        };
        let builder = Harness::builder().control_plane(ControlPlane::shared().unwrap());
        Self {
            harness: builder.pods(behavior).start(operator).await.unwrap(),
            stage,
            set: json!({}),
        }
    }

    pub async fn ready(set: Value) -> Self {
        let mut scene = Self::empty().await;
        scene.edit(set).await;
        scene.until_ready().await;
        scene
    }

    /// Merges `change` into the StatefulSet's spec.
    pub async fn edit(&mut self, change: Value) {
        operator_core::json::patch::merge(&mut self.set, &change);
        let ring = json!({
            "apiVersion": "rings.example.com/v1",
            "kind": "Ring",
            "metadata": {"name": "ring"},
            "spec": {"set": self.set.to_string()},
        });
        self.harness.apply(&ring.to_string()).await.unwrap();
    }

    pub async fn set_option(&self, field: &str, value: Option<&str>) {
        self.harness
            .objects::<Ring>()
            .patch("ring", json!({"spec": {field: value}}))
            .await
            .unwrap();
    }

    /// Lets time pass in steps of two seconds, until nothing changes. Returns the condition `Ready`.
    pub async fn come_to_rest(&self) -> Value {
        let mut before = None;
        loop {
            self.harness.advance(Duration::from_secs(2)).await.unwrap();
            let pods = self.harness.objects::<Pod>().list().await.unwrap();
            let ready = condition(&self.ring().await, "Ready").clone();
            let now = Some((pods, ready.clone()));
            if now == before {
                return ready;
            }
            before = now;
        }
    }

    pub async fn until_ready(&self) {
        let ready = self.come_to_rest().await;
        assert_eq!(ready["status"], "True", "{ready}");
    }

    pub async fn ring(&self) -> Value {
        self.harness.objects::<Ring>().get("ring").await.unwrap().unwrap()
    }

    pub async fn stateful_set(&self) -> Value {
        self.harness.objects::<StatefulSet>().get("w").await.unwrap().unwrap()
    }

    pub async fn pod(&self, name: &str) -> Value {
        self.harness.objects::<Pod>().get(name).await.unwrap().unwrap()
    }

    /// Each pod's image, by ordinal.
    pub async fn images(&self) -> Vec<String> {
        let pods = self.harness.objects::<Pod>().list().await.unwrap();
        pods.iter()
            .map(|pod| pod["spec"]["containers"][0]["image"].as_str().unwrap().to_owned())
            .collect()
    }

    pub async fn uids(&self) -> Vec<Value> {
        let pods = self.harness.objects::<Pod>().list().await.unwrap();
        pods.into_iter().map(|mut pod| pod["metadata"]["uid"].take()).collect()
    }

    /// Each claim's capacity, in the order of the claims' names.
    pub async fn capacities(&self) -> Vec<Value> {
        let claims = self.harness.objects::<PersistentVolumeClaim>().list().await.unwrap();
        claims.into_iter().map(|mut claim| claim["status"]["capacity"]["storage"].take()).collect()
    }

    /// The offers since the last call, without repeats.
    pub fn take_offers(&self) -> Vec<String> {
        let mut offers = std::mem::take(&mut *self.stage.offers.lock());
        offers.dedup();
        offers
    }

    /// Has the pod crash, and waits until the server shows that.
    pub async fn crash(&self, pod: &Value) {
        self.stage.crashed.lock().insert(pod["metadata"]["uid"].as_str().unwrap().into());
        self.harness.workloads().step().await.unwrap();
    }
}

/// Each time that a pod which was up began to go while another member was down. `history` has every
/// state of the pods, and `excused` the UIDs of those that the test has deleted.
pub fn careless_stops(history: &[Value], excused: &[Value]) -> Vec<String> {
    let mut latest: HashMap<&str, &Value> = HashMap::new();
    let mut careless = Vec::new();
    let ordinal = |pod: &Value| name(pod)[2..].parse::<usize>().unwrap();
    for pod in history {
        let was_up = latest.insert(name(pod), pod).is_some_and(is_up);
        let is_going = pod["metadata"]["deletionTimestamp"].is_string();
        if !was_up || !is_going || excused.contains(&pod["metadata"]["uid"]) {
            continue;
        }
        // A pod that has gone for good is above every pod that is still there.
        let is_gone = |other: &Value| other["metadata"]["deletionGracePeriodSeconds"] == 0;
        let highest = latest.values().filter(|it| !is_gone(it)).map(|it| ordinal(it)).max();
        for other in latest.values().filter(|other| name(other) != name(pod) && !is_up(other)) {
            if !is_gone(other) || ordinal(other) < highest.unwrap_or(0).max(ordinal(pod)) {
                careless.push(format!("{} was stopped while {} was down", name(pod), name(other)));
            }
        }
    }
    careless
}
