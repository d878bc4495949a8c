//! Field failure: an admission denial is retried for ever.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_tests::*;

#[on::create]
async fn create(widget: &Widget, client: Client, journal: Journal) -> Result<()> {
    journal.note(format!("create {}", widget.name_any()));
    if widget.spec.mode == "calls" {
        let map = serde_json::from_value(
            json!({"metadata": {"name": "map", "labels": {"deny": "500"}}}),
        )?;
        Api::<ConfigMap>::namespaced(client, &widget.namespace().unwrap())
            .create(&Default::default(), &map)
            .await
            .context("cannot make the map")?;
    }
    Ok(())
}

#[on::delete(labels = "guarded")]
async fn delete(widget: &Widget, journal: Journal) {
    journal.note(format!("delete {}", widget.name_any()));
}

/// Lets 30 s pass, in which an ordinary back-off would bring several retries.
async fn let_the_usual_retries_pass(harness: &Harness) {
    for _ in 0..6 {
        harness.advance(Duration::from_secs(5)).await.unwrap();
    }
}

async fn writes_to(harness: &Harness, name: &str) -> usize {
    harness.writes().await.iter().filter(|write| write.ends_with(&format!(" {name}"))).count()
}

#[tokio::test]
async fn a_denied_write_is_reported_once_whatever_its_code_and_waits_for_a_change() {
    let harness = harness!();
    let codes = ["400", "403", "404", "409", "500"];
    for code in codes {
        harness.create(code, json!({"metadata": {"labels": {"deny": code}}})).await;
    }
    let _webhook = Webhook::start(&harness).await;
    let _running = harness.start_operator().await;
    let_the_usual_retries_pass(&harness).await;
    let (complaints, events) = (harness.complaints(), harness.json_events().await);
    assert_eq!((complaints.len(), events.len()), (5, 5), "{complaints:#?}");
    complaints.iter().for_each(|line| {
        assert_says!(line, " WARN ", "admission webhook \"gate.example.com\"", "no thanks")
    });
    events.iter().for_each(|event| {
        assert_says!(event, "\"Warning\"", "\"Denied\"", "gate.example.com", "\"count\":1")
    });
    for code in codes {
        assert_eq!(writes_to(&harness, code).await, 1);
        harness.set_labels(code, json!({"deny": null})).await;
        harness.until_recorded(code, "create/create").await;
        assert_eq!(harness.journal().count(&format!("create {code}")), 1);
    }
}

#[tokio::test]
async fn a_denial_of_the_handlers_own_call_is_not_retried_either() {
    let harness = harness!();
    let _webhook = Webhook::start(&harness).await;
    let _running = harness.start_operator().await;
    harness.create("w", json!({"spec": {"mode": "calls"}})).await;
    let_the_usual_retries_pass(&harness).await;
    let [complaint] = harness.complaints().try_into().unwrap();
    assert_says!(
        complaint,
        "cannot make the map: admission webhook \"gate.example.com\" denied the request: no thanks"
    );
    assert_eq!((harness.journal().count("create w"), harness.json_events().await.len()), (1, 1));
    harness.set_spec("w", json!({"mode": "quiet"})).await;
    harness.until_recorded("w", "create/create").await;
}

#[tokio::test]
async fn a_denied_finalizer_removal_heals_once_the_webhook_goes() {
    let harness = harness!();
    let _running = harness.start_operator().await;
    harness.create("w", json!({"metadata": {"labels": {"deny": "403", "guarded": ""}}})).await;
    harness.until_recorded("w", "create/create").await;
    let webhook = Webhook::start(&harness).await;
    harness.widgets().delete("w").await.unwrap();
    harness.until_event("Denied").await;
    webhook.remove(&harness).await;
    // The server may call the webhook for a moment longer, so one more attempt may not be enough.
    until("the finalizer to be removed", async || {
        harness.advance(Duration::from_secs(20)).await.unwrap();
        harness.widgets().get("w").await.unwrap().is_none().then_some(())
    })
    .await
    .unwrap();
    assert_eq!((harness.journal().count("delete"), harness.complaints().len()), (1, 1));
}

#[tokio::test]
async fn an_unreachable_webhook_is_retried() {
    let harness = harness!();
    harness.create("w", json!({})).await;
    let webhook = Webhook::start(&harness).await;
    webhook.set_reachable(false);
    let _running = harness.start_operator().await;
    until("three attempts", async || (writes_to(&harness, "w").await >= 3).then_some(()))
        .await
        .unwrap();
    webhook.set_reachable(true);
    harness.until_recorded("w", "create/create").await;
    assert_says!(harness.complaints()[0], "failed calling webhook", "retrying");
    assert_eq!(harness.journal().count("create"), 1);
}

#[tokio::test]
async fn a_policys_denial_is_one_too() {
    let harness = harness!();
    harness.create("w", json!({"spec": {"size": 13}})).await;
    let (name, base) =
        (harness.namespace(), "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolic");
    let rules = json!([
        {
            "apiGroups": ["test.example.com"],
            "apiVersions": ["*"],
            "resources": ["widgets"],
            "operations": ["UPDATE"],
        },
    ]);
    let constraints = json!({
        "resourceRules": rules,
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": name}},
    });
    let policy = json!({
        "matchConstraints": constraints,
        "validations": [{"expression": "object.metadata.name != 'w'", "message": "unlucky"}],
    });
    harness
        .at(&format!("{base}ies"))
        .create(json!({"metadata": {"name": name}, "spec": policy}))
        .await
        .unwrap();
    harness
        .at(&format!("{base}ybindings"))
        .create(json!({
            "metadata": {"name": name},
            "spec": {"policyName": name, "validationActions": ["Deny"]},
        }))
        .await
        .unwrap();
    until("the policy to count", async || {
        harness
            .widgets()
            .patch("w?dryRun=All", json!({}))
            .await
            .err()
            .filter(|error| error.to_string().contains("unlucky"))
    })
    .await
    .unwrap();
    let _running = harness.start_operator().await;
    let_the_usual_retries_pass(&harness).await;
    assert_says!(harness.until_event("Denied").await["message"], name, "unlucky");
    assert_eq!(writes_to(&harness, "w").await, 1);
}
