//! The HTTPS server. It limits every wait on a client, and the connections and memory that clients
//! can use.

use std::{net::TcpListener, pin::pin, sync::Arc, time::Duration};

use axum::{
    Router,
    extract::Request,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use http_body_util::BodyExt;
use hyper::{body::Body as _, server::conn::http1};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use operator_core::client::tls_provider;
use rustls::ServerConfig;
use serde_json::Value;
use tokio::{
    net::TcpStream,
    sync::Semaphore,
    task::{AbortHandle, JoinSet},
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use super::{admit, certificates::Presented, convert, refusal::Refusal, releases::Dropped};
use crate::{
    Error,
    cluster::Cluster,
    commands::manifests::admission::hooks,
    handler::Env,
    registry::{Registry, registration::Attribute},
};

/// The API server takes objects of 3 MiB, and a review holds two.
const ADMISSION_LIMIT: usize = 16 << 20;
/// A conversion holds a whole list.
const CONVERSION_LIMIT: usize = 128 << 20;
/// The memory for all admission bodies together. Conversions have a separate budget of the same
/// size.
const ALL_BODIES_LIMIT: usize = 256 << 20;
const CONNECTIONS: usize = 512;
/// For the handshake, for the first request, and for a body.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
/// Longer than the API server's idle timeout, so that we never close a connection that it is about
/// to reuse.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) fn serve(
    env: &Env,
    registry: &Arc<Registry>,
    listener: TcpListener,
    presented: Arc<Presented>,
    dropped: Dropped,
    close: CancellationToken,
) -> Result<impl Future<Output = ()> + use<>, Error> {
    let builder = ServerConfig::builder_with_provider(Arc::new(tls_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(Error::setup)?;
    let tls =
        TlsAcceptor::from(Arc::new(builder.with_no_client_auth().with_cert_resolver(presented)));
    listener.set_nonblocking(true).map_err(cannot_serve)?;
    let listener = tokio::net::TcpListener::from_std(listener).map_err(cannot_serve)?;
    tracing::info!("serving webhooks on {}", listener.local_addr().map_err(cannot_serve)?);
    env.cluster.health.webhooks.lock().serving = true;
    let router = router(env, registry, dropped);
    Ok(async move {
        let (mut tasks, mut open) =
            (JoinSet::new(), Vec::<(AbortHandle, CancellationToken)>::new());
        while let Some(accepted) = close.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _)) = accepted else {
                // Out of file descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            while tasks.try_join_next().is_some() {}
            open.retain(|(task, _)| !task.is_finished());
            // Close the oldest connection that has sent no request, so that idle clients cannot
            // lock out the API server.
            if open.len() >= CONNECTIONS {
                open.remove(open.iter().position(|(_, asked)| !asked.is_cancelled()).unwrap_or(0))
                    .0
                    .abort();
            }
            let asked = CancellationToken::new();
            let serving =
                serve_connection(stream, tls.clone(), router.clone(), asked.clone(), close.clone());
            open.push((tasks.spawn(serving), asked));
        }
        drop(listener);
        while tasks.join_next().await.is_some() {}
    })
}

async fn serve_connection(
    stream: TcpStream,
    tls: TlsAcceptor,
    router: Router,
    asked: CancellationToken,
    close: CancellationToken,
) {
    let _ = stream.set_nodelay(true);
    let handshake = timeout(CLIENT_TIMEOUT, tls.accept(stream));
    let Some(Ok(Ok(stream))) = close.run_until_cancelled(handshake).await else { return };
    let signal = asked.clone();
    let router = router.map_request(move |request: http::Request<hyper::body::Incoming>| {
        signal.cancel();
        request
    });
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT);
    let mut connection =
        pin!(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router)));
    tokio::select! {
        _ = &mut connection => {}
        Err(_) = timeout(CLIENT_TIMEOUT, asked.cancelled()) => {}
        () = close.cancelled() => {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

fn cannot_serve(error: std::io::Error) -> Error {
    Error::io("serve webhooks", error)
}

fn router(env: &Env, registry: &Arc<Registry>, dropped: Dropped) -> Router {
    let rooms = [(); 2].map(|()| Arc::new(Semaphore::new(ALL_BODIES_LIMIT)));
    let route = |hook: Option<(Attribute, usize)>| {
        let (env, registry) = (env.clone(), registry.clone());
        let room = rooms[usize::from(hook.is_some())].clone();
        post(move |request: Request| async move {
            let answer = async {
                let limit = if hook.is_some() { ADMISSION_LIMIT } else { CONVERSION_LIMIT };
                let (review, _room) = read(request, limit, &room).await?;
                match hook {
                    Some((attribute, index)) => {
                        admit::answer(&env, &registry, &hooks(&registry, attribute)[index], &review)
                            .await
                    }
                    None => convert::answer(&env, &registry, &review).await,
                }
            };
            respond(answer.await, &env.cluster)
        })
    };
    let mut router = Router::new().route("/convert", route(None));
    for attribute in [Attribute::Validate, Attribute::Mutate] {
        for (index, hook) in hooks(registry, attribute).iter().enumerate() {
            router = router.route(&hook.path(), route(Some((attribute, index))));
        }
    }
    let (cluster, room) = (env.cluster.clone(), rooms[1].clone());
    router.fallback(move |request: Request| async move {
        if !request
            .uri()
            .path()
            .rsplit_once('/')
            .is_some_and(|(_, name)| dropped.lock().contains(name))
        {
            return http::StatusCode::NOT_FOUND.into_response();
        }
        let review = read(request, ADMISSION_LIMIT, &room).await;
        respond(review.and_then(|(review, _)| admit::allow(&review)), &cluster)
    })
}

fn respond(answer: Result<Value, Refusal>, cluster: &Cluster) -> Response {
    // While draining, close the connection, so that the API server's next request goes through the
    // Service.
    let reusable = answer.is_ok() && !cluster.stopping.is_cancelled();
    let connection = [(header::CONNECTION, if reusable { "keep-alive" } else { "close" })];
    match answer {
        Ok(review) => {
            (connection, [(header::CONTENT_TYPE, "application/json")], review.to_string())
                .into_response()
        }
        Err((code, why)) => (code, connection, why).into_response(),
    }
}

/// Reads the body. The permit holds its share of the memory budget for bodies.
async fn read(
    request: Request,
    limit: usize,
    room: &Semaphore,
) -> Result<(Vec<u8>, Option<tokio::sync::SemaphorePermit<'_>>), Refusal> {
    let media_type = request
        .headers()
        .get(header::CONTENT_TYPE)
        .and_then(|value| value.to_str().ok()?.split(';').next());
    if !media_type
        .is_some_and(|media_type| media_type.trim().eq_ignore_ascii_case("application/json"))
    {
        return Err((StatusCode::UNSUPPORTED_MEDIA_TYPE, "send application/json".into()));
    }
    let mut body = request.into_body();
    let collect = async {
        let (mut bytes, mut share) = (Vec::new(), room.try_acquire_many(0).ok());
        while bytes
            .len()
            .saturating_add(usize::try_from(body.size_hint().lower()).unwrap_or(usize::MAX))
            <= limit
        {
            let Some(frame) = body.frame().await else { return Ok((bytes, share)) };
            let frame =
                frame.map_err(|_| (StatusCode::BAD_REQUEST, "the body was cut short".into()))?;
            let chunk = frame.into_data().unwrap_or_default();
            let more = room.try_acquire_many(u32::try_from(chunk.len()).unwrap_or(u32::MAX));
            let more = more.map_err(|_| {
                (StatusCode::TOO_MANY_REQUESTS, "too much is being reviewed at once".into())
            })?;
            if let Some(share) = &mut share {
                share.merge(more);
            }
            bytes.extend_from_slice(&chunk);
        }
        Err((StatusCode::PAYLOAD_TOO_LARGE, format!("a review may take {} MiB", limit >> 20)))
    };
    let too_slow = |_| (StatusCode::REQUEST_TIMEOUT, "the body came too slowly".to_owned());
    timeout(CLIENT_TIMEOUT, collect).await.map_err(too_slow)?
}
