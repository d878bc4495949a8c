//! Objects and handlers at the bounds of docs/guarantees.md.

use operator_tests::*;

#[test]
fn each_guarantee_names_tests_that_exist() {
    let rows = include_str!("../../docs/guarantees.md")
        .lines()
        .filter(|row| row.starts_with("| [") && row.contains("../"));
    let mut count = 0;
    for row in rows {
        for named in row.split('[').skip(2) {
            let (test, rest) = named.split_once("](").unwrap();
            let file =
                format!("{}/{}", env!("CARGO_MANIFEST_DIR"), rest.split_once(')').unwrap().0);
            assert!(
                std::fs::read_to_string(&file).unwrap().contains(&format!("fn {test}")),
                "{test} in {file}"
            );
        }
        count += 1;
    }
    assert_eq!(count, 11);
}

mod contents {
    use super::*;

    #[on::create]
    #[on::update]
    async fn copy(_widget: &Widget, diff: Diff, journal: Journal, context: Spec) -> Value {
        journal.note(format!("{:?}", diff.iter().map(|change| change.path()).collect::<Vec<_>>()));
        json!({"ratio": context.0["ratio"]})
    }

    #[on::delete]
    async fn clean_up(_widget: &Widget, journal: Journal) {
        journal.note("delete");
    }

    struct Spec(Value);

    impl operator_runtime::extract::Extract for Spec {
        fn extract(context: &operator_runtime::extract::Context) -> Result<Self> {
            Ok(Self(context.object().unwrap()["spec"].clone()))
        }
    }

    fn kubectl_patch(harness: &Harness, patch: &str) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, patch).unwrap();
        harness.kubectl(&[
            "patch",
            "widgets.test.example.com",
            "w",
            "--type=merge",
            "--patch-file",
            file.path().to_str().unwrap(),
        ]);
    }

    #[tokio::test]
    async fn a_spec_that_nests_as_deeply_as_can_be_decoded_gets_a_record_that_can_be_read() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        kubectl_patch(
            &harness,
            &format!(r#"{{"spec": {{"deep": {}1{}}}}}"#, "[".repeat(124), "]".repeat(124)),
        );
        for later in ["first", "second"] {
            let running = harness.run(harness.operator().concurrency(1)).await;
            harness.journal().until(r#"["spec.deep"]"#).await;
            harness.create(later, json!({})).await;
            harness.until_recorded(later, "copy/create").await;
            running.stop().await.unwrap();
        }
        assert_eq!(harness.writes().await.iter().filter(|write| write.ends_with(" w")).count(), 2);
        let _running = harness.start_operator().await;
        harness.kubectl(&["delete", "widgets.test.example.com", "w", "--wait=false"]);
        harness.journal().until("delete").await;
        assert_eq!(
            (harness.journal().count(r#"["spec.deep"]"#), harness.complaints()),
            (1, vec![])
        );
    }

    #[tokio::test]
    async fn a_fraction_is_copied_exactly() {
        let harness = harness!();
        harness.create("w", json!({})).await;
        kubectl_patch(&harness, r#"{"spec": {"ratio": 0.15838287025480557}}"#);
        let _running = harness.start_operator().await;
        harness.until_recorded("w", "copy/create").await;
        let stored = harness.kubectl(&[
            "get",
            "widgets.test.example.com",
            "w",
            "--output=jsonpath={.status.ratio}",
        ]);
        assert_eq!(stored, "0.15838287025480557");
    }

    /// Fills the annotations to within five bytes of their limit.
    async fn fill(harness: &Harness, widget: &Value) {
        let annotations = widget["metadata"]["annotations"].as_object().into_iter().flatten();
        let used: usize =
            annotations.map(|(key, text)| key.len() + text.as_str().unwrap().len()).sum();
        let filler = "x".repeat((256 << 10) - used - "f".len() - 5);
        harness
            .widgets()
            .patch("w", json!({"metadata": {"annotations": {"f": filler}}}))
            .await
            .unwrap();
    }

    #[tokio::test]
    async fn one_with_no_room_for_its_record_is_held_with_a_warning_and_can_be_deleted() {
        let harness = harness!();
        let running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_recorded("w", "copy/create").await;
        running.stop().await.unwrap();
        // With no previous state to give up, the record cannot shrink.
        let text = format!(
            r#"{{"v":1,"uid":{},"seq":1,"handlers":{{}}}}"#,
            harness.widgets().get("w").await.unwrap().unwrap()["metadata"]["uid"]
        );
        fill(
            &harness,
            &harness
                .widgets()
                .patch("w", json!({"metadata": {"annotations": {RECORD: text}}}))
                .await
                .unwrap(),
        )
        .await;
        let _running = harness.start_operator().await;
        assert_says!(harness.until_event("RecordNotWritten").await["message"], "262144");
        harness.widgets().delete("w").await.unwrap();
        harness.widgets().until_gone("w").await.unwrap();
        assert_eq!(harness.journal().count("delete"), 1);
    }
}

mod hanging {
    use super::*;

    #[on::create]
    async fn hang(_widget: &Widget, journal: Journal) {
        journal.note("hanging");
        std::future::pending().await
    }

    #[on::delete]
    async fn clean_up(_widget: &Widget) {}

    #[tokio::test]
    async fn a_handler_is_named_in_a_warning_and_shows_in_the_metrics() {
        let harness = harness!();
        let _running = harness.run(harness.operator().concurrency(1)).await;
        harness.create("w", json!({})).await;
        harness.journal().until("hanging").await;
        harness.widgets().delete("w").await.unwrap();
        let series = |name| format!("operator_{name}{{resource=\"widgets.test.example.com\"}} ");
        harness.until_health("/metrics", 200, &(series("stuck_deletions") + "1")).await;
        assert_says!(
            harness.until_logged("is still running after 30s").await,
            "name=\"w\"",
            "hang/create"
        );
        let metrics = harness.until_health("/metrics", 200, "").await;
        let oldest =
            metrics.lines().find_map(|line| line.strip_prefix(&series("running_oldest_seconds")));
        assert!(oldest.unwrap().parse::<f64>().unwrap() >= 29.0);
    }
}

mod bytes {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;

    #[on::event]
    async fn see(map: &ConfigMap, journal: Journal) {
        journal.note(format!("{} {}", map.name_any(), map.labels().get("n").map_or("", |n| n)));
        journal.until_set("go").await;
    }

    fn map(name: &str, size: usize) -> Value {
        json!({"metadata": {"name": name}, "data": {"a": "x".repeat(size)}})
    }

    #[tokio::test]
    async fn the_events_that_wait_for_one_object_are_bounded() {
        let harness = harness!();
        let (_running, maps) =
            (harness.start_operator().await, harness.at("/api/v1/namespaces/NS/configmaps"));
        maps.create(map("hot", 500_000)).await.unwrap();
        harness.journal().until("hot").await;
        for n in 1..=20 {
            maps.patch("hot", json!({"metadata": {"labels": {"n": n.to_string()}}})).await.unwrap();
        }
        maps.create(map("later", 1)).await.unwrap();
        harness.journal().until("later").await;
        harness.journal().set("go");
        harness.journal().until("hot 20").await;
        assert_eq!(harness.journal().count("hot"), 10);
        harness.until_logged("11 events were dropped").await;
    }

    #[tokio::test]
    async fn a_page_of_large_objects_after_small_ones_is_asked_for_again() {
        let harness = harness!();
        let maps = harness.at("/api/v1/namespaces/NS/configmaps");
        for n in 0..20 {
            maps.create(map(&format!("a{n}"), 1)).await.unwrap();
            maps.create(map(&format!("b{n}"), 700_000)).await.unwrap();
        }
        harness.journal().set("go");
        let _running = harness.start_operator().await;
        harness.journal().until_count("b", 20).await;
        let requests = harness.requests().await.into_iter();
        let lists =
            requests.filter(|request| request.verb == "list" && request.resource == "configmaps");
        let limits: Vec<_> =
            lists.map(|list| list.uri.split(['=', '&']).nth(1).unwrap().to_owned()).collect();
        assert_eq!(limits[..5], ["20", "500", "62", "7", "2"]);
        maps.delete_all().await.unwrap();
    }
}
