//! Reads and merges kubeconfig files by kubectl's rules: the first file to set a name wins.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use kube::config::{AuthInfo, Cluster, Context};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{AuthError, Environment, Located, text, validation};
use crate::{json::patch, syntax::nearest::nearest};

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
    let name = name
        .ok_or_else(|| refuse("there is no current-context; set one, or pass --context".into()))?;

    let (context, _): (Context, _) = find(&files, "context", name)?.map_err(refuse)?;
    let (mut cluster, file): (Cluster, _) =
        find(&files, "cluster", &context.cluster)?.map_err(refuse)?;
    let invalid = |file: &Path, kind: &str, name: &str, why: &str| {
        AuthError(format!("{}: in the {kind} {name:?}, {why}", file.display()))
    };
    validation::check_cluster(&cluster)
        .map_err(|why| invalid(file, "cluster", &context.cluster, why))?;
    anchor(file, [&mut cluster.certificate_authority]);
    let Some(server) = &mut cluster.server else {
        return Err(refuse(format!("the cluster {:?} has no server", context.cluster)));
    };
    let user = match &context.user {
        Some(user) => find::<AuthInfo>(&files, "user", user)?,
        None => Err("the context names no user".into()),
    };
    let user_entry = user
        .as_ref()
        .ok()
        .zip(context.user.clone())
        .map(|((_, file), name)| (file.to_path_buf(), name));
    if let (Ok((user, _)), Some((file, name))) = (&user, &user_entry) {
        validation::check_user(user).map_err(|why| invalid(file, "user", name, why))?;
    }
    if !server.contains("://") {
        let has_ca =
            cluster.certificate_authority.is_some() || cluster.certificate_authority_data.is_some();
        let has_certificate = user.as_ref().is_ok_and(|(user, _)| {
            user.client_certificate.is_some() || user.client_certificate_data.is_some()
        });
        let uses_tls = has_ca || has_certificate || cluster.insecure_skip_tls_verify == Some(true);
        server.insert_str(0, if uses_tls { "https://" } else { "http://" });
    }
    let user = user.map_err(AuthError).map(|(mut user, file)| {
        anchor(file, [&mut user.token_file, &mut user.client_certificate, &mut user.client_key]);
        if let Some(exec) = &mut user.exec
            && exec
                .command
                .as_ref()
                .is_some_and(|command| command.contains(std::path::is_separator))
        {
            anchor(file, [&mut exec.command]);
        }
        user
    });
    let origin = format!("context {name:?} in {place}");
    Ok(Some(Located {
        origin,
        context: Some(name.into()),
        cluster,
        namespace: context.namespace,
        user,
        user_entry,
    }))
}

/// Merges `tokens` into the user's `auth-provider`. Like kubectl, it takes the file's lock and
/// loses its comments.
pub(crate) fn store_in_auth_provider(located: &Located, tokens: &Value) -> Result<(), AuthError> {
    let (path, name) =
        located.user_entry.as_ref().ok_or_else(|| AuthError("there is no kubeconfig".into()))?;
    let refuse = |why: &dyn std::fmt::Display| AuthError(format!("{}: {why}", path.display()));
    let lock = path.with_added_extension("lock");
    fs::File::create_new(&lock)
        .map_err(|error| refuse(&format!("cannot make its lock file: {error}")))?;
    let store = || {
        let mut content = File::read(path.clone())?.content;
        for user in content["users"]
            .as_array_mut()
            .into_iter()
            .flatten()
            .filter(|user| user["name"] == *name)
        {
            patch::merge(user, &serde_json::json!({"user": {"auth-provider": {"config": tokens}}}));
        }
        let yaml = serde_saphyr::to_string(&content)
            .map_err(|_| refuse(&"it cannot be written as YAML"))?;
        replace(path, &yaml).map_err(|error| refuse(&error))
    };
    let stored = store();
    fs::remove_file(&lock).map_err(|error| refuse(&error)).and(stored)
}

/// In one step, so that a crash cannot leave half a file. A link stays a link.
fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let path = fs::canonicalize(path)?;
    let old = fs::metadata(&path)?;
    if old.permissions().readonly() {
        return Err(std::io::ErrorKind::PermissionDenied.into());
    }
    // It is private from the start, and removed if anything fails.
    let mut next = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    next.write_all(text.as_bytes())?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        fchown(&next, Some(old.uid()), Some(old.gid()))?;
    }
    next.as_file().set_permissions(old.permissions())?;
    next.as_file().sync_all()?;
    next.persist(&path)?;
    Ok(())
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
    environment
        .home
        .iter()
        .map(|home| ("the home directory", home.join(".kube").join("config")))
        .collect()
}

/// Resolves relative paths against the kubeconfig's folder.
fn anchor<'a>(kubeconfig: &Path, paths: impl IntoIterator<Item = &'a mut Option<String>>) {
    let folder = kubeconfig.parent().unwrap_or(Path::new(""));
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
    if entries_of(file).filter(|entry| entry["name"] == name).count() > 1 {
        return Err(AuthError(format!(
            "{}: `{section}` has {name:?} twice; keep one",
            file.path.display()
        )));
    }
    let mut members = entry[kind].as_object().cloned().unwrap_or_default();
    members.retain(|key, value| value != "" || key == "cluster");
    let decoded = serde_path_to_error::deserialize(Value::Object(members)).map_err(|error| {
        let problem =
            Some(error.inner().to_string()).filter(|text| text.starts_with("missing field"));
        let problem = problem.unwrap_or_else(|| format!("`{}` has the wrong type", error.path()));
        AuthError(format!("{}: in the {kind} {name:?}, {problem}", file.path.display()))
    })?;
    Ok(Ok((decoded, &file.path)))
}

impl File {
    fn read(path: PathBuf) -> Result<Self, AuthError> {
        let refuse = |why: &str| AuthError(format!("{}: {why}", path.display()));
        let options =
            serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
        // The parser's own message quotes the line, which may hold a token.
        let documents: Vec<Value> =
            serde_saphyr::from_multiple_with_options(&text(&path)?, options).map_err(|error| {
                let line = error
                    .location()
                    .map(|at| format!(" at line {}, column {}", at.line(), at.column()));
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
            let why =
                "it is not a kubeconfig: it must be one YAML or JSON map, with nothing before it";
            return Err(refuse(why));
        }
        Ok(Self { path: std::path::absolute(&path).unwrap_or(path), content })
    }
}
