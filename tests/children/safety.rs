//! Nothing is destroyed, and nothing leaves the parent's namespace, unless the handler asks for it.

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{ConfigMap, Secret},
};
use operator_tests::*;
use serde_json::from_value;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const MARK: &str = "test.example.com/parent";

mod bare_names {
    use super::*;

    #[on::reconcile(labels = "ensure")]
    async fn ensure_it(widget: &Widget, secrets: Children<Secret>, journal: Journal) -> Result<()> {
        let ensured = secrets.ensure(&widget.spec.mode, || Ok(Secret::default())).await;
        journal.note("ran");
        ensured.map(drop)
    }

    #[on::reconcile(labels = "get")]
    async fn get_it(widget: &Widget, secrets: Children<Secret>, journal: Journal) -> Result<()> {
        if secrets.get(&widget.spec.mode).is_none() {
            let _ = secrets.apply(from_value(json!({"metadata": {"name": "instead"}}))?).await;
        }
        journal.note("ran");
        Ok(())
    }

    #[tokio::test]
    async fn with_a_slash_are_an_error_and_make_nothing() {
        for method in ["ensure", "get"] {
            let (away, harness) = (harness!(), harness!());
            let _running = harness.run(harness.operator().namespace(away.namespace())).await;
            let spec = json!({"mode": format!("{}/w", away.namespace())});
            harness.create("w", json!({"metadata": {"labels": {method: ""}}, "spec": spec})).await;
            harness.journal().until("ran").await;
            assert_eq!(away.at(SECRETS).list().await.unwrap().len(), 0);
            assert_eq!(harness.at(SECRETS).list().await.unwrap().len(), 0);
            let event = harness.until_event("HandlerGaveUp").await;
            assert_says!(event["message"], format!("`{method}_in`"));
        }
    }
}

mod cache {
    use super::*;

    #[on::create]
    async fn look_up(_widget: &Widget, maps: Cache<ConfigMap>, journal: Journal) {
        journal.note(format!("found {:?}", maps.get("c").and_then(|map| map.namespace())));
    }

    #[tokio::test]
    async fn looks_a_bare_name_up_in_the_objects_namespace() {
        let (away, harness) = (harness!(), harness!());
        for place in [&away, &harness] {
            place.at(MAPS).create(json!({"metadata": {"name": "c"}})).await.unwrap();
        }
        let _running = harness.run(harness.operator().namespace(away.namespace())).await;
        harness.create("w", json!({})).await;
        harness.journal().until("found").await;
        assert_eq!(harness.journal().lines(), [format!("found Some({:?})", harness.namespace())]);
    }
}

mod mirrored_job {
    use super::*;

    #[on::reconcile]
    async fn migrate(_widget: &Widget, jobs: Children<Job>, journal: Journal) -> Result<()> {
        let container = json!({"name": "main", "image": "migrate:1"});
        let pod = json!({"restartPolicy": "Never", "containers": [container]});
        let job = json!({"metadata": {"name": "c"}, "spec": {"template": {"spec": pod}}});
        jobs.recreating().apply(from_value(job)?).await?;
        journal.note("applied");
        Ok(())
    }

    #[tokio::test]
    async fn is_not_replaced_after_a_restart() {
        let harness = harness!();
        let _mirror = Webhook::mutating(&harness, &["CREATE"], |object| {
            if object["kind"] == "Job" {
                object["spec"]["template"]["spec"]["containers"][0]["image"] = json!("mirror/m:1");
            }
        })
        .await;
        let jobs = harness.at("/apis/batch/v1/namespaces/NS/jobs");
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until("applied").await;
        running.stop().await.unwrap();
        let before = jobs.get("c").await.unwrap().unwrap();
        assert_eq!(before["spec"]["template"]["spec"]["containers"][0]["image"], "mirror/m:1");

        let _running = harness.start_operator().await;
        harness.journal().until_count("applied", 2).await;
        assert_eq!((jobs.get("c").await.unwrap(), harness.complaints()), (Some(before), vec![]));
    }
}

mod copied_marks {
    use super::*;

    #[on::reconcile]
    async fn keep(
        widget: &Widget,
        maps: Children<ConfigMap>,
        secrets: Children<Secret>,
        journal: Journal,
    ) -> Result<()> {
        maps.sync([from_value(json!({"metadata": {"name": "c"}}))?]).await?;
        let listed = secrets.list().len();
        secrets.sync([]).await?;
        journal.note(format!("size {} listed {listed}", widget.spec.size));
        Ok(())
    }

    #[tokio::test]
    async fn on_another_kind_of_the_same_name_make_no_child() {
        for names_its_kind in [true, false] {
            let harness = harness!();
            let running = harness.start_operator().await;
            harness.create("w", json!({})).await;
            harness.journal().until("size 0").await;
            running.stop().await.unwrap();
            let child = harness.at(MAPS).get("c").await.unwrap().unwrap()["metadata"].take();
            let mut mark: Value =
                serde_json::from_str(child["annotations"][MARK].as_str().unwrap()).unwrap();
            if !names_its_kind {
                mark.as_object_mut().unwrap().remove("kind");
            }
            let annotations = json!({MARK: mark.to_string()});
            let copy = json!({"name": "c", "labels": child["labels"], "annotations": annotations});
            let copy = harness.at(SECRETS).create(json!({"metadata": copy})).await.unwrap();

            harness.set_spec("w", json!({"size": 1})).await;
            let _running = harness.start_operator().await;
            harness.journal().until("size 1").await;
            assert_eq!(harness.at(SECRETS).get("c").await.unwrap(), Some(copy));
            assert_eq!(harness.journal().starting_with("size 1")[0], "size 1 listed 0");
        }
    }
}
