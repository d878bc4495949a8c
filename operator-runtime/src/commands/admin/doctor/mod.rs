//! `doctor`: checks the login, the resources and every permission, and says how to fix each
//! failure.

mod deployment;

use std::collections::HashMap;

use futures::{StreamExt, stream};
use operator_core::{
    client::{self, Discovered, Verb, auth::Environment, garbled},
    failure::Failure,
    resource::{CRDS, ResourceId, Served, rbac::Permission},
    schema::has_kstatus_default,
};
use serde::Serialize;
use serde_json::{Value, json};

use super::{CommandContext, Report, migrate, table};
use crate::{
    Error,
    commands::manifests::permissions,
    config::{Config, Namespaces},
    handler::States,
    registry::Function,
};

const AT_ONCE: usize = 8;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    check: String,
    result: Verdict,
    detail: String,
    fix: Option<String>,
}

impl Check {
    fn passed(check: impl ToString, detail: impl ToString) -> Self {
        Self {
            check: check.to_string(),
            result: Verdict::Ok,
            detail: detail.to_string(),
            fix: None,
        }
    }

    fn warning(check: impl ToString, detail: impl ToString) -> Self {
        Self { result: Verdict::Warning, ..Self::passed(check, detail) }
    }

    fn failed(check: impl ToString, detail: impl ToString, fix: impl ToString) -> Self {
        Self { result: Verdict::Failed, fix: Some(fix.to_string()), ..Self::passed(check, detail) }
    }
}

/// The options of `doctor`, in addition to the operator's own flags.
pub(crate) struct Options<'a> {
    /// Whose permissions to check instead of our own.
    pub(crate) user: Option<&'a str>,
    pub(crate) program: &'a str,
    /// The flags to repeat in a suggested command, each after a space.
    pub(crate) flags: &'a str,
}

pub(crate) async fn run(
    config: Config,
    states: &States,
    environment: Environment,
    options: Options<'_>,
) -> Result<Report, Error> {
    let fix_login = "check the kubeconfig's server and user with `kubectl auth whoami`";
    let checks = match CommandContext::connect(config, states, environment).await {
        Err(error @ Error::Credentials(_)) => vec![Check::failed("login", error, fix_login)],
        Err(error) => return Err(error),
        Ok(context) => match client::who_am_i(&context.api).await {
            Ok(user) if user != "system:anonymous" => {
                let origin = context.api.session().origin().unwrap_or_default();
                let mut checks = vec![Check::passed("login", format!("{user}, from {origin}"))];
                let mut discovered = HashMap::new();
                checks.extend(resources(&context, &options, &mut discovered).await);
                let (check, namespaces) = scope(&context).await;
                checks.extend(check);
                checks.extend(field_selectors(&context, &namespaces, &discovered).await);
                checks.extend(installed_crds(&context, &options).await);
                let deployed = deployment::warnings(&context).await;
                checks.extend(
                    deployed.into_iter().map(|(check, warning)| Check::warning(check, warning)),
                );
                let unknown = context.registry.unknown_fields(&context.api, &context.config).await;
                checks.extend(unknown.into_iter().map(|warning| Check::warning("fields", warning)));
                checks.extend(rights(&context, &options, &user, &namespaces, &discovered).await?);
                checks
            }
            Ok(user) => {
                vec![Check::failed("login", format!("the server takes us for {user}"), fix_login)]
            }
            Err(failure) => vec![Check::failed("login", failure, fix_login)],
        },
    };
    let failed = checks.iter().filter(|check| check.result == Verdict::Failed).count();
    let row = |check: &&Check| {
        let result = if check.result == Verdict::Failed { "FAILED" } else { "warning" };
        [result.to_owned(), check.check.clone(), check.detail.clone()]
    };
    let (passed, others): (Vec<_>, Vec<_>) =
        checks.iter().partition(|check| check.result == Verdict::Ok);
    let mut text = match others.is_empty() {
        true => String::new(),
        false => {
            table::render(["RESULT", "CHECK", "DETAIL"], others.iter().map(row).collect()) + "\n"
        }
    };
    if let Some(login) = passed.first() {
        text += &format!("{} checks passed, as {}.\n", passed.len(), login.detail);
        if let Some(user) = options.user {
            text += &format!("The permissions are those of {user}.\n");
        }
    }
    let mut fixes: Vec<_> = checks.iter().filter_map(|check| check.fix.as_deref()).collect();
    fixes.dedup();
    if failed > 0 {
        text += &format!(
            "{failed} of {} checks failed. To fix that:\n  {}\n",
            checks.len(),
            fixes.join("\n  ")
        );
    }
    Ok(Report { text, json: json!({"ok": failed == 0, "checks": checks}), is_well: failed == 0 })
}

/// What `options.user` may not do, and how to fix that. With no user, nothing is checked.
pub(super) async fn lacking(
    context: &CommandContext,
    options: &Options<'_>,
) -> Result<Vec<String>, Error> {
    let (Some(user), mut discovered) = (options.user, HashMap::new()) else {
        return Ok(Vec::new());
    };
    resources(context, options, &mut discovered).await;
    let checks = rights(context, options, user, context.namespaces().await?, &discovered).await?;
    let mut fixes: Vec<_> = checks.iter().filter_map(|check| check.fix.clone()).collect();
    fixes.dedup();
    if !fixes.is_empty() && !user.starts_with("system:serviceaccount:") {
        fixes.push("name a ServiceAccount as system:serviceaccount:NAMESPACE:NAME".into());
    }
    let lacks = checks
        .iter()
        .filter(|check| check.fix.is_some())
        .map(|it| format!("{}: {}", it.check, it.detail));
    Ok(lacks.chain(fixes.iter().map(|fix| format!("to fix that, {fix}"))).collect())
}

async fn resources(
    context: &CommandContext,
    options: &Options<'_>,
    discovered: &mut HashMap<ResourceId, Served>,
) -> Vec<Check> {
    let CommandContext { config, registry, api, .. } = context;
    let is_ours = |id: &ResourceId| config.crds.iter().any(|crd| crd.id == *id);
    let hooked = registry.webhooks.iter().filter_map(Function::resource_id);
    let crds = config.crds.iter().map(|crd| &crd.id);
    let all = registry.specs().map(|spec| &spec.id).chain(crds).chain(hooked);
    let mut checks = Vec::new();
    for id in all.collect::<std::collections::BTreeSet<_>>() {
        let check = format!("{id}/{} is served", id.version);
        checks.push(match client::discover(api, id).await {
            Ok(Discovered::Served(served)) => {
                let detail = format!("as {}", served.kind);
                discovered.extend(
                    registry.specs().any(|spec| spec.id == *id).then(|| (id.clone(), served)),
                );
                Check::passed(check, detail)
            }
            Ok(Discovered::Missing(_)) if config.optional.contains(id) => {
                Check::passed(check, "no, and it is optional")
            }
            Ok(Discovered::Missing(_)) if is_ours(id) && config.install_crds => {
                Check::passed(check, "not yet; --install-crds installs it")
            }
            Ok(Discovered::Missing(why)) if is_ours(id) => {
                let fix = format!("{} crds | kubectl apply --server-side -f -", options.program);
                Check::failed(check, why, fix)
            }
            Ok(Discovered::Missing(why)) => {
                let fix = format!("install what provides {id}, or correct its name in the handler");
                Check::failed(check, why, fix)
            }
            Err(failure) => {
                let fix = format!("see whether `kubectl get --raw {}` works", id.discovery_path());
                Check::failed(check, failure, fix)
            }
        });
    }
    checks
}

/// The namespaces to check the rest in. A scope that cannot be listed is taken to be all of them.
async fn scope(context: &CommandContext) -> (Option<Check>, Namespaces) {
    let (check, filter) = ("the scope", &context.config.namespaces);
    match context.namespaces().await {
        Ok(namespaces) if filter.fixed().is_some() => (None, namespaces.clone()),
        Ok(namespaces) => match namespaces.to_list(true).len() {
            0 => (
                Some(Check::warning(check, format!("no namespace matches yet ({filter})"))),
                namespaces.clone(),
            ),
            count => (
                Some(Check::passed(check, format!("{count} namespaces match"))),
                namespaces.clone(),
            ),
        },
        Err(error) => (Some(Check::warning(check, error)), Namespaces::All),
    }
}

/// If the server cannot be asked, the check of the permissions says why.
async fn field_selectors(
    context: &CommandContext,
    namespaces: &Namespaces,
    discovered: &HashMap<ResourceId, Served>,
) -> Vec<Check> {
    let mut checks = Vec::new();
    for spec in context.registry.specs() {
        let Some(served) = discovered.get(&spec.id) else { continue };
        let namespace = namespaces.to_list(served.namespaced).pop().flatten();
        if let Ok(Some(why)) = spec.unsupported_fields(&context.api, namespace).await {
            checks.push(Check::failed(
                "field selectors",
                why,
                "correct the `fields` that is named above",
            ));
        }
    }
    checks
}

/// The operator needs no access to CRDs, so one that cannot be read is passed over.
async fn installed_crds(context: &CommandContext, options: &Options<'_>) -> Vec<Check> {
    let (config, Options { program, .. }) = (&context.config, options);
    let ids = config.crds.iter().map(|crd| &crd.id).chain(&config.kstatus);
    let mut checks = Vec::new();
    for (name, id) in
        ids.map(|id| (id.to_string(), id)).collect::<std::collections::BTreeMap<_, _>>()
    {
        let Ok(Some(crd)) = context.api.get_optional(&format!("{CRDS}/{name}")).await else {
            continue;
        };
        let (storage, stored) = migrate::versions_of(&crd);
        let check = format!("{name} is stored in one version");
        checks.push(if stored.iter().all(|version| *version == storage) {
            Check::passed(check, storage)
        } else {
            let stored = stored.join(", ");
            Check::warning(
                check,
                format!(
                    "it may have objects in {stored}; run `{program} migrate {name}` before a \
                     release drops one"
                ),
            )
        });
        let mut versions = crd["spec"]["versions"].as_array().into_iter().flatten();
        if config.has_kstatus(id) && !versions.any(has_kstatus_default) {
            let detail = "its `status.observedGeneration` has no default, so a new object passes \
                          for ready; install the CRD again, or give that field the default -1";
            checks.push(Check::warning(format!("{name} suits kstatus"), detail));
        }
    }
    checks
}

async fn rights(
    context: &CommandContext,
    options: &Options<'_>,
    own_user: &str,
    namespaces: &Namespaces,
    discovered: &HashMap<ResourceId, Served>,
) -> Result<Vec<Check>, Error> {
    let user = options.user.unwrap_or(own_user);
    let account = user.strip_prefix("system:serviceaccount:").and_then(|rest| rest.split_once(':'));
    // A pod runs in the namespace of its ServiceAccount.
    let given = context.config.own_namespace.as_deref();
    let own_namespace = given
        .or(account.filter(|_| options.user.is_some()).map(|(namespace, _)| namespace))
        .unwrap_or(context.own_namespace());
    let found = permissions::needed(
        &context.config,
        &context.registry,
        own_namespace,
        namespaces,
        discovered,
    )?;
    let Options { program, flags, .. } = options;
    let place =
        if given.is_none() { format!(" --own-namespace={own_namespace}") } else { String::new() };
    let generated = format!("{program} rbac{flags}{place}");
    let own_account = context.registry.name.dashed();
    let bind = format!("bind {user} to the roles that `{generated}` prints");
    let fix = match account {
        Some(account) if account == (own_namespace, &*own_account) => {
            format!("{generated} | kubectl apply -f -")
        }
        Some((_, name)) if name != own_account => {
            format!("{bind}, or check the name: the generated ServiceAccount is {own_account}")
        }
        _ => bind,
    };
    let checks = stream::iter(&found.needed).map(async |(permission, why)| {
        match may(context, options.user, permission).await {
            Ok(true) => Check::passed(permission, format!("for {why}")),
            Ok(false)
                if found
                    .dispensable
                    .contains(&(permission.group.clone(), permission.resource.clone())) =>
            {
                let detail = format!(
                    "{user} may not; the operator works without it, and would use it for {why}"
                );
                Check::warning(permission, detail)
            }
            Ok(false) => {
                Check::failed(permission, format!("{user} may not; it is needed for {why}"), &fix)
            }
            Err(failure) => {
                let fix = "run this as a user who may create subjectaccessreviews";
                Check::failed(permission, format!("cannot ask: {failure}"), fix)
            }
        }
    });
    let mut checks: Vec<_> = checks.buffered(AT_ONCE).collect().await;
    for warning in &found.warnings {
        checks.push(Check::warning("permissions", warning));
    }
    Ok(checks)
}

async fn may(
    context: &CommandContext,
    user: Option<&str>,
    permission: &Permission,
) -> Result<bool, Failure> {
    let Permission { namespace, group, name, verb, .. } = permission;
    let (resource, subresource) = permission.parts();
    let attributes = json!({"namespace": namespace, "group": group, "resource": resource, "subresource": subresource, "name": name, "verb": verb});
    let (reviews, spec) = match user {
        None => ("selfsubjectaccessreviews", json!({"resourceAttributes": attributes})),
        Some(user) => {
            let mut groups = Vec::new();
            if let Some(account) = user.strip_prefix("system:serviceaccount:") {
                let namespace = account.split(':').next().unwrap_or_default();
                groups = vec![
                    "system:serviceaccounts".into(),
                    format!("system:serviceaccounts:{namespace}"),
                ];
            }
            groups.push("system:authenticated".to_owned());
            let spec = json!({"resourceAttributes": attributes, "user": user, "groups": groups});
            ("subjectaccessreviews", spec)
        }
    };
    let path = format!("/apis/authorization.k8s.io/v1/{reviews}");
    let reply = context.api.write_at_once(Verb::CREATE, &path, &json!({"spec": spec})).await?;
    Ok(serde_json::from_slice::<Value>(&reply).map_err(|_| garbled())?["status"]["allowed"] == true)
}
