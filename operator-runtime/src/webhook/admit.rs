//! Answers one AdmissionReview.
//!
//! A request skips its handler only when it is known to be exempt or outside the filter. If an
//! object cannot be read, decoded or matched, the handler runs or the failure policy decides.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use base64::{Engine as _, prelude::BASE64_STANDARD};
use operator_core::{
    admission::{self, Operation},
    client::MIGRATOR,
    json::patch,
    object::Object,
    planner::{Fault, FaultKind, Matcher},
    redact::{one_line, truncated},
    status::Patch,
};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::Instrument;

use super::refusal::{Refusal, malformed};
use crate::{
    clock,
    cluster::Cluster,
    commands::manifests::admission::AdmissionHook,
    handler::{Admission, Env, ReviewData, Secrets, invoke, span},
    registry::{Function, ObjectMatcher, Registry, secrecy},
};

const PARENT_TIMEOUT: Duration = Duration::from_secs(5);
const IDENTITY_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Deserialize)]
struct Envelope {
    request: Request,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Request {
    uid: String,
    operation: Operation,
    #[serde(default)]
    name: String,
    namespace: Option<String>,
    #[serde(default)]
    user_info: User,
    dry_run: Option<bool>,
    options: Option<WriteOptions>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct WriteOptions {
    field_manager: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct User {
    username: String,
    uid: Option<String>,
    groups: Option<Vec<String>>,
    extra: Option<BTreeMap<String, Vec<String>>>,
}

/// Why a request is not simply allowed.
enum Objection {
    Denied(String),
    Undecodable(String),
    /// The parent of a subresource does not exist, so its labels are unknown.
    ParentNotFound(String),
    Failed(String),
}

pub(super) async fn answer(
    env: &Env,
    registry: &Registry,
    hook: &AdmissionHook<'_>,
    body: &[u8],
) -> Result<Value, Refusal> {
    let request = serde_json::from_slice::<Envelope>(body)
        .map_err(|_| malformed("an AdmissionReview"))?
        .request;
    let [new_json, old_json] =
        ["object", "oldObject"].map(|key| operator_core::json::find(body, &["request", key]));
    let json = new_json.or(old_json).filter(|json| json.starts_with('{'));
    let json = json.ok_or_else(|| malformed("an AdmissionReview about an object"))?.as_bytes();
    // The options of `exec` and its like do not say whose they are.
    let named = (request.operation == Operation::Connect)
        .then(|| operator_core::json::parse(json))
        .flatten()
        .map(|mut options| {
            patch::merge(
                &mut options,
                &json!({"metadata": {"name": request.name, "namespace": request.namespace}}),
            );
            options.to_string()
        });
    let json = named.as_ref().map_or(json, String::as_bytes);
    let (object, old) = (Object::decode(json), old_json.map(|old| Object::decode(old.as_bytes())));
    let secrecy = secrecy(registry.functions(), hook.resource);
    let secrets = Arc::<Secrets>::default();
    secrets.note(&secrecy, json);
    if let Some(old_json) = old_json {
        secrets.note(&secrecy, old_json.as_bytes());
    }
    let is_update = request.operation == Operation::Update;
    // Anybody can claim that field manager, but gains nothing from a write that changes nothing.
    let manager = request.options.and_then(|options| options.field_manager);
    let is_migration = manager
        .is_some_and(|manager| manager.strip_suffix(MIGRATOR) == Some(env.cluster.name.as_str()));
    let passes = match &old {
        // Only the metadata of a too deeply nested object is known, so it cannot be compared.
        Some(old) if !is_update || old.body_missing() || object.body_missing() => false,
        Some(old) if is_migration && admission::only_managed_fields(old, &object) => true,
        Some(old) => {
            is_exempt(&env.cluster, registry, old, &object, &request.user_info.username).await
        }
        None => false,
    };
    let is_new = match (&old, old_json) {
        (Some(old), Some(old_json)) if is_update && !hook.function.selects_by_parent() => {
            newly_matches(hook, old, old_json, &object)
        }
        _ => Ok(false),
    };
    let old = if is_new == Ok(true) { None } else { old };
    let fields = &hook.function.handler.filter.fields;
    let User { username, uid, groups, extra } = request.user_info;
    let admission = Arc::new(Admission {
        changes: admission::changes(old.as_ref(), &object, fields, &secrecy),
        secrets,
        review: ReviewData {
            operation: request.operation,
            name: request.name,
            namespace: request.namespace,
            user: username,
            user_uid: uid,
            user_extra: extra.unwrap_or_default(),
            groups: groups.unwrap_or_default(),
            dry_run: request.dry_run == Some(true),
            warnings: Arc::default(),
        },
        edit: Arc::default(),
        object,
        old,
    });
    let span = span(&admission.object, &hook.function.handler.key);
    let decided = if passes {
        Ok(())
    } else if let Err(panic) = is_new {
        Err(Objection::Failed(admission.secrets.scrub(&panic)))
    } else {
        decide(env, registry, hook, &admission, json).instrument(span.clone()).await
    };

    let mut response = json!({"uid": request.uid, "allowed": true});
    let mut deny = |code: u16, message: &str| {
        patch::merge(
            &mut response,
            &json!({"allowed": false, "status": {"code": code, "message": message}}),
        )
    };
    match decided {
        Ok(()) => {
            let object = admission.object.value();
            let changes = json_patch_for(
                object,
                &Patch::to_merge_patches(&admission.edit.take(), object, clock::now()),
            );
            if !changes.is_empty() && new_json.is_some() {
                response["patchType"] = "JSONPatch".into();
                response["patch"] = BASE64_STANDARD.encode(json!(changes).to_string()).into();
            }
        }
        Err(Objection::Denied(why)) => deny(400, &why),
        Err(
            Objection::Undecodable(why) | Objection::ParentNotFound(why) | Objection::Failed(why),
        ) if hook.fails_open() => {
            span.in_scope(|| {
                tracing::warn!("failed, and the request is allowed: {}", one_line(&why))
            });
            admission.review.warn(&format!("{} was skipped: {why}", hook.name));
        }
        Err(Objection::Undecodable(why)) => deny(400, &why),
        // Clients get the answer that they expect from the API server. `kubectl drain`, for
        // example, goes on after an eviction is answered with NotFound.
        Err(Objection::ParentNotFound(why)) => {
            deny(404, &why);
            response["status"]["reason"] = "NotFound".into();
        }
        Err(Objection::Failed(why)) => {
            span.in_scope(|| {
                tracing::warn!("failed, and the request is refused: {}", one_line(&why))
            });
            deny(500, &format!("the webhook failed: {why}"));
        }
    }
    let shown = |warning: &String| truncated(&admission.secrets.scrub(warning), 256);
    response["warnings"] = admission.review.warnings.lock().iter().map(shown).collect();
    Ok(review_with(response))
}

/// Whether an update brings an object under a webhook that judges new objects, so that the webhook
/// has never judged this object. The error is a panic of `when` on the old object.
fn newly_matches(
    hook: &AdmissionHook<'_>,
    old: &Object,
    old_json: &str,
    object: &Object,
) -> Result<bool, String> {
    let handler = &hook.function.handler;
    let operations = hook.function.registration.options.operations;
    let matches_as_new = (operations.is_empty() || operations.contains(&"CREATE"))
        && handler.filter.selects(object)
        && admission::fields_match(&handler.filter, None, object);
    if !matches_as_new {
        return Ok(false);
    }
    if !handler.filter.selects(old) {
        return Ok(true);
    }
    let functions = std::slice::from_ref(hook.function);
    let mut matcher = ObjectMatcher::new(functions, old_json.as_bytes().into(), None, old);
    // `when` cannot have accepted an object that does not decode.
    if handler.filter.when && matcher.decodes(handler).is_err() {
        return Ok(true);
    }
    Ok(!matcher.accepts(handler)?)
}

async fn decide(
    env: &Env,
    registry: &Registry,
    hook: &AdmissionHook<'_>,
    admission: &Arc<Admission>,
    json: &[u8],
) -> Result<(), Objection> {
    let Function { registration, handler, .. } = hook.function;
    let old = admission.old.as_ref().filter(|_| admission.review.operation == Operation::Update);
    let parent = parent_of(&env.cluster, hook, &admission.review).await?;
    // Only the metadata of a too deeply nested object is known. If that is the old object, any
    // field may have changed. If it is the new object, no filter can rule it out.
    let fields_match = old.is_some_and(Object::body_missing)
        || admission::fields_match(&handler.filter, old, &admission.object);
    let matches =
        handler.filter.selects(parent.as_ref().unwrap_or(&admission.object)) && fields_match;
    if !admission.object.body_missing() && !matches {
        return Ok(());
    }
    let mut matcher = ObjectMatcher::new(
        std::slice::from_ref(hook.function),
        json.into(),
        None,
        &admission.object,
    );
    let decoded = matcher.decoded(handler).map_err(Objection::Undecodable)?;
    if !matcher
        .accepts(handler)
        .map_err(|panic| Objection::Failed(admission.secrets.scrub(&panic)))?
    {
        return Ok(());
    }
    check_ready(env, registry, hook.function).map_err(Objection::Failed)?;
    let mut call = hook.function.call_in(env, Some(decoded));
    call.admission = Some(admission.clone());
    call.run.time_limit = Some(hook.timeout());
    match invoke(&registration.call, &call.into()).await {
        Ok(_) => Ok(()),
        Err(Fault { kind: FaultKind::Permanent, message, .. }) => Err(Objection::Denied(message)),
        Err(Fault { message, .. }) => Err(Objection::Failed(message)),
    }
}

/// The object whose labels decide, if that is not the request's own.
async fn parent_of(
    cluster: &Cluster,
    hook: &AdmissionHook<'_>,
    review: &ReviewData,
) -> Result<Option<Object>, Objection> {
    if !hook.function.selects_by_parent() {
        return Ok(None);
    }
    let name = &review.name;
    let path = hook.resource.object_path(review.namespace.as_deref(), name);
    match cluster.api.with_timeout("get", PARENT_TIMEOUT, cluster.api.get_optional(&path)).await {
        Ok(Some(parent)) => Ok(Some(parent.into())),
        // The API server looks a pod up only after it has admitted an `exec`. By then a
        // StatefulSet may have created the pod again, with labels that the webhook selects.
        Ok(None) => Err(Objection::ParentNotFound(format!("{} {name:?} not found", hook.resource))),
        Err(failure) => {
            Err(Objection::Failed(format!("cannot read the labels of {name}: {failure}")))
        }
    }
}

/// The answer of a webhook that this release has dropped.
pub(super) fn allow(body: &[u8]) -> Result<Value, Refusal> {
    let request = serde_json::from_slice::<Envelope>(body)
        .map_err(|_| malformed("an AdmissionReview"))?
        .request;
    Ok(review_with(json!({"uid": request.uid, "allowed": true})))
}

fn review_with(response: Value) -> Value {
    json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response})
}

/// Webhooks are served before start-up ends, so a handler's `State` or `Cache` may not be ready
/// yet.
pub(super) fn check_ready(
    env: &Env,
    registry: &Registry,
    function: &Function,
) -> Result<(), String> {
    let listed = env.cluster.have_synced(&registry.sources_of(function));
    let started = function.registration.needs.states.iter().all(|(id, _)| env.states.contains(id));
    (listed && started).then_some(()).ok_or_else(|| "the operator is still starting".into())
}

/// Exempts updates that only remove finalizers, so that a deletion can always finish, and the
/// operator's own bookkeeping writes.
async fn is_exempt(
    cluster: &Cluster,
    registry: &Registry,
    old: &Object,
    object: &Object,
    user: &str,
) -> bool {
    if admission::only_releases(old, object) {
        return true;
    }
    let mut known_as = cluster.known_as.subscribe();
    admission::only_bookkeeping(old, object, &cluster.name, registry.kopf.as_ref())
        && tokio::time::timeout(IDENTITY_TIMEOUT, known_as.wait_for(Option::is_some))
            .await
            .is_ok_and(|name| name.is_ok_and(|name| name.as_deref() == Some(user)))
}

/// Diffs against the request's own JSON, so that fields missing from the Rust type are never
/// touched.
fn json_patch_for(object: &Value, edits: &[Value]) -> json_patch::Patch {
    let mut edited = object.clone();
    edits.iter().for_each(|edit| patch::merge(&mut edited, edit));
    json_patch::diff(object, &edited)
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEYS: [&str; 8] = ["a", "a/b", "~", "~0", "~1/", "", "0", "-"];

    fn random(rng: &mut fastrand::Rng, depth: u8, nulls: bool) -> Value {
        let member = |_| {
            let value = match rng.u8(..6) {
                0 if nulls => Value::Null,
                1..=3 if depth > 0 => random(rng, depth - 1, nulls),
                4 => (0..rng.u8(..4)).map(|_| random(rng, 0, false)).collect(),
                _ => rng.u8(..3).into(),
            };
            (KEYS[rng.usize(..KEYS.len())], value)
        };
        (0..3).map(member).collect()
    }

    #[test]
    fn the_patch_turns_the_requests_object_into_the_edited_one() {
        let mut rng = fastrand::Rng::with_seed(5);
        for _ in 0..3000 {
            let object = random(&mut rng, 3, false);
            let (merged, key) = (random(&mut rng, 3, true), KEYS[rng.usize(..KEYS.len())]);
            let edits = [
                merged.clone(),
                json!({"metadata": {"labels": {key: "set"}}}),
                json!({"metadata": {"annotations": {key: null}}}),
            ];

            let mut expected = object.clone();
            json_patch::merge(&mut expected, &merged);
            expected["metadata"] = json!({"labels": {key: "set"}, "annotations": {}});
            let (mut patched, sent) = (object.clone(), json!(json_patch_for(&object, &edits)));
            json_patch::patch(
                &mut patched,
                &serde_json::from_value::<json_patch::Patch>(sent).unwrap(),
            )
            .unwrap();
            assert_eq!(patched, expected);
        }
    }
}
