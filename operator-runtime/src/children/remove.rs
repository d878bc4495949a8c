//! Deletes and releases children: one by name, those that `sync` no longer wants, or all.
//!
//! Each write is conditional on the state of the child that was judged. If the child has changed
//! since, it is read from the server and judged anew.

use anyhow::{Context as _, Result, bail};
use futures::{StreamExt, stream};
use operator_core::{
    children::{
        LiveChild, Parent, Propagation, controller,
        removal::{self, Pruner, Removal},
    },
    client::Verb,
    failure::{Cause, Failure},
    object::Object,
    planner::HandlerKind,
    stored::{child_record::ChildRecordChange, mark::Mark},
};
use serde_json::json;

use super::{
    AT_ONCE, ChildPolicy, Failures,
    client::{ChildClient, TRIES, is_stale, name_of},
};
use crate::{Waiting, object_name::ObjectName, store::ChildChange};

/// How many children a warning names.
const NAMES_SHOWN: usize = 5;

/// Why children are removed, which decides which of them may be.
pub(super) enum Purpose<'a> {
    Delete,
    Release,
    Prune(Pruner<'a>),
    DeleteAll,
    Sweep(Propagation),
}

impl Purpose<'_> {
    fn judge(&self, parent: &Parent<'_>, child: &LiveChild) -> Removal {
        match self {
            Self::Delete if parent.has(child) => Removal::Delete(Propagation::Background),
            Self::Release if parent.has(child) => Removal::Release,
            Self::Delete | Self::Release => Removal::Leave,
            Self::Prune(pruner) => removal::prune(parent, child, pruner),
            Self::DeleteAll => removal::delete_unless_kept(parent, child),
            Self::Sweep(propagation) => removal::sweep(parent, child, *propagation),
        }
    }
}

impl ChildClient {
    pub(super) async fn delete_named(&self, name: ObjectName) -> Result<()> {
        let name = self.locate(name)?;
        let deleted = async {
            let Some(child) = self.find(&name).await? else { return Ok(()) };
            if !self.parent(|parent| parent.has(&child)) {
                bail!("it does not belong to this parent");
            }
            self.remove(child, &Purpose::Delete).await
        };
        deleted.await.with_context(|| format!("cannot delete {}", self.describe(&name)))?;
        self.forget_empty_namespaces().await;
        Ok(())
    }

    pub(super) async fn release_named(&self, name: ObjectName) -> Result<()> {
        let name = self.locate(name)?;
        if let Some(child) = self.find(&name).await? {
            let released = self.remove(child, &Purpose::Release).await;
            released.with_context(|| format!("cannot release {}", self.describe(&name)))?;
        }
        self.forget_empty_namespaces().await;
        Ok(())
    }

    /// The object of this name, from the store if that has it as our child.
    async fn find(&self, name: &ObjectName) -> Result<Option<LiveChild>, Failure> {
        match self.get(name) {
            Some(child) => Ok(Some(child)),
            None => self.read(name).await,
        }
    }

    /// Lets go of what this handler has made and no longer wants. `is_wanted` takes a namespace,
    /// which is `""` for cluster scope, and a name.
    pub(super) async fn prune(
        &self,
        is_wanted: &(dyn Fn(&str, &str) -> bool + Sync),
        policy: &ChildPolicy,
    ) -> Failures {
        let mut entries = self.entries();
        entries.retain(|entry| !is_wanted(entry.namespace().unwrap_or_default(), entry.name()));
        let mut left_out = self.scope.omissions.as_ref().and_then(|noted| noted.report());
        // The handler's result may mend its own status, so it waits only if a child is at stake.
        if left_out.is_none() && self.scope.is_partial && !entries.is_empty() {
            left_out = Some("part of the parent's status does not decode".into());
        }
        if let Some(left_out) = left_out {
            let message = format!("{} are not pruned, since {left_out}", self.kind().id);
            self.warn_once("PruneWithheld", &message);
            return vec![(ObjectName::new(""), Waiting::new(message).into())];
        }
        let unwanted: Vec<_> = entries.iter().filter_map(|entry| self.stored_in(entry)).collect();
        self.warn_of_unknown_handlers(&unwanted);
        let pruner = Pruner {
            handler: self.handler(),
            keeps: policy.keep,
            is_reconciler: &|name| self.has_handler(name, is_reconciler),
        };
        let failures = self.remove_each(unwanted, &Purpose::Prune(pruner)).await;
        let is_unwanted = |namespace: &str, name: &str| !is_wanted(namespace, name);
        self.parent_state.lock().end_writes(self.writer(), is_unwanted);
        self.forget_empty_namespaces().await;
        failures
    }

    /// A mark names its handler, by default after the function. If the function is renamed, its old
    /// children look like another handler's, and nothing would ever prune them.
    fn warn_of_unknown_handlers(&self, unwanted: &[LiveChild]) {
        let is_unknown = |name: &str| !name.is_empty() && !self.has_handler(name, |_| true);
        let mut left = Vec::new();
        for child in unwanted {
            if let Some(mark) = &child.mark
                && !mark.ensured
                && mark.handlers().all(is_unknown)
                && self.parent(|parent| parent.has(child))
            {
                left.push((&mark.handler, child.object.name()));
            }
        }
        left.sort_unstable();
        for group in left.chunk_by(|one, other| one.0 == other.0) {
            let handler = group[0].0;
            let names: Vec<_> = group.iter().take(NAMES_SHOWN).map(|(_, name)| *name).collect();
            let message = format!(
                "{} {} were made by the handler `{handler}`, which this release lacks, so nothing \
                 prunes them: {}; if it was renamed, give it `id = \"{handler}\"`, and else delete \
                 them",
                group.len(),
                self.kind().id,
                names.join(", ")
            );
            self.warn_once("ChildrenLeft", &message);
        }
    }

    /// Goes on past a child that fails.
    pub(super) async fn remove_each(
        &self,
        children: Vec<LiveChild>,
        purpose: &Purpose<'_>,
    ) -> Failures {
        if children.is_empty() {
            return Vec::new();
        }
        let mut removals = Vec::new();
        for child in children {
            removals.push(async move {
                let name = name_of(&child.object);
                let error = self.remove(child, purpose).await.err()?;
                let error = error.context(format!("cannot remove {}", self.describe(&name)));
                Some((name, error))
            });
        }
        let results: Vec<_> = stream::iter(removals).buffered(AT_ONCE).collect().await;
        results.into_iter().flatten().collect()
    }

    async fn remove(&self, mut child: LiveChild, purpose: &Purpose<'_>) -> Result<()> {
        for _ in 0..TRIES {
            let removal = self.parent(|parent| purpose.judge(&parent, &child));
            if removal == Removal::Leave || self.is_spared_orphan(&child, purpose).await? {
                return Ok(());
            }
            let name = name_of(&child.object);
            self.forget_notes_on(&name).await?;
            let removed = match &removal {
                Removal::Leave => Ok(()),
                Removal::Delete(propagation) => self.delete(&child.object, *propagation).await,
                Removal::Release => self.rewrite_mark(&child.object, None).await,
                Removal::HandOver(mark) => self.rewrite_mark(&child.object, Some(mark)).await,
            };
            if !removed.as_ref().is_err_and(is_stale) {
                removed?;
                self.release_brake(&name);
                if let (Purpose::Prune(_), Removal::Delete(_)) = (purpose, &removal) {
                    self.count("pruned");
                }
                return Ok(());
            }
            match self.read_again(&child.object).await? {
                Some(fresh) => child = fresh,
                None => return Ok(()),
            }
        }
        bail!("it keeps changing")
    }

    /// A reconciler may still run on a lagging view of a parent that was deleted with
    /// `--cascade=orphan`.
    async fn is_spared_orphan(
        &self,
        child: &LiveChild,
        purpose: &Purpose<'_>,
    ) -> Result<bool, Failure> {
        let is_unnamed = matches!(purpose, Purpose::Prune(_) | Purpose::DeleteAll);
        if is_unnamed && self.parent(|parent| parent.has_orphaned(child)) {
            self.parent_is_deleting().await
        } else {
            Ok(false)
        }
    }

    /// The handler removes this child on purpose, so `ensure` may make another.
    async fn forget_notes_on(&self, name: &ObjectName) -> Result<()> {
        let child = self.name_in_record(name);
        let is_noted = self.parent_state.lock().record.notes().mention(&child);
        if is_noted && self.can_change_record() {
            self.change_record(ChildRecordChange::Removed(child)).await?;
        }
        Ok(())
    }

    /// Deletes exactly this state of a child. One that is gone already is no failure.
    pub(super) async fn delete(
        &self,
        child: &Object,
        propagation: Propagation,
    ) -> Result<(), Failure> {
        let name = name_of(child);
        let options = json!({
            "preconditions": {"uid": child.uid(), "resourceVersion": child.resource_version()},
            "propagationPolicy": propagation,
        });
        if let Err(failure) = self.send(Verb::DELETE, &self.path(&name), &options).await
            && *failure.cause() != Cause::Gone
        {
            return Err(failure);
        }
        self.note_own(ChildChange::gone(child.uid()));
        if let Some(entry) = self.kind().store.get(&name.key()) {
            entry.with_tracked(child.uid(), |tracked| {
                if let Some(state) = &mut tracked.child {
                    state.deleted = true;
                }
            });
        }
        Ok(())
    }

    /// Gives a child another mark, or with `None` releases it.
    async fn rewrite_mark(&self, child: &Object, mark: Option<&Mark>) -> Result<(), Failure> {
        let owned = mark.is_some() && controller(child).is_some();
        let Some(metadata) = self.parent(|parent| parent.remark(child, mark, owned)) else {
            return Ok(());
        };
        self.amend(child, metadata).await?;
        // To a watch that selects by label, a released child looks deleted.
        if mark.is_none() && self.kind().is_filtered() {
            self.note_own(ChildChange::gone(child.uid()));
        }
        Ok(())
    }
}

fn is_reconciler(kind: &HandlerKind) -> bool {
    matches!(kind, HandlerKind::Reconcile)
}
