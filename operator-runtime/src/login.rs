//! Logs in to the API server: when the operator starts, for a command that needs a cluster, and for
//! `Operator::connect`. The result is a [`Session`], through which requests are sent.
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

/// Obtains the first credentials, and returns the session that uses and renews them. `states` are
/// the values that the login handler can take as `State<T>`.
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

/// Opens a session with credentials from `source`. With no `source`, they come from the kubeconfig
/// or the pod's ServiceAccount. The testkit's operators log in that way even if they have a login
/// handler.
pub(crate) async fn open_session(
    registry: &Registry,
    environment: Environment,
    source: Option<Box<dyn CredentialSource>>,
) -> Result<Session, Error> {
    let provider = Provider::new(environment, source, registry.name.as_str());
    // The switch turns the session's writes into dry runs if the command is `plan`.
    let session = Session::open(provider, plan_mode::switch()).await;
    session.map_err(|AuthError(why)| Error::Credentials(why))
}

/// An `on::login` handler, as a source of credentials.
struct Login {
    handler: Callable,
    /// What the handler's arguments are extracted from. Every call uses the same context.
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
        // A login is for no object, and only its time limit ends it early.
        let no_object = None;
        let never_cancelled = CancellationToken::new();
        let mut call = function.call_without_cluster(states, no_object, never_cancelled);
        call.run.time_limit.get_or_insert(LOGIN_TIMEOUT);
        Self { handler: function.registration.call.clone(), context: call.into() }
    }

    async fn call_handler(&self) -> Result<Credentials, AuthError> {
        let returned =
            invoke(&self.handler, &self.context).await.map_err(|fault| AuthError(fault.message))?;
        // Handlers of all kinds return their value as an `Any`.
        match returned.value.and_then(|value| value.downcast::<Credentials>().ok()) {
            Some(credentials) => Ok(*credentials),
            None => Err(AuthError("it returned no credentials".into())),
        }
    }
}
