//! The kinds of write, and how each is put into an HTTP request.

use http::Method;
use serde_json::{Value, json};

use crate::json::{self, json_patch, patch};

pub(super) const JSON_PATCH_TYPE: &str = "application/json-patch+json";

/// The suffix of the field manager under which the command `migrate` writes. The operator's
/// webhooks recognise those writes by it, and let them pass.
pub const MIGRATOR: &str = "-migrate";

/// A kind of write: what it does, under which field manager, and whether the server stores it.
#[derive(Clone, Copy)]
pub struct Verb<'a> {
    action: Action,
    /// The field manager is the operator's name followed by this suffix.
    manager_suffix: &'a str,
    /// The server refuses the write if it would prune a field.
    is_strict: bool,
    is_dry_run: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Create,
    MergePatch,
    JsonPatch,
    Apply,
    Delete,
}

impl<'a> Verb<'a> {
    /// Creates an object.
    pub const CREATE: Self = Self::new(Action::Create);
    /// Sends a JSON merge patch.
    pub const MERGE: Self = Self::new(Action::MergePatch);
    /// Sends a JSON patch.
    pub const JSON_PATCH: Self = Self::new(Action::JsonPatch);
    /// A server-side apply, which takes over fields that other managers own.
    pub const APPLY: Self = Self::new(Action::Apply);
    /// Deletes an object. The body is its `DeleteOptions`.
    pub const DELETE: Self = Self::new(Action::Delete);
    /// A merge patch that annotates or repairs a child, which is an object that a handler has made.
    /// It has a field manager of its own, so that the operator's next apply of the child does not
    /// remove the fields that the patch has set.
    pub const AMEND: Self = Self { manager_suffix: "-children", ..Self::MERGE };
    /// A merge patch of the command `migrate`. It leaves the object's content as it is, but makes
    /// the server store the object again in the CRD's storage version.
    pub const MIGRATE: Self = Self { manager_suffix: MIGRATOR, ..Self::MERGE };

    const fn new(action: Action) -> Self {
        Self { action, manager_suffix: "", is_strict: false, is_dry_run: false }
    }

    /// The same write as a server-side dry run, which stores nothing.
    pub const fn dry_run(self) -> Self {
        Self { is_dry_run: true, ..self }
    }

    /// The same write, with the operator's name followed by `suffix` as its field manager.
    pub const fn with_manager_suffix(self, suffix: &'a str) -> Self {
        Self { manager_suffix: suffix, ..self }
    }

    /// The same write, but the server refuses it instead of pruning a field that the schema lacks.
    pub const fn strict(self) -> Self {
        Self { is_strict: true, ..self }
    }

    /// The verb as RBAC rules and metrics name it.
    pub fn word(self) -> &'static str {
        match self.action {
            Action::Create => "create",
            Action::MergePatch | Action::JsonPatch | Action::Apply => "patch",
            Action::Delete => "delete",
        }
    }

    pub(super) fn method(self) -> Method {
        match self.action {
            Action::Create => Method::POST,
            Action::MergePatch | Action::JsonPatch | Action::Apply => Method::PATCH,
            Action::Delete => Method::DELETE,
        }
    }

    pub(super) fn content_type(self) -> &'static str {
        match self.action {
            Action::Create | Action::Delete => "application/json",
            Action::MergePatch => "application/merge-patch+json",
            Action::JsonPatch => JSON_PATCH_TYPE,
            Action::Apply => "application/apply-patch+yaml",
        }
    }

    /// `path` with the query. A delete has no field manager, and its options are in its body.
    pub(super) fn url(self, path: &str, operator: &str) -> String {
        if self.action == Action::Delete {
            return path.to_owned();
        }
        let force = if self.action == Action::Apply { "&force=true" } else { "" };
        let dry_run = if self.is_dry_run { "&dryRun=All" } else { "" };
        let strict = if self.is_strict { "&fieldValidation=Strict" } else { "" };
        // The suffix may be a function's name, which need not be ASCII.
        let suffix: String =
            form_urlencoded::byte_serialize(self.manager_suffix.as_bytes()).collect();
        [path, "?fieldManager=", operator, &suffix, force, strict, dry_run].concat()
    }

    /// The bytes of the request's body.
    pub(super) fn encode(self, body: &Value) -> Vec<u8> {
        match self.action {
            Action::Apply => json::to_yaml_safe(body),
            Action::JsonPatch => json_patch::encode(body),
            // The server ignores the query of a delete that has a body, so `dryRun` goes into the
            // body.
            Action::Delete if self.is_dry_run => {
                let mut options = body.clone();
                patch::merge(&mut options, &json!({"dryRun": ["All"]}));
                options.to_string().into()
            }
            Action::Create | Action::MergePatch | Action::Delete => {
                // Serializing a `Value` cannot fail.
                serde_json::to_vec(body).unwrap_or_default()
            }
        }
    }
}
