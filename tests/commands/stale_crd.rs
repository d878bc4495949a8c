//! A binary that is deployed before its CRD.

use operator_tests::*;

use crate::{fixture, fixture_in, outcome};

const LACKING: [&str; 3] = ["spec.mounts[].mode", "status.id", "the status subresource"];

/// The CRD without what [`LACKING`] names.
fn earlier_release(mut crd: Value) -> Value {
    let fields = json!({
        "spec": {"properties": {"mounts": {"items": {"properties": {"mode": null}}}}},
        "status": {"properties": {"id": null}},
    });
    let removals = json!({
        "subresources": null,
        "schema": {"openAPIV3Schema": {"properties": fields}},
    });
    operator_core::json::patch::merge(&mut crd["spec"]["versions"][0], &removals);
    crd
}

/// The server publishes a schema a moment after it has stored the CRD.
async fn until_doctor_exits_with(harness: &Harness, wanted: i32) -> String {
    let verdict = until("the verdict of doctor", async || {
        let (code, said) = outcome(fixture_in(harness, "ahead").arg("doctor"));
        (code == wanted).then_some(said)
    });
    verdict.await.unwrap()
}

#[tokio::test]
async fn doctor_and_start_up_name_what_the_installed_crd_lacks() {
    let harness = harness!();
    let current = documents(&fixture("ahead").arg("crds").output().unwrap().stdout).remove(0);
    harness.install(earlier_release(current.clone())).await;
    let said = until_doctor_exits_with(&harness, 3).await;
    assert_says!(said, "volumes.ahead.example.com", "crds | kubectl apply");
    assert_says!(said, LACKING[0], LACKING[1], LACKING[2]);
    assert!(!said.contains("status.zone"), "{said}");

    let crd_requests_before = count_crd_requests(&harness).await;
    let mut program = Program::start(&mut fixture_in(&harness, "ahead")).await;
    let warning = program.until_logged("volumes.ahead.example.com is out of date").await;
    assert_says!(warning, "WARN", LACKING[0], LACKING[1], LACKING[2]);
    program.stop().await;
    assert_eq!(program.log().matches("is out of date").count(), 1);
    assert_eq!(count_crd_requests(&harness).await, crd_requests_before);

    harness.install(current).await;
    until_doctor_exits_with(&harness, 0).await;
}

async fn count_crd_requests(harness: &Harness) -> usize {
    let requests = harness.requests().await;
    requests.iter().filter(|request| request.resource == "customresourcedefinitions").count()
}
