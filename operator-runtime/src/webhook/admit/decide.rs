//! Checks a request against a handler's filters, and calls the handler if they match.
//!
//! The API server has already applied the webhook's selectors. But those selectors cannot express
//! filters such as `field` or `when`, so all filters are checked here.

use std::{sync::Arc, time::Duration};

use operator_core::{
    admission::{Operation, fields_match},
    object::Object,
    planner::{Fault, FaultKind, Filter, Matcher},
};

use crate::{
    cluster::Cluster,
    commands::manifests::admission::AdmissionWebhook,
    handler::{Admission, Env, ReviewData, invoke},
    registry::{Function, ObjectMatcher, Registry},
    webhook::readiness::check_ready,
};

/// The time limit for reading the *parent* of a subresource, such as the pod of `pods/exec`.
const PARENT_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request is not simply allowed. Each variant has the message for the client.
pub(super) enum Objection {
    /// The handler returned `Permanent`. This is the only objection that the webhook's failure
    /// policy cannot overrule.
    Denied(String),
    /// The object does not decode as the handler's Rust type.
    Undecodable(String),
    /// The parent of a subresource does not exist, so its labels are unknown.
    ParentNotFound(String),
    /// The handler could not be called, returned another error, panicked or timed out.
    Failed(String),
}

/// Returns `Ok` if the handler allows the request, or if the request is outside its filters. `json`
/// is the text of `admission.object`.
pub(super) async fn decide(
    env: &Env,
    registry: &Registry,
    webhook: &AdmissionWebhook<'_>,
    admission: &Arc<Admission>,
    json: &[u8],
) -> Result<(), Objection> {
    let Function { registration, handler, .. } = webhook.function;
    let parent = read_parent(&env.cluster, webhook, &admission.review).await?;
    if !may_match(&handler.filter, admission, parent.as_ref()) {
        return Ok(());
    }

    let functions = std::slice::from_ref(webhook.function);
    let mut matcher = ObjectMatcher::new(functions, json.into(), None, &admission.object);
    let decoded = matcher.decoded(handler).map_err(Objection::Undecodable)?;
    // `accepts` runs the handler's `when` function.
    match matcher.accepts(handler) {
        Ok(true) => {}
        Ok(false) => return Ok(()),
        Err(panic) => return Err(Objection::Failed(admission.secrets.scrub(&panic))),
    }

    check_ready(env, registry, webhook.function).map_err(Objection::Failed)?;
    let mut call = webhook.function.call_in(env, Some(decoded));
    call.admission = Some(admission.clone());
    call.run.time_limit = Some(webhook.timeout());
    match invoke(&registration.call, &call.into()).await {
        Ok(_) => Ok(()),
        Err(Fault { kind: FaultKind::Permanent, message, .. }) => Err(Objection::Denied(message)),
        Err(Fault { message, .. }) => Err(Objection::Failed(message)),
    }
}

/// Whether the request may match `filter`. It is `false` only if the request is known to be outside
/// the filter's selectors or its `field`. If there is a `parent`, the selectors are matched against
/// it.
fn may_match(filter: &Filter, admission: &Admission, parent: Option<&Object>) -> bool {
    let object = &admission.object;
    // If an object is nested too deeply, only its metadata was decoded. No filter may rule out such
    // an object, or nesting would be a way past the webhook.
    if object.body_missing() {
        return true;
    }
    if !filter.selects(parent.unwrap_or(object)) {
        return false;
    }
    // Take a handler with `field = "spec.size"`. An update matches only if it changes the size. Any
    // other operation matches if the object has a size.
    let is_update = admission.review.operation == Operation::Update;
    match &admission.old {
        // If the old object is nested too deeply, any field may have changed.
        Some(old) if is_update => old.body_missing() || fields_match(filter, Some(old), object),
        _ => fields_match(filter, None, object),
    }
}

/// Reads the parent of a subresource, such as the pod of `pods/exec`, if the handler's selectors
/// need it. The object in such a request has no labels of its own.
async fn read_parent(
    cluster: &Cluster,
    webhook: &AdmissionWebhook<'_>,
    review: &ReviewData,
) -> Result<Option<Object>, Objection> {
    if !webhook.function.selects_by_parent() {
        return Ok(None);
    }
    let name = &review.name;
    let path = webhook.resource.object_path(review.namespace.as_deref(), name);
    match cluster.api.with_timeout("get", PARENT_TIMEOUT, cluster.api.get_optional(&path)).await {
        Ok(Some(parent)) => Ok(Some(parent.into())),
        // It is not safe to allow the request. The API server looks a pod up only after it has
        // admitted an `exec`. By then a StatefulSet may have created the pod again, with labels
        // that the webhook selects.
        Ok(None) => {
            Err(Objection::ParentNotFound(format!("{} {name:?} not found", webhook.resource)))
        }
        Err(failure) => {
            Err(Objection::Failed(format!("cannot read the labels of {name}: {failure}")))
        }
    }
}
