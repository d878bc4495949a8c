//! The checks of `doctor` on permissions. It asks the server about each permission that the command
//! `rbac` would grant with the same flags, so the two commands cannot disagree.

use std::collections::HashMap;

use futures::{StreamExt, stream};
use operator_core::resource::{ResourceId, Served};

use super::{
    Options,
    access_review::{ServiceAccount, is_allowed},
    check::Check,
};
use crate::{
    Error,
    commands::{admin::CommandContext, manifests::permissions},
    config::Namespaces,
};

/// Each permission takes one access review. This many reviews are in flight at a time.
const CONCURRENT_REVIEWS: usize = 8;

/// A check for each permission that the operator needs. `user` is the user of `--as`, or else the
/// user who is logged in.
pub(super) async fn check_all(
    context: &CommandContext,
    options: &Options<'_>,
    user: &str,
    namespaces: &Namespaces,
    served: &HashMap<ResourceId, Served>,
) -> Result<Vec<Check>, Error> {
    let own_namespace = operators_namespace(context, options);
    let permissions =
        permissions::needed(&context.config, &context.registry, own_namespace, namespaces, served)?;
    let fix = how_to_grant(context, options, user, own_namespace);

    let reviews = stream::iter(&permissions.needed).map(async |(permission, purpose)| {
        let resource = (permission.group.clone(), permission.resource.clone());
        let is_dispensable = permissions.dispensable.contains(&resource)
            || permissions.maybe_unused.contains(permission);
        match is_allowed(&context.api, options.user, permission).await {
            Ok(true) => Check::passed(permission, format!("for {purpose}")),
            Ok(false) if is_dispensable => {
                let detail = format!(
                    "{user} may not; the operator works without it, and would use it for {purpose}"
                );
                Check::warning(permission, detail)
            }
            Ok(false) => {
                let detail = format!("{user} may not; it is needed for {purpose}");
                Check::failed(permission, detail, &fix)
            }
            Err(failure) => {
                let fix = "run this as a user who may create subjectaccessreviews";
                Check::failed(permission, format!("cannot ask: {failure}"), fix)
            }
        }
    });
    let mut checks: Vec<_> = reviews.buffered(CONCURRENT_REVIEWS).collect().await;
    // The operator also needs the *undeclared* permissions, such as `bind` on a role. `rbac` leaves
    // them out until the user declares them with `#[rbac]`. So even if `user` has such a permission
    // today, a fresh installation would lack it, and that gets a warning.
    for (permission, advice) in &permissions.undeclared {
        checks.push(match is_allowed(&context.api, options.user, permission).await {
            Ok(true) => Check::warning(permission, format!("`rbac` does not grant it: {advice}")),
            Ok(false) => Check::failed(permission, format!("{user} may not"), advice),
            Err(failure) => Check::failed(permission, format!("cannot ask: {failure}"), advice),
        });
    }
    for warning in &permissions.warnings {
        checks.push(Check::warning("permissions", warning));
    }
    Ok(checks)
}

/// The namespace where the operator would run, and so where it needs access to its Leases and to
/// the Secret with its webhooks' certificates.
fn operators_namespace<'a>(context: &'a CommandContext, options: &Options<'a>) -> &'a str {
    // A pod runs in the namespace of its ServiceAccount.
    if context.config.own_namespace.is_none()
        && let Some(account) = options.user.and_then(ServiceAccount::from_user)
    {
        return account.namespace;
    }
    context.own_namespace()
}

/// The fix for a permission that `user` lacks.
fn how_to_grant(
    context: &CommandContext,
    options: &Options<'_>,
    user: &str,
    own_namespace: &str,
) -> String {
    let mut rbac_command = format!("{} rbac{}", options.program, options.flags);
    if context.config.own_namespace.is_none() {
        rbac_command += &format!(" --own-namespace={own_namespace}");
    }
    let bind_by_hand = format!("bind {user} to the roles that `{rbac_command}` prints");

    // The output of `rbac` binds its roles to one ServiceAccount. Applying that output helps only
    // if `user` is that ServiceAccount.
    let Some(account) = ServiceAccount::from_user(user) else {
        return bind_by_hand;
    };
    let generated = context.registry.name.dashed();
    if account.name != generated {
        format!("{bind_by_hand}, or check the name: the generated ServiceAccount is {generated}")
    } else if account.namespace == own_namespace {
        format!("{rbac_command} | kubectl apply -f -")
    } else {
        bind_by_hand
    }
}
