//! What the tasks of a running operator share.

use std::sync::{Arc, atomic::AtomicBool};

use tokio_util::sync::CancellationToken;

use crate::{
    client::Api,
    cluster::{Poster, Watched},
    config::Config,
    handler::{CallHook, States},
    health::Health,
    ownership::Tenure,
    registry::Blueprint,
    store::Queue,
};

pub(crate) struct Engine {
    pub(crate) blueprint: Blueprint,
    pub(crate) config: Config,
    pub(crate) api: Api,
    pub(crate) states: States,
    pub(crate) queue: Queue,
    pub(crate) poster: Arc<Poster>,
    pub(crate) health: Arc<Health>,
    /// Our user name, once the server has said it.
    pub(crate) known_as: tokio::sync::watch::Sender<Option<String>>,
    /// No handler starts any more, and those that run are told.
    pub(crate) stopping: CancellationToken,
    pub(crate) tenure: Tenure,
    /// It has been said that objects carry kopf's marks.
    pub(crate) kopf_noticed: AtomicBool,
    pub(crate) on_call: Option<CallHook>,
}

impl Engine {
    pub(crate) fn new(
        blueprint: Blueprint,
        config: Config,
        api: Api,
        states: States,
        health: Arc<Health>,
        on_call: Option<CallHook>,
    ) -> Arc<Self> {
        Arc::new(Self {
            queue: Queue::default(),
            poster: Arc::new(Poster::new(config.events)),
            known_as: Default::default(),
            stopping: CancellationToken::new(),
            tenure: Tenure::new(config.election),
            kopf_noticed: AtomicBool::new(false),
            blueprint,
            config,
            api,
            states,
            health,
            on_call,
        })
    }

    /// Where its Leases and its webhooks' Service are.
    pub(crate) fn own_namespace(&self) -> &str {
        self.config.own_namespace.as_deref().unwrap_or(self.api.client().default_namespace())
    }

    /// Whether all that a resource's handlers read has been listed.
    pub(crate) fn is_ready_for(&self, watched: &Watched) -> bool {
        watched.depends_on.iter().all(|index| self.blueprint.resources[*index].is_complete())
    }
}
