//! Answers one AdmissionReview for one `on::validate` or `on::mutate` handler.
//!
//! 1. [`request`] reads the review and its objects.
//! 2. [`exempt`] allows the few updates that no handler may block.
//! 3. [`decide()`] checks the handler's filters, and calls the handler.
//! 4. [`response`] turns the outcome into the answer.
//!
//! A request skips its handler only when it is known to be exempt or outside the filters. If an
//! object cannot be read, decoded or matched, the handler runs or the webhook's failure policy
//! decides. So nobody gets past a webhook by sending an odd object.

mod decide;
mod exempt;
mod request;
mod response;

use std::sync::Arc;

use operator_core::{
    admission::{self, Operation},
    object::Object,
    planner::Matcher,
    redact::Secrecy,
};
use serde_json::Value;
use tracing::Instrument;

use self::{
    decide::decide,
    request::{Objects, Request},
    response::Response,
};
use super::refusal::Refusal;
use crate::{
    commands::manifests::admission::AdmissionWebhook,
    handler::{Admission, Env, Secrets, span},
    registry::{ObjectMatcher, Registry, secrecy},
};

/// Returns the AdmissionReview that answers the review in `body`.
pub(super) async fn answer(
    env: &Env,
    registry: &Registry,
    webhook: &AdmissionWebhook<'_>,
    body: &[u8],
) -> Result<Value, Refusal> {
    let request = Request::parse(body)?;
    let objects = Objects::find(body, &request)?;
    let object = Object::decode(&objects.reviewed);
    let mut old = objects.old.map(Object::decode);
    // `secrecy` says which fields of this resource are secret, and `secrets` has their values.
    let secrecy = secrecy(registry.functions(), webhook.resource);
    let secrets = note_secrets(&secrecy, &objects);

    let mut is_exempt = false;
    if request.operation == Operation::Update
        && let Some(stored) = &old
        && let Some(stored_json) = objects.old
    {
        is_exempt = exempt::is_exempt(&env.cluster, registry, &request, stored, &object).await;
        if starts_to_match(webhook, stored, stored_json, &object) {
            // The handler reviews the update like a creation, with no old object.
            old = None;
        }
    }

    let uid = request.uid.clone();
    let fields = &webhook.function.handler.filter.fields;
    let admission = Arc::new(Admission {
        changes: admission::changes(old.as_ref(), &object, fields, &secrecy),
        secrets,
        review: request.into_review_data(),
        edit: Arc::default(),
        object,
        old,
    });
    let span = span(&admission.object, &webhook.function.handler.key);
    let outcome = if is_exempt {
        Ok(())
    } else {
        decide(env, registry, webhook, &admission, &objects.reviewed).instrument(span.clone()).await
    };

    let mut response = Response::allowed(uid);
    match outcome {
        Ok(()) if objects.can_be_patched => response.add_patch(&admission),
        Ok(()) => {}
        Err(objection) => response.apply_objection(objection, webhook, &admission, &span),
    }
    response.add_warnings(&admission);
    Ok(response.into_review())
}

/// Allows the request in `body` without calling any handler.
pub(super) fn allow(body: &[u8]) -> Result<Value, Refusal> {
    let request = Request::parse(body)?;
    Ok(Response::allowed(request.uid).into_review())
}

/// Notes the secret values in a request's objects, so that they can be removed from every message
/// that is logged or sent back.
fn note_secrets(secrecy: &Secrecy, objects: &Objects<'_>) -> Arc<Secrets> {
    let secrets = Secrets::default();
    secrets.note(secrecy, &objects.reviewed);
    if let Some(old) = objects.old {
        secrets.note(secrecy, old);
    }
    Arc::new(secrets)
}

/// Whether an update makes an object match the filters of a handler that reviews creations.
///
/// Take a handler with `labels = "checked"` and `field = "spec.size"`. A user creates an object
/// with a forbidden size and without the label, and then adds the label. That update leaves the
/// size unchanged, so the handler would never see the size, unless the update counts as a creation.
fn starts_to_match(
    webhook: &AdmissionWebhook<'_>,
    old: &Object,
    old_json: &[u8],
    object: &Object,
) -> bool {
    // The labels that count for a subresource such as `scale` are those of its parent, and an
    // update of the subresource does not change them.
    if webhook.function.selects_by_parent() {
        return false;
    }
    let handler = &webhook.function.handler;
    let operations = webhook.function.registration.options.operations;
    let reviews_creations = operations.is_empty() || operations.contains(&"CREATE");
    let would_match_as_creation = reviews_creations
        && handler.filter.selects(object)
        && admission::fields_match(&handler.filter, None, object);
    if !would_match_as_creation {
        return false;
    }
    if !handler.filter.selects(old) {
        return true;
    }
    let functions = std::slice::from_ref(webhook.function);
    let mut matcher = ObjectMatcher::new(functions, old_json.into(), None, old);
    // The selectors matched the old object, so only the handler's `when` function is left. If the
    // old object does not decode or makes `when` panic, the old object counts as not matching. The
    // request does not fail for that, or nobody could send the update that repairs such an object.
    if handler.filter.when && matcher.decodes(handler).is_err() {
        return true;
    }
    matcher.accepts(handler) != Ok(true)
}
