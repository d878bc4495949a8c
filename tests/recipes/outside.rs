use std::{io::ErrorKind, path::PathBuf};

use operator_runtime::prelude::*;

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "example.com", version = "v1", kind = "Share", namespaced)]
struct ShareSpec {
    description: String,
}

/// Where the file server is mounted.
struct Root(PathBuf);

fn folder(share: &Share, root: &Root) -> Result<PathBuf> {
    Ok(root.0.join(share.uid().context("the Share has no UID")?))
}

#[on::create]
#[on::update(field = "spec.description")]
async fn provide(share: &Share, root: State<Root>) -> Result<()> {
    let folder = folder(share, &root)?;
    tokio::fs::create_dir_all(&folder).await?;
    Ok(tokio::fs::write(folder.join("README"), &share.spec.description).await?)
}

#[on::delete]
async fn remove(share: &Share, root: State<Root>) -> Result<()> {
    match tokio::fs::remove_dir_all(folder(share, &root)?).await {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        removed => Ok(removed?),
    }
}

fn operator() -> Operator {
    Operator::new("shares.example.com").crd::<Share>().state(Root("/mnt/shares".into()))
}
