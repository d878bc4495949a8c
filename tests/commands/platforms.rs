//! What differs from one real cluster to the next.

use operator_tests::*;

use crate::{fixture, fixture_in, outcome, webhooks::local_run::VALIDATING};

pub async fn allow_what_rbac_prints(harness: &Harness, modules: &str) {
    harness.user().allow(None, json!([])).await.unwrap();
    let printed = fixture_in(harness, modules).arg("rbac").output().unwrap();
    for role in documents(&printed.stdout).into_iter().filter(|object| object["rules"].is_array()) {
        harness
            .user()
            .allow(role["metadata"]["namespace"].as_str(), role["rules"].clone())
            .await
            .unwrap();
    }
}

#[tokio::test]
async fn roles_and_bindings_can_be_children_under_the_generated_permissions() {
    let plane = ControlPlane::builder()
        .flag("--enable-admission-plugins=OwnerReferencesPermissionEnforcement");
    let plane = Arc::new(plane.start().await.unwrap());
    let harness = harness!(plane.clone());
    for command in ["rbac", "doctor"] {
        assert_says!(
            outcome(fixture_in(&harness, "granting").arg(command)).1,
            "warning",
            "Role, bind, names",
            "Role, escalate, names"
        );
        assert!(
            !outcome(fixture_in(&harness, "granting,binding").arg(command)).1.contains("warning")
        );
    }
    allow_what_rbac_prints(&harness, "granting,binding").await;
    let program = Program::start(&mut fixture_in(&harness, "granting,binding")).await;
    harness.create("reader", json!({})).await;
    harness.widgets().until("reader", |widget| widget["status"]["granted"] == true).await.unwrap();
    assert_eq!(program.complaints(), [""; 0]);
    harness.create("other", json!({})).await;
    program.until_logged("not currently held").await;
}

mod subresources {
    use super::*;

    #[on::validate("", "v1", "pods", subresource = "exec", operations = ["CONNECT"])]
    async fn no_shell(options: &DynamicObject, review: Review) -> Result<()> {
        assert_eq!(
            (&*options.name_any(), options.namespace().as_deref()),
            (review.name(), review.namespace())
        );
        bail!(Permanent::new(format!(
            "not in {}, {:?} {:?}",
            review.name(),
            review.user_uid(),
            review.user_extra()
        )))
    }

    #[on::validate("apps", "v1", "deployments", subresource = "scale", labels = "fixed")]
    async fn no_scaling(_scale: &DynamicObject) -> Result<()> {
        bail!(Permanent::new("its size is fixed"))
    }

    #[tokio::test]
    async fn a_webhook_knows_the_parent_and_goes_by_its_labels() {
        let harness = harness!();
        let _running = harness
            .run(harness.operator().webhook_url(format!("https://{}", free_address())))
            .await;
        let exec = http::Request::post(format!(
            "/api/v1/namespaces/{}/pods/db-0/exec?command=sh&stdout=true",
            harness.namespace()
        ));
        let exec =
            exec.header("impersonate-user", "eve").header("impersonate-group", "system:masters");
        let exec = exec
            .header("impersonate-uid", "7")
            .header("impersonate-extra-team", "data")
            .body(Vec::new())
            .unwrap();
        let client = harness.plane().client().unwrap();
        let denial = async || {
            client
                .request_text(exec.clone())
                .await
                .err()
                .map(|it| it.to_string())
                .filter(|it| it.contains("denied"))
        };
        assert_says!(
            until("a denial", denial).await.unwrap(),
            r#"not in db-0, Some("7") {"team": ["data"]}"#
        );

        let deployments = harness.at("/apis/apps/v1/namespaces/NS/deployments");
        for name in ["fixed", "free"] {
            let labels = json!({name: "yes"});
            let template = json!({
                "metadata": {"labels": labels},
                "spec": {"containers": [{"name": "c", "image": "i"}]},
            });
            let spec = json!({"selector": {"matchLabels": labels}, "template": template});
            deployments
                .create(json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))
                .await
                .unwrap();
        }
        let scale = json!({"spec": {"replicas": 2}});
        deployments.patch("free/scale", scale.clone()).await.unwrap();
        assert_says!(
            deployments.patch("fixed/scale", scale).await.unwrap_err(),
            "its size is fixed"
        );
    }
}

async fn configuration_name(harness: &Harness, url: &str) -> String {
    let find = async || {
        harness
            .at(VALIDATING)
            .list()
            .await
            .unwrap()
            .into_iter()
            .find(|it| it.to_string().contains(url))
    };
    until("the configuration", find).await.unwrap()["metadata"]["name"].as_str().unwrap().into()
}

#[tokio::test]
async fn a_platforms_exclusion_stays_while_the_rest_is_repaired() {
    let harness = harness!();
    let url = format!("https://{}", free_address());
    let mut program =
        Program::start(fixture_in(&harness, "gate").args(["--webhook-url", &url])).await;
    let (name, configurations) = (configuration_name(&harness, &url).await, harness.at(VALIDATING));
    let mut webhooks = configurations.get(&name).await.unwrap().unwrap()["webhooks"].take();
    let exclusion = json!({"key": "control-plane", "operator": "NotIn", "values": ["true"]});
    webhooks[0]["namespaceSelector"]["matchExpressions"].as_array_mut().unwrap().push(exclusion);
    let wanted = webhooks.clone();
    webhooks[0]["failurePolicy"] = "Ignore".into();
    configurations.patch(&name, json!({"webhooks": webhooks})).await.unwrap();
    let repaired = configurations
        .until(&name, |it| it["webhooks"][0]["failurePolicy"] == "Fail")
        .await
        .unwrap();
    assert_eq!(repaired["webhooks"], wanted);
    assert_eq!(program.complaints(), [""; 0]);
    program.stop().await;
}

#[tokio::test]
async fn overlapping_releases_share_one_list_and_a_wrong_url_gives_a_warning() {
    let harness = harness!();
    let url = format!("https://{}", free_address());
    let mut old = Program::start(fixture_in(&harness, "gate").args(["--webhook-url", &url])).await;
    let (name, configurations) = (configuration_name(&harness, &url).await, harness.at(VALIDATING));
    let (history, count) = (History::of(&harness, VALIDATING).await, |it: &Value| {
        it["webhooks"].as_array().unwrap().len()
    });
    // It has the same URL, and so the same configuration, but listens elsewhere.
    let flags = ["--webhook-url", &url, "--webhook-addr", &free_address().to_string()];
    let mut new = Program::start(fixture_in(&harness, "later_gate").args(flags)).await;
    new.until_logged("does not lead to this operator").await;
    let releases =
        |it: &Value| it["metadata"]["annotations"]["test.example.com/releases"].to_string();
    configurations
        .until(&name, |it| !releases(it).contains(":0}") && !releases(it).contains(":1}"))
        .await
        .unwrap();
    old.kill();
    let last = configurations.until(&name, |it| count(it) == 1).await.unwrap();
    let mut counts: Vec<_> = history.up_to(&last).await.iter().map(count).collect();
    counts.dedup();
    assert_eq!(counts, [2, 3, 1]);
    new.stop().await;
}

#[tokio::test]
async fn a_port_alone_is_served_on_ipv4_and_ipv6() {
    let harness = harness!();
    let port = free_address().port();
    let program =
        Program::spawn(fixture_in(&harness, "plain").args(["--health-addr", &format!(":{port}")]));
    program.until_logged("serving /healthz").await;
    let has_ipv6 = std::net::TcpListener::bind("[::1]:0").is_ok();
    let is_served = |host: &str| std::net::TcpStream::connect(format!("{host}:{port}")).is_ok();
    assert_eq!((is_served("127.0.0.1"), is_served("[::1]")), (true, has_ipv6));
}

mod unversioned {
    use super::*;

    #[on::create]
    async fn create(_widget: &Widget) {}

    #[on::delete(optional)]
    async fn delete(widget: &Widget, journal: Journal) {
        journal.note(widget.name_any());
    }

    #[tokio::test]
    async fn a_list_with_no_resource_version_is_polled() {
        let harness = harness!();
        let without_version = Fault::rewrite(|list| {
            let mut list: Value = serde_json::from_slice(list).unwrap();
            list["metadata"] = json!({});
            list.to_string().into()
        });
        let fault = harness
            .inject_checked(without_version.on(|request| request.uri.contains("/widgets?limit")));
        harness.create("w", json!({})).await;
        let _running = harness.run(harness.operator()).await;
        harness.until_recorded("w", "create/create").await;
        harness.widgets().delete("w").await.unwrap();
        harness.journal().until("w").await;
        assert!(fault.hits() > 1);
        assert_eq!(harness.complaints(), [""; 0]);
    }
}

#[tokio::test]
async fn a_name_that_begins_with_a_digit_gives_valid_manifests() {
    let (harness, file) = (harness!(), tempfile::NamedTempFile::new().unwrap());
    let mut command = fixture("gate");
    command.env_remove("OPERATOR_HEALTH_ADDR").env("NAME", "3scale.example.com").args([
        "manifests",
        "--image",
        "i",
        "--own-namespace",
        harness.namespace(),
    ]);
    std::fs::write(&file, command.output().unwrap().stdout).unwrap();
    assert_says!(
        harness.kubectl(&["create", "--dry-run=server", "-f", file.path().to_str().unwrap()]),
        "service/op-3scale-example-com"
    );
}

#[test]
fn version_is_printed() {
    let (code, said) = outcome(fixture("plain").arg("--version"));
    assert!(
        code == 0 && said.contains(concat!(env!("CARGO_PKG_VERSION"), " (operator-runtime ")),
        "{said}"
    );
}

#[tokio::test]
async fn a_misspelt_field_of_anothers_crd_is_warned_of_and_a_short_name_is_understood() {
    let harness = harness!();
    let spec = json!({
        "x-kubernetes-preserve-unknown-fields": null,
        "properties": {"size": {"type": "integer"}},
    });
    let version = json!({"schema": {"openAPIV3Schema": {"properties": {"spec": spec}}}});
    harness.install(crd("Gauge", json!({"names": {"shortNames": ["gg"]}}), version)).await;
    let doctor = async || {
        Some(outcome(fixture_in(&harness, "misspelt").arg("doctor")))
            .filter(|(_, said)| said.contains("spec.sise"))
    };
    let (code, said) = until("the schema to be published", doctor).await.unwrap();
    assert_eq!((code, said.lines().count()), (0, 4), "{said}");
    assert_says!(said, "the nearest is `size`", "checks passed");
    Program::spawn(&mut fixture_in(&harness, "misspelt"))
        .until_logged("the nearest is `size`")
        .await;
    assert_says!(outcome(fixture_in(&harness, "misspelt").args(["inspect", "gg"])).1, "Objects: 0");
}

#[tokio::test]
async fn a_webhook_that_the_scale_of_anothers_crd_would_pass_is_warned_of() {
    let harness = harness!();
    let scale = json!({"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.n"});
    harness.install(crd("Knob", json!({}), json!({"subresources": {"scale": scale}}))).await;
    let warning = async || {
        let said = outcome(fixture_in(&harness, "knobs").arg("doctor")).1;
        said.lines().find(|line| line.contains("`limit`")).map(str::to_owned)
    };
    let said = until("the schema to be published", warning).await.unwrap();
    assert_says!(said, r#""knobs", subresource = "scale""#);
}

mod lists_and_constants {
    use super::*;

    const GROUP: &str = "test.example.com";

    #[on::update(GROUP, "v1", "widgets", field = ["spec.size", "spec.mode"])]
    async fn either(_widget: &DynamicObject, diff: Diff, journal: Journal) {
        journal.note(format!(
            "either {:?}",
            diff.iter().map(|change| change.path()).collect::<Vec<_>>()
        ));
    }

    #[on::field(
        group = GROUP,
        version = "v1",
        plural = "widgets",
        field = "spec.password",
        old = [absent, "a"],
        new = ["a", "b"]
    )]
    async fn any(widget: &DynamicObject, journal: Journal) {
        journal.note(format!("any {}", widget.data["spec"]["password"]));
    }

    #[tokio::test]
    async fn a_list_means_any_of_them() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({})).await;
        harness.until_recorded("w", "either/update/spec.size, spec.mode").await;
        for (spec, lines) in [
            (json!({"password": "a"}), 1),
            (json!({"size": 1, "mode": "m"}), 2),
            (json!({"password": "b"}), 3),
            (json!({"password": "a", "mode": "n"}), 4),
        ] {
            harness.set_spec("w", spec).await;
            harness.journal().until_count("", lines).await;
        }
        harness.until_recorded("w", "either/update/spec.size, spec.mode").await;
        assert_eq!(
            harness.journal().lines(),
            [
                r#"any "a""#,
                r#"either ["spec.size", "spec.mode"]"#,
                r#"any "b""#,
                r#"either ["spec.mode"]"#
            ]
        );
    }
}
