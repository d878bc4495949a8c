//! Opens the operator's session, through its `on::login` handler if it has one.

use std::time::Duration;

use futures::future::BoxFuture;
use operator_core::client::{
    CredentialSource, Credentials, Provider, Session,
    auth::{AuthError, Environment},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Error,
    extract::Context,
    handler::{States, callable::Callable, invoke},
    plan_mode,
    registry::{Function, Registry, registration::Attribute},
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) async fn log_in(
    registry: &Registry,
    states: &States,
    environment: Environment,
) -> Result<Session, Error> {
    let handler = registry.process_handlers(Attribute::Login).next();
    let source = handler.map(|function| Box::new(Login::new(function, states.clone())) as _);
    open_session(registry, environment, source).await
}

/// With no `source`, the credentials come from the kubeconfig or the pod's ServiceAccount.
pub(crate) async fn open_session(
    registry: &Registry,
    environment: Environment,
    source: Option<Box<dyn CredentialSource>>,
) -> Result<Session, Error> {
    let provider = Provider::new(environment, source, registry.name.as_str());
    Session::open(provider, plan_mode::switch()).await.map_err(|why| Error::Credentials(why.0))
}

/// An `on::login` handler.
struct Login {
    call: Callable,
    context: Context,
}

impl CredentialSource for Login {
    fn name(&self) -> &str {
        self.context.handler()
    }

    fn credentials(&self) -> BoxFuture<'_, Result<Credentials, AuthError>> {
        Box::pin(self.call())
    }
}

impl Login {
    fn new(function: &Function, states: States) -> Self {
        let mut call = function.call_without_cluster(states, None, CancellationToken::new());
        call.run.time_limit.get_or_insert(LOGIN_TIMEOUT);
        Self { call: function.registration.call.clone(), context: call.into() }
    }

    async fn call(&self) -> Result<Credentials, AuthError> {
        let returned =
            invoke(&self.call, &self.context).await.map_err(|fault| AuthError(fault.message))?;
        let credentials = returned.value.and_then(|value| value.downcast().ok());
        Ok(*credentials.ok_or_else(|| AuthError("it returned no credentials".into()))?)
    }
}
