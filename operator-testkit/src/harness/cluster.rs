//! The cluster that a harness uses: a testkit control plane, or on request the user's own cluster.
//!
//! The builder turns the test's [`ClusterChoice`] into a [`Cluster`]. A *plane* is a
//! [`ControlPlane`]: the etcd and kube-apiserver that the testkit runs.

use std::{
    borrow::Borrow,
    fmt,
    sync::{Arc, OnceLock},
    time::Duration,
};

use kube::{Client, Config, config::KubeConfigOptions};

use super::webhooks;
use crate::{ControlPlane, Error, FaultProxy, User, error::Doing, plane};

/// Names a context of the user's kubeconfig, to be used in place of the shared control plane.
const CONTEXT_VARIABLE: &str = "OPERATOR_TESTKIT_CONTEXT";
const CLEAN_UP_TIMEOUT: Duration = Duration::from_secs(10);

/// The cluster that a test asks for.
#[derive(Clone, Debug, Default)]
pub(super) enum ClusterChoice {
    /// The control plane that the harnesses of this process share, unless the environment names a
    /// context.
    #[default]
    Shared,
    /// A control plane that starts and ends with the harness.
    Own,
    /// A control plane that the test has started.
    Given(SharedPlane),
    /// A context of the user's kubeconfig.
    Context(String),
}

/// A control plane that other tests or harnesses may use too. `Borrow` lets it hold a `&'static
/// ControlPlane`, an `Arc<ControlPlane>` or the control plane itself.
#[derive(Clone)]
pub(super) struct SharedPlane(Arc<dyn Borrow<ControlPlane> + Send + Sync>);

impl SharedPlane {
    pub(super) fn new(plane: impl Borrow<ControlPlane> + Send + Sync + 'static) -> Self {
        Self(Arc::new(plane))
    }

    fn get(&self) -> &ControlPlane {
        (*self.0).borrow()
    }
}

impl fmt::Debug for SharedPlane {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.get().url())
    }
}

/// The cluster that a harness has got.
pub(super) enum Cluster {
    /// A control plane that may outlive the harness.
    Shared(SharedPlane),
    /// A control plane that ends with the harness.
    Own(Box<ControlPlane>),
    /// The user's own cluster.
    External(Box<Config>),
}

/// How the operator identifies itself to the harness's proxy.
pub(super) enum OperatorLogin {
    /// The proxy passes this ServiceAccount's token on to the control plane.
    ServiceAccount(Box<User>),
    /// The proxy checks this password, and then uses the credentials of the user's kubeconfig.
    ProxyPassword(String),
}

impl OperatorLogin {
    pub(super) fn token(&self) -> &str {
        match self {
            Self::ServiceAccount(user) => user.token(),
            Self::ProxyPassword(password) => password,
        }
    }
}

impl Cluster {
    /// Starts or finds the cluster that `choice` asks for.
    pub(super) async fn get(choice: ClusterChoice) -> Result<Self, Error> {
        static SHARED: OnceLock<Result<ControlPlane, Error>> = OnceLock::new();
        let builder = ControlPlane::builder().garbage_collection_if_available();
        match choice {
            ClusterChoice::Own => Ok(Self::Own(Box::new(builder.start().await?))),
            ClusterChoice::Given(plane) => Ok(Self::Shared(plane)),
            ClusterChoice::Context(context) => Self::of_context(context).await,
            ClusterChoice::Shared => match std::env::var(CONTEXT_VARIABLE) {
                Ok(context) if !context.is_empty() => Self::of_context(context).await,
                _ => Ok(Self::Shared(SharedPlane::new(builder.start_once_for_all(&SHARED)?))),
            },
        }
    }

    async fn of_context(context: String) -> Result<Self, Error> {
        let options = KubeConfigOptions { context: Some(context.clone()), ..Default::default() };
        let config = Config::from_kubeconfig(&options).await;
        let config = config.doing(format_args!("use the context {context:?}"))?;
        Ok(Self::External(Box::new(config)))
    }

    /// The testkit's control plane, or `None` if the harness uses the user's own cluster.
    pub(super) fn plane(&self) -> Option<&ControlPlane> {
        match self {
            Self::Shared(plane) => Some(plane.get()),
            Self::Own(plane) => Some(plane),
            Self::External(_) => None,
        }
    }

    /// A new client for the calling tokio runtime. It logs in as the control plane's administrator,
    /// or on the user's own cluster with the user's credentials.
    pub(super) fn admin_client(&self) -> Result<Client, Error> {
        match self {
            Self::Shared(plane) => plane.get().client(),
            Self::Own(plane) => plane.client(),
            Self::External(config) => Ok(Client::try_from((**config).clone())?),
        }
    }

    /// Starts the fault proxy through which the operator reaches the cluster. On a control plane,
    /// it also makes the ServiceAccount `account` for the operator. On the user's own cluster it
    /// makes no account, and the proxy uses the user's credentials.
    pub(super) async fn start_proxy(
        &self,
        account: &str,
    ) -> Result<(FaultProxy, OperatorLogin), Error> {
        if let Some(plane) = self.plane() {
            let user = plane.user(account).await?;
            let proxy = FaultProxy::start(plane).await?;
            return Ok((proxy, OperatorLogin::ServiceAccount(Box::new(user))));
        }
        let password = plane::random_token()?;
        let proxy = FaultProxy::start_with_credentials(self.admin_client()?, &password).await?;
        Ok((proxy, OperatorLogin::ProxyPassword(password)))
    }

    /// Removes the webhook configurations that point to `url`. `Drop` calls this method and cannot
    /// await, so the requests run on another thread while the caller blocks.
    pub(super) fn remove_webhooks(&self, url: &str) {
        if matches!(self, Self::Own(_)) {
            // The control plane is about to end too.
            return;
        }
        // Errors are ignored. If the cluster is unreachable, leftover webhooks cannot break a later
        // test.
        let _ = std::thread::scope(|scope| scope.spawn(|| self.block_on_removal(url)).join());
    }

    fn block_on_removal(&self, url: &str) -> Result<(), Error> {
        plane::runtime()?.block_on(async {
            let client = self.admin_client()?;
            let removal = webhooks::remove_configurations(&client, url);
            tokio::time::timeout(CLEAN_UP_TIMEOUT, removal).await.doing("remove the webhooks")?
        })
    }
}
