//! Holds the journal against the objects. A record can count against the operator, and never for
//! it.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    time::{Duration, SystemTime},
};

use serde_json::Value;

use super::{
    chaos::Break,
    journal::{Handler, Line, Phase},
    witness::{Witness, is_ready},
};

/// A process that cannot reach the server says only later that it has lost its Lease.
const NOTICE: Duration = Duration::from_secs(5);

/// A deposed process's last write may land after its successor has listed.
const WATCH_LAG: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Offence {
    LostChange,
    StrandedFinalizer,
    WrongUid,
    Repeat,
    Overlap,
    LostChild,
    DoubledChild,
    OrphanedChild,
    NewPassword,
    EarlyReady,
    EndlessWrites,
}

impl Offence {
    pub const ALL: [Self; 11] = [
        Self::LostChange,
        Self::StrandedFinalizer,
        Self::WrongUid,
        Self::Repeat,
        Self::Overlap,
        Self::LostChild,
        Self::DoubledChild,
        Self::OrphanedChild,
        Self::NewPassword,
        Self::EarlyReady,
        Self::EndlessWrites,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::LostChange => "lost changes",
            Self::StrandedFinalizer => "stranded finalizers",
            Self::WrongUid => "writes to a wrong UID",
            Self::Repeat => "unexplained repeats",
            Self::Overlap => "objects handled in two places at once",
            Self::LostChild => "lost children",
            Self::DoubledChild => "doubled children",
            Self::OrphanedChild => "orphaned children",
            Self::NewPassword => "passwords made twice",
            Self::EarlyReady => "objects that were ready early",
            Self::EndlessWrites => "writes at rest",
        }
    }

    /// Whether it may only be work that is still under way.
    pub fn may_heal(self) -> bool {
        matches!(
            self,
            Self::LostChange
                | Self::StrandedFinalizer
                | Self::LostChild
                | Self::DoubledChild
                | Self::EndlessWrites
        )
    }
}

#[derive(Default)]
pub struct Verdict {
    pub findings: Vec<(Offence, String)>,
    /// Handlers that the witness never saw recorded after a success. The run says little about
    /// them.
    pub untried: Vec<Handler>,
    pub summary: String,
    /// When each run succeeded that a crash or a handover then repeated.
    explained: Vec<SystemTime>,
}

pub fn judge(
    journal: &[Line],
    volumes: &[Value],
    forced: &HashSet<String>,
    witness: &Witness,
    breaks: &[Break],
    outages: &[Range<SystemTime>],
) -> Verdict {
    let mut verdict = Verdict::default();
    let mut stories: BTreeMap<&str, Vec<&Line>> = BTreeMap::new();
    journal.iter().for_each(|line| stories.entry(&line.uid).or_default().push(line));
    for story in stories.values() {
        verdict.check_repeats(story, forced, witness, breaks);
        verdict.check_overlaps(story, breaks);
    }
    let lives = stories.len();
    for volume in volumes {
        let story = stories.remove(volume["metadata"]["uid"].as_str().unwrap_or_default());
        verdict.check_present(volume, &story.unwrap_or_default());
    }
    let was_guarded = |uid: &str| !forced.contains(uid) && !witness.finalizer_ignored.contains(uid);
    for (uid, story) in stories.iter().filter(|(uid, _)| was_guarded(uid)) {
        let last_effect =
            story.iter().rfind(|line| line.phase == Phase::Began).map(|line| line.handler);
        // One that went before the finalizer was on has had no effect to clean up.
        let had_effect = story.iter().any(|line| line.handler != Handler::Delete);
        if had_effect
            && (last_effect != Some(Handler::Delete) || !has_succeeded(story, Handler::Delete))
        {
            verdict.findings.push((
                Offence::LostChange,
                format!("{} ({uid}) is gone, and was not cleaned up", story[0].name),
            ));
        }
    }
    verdict.findings.extend(witness.mislabelled.values().map(mislabelled));
    let remade = witness.passwords.iter().filter(|(_, passwords)| passwords.len() > 1);
    verdict.findings.extend(
        remade.map(|(name, all)| (Offence::NewPassword, format!("{name} has had {}", all.len()))),
    );
    verdict.findings.extend(
        witness.ready_early.values().map(|volume| (Offence::EarlyReady, volume.to_string())),
    );
    let successes: Vec<_> = journal.iter().filter(|line| line.phase == Phase::Succeeded).collect();
    verdict.untried = vec![Handler::Create, Handler::Update, Handler::Delete];
    for success in successes.iter().filter(|success| witness.sightings_of(success).next().is_some())
    {
        verdict.untried.retain(|handler| *handler != success.handler);
    }
    let in_flight = verdict.check_lost_records(successes.len(), outages);
    verdict.summary = format!(
        "{} handler runs succeeded for {lives} objects; {} repeats follow a crash or a handover, \
         {in_flight} of them with no outage",
        successes.len(),
        verdict.explained.len()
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
        format!(
            "{} ({}) has the status of {}",
            metadata["name"], metadata["uid"], volume["status"]["uid"]
        ),
    )
}

fn broke_between(
    breaks: &[Break],
    process: u32,
    from: SystemTime,
    to: SystemTime,
    only_freezes: bool,
) -> bool {
    let overlaps = |it: &Break| it.time <= to && it.thawed.unwrap_or(it.time) >= from;
    breaks
        .iter()
        .any(|it| it.process == process && overlaps(it) && (it.thawed.is_some() || !only_freezes))
}

impl Verdict {
    /// Records pile up unwritten during an outage. At other times a crash can lose only the few
    /// that are in flight.
    fn check_lost_records(&mut self, successes: usize, outages: &[Range<SystemTime>]) -> usize {
        let is_calm = |time: &&SystemTime| !outages.iter().any(|outage| outage.contains(*time));
        let in_flight = self.explained.iter().filter(is_calm).count();
        if in_flight > successes / 10 {
            self.findings.push((
                Offence::Repeat,
                format!("{in_flight} repeats are more than were ever in flight; are records kept?"),
            ));
        }
        in_flight
    }
    fn check_present(&mut self, volume: &Value, story: &[&Line]) {
        let (metadata, status) = (&volume["metadata"], &volume["status"]);
        let who = format!("{} ({})", metadata["name"], metadata["uid"]);
        if metadata["deletionTimestamp"].is_string() {
            return self.findings.push((
                Offence::StrandedFinalizer,
                format!("{who} is held by {}", metadata["finalizers"]),
            ));
        }
        let last_effect =
            story.iter().rfind(|line| line.phase == Phase::Began).map(|line| line.size);
        let wanted = &volume["spec"]["size"];
        let is_finished =
            story.iter().any(|line| line.phase == Phase::Succeeded && *wanted == line.size);
        if !has_succeeded(story, Handler::Create)
            || !is_finished
            || last_effect.is_none_or(|size| *wanted != size)
            || status["size"] != *wanted
            || !is_ready(volume)
        {
            let evidence = format!(
                "{who} wants the size {wanted}; the world has {last_effect:?} and its status \
                 {status}"
            );
            self.findings.push((Offence::LostChange, evidence));
        }
    }

    /// A handler that has succeeded runs for the same change again only if its process then ended,
    /// stood still or gave up a Lease, and had not stored its record before that.
    fn check_repeats(
        &mut self,
        story: &[&Line],
        forced: &HashSet<String>,
        witness: &Witness,
        breaks: &[Break],
    ) {
        let mut finished: HashMap<_, &Line> = HashMap::new();
        for line in story {
            let change = line.change();
            // The end of an object that a person freed says nothing of its delete handler.
            let was_recorded = |first: &Line| {
                !(first.handler == Handler::Delete && forced.contains(&first.uid))
                    && witness.sightings_of(first).any(|seen| seen + WATCH_LAG <= line.time)
            };
            match (line.phase, finished.remove(&change)) {
                (Phase::Succeeded, _) => drop(finished.insert(change, line)),
                (Phase::Began, Some(first))
                    if broke_between(
                        breaks,
                        first.process,
                        first.time,
                        line.time + NOTICE,
                        false,
                    ) && !was_recorded(first) =>
                {
                    self.explained.push(first.time)
                }
                (Phase::Began, Some(first)) => {
                    self.findings.push((Offence::Repeat, format!("{line:?} repeats {first:?}")))
                }
                (_, known) => finished.extend(known.map(|first| (change, first))),
            }
        }
    }

    /// An attempt of a frozen process is under way in name only, and one of a killed process has no
    /// end.
    fn check_overlaps(&mut self, story: &[&Line], breaks: &[Break]) {
        for (index, began) in
            story.iter().enumerate().filter(|(_, line)| line.phase == Phase::Began)
        {
            let later = &story[index + 1..];
            let Some(length) = later
                .iter()
                .position(|line| line.process == began.process && line.phase != Phase::Began)
            else {
                continue;
            };
            let other = later[..length].iter().find(|line| line.phase == Phase::Began);
            if let Some(other) = other
                .filter(|other| !broke_between(breaks, began.process, began.time, other.time, true))
            {
                self.findings.push((Offence::Overlap, format!("{other:?} began during {began:?}")));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_handover_excuses_a_repeat_only_if_the_record_had_not_landed() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let line = |second, process, phase| Line {
            time: at(second),
            process,
            handler: Handler::Create,
            phase,
            name: "v".into(),
            uid: "u".into(),
            generation: 1,
            size: 1,
        };
        let story =
            [line(1, 1, Phase::Began), line(2, 1, Phase::Succeeded), line(20, 2, Phase::Began)];
        let findings = |witness: &Witness, breaks: &[Break]| {
            let mut verdict = Verdict::default();
            verdict.check_repeats(&story.each_ref(), &HashSet::new(), witness, breaks);
            verdict.findings.len()
        };
        let (mut witness, crash) =
            (Witness::default(), [Break { process: 1, time: at(10), thawed: None }]);
        assert_eq!((findings(&witness, &[]), findings(&witness, &crash)), (1, 0));
        witness.recorded.insert(("u".into(), Handler::Create, None), vec![(at(2), at(3))]);
        assert_eq!(findings(&witness, &crash), 1);
    }

    #[test]
    fn many_lost_records_are_an_offence_unless_the_server_was_out_of_reach() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let findings = |outage| {
            let mut verdict =
                Verdict { explained: (0..20).map(at).collect(), ..Verdict::default() };
            verdict.check_lost_records(100, &[outage]);
            verdict.findings.len()
        };
        assert_eq!([findings(at(0)..at(9)), findings(at(0)..at(10))], [1, 0]);
    }

    #[test]
    fn a_freeze_counts_until_its_thaw() {
        let at = |second| SystemTime::UNIX_EPOCH + Duration::from_secs(second);
        let freeze = [Break { process: 1, time: at(10), thawed: Some(at(20)) }];
        let excuses = |from, to| broke_between(&freeze, 1, at(from), at(to), true);
        assert_eq!(
            [excuses(1, 9), excuses(9, 11), excuses(11, 19), excuses(21, 30)],
            [false, true, true, false]
        );
    }
}
