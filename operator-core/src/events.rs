//! Queues Kubernetes Events: repeats are counted, and posting is rate-limited and bounded.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use serde_json::{Value, json};

use crate::{backoff::fingerprint, object::Object, redact::truncated, time::Time};

const NOTE_LIMIT: usize = 1024;
const REASON_LIMIT: usize = 128;
/// How many distinct events are remembered, posted or not.
const CAPACITY: usize = 4096;
/// A repeat only raises a count, so it can wait to be batched.
const REPEAT_SPACING: Duration = Duration::from_secs(10);
const OVERALL: Rate = Rate { burst: 100, every: Duration::from_millis(50) };
const NEW_PER_OBJECT: Rate = Rate { burst: 25, every: Duration::from_secs(30) };

/// The object that an event is about.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Subject {
    /// Its `apiVersion`.
    pub api_version: String,
    /// Its `kind`.
    pub kind: String,
    /// Its namespace; `None` if it is cluster-scoped.
    pub namespace: Option<String>,
    /// Its name.
    pub name: String,
    /// Its UID; empty if unknown.
    pub uid: String,
}

impl Subject {
    /// The subject that is `object`.
    pub fn of(object: &Object) -> Self {
        let text = |key| object.part(key).and_then(Value::as_str).unwrap_or_default().to_owned();
        Self {
            api_version: text("apiVersion"),
            kind: text("kind"),
            namespace: object.namespace().map(str::to_owned),
            name: object.name().into(),
            uid: object.uid().into(),
        }
    }
}

/// Something to tell about an object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    /// The object that it is about.
    pub subject: Subject,
    /// `Warning` rather than `Normal`.
    pub warning: bool,
    /// A short CamelCase word.
    pub reason: String,
    /// The text.
    pub message: String,
}

/// An Event to create, or to bring up to date.
#[derive(Clone, Debug)]
pub struct Post {
    /// The Event's namespace.
    pub namespace: String,
    /// The Event's name.
    pub name: String,
    /// Whether it has been posted before.
    pub repeat: bool,
    /// The whole core/v1 Event, which also serves as a merge patch.
    pub event: Value,
}

#[derive(Clone, Copy)]
struct Rate {
    burst: u32,
    every: Duration,
}

impl Rate {
    /// Takes a token from the bucket that is full again at `full_at`, or returns when one is
    /// available.
    fn take(self, full_at: &mut Time, now: Time) -> Result<(), Time> {
        let owed = full_at.since(now).saturating_sub(self.every * (self.burst - 1));
        if !owed.is_zero() {
            return Err(now + owed);
        }
        *full_at = now.max(*full_at) + self.every;
        Ok(())
    }
}

struct Series {
    note: Note,
    first: Time,
    last: Time,
    count: u32,
    posted: Option<Time>,
    queued: bool,
}

/// The events that are waiting or were posted lately.
#[derive(Default)]
pub struct Correlator {
    series: HashMap<u64, Series>,
    queue: BTreeMap<(Time, u64), u64>,
    arrivals: u64,
    overall: Time,
    by_subject: HashMap<u64, Time>,
}

impl Correlator {
    /// Takes a note. Returns `false` if it had to be dropped.
    pub fn add(&mut self, mut note: Note, now: Time) -> bool {
        note.message = truncated(&note.message, NOTE_LIMIT);
        note.reason = truncated(&note.reason, REASON_LIMIT);
        let id = fingerprint(&note);
        if !self.series.contains_key(&id) && !self.admit(&note.subject, now) {
            return false;
        }
        let fresh = Series { note, first: now, last: now, count: 0, posted: None, queued: false };
        let series = self.series.entry(id).or_insert(fresh);
        series.count = series.count.saturating_add(1);
        series.last = now;
        if !std::mem::replace(&mut series.queued, true) {
            self.arrivals += 1;
            let due = series.posted.map_or(now, |posted| posted + REPEAT_SPACING);
            self.queue.insert((due, self.arrivals), id);
        }
        true
    }

    fn admit(&mut self, subject: &Subject, now: Time) -> bool {
        if self.series.len() >= CAPACITY {
            let posted = self.series.iter().filter(|(_, series)| !series.queued);
            let Some((&stalest, _)) = posted.min_by_key(|(_, series)| series.last) else {
                return false;
            };
            self.series.remove(&stalest);
        }
        if self.by_subject.len() >= CAPACITY {
            // Keep only the objects that have used a noticeable part of their rate limit.
            self.by_subject.retain(|_, full_at| full_at.since(now) > NEW_PER_OBJECT.every * 2);
            if self.by_subject.len() >= CAPACITY {
                self.by_subject.clear();
            }
        }
        NEW_PER_OBJECT.take(self.by_subject.entry(fingerprint(subject)).or_default(), now).is_ok()
    }

    /// The next Event to send, or when to ask again. `closing` sends repeats without their wait.
    pub fn next(&mut self, operator: &str, now: Time, closing: bool) -> Result<Post, Option<Time>> {
        let first = self.queue.first_entry().ok_or(None)?;
        if first.key().0 > now && !closing {
            return Err(Some(first.key().0));
        }
        OVERALL.take(&mut self.overall, now)?;
        let id = first.remove();
        let series = self.series.get_mut(&id).ok_or(Some(now))?;
        series.queued = false;
        let repeat = series.posted.replace(now).is_some();
        Ok(post(series, fingerprint((id, series.first, operator)), operator, repeat))
    }
}

fn post(series: &Series, id: u64, operator: &str, repeat: bool) -> Post {
    let Note { subject, warning, reason, message } = &series.note;
    // Events about cluster-scoped objects go in `default`, where kubectl looks for them.
    let namespace = subject.namespace.clone().unwrap_or_else(|| "default".into());
    let stem: String = subject
        .name
        .chars()
        .filter(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'))
        .take(60)
        .collect();
    let stem = Some(stem.trim_matches('-')).filter(|stem| !stem.is_empty()).unwrap_or("event");
    let name = format!("{stem}.{:x}{:08x}", series.first.0, id >> 32);
    let event = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"name": name, "namespace": namespace},
        "involvedObject": {
            "apiVersion": subject.api_version, "kind": subject.kind, "namespace": subject.namespace,
            "name": subject.name, "uid": subject.uid,
        },
        "type": if *warning { "Warning" } else { "Normal" },
        "reason": reason,
        "message": message,
        "count": series.count.min(i32::MAX.unsigned_abs()),
        "firstTimestamp": series.first.to_string(),
        "lastTimestamp": series.last.to_string(),
        "source": {"component": operator},
        "reportingComponent": operator,
    });
    Post { namespace, name, repeat, event }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn note(name: &str, message: &str) -> Note {
        let subject = Subject { name: name.into(), ..Subject::default() };
        Note { subject, warning: true, reason: "Failed".into(), message: message.into() }
    }

    #[test]
    fn repeats_become_one_event_with_a_count() {
        let mut correlator = Correlator::default();
        correlator.add(note("a", "x"), Time(0));
        let first = correlator.next("op", Time(0), false).unwrap();
        assert_eq!(
            (first.namespace.as_str(), &first.event["involvedObject"]["namespace"]),
            ("default", &Value::Null)
        );
        (1..100).for_each(|at| assert!(correlator.add(note("a", "x"), Time(at))));
        assert_eq!(correlator.next("op", Time(100), false).unwrap_err(), Some(Time(10_000)));
        let again = correlator.next("op", Time(10_000), false).unwrap();
        assert_eq!(
            (again.name, again.repeat, &again.event["count"]),
            (first.name, true, &json!(100))
        );
        assert_eq!(correlator.next("op", Time(99_000), false).unwrap_err(), None);
    }

    #[test]
    fn one_noisy_object_does_not_crowd_out_another() {
        let mut correlator = Correlator::default();
        assert_eq!(
            (0..1000).filter(|n| correlator.add(note("noisy", &n.to_string()), Time(0))).count(),
            25
        );
        assert!(correlator.add(note("quiet", "x"), Time(0)));
    }

    #[test]
    fn a_flood_is_bounded_and_paced() {
        let mut correlator = Correlator::default();
        assert_eq!(
            (0..5000).filter(|n| correlator.add(note(&n.to_string(), "x"), Time(0))).count(),
            CAPACITY
        );
        assert_eq!(std::iter::from_fn(|| correlator.next("op", Time(0), false).ok()).count(), 100);
        assert_eq!(
            std::iter::from_fn(|| correlator.next("op", Time(1000), false).ok()).count(),
            20
        );
    }
}
