//! No secret leaves in anything that the SDK writes.

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_tests::*;

use crate::auth::short_lived_credentials::Home;

const MARKER: &str = "hunter2marker";

fn assert_clean(text: &str, tokens: &[&str]) {
    let bytes = format!("{:?}", MARKER.as_bytes());
    for secret in [MARKER, &BASE64_STANDARD.encode(MARKER)[..16], bytes.trim_matches(['[', ']'])]
        .iter()
        .chain(tokens)
    {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
}

#[tokio::test]
async fn not_from_an_object_through_any_error_at_any_level() {
    let harness = harness!();
    let secrets = harness.at("/api/v1/namespaces/NS/secrets");
    for name in ["error", "panic", "event", "edit", "step", "call", "bystander", "denied"] {
        let labels = json!({"deny": (name == "denied").then_some("500"), "a": "b"});
        let mut secret = json!({
            "metadata": {"name": name, "labels": labels, "annotations": {"copy": MARKER}},
            "stringData": {"key": MARKER},
        });
        operator_core::json::patch::drop_nulls(&mut secret);
        secrets.create(secret).await.unwrap();
    }
    harness.create("sensitive", json!({"spec": {"password": MARKER}})).await;
    harness.create("undecodable", json!({"spec": {"size": MARKER}})).await;
    let _webhook = Webhook::start(&harness).await;
    let reasons = json!([
        {
            "apiGroups": ["", "test.example.com"],
            "resources": ["secrets", "widgets", "events"],
            "verbs": ["*"],
        },
    ]);
    harness.user().allow(None, reasons).await.unwrap();

    let first = harness.user().revocable_token("first").await.unwrap();
    let home = Home::with_plugin(
        &harness,
        &format!("printf '{{\"status\": {{\"token\": \"{first}\"}}}}'"),
    );
    let mut program = Program::spawn(home.command(&harness, "careless").env("RUST_LOG", "trace"));
    for text in [
        "cannot use [hidden] in",
        "panicked at",
        "the server rejected an edit",
        "a secret value in the record",
        "failed:  \"\" is invalid",
        "denied the request",
        "spec.size: expected",
        "spec.password: absent -> [hidden]",
        "cannot list resource",
    ] {
        program.until_logged(text).await;
    }
    secrets
        .until("bystander", |secret| record(secret)["handlers"]["spill/create"]["done"] == true)
        .await
        .unwrap();
    secrets.patch("bystander", json!({"stringData": {"key": format!("{MARKER}2")}})).await.unwrap();
    program.until_logged("data.key: unavailable -> [hidden]").await;
    harness.until_event("Spilled").await;

    home.write(
        "plugin",
        format!(
            "echo 'the old token {first} and {MARKER}' >&2; echo '{{\"status\": {{\"token\": \
             \"{MARKER}'"
        ),
    );
    harness.user().revoke_token("first").await.unwrap();
    program.until_logged("cannot renew the credentials").await;
    program.stop().await;

    let objects = [secrets.list().await.unwrap(), harness.widgets().list().await.unwrap()].concat();
    let records: Vec<_> = objects.iter().map(record).filter(|record| !record.is_null()).collect();
    assert!(records.len() >= 8 && program.log().contains("TRACE"));
    assert_clean(
        &format!("{}\n{}\n{}", program.log(), json!(harness.json_events().await), json!(records)),
        &[&first],
    );
}

#[tokio::test]
async fn not_from_credentials_that_fail_at_start() {
    let harness = harness!();
    for home in [
        Home::new(&harness, json!({"token": MARKER})),
        Home::new(&harness, json!({"token": format!("{MARKER}\n{MARKER}")})),
        Home::new(
            &harness,
            json!({
                "client-certificate-data": BASE64_STANDARD.encode("-----BEGIN X"),
                "client-key-data": BASE64_STANDARD.encode(format!("-----BEGIN {MARKER}")),
            }),
        ),
        Home::new(
            &harness,
            json!({
                "auth-provider": {
                    "name": "oidc",
                    "config": {
                        "idp-issuer-url": harness.plane().url(),
                        "client-id": "a",
                        "client-secret": MARKER,
                        "refresh-token": MARKER,
                    },
                },
            }),
        ),
        Home::with_plugin(&harness, &format!("echo {MARKER}; echo {MARKER} >&2; exit 1")),
        Home::with_plugin(
            &harness,
            &format!(
                "echo '{{\"status\": {{\"token\": \"{MARKER}\", \"expirationTimestamp\": \
                 \"{MARKER}\"}}}}'"
            ),
        ),
    ] {
        let said = Program::failure(home.command(&harness, "plain").env("RUST_LOG", "trace")).await;
        assert_says!(said, "no usable credentials");
        assert_clean(&said, &[]);
    }
}

mod rotated {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    #[on::daemon(backoff = "1h", sensitive = "spec.password")]
    async fn follow(
        _widget: &Widget,
        mut live: Live<Widget>,
        events: Events,
        edit: Edit,
        journal: Journal,
    ) -> Result<()> {
        journal.note("following");
        let password = live.changed().await.spec.password.unwrap();
        journal.note("rotated");
        live.changed().await;
        events
            .normal("Rotated", format!("to {password}, or {}", BASE64_STANDARD.encode(&password)));
        edit.condition("Rotated", true, "Done", &password);
        bail!("cannot log in with {password:?}")
    }

    #[on::create]
    async fn quote(secret: &Secret) -> Result<()> {
        bail!(Waiting::new(format!("for {:?}", secret.annotations().get("copy"))))
    }

    #[tokio::test]
    async fn not_one_that_came_and_went_through_live_nor_a_secrets_annotation() {
        let harness = harness!();
        let _running = harness.start_operator().await;
        harness.create("w", json!({"spec": {"password": "the first"}})).await;
        harness.journal().until("following").await;
        harness.set_spec("w", json!({"password": MARKER})).await;
        harness.journal().until("rotated").await;
        harness.set_spec("w", json!({"password": "the third"})).await;
        let secret = json!({"metadata": {"name": "s", "annotations": {"copy": MARKER}}});
        harness.at("/api/v1/namespaces/NS/secrets").create(secret).await.unwrap();
        harness.until_logged("waiting: for").await;
        for reason in ["Rotated", "HandlerFailed"] {
            harness.until_event(reason).await;
        }
        let widget =
            harness.widgets().until("w", |widget| widget["status"].is_object()).await.unwrap();
        assert_clean(
            &format!(
                "{}\n{}\n{}",
                harness.log(),
                json!(harness.json_events().await),
                widget["status"]
            ),
            &[],
        );
    }
}

mod forged {
    use super::*;

    #[on::create(retries = 0)]
    async fn quote(widget: &Widget) -> Result<()> {
        bail!("no mode {}", widget.spec.mode)
    }

    #[on::validate(failure_policy = "Ignore")]
    async fn check(widget: &Widget) -> Result<()> {
        bail!("no mode {}", widget.spec.mode)
    }

    #[tokio::test]
    async fn a_value_in_an_error_cannot_forge_a_log_line() {
        let harness = harness!();
        let _running = harness
            .run(harness.operator().webhook_url(format!("https://{}", free_address())))
            .await;
        let spec = json!({"mode": "a\r\nFORGED \u{1b}[2J\u{2028}"});
        until("the webhook", async || {
            harness.create("", json!({"metadata": {"generateName": "w-"}, "spec": spec})).await;
            harness.log().contains("the request is allowed").then_some(())
        })
        .await
        .unwrap();
        assert_says!(
            harness.until_logged("failed for good").await,
            r"a\r\nFORGED \u{1b}[2J\u{2028}"
        );
        assert!(!harness.log().contains("\nFORGED"));
    }
}

mod handed_out {
    use futures::StreamExt;
    use k8s_openapi::api::core::v1::Secret;
    use kube::api::{Patch, WatchEvent};

    use super::*;

    const WAYS: [&str; 13] = [
        "ensure", "apply", "refused", "sync", "get", "list", "cache", "cached", "index", "client",
        "listed", "spawned", "watched",
    ];

    fn password(secret: &Secret) -> String {
        String::from_utf8_lossy(&secret.data.as_ref().unwrap()["key"].0).into()
    }

    fn secret(name: &str) -> Secret {
        let secret = json!({"metadata": {"name": name}, "stringData": {"key": MARKER}});
        serde_json::from_value(secret).unwrap()
    }

    #[on::index]
    async fn passwords(secret: &Secret) -> (String, String) {
        (secret.name_any(), password(secret))
    }

    /// Comes by a password in the way that the Widget's name says. For `get` and `list`, an earlier
    /// call has made the child.
    async fn obtain(
        widget: &Widget,
        children: Children<Secret>,
        cache: Cache<Secret>,
        index: Index<passwords>,
        client: Client,
    ) -> Result<String> {
        let name = widget.name_any();
        let namespace = widget.namespace().unwrap();
        let api = Api::<Secret>::namespaced(client, &namespace);
        let found = match &*name {
            "ensure" => children.ensure(&name, || Ok(secret(&name))).await?,
            "apply" => children.apply(secret(&name)).await?,
            "refused" => {
                children.apply(secret("Not_A_Name")).await.unwrap_err();
                return Ok(MARKER.into());
            }
            "sync" => children.sync([secret(&name)]).await?.remove(0),
            "get" | "list" if widget.spec.size == 0 => {
                children.apply(secret(&name)).await?;
                bail!(Waiting::new("for the next call"));
            }
            "get" => children.get(&name).unwrap(),
            "list" => children.list().remove(0),
            "cache" => cache.get_in(&namespace, "source").unwrap(),
            "cached" => cache.list().remove(0),
            "index" => return Ok(index.get("source").remove(0)),
            "client" => api.get("source").await?,
            "listed" => api.list(&Default::default()).await?.items.remove(0),
            "spawned" => tokio::spawn(async move { api.get("source").await }).await??,
            _ => {
                // Only the watch's event holds the Secret's data.
                let version = api.get_metadata("source").await?.resource_version().unwrap();
                let label = Patch::Merge(json!({"metadata": {"labels": {"watched": "yes"}}}));
                api.patch_metadata("source", &Default::default(), &label).await?;
                let mut events = api.watch(&Default::default(), &version).await?.boxed();
                loop {
                    match events.next().await.unwrap()? {
                        WatchEvent::Modified(secret) => break secret,
                        WatchEvent::Error(status) => bail!("the watch failed: {status:?}"),
                        _ => {}
                    }
                }
            }
        };
        Ok(password(&found))
    }

    #[on::reconcile(backoff = "1h", condition = "Ready")]
    async fn quote(
        widget: &Widget,
        children: Children<Secret>,
        cache: Cache<Secret>,
        index: Index<passwords>,
        client: Client,
        events: Events,
        edit: Edit,
    ) -> Result<()> {
        let password = obtain(widget, children, cache, index, client).await?;
        events.normal("Quoted", &password);
        edit.condition("Quoted", true, "Done", &password);
        bail!("{} cannot log in with {password}", widget.name_any())
    }

    #[tokio::test]
    async fn not_one_that_a_handler_got_from_any_extractor() {
        let harness = harness!();
        let secrets = harness.at("/api/v1/namespaces/NS/secrets");
        secrets.create(json!(secret("source"))).await.unwrap();
        let _running = harness.start_operator().await;
        for way in WAYS {
            harness.create(way, json!({})).await;
        }
        for way in ["get", "list"] {
            secrets.until(way, Value::is_object).await.unwrap();
            harness.set_spec(way, json!({"size": 1})).await;
        }
        for way in WAYS {
            let has_failed = |widget: &Value| {
                condition(widget, "Quoted").is_object()
                    && widget["status"].to_string().contains("cannot log in")
            };
            let widget = harness.widgets().until(way, has_failed).await.unwrap();
            assert_clean(&widget.to_string(), &[]);
        }
        for reason in ["Quoted", "HandlerFailed"] {
            harness.until_event(reason).await;
        }
        assert_clean(&format!("{}\n{}", harness.log(), json!(harness.json_events().await)), &[]);
    }
}

mod handed_to_others {
    use k8s_openapi::api::core::v1::Secret;

    use super::*;

    fn read(widget: &Widget, cache: &Cache<Secret>) -> String {
        let secret = cache.get_in(&widget.namespace().unwrap(), "source").unwrap();
        String::from_utf8_lossy(&secret.data.unwrap()["key"].0).into()
    }

    #[on::daemon(backoff = "1h")]
    async fn serve(widget: &Widget, cache: Cache<Secret>, edit: Edit) -> Result<()> {
        edit.condition("Serving", true, "Done", read(widget, &cache));
        bail!("the daemon has {}", read(widget, &cache))
    }

    #[on::timer(interval = "1h", backoff = "1h")]
    async fn tick(widget: &Widget, cache: Cache<Secret>) {
        panic!("the timer has {}", read(widget, &cache));
    }

    #[on::create(labels = "stepped", backoff = "1h")]
    async fn store(widget: &Widget, cache: Cache<Secret>, steps: Steps) -> Result<()> {
        steps.run("read", async { Ok(read(widget, &cache)) }).await?;
        bail!("the step is in the record")
    }

    #[on::validate(labels = "checked")]
    async fn check(widget: &Widget, cache: Cache<Secret>) -> Result<()> {
        bail!(Permanent::new(format!("the webhook has {}", read(widget, &cache))))
    }

    #[tokio::test]
    async fn not_from_a_daemon_a_timer_a_step_or_a_webhook() {
        let harness = harness!();
        let source = json!({"metadata": {"name": "source"}, "stringData": {"key": MARKER}});
        harness.at("/api/v1/namespaces/NS/secrets").create(source).await.unwrap();
        let _running = harness
            .run(harness.operator().webhook_url(format!("https://{}", free_address())))
            .await;
        harness.create("w", json!({})).await;
        harness.create("s", json!({"metadata": {"labels": {"stepped": "yes"}}})).await;
        for text in ["the daemon has", "the timer has", "a secret value in the record"] {
            harness.until_logged(text).await;
        }
        let is_serving = |widget: &Value| condition(widget, "Serving").is_object();
        let widget = harness.widgets().until("w", is_serving).await.unwrap();
        let refusal = until("the webhook", async || {
            let label = json!({"metadata": {"labels": {"checked": fastrand::u32(..).to_string()}}});
            let refusal = format!("{:#}", harness.widgets().patch("w", label).await.err()?);
            refusal.contains("the webhook has").then_some(refusal)
        })
        .await
        .unwrap();
        assert_clean(&format!("{}\n{widget}\n{refusal}", harness.log()), &[]);
    }
}

mod refused {
    use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
    use serde_json::from_value;

    use super::*;

    #[on::reconcile(backoff = "1h", condition = "Ready")]
    async fn run(widget: &Widget, pods: Children<Pod>, jobs: Children<Job>) -> Result<()> {
        let env = json!([{"name": "PASSWORD", "value": widget.spec.mode}]);
        let containers = json!([{"name": "main", "image": "none", "env": env}]);
        let spec = json!({"restartPolicy": "Never", "containers": containers});
        let metadata = json!({"name": widget.name_any()});
        if widget.name_any() == "pod" {
            pods.apply(from_value(json!({"metadata": metadata, "spec": spec}))?).await?;
        } else {
            let job = json!({"metadata": metadata, "spec": {"template": {"spec": spec}}});
            jobs.apply(from_value(job)?).await?;
        }
        Ok(())
    }

    #[tokio::test]
    async fn not_from_a_diff_or_a_dump_in_the_servers_refusal() {
        let harness = harness!();
        let accounts = harness.at("/api/v1/namespaces/NS/serviceaccounts");
        accounts.create(json!({"metadata": {"name": "default"}})).await.ok();
        let _running = harness.start_operator().await;
        for (name, why) in [("job", "field is immutable"), ("pod", "pod updates may not change")] {
            harness.create(name, json!({"spec": {"mode": format!("{MARKER}-old")}})).await;
            let is_ready = |widget: &Value| condition(widget, "Ready")["status"] == "True";
            harness.widgets().until(name, is_ready).await.unwrap();
            harness.set_spec(name, json!({"mode": format!("\"}}\n{MARKER}-new")})).await;
            let is_refused = |widget: &Value| widget["status"].to_string().contains(why);
            let widget = harness.widgets().until(name, is_refused).await.unwrap();
            assert_clean(&widget["status"].to_string(), &[]);
            harness.until_logged(why).await;
        }
        assert_clean(&format!("{}\n{}", harness.log(), json!(harness.json_events().await)), &[]);
    }
}
