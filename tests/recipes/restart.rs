use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};
use operator_runtime::prelude::*;
use ring::digest::{SHA256, digest};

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
    let data = serde_json::to_vec(&secrets.require(secret).await?.data)?;
    let checksum: String =
        digest(&SHA256, &data).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();

    let web = json!({"name": "web", "image": image, "envFrom": [{"secretRef": {"name": secret}}]});
    let labels = json!({"example.com/frontend": frontend.name_any()});
    let template = json!({
        "metadata": {"labels": labels, "annotations": {"example.com/checksum": checksum}},
        "spec": {"containers": [web]},
    });
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let wanted =
        serde_json::from_value(json!({"metadata": {"name": frontend.name_any()}, "spec": spec}))?;
    deployments.apply(wanted).await?;
    Ok(())
}

fn operator() -> Operator {
    Operator::new("frontends.example.com").crd::<Frontend>()
}
