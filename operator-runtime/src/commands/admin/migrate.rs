//! `migrate`: writes every object again in its CRD's storage version, then trims
//! `status.storedVersions`.
//!
//! It keeps no state. Each write can be repeated, and the trim comes last.

use futures::{StreamExt, stream};
use operator_core::{
    backoff::Backoff,
    client::{Api, Verb},
    failure::{Cause, Failure, Policy},
    object::managed_fields,
    resource::{CRDS, ResourceId},
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{CommandContext, Report, cannot, objects::Scope, progress};
use crate::{Error, config::versions_by_name};

const AT_ONCE: usize = 8;
const TRIES: u32 = 10;
const PROGRESS_EVERY: usize = 100;
const FAILURES_SHOWN: usize = 20;

/// What became of one CRD.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
struct Migration {
    crd: String,
    storage_version: String,
    /// As they are now.
    stored_versions: Vec<String>,
    objects: usize,
    failed: usize,
    /// The first few.
    failures: Vec<String>,
}

/// The version that a CRD stores objects in, and all that it may have objects in.
pub(super) fn versions_of(crd: &Value) -> (String, Vec<String>) {
    let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    let storage = versions
        .find(|version| version["storage"] == true)
        .and_then(|version| version["name"].as_str());
    (
        storage.unwrap_or_default().into(),
        serde_json::from_value(crd["status"]["storedVersions"].clone()).unwrap_or_default(),
    )
}

pub(crate) async fn run(
    mut context: CommandContext,
    kind: Option<&str>,
    dry_run: bool,
) -> Result<Report, Error> {
    if kind.is_some_and(|kind| kind.contains('/')) {
        return Err(Error::setup(
            "name a kind and no object: a version can be dropped only once every object has left \
             it",
        ));
    }
    // A CRD is cluster-wide, whichever namespaces this operator watches.
    context.config.namespaces = Default::default();
    let kinds = versions_by_name(&context.config.crds);
    if kinds.is_empty() {
        return Err(Error::setup(
            "this operator has no CRD to migrate; add one with `.crd::<YourType>()`",
        ));
    }
    let scopes =
        context.scopes(kinds.values().map(|versions| &versions[0].id).collect(), kind).await?;
    if scopes.is_empty() {
        return Err(Error::setup(
            "the cluster serves none of this operator's storage versions; install its CRDs first",
        ));
    }
    let mut migrations = Vec::new();
    for scope in &scopes {
        migrations.push(migrate(&context, scope, dry_run).await?);
    }
    let is_well = migrations.iter().all(|migration| migration.failures.is_empty());
    let text = migrations.iter().map(|migration| migration.describe(dry_run)).collect();
    Ok(Report {
        text,
        json: json!({"ok": is_well, "dryRun": dry_run, "crds": migrations}),
        is_well,
    })
}

async fn migrate(
    context: &CommandContext,
    scope: &Scope,
    dry_run: bool,
) -> Result<Migration, Error> {
    let (api, id) = (&context.api, &scope.id);
    let path = format!("{CRDS}/{id}");
    let read =
        async || api.get_as::<Value>(&path).await.map_err(cannot(format!("read the CRD {id}")));
    let before = read().await?;
    let (storage_version, stored_versions) = versions_of(&before);
    if storage_version != id.version {
        return Err(Error::Setup(format!(
            "the cluster stores {id} as {storage_version}, and this release as {0}; first deploy \
             a release that has both versions, with {0} as its first `.crd`",
            id.version
        )));
    }
    // Names first, since a list's `continue` token would expire during the writes.
    let mut names = Vec::new();
    let listed = context
        .each(scope, |object| {
            names.push((object.meta("namespace").into_owned(), object.meta("name").into_owned()))
        })
        .await;
    listed.map_err(|error| {
        Error::Setup(format!(
            "{error}; a release that converts all of its versions must be running"
        ))
    })?;
    let mut migration = Migration {
        crd: id.to_string(),
        storage_version,
        stored_versions,
        objects: names.len(),
        ..Migration::default()
    };
    let writes = stream::iter(&names).map(async |(namespace, name)| {
        let namespace = Some(namespace.as_str()).filter(|namespace| !namespace.is_empty());
        let written = rewrite(api, id, namespace, name, dry_run).await;
        written.map_err(|failure| {
            format!("{}{name}: {failure}", namespace.map(|it| format!("{it}/")).unwrap_or_default())
        })
    });
    let mut writes = writes.buffer_unordered(AT_ONCE).enumerate();
    while let Some((index, written)) = writes.next().await {
        migration.failed += usize::from(written.is_err());
        migration.failures.extend(written.err().filter(|_| migration.failed <= FAILURES_SHOWN));
        if (index + 1) % PROGRESS_EVERY == 0 {
            progress(format!("{id}: {} of {}", index + 1, names.len()));
        }
    }
    if dry_run || migration.failed > 0 || migration.stored_versions == [id.version.clone()] {
        return Ok(migration);
    }
    let after = read().await?;
    // The CA bundle may be renewed meanwhile, so the generation is not compared.
    if after["metadata"]["uid"] != before["metadata"]["uid"]
        || after["spec"]["versions"] != before["spec"]["versions"]
    {
        migration.failures.push("the CRD's versions changed meanwhile".into());
        return Ok(migration);
    }
    let trim = json!({"metadata": {"resourceVersion": after["metadata"]["resourceVersion"]}, "status": {"storedVersions": [id.version]}});
    match api.write(Verb::MERGE, &format!("{path}/status"), &trim).await {
        Ok(_) => migration.stored_versions = vec![id.version.clone()],
        Err(failure) => {
            migration.failures.push(format!("cannot trim status.storedVersions: {failure}"))
        }
    }
    Ok(migration)
}

async fn rewrite(
    api: &Api,
    id: &ResourceId,
    namespace: Option<&str>,
    name: &str,
    dry_run: bool,
) -> Result<(), Failure> {
    let path = |version: &str| {
        ResourceId::new(&id.group, version, &id.plural).object_path(namespace, name)
    };
    let attempt = async || {
        let Some(object) = api.get_optional(&path(&id.version)).await? else { return Ok(()) };
        let mut metadata = json!({"resourceVersion": object["metadata"]["resourceVersion"]});
        let (versions, mut others) = (managed_fields::other_versions(&object), Vec::new());
        for version in
            versions.iter().filter(|version| operator_core::syntax::selector::is_dns_label(version))
        {
            match api.get_optional(&path(version)).await {
                // The object may have been given a value that the old version cannot hold.
                Err(failure)
                    if *failure.cause() == Cause::NotServed
                        || failure.message().contains("/convert failed") => {}
                other => others.extend(other?),
            }
        }
        if !versions.is_empty() {
            metadata["managedFields"] = managed_fields::converted(&object, &others).into();
        }
        let verb = if dry_run { Verb::MIGRATE.dry_run() } else { Verb::MIGRATE };
        api.write(verb, &path(&id.version), &json!({"metadata": metadata})).await.map(drop)
    };
    let mut failures = 0;
    loop {
        let Err(failure) = attempt().await else { return Ok(()) };
        failures += 1;
        let may_pass = matches!(failure.policy(), Policy::Reread | Policy::Forget)
            || matches!(failure.cause(), Cause::Throttled | Cause::Unavailable);
        if !may_pass || failures >= TRIES {
            return Err(failure);
        }
        tokio::time::sleep(
            Backoff::CONTENTION
                .delay(failures, name)
                .max(failure.retry_after().unwrap_or_default()),
        )
        .await;
    }
}

impl Migration {
    fn describe(&self, dry_run: bool) -> String {
        let Self { crd, storage_version, objects, failed, .. } = self;
        let (wrote, stored) =
            (if dry_run { "would write" } else { "wrote" }, self.stored_versions.join(", "));
        let mut text = format!(
            "{crd}: {wrote} {} of {objects} objects as {storage_version}.\n",
            objects - failed
        );
        text.extend(self.failures.iter().map(|failure| format!("  {failure}\n")));
        text + &match (self.failures.is_empty(), dry_run) {
            (false, _) => {
                format!(
                    "status.storedVersions is still [{stored}]. Fix that, and run this again.\n"
                )
            }
            (true, true) => {
                format!(
                    "status.storedVersions is [{stored}], and would become [{storage_version}].\n"
                )
            }
            (true, false) => {
                format!(
                    "status.storedVersions is [{stored}], so a release may drop the other \
                     versions.\n"
                )
            }
        }
    }
}
