//! What to do next for a Job that runs once for each key.
//!
//! A *key* says what a run is for, such as a version or a tick. A Job has its key in an annotation,
//! and the parent's record has a [`JobNote`] with the last outcomes. The Jobs that were made under
//! one name are a *series*. The first row that fits decides:
//!
//! | What is known | Step |
//! |---|---|
//! | The note has the key as completed, but a later key's Job has its name | `Wait` for it, and `Note` if it completes |
//! | The note has the key as completed | `Completed` |
//! | The key's Job is running | `Wait` |
//! | The key's Job has ended, and the note does not say so | `Note` that |
//! | The note has the key as failed, and nobody has run `retry` | `Failed` |
//! | The key's Job has failed, and somebody has run `retry` | `Delete` it |
//! | Another key's Job is running, or is being deleted | `Wait` |
//! | Another key's Job has the name that is needed | `Note` its outcome, and `Delete` it |
//! | Otherwise | `Create` |

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Desired, Propagation};
use crate::{
    json::digest::{Digest, DigestKey},
    name::OperatorName,
    object::Object,
    redact::truncated,
    status::conditions,
    stored::job_note::{FailedRun, JobNote},
};

/// The member of a Job's spec that has Kubernetes delete the Job after its end.
pub const TTL: &str = "ttlSecondsAfterFinished";
/// The most bytes of a failed Job's message that go into the record.
const MESSAGE_LIMIT: usize = 200;

/// The annotation on a Job from `once`, as JSON. It is a stored format.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct JobRun {
    /// The name that the handler gave the Job. With a history, the Job's own name is longer.
    pub name: String,
    /// The digest of the key.
    pub key: Digest,
    /// Counts the Jobs of the series. Creation times cannot order Jobs that are a second apart.
    pub number: u64,
}

impl JobRun {
    /// The annotation on `job`, if it has a valid one.
    pub fn on(job: &Object, operator: &OperatorName) -> Option<Self> {
        serde_json::from_str(job.annotation(&operator.job_run())?).ok()
    }

    /// A merge patch for a Job's `metadata` that gives the Job this annotation.
    pub fn to_patch(&self, operator: &OperatorName) -> Value {
        let text = serde_json::json!(self).to_string();
        serde_json::json!({"annotations": {operator.job_run(): text}})
    }
}

/// The digest under which a key is stored. It has no salt, so it outlasts a restore.
pub fn digest_of_key(key: &str) -> Digest {
    DigestKey::default().salted("").of(Some(&key.into()))
}

/// How a Job has ended.
#[derive(Clone, Debug, PartialEq)]
pub enum JobEnd {
    /// It has the condition `Complete`.
    Completed,
    /// It has the condition `Failed`, which says this.
    Failed(String),
}

impl JobEnd {
    /// `None` while the Job is running or suspended.
    pub fn of(job: &Object) -> Option<Self> {
        let condition = |kind| {
            conditions::find(job.part("status"), kind).filter(|found| found["status"] == "True")
        };
        if let Some(failed) = condition("Failed") {
            let parts = ["reason", "message"].map(|field| failed[field].as_str());
            let parts: Vec<_> = parts.into_iter().flatten().collect();
            return Some(Self::Failed(truncated(&parts.join(": "), MESSAGE_LIMIT)));
        }
        condition("Complete").map(|_| Self::Completed)
    }

    /// `note` once it says that the Job with this UID, which ran for `key`, has ended like this.
    pub fn added_to(&self, note: &JobNote, key: Digest, uid: &str) -> JobNote {
        let mut note = note.clone();
        match self {
            Self::Completed => {
                note.completed = Some(key);
                note.failed = None;
            }
            Self::Failed(_) if note.failed.as_ref().is_some_and(|failed| failed.uid == uid) => {}
            Self::Failed(message) => {
                let message = message.clone();
                note.failed = Some(FailedRun { key, uid: uid.into(), message, retry: false });
            }
        }
        note
    }
}

/// Whether `apply` has to remember this desired Job, since Kubernetes will delete it.
pub fn has_ttl_and_name(job: &Desired<'_>) -> bool {
    job.meta("name").is_some() && job.has_in_spec(TTL)
}

/// How to delete a Job that makes way for another. Pods that still run must be gone first, or two
/// runs would overlap.
pub fn propagation(job: &Object) -> Propagation {
    let status = job.part("status").unwrap_or(&Value::Null);
    let has_pods = ["active", "terminating"].iter().any(|count| status[count].as_u64() > Some(0));
    if has_pods { Propagation::Foreground } else { Propagation::Background }
}

/// One Job of a series.
#[derive(Clone, Debug)]
pub struct SeriesJob {
    /// The Job.
    pub job: Object,
    /// Its annotation. A Job that an earlier release has made with `apply` has none.
    pub run: Option<JobRun>,
}

/// The next thing to do for one key.
#[derive(Debug)]
pub enum Step<'a> {
    /// The key's Job has completed, and the record says so.
    Completed,
    /// The key's Job has failed with this message, and the record says so.
    Failed(&'a str),
    /// Wait until this Job has ended, or is gone.
    Wait(&'a SeriesJob),
    /// Store this note.
    Note(JobNote),
    /// Delete this Job, which has ended.
    Delete(&'a SeriesJob),
    /// Create the key's Job.
    Create,
}

/// Decides by the table at the top of the file. `name` is the name that the key's Job is to have.
pub fn next_step<'a>(
    key: Digest,
    name: &str,
    note: &'a JobNote,
    series: &'a [SeriesJob],
) -> Step<'a> {
    if note.completed == Some(key) {
        // The key has changed and changed back, as when a user regrets an upgrade in mid-migration.
        let later = series.iter().find(|it| it.job.name() == name);
        let Some((later, run)) = later.and_then(|it| Some((it, it.run.as_ref()?))) else {
            return Step::Completed;
        };
        return match JobEnd::of(&later.job) {
            _ if run.key == key => Step::Completed,
            None => Step::Wait(later),
            Some(end @ JobEnd::Completed) => {
                Step::Note(end.added_to(note, run.key, later.job.uid()))
            }
            Some(JobEnd::Failed(_)) => Step::Completed,
        };
    }
    let failed = note.failed.as_ref().filter(|failed| failed.key == key);
    let own = series.iter().find(|it| it.run.as_ref().is_some_and(|run| run.key == key));
    if let Some(own) = own {
        let Some(end) = JobEnd::of(&own.job) else { return Step::Wait(own) };
        let noted = end.added_to(note, key, own.job.uid());
        if noted != *note {
            return Step::Note(noted);
        }
    }
    if let Some(failed) = failed
        && !failed.retry
    {
        return Step::Failed(&failed.message);
    }
    if let Some(busy) =
        series.iter().find(|it| it.job.is_deleting() || JobEnd::of(&it.job).is_none())
    {
        return Step::Wait(busy);
    }
    let Some(in_the_way) = own.or(series.iter().find(|it| it.job.name() == name)) else {
        return Step::Create;
    };
    // The key has changed before anybody saw that Job complete. It may change back.
    if let Some(run) = &in_the_way.run
        && JobEnd::of(&in_the_way.job) == Some(JobEnd::Completed)
        && note.completed != Some(run.key)
    {
        return Step::Note(JobEnd::Completed.added_to(note, run.key, in_the_way.job.uid()));
    }
    Step::Delete(in_the_way)
}

/// The Jobs of a series that have ended and are not among the last `keep`. The Job of `key` is
/// always kept.
pub fn surplus(series: &[SeriesJob], key: Digest, keep: usize) -> Vec<&SeriesJob> {
    let mut ended: Vec<_> = series.iter().filter(|it| JobEnd::of(&it.job).is_some()).collect();
    ended.retain(|it| !it.job.is_deleting());
    ended.sort_by_key(|it| it.run.as_ref().map(|run| (run.key == key, run.number)));
    ended.truncate(ended.len().saturating_sub(keep));
    ended
}
