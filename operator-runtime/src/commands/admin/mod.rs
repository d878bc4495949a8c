//! The commands that a person runs against a cluster: `doctor`, `inspect`, `plan`, `retry`,
//! `rollout`, `check-crds`, `migrate` and `uninstall`.
//!
//! Each command is the operator's own binary, so it knows the operator's handlers and CRDs. It logs
//! in, lists what it needs, and ends. It starts no watch and takes no Lease, so it can run beside a
//! deployed operator.
//!
//! A command returns its result, and `cli` prints that result on stdout. Only progress is printed
//! here, on stderr.

mod amend;
pub(crate) mod check_crds;
mod crd;
pub(crate) mod doctor;
pub(crate) mod inspect;
pub(crate) mod migrate;
mod objects;
pub(crate) mod plan;
pub(crate) mod retry;
pub(crate) mod rollout;
pub(crate) mod table;
pub(crate) mod uninstall;
mod webhook_configuration;

use std::{fmt::Display, io::Write};

use operator_core::{
    client::{Api, Pages, Selection, auth::Environment},
    failure::Failure,
    resource::ResourceId,
};
use serde_json::Value;
use tokio::sync::OnceCell;

use crate::{
    Error,
    config::{Config, Namespaces},
    handler::States,
    login,
    registry::Registry,
};

/// The result of a command, in both output formats.
pub(crate) struct Report {
    /// What is printed by default.
    pub(crate) text: String,
    /// What `-o json` prints.
    pub(crate) json: Value,
    /// The command found a problem, or refused to act. This sets the exit code.
    pub(crate) needs_attention: bool,
}

/// What every command works with: the operator's settings, its handlers, and a client that has
/// logged in.
pub(crate) struct CommandContext {
    config: Config,
    registry: Registry,
    api: Api,
    /// The result of [`namespaces`](Self::namespaces), once a command has asked for it.
    namespaces: OnceCell<Namespaces>,
}

impl CommandContext {
    /// Checks the handlers and logs in. The only handler that this may call is `on::login`.
    pub(crate) async fn connect(
        config: Config,
        states: &States,
        environment: Environment,
    ) -> Result<Self, Error> {
        let registry = Registry::new(&config)?;
        let session = login::log_in(&registry, states, environment).await?;
        let api = Api::new(session, &config.name);
        Ok(Self { api, config, registry, namespaces: OnceCell::new() })
    }

    /// The operator's *scope*: the namespaces that it would watch with these flags.
    async fn namespaces(&self) -> Result<&Namespaces, Error> {
        let namespaces = self.namespaces.get_or_try_init(|| self.find_namespaces()).await;
        namespaces.map_err(cannot("list namespaces"))
    }

    /// Lists the cluster's namespaces only if the flags have a pattern or a label selector.
    async fn find_namespaces(&self) -> Result<Namespaces, Failure> {
        let filter = &self.config.namespaces;
        if let Some(fixed) = filter.fixed() {
            return Ok(fixed);
        }
        let selection = Selection {
            labels: filter.selector.clone(),
            metadata_only: true,
            ..Selection::default()
        };
        let mut pages = Pages::new(ResourceId::namespaces().collection_path(None), selection);
        let mut names = Vec::new();
        while let Some(page) = pages.fetch(&self.api).await? {
            for namespace in pages.read(&page)? {
                names.push(namespace.meta("name").into_owned());
            }
        }
        Ok(filter.among(names))
    }

    /// Whether the server says that there is no such namespace. Not every user of a command may
    /// read namespaces, so a failed request counts as "not missing".
    async fn is_namespace_missing(&self, name: &str) -> bool {
        matches!(self.has_namespace(name).await, Ok(false))
    }

    async fn has_namespace(&self, name: &str) -> Result<bool, Failure> {
        let path = ResourceId::namespaces().object_path(None, name);
        Ok(self.api.get_optional(&path).await?.is_some())
    }

    /// Where the operator is deployed: `--own-namespace`, or else the namespace of the login.
    fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }
}

/// For `map_err`: turns a failed request into the error "cannot `action`: ..".
fn cannot(action: impl Display) -> impl FnOnce(Failure) -> Error {
    move |failure| Error::request(action, failure)
}

/// Prints to stderr, so that the result on stdout can be piped.
fn progress(line: impl Display) {
    // Unlike `eprintln!`, this does not panic if stderr has been closed.
    let _ = writeln!(std::io::stderr(), "{line}");
}
