//! `uninstall`: removes the finalizers and webhooks that would block the cluster once the operator
//! is gone.

use futures::{StreamExt, stream};
use operator_core::{
    client::Verb, failure::Cause, object::Object, resource::ResourceId, stored::lease::Lease,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{CommandContext, Report, amend::amend, cannot, objects::label, progress, table};
use crate::{Error, election::deployed::Deployed};

const AT_ONCE: usize = 16;
const PROGRESS_EVERY: usize = 500;

#[derive(Clone, Copy)]
pub(crate) struct Removal<'a> {
    /// `KIND/NAME` or `KIND`; `None` for everything, the webhooks included.
    pub(crate) target: Option<&'a str>,
    /// Only the objects in it are freed, and the operator may be running for other namespaces.
    pub(crate) namespace: Option<&'a str>,
    pub(crate) records: bool,
    pub(crate) dry_run: bool,
}

#[derive(Serialize)]
struct Change {
    namespace: Option<String>,
    object: String,
    removes: Vec<&'static str>,
    /// The object is terminating, so it will be deleted without running its delete handlers.
    deleting: bool,
    error: Option<String>,
}

pub(crate) async fn run(context: &CommandContext, removal: Removal<'_>) -> Result<Report, Error> {
    let CommandContext { config, registry, .. } = context;
    // Not everybody who may free objects may read namespaces.
    if let Some(name) = removal.namespace
        && let Ok(None) =
            context.api.get_optional(&ResourceId::namespaces().object_path(None, name)).await
    {
        return Err(Error::Setup(format!("there is no namespace {name}")));
    }
    // A CRD whose handlers have been removed may still have objects with the finalizer.
    let mut resources = context.handled();
    for crd in &config.crds {
        if resources.iter().all(|known| known.to_string() != crd.id.to_string()) {
            resources.push(&crd.id);
        }
    }
    let mut scopes = context.scopes(resources, removal.target).await?;
    scopes.retain(|scope| scope.served.namespaced || removal.namespace.is_none());
    let mut marked = Vec::new();
    if let Some(target) = removal.target.filter(|target| target.contains('/')) {
        marked.push(context.the_one(&scopes, target).await?);
    }
    let holder = if removal.namespace.is_some() { None } else { lease_holder(context).await? };
    let refusal = holder.map(|lease| {
        format!(
            "the operator is running: {} holds the Lease {}. Scale it to zero first, or it would \
             put everything back",
            lease.holder, lease.name
        )
    });
    if let Some(refusal) = refusal.as_ref().filter(|_| !removal.dry_run) {
        let json = json!({"refused": refusal, "changes": []});
        return Ok(Report { text: format!("Refused, since {refusal}.\n"), json, is_well: false });
    }
    // Webhooks go first: with the operator stopped, they would reject the writes below, and perhaps
    // the lists.
    let mut changes = if removal.target.is_none() && removal.namespace.is_none() {
        remove_webhooks(context, removal.dry_run).await?
    } else {
        Vec::new()
    };
    for scope in scopes.iter().filter(|scope| scope.name.is_none()) {
        let visit = |object: &operator_core::json::raw::RawObject<'_>| {
            let has_record = || object.strings("annotations").get(registry.name.record()).is_some();
            if object.has_finalizer(registry.name.finalizer()) || (removal.records && has_record())
            {
                marked.push((scope.id.clone(), scope.parse(&object.without_body())));
            }
        };
        context.each(scope, visit).await?;
    }
    let total = marked.len();
    let freeing = stream::iter(marked).map(|(id, object)| free(context, id, object, removal));
    let mut freed = freeing.buffered(AT_ONCE).enumerate();
    while let Some((index, change)) = freed.next().await {
        changes.extend(change);
        if (index + 1) % PROGRESS_EVERY == 0 && !removal.dry_run {
            progress(format!("freed {} of {total} objects", index + 1));
        }
    }
    Ok(report(&changes, removal, refusal))
}

fn report(changes: &[Change], removal: Removal<'_>, refusal: Option<String>) -> Report {
    let row = |change: &Change| {
        let done = if removal.dry_run { "would be removed" } else { "removed" };
        let sequel =
            if change.deleting { "; the object goes without its delete handlers" } else { "" };
        let result = match &change.error {
            Some(error) => format!("FAILED: {error}"),
            None => format!("{done}{sequel}"),
        };
        let namespace = change.namespace.clone().unwrap_or_default();
        [namespace, change.object.clone(), change.removes.join(", "), result]
    };
    let failed = changes.iter().filter(|change| change.error.is_some()).count();
    let mut text = match changes {
        [] => "There is nothing to remove.\n".into(),
        _ => table::render(
            ["NAMESPACE", "OBJECT", "WHAT", "RESULT"],
            changes.iter().map(row).collect(),
        ),
    };
    if failed > 0 {
        text += &format!(
            "\n{failed} of {} failed. Mend the cause, and run this again.\n",
            changes.len()
        );
    }
    if let Some(refusal) = &refusal {
        text += &format!("\nWithout --dry-run this would be refused, since {refusal}.\n");
    }
    let json = json!({"dryRun": removal.dry_run, "refused": refusal, "changes": changes});
    Report { text, json, is_well: failed == 0 }
}

async fn free(
    context: &CommandContext,
    id: ResourceId,
    object: Object,
    removal: Removal<'_>,
) -> Option<Change> {
    let operator = &context.registry.name;
    let patch = |object: &Object| {
        let mut metadata = json!({});
        if object.has_finalizer_of(operator) {
            metadata["finalizers"] = object
                .finalizers()
                .filter(|finalizer| *finalizer != operator.finalizer())
                .collect();
        }
        if removal.records && object.annotation(operator.record()).is_some() {
            metadata["annotations"] = json!({operator.record(): null});
            // Also remove the marker that makes kopf ignore the record, unless kopf uses the same
            // prefix.
            if operator_core::object::kopf::prefix_on(object) != Some(operator.as_str()) {
                metadata["annotations"][operator.key(operator_core::object::kopf::MARKER)] =
                    Value::Null;
            }
        }
        (metadata != json!({})).then_some(metadata)
    };
    let first = patch(&object)?;
    let parts = [("finalizers", "finalizer"), ("annotations", "record")];
    let removes = parts.into_iter().filter(|(key, _)| first.get(key).is_some());
    let mut change = Change {
        namespace: object.namespace().map(str::to_owned),
        object: label(&object),
        removes: removes.map(|(_, what)| what).collect(),
        deleting: object.is_deleting() && object.has_finalizer_of(operator),
        error: None,
    };
    if !removal.dry_run {
        change.error =
            amend(&context.api, &id, object, patch).await.err().map(|failure| failure.to_string());
    }
    Some(change)
}

async fn remove_webhooks(context: &CommandContext, dry_run: bool) -> Result<Vec<Change>, Error> {
    let (api, operator) = (&context.api, context.registry.name.as_str());
    let mut changes = Vec::new();
    for kind in ["mutatingwebhookconfiguration", "validatingwebhookconfiguration"] {
        let collection = format!("/apis/admissionregistration.k8s.io/v1/{kind}s");
        let listed = match api.list_as::<Value>(&collection).await {
            // This release has no webhooks, so it need not be allowed to list them. Only an earlier
            // one could leave any.
            Err(failure)
                if *failure.cause() == Cause::Rbac && context.registry.webhooks.is_empty() =>
            {
                continue;
            }
            listed => listed.map_err(cannot(format!("list {kind}s")))?,
        };
        // A configuration whose Service is in another namespace belongs to another installation.
        let own_namespace = context.config.own_namespace.as_deref();
        for item in listed["items"].as_array().into_iter().flatten() {
            let Some(name) = item["metadata"]["name"].as_str() else { continue };
            let Some(suffix) = name.strip_prefix(operator) else { continue };
            let service_namespace =
                item["webhooks"][0]["clientConfig"]["service"]["namespace"].as_str();
            let is_elsewhere =
                own_namespace.zip(service_namespace).is_some_and(|(ours, its)| ours != its);
            if !(suffix.is_empty() || suffix.starts_with(".local-")) {
                continue;
            }
            if let Some(namespace) = service_namespace.filter(|_| is_elsewhere) {
                progress(format!(
                    "leaving {kind}/{name}, which is for --own-namespace {namespace}"
                ));
                continue;
            }
            let mut error = None;
            if !dry_run
                && let Err(failure) =
                    api.write(Verb::DELETE, &format!("{collection}/{name}"), &json!({})).await
                && *failure.cause() != Cause::Gone
            {
                error = Some(failure.to_string());
            }
            let object = format!("{kind}/{name}");
            changes.push(Change {
                namespace: None,
                object,
                removes: vec!["webhooks"],
                deleting: false,
                error,
            });
        }
    }
    Ok(changes)
}

async fn lease_holder(context: &CommandContext) -> Result<Option<Lease>, Error> {
    let CommandContext { api, registry, config, .. } = context;
    let deployed =
        Deployed { api, operator: &registry.name, namespace: config.own_namespace.as_deref() };
    let waits = |seconds| {
        progress(format!(
            "a Lease names a holder; watching it for up to {seconds}s to see whether it is renewed"
        ));
    };
    deployed.renewed(|_| true, waits).await.map_err(cannot("look for the operator's Lease"))
}
