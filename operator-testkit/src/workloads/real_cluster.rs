//! What `Workloads::succeed` and `Workloads::fail` do on the user's own cluster. Nothing is
//! simulated there, since the simulated controllers would fight the real controllers. So `succeed`
//! only waits for the workload to become ready, and `fail` returns an error.

use kube::Client;
use operator_runtime::Readiness;

use super::kind::Kind;
use crate::{Error, Objects, until};

pub(super) async fn until_ready(
    client: &Client,
    namespace: &str,
    kind: Kind,
    name: &str,
) -> Result<(), Error> {
    let workloads = Objects::new(client.clone(), kind.path(namespace));
    let is_ready = async || {
        let workload = workloads.get(name).await.ok()??;
        Readiness::of(&workload).is_ready().then_some(())
    };
    until(&format!("the cluster to make the {kind} {name} ready"), is_ready).await
}

pub(super) fn cannot_fail(kind: Kind, name: &str) -> Error {
    Error::Other(format!(
        "cannot make the {kind} {name} fail, since real nodes run it in a cluster of your own; give \
         it an image that fails"
    ))
}
