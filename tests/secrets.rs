//! No secret leaves in anything that the SDK writes.

use base64::{Engine, prelude::BASE64_STANDARD};
use operator_tests::*;

use crate::short_lived_credentials::Home;

const MARKER: &str = "hunter2marker";

fn assert_clean(text: &str, tokens: &[&str]) {
    let bytes = format!("{:?}", MARKER.as_bytes());
    for secret in
        [MARKER, &BASE64_STANDARD.encode(MARKER)[..16], bytes.trim_matches(['[', ']'])].iter().chain(tokens)
    {
        assert_eq!(text.lines().find(|line| line.contains(secret)), None);
    }
}

#[tokio::test]
async fn not_from_an_object_through_any_error_at_any_level() {
    let scene = scene!();
    let secrets = scene.at("/api/v1/namespaces/NS/secrets");
    for name in ["error", "panic", "event", "edit", "step", "call", "bystander", "denied"] {
        let labels = json!({"deny": (name == "denied").then_some("500"), "a": "b"});
        let mut secret = json!({"metadata": {"name": name, "labels": labels, "annotations": {"copy": MARKER}}, "stringData": {"key": MARKER}});
        operator_core::patch::drop_nulls(&mut secret);
        secrets.create(secret).await.unwrap();
    }
    scene.create("sensitive", json!({"spec": {"password": MARKER}})).await;
    scene.create("undecodable", json!({"spec": {"size": MARKER}})).await;
    let _webhook = Webhook::start(&scene).await;
    let reasons = json!([{"apiGroups": ["", "test.example.com"], "resources": ["secrets", "widgets", "events"], "verbs": ["*"]}]);
    scene.user.allow(None, reasons).await.unwrap();

    let first = scene.user.revocable_token("first").await.unwrap();
    let home = Home::with_plugin(&scene, &format!("printf '{{\"status\": {{\"token\": \"{first}\"}}}}'"));
    let mut program = Program::spawn(home.command(&scene, "careless").env("RUST_LOG", "trace"));
    for text in [
        "cannot use [hidden] in",
        "panicked at",
        "rejected the handler's changes",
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
    scene.until_event("Spilled").await;

    home.write(
        "plugin",
        format!(
            "echo 'the old token {first} and {MARKER}' >&2; echo '{{\"status\": {{\"token\": \"{MARKER}'"
        ),
    );
    scene.user.revoke_token("first").await.unwrap();
    program.until_logged("cannot renew the credentials").await;
    program.stop().await;

    let objects = [secrets.list().await.unwrap(), scene.widgets.list().await.unwrap()].concat();
    let records: Vec<_> = objects.iter().map(record).filter(|record| !record.is_null()).collect();
    assert!(records.len() >= 8 && program.log().contains("TRACE"));
    assert_clean(
        &format!("{}\n{}\n{}", program.log(), json!(scene.events().await), json!(records)),
        &[&first],
    );
}

#[tokio::test]
async fn not_from_credentials_that_fail_at_start() {
    let scene = scene!();
    for home in [
        Home::new(&scene, json!({"token": MARKER})),
        Home::new(&scene, json!({"token": format!("{MARKER}\n{MARKER}")})),
        Home::new(
            &scene,
            json!({"client-certificate-data": BASE64_STANDARD.encode("-----BEGIN X"), "client-key-data": BASE64_STANDARD.encode(format!("-----BEGIN {MARKER}"))}),
        ),
        Home::new(
            &scene,
            json!({"auth-provider": {"name": "oidc", "config": {"idp-issuer-url": scene.plane.url(), "client-id": "a", "client-secret": MARKER, "refresh-token": MARKER}}}),
        ),
        Home::with_plugin(&scene, &format!("echo {MARKER}; echo {MARKER} >&2; exit 1")),
        Home::with_plugin(
            &scene,
            &format!(
                "echo '{{\"status\": {{\"token\": \"{MARKER}\", \"expirationTimestamp\": \"{MARKER}\"}}}}'"
            ),
        ),
    ] {
        let said = Program::failure(home.command(&scene, "plain").env("RUST_LOG", "trace")).await;
        assert_says!(said, "no usable credentials");
        assert_clean(&said, &[]);
    }
}
