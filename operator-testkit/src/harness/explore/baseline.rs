//! What two clean runs have in common, and how a run with a fault differs from that.
//!
//! A crash test plays the test's scenario twice with no fault. Those *clean runs* say where faults
//! can be injected ([`Baseline::points`]), and how each run with a fault must end
//! ([`Baseline::findings`]).
//!
//! Most fields must end with the same value in every run. Times may differ. So may a field that
//! differs between the two clean runs, such as a generated password: it *varies by nature*.
//!
//! The value of such a field cannot be compared between runs, so its history and its copies are
//! checked instead. An operator that crashes and then generates a second password is caught in one
//! of two ways: it overwrites the first password, or the password no longer matches its copy in
//! another object.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    end_state::{EndState, Field, Slot},
    fields::{differing_paths, is_time, shown},
    outcome::{FinalObject, Outcome},
    point::{FaultPoint, Mishap},
    run::EarlierRuns,
    write::{Author, ObjectKey, StableNames},
};

/// A text counts as copied into another text only if it has this many bytes. A shorter text could
/// be part of another text by chance.
const SHORTEST_PART: usize = 8;

/// The two clean runs, and what follows from comparing them.
pub(super) struct Baseline {
    pub(super) clean: [Outcome; 2],
    /// The objects that have the same name in both clean runs.
    pub(super) stable: Arc<StableNames>,
    /// The fields that vary by nature. Times are not among them, since any time may differ.
    pub(super) varying: BTreeSet<Field>,
}

impl Baseline {
    pub(super) fn new(clean: [Outcome; 2]) -> Self {
        let [first, second] = &clean;
        let stable = object_keys(first).intersection(&object_keys(second)).cloned().collect();
        let varying = varying_fields(&EndState::of(first, &stable), &EndState::of(second, &stable));
        Self { clean, stable: Arc::new(stable), varying }
    }

    /// A baseline that expects the end of `run`, and in which the same things vary by nature.
    pub(super) fn with_end(&self, run: Outcome) -> Self {
        // What these two runs have had with a generated name, `run` has with another.
        let generated: BTreeSet<_> = object_keys(&self.clean[0])
            .difference(&self.stable)
            .map(|key| key.resource.clone())
            .collect();
        let mut stable = object_keys(&run);
        stable.retain(|key| self.stable.contains(key) || !generated.contains(&key.resource));
        Self { clean: [run.clone(), run], stable: Arc::new(stable), varying: self.varying.clone() }
    }

    /// What a later run needs to know of the clean runs.
    pub(super) fn earlier_runs(&self) -> EarlierRuns<'_> {
        let writes = self.clean.iter().flat_map(Outcome::all_writes).collect();
        EarlierRuns { stable: self.stable.clone(), writes }
    }

    /// Every fault point of the clean runs, without duplicates. A fault point is one fault at one
    /// place, such as a crash before one write. The points that delay a watch come first, since
    /// their runs take the longest. The other points follow in the order of the writes.
    pub(super) fn points(&self) -> Vec<FaultPoint> {
        let mut points = Vec::new();
        for resource in self.clean.iter().flat_map(|run| &run.watched) {
            add_once(&mut points, FaultPoint { mishap: Mishap::LateWatch, at: resource.clone() });
        }
        for run in &self.clean {
            for (index, write) in run.writes.iter().enumerate() {
                let mishaps: &[Mishap] = match write.author {
                    Author::Scenario => &[Mishap::Downtime],
                    Author::Operator => {
                        &[Mishap::CrashBefore, Mishap::CrashAfter, Mishap::LostReply]
                    }
                };
                let name = write.name(&run.writes[..index], &self.stable);
                for &mishap in mishaps {
                    add_once(&mut points, FaultPoint { mishap, at: name.clone() });
                }
            }
        }
        points
    }

    /// All that is wrong with a run that had a fault. Each finding is a line for the report.
    pub(super) fn findings(&self, run: &Outcome) -> Vec<String> {
        let mut findings = run.failures.clone();
        // A run that broke off, as when its scenario failed, has no end state to compare.
        if run.is_complete {
            findings.extend(self.differences(run, "a clean run"));
            findings.extend(self.regenerated_values(run));
            findings.extend(self.mismatched_copies(run));
            findings.extend(self.extra_creations_and_deletions(run));
        }
        findings
    }

    /// How the end of `run` differs from the end of the first clean run. The findings refer to that
    /// clean run as `clean_name`.
    pub(super) fn differences(&self, run: &Outcome, clean_name: &str) -> Vec<String> {
        let expected = EndState::of(&self.clean[0], &self.stable);
        let found = EndState::of(run, &self.stable);
        let mut differences = Vec::new();
        for (slot, FinalObject { key, .. }) in &found.objects {
            if !expected.objects.contains_key(slot) {
                differences.push(format!("{key} exists, and {clean_name} has no such object"));
            }
        }
        for (slot, clean_object) in &expected.objects {
            let Some(FinalObject { key, fields }) = found.objects.get(slot) else {
                let key = &slot.general_key;
                differences.push(format!("{key} is missing, and {clean_name} has it"));
                continue;
            };
            for path in differing_paths(&clean_object.fields, fields) {
                let value = fields.get(path);
                let clean_value = clean_object.fields.get(path);
                if self.may_differ(slot, path, value, clean_value) {
                    continue;
                }
                let value = shown(key, path, value);
                let clean_value = shown(key, path, clean_value);
                differences
                    .push(format!("{key}: {path} is {value}, and in {clean_name} {clean_value}"));
            }
        }
        differences
    }

    /// Whether a field may have these two values in two runs. `None` is a field that is absent.
    fn may_differ(
        &self,
        slot: &Slot,
        path: &str,
        one: Option<&Value>,
        other: Option<&Value>,
    ) -> bool {
        let (Some(one), Some(other)) = (one, other) else { return false };
        let varies = self.varying.contains(&Field { slot: slot.clone(), path: path.into() });
        are_times(one, other) || (varies && could_be_generated(one, other))
    }

    /// Finds each varying field that the operator has overwritten too often. A value in a Secret
    /// may not change at all. Any other field may change as often as it does in a clean run.
    pub(super) fn regenerated_values(&self, run: &Outcome) -> Vec<String> {
        let mut findings = Vec::new();
        for field in &self.varying {
            // Objects with generated names, such as several Jobs, share one key with `*` for the
            // name. `count_changes` covers all of them at once, so check only the first.
            if field.slot.index > 0 {
                continue;
            }
            let allowed = if field.slot.general_key.has_secret_value_at(&field.path) {
                0
            } else {
                let [first, second] = &self.clean;
                self.count_changes(first, field).max(self.count_changes(second, field))
            };
            if self.count_changes(run, field) > allowed {
                findings.push(format!("{field} was made again, and got another value"));
            }
        }
        findings
    }

    /// How often the operator replaced one value of `field` by another. If the field's object has a
    /// generated name, all such objects of its resource and namespace count.
    fn count_changes(&self, run: &Outcome, field: &Field) -> usize {
        let mut last_values = BTreeMap::new();
        let mut changes = 0;
        for state in &run.history {
            if state.object.general(&self.stable) != field.slot.general_key {
                continue;
            }
            let Some(value) = state.fields.get(&field.path) else { continue };
            // A parent that is deleted and created again may give its child a new value. So the
            // child of each parent counts as an object of its own.
            let object_and_owner = (&state.object, state.owner.as_deref());
            let previous = last_values.insert(object_and_owner, value);
            if previous.is_some_and(|previous| previous != value) {
                changes += 1;
            }
        }
        changes
    }

    /// Finds each varying text that no longer matches its copy. If a field equals or contains
    /// another field in both clean runs, as a URL contains a password, it must do so in `run` too.
    fn mismatched_copies(&self, run: &Outcome) -> Vec<String> {
        let texts = self.varying_texts(run);
        let mut findings = Vec::new();
        for text in &texts {
            // Fields that have the same values in the clean runs are copies of each other. Compare
            // each copy with the first field of its group.
            if let Some(original) = texts.iter().find(|other| other.clean == text.clean)
                && original.found != text.found
            {
                findings.push(format!(
                    "{} differs from {}, and in a clean run they are equal",
                    original.field.in_words(),
                    text.field.in_words()
                ));
            }
            if let Some(part) = texts.iter().find(|part| text.no_longer_contains(part)) {
                findings.push(format!(
                    "{} does not contain {}, and in a clean run it does",
                    text.field.in_words(),
                    part.field.in_words()
                ));
            }
        }
        findings
    }

    /// The varying fields that are strings in both clean runs and in `run`.
    fn varying_texts<'a>(&'a self, run: &'a Outcome) -> Vec<VaryingText<'a>> {
        let first_end = EndState::of(&self.clean[0], &self.stable);
        let second_end = EndState::of(&self.clean[1], &self.stable);
        let end = EndState::of(run, &self.stable);
        let mut texts = Vec::new();
        for field in &self.varying {
            if let Some(first) = first_end.text(field)
                && let Some(second) = second_end.text(field)
                && let Some(found) = end.text(field)
            {
                texts.push(VaryingText { field, clean: [first, second], found });
            }
        }
        texts
    }

    /// Finds each resource of which the operator created or deleted more objects than in a clean
    /// run. The end state would not show a Job that ran twice, if the first Job was deleted.
    fn extra_creations_and_deletions(&self, run: &Outcome) -> Vec<String> {
        let clean_counts = self.clean.each_ref().map(Outcome::counts);
        let mut findings = Vec::new();
        for (counted, count) in run.counts() {
            let in_clean_runs = clean_counts.iter().filter_map(|counts| counts.get(&counted));
            let allowed = in_clean_runs.copied().max().unwrap_or(0);
            if count > allowed {
                findings.push(format!(
                    "it {} {count} {}, and a clean run {allowed}",
                    counted.verb, counted.resource
                ));
            }
        }
        findings
    }
}

/// The values of a string that varies by nature.
struct VaryingText<'a> {
    field: &'a Field,
    /// The value in each clean run.
    clean: [&'a str; 2],
    /// The value in the run that is being judged.
    found: &'a str,
}

impl VaryingText<'_> {
    /// Whether this text has `part` within it in both clean runs, and not in the run that is being
    /// judged. Texts that are equal in the clean runs do not count.
    fn no_longer_contains(&self, part: &Self) -> bool {
        let should_contain = self.clean != part.clean
            && has_part(self.clean[0], part.clean[0])
            && has_part(self.clean[1], part.clean[1]);
        should_contain && !self.found.contains(part.found)
    }
}

/// Whether `whole` contains `part`, and `part` is too long for that to be chance.
fn has_part(whole: &str, part: &str) -> bool {
    part.len() >= SHORTEST_PART && whole.contains(part)
}

/// Each object that the run wrote, or that exists at its end.
fn object_keys(run: &Outcome) -> BTreeSet<ObjectKey> {
    let written = run.writes.iter().map(|write| &write.object);
    let at_end = run.end.iter().map(|object| &object.key);
    written.chain(at_end).cloned().collect()
}

/// The fields that vary by nature: the two clean runs end with different values for them, and both
/// values could have been generated.
fn varying_fields(first: &EndState<'_>, second: &EndState<'_>) -> BTreeSet<Field> {
    let mut varying = BTreeSet::new();
    for (slot, object) in &first.objects {
        for (path, one) in &object.fields {
            let field = Field { slot: slot.clone(), path: path.clone() };
            let Some(other) = second.value(&field) else { continue };
            if one != other && could_be_generated(one, other) && !are_times(one, other) {
                varying.insert(field);
            }
        }
    }
    varying
}

fn are_times(one: &Value, other: &Value) -> bool {
    is_time(one) && is_time(other)
}

/// Whether one generator could have made both values: both are strings, or both are numbers.
fn could_be_generated(one: &Value, other: &Value) -> bool {
    (one.is_string() && other.is_string()) || (one.is_number() && other.is_number())
}

fn add_once(points: &mut Vec<FaultPoint>, point: FaultPoint) {
    if !points.contains(&point) {
        points.push(point);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// A run that ends with these objects, given as a map from a name to the object's fields.
    fn run(objects: Value) -> Outcome {
        let mut end = Vec::new();
        for (name, fields) in objects.as_object().unwrap() {
            let key =
                ObjectKey { resource: "maps".into(), namespace: String::new(), name: name.clone() };
            end.push(FinalObject { key, fields: serde_json::from_value(fields.clone()).unwrap() });
        }
        Outcome { end, is_complete: true, ..Outcome::default() }
    }

    /// A run that ends with a password in the object `a`, and a URL in the object `b`.
    fn run_with_url(password: &str, in_url: &str) -> Outcome {
        run(objects("b", password, &format!("db://{in_url}@b"), ""))
    }

    /// The object `a` with a random key and a time, and the object `name` with a copy of the key.
    fn objects(name: &str, random: &str, copy: &str, time: &str) -> Value {
        json!({"a": {"key": random, "at": time, "size": 1}, name: {"copy": copy}})
    }

    #[test]
    fn a_text_that_varies_must_stay_in_the_one_that_contains_it() {
        let baseline = Baseline::new([
            run_with_url("password1", "password1"),
            run_with_url("password2", "password2"),
        ]);
        assert_eq!(baseline.findings(&run_with_url("password3", "password3")), [""; 0]);
        assert_eq!(
            baseline.findings(&run_with_url("password3", "password4")),
            ["copy of maps b does not contain key of maps a, and in a clean run it does"]
        );
    }

    #[test]
    fn only_what_varies_by_nature_may_differ() {
        let noon = "2026-01-01T12:00:00Z";
        let later = "2026-01-01T12:00:01Z";
        let baseline = Baseline::new([
            run(objects("b-1", "x", "x", noon)),
            run(objects("b-2", "y", "y", noon)),
        ]);
        assert_eq!(baseline.findings(&run(objects("b-3", "z", "z", later))), [""; 0]);
        assert_eq!(
            baseline.findings(&run(objects("b-3", "z", "w", later))),
            ["copy of maps * differs from key of maps a, and in a clean run they are equal"]
        );
        assert_eq!(
            baseline.findings(&run(json!({"a": {"at": noon, "size": 2}}))),
            [
                "maps * is missing, and a clean run has it",
                "maps a: key is absent, and in a clean run \"x\"",
                "maps a: size is 2, and in a clean run 1"
            ]
        );
    }
}
