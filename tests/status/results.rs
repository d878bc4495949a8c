//! What a result does to a status.

use operator_tests::*;

async fn status_after(harness: &Harness, size: u32) -> Value {
    harness.set_spec("w", json!({"size": size})).await;
    harness.widgets().until("w", |widget| widget["status"]["size"] == size).await.unwrap()["status"]
        .take()
}

fn members(widget: &Widget) -> Value {
    (0..widget.spec.size).map(|n| (format!("m{n}"), n)).collect()
}

mod merged {
    use super::*;

    #[on::create(status = "made")]
    async fn make(_widget: &Widget, edit: Edit) -> &'static str {
        edit.status(json!({"cleared": null, "nested": {"edited": true}}));
        "yes"
    }

    #[on::reconcile(replace = false)]
    async fn serve(widget: &Widget) -> Value {
        let size = widget.spec.size;
        json!({
            "size": size,
            "members": members(widget),
            "list": vec![size; size as usize],
            "note": (size > 1).then_some("large"),
            "nested": {"none": null, "empty": {}},
            "observedGeneration": 77,
            "conditions": [
                {
                    "type": "Own",
                    "status": "True",
                    "lastTransitionTime": format!("202{size}-01-01T00:00:00Z"),
                },
            ],
        })
    }

    #[tokio::test]
    async fn a_merged_result_removes_nothing() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"size": 3}})).await;
        let foreign = json!({
            "foreign": 1,
            "cleared": 1,
            "nested": {"none": 1},
            "conditions": [{"type": "Other"}],
        });
        harness.widgets().patch("w/status", json!({"status": foreign})).await.unwrap();
        let _running = harness.start_operator().await;
        harness.until_recorded("w", "make/create").await;
        status_after(&harness, 3).await;
        let wanted = json!({
            "foreign": 1,
            "made": "yes",
            "size": 1,
            "members": {"m0": 0, "m1": 1, "m2": 2},
            "list": [1],
            "note": "large",
            "nested": {"none": 1, "edited": true, "empty": {}},
            "observedGeneration": 77,
            "conditions": [
                {"type": "Other"},
                {"type": "Own", "status": "True", "lastTransitionTime": "2023-01-01T00:00:00Z"},
            ],
        });
        assert_eq!(status_after(&harness, 1).await, wanted);
    }
}

mod replaced {
    use super::*;

    #[on::reconcile(replace)]
    async fn serve(widget: &Widget, edit: Edit) -> Value {
        let size = widget.spec.size;
        edit.replace_status("edited", members(widget));
        for n in (0..size).filter(|_| size >= 100) {
            edit.replace_status(format!("many{n}"), n);
        }
        json!({
            "size": size,
            "members": members(widget),
            "note": (size > 1).then_some("large"),
            "conditions": null,
        })
    }

    #[tokio::test]
    async fn a_map_shrinks_and_a_null_removes_but_other_members_stay() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"size": 3}})).await;
        let foreign = json!({"foreign": 1, "conditions": [{"type": "Other"}]});
        harness.widgets().patch("w/status", json!({"status": foreign})).await.unwrap();
        let _running = harness.start_operator().await;
        assert_eq!(status_after(&harness, 3).await["members"], json!({"m0": 0, "m1": 1, "m2": 2}));
        assert_eq!(
            status_after(&harness, 1).await,
            json!({
                "size": 1,
                "members": {"m0": 0},
                "edited": {"m0": 0},
                "foreign": 1,
                "conditions": [{"type": "Other"}],
            })
        );
        assert_eq!(status_after(&harness, 100).await["many0"], 0);
    }
}

mod variants {
    use super::*;

    #[derive(Serialize)]
    enum Phase {
        Starting { since: u32 },
        Running { port: u32 },
    }

    #[derive(Serialize)]
    struct Status {
        size: u32,
        phase: Phase,
    }

    #[on::reconcile]
    async fn serve(widget: &Widget) -> Status {
        let size = widget.spec.size;
        Status {
            size,
            phase: if size == 1 {
                Phase::Starting { since: 1 }
            } else {
                Phase::Running { port: 80 }
            },
        }
    }

    #[tokio::test]
    async fn a_new_variant_displaces_the_old_one() {
        let harness = harness!();
        harness.create("w", json!({"spec": {"size": 1}})).await;
        let _running = harness.start_operator().await;
        assert_eq!(status_after(&harness, 1).await["phase"], json!({"Starting": {"since": 1}}));
        assert_eq!(status_after(&harness, 2).await["phase"], json!({"Running": {"port": 80}}));
    }
}

mod required {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

    use super::*;

    #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
    #[kube(
        group = "required.example.com",
        version = "v1",
        kind = "Site",
        namespaced,
        status = "SiteStatus"
    )]
    struct SiteSpec {
        host: String,
    }

    #[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
    struct SiteStatus {
        url: String,
        conditions: Option<Vec<Condition>>,
    }

    #[on::reconcile(condition = "Ready")]
    async fn serve(site: &Site, journal: Journal) -> Result<Value> {
        journal.note(format!("{:?} {}", site.spec.host, site.status.is_some()));
        ensure!(!site.spec.host.is_empty(), Permanent::new("spec.host is empty"));
        Ok(json!({"url": format!("https://{}", site.spec.host), "extra": {"field": 1}}))
    }

    #[tokio::test]
    async fn a_first_failure_is_reported_and_a_pruned_field_is_named_once() {
        let harness = harness!();
        let _running = harness.run(harness.operator().crd::<Site>().install_crds()).await;
        let sites = harness.at("/apis/required.example.com/v1/namespaces/NS/sites");
        sites.create(json!(Site::new("s", SiteSpec { host: String::new() }))).await.unwrap();
        sites.until("s", |site| condition(site, "Ready")["status"] == "False").await.unwrap();
        for host in ["a", "b"] {
            sites.patch("s", json!({"spec": {"host": host}})).await.unwrap();
            sites
                .until("s", |site| site["status"]["url"] == format!("https://{host}"))
                .await
                .unwrap();
        }
        assert_eq!(harness.journal().lines(), [r#""" false"#, r#""a" false"#, r#""b" true"#]);
        assert_says!(harness.until_event("FieldsDropped").await["message"], "status.extra");
        assert_eq!(harness.log().matches("the server dropped").count(), 1);
    }
}

mod with_a_secret_inside {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[on::create]
    async fn provision(_widget: &Widget, secrets: Children<Secret>) -> Result<Value> {
        let secret = json!({"metadata": {"name": "login"}, "stringData": {"password": "hunter22"}});
        let secret = secrets.apply(serde_json::from_value(secret)?).await?;
        Ok(json!({"providerId": "db-7", "login": secret, "made": [secret, "volume"]}))
    }

    #[tokio::test]
    async fn a_result_is_stored_without_the_secret() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        let widget = harness.until_recorded("w", "provision/create").await;
        assert_eq!(widget["status"], json!({"providerId": "db-7", "made": ["volume"]}));
        assert_says!(harness.until_logged("holds a Secret").await, "WARN", "its name");
    }
}
