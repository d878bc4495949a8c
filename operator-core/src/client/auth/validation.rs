//! What kubectl refuses in a kubeconfig, since it is not clear what was meant.

use kube::config::{AuthInfo, Cluster};

use super::exec::VERSIONS;

fn first_of<const N: usize>(rules: [(bool, &'static str); N]) -> Result<(), &'static str> {
    rules.into_iter().find(|(is_broken, _)| *is_broken).map_or(Ok(()), |(_, why)| Err(why))
}

pub(super) fn check_cluster(cluster: &Cluster) -> Result<(), &'static str> {
    let (file, data) =
        (cluster.certificate_authority.is_some(), cluster.certificate_authority_data.is_some());
    first_of([
        (
            file && data,
            "certificate-authority and certificate-authority-data are both set; keep one",
        ),
        (
            (file || data) && cluster.insecure_skip_tls_verify == Some(true),
            "insecure-skip-tls-verify is set beside a certificate-authority; keep one",
        ),
    ])
}

pub(super) fn check_user(user: &AuthInfo) -> Result<(), &'static str> {
    let has_certificate =
        user.client_certificate.is_some() || user.client_certificate_data.is_some();
    let impersonates_in_part = user.impersonate_uid.is_some()
        || user.impersonate_groups.as_ref().is_some_and(|groups| !groups.is_empty())
        || user.impersonate_user_extra.as_ref().is_some_and(|extra| !extra.is_empty());
    let exec = user.exec.as_ref();
    let mut variables = exec.into_iter().flat_map(|exec| exec.env.iter().flatten());
    first_of([
        (
            user.token.is_some() && (user.username.is_some() || user.password.is_some()),
            "token is set beside username or password; keep one",
        ),
        (
            user.client_certificate.is_some() && user.client_certificate_data.is_some(),
            "client-certificate and client-certificate-data are both set; keep one",
        ),
        (
            has_certificate && user.client_key.is_some() && user.client_key_data.is_some(),
            "client-key and client-key-data are both set; keep one",
        ),
        (
            exec.is_some() && user.auth_provider.is_some(),
            "exec and auth-provider are both set; keep one",
        ),
        (
            variables.any(|variable| variable.get("name").is_none_or(String::is_empty)),
            "an entry of exec.env has no name",
        ),
        (
            exec.and_then(|exec| exec.api_version.as_deref())
                .is_some_and(|version| !VERSIONS.contains(&version)),
            "exec.apiVersion must be client.authentication.k8s.io/v1 or \
             client.authentication.k8s.io/v1beta1",
        ),
        (
            impersonates_in_part && user.impersonate.is_none(),
            "as-uid, as-groups and as-user-extra need `as`",
        ),
    ])
}
