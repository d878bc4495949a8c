//! `ensure`: a child that is made once, and whose content is never judged.
//!
//! It has two halves, with the handler's `make` in between: find the child, and else create it.

use std::time::Duration;

use anyhow::{Context as _, Result, bail};
use operator_core::{
    children::{Claim, Desired, LiveChild},
    object::Object,
    stored::{child_record::ChildRecordChange, mark::Mark},
};

use super::{
    ChildPolicy,
    apply::Step,
    brake::Redo,
    client::{ChildClient, TRIES},
};
use crate::{Permanent, Waiting, object_name::ObjectName};

/// A reconciler is woken when the child is back. Other handlers find that out by this poll.
const MISSING_POLL: Duration = Duration::from_secs(30);

impl ChildClient {
    /// The child of this name; `None` if it is to be made.
    pub(super) async fn find_ensured(
        &self,
        name: &ObjectName,
        policy: &ChildPolicy,
    ) -> Result<Option<Object>> {
        let found = async {
            match self.find_and_mark(name, self.get(name), policy).await? {
                Some(child) => Ok(Some(self.note_ensured(name, child).await?)),
                None => {
                    self.wait_if_missing(name).await?;
                    self.wait_for_brake(name, None, &Redo::Deleted)?;
                    Ok(None)
                }
            }
        };
        found.await.map_err(|error| self.cannot_ensure(name, error))
    }

    /// Creates the child from what `make` has returned.
    pub(super) async fn create_ensured(
        &self,
        name: &ObjectName,
        mut made: Desired<'_>,
        rust_kind: &str,
        policy: &ChildPolicy,
    ) -> Result<Object> {
        let differs = |key, asked: &str| {
            made.meta(key).is_some_and(|given| !given.is_empty() && given != asked)
        };
        let is_elsewhere = name.namespace().is_some_and(|asked| differs("namespace", asked));
        if is_elsewhere || differs("name", name.name()) {
            bail!(Permanent::new(format!(
                "cannot ensure {}: the object that was made has another name or namespace; leave \
                 those out",
                self.describe(name)
            )));
        }
        made.set_meta("name", Some(name.name()));
        made.set_meta("namespace", name.namespace());
        let mut request = self.request(made, rust_kind, policy)?;
        request.mark.ensured = true;
        let created = async {
            self.record_place(name, &request.mark).await?;
            let child = match self.create(&request, &Redo::Deleted).await? {
                Step::Done(child) => child,
                _ => self.find_and_mark(name, None, policy).await?.context("it keeps changing")?,
            };
            self.confirm_place(name);
            self.note_ensured(name, child).await
        };
        created.await.map_err(|error| self.cannot_ensure(name, error))
    }

    fn cannot_ensure(&self, name: &ObjectName, error: anyhow::Error) -> anyhow::Error {
        self.explain(error, format!("cannot ensure {}", self.describe(name)))
    }

    /// The child with its marks in order; `None` only if the server says that there is none.
    async fn find_and_mark(
        &self,
        name: &ObjectName,
        mut stored: Option<LiveChild>,
        policy: &ChildPolicy,
    ) -> Result<Option<LiveChild>> {
        for _ in 0..TRIES {
            let found = match stored.take() {
                Some(child) => Some(child),
                None => self.read(name).await?,
            };
            let Some(child) = found else { return Ok(None) };
            if let Some(marked) = self.mark_as_ensured(name, child, policy).await? {
                return Ok(Some(marked));
            }
        }
        bail!("it keeps changing")
    }

    /// `None` if the child has changed meanwhile.
    async fn mark_as_ensured(
        &self,
        name: &ObjectName,
        child: LiveChild,
        policy: &ChildPolicy,
    ) -> Result<Option<LiveChild>> {
        if child.object.is_deleting() {
            return Err(self.wait_for_deletion(&child.object));
        }
        let as_ensured = |known: Mark| Mark {
            ensured: true,
            restored: false,
            keep: policy.keep || known.keep,
            ..known
        };
        let label = child.object.label(self.cluster.name.parent_label());
        let has_our_label = label == Some(self.scope.object.uid());
        match self.parent(|parent| parent.claim(&child)) {
            Claim::Ours => {
                let known = child.mark.clone();
                let mark = as_ensured(known.unwrap_or_else(|| self.new_mark(self.handler(), name)));
                self.set_mark(&child, &mark, None).await
            }
            Claim::Restored(mark) | Claim::RestoredOrCopied(mark) => {
                self.set_first_mark(&child, &as_ensured(self.restored(mark)), None).await
            }
            // A kept child has no owner reference, so if it loses its mark, only its label is left.
            // Labels get passed on, but a kept child from `ensure` is never changed or deleted, so
            // taking a wrong object does that object no harm.
            Claim::Unowned if (policy.keep && has_our_label) || self.adopts(&child, policy) => {
                self.set_first_mark(&child, &as_ensured(self.new_mark("", name)), None).await
            }
            Claim::Unowned => Err(policy.refusal_to_adopt()),
            Claim::Foreign(whose) => bail!(whose),
        }
    }

    /// Stores in the parent's record that a kept child exists, before the handler can make any data
    /// depend on it.
    async fn note_ensured(&self, name: &ObjectName, child: LiveChild) -> Result<Object> {
        let Some(mark) = &child.mark else { return Ok(child.object) };
        if !mark.keep {
            self.ensure_witness(name, mark).await?;
            return Ok(child.object);
        }
        let entry = self.name_in_record(name);
        let record = self.parent_state.lock().record.clone();
        if record.notes().ensured.contains(&entry) || !self.can_change_record() {
            return Ok(child.object);
        }
        if record.has_room_for(entry.len()) {
            self.change_record(ChildRecordChange::Ensured(entry)).await?;
        } else {
            self.warn_once(
                "ChildNotRecorded",
                "the record has no room to name more children from `keeping().ensure`, so some are \
                 made anew if they are deleted",
            );
        }
        Ok(child.object)
    }

    /// A volume may still have the password that a deleted Secret had. A new password would lock
    /// everybody out, so a person decides.
    async fn wait_if_missing(&self, name: &ObjectName) -> Result<()> {
        let entry = self.name_in_record(name);
        let record = self.parent_state.lock().record.clone();
        let notes = record.notes();
        let is_new = notes.ensured.contains(&entry);
        if !is_new && !notes.missing.contains(&entry) {
            return Ok(());
        }
        let message = "it was deleted, and is not made anew, since data may depend on it; restore \
                       it, or run `retry` on this parent to have a new one made";
        if is_new && self.can_change_record() {
            self.change_record(ChildRecordChange::Missing(entry)).await?;
            self.warn("ChildMissing", &format!("{}: {message}", self.describe(name)));
        }
        bail!(Waiting::new(message).reason("ChildMissing").after(MISSING_POLL))
    }
}
