//! Where a harness runs: a control plane of ours, or on request a cluster of the user's.

use std::sync::OnceLock;

use kube::{Client, Config, config::KubeConfigOptions};

use crate::{ControlPlane, Error, FaultProxy, error::Doing, plane};

#[derive(Clone, Debug, Default)]
pub(super) enum Wish {
    #[default]
    Shared,
    Own,
    Context(String),
}

pub(super) enum Cluster {
    Shared(&'static ControlPlane),
    Own(Box<ControlPlane>),
    Users(Client),
}

impl Cluster {
    pub(super) async fn get(wish: Wish) -> Result<Self, Error> {
        static SHARED: OnceLock<Result<ControlPlane, Error>> = OnceLock::new();
        let named = std::env::var("OPERATOR_TESTKIT_CONTEXT").ok().filter(|context| !context.is_empty());
        let builder = ControlPlane::builder().garbage_collection_if_available();
        match (wish, named) {
            (Wish::Context(context), _) | (Wish::Shared, Some(context)) => {
                let options = KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
                let config = Config::from_kubeconfig(&options)
                    .await
                    .doing(format_args!("use the context {context:?}"))?;
                Ok(Self::Users(Client::try_from(config)?))
            }
            (Wish::Shared, None) => builder.start_once_for_all(&SHARED).map(Self::Shared),
            (Wish::Own, _) => Ok(Self::Own(Box::new(builder.start().await?))),
        }
    }

    pub(super) fn plane(&self) -> Option<&ControlPlane> {
        match self {
            Self::Shared(plane) => Some(plane),
            Self::Own(plane) => Some(plane),
            Self::Users(_) => None,
        }
    }

    /// The test's client, and the proxy and the token for the operator.
    pub(super) async fn open(&self, account: &str) -> Result<(Client, FaultProxy, String), Error> {
        let plane = match self {
            Self::Shared(plane) => plane,
            Self::Own(plane) => &**plane,
            Self::Users(client) => {
                let password = plane::secret()?;
                return Ok((client.clone(), FaultProxy::lending(client.clone(), &password).await?, password));
            }
        };
        Ok((plane.client()?, FaultProxy::start(plane).await?, plane.user(account).await?.token().into()))
    }
}
