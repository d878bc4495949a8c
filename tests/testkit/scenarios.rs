//! The table of scenarios on `Workloads`. `tests/node/scenarios.rs` runs it on the real node.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use operator_testkit::PodBehavior;
use operator_tests::{
    scenarios::{Observer, Scenario, storage_classes, table},
    *,
};

/// What the image of that name does on the real node.
fn behavior(pod: &Pod) -> PodBehavior {
    let spec = pod.spec.as_ref().unwrap();
    let is_of_a_job = spec.restart_policy.as_deref() != Some("Always");
    match spec.containers[0].image.as_deref().unwrap() {
        _ if spec.node_selector.is_some() => PodBehavior::Unschedulable,
        "crash:1" => PodBehavior::CrashLoop,
        "unready:1" => PodBehavior::ReadyAfter(Duration::MAX),
        "app:1" if is_of_a_job => PodBehavior::ReadyAfter(Duration::MAX),
        _ => PodBehavior::Ready,
    }
}

/// The state after each step.
async fn play(scenario: &Scenario) -> Vec<String> {
    let builder = Harness::builder().control_plane(ControlPlane::shared().unwrap()).pods(behavior);
    let harness = builder.prepare(|| Operator::new(OPERATOR)).await.unwrap();
    for class in storage_classes() {
        harness.apply(&class.to_string()).await.unwrap();
    }
    let mut observer = Observer::new(harness.client(), harness.namespace());
    let mut states = Vec::new();
    for (index, step) in scenario.steps.iter().enumerate() {
        step.take(&harness.client(), harness.namespace()).await;
        // Ten seconds are more than any grace period or short deadline in the table.
        let mut state = None;
        loop {
            harness.advance(Duration::from_secs(10)).await.unwrap();
            let later = Some(observer.state(index).await);
            if later == state {
                break;
            }
            state = later;
        }
        states.extend(state);
    }
    states
}

#[tokio::test]
async fn each_step_comes_to_rest_as_on_the_real_node() {
    let table = table();
    assert!(table.len() >= 25);
    let played: Vec<_> = stream::iter(&table).map(play).buffered(3).collect().await;
    let mut file = String::new();
    let mut reached = Vec::new();
    for (scenario, states) in table.iter().zip(&played) {
        for (index, state) in states.iter().enumerate() {
            file += &format!("{}{state}", scenario.heading(index));
            reached.push((scenario, index, state));
        }
    }
    if std::env::var_os("WRITE_STATES").is_some() {
        std::fs::write(root().join("tests/support/scenarios/states.txt"), file).unwrap();
        panic!("states.txt is written; check it with `cargo xtask test --node scenario`");
    }
    for (scenario, index, state) in reached {
        let expected = scenario.expected_state(index);
        assert!(state == expected, "{}{state}-- expected\n{expected}", scenario.heading(index));
    }
}
