//! Keeps `Children::sync` from pruning after a handler has read an incomplete set of objects.
//!
//! A handler lists a `Cache`, makes one child for each object, and calls `sync`. If one object no
//! longer decodes, the list lacks it, and `sync` would prune its child. So `Cache`, `Index` and
//! `Refs` note here what they had to leave out (an *omission*), and `sync` prunes nothing while
//! there is such a note. A kind whose CRD is missing is an omission too, unless it is optional.

use std::any::TypeId;

use parking_lot::Mutex;

/// The omissions of one call of a handler that has `Children`.
pub(crate) struct Omissions {
    /// Whether the handler is a daemon. An omission normally lasts until the end of the call, but a
    /// daemon is one endless call, and would never prune again. Once a `sync` has reported the
    /// omission, the daemon's next read through that extractor clears it.
    is_daemon: bool,
    /// At most one omission for each type of extractor.
    noted: Mutex<Vec<Omission>>,
}

struct Omission {
    /// The type of the extractor, such as `Cache<Pod>`.
    extractor: TypeId,
    /// The text that names the object that was left out, and the cause.
    description: String,
    /// A `sync` has already skipped its pruning because of this omission.
    is_reported: bool,
}

impl Omissions {
    pub(crate) fn new(is_daemon: bool) -> Self {
        Self { is_daemon, noted: Mutex::default() }
    }

    /// Notes a read through the extractor `R`. `left_out` describes an object that the read has
    /// left out, and is `None` if the read was complete.
    pub(crate) fn note_read<R: 'static>(&self, left_out: Option<String>) {
        self.note(TypeId::of::<R>(), left_out);
    }

    fn note(&self, extractor: TypeId, left_out: Option<String>) {
        let mut noted = self.noted.lock();
        if self.is_daemon {
            noted.retain(|omission| omission.extractor != extractor || !omission.is_reported);
        }
        if let Some(description) = left_out
            && noted.iter().all(|omission| omission.extractor != extractor)
        {
            noted.push(Omission { extractor, description, is_reported: false });
        }
    }

    /// Describes the first omission, or returns `None` if every read was complete. `sync` calls
    /// this before it prunes, so every omission then counts as reported.
    pub(crate) fn report(&self) -> Option<String> {
        let mut noted = self.noted.lock();
        for omission in noted.iter_mut() {
            omission.is_reported = true;
        }
        noted.first().map(|omission| omission.description.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_omission_lasts_for_the_call_but_for_a_daemon_only_until_it_reads_anew() {
        for is_daemon in [false, true] {
            let omissions = Omissions::new(is_daemon);
            omissions.note_read::<u8>(Some("a".into()));
            omissions.note_read::<u8>(None);
            assert_eq!(omissions.report().as_deref(), Some("a"));
            omissions.note_read::<u16>(None);
            assert_eq!(omissions.report().as_deref(), Some("a"));
            omissions.note_read::<u8>(None);
            assert_eq!(omissions.report().is_none(), is_daemon);
        }
    }
}
