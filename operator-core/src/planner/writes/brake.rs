//! Slows writes of the record or the finalizer that lead nowhere, as when somebody keeps undoing
//! them.

use crate::{
    backoff::{Backoff, fingerprint},
    object::Object,
    planner::{Planner, state::Block},
};

/// So many writes in a row are usual, and cost no look at the object.
const USUAL: u8 = 3;
const UNBRAKED: u8 = 10;

impl Planner<'_> {
    fn rest_of(&self, object: &Object) -> u64 {
        fingerprint((
            object.digest(self.rules.digester(object), &self.rules.operator, true),
            object.is_deleting(),
        ))
    }

    pub(super) fn count_record_write(&mut self, object: &Object) {
        self.memory.record_writes = self.memory.record_writes.saturating_add(1);
        if self.memory.record_writes > USUAL {
            self.memory.in_flight().rewritten = Some((self.now, self.rest_of(object)));
        }
    }

    pub(in crate::planner) fn release_brake(&mut self) {
        self.memory.record_writes = 0;
        if let Some(in_flight) = &mut self.memory.in_flight {
            in_flight.rewritten = None;
            in_flight.record_block.take_if(|block| block.failures == 0);
        }
    }

    /// Puts the next such write off, if there have been too many while nothing else changed.
    pub(in crate::planner) fn brake(&mut self, object: &Object, finalizer: Option<bool>) {
        let Some((last, rest)) = self.memory.in_flight.as_ref().and_then(|it| it.rewritten) else {
            return;
        };
        if rest != self.rest_of(object) {
            return self.release_brake();
        }
        let Some(excess) = self.memory.record_writes.checked_sub(UNBRAKED) else { return };
        let until = last + Backoff::REQUEST.delay(excess.into(), object.uid());
        if until > self.now
            && self.can_save()
            && self.record_write(object, finalizer, None).is_some()
        {
            self.memory.in_flight().record_block =
                Some(Block { lifts: false, ..Block::pause(self.now, until) });
            let message = "its record or finalizer keeps being undone, so it is written less \
                           often; look for another release of this operator, or a tool that \
                           resets the object";
            self.warn_once("RecordContested", None, message.into());
        }
    }
}
