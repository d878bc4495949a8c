//! Seeded trouble for children of nine kinds: admission, other writers, copied marks, lagging
//! watches, lost replies and crashes. `SEED=n` replays one seed.

use operator_tests::*;

use super::told::{self, *};

const SEEDS: u64 = 4;
const EVENTS: usize = 25;

/// One kind's desired object, and a field of it that others may change or remove.
struct Subject {
    kind: &'static str,
    desired: fn(&str) -> Value,
    field: &'static str,
    edited: fn() -> Value,
    /// Its version is in an immutable field, so a new one calls for a replacement.
    is_immutable: bool,
}

fn subjects() -> [Subject; 9] {
    let subject = |kind, desired, field, edited| Subject {
        kind,
        desired,
        field,
        edited,
        is_immutable: false,
    };
    // This is a valid label value, a valid host name and valid base64.
    let text = || json!("edit");
    let number = || json!(7);
    [
        subject(
            "ConfigMap",
            |v| named("ConfigMap", json!({"data": {"a": "b", "v": v}})),
            "/data/a",
            text,
        ),
        subject(
            "Secret",
            |v| named("Secret", json!({"stringData": {"a": "b", "v": v}})),
            "/data/a",
            text,
        ),
        subject("Service", service, "/spec/selector/a", text),
        subject("Deployment", |v| set("Deployment", v), "/spec/template/spec/hostname", text),
        subject("StatefulSet", |v| set("StatefulSet", v), "/spec/template/spec/hostname", text),
        subject("PodDisruptionBudget", budget, "/spec/maxUnavailable", number),
        subject(
            "Sprout",
            |v| named("Sprout", json!({"spec": {"free": {"a": 1}, "v": v}})),
            "/spec/free/a",
            number,
        ),
        Subject { is_immutable: true, ..subject("Job", parallel_job, "/spec/parallelism", number) },
        Subject { is_immutable: true, ..subject("Pod", pod, "/metadata/labels/a", text) },
    ]
}

fn service(version: &str) -> Value {
    let ports = json!([{"name": "b", "port": 81}, {"name": "a", "port": 80}]);
    let spec = json!({"clusterIP": "None", "selector": {"a": "b", "v": version}, "ports": ports});
    named("Service", json!({"spec": spec}))
}

fn set(kind: &str, version: &str) -> Value {
    workload(kind, with(pod_spec("app"), json!({"hostname": "h", "subdomain": version})))
}

fn budget(version: &str) -> Value {
    let spec = json!({"maxUnavailable": 0, "selector": {"matchLabels": {"v": version}}});
    named("PodDisruptionBudget", json!({"spec": spec}))
}

fn parallel_job(version: &str) -> Value {
    let template = json!({"spec": {"subdomain": version}});
    with(job("app"), json!({"spec": {"parallelism": 2, "completions": 4, "template": template}}))
}

fn pod(version: &str) -> Value {
    let spec = with(pod_spec("app"), json!({"subdomain": version, "nodeSelector": {"a": "b"}}));
    named("Pod", json!({"metadata": {"labels": {"a": "b"}}, "spec": spec}))
}

/// What the test has asked for and done.
#[derive(Default)]
struct Model {
    version: u32,
    label: u32,
    copies: Vec<Value>,
}

impl Model {
    /// Gives the order for the present version and label. Returns its generation.
    async fn order(&self, harness: &Harness) -> Value {
        let labels = json!({"metadata": {"labels": {"round": self.label.to_string()}}});
        let version = format!("v{}", self.version);
        let children = subjects().map(|subject| with((subject.desired)(&version), labels.clone()));
        order(harness, "recreating", &children).await
    }
}

/// A merge patch that sets the field at a JSON pointer.
fn patch_at(pointer: &str, value: Value) -> Value {
    pointer[1..].rsplit('/').fold(value, |inner, key| json!({key: inner}))
}

/// Does one thing to the children, as somebody else. A child may be missing just then.
async fn disturb(harness: &Harness, model: &mut Model, random: &mut fastrand::Rng) {
    let subjects = subjects();
    let subject = &subjects[random.usize(..subjects.len())];
    let children = objects(harness, subject.kind);
    let patch = match random.u8(..8) {
        0 | 1 => patch_at(subject.field, (subject.edited)()),
        2 => patch_at(subject.field, Value::Null),
        3 => json!({"metadata": {"labels": {LABEL: null}}}),
        4 => json!({"metadata": {"ownerReferences": null}}),
        5 => json!({"metadata": {"managedFields": [{}]}}),
        6 => {
            let kind = format!("{}/c", subject.kind);
            harness.kubectl(&["delete", &kind, "--ignore-not-found", "--wait=false"]);
            return;
        }
        _ => {
            let Some(original) = children.get("c").await.unwrap() else { return };
            let name = format!("copy-{}", model.copies.len());
            let marks = &original["metadata"];
            let metadata = json!({
                "name": name,
                "labels": marks["labels"],
                "annotations": marks["annotations"],
            });
            let copy = objects(harness, "Secret").create(json!({"metadata": metadata})).await;
            model.copies.push(copy.unwrap());
            return;
        }
    };
    if let Err(error) = children.patch("c", patch).await {
        assert_says!(error, "not found");
    }
}

/// How many of each kind of trouble have struck, over all seeds.
#[derive(Debug, Default)]
struct Struck {
    lags: usize,
    lost_replies: usize,
    crashes: usize,
}

async fn run(seed: u64, struck: &mut Struck) {
    println!("SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let harness = told::harness().await;
    let journal = harness.journal();
    let _webhook = meddling_webhook(&harness).await;
    let mut model = Model::default();
    let mut running = harness.start_operator().await;
    journal.until(&format!("{}: ok", model.order(&harness).await)).await;
    let mut fields = Vec::new();
    for subject in subjects() {
        fields.push(child(&harness, subject.kind).await.pointer(subject.field).cloned());
    }

    for _ in 0..EVENTS {
        let trouble = random.u8(..5);
        let fault = match trouble {
            0 => Some(Fault::stall().on(|r| r.is_watch() && !r.uri.contains("widgets"))),
            1 => Some(Fault::cut(0).on(|r| r.method != "GET" && r.uri.contains("/c?")).times(1)),
            2 => Some(refuse_writes_after(random.usize(..8))),
            _ => None,
        };
        let fault = fault.map(|fault| harness.inject(fault));
        disturb(&harness, &mut model, &mut random).await;
        if random.u8(..4) == 0 {
            model.version += 1;
        } else {
            model.label += 1;
        }
        journal.until(&format!("{}: ", model.order(&harness).await)).await;
        let hits = fault.as_ref().map_or(0, |fault| fault.hits().min(1));
        match trouble {
            0 => struck.lags += hits,
            1 => struck.lost_replies += hits,
            2 => {
                struck.crashes += hits;
                drop(running);
                drop(fault);
                disturb(&harness, &mut model, &mut random).await;
                running = harness.start_operator().await;
            }
            _ => {}
        }
    }

    model.label += 1;
    journal.until(&format!("{}: ok", model.order(&harness).await)).await;
    for (subject, field) in subjects().iter().zip(fields) {
        let children = objects(&harness, subject.kind);
        let is_right = children.until("c", |live| {
            live.pointer(subject.field) == field.as_ref()
                && live["metadata"]["labels"]["round"] == model.label.to_string().as_str()
                && live["metadata"]["labels"][LABEL].is_string()
                && live["metadata"]["ownerReferences"][0]["name"] == "w"
                && (subject.kind == "Secret"
                    || live.to_string().contains(&format!("\"v{}\"", model.version)))
        });
        is_right.await.unwrap_or_else(|error| panic!("{}: {error}", subject.kind));
    }
    running.stop().await.unwrap();
    let _running = assert_starts_quietly(&harness, harness.operator()).await;

    let mut deletions = harness.requests().await;
    deletions.retain(|request| request.verb == "delete" && request.code < 300);
    for subject in subjects() {
        let plural = format!("{}s", subject.kind.to_lowercase());
        let count = deletions.iter().filter(|request| request.resource == plural).count();
        let allowed = if subject.is_immutable { model.version as usize } else { 0 };
        assert!(count <= allowed, "{count} {plural} were deleted, for {allowed} new versions");
    }
    for copy in &model.copies {
        let name = copy["metadata"]["name"].as_str().unwrap();
        assert_eq!(objects(&harness, "Secret").get(name).await.unwrap().as_ref(), Some(copy));
    }
}

#[tokio::test]
async fn it_always_ends_with_the_desired_children_and_deletes_only_for_a_new_version() {
    let mut struck = Struck::default();
    if let Ok(seed) = std::env::var("SEED") {
        return run(seed.parse().unwrap(), &mut struck).await;
    }
    for seed in 0..SEEDS {
        run(seed, &mut struck).await;
    }
    assert!(struck.lags > 3 && struck.lost_replies > 3 && struck.crashes > 3, "{struck:?}");
}
