//! Refuses the kubeconfig entries that kubectl refuses, because it is not clear what they mean.
//!
//! If a user has both `token` and `password`, for example, picking either could make the operator
//! act as the wrong user. Each error says what to change.

use kube::config::{AuthInfo, Cluster, ExecConfig};

use super::exec::VERSIONS;

pub(super) fn check_cluster(cluster: &Cluster) -> Result<(), &'static str> {
    let has_file = cluster.certificate_authority.is_some();
    let has_data = cluster.certificate_authority_data.is_some();
    if has_file && has_data {
        return Err("certificate-authority and certificate-authority-data are both set; keep one");
    }
    if (has_file || has_data) && cluster.insecure_skip_tls_verify == Some(true) {
        return Err("insecure-skip-tls-verify is set beside a certificate-authority; keep one");
    }
    Ok(())
}

pub(super) fn check_user(user: &AuthInfo) -> Result<(), &'static str> {
    if user.token.is_some() && (user.username.is_some() || user.password.is_some()) {
        return Err("token is set beside username or password; keep one");
    }
    if user.client_certificate.is_some() && user.client_certificate_data.is_some() {
        return Err("client-certificate and client-certificate-data are both set; keep one");
    }
    if has_client_certificate(user) && user.client_key.is_some() && user.client_key_data.is_some() {
        return Err("client-key and client-key-data are both set; keep one");
    }
    if let Some(exec) = &user.exec {
        if user.auth_provider.is_some() {
            return Err("exec and auth-provider are both set; keep one");
        }
        check_exec(exec)?;
    }
    let has_impersonation_details = user.impersonate_uid.is_some()
        || user.impersonate_groups.as_ref().is_some_and(|groups| !groups.is_empty())
        || user.impersonate_user_extra.as_ref().is_some_and(|extra| !extra.is_empty());
    if has_impersonation_details && user.impersonate.is_none() {
        return Err("as-uid, as-groups and as-user-extra need `as`");
    }
    Ok(())
}

fn check_exec(exec: &ExecConfig) -> Result<(), &'static str> {
    for variable in exec.env.iter().flatten() {
        if variable.get("name").is_none_or(String::is_empty) {
            return Err("an entry of exec.env has no name");
        }
    }
    if let Some(version) = exec.api_version.as_deref()
        && !VERSIONS.contains(&version)
    {
        return Err("exec.apiVersion must be client.authentication.k8s.io/v1 or \
                    client.authentication.k8s.io/v1beta1");
    }
    Ok(())
}

pub(super) fn has_client_certificate(user: &AuthInfo) -> bool {
    user.client_certificate.is_some() || user.client_certificate_data.is_some()
}
