//! What an operator's webhooks need from the harness: two waits around its start, and a clean-up.
//!
//! Before a restart, the harness waits for the webhook port to be free. After each start, it waits
//! until the API server calls the webhooks, so that the test's first write does not get past them.
//! When the harness is dropped, it removes the webhook configurations.

use kube::Client;
use serde_json::{Value, json};
use tokio::net::TcpStream;

use crate::{Error, Objects, until};

const CONFIGURATIONS: [&str; 2] = [
    "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations",
    "/apis/admissionregistration.k8s.io/v1/validatingwebhookconfigurations",
];
/// Where the probe of [`until_in_effect`] sends its dry runs. They go to the namespace `default`,
/// where the operator's own webhooks do not apply.
const DRY_RUN_POD_TEMPLATES: &str = "/api/v1/namespaces/default/podtemplates?dryRun=All";

/// Waits until the previous operator's webhook port is free. The port can stay open after that
/// operator has ended: if another test's thread is starting a process just then, the process holds
/// a copy of the listening socket until it calls `exec`.
pub(super) async fn until_closed(port: u16) -> Result<(), Error> {
    until(&format!("port {port} to be free for the webhooks"), async || {
        TcpStream::connect(("127.0.0.1", port)).await.is_err().then_some(())
    })
    .await
}

/// Waits until the API server calls the operator's webhooks.
///
/// The server begins to use a webhook configuration a moment after storing it, and takes up the
/// configurations of one kind in order. So this function adds a *probe*: a later configuration
/// whose webhook always fails, and which selects only one made-up PodTemplate. Once a dry run of
/// creating that PodTemplate fails, the probe is in use, and so is the operator's earlier
/// configuration.
pub(super) async fn until_in_effect(client: &Client, port: u16) -> Result<(), Error> {
    let templates = Objects::new(client.clone(), DRY_RUN_POD_TEMPLATES);
    for path in CONFIGURATIONS {
        let configurations = Objects::new(client.clone(), path);
        let name = format!("probe-{:x}.testkit.invalid", fastrand::u64(..));
        configurations.create(probe_configuration(&name, port)).await?;
        let waited = until("the API server to use the webhooks", async || {
            let error = templates.create(probe_template(&name)).await.err()?;
            error.to_string().contains("failed calling webhook").then_some(())
        })
        .await;
        configurations.delete(&name).await?;
        waited?;
    }
    Ok(())
}

fn probe_configuration(name: &str, port: u16) -> Value {
    let rule = json!({
        "apiGroups": [""],
        "apiVersions": ["v1"],
        "resources": ["podtemplates"],
        "operations": ["CREATE"],
    });
    let webhook = json!({
        "name": name,
        // The API server's call fails, because no `caBundle` lets it trust the certificate. The URL
        // has the operator's port, so that `remove_configurations` finds a probe that was left
        // behind.
        "clientConfig": {"url": format!("https://127.0.0.1:{port}/probe")},
        "rules": [rule],
        "objectSelector": {"matchLabels": {name: ""}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    });
    json!({"metadata": {"name": name}, "webhooks": [webhook]})
}

/// The only object that the probe of this name selects.
fn probe_template(name: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {name: ""}},
        "template": {"spec": {"containers": [{"name": "none", "image": "none"}]}},
    })
}

/// Deletes the configurations whose first webhook has a URL that begins with `url`.
pub(super) async fn remove_configurations(client: &Client, url: &str) -> Result<(), Error> {
    for path in CONFIGURATIONS {
        let configurations = Objects::new(client.clone(), path);
        for configuration in configurations.list().await? {
            if let Some(name) = configuration["metadata"]["name"].as_str()
                && let Some(target) = configuration["webhooks"][0]["clientConfig"]["url"].as_str()
                && target.starts_with(url)
            {
                configurations.delete(name).await?;
            }
        }
    }
    Ok(())
}
