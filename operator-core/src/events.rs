//! Decides which Kubernetes Events to post, when, and in which namespace. The runtime adds each
//! note to a [`Correlator`], and sends the [`Post`]s that come out of it.
//!
//! A handler that fails in a loop reports the same [`Note`] again and again. As in client-go, equal
//! notes form a *series*, which is one Event whose `count` rises. There are two rate limits. The
//! first is on each object's new series, so that a noisy object cannot crowd out the others. The
//! second is on all posts together. Memory is bounded: a note for which there is no room is
//! dropped.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

use k8s_openapi::{
    api::core::v1::{Event, EventSource, ObjectReference},
    apimachinery::pkg::apis::meta::v1::{self as meta, ObjectMeta},
    jiff::Timestamp,
};
use serde_json::{Value, json};

use crate::{
    backoff::fingerprint,
    object::Object,
    redact::truncated,
    time::{Skew, Time},
};

/// The most bytes of an Event's message and of its reason. Longer texts are cut.
const MESSAGE_LIMIT: usize = 1024;
const REASON_LIMIT: usize = 128;
/// How many characters of the object's name are used in an Event's name.
const NAME_PREFIX_LIMIT: usize = 60;
/// How many series are remembered, posted or not, and for how many objects a rate is tracked.
const CAPACITY: usize = 4096;
/// The least time between two posts of a series. A repeat only raises a count, so it can wait.
const REPEAT_SPACING: Duration = Duration::from_secs(10);
/// The limit on all posts together.
const OVERALL: Rate = Rate { burst: 100, every: Duration::from_millis(50) };
/// The limit on new series about one object.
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
        Self {
            api_version: text_field(object, "apiVersion"),
            kind: text_field(object, "kind"),
            namespace: object.namespace().map(str::to_owned),
            name: object.name().into(),
            uid: object.uid().into(),
        }
    }
}

fn text_field(object: &Object, key: &str) -> String {
    object.part(key).and_then(Value::as_str).unwrap_or_default().to_owned()
}

/// Something to tell about an object.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Note {
    /// The object that the note is about.
    pub subject: Subject,
    /// Whether the Event's type is `Warning`, and not `Normal`.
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
    /// Whether the Event has been posted before, so that a patch should be tried first.
    pub repeat: bool,
    /// The whole core/v1 Event, which also serves as a merge patch.
    pub event: Value,
}

/// A token bucket. It has room for `burst` tokens, and `every` is the time in which it gains one.
#[derive(Clone, Copy)]
struct Rate {
    burst: u32,
    every: Duration,
}

impl Rate {
    /// Takes a token, or returns the time at which there will be a token. A bucket's whole state is
    /// `full_at`, the time at which it will be full again.
    fn take(self, full_at: &mut Time, now: Time) -> Result<(), Time> {
        // The bucket has a token as soon as no more than `burst - 1` tokens are missing.
        let wait = full_at.since(now).saturating_sub(self.every * (self.burst - 1));
        if !wait.is_zero() {
            return Err(now + wait);
        }
        *full_at = now.max(*full_at) + self.every;
        Ok(())
    }
}

/// All occurrences of one note.
struct Series {
    note: Note,
    first_seen: Time,
    last_seen: Time,
    count: i32,
    /// When the series was last handed out to be posted.
    posted_at: Option<Time>,
    /// The series has occurrences that are not posted yet, and so has a place in the queue.
    is_queued: bool,
}

/// A place in the queue. The earliest `due` comes first, and then the earliest `arrival`.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    due: Time,
    arrival: u64,
}

/// The Events that wait to be posted, or were posted lately.
#[derive(Default)]
pub struct Correlator {
    /// Each series by its ID, which is the fingerprint of its note.
    series: HashMap<u64, Series>,
    /// The IDs of the series that wait to be posted.
    queue: BTreeMap<Place, u64>,
    /// How many times a series has been queued. It gives each [`Place`] its `arrival`.
    arrivals: u64,
    /// When the bucket of [`OVERALL`] will be full again.
    overall_full_at: Time,
    /// When each bucket of [`NEW_PER_OBJECT`] will be full again, by the fingerprint of the
    /// subject.
    subject_full_at: HashMap<u64, Time>,
}

impl Correlator {
    /// Queues a note. Returns `false` if the note had to be dropped.
    pub fn add(&mut self, mut note: Note, now: Time) -> bool {
        note.message = truncated(&note.message, MESSAGE_LIMIT);
        note.reason = truncated(&note.reason, REASON_LIMIT);
        let id = fingerprint(&note);
        if !self.series.contains_key(&id) {
            if self.take_token_for(&note.subject, now).is_err() {
                return false;
            }
            if self.series.len() >= CAPACITY {
                let Some(stalest) = self.stalest_posted_series() else { return false };
                self.series.remove(&stalest);
            }
        }

        let series = self.series.entry(id).or_insert(Series {
            note,
            first_seen: now,
            last_seen: now,
            count: 0,
            posted_at: None,
            is_queued: false,
        });
        series.count = series.count.saturating_add(1);
        series.last_seen = now;
        if !series.is_queued {
            series.is_queued = true;
            self.arrivals += 1;
            let due = series.posted_at.map_or(now, |posted_at| posted_at + REPEAT_SPACING);
            self.queue.insert(Place { due, arrival: self.arrivals }, id);
        }
        true
    }

    /// The ID of the series that has not occurred for longest, among those with nothing left to
    /// post; `None` if every series waits to be posted.
    fn stalest_posted_series(&self) -> Option<u64> {
        let posted = self.series.iter().filter(|(_, series)| !series.is_queued);
        posted.min_by_key(|(_, series)| series.last_seen).map(|(id, _)| *id)
    }

    /// Counts a new series against its object's rate limit. If the limit is reached, the error is
    /// the time at which there is room again.
    fn take_token_for(&mut self, subject: &Subject, now: Time) -> Result<(), Time> {
        if self.subject_full_at.len() >= CAPACITY {
            // An object whose bucket is forgotten starts again with a full bucket. So first forget
            // the buckets that are within two tokens of full, where that changes little.
            self.subject_full_at.retain(|_, full_at| full_at.since(now) > NEW_PER_OBJECT.every * 2);
            if self.subject_full_at.len() >= CAPACITY {
                self.subject_full_at.clear();
            }
        }
        let full_at = self.subject_full_at.entry(fingerprint(subject)).or_default();
        NEW_PER_OBJECT.take(full_at, now)
    }

    /// The next Event to send. If none may be sent now, the error has the time at which to ask
    /// again, or `None` if the queue is empty.
    ///
    /// `is_closing` says that the operator is shutting down. A repeat is then sent without the
    /// usual pause since the last post of its series. `now` is on the steady clock, which never
    /// jumps, and `skew` turns the Event's times into those of the wall clock.
    pub fn next(
        &mut self,
        operator: &str,
        now: Time,
        skew: Skew,
        is_closing: bool,
    ) -> Result<Post, Option<Time>> {
        let Some(first) = self.queue.first_entry() else { return Err(None) };
        let due = first.key().due;
        if due > now && !is_closing {
            return Err(Some(due));
        }
        OVERALL.take(&mut self.overall_full_at, now).map_err(Some)?;
        let id = first.remove();
        // A queued series is never forgotten, so the lookup succeeds.
        let Some(series) = self.series.get_mut(&id) else { return Err(Some(now)) };

        let post = series.to_post(id, operator, skew);
        series.is_queued = false;
        series.posted_at = Some(now);
        Ok(post)
    }
}

impl Series {
    fn to_post(&self, id: u64, operator: &str, skew: Skew) -> Post {
        let Note { subject, warning, reason, message } = &self.note;
        // Events about cluster-scoped objects go in `default`, where kubectl looks for them.
        let namespace = subject.namespace.clone().unwrap_or_else(|| "default".into());
        let name = self.event_name(id, operator);
        let event = Event {
            metadata: ObjectMeta {
                name: Some(name.clone()),
                namespace: Some(namespace.clone()),
                ..ObjectMeta::default()
            },
            involved_object: ObjectReference {
                api_version: Some(subject.api_version.clone()),
                kind: Some(subject.kind.clone()),
                namespace: subject.namespace.clone(),
                name: Some(subject.name.clone()),
                uid: Some(subject.uid.clone()),
                ..ObjectReference::default()
            },
            type_: Some(if *warning { "Warning" } else { "Normal" }.into()),
            reason: Some(reason.clone()),
            message: Some(message.clone()),
            count: Some(self.count),
            first_timestamp: Some(timestamp(skew.to_wall(self.first_seen))),
            last_timestamp: Some(timestamp(skew.to_wall(self.last_seen))),
            source: Some(EventSource { component: Some(operator.into()), host: None }),
            reporting_component: Some(operator.into()),
            ..Event::default()
        };
        Post { namespace, name, repeat: self.posted_at.is_some(), event: json!(event) }
    }

    /// A name that is the same for each post of the series. It begins with the object's name, less
    /// the characters that an Event's name cannot have, such as the colon of `system:node`.
    fn event_name(&self, id: u64, operator: &str) -> String {
        let object_name = self.note.subject.name.chars();
        let valid = object_name.filter(|c| matches!(c, 'a'..='z' | '0'..='9' | '-'));
        let prefix: String = valid.take(NAME_PREFIX_LIMIT).collect();
        let prefix = match prefix.trim_matches('-') {
            "" => "event",
            prefix => prefix,
        };
        // Half of the hash is enough to tell apart the series that began in the same millisecond.
        let hash = fingerprint((id, self.first_seen, operator)) >> 32;
        format!("{prefix}.{:x}{hash:08x}", self.first_seen.0)
    }
}

fn timestamp(time: Time) -> meta::Time {
    let second = i64::try_from(time.0 / 1000).unwrap_or(i64::MAX);
    meta::Time(Timestamp::from_second(second).unwrap_or(Timestamp::MAX))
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
        let first = correlator.next("op", Time(0), Skew(0), false).unwrap();
        assert_eq!(
            (first.namespace.as_str(), &first.event["involvedObject"]["namespace"]),
            ("default", &Value::Null)
        );
        for at in 1..100 {
            assert!(correlator.add(note("a", "x"), Time(at)));
        }
        assert_eq!(
            correlator.next("op", Time(100), Skew(0), false).unwrap_err(),
            Some(Time(10_000))
        );
        let again = correlator.next("op", Time(10_000), Skew(0), false).unwrap();
        assert_eq!(
            (again.name, again.repeat, &again.event["count"]),
            (first.name, true, &json!(100))
        );
        assert_eq!(correlator.next("op", Time(99_000), Skew(0), false).unwrap_err(), None);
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
        assert_eq!(
            std::iter::from_fn(|| correlator.next("op", Time(0), Skew(0), false).ok()).count(),
            100
        );
        assert_eq!(
            std::iter::from_fn(|| correlator.next("op", Time(1000), Skew(0), false).ok()).count(),
            20
        );
    }
}
