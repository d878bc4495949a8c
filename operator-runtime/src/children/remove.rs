//! Deletes and releases children, one by name or all that are no longer wanted.

use anyhow::{Context as _, Result, bail};
use futures::{StreamExt, stream};
use operator_core::{
    client::Verb,
    failure::Cause,
    object::Object,
    planner::HandlerKind,
    stored::mark::{self, Mark},
};
use serde_json::json;

use super::{
    AT_ONCE, WriteOptions,
    client::{ChildClient, TRIES, is_stale, name_of},
};
use crate::{object_name::ObjectName, store::ChildChange};

/// Jobs would otherwise leave their pods behind.
pub(super) const BACKGROUND: &str = "Background";

impl ChildClient {
    /// Our child of this name; `None` if there is no such object.
    async fn find(&self, name: &ObjectName) -> Result<Option<Object>> {
        if let Some(child) = self.get(name) {
            return Ok(Some(child.object));
        }
        match self.read(name).await? {
            Some(child) if !self.parent(|parent| parent.has(&child.object)) => {
                bail!("it does not belong to this parent")
            }
            child => Ok(child.map(|child| child.object)),
        }
    }

    pub(super) async fn delete_named(&self, name: ObjectName) -> Result<()> {
        let name = self.locate(name)?;
        match self
            .find(&name)
            .await
            .with_context(|| format!("cannot delete {}", self.describe(&name)))?
        {
            Some(child) => self.delete(&child, BACKGROUND).await,
            None => Ok(()),
        }
    }

    pub(super) async fn delete(&self, child: &Object, propagation: &str) -> Result<()> {
        let (name, options) = (
            name_of(child),
            json!({"preconditions": {"uid": child.uid()}, "propagationPolicy": propagation}),
        );
        match self.send(Verb::DELETE, &self.path(&name), &options).await {
            Err(failure) if *failure.cause() != Cause::Gone => {
                return Err(failure)
                    .with_context(|| format!("cannot delete {}", self.describe(&name)));
            }
            _ => self.note_own(ChildChange::gone(child.uid())),
        }
        self.with_state(child, |state| state.deleted = true);
        Ok(())
    }

    pub(super) async fn release_named(&self, name: ObjectName) -> Result<()> {
        let name = self.locate(name)?;
        let child = match self.get(&name) {
            Some(child) => Some(child),
            None => self.read(&name).await?,
        };
        match child {
            Some(child) => self.rewrite_mark(child.object, None).await,
            None => Ok(()),
        }
    }

    /// Gives a child another mark, or with none releases it. One that is not ours, or no longer, is
    /// left as it is.
    async fn rewrite_mark(&self, mut child: Object, mark: Option<&Mark>) -> Result<()> {
        let (name, uid) = (name_of(&child), child.uid().to_owned());
        let mut tries = 1..TRIES;
        let rewritten = async {
            loop {
                let owned = mark.is_some() && mark::controller(&child).is_some();
                let change = self.parent(|parent| {
                    parent.remark(&child, mark, owned).filter(|_| parent.has(&child))
                });
                let Some(metadata) = change else { return Ok(()) };
                match self.amend(&child, metadata).await.map_err(anyhow::Error::from) {
                    Err(error) if is_stale(&error) && tries.next().is_some() => {}
                    Err(error) => return Err(error),
                    // To a watch that selects by label, a released child looks deleted.
                    Ok(_) if mark.is_none() && self.kind().is_filtered() => {
                        self.note_own(ChildChange::gone(&uid));
                        return Ok(());
                    }
                    Ok(_) => return Ok(()),
                }
                match self.read(&name).await?.filter(|live| live.object.uid() == uid) {
                    Some(live) => child = live.object,
                    None => return Ok(()),
                }
            }
        };
        rewritten.await.with_context(|| format!("cannot release {}", self.describe(&name)))
    }

    /// Lets go of what this handler made and no longer wants. Returns the failures.
    pub(super) async fn prune(
        &self,
        is_wanted: impl Fn(&ObjectName) -> bool,
        policy: &WriteOptions,
    ) -> Vec<(ObjectName, anyhow::Error)> {
        let marked =
            self.list().into_iter().filter_map(|child| Some((self.mark_on(&child)?, child)));
        let unwanted: Vec<_> = marked
            .filter(|(mark, child)| {
                mark.is_prunable_by(self.handler()) && !is_wanted(&name_of(child))
            })
            .collect();
        let let_go = |(mark, child): (Mark, Object)| async move {
            let name = name_of(&child);
            let done = match mark.left_by(self.handler(), |name| {
                self.has_handler(name, |kind| matches!(kind, HandlerKind::Reconcile))
            }) {
                Some(theirs) => self.rewrite_mark(child, Some(&theirs)).await,
                None if mark.keep || policy.keep => self.rewrite_mark(child, None).await,
                None => self.delete(&child, BACKGROUND).await,
            };
            done.err().map(|error| (name, error))
        };
        stream::iter(unwanted)
            .map(let_go)
            .buffered(AT_ONCE)
            .collect::<Vec<_>>()
            .await
            .into_iter()
            .flatten()
            .collect()
    }
}
