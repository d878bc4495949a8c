//! What `inspect` finds that is in no handler's record.

use operator_tests::*;

use crate::{fixture_in, outcome};

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";

fn inspect(harness: &Harness) -> (i32, String) {
    outcome(fixture_in(harness, "troubled").arg("inspect"))
}

async fn until_ready_is(harness: &Harness, name: &str, status: &str) {
    let widgets = harness.widgets();
    widgets.until(name, |widget| condition(widget, "Ready")["status"] == status).await.unwrap();
}

#[tokio::test]
async fn objects_whose_shared_condition_is_false_are_listed() {
    let harness = harness!();
    let mut program =
        Program::start(fixture_in(&harness, "troubled").args(["--events", "none"])).await;
    let mut modes = vec!["fails"; 26];
    modes.extend(["waits", "works"]);
    for (number, mode) in modes.iter().enumerate() {
        harness.create(&format!("{mode}{number}"), json!({"spec": {"mode": mode}})).await;
    }
    for (number, mode) in modes.iter().enumerate() {
        let status = if *mode == "works" { "True" } else { "False" };
        until_ready_is(&harness, &format!("{mode}{number}"), status).await;
    }
    program.stop().await;

    let (code, said) = inspect(&harness);
    assert_says!(said, "to say: 27. In trouble: 26.", "for the provider");
    assert_eq!((code, said.matches("the provider is down").count()), (3, 26), "{said}");
}

#[tokio::test]
async fn a_contested_child_is_trouble() {
    let harness = harness!();
    let _program = Program::start(&mut fixture_in(&harness, "troubled")).await;
    harness.create("a", json!({"spec": {"mode": "child"}})).await;
    let fight = async || {
        harness.at(MAPS).patch("a", json!({"data": {"a": "theirs"}})).await.ok()?;
        harness.json_events().await.into_iter().find(|event| event["reason"] == "FieldContested")
    };
    until("the brake to engage", fight).await.unwrap();

    let (code, said) = inspect(&harness);
    assert_says!(said, "keeps changing data.a", "In trouble: 1.");
    assert_eq!(code, 3);
}

mod cleaning_up {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[on::delete]
    async fn clean_up(_widget: &Widget, secrets: Refs<Secret>) -> Result<()> {
        secrets.require("login").await?;
        Ok(())
    }

    #[tokio::test]
    async fn a_deletion_that_is_blocked_is_trouble() {
        let harness = harness!();
        let _operator = harness.start_operator().await;
        harness.create("a", json!({})).await;
        harness.widgets().until("a", |widget| !finalizers(widget).is_empty()).await.unwrap();
        harness.widgets().delete("a").await.unwrap();
        harness.until_event("DeletionBlocked").await;

        let (code, said) = inspect(&harness);
        assert_says!(said, "being deleted", "login", "In trouble: 1.");
        assert_eq!(code, 3);
    }
}

#[tokio::test]
async fn a_restored_child_that_is_no_longer_wanted_is_shown() {
    let harness = harness!();
    let mut program = Program::start(&mut fixture_in(&harness, "troubled")).await;
    let mut backup = Vec::new();
    for name in ["wanted", "unwanted"] {
        harness.create(name, json!({"spec": {"mode": "child"}})).await;
        backup.push((name, exported(harness.at(MAPS).until(name, |_| true).await.unwrap())));
    }
    program.stop().await;
    for (name, child) in backup {
        harness.widgets().delete(name).await.unwrap();
        harness.at(MAPS).delete(name).await.unwrap();
        harness.at(MAPS).create(child).await.unwrap();
        let mode = if name == "wanted" { "child" } else { "none" };
        harness.create(name, json!({"spec": {"mode": mode}})).await;
    }
    let _program = Program::start(&mut fixture_in(&harness, "troubled")).await;
    for name in ["wanted", "unwanted"] {
        until_ready_is(&harness, name, "True").await;
    }

    let (code, said) = inspect(&harness);
    assert_says!(said, "configmap/unwanted", "restored", "to say: 1. In trouble: 0.");
    assert_eq!(code, 0);
}

#[tokio::test]
async fn a_kind_that_is_not_served_is_not_taken_for_all_well() {
    let harness = harness!();
    let (code, said) = outcome(fixture_in(&harness, "planned::unserved").arg("inspect"));
    assert_says!(said, "Not inspected: widgets.test.example.com", "is served as v1");
    assert_eq!(code, 3);
}
