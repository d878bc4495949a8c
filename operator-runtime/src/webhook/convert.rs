//! Answers one ConversionReview, by way of the stored version.

use std::time::Duration;

use operator_core::{
    admission::finish_conversion,
    object::{Object, managed_fields::may_be_pruned},
    redact::one_line,
    schema::partial::{PLACEHOLDERS, common, completed},
    status::{CONDITIONS, OBSERVED_GENERATION, set_member},
};
use serde_json::{Value, json};
use tracing::Instrument;

use super::{
    admit::check_ready,
    refusal::{Refusal, malformed},
};
use crate::{
    handler::{Env, invoke, span},
    registry::{Function, ObjectMatcher, Registry, conversions::Conversion, secrecy},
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
    let (uid, desired, objects) =
        read_request(body).ok_or_else(|| malformed("a ConversionReview"))?;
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
        Ok(converted) => {
            json!({"uid": uid, "result": {"status": "Success"}, "convertedObjects": converted})
        }
        Err(why) => json!({"uid": uid, "result": {"status": "Failure", "message": why}}),
    };
    Ok(
        json!({"apiVersion": "apiextensions.k8s.io/v1", "kind": "ConversionReview", "response": response}),
    )
}

/// The functions that lead from one version of a kind to another.
struct Route<'a> {
    env: &'a Env,
    registry: &'a Registry,
    conversion: &'a Conversion,
    steps: Vec<usize>,
}

async fn convert(
    env: &Env,
    registry: &Registry,
    object: Object,
    desired: &str,
) -> Result<Value, String> {
    let original = object.value();
    let (from, kind) = (original["apiVersion"].as_str().unwrap_or_default(), &original["kind"]);
    let mut kinds = registry.conversions.iter().filter(|conversion| *kind == *conversion.kind);
    let route = kinds.find_map(|conversion| {
        let steps =
            [&conversion.routes.get(from)?[0][..], &conversion.routes.get(desired)?[1]].concat();
        Some(Route { env, registry, conversion, steps })
    });
    let route = route
        .ok_or_else(|| format!("this operator does not convert {kind} from {from} to {desired}"))?;
    if from == desired {
        return Ok(original.clone());
    }
    let schema = |version| route.conversion.schemas.get(version).unwrap_or(&Value::Null);
    let status_schema = &schema(from)["properties"]["status"];
    let status_is_partial = completed(&original["status"], status_schema, 0) != original["status"];
    let mut converted = match route.run_partial(original, schema(from)).await {
        Some(converted) => converted,
        // With no spec there is nothing to lose. The server only wants to know which fields are
        // left.
        None if may_be_pruned(original)
            && original.get("spec").is_none()
            && schema(from)["properties"].get("spec").is_some() =>
        {
            json!({"apiVersion": desired, "kind": kind, "metadata": original["metadata"]})
        }
        None => route.run(original.clone()).await.inspect_err(|why| {
            span(&object, "").in_scope(|| tracing::warn!("{}", one_line(why)))
        })?,
    };
    // A function cannot carry over what its type lacks, or what is in a status that it gets as
    // `None`.
    let has_kstatus = env.cluster.config.has_kstatus(&route.conversion.stored);
    for (key, value) in original["status"].as_object().into_iter().flatten() {
        let is_kstatus = has_kstatus && [CONDITIONS, OBSERVED_GENERATION].contains(&key.as_str());
        let [ours, theirs] =
            [from, desired].map(|it| schema(it)["properties"]["status"]["properties"].get(key));
        let is_alike =
            ours.zip(theirs).is_some_and(|(ours, theirs)| ours["type"] == theirs["type"]);
        if converted["status"][key].is_null()
            && !value.is_null()
            && (is_kstatus || (status_is_partial && is_alike))
        {
            set_member(&mut converted["status"], key, value.clone());
        }
    }
    Ok(converted)
}

impl Route<'_> {
    async fn run(&self, object: Value) -> Result<Value, String> {
        let Self { env, registry, conversion, .. } = *self;
        let mut object = Object::from(object);
        for function in self.steps.iter().map(|index| &registry.webhooks[*index]) {
            let span = span(&object, &function.handler.key);
            object =
                step(env, registry, function, &object).instrument(span).await.map_err(|why| {
                    let why = secrecy(registry.functions(), &conversion.stored)
                        .values_of(&object)
                        .scrub(&why);
                    format!("{} failed for {}: {why}", function.handler.key, object.name())
                })?;
        }
        Ok(object.value().clone())
    }

    /// Converts an object that lacks required fields. `None` if it lacks none, or no placeholder
    /// will do.
    async fn run_partial(&self, object: &Value, schema: &Value) -> Option<Value> {
        // A stored spec with a gap is an error to report, since a guess could lose data.
        let only_status = json!({"properties": {"status": schema["properties"]["status"]}});
        let schema = if may_be_pruned(object) { schema } else { &only_status };
        if completed(object, schema, 0) == *object {
            return None;
        }
        for seeds in PLACEHOLDERS {
            let [one, other] = seeds.map(|seed| completed(object, schema, seed));
            if let Ok(one) = self.run(one).await
                && let Ok(other) = self.run(other).await
            {
                return common(&one, &other);
            }
        }
        None
    }
}

async fn step(
    env: &Env,
    registry: &Registry,
    function: &Function,
    object: &Object,
) -> Result<Object, String> {
    check_ready(env, registry, function)?;
    let json = object.value().to_string().into_bytes().into();
    let decoded = ObjectMatcher::new(std::slice::from_ref(function), json, None, object)
        .decoded(&function.handler)?;
    let mut call = function.call_in(env, Some(decoded));
    call.run.time_limit.get_or_insert(TIMEOUT);
    let returned =
        invoke(&function.registration.call, &call.into()).await.map_err(|fault| fault.message)?;
    let mut converted = returned.json.and_then(Result::ok).ok_or("its result is not JSON")?;
    finish_conversion(object.value(), &mut converted);
    Ok(converted.into())
}
