use std::sync::Arc;

use anyhow::Context as _;
use operator_core::admission::Operation;
use parking_lot::Mutex;

use super::{Context, Extract, Needs};

/// The server passes on no more than this.
const MOST_WARNINGS: usize = 64;

/// The request that `on::validate` or `on::mutate` is asked about.
///
/// ```
/// # use operator_runtime::prelude::*;
/// # use k8s_openapi::api::core::v1::ConfigMap;
/// #[on::validate(labels = "protected", operations = ["DELETE"])]
/// async fn protect(_map: &ConfigMap, review: Review) -> Result<()> {
///     ensure!(review.groups().iter().any(|group| group == "admins"), Permanent::new("ask an admin"));
///     review.warn("this was a protected ConfigMap");
///     Ok(())
/// }
/// ```
#[derive(Clone, Debug, Default)]
pub struct Review {
    operation: Operation,
    user: String,
    groups: Vec<String>,
    dry_run: bool,
    warnings: Arc<Mutex<Vec<String>>>,
}

impl Review {
    /// For a unit test.
    pub fn new(operation: Operation, user: impl Into<String>) -> Self {
        Self { operation, user: user.into(), ..Self::default() }
    }

    /// For a unit test: the user is in these groups.
    #[must_use]
    pub fn with_groups(self, groups: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { groups: groups.into_iter().map(Into::into).collect(), ..self }
    }

    /// For a unit test: the request is, or is not, a dry run.
    #[must_use]
    pub fn with_dry_run(self, dry_run: bool) -> Self {
        Self { dry_run, ..self }
    }

    /// What the request does.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// Who asks.
    pub fn user(&self) -> &str {
        &self.user
    }

    /// That user's groups.
    pub fn groups(&self) -> &[String] {
        &self.groups
    }

    /// Whether nothing will be stored. A handler with `side_effects = true` must then have none.
    pub fn dry_run(&self) -> bool {
        self.dry_run
    }

    /// Shows the user a warning, whether or not the request is allowed.
    pub fn warn(&self, warning: impl std::fmt::Display) {
        let mut warnings = self.warnings.lock();
        if warnings.len() < MOST_WARNINGS {
            // It travels in an HTTP header.
            warnings.push(warning.to_string().replace(char::is_control, " "));
        }
    }

    /// The warnings so far.
    pub fn warnings(&self) -> Vec<String> {
        self.warnings.lock().clone()
    }
}

impl Extract for Review {
    fn declare(needs: &mut Needs) {
        needs.bound_to_object.push("Review");
    }

    fn extract(context: &Context) -> anyhow::Result<Self> {
        Ok(context
            .0
            .admission
            .as_ref()
            .context("only `on::validate` and `on::mutate` have a `Review`")?
            .review
            .clone())
    }
}
