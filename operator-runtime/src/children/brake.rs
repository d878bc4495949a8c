//! Slows the writes to a child that a rival keeps undoing, with one warning that names the rival.

use std::fmt;

use anyhow::{Result, bail};
use operator_core::{backoff::fingerprint, children::Reason, json::digest::Digest};

use super::client::ChildClient;
use crate::{Waiting, clock, object_name::ObjectName};

/// Why a child has to be written again.
pub(super) enum Redo {
    Deleted,
    Applied(Reason),
    /// Its label, its mark or its owner reference was taken off.
    Unmarked,
}

impl fmt::Display for Redo {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Deleted => out.write_str("another writer keeps deleting it"),
            Self::Applied(Reason::Drift(drift)) => drift.fmt(out),
            Self::Applied(Reason::Changed) => out.write_str(
                "another release of this operator keeps applying other content, or another writer \
                 keeps changing its mark",
            ),
            Self::Applied(Reason::Unmanaged) => {
                out.write_str("another writer keeps clearing metadata.managedFields")
            }
            Self::Unmarked => {
                out.write_str("another writer keeps removing its label, mark or owner reference")
            }
        }
    }
}

impl ChildClient {
    fn brake_key(&self, name: &ObjectName) -> u64 {
        fingerprint((self.scope.object.uid(), name))
    }

    /// Before a write. `desired` is the digest of the desired object, if the write depends on one.
    /// A new desired object is never held back.
    ///
    /// # Errors
    /// [`Waiting`], while the brake holds the write back.
    pub(super) fn wait_for_brake(
        &self,
        name: &ObjectName,
        desired: Option<Digest>,
        redo: &Redo,
    ) -> Result<()> {
        let brake = self.kind().children.brake(self.brake_key(name), desired);
        match brake.and_then(|brake| brake.wait(clock::now())) {
            Some(wait) => bail!(Waiting::new(redo.to_string()).after(wait)),
            None => Ok(()),
        }
    }

    /// After a write that has changed the child.
    pub(super) fn count_write(&self, name: &ObjectName, desired: Option<Digest>, redo: &Redo) {
        let has_engaged =
            self.kind().children.count_write(self.brake_key(name), desired, clock::now());
        if has_engaged {
            self.count("contested");
            let advice = "it is restored less and less often; stop one of the two from writing it";
            self.warn("FieldContested", &format!("{}: {redo}; {advice}", self.describe(name)));
        }
    }

    /// After the handler has removed the child itself.
    pub(super) fn release_brake(&self, name: &ObjectName) {
        self.kind().children.release_brake(self.brake_key(name));
    }
}
