//! Turns each write to the API server into a server-side dry run, and notes what the write would
//! have changed.
//!
//! The command `plan` runs the user's real handlers against a real cluster, and must store nothing.
//! Every request passes through [`DryRun::send`], including those of a handler's own kube client.
//! There a write gets `dryRun=All`, and a request that has no dry run, such as `exec`, is refused.
//!
//! What the handlers of one object would have done is noted in a [`Trace`]. The trace also collects
//! the secret values that the handlers have read, so that `plan` can hide them in its output.

mod exchange;
mod trace;
mod write;

use std::sync::{Arc, OnceLock};

use http::{Method, Request, Response, StatusCode};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::Semaphore;

pub(super) use self::exchange::Server;
pub use self::trace::{DryWrite, Effect, Trace};
use self::{
    exchange::{WholeReply, exchange, warnings_in},
    trace::Phase,
    write::DryRequest,
};
use super::body::{ReplyBody, cut_short};
use crate::{
    failure::{Cause, Failure},
    plan::{PacedRestart, Target, Treatment},
    redact::{Scrubber, Secrecy, SecretKinds, objects_in},
};

/// The most dry runs in flight. Writes through a handler's own kube client have no other limit.
const WRITES_IN_FLIGHT: u32 = 20;

tokio::task_local! {
    /// The trace of the object whose handlers the current task runs.
    static TRACE: Arc<Mutex<Trace>>;
    /// Who asks for the current task's lists. If this is not set, a handler does.
    static LISTER: Lister;
}

/// Who asks for a list or any other read. That decides whether the secret values in a list count as
/// read by a handler, and whether a failed read makes the plan uncertain.
#[derive(Clone, Copy, PartialEq)]
pub enum Lister {
    /// `plan` itself lists objects, to fill the operator's cache. An object counts as read only
    /// once a handler is handed the object.
    Plan,
    /// User code lists objects, and may use any value in them.
    Handler,
}

/// Turns on the dry run of every [`Session`](super::Session) that was opened with a clone of this
/// switch, including the sessions that are already in use. The switch cannot be turned off again.
#[derive(Clone, Default)]
pub struct DryRunSwitch(Arc<OnceLock<DryRun>>);

impl DryRunSwitch {
    /// Turns the dry run on. From now on, the sessions with this switch store nothing in the
    /// cluster.
    pub fn turn_on(&self) -> &DryRun {
        self.0.get_or_init(|| DryRun {
            untraced: Arc::default(),
            recent_secrets: Mutex::default(),
            secret_kinds: Mutex::default(),
            in_flight: Semaphore::new(WRITES_IN_FLIGHT as usize),
        })
    }

    /// The dry run, if the switch is on.
    pub fn dry_run(&self) -> Option<&DryRun> {
        self.0.get()
    }
}

/// A dry run in progress. It notes each write in the [`Trace`] of the task that made the write.
pub struct DryRun {
    /// The trace for requests that belong to no object: those from `main`, from start-up handlers
    /// and from tasks that handlers have spawned. A secret that such a request has read may reach
    /// any handler, so these secret values are added to every object's trace.
    untraced: Arc<Mutex<Trace>>,
    /// The newest secret values of all traces. One object's handler can put such a value in a
    /// shared `State`, where another object's handler finds it.
    recent_secrets: Mutex<Scrubber>,
    /// Which fields of which kinds are secret.
    secret_kinds: Mutex<SecretKinds>,
    /// Each write has a permit until the write is noted in its trace.
    in_flight: Semaphore,
}

impl DryRun {
    /// Sets which fields of which kinds are secret. Until this is called, only Secrets are known to
    /// have secret fields.
    pub fn set_secret_kinds(&self, kinds: SecretKinds) {
        *self.secret_kinds.lock() = kinds;
    }

    /// Runs `work`, whose lists count as asked for by `lister`.
    pub async fn listing_as<T>(lister: Lister, work: impl Future<Output = T>) -> T {
        LISTER.scope(lister, work).await
    }

    /// Runs `work`, which handles one object, and returns the trace of its requests.
    pub async fn trace<T>(&self, work: impl Future<Output = T>) -> (T, Trace) {
        let shared = Arc::<Mutex<Trace>>::default();
        let output = TRACE.scope(shared.clone(), work).await;
        let mut trace = std::mem::take(&mut *shared.lock());
        trace.scrubber.extend(self.recent_secrets.lock().clone());
        let untraced = self.untraced.lock();
        trace.scrubber.extend(untraced.scrubber.clone());
        trace.hides_values |= untraced.hides_values;
        (output, trace)
    }

    /// Waits for the writes in flight, and then takes the trace of the requests that belong to no
    /// object.
    pub async fn untraced(&self) -> Trace {
        let _all_permits = self.in_flight.acquire_many(WRITES_IN_FLIGHT).await;
        let mut trace = std::mem::take(&mut *self.untraced.lock());
        // It is not known which handler these writes came from, or which Secrets that handler had
        // read. So any value in the writes may be secret.
        trace.hides_values = true;
        trace.scrubber.extend(self.recent_secrets.lock().clone());
        trace
    }

    /// The trace of the object that the current task handles, or else the `untraced` trace.
    fn current_trace(&self) -> Arc<Mutex<Trace>> {
        TRACE.try_with(Arc::clone).unwrap_or_else(|_| self.untraced.clone())
    }

    /// How many writes the current object's trace has. Outside `plan` there are none.
    pub fn count() -> usize {
        TRACE.try_with(|trace| trace.lock().writes.len()).unwrap_or(0)
    }

    /// Notes something whose effect `plan` cannot know. Outside `plan`, this does nothing.
    pub fn cannot_predict(what: String) {
        update_object_trace(|trace| trace.add_unpredicted(what));
    }

    /// Lets `update` add to what is known about the restart of a paced workload. Outside `plan`,
    /// this does nothing.
    pub fn note_restart(workload: Target, update: impl FnOnce(&mut PacedRestart)) {
        update_object_trace(|trace| update(trace.restarts.entry(workload).or_default()));
    }

    /// Notes a warning that a real run would post as an Event. Outside `plan`, this does nothing.
    pub fn warn(message: impl FnOnce() -> String) {
        update_object_trace(|trace| trace.add_warning(message()));
    }

    /// Notes the secret values in `json`, which is an object that a handler has read.
    pub fn note_secrets(&self, secrecy: &Secrecy, json: &[u8]) {
        if secrecy.is_empty() {
            return;
        }
        let trace = self.current_trace();
        let should_collect = trace.lock().admit_secrets(json);
        if !should_collect {
            return;
        }
        for object in objects_in(json) {
            let values = secrecy.values_in(&object);
            self.recent_secrets.lock().remember(values.clone());
            trace.lock().scrubber.extend(values);
        }
    }

    /// Runs `work`, which calls a handler a second time to see whether the handler writes something
    /// else each time, such as a random password. [`Trace`] describes this repeating state.
    pub async fn repeating<T>(work: impl Future<Output = T>) -> T {
        update_object_trace(|trace| trace.phase = Phase::Repeating);
        let output = work.await;
        update_object_trace(|trace| trace.phase = Phase::Recording);
        output
    }

    /// Sends a read as it is and a write as a dry run, and refuses any other request.
    pub(super) async fn send(
        &self,
        server: &impl Server,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let trace = self.current_trace();
        let method = request.method().clone();
        let path = request.uri().path().to_owned();
        let target = match Treatment::of(method.as_str(), &path) {
            Treatment::Read => {
                let response = self.read(server, &trace, request).await;
                // `plan` reports the failures of its own reads elsewhere. But a handler may mistake
                // a failed read, such as a 403, for a missing object. It then makes other writes
                // than the deployed operator would, so the plan says that it cannot predict what
                // follows.
                if lister() == Lister::Handler
                    && let Some(why) = why_unanswered(&response)
                {
                    trace.lock().add_unpredicted(format!("what follows {method} {path}: {why}"));
                }
                return response;
            }
            Treatment::Refuse => return Err(refuse(&trace, &method, &path, "has no dry run")),
            Treatment::DryRun(target) => target,
        };
        if trace.lock().is_full() {
            return Err(refuse(&trace, &method, &path, "comes after too many other writes"));
        }
        let (head, body) = request.into_parts();
        let body = body.collect_bytes().await.map_err(cut_short)?;
        let request =
            DryRequest::new(head, body).map_err(|why| refuse(&trace, &method, &path, why))?;
        let response = self.write(server, &trace, request, target).await;
        if let Err(failure) = &response {
            trace.lock().add_unpredicted(format!("what follows {method} {path}: {failure}"));
        }
        response
    }

    /// Sends a write as a dry run, and notes its effect in `trace`. When a handler is called a
    /// second time, a write that it has sent before gets the earlier reply and is not sent again.
    async fn write(
        &self,
        server: &impl Server,
        trace: &Mutex<Trace>,
        request: DryRequest,
        target: Target,
    ) -> Result<Response<ReplyBody>, Failure> {
        let request_fingerprint = request.fingerprint();
        let earlier_reply = trace.lock().reply_to_repeat(request_fingerprint);
        if let Some(reply) = earlier_reply {
            return Ok(reply.into_response());
        }
        let _permit = self.in_flight.acquire().await;
        if request.was_dry_already() {
            // The caller itself has asked for a dry run, so a real run would store nothing either,
            // and no write is noted. The server's warnings are still noted, because `plan` uses
            // such a request to try out the changes to the handled object.
            let response = server.send_as_it_is(request.into_http()).await?;
            if response.status().is_success() {
                trace.lock().add_server_warnings(&target, &warnings_in(response.headers()));
            }
            return Ok(response);
        }
        let secrecy = self.secret_kinds.lock().of(&target.id);
        let sent = request.body();
        let outcome = request.try_out(server, trace, target).await?;
        if outcome.write.is_none() {
            // The server has refused the write, and its message may quote secret values that were
            // sent.
            self.note_secrets(&secrecy, &sent);
        }
        // The reply to a patch has the whole object, so the handler has now read the object.
        self.note_secrets(&secrecy, &outcome.reply.body);
        trace.lock().record(request_fingerprint, outcome.reply.clone(), outcome.write);
        Ok(outcome.reply.into_response())
    }

    /// Sends a read, and notes the secret values in the object that comes back. If a handler has
    /// deleted the object earlier in this trace, the server still has it, so the 404 is made here.
    async fn read(
        &self,
        server: &impl Server,
        trace: &Mutex<Trace>,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let Some(target) = Target::parse(request.uri().path()) else {
            return server.send_as_it_is(request).await;
        };
        if trace.lock().deleted(&target).is_some() {
            return Ok(not_found(&target).into_response());
        }
        let secrecy = self.secret_kinds.lock().of(&target.id);
        if secrecy.is_empty() {
            return server.send_as_it_is(request).await;
        }
        if target.name.is_none() {
            // A list can be of any length and a watch has no end, so their secret values cannot be
            // collected. If a handler gets such a reply, `plan` shows no values for this trace at
            // all.
            if lister() == Lister::Handler {
                trace.lock().hides_values = true;
            }
            return server.send_as_it_is(request).await;
        }
        let reply = exchange(server, request).await?;
        self.note_secrets(&secrecy, &reply.body);
        Ok(reply.into_response())
    }
}

/// Who asks for the current task's reads.
fn lister() -> Lister {
    LISTER.try_with(|lister| *lister).unwrap_or(Lister::Handler)
}

/// Why a read has failed, if the deployed operator might not fail in the same way: the server gave
/// no reply, refused the credentials of `plan`, throttled the read or had an error. `None` for any
/// other reply, such as a success or a 404.
fn why_unanswered(response: &Result<Response<ReplyBody>, Failure>) -> Option<String> {
    let status = match response {
        Ok(response) => response.status(),
        Err(failure) => return Some(failure.to_string()),
    };
    let is_turned_away = matches!(
        status,
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN | StatusCode::TOO_MANY_REQUESTS
    );
    if is_turned_away || status.is_server_error() { Some(status.to_string()) } else { None }
}

/// Applies `update` to the trace of the object that the current task handles. Outside
/// [`DryRun::trace`] there is no such object, and this does nothing.
fn update_object_trace(update: impl FnOnce(&mut Trace)) {
    let _ = TRACE.try_with(|trace| update(&mut trace.lock()));
}

/// Notes a request that is not sent, and returns the failure for its caller.
fn refuse(trace: &Mutex<Trace>, method: &Method, path: &str, why: &str) -> Failure {
    let what = format!("{method} {path} {why}");
    trace.lock().add_unpredicted(what.clone());
    Failure::new(Cause::Invalid, format!("{what}, so a plan does not send it"))
}

/// What the server would answer if the object had really been deleted.
fn not_found(target: &Target) -> WholeReply {
    let status = json!({
        "apiVersion": "v1",
        "kind": "Status",
        "status": "Failure",
        "reason": "NotFound",
        "code": 404,
        "message": "it was deleted in this plan",
        "details": {"name": target.name},
    });
    WholeReply::made_up(StatusCode::NOT_FOUND, &status)
}
