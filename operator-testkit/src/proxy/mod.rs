//! A proxy between an operator and the real API server, which injects faults.
//!
//! A test points the operator at the proxy, and injects a [`Fault`] such as a refused connection or
//! a stalled watch. With no fault in force, each request and each reply passes unchanged.
//!
//! This file accepts connections. `forward.rs` takes a request to the server, and `relay.rs` brings
//! the body of the reply back.

mod forward;
mod relay;

use std::{net::SocketAddr, path::PathBuf, pin::pin, sync::Arc};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::Client;
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use self::forward::{Upstream, forward};
use crate::{ControlPlane, Error, Fault, Injected, User, error::Doing, fault::Faults, plane};

/// A plain-HTTP proxy on loopback. It passes bearer tokens on, so requests keep their user.
pub struct FaultProxy {
    address: SocketAddr,
    /// Where [`kubeconfig`](Self::kubeconfig) writes its files.
    folder: PathBuf,
    upstream: Upstream,
    /// The faults in force. It is a channel, so that a reply under way learns of each change.
    faults: watch::Sender<Faults>,
    /// A send on this channel [freezes](Self::freeze_connections) the connections that are open.
    freeze: watch::Sender<()>,
    /// The task that accepts connections. Dropping the set ends the task and its connections.
    _server: JoinSet<()>,
}

impl FaultProxy {
    /// Starts a proxy in front of `plane`, on the calling runtime.
    ///
    /// # Errors
    /// If no port is free.
    pub async fn start(plane: &ControlPlane) -> Result<Self, Error> {
        // The client has no credentials, so each request keeps its own.
        let client = plane::client(plane.kubeconfig_with(json!({})))?;
        let upstream = Upstream { client, required_authorization: None };
        Self::listen(upstream, plane.path(""), watch::Sender::default()).await
    }

    /// Starts a proxy that forwards requests with the credentials of `client`, for a test on the
    /// user's own cluster. Any local process can connect to the proxy, so it forwards only requests
    /// whose bearer token is `password`.
    pub(crate) async fn start_with_credentials(
        client: Client,
        password: &str,
    ) -> Result<Self, Error> {
        let required_authorization = Some(format!("Bearer {password}"));
        let upstream = Upstream { client, required_authorization };
        // A harness never has this proxy write a kubeconfig, so the proxy needs no folder.
        Self::listen(upstream, PathBuf::new(), watch::Sender::default()).await
    }

    /// The client that this proxy forwards requests with.
    pub(crate) fn upstream_client(&self) -> Client {
        self.upstream.client.clone()
    }

    /// Starts a second proxy, which has the same faults and forwards requests with `client`.
    pub(crate) async fn with_upstream_client(&self, client: Client) -> Result<Self, Error> {
        let upstream = Upstream { client, ..self.upstream.clone() };
        Self::listen(upstream, self.folder.clone(), self.faults.clone()).await
    }

    async fn listen(
        upstream: Upstream,
        folder: PathBuf,
        faults: watch::Sender<Faults>,
    ) -> Result<Self, Error> {
        let listener = TcpListener::bind("127.0.0.1:0").await.doing("listen on loopback")?;
        let address = listener.local_addr().doing("listen on loopback")?;
        let freeze = watch::Sender::default();
        let mut server = JoinSet::new();
        server.spawn(accept(listener, upstream.clone(), faults.clone(), freeze.clone()));
        Ok(Self { address, folder, upstream, faults, freeze, _server: server })
    }

    /// A client that goes through the proxy as `user`.
    ///
    /// # Errors
    /// If kube cannot build the client.
    pub fn client(&self, user: &User) -> Result<Client, Error> {
        plane::client(self.config(user.token()))
    }

    /// Writes a kubeconfig that goes through the proxy as `user`, and returns its path.
    ///
    /// # Errors
    /// If the file cannot be written.
    pub fn kubeconfig(&self, user: &User) -> Result<PathBuf, Error> {
        let path = self.folder.join(format!("proxy-{:x}.kubeconfig", fastrand::u64(..)));
        std::fs::write(&path, self.config(user.token()).to_string()).doing("write a kubeconfig")?;
        Ok(path)
    }

    /// The content of a kubeconfig that goes through the proxy with this bearer token.
    pub(crate) fn config(&self, token: &str) -> Value {
        let cluster = json!({"server": format!("http://{}", self.address)});
        plane::kubeconfig(cluster, json!({"token": token}))
    }

    /// Activates a fault. If several match a request, the earliest applies.
    pub fn inject(&self, fault: Fault) -> Injected {
        let fault = Arc::new(fault);
        self.faults.send_modify(|faults| faults.push(fault.clone()));
        Injected { fault, faults: self.faults.clone() }
    }

    /// Makes the connections that are open now carry nothing more, without closing them, as when a
    /// NAT forgets them. New connections work.
    pub fn freeze_connections(&self) {
        self.freeze.send_replace(());
    }
}

/// Serves each connection in a task of its own.
async fn accept(
    listener: TcpListener,
    upstream: Upstream,
    faults: watch::Sender<Faults>,
    freeze: watch::Sender<()>,
) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        connections.spawn(serve(stream, upstream.clone(), faults.subscribe(), freeze.subscribe()));
        // Forget the connections that have ended, so that the set does not grow.
        while connections.try_join_next().is_some() {}
    }
}

/// Serves the requests of one connection, until it ends or is frozen.
async fn serve(
    stream: TcpStream,
    upstream: Upstream,
    faults: watch::Receiver<Faults>,
    mut freeze: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let service = service_fn(|request| forward(request, upstream.clone(), faults.clone()));
    let mut connection =
        pin!(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        // A frozen connection is never polled again. It is not dropped either, so it stays open.
        _ = freeze.changed() => std::future::pending().await,
        _ = &mut connection => {}
    }
}
