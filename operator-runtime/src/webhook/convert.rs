//! Answers one ConversionReview, by calling the operator's `on::convert` functions.
//!
//! Each object is first converted to the CRD's stored version, and from there to the version that
//! the API server asks for. If any object fails, the whole review fails.
//!
//! The functions take Rust types, so an object must have every required field in order to decode.
//! But the API server also sends *partial* objects. During a server-side apply it converts copies
//! from which it has pruned the fields of some field manager, and a status may be incomplete at any
//! time. [`Route::run_with_placeholders`] converts those.

use std::time::Duration;

use kube::core::{Status, conversion::ConversionRequest};
use operator_core::{
    admission::{RoundTrip, finish_conversion, shared_status},
    object::{Object, managed_fields::may_be_pruned},
    redact::one_line,
    schema::{
        partial::{PLACEHOLDERS, common, completed},
        remove_repeated_aliases,
    },
    status::{CONDITIONS, OBSERVED_GENERATION, set_member},
};
use serde::Serialize;
use serde_json::{Map, Value, json};
use tracing::Instrument;

use super::{readiness::check_ready, refusal::Refusal};
use crate::{
    handler::{Env, invoke, span},
    registry::{Function, ObjectMatcher, Registry, conversions::Conversion, secrecy},
};

/// How long one call of a conversion function may take, unless the function has its own timeout.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// A ConversionResponse. Unlike kube's type, it leaves out the objects of a failed conversion.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Response {
    uid: String,
    result: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    converted_objects: Option<Vec<Value>>,
}

/// Returns the ConversionReview that answers the review in `body`.
pub(super) async fn answer(env: &Env, registry: &Registry, body: &[u8]) -> Result<Value, Refusal> {
    let Some(ConversionRequest { uid, desired_api_version, objects, .. }) = read_request(body)
    else {
        return Err(Refusal::malformed("a ConversionReview"));
    };
    let response = match convert_all(env, registry, objects, &desired_api_version).await {
        Ok(objects) => {
            Response { uid, result: Status::success(), converted_objects: Some(objects) }
        }
        Err(why) => Response { uid, result: Status::failure(&why, ""), converted_objects: None },
    };
    Ok(json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "ConversionReview",
        "response": response,
    }))
}

/// Reads the request in a ConversionReview. `None` if `body` is no such review.
///
/// The review is read with the SDK's own parser and not with serde, because serde_json would
/// misread an object with a key that serde_json reserves for itself, such as
/// `$serde_json::private::RawValue`.
fn read_request(body: &[u8]) -> Option<ConversionRequest> {
    let mut review = operator_core::json::parse(body)?;
    let request = review.get_mut("request")?;
    Some(ConversionRequest {
        types: None,
        uid: request.get("uid")?.as_str()?.into(),
        desired_api_version: request.get("desiredAPIVersion")?.as_str()?.into(),
        objects: std::mem::take(request.get_mut("objects")?.as_array_mut()?),
    })
}

async fn convert_all(
    env: &Env,
    registry: &Registry,
    objects: Vec<Value>,
    desired: &str,
) -> Result<Vec<Value>, String> {
    let mut converted = Vec::with_capacity(objects.len());
    for object in objects {
        converted.push(convert(env, registry, object.into(), desired).await?);
        // Yield now and then, so that a long list does not keep other tasks from running.
        tokio::task::coop::consume_budget().await;
    }
    Ok(converted)
}

/// Converts one object to the `apiVersion` in `desired`.
async fn convert(
    env: &Env,
    registry: &Registry,
    object: Object,
    desired: &str,
) -> Result<Value, String> {
    let original = object.value();
    let kind = &original["kind"];
    // An object without an `apiVersion` has no route, and gets the error below.
    let from = original["apiVersion"].as_str().unwrap_or_default();
    let Some(mut route) = Route::find(env, registry, kind.as_str(), from, desired) else {
        return Err(format!("this operator does not convert {kind} from {from} to {desired}"));
    };
    if from == desired {
        return Ok(original.clone());
    }

    // Say a field was renamed, with its old name as an alias, and a manifest changes from the old
    // name to the new name. Server-side apply then sends an object with both names, which would not
    // decode. So the old name is removed here. No data is lost: server-side apply only uses this
    // conversion to learn which fields to prune, and the schema lets no object be stored with both
    // names.
    let mut original = original.clone();
    if may_be_pruned(&original) {
        remove_repeated_aliases(&mut original, route.source_schema);
    }
    let original = &original;

    // The log lines below are about the object, so their span names no handler.
    let no_handler = "";
    let mut converted = if let Some(converted) = route.run_with_placeholders(original).await {
        converted
    } else if route.spec_was_pruned(original) {
        // Server-side apply has pruned the whole spec, and placeholders did not help. The API
        // server only wants to know which fields are left after pruning, so an object with nothing
        // but its metadata is a safe answer.
        json!({"apiVersion": desired, "kind": kind, "metadata": original["metadata"]})
    } else {
        // This is the usual case: a complete object. An incomplete object that got no result above
        // fails here, with the function's own error.
        let result = route.run(original.clone()).await;
        if let Err(why) = &result {
            span(&object, no_handler).in_scope(|| tracing::warn!("{}", one_line(why)));
        }
        result?
    };
    // Convert the result back. A field of the spec that does not come back exists only in the
    // source version. `RoundTrip::complete` saves such fields in an annotation, so that an edit
    // through the other version does not erase them.
    let mut returned_spec = None;
    if let Some(mut way_back) = Route::find(env, registry, kind.as_str(), desired, from) {
        // If the functions for the way back are not ready because the operator is still starting,
        // fail the review so that the client tries again. Going on could lose a field.
        way_back.check_ready()?;
        match way_back.spec_of(&converted).await {
            Ok(spec) => returned_spec = Some(spec),
            // The object was incomplete, as after server-side apply has pruned it. Such a copy is
            // never stored, so no field is lost and no warning is needed.
            Err(_) if lacks_required_fields(original, route.source_schema) => {}
            Err(why) => span(&object, no_handler).in_scope(|| {
                let why = one_line(&why);
                tracing::warn!("cannot convert the object back, so it may lose fields: {why}");
            }),
        }
    }
    route.carry_over_status(original, &mut converted);
    if let Err(too_large) =
        route.round_trip(returned_spec.as_ref()).complete(original, &mut converted)
    {
        span(&object, no_handler).in_scope(|| tracing::warn!("{too_large}"));
    }
    Ok(converted)
}

/// The chain of conversion functions that leads from one version of a kind to another version.
struct Route<'a> {
    env: &'a Env,
    registry: &'a Registry,
    conversion: &'a Conversion,
    /// The functions to call in turn, as indexes into `registry.webhooks`.
    steps: Vec<usize>,
    /// The OpenAPI schema of the version that the route starts from.
    source_schema: &'a Value,
    /// The OpenAPI schema of the version that the route leads to.
    target_schema: &'a Value,
    /// Whether each function that has been called has returned a status.
    is_status_returned: bool,
}

impl<'a> Route<'a> {
    /// Finds the route between two `apiVersion`s. `None` if the operator does not have this kind in
    /// both versions.
    fn find(
        env: &'a Env,
        registry: &'a Registry,
        kind: Option<&str>,
        from: &str,
        to: &str,
    ) -> Option<Self> {
        for conversion in &registry.conversions {
            if kind == Some(conversion.kind.as_str())
                && let Some(source_routes) = conversion.routes.get(from)
                && let Some(target_routes) = conversion.routes.get(to)
            {
                return Some(Self {
                    env,
                    registry,
                    conversion,
                    steps: [&source_routes.to_stored[..], &target_routes.from_stored[..]].concat(),
                    source_schema: conversion.schemas.get(from).unwrap_or(&Value::Null),
                    target_schema: conversion.schemas.get(to).unwrap_or(&Value::Null),
                    is_status_returned: true,
                });
            }
        }
        None
    }

    /// Passes an object through each function of the route.
    async fn run(&mut self, object: Value) -> Result<Value, String> {
        let mut object = Object::from(object);
        for index in self.steps.clone() {
            let function = &self.registry.webhooks[index];
            let span = span(&object, &function.handler.key);
            match self.call(function, &object).instrument(span).await {
                Ok(converted) => object = converted,
                Err(why) => return Err(self.describe_failure(function, &object, &why)),
            }
        }
        Ok(object.value().clone())
    }

    /// Fails if a function of the route cannot be called yet, because the operator is starting.
    fn check_ready(&self) -> Result<(), String> {
        let mut functions = self.steps.iter().map(|index| &self.registry.webhooks[*index]);
        functions.try_for_each(|function| check_ready(self.env, self.registry, function))
    }

    /// Converts `object`, and returns only the spec of the result.
    async fn spec_of(&mut self, object: &Value) -> Result<Value, String> {
        let mut converted = match self.run_with_placeholders(object).await {
            Some(converted) => converted,
            None => self.run(object.clone()).await?,
        };
        Ok(converted.get_mut("spec").map(Value::take).unwrap_or_default())
    }

    /// Calls one conversion function.
    async fn call(&mut self, function: &Function, object: &Object) -> Result<Object, String> {
        check_ready(self.env, self.registry, function)?;
        let json = object.value().to_string().into_bytes().into();
        let decoded = ObjectMatcher::new(std::slice::from_ref(function), json, None, object)
            .decoded(&function.handler)?;
        let mut call = function.call_in(self.env, Some(decoded));
        call.run.time_limit.get_or_insert(DEFAULT_TIMEOUT);
        let result = invoke(&function.registration.call, &call.into()).await;
        let returned = result.map_err(|fault| fault.message)?;
        let Some(Ok(mut converted)) = returned.json else {
            return Err("its result is not JSON".into());
        };
        finish_conversion(object.value(), &mut converted);
        self.keep_status(object.value(), &mut converted);
        Ok(converted.into())
    }

    /// If a function has returned no status, gives its result the status fields that both versions
    /// have. Otherwise each edit through another version would erase the stored status.
    fn keep_status(&mut self, original: &Value, converted: &mut Value) {
        // An empty status, as from `status: Some(Default::default())`, counts as no status.
        if !converted["status"].is_null() && converted["status"] != json!({}) {
            return;
        }
        self.is_status_returned = false;
        let status = shared_status(original, self.schema_of(original), self.schema_of(converted));
        if !status.is_empty() {
            converted["status"] = status.into();
        }
    }

    fn schema_of(&self, object: &Value) -> &'a Value {
        let api_version = object["apiVersion"].as_str().unwrap_or_default();
        self.conversion.schemas.get(api_version).unwrap_or(&Value::Null)
    }

    /// Prepares the step that saves the fields which the target version lacks, and restores the
    /// fields that an earlier conversion has saved. `returned_spec` is the spec after converting
    /// there and back.
    fn round_trip<'r>(&'r self, returned_spec: Option<&'r Value>) -> RoundTrip<'r> {
        RoundTrip {
            operator: &self.registry.name,
            source_schema: self.source_schema,
            target_schema: self.target_schema,
            returned_spec,
            is_status_returned: self.is_status_returned,
            common_members: self.kstatus_members(),
        }
    }

    /// The status fields that the SDK adds to each version, if `Operator::kstatus` is on for the
    /// kind.
    fn kstatus_members(&self) -> &'static [&'static str] {
        let has_kstatus = self.registry.kstatus.contains(&self.conversion.stored);
        if has_kstatus { &[CONDITIONS, OBSERVED_GENERATION] } else { &[] }
    }

    /// The message for the client, without any of the object's secret values that `why` may quote.
    fn describe_failure(&self, function: &Function, object: &Object, why: &str) -> String {
        let secrecy = secrecy(self.registry.functions(), &self.conversion.stored);
        let why = secrecy.values_of(object).scrub(why);
        format!("{} failed for {}: {why}", function.handler.key, object.name())
    }

    /// Converts an object that lacks required fields. Returns `None` if the object lacks none, or
    /// if the functions refuse all placeholders.
    ///
    /// The object is converted twice, with different placeholders in the missing fields. Whatever
    /// differs between the two results came from a placeholder, and is left out.
    async fn run_with_placeholders(&mut self, object: &Value) -> Option<Value> {
        // If the object was not pruned, only its status is filled in. A stored spec that lacks a
        // field is an error to report, because a guess could lose data.
        let only_status = json!({"properties": {"status": status_schema(self.source_schema)}});
        let schema = if may_be_pruned(object) { self.source_schema } else { &only_status };
        if !lacks_required_fields(object, schema) {
            return None;
        }
        // A *seed* is a number from which `completed` makes each placeholder. A function may refuse
        // some values, such as zero, so several pairs of seeds are tried.
        for [first_seed, second_seed] in PLACEHOLDERS {
            if let Ok(first) = self.run(completed(object, schema, first_seed)).await
                && let Ok(second) = self.run(completed(object, schema, second_seed)).await
            {
                return common(&first, &second);
            }
        }
        None
    }

    /// Whether server-side apply may have pruned the object's whole spec.
    fn spec_was_pruned(&self, object: &Value) -> bool {
        let kind_has_spec = self.source_schema["properties"].get("spec").is_some();
        kind_has_spec && object.get("spec").is_none() && may_be_pruned(object)
    }

    /// Copies the status fields that the functions could not convert, because they never saw them:
    ///
    /// - For kstatus, the convention by which tools such as Flux tell whether an object is ready,
    ///   the SDK writes `conditions` and `observedGeneration`, which the Rust type need not have.
    /// - A status that lacks a required field may have reached the function as `None`. Its fields
    ///   are copied if they have the same name and type in both versions.
    fn carry_over_status(&self, original: &Value, converted: &mut Value) {
        let status = &original["status"];
        let Value::Object(fields) = status else { return };
        let is_partial = lacks_required_fields(status, status_schema(self.source_schema));
        let shared = if is_partial {
            shared_status(original, self.source_schema, self.target_schema)
        } else {
            Map::new()
        };
        for (name, value) in fields {
            let was_lost = !value.is_null() && converted["status"][name].is_null();
            let can_copy =
                self.kstatus_members().contains(&name.as_str()) || shared.contains_key(name);
            if was_lost && can_copy {
                set_member(&mut converted["status"], name, value.clone());
            }
        }
    }
}

fn status_schema(object_schema: &Value) -> &Value {
    &object_schema["properties"]["status"]
}

/// Whether `value` lacks a field that `schema` requires. `completed` fills in each such field and
/// changes nothing else, so any difference means that a field was missing.
fn lacks_required_fields(value: &Value, schema: &Value) -> bool {
    let any_seed = 0;
    completed(value, schema, any_seed) != *value
}
