//! Holds the journal against the objects. It reads no record: it trusts nothing that the operator keeps.

use std::{
    collections::{BTreeMap, HashMap},
    time::{Duration, SystemTime},
};

use serde_json::Value;

use super::{
    chaos::Break,
    journal::{Handler, Line, Phase},
    users::Users,
};

/// A process that cannot reach the server says only later that it has lost its Lease.
const NOTICE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offence {
    LostChange,
    StrandedFinalizer,
    WrongUid,
    Repeat,
    Overlap,
}

impl Offence {
    pub const ALL: [Self; 5] =
        [Self::LostChange, Self::StrandedFinalizer, Self::WrongUid, Self::Repeat, Self::Overlap];

    pub fn name(self) -> &'static str {
        match self {
            Self::LostChange => "lost changes",
            Self::StrandedFinalizer => "stranded finalizers",
            Self::WrongUid => "writes to a wrong UID",
            Self::Repeat => "unexplained repeats",
            Self::Overlap => "objects handled in two places at once",
        }
    }

    /// Whether it may only be work that is still under way.
    pub fn may_heal(self) -> bool {
        matches!(self, Self::LostChange | Self::StrandedFinalizer)
    }
}

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<(Offence, String)>,
    pub successes: usize,
    pub summary: String,
    explained: usize,
}

pub fn judge(journal: &[Line], volumes: &[Value], users: &Users, breaks: &[Break]) -> Verdict {
    let mut verdict = Verdict::default();
    let mut stories: BTreeMap<&str, Vec<&Line>> = BTreeMap::new();
    journal.iter().for_each(|line| stories.entry(&line.uid).or_default().push(line));
    for story in stories.values() {
        verdict.check_repeats(story, breaks);
        verdict.check_overlaps(story, breaks);
    }
    let lives = stories.len();
    for volume in volumes {
        let story = stories.remove(volume["metadata"]["uid"].as_str().unwrap_or_default());
        verdict.check_present(volume, &story.unwrap_or_default());
    }
    for (uid, story) in stories.iter().filter(|(uid, _)| !users.forced.contains(**uid)) {
        let last_effect = story.iter().rfind(|line| line.phase == Phase::Began).map(|line| line.handler);
        if last_effect != Some(Handler::Delete) || !has_succeeded(story, Handler::Delete) {
            verdict.findings.push((
                Offence::LostChange,
                format!("{} ({uid}) is gone, and was not cleaned up", story[0].name),
            ));
        }
    }
    verdict.findings.extend(users.mislabelled.values().map(mislabelled));
    verdict.successes = journal.iter().filter(|line| line.phase == Phase::Succeeded).count();
    verdict.summary = format!(
        "{} handler runs succeeded for {lives} objects; {} repeats follow a crash or a handover",
        verdict.successes, verdict.explained
    );
    verdict
}

fn has_succeeded(story: &[&Line], handler: Handler) -> bool {
    story.iter().any(|line| line.handler == handler && line.phase == Phase::Succeeded)
}

fn mislabelled(volume: &Value) -> (Offence, String) {
    let metadata = &volume["metadata"];
    (
        Offence::WrongUid,
        format!("{} ({}) has the status of {}", metadata["name"], metadata["uid"], volume["status"]["uid"]),
    )
}

fn broke_between(
    breaks: &[Break],
    process: u32,
    from: SystemTime,
    to: SystemTime,
    only_freezes: bool,
) -> bool {
    breaks
        .iter()
        .any(|it| it.process == process && (from..=to).contains(&it.time) && (it.is_freeze || !only_freezes))
}

impl Verdict {
    fn check_present(&mut self, volume: &Value, story: &[&Line]) {
        let (metadata, status) = (&volume["metadata"], &volume["status"]);
        let who = format!("{} ({})", metadata["name"], metadata["uid"]);
        if status["uid"].is_string() && status["uid"] != metadata["uid"] {
            self.findings.push(mislabelled(volume));
        }
        if metadata["deletionTimestamp"].is_string() {
            return self
                .findings
                .push((Offence::StrandedFinalizer, format!("{who} is held by {}", metadata["finalizers"])));
        }
        let last_effect = story.iter().rfind(|line| line.phase == Phase::Began).map(|line| line.size);
        let wanted = &volume["spec"]["size"];
        let is_finished = story.iter().any(|line| line.phase == Phase::Succeeded && *wanted == line.size);
        if !has_succeeded(story, Handler::Create)
            || !is_finished
            || last_effect.is_none_or(|size| *wanted != size)
            || status["size"] != *wanted
        {
            let evidence = format!(
                "{who} wants the size {wanted}; the world has {last_effect:?} and its status {}",
                status["size"]
            );
            self.findings.push((Offence::LostChange, evidence));
        }
    }

    /// A handler that has succeeded runs for the same change again only if its process then ended,
    /// stood still or gave up a Lease.
    fn check_repeats(&mut self, story: &[&Line], breaks: &[Break]) {
        let mut finished: HashMap<_, &Line> = HashMap::new();
        for line in story {
            let change = (line.handler, (line.handler == Handler::Update).then_some(line.generation));
            match (line.phase, finished.remove(&change)) {
                (Phase::Succeeded, _) => drop(finished.insert(change, line)),
                (Phase::Began, Some(first))
                    if broke_between(breaks, first.process, first.time, line.time + NOTICE, false) =>
                {
                    self.explained += 1
                }
                (Phase::Began, Some(first)) => {
                    self.findings.push((Offence::Repeat, format!("{line:?} repeats {first:?}")))
                }
                (_, known) => finished.extend(known.map(|first| (change, first))),
            }
        }
    }

    /// An attempt of a frozen process is under way in name only, and one of a killed process has no end.
    fn check_overlaps(&mut self, story: &[&Line], breaks: &[Break]) {
        for (index, began) in story.iter().enumerate().filter(|(_, line)| line.phase == Phase::Began) {
            let later = &story[index + 1..];
            let Some(length) =
                later.iter().position(|line| line.process == began.process && line.phase != Phase::Began)
            else {
                continue;
            };
            let other = later[..length].iter().find(|line| line.phase == Phase::Began);
            if let Some(other) =
                other.filter(|other| !broke_between(breaks, began.process, began.time, other.time, true))
            {
                self.findings.push((Offence::Overlap, format!("{other:?} began during {began:?}")));
            }
        }
    }
}
