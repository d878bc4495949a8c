//! The table of scenarios on the real node. `tests/testkit/scenarios.rs` runs it on `Workloads`.

use futures::{StreamExt, stream};
use operator_tests::{
    node::{PATIENCE, TestNamespace, images},
    scenarios::{Observer, Scenario, table},
    *,
};

use crate::BUILDING;

/// How long a state must last to count as the one that a step comes to rest at. A rollout that
/// should have stopped there, and goes on, leaves the state well within this time.
const REST: Duration = Duration::from_secs(3);
const POLL_PAUSE: Duration = Duration::from_millis(500);
const AT_ONCE: usize = 10;

/// Returns the first step at which the node differs from `states.txt`.
async fn play(scenario: &Scenario) -> Result<(), String> {
    let namespace = TestNamespace::new().await;
    let mut observer = Observer::new(namespace.client.clone(), &namespace.name);
    for (index, step) in scenario.steps.iter().enumerate() {
        step.take(&namespace.client, &namespace.name).await;
        let expected = scenario.expected_state(index);
        let began = Instant::now();
        let mut last_difference = began;
        while last_difference.elapsed() < REST {
            tokio::time::sleep(POLL_PAUSE).await;
            let state = observer.state(index).await;
            if state != expected {
                last_difference = Instant::now();
                if began.elapsed() > PATIENCE {
                    return Err(format!(
                        "{}{state}-- expected\n{expected}",
                        scenario.heading(index)
                    ));
                }
            }
        }
    }
    Ok(())
}

#[tokio::test]
async fn each_step_comes_to_rest_as_on_workloads() {
    let _no_build = BUILDING.read().await;
    for image in ["app:1", "app:2", "unready:1"] {
        images::idle(image).unwrap();
    }
    images::script("crash:1", "exit 1").unwrap();
    images::script("done:1", "exit 0").unwrap();

    let table = table();
    let results: Vec<_> = stream::iter(&table).map(play).buffer_unordered(AT_ONCE).collect().await;
    let differences: Vec<_> = results.into_iter().filter_map(Result::err).collect();
    assert!(differences.is_empty(), "{}", differences.join("\n"));
}
