//! The [`Review`] extractor: who makes an admission request, and what the request does.

use std::collections::BTreeMap;

use anyhow::Context as _;
use operator_core::admission::Operation;

use super::{Context, Extract, Needs};
use crate::handler::{ObjectExtractor, ReviewData};

/// The request that `on::validate` or `on::mutate` is asked about.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// #[on::validate(labels = "protected", operations = ["DELETE"])]
/// async fn protect(_map: &ConfigMap, review: Review) -> Result<()> {
///     let is_admin = review.groups().iter().any(|group| group == "admins");
///     ensure!(is_admin, Permanent::new("ask an admin"));
///     review.warn("this was a protected ConfigMap");
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Review {
    data: ReviewData,
}

impl Review {
    /// For a unit test: a request in which `user` performs `operation`.
    pub fn new(operation: Operation, user: impl Into<String>) -> Self {
        Self { data: ReviewData { operation, user: user.into(), ..ReviewData::default() } }
    }

    /// For a unit test: the user is in these groups.
    #[must_use]
    pub fn with_groups(mut self, groups: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.data.groups = groups.into_iter().map(Into::into).collect();
        self
    }

    /// For a unit test: the request is, or is not, a dry run.
    #[must_use]
    pub fn with_dry_run(mut self, dry_run: bool) -> Self {
        self.data.dry_run = dry_run;
        self
    }

    /// What the request does.
    pub fn operation(&self) -> Operation {
        self.data.operation
    }

    /// The name of the user who makes the request.
    pub fn user(&self) -> &str {
        &self.data.user
    }

    /// The groups of the user who makes the request.
    pub fn groups(&self) -> &[String] {
        &self.data.groups
    }

    /// The user's UID, if the authenticator gave one.
    pub fn user_uid(&self) -> Option<&str> {
        self.data.user_uid.as_deref()
    }

    /// What else the authenticator says of the user.
    pub fn user_extra(&self) -> &BTreeMap<String, Vec<String>> {
        &self.data.user_extra
    }

    /// The name of the object, or of a subresource's parent. It is empty if the server has yet to
    /// generate the name from `generateName`.
    pub fn name(&self) -> &str {
        &self.data.name
    }

    /// The object's namespace, if it has one.
    pub fn namespace(&self) -> Option<&str> {
        self.data.namespace.as_deref()
    }

    /// For a unit test: sets the object's namespace and name.
    #[must_use]
    pub fn with_object(mut self, namespace: Option<&str>, name: impl Into<String>) -> Self {
        self.data.namespace = namespace.map(Into::into);
        self.data.name = name.into();
        self
    }

    /// For a unit test: sets the user's UID.
    #[must_use]
    pub fn with_user_uid(mut self, uid: impl Into<String>) -> Self {
        self.data.user_uid = Some(uid.into());
        self
    }

    /// For a unit test: adds a value under `key` to what `user_extra` returns.
    #[must_use]
    pub fn with_user_extra(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.data.user_extra.entry(key.into()).or_default().push(value.into());
        self
    }

    /// Whether the request is a dry run, so that nothing will be stored. A handler with
    /// `side_effects = true` must then have no side effects.
    pub fn dry_run(&self) -> bool {
        self.data.dry_run
    }

    /// Shows the user a warning, whether or not the request is allowed.
    pub fn warn(&self, warning: impl std::fmt::Display) {
        self.data.warn(&warning.to_string());
    }

    /// The warnings so far.
    pub fn warnings(&self) -> Vec<String> {
        self.data.warnings.lock().clone()
    }
}

impl Extract for Review {
    fn declare(needs: &mut Needs) {
        needs.bound_to_object.push(ObjectExtractor::Review);
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        let admission = context
            .call
            .admission
            .as_ref()
            .context("only `on::validate` and `on::mutate` have a `Review`")?;
        Ok(Self { data: admission.review.clone() })
    }
}
