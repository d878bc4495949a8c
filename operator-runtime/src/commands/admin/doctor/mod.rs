//! `doctor`: checks that the operator could run in this cluster with these flags, and says how to
//! fix each failure.
//!
//! It checks the login, the resources and their CRDs, the deployed webhooks and Leases, and every
//! permission. It changes nothing. If the login fails, nothing else is checked. After any other
//! failure it goes on, so that one run reports every problem.

mod access_review;
mod check;
mod deployment;
mod permissions;
mod resources;

use operator_core::client::{self, auth::Environment};

use self::check::Check;
use super::{CommandContext, Report};
use crate::{
    Error,
    config::{Config, Namespaces},
    handler::States,
};

/// The arguments of `doctor`, and what it needs to suggest a command that can be pasted.
pub(crate) struct Options<'a> {
    /// `--as`: the user whose permissions are checked, instead of those of the login.
    pub(crate) user: Option<&'a str>,
    /// The operator's binary, as it was typed.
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
    let checks = match CommandContext::connect(config, states, environment).await {
        Ok(context) => check_all(&context, &options).await?,
        Err(error @ Error::Credentials(_)) => vec![failed_login(error)],
        Err(error) => return Err(error),
    };
    Ok(check::report(&checks, &options))
}

async fn check_all(context: &CommandContext, options: &Options<'_>) -> Result<Vec<Check>, Error> {
    let own_user = match client::who_am_i(&context.api).await {
        Ok(user) => user,
        Err(failure) => return Ok(vec![failed_login(failure)]),
    };
    if own_user == "system:anonymous" {
        return Ok(vec![failed_login(format!("the server takes us for {own_user}"))]);
    }
    let origin = context.api.session().origin().unwrap_or_default();
    let mut checks = vec![Check::passed("login", format!("{own_user}, from {origin}"))];

    let discovery = resources::discover(context, options).await;
    checks.extend(discovery.checks);
    let served = discovery.served;
    let namespaces = check_scope(context, &mut checks).await;
    checks.extend(resources::check_field_selectors(context, &namespaces, &served).await);
    checks.extend(resources::check_installed_crds(context, options).await);
    checks.extend(resources::check_crds_are_current(context, options).await);
    checks.extend(deployment::warnings(context).await);
    for warning in context.registry.unknown_fields(&context.api, &context.config).await {
        checks.push(Check::warning("fields", warning));
    }
    let user = options.user.unwrap_or(&own_user);
    checks.extend(permissions::check_all(context, options, user, &namespaces, &served).await?);
    Ok(checks)
}

fn failed_login(detail: impl ToString) -> Check {
    let fix = "check the kubeconfig's server and user with `kubectl auth whoami`";
    Check::failed("login", detail, fix)
}

/// Returns the operator's *scope*: the namespaces that the operator would watch. The later checks
/// are made in those namespaces. If a pattern or a selector chooses the namespaces, this also adds
/// a check that says how many match.
async fn check_scope(context: &CommandContext, checks: &mut Vec<Check>) -> Namespaces {
    const CHECK: &str = "the scope";
    let namespaces = match context.namespaces().await {
        Ok(namespaces) => namespaces.clone(),
        Err(error) => {
            checks.push(Check::warning(CHECK, error));
            // The namespaces could not be listed. Any namespace might match, so the later checks
            // are made for the whole cluster.
            return Namespaces::All;
        }
    };
    let filter = &context.config.namespaces;
    // The scope is "fixed" if the flags name each namespace, or ask for all namespaces.
    if filter.fixed().is_none() {
        let namespaced = true;
        checks.push(match namespaces.to_list(namespaced).len() {
            0 => Check::warning(CHECK, format!("no namespace matches yet ({filter})")),
            count => Check::passed(CHECK, format!("{count} namespaces match")),
        });
    }
    namespaces
}

/// For `plan --as USER`: a line for each permission that the user lacks, then a line for each fix.
/// Without `--as`, nothing is checked.
pub(super) async fn missing_permissions(
    context: &CommandContext,
    options: &Options<'_>,
) -> Result<Vec<String>, Error> {
    let Some(user) = options.user else {
        return Ok(Vec::new());
    };
    let served = resources::discover(context, options).await.served;
    let namespaces = context.namespaces().await?;
    let checks = permissions::check_all(context, options, user, namespaces, &served).await?;

    let mut lines = Vec::new();
    for check in &checks {
        if check.has_failed() {
            lines.push(format!("{}: {}", check.subject, check.detail));
        }
    }
    let mut fixes = check::fixes(&checks);
    // A person may type `--as my-operator` and mean the ServiceAccount. The server takes that bare
    // name for an ordinary user, to whom no role is bound.
    if !fixes.is_empty() && !user.starts_with(access_review::SERVICE_ACCOUNT_PREFIX) {
        fixes.push("name a ServiceAccount as system:serviceaccount:NAMESPACE:NAME");
    }
    for fix in fixes {
        lines.push(format!("to fix that, {fix}"));
    }
    Ok(lines)
}
