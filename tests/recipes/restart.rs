use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use operator_runtime::{prelude::*, workloads::restart_on};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Frontend", namespaced)]
struct FrontendSpec {
    image: String,
    secret: String,
}

#[on::reconcile(plannable)]
async fn serve(
    frontend: &Frontend,
    secrets: Refs<Secret>,
    deployments: Children<Deployment>,
) -> Result<()> {
    let FrontendSpec { image, secret } = &frontend.spec;
    let web = json!({"name": "web", "image": image, "envFrom": [{"secretRef": {"name": secret}}]});
    let labels = json!({"example.com/frontend": frontend.name_any()});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [web]}});
    let mut template = serde_json::from_value(template)?;
    restart_on(&mut template, &secrets.require(secret).await?);

    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let wanted =
        serde_json::from_value(json!({"metadata": {"name": frontend.name_any()}, "spec": spec}))?;
    deployments.apply(wanted).await?;
    Ok(())
}

fn operator() -> Operator {
    Operator::new("frontends.example.com").crd::<Frontend>()
}
