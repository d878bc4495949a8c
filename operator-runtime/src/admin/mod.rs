//! The commands that a person runs against a cluster: `doctor`, `inspect`, `retry`, `migrate` and `uninstall`.

mod adoptions;
mod amend;
pub(crate) mod doctor;
pub(crate) mod inspect;
pub(crate) mod migrate;
mod objects;
pub(crate) mod retry;
pub(crate) mod table;
pub(crate) mod uninstall;

use operator_core::failure::Failure;
use serde_json::Value;

use crate::{
    Error,
    client::{Api, auth::Environment},
    config::Config,
    handler::States,
    login,
    registry::Registry,
};

/// What a command found.
pub(crate) struct Report {
    pub(crate) text: String,
    pub(crate) json: Value,
    /// `false` if something needs a person's attention, or was refused.
    pub(crate) is_well: bool,
}

/// The operator's handlers and a login. Nothing is watched, and no handler runs but `on::login`.
pub(crate) struct CommandContext {
    config: Config,
    registry: Registry,
    api: Api,
}

impl CommandContext {
    pub(crate) async fn connect(
        config: Config,
        states: &States,
        environment: Environment,
    ) -> Result<Self, Error> {
        let registry = Registry::new(&config)?;
        let session = login::log_in(&registry, states, environment).await?;
        Ok(Self { api: Api::new(session.client(), Some(session), &config.name), config, registry })
    }

    fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }
}

fn cannot(what: impl std::fmt::Display) -> impl FnOnce(Failure) -> Error {
    move |failure| Error::Setup(format!("cannot {what}: {failure}"))
}

/// Prints to stderr, so that the result on stdout can be piped.
fn progress(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{line}");
}
