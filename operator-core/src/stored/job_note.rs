//! What a parent's record stores about a Job that runs once, so that its outcome outlasts the Job.
//! docs/record.md has the format.

use serde::{Deserialize, Serialize};

use crate::{json::digest::Digest, time::Time};

/// A timer may give the Job of each tick a name of its own. Its earlier ticks never come back, so
/// only this many of their notes are kept.
const MOST_OF_EARLIER_TICKS: usize = 32;
/// A handler may `apply` a Job of a new name for each version. Past this many bytes of notes, the
/// oldest from `apply` go.
const ROOM_FOR_APPLY: usize = 8 * 1024;

/// How the last runs under one name have ended. A *key* is the digest of what tells the runs apart.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct JobNote {
    /// The name that the handler gives the Job, as the record names any child.
    pub name: String,
    /// The timer that has run the Job, if it was a timer.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub timer: Option<String>,
    /// The tick in which that timer has last run it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tick: Option<Time>,
    /// The Job is from `apply`, and not from `once`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub applied: bool,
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

    /// Puts this note at the end of `notes`, in place of the note of the same name, and drops the
    /// oldest notes that may go.
    pub(super) fn add_to(self, notes: &mut Vec<Self>) {
        if notes.contains(&self) {
            return;
        }
        notes.retain(|note| note.name != self.name);
        let is_of_earlier_tick = |note: &Self| {
            note.timer.is_some() && note.timer == self.timer && note.tick != self.tick
        };
        if notes.iter().filter(|note| is_of_earlier_tick(note)).count() >= MOST_OF_EARLIER_TICKS
            && let Some(oldest) = notes.iter().position(is_of_earlier_tick)
        {
            notes.remove(oldest);
        }
        while serde_json::to_vec(notes).is_ok_and(|json| json.len() > ROOM_FOR_APPLY)
            && let Some(oldest) = notes.iter().position(|note| note.applied)
        {
            notes.remove(oldest);
        }
        notes.push(self);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn of_tick(name: String, tick: u64) -> JobNote {
        JobNote {
            name,
            timer: Some("back_up".into()),
            tick: Some(Time(tick)),
            ..JobNote::default()
        }
    }

    #[test]
    fn a_timer_with_a_new_name_for_each_tick_pushes_out_only_its_own_notes() {
        let mut notes = vec![JobNote { name: "migration".into(), ..JobNote::default() }];
        for tick in 0..1000 {
            of_tick(format!("backup-{tick}"), tick).add_to(&mut notes);
        }
        assert_eq!(notes.len(), 1 + MOST_OF_EARLIER_TICKS);
        assert_eq!(notes[0].name, "migration");
    }

    #[test]
    fn the_notes_of_one_tick_all_stay() {
        let mut notes = Vec::new();
        (0..50).for_each(|shard| of_tick(format!("backup-{shard}"), 1).add_to(&mut notes));
        assert_eq!(notes.len(), 50);
    }

    #[test]
    fn notes_from_apply_make_room_for_each_other() {
        let mut notes = vec![JobNote { name: "migration".into(), ..JobNote::default() }];
        for number in 0..1000 {
            let name = format!("job-{number}");
            JobNote { name, applied: true, ..JobNote::default() }.add_to(&mut notes);
        }
        assert!(serde_json::to_vec(&notes).unwrap().len() < ROOM_FOR_APPLY + 100);
        assert_eq!(notes[0].name, "migration");
    }
}
