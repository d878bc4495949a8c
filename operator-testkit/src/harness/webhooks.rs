//! The waits around an operator's start that its webhooks need.

use kube::Client;
use serde_json::json;
use tokio::net::TcpStream;

use crate::{Error, Objects, until};

pub(super) const KINDS: [&str; 2] = ["mutating", "validating"];

pub(super) fn configurations(client: &Client, kind: &str) -> Objects {
    Objects::new(
        client.clone(),
        format!("/apis/admissionregistration.k8s.io/v1/{kind}webhookconfigurations"),
    )
}

/// A process that another thread is starting holds a copy of the last run's listener until it calls
/// `exec`.
pub(super) async fn until_closed(port: u16) -> Result<(), Error> {
    let is_closed = async || TcpStream::connect(("127.0.0.1", port)).await.is_err().then_some(());
    until(&format!("port {port} to be free for the webhooks"), is_closed).await
}

/// The API server uses a configuration a moment after it has stored it. It takes those of one kind
/// in order, so once it uses a new one, which fails only our own dry run, it uses the operator's
/// too.
pub(super) async fn until_in_effect(client: &Client, port: u16) -> Result<(), Error> {
    // In `default`, where the operator's webhooks do not apply.
    let templates =
        Objects::new(client.clone(), "/api/v1/namespaces/default/podtemplates?dryRun=All");
    for kind in KINDS {
        let name = format!("probe-{:x}.testkit.invalid", fastrand::u64(..));
        let (all, labels) = (configurations(client, kind), json!({&name: ""}));
        let webhook = json!({
            "name": name,
            // With no CA the call fails. By this URL the harness finds one that is left behind.
            "clientConfig": {"url": format!("https://127.0.0.1:{port}/probe")},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["podtemplates"], "operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": labels},
            "sideEffects": "None",
            "admissionReviewVersions": ["v1"],
        });
        let template = json!({
            "metadata": {"name": name, "labels": labels},
            "template": {"spec": {"containers": [{"name": "none", "image": "none"}]}},
        });
        all.create(json!({"metadata": {"name": name}, "webhooks": [webhook]})).await?;
        let is_used = async || {
            let error = templates.create(template.clone()).await.err()?;
            error.to_string().contains("failed calling webhook").then_some(())
        };
        let waited = until("the API server to use the webhooks", is_used).await;
        all.delete(&name).await?;
        waited?;
    }
    Ok(())
}
