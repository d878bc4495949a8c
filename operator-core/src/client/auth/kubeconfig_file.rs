//! Reads one kubeconfig file, and writes new OIDC tokens back to it.
//!
//! The content stays untyped, so that writing it back loses no field that this SDK does not know.

use std::{
    fs,
    io::Write,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{AuthError, Located, UserEntry, files::error_in, text};
use crate::json::patch;

/// The top-level lists of named entries.
const SECTIONS: [&str; 3] = ["clusters", "contexts", "users"];

/// One kubeconfig file, parsed.
pub(super) struct File {
    /// The absolute path.
    pub(super) path: PathBuf,
    /// A map whose [`SECTIONS`] are lists, or null for an empty file.
    content: Value,
}

impl File {
    pub(super) fn read(path: PathBuf) -> Result<Self, AuthError> {
        let mut content = parse_yaml(&text(&path)?).map_err(|why| error_in(&path, why))?;
        patch::drop_nulls(&mut content);
        for section in SECTIONS {
            if !content[section].is_null() && !content[section].is_array() {
                return Err(error_in(&path, format!("`{section}` must be a list")));
            }
        }
        if !content.is_object() && !content.is_null() {
            let why =
                "it is not a kubeconfig: it must be one YAML or JSON map, with nothing before it";
            return Err(error_in(&path, why));
        }
        Ok(Self { path: std::path::absolute(&path).unwrap_or(path), content })
    }

    /// Whether the file has no entry and no `current-context`.
    pub(super) fn is_empty(&self) -> bool {
        SECTIONS.iter().all(|section| patch::is_zero(&self.content[section]))
            && patch::is_zero(&self.content["current-context"])
    }

    pub(super) fn current_context(&self) -> Option<&str> {
        self.content["current-context"].as_str()
    }

    /// The entries of one kind, which is `context`, `cluster` or `user`.
    pub(super) fn entries(&self, kind: &str) -> &[Value] {
        match &self.content[format!("{kind}s")] {
            Value::Array(entries) => entries,
            _ => &[],
        }
    }
}

/// The first YAML document, or null if there is none. The parser's own message quotes the line,
/// which may have a token, so the error gives only the position.
fn parse_yaml(yaml: &str) -> Result<Value, String> {
    let options =
        serde_saphyr::options! { duplicate_keys: serde_saphyr::DuplicateKeyPolicy::LastWins };
    let documents: Vec<Value> =
        serde_saphyr::from_multiple_with_options(yaml, options).map_err(|error| {
            let position = match error.location() {
                Some(at) => format!(" at line {}, column {}", at.line(), at.column()),
                None => String::new(),
            };
            let advice = "look there and just below for a tab, a wrong indent or an open quote";
            format!("not valid YAML{position}; {advice}")
        })?;
    Ok(documents.into_iter().next().unwrap_or(Value::Null))
}

/// Merges `tokens` into the user's `auth-provider`. Like kubectl, this takes the file's lock and
/// loses the file's comments.
pub(crate) fn store_in_auth_provider(located: &Located, tokens: &Value) -> Result<(), AuthError> {
    let Some(entry) = &located.user_entry else {
        return Err(AuthError("there is no kubeconfig".into()));
    };
    let path = &entry.file;
    let lock = path.with_added_extension("lock");
    fs::File::create_new(&lock)
        .map_err(|error| error_in(path, format!("cannot make its lock file: {error}")))?;
    let stored = store_while_locked(entry, tokens);
    fs::remove_file(&lock).map_err(|error| error_in(path, error))?;
    stored
}

/// Rewrites the kubeconfig with `tokens` in the user's entry. The caller has made the lock file.
fn store_while_locked(entry: &UserEntry, tokens: &Value) -> Result<(), AuthError> {
    let path = &entry.file;
    // kubectl may have changed the file since the login began, so read the file again.
    let mut content = File::read(path.clone())?.content;
    for user in content["users"].as_array_mut().into_iter().flatten() {
        if user["name"] == entry.name {
            patch::merge(user, &json!({"user": {"auth-provider": {"config": tokens}}}));
        }
    }
    let yaml = serde_saphyr::to_string(&content)
        .map_err(|_| error_in(path, "it cannot be written as YAML"))?;
    replace(path, &yaml).map_err(|error| error_in(path, error))
}

/// Replaces a file's content in one step, so that a crash cannot leave half a file. The owner and
/// the permissions stay, and a symbolic link stays a link.
fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let path = fs::canonicalize(path)?;
    let old = fs::metadata(&path)?;
    // A rename would replace even a read-only file, so check the permissions here.
    if old.permissions().readonly() {
        return Err(std::io::ErrorKind::PermissionDenied.into());
    }
    // The temporary file is private from the start, and is removed if anything fails.
    let mut replacement = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    replacement.write_all(text.as_bytes())?;
    #[cfg(unix)]
    {
        use std::os::unix::fs::{MetadataExt, fchown};
        fchown(&replacement, Some(old.uid()), Some(old.gid()))?;
    }
    replacement.as_file().set_permissions(old.permissions())?;
    replacement.as_file().sync_all()?;
    replacement.persist(&path)?;
    Ok(())
}
