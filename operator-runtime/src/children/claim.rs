//! Makes an object a parent's child: one that lost its marks, came from a backup, or is adopted.

use std::collections::BTreeSet;

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{self, Claim, fields},
    object::Object,
    stored::mark::{self, Mark, ParentLink},
};
use serde_json::Value;

use super::{
    WriteOptions,
    client::{ChildClient, ExistingObject, TRIES, is_outage, is_stale, name_of},
};
use crate::{
    handler::Context,
    store::{ResourceIndex, StoreEntry, StoredObject},
};

/// One kind of a parent's children.
pub(crate) struct ChildKind<'a> {
    pub(crate) index: ResourceIndex,
    /// Whether objects are restored and adopted, besides getting their label back.
    pub(crate) takes_new: bool,
    /// The handler whose `sync` may prune what is adopted.
    pub(crate) pruner: Option<&'a str>,
}

/// The other namespaces in which the store has children of the call's object, whatever its record
/// says.
pub(crate) fn namespaces(context: &Context) -> BTreeSet<String> {
    let (Ok(cluster), Ok((scope, parents))) = (context.cluster(), context.scope()) else {
        return BTreeSet::new();
    };
    let entries = parents
        .child_kinds
        .iter()
        .flat_map(|kind| cluster.resources[*kind].store.children_of(scope.object.uid()));
    let others = entries.filter(|entry| entry.namespace() != scope.object.namespace());
    others.map(|entry| entry.namespace().unwrap_or_default().to_owned()).collect()
}

/// Marks each object in the store that is the call's object's child and does not fully say so.
pub(crate) async fn all(context: &Context, kinds: &[ChildKind<'_>]) -> Result<()> {
    let (mut errors, mut is_unrecorded) = (Vec::new(), None);
    for kind in kinds {
        let client = ChildClient::new(context, kind.index)?;
        // Asked once, since the first child that is taken back changes the answer.
        let is_unrecorded = *is_unrecorded
            .get_or_insert_with(|| client.parent(|parent| parent.record.namespaces.is_none()));
        for entry in client.unmarked() {
            let claimed = client.claim(&entry, kind, is_unrecorded).await;
            errors.extend(
                claimed
                    .with_context(|| format!("cannot mark {} {}", client.kind().id, entry.name()))
                    .err(),
            );
        }
    }
    errors.into_iter().max_by_key(will_pass).map_or(Ok(()), Err)
}

/// Whether waiting is likely to help.
pub(crate) fn will_pass(error: &anyhow::Error) -> bool {
    is_stale(error) || error.downcast_ref().is_some_and(is_outage)
}

impl ChildClient {
    fn unmarked(&self) -> Vec<std::sync::Arc<StoreEntry>> {
        let (store, uid) = (&self.kind().store, self.scope.object.uid());
        let mut entries = store.children_of(uid);
        entries.extend(
            store.children_of(&ParentLink::name(
                &self.parents().id.to_string(),
                &self.scope.entry.key,
            )),
        );
        entries.retain(|entry| {
            let state = entry.lock();
            let child = state.current.as_ref().and_then(|tracked| tracked.child.as_ref());
            let link = child.filter(|child| !child.deleted).map(|child| &child.meta.parent);
            link.is_some_and(|link| !link.is_labelled || *link.uid != *uid)
        });
        entries
    }

    async fn claim(
        &self,
        entry: &StoreEntry,
        kind: &ChildKind<'_>,
        is_unrecorded: bool,
    ) -> Result<()> {
        let Some(stored) = entry.present() else { return Ok(()) };
        let known = Object::shared(&stored.json.text());
        if self.due_mark(&known, kind, is_unrecorded).is_none() {
            return Ok(());
        }
        let mut tries = 1..TRIES;
        loop {
            let live =
                self.read(&name_of(&known)).await?.filter(|live| live.object.uid() == known.uid());
            let Some((mark, live)) = live
                .and_then(|live| Some((self.due_mark(&live.object, kind, is_unrecorded)?, live)))
            else {
                self.forget_if_unwatched(entry, &known, stored);
                return Ok(());
            };
            if self.has_copied_mark(&live) {
                return Ok(());
            }
            let marked = if self.mark_on(&live.object).is_some_and(|known| known.uid == mark.uid) {
                self.set_mark(live, &mark, None).await
            } else {
                // What we applied ourselves has only lost its mark, and may be a password that
                // `sync` must not prune.
                let was_ours = live
                    .managers()
                    .iter()
                    .any(|entry| fields::is_our_apply(entry, &self.cluster.name));
                let mark = if was_ours && !mark.restored {
                    Mark { handler: String::new(), ..mark }
                } else {
                    mark
                };
                let is_adopted = self.kind().adopts_children && !mark.restored && !was_ours;
                self.set_first_mark(live, &mark, is_adopted).await
            };
            match marked {
                Err(error) if is_stale(&error) && tries.next().is_some() => {}
                marked => return marked.map(drop),
            }
        }
    }

    /// The mark that `child` should have, if it is this parent's to mark. A record that
    /// `is_unrecorded` says nothing about namespaces.
    fn due_mark(&self, child: &Object, kind: &ChildKind<'_>, is_unrecorded: bool) -> Option<Mark> {
        let own = self.mark_on(child);
        self.parent(|parent| {
            let is_trusted = parent.trusts(child.namespace());
            let new = |handler| self.new_mark(handler, name_of(child).key());
            match parent.claim(child) {
                _ if child.is_deleting() => None,
                Claim::Ours if own.is_some() => own
                    .filter(|_| is_trusted)
                    .map(|own| Mark { uid: parent.object.uid().into(), ..own }),
                Claim::Ours if self.kind().adopts_children => {
                    let is_wanted =
                        kind.takes_new && children::can_own(parent.object, child.namespace());
                    (is_wanted && children::is_adoptable(child))
                        .then(|| new(kind.pruner.unwrap_or_default()))
                }
                // We knew it before it lost its mark. Which handler made it went with that.
                Claim::Ours => is_trusted.then(|| new("")),
                Claim::Restored(mark) if kind.takes_new && (is_trusted || is_unrecorded) => {
                    Some(self.restored(mark))
                }
                _ => None,
            }
        })
    }

    fn restored(&self, mark: Mark) -> Mark {
        Mark { uid: self.scope.object.uid().into(), restored: true, ..mark }
    }

    /// No watch event will say that a child without the label has gone, or is no longer ours.
    fn forget_if_unwatched(&self, entry: &StoreEntry, known: &Object, last: StoredObject) {
        let is_still_stored = entry.present().is_some_and(|stored| stored.version == last.version);
        if self.kind().is_filtered()
            && is_still_stored
            && known.label(self.cluster.name.parent_label()).is_none()
        {
            self.kind().store.on_deleted(&entry.key, known.uid(), last);
        }
    }

    /// Returns `child` if it is ours, or once it has been restored or adopted. An adopted child
    /// gives up its fields if it is `to_apply`.
    pub(super) async fn take(
        &self,
        child: ExistingObject,
        policy: &WriteOptions,
        to_apply: bool,
    ) -> Result<ExistingObject> {
        let (mark, takes_fields) = match self.parent(|parent| parent.claim(&child.object)) {
            Claim::Ours => return Ok(child),
            Claim::Restored(mark) => (self.restored(mark), false),
            Claim::Unowned if policy.adopts(&child.object) => {
                (self.new_mark("", name_of(&child.object).key()), to_apply)
            }
            Claim::Unowned if policy.adopt.is_some() => {
                bail!(
                    "an object of that name exists, and `adopting_if` does not accept it; choose \
                     another name"
                )
            }
            Claim::Unowned => bail!(
                "an object of that name exists and does not belong to this parent; take it with \
                 `adopting()`, or choose another name"
            ),
            Claim::Foreign(whose) => bail!(whose),
        };
        self.set_first_mark(child, &Mark { keep: policy.keep, ..mark }, takes_fields).await
    }

    /// `child` must come from the server, so that its `managedFields` are whole.
    async fn set_first_mark(
        &self,
        child: ExistingObject,
        mark: &Mark,
        takes_fields: bool,
    ) -> Result<ExistingObject> {
        // This parent may be gone, and the object its successor's.
        if self.parent_is_deleting().await? {
            bail!("it is not taken, since this parent is being deleted");
        }
        let entries = takes_fields
            .then(|| fields::adopted(&child.object, &child.managers(), &self.cluster.name))
            .flatten();
        let marked = self.set_mark(child, mark, entries).await?;
        tracing::info!("took {} as a child", self.describe(&name_of(&marked.object)));
        Ok(marked)
    }

    /// Writes the label, the mark and the owner reference, unless they are right, and nothing of
    /// the body.
    pub(super) async fn set_mark(
        &self,
        child: ExistingObject,
        mark: &Mark,
        managed_fields: Option<Value>,
    ) -> Result<ExistingObject> {
        let namespace = child.object.namespace();
        let owned = !mark.keep && children::can_own(&self.scope.object, namespace);
        let remark = |owned| self.parent(|parent| parent.remark(&child.object, Some(mark), owned));
        let mut metadata = remark(owned);
        // An owner reference would make the garbage collector delete an orphaned child.
        if owned && mark::controller(&child.object).is_none() && self.parent_is_deleting().await? {
            metadata = remark(false);
        }
        if metadata.is_some() || !self.parent(|parent| parent.trusts(namespace)) {
            self.record_namespaces(&[namespace], mark.keep).await?;
        }
        let Some(mut metadata) = metadata else { return Ok(child) };
        if let Some(entries) = managed_fields {
            metadata["managedFields"] = entries;
        }
        Ok(self.amend(&child.object, metadata).await?)
    }
}
