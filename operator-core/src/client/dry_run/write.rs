//! Sends one write as a dry run for the command `plan`, and finds out what the real write would
//! change.
//!
//! The reply to a dry run is the object after the write. Since nothing was stored, a GET that
//! follows it returns the object before the write.

use bytes::Bytes;
use http::{HeaderValue, Method, Request, StatusCode, header, request::Parts};
use kube::client::Body;
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{
    exchange::{Server, WholeReply, exchange, json_request},
    trace::{DryWrite, Effect, Phase, Trace},
};
use crate::{
    backoff::fingerprint,
    children::{admitted::probe_name, replacement},
    client::garbled,
    failure::{self, Failure, Reply, classify},
    json::{self, patch},
    object::Object,
    plan::{Target, delete_options, is_plain_answer, successor, with_dry_run},
};

/// A write that has been changed so that the server stores nothing.
pub(super) struct DryRequest {
    head: Parts,
    body: Bytes,
    was_dry_already: bool,
}

/// What came of a dry run.
pub(super) struct Outcome {
    /// The reply for the handler.
    pub(super) reply: WholeReply,
    /// What the real write would do; `None` if the server refused the write.
    pub(super) write: Option<DryWrite>,
}

impl DryRequest {
    /// Changes a write into a dry run. The error says why that cannot be done.
    pub(super) fn new(mut head: Parts, mut body: Bytes) -> Result<Self, &'static str> {
        let query = head.uri.query();
        let mut was_dry_already =
            query.is_some_and(|query| query.split('&').any(|pair| pair == "dryRun=All"));
        // The server ignores the query of a delete that has a body, so the body must say `dryRun`.
        if head.method == Method::DELETE {
            let dry_options = delete_options(&body).ok_or("has a body that is not JSON")?;
            if !body.is_empty() {
                was_dry_already = json::parse(&body).as_ref() == Some(&dry_options);
            }
            body = dry_options.to_string().into();
            head.headers.remove(header::CONTENT_LENGTH);
            head.headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        }
        head.uri = with_dry_run(head.uri.path(), query).parse().map_err(|_| "has a bad query")?;
        Ok(Self { head, body, was_dry_already })
    }

    /// Whether the caller itself had asked for a dry run.
    pub(super) fn was_dry_already(&self) -> bool {
        self.was_dry_already
    }

    /// A hash by which the [`Trace`] recognises the same request when a handler is called again.
    pub(super) fn fingerprint(&self) -> u64 {
        fingerprint((&self.head.method, &self.head.uri, &self.body))
    }

    pub(super) fn body(&self) -> Bytes {
        self.body.clone()
    }

    pub(super) fn into_http(self) -> Request<Body> {
        Request::from_parts(self.head, self.body.into())
    }

    fn is_apply(&self) -> bool {
        let content_type = self.head.headers.get(header::CONTENT_TYPE);
        content_type.is_some_and(|content_type| content_type == "application/apply-patch+yaml")
    }

    /// The body, if the body is an object with `metadata`.
    fn object(&self) -> Option<Value> {
        json::parse(&self.body).filter(|object| object["metadata"].is_object())
    }

    /// Sends the dry run. If the server accepts it, finds out what it would change.
    pub(super) async fn try_out(
        self,
        server: &impl Server,
        trace: &Mutex<Trace>,
        mut target: Target,
    ) -> Result<Outcome, Failure> {
        let method = self.head.method.clone();
        let is_create = method == Method::POST && target.name.is_none();
        let object = if is_create || self.is_apply() { self.object() } else { None };
        if is_create && let Some(object) = &object {
            // The path of a create has no name.
            target.name = object["metadata"]["name"].as_str().map(Into::into);
        }
        // A handler may delete an object and then create it again. The delete was only a dry run,
        // so the server would refuse the create, or treat the apply as an update.
        if let Some(object) = &object {
            let deleted = trace.lock().deleted(&target);
            if let Some(before) = deleted {
                return create_again(server, trace, target, before, object.clone()).await;
            }
        }

        let reply = exchange(server, self.into_http()).await?;
        if !reply.status.is_success() {
            // An apply with a UID is meant for an object that exists, so it would create nothing.
            let new_object = object.filter(|object| object["metadata"]["uid"].is_null());
            return Ok(after_refusal(trace, target, new_object, reply));
        }
        // The server has accepted the write, so it is reported even if the reply is not JSON.
        let after = json::parse(&reply.body).unwrap_or(Value::Null);
        let writes_the_object =
            matches!(target.subresource.as_deref(), None | Some("status" | "scale"));
        let effect = if !writes_the_object {
            Effect::Other(method)
        } else if is_create || reply.status == StatusCode::CREATED {
            Effect::Create(after)
        } else {
            match stored_state(server, &target).await? {
                Some(before) if method == Method::DELETE => Effect::Delete(before),
                Some(before) => Effect::Update { before, after },
                None => Effect::Other(method),
            }
        };
        Ok(Outcome { reply, write: Some(DryWrite { target, effect }) })
    }
}

/// Decides what a refused dry run means for the real write, and notes that in `trace`. `new_object`
/// is the object that the write would create, if any.
fn after_refusal(
    trace: &Mutex<Trace>,
    target: Target,
    new_object: Option<Value>,
    reply: WholeReply,
) -> Outcome {
    let answer = Reply::new(reply.status.as_u16(), &reply.body);
    let refusal = classify(&failure::Request::new(), &answer).unwrap_or_else(garbled);
    let mut trace = trace.lock();
    let Some(needed) = trace.creation_behind(&refusal) else {
        // A refusal that handlers expect, such as "already exists", is not worth reporting.
        if !is_plain_answer(&refusal, new_object.is_some()) {
            trace.add_refusal(target, refusal);
        }
        return Outcome { reply, write: None };
    };
    // Say the handler has created a Namespace, and now puts a child into it. The server refuses the
    // dry run because it has not stored the Namespace, but the real write might succeed. So the
    // handler is told that the child was created.
    if trace.phase == Phase::Recording {
        let what = format!("whether the server accepts {target}, which needs the new {needed}");
        trace.add_unpredicted(what);
    }
    match new_object {
        Some(object) => {
            let write = DryWrite { target, effect: Effect::Create(object.clone()) };
            Outcome { reply: as_if_created(object), write: Some(write) }
        }
        None => Outcome { reply, write: None },
    }
}

/// Makes up the reply to a successful create, for an object that the server could not try out.
/// `object` must have `metadata`.
fn as_if_created(mut object: Value) -> WholeReply {
    let metadata = json!({
        "resourceVersion": null,
        "uid": format!("{:032x}", fastrand::u128(..)),
        "generation": 1,
    });
    patch::merge(&mut object["metadata"], &metadata);
    WholeReply::made_up(StatusCode::CREATED, &object)
}

/// The target as the server has it; `None` for a collection, or if the server refuses the read.
async fn stored_state(server: &impl Server, target: &Target) -> Result<Option<Value>, Failure> {
    if target.name.is_none() {
        return Ok(None);
    }
    let path = match &target.subresource {
        Some(subresource) => format!("{}/{subresource}", target.path()),
        None => target.path(),
    };
    let reply = exchange(server, json_request(Method::GET, &path, Vec::new())?).await?;
    if reply.status.is_success() { Ok(json::parse(reply.body)) } else { Ok(None) }
}

/// Tries out the creation of an object that a handler has deleted earlier in the trace. That delete
/// was a dry run, so the server still has the object.
///
/// The server validates a create before it finds the name taken, so a 409 means that the new object
/// is valid. The handler gets the reply that it would have got after a real delete.
async fn create_again(
    server: &impl Server,
    trace: &Mutex<Trace>,
    target: Target,
    before: Value,
    mut body: Value,
) -> Result<Outcome, Failure> {
    if let Some(metadata) = body["metadata"].as_object_mut() {
        metadata.remove("resourceVersion");
    }
    // The old object still holds its allocations, such as a Service's cluster IP, so the server
    // would refuse a body that asks for them. A real delete would have freed them.
    let mut tried = body.clone();
    replacement::drop_allocations_of(&Object::from(before.clone()), &mut tried);
    let reply = dry_create(server, &target, &tried).await?;
    if !reply.status.is_success() && reply.status != StatusCode::CONFLICT {
        return Ok(after_refusal(trace, target, Some(body), reply));
    }
    let reply = WholeReply { warnings: reply.warnings, ..as_if_created(body.clone()) };

    // A 409 does not show which defaults the server would add. To learn them, try the create again
    // under a name that is not taken.
    tried["metadata"]["name"] = probe_name(target.name.as_deref().unwrap_or_default()).into();
    let probed = dry_create(server, &target, &tried).await?;
    let effect = match json::parse(&probed.body) {
        Some(probe) if probed.status.is_success() => {
            Effect::Replace { after: successor(&before, &body, probe), before, has_defaults: true }
        }
        _ => Effect::Replace { before, after: body, has_defaults: false },
    };
    Ok(Outcome { reply, write: Some(DryWrite { target, effect }) })
}

async fn dry_create(
    server: &impl Server,
    target: &Target,
    object: &Value,
) -> Result<WholeReply, Failure> {
    let url = with_dry_run(&target.id.collection_path(target.namespace.as_deref()), None);
    exchange(server, json_request(Method::POST, &url, object.to_string().into())?).await
}
