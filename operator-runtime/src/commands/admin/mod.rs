//! The commands that a person runs against a cluster: `doctor`, `inspect`, `plan`, `retry`,
//! `migrate` and `uninstall`.

mod amend;
pub(crate) mod doctor;
pub(crate) mod inspect;
pub(crate) mod migrate;
mod objects;
pub(crate) mod plan;
pub(crate) mod retry;
pub(crate) mod table;
pub(crate) mod uninstall;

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
    namespaces: OnceCell<Namespaces>,
}

impl CommandContext {
    pub(crate) async fn connect(
        config: Config,
        states: &States,
        environment: Environment,
    ) -> Result<Self, Error> {
        let registry = Registry::new(&config)?;
        let session = login::log_in(&registry, states, environment).await?;
        let (api, namespaces) = (Api::new(session, &config.name), OnceCell::new());
        Ok(Self { api, config, registry, namespaces })
    }

    /// The scope as it is now.
    async fn namespaces(&self) -> Result<&Namespaces, Error> {
        let filter = &self.config.namespaces;
        let find = async || {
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
            while let Some(body) = pages.fetch(&self.api).await? {
                names.extend(
                    pages.read(&body)?.iter().map(|namespace| namespace.meta("name").into_owned()),
                );
            }
            Ok(filter.among(names))
        };
        self.namespaces.get_or_try_init(find).await.map_err(cannot("list namespaces"))
    }

    fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }
}

fn cannot(what: impl std::fmt::Display) -> impl FnOnce(Failure) -> Error {
    move |failure| Error::request(what, failure)
}

/// Prints to stderr, so that the result on stdout can be piped.
fn progress(line: impl std::fmt::Display) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{line}");
}
