//! Answers one ConversionReview, by way of the stored version.

use std::time::Duration;

use operator_core::{admission::finish_conversion, object::Object};
use serde_json::{Value, json};
use tracing::Instrument;

use super::{
    admit::check_ready,
    refusal::{Refusal, malformed},
};
use crate::{
    handler::{Env, invoke, span},
    registry::{Function, ObjectMatcher, Registry, secrecy},
};

const TIMEOUT: Duration = Duration::from_secs(10);

/// The request's UID, the version that it asks for, and its objects.
fn read_request(body: &[u8]) -> Option<(String, String, Vec<Value>)> {
    let mut review = operator_core::json::parse(body)?;
    let request = review.get_mut("request")?;
    let objects = std::mem::take(request.get_mut("objects")?.as_array_mut()?);
    Some((request["uid"].as_str()?.into(), request["desiredAPIVersion"].as_str()?.into(), objects))
}

pub(super) async fn answer(env: &Env, registry: &Registry, body: &[u8]) -> Result<Value, Refusal> {
    let (uid, desired, objects) = read_request(body).ok_or_else(|| malformed("a ConversionReview"))?;
    let all = async {
        let mut converted = Vec::with_capacity(objects.len());
        for object in objects {
            converted.push(convert(env, registry, object.into(), &desired).await?);
            // A long list must not keep the thread from other work.
            tokio::task::coop::consume_budget().await;
        }
        Ok::<_, String>(converted)
    };
    let response = match all.await {
        Ok(converted) => json!({"uid": uid, "result": {"status": "Success"}, "convertedObjects": converted}),
        Err(why) => json!({"uid": uid, "result": {"status": "Failure", "message": why}}),
    };
    Ok(json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response}))
}

async fn convert(env: &Env, registry: &Registry, mut object: Object, desired: &str) -> Result<Value, String> {
    let (from, kind) = (object.value()["apiVersion"].as_str().unwrap_or_default(), &object.value()["kind"]);
    let mut kinds = registry.conversions.iter().filter(|conversion| *kind == *conversion.kind);
    let route = kinds.find_map(|conversion| {
        Some((conversion, &conversion.routes.get(from)?[0], &conversion.routes.get(desired)?[1]))
    });
    let (conversion, to_stored, from_stored) =
        route.ok_or_else(|| format!("this operator does not convert {kind} from {from} to {desired}"))?;
    let steps = if from == desired { Vec::new() } else { [&to_stored[..], from_stored].concat() };
    for function in steps.into_iter().map(|index| &registry.webhooks[index]) {
        let span = span(&object, &function.handler.key);
        object = step(env, registry, function, &object).instrument(span.clone()).await.map_err(|why| {
            let why = secrecy(registry.functions(), &conversion.stored).values_of(&object).scrub(&why);
            span.in_scope(|| tracing::warn!("failed: {why}"));
            format!("{} failed for {}: {why}", function.handler.key, object.name())
        })?;
    }
    Ok(object.value().clone())
}

async fn step(
    env: &Env,
    registry: &Registry,
    function: &Function,
    object: &Object,
) -> Result<Object, String> {
    check_ready(env, registry, function)?;
    let json = object.value().to_string().into_bytes().into();
    let decoded =
        ObjectMatcher::new(std::slice::from_ref(function), json, None, object).decoded(&function.handler)?;
    let mut call = function.call_in(env, Some(decoded));
    call.run.time_limit.get_or_insert(TIMEOUT);
    let returned = invoke(&function.registration.call, &call.into()).await.map_err(|fault| fault.message)?;
    let mut converted = returned.json.and_then(Result::ok).ok_or("its result is not JSON")?;
    finish_conversion(object.value(), &mut converted);
    Ok(converted.into())
}
