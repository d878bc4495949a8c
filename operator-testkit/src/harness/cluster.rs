//! The cluster that a harness uses: a testkit control plane, or on request the user's own cluster.

use std::sync::OnceLock;

use kube::{Client, Config, config::KubeConfigOptions};

use super::webhooks;
use crate::{ControlPlane, Error, FaultProxy, error::Doing, plane};

#[derive(Clone, Debug, Default)]
pub(super) enum ClusterChoice {
    #[default]
    Shared,
    Own,
    Context(String),
}

pub(super) enum Cluster {
    Shared(&'static ControlPlane),
    Own(Box<ControlPlane>),
    Users(Box<Config>),
}

impl Cluster {
    pub(super) async fn get(choice: ClusterChoice) -> Result<Self, Error> {
        static SHARED: OnceLock<Result<ControlPlane, Error>> = OnceLock::new();
        let named =
            std::env::var("OPERATOR_TESTKIT_CONTEXT").ok().filter(|context| !context.is_empty());
        let builder = ControlPlane::builder().garbage_collection_if_available();
        match (choice, named) {
            (ClusterChoice::Context(context), _) | (ClusterChoice::Shared, Some(context)) => {
                let options =
                    KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
                let config = Config::from_kubeconfig(&options).await;
                Ok(Self::Users(config.doing(format_args!("use the context {context:?}"))?.into()))
            }
            (ClusterChoice::Shared, None) => builder.start_once_for_all(&SHARED).map(Self::Shared),
            (ClusterChoice::Own, _) => Ok(Self::Own(Box::new(builder.start().await?))),
        }
    }

    pub(super) fn plane(&self) -> Option<&ControlPlane> {
        match self {
            Self::Shared(plane) => Some(plane),
            Self::Own(plane) => Some(plane),
            Self::Users(_) => None,
        }
    }

    /// Removes the webhook configurations that point to `url`. It blocks on its own thread, so
    /// `Drop` can call it.
    pub(super) fn remove_webhooks(&self, url: &str) {
        let remove = async {
            let client = match self {
                Self::Shared(plane) => plane.client()?,
                Self::Own(_) => return Ok(()),
                Self::Users(config) => Client::try_from((**config).clone())?,
            };
            for kind in webhooks::KINDS {
                let all = webhooks::configurations(&client, kind);
                for found in all.list().await? {
                    let target = found["webhooks"][0]["clientConfig"]["url"].as_str();
                    if target.is_some_and(|target| target.starts_with(url)) {
                        all.delete(found["metadata"]["name"].as_str().unwrap_or_default()).await?;
                    }
                }
            }
            Ok::<_, Error>(())
        };
        let limited =
            async { tokio::time::timeout(std::time::Duration::from_secs(10), remove).await };
        let run = || plane::runtime().map(|runtime| runtime.block_on(limited));
        // Errors are ignored: if the cluster is unreachable, leftover webhooks cannot break a later
        // test.
        let _ = std::thread::scope(|scope| scope.spawn(run).join());
    }

    /// The test's client, and the proxy and the token for the operator.
    pub(super) async fn open(&self, account: &str) -> Result<(Client, FaultProxy, String), Error> {
        let plane = match self {
            Self::Shared(plane) => plane,
            Self::Own(plane) => &**plane,
            Self::Users(config) => {
                let (client, password) = (Client::try_from((**config).clone())?, plane::secret()?);
                return Ok((
                    client.clone(),
                    FaultProxy::lending(client.clone(), &password).await?,
                    password,
                ));
            }
        };
        Ok((
            plane.client()?,
            FaultProxy::start(plane).await?,
            plane.user(account).await?.token().into(),
        ))
    }
}
