//! Children that outlive their parent or come back from a backup, and kept ones that go missing.

use k8s_openapi::api::{
    core::v1::{ConfigMap, Secret},
    rbac::v1::ClusterRole,
};
use operator_tests::*;
use serde_json::from_value;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";

fn new_password() -> Result<Secret> {
    Ok(from_value(json!({"stringData": {"password": fastrand::u64(..).to_string()}}))?)
}

mod restored {
    use super::*;

    #[on::reconcile(backoff = "1h")]
    async fn keep(
        _widget: &Widget,
        secrets: Children<Secret>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        let ensured = secrets.ensure("c", new_password).await;
        if maps.list().is_empty() {
            maps.apply(from_value(json!({"metadata": {"generateName": "worker-"}}))?).await?;
        }
        journal.note(format!("ran {}", ensured.is_ok()));
        ensured.map(drop)
    }

    /// Backs up what the operator has made in `from`, and restores it in `to` as Velero does.
    async fn assert_is_taken_back(from: &Harness, to: &Harness) {
        let running = from.start_operator().await;
        from.create("w", json!({})).await;
        from.journal().until("ran true").await;
        running.stop().await.unwrap();
        let password = from.at(SECRETS).get("c").await.unwrap().unwrap()["data"].take();
        for collection in [SECRETS, MAPS, WIDGETS] {
            let mut backup = exported(from.at(collection).list().await.unwrap().remove(0));
            from.at(collection).delete_all().await.unwrap();
            backup["metadata"]["namespace"] = to.namespace().into();
            backup["metadata"]["generateName"] = Value::Null;
            to.at(collection).create(backup).await.unwrap();
        }
        let runs = to.journal().count("ran");
        let _running = to.start_operator().await;
        to.journal().until_count("ran", runs + 1).await;
        assert_eq!(to.journal().lines()[runs], "ran true");
        let parent = to.widgets().get("w").await.unwrap().unwrap();
        for collection in [SECRETS, MAPS] {
            let children = to.at(collection).list().await.unwrap();
            assert_eq!(children.len(), 1);
            let owner = &children[0]["metadata"]["ownerReferences"][0];
            assert_eq!(owner["uid"], parent["metadata"]["uid"]);
        }
        assert_eq!(to.at(SECRETS).get("c").await.unwrap().unwrap()["data"], password);
    }

    #[tokio::test]
    async fn into_another_namespace_the_children_are_taken_back() {
        assert_is_taken_back(&harness!(), &harness!()).await;
    }

    #[tokio::test]
    async fn without_its_generate_name_a_child_is_taken_back() {
        let harness = harness!();
        assert_is_taken_back(&harness, &harness).await;
    }
}

mod cluster_scoped {
    use super::*;

    resource!(Realm, "test.example.com/v1", "realms", cluster);

    #[on::reconcile(backoff = "1h")]
    async fn keep(realm: &Realm, roles: Children<ClusterRole>, journal: Journal) -> Result<()> {
        let role = from_value(json!({"metadata": {"name": realm.name_any()}}))?;
        let applied = roles.keeping().apply(role).await;
        journal.note(format!("{} {}", realm.uid().unwrap(), applied.is_ok()));
        applied.map(drop)
    }

    #[tokio::test]
    async fn parent_that_is_made_again_takes_back_what_it_has_kept() {
        let harness = harness!();
        harness.install(crd("Realm", json!({"scope": "Cluster"}), json!({}))).await;
        let realms = harness.at("/apis/test.example.com/v1/realms");
        let _running = harness.start_operator().await;
        let name = format!("realm-{}", harness.namespace());
        for _ in 0..2 {
            let realm = realms.create(json!(Realm::new(&name, json!({})))).await.unwrap();
            let uid = realm["metadata"]["uid"].as_str().unwrap();
            harness.journal().until(uid).await;
            assert_eq!(harness.journal().starting_with(uid)[0], format!("{uid} true"));
            realms.delete(&name).await.unwrap();
            realms.until_gone(&name).await.unwrap();
        }
    }
}

mod kept_password {
    use super::*;

    #[on::reconcile]
    async fn protect(_widget: &Widget, secrets: Children<Secret>, journal: Journal) -> Result<()> {
        let ensured = secrets.keeping().ensure("c", new_password).await;
        journal.note(ensured.is_ok());
        ensured.map(drop)
    }

    /// Waits for a run of the handler that begins after `change`, and returns whether it succeeded.
    async fn run_after<T>(harness: &Harness, change: impl Future<Output = T>) -> (bool, T) {
        let runs = harness.journal().count("");
        let output = change.await;
        harness.journal().until_count("", runs + 1).await;
        (harness.journal().lines()[runs] == "true", output)
    }

    /// What the command `retry` writes.
    async fn retry(harness: &Harness) {
        let widget = harness.widgets().get("w").await.unwrap().unwrap();
        let stored = widget["metadata"]["annotations"][RECORD].as_str().unwrap();
        let asked = stored.replacen(",\"handlers\"", ",\"retry\":1,\"handlers\"", 1);
        let annotations = json!({"metadata": {"annotations": {RECORD: asked}}});
        harness.widgets().patch("w", annotations).await.unwrap();
    }

    #[tokio::test]
    async fn that_is_deleted_is_waited_for_until_it_is_restored_or_somebody_runs_retry() {
        let harness = harness!();
        let secrets = harness.at(SECRETS);
        let running = harness.start_operator().await;
        assert!(run_after(&harness, harness.create("w", json!({}))).await.0);
        let backup = exported(secrets.get("c").await.unwrap().unwrap());
        assert!(!run_after(&harness, secrets.delete("c")).await.0);
        assert_says!(harness.until_event("ChildMissing").await["message"], "/c", "`retry`");
        running.stop().await.unwrap();
        let (is_ok, _running) = run_after(&harness, harness.start_operator()).await;
        assert_eq!((is_ok, secrets.get("c").await.unwrap()), (false, None));
        assert!(run_after(&harness, secrets.create(backup.clone())).await.0);

        assert!(!run_after(&harness, secrets.delete("c")).await.0);
        assert!(run_after(&harness, retry(&harness)).await.0);
        assert_ne!(secrets.get("c").await.unwrap().unwrap()["data"], backup["data"]);
    }

    #[tokio::test]
    async fn is_waited_for_by_a_parent_that_is_restored_into_another_namespace_without_it() {
        let (from, to) = (harness!(), harness!());
        let running = from.start_operator().await;
        assert!(run_after(&from, from.create("w", json!({}))).await.0);
        running.stop().await.unwrap();
        let mut backup = exported(from.widgets().get("w").await.unwrap().unwrap());
        backup["metadata"]["namespace"] = to.namespace().into();
        to.widgets().create(backup).await.unwrap();
        let (is_ok, _running) = run_after(&to, to.start_operator()).await;
        assert_eq!((is_ok, to.at(SECRETS).get("c").await.unwrap()), (false, None));
    }

    #[tokio::test]
    async fn that_loses_its_mark_gets_it_back_and_no_owner_reference() {
        let harness = harness!();
        let secrets = harness.at(SECRETS);
        let running = harness.start_operator().await;
        assert!(run_after(&harness, harness.create("w", json!({}))).await.0);
        running.stop().await.unwrap();
        let unmarked = json!({"metadata": {"annotations": null}});
        let before = secrets.patch("c", unmarked).await.unwrap();
        let (is_ok, _running) = run_after(&harness, harness.start_operator()).await;
        assert!(is_ok);
        let after = secrets.get("c").await.unwrap().unwrap();
        assert!(after["metadata"]["annotations"].is_object());
        assert_eq!(after["metadata"]["ownerReferences"], Value::Null);
        assert_eq!(after["data"], before["data"]);
    }
}

#[tokio::test]
async fn in_a_unit_test_string_data_becomes_data_as_in_a_cluster() {
    let secret =
        || from_value::<Secret>(json!({"metadata": {"name": "c"}, "stringData": {"a": "b"}}));
    let applied = Children::default().apply(secret().unwrap()).await.unwrap();
    let ensured = Children::default().ensure("c", || Ok(secret()?)).await.unwrap();
    let seeded = Children::from_iter(secret()).get("c").unwrap();
    for secret in [applied, ensured, seeded] {
        assert_eq!(json!([secret.data, secret.string_data]), json!([{"a": "Yg=="}, null]));
    }
}

#[test]
fn readiness_of_a_set_without_pods_a_resource_without_conditions_and_an_unbound_claim() {
    use operator_runtime::Readiness;

    let spec = json!({"replicas": 3, "updateStrategy": {"type": "OnDelete"}});
    let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "spec": spec});
    let custom = json!({
        "apiVersion": "example.com/v1", "kind": "Thing", "metadata": {"generation": 2},
        "status": {"observedGeneration": 2},
    });
    let claim = json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "status": {"phase": "Pending"},
    });
    let [set, custom, claim] = [set, custom, claim].map(|o| format!("{:?}", Readiness::of(&o)));
    let as_expected =
        [set.contains("0 of 3"), custom == "Ready", claim.contains("WaitForFirstConsumer")];
    assert_eq!(as_expected, [true; 3], "{set}; {custom}; {claim}");
}
