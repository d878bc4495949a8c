//! `Operator::run`, inside a program that has its own client and runtime.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

#[on::create]
async fn provision(widget: &Widget, maps: Children<ConfigMap>) -> Result<Value> {
    maps.apply(serde_json::from_value(json!({"metadata": {"name": widget.name_any()}}))?).await?;
    Ok(json!({"provisioned": true}))
}

#[on::delete]
async fn deprovision(_widget: &Widget, journal: Journal) {
    journal.note("deprovision");
}

#[tokio::test]
async fn it_works_through_the_programs_own_client_until_it_is_told_to_stop() {
    let harness = harness!();
    let whole_life = async {
        harness.create("w", json!({})).await;
        let widget = harness.until_recorded("w", "provision/create").await;
        assert_eq!(widget["status"]["provisioned"], true);
        assert!(harness.get::<ConfigMap>("w").await.is_ok());
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
    };
    let client = harness.user().client().unwrap();
    harness.operator().run(client, whole_life).await.unwrap();
    assert_eq!(harness.journal().lines(), ["deprovision"]);
}
