//! What two clean runs agree on, and how another run differs from that.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use serde_json::Value;

use super::{
    fields::{Fields, is_time},
    outcome::{Outcome, differing, is_secret, shown},
    point::{FaultPoint, Mishap},
    write::{ObjectKey, StableNames},
};

/// A shorter text could be part of another by chance.
const SHORTEST_PART: usize = 8;

/// An object's general key, and its place among the objects that share it.
type Place = (ObjectKey, usize);
type Field = (Place, String);
type EndState<'a> = BTreeMap<Place, (&'a ObjectKey, &'a Fields)>;

pub(super) struct Baseline {
    pub(super) clean: [Outcome; 2],
    pub(super) stable: Arc<StableNames>,
    /// The fields that vary by nature, times aside.
    pub(super) varying: BTreeSet<Field>,
}

fn value<'a>(state: &EndState<'a>, (place, path): &Field) -> Option<&'a Value> {
    state.get(place)?.1.get(path)
}

fn are_times(values: [Option<&Value>; 2]) -> bool {
    values.into_iter().all(|value| value.is_some_and(is_time))
}

/// Whether one could be the other, made anew.
fn are_alike(values: [Option<&Value>; 2]) -> bool {
    matches!(
        values,
        [Some(Value::String(_)), Some(Value::String(_))]
            | [Some(Value::Number(_)), Some(Value::Number(_))]
    )
}

impl Baseline {
    pub(super) fn new(clean: [Outcome; 2]) -> Self {
        let [first, second] = clean.each_ref().map(|run| {
            let written = run.writes.iter().map(|write| &write.object);
            written.chain(run.end.iter().map(|(key, _)| key)).cloned().collect::<StableNames>()
        });
        let mut baseline =
            Self { clean, stable: Arc::new(&first & &second), varying: BTreeSet::new() };
        let ends = baseline.clean.each_ref().map(|run| baseline.end_of(run));
        let mut varying = BTreeSet::new();
        for (place, (_, fields)) in &ends[0] {
            for field in fields.keys().map(|path| (place.clone(), path.clone())) {
                let values = ends.each_ref().map(|end| value(end, &field));
                varying.extend(
                    (values[0] != values[1] && are_alike(values) && !are_times(values))
                        .then_some(field),
                );
            }
        }
        baseline.varying = varying;
        baseline
    }

    fn end_of<'a>(&self, run: &'a Outcome) -> EndState<'a> {
        let mut state = EndState::new();
        for (key, fields) in &run.end {
            let general = key.general(&self.stable);
            let earlier = state.keys().filter(|(known, _)| *known == general).count();
            state.insert((general, earlier), (key, fields));
        }
        state
    }

    /// In the order of the first clean run's writes.
    pub(super) fn points(&self) -> Vec<FaultPoint> {
        let mut points = Vec::new();
        let mut add = |mishap, at: &String| {
            let point = FaultPoint { mishap, at: at.clone() };
            points.extend((!points.contains(&point)).then_some(point));
        };
        // A run with a late watch takes the longest, so those runs start first.
        for resource in self.clean.iter().flat_map(|run| &run.watched) {
            add(Mishap::HeldWatch, resource);
        }
        for run in &self.clean {
            for (index, write) in run.writes.iter().enumerate() {
                let mishaps: &[_] = match write.is_scenarios {
                    true => &[Mishap::Downtime],
                    false => &[Mishap::CrashBefore, Mishap::CrashAfter, Mishap::LostReply],
                };
                let name = write.name(&run.writes[..index], &self.stable);
                mishaps.iter().for_each(|mishap| add(*mishap, &name));
            }
        }
        points
    }

    /// How the end of `run` differs from that of the first clean run, which is called `other`.
    pub(super) fn differences(&self, run: &Outcome, other: &str) -> Vec<String> {
        let (expected, found) = (self.end_of(&self.clean[0]), self.end_of(run));
        let extra = found.iter().filter(|(place, _)| !expected.contains_key(place));
        let mut differences: Vec<_> = extra
            .map(|(_, (key, _))| format!("{key} exists, and {other} has no such object"))
            .collect();
        for (place, (_, wanted)) in &expected {
            let Some((key, fields)) = found.get(place) else {
                differences.push(format!("{} is missing, and {other} has it", place.0));
                continue;
            };
            for path in differing(wanted, fields) {
                let values = [fields.get(path), wanted.get(path)];
                let varies =
                    are_alike(values) && self.varying.contains(&(place.clone(), path.clone()));
                if !varies && !are_times(values) {
                    let [is, should] = values.map(|value| shown(key, path, value));
                    differences.push(format!("{key}: {path} is {is}, and in {other} {should}"));
                }
            }
        }
        differences
    }

    /// All that is wrong with a run that had a fault.
    pub(super) fn findings(&self, run: &Outcome) -> Vec<String> {
        let mut findings = run.failures.clone();
        if run.is_complete {
            findings.extend(self.differences(run, "a clean run"));
            findings.extend(self.made_twice(run));
            findings.extend(self.parted_copies(run));
            let clean = self.clean.each_ref().map(Outcome::counts);
            for (what @ (verb, resource), count) in &run.counts() {
                let most = clean.iter().filter_map(|counts| counts.get(what)).max().unwrap_or(&0);
                findings.extend(
                    (count > most)
                        .then(|| format!("it {verb} {count} {resource}, and a clean run {most}")),
                );
            }
        }
        findings
    }

    /// How often the operator gave a field that varies another value.
    fn changes(&self, run: &Outcome, ((general, _), path): &Field) -> usize {
        let (mut last, mut changes) = (BTreeMap::new(), 0);
        for written in
            run.history.iter().filter(|written| written.object.general(&self.stable) == *general)
        {
            let Some(now) = written.fields.get(path) else { continue };
            // A new parent of the same name may make a new value.
            let before = last.insert((&written.object, written.owner.as_deref()), now);
            changes += usize::from(before.is_some_and(|before| before != now));
        }
        changes
    }

    /// A value in a Secret may not change at all, and another no more often than in a clean run.
    pub(super) fn made_twice(&self, run: &Outcome) -> Vec<String> {
        let is_made_twice = |field: &&Field| {
            let is_password = is_secret(&field.0.0) && field.1.starts_with("data");
            let clean =
                self.clean.iter().filter(|_| !is_password).map(|clean| self.changes(clean, field));
            field.0.1 == 0 && self.changes(run, field) > clean.max().unwrap_or_default()
        };
        let describe = |((key, _), path): &Field| {
            format!("{key}: {path} was made again, and got another value")
        };
        self.varying.iter().filter(is_made_twice).map(describe).collect()
    }

    /// A text that varies, and that another equals or contains in each clean run, must be there in
    /// this one too.
    fn parted_copies(&self, run: &Outcome) -> Vec<String> {
        let ends = [&self.clean[0], &self.clean[1], run].map(|run| self.end_of(run));
        let texts = |field| {
            let [first, second, found] =
                ends.each_ref().map(|end| value(end, field).and_then(Value::as_str));
            Some((field, [first?, second?], found?))
        };
        let texts: Vec<_> = self.varying.iter().filter_map(texts).collect();
        let name = |((key, _), path): &Field| format!("{path} of {key}");
        let mut findings = Vec::new();
        for (field, clean, found) in &texts {
            let first_equal = texts.iter().find(|(_, other, _)| other == clean);
            if let Some((original, ..)) = first_equal.filter(|(.., original)| original != found) {
                findings.push(format!(
                    "{} differs from {}, and in a clean run they are equal",
                    name(original),
                    name(field)
                ));
            }
            let lost = texts.iter().find(|(_, parts, part)| {
                let contains = |(whole, part): (&&str, &&str)| {
                    part.len() >= SHORTEST_PART && whole.contains(part)
                };
                parts != clean && clean.iter().zip(parts).all(contains) && !found.contains(part)
            });
            findings.extend(lost.map(|(part, ..)| {
                format!(
                    "{} does not contain {}, and in a clean run it does",
                    name(field),
                    name(part)
                )
            }));
        }
        findings
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn run(objects: Value) -> Outcome {
        let key = |name: &String| ObjectKey {
            resource: "maps".into(),
            namespace: String::new(),
            name: name.clone(),
        };
        let fields = |fields: &Value| serde_json::from_value(fields.clone()).unwrap();
        let end = objects
            .as_object()
            .unwrap()
            .iter()
            .map(|(name, object)| (key(name), fields(object)))
            .collect();
        Outcome { end, is_complete: true, ..Outcome::default() }
    }

    fn objects(name: &str, random: &str, copy: &str, time: &str) -> Value {
        json!({"a": {"key": random, "at": time, "size": 1}, name: {"copy": copy}})
    }

    #[test]
    fn a_text_that_varies_must_stay_in_the_one_that_contains_it() {
        let run = |password: &str, in_url: &str| {
            run(objects("b", password, &format!("db://{in_url}@b"), ""))
        };
        let baseline =
            Baseline::new([run("password1", "password1"), run("password2", "password2")]);
        assert_eq!(baseline.findings(&run("password3", "password3")), [""; 0]);
        assert_eq!(
            baseline.findings(&run("password3", "password4")),
            ["copy of maps b does not contain key of maps a, and in a clean run it does"]
        );
    }

    #[test]
    fn only_what_varies_by_nature_may_differ() {
        let (noon, later) = ("2026-01-01T12:00:00Z", "2026-01-01T12:00:01Z");
        let baseline = Baseline::new([
            run(objects("b-1", "x", "x", noon)),
            run(objects("b-2", "y", "y", noon)),
        ]);
        let findings = |objects| baseline.findings(&run(objects));
        assert_eq!(findings(objects("b-3", "z", "z", later)), [""; 0]);
        assert_eq!(
            findings(objects("b-3", "z", "w", later)),
            ["copy of maps * differs from key of maps a, and in a clean run they are equal"]
        );
        assert_eq!(
            findings(json!({"a": {"at": noon, "size": 2}})),
            [
                "maps * is missing, and a clean run has it",
                "maps a: key is absent, and in a clean run \"x\"",
                "maps a: size is 2, and in a clean run 1"
            ]
        );
    }
}
