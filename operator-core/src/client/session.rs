//! The one way to the API server. Every request, the handlers' too, goes through a [`Session`].
//!
//! So a kube client that a handler has stored goes on working after the credentials are renewed
//! (see `renewal.rs`), and under the command `plan` no write can bypass the dry run.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use http::{Request, Response};
use kube::{Client, client::Body};

use super::{
    Provider,
    auth::AuthError,
    batching::Batcher,
    body::{ReplyBody, boxed, transport_failure},
    dry_run::{DryRunSwitch, Server},
    renewal::LoggedIn,
};
use crate::failure::Failure;

/// A connection to one API server, as one user. Clones share it.
#[derive(Clone)]
pub struct Session {
    connection: Connection,
    dry_run_switch: DryRunSwitch,
}

#[derive(Clone)]
enum Connection {
    /// The SDK has logged in, and manages the credentials and the sockets.
    LoggedIn(LoggedIn),
    /// The program has passed in its own client, which manages both.
    Given {
        client: Client,
        /// A request has timed out, so the next request carries [`Reconnect`].
        must_reconnect: Arc<AtomicBool>,
    },
}

/// An extension of a request, which asks for new connections.
///
/// A program can pass in a kube client that itself sends through another session, such as the
/// client from `Operator::connect`. That inner session owns the connections, and a kube client has
/// no method that leads to it. So the outer session puts this extension on a request, and the inner
/// session reconnects when it sees the extension. Any other client ignores it.
#[derive(Clone)]
struct Reconnect;

impl Session {
    /// Obtains the first credentials from `provider`. Once `dry_run_switch` is on, every write of
    /// this session is a dry run, whichever client or task makes it.
    pub async fn open(provider: Provider, dry_run_switch: DryRunSwitch) -> Result<Self, AuthError> {
        let connection = Connection::LoggedIn(LoggedIn::open(provider).await?);
        Ok(Self { connection, dry_run_switch })
    }

    /// A session that sends every request through a client that the program has made.
    pub fn from_client(client: Client) -> Self {
        let connection = Connection::Given { client, must_reconnect: Arc::default() };
        Self { connection, dry_run_switch: DryRunSwitch::default() }
    }

    /// A kube client that sends its requests through this session.
    pub fn client(&self) -> Client {
        if let Connection::Given { client, .. } = &self.connection {
            return client.clone();
        }
        let session = self.clone();
        let service = tower::service_fn(move |request| {
            let session = session.clone();
            async move { session.send(request).await }
        });
        Client::new(service, self.default_namespace())
    }

    /// The namespace of the kubeconfig's context, or of the pod.
    fn default_namespace(&self) -> &str {
        match &self.connection {
            Connection::LoggedIn(logged_in) => logged_in.namespace(),
            Connection::Given { client, .. } => client.default_namespace(),
        }
    }

    /// Where the server and the credentials were found. `None` for the program's own client.
    pub fn origin(&self) -> Option<&str> {
        self.logged_in().map(LoggedIn::origin)
    }

    /// How often credentials were obtained, by outcome. Empty for the program's own client.
    pub fn logins(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.logged_in().into_iter().flat_map(LoggedIn::logins)
    }

    /// Whether the writes of this session are dry runs.
    pub fn is_dry_run(&self) -> bool {
        self.dry_run_switch.dry_run().is_some()
    }

    /// What delays replies under load, so that several are read together. `None` for the program's
    /// own client, whose sockets the SDK cannot reach.
    pub(super) fn batcher(&self) -> Option<&Arc<Batcher>> {
        self.logged_in().map(|logged_in| &logged_in.batcher)
    }

    /// Makes later requests use new connections. This has no effect on a client that the program
    /// has built without a session.
    pub(super) fn reconnect(&self) {
        match &self.connection {
            Connection::LoggedIn(logged_in) => logged_in.reconnect(),
            Connection::Given { must_reconnect, .. } => {
                must_reconnect.store(true, Ordering::Relaxed)
            }
        }
    }

    /// Sends a request. If the dry-run switch is on, the request goes through the dry run.
    pub(super) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        match self.dry_run_switch.dry_run() {
            // The future of a dry run is large. Without the box, the future of every request would
            // be as large.
            Some(dry_run) => Box::pin(dry_run.send(self, request)).await,
            None => self.send_as_it_is(request).await,
        }
    }

    /// The SDK's own credentials and sockets; `None` for the program's own client.
    fn logged_in(&self) -> Option<&LoggedIn> {
        match &self.connection {
            Connection::LoggedIn(logged_in) => Some(logged_in),
            Connection::Given { .. } => None,
        }
    }
}

impl Server for Session {
    async fn send_as_it_is(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        match &self.connection {
            Connection::LoggedIn(logged_in) => {
                if request.extensions_mut().remove::<Reconnect>().is_some() {
                    logged_in.reconnect();
                }
                logged_in.send(request).await
            }
            Connection::Given { client, must_reconnect } => {
                if must_reconnect.swap(false, Ordering::Relaxed) {
                    request.extensions_mut().insert(Reconnect);
                }
                match client.send(request).await {
                    Ok(response) => Ok(response.map(boxed)),
                    Err(error) => Err(transport_failure(&error)),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use futures::future::BoxFuture;
    use tokio::{
        io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
        net::{TcpListener, TcpStream},
    };

    use super::*;
    use crate::client::{
        CredentialSource, Credentials,
        auth::{AuthError, Environment},
    };

    struct TokenFor(String);

    impl CredentialSource for TokenFor {
        fn name(&self) -> &str {
            "test"
        }

        fn credentials(&self) -> BoxFuture<'_, Result<Credentials, AuthError>> {
            Box::pin(async { Ok(Credentials::token("token").server(&self.0)) })
        }
    }

    /// Creates a Pod from a spawned task, and returns the request line that `server` receives.
    async fn create_pod(client: &Client, server: &TcpListener) -> String {
        let client = client.clone();
        let request = Request::post("/api/v1/namespaces/a/pods").body(Body::empty()).unwrap();
        let sending = tokio::spawn(async move { client.send(request).await.map(drop) });
        let mut stream = BufReader::new(server.accept().await.unwrap().0);
        let mut line = String::new();
        stream.read_line(&mut line).await.unwrap();
        let reply = b"HTTP/1.1 201 Created\r\nconnection: close\r\ncontent-length: 2\r\n\r\n{}";
        stream.write_all(reply).await.unwrap();
        sending.await.unwrap().unwrap();
        line
    }

    #[tokio::test]
    async fn a_client_made_before_the_switch_is_turned_on_makes_dry_runs_in_any_task() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let login = TokenFor(format!("http://{}", server.local_addr().unwrap()));
        let provider = Provider::new(Environment::default(), Some(Box::new(login)), "test");
        let switch = DryRunSwitch::default();
        let client = Session::open(provider, switch.clone()).await.unwrap().client();

        assert!(!create_pod(&client, &server).await.contains("dryRun"));
        switch.turn_on();
        assert!(create_pod(&client, &server).await.contains("dryRun=All"));
    }

    /// Answers one request on `stream`, and leaves the connection open.
    async fn answer(stream: &mut BufReader<TcpStream>) {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            assert_ne!(stream.read_line(&mut head).await.unwrap(), 0, "the connection is closed");
        }
        stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n").await.unwrap();
    }

    #[tokio::test]
    async fn a_session_over_another_sessions_client_can_leave_a_silent_connection() {
        let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let login = TokenFor(format!("http://{}", server.local_addr().unwrap()));
        let provider = Provider::new(Environment::default(), Some(Box::new(login)), "test");
        let connected = Session::open(provider, DryRunSwitch::default()).await.unwrap();
        let session = Session::from_client(connected.client());

        // Each connection stays open after its first request, and is then never read again.
        let mut silent = Vec::new();
        for _ in 0..3 {
            let request = Request::get("/version").body(Body::empty()).unwrap();
            let serve = async {
                let mut stream = BufReader::new(server.accept().await.unwrap().0);
                answer(&mut stream).await;
                silent.push(stream);
            };
            let exchange = async { tokio::join!(session.send(request), serve).0 };
            let sent = tokio::time::timeout(Duration::from_secs(20), exchange).await;
            sent.expect("the request went to a silent connection").unwrap();
            session.reconnect();
        }
    }
}
