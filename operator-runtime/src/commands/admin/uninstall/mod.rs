//! `uninstall`: removes the finalizers and webhooks that would block the cluster once the operator
//! is gone.
//!
//! With no operator to remove its finalizer, a deleted object stays in `Terminating` for ever. With
//! no operator to answer its webhooks, the server may reject every write that they match. To *free*
//! an object is to remove the operator's finalizer from it. With `--records`, the command also
//! removes the *record*: the annotation where the operator stores each handler's progress.
//!
//! The command deletes none of the user's objects. It refuses to act while a replica renews a
//! Lease, since that replica would put the finalizers back: see `running.rs`. The exception is one
//! named object that is being deleted, since the server lets nobody add a finalizer to such an
//! object. The command also refuses while objects need the operator's conversion webhook: see
//! `versions.rs`.

mod change;
mod running;
mod versions;
mod webhooks;

use futures::{StreamExt, stream};
use operator_core::{
    object::{Object, kopf},
    resource::ResourceId,
};
use serde_json::{Value, json};

use self::{
    change::{Change, Removed},
    running::reason_to_refuse,
};
use super::{
    CommandContext, Report,
    amend::{MetadataPatch, amend},
    objects::{TargetResource, kind_and_name},
    progress,
};
use crate::{Error, config::NamespaceFilter};

const CONCURRENT_WRITES: usize = 16;
/// A line of progress is printed each time that this many more objects have been freed.
const PROGRESS_EVERY: usize = 500;

/// The arguments of `uninstall`.
pub(crate) struct Options<'a> {
    /// `KIND/NAME` or `KIND`; `None` for everything, the webhooks included.
    pub(crate) target: Option<&'a str>,
    /// `--from-namespace`: a namespace that the operator no longer watches. Only the objects in
    /// this namespace are freed, and the operator may go on running for the other namespaces.
    pub(crate) namespace: Option<&'a str>,
    /// The namespaces that the operator's own flags select, which `--from-namespace` overrides.
    pub(crate) operators_scope: NamespaceFilter,
    /// The records are removed too.
    pub(crate) records: bool,
    pub(crate) dry_run: bool,
}

impl Options<'_> {
    /// Whether the whole operator is uninstalled, and not only some objects are freed.
    fn is_for_everything(&self) -> bool {
        self.target.is_none() && self.namespace.is_none()
    }
}

pub(crate) async fn run(context: &CommandContext, options: Options<'_>) -> Result<Report, Error> {
    if let Some(name) = options.namespace
        && context.is_namespace_missing(name).await
    {
        return Err(Error::Setup(format!("there is no namespace {name}")));
    }
    let mut resources = resources_to_free(context, &options).await?;
    // The versions are checked before the Leases. A refusal here tells the user to run `migrate`,
    // which needs a running operator, so the user must not first be told to stop the operator.
    for resource in &mut resources {
        if let Some(refusal) = versions::prepare(context, resource, &options).await? {
            return Ok(refused(&refusal));
        }
    }
    // A named object is looked up first, so that a mistyped name is reported at once. Otherwise the
    // user would first wait while `reason_to_refuse` watches the Leases.
    let mut objects = Vec::new();
    if let Some(target) = options.target
        && target.contains('/')
    {
        objects.push(context.find_one_object(&resources, target).await?);
    }

    let is_one_terminating_object = matches!(&objects[..], [(_, object)] if object.is_deleting());
    let refusal = if is_one_terminating_object {
        None
    } else {
        let named = objects.first().map(|(_, object)| object);
        reason_to_refuse(context, &options, named).await?
    };
    if let Some(refusal) = &refusal
        && !options.dry_run
    {
        return Ok(refused(refusal));
    }

    // The webhooks go first. With the operator stopped, they would make the server reject the
    // writes below, and perhaps the lists.
    let mut changes = Vec::new();
    if options.is_for_everything() {
        changes = webhooks::remove(context, &options).await?;
    }
    for resource in &resources {
        if resource.object_name.is_none() {
            objects.extend(objects_to_free(context, resource, &options).await?);
        }
    }
    changes.extend(free_all(context, objects, &options).await);
    Ok(change::report(&changes, &options, refusal))
}

fn refused(refusal: &str) -> Report {
    Report {
        text: format!("Refused, since {refusal}.\n"),
        json: json!({"refused": refusal, "changes": []}),
        needs_attention: true,
    }
}

async fn resources_to_free(
    context: &CommandContext,
    options: &Options<'_>,
) -> Result<Vec<TargetResource>, Error> {
    let mut candidates = context.handled_resources();
    // A CRD that has lost its handlers in this release may still have objects with the finalizer.
    for crd in &context.config.crds {
        // The text of an ID is `plural.group`, with no version. Comparing the texts keeps a
        // resource that has several versions from being listed more than once.
        let name = crd.id.to_string();
        if !candidates.iter().any(|candidate| candidate.to_string() == name) {
            candidates.push(&crd.id);
        }
    }
    let mut resources = context.target_resources(candidates, options.target).await?;
    if options.namespace.is_some() {
        resources.retain(|resource| resource.served.namespaced);
    }
    Ok(resources)
}

/// The metadata of each object of `resource` that has something to remove.
async fn objects_to_free(
    context: &CommandContext,
    resource: &TargetResource,
    options: &Options<'_>,
) -> Result<Vec<(ResourceId, Object)>, Error> {
    let operator = &context.registry.name;
    let mut objects = Vec::new();
    let listed = context.for_each_object(resource, |object| {
        let has_record_to_remove =
            options.records && object.strings("annotations").get(operator.record()).is_some();
        if object.has_finalizer(operator.finalizer()) || has_record_to_remove {
            objects.push((resource.id.clone(), resource.parse(&object.without_body())));
        }
    });
    listed.await?;
    Ok(objects)
}

async fn free_all(
    context: &CommandContext,
    objects: Vec<(ResourceId, Object)>,
    options: &Options<'_>,
) -> Vec<Change> {
    let total = objects.len();
    let mut results = stream::iter(objects)
        .map(|(id, object)| free(context, id, object, options))
        .buffered(CONCURRENT_WRITES);
    let mut changes = Vec::new();
    let mut done = 0;
    while let Some(result) = results.next().await {
        if let Some(change) = result {
            changes.push(change);
        }
        done += 1;
        if done % PROGRESS_EVERY == 0 && !options.dry_run {
            progress(format!("freed {done} of {total} objects"));
        }
    }
    changes
}

/// Frees one object. `None` if the object has nothing to remove.
async fn free(
    context: &CommandContext,
    id: ResourceId,
    object: Object,
    options: &Options<'_>,
) -> Option<Change> {
    let patch = freeing_patch(context, &object, options)?;
    let mut removes = Vec::new();
    if patch.finalizers.is_some() {
        removes.push(Removed::Finalizer);
    }
    if !patch.annotations.is_empty() {
        removes.push(Removed::Record);
    }
    let mut change = Change {
        namespace: object.namespace().map(str::to_owned),
        object: kind_and_name(&object),
        removes,
        skips_delete_handlers: object.is_deleting() && patch.finalizers.is_some(),
        error: None,
    };
    if !options.dry_run {
        let written =
            amend(&context.api, &id, object, |object| freeing_patch(context, object, options));
        if let Err(failure) = written.await {
            change.error = Some(failure.to_string());
        }
    }
    Some(change)
}

/// The patch that removes the operator's finalizer, and with `--records` also its record. `None` if
/// the object has nothing to remove.
fn freeing_patch(
    context: &CommandContext,
    object: &Object,
    options: &Options<'_>,
) -> Option<MetadataPatch> {
    let operator = &context.registry.name;
    let removes_finalizer = object.has_finalizer_of(operator);
    let removes_record = options.records && object.annotation(operator.record()).is_some();
    if !removes_finalizer && !removes_record {
        return None;
    }
    let mut patch = MetadataPatch::default();
    if removes_finalizer {
        let others = object.finalizers().filter(|finalizer| *finalizer != operator.finalizer());
        patch.finalizers = Some(others.map(str::to_owned).collect());
    }
    if removes_record {
        patch.annotations.insert(operator.record().to_owned(), Value::Null);
        // Beside the record is an annotation that tells a kopf operator to ignore the record. It
        // goes too, unless a kopf operator stores its own state under the same prefix.
        if kopf::prefix_on(object) != Some(operator.as_str()) {
            patch.annotations.insert(operator.key(kopf::MARKER), Value::Null);
        }
    }
    Some(patch)
}
