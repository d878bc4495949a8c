//! Whatever is done to a child, and whoever made it, it ends as the handler wants it.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, Service},
};
use operator_tests::*;
use serde_json::from_value;

const MAPS: &str = "/api/v1/namespaces/NS/configmaps";
const SECRETS: &str = "/api/v1/namespaces/NS/secrets";
const SERVICES: &str = "/api/v1/namespaces/NS/services";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/NS/deployments";
const MARK: &str = "test.example.com/parent";

fn map(name: &str, data: Value) -> Value {
    json!({"kind": "ConfigMap", "metadata": {"name": name}, "data": data})
}

fn deployment(name: &str) -> Value {
    let template = json!({
        "metadata": {"labels": {"a": "b"}},
        "spec": {"containers": [{"name": "main", "image": "none"}]},
    });
    json!({
        "kind": "Deployment",
        "metadata": {"name": name},
        "spec": {"selector": {"matchLabels": {"a": "b"}}, "template": template},
    })
}

fn owner_reference(widget: &Value) -> Value {
    json!({
        "apiVersion": "test.example.com/v1",
        "kind": "Widget",
        "name": "w",
        "uid": widget["metadata"]["uid"],
        "controller": true,
    })
}

mod as_wanted {
    use super::*;

    /// The Widget's `mode` is the JSON of its children.
    #[on::reconcile(backoff = "1h")]
    async fn keep(
        widget: &Widget,
        maps: Children<ConfigMap>,
        services: Children<Service>,
        deployments: Children<Deployment>,
        journal: Journal,
    ) -> Result<()> {
        journal.note(format!(
            "listed {:?}",
            maps.list().iter().map(ResourceExt::name_any).collect::<Vec<_>>()
        ));
        for child in serde_json::from_str::<Vec<Value>>(&widget.spec.mode)? {
            match child["kind"].as_str() {
                Some("Service") => drop(services.apply(from_value(child)?).await?),
                Some("Deployment") => drop(deployments.apply(from_value(child)?).await?),
                _ => drop(maps.apply(from_value(child)?).await?),
            }
        }
        journal.note(format!("applied {}", widget.metadata.generation.unwrap()));
        Ok(())
    }

    async fn want(harness: &Harness, children: Value) -> Value {
        // Escaped, so that the text reaches the handler unchanged.
        let spec = json!({"spec": {"mode": children.to_string().replace('\u{85}', "\\u0085")}});
        let widget = match harness.widgets().get("w").await.unwrap() {
            Some(_) => harness.widgets().patch("w", spec).await.unwrap(),
            None => harness.create("w", spec).await,
        };
        harness.journal().until(&format!("applied {}", widget["metadata"]["generation"])).await;
        widget
    }

    fn service() -> Value {
        json!({
            "kind": "Service",
            "metadata": {"name": "c"},
            "spec": {"selector": {"a": "b"}, "ports": [{"name": "http", "port": 80}]},
        })
    }

    #[tokio::test]
    async fn k6_a_selector_that_grew_during_downtime_is_restored_and_the_others_cost_no_request() {
        let harness = harness!();
        let (running, services) = (harness.start_operator().await, harness.at(SERVICES));
        want(&harness, json!([service(), deployment("right"), map("right", json!({"a": "b"}))]))
            .await;
        running.stop().await.unwrap();
        services.patch("c", json!({"spec": {"selector": {"extra": "key"}}})).await.unwrap();
        let before = harness.requests().await.len();
        let _running = harness.start_operator().await;
        services.until("c", |live| live["spec"]["selector"] == json!({"a": "b"})).await.unwrap();
        harness.journal().until_count("applied", 2).await;
        assert!(!harness.requests().await[before..].iter().any(|request| request.name == "right"));
    }

    #[tokio::test]
    async fn k7_a_finalizer_that_was_removed_is_restored() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        want(&harness, json!([{"metadata": {"name": "c", "finalizers": ["example.com/hold"]}}]))
            .await;
        maps.patch("c", json!({"metadata": {"finalizers": null}})).await.unwrap();
        maps.until("c", |live| finalizers(live) == ["example.com/hold"]).await.unwrap();
    }

    #[tokio::test]
    async fn k8_a_named_port_whose_number_was_edited_is_restored() {
        let harness = harness!();
        let (_running, services) = (harness.start_operator().await, harness.at(SERVICES));
        want(&harness, json!([service()])).await;
        let ports = services.get("c").await.unwrap().unwrap()["spec"]["ports"].take();
        services
            .patch("c", json!({"spec": {"ports": [{"name": "http", "port": 81}]}}))
            .await
            .unwrap();
        services.until("c", |live| live["spec"]["ports"] == ports).await.unwrap();
    }

    #[tokio::test]
    async fn k9_a_key_that_is_dropped_goes_from_a_child_that_came_from_a_plain_create() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        let widget = want(
            &harness,
            json!([{"metadata": {"generateName": "c-"}, "data": {"a": "1", "b": "2"}}]),
        )
        .await;
        let generated =
            maps.list().await.unwrap()[0]["metadata"]["name"].as_str().unwrap().to_owned();
        let metadata = json!({"name": "theirs", "ownerReferences": [owner_reference(&widget)]});
        maps.create(json!({"metadata": metadata, "data": {"a": "1", "b": "2"}})).await.unwrap();
        for data in [json!({"a": "1", "b": "2"}), json!({"a": "1"})] {
            want(&harness, json!([map(&generated, data.clone()), map("theirs", data)])).await;
        }
        for name in [&*generated, "theirs"] {
            assert_eq!(maps.get(name).await.unwrap().unwrap()["data"], json!({"a": "1"}), "{name}");
        }
    }

    #[tokio::test]
    async fn k10_defaults_that_no_longer_fit_make_way() {
        let harness = harness!();
        let (_running, mut wanted) = (harness.start_operator().await, deployment("c"));
        want(&harness, json!([wanted])).await;
        wanted["spec"]["strategy"] = json!({"type": "Recreate"});
        want(&harness, json!([wanted])).await;
        assert_eq!(
            harness.at(DEPLOYMENTS).get("c").await.unwrap().unwrap()["spec"]["strategy"],
            json!({"type": "Recreate"})
        );
    }

    #[tokio::test]
    async fn k11_an_invalid_child_is_reported_once_by_its_field_and_the_existing_one_stays() {
        let harness = harness!();
        let (_running, mut wanted) = (harness.start_operator().await, deployment("c"));
        want(&harness, json!([wanted])).await;
        let before = harness.at(DEPLOYMENTS).get("c").await.unwrap();
        wanted["spec"]["template"]["spec"]["containers"][0]["env"] =
            json!([{"name": "A", "value": "1"}, {"name": "A", "value": "2"}]);
        harness.set_spec("w", json!({"mode": json!([wanted]).to_string()})).await;
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "Deployment",
            ".env",
            "duplicate"
        );
        assert_eq!(
            (harness.at(DEPLOYMENTS).get("c").await.unwrap(), harness.complaints().len()),
            (before, 1)
        );
    }

    #[tokio::test]
    async fn an_invalid_child_is_not_half_applied_by_a_repair() {
        let harness = harness!();
        let (_running, mut wanted) = (harness.start_operator().await, deployment("c"));
        want(&harness, json!([wanted])).await;
        let before = harness.at(DEPLOYMENTS).get("c").await.unwrap();
        wanted["spec"]["template"]["metadata"]["labels"] = json!({"not": "selected"});
        harness.set_spec("w", json!({"mode": json!([wanted]).to_string()})).await;
        assert_says!(
            harness.until_event("HandlerGaveUp").await["message"],
            "spec.template.metadata.labels"
        );
        assert_eq!(harness.at(DEPLOYMENTS).get("c").await.unwrap(), before);
    }

    #[tokio::test]
    async fn k12_any_text_arrives_unchanged() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        let data = json!({
            "next-line": "a\u{85}b",
            "others": "\u{0}\u{7f}\u{9f}\u{2028} \u{feff}\u{fffe}\u{1f600}\t\r\n",
        });
        want(&harness, json!([map("c", data.clone())])).await;
        assert_eq!(harness.at(MAPS).get("c").await.unwrap().unwrap()["data"], data);
    }

    #[tokio::test]
    async fn k16_an_object_with_forged_marks_in_another_namespace_is_not_listed() {
        let (away, harness) = (harness!(), harness!());
        let operator = || harness.operator().namespace(away.namespace());
        let running = harness.run(operator()).await;
        want(&harness, json!([map("c", json!({}))])).await;
        running.stop().await.unwrap();
        let real = harness.at(MAPS).get("c").await.unwrap().unwrap()["metadata"].take();
        let mut mark: Value =
            serde_json::from_str(real["annotations"][MARK].as_str().unwrap()).unwrap();
        mark["child"] = json!(format!("{}/forged", away.namespace()));
        let metadata = json!({
            "name": "forged",
            "labels": real["labels"],
            "annotations": {MARK: mark.to_string()},
        });
        away.at(MAPS).create(json!({"metadata": metadata})).await.unwrap();
        let _running = harness.run(operator()).await;
        harness.journal().until_count("applied", 2).await;
        assert_eq!(harness.journal().starting_with("listed").pop().unwrap(), r#"listed ["c"]"#);
    }

    #[tokio::test]
    async fn k18_a_contested_field_is_warned_of_once_and_restored_more_slowly() {
        let harness = harness!();
        let (_running, maps) = (harness.start_operator().await, harness.at(MAPS));
        want(&harness, json!([map("c", json!({"key": "ours"}))])).await;
        until("the operator to back off", async || {
            maps.patch("c?fieldManager=rival", json!({"data": {"key": "theirs"}})).await.unwrap();
            harness
                .log()
                .lines()
                .any(|line| line.contains("rival keeps changing") && !line.contains("WARN"))
                .then_some(())
        })
        .await
        .unwrap();
        assert_says!(harness.until_event("FieldContested").await["message"], "rival", "data.key");
        maps.until("c", |live| live["data"]["key"] == "ours").await.unwrap();
        assert_eq!(harness.complaints().iter().filter(|line| line.contains("rival")).count(), 1);
    }

    #[tokio::test]
    async fn k5_unmarked_workers_are_warned_of_when_kopf_is_adopted() {
        let harness = harness!();
        let widget = harness.create("w", json!({"spec": {"mode": "[]"}})).await;
        for name in ["one", "two"] {
            harness
                .at(MAPS)
                .create(json!({
                    "metadata": {"name": name, "ownerReferences": [owner_reference(&widget)]},
                }))
                .await
                .unwrap();
        }
        let _running = harness.run(harness.operator().adopt_kopf(Default::default())).await;
        assert_says!(harness.until_logged("--adopt-children").await, "WARN", "configmaps");
    }
}

mod password {
    use super::*;

    #[on::reconcile(backoff = "1h")]
    async fn protect(widget: &Widget, secrets: Children<Secret>, journal: Journal) -> Result<()> {
        if secrets.list().is_empty() {
            journal.note("made");
            let data = json!({"password": journal.count("made").to_string()});
            secrets
                .apply(from_value(
                    json!({"metadata": {"name": widget.name_any()}, "stringData": data}),
                )?)
                .await?;
        }
        journal.note("protected");
        Ok(())
    }

    #[tokio::test]
    async fn k1_is_taken_back_after_a_restore() {
        let harness = harness!();
        let (running, secrets) = (harness.start_operator().await, harness.at(SECRETS));
        harness.create("w", json!({})).await;
        harness.journal().until("protected").await;
        running.stop().await.unwrap();
        for objects in [&secrets, &harness.widgets()] {
            let backup = exported(objects.get("w").await.unwrap().unwrap());
            objects.delete("w").await.unwrap();
            objects.create(backup).await.unwrap();
        }
        let _running = harness.start_operator().await;
        harness.journal().until_count("protected", 2).await;
        let (secret, widget) = (
            secrets.get("w").await.unwrap().unwrap(),
            harness.widgets().get("w").await.unwrap().unwrap(),
        );
        assert_eq!(secret["metadata"]["ownerReferences"][0]["uid"], widget["metadata"]["uid"]);
        assert_eq!((harness.journal().count("made"), harness.complaints()), (1, vec![]));
    }

    #[tokio::test]
    async fn k4_stays_when_its_secret_loses_the_label() {
        let harness = harness!();
        let (_running, secrets) = (harness.start_operator().await, harness.at(SECRETS));
        harness.create("w", json!({})).await;
        harness.journal().until("protected").await;
        let before = secrets.patch("w", json!({"metadata": {"labels": null}})).await.unwrap();
        let after =
            secrets.until("w", |live| live["metadata"]["labels"].is_object()).await.unwrap();
        harness.journal().until_count("protected", 2).await;
        assert_eq!((&after["data"], harness.journal().count("made")), (&before["data"], 1));
    }
}

mod lost_record {
    use super::*;

    #[on::reconcile]
    async fn protect(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        if maps.list().is_empty() {
            let metadata = json!({"name": "c", "namespace": widget.spec.mode});
            maps.apply(from_value(
                json!({"metadata": metadata, "data": {"password": fastrand::u64(..).to_string()}}),
            )?)
            .await?;
        }
        journal.note("protected");
        Ok(())
    }

    #[tokio::test]
    async fn costs_no_password_in_another_namespace() {
        let (away, harness) = (harness!(), harness!());
        let operator = || harness.operator().namespace(away.namespace());
        let running = harness.run(operator()).await;
        harness.create("w", json!({"spec": {"mode": away.namespace()}})).await;
        harness.journal().until("protected").await;
        running.stop().await.unwrap();
        let before = away.at(MAPS).get("c").await.unwrap();
        harness
            .widgets()
            .patch("w", json!({"metadata": {"annotations": null, "finalizers": null}}))
            .await
            .unwrap();
        let _running = harness.run(operator()).await;
        harness.journal().until_count("protected", 2).await;
        assert_eq!(away.at(MAPS).get("c").await.unwrap(), before);
    }
}

mod foreground {
    use super::*;

    /// The garbage collector takes half a minute to find a CRD, so the parent is a ConfigMap.
    #[on::reconcile(labels = "parent")]
    async fn keep(parent: &ConfigMap, secrets: Children<Secret>) -> Result<()> {
        let data = parent.data.clone().unwrap_or_default();
        let metadata = json!({
            "name": parent.name_any(),
            "namespace": data.get("namespace"),
            "finalizers": ["example.com/hold"],
        });
        secrets.apply(from_value(json!({"metadata": metadata}))?).await.map(drop)
    }

    #[tokio::test]
    async fn k3_deletion_waits_for_every_child() {
        let plane = Arc::new(ControlPlane::builder().garbage_collection().start().await.unwrap());
        let (away, harness) = (harness!(plane.clone()), harness!(plane.clone()));
        let (_running, parents) = (harness.run(harness.cluster_operator()).await, harness.at(MAPS));
        for (name, home) in [("near", &harness), ("far", &away)] {
            let secrets = home.at(SECRETS);
            parents
                .create(json!({
                    "metadata": {"name": name, "labels": {"parent": ""}},
                    "data": {"namespace": home.namespace()},
                }))
                .await
                .unwrap();
            secrets.until(name, |_| true).await.unwrap();
            parents.create(json!({"metadata": {"name": "childless"}})).await.unwrap();
            harness.kubectl(&["delete", "configmap", name, "--cascade=foreground", "--wait=false"]);
            secrets
                .until(name, |child| child["metadata"]["deletionTimestamp"].is_string())
                .await
                .unwrap();
            // When the collector has finished with a later parent, it has had its chance with this
            // one.
            harness.kubectl(&[
                "delete",
                "configmap",
                "childless",
                "--cascade=foreground",
                "--wait=false",
            ]);
            parents.until_gone("childless").await.unwrap();
            assert!(parents.get(name).await.unwrap().is_some(), "{name} went before its child");
            secrets.patch(name, json!({"metadata": {"finalizers": null}})).await.unwrap();
            parents.until_gone(name).await.unwrap();
        }
    }
}

mod copied_annotations {
    use super::*;

    #[on::update]
    async fn audit(_widget: &Widget) {}

    #[on::reconcile]
    async fn keep(
        widget: &Widget,
        deployments: Children<Deployment>,
        journal: Journal,
    ) -> Result<()> {
        let mut wanted = deployment("c");
        wanted["spec"]["template"]["metadata"]["annotations"] = json!(widget.annotations());
        deployments.apply(from_value(wanted)?).await?;
        journal.note(widget.spec.size);
        Ok(())
    }

    #[tokio::test]
    async fn k13_bring_no_bookkeeping_to_a_pod_template() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"metadata": {"annotations": {"note": "a user's"}}})).await;
        for size in 1..4 {
            harness.until_recorded("w", "audit/update").await;
            harness.set_spec("w", json!({"size": size})).await;
            harness.journal().until(&size.to_string()).await;
        }
        let live = harness.at(DEPLOYMENTS).get("c").await.unwrap().unwrap();
        assert_eq!(
            live["spec"]["template"]["metadata"]["annotations"],
            json!({"note": "a user's"})
        );
        assert_eq!(live["metadata"]["generation"], 1);
    }
}

mod own_deletion {
    use super::*;

    #[on::reconcile]
    async fn probe(_widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        journal.note("probed");
        maps.delete(&maps.apply(from_value(map("c", json!({})))?).await?).await?;
        bail!(Permanent::new("it cannot work"))
    }

    #[tokio::test]
    async fn k14_wakes_nothing() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.advance(Duration::from_mins(1)).await.unwrap();
        assert_eq!(harness.journal().count("probed"), 1);
    }
}

mod two_handlers {
    use super::*;

    #[on::reconcile]
    async fn keep(_widget: &Widget, maps: Children<ConfigMap>) -> Result<()> {
        maps.apply(from_value(map("c", json!({"a": "b"})))?).await.map(drop)
    }

    #[on::timer(interval = "50ms")]
    async fn tick(widget: &Widget, maps: Children<ConfigMap>, journal: Journal) -> Result<()> {
        keep(widget, maps).await.inspect(|()| journal.note("tick"))
    }

    #[tokio::test]
    async fn k15_that_agree_on_a_child_stop_writing_it() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.journal().until_count("tick", 3).await;
        let writes = harness.writes().await;
        harness.journal().until_count("tick", harness.journal().count("tick") + 10).await;
        assert_eq!(harness.writes().await, writes);
    }
}

mod unserved_version {
    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
    #[kube(
        group = "test.example.com",
        version = "v1",
        kind = "Sprocket",
        namespaced,
        schema = "disabled"
    )]
    struct SprocketSpec {}

    #[on::reconcile(watches(Sprocket))]
    async fn mirror(
        widget: &Widget,
        sprockets: Cache<Sprocket>,
        maps: Children<ConfigMap>,
        journal: Journal,
    ) -> Result<()> {
        maps.sync(
            sprockets
                .list()
                .iter()
                .map(|sprocket| from_value(map(&sprocket.name_any(), json!({}))).unwrap()),
        )
        .await?;
        journal.note(format!("size {} saw {}", widget.spec.size, sprockets.list().len()));
        Ok(())
    }

    #[tokio::test]
    async fn k17_makes_its_readers_wait_until_it_is_back() {
        let harness = harness!();
        let with_v1 = |served: bool| {
            let mut crd = crd("Sprocket", json!({}), json!({}));
            let (mut v1, mut v2) =
                (crd["spec"]["versions"][0].clone(), crd["spec"]["versions"][0].clone());
            (v1["served"], v2["name"], v2["storage"]) = (json!(served), json!("v2"), json!(false));
            crd["spec"]["versions"] = json!([v1, v2]);
            crd
        };
        harness.install(with_v1(true)).await;
        let sprocket = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Sprocket",
            "metadata": {"name": "c"},
            "spec": {},
        });
        harness
            .at("/apis/test.example.com/v1/namespaces/NS/sprockets")
            .create(sprocket)
            .await
            .unwrap();
        harness.create("w", json!({})).await;
        let _running = harness.start_operator().await;
        let before = harness.at(MAPS).until("c", |_| true).await.unwrap();

        harness
            .at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            .apply(with_v1(false))
            .await
            .unwrap();
        harness.until_health("/readyz", 503, "waiting for its CRD").await;
        harness.set_spec("w", json!({"size": 1})).await;
        harness.install(with_v1(true)).await;
        harness.journal().until("size 1 saw 1").await;
        assert_eq!(
            (harness.journal().count("size 1 saw 0"), harness.at(MAPS).get("c").await.unwrap()),
            (0, Some(before))
        );
    }
}
