//! Opens the operator's session with the API server.
//!
//! The credentials come from the program's `on::login` handler if it has one, and otherwise from
//! the kubeconfig or the pod's service account. The session calls the handler again whenever it
//! needs new credentials.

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

/// The time limit of an `on::login` handler that sets no `timeout`.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

/// Obtains the first credentials, and returns the session that uses and renews them.
pub(crate) async fn log_in(
    registry: &Registry,
    states: &States,
    environment: Environment,
) -> Result<Session, Error> {
    let handler = registry.process_handlers(Attribute::Login).next();
    let source = handler.map(|function| {
        Box::new(Login::new(function, states.clone())) as Box<dyn CredentialSource>
    });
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

/// An `on::login` handler, as a source of credentials.
struct Login {
    handler: Callable,
    context: Context,
}

impl CredentialSource for Login {
    fn name(&self) -> &str {
        self.context.handler()
    }

    fn credentials(&self) -> BoxFuture<'_, Result<Credentials, AuthError>> {
        Box::pin(self.call_handler())
    }
}

impl Login {
    fn new(function: &Function, states: States) -> Self {
        let mut call = function.call_without_cluster(states, None, CancellationToken::new());
        call.run.time_limit.get_or_insert(LOGIN_TIMEOUT);
        Self { handler: function.registration.call.clone(), context: call.into() }
    }

    async fn call_handler(&self) -> Result<Credentials, AuthError> {
        let returned =
            invoke(&self.handler, &self.context).await.map_err(|fault| AuthError(fault.message))?;
        match returned.value.and_then(|value| value.downcast::<Credentials>().ok()) {
            Some(credentials) => Ok(*credentials),
            None => Err(AuthError("it returned no credentials".into())),
        }
    }
}
