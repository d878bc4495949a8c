//! A proxy between an operator and the real API server, which injects faults.

use std::{io, net::SocketAddr, path::PathBuf, sync::Arc};

use bytes::{Bytes, BytesMut};
use futures::stream;
use http::{Request, Response, header};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    body::{Frame, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::TokioIo;
use kube::{Client, client::Body};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    task::JoinSet,
};

use crate::{
    ControlPlane, Error, Fault, Injected, Proxied, User, error::Doing, fault::Action, plane,
};

type Faults = Vec<Arc<Fault>>;
type ReplyBody = UnsyncBoxBody<Bytes, io::Error>;

#[derive(Clone)]
struct Upstream {
    client: Client,
    password: Option<String>,
}

/// A plain-HTTP proxy on loopback. It passes bearer tokens on, so requests keep their user.
pub struct FaultProxy {
    address: SocketAddr,
    folder: PathBuf,
    upstream: Upstream,
    faults: watch::Sender<Faults>,
    freeze: watch::Sender<()>,
    _server: JoinSet<()>,
}

impl FaultProxy {
    /// Starts one in front of `plane`, on the calling runtime.
    ///
    /// # Errors
    /// If no port is free.
    pub async fn start(plane: &ControlPlane) -> Result<Self, Error> {
        let client = plane::client(plane.kubeconfig_with(json!({})))?;
        Self::before(Upstream { client, password: None }, plane.path(""), watch::Sender::default())
            .await
    }

    /// Forwards with the credentials of `client`, but only requests whose bearer token is
    /// `password`.
    pub(crate) async fn lending(client: Client, password: &str) -> Result<Self, Error> {
        Self::before(
            Upstream { client, password: Some(format!("Bearer {password}")) },
            PathBuf::new(),
            watch::Sender::default(),
        )
        .await
    }

    /// The client that this proxy forwards requests with.
    pub(crate) fn upstream_client(&self) -> Client {
        self.upstream.client.clone()
    }

    /// A second proxy, which has the same faults and forwards requests with `client`.
    pub(crate) async fn with_upstream_client(&self, client: Client) -> Result<Self, Error> {
        let upstream = Upstream { client, password: self.upstream.password.clone() };
        Self::before(upstream, self.folder.clone(), self.faults.clone()).await
    }

    async fn before(
        upstream: Upstream,
        folder: PathBuf,
        faults: watch::Sender<Faults>,
    ) -> Result<Self, Error> {
        let listener = TcpListener::bind("127.0.0.1:0").await.doing("listen on loopback")?;
        let address = listener.local_addr().doing("listen on loopback")?;
        let freeze = watch::Sender::default();
        let servers_upstream = upstream.clone();
        let (rules, frozen) = (faults.clone(), freeze.clone());
        let mut server = JoinSet::new();
        server.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                connections.spawn(serve(
                    stream,
                    servers_upstream.clone(),
                    rules.subscribe(),
                    frozen.subscribe(),
                ));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { address, folder, upstream, faults, freeze, _server: server })
    }

    /// A client that goes through the proxy as `user`.
    ///
    /// # Errors
    /// If kube cannot build one.
    pub fn client(&self, user: &User) -> Result<Client, Error> {
        plane::client(self.config(user.token()))
    }

    /// A kubeconfig that goes through the proxy as `user`.
    ///
    /// # Errors
    /// If it cannot be written.
    pub fn kubeconfig(&self, user: &User) -> Result<PathBuf, Error> {
        let path = self.folder.join(format!("proxy-{:x}.kubeconfig", fastrand::u64(..)));
        std::fs::write(&path, self.config(user.token()).to_string()).doing("write a kubeconfig")?;
        Ok(path)
    }

    pub(crate) fn config(&self, token: &str) -> Value {
        plane::kubeconfig(
            json!({"server": format!("http://{}", self.address)}),
            json!({"token": token}),
        )
    }

    /// Activates a fault. If several match a request, the earliest applies.
    pub fn inject(&self, fault: Fault) -> Injected {
        let fault = Arc::new(fault);
        self.faults.send_modify(|faults| faults.push(fault.clone()));
        Injected { fault, faults: self.faults.clone() }
    }

    /// The connections that are open now stay open and carry nothing more, as when a NAT forgets
    /// them.
    pub fn freeze_connections(&self) {
        self.freeze.send_replace(());
    }
}

async fn serve(
    stream: TcpStream,
    upstream: Upstream,
    faults: watch::Receiver<Faults>,
    mut frozen: watch::Receiver<()>,
) {
    let _ = stream.set_nodelay(true);
    let service = service_fn(|request| forward(request, upstream.clone(), faults.clone()));
    let mut connection =
        std::pin::pin!(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        biased;
        _ = frozen.changed() => std::future::pending().await,
        _ = &mut connection => {}
    }
}

fn strike(
    faults: &Faults,
    request: &Proxied,
    at_this_stage: fn(&Action) -> bool,
) -> Option<Arc<Fault>> {
    faults.iter().find(|fault| at_this_stage(&fault.action) && fault.strikes(request)).cloned()
}

async fn forward(
    request: Request<Incoming>,
    upstream: Upstream,
    faults: watch::Receiver<Faults>,
) -> io::Result<Response<ReplyBody>> {
    let (mut head, body) = request.into_parts();
    if let Some(password) = &upstream.password
        && head.headers.remove(header::AUTHORIZATION).is_none_or(|given| given != password)
    {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let proxied = Proxied { method: head.method.to_string(), uri: head.uri.to_string() };
    let body = body.collect().await.map_err(io::Error::other)?.to_bytes();
    let latency = strike(&faults.borrow(), &proxied, |action| matches!(action, Action::Latency(_)));
    if let Some(Action::Latency(by)) = latency.as_ref().map(|fault| &fault.action) {
        tokio::time::sleep(*by).await;
    }
    let fault = strike(&faults.borrow(), &proxied, Action::replaces_the_server);
    match fault.as_ref().map(|fault| &fault.action) {
        Some(Action::Reply { code, headers, body }) => {
            let mut reply = Response::builder().status(*code);
            for (name, value) in headers {
                reply = reply.header(name, value);
            }
            let body = Full::new(body.clone()).map_err(io::Error::other).boxed_unsync();
            return reply.body(body).map_err(io::Error::other);
        }
        Some(_) => return Err(io::ErrorKind::ConnectionRefused.into()),
        None => {}
    }
    head.headers.remove(header::HOST);
    head.headers.remove(header::ACCEPT_ENCODING);
    let reply = upstream.client.send(Request::from_parts(head, body.into())).await;
    let (mut head, body) = reply.map_err(io::Error::other)?.into_parts();
    head.headers.remove(header::CONTENT_LENGTH);
    let relay = Relay { request: proxied, body, buffer: BytesMut::new(), faults, cut: false };
    let frames = stream::unfold(relay, async |mut relay| {
        Some((relay.next().await.transpose()?.map(Frame::data), relay))
    });
    Ok(Response::from_parts(head, StreamBody::new(frames).boxed_unsync()))
}

/// Passes a reply on: a watch line by line, and anything else whole.
struct Relay {
    request: Proxied,
    body: Body,
    buffer: BytesMut,
    faults: watch::Receiver<Faults>,
    cut: bool,
}

impl Relay {
    async fn next(&mut self) -> io::Result<Option<Bytes>> {
        if self.cut {
            // Yield, so that the earlier bytes are flushed before the reset.
            tokio::task::yield_now().await;
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        let Some(piece) = self.piece().await? else { return Ok(None) };
        let fault = strike(&self.faults.borrow(), &self.request, |action| {
            !action.replaces_the_server() && !matches!(action, Action::Latency(_))
        });
        let Some(fault) = fault else { return Ok(Some(piece)) };
        match &fault.action {
            Action::Cut(length) => {
                self.cut = true;
                return Ok(Some(piece.slice(..piece.len().min(*length))));
            }
            Action::Rewrite(change) => return Ok(Some(change(&piece).into())),
            Action::Delay(by) => tokio::time::sleep(*by).await,
            _ => {
                let is_lifted =
                    |faults: &Faults| !faults.iter().any(|known| Arc::ptr_eq(known, &fault));
                drop(self.faults.clone().wait_for(is_lifted).await);
            }
        }
        Ok(Some(piece))
    }

    async fn piece(&mut self) -> io::Result<Option<Bytes>> {
        loop {
            let changed = self.faults.has_changed().unwrap_or_default();
            let refuses = |action: &Action| matches!(action, Action::Refuse);
            if changed && strike(&self.faults.borrow_and_update(), &self.request, refuses).is_some()
            {
                return Err(io::ErrorKind::ConnectionReset.into());
            }
            if self.request.is_watch()
                && let Some(end) = self.buffer.iter().position(|byte| *byte == b'\n')
            {
                return Ok(Some(self.buffer.split_to(end + 1).freeze()));
            }
            tokio::select! {
                frame = self.body.frame() => match frame {
                    Some(frame) => self.buffer.extend_from_slice(&frame.map_err(io::Error::other)?.into_data().unwrap_or_default()),
                    None => return Ok(Some(self.buffer.split().freeze()).filter(|rest| !rest.is_empty())),
                },
                Ok(()) = self.faults.changed() => self.faults.mark_changed(),
            }
        }
    }
}
