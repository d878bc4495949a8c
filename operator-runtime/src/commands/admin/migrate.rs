//! `migrate`: writes every object again in its CRD's storage version, then trims the CRD's
//! `status.storedVersions` to that version.
//!
//! When a release changes the storage version from v1 to v2, etcd still has each object as v1 until
//! that object is written. The server refuses to drop v1 from the CRD while `storedVersions` lists
//! v1. After this command, a later release can drop it.
//!
//! The command stores no progress. Each write can be repeated, and the trim comes last and only if
//! every write succeeded. So an interrupted run is simply run again.

use std::fmt;

use futures::{StreamExt, stream};
use operator_core::{
    admission::disown_ca_bundle,
    client::{Api, Verb},
    failure::{Cause, Failure, Policy},
    object::managed_fields,
    resource::{CRDS, ResourceId},
    syntax::selector::is_dns_label,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{
    CommandContext, Report, amend::back_off, cannot, crd::InstalledCrd, objects::TargetResource,
    progress,
};
use crate::{Error, config::versions_by_name};

const CONCURRENT_WRITES: usize = 8;
const MAX_ATTEMPTS_PER_OBJECT: u32 = 10;
/// A line of progress is printed each time that this many more objects have been written.
const PROGRESS_EVERY: usize = 100;
const MAX_FAILURES_SHOWN: usize = 20;

/// The arguments of `migrate`.
pub(crate) struct Options<'a> {
    /// The one kind to migrate; `None` for each of the operator's CRDs.
    pub(crate) kind: Option<&'a str>,
    /// The server checks each write and stores nothing.
    pub(crate) dry_run: bool,
}

/// The result for one CRD.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Migration {
    crd: String,
    storage_version: String,
    /// The CRD's `status.storedVersions` when the command ends.
    stored_versions: Vec<String>,
    /// How many objects were listed.
    objects: usize,
    /// How many objects could not be written.
    failed: usize,
    /// Why the first few objects failed, or why `storedVersions` could not be trimmed.
    failures: Vec<String>,
}

/// The namespace and the name of a listed object.
struct ObjectKey {
    namespace: Option<String>,
    name: String,
}

impl ObjectKey {
    /// The path at which the server converts the object to `version`.
    fn path(&self, id: &ResourceId, version: &str) -> String {
        let id = ResourceId::new(&id.group, version, &id.plural);
        id.object_path(self.namespace.as_deref(), &self.name)
    }
}

impl fmt::Display for ObjectKey {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.namespace {
            Some(namespace) => write!(out, "{namespace}/{}", self.name),
            None => out.write_str(&self.name),
        }
    }
}

pub(crate) async fn run(
    mut context: CommandContext,
    options: Options<'_>,
) -> Result<Report, Error> {
    if options.kind.is_some_and(|kind| kind.contains('/')) {
        return Err(Error::setup(
            "name a kind and no object: a version can be dropped only once every object has left \
             it",
        ));
    }
    // A CRD is cluster-wide, so all namespaces are migrated, whichever ones this operator watches.
    context.config.namespaces = Default::default();

    let crds = versions_by_name(&context.config.crds);
    if crds.is_empty() {
        return Err(Error::setup(
            "this operator has no CRD to migrate; add one with `.crd::<YourType>()`",
        ));
    }
    // The first version of each CRD is its storage version.
    let storage_versions = crds.values().map(|versions| &versions[0].id).collect();
    let resources = context.target_resources(storage_versions, options.kind).await?;
    if resources.is_empty() {
        return Err(Error::setup(
            "the cluster serves none of this operator's storage versions; install its CRDs first",
        ));
    }

    let mut migrations = Vec::new();
    for resource in &resources {
        migrations.push(migrate_crd(&context, resource, &options).await?);
    }
    let is_ok = migrations.iter().all(|migration| migration.failures.is_empty());
    Ok(Report {
        text: migrations.iter().map(|migration| migration.describe(&options)).collect(),
        json: json!({"ok": is_ok, "dryRun": options.dry_run, "crds": migrations}),
        needs_attention: !is_ok,
    })
}

async fn migrate_crd(
    context: &CommandContext,
    resource: &TargetResource,
    options: &Options<'_>,
) -> Result<Migration, Error> {
    let api = &context.api;
    let id = &resource.id;
    let crd = read_crd(api, id).await?;
    if crd.storage_version() != id.version {
        return Err(Error::Setup(format!(
            "the cluster stores {id} as {installed}, and this release as {wanted}; first deploy a \
             release that has both versions, with {wanted} as its first `.crd`",
            installed = crd.storage_version(),
            wanted = id.version
        )));
    }

    // The whole list is read first, since its `continue` token would expire during the writes.
    let keys = list_keys(context, resource).await?;
    let mut migration = Migration {
        crd: id.to_string(),
        storage_version: id.version.clone(),
        stored_versions: crd.stored_versions().to_vec(),
        objects: keys.len(),
        failed: 0,
        failures: Vec::new(),
    };
    let verb = if options.dry_run { Verb::MIGRATE.dry_run() } else { Verb::MIGRATE };
    rewrite_all(api, id, &keys, verb, &mut migration).await;

    let is_trimmed_already = migration.stored_versions == [id.version.as_str()];
    if !options.dry_run && migration.failed == 0 && !is_trimmed_already {
        trim_stored_versions(api, id, &crd, &mut migration).await?;
    }
    if let Err(failure) = disown_conversion_ca_bundle(api, id, verb).await {
        migration.failures.push(format!("cannot release the conversion's caBundle: {failure}"));
    }
    Ok(migration)
}

/// Edits the CRD's `managedFields`, so that whoever wrote the conversion's `caBundle` no longer
/// owns that field. Otherwise, when the next release drops the conversion by server-side apply, the
/// `caBundle` would stay behind, and the server would refuse the incomplete conversion. An operator
/// that writes the `caBundle` gives up its ownership by itself, but cert-manager does not.
async fn disown_conversion_ca_bundle(
    api: &Api,
    id: &ResourceId,
    verb: Verb<'_>,
) -> Result<(), Failure> {
    let path = format!("{CRDS}/{id}");
    let crd: Value = api.get_as(&path).await?;
    if let Some(patch) = disown_ca_bundle(&crd["metadata"]) {
        api.write(verb, &path, &patch).await?;
    }
    Ok(())
}

async fn read_crd(api: &Api, id: &ResourceId) -> Result<InstalledCrd, Error> {
    let action = format!("read the CRD {id}");
    let crd: Value = api.get_as(&format!("{CRDS}/{id}")).await.map_err(cannot(&action))?;
    InstalledCrd::decode(&crd).map_err(cannot(&action))
}

async fn list_keys(
    context: &CommandContext,
    resource: &TargetResource,
) -> Result<Vec<ObjectKey>, Error> {
    let mut keys = Vec::new();
    let listed = context.for_each_object(resource, |object| {
        let namespace = object.meta("namespace").into_owned();
        keys.push(ObjectKey {
            namespace: if namespace.is_empty() { None } else { Some(namespace) },
            name: object.meta("name").into_owned(),
        });
    });
    // To list an object that is stored in an old version, the server calls the conversion webhook.
    if let Err(error) = listed.await {
        return Err(Error::Setup(format!(
            "{error}; a release that converts all of its versions must be running"
        )));
    }
    Ok(keys)
}

/// Rewrites every object, and notes in `migration` those that fail.
async fn rewrite_all(
    api: &Api,
    id: &ResourceId,
    keys: &[ObjectKey],
    verb: Verb<'_>,
    migration: &mut Migration,
) {
    let mut results = stream::iter(keys)
        .map(async |key| (key, rewrite_with_retries(api, id, key, verb).await))
        .buffer_unordered(CONCURRENT_WRITES);
    let mut done = 0;
    while let Some((key, result)) = results.next().await {
        if let Err(failure) = result {
            migration.failed += 1;
            if migration.failed <= MAX_FAILURES_SHOWN {
                migration.failures.push(format!("{key}: {failure}"));
            }
        }
        done += 1;
        if done % PROGRESS_EVERY == 0 {
            progress(format!("{id}: {done} of {}", keys.len()));
        }
    }
}

async fn rewrite_with_retries(
    api: &Api,
    id: &ResourceId,
    key: &ObjectKey,
    verb: Verb<'_>,
) -> Result<(), Failure> {
    let mut failures = 0;
    loop {
        let Err(failure) = rewrite(api, id, key, verb).await else {
            return Ok(());
        };
        failures += 1;
        // The write met a conflict, or the object was deleted or replaced. The next attempt reads
        // it again, and succeeds at once if it is gone.
        let has_object_changed = matches!(failure.policy(), Policy::Reread | Policy::Forget);
        let is_server_busy = matches!(failure.cause(), Cause::Throttled | Cause::Unavailable);
        if !(has_object_changed || is_server_busy) || failures >= MAX_ATTEMPTS_PER_OBJECT {
            return Err(failure);
        }
        back_off(failures, &failure, &key.name).await;
    }
}

/// Sends a patch that changes none of the object's content, so that the server stores the object
/// again.
///
/// Each entry of `managedFields` names the API version that its manager wrote in. The patch moves
/// those entries to the storage version too, so that nothing in the object names an old version.
async fn rewrite(
    api: &Api,
    id: &ResourceId,
    key: &ObjectKey,
    verb: Verb<'_>,
) -> Result<(), Failure> {
    let path = key.path(id, &id.version);
    let Some(object) = api.get_optional(&path).await? else {
        // The object has been deleted since the list.
        return Ok(());
    };
    let mut metadata = json!({"resourceVersion": object["metadata"]["resourceVersion"]});
    let old_versions = managed_fields::other_versions(&object);
    if !old_versions.is_empty() {
        // A field may have another path in the storage version. Comparing the object in the two
        // versions shows where it went, so that its manager still owns it.
        let in_old_versions = read_in_versions(api, id, key, &old_versions).await?;
        metadata["managedFields"] = managed_fields::converted(&object, &in_old_versions).into();
    }
    api.write(verb, &path, &json!({"metadata": metadata})).await?;
    Ok(())
}

/// The object as each of `versions` shows it. A version that cannot show the object is left out.
async fn read_in_versions(
    api: &Api,
    id: &ResourceId,
    key: &ObjectKey,
    versions: &[&str],
) -> Result<Vec<Value>, Failure> {
    let mut objects = Vec::new();
    for version in versions {
        // Any client can write `managedFields`, and this text becomes a part of a URL.
        if !is_dns_label(version) {
            continue;
        }
        match api.get_optional(&key.path(id, version)).await {
            Ok(Some(object)) => objects.push(object),
            Ok(None) => {}
            Err(failure) if *failure.cause() == Cause::NotServed => {}
            Err(failure) if is_refused_by_convert_handler(&failure) => {}
            Err(failure) => return Err(failure),
        }
    }
    Ok(objects)
}

/// Whether an `on::convert` handler returned an error, as it does if the object has a value that
/// the old version cannot express. The API server reports that like an unreachable webhook, and
/// passes on only our webhook's message, which begins with the handler's key `NAME/convert`.
fn is_refused_by_convert_handler(failure: &Failure) -> bool {
    failure.message().contains("/convert failed")
}

/// Sets `status.storedVersions` to the storage version alone, and notes the result in `migration`.
/// `before` is the CRD as it was before the objects were rewritten.
async fn trim_stored_versions(
    api: &Api,
    id: &ResourceId,
    before: &InstalledCrd,
    migration: &mut Migration,
) -> Result<(), Error> {
    // If another release was deployed meanwhile, some writes may have stored another version.
    let crd = read_crd(api, id).await?;
    if !crd.has_same_versions_as(before) {
        migration.failures.push("the CRD's versions changed meanwhile".into());
        return Ok(());
    }
    let patch = json!({
        "metadata": {"resourceVersion": crd.resource_version()},
        "status": {"storedVersions": [id.version]},
    });
    match api.write(Verb::MERGE, &format!("{CRDS}/{id}/status"), &patch).await {
        Ok(_) => migration.stored_versions = vec![id.version.clone()],
        Err(failure) => {
            migration.failures.push(format!("cannot trim status.storedVersions: {failure}"));
        }
    }
    Ok(())
}

impl Migration {
    fn describe(&self, options: &Options<'_>) -> String {
        let Self { crd, storage_version, objects, .. } = self;
        let wrote = if options.dry_run { "would write" } else { "wrote" };
        let written = objects - self.failed;
        let mut text =
            format!("{crd}: {wrote} {written} of {objects} objects as {storage_version}.\n");
        for failure in &self.failures {
            text += &format!("  {failure}\n");
        }

        let stored = self.stored_versions.join(", ");
        let conclusion = if !self.failures.is_empty() {
            format!("is [{stored}]. Fix that, and run this again")
        } else if options.dry_run {
            format!("is [{stored}], and would become [{storage_version}]")
        } else {
            format!("is [{stored}], so a release may drop the other versions")
        };
        text + &format!("status.storedVersions {conclusion}.\n")
    }
}
