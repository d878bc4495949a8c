//! What `sync_each` returns.

use anyhow::Result;
use operator_core::{
    client::DryRun,
    failure::{Failure, Policy},
};

use crate::{Permanent, Waiting, handler::Context, object_name::ObjectName, plan_mode};

const NAMES_SHOWN: usize = 5;

/// How [`Children::sync_each`](super::Children::sync_each) went for each child.
#[derive(Debug)]
#[must_use = "nothing retries a failed child unless the handler returns an error"]
pub struct SyncReport<K> {
    pub(super) applied: Vec<K>,
    pub(super) failed: Vec<(ObjectName, anyhow::Error)>,
}

impl<K> SyncReport<K> {
    /// The children that are as wanted, in the order in which they were given.
    pub fn applied(&self) -> &[K] {
        &self.applied
    }

    /// Those that could not be applied or pruned, each with its error.
    pub fn failed(&self) -> &[(ObjectName, anyhow::Error)] {
        &self.failed
    }

    /// What `sync` would have returned.
    ///
    /// # Errors
    /// The failure that can be retried soonest, with a count of the others.
    pub fn into_result(self) -> Result<Vec<K>> {
        first_of(self.failed).map(|()| self.applied)
    }

    /// The handler need not pass these errors on, so the command `plan` is told of them here.
    pub(super) fn note_for_plan(&self, context: &Context) {
        if !plan_mode::is_on() {
            return;
        }
        for (_, error) in &self.failed {
            let message = context.secrets().scrub(&format!("{error:#}"));
            if error.is::<Waiting>() {
                DryRun::cannot_predict(format!("what follows the wait: {message}"));
            } else {
                DryRun::warn(|| message);
            }
        }
    }
}

/// Reports several errors as one: the error that can be retried soonest.
pub(super) fn first_of(failed: Vec<(ObjectName, anyhow::Error)>) -> Result<()> {
    let (names, errors): (Vec<_>, Vec<_>) = failed.into_iter().unzip();
    let count = names.len();
    let named = first_names(&names);
    let can_wait = |error: &anyhow::Error| {
        let is_denied =
            error.downcast_ref::<Failure>().is_some_and(|failure| failure.policy() == Policy::Hold);
        (error.is::<Permanent>(), is_denied, error.is::<Waiting>())
    };
    match errors.into_iter().min_by_key(can_wait) {
        Some(error) if count > 1 => {
            Err(error.context(format!("{count} children failed, among them {named}")))
        }
        Some(error) => Err(error),
        None => Ok(()),
    }
}

/// Copies of one Secret in several namespaces differ only by namespace, which is then shown too.
fn first_names(names: &[ObjectName]) -> String {
    let in_one_namespace = names.windows(2).all(|pair| pair[0].namespace() == pair[1].namespace());
    let shown = names
        .iter()
        .take(NAMES_SHOWN)
        .map(|name| if in_one_namespace { name.name().to_owned() } else { name.key() });
    shown.collect::<Vec<_>>().join(", ")
}
