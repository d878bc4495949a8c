//! Gives marks to objects that are a parent's children and do not fully say so.
//!
//! That is a child that has lost its label or its mark, one that came from a backup, and one that
//! an earlier operator made. It happens before any handler runs, so that `list` shows them. Only
//! metadata is written.

use std::sync::Arc;

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{self, Claim, LiveChild, ParentLink, controller, fields},
    failure::Failure,
    stored::mark::{BodyDigest, Mark},
};
use serde_json::Value;

use super::{
    ChildPolicy,
    brake::Redo,
    client::{ChildClient, TRIES, is_outage, is_stale, name_of},
};
use crate::{
    Waiting,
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

/// What marking a kind's objects goes by.
struct Rules<'a> {
    kind: &'a ChildKind<'a>,
    /// The parent's record does not say where children are, as after a restore without it.
    is_unrecorded: bool,
}

/// The error for a child that changed at each try.
#[derive(Debug, thiserror::Error)]
#[error("it keeps changing")]
struct KeepsChanging;

/// Marks each object in the store that is due for it.
pub(crate) async fn all(context: &Context, kinds: &[ChildKind<'_>]) -> Result<()> {
    // Asked once, since the first child that is taken back changes the answer.
    let parent_state = context.scope()?.0.parent_state.as_ref();
    let is_unrecorded = parent_state.is_none_or(|state| state.lock().record.namespaces.is_none());
    let mut errors = Vec::new();
    for kind in kinds {
        let client = ChildClient::new(context, kind.index)?;
        for entry in client.unmarked() {
            match client.claim(&entry, &Rules { kind, is_unrecorded }).await {
                // The brake holds it back. The handler that makes the child waits for that.
                Err(error) if error.is::<Waiting>() => {}
                Err(error) => {
                    let what = format!("cannot mark {} {}", client.kind().id, entry.name());
                    errors.push(error.context(what));
                }
                Ok(()) => {}
            }
        }
    }
    errors.into_iter().max_by_key(will_pass).map_or(Ok(()), Err)
}

/// Whether waiting is likely to help.
pub(crate) fn will_pass(error: &anyhow::Error) -> bool {
    let failure = error.downcast_ref::<Failure>();
    error.is::<KeepsChanging>() || failure.is_some_and(|f| is_stale(f) || is_outage(f))
}

impl ChildClient {
    /// The entries that are linked to this parent by UID or by name, and lack its label.
    fn unmarked(&self) -> Vec<Arc<StoreEntry>> {
        let uid = self.scope.object.uid();
        let name = self.parent(|parent| ParentLink::name(parent.resource, parent.key));
        let mut entries = self.entries();
        entries.extend(self.kind().store.children_of(&name));
        entries.retain(|entry| {
            let state = entry.lock();
            let child = state.current.as_ref().and_then(|tracked| tracked.child.as_ref());
            child.is_some_and(|child| {
                let link = &child.meta.parent;
                !child.deleted && (!link.is_labelled || *link.uid != *uid)
            })
        });
        entries
    }

    async fn claim(&self, entry: &StoreEntry, rules: &Rules<'_>) -> Result<()> {
        let Some(stored) = entry.present() else { return Ok(()) };
        let Some(known) = self.stored_in(entry) else { return Ok(()) };
        if self.due_mark(&known, rules).is_none() {
            return Ok(());
        }
        for _ in 0..TRIES {
            let live = self.read_again(&known.object).await?;
            let due = live.as_ref().and_then(|live| self.due_mark(live, rules));
            let (Some(live), Some(mark)) = (live, due) else {
                self.forget_if_unwatched(entry, &known, stored);
                return Ok(());
            };
            if self.give_mark(&live, mark).await?.is_some() {
                return Ok(());
            }
        }
        bail!(KeepsChanging)
    }

    /// The mark that `child` should have, if it is this parent's to mark.
    fn due_mark(&self, child: &LiveChild, rules: &Rules<'_>) -> Option<Mark> {
        let object = &child.object;
        if object.is_deleting() {
            return None;
        }
        let name = name_of(object);
        let is_trusted = self.parent(|parent| parent.trusts(object.namespace()));
        let ChildKind { takes_new, pruner, .. } = *rules.kind;
        match (self.parent(|parent| parent.claim(child)), &child.mark) {
            // It has only lost its label.
            (Claim::Ours, Some(own)) if is_trusted => {
                Some(Mark { uid: self.scope.object.uid().into(), ..own.clone() })
            }
            // An earlier operator made it for this parent, and `--adopt-children` is on.
            (Claim::Ours, None) if self.kind().adopts_children => {
                let is_adoptable = children::can_own(&self.scope.object, object.namespace())
                    && children::is_adoptable(object);
                if takes_new && is_adoptable {
                    Some(self.new_mark(pruner.unwrap_or_default(), &name))
                } else {
                    None
                }
            }
            // We knew it before it lost its mark. Which handler made it went with that.
            (Claim::Ours, None) if is_trusted => Some(self.new_mark("", &name)),
            (Claim::Restored(mark), _) if takes_new && (is_trusted || rules.is_unrecorded) => {
                Some(self.restored(mark))
            }
            _ => None,
        }
    }

    /// `None` if the child has changed meanwhile.
    async fn give_mark(&self, live: &LiveChild, mut mark: Mark) -> Result<Option<LiveChild>> {
        if live.mark.as_ref().is_some_and(|known| known.uid == mark.uid) {
            return self.set_mark(live, &mark, None).await;
        }
        if mark.restored {
            return self.set_first_mark(live, &mark, None).await;
        }
        let mut managed_fields = None;
        if live.managers.our_fields.is_some() {
            // We applied it ourselves, so it has only lost its mark. It may be a password that
            // `sync` must not prune, or a finished Job. A salt that matches none says that nothing
            // is known of its last desired object.
            mark.handler.clear();
            mark.body = Some(BodyDigest::default());
        } else if self.kind().adopts_children {
            managed_fields = fields::adopted(live, &self.cluster.name);
        }
        self.set_first_mark(live, &mark, managed_fields).await
    }

    /// The mark of an earlier parent's child, once this parent has taken it back.
    pub(super) fn restored(&self, mark: Mark) -> Mark {
        let uid = self.scope.object.uid().into();
        Mark { uid, kind: self.kind_in_marks(), restored: true, ..mark }
    }

    /// For `apply`. `None` if the child has changed meanwhile.
    pub(super) async fn take_back(
        &self,
        child: &LiveChild,
        mark: Mark,
        policy: &ChildPolicy,
    ) -> Result<Option<LiveChild>> {
        let mark = Mark { keep: policy.keep || mark.keep, ..self.restored(mark) };
        let marked = self.set_first_mark(child, &mark, None).await?;
        // A webhook may take the mark off again, and then there would be no end.
        if marked.as_ref().is_some_and(|child| self.parent(|p| p.claim(child)) != Claim::Ours) {
            bail!("it cannot be taken back, since the server does not store its mark");
        }
        Ok(marked)
    }

    /// Whether the policy takes `child`, if that is nobody's. This may call the handler's code.
    pub(super) fn adopts(&self, child: &LiveChild, policy: &ChildPolicy) -> bool {
        let Some(accepts) = &policy.adopt else { return false };
        self.parent(|parent| parent.claim(child)) == Claim::Unowned && accepts(&child.object)
    }

    /// No watch event will say that a child without the label has gone, or is no longer ours.
    fn forget_if_unwatched(&self, entry: &StoreEntry, known: &LiveChild, last: StoredObject) {
        let is_still_stored = entry.present().is_some_and(|stored| stored.version == last.version);
        let has_label = known.object.label(self.cluster.name.parent_label()).is_some();
        if self.kind().is_filtered() && is_still_stored && !has_label {
            self.kind().store.on_deleted(&entry.key, known.object.uid(), last);
        }
    }

    /// Like [`set_mark`](Self::set_mark), for an object that becomes this parent's by it.
    pub(super) async fn set_first_mark(
        &self,
        child: &LiveChild,
        mark: &Mark,
        managed_fields: Option<Value>,
    ) -> Result<Option<LiveChild>> {
        // This parent may be gone, and the object its successor's.
        if self.parent_is_deleting().await? {
            bail!("it is not taken, since this parent is being deleted");
        }
        let marked = self.set_mark(child, mark, managed_fields).await?;
        if marked.is_some() {
            tracing::info!("took {} as a child", self.describe(&name_of(&child.object)));
        }
        Ok(marked)
    }

    /// Writes the label, the mark and the owner reference, unless they are right, and with them
    /// these `managedFields`. `None` if the child has changed meanwhile.
    pub(super) async fn set_mark(
        &self,
        child: &LiveChild,
        mark: &Mark,
        managed_fields: Option<Value>,
    ) -> Result<Option<LiveChild>> {
        let object = &child.object;
        let name = name_of(object);
        let mut owned = self.parent(|parent| parent.should_own(mark, name.namespace()));
        // After `--cascade=orphan`, a new owner reference would have the child deleted after all.
        if owned && controller(object).is_none() && self.parent_is_deleting().await? {
            owned = false;
        }
        let change = self.parent(|parent| parent.remark(object, Some(mark), owned));
        if change.is_some() || !self.parent(|parent| parent.trusts(name.namespace())) {
            self.record_place(&name, mark).await?;
        }
        let marked = match change {
            Some(mut metadata) => {
                self.wait_for_brake(&name, None, &Redo::Unmarked)?;
                if let Some(entries) = managed_fields {
                    metadata["managedFields"] = entries;
                }
                let marked = match self.amend(object, metadata).await {
                    Err(failure) if is_stale(&failure) => return Ok(None),
                    amended => amended.context("cannot write its marks")?,
                };
                self.count_write(&name, None, &Redo::Unmarked);
                marked
            }
            None => child.clone(),
        };
        self.confirm_place(&name);
        Ok(Some(marked))
    }
}
