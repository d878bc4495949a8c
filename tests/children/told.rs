//! An operator that makes whatever children a test tells it to, and the means to tell it.
//!
//! The Widget `w` has an order in its `mode`: the desired objects, and the policy to apply them by.

use operator_runtime::extract::{Context, Extract, Needs};
use operator_tests::*;
use serde::de::DeserializeOwned;

pub const MARK: &str = "test.example.com/parent";
pub const LABEL: &str = "test.example.com/parent-uid";

macro_rules! kinds {
    ($($kind:ident $api_version:literal $plural:literal;)*) => {
        $(resource!($kind, $api_version, $plural, namespaced);)*

        /// `Children` of each kind.
        #[allow(non_snake_case, reason = "each field is named after its kind")]
        struct Kinds {
            $($kind: Children<$kind>),*
        }

        impl Extract for Kinds {
            fn declare(needs: &mut Needs) {
                $(Children::<$kind>::declare(needs);)*
            }

            fn extract(context: &Context) -> Result<Self> {
                Ok(Self { $($kind: Extract::extract(context)?),* })
            }
        }

        impl Kinds {
            async fn sync(&self, order: &Value) -> Result<()> {
                [$(sync(&self.$kind, stringify!($kind), order).await),*].into_iter().collect()
            }
        }

        /// The collection of a kind in the test's namespace.
        pub fn objects(harness: &Harness, kind: &str) -> Objects {
            match kind {
                $(stringify!($kind) => harness.objects::<$kind>(),)*
                _ => panic!("{kind} is no kind of these tests"),
            }
        }
    };
}

kinds! {
    ConfigMap "v1" "configmaps";
    Secret "v1" "secrets";
    Service "v1" "services";
    Pod "v1" "pods";
    Deployment "apps/v1" "deployments";
    StatefulSet "apps/v1" "statefulsets";
    Job "batch/v1" "jobs";
    PodDisruptionBudget "policy/v1" "poddisruptionbudgets";
    Sprout "test.example.com/v1" "sprouts";
}

async fn sync<K>(children: &Children<K>, kind: &str, order: &Value) -> Result<()>
where
    K: Resource<DynamicType = ()> + Serialize + DeserializeOwned + Send + Sync + 'static,
{
    let children = match order["policy"].as_str() {
        Some("adopting") => children.adopting(),
        Some("recreating") => children.recreating(),
        _ => children.clone(),
    };
    let mut desired = Vec::new();
    for child in order["children"].as_array().unwrap() {
        if child["kind"] == kind {
            desired.push(serde_json::from_value(child.clone())?);
        }
    }
    children.sync(desired).await.map(drop)
}

#[on::reconcile(backoff = "100ms")]
async fn keep(widget: &Widget, kinds: Kinds, journal: Journal) -> Result<()> {
    let synced = kinds.sync(&serde_json::from_str(&widget.spec.mode)?).await;
    let generation = widget.metadata.generation.unwrap();
    match &synced {
        Ok(()) => journal.note(format!("{generation}: ok")),
        Err(error) => journal.note(format!("{generation}: {error:#}")),
    }
    synced
}

/// A harness for this operator, which is not running yet.
pub async fn harness() -> Harness {
    let harness = harness!();
    harness.install(crd("Sprout", json!({}), json!({}))).await;
    harness
}

/// Gives an order. Returns the Widget's new generation.
pub async fn order(harness: &Harness, policy: &str, children: &[Value]) -> Value {
    let children: Vec<_> = children.iter().map(|child| with_api_version(child.clone())).collect();
    let spec =
        json!({"spec": {"mode": json!({"policy": policy, "children": children}).to_string()}});
    let mut widget = match harness.widgets().get("w").await.unwrap() {
        Some(_) => harness.widgets().patch("w", spec).await.unwrap(),
        None => harness.create("w", spec).await,
    };
    widget["metadata"]["generation"].take()
}

fn with_api_version(mut child: Value) -> Value {
    child["apiVersion"] = match child["kind"].as_str().unwrap() {
        "Deployment" | "StatefulSet" => "apps/v1",
        "Job" => "batch/v1",
        "PodDisruptionBudget" => "policy/v1",
        "Sprout" => "test.example.com/v1",
        _ => "v1",
    }
    .into();
    child
}

/// Gives an order, and returns how the handler's first run for it has ended.
pub async fn outcome(harness: &Harness, policy: &str, children: &[Value]) -> String {
    let prefix = format!("{}: ", order(harness, policy, children).await);
    harness.journal().until(&prefix).await;
    harness.journal().starting_with(&prefix)[0][prefix.len()..].into()
}

/// Gives an order that must succeed at once.
pub async fn want(harness: &Harness, policy: &str, children: &[Value]) {
    assert_eq!(outcome(harness, policy, children).await, "ok");
}

/// The child `c` of a kind.
pub async fn child(harness: &Harness, kind: &str) -> Value {
    objects(harness, kind).get("c").await.unwrap().expect("the child is missing")
}

/// Starts `operator`, and asserts that its first run succeeds with no request about any object.
pub async fn assert_starts_quietly(harness: &Harness, operator: Operator) -> RunningOperator {
    let requests = harness.requests().await.len();
    let runs = harness.journal().lines().len();
    let running = harness.run(operator).await;
    harness.journal().until_count("", runs + 1).await;
    assert!(harness.journal().lines()[runs].ends_with(": ok"), "{:?}", harness.journal().lines());
    let mut since = harness.requests().await.split_off(requests);
    since.retain(|request| !request.name.is_empty() && request.resource != "events");
    assert_eq!(since.iter().map(|request| &request.uri).collect::<Vec<_>>(), [""; 0]);
    running
}

/// `object` with a merge patch applied.
pub fn with(mut object: Value, change: Value) -> Value {
    operator_core::json::patch::merge(&mut object, &change);
    object
}

/// An object named `c`.
pub fn named(kind: &str, body: Value) -> Value {
    with(json!({"kind": kind, "metadata": {"name": "c"}}), body)
}

pub fn pod_spec(image: &str) -> Value {
    json!({"containers": [{"name": "main", "image": image}]})
}

/// A Deployment or a StatefulSet.
pub fn workload(kind: &str, pod_spec: Value) -> Value {
    let template = json!({"metadata": {"labels": {"a": "b"}}, "spec": pod_spec});
    let spec = json!({"selector": {"matchLabels": {"a": "b"}}, "template": template});
    named(kind, json!({"spec": spec}))
}

pub fn job(image: &str) -> Value {
    let pod = with(pod_spec(image), json!({"restartPolicy": "Never"}));
    named("Job", json!({"spec": {"template": {"spec": pod}}}))
}

/// A webhook that changes each new pod or pod template: it mirrors the image, and adds a key to the
/// `nodeSelector`. It also adds an annotation to each object that is created or updated.
pub async fn meddling_webhook(harness: &Harness) -> Webhook {
    Webhook::mutating(harness, &["CREATE", "UPDATE"], |object| {
        if ["Widget", "Event"].iter().any(|kind| object["kind"] == *kind) {
            return;
        }
        let is_new = object["metadata"]["uid"].is_null();
        object["metadata"]["annotations"]["admitted"] = json!("yes");
        let pointer = if object["kind"] == "Pod" { "/spec" } else { "/spec/template/spec" };
        if let Some(pod) = object.pointer_mut(pointer)
            && is_new
        {
            let image = &mut pod["containers"][0]["image"];
            *image = json!(format!("mirror/{}", image.as_str().unwrap()));
            pod["nodeSelector"]["zone"] = json!("z");
        }
    })
    .await
}
