//! Turns each write of a session into a server-side dry run, and notes what it would have changed.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use bytes::Bytes;
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use http_body_util::Full;
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, SemaphorePermit};

use super::body::{OBJECT_LIMIT, ReplyBody, boxed, collect, cut_short};
use crate::{
    backoff::fingerprint,
    failure::{Cause, Failure},
    json,
    plan::{Target, Treatment, delete_options, with_dry_run},
    redact::{Scrubber, Secrecy, SecretKinds, objects_in},
};

/// It covers handlers' own clients, which have no other limit.
const IN_FLIGHT: u32 = 20;
const MOST_IN_A_TRACE: usize = 10_000;
/// The spellings of a secret value take many times its size.
const MOST_SECRET_BYTES: usize = 256 << 10;

tokio::task_local! {
    static TRACE: Arc<Mutex<Trace>>;
    static LISTER: Lister;
}

/// Who asks for the lists that are read outside a pass.
#[derive(Clone, Copy, PartialEq)]
pub enum Lister {
    /// The plan fills its stores. An object counts as read only once a handler is handed it.
    Plan,
    /// User code lists objects, and may use any value in them.
    Handler,
}

/// Turns on the dry run of every session that was opened with a clone of this switch, including
/// the sessions that are already in use. It cannot be turned off again.
#[derive(Clone, Default)]
pub struct DryRunSwitch(Arc<OnceLock<DryRun>>);

impl DryRunSwitch {
    /// From now on, those sessions store nothing in the cluster.
    pub fn turn_on(&self) -> &DryRun {
        self.0.get_or_init(|| DryRun {
            untraced: Arc::default(),
            recent_secrets: Mutex::default(),
            secret_kinds: Mutex::default(),
            in_flight: Semaphore::new(IN_FLIGHT as usize),
        })
    }

    /// The dry run, if the switch is on.
    pub fn dry_run(&self) -> Option<&DryRun> {
        self.0.get()
    }
}

/// A dry run in progress. It notes each write in the [`Trace`] of the task that made it.
pub struct DryRun {
    /// For requests from `main`, from start-up handlers and from tasks that handlers have spawned.
    /// What these have read may reach any object's handlers.
    untraced: Arc<Mutex<Trace>>,
    /// The newest secret values of all passes, since a `State` can take one from pass to pass.
    recent_secrets: Mutex<Scrubber>,
    secret_kinds: Mutex<SecretKinds>,
    in_flight: Semaphore,
}

/// What one object's handlers would have done.
#[derive(Default)]
pub struct Trace {
    /// The writes that the server accepted, in order.
    pub writes: Vec<DryWrite>,
    /// Such as a request that has no dry run.
    pub unpredicted: BTreeSet<String>,
    /// The operator's own, which a real run would post as Events.
    pub warnings: BTreeSet<String>,
    /// The secret values in what was handed to the handlers.
    pub scrubber: Scrubber,
    /// Some secret value may be unknown to `scrubber`, so no value may be shown.
    pub hides_values: bool,
    secret_bytes: usize,
    /// The fingerprints of the objects that `secret_bytes` counts.
    noted: HashSet<u64>,
    /// What a handler wrote differently when it was called again.
    pub varying: Vec<Target>,
    /// By the request's fingerprint.
    replies: HashMap<u64, (StatusCode, Bytes)>,
    is_repeating: bool,
}

/// A write that the server accepted as a dry run.
pub struct DryWrite {
    /// What was written to.
    pub target: Target,
    /// What a real write would have done.
    pub effect: Effect,
}

/// What a write would have done to its object.
pub enum Effect {
    /// The object would be created like this.
    Create(Value),
    /// The object would change.
    Update {
        /// The object as it is stored.
        before: Value,
        /// The object after the write.
        after: Value,
    },
    /// `after` is the request's body, since the server gives no defaults for a name that is taken.
    Replace {
        /// The object as it is stored.
        before: Value,
        /// The object after the write.
        after: Value,
    },
    /// The object, whose last state this is, would be deleted.
    Delete(Value),
    /// A write to a subresource that is no part of the object, or the deletion of a collection.
    Other(Method),
}

/// The session's own way to send a request.
pub(super) trait Server: Sync {
    fn send_as_it_is(
        &self,
        request: Request<Body>,
    ) -> impl Future<Output = Result<Response<ReplyBody>, Failure>> + Send;
}

impl DryRun {
    /// Until this is called, only Secrets are known to have secret fields.
    pub fn set_secret_kinds(&self, kinds: SecretKinds) {
        *self.secret_kinds.lock() = kinds;
    }

    /// Runs `work`, whose lists are asked for by `lister`.
    pub async fn listing_as<T>(lister: Lister, work: impl Future<Output = T>) -> T {
        LISTER.scope(lister, work).await
    }

    /// Runs one object's pass.
    pub async fn trace<T>(&self, work: impl Future<Output = T>) -> (T, Trace) {
        let trace = Arc::<Mutex<Trace>>::default();
        let output = TRACE.scope(trace.clone(), work).await;
        let mut trace = std::mem::take(&mut *trace.lock());
        trace.scrubber.extend(self.recent_secrets.lock().clone());
        let untraced = self.untraced.lock();
        trace.scrubber.extend(untraced.scrubber.clone());
        trace.hides_values |= untraced.hides_values;
        (output, trace)
    }

    fn current_trace(&self) -> Arc<Mutex<Trace>> {
        TRACE.try_with(Arc::clone).unwrap_or_else(|_| self.untraced.clone())
    }

    /// How many writes the current task has made.
    pub fn count() -> usize {
        TRACE.try_with(|trace| trace.lock().writes.len()).unwrap_or_default()
    }

    /// Notes something whose effect the plan cannot know. Outside a plan, it does nothing.
    pub fn cannot_predict(what: String) {
        let _ = TRACE.try_with(|trace| add(&mut trace.lock().unpredicted, what));
    }

    /// Notes a warning that a real run would post as an Event. Outside a plan, it does nothing.
    pub fn warn(message: impl FnOnce() -> String) {
        let _ = TRACE.try_with(|trace| add(&mut trace.lock().warnings, message()));
    }

    /// `json` is an object that a handler has read.
    pub fn note_secrets(&self, secrecy: &Secrecy, json: &[u8]) {
        let trace = self.current_trace();
        if secrecy.is_empty() || !trace.lock().admit_secrets(json) {
            return;
        }
        for object in objects_in(json) {
            let values = secrecy.values_in(&object);
            self.recent_secrets.lock().remember(values.clone());
            trace.lock().scrubber.extend(values);
        }
    }

    /// Runs `work` a second time. A request that was made before gets its reply again, and any
    /// other write is noted as varying.
    pub async fn repeating<T>(work: impl Future<Output = T>) -> T {
        let set =
            |is_repeating| TRACE.try_with(|trace| trace.lock().is_repeating = is_repeating).ok();
        set(true);
        let output = work.await;
        set(false);
        output
    }

    /// Waits for the writes in flight, and takes those that belong to no object.
    pub async fn untraced(&self) -> Trace {
        let _all = self.in_flight.acquire_many(IN_FLIGHT).await;
        // Nothing says which handler they came from, and so which Secrets it had read.
        let mut trace = Trace { hides_values: true, ..std::mem::take(&mut *self.untraced.lock()) };
        trace.scrubber.extend(self.recent_secrets.lock().clone());
        trace
    }

    async fn permit(&self) -> Option<SemaphorePermit<'_>> {
        self.in_flight.acquire().await.ok()
    }

    pub(super) async fn send(
        &self,
        server: &impl Server,
        request: Request<Body>,
    ) -> Result<Response<ReplyBody>, Failure> {
        let trace = self.current_trace();
        let (method, path) = (request.method().clone(), request.uri().path().to_owned());
        let refuse = |why: &str| {
            let what = format!("{method} {path} {why}");
            add(&mut trace.lock().unpredicted, what.clone());
            Err(Failure::new(Cause::Invalid, format!("{what}, so a plan does not send it")))
        };
        let target = match Treatment::of(method.as_str(), &path) {
            Treatment::Read => return self.read(server, &trace, request).await,
            Treatment::Refuse => return refuse("has no dry run"),
            Treatment::DryRun(_) if trace.lock().replies.len() >= MOST_IN_A_TRACE => {
                return refuse("comes after too many other writes");
            }
            Treatment::DryRun(target) => target,
        };
        let (mut head, body) = request.into_parts();
        let mut body = body.collect_bytes().await.map_err(cut_short)?;
        let mut was_dry =
            head.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "dryRun=All"));
        if method == Method::DELETE {
            let Some(options) = delete_options(&body) else {
                return refuse("has a body that is not JSON");
            };
            was_dry = if body.is_empty() {
                was_dry
            } else {
                json::parse(&body).as_ref() == Some(&options)
            };
            body = options.to_string().into();
            head.headers.remove(header::CONTENT_LENGTH);
            head.headers
                .insert(header::CONTENT_TYPE, header::HeaderValue::from_static("application/json"));
        }
        let Ok(uri) = with_dry_run(&path, head.uri.query()).parse() else {
            return refuse("has a bad query");
        };
        head.uri = uri;
        let id = fingerprint((&head.method, &head.uri, &body));
        let (known, is_repeating) = {
            let trace = trace.lock();
            (trace.replies.get(&id).cloned(), trace.is_repeating)
        };
        if let Some((status, bytes)) = known.filter(|_| is_repeating) {
            return Ok(reply(status, bytes));
        }
        let _permit = self.permit().await;
        if was_dry {
            return server.send_as_it_is(Request::from_parts(head, body.into())).await;
        }
        let secrecy = self.secret_kinds.lock().of(&target.id);
        let (status, bytes, write) = try_out(server, &trace, head, body, target).await?;
        // The reply to a patch holds the whole object.
        self.note_secrets(&secrecy, &bytes);
        let mut trace = trace.lock();
        trace.replies.insert(id, (status, bytes.clone()));
        match write {
            Some(write) if is_repeating => trace.varying.push(write.target),
            write => trace.writes.extend(write),
        }
        Ok(reply(status, bytes))
    }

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
            let status = json!({
                "kind": "Status", "apiVersion": "v1", "status": "Failure", "reason": "NotFound", "code": 404,
                "message": "it was deleted in this plan", "details": {"name": target.name},
            });
            return Ok(reply(StatusCode::NOT_FOUND, status.to_string().into()));
        }
        let secrecy = self.secret_kinds.lock().of(&target.id);
        if secrecy.is_empty() {
            return server.send_as_it_is(request).await;
        }
        if target.name.is_none() {
            // A list can be of any length, and a watch has no end.
            if LISTER.try_with(|lister| *lister).unwrap_or(Lister::Handler) == Lister::Handler {
                trace.lock().hides_values = true;
            }
            return server.send_as_it_is(request).await;
        }
        let (status, bytes) = exchange(server, request).await?;
        self.note_secrets(&secrecy, &bytes);
        Ok(reply(status, bytes))
    }
}

fn add(texts: &mut BTreeSet<String>, text: String) {
    texts.extend((texts.len() < MOST_IN_A_TRACE).then_some(text));
}

impl Trace {
    /// Counts an object with secret fields. Returns whether its values are new and there is room
    /// for them. Without room, every value is hidden.
    fn admit_secrets(&mut self, json: &[u8]) -> bool {
        if self.secret_bytes > MOST_SECRET_BYTES || !self.noted.insert(fingerprint(json)) {
            return false;
        }
        self.secret_bytes += json.len();
        let has_room = self.secret_bytes <= MOST_SECRET_BYTES;
        self.hides_values |= !has_room;
        has_room
    }

    /// The last state of an object that an earlier write has deleted.
    fn deleted(&self, target: &Target) -> Option<Value> {
        match &self
            .writes
            .iter()
            .rfind(|write| write.target == *target && !self.is_repeating)?
            .effect
        {
            Effect::Delete(before) => Some(before.clone()),
            _ => None,
        }
    }
}

/// Sends a dry run. If the server accepts it, this finds out what it would change.
async fn try_out(
    server: &impl Server,
    trace: &Mutex<Trace>,
    head: Parts,
    body: Bytes,
    mut target: Target,
) -> Result<(StatusCode, Bytes, Option<DryWrite>), Failure> {
    let method = head.method.clone();
    let is_apply = head
        .headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|kind| kind == "application/apply-patch+yaml");
    let is_create = method == Method::POST && target.name.is_none();
    let wanted = || json::parse(&body).filter(|wanted| wanted["metadata"].is_object());
    if is_create {
        target.name =
            wanted().and_then(|wanted| wanted["metadata"]["name"].as_str().map(Into::into));
    }
    let predecessor = trace.lock().deleted(&target).filter(|_| is_create || is_apply);
    if let Some((before, after)) = predecessor.and_then(|before| Some((before, wanted()?))) {
        return replace(server, target, before, after).await;
    }
    let (status, bytes) = exchange(server, Request::from_parts(head, body.into())).await?;
    if !status.is_success() {
        return Ok((status, bytes, None));
    }
    let after = json::parse(&bytes).unwrap_or_default();
    let is_whole =
        target.subresource.as_deref().is_none_or(|name| ["status", "scale"].contains(&name));
    let effect = if is_whole && (is_create || status == StatusCode::CREATED) {
        Effect::Create(after)
    } else if is_whole && target.name.is_some() {
        let path =
            target.subresource.iter().fold(target.path(), |path, name| format!("{path}/{name}"));
        let (found, live) = exchange(server, request(Method::GET, &path, Vec::new())?).await?;
        match json::parse(live).filter(|_| found.is_success()) {
            Some(before) if method == Method::DELETE => Effect::Delete(before),
            Some(before) => Effect::Update { before, after },
            None => Effect::Other(method),
        }
    } else {
        Effect::Other(method)
    };
    Ok((status, bytes, Some(DryWrite { target, effect })))
}

/// The server still has the predecessor. It validates a create before it finds the name taken.
async fn replace(
    server: &impl Server,
    target: Target,
    before: Value,
    mut after: Value,
) -> Result<(StatusCode, Bytes, Option<DryWrite>), Failure> {
    after["metadata"].as_object_mut().map(|metadata| metadata.remove("resourceVersion"));
    let collection = with_dry_run(&target.id.collection_path(target.namespace.as_deref()), None);
    let (status, bytes) =
        exchange(server, request(Method::POST, &collection, after.to_string().into())?).await?;
    if !status.is_success() && status != StatusCode::CONFLICT {
        return Ok((status, bytes, None));
    }
    after["metadata"]["uid"] = format!("{:032x}", fastrand::u128(..)).into();
    after["metadata"]["generation"] = 1.into();
    Ok((
        StatusCode::CREATED,
        after.to_string().into(),
        Some(DryWrite { target, effect: Effect::Replace { before, after } }),
    ))
}

fn request(method: Method, url: &str, body: Vec<u8>) -> Result<Request<Body>, Failure> {
    let request =
        Request::builder().method(method).uri(url).header(header::CONTENT_TYPE, "application/json");
    request
        .body(body.into())
        .map_err(|error| Failure::new(Cause::Invalid, format!("cannot ask for {url}: {error}")))
}

async fn exchange(
    server: &impl Server,
    request: Request<Body>,
) -> Result<(StatusCode, Bytes), Failure> {
    let response = server.send_as_it_is(request).await?;
    Ok((response.status(), collect(response.into_body(), OBJECT_LIMIT).await?))
}

fn reply(status: StatusCode, bytes: Bytes) -> Response<ReplyBody> {
    let mut response = Response::new(boxed(Full::new(bytes)));
    *response.status_mut() = status;
    response
}
