//! Reads and merges kubeconfig files by kubectl's rules: the first file to set a name wins.

use std::path::{Path, PathBuf};

use kube::config::{AuthInfo, Cluster, Context};
use operator_core::{nearest::nearest, patch};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{AuthError, Environment, Located, text};

struct File {
    path: PathBuf,
    content: Value,
}

/// `None` if no file has any configuration; `looked` then lists each place that was tried.
pub(super) fn locate(
    environment: &Environment,
    looked: &mut Vec<String>,
) -> Result<Option<Located>, AuthError> {
    let mut files = Vec::new();
    for (source, path) in candidates(environment, looked) {
        if !path.exists() {
            looked.push(format!("{source}: {} does not exist", path.display()));
            continue;
        }
        let file = File::read(path)?;
        let sections = ["clusters", "contexts", "users", "current-context"];
        if sections.iter().all(|key| patch::is_zero(&file.content[key])) {
            looked.push(format!("{source}: {} names no cluster", file.path.display()));
        } else {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Ok(None);
    }
    let place = files.iter().map(|file| file.path.to_string_lossy()).collect::<Vec<_>>().join(", ");
    let refuse = |why: String| AuthError(format!("{place}: {why}"));
    let mut current = files.iter().filter_map(|file| file.content["current-context"].as_str());
    let name = environment.context.as_deref().or_else(|| current.find(|name| !name.is_empty()));
    let name =
        name.ok_or_else(|| refuse("there is no current-context; set one, or pass --context".into()))?;

    let (context, _): (Context, _) = find(&files, "context", name)?.map_err(refuse)?;
    let (mut cluster, folder): (Cluster, _) = find(&files, "cluster", &context.cluster)?.map_err(refuse)?;
    anchor(folder, [&mut cluster.certificate_authority]);
    let Some(server) = &mut cluster.server else {
        return Err(refuse(format!("the cluster {:?} has no server", context.cluster)));
    };
    if !server.contains("://") {
        let has_ca = cluster.certificate_authority.is_some() || cluster.certificate_authority_data.is_some();
        let uses_tls = has_ca || cluster.insecure_skip_tls_verify == Some(true);
        server.insert_str(0, if uses_tls { "https://" } else { "http://" });
    }
    let user = match &context.user {
        Some(user) => find::<AuthInfo>(&files, "user", user)?,
        None => Err("the context names no user".into()),
    };
    let user = user.map_err(AuthError).map(|(mut user, folder)| {
        anchor(folder, [&mut user.token_file, &mut user.client_certificate, &mut user.client_key]);
        if let Some(exec) = &mut user.exec
            && exec.command.as_ref().is_some_and(|command| command.contains(std::path::is_separator))
        {
            anchor(folder, [&mut exec.command]);
        }
        user
    });
    let origin = format!("context {name:?} in {place}");
    Ok(Some(Located { origin, context: Some(name.into()), cluster, namespace: context.namespace, user }))
}

fn candidates(environment: &Environment, looked: &mut Vec<String>) -> Vec<(&'static str, PathBuf)> {
    if let Some(path) = &environment.kubeconfig {
        return vec![("--kubeconfig", path.clone())];
    }
    if let Some(list) = &environment.kubeconfig_list {
        let paths = std::env::split_paths(list).filter(|path| !path.as_os_str().is_empty());
        return paths.map(|path| ("KUBECONFIG", path)).collect();
    }
    looked.push("KUBECONFIG: not set".into());
    environment.home.iter().map(|home| ("the home directory", home.join(".kube").join("config"))).collect()
}

/// Resolves relative paths against the kubeconfig's folder.
fn anchor<'a>(folder: &Path, paths: impl IntoIterator<Item = &'a mut Option<String>>) {
    for path in paths.into_iter().flatten() {
        *path = folder.join(&*path).to_string_lossy().into_owned();
    }
}

/// Decodes only the entry that is used. The inner error says that there is none of that name.
fn find<'a, T: DeserializeOwned>(
    files: &'a [File],
    kind: &str,
    name: &str,
) -> Result<Result<(T, &'a Path), String>, AuthError> {
    let section = format!("{kind}s");
    let entries_of = |file: &'a File| file.content[&section].as_array().into_iter().flatten();
    let entries = || files.iter().flat_map(|file| entries_of(file).map(move |entry| (file, entry)));
    let Some((file, entry)) = entries().find(|(_, entry)| entry["name"] == name) else {
        let hint = nearest(name, entries().filter_map(|(_, entry)| entry["name"].as_str()))
            .map(|near| format!("; the nearest is {near:?}"));
        return Ok(Err(format!("there is no {kind} named {name:?}{}", hint.unwrap_or_default())));
    };
    let mut members = entry[kind].as_object().cloned().unwrap_or_default();
    members.retain(|key, value| value != "" || key == "cluster");
    let decoded = serde_path_to_error::deserialize(Value::Object(members)).map_err(|error| {
        let problem = Some(error.inner().to_string()).filter(|text| text.starts_with("missing field"));
        let problem = problem.unwrap_or_else(|| format!("`{}` has the wrong type", error.path()));
        AuthError(format!("{}: in the {kind} {name:?}, {problem}", file.path.display()))
    })?;
    Ok(Ok((decoded, file.path.parent().unwrap_or(Path::new("")))))
}

impl File {
    fn read(path: PathBuf) -> Result<Self, AuthError> {
        let refuse = |why: &str| AuthError(format!("{}: {why}", path.display()));
        let options = serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        // The parser's own message quotes the line, which may hold a token.
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(&text(&path)?, options)
            .map_err(|error| {
                let line =
                    error.location().map(|at| format!(" at line {}, column {}", at.line(), at.column()));
                let advice = "look there and just below for a tab, a wrong indent or an open quote";
                refuse(&format!("not valid YAML{}; {advice}", line.unwrap_or_default()))
            })?;
        let mut content = documents.into_iter().next().unwrap_or_default();
        patch::drop_nulls(&mut content);
        for key in ["clusters", "contexts", "users"] {
            if !content[key].is_null() && !content[key].is_array() {
                return Err(refuse(&format!("`{key}` must be a list")));
            }
        }
        if !content.is_object() && !content.is_null() {
            let why = "it is not a kubeconfig: it must be one YAML or JSON map, with nothing before it";
            return Err(refuse(why));
        }
        Ok(Self { path: std::path::absolute(&path).unwrap_or(path), content })
    }
}
