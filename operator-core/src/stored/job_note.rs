//! What a parent's record stores about a Job that runs once, so that its outcome outlasts the Job.
//! docs/record.md has the format.

use serde::{Deserialize, Serialize};

use crate::json::digest::Digest;

/// A timer may give the Job of each tick a name of its own. Its earlier ticks never come back, so
/// only this many of its notes are kept.
const MOST_FOR_A_TIMER: usize = 32;

/// How the last runs under one name have ended. A *key* is the digest of what tells the runs apart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobNote {
    /// The name that the handler gives the Job, as the record names any child.
    pub name: String,
    /// The timer that has run the Job, if it was a timer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timer: Option<String>,
    /// The last key whose Job has completed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub completed: Option<Digest>,
    /// The last run, if it has failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failed: Option<FailedRun>,
}

/// A run whose Job has failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FailedRun {
    /// Its key.
    pub key: Digest,
    /// The UID of its Job.
    pub uid: String,
    /// What the Job's condition `Failed` said.
    pub message: String,
    /// A person has run `retry` since, so the key may run again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub retry: bool,
}

impl JobNote {
    pub(super) fn retry(&mut self) {
        if let Some(failed) = &mut self.failed {
            failed.retry = true;
        }
    }

    /// Puts this note at the end of `notes`, in place of the note of the same name.
    pub(super) fn add_to(self, notes: &mut Vec<Self>) {
        notes.retain(|note| note.name != self.name);
        let is_of_same_timer = |note: &Self| note.timer.is_some() && note.timer == self.timer;
        if notes.iter().filter(|note| is_of_same_timer(note)).count() >= MOST_FOR_A_TIMER
            && let Some(oldest) = notes.iter().position(is_of_same_timer)
        {
            notes.remove(oldest);
        }
        notes.push(self);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_timer_with_a_new_name_for_each_tick_pushes_out_only_its_own_notes() {
        let mut notes = vec![JobNote { name: "migration".into(), ..JobNote::default() }];
        for tick in 0..1000 {
            let timer = Some("back_up".into());
            JobNote { name: format!("backup-{tick}"), timer, ..JobNote::default() }
                .add_to(&mut notes);
        }
        assert_eq!(notes.len(), 1 + MOST_FOR_A_TIMER);
        assert_eq!([&notes[0].name, &notes[MOST_FOR_A_TIMER].name], ["migration", "backup-999"]);
    }
}
