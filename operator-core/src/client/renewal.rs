//! Keeps the credentials of a [`Session`](super::Session) fresh, and adds them to each request. To
//! *renew* them is to ask the [`Provider`] again.
//!
//! When a request is sent, the credentials are in one of these states:
//!
//! - **Fresh.** The request is sent with them.
//! - **Due.** They expire soon, or they come from files that were read a minute ago. The request is
//!   sent with them, and a renewal starts in the background.
//! - **Expired.** The request waits for a renewal. If the renewal fails, the request is sent with
//!   the old credentials, since this machine's clock may be wrong.
//! - **Refused.** The server has answered 401, or the TLS handshake has failed. The request waits
//!   for a renewal, and is then sent once more.
//! - **Backing off.** The last renewal failed, or the server has not accepted its credentials.
//!   Until a growing delay has passed, a request that asks for a renewal gets none, so a broken
//!   exec plugin is not run for every request.
//!
//! One renewal runs at a time. If a hundred requests are refused together, the first renews the
//! credentials and the others use the result.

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
    auth::{AuthError, LoginReason},
    batching::Batcher,
    body::ReplyBody,
    transport::{SendError, Transport},
};
use crate::{
    backoff::Backoff,
    failure::{Cause, Failure},
};

/// How often credential files are reread, since nothing notifies us when they are replaced.
const REREAD_INTERVAL: Duration = Duration::from_secs(60);
/// Credentials count as valid for at least this long, so that renewals cannot run in a tight loop.
const SHORTEST_LIFE: Duration = Duration::from_secs(1);
/// Credentials become due when a fifth of their life is left, but never earlier than this long
/// before they expire. A token for one day is thus renewed in its last five minutes.
const EARLIEST_RENEWAL: Duration = Duration::from_secs(300);

/// The credentials of a session that logs in by itself, and not through a kube client that the
/// program has passed in. Clones share the credentials.
#[derive(Clone)]
pub(super) struct LoggedIn {
    /// The credentials with which requests are sent. A renewal replaces them.
    current: Arc<RwLock<Arc<ActiveCredentials>>>,
    /// Locked for the whole of a renewal.
    renewer: Arc<Mutex<Renewer>>,
    /// The namespace of the kubeconfig's context, or of the pod.
    namespace: Arc<str>,
    /// Where the server and the credentials were found.
    origin: Arc<str>,
    logins: Arc<LoginCounts>,
    pub(super) batcher: Arc<Batcher>,
}

/// One set of credentials, and the connections made with them.
struct ActiveCredentials {
    transport: Arc<Transport>,
    authorization: Option<HeaderValue>,
    /// When the credentials become due; `None` for never. This and `expires` are by the wall clock,
    /// which keeps counting while a laptop sleeps.
    renew_at: Option<SystemTime>,
    expires: Option<SystemTime>,
    /// The server has answered a request with these credentials with something other than 401.
    was_accepted: AtomicBool,
}

/// The source of new credentials, and what the back-off needs to know about earlier renewals.
struct Renewer {
    provider: Provider,
    /// How many renewals in a row have not led to an accepted request.
    unsuccessful_renewals: u32,
    last_renewal_at: Option<Instant>,
    /// Why the last renewal failed, if it did.
    last_error: Option<AuthError>,
}

/// What came of asking for a renewal.
enum Renewal {
    /// These credentials have replaced the old credentials.
    Renewed(Arc<ActiveCredentials>),
    /// No renewal was made. Usually the last renewal gave credentials that the server has refused
    /// too, and the back-off has not ended.
    Skipped,
    /// The provider has failed, just now or before the back-off.
    Failed(AuthError),
}

/// How often the provider was asked for credentials, for the metrics.
struct LoginCounts {
    succeeded: AtomicU64,
    failed: AtomicU64,
}

impl LoggedIn {
    /// Obtains the first credentials.
    pub(super) async fn open(mut provider: Provider) -> Result<Self, AuthError> {
        let batcher = Arc::default();
        let first =
            ActiveCredentials::obtain(&mut provider, None, LoginReason::Routine, &batcher).await?;
        Ok(Self {
            current: Arc::new(RwLock::new(Arc::new(first))),
            namespace: provider.namespace().into(),
            origin: provider.origin().into(),
            renewer: Arc::new(Mutex::new(Renewer {
                provider,
                unsuccessful_renewals: 0,
                last_renewal_at: None,
                last_error: None,
            })),
            logins: Arc::new(LoginCounts { succeeded: 1.into(), failed: 0.into() }),
            batcher,
        })
    }

    pub(super) fn namespace(&self) -> &str {
        &self.namespace
    }

    pub(super) fn origin(&self) -> &str {
        &self.origin
    }

    /// How many logins have succeeded and how many have failed, each with its label in the metrics.
    pub(super) fn logins(&self) -> [(&'static str, u64); 2] {
        [
            ("success", self.logins.succeeded.load(Ordering::Relaxed)),
            ("error", self.logins.failed.load(Ordering::Relaxed)),
        ]
    }

    /// Makes later requests use new connections.
    pub(super) fn reconnect(&self) {
        self.current.read().transport.reconnect();
    }

    /// Sends a request, and sends it once more with new credentials if the first are refused.
    pub(super) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let active = self.credentials_to_send().await;
        let (head, body) = request.into_parts();
        // A body that is a stream cannot be copied, so its request is never sent again.
        let replay = body.try_clone().map(|body| Request::from_parts(head.clone(), body));
        let mut sent = active.send(Request::from_parts(head, body)).await;
        let was_refused = match &sent {
            Ok(response) => response.status() == StatusCode::UNAUTHORIZED,
            Err(error) => error.is_tls,
        };
        if was_refused {
            match self.renew(active, LoginReason::Refused).await {
                Renewal::Renewed(renewed) => {
                    if let Some(replay) = replay {
                        sent = renewed.send(replay).await;
                    }
                }
                // `sent` is `Ok`, so the server answered 401. The provider's error tells the user
                // more than that, such as why the exec plugin failed. If the handshake failed
                // instead, the TLS error is returned below.
                Renewal::Failed(why) if sent.is_ok() => {
                    return Err(Failure::new(Cause::Expired, why.0));
                }
                Renewal::Failed(_) | Renewal::Skipped => {}
            }
        }
        sent.map_err(|error| self.with_advice(error))
    }

    /// The failure of `error`. If the TLS handshake failed, the message also says what to check.
    fn with_advice(&self, error: SendError) -> Failure {
        if !error.is_tls {
            return error.failure;
        }
        let advice = format!("check the server and the certificate-authority of {}", self.origin);
        Failure::new(Cause::Unavailable, format!("{}; {advice}", error.failure.message()))
    }

    /// The credentials for the next request. If they have expired, this waits for a renewal. If
    /// they are only due, it starts a renewal in the background.
    async fn credentials_to_send(&self) -> Arc<ActiveCredentials> {
        let active = self.current.read().clone();
        if has_passed(active.expires) {
            return match self.renew(active.clone(), LoginReason::Routine).await {
                Renewal::Renewed(renewed) => renewed,
                Renewal::Failed(_) | Renewal::Skipped => active,
            };
        }
        // If the renewer is locked, a renewal is under way already.
        if has_passed(active.renew_at)
            && let Ok(mut renewer) = self.renewer.clone().try_lock_owned()
        {
            let logged_in = self.clone();
            let old = active.clone();
            tokio::spawn(async move {
                logged_in.renew_locked(&mut renewer, &old, LoginReason::Routine).await
            });
        }
        active
    }

    /// Waits for credentials that replace `old`.
    async fn renew(&self, old: Arc<ActiveCredentials>, reason: LoginReason) -> Renewal {
        let logged_in = self.clone();
        // A separate task, so that one cancelled caller does not abort the renewal for the others.
        let task = tokio::spawn(async move {
            let mut renewer = logged_in.renewer.lock().await;
            logged_in.renew_locked(&mut renewer, &old, reason).await
        });
        task.await.unwrap_or(Renewal::Skipped)
    }

    /// Replaces `old`, unless that has been done already or the back-off forbids it. The caller has
    /// locked `renewer`.
    async fn renew_locked(
        &self,
        renewer: &mut Renewer,
        old: &Arc<ActiveCredentials>,
        reason: LoginReason,
    ) -> Renewal {
        let current = self.current.read().clone();
        if !Arc::ptr_eq(&current, old) {
            // Another request has renewed the credentials while this request waited for the lock.
            return Renewal::Renewed(current);
        }
        // The last renewal has succeeded and the server has accepted its credentials, so reset the
        // back-off.
        if old.was_accepted.load(Ordering::Relaxed) && renewer.last_error.is_none() {
            renewer.unsuccessful_renewals = 0;
        }
        if renewer.is_backing_off() {
            return match &renewer.last_error {
                Some(why) => Renewal::Failed(why.clone()),
                None => Renewal::Skipped,
            };
        }

        let obtained =
            ActiveCredentials::obtain(&mut renewer.provider, Some(old), reason, &self.batcher)
                .await;
        // Even new credentials count as unsuccessful until the server has accepted them.
        renewer.unsuccessful_renewals = renewer.unsuccessful_renewals.saturating_add(1);
        renewer.last_renewal_at = Some(Instant::now());
        match obtained {
            Ok(active) => {
                self.logins.succeeded.fetch_add(1, Ordering::Relaxed);
                tracing::debug!(target: LOG_TARGET, "renewed the credentials");
                renewer.last_error = None;
                let active = Arc::new(active);
                *self.current.write() = active.clone();
                Renewal::Renewed(active)
            }
            Err(why) => {
                self.logins.failed.fetch_add(1, Ordering::Relaxed);
                if renewer.last_error.as_ref() != Some(&why) {
                    tracing::warn!(target: LOG_TARGET, "cannot renew the credentials: {why}");
                }
                renewer.last_error = Some(why.clone());
                Renewal::Failed(why)
            }
        }
    }
}

impl Renewer {
    fn is_backing_off(&self) -> bool {
        let Some(last_renewal_at) = self.last_renewal_at else { return false };
        if self.unsuccessful_renewals == 0 {
            return false;
        }
        // The time of the last renewal seeds the jitter, so every request works out the same delay.
        let delay = Backoff::CONNECTION.delay(self.unsuccessful_renewals, last_renewal_at);
        last_renewal_at.elapsed() < delay
    }
}

impl ActiveCredentials {
    /// Asks the provider for credentials. The connections of `old` are reused if nothing that
    /// affects a connection has changed, as when only a token is new.
    async fn obtain(
        provider: &mut Provider,
        old: Option<&Self>,
        reason: LoginReason,
        batcher: &Arc<Batcher>,
    ) -> Result<Self, AuthError> {
        let access = provider.access(reason).await?;
        let transport = match old {
            Some(old) if old.transport.route == access.route => old.transport.clone(),
            _ => Transport::new(access.route, batcher)
                .map(Arc::new)
                .map_err(|why| AuthError(format!("{}: {why}", provider.origin())))?,
        };
        let now = SystemTime::now();
        let life = access.expires.map(|expires| remaining_life(expires, now));
        let renew_in = match life {
            Some(life) => Some(life - (life / 5).min(EARLIEST_RENEWAL)),
            None if access.from_files => Some(REREAD_INTERVAL),
            None => None,
        };
        Ok(Self {
            transport,
            authorization: access.authorization,
            renew_at: renew_in.and_then(|renew_in| now.checked_add(renew_in)),
            expires: life.and_then(|life| now.checked_add(life)),
            was_accepted: false.into(),
        })
    }

    async fn send(&self, mut request: Request<Body>) -> Result<Response<ReplyBody>, SendError> {
        if let Some(authorization) = &self.authorization {
            request.headers_mut().append(AUTHORIZATION, authorization.clone());
        }
        let response = self.transport.send(request).await?;
        if response.status() != StatusCode::UNAUTHORIZED {
            self.was_accepted.store(true, Ordering::Relaxed);
        }
        Ok(response)
    }
}

/// How long credentials that were obtained `now` may be used.
fn remaining_life(expires: SystemTime, now: SystemTime) -> Duration {
    match expires.duration_since(now) {
        Ok(life) => life.max(SHORTEST_LIFE),
        // New credentials that have already expired suggest that this machine's clock is wrong, so
        // use them for a while before asking again.
        Err(_) => REREAD_INTERVAL,
    }
}

/// Whether `time` has come. `None` stands for "never".
fn has_passed(time: Option<SystemTime>) -> bool {
    time.is_some_and(|time| time <= SystemTime::now())
}
