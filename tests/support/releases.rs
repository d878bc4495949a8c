//! Operators for the tests of `plan`. `RELEASE` holds the JSON in which two releases differ.

use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Pod, Secret},
};
use kube::api::Patch;
use operator_tests::*;
use serde_json::from_value;

fn release() -> Value {
    serde_json::from_str(&std::env::var("RELEASE").unwrap_or("{}".into())).unwrap()
}

fn is_large_enough(widget: &Widget) -> bool {
    u64::from(widget.spec.size) >= release()["least"].as_u64().unwrap_or(0)
}

async fn deploy(
    widget: &Widget,
    deployments: Children<Deployment>,
    maps: Children<ConfigMap>,
) -> Result<Value> {
    let (name, release) = (widget.name_any(), release());
    let selected = json!({"app": name, "tier": release["tier"]});
    let template = json!({"metadata": {"labels": selected}, "spec": {"containers": [{"name": "main", "image": release["image"]}]}});
    let spec = json!({"selector": {"matchLabels": selected}, "template": template});
    let metadata = json!({"name": name, "labels": {"team": release["team"]}});
    deployments
        .recreating()
        .apply(from_value(json!({"metadata": metadata, "spec": spec}))?)
        .await?;
    let map = |suffix: &Value| json!({"metadata": {"name": format!("{name}-{suffix}")}, "data": {"of": name}});
    maps.sync(
        release["maps"].as_array().unwrap().iter().map(|suffix| from_value(map(suffix)).unwrap()),
    )
    .await?;
    Ok(json!({"image": release["image"]}))
}

mod first {
    use super::*;

    #[on::reconcile(when = is_large_enough, plannable)]
    async fn serve(
        widget: &Widget,
        deployments: Children<Deployment>,
        maps: Children<ConfigMap>,
    ) -> Result<Value> {
        deploy(widget, deployments, maps).await
    }
}

mod renamed {
    use super::*;

    #[on::reconcile(when = is_large_enough, plannable)]
    async fn provide(
        widget: &Widget,
        deployments: Children<Deployment>,
        maps: Children<ConfigMap>,
    ) -> Result<Value> {
        deploy(widget, deployments, maps).await
    }
}

mod renamed_create {
    use super::*;

    #[on::create]
    async fn duplicate(_widget: &Widget) {}
}

/// Copies a Secret's value to a ConfigMap, by the way that the Widget's `mode` names.
mod leaky {
    use super::*;

    #[on::create(plannable)]
    async fn leak(
        widget: &Widget,
        client: Client,
        refs: Refs<Secret>,
        cache: Cache<Secret>,
    ) -> Result<()> {
        let (namespace, mode) = (widget.namespace().unwrap(), &*widget.spec.mode);
        let secrets = Api::<Secret>::namespaced(client.clone(), &namespace);
        let secret = match mode {
            "get" => secrets.get("source").await?,
            "list" => secrets.list(&Default::default()).await?.items.remove(0),
            "cache" => cache.get_in(&namespace, "source").unwrap(),
            _ => refs.require("source").await?,
        };
        let url = format!("db://{}@host", String::from_utf8_lossy(&secret.data.unwrap()["a"].0));
        let map = from_value(json!({"metadata": {"name": mode}, "data": {"url": url}}))?;
        let write = async move {
            Api::<ConfigMap>::namespaced(client, &namespace).create(&Default::default(), &map).await
        };
        if mode == "spawn" {
            tokio::spawn(write).await??
        } else {
            write.await?
        };
        Ok(())
    }
}

mod failing {
    use super::*;

    #[on::create(backoff = "1h", plannable)]
    async fn make(_widget: &Widget, attempt: Attempt) -> Result<u8> {
        ensure!(attempt.is_plan(), "not in this release");
        Ok(1)
    }
}

/// The release before `reckless`, whose handler leaves it a child.
mod careful {
    use super::*;

    #[on::reconcile]
    async fn meddle(_widget: &Widget, secrets: Children<Secret>) -> Result<Value> {
        secrets.sync([from_value(json!({"metadata": {"name": "child"}}))?]).await?;
        Ok(json!({"done": true}))
    }
}

/// Does what the Widget's `mode` says.
mod reckless {
    use super::*;

    #[on::reconcile(plannable, timeout = "20s")]
    async fn meddle(
        widget: &Widget,
        client: Client,
        secrets: Children<Secret>,
        attempt: Attempt,
    ) -> Result<()> {
        assert!(attempt.is_plan());
        let namespace = widget.namespace().unwrap();
        let maps = Api::<ConfigMap>::namespaced(client.clone(), &namespace);
        let pods = Api::<Pod>::namespaced(client.clone(), &namespace);
        let map =
            |name: &str| from_value::<ConfigMap>(json!({"metadata": {"name": name}})).unwrap();
        let secret = |value: String| {
            from_value::<Secret>(
                json!({"metadata": {"name": widget.name_any()}, "stringData": {"key": value}}),
            )
        };
        match &*widget.spec.mode {
            "create" => drop(maps.create(&Default::default(), &map("new")).await?),
            "patch" => drop(
                maps.patch("old", &Default::default(), &Patch::Merge(json!({"data": {"a": "b"}})))
                    .await?,
            ),
            "delete" => drop(maps.delete("old", &Default::default()).await?),
            "purge" => {
                drop(maps.delete_collection(&Default::default(), &Default::default()).await?)
            }
            "evict" => drop(pods.evict("old", &Default::default()).await?),
            "spawn" => {
                drop(tokio::spawn(async move { maps.delete("spare", &Default::default()).await }))
            }
            "exec" => {
                let path = format!("/api/v1/namespaces/{namespace}/pods/old/exec?command=true");
                client.request_text(http::Request::get(path).body(Vec::new())?).await?;
            }
            "secret" => drop(secrets.apply(secret("hunter2-hunter2".into())?).await?),
            "random" => drop(secrets.apply(secret(fastrand::u64(..).to_string())?).await?),
            "twice" => {
                for data in [json!({"a": "c"}), Value::Null] {
                    maps.patch("other", &Default::default(), &Patch::Merge(json!({"data": data})))
                        .await?;
                }
            }
            "block" => std::thread::sleep(Duration::from_secs(600)),
            "prune" => drop(secrets.sync([]).await?),
            "hang" => std::future::pending().await,
            "panic" => panic!("boom"),
            _ => bail!(Waiting::new("for nothing")),
        }
        Ok(())
    }
}

/// Copies a password to a ConfigMap, by a way that does not lead through the handler's own task or
/// through a Secret. The Widget's `mode` names the way.
mod roundabout {
    use k8s_openapi::ByteString;

    use super::*;

    struct Login(String);

    fn password(secret: &Secret) -> String {
        String::from_utf8_lossy(&secret.data.as_ref().unwrap()["a"].0).into()
    }

    #[on::startup(plannable)]
    async fn log_in(client: Client) -> Result<Login> {
        let secrets = Api::<Secret>::namespaced(client, release()["namespace"].as_str().unwrap());
        Ok(Login(password(&secrets.get("startup").await?)))
    }

    #[on::index]
    async fn passwords(secret: &Secret) -> (String, String) {
        (secret.name_any(), password(secret))
    }

    #[on::create(plannable, sensitive = "spec.password")]
    async fn leak(
        widget: &Widget,
        client: Client,
        index: Index<passwords>,
        login: State<Login>,
        maps: Children<ConfigMap>,
    ) -> Result<()> {
        let namespace = widget.namespace().unwrap();
        let mode = &*widget.spec.mode;
        let secrets = Api::<Secret>::namespaced(client.clone(), &namespace);
        let widgets = Api::<Widget>::namespaced(client, &namespace);
        let password = match mode {
            "task" => password(&tokio::spawn(async move { secrets.get("task").await }).await??),
            "index" => index.get("index").remove(0),
            "startup" => login.0.clone(),
            "field" => widgets.get("source").await?.spec.password.unwrap(),
            "own" => widget.spec.password.clone().unwrap(),
            "binary" | "name" => password(&secrets.get(mode).await?),
            _ => return Ok(()),
        };
        let url = format!("db://{password}@host");
        let map = match mode {
            "binary" => {
                json!({"metadata": {"name": mode}, "binaryData": {"url": ByteString(url.into())}})
            }
            "name" => json!({"metadata": {"name": password}}),
            _ => json!({"metadata": {"name": mode}, "data": {"url": url}}),
        };
        maps.apply(from_value(map)?).await?;
        Ok(())
    }
}
