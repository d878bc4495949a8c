//! A plain client with 16 requests in flight. It makes the objects, plays the kubelet and the
//! Deployment controller, finds the server's ceiling, and checks the contenders' work:
//! `plain TASK COUNT [NUMBER]`.
//!
//! | Task | Its number is |
//! |---|---|
//! | `create`, `secrets`, `unrelated` | The bytes in each |
//! | `pods` | The first to make |
//! | `restart` | The Pods' new count of restarts |
//! | `rollout` | The replicas that are ready |
//! | `check` | How far each status is to be above its size |
//! | `patch` | |

mod pod;

use std::{
    error::Error,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash},
    process::ExitCode,
};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Client,
    api::{ListParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};

const THINGS: &str = "/apis/bench.example.com/v1/namespaces/default/things";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const PODS: &str = "/api/v1/namespaces/default/pods";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";

/// Hex digits that differ for each seed, so that no contender gains by compressing them.
fn noise(seed: impl Hash, length: usize) -> String {
    let word = |n: usize| {
        format!("{:016x}", BuildHasherDefault::<DefaultHasher>::default().hash_one((&seed, n)))
    };
    let mut text: String = (0..length.div_ceil(16)).map(word).collect();
    text.truncate(length);
    text
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |index: usize| arguments.get(index).map_or(Ok(0), |text| text.parse::<usize>());
    let (task, count, number) = (arguments.first().ok_or("name a task")?, number(1)?, number(2)?);

    let (client, things) = (Client::try_default().await?, Request::new(THINGS));
    if task == "check" {
        let list: Value = client.request(things.list(&ListParams::default())?).await?;
        let items = list["items"].as_array().into_iter().flatten();
        let wanted =
            |thing: &Value| thing["spec"]["size"].as_u64().map(|size| size + number as u64);
        let right = items.filter(|thing| thing["status"]["size"].as_u64() == wanted(thing)).count();
        return Ok(if right >= count { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let create = |path: &str, object: Value| {
        Request::new(path).create(&PostParams::default(), object.to_string().into())
    };
    let report = |path: &str, n: usize, status: Value| {
        Request::new(path).patch_subresource(
            "status",
            &format!("t{n}"),
            &PatchParams::default(),
            &Patch::Merge(status),
        )
    };
    let secret = |name: String| {
        create(
            SECRETS,
            json!({"metadata": {"name": name}, "stringData": {"key": noise(&name, number)}}),
        )
    };
    let requests = |n: usize| match &**task {
        "patch" => vec![report(THINGS, n, json!({"status": {"size": n}}))],
        "secrets" => vec![secret(format!("t{n}"))],
        "unrelated" => vec![secret(format!("unrelated-{n}"))],
        "pods" => {
            vec![
                create(PODS, pod::new(number + n)),
                report(PODS, number + n, pod::status(number + n, 0)),
            ]
        }
        "restart" => vec![report(PODS, n, pod::status(n, number))],
        "rollout" => {
            let status = json!({"observedGeneration": 1, "replicas": 3, "updatedReplicas": 3, "readyReplicas": number, "availableReplicas": number});
            vec![report(DEPLOYMENTS, n, json!({"status": status}))]
        }
        _ => {
            let (metadata, spec) =
                (json!({"name": format!("t{n}")}), json!({"size": n, "payload": noise(n, number)}));
            vec![create(
                THINGS,
                json!({"apiVersion": "bench.example.com/v1", "kind": "Thing", "metadata": metadata, "spec": spec}),
            )]
        }
    };
    let send = async |n| -> Result<(), Box<dyn Error>> {
        for request in requests(n) {
            client.request_text(request?).await?;
        }
        Ok(())
    };
    stream::iter(0..count).map(send).buffer_unordered(16).try_collect::<()>().await?;
    Ok(ExitCode::SUCCESS)
}
