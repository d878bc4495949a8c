//! The protocol of exec plugins: the variables that a plugin gets, and the reading of its output.
//!
//! When a plugin fails, its stderr has the advice that the user needs, such as "run aws sso login".
//! But stderr may have tokens too, so it is scrubbed before it goes into an error. Stdout is never
//! shown. `client/plugin.rs` runs the process.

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

/// The supported versions of `ExecCredential`. The first is the default.
pub(super) const VERSIONS: [&str; 2] =
    ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

/// A word of stdout that has at least this length is taken for a secret.
const SHORTEST_SECRET_WORD: usize = 8;
/// At most this many words of stdout are searched for in stderr.
const MOST_SECRET_WORDS: usize = 1000;
/// The most bytes of stderr that an error shows.
const STDERR_LIMIT: usize = 500;
/// A word with fewer characters is never hidden for looking like a token.
const SHORTEST_RANDOM_WORD: usize = 24;

/// The variables of the plugin's `env`, and `KUBERNETES_EXEC_INFO`.
pub(crate) fn variables(
    exec: &ExecConfig,
    located: &Located,
    is_interactive: bool,
) -> Result<Vec<(String, String)>, AuthError> {
    let mut info = json!({
        "apiVersion": exec.api_version.as_deref().unwrap_or(VERSIONS[0]),
        "kind": "ExecCredential",
        "spec": {"interactive": is_interactive},
    });
    if exec.provide_cluster_info {
        info["spec"]["cluster"] = cluster_info(located)?;
    }
    let mut variables: Vec<_> = configured_variables(exec).collect();
    variables.push(("KUBERNETES_EXEC_INFO".into(), info.to_string()));
    Ok(variables)
}

/// What a plugin with `provideClusterInfo` is told about the cluster.
fn cluster_info(located: &Located) -> Result<Value, AuthError> {
    let cluster = &located.cluster;
    let authority = located.certificate_authority()?.map(|pem| BASE64_STANDARD.encode(pem));
    let mut extensions = cluster.extensions.iter().flatten();
    let for_plugins =
        extensions.find(|extension| extension.name == "client.authentication.k8s.io/exec");
    let mut info = json!({
        "server": cluster.server,
        "tls-server-name": cluster.tls_server_name,
        "insecure-skip-tls-verify": cluster.insecure_skip_tls_verify,
        "certificate-authority-data": authority,
        "proxy-url": cluster.proxy_url,
        "config": for_plugins.map(|extension| &extension.extension),
    });
    patch::drop_nulls(&mut info);
    Ok(info)
}

/// The names and values in the plugin's `env`. A variable without a value is empty.
fn configured_variables(exec: &ExecConfig) -> impl Iterator<Item = (String, String)> {
    exec.env.iter().flatten().filter_map(|variable| {
        let name = variable.get("name")?.clone();
        let value = variable.get("value").cloned().unwrap_or_default();
        Some((name, value))
    })
}

/// Reads the `ExecCredential` that a plugin printed. `version` is the kubeconfig's `apiVersion`.
pub(crate) fn credentials(stdout: &[u8], version: Option<&str>) -> Result<ClientAuth, AuthError> {
    let Some(printed) = parse_output(stdout) else {
        return Err(AuthError("its output is not an ExecCredential in JSON".into()));
    };
    if let Some(version) = version
        && let Some(printed_version) = printed["apiVersion"].as_str()
        && printed_version != version
    {
        let why = "the apiVersion of its output is not the exec.apiVersion of the kubeconfig";
        return Err(AuthError(why.into()));
    }

    let mut credentials = match status_field(&printed, "token") {
        Some(token) => ClientAuth::bearer(token)?,
        None => ClientAuth::default(),
    };
    let certificate = status_field(&printed, "clientCertificateData");
    let key = status_field(&printed, "clientKeyData");
    credentials.identity = match (certificate, key) {
        (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
        (None, None) => None,
        _ => {
            let why = "its output has only one of clientCertificateData and clientKeyData";
            return Err(AuthError(why.into()));
        }
    };
    if credentials.is_empty() {
        return Err(AuthError("its output has no status.token and no client certificate".into()));
    }
    if let Some(expires) = status_field(&printed, "expirationTimestamp") {
        let expires: Timestamp = expires
            .parse()
            .map_err(|_| AuthError("its expirationTimestamp is not an RFC 3339 time".into()))?;
        credentials.expires = Some(SystemTime::from(expires));
    }
    Ok(credentials)
}

/// Parses a plugin's stdout; `None` if it is not a map. Like kubectl, this accepts YAML as well as
/// JSON.
fn parse_output(stdout: &[u8]) -> Option<Value> {
    let (text, ..) = encoding_rs::UTF_8.decode(stdout);
    let parsed: Value = match serde_json::from_str(&text) {
        Ok(parsed) => parsed,
        Err(_) => serde_saphyr::from_str(&text).ok()?,
    };
    if parsed.is_object() { Some(parsed) } else { None }
}

/// A string in the `status` of an `ExecCredential`. An empty string counts as absent.
fn status_field<'a>(credential: &'a Value, name: &str) -> Option<&'a str> {
    credential["status"][name].as_str().filter(|value| !value.is_empty())
}

/// A plugin's stderr on one line, without anything that could be a secret.
pub(crate) fn safe_stderr(
    stderr: &[u8],
    stdout: &[u8],
    exec: &ExecConfig,
    previous_token: Option<&str>,
) -> String {
    let scrubber = known_secrets(stdout, exec, previous_token);
    let text = hide_random_words(&scrubber.scrub(&String::from_utf8_lossy(stderr)));
    let words: Vec<_> = text.split_whitespace().collect();
    truncated(&words.join(" "), STDERR_LIMIT)
}

/// A scrubber that hides the long words of stdout, the values of variables and arguments with names
/// such as `--client-secret`, and the token that the plugin returned last time.
fn known_secrets(stdout: &[u8], exec: &ExecConfig, previous_token: Option<&str>) -> Scrubber {
    let mut scrubber = Scrubber::default();
    let stdout = String::from_utf8_lossy(stdout);
    let words = stdout.split(|c| !can_be_in_token(c));
    for word in words.filter(|word| word.len() >= SHORTEST_SECRET_WORD).take(MOST_SECRET_WORDS) {
        scrubber.add(word);
    }
    for (name, value) in configured_variables(exec) {
        if names_a_secret(&name) {
            scrubber.add(&value);
        }
    }
    // Splitting at `=` makes `--flag=value` look like `--flag value`.
    let arguments: Vec<_> =
        exec.args.iter().flatten().flat_map(|argument| argument.splitn(2, '=')).collect();
    for pair in arguments.windows(2) {
        if let [flag, value] = pair
            && flag.starts_with('-')
            && names_a_secret(flag)
        {
            scrubber.add(value);
        }
    }
    if let Some(token) = previous_token {
        scrubber.add(token);
    }
    scrubber
}

/// Hides each word that looks like a token. A word is judged by its parts between `/` and `.`, so
/// that a long path or host name stays readable.
fn hide_random_words(text: &str) -> String {
    let mut safe = String::new();
    // Each piece is a word with the one character that ends the word.
    for piece in text.split_inclusive(|c| !can_be_in_token(c)) {
        if piece.split(['/', '.']).any(looks_random) {
            safe.push_str(HIDDEN);
            safe.push_str(piece.trim_start_matches(can_be_in_token));
        } else {
            safe.push_str(piece);
        }
    }
    safe
}

fn can_be_in_token(c: char) -> bool {
    c.is_ascii_alphanumeric() || "-_.+/=~".contains(c)
}

/// Whether `part` could be a token: it is long, and has a digit or a capital letter.
fn looks_random(part: &str) -> bool {
    part.len() >= SHORTEST_RANDOM_WORD
        && part.contains(|c: char| c.is_ascii_digit() || c.is_ascii_uppercase())
}

fn names_a_secret(name: &str) -> bool {
    let name = name.to_lowercase();
    ["secret", "token", "password", "key"].iter().any(|word| name.contains(word))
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
        let stderr = b"run aws sso login\nopensesame fromstdout earlier1 \
                       eyJhbGciOiJSUzI1NiIsImtpZCI6.x, see /home/me/.aws/config";
        assert_eq!(
            safe_stderr(stderr, br#"{"token":"fromstdout"#, &exec, Some("earlier1")),
            "run aws sso login [hidden] [hidden] [hidden] [hidden], see /home/me/.aws/config"
        );
    }
}
