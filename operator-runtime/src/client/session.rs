//! The one way to the API server. Every request, the handlers' too, goes through a [`Session`].

use std::sync::Arc;

use http::{Request, Response};
use kube::{Client, client::Body};
use operator_core::failure::Failure;

use super::{
    Provider,
    batching::Batcher,
    body::{ReplyBody, boxed, transport_failure},
    dry_run::{DryRun, Server},
    renewal::LoggedIn,
};
use crate::Error;

/// A connection to one API server, as one user. Clones share it.
#[derive(Clone)]
pub(crate) struct Session {
    connection: Connection,
}

#[derive(Clone)]
enum Connection {
    /// We have logged in, and we manage the credentials and the sockets.
    LoggedIn(LoggedIn),
    /// The program has passed in its own client, which manages both.
    Given(Client),
}

impl Session {
    /// Obtains the first credentials from `provider`.
    pub(crate) async fn open(provider: Provider) -> Result<Self, Error> {
        let connection = Connection::LoggedIn(LoggedIn::open(provider).await?);
        Ok(Self { connection })
    }

    /// A session that sends every request through a client that the program has made.
    pub(crate) fn from_client(client: Client) -> Self {
        Self { connection: Connection::Given(client) }
    }

    /// A kube client that sends its requests through this session.
    pub(crate) fn client(&self) -> Client {
        if let Connection::Given(client) = &self.connection {
            return client.clone();
        }
        let session = self.clone();
        let send = move |request| {
            let session = session.clone();
            async move { session.send(request).await }
        };
        Client::new(tower::service_fn(send), self.default_namespace())
    }

    /// The namespace of the kubeconfig's context, or of the pod.
    fn default_namespace(&self) -> &str {
        match &self.connection {
            Connection::LoggedIn(login) => login.namespace(),
            Connection::Given(client) => client.default_namespace(),
        }
    }

    /// Where the server and the credentials were found. `None` for the program's own client.
    pub(crate) fn origin(&self) -> Option<&str> {
        self.login().map(LoggedIn::origin)
    }

    /// How often credentials were obtained, by outcome. Empty for the program's own client.
    #[cfg(feature = "metrics")]
    pub(crate) fn logins(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.login().into_iter().flat_map(LoggedIn::logins)
    }

    /// Replies can be read in batches only from sockets that we have opened.
    pub(super) fn batcher(&self) -> Option<&Arc<Batcher>> {
        self.login().map(|login| &login.batcher)
    }

    /// Makes later requests use new connections, if the connections are ours.
    pub(super) fn reconnect(&self) {
        if let Some(login) = self.login() {
            login.reconnect();
        }
    }

    pub(super) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        match DryRun::get() {
            Some(dry_run) if self.login().is_some() => Box::pin(dry_run.send(self, request)).await,
            _ => self.send_as_it_is(request).await,
        }
    }

    fn login(&self) -> Option<&LoggedIn> {
        match &self.connection {
            Connection::LoggedIn(login) => Some(login),
            Connection::Given(_) => None,
        }
    }
}

impl Server for Session {
    async fn send_as_it_is(&self, request: Request<Body>) -> Result<Response<ReplyBody>, Failure> {
        match &self.connection {
            Connection::LoggedIn(login) => login.send(request).await,
            Connection::Given(client) => match client.send(request).await {
                Ok(response) => Ok(response.map(boxed)),
                Err(error) => Err(transport_failure(&error)),
            },
        }
    }
}
