//! Opens the operator's session, through its `on::login` handler if it has one.

use std::time::Duration;

use crate::{
    client::{Credentials, auth::AuthError},
    extract::Context,
    handler::{Call, States, callable::Callable, invoke},
    registry::Function,
};

const LOGIN_TIMEOUT: Duration = Duration::from_secs(30);

/// An `on::login` handler.
pub(crate) struct Login {
    pub(crate) call: Callable,
    pub(crate) context: Context,
}

impl Login {
    pub(crate) fn new(function: &Function, states: States) -> Self {
        let mut call: Call = Context::bare(states, function, None);
        call.run.time_limit.get_or_insert(LOGIN_TIMEOUT);
        Self { call: function.entry.call.clone(), context: call.into() }
    }

    pub(crate) async fn credentials(&self) -> Result<Credentials, AuthError> {
        let returned = invoke(&self.call, &self.context).await.map_err(|fault| AuthError(fault.message))?;
        let credentials = returned.value.and_then(|value| value.downcast().ok());
        credentials
            .map(|credentials| *credentials)
            .ok_or_else(|| AuthError("it returned no credentials".into()))
    }
}
