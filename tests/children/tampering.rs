//! Seeded tampering with a parent's children, with the operator up, down and crashing.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{Secret, Service},
};
use operator_core::json::patch::merge;
use operator_tests::*;
use serde_json::from_value;

const LABEL: &str = "test.example.com/parent-uid";
const MARK: &str = "test.example.com/parent";
const ROUNDS: u64 = 24;

#[on::reconcile(backoff = "100ms")]
async fn serve(
    widget: &Widget,
    deployments: Children<Deployment>,
    services: Children<Service>,
    secrets: Children<Secret>,
) -> Result<()> {
    let metadata = json!({"name": widget.name_any()});
    let template = json!({
        "metadata": {"labels": {"a": "b"}},
        "spec": {"containers": [{"name": "main", "image": "app"}]},
    });
    let spec =
        json!({"replicas": 2, "selector": {"matchLabels": {"a": "b"}}, "template": template});
    let deployment =
        deployments.apply(from_value(json!({"metadata": metadata, "spec": spec}))?).await;
    let spec = json!({
        "clusterIP": "None",
        "selector": {"a": "b"},
        "ports": [{"name": "http", "port": 80}],
    });
    let service = services.apply(from_value(json!({"metadata": metadata, "spec": spec}))?).await;
    let new =
        || Ok(from_value(json!({"stringData": {"password": fastrand::u64(..).to_string()}}))?);
    let secret = secrets.ensure(widget.name_any(), new).await;
    deployment.and(service).and(secret).map(drop)
}

/// Edits of the Deployment, the Service and the Secret. A Secret's data is its user's to change.
fn edits() -> [Vec<Value>; 3] {
    let container = json!({"name": "main", "image": "other"});
    [
        vec![
            json!({"spec": {"replicas": 0}}),
            json!({"spec": {"template": {"spec": {"containers": [container]}}}}),
        ],
        vec![
            json!({"spec": {"selector": {"extra": "key"}}}),
            json!({"spec": {"ports": [{"name": "http", "port": 81}]}}),
        ],
        vec![json!({"metadata": {"labels": {LABEL: "another"}}})],
    ]
}

#[derive(Debug, PartialEq)]
enum Fate {
    Kept,
    Deleted,
    /// It has no mark and no owner left. This is what it then was.
    Disowned(Value),
}

async fn tamper(
    random: &mut fastrand::Rng,
    objects: &Objects,
    name: &str,
    edits: &[Value],
) -> Fate {
    if random.u8(..5) == 0 {
        objects.delete(name).await.unwrap();
        return Fate::Deleted;
    }
    let mut patch = edits.get(random.usize(..=edits.len())).cloned().unwrap_or(json!({}));
    let losses = [
        json!({"labels": null}),
        json!({"annotations": {MARK: null}}),
        json!({"ownerReferences": null}),
    ];
    for loss in losses.iter().filter(|_| random.u8(..5) < 2) {
        merge(&mut patch, &json!({"metadata": {}}));
        patch["metadata"].as_object_mut().unwrap().extend(loss.as_object().unwrap().clone());
    }
    let live = objects.patch(name, patch).await.unwrap();
    let is_disowned = live["metadata"]["annotations"][MARK].is_null()
        && live["metadata"]["ownerReferences"].is_null();
    if is_disowned { Fate::Disowned(live) } else { Fate::Kept }
}

/// All that the handler or the SDK sets, but the password.
fn essence(child: &Value) -> Value {
    let metadata = &child["metadata"];
    json!([
        child["spec"],
        metadata["labels"],
        metadata["ownerReferences"],
        metadata["annotations"][MARK].is_string()
    ])
}

/// Crashes the operator after each write that changes a child, until it has no more to make.
/// Returns how often.
async fn crash_after_each_write(harness: &Harness, kinds: &[Objects], name: &str) -> usize {
    let (mut allowed, mut last) = (0, Vec::new());
    for crashes in 0..40 {
        // Dry runs and refused applies change nothing, so it gets further each time until something
        // changes.
        let now = futures::future::try_join_all(kinds.iter().map(|objects| objects.get(name)))
            .await
            .unwrap();
        allowed = if now == last { allowed + 1 } else { 1 };
        last = now;
        let (fault, calls) = (harness.inject(refuse_writes_after(allowed)), harness.calls().len());
        harness.restart().await.unwrap();
        let has_run = || harness.calls()[calls..].iter().any(|call| call.object == name);
        until("a second write or the handler's end", async || {
            (fault.hits() > 0 || has_run()).then_some(())
        })
        .await
        .unwrap();
        harness.crash().await.unwrap();
        if fault.hits() == 0 {
            return crashes;
        }
    }
    panic!("one write at a time makes no progress:\n{}", harness.log());
}

#[tokio::test]
async fn always_ends_with_the_wanted_children_and_then_no_writes() {
    let harness = Harness::builder().given(crd("Widget", json!({}), json!({})).to_string());
    let harness = harness.start(|| Operator::new(OPERATOR).module(module_path!())).await.unwrap();
    let kinds = [
        harness.objects::<Deployment>(),
        harness.objects::<Service>(),
        harness.objects::<Secret>(),
    ];
    let (mut crashes, mut disowned) = (0, 0);
    for seed in 0..ROUNDS {
        let (mut random, name) = (fastrand::Rng::with_seed(seed), format!("w{seed}"));
        let widget = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": name},
            "spec": {},
        });
        harness.objects::<Widget>().create(widget).await.unwrap();
        harness.settle().await.unwrap();
        let (is_down, is_crashing) = (seed % 3 > 0, seed % 3 == 2);
        if is_down {
            harness.crash().await.unwrap();
        }
        let (mut before, mut fates) = (Vec::new(), Vec::new());
        for (objects, edits) in kinds.iter().zip(edits()) {
            before.push(objects.get(&name).await.unwrap().unwrap());
            fates.push(tamper(&mut random, objects, &name, &edits).await);
        }
        println!("seed {seed}");
        if is_crashing {
            crashes += crash_after_each_write(&harness, &kinds, &name).await;
        }
        if is_down {
            harness.restart().await.unwrap();
        }
        for ((objects, fate), before) in kinds.iter().zip(&fates).zip(&before) {
            if let Fate::Disowned(stranger) = fate {
                let report = format!(
                    "{} {}/{name}: an object of that name exists",
                    before["kind"].as_str().unwrap(),
                    harness.namespace()
                );
                until(&report, async || harness.log().contains(&report).then_some(()))
                    .await
                    .unwrap();
                assert_eq!(objects.get(&name).await.unwrap().as_ref(), Some(stranger));
                objects.delete(&name).await.unwrap();
                disowned += 1;
            }
            let after = objects
                .until(&name, |live| essence(live) == essence(before))
                .await
                .unwrap_or_else(|error| panic!("{error}\n{}", harness.log()));
            assert_eq!(after["metadata"]["uid"] == before["metadata"]["uid"], *fate == Fate::Kept);
            assert!(after["data"] == before["data"] || *fate != Fate::Kept, "the password changed");
        }
        harness.settle().await.unwrap();
        let writes = harness.inject(refuse_writes_after(0));
        harness.restart().await.unwrap();
        harness.settle().await.unwrap();
        assert_eq!(writes.hits(), 0);
        harness.objects::<Widget>().delete(&name).await.unwrap();
    }
    assert!(crashes > 5 && disowned > 2, "{crashes} crashes, {disowned} disowned children");
}
