//! The `uptime` example as a binary, under its generated rules.

use super::{fake_provider::FakeProvider, *};

#[tokio::test]
async fn it_waits_out_a_quota_reports_a_refusal_and_follows_the_provider() {
    let harness = harness!(shared_plane().await);
    let provider = FakeProvider::start().await;
    let token_file = provider.token_file.path().to_str().unwrap();
    let flags = ["--provider-url", &provider.url, "--provider-token-file", token_file];
    let flags = [&flags[..], &["--install-crds", "-n", harness.namespace()]].concat();
    let program =
        Program::start(&mut example(env!("CARGO_BIN_EXE_uptime"), &harness, &flags).await).await;
    let checks = harness.at("/apis/example.com/v1/namespaces/NS/uptimechecks");
    let ready = |check: &Value, key: &str| condition(check, "Ready")[key].clone();

    provider.throttle_next_create();
    let metadata = json!({"name": "shop"});
    let spec = json!({"url": "ftp://shop.example.com"});
    let shop = json!({
        "apiVersion": "example.com/v1",
        "kind": "UptimeCheck",
        "metadata": metadata,
        "spec": spec,
    });
    checks.create(shop).await.unwrap();
    program.until_logged("over the provider's quota").await;
    let refused = checks.until("shop", |check| ready(check, "reason") == "Refused").await.unwrap();
    assert_says!(ready(&refused, "message"), "the URL must be https");

    checks.patch("shop", json!({"spec": {"url": "https://shop.example.com"}})).await.unwrap();
    checks.until("shop", |check| ready(check, "status") == "True").await.unwrap();
    assert_eq!(provider.checks_in(harness.namespace()), ["shop https://shop.example.com"]);
    for is_up in [true, false] {
        provider.set_up(&format!("{}/shop", harness.namespace()), is_up);
        checks.until("shop", |check| check["status"]["up"] == is_up).await.unwrap();
    }

    checks.delete("shop").await.unwrap();
    checks.until_gone("shop").await.unwrap();
    assert_eq!(provider.checks_in(harness.namespace()), [""; 0]);
}
