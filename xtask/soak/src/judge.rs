//! Compares the journal with the Volumes that exist, and with what the witness saw.
//!
//! Only the journal can prove that a handler has run. The operator's own record is used only
//! against the operator, to prove that a repeat was needless.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use kube::ResourceExt;
use serde_json::json;

use super::{
    journal::{Change, Handler, Line, Phase},
    offence::{Finding, Offence},
    replicas::Interruption,
    volume::Volume,
    witness::Witness,
};

/// A replica that cannot reach the server may log the loss of its Lease this long after another
/// replica has taken over.
const LEASE_LOSS_DELAY: Duration = Duration::from_secs(5);

/// The old leader's last write may land after the new leader has listed. The new leader's watch
/// then gets this long to deliver that write.
const WATCH_LAG: Duration = Duration::from_secs(1);

/// All that is known of a run.
pub struct Evidence<'a> {
    pub journal: &'a [Line],
    /// The Volumes that exist now.
    pub volumes: &'a [Volume],
    /// The UIDs of the Volumes whose finalizer a user removed.
    pub forced: &'a HashSet<String>,
    pub witness: &'a Witness,
    pub interruptions: &'a [Interruption],
    /// The spans of time in which records could not be stored.
    pub outages: &'a [Range<SystemTime>],
}

pub struct Verdict {
    pub findings: Vec<Finding>,
    /// The handlers for which the witness never saw a success recorded. The check for repeats
    /// proves little about those handlers.
    pub never_recorded: Vec<Handler>,
    pub summary: String,
}

/// The journal's lines for one UID, from the earliest to the latest.
type History<'a> = [&'a Line];

pub fn judge(evidence: &Evidence) -> Result<Verdict> {
    let mut histories: BTreeMap<&str, Vec<&Line>> = BTreeMap::new();
    for line in evidence.journal {
        histories.entry(&line.uid).or_default().push(line);
    }
    let objects = histories.len();

    let mut findings = Vec::new();
    let mut excused = Vec::new();
    for history in histories.values() {
        for repeat in repeats(history) {
            if is_excused(&repeat, evidence) {
                excused.push(repeat.success.time);
            } else {
                let Repeat { success, again } = repeat;
                findings.push(Offence::Repeat.because(format!("{again:?} repeats {success:?}")));
            }
        }
        findings.extend(overlaps(history, evidence.interruptions));
        findings.extend(lost_result(history, evidence));
    }
    for volume in evidence.volumes {
        let history = histories.remove(volume.require_uid()?).unwrap_or_default();
        findings.extend(check_existing(volume, &history)?);
    }
    // The histories that remain are those of Volumes that are gone.
    for (uid, history) in &histories {
        findings.extend(check_gone(uid, history, evidence));
    }
    findings.extend(evidence.witness.findings());

    let successes: Vec<_> =
        evidence.journal.iter().filter(|line| line.phase == Phase::Succeeded).collect();
    let outside_outages = count_outside(&excused, evidence.outages);
    findings.extend(check_share_of_repeats(outside_outages, successes.len()));
    let summary = format!(
        "{} handler runs succeeded for {objects} objects; {} repeats follow a crash or a handover, \
         {outside_outages} of them with no outage",
        successes.len(),
        excused.len()
    );
    Ok(Verdict { findings, never_recorded: never_recorded(&successes, evidence.witness), summary })
}

/// A handler began again for a change for which it had already succeeded.
struct Repeat<'a> {
    success: &'a Line,
    again: &'a Line,
}

/// Pairs each success with the next call for the same change, if there is such a call.
fn repeats<'a>(history: &History<'a>) -> Vec<Repeat<'a>> {
    let mut successes: HashMap<Change, &Line> = HashMap::new();
    let mut repeats = Vec::new();
    for &line in history {
        match line.phase {
            Phase::Succeeded => {
                successes.insert(line.change(), line);
            }
            Phase::Began => {
                if let Some(success) = successes.remove(&line.change()) {
                    repeats.push(Repeat { success, again: line });
                }
            }
            Phase::Failed => {}
        }
    }
    repeats
}

/// A repeat is excused if the process that succeeded was then interrupted, and its record had not
/// been stored in time for the next process to see.
fn is_excused(repeat: &Repeat, evidence: &Evidence) -> bool {
    let Repeat { success, again } = repeat;
    let was_interrupted = evidence.interruptions.iter().any(|interruption| {
        interruption.hit(success.process, success.time, again.time + LEASE_LOSS_DELAY)
    });
    if !was_interrupted {
        return false;
    }
    // The witness takes a Volume's disappearance for the record of its delete handler. That is
    // wrong if a user removed the finalizer.
    if success.handler == Handler::Delete && evidence.forced.contains(&success.uid) {
        return true;
    }
    let mut sightings = evidence.witness.sightings_of(success);
    let was_recorded_in_time = sightings.any(|seen| seen + WATCH_LAG <= again.time);
    !was_recorded_in_time
}

/// Finds a call of the delete handler that did not get the id of a create handler's success.
fn lost_result(history: &History, evidence: &Evidence) -> Option<Finding> {
    for &call in history {
        if call.handler != Handler::Delete || call.phase != Phase::Began {
            continue;
        }
        let is_right = match &call.id {
            Some(id) => was_returned(history, id),
            // A process that is interrupted before its record lands takes the id with it. That is
            // the case in which the create handler would have been repeated, but for the deletion.
            None => creations(history)
                .filter(|success| success.time < call.time)
                .all(|success| is_excused(&Repeat { success, again: call }, evidence)),
        };
        if !is_right {
            let returned: Vec<_> = creations(history).collect();
            return Some(Offence::LostResult.because(format!("{call:?} follows {returned:?}")));
        }
    }
    None
}

/// The successes of the create handler.
fn creations<'a>(history: &History<'a>) -> impl Iterator<Item = &'a Line> {
    let lines = history.iter().copied();
    lines.filter(|line| line.handler == Handler::Create && line.phase == Phase::Succeeded)
}

fn was_returned(history: &History, id: &str) -> bool {
    creations(history).any(|success| success.id.as_deref() == Some(id))
}

fn count_outside(times: &[SystemTime], outages: &[Range<SystemTime>]) -> usize {
    times.iter().filter(|time| !outages.iter().any(|outage| outage.contains(*time))).count()
}

/// During an outage, unwritten records pile up. At other times a crash can lose only the few
/// records that are being written, so at most a tenth of the successes may be repeated.
fn check_share_of_repeats(outside_outages: usize, successes: usize) -> Option<Finding> {
    if outside_outages <= successes / 10 {
        return None;
    }
    Some(Offence::Repeat.because(format!(
        "{outside_outages} repeats are more than were ever in flight; are records kept?"
    )))
}

/// Finds each call during which another call for the same Volume began.
fn overlaps(history: &History, interruptions: &[Interruption]) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (index, call) in history.iter().enumerate() {
        if call.phase != Phase::Began {
            continue;
        }
        let later = &history[index + 1..];
        let end = later
            .iter()
            .position(|line| line.process == call.process && line.phase != Phase::Began);
        // The call of a process that was killed has no end in the journal.
        let Some(end) = end else { continue };
        let Some(other) = later[..end].iter().find(|line| line.phase == Phase::Began) else {
            continue;
        };
        // A frozen process does no work, and another replica rightly takes over from it.
        if !was_frozen(interruptions, call.process, call.time, other.time) {
            findings.push(Offence::Overlap.because(format!("{other:?} began during {call:?}")));
        }
    }
    findings
}

fn was_frozen(
    interruptions: &[Interruption],
    process: u32,
    from: SystemTime,
    to: SystemTime,
) -> bool {
    let mut freezes = interruptions.iter().filter(|interruption| interruption.is_freeze());
    freezes.any(|freeze| freeze.hit(process, from, to))
}

/// A Volume that exists must be `Ready`, and both the world and its status must have its size.
/// Its status must also have an id that the create handler returned.
fn check_existing(volume: &Volume, history: &History) -> Result<Option<Finding>> {
    let who = format!("{} ({})", volume.name_any(), volume.require_uid()?);
    if volume.is_being_deleted() {
        let evidence = format!("{who} still has the finalizers {:?}", volume.finalizers());
        return Ok(Some(Offence::StrandedFinalizer.because(evidence)));
    }
    let wanted = volume.spec.size;
    let size_in_world = last_call(history).map(|call| call.size);
    let has_succeeded_with_size =
        history.iter().any(|line| line.phase == Phase::Succeeded && line.size == wanted);
    let is_handled = volume.status_or_empty().id.is_some_and(|id| was_returned(history, &id))
        && has_succeeded_with_size
        && size_in_world == Some(wanted)
        && volume.status_or_empty().size == Some(wanted)
        && volume.is_ready();
    if is_handled {
        return Ok(None);
    }
    Ok(Some(Offence::LostChange.because(format!(
        "{who} wants the size {wanted}; the world has {size_in_world:?} and its status {}",
        json!(volume.status)
    ))))
}

/// For a Volume that is gone, the delete handler must have succeeded, and must have been the last
/// handler to be called.
fn check_gone(uid: &str, history: &History, evidence: &Evidence) -> Option<Finding> {
    // Without its finalizer, the Volume could go before the operator had a chance.
    if evidence.forced.contains(uid) || evidence.witness.finalizer_ignored.contains(uid) {
        return None;
    }
    // A Volume that went before any other handler ran has left nothing to clean up.
    if history.iter().all(|line| line.handler == Handler::Delete) {
        return None;
    }
    let delete_was_last = last_call(history).is_some_and(|call| call.handler == Handler::Delete);
    if delete_was_last && has_succeeded(history, Handler::Delete) {
        return None;
    }
    let name = &history[0].name;
    Some(Offence::LostChange.because(format!("{name} ({uid}) is gone, and was not cleaned up")))
}

/// A call has its effect when it begins, so the last call to begin decides the state of the world.
fn last_call<'a>(history: &History<'a>) -> Option<&'a Line> {
    history.iter().copied().rfind(|line| line.phase == Phase::Began)
}

fn has_succeeded(history: &History, handler: Handler) -> bool {
    history.iter().any(|line| line.handler == handler && line.phase == Phase::Succeeded)
}

fn never_recorded(successes: &[&Line], witness: &Witness) -> Vec<Handler> {
    let mut handlers = vec![Handler::Create, Handler::Update, Handler::Delete];
    for success in successes {
        if witness.sightings_of(success).next().is_some() {
            handlers.retain(|handler| *handler != success.handler);
        }
    }
    handlers
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{journal::Release, witness::Sighting};

    fn at(second: u64) -> SystemTime {
        SystemTime::UNIX_EPOCH + Duration::from_secs(second)
    }

    fn line(second: u64, process: u32, phase: Phase) -> Line {
        Line {
            time: at(second),
            process,
            release: Release::First,
            handler: Handler::Create,
            phase,
            id: Some("vol-1".into()),
            name: "v".into(),
            uid: "u".into(),
            generation: 1,
            size: 1,
        }
    }

    /// Process 1 succeeds at second 2, and process 2 begins the same change at second 20.
    fn unexcused_repeats(witness: &Witness, interruptions: &[Interruption]) -> usize {
        let journal =
            [line(1, 1, Phase::Began), line(2, 1, Phase::Succeeded), line(20, 2, Phase::Began)];
        let evidence = Evidence {
            journal: &journal,
            volumes: &[],
            forced: &HashSet::new(),
            witness,
            interruptions,
            outages: &[],
        };
        repeats(&journal.each_ref()).iter().filter(|repeat| !is_excused(repeat, &evidence)).count()
    }

    #[test]
    fn a_handover_excuses_a_repeat_only_if_the_record_had_not_landed() {
        let mut witness = Witness::default();
        let crash = [Interruption { process: 1, time: at(10), thawed: None }];
        assert_eq!(unexcused_repeats(&witness, &[]), 1);
        assert_eq!(unexcused_repeats(&witness, &crash), 0);

        let sighting = Sighting { written: at(2), seen: at(3) };
        witness.recorded.insert(Change::Creation { uid: "u".into() }, vec![sighting]);
        assert_eq!(unexcused_repeats(&witness, &crash), 1);
    }

    #[test]
    fn each_name_of_the_update_handler_may_finish_an_edit_once() {
        let mut journal = Vec::new();
        let mut counts = Vec::new();
        for release in [Release::First, Release::Next, Release::First] {
            for phase in [Phase::Began, Phase::Succeeded] {
                journal.push(Line { release, handler: Handler::Update, ..line(1, 1, phase) });
            }
            counts.push(repeats(&journal.iter().collect::<Vec<_>>()).len());
        }
        assert_eq!(counts, [0, 0, 1]);
    }

    /// Process 1 gets the id `vol-1` at second 2, and process 2 deletes with `id` at second 20.
    fn is_lost(id: Option<&str>, witness: &Witness, interruptions: &[Interruption]) -> bool {
        let id = id.map(str::to_owned);
        let deletion = Line { handler: Handler::Delete, id, ..line(20, 2, Phase::Began) };
        let journal = [line(2, 1, Phase::Succeeded), deletion];
        let evidence = Evidence {
            journal: &journal,
            volumes: &[],
            forced: &HashSet::new(),
            witness,
            interruptions,
            outages: &[],
        };
        lost_result(&journal.each_ref(), &evidence).is_some()
    }

    #[test]
    fn a_crash_excuses_a_missing_id_only_if_the_record_had_not_landed() {
        let mut witness = Witness::default();
        let crash = [Interruption { process: 1, time: at(10), thawed: None }];
        assert!(!is_lost(Some("vol-1"), &witness, &[]));
        assert!(is_lost(None, &witness, &[]));
        assert!(!is_lost(None, &witness, &crash));
        assert!(is_lost(Some("vol-2"), &witness, &crash));

        let sighting = Sighting { written: at(2), seen: at(3) };
        witness.recorded.insert(Change::Creation { uid: "u".into() }, vec![sighting]);
        assert!(is_lost(None, &witness, &crash));
    }

    #[test]
    fn many_lost_records_are_an_offence_unless_the_server_was_out_of_reach() {
        let excused: Vec<_> = (0..20).map(at).collect();
        for (outage, is_offence) in [(at(0)..at(9), true), (at(0)..at(10), false)] {
            let outside = count_outside(&excused, &[outage]);
            assert_eq!(check_share_of_repeats(outside, 100).is_some(), is_offence);
        }
    }

    #[test]
    fn a_freeze_counts_until_its_thaw() {
        let freeze = [Interruption { process: 1, time: at(10), thawed: Some(at(20)) }];
        assert!(!was_frozen(&freeze, 1, at(1), at(9)));
        assert!(was_frozen(&freeze, 1, at(9), at(11)));
        assert!(was_frozen(&freeze, 1, at(11), at(19)));
        assert!(!was_frozen(&freeze, 1, at(21), at(30)));
    }
}
