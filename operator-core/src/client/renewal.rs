//! Keeps the credentials of a login fresh.
//!
//! They are renewed before they expire and when the server refuses them, once for all callers. The
//! refused request is then sent again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant, SystemTime},
};

use http::{HeaderValue, Request, Response, StatusCode, header::AUTHORIZATION};
use kube::client::Body;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use super::{
    LOG_TARGET, Provider,
    auth::AuthError,
    batching::Batcher,
    body::ReplyBody,
    transport::{self, Transport},
};
use crate::{
    backoff::Backoff,
    failure::{Cause, Failure},
};

/// How often credential files are reread, since nothing notifies us when they are replaced.
const REREAD: Duration = Duration::from_secs(60);
const LEAST_LIFE: Duration = Duration::from_secs(1);
const EARLIEST_RENEWAL: Duration = Duration::from_secs(300);

/// The active credentials, and the connections made with them.
struct Active {
    transport: Arc<Transport>,
    authorization: Option<HeaderValue>,
    /// By the wall clock, which keeps counting while a laptop sleeps.
    renew_at: Option<SystemTime>,
    expires: Option<SystemTime>,
    /// The server has accepted these credentials.
    proven: AtomicBool,
}

/// The credentials that replace the old ones; `None` while renewals are backing off.
type Renewal = Result<Option<Arc<Active>>, AuthError>;

struct Renewer {
    provider: Provider,
    /// Renewals in a row that led to no accepted request.
    futile: u32,
    last: Option<(Instant, Option<AuthError>)>,
}

#[derive(Clone)]
pub(super) struct LoggedIn {
    current: Arc<RwLock<Arc<Active>>>,
    renewer: Arc<Mutex<Renewer>>,
    namespace: Arc<str>,
    /// Where the server and the credentials were found.
    origin: Arc<str>,
    /// The counts of successful and of failed logins.
    logins: Arc<[AtomicU64; 2]>,
    pub(super) batcher: Arc<Batcher>,
}

impl LoggedIn {
    pub(super) async fn open(mut provider: Provider) -> Result<Self, AuthError> {
        let batcher = Arc::default();
        let first = Active::obtain(&mut provider, None, false, &batcher).await;
        Ok(Self {
            current: Arc::new(RwLock::new(Arc::new(first?))),
            namespace: provider.namespace().into(),
            origin: provider.origin().into(),
            renewer: Arc::new(Mutex::new(Renewer { provider, futile: 0, last: None })),
            logins: Arc::new([1.into(), 0.into()]),
            batcher,
        })
    }

    pub(super) fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(super) fn origin(&self) -> &str {
        &self.origin
    }

    pub(super) fn logins(&self) -> impl Iterator<Item = (&'static str, u64)> {
        ["success", "error"]
            .into_iter()
            .zip(self.logins.iter().map(|count| count.load(Ordering::Relaxed)))
    }

    /// Makes later requests use new connections.
    pub(super) fn reconnect(&self) {
        self.current.read().transport.reconnect();
    }

    pub(super) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let active = self.usable().await;
        let (head, body) = request.into_parts();
        let replay = body.try_clone().map(|body| Request::from_parts(head.clone(), body));
        let mut sent = active.send(Request::from_parts(head, body)).await;
        let refused = sent.as_ref().map_or_else(
            |error| error.is_tls,
            |response| response.status() == StatusCode::UNAUTHORIZED,
        );
        if refused {
            match (self.renew(active, true).await, replay) {
                (Ok(Some(renewed)), Some(replay)) => sent = renewed.send(replay).await,
                (Err(why), _) if sent.is_ok() => return Err(Failure::new(Cause::Expired, why.0)),
                _ => {}
            }
        }
        sent.map_err(|transport::SendError { failure, is_tls }| {
            if !is_tls {
                return failure;
            }
            let advice =
                format!("check the server and the certificate-authority of {}", self.origin);
            Failure::new(Cause::Unavailable, format!("{}; {advice}", failure.message()))
        })
    }

    async fn usable(&self) -> Arc<Active> {
        let active = self.current.read().clone();
        let is_past = |time: Option<SystemTime>| time.is_some_and(|time| time <= SystemTime::now());
        if is_past(active.expires) {
            // If the renewal fails, send the old credentials anyway: our clock may be wrong.
            return self.renew(active.clone(), false).await.ok().flatten().unwrap_or(active);
        }
        if is_past(active.renew_at)
            && let Ok(mut renewer) = self.renewer.clone().try_lock_owned()
        {
            let (session, old) = (self.clone(), active.clone());
            tokio::spawn(async move { session.renew_with(&mut renewer, &old, false).await });
        }
        active
    }

    async fn renew(&self, old: Arc<Active>, refused: bool) -> Renewal {
        let session = self.clone();
        // A separate task, so that one cancelled caller does not abort the renewal for the others.
        let renewal = tokio::spawn(async move {
            session.renew_with(&mut *session.renewer.lock().await, &old, refused).await
        });
        renewal.await.unwrap_or(Ok(None))
    }

    async fn renew_with(&self, renewer: &mut Renewer, old: &Arc<Active>, refused: bool) -> Renewal {
        let current = self.current.read().clone();
        if !Arc::ptr_eq(&current, old) {
            return Ok(Some(current));
        }
        let failed_before = renewer.last.as_ref().and_then(|(_, failure)| failure.clone());
        if old.proven.load(Ordering::Relaxed) && failed_before.is_none() {
            renewer.futile = 0;
        }
        if renewer.futile > 0
            && let Some((at, _)) = &renewer.last
            && at.elapsed() < Backoff::CONNECTION.delay(renewer.futile, at)
        {
            return failed_before.map_or(Ok(None), Err);
        }
        let renewed = Active::obtain(&mut renewer.provider, Some(old), refused, &self.batcher)
            .await
            .map(Arc::new);
        self.logins[usize::from(renewed.is_err())].fetch_add(1, Ordering::Relaxed);
        renewer.futile = renewer.futile.saturating_add(1);
        renewer.last = Some((Instant::now(), renewed.as_ref().err().cloned()));
        match &renewed {
            Ok(active) => {
                tracing::debug!(target: LOG_TARGET, "renewed the credentials");
                *self.current.write() = active.clone();
            }
            Err(why) if failed_before.as_ref() != Some(why) => {
                tracing::warn!(target: LOG_TARGET, "cannot renew the credentials: {why}")
            }
            Err(_) => {}
        }
        renewed.map(Some)
    }
}

impl Active {
    async fn obtain(
        provider: &mut Provider,
        old: Option<&Self>,
        refused: bool,
        batcher: &Arc<Batcher>,
    ) -> Result<Self, AuthError> {
        let access = provider.access(refused).await?;
        let with_origin = |why| AuthError(format!("{}: {why}", provider.origin()));
        let transport = match old.filter(|old| old.transport.route == access.route) {
            Some(old) => old.transport.clone(),
            None => Arc::new(Transport::new(access.route, batcher).map_err(with_origin)?),
        };
        let now = SystemTime::now();
        // If new credentials have already expired, a clock is probably wrong, so use them for
        // `REREAD`.
        let left = access.expires.map(|expires| expires.duration_since(now));
        let life = left.map(|left| left.map_or(REREAD, |left| left.max(LEAST_LIFE)));
        let renew_in = life
            .map(|life| life - (life / 5).min(EARLIEST_RENEWAL))
            .or(access.from_files.then_some(REREAD));
        let [renew_at, expires] = [renew_in, life].map(|span| now.checked_add(span?));
        Ok(Self {
            transport,
            authorization: access.authorization,
            renew_at,
            expires,
            proven: false.into(),
        })
    }

    async fn send(
        &self,
        mut request: Request<Body>,
    ) -> Result<Response<ReplyBody>, transport::SendError> {
        request
            .headers_mut()
            .extend(self.authorization.clone().map(|value| (AUTHORIZATION, value)));
        let response = self.transport.send(request).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            self.proven.store(true, Ordering::Relaxed);
        }
        Ok(response)
    }
}
