//! The writes that have had to be made again and again, each with its [`Brake`].
//!
//! A write is known by a *key*: a fingerprint of what it changes. A key has three states:
//!
//! - **Unknown:** the write goes out at once.
//! - **Undone:** the very same write is needed again, although no write of ours has changed its
//!   fields since. So somebody has undone it. It is redone at once a few times, and then less and less often.
//! - **Altered:** the API server has accepted the write, but stored something else. To send it
//!   again would have the same effect, so even the first redo waits.
//!
//! A key is unknown again once its brake is at rest. Any other write has another key and does not
//! wait, so a user's edit is handled at once whatever is being fought over.

use serde_json::Value;

use super::lean::{Lean, idle, push_bounded};
use crate::{
    backoff::{Backoff, fingerprint},
    brake::Brake,
    json::leaves::for_each_leaf,
    time::Time,
};

/// How many earlier writes are remembered, to notice that one of them is needed again.
const RECENT: usize = 5;

/// What a write changes, for the warning.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Subject {
    /// A handler's changes to the status.
    Status,
    /// A handler's changes to the rest of the object.
    Edit,
    /// The SDK's own conditions.
    Conditions,
    /// The record and the finalizer.
    Record,
}

/// The fields that a write changes, as one bit for the hash of each. Two writes that change the same
/// field share a bit. Two others may too, which can only make a redo pass for a new write.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Footprint(u32);

impl Footprint {
    pub(crate) const RECORD: Self = Self(1);
    pub(crate) const CONDITIONS: Self = Self(2);
    /// The bits of the two above stand for nothing else.
    const RESERVED_BITS: u64 = 2;

    pub(crate) fn of(merge_patch: &Value) -> Self {
        let mut bits = 0;
        for_each_leaf(merge_patch, |path, _| {
            // A map and the fields inside it must share a bit, so only the outer keys count.
            let outer_keys = if path.first() == Some(&"metadata") { 3 } else { 1 };
            let hash = fingerprint(&path[..path.len().min(outer_keys)]);
            bits |=
                1 << (Self::RESERVED_BITS + hash % (u64::from(u32::BITS) - Self::RESERVED_BITS));
        });
        Self(bits)
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Recent {
    /// The low half of the write's key.
    key: u32,
    footprint: Footprint,
}

#[derive(Debug, Default)]
pub(crate) struct Redos {
    /// The last writes, of which no later write of ours has changed a field. The newest is first.
    recent: [Recent; RECENT],
    braked: Lean<Vec<Braked>>,
}

#[derive(Debug)]
struct Braked {
    key: u64,
    brake: Brake,
    is_altered: bool,
    owes_warning: Option<Subject>,
}
idle!(Vec<Braked>);

impl Redos {
    pub(crate) fn is_empty(&self) -> bool {
        self.braked.is_empty()
    }

    pub(crate) fn has_altered(&self) -> bool {
        self.braked.iter().any(|braked| braked.is_altered)
    }

    /// The brake of the write with this key, if that write must wait.
    pub(crate) fn engaged(&self, key: u64, now: Time) -> Option<Brake> {
        let brake = self.braked.iter().find(|braked| braked.key == key)?.brake;
        brake.until(now).map(|_| brake)
    }

    /// When the next brake lets go.
    pub(crate) fn next_release(&self, now: Time) -> Option<Time> {
        self.braked.iter().filter_map(|braked| braked.brake.until(now)).min()
    }

    /// The write with this key has been stored.
    pub(crate) fn note_stored(
        &mut self,
        subject: Subject,
        footprint: Footprint,
        key: u64,
        now: Time,
        seed: &str,
    ) {
        let is_redo = self.recent.iter().any(|recent| recent.key == key as u32)
            || self.braked.iter().any(|braked| braked.key == key);
        self.forget_overwritten(footprint);
        self.recent.rotate_right(1);
        self.recent[0] = Recent { key: key as u32, footprint };
        if !is_redo {
            return;
        }
        let braked = self.braked_for(key);
        let has_just_engaged = braked.brake.count_redo(now, seed);
        if has_just_engaged {
            braked.owes_warning = Some(subject);
        }
    }

    /// The subject of a write whose brake has engaged. Each such write is returned once.
    pub(crate) fn take_warning(&mut self) -> Option<Subject> {
        self.braked.if_any()?.iter_mut().find_map(|braked| braked.owes_warning.take())
    }

    /// The API server has not stored the write with this key as it was sent.
    pub(crate) fn note_altered(&mut self, footprint: Footprint, key: u64, now: Time, seed: &str) {
        // If the same write is needed again, nobody has undone it.
        self.forget_overwritten(footprint);
        let braked = self.braked_for(key);
        braked.is_altered = true;
        braked.brake.count_refusal(now, Backoff::ALTERED, seed);
    }

    /// If a write that we ourselves have overwritten is needed again, nobody has undone it.
    fn forget_overwritten(&mut self, Footprint(bits): Footprint) {
        let earlier = std::mem::take(&mut self.recent);
        let untouched =
            earlier.into_iter().filter(|Recent { footprint: Footprint(own), .. }| own & bits == 0);
        for (place, recent) in self.recent.iter_mut().zip(untouched) {
            *place = recent;
        }
    }

    fn braked_for(&mut self, key: u64) -> &mut Braked {
        let known = self.braked.iter().position(|braked| braked.key == key);
        let position = known.unwrap_or_else(|| {
            push_bounded(
                &mut self.braked,
                Braked { key, brake: Brake::default(), is_altered: false, owes_warning: None },
            );
            self.braked.len() - 1
        });
        &mut self.braked[position]
    }

    /// For the command `retry`.
    pub(crate) fn release_all(&mut self) {
        *self = Self::default();
    }

    pub(super) fn rest(&mut self, now: Time) {
        if let Some(braked) = self.braked.if_any() {
            braked.retain(|braked| !braked.brake.is_at_rest(now));
        }
        self.braked.free_if(Vec::is_empty);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const NOW: Time = Time(1_000_000);

    #[test]
    fn the_same_write_again_and_again_is_slowed_and_no_other_write_is() {
        let mut redos = Redos::default();
        let mut warnings = 0;
        for _ in 0..12 {
            redos.note_stored(Subject::Edit, Footprint(4), 7, NOW, "");
            warnings += redos.take_warning().iter().count();
        }
        assert_eq!(warnings, 1);
        assert!(redos.engaged(7, NOW).is_some() && redos.engaged(8, NOW).is_none());
        redos.rest(NOW + Duration::from_secs(3600));
        assert!(redos.is_empty());
    }

    #[test]
    fn a_value_that_our_own_writes_switch_back_and_forth_is_not_slowed() {
        let mut redos = Redos::default();
        for key in [1, 2].repeat(50) {
            redos.note_stored(Subject::Status, Footprint(4), key, NOW, "");
        }
        assert!(redos.is_empty());
    }

    #[test]
    fn two_writes_that_are_undone_in_turn_are_both_slowed() {
        let mut redos = Redos::default();
        for (footprint, key) in [(Footprint(4), 1), (Footprint(8), 2)].repeat(12) {
            redos.note_stored(Subject::Status, footprint, key, NOW, "");
        }
        assert!(redos.engaged(1, NOW).is_some() && redos.engaged(2, NOW).is_some());
    }

    #[test]
    fn an_altered_write_waits_at_once() {
        let mut redos = Redos::default();
        redos.note_altered(Footprint(4), 7, NOW, "");
        assert!(redos.engaged(7, NOW + Duration::from_secs(500)).is_some());
    }
}
