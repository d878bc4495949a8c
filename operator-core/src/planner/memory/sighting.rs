//! Which states of the object this process has seen, and what it owes the object for that alone.

use crate::resource::Version;

/// How the object came to this process.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Arrival {
    /// It was created, or began to match, while this process was running.
    #[default]
    Later,
    /// It was in the first list. A change by somebody else leads to `ChangedSinceStart`.
    AtStart,
    /// It was in the first list, and somebody else has changed it since.
    ChangedSinceStart,
}

#[derive(Debug, Default)]
pub(crate) struct Sighting {
    arrival: Arrival,
    /// The last version that we saw or wrote. Any other version is somebody else's change.
    version: Option<Version>,
    has_had_a_pass: bool,
    /// The `on::resume` handlers have yet to be made due.
    owes_resume: bool,
    /// Somebody else has changed the object since it was last known to decode.
    may_not_decode: bool,
}

impl Sighting {
    pub(super) fn new(existed_at_start: bool) -> Self {
        let arrival = if existed_at_start { Arrival::AtStart } else { Arrival::Later };
        Self { arrival, owes_resume: existed_at_start, ..Self::default() }
    }

    /// Notes a state of the object. Returns whether somebody else has made that state.
    pub(crate) fn see(&mut self, version: Version) -> bool {
        let before = self.version.replace(version);
        if before == Some(version) {
            return false;
        }
        if before.is_some() && self.arrival == Arrival::AtStart {
            self.arrival = Arrival::ChangedSinceStart;
        }
        self.may_not_decode = true;
        true
    }

    /// Notes a state that is no news, such as the reply to our own write.
    pub(crate) fn know(&mut self, version: Version) {
        self.version = Some(version);
    }

    pub(crate) fn existed_at_start(&self) -> bool {
        self.arrival != Arrival::Later
    }

    /// Whether the object was in the first list, and nobody else has changed it since.
    pub(crate) fn is_as_at_start(&self) -> bool {
        self.arrival == Arrival::AtStart
    }

    /// Returns `true` once.
    pub(crate) fn take_first_pass(&mut self) -> bool {
        !std::mem::replace(&mut self.has_had_a_pass, true)
    }

    pub(crate) fn owes_resume(&self) -> bool {
        self.owes_resume
    }

    pub(crate) fn note_resumed(&mut self) {
        self.owes_resume = false;
    }

    /// Returns `true` once after each change by somebody else.
    pub(crate) fn take_may_not_decode(&mut self) -> bool {
        std::mem::take(&mut self.may_not_decode)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_own_write_is_no_change_and_anothers_is() {
        let mut sighting = Sighting::new(true);
        assert!(sighting.see(Version::parse("1")));
        sighting.know(Version::parse("2"));
        assert!(!sighting.see(Version::parse("2")));
        assert!(sighting.is_as_at_start());
        assert!(sighting.see(Version::parse("3")));
        assert!(!sighting.is_as_at_start() && sighting.existed_at_start());
    }
}
