//! What a test needs to talk to a control plane or a proxy: a token, a kubeconfig and a client.

use kube::{Client, Config, config::Kubeconfig};
use serde_json::{Value, json};

use crate::{Error, error::Doing};

/// 128 random bits in hexadecimal, for use as a bearer token.
pub(crate) fn random_token() -> Result<String, Error> {
    let random = ring::rand::generate(&ring::rand::SystemRandom::new()).doing("make a token")?;
    Ok(format!("{:032x}", u128::from_le_bytes(random.expose())))
}

/// A kubeconfig with one context. `cluster` has fields such as `server`, and `user` has fields such
/// as `token`.
pub(crate) fn kubeconfig(cluster: Value, user: Value) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "testkit",
        "contexts": [{"name": "testkit", "context": {"cluster": "testkit", "user": "testkit"}}],
        "clusters": [{"name": "testkit", "cluster": cluster}],
        "users": [{"name": "testkit", "user": user}],
    })
}

/// A client for the calling tokio runtime. It does not retry requests, and uses no HTTP proxy.
pub(crate) fn client(kubeconfig: Value) -> Result<Client, Error> {
    let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig).doing("read the kubeconfig")?;
    let mut config = Config::try_from(kubeconfig).doing("use the kubeconfig")?;
    // A retry would hide a fault that the test has injected.
    config.default_retry = false;
    // The server is on loopback, so a proxy from the environment must not be used.
    config.proxy_url = None;
    // With no list of CAs at all, kube would load those of the system, which no test needs.
    config.root_cert.get_or_insert_default();
    Ok(Client::try_from(config)?)
}
