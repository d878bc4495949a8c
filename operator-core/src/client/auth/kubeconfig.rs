//! Finds the context, the cluster and the user in the kubeconfig files, by kubectl's rules.
//!
//! `KUBECONFIG` may list several files. The first file to define a name wins, and relative paths
//! are relative to that file. Only the entries in use are decoded, so a mistake in the entry of
//! another cluster does no harm.

use std::path::{Path, PathBuf};

use kube::config::{AuthInfo, Cluster, Context};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{AuthError, Environment, Located, UserEntry, kubeconfig_file::File, validation};
use crate::syntax::nearest::nearest;

/// A path at which a kubeconfig may be.
struct Candidate {
    /// The flag or variable that gave the path, for messages.
    source: &'static str,
    path: PathBuf,
}

/// The files that have any configuration, in the order of precedence.
struct Kubeconfig {
    files: Vec<File>,
}

/// A decoded context, cluster or user.
struct Entry<'a, T> {
    value: T,
    /// The file that defines the entry.
    file: &'a Path,
}

/// Finds the cluster and the user of the context in use. The result is `None` if no file has any
/// configuration; `places_tried` then lists each place that was tried.
pub(super) fn locate(
    environment: &Environment,
    places_tried: &mut Vec<String>,
) -> Result<Option<Located>, AuthError> {
    let mut files = Vec::new();
    for Candidate { source, path } in candidates(environment, places_tried) {
        if !path.exists() {
            places_tried.push(format!("{source}: {} does not exist", path.display()));
            continue;
        }
        let file = File::read(path)?;
        if file.is_empty() {
            places_tried.push(format!("{source}: {} names no cluster", file.path.display()));
        } else {
            files.push(file);
        }
    }
    if files.is_empty() {
        return Ok(None);
    }
    Kubeconfig { files }.locate(environment.context.as_deref()).map(Some)
}

/// The paths to try. They come from the first of these that is set: `--kubeconfig`, `KUBECONFIG`,
/// and the home directory with its `.kube/config`.
fn candidates(environment: &Environment, places_tried: &mut Vec<String>) -> Vec<Candidate> {
    if let Some(path) = &environment.kubeconfig {
        return vec![Candidate { source: "--kubeconfig", path: path.clone() }];
    }
    if let Some(list) = &environment.kubeconfig_list {
        let paths = std::env::split_paths(list).filter(|path| !path.as_os_str().is_empty());
        return paths.map(|path| Candidate { source: "KUBECONFIG", path }).collect();
    }
    places_tried.push("KUBECONFIG: not set".into());
    let Some(home) = &environment.home else { return Vec::new() };
    vec![Candidate { source: "the home directory", path: home.join(".kube").join("config") }]
}

impl Kubeconfig {
    /// Resolves the context of this name, or without a name the `current-context`.
    fn locate(&self, context_name: Option<&str>) -> Result<Located, AuthError> {
        let Some(context_name) = context_name.or_else(|| self.current_context()) else {
            return Err(self.error("there is no current-context; set one, or pass --context"));
        };
        let context: Context = self.require("context", context_name)?.value;
        let mut cluster = self.cluster(&context.cluster)?;

        // A missing user is no error yet: the program's `on::login` handler may supply the
        // credentials, or the server may be `kubectl proxy`, which needs none.
        let mut user_entry = None;
        let user = match context.user {
            None => Err(AuthError("the context names no user".into())),
            Some(name) => match self.user(&name)? {
                None => Err(AuthError(self.describe_missing("user", &name))),
                Some(Entry { value, file }) => {
                    user_entry = Some(UserEntry { file: file.to_path_buf(), name });
                    Ok(value)
                }
            },
        };
        add_missing_scheme(&mut cluster, user.as_ref().ok());
        Ok(Located {
            origin: format!("context {context_name:?} in {}", self.paths()),
            context: Some(context_name.into()),
            cluster,
            namespace: context.namespace,
            user,
            user_entry,
        })
    }

    fn current_context(&self) -> Option<&str> {
        let mut names = self.files.iter().filter_map(File::current_context);
        names.find(|name| !name.is_empty())
    }

    /// The cluster of this name, checked and with an absolute path to its CA file.
    fn cluster(&self, name: &str) -> Result<Cluster, AuthError> {
        let Entry { value: mut cluster, file } = self.require::<Cluster>("cluster", name)?;
        validation::check_cluster(&cluster).map_err(|why| invalid(file, "cluster", name, why))?;
        if cluster.server.is_none() {
            return Err(self.error(&format!("the cluster {name:?} has no server")));
        }
        make_absolute(&mut cluster.certificate_authority, file);
        Ok(cluster)
    }

    /// The user of this name, checked and with absolute paths.
    fn user(&self, name: &str) -> Result<Option<Entry<'_, AuthInfo>>, AuthError> {
        let Some(Entry { value: mut user, file }) = self.find::<AuthInfo>("user", name)? else {
            return Ok(None);
        };
        validation::check_user(&user).map_err(|why| invalid(file, "user", name, why))?;
        make_absolute(&mut user.token_file, file);
        make_absolute(&mut user.client_certificate, file);
        make_absolute(&mut user.client_key, file);
        // A command that is a bare name is looked up in PATH.
        if let Some(exec) = &mut user.exec
            && let Some(command) = &exec.command
            && command.contains(std::path::is_separator)
        {
            make_absolute(&mut exec.command, file);
        }
        Ok(Some(Entry { value: user, file }))
    }

    /// Like `find`, but a missing entry is an error.
    fn require<T: DeserializeOwned>(
        &self,
        kind: &str,
        name: &str,
    ) -> Result<Entry<'_, T>, AuthError> {
        self.find(kind, name)?.ok_or_else(|| self.error(&self.describe_missing(kind, name)))
    }

    /// Decodes the entry of this name. `kind` is `context`, `cluster` or `user`.
    fn find<T: DeserializeOwned>(
        &self,
        kind: &str,
        name: &str,
    ) -> Result<Option<Entry<'_, T>>, AuthError> {
        for file in &self.files {
            let mut named = file.entries(kind).iter().filter(|entry| entry["name"] == name);
            let Some(entry) = named.next() else { continue };
            if named.next().is_some() {
                let path = file.path.display();
                return Err(AuthError(format!("{path}: `{kind}s` has {name:?} twice; keep one")));
            }
            let value =
                decode(&entry[kind]).map_err(|why| invalid(&file.path, kind, name, &why))?;
            return Ok(Some(Entry { value, file: &file.path }));
        }
        Ok(None)
    }

    fn describe_missing(&self, kind: &str, name: &str) -> String {
        let entries = self.files.iter().flat_map(|file| file.entries(kind));
        match nearest(name, entries.filter_map(|entry| entry["name"].as_str())) {
            Some(near) => format!("there is no {kind} named {name:?}; the nearest is {near:?}"),
            None => format!("there is no {kind} named {name:?}"),
        }
    }

    /// The paths of all files, for messages.
    fn paths(&self) -> String {
        let paths: Vec<_> = self.files.iter().map(|file| file.path.to_string_lossy()).collect();
        paths.join(", ")
    }

    fn error(&self, why: &str) -> AuthError {
        AuthError(format!("{}: {why}", self.paths()))
    }
}

/// Decodes the settings of one entry. The error names the field, and never quotes its value.
fn decode<T: DeserializeOwned>(settings: &Value) -> Result<T, String> {
    // An entry with only a name counts as empty, so that the error names the field that is missing,
    // such as the cluster's `server`.
    let mut settings = settings.as_object().cloned().unwrap_or_default();
    // To kubectl an empty string means unset. An empty `cluster` stays, since a context cannot be
    // decoded without that field.
    settings.retain(|key, value| value != "" || key == "cluster");
    serde_path_to_error::deserialize(Value::Object(settings)).map_err(|error| {
        let message = error.inner().to_string();
        if message.starts_with("missing field") {
            message
        } else {
            format!("`{}` has the wrong type", error.path())
        }
    })
}

fn invalid(file: &Path, kind: &str, name: &str, why: &str) -> AuthError {
    AuthError(format!("{}: in the {kind} {name:?}, {why}", file.display()))
}

/// Puts a scheme before a `server` that has none. As in kubectl, the scheme is HTTPS if some TLS
/// setting is present, and otherwise HTTP.
fn add_missing_scheme(cluster: &mut Cluster, user: Option<&AuthInfo>) {
    let uses_tls = cluster.certificate_authority.is_some()
        || cluster.certificate_authority_data.is_some()
        || cluster.insecure_skip_tls_verify == Some(true)
        || user.is_some_and(validation::has_client_certificate);
    if let Some(server) = &mut cluster.server
        && !server.contains("://")
    {
        server.insert_str(0, if uses_tls { "https://" } else { "http://" });
    }
}

/// Resolves a relative path against the kubeconfig's folder.
fn make_absolute(path: &mut Option<String>, kubeconfig: &Path) {
    let Some(path) = path else { return };
    let folder = kubeconfig.parent().unwrap_or(Path::new(""));
    *path = folder.join(&*path).to_string_lossy().into_owned();
}
