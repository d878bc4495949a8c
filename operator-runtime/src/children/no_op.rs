//! Remembers that a call of `apply` had nothing to do, so that the same call need not build and
//! compare the child again.
//!
//! Most passes are for a child's new status, and apply what they applied before.

use std::sync::Arc;

use operator_core::{backoff::fingerprint, children::state_fingerprint, object::Object};

use super::{WriteOptions, client::ChildClient};
use crate::{object_name::ObjectName, store::NoOpApply};

impl ChildClient {
    /// A hash of all that decides what `apply` would send for the child with this JSON.
    pub(super) fn call_fingerprint(&self, wanted: &[u8], policy: &WriteOptions) -> u64 {
        fingerprint((wanted, self.scope.object.uid(), self.handler(), policy.keep))
    }

    /// The child's JSON, if this call found it right before and only its status has changed since.
    pub(super) fn if_no_op(&self, name: ObjectName, call: u64) -> Option<Arc<[u8]>> {
        let name = self.locate(name).ok()?;
        let entry = self.kind().store.get(&name.key())?;
        let known = entry.lock().current.as_ref()?.child.as_ref().filter(|it| !it.deleted)?.no_op?;
        let (stored, namespace) =
            (entry.present().filter(|_| known.call == call)?, entry.namespace());
        let json = stored.json.text();
        let is_same = known.version == stored.version
            || known.state == state_fingerprint(&Object::shared(&json));
        let is_trusted =
            || namespace == self.scope.object.namespace() || self.parent(|it| it.trusts(namespace));
        (is_same && is_trusted()).then_some(json)
    }

    pub(super) fn note_no_op(&self, call: u64, child: &Object) {
        let no_op =
            Some(NoOpApply { call, version: child.version(), state: state_fingerprint(child) });
        self.with_state(child, |state| state.no_op = no_op);
    }
}
