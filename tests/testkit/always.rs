//! `always`, in an ordinary test and in `explore`.

use k8s_openapi::api::core::v1::{ConfigMap, Pod};
use operator_testkit::HarnessBuilder;
use operator_tests::*;

use super::planted::{Planted, map, report, thing};

thing!("Roller" as Roller { image: String });

#[on::reconcile]
async fn roll(
    thing: &Thing,
    members: Members,
    client: Client,
    planted: State<Planted>,
) -> Result<()> {
    let mut set = workloads::workload("StatefulSet", workloads::with_image(&thing.spec.image));
    (set["metadata"]["name"], set["spec"]["replicas"]) = ("a".into(), 3.into());
    let set = members.apply(serde_json::from_value(set)?).await?;
    if let Some(member) = set.next_to_stop(|_| false).await? {
        let is_first = member.pod().name_any() == "a-2";
        member.stop().await?;
        if planted.0 && is_first {
            let pods = Api::<Pod>::namespaced(client, &thing.namespace().unwrap());
            pods.delete("a-1", &Default::default()).await?;
        }
    }
    set.require_ready()
}

/// The first pods come up one by one, and that is no outage.
fn with_quorum() -> HarnessBuilder {
    Harness::builder().pods(|_| operator_testkit::PodBehavior::Ready).always(
        "one down at most",
        |pods: &[Pod]| {
            pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()).count() <= 1
        },
    )
}

async fn upgrade(harness: &Harness) -> Result<()> {
    for image in ["app:1", "app:2"] {
        harness.apply(&yaml(json!({"image": image}))).await?;
        for _ in 0..4 {
            harness.settle().await?;
            harness.advance(Duration::from_mins(1)).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn explore_catches_a_roller_that_takes_two_members_down() {
    let explore = async |is_planted| {
        with_quorum().max_fault_points(8).explore(operator(is_planted), upgrade).await
    };
    assert_says!(
        report(explore).await,
        r#"`always("one down at most")` is broken"#,
        "operator: delete pods a-1 #1"
    );
}

#[tokio::test]
async fn an_ordinary_test_fails_at_its_next_wait() {
    let harness = with_quorum().start(operator(true)).await.unwrap();
    assert_says!(
        upgrade(&harness).await.unwrap_err(),
        "a-2 is being deleted",
        "operator: delete pods a-1 #1"
    );
}

#[tokio::test]
async fn a_state_that_lasts_only_a_moment_is_seen() {
    let builder = Harness::builder().always("no map", |maps: &[ConfigMap]| maps.is_empty());
    let harness = builder.start(operator(false)).await.unwrap();
    let maps = harness.objects::<ConfigMap>();
    maps.create(json!(map("brief", 1).unwrap())).await.unwrap();
    maps.delete("brief").await.unwrap();
    assert_says!(
        harness.settle().await.unwrap_err(),
        "brief was created",
        "scenario: create configmaps brief #1"
    );
}
