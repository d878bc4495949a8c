//! A plain client that keeps 16 requests in flight. It makes the benchmark's objects, stands in for
//! the kubelet and the Deployment controller, and checks the contenders' work.
//!
//! `plain TASK COUNT [NUMBER]` does a task for `COUNT` objects, named `t0`, `t1` and so on.
//!
//! | Task | What it does |
//! |---|---|
//! | `create` | Creates Things with a payload of `NUMBER` bytes. |
//! | `secrets` | Creates Secrets of `NUMBER` bytes. |
//! | `unrelated` | Creates such Secrets under other names than the Things have. |
//! | `pods` | Creates running Pods, numbered from `NUMBER` on. |
//! | `restart` | Sets each Pod's restart count to `NUMBER`. |
//! | `rollout` | Sets each Deployment's ready replicas to `NUMBER`. |
//! | `patch` | Writes each Thing's status, to show how fast the server can take such writes. |
//! | `check` | Fails unless `COUNT` Things have their size plus `NUMBER` in their status. |

mod noise;
mod pod;
#[path = "../thing.rs"]
mod thing;

use std::{error::Error, process::ExitCode};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Client,
    api::{ListParams, ObjectList, Patch, PatchParams, PostParams},
    core::Request,
};
use noise::noise;
use serde_json::{Value, json};
use thing::Thing;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const IN_FLIGHT: usize = 16;
const THINGS: &str = "/apis/bench.example.com/v1/namespaces/default/things";
const SECRETS: &str = "/api/v1/namespaces/default/secrets";
const PODS: &str = "/api/v1/namespaces/default/pods";
const DEPLOYMENTS: &str = "/apis/apps/v1/namespaces/default/deployments";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode> {
    let mut arguments = std::env::args().skip(1);
    let task = arguments.next().ok_or("name a task")?;
    let count: usize = arguments.next().ok_or("give a count")?.parse()?;
    let number: usize = match arguments.next() {
        Some(text) => text.parse()?,
        None => 0,
    };

    let client = Client::try_default().await?;
    if task == "check" {
        let right = count_right_statuses(&client, number.try_into()?).await?;
        return Ok(if right >= count { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    stream::iter(0..count)
        .map(|index| write_object(&client, &task, index, number))
        .buffer_unordered(IN_FLIGHT)
        .try_collect::<()>()
        .await?;
    Ok(ExitCode::SUCCESS)
}

/// How many Things have their size plus `surplus` in their status.
async fn count_right_statuses(client: &Client, surplus: u32) -> Result<usize> {
    let request = Request::new(THINGS).list(&ListParams::default())?;
    let things: ObjectList<Thing> = client.request(request).await?;
    let right = things.iter().filter(|thing| {
        thing.status.as_ref().is_some_and(|status| status.size == thing.spec.size + surplus)
    });
    Ok(right.count())
}

/// Does `task` for the object at `index`.
async fn write_object(client: &Client, task: &str, index: usize, number: usize) -> Result<()> {
    match task {
        "create" => create(client, THINGS, new_thing(index, number)).await,
        "secrets" => create(client, SECRETS, new_secret(&format!("t{index}"), number)).await,
        "unrelated" => {
            create(client, SECRETS, new_secret(&format!("unrelated-{index}"), number)).await
        }
        "pods" => {
            let index = number + index;
            create(client, PODS, pod::new(index)).await?;
            patch_status(client, PODS, index, pod::status(index, 0)).await
        }
        "restart" => patch_status(client, PODS, index, pod::status(index, number)).await,
        "rollout" => patch_status(client, DEPLOYMENTS, index, rollout_status(number)).await,
        "patch" => patch_status(client, THINGS, index, json!({"status": {"size": index}})).await,
        _ => Err(format!("{task:?} is not a task").into()),
    }
}

async fn create(client: &Client, collection: &str, object: Value) -> Result<()> {
    let body = object.to_string().into();
    client.request_text(Request::new(collection).create(&PostParams::default(), body)?).await?;
    Ok(())
}

async fn patch_status(client: &Client, collection: &str, index: usize, patch: Value) -> Result<()> {
    let request = Request::new(collection).patch_subresource(
        "status",
        &format!("t{index}"),
        &PatchParams::default(),
        &Patch::Merge(patch),
    )?;
    client.request_text(request).await?;
    Ok(())
}

fn new_thing(index: usize, payload_bytes: usize) -> Value {
    json!({
        "apiVersion": "bench.example.com/v1",
        "kind": "Thing",
        "metadata": {"name": format!("t{index}")},
        "spec": {"size": index, "payload": noise(index, payload_bytes)},
    })
}

fn new_secret(name: &str, bytes: usize) -> Value {
    json!({"metadata": {"name": name}, "stringData": {"key": noise(name, bytes)}})
}

fn rollout_status(ready_replicas: usize) -> Value {
    json!({"status": {
        "observedGeneration": 1,
        "replicas": 3,
        "updatedReplicas": 3,
        "readyReplicas": ready_replicas,
        "availableReplicas": ready_replicas,
    }})
}
