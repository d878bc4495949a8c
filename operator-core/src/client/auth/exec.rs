//! The environment that an exec plugin gets, and the parsing of its output.

use std::time::SystemTime;

use base64::{Engine, prelude::BASE64_STANDARD};
use k8s_openapi::jiff::Timestamp;
use kube::config::ExecConfig;
use serde_json::{Value, json};

use super::{AuthError, ClientAuth, Located};
use crate::{
    json::patch,
    redact::{HIDDEN, Scrubber, truncated},
};

pub(super) const VERSIONS: [&str; 2] =
    ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

/// The plugin's own variables, and `KUBERNETES_EXEC_INFO`.
pub(crate) fn variables(
    exec: &ExecConfig,
    located: &Located,
    is_interactive: bool,
) -> Result<Vec<(String, String)>, AuthError> {
    let version = exec.api_version.as_deref().unwrap_or(VERSIONS[0]);
    let mut info = json!({"apiVersion": version, "kind": "ExecCredential", "spec": {"interactive": is_interactive}});
    if exec.provide_cluster_info {
        let cluster = &located.cluster;
        let mut extensions = cluster.extensions.iter().flatten();
        let extension =
            extensions.find(|extension| extension.name == "client.authentication.k8s.io/exec");
        info["spec"]["cluster"] = json!({
            "server": cluster.server,
            "tls-server-name": cluster.tls_server_name,
            "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
            "certificate-authority-data": located.certificate_authority()?.map(|pem| BASE64_STANDARD.encode(pem)),
            "proxy-url": cluster.proxy_url,
            "config": extension.map(|extension| &extension.extension),
        });
        patch::drop_nulls(&mut info);
    }
    Ok(own_variables(exec).chain([("KUBERNETES_EXEC_INFO".into(), info.to_string())]).collect())
}

fn own_variables(exec: &ExecConfig) -> impl Iterator<Item = (String, String)> {
    let pairs = exec.env.iter().flatten();
    pairs.filter_map(|pair| {
        Some((pair.get("name")?.clone(), pair.get("value").cloned().unwrap_or_default()))
    })
}

/// Reads the `ExecCredential` that a plugin printed.
pub(crate) fn credentials(stdout: &[u8], version: Option<&str>) -> Result<ClientAuth, AuthError> {
    let refuse = |why: &str| AuthError(why.into());
    let (text, ..) = encoding_rs::UTF_8.decode(stdout);
    let parsed =
        serde_json::from_str::<Value>(&text).ok().or_else(|| serde_saphyr::from_str(&text).ok());
    let printed = parsed
        .filter(Value::is_object)
        .ok_or_else(|| refuse("its output is not an ExecCredential in JSON"))?;
    if printed["apiVersion"].as_str().zip(version).is_some_and(|(printed, asked)| printed != asked)
    {
        return Err(refuse(
            "the apiVersion of its output is not the exec.apiVersion of the kubeconfig",
        ));
    }
    let field = |name: &str| printed["status"][name].as_str().filter(|value| !value.is_empty());
    let mut credentials = field("token").map(ClientAuth::bearer).transpose()?.unwrap_or_default();
    credentials.identity = match (field("clientCertificateData"), field("clientKeyData")) {
        (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
        (None, None) => None,
        _ => {
            return Err(refuse(
                "its output has only one of clientCertificateData and clientKeyData",
            ));
        }
    };
    if credentials.is_empty() {
        return Err(refuse("its output has no status.token and no client certificate"));
    }
    let expires = field("expirationTimestamp").map(str::parse::<Timestamp>).transpose();
    credentials.expires = expires
        .map_err(|_| refuse("its expirationTimestamp is not an RFC 3339 time"))?
        .map(SystemTime::from);
    Ok(credentials)
}

/// A plugin's stderr on one line, without anything that could be a secret: words from its stdout,
/// secret arguments and variables, the token that it returned `earlier`, and what looks like a
/// token.
pub(crate) fn safe_stderr(
    stderr: &[u8],
    stdout: &[u8],
    exec: &ExecConfig,
    earlier: Option<&str>,
) -> String {
    let is_token_part = |c: char| c.is_ascii_alphanumeric() || "-_.+/=~".contains(c);
    let names_a_secret = |name: &str| {
        ["secret", "token", "password", "key"].iter().any(|word| name.to_lowercase().contains(word))
    };
    let mut scrubber = Scrubber::default();
    let stdout = String::from_utf8_lossy(stdout);
    for word in stdout.split(|c| !is_token_part(c)).filter(|word| word.len() >= 8).take(1000) {
        scrubber.add(word);
    }
    own_variables(exec)
        .filter(|(name, _)| names_a_secret(name))
        .for_each(|(_, value)| scrubber.add(&value));
    let arguments: Vec<_> =
        exec.args.iter().flatten().flat_map(|argument| argument.splitn(2, '=')).collect();
    for pair in
        arguments.windows(2).filter(|pair| pair[0].starts_with('-') && names_a_secret(pair[0]))
    {
        scrubber.add(pair[1]);
    }
    if let Some(earlier) = earlier {
        scrubber.add(earlier);
    }

    let text = scrubber.scrub(&String::from_utf8_lossy(stderr));
    let looks_random = |part: &str| {
        part.len() >= 24 && part.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
    };
    let words = text.split_inclusive(|c| !is_token_part(c)).map(|word| {
        let is_secret = word.split(['/', '.']).any(looks_random);
        if is_secret {
            format!("{HIDDEN}{}", word.trim_start_matches(is_token_part))
        } else {
            word.into()
        }
    });
    truncated(&words.collect::<String>().split_whitespace().collect::<Vec<_>>().join(" "), 500)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_answer_without_credentials_is_an_error_not_anonymity() {
        for printed in [
            "",
            "{}",
            r#"{"status":{}}"#,
            r#"{"status":{"token":""}}"#,
            "MARKER",
            r#"{"status":{"token":"MARKER\nx"}}"#,
        ] {
            assert!(
                !credentials(printed.as_bytes(), None).unwrap_err().0.contains("MARKER"),
                "{printed}"
            );
        }
    }

    #[test]
    fn stderr_keeps_its_advice_and_loses_its_secrets() {
        let exec = ExecConfig {
            args: Some(vec!["--client-secret=opensesame".into()]),
            ..ExecConfig::default()
        };
        let stderr = b"run aws sso login\nopensesame fromstdout earlier1 eyJhbGciOiJSUzI1NiIsImtpZCI6.x, see /home/me/.aws/config";
        assert_eq!(
            safe_stderr(stderr, br#"{"token":"fromstdout"#, &exec, Some("earlier1")),
            "run aws sso login [hidden] [hidden] [hidden] [hidden], see /home/me/.aws/config"
        );
    }
}
