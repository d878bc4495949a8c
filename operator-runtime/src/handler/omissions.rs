//! What a call's reads have left out.
//!
//! A handler lists a `Cache`, makes one child for each object, and calls `sync`. If one object no
//! longer decodes, the list lacks it, and `sync` would prune its child. So each read from memory
//! notes what it had to leave out, and `sync` prunes nothing while there is such a note.

use std::any::TypeId;

use parking_lot::Mutex;

/// The omissions of one call of a handler that has `Children`.
pub(crate) struct Omissions {
    /// A daemon's call goes on for good, so its omissions must end when it has read anew.
    is_daemon: bool,
    /// At most one for each reader.
    noted: Mutex<Vec<Omission>>,
}

struct Omission {
    /// The type of the extractor, such as `Cache<Pod>`.
    reader: TypeId,
    /// Names the object and the cause.
    description: String,
    /// A `sync` has pruned nothing because of it.
    is_reported: bool,
}

impl Omissions {
    pub(crate) fn new(is_daemon: bool) -> Self {
        Self { is_daemon, noted: Mutex::default() }
    }

    /// Notes a read through the extractor `R`, and what it has left out, if anything.
    pub(crate) fn note_read<R: 'static>(&self, left_out: Option<String>) {
        self.note(TypeId::of::<R>(), left_out);
    }

    fn note(&self, reader: TypeId, left_out: Option<String>) {
        let mut noted = self.noted.lock();
        if self.is_daemon {
            noted.retain(|omission| omission.reader != reader || !omission.is_reported);
        }
        if let Some(description) = left_out
            && noted.iter().all(|omission| omission.reader != reader)
        {
            noted.push(Omission { reader, description, is_reported: false });
        }
    }

    /// For `sync`: why the handler's view is partial; `None` if it is complete.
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
