//! A plain client with 16 requests in flight. It makes the objects, finds the server's ceiling,
//! and checks the contenders' work: `plain create|secrets COUNT BYTES`, `plain patch|check COUNT`.

use std::{error::Error, process::ExitCode};

use futures::{StreamExt, TryStreamExt, stream};
use kube::{
    Client,
    api::{ListParams, Patch, PatchParams, PostParams},
    core::Request,
};
use serde_json::{Value, json};

const THINGS: &str = "/apis/bench.example.com/v1/namespaces/default/things";

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<ExitCode, Box<dyn Error>> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let number = |index: usize| arguments.get(index).map_or(Ok(0), |text| text.parse::<usize>());
    let (task, count, payload) =
        (arguments.first().ok_or("name a task")?, number(1)?, "x".repeat(number(2)?));
    let (client, things) = (Client::try_default().await?, Request::new(THINGS));
    if task == "check" {
        let list: Value = client.request(things.list(&ListParams::default())?).await?;
        let items = list["items"].as_array().into_iter().flatten();
        let right = items.filter(|thing| thing["status"]["size"] == thing["spec"]["size"]).count();
        return Ok(if right >= count { ExitCode::SUCCESS } else { ExitCode::FAILURE });
    }
    let request = |n: usize| {
        let (name, post) = (format!("t{n}"), PostParams::default());
        match &**task {
            "patch" => things.patch_subresource(
                "status",
                &name,
                &PatchParams::default(),
                &Patch::Merge(json!({"status": {"size": n}})),
            ),
            "secrets" => {
                let secret = json!({"metadata": {"name": name}, "stringData": {"key": payload}});
                Request::new("/api/v1/namespaces/default/secrets").create(&post, secret.to_string().into())
            }
            _ => {
                let spec = json!({"size": n, "payload": payload});
                let thing = json!({"apiVersion": "bench.example.com/v1", "kind": "Thing", "metadata": {"name": name}, "spec": spec});
                things.create(&post, thing.to_string().into())
            }
        }
    };
    let send =
        async |n| -> Result<(), Box<dyn Error>> { Ok(client.request_text(request(n)?).await.map(drop)?) };
    stream::iter(0..count).map(send).buffer_unordered(16).try_collect::<()>().await?;
    Ok(ExitCode::SUCCESS)
}
