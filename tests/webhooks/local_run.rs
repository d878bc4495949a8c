//! Webhooks in a local run.

use std::{net::SocketAddr, sync::Arc};

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

pub const VALIDATING: &str =
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations";

fn local(harness: &Harness, address: SocketAddr) -> Operator {
    harness.operator().webhook_url(format!("https://{address}"))
}

async fn configuration(harness: &Harness, address: SocketAddr) -> Option<Value> {
    harness
        .at(VALIDATING)
        .list()
        .await
        .unwrap()
        .into_iter()
        .find(|configuration| configuration.to_string().contains(&format!("{address}/")))
}

/// The server's answer to a Widget that is only tried.
pub async fn try_widget(harness: &Harness, spec: Value) -> Result<Value, String> {
    let widget = json!({
        "apiVersion": "test.example.com/v1",
        "kind": "Widget",
        "metadata": {"name": "trial"},
        "spec": spec,
    });
    harness
        .at("/apis/test.example.com/v1/namespaces/NS/widgets?dryRun=All")
        .create(widget)
        .await
        .map_err(|error| error.to_string())
}

pub async fn until_denying(harness: &Harness) {
    until("a denial", async || {
        try_widget(harness, json!({"size": 101}))
            .await
            .err()
            .filter(|error| error.contains("too large"))
    })
    .await
    .unwrap();
}

mod hanging {
    use super::*;

    #[on::validate(timeout = "1s")]
    async fn hang(_widget: &Widget) {
        std::future::pending().await
    }

    #[tokio::test]
    async fn a_timeout_is_answered_before_the_servers_own() {
        let harness = harness!();
        let _running = harness.run(local(&harness, free_address())).await;
        // On a busy machine the server can give up first.
        let denial = async || {
            try_widget(&harness, json!({}))
                .await
                .err()
                .filter(|error| error.contains("denied the request"))
        };
        assert_says!(until("a denial", denial).await.unwrap(), "timed out after 1s");
    }
}

mod guarding {
    use super::*;

    #[on::validate(sensitive = "spec.password")]
    async fn check(widget: &Widget, diff: Diff, review: Review, journal: Journal) -> Result<()> {
        journal.note(format!(
            "check {:?} by {} {:?}",
            review.operation(),
            review.user(),
            diff.iter().collect::<Vec<_>>()
        ));
        match &*widget.spec.mode {
            "panic" => panic!("boom"),
            _ => ensure!(widget.spec.size <= 100, Permanent::new("too large")),
        }
        Ok(())
    }

    #[on::validate(
        "test.example.com",
        "v1",
        "widgets",
        field = "spec.lenient",
        failure_policy = "Ignore"
    )]
    async fn lenient(_widget: &DynamicObject, journal: Journal) {
        journal.note("lenient");
        panic!("boom")
    }

    #[on::validate(labels = "protected", operations = ["DELETE"])]
    #[on::validate(id = "status", subresource = "status", field = "status.phase", new = "Forged")]
    async fn refuse(_widget: &Widget, review: Review) -> Result<()> {
        bail!(Permanent::new(format!("no {:?}", review.operation())))
    }

    #[on::mutate(field = "spec.unknownToRust")]
    async fn tag(_widget: &Widget, edit: Edit) {
        edit.annotation("example.com/a-b", "set").merge(json!({"spec": {"deep": {"a/b~c": 1}}}));
    }

    #[on::update(field = "spec.password")]
    async fn rotate(_widget: &Widget, _diff: Diff) {}

    #[on::create]
    #[on::delete]
    async fn note(widget: &Widget, attempt: Attempt, journal: Journal) -> Value {
        journal.note(format!("{:?} {}", attempt.cause(), widget.name_any()));
        json!({"seen": true})
    }

    async fn start(harness: &Harness) -> (RunningOperator, SocketAddr) {
        let address = free_address();
        let running = harness.run(local(harness, address)).await;
        until_denying(harness).await;
        (running, address)
    }

    #[tokio::test]
    async fn an_invalid_object_that_predates_the_webhook_is_handled_recorded_and_deleted() {
        let harness = harness!();
        harness
            .create(
                "old",
                json!({"metadata": {"finalizers": ["other.example.com/x"]}, "spec": {"size": 500}}),
            )
            .await;
        // The webhook counts before the operator has seen the object.
        let deaf =
            harness.inject_checked(Fault::stall().on(|request| request.uri.contains("widgets?")));
        let _running = harness.spawn(local(&harness, free_address())).unwrap();
        until_denying(&harness).await;
        harness.until_health("/readyz/webhooks", 200, "").await;
        harness.until_health("/readyz", 503, "not listed yet").await;
        deaf.until_fired().await;
        drop(deaf);
        assert_eq!(harness.until_recorded("old", "note/create").await["status"]["seen"], true);

        let as_operator = Objects::new(
            harness.user().client().unwrap(),
            format!("/apis/test.example.com/v1/namespaces/{}/widgets", harness.namespace()),
        );
        for (who, change) in [
            (&harness.widgets(), json!({"metadata": {"annotations": {RECORD: "forged"}}})),
            (&harness.widgets(), json!({"metadata": {"finalizers": [FINALIZER]}})),
            (
                &as_operator,
                json!({"metadata": {"annotations": {RECORD: "forged"}}, "spec": {"size": 501}}),
            ),
        ] {
            assert_says!(who.patch("old", change).await.unwrap_err(), "too large");
        }
        harness.widgets().delete("old").await.unwrap();
        harness
            .widgets()
            .until("old", |widget| finalizers(widget) == ["other.example.com/x"])
            .await
            .unwrap();
        let smuggled = json!({"metadata": {"finalizers": null}, "spec": {"size": 501}});
        assert_says!(harness.widgets().patch("old", smuggled).await.unwrap_err(), "too large");
        harness.widgets().patch("old", json!({"metadata": {"finalizers": null}})).await.unwrap();
        harness.widgets().until_gone("old").await.unwrap();
        let calls =
            [harness.journal().starting_with("Create"), harness.journal().starting_with("Delete")]
                .concat();
        assert_eq!(
            (calls, harness.complaints()),
            (vec!["Create old".into(), "Delete old".into()], vec![])
        );
        assert_eq!(
            harness.writes().await.iter().filter(|write| write.contains("widgets")).count(),
            5,
            "four of ours, and the forgery"
        );
    }

    #[tokio::test]
    async fn options_pick_the_requests_and_an_edit_keeps_unknown_fields() {
        let harness = harness!();
        let _running = start(&harness).await;
        let tagged = async || {
            try_widget(&harness, json!({"unknownToRust": [1]}))
                .await
                .ok()
                .filter(|widget| widget["spec"]["deep"].is_object())
        };
        let widget = until("a mutation", tagged).await.unwrap();
        assert_eq!(
            (&widget["spec"], &widget["metadata"]["annotations"]),
            (
                &json!({"unknownToRust": [1], "deep": {"a/b~c": 1}}),
                &json!({"example.com/a-b": "set"})
            )
        );

        harness
            .create(
                "w",
                json!({
                    "metadata": {"labels": {"protected": ""}},
                    "spec": {"size": 1, "password": "hunter2"},
                }),
            )
            .await;
        let stored = record(&harness.until_recorded("w", "note/create").await);
        assert!(
            stored["states"][0]["hidden"]["spec"]["password"].is_string(),
            "a webhook's `sensitive` covers the record: {stored}"
        );
        harness.set_spec("w", json!({"size": 2})).await;
        // The server asks again if it had begun from a stale copy of the object.
        let mut checks = harness.journal().starting_with("check Update");
        checks.dedup();
        assert_eq!(checks, ["check Update by admin [spec.size: 1 -> 2]"]);
        assert_says!(harness.widgets().delete("w").await.unwrap_err(), "no Delete");
        harness.widgets().patch("w/status", json!({"status": {"phase": "Fine"}})).await.unwrap();
        assert_says!(
            harness
                .widgets()
                .patch("w/status", json!({"status": {"phase": "Forged"}}))
                .await
                .unwrap_err(),
            "no Update"
        );
    }

    #[tokio::test]
    async fn a_panic_and_an_undecodable_object_follow_the_failure_policy() {
        let harness = harness!();
        let _running = start(&harness).await;
        for (spec, says) in [
            (json!({"mode": "panic"}), "panicked: boom"),
            (json!({"size": "x"}), "spec.size: expected u32"),
        ] {
            assert_says!(try_widget(&harness, spec).await.unwrap_err(), "denied the request", says);
        }
        try_widget(&harness, json!({"lenient": true})).await.unwrap();
        assert_eq!(harness.journal().count("lenient"), 1);
    }

    #[tokio::test]
    async fn drift_is_repaired_and_on_exit_only_its_own_configuration_goes() {
        let harness = harness!();
        let ((running, address), (_other, other_address)) =
            (start(&harness).await, start(&harness).await);
        let original = configuration(&harness, address).await.unwrap();
        let name = original["metadata"]["name"].as_str().unwrap();
        assert!(name.starts_with("test.example.com.local-"));
        assert_says!(
            harness.log(),
            format!("if it is over: kubectl delete validatingwebhookconfigurations/{name}")
        );
        assert_eq!(
            original["webhooks"][2]["objectSelector"],
            json!({"matchExpressions": [{"key": "protected", "operator": "Exists"}]})
        );
        assert_eq!(original["webhooks"][3]["rules"][0]["resources"], json!(["widgets/status"]));
        harness
            .at(VALIDATING)
            .patch(name, json!({"webhooks": [original["webhooks"][1]]}))
            .await
            .unwrap();
        harness
            .at(VALIDATING)
            .until(name, |repaired| repaired["webhooks"] == original["webhooks"])
            .await
            .unwrap();
        harness.at(VALIDATING).delete(name).await.unwrap();
        harness
            .at(VALIDATING)
            .until(name, |repaired| repaired["webhooks"] == original["webhooks"])
            .await
            .unwrap();
        running.stop().await.unwrap();
        assert!(
            configuration(&harness, address).await.is_none()
                && configuration(&harness, other_address).await.is_some()
        );
        assert_eq!(
            harness
                .writes()
                .await
                .iter()
                .filter(|write| write.contains("validating") && write.ends_with(name))
                .count(),
            4
        );
    }

    #[tokio::test]
    async fn bad_requests_get_a_4xx_and_slow_clients_hold_nothing() {
        let harness = harness!();
        let (_running, address) = start(&harness).await;
        let client =
            configuration(&harness, address).await.unwrap()["webhooks"][0]["clientConfig"].take();
        let mut roots = rustls::RootCertStore::empty();
        roots
            .add(
                CertificateDer::from_pem_slice(
                    &BASE64_STANDARD.decode(client["caBundle"].as_str().unwrap()).unwrap(),
                )
                .unwrap(),
            )
            .unwrap();
        #[allow(deprecated, reason = "ring is the only provider in this build")]
        let tls = tokio_rustls::TlsConnector::from(Arc::new(
            rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth(),
        ));
        let path = client["url"].as_str().unwrap().split_once(&address.to_string()).unwrap().1;
        let send = async |path: &str, content_type: &str, length: Option<usize>, body: &str| {
            let mut stream = tls
                .connect(address.ip().into(), TcpStream::connect(address).await.unwrap())
                .await
                .unwrap();
            let length = length.unwrap_or(body.len());
            let request = format!(
                "POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: \
                 {content_type}\r\nContent-Length: {length}\r\n\r\n{body}"
            );
            stream.write_all(request.as_bytes()).await.unwrap();
            let mut status = [0; 12];
            stream.read_exact(&mut status).await.unwrap();
            String::from_utf8_lossy(&status[9..]).into_owned()
        };
        let json = "application/json";
        let no_object = r#"{"request": {"uid": "u", "operation": "CREATE", "object": 7}}"#;
        for (path, content_type, length, body, code) in [
            (path, json, None, "{", "400"),
            (path, json, None, "{}", "400"),
            (path, json, None, no_object, "400"),
            ("/convert", json, None, "[]", "400"),
            (path, "text/plain", None, "{}", "415"),
            (path, json, Some(17 << 20), "", "413"),
            ("/validate/unknown", json, None, "{}", "404"),
        ] {
            assert_eq!(send(path, content_type, length, body).await, code, "{body}");
        }

        let mut silent = TcpStream::connect(address).await.unwrap();
        let large =
            async { try_widget(&harness, json!({"padding": "x".repeat(1 << 20)})).await.map(drop) };
        let (dribbled, answered) = tokio::join!(send(path, json, Some(100), "{"), large);
        assert_eq!((&*dribbled, answered), ("408", Ok(())));
        assert_eq!(silent.read(&mut [0]).await.unwrap(), 0);
    }

    #[tokio::test]
    async fn certificates_from_files_are_reloaded_under_a_new_ca() {
        let harness = harness!();
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        let operator = || local(&harness, address).webhook_cert_dir(folder.path());
        assert_says!(harness.refusal(operator()).await, "tls.crt", "No such file");
        let issue = || {
            let identity = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
            std::fs::write(folder.path().join("tls.crt"), identity.cert.pem()).unwrap();
            std::fs::write(folder.path().join("tls.key"), identity.signing_key.serialize_pem())
                .unwrap();
            identity.cert.der().clone()
        };
        issue();
        let _running = harness.run(operator()).await;
        until_denying(&harness).await;
        let mut roots = rustls::RootCertStore::empty();
        roots.add(issue()).unwrap();
        #[allow(deprecated, reason = "ring is the only provider in this build")]
        let tls = tokio_rustls::TlsConnector::from(Arc::new(
            rustls::ClientConfig::builder().with_root_certificates(roots).with_no_client_auth(),
        ));
        until("the new certificate", async || {
            try_widget(&harness, json!({})).await.unwrap();
            tls.connect(address.ip().into(), TcpStream::connect(address).await.unwrap()).await.ok()
        })
        .await
        .unwrap();
        try_widget(&harness, json!({})).await.unwrap();
    }

    #[tokio::test]
    async fn without_a_service_or_with_a_wrong_url_it_does_not_start() {
        let harness = harness!();
        assert_says!(
            harness.refusal(harness.operator().webhook_addr(free_address())).await,
            "no Service default/test-example-com",
            "--webhook-url"
        );
        assert_says!(
            harness.refusal(harness.operator().webhook_url("http://127.0.0.1:1")).await,
            "must be https://"
        );
    }
}

mod misplaced_edit {
    use super::*;

    #[on::validate]
    async fn check(_map: &ConfigMap, _edit: Edit) {}

    #[tokio::test]
    async fn is_refused() {
        let harness = harness!();
        assert_says!(
            harness.refusal(harness.operator()).await,
            "takes `Edit`, which `on::validate` does not have"
        );
    }
}

mod newly_matching {
    use super::*;

    fn is_strict(widget: &Widget) -> bool {
        widget.spec.mode != "lax"
    }

    #[on::validate(labels = "!exempt", field = "spec.size", when = is_strict)]
    async fn check(widget: &Widget, diff: Diff) -> Result<()> {
        ensure!(!diff.touches("spec.size") || widget.spec.size <= 100, Permanent::new("too large"));
        Ok(())
    }

    #[tokio::test]
    async fn an_object_is_judged_like_a_new_one() {
        let harness = harness!();
        let _running = harness.run(local(&harness, free_address())).await;
        until_denying(&harness).await;
        harness
            .create("label", json!({"metadata": {"labels": {"exempt": ""}}, "spec": {"size": 101}}))
            .await;
        harness.create("when", json!({"spec": {"size": 101, "mode": "lax"}})).await;
        for (name, patch) in [
            ("label", json!({"metadata": {"labels": null}})),
            ("when", json!({"spec": {"mode": ""}})),
        ] {
            assert_says!(harness.widgets().patch(name, patch).await.unwrap_err(), "too large");
        }
    }
}

mod unreadable_parent {
    use super::*;

    #[on::validate("apps", "v1", "deployments", subresource = "scale", labels = "fixed")]
    async fn no_scaling(_scale: &DynamicObject) -> Result<()> {
        bail!(Permanent::new("its size is fixed"))
    }

    #[on::validate(
        "", "v1", "pods", subresource = "eviction", labels = "fixed", operations = ["CREATE"]
    )]
    async fn no_eviction(_eviction: &DynamicObject) -> Result<()> {
        bail!(Permanent::new("it stays"))
    }

    /// Starts the operator, and waits until it refuses to scale the Deployment `fixed`.
    async fn start(harness: &Harness) -> RunningOperator {
        let running = harness.run(local(harness, free_address())).await;
        let labels = json!({"fixed": "yes"});
        let pod = json!({"containers": [{"name": "c", "image": "i"}]});
        let deployment = json!({
            "metadata": {"name": "fixed", "labels": labels},
            "spec": {
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod},
            },
        });
        harness.at(DEPLOYMENTS).create(deployment).await.unwrap();
        let denial =
            async || scale(harness).await.err().filter(|why| why.contains("size is fixed"));
        until("a denial", denial).await.unwrap();
        running
    }

    const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/NS/deployments";

    async fn scale(harness: &Harness) -> Result<Value, String> {
        let patch = json!({"spec": {"replicas": 2}});
        harness.at(DEPLOYMENTS).patch("fixed/scale", patch).await.map_err(|error| error.to_string())
    }

    #[tokio::test]
    async fn a_request_is_refused_when_reading_the_parent_is_forbidden() {
        let harness = harness!();
        let _running = start(&harness).await;
        let groups = ["", "admissionregistration.k8s.io", "events.k8s.io"];
        let rules = json!([{"apiGroups": groups, "resources": ["*"], "verbs": ["*"]}]);
        harness.user().allow(None, rules).await.unwrap();
        assert_says!(
            scale(&harness).await.unwrap_err(),
            "denied the request",
            "cannot read the labels of fixed",
            "forbidden"
        );
    }

    #[tokio::test]
    async fn a_request_is_refused_as_not_found_when_the_parent_does_not_exist() {
        let harness = harness!();
        let _running = start(&harness).await;
        let pods = Api::<k8s_openapi::api::core::v1::Pod>::namespaced(
            harness.plane().client().unwrap(),
            harness.namespace(),
        );
        let Err(kube::Error::Api(status)) = pods.evict("gone", &Default::default()).await else {
            panic!("the API server did not refuse the eviction");
        };
        assert_says!(status.message, "denied the request", "pods \"gone\" not found");
        // `kubectl drain` takes this answer to mean that the pod has gone already.
        assert_eq!((status.code, &*status.reason), (404, "NotFound"));
    }
}

mod unreadable_old_object {
    use super::*;

    fn is_strict(widget: &Widget) -> bool {
        assert_ne!(widget.spec.mode, "panic", "boom");
        true
    }

    #[on::validate(field = "spec.size", when = is_strict)]
    async fn check(widget: &Widget, diff: Diff) -> Result<()> {
        ensure!(!diff.touches("spec.size") || widget.spec.size <= 100, Permanent::new("too large"));
        Ok(())
    }

    #[on::validate(field = "spec.owner", operations = ["UPDATE"])]
    async fn immutable(_widget: &Widget) -> Result<()> {
        bail!(Permanent::new("the owner cannot change"))
    }

    /// Stores a Widget before the webhook exists, and returns the answer to a later `patch`.
    async fn update(stored: Value, patch: Value) -> Result<Value, String> {
        let harness = harness!();
        harness.create("old", json!({"spec": stored})).await;
        let _running = harness.run(local(&harness, free_address())).await;
        until_denying(&harness).await;
        harness.widgets().patch("old", json!({"spec": patch})).await.map_err(|why| why.to_string())
    }

    #[tokio::test]
    async fn a_repair_is_judged_like_a_creation_when_the_filter_cannot_decode_the_old_object() {
        let repair = json!({"mode": ""});
        let answer = update(json!({"size": 101, "mode": 5}), repair.clone()).await;
        assert_says!(answer.unwrap_err(), "too large");
        update(json!({"size": 100, "mode": 5}), repair).await.unwrap();
    }

    #[tokio::test]
    async fn a_repair_is_judged_like_a_creation_when_the_filter_panics_on_the_old_object() {
        let answer = update(json!({"size": 101, "mode": "panic"}), json!({"mode": ""})).await;
        assert_says!(answer.unwrap_err(), "denied the request", "too large");
        update(json!({"size": 100, "mode": "panic"}), json!({"mode": ""})).await.unwrap();
    }

    #[tokio::test]
    async fn a_field_counts_as_changed_when_the_old_object_nests_too_deeply() {
        let deep = (0..200).fold(json!(1), |inner, _| json!([inner]));
        let harness = harness!();
        let stored = json!({
            "apiVersion": "test.example.com/v1",
            "kind": "Widget",
            "metadata": {"name": "old"},
            "spec": {"owner": "ann", "deep": deep},
        });
        // The reply nests too deeply to be decoded, so it is read as text.
        let path = format!("/apis/test.example.com/v1/namespaces/{}/widgets", harness.namespace());
        let create = http::Request::post(path).header("content-type", "application/json");
        let create = create.body(stored.to_string().into_bytes()).unwrap();
        harness.plane().client().unwrap().request_text(create).await.unwrap();
        let _running = harness.run(local(&harness, free_address())).await;
        until_denying(&harness).await;
        let answer =
            harness.widgets().patch("old", json!({"spec": {"owner": null, "deep": null}})).await;
        assert_says!(answer.unwrap_err(), "the owner cannot change");
    }
}

mod versions {
    use super::*;

    macro_rules! versions {
        ($($module:ident $version:literal $field:ident;)*) => {$(
            pub mod $module {
                use super::*;

                #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
                #[kube(group = "versions.example.com", version = $version, kind = "Rod")]
                #[kube(namespaced)]
                pub struct RodSpec {
                    pub $field: u32,
                }
            }
        )*};
    }

    versions! { v1 "v1" meters; v2 "v2" centimeters; v3 "v3" millimeters; }

    #[on::convert]
    fn from_v1(rod: &v1::Rod) -> v2::Rod {
        v2::Rod::new("ignored", v2::RodSpec { centimeters: rod.spec.meters * 100 })
    }

    #[on::convert]
    fn to_v1(rod: &v2::Rod) -> Result<v1::Rod> {
        ensure!(rod.spec.centimeters.is_multiple_of(100), "v1 has only whole meters");
        Ok(v1::Rod::new("ignored", v1::RodSpec { meters: rod.spec.centimeters / 100 }))
    }

    #[on::convert]
    async fn from_v3(rod: v3::Rod) -> v2::Rod {
        v2::Rod::new("ignored", v2::RodSpec { centimeters: rod.spec.millimeters / 10 })
    }

    #[on::convert]
    async fn to_v3(rod: v2::Rod) -> v3::Rod {
        v3::Rod::new("ignored", v3::RodSpec { millimeters: rod.spec.centimeters * 10 })
    }

    /// In a version that is not stored, so that its own list and writes need the conversions.
    #[on::create]
    async fn measure(rod: &v3::Rod, journal: Journal) {
        journal.note(rod.spec.millimeters);
    }

    mod v4 {
        use super::*;

        #[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
        #[kube(group = "versions.example.com", version = "v4", kind = "Rod", namespaced)]
        pub struct RodSpec {}
    }

    #[tokio::test]
    async fn chains_go_through_the_stored_one_and_a_missing_path_refuses_start_up() {
        let harness = harness!();
        let operator = || local(&harness, free_address()).crd::<v2::Rod>().crd::<v1::Rod>();
        assert_says!(
            harness.refusal(operator()).await,
            "`from_v3`",
            "add `.crd::<..>()` for each version"
        );
        assert_says!(
            harness.refusal(operator().crd::<v3::Rod>().crd::<v4::Rod>()).await,
            "nothing converts rods.versions.example.com from v4 to v2"
        );

        let _running = harness.run(operator().crd::<v3::Rod>().install_crds()).await;
        let rods = |version: &str| {
            harness.at(&format!("/apis/versions.example.com/{version}/namespaces/NS/rods"))
        };
        let rod = |version: &str, name: &str, spec| {
            json!({
                "apiVersion": format!("versions.example.com/{version}"),
                "kind": "Rod",
                "metadata": {"name": name},
                "spec": spec,
            })
        };
        let created = rods("v1").create(rod("v1", "whole", json!({"meters": 2}))).await.unwrap();
        let read = rods("v3").until("whole", |rod| !record(rod).is_null()).await.unwrap();
        assert_eq!(
            (&read["spec"], &read["metadata"]["uid"]),
            (&json!({"millimeters": 2000}), &created["metadata"]["uid"])
        );
        assert_eq!(harness.journal().lines(), ["2000"]);
        rods("v3").create(rod("v3", "short", json!({"millimeters": 50}))).await.unwrap();
        assert_says!(
            rods("v1").get("short").await.unwrap_err(),
            "to_v1/convert failed for short: v1 has only whole meters"
        );
        harness
            .at("/apis/apiextensions.k8s.io/v1/customresourcedefinitions")
            .delete("rods.versions.example.com")
            .await
            .unwrap();
    }
}
