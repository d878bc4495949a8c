//! The course of one *variation*, which is one call of `vary`.
//!
//! 1. Two new objects with the test's own spec show what varies by nature.
//! 2. There is a new object for each spec that an edit begins or ends with. A field whose values all
//!    give the same new object changes nothing.
//! 3. Each edit is made, the shortest first, and is compared with the new object of its last spec.
//!
//! A field has passed only if the operator has taken one of its edits. The others are listed.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::{
    edit::{Edit, edits_of},
    play::{Played, Standing, Subject},
    schema::SpecField,
};
use crate::{
    Error,
    harness::explore::{
        baseline::Baseline,
        outcome::Outcome,
        report::{self, REPLAY_VARIABLE, list, progress},
        run::{EarlierRuns, Setup},
        runs::run_to_replay,
    },
};

pub(super) struct Variation<'a> {
    setup: &'a Setup<'a>,
    subject: &'a Subject,
    /// The two new objects with the test's own spec.
    baseline: Baseline,
    /// The new object of each spec, by the spec's JSON.
    new_objects: BTreeMap<String, Played>,
}

/// What an edit has shown, if nothing is wrong.
enum Tried {
    /// It has ended like a new object.
    Passed,
    /// It has ended as it began, which says nothing of the value in between.
    CameBack,
    /// The server or the operator has refused it, for this reason.
    Refused(String),
    /// The operator has refused it, and takes a new object with the same spec. That is right for a
    /// volume that is to shrink, and a bug for a scale-down that hangs. Only a person can tell.
    RefusedOnlyAsAnEdit(String),
}

impl<'a> Variation<'a> {
    pub(super) async fn run(
        setup: &'a Setup<'a>,
        subject: &'a Subject,
        fields: &[SpecField],
    ) -> Result<(), Error> {
        let edits = edits_to_try(setup, fields)?;
        let mut variation = Self::begin(setup, subject).await?;
        variation.make_new_objects(&edits).await?;
        let mut with_effect = BTreeSet::new();
        for field in fields {
            if variation.require_an_effect(field)? {
                with_effect.insert(field.path.to_string());
            }
        }
        let plural = if edits.len() == 1 { "" } else { "s" };
        progress(format_args!("trying {} edit{plural}", edits.len()));
        let tried = setup.side_by_side(&edits, async |edit| variation.try_edit(edit).await).await?;
        conclude(fields, &with_effect, &edits, &tried)
    }

    async fn begin(setup: &'a Setup<'a>, subject: &'a Subject) -> Result<Self, Error> {
        progress("creating the object twice as it is");
        let specs = [subject.object["spec"].clone()];
        let first = subject.play(setup, &EarlierRuns::default(), &specs, false).await?;
        let mut problems = first.outcome.failures.clone();
        if let Standing::Refused(why) | Standing::Trouble(why) = first.last_standing() {
            problems.push(why.clone());
        }
        if !problems.is_empty() {
            return Err(Error::Other(format!(
                "The object as it is given does not get well:{}\nPut all that it needs into the YAML.",
                list(&problems)
            )));
        }
        let earlier =
            EarlierRuns { writes: first.outcome.all_writes().collect(), ..Default::default() };
        let second = subject.play(setup, &earlier, &specs, false).await?;
        let baseline = Baseline::new([first.outcome.clone(), second.outcome]);
        let differences = baseline.differences(&baseline.clean[1], "the first");
        if !differences.is_empty() {
            return Err(Error::Other(format!(
                "Two new objects with one spec end differently:{}\nIf that is meant, `ignore` the field.",
                list(&differences)
            )));
        }
        Ok(Self { setup, subject, baseline, new_objects: [(specs[0].to_string(), first)].into() })
    }

    /// Makes one run, and fails if it has a panic, a loop or a broken invariant.
    async fn play(&self, edit: &Edit<'_>) -> Result<Played, Error> {
        let earlier = self.baseline.earlier_runs();
        let played =
            self.subject.play(self.setup, &earlier, &edit.specs(), edit.hides_second).await?;
        if played.outcome.failures.is_empty() {
            Ok(played)
        } else {
            Err(failure(edit, &played.outcome.failures, &played))
        }
    }

    async fn make_new_objects(&mut self, edits: &[Edit<'_>]) -> Result<(), Error> {
        let mut wanted = BTreeMap::new();
        for edit in edits {
            for value in [edit.values.first(), edit.values.last()].into_iter().flatten() {
                let spec = edit.field.spec_with(value).to_string();
                if !self.new_objects.contains_key(&spec) {
                    wanted.entry(spec).or_insert(Edit::new_object(edit.field, value));
                }
            }
        }
        let (specs, wanted): (Vec<_>, Vec<_>) = wanted.into_iter().unzip();
        progress(format_args!("creating an object with each other spec, {} in all", wanted.len()));
        let played = self.setup.side_by_side(&wanted, async |edit| self.play(edit).await).await?;
        self.new_objects.extend(specs.into_iter().zip(played));
        Ok(())
    }

    fn new_object(&self, field: &SpecField, value: &Value) -> Option<&Played> {
        self.new_objects.get(&field.spec_with(value).to_string())
    }

    /// Fails if each value of `field` gives the same new object, apart from its spec. Returns `false`
    /// if that cannot be told, because `max_fault_points` or a replay has left out some value.
    fn require_an_effect(&self, field: &SpecField) -> Result<bool, Error> {
        let Some(start) = self.new_object(field, &field.start_value()) else { return Ok(false) };
        let Some(subject) = start.subject() else { return Ok(false) };
        let mut ignored = self.setup.ignored.iter();
        if let Some(ignored) =
            ignored.find(|it| it.is_for(subject) && it.path.contains(&field.path))
        {
            ignored.was_found.set(true);
            return Ok(true);
        }
        if field.has_fields || *start.last_standing() != Standing::Well {
            return Ok(true);
        }
        let expected = self.baseline.with_end(without_spec(start));
        let mut has_same_end = false;
        let mut lacks_a_value = false;
        for value in &field.values {
            let Some(other) = self.new_object(field, value) else {
                lacks_a_value = true;
                continue;
            };
            match other.last_standing() {
                Standing::Refused(_) => {}
                Standing::Well
                    if expected.differences(&without_spec(other), "").is_empty()
                        && other.outcome.outside_calls == start.outcome.outside_calls =>
                {
                    has_same_end = true;
                }
                _ => return Ok(true),
            }
        }
        if lacks_a_value || !has_same_end {
            return Ok(false);
        }
        let path = &field.path;
        let start = match field.start_value() {
            Value::Null => "without it".into(),
            value => format!("with {value}"),
        };
        Err(Error::Other(format!(
            "{path} changes nothing: with each of {}, a new object ends as it does {start}.\n\
             Read the field, or remove it. If it matters only beside another field, set that one in \
             the YAML. If it matters only later or elsewhere, `ignore(\"{subject}: {path}\")`.",
            Value::from(field.values.clone()),
        )))
    }

    async fn try_edit(&self, edit: &Edit<'_>) -> Result<Tried, Error> {
        let start = self.new_object(edit.field, &edit.values[0]).map(Played::last_standing);
        if let Some(Standing::Refused(why) | Standing::Trouble(why)) = start {
            return Ok(Tried::Refused(why.clone()));
        }
        let played = self.play(edit).await?;
        if let Standing::Refused(why) | Standing::Trouble(why) = played.last_standing() {
            // An operator may take a step and refuse the way back, as for a volume that has grown.
            let finding = match &played.standings[..] {
                [_, Standing::Trouble(first), _] if edit.goes_back() && !edit.hides_second => {
                    format!(
                        "the second value fails: {first}\n  and going back does not recover: {why}"
                    )
                }
                [_, _, Standing::Trouble(_)] if edit.goes_back() && edit.hides_second => {
                    format!("the spec is as it was, and yet {why}")
                }
                [.., Standing::Trouble(_)] if self.is_well_when_new(edit) => {
                    return Ok(Tried::RefusedOnlyAsAnEdit(why.clone()));
                }
                _ => return Ok(Tried::Refused(why.clone())),
            };
            return Err(failure(edit, &[finding], &played));
        }
        self.require_the_end_of_a_new_object(edit, &played).await?;
        Ok(if edit.goes_back() { Tried::CameBack } else { Tried::Passed })
    }

    fn is_well_when_new(&self, edit: &Edit<'_>) -> bool {
        let new_object = edit.values.last().and_then(|last| self.new_object(edit.field, last));
        new_object.is_some_and(|played| *played.last_standing() == Standing::Well)
    }

    async fn require_the_end_of_a_new_object(
        &self,
        edit: &Edit<'_>,
        played: &Played,
    ) -> Result<(), Error> {
        let last = &edit.values[edit.values.len() - 1];
        let Some(new_object) = self.new_object(edit.field, last) else { return Ok(()) };
        if let Standing::Refused(_) = new_object.last_standing() {
            return Ok(());
        }
        let name = &self.setup.name;
        let (found, expected) = (played.comparable(name), new_object.comparable(name));
        if self.baseline.with_end(expected.clone()).differences(&found, "").is_empty() {
            return Ok(());
        }
        // This spec may have children of its own whose names or values vary by nature.
        let second = self.play(&Edit::new_object(edit.field, last)).await?.comparable(name);
        let differences = Baseline::new([expected, second]).differences(&found, "a new object");
        if differences.is_empty() { Ok(()) } else { Err(failure(edit, &differences, played)) }
    }
}

/// All edits, the shortest first; or only those that the user wants to replay.
fn edits_to_try<'f>(setup: &Setup<'_>, fields: &'f [SpecField]) -> Result<Vec<Edit<'f>>, Error> {
    let mut edits: Vec<_> = fields.iter().flat_map(edits_of).collect();
    if let Some(name) = run_to_replay() {
        let new_objects = edits
            .iter()
            .flat_map(|edit| edit.values.iter().map(|it| Edit::new_object(edit.field, it)));
        let mut all = edits.iter().cloned().chain(new_objects);
        return all.find(|edit| edit.to_string() == name).map(|edit| vec![edit]).ok_or_else(|| {
            Error::Other(format!(
                "{REPLAY_VARIABLE} is {name:?}, which is no edit; copy one from a report"
            ))
        });
    }
    edits = setup.within_limit(edits, "edits");
    edits.sort_by_key(|edit| (edit.values.len(), edit.hides_second));
    Ok(edits)
}

fn without_spec(played: &Played) -> Outcome {
    let mut outcome = played.outcome.clone();
    for subject in outcome.end.iter_mut().filter(|it| Some(&it.key) == played.subject()) {
        subject.fields.retain(|path, _| !path.starts_with("spec"));
    }
    outcome
}

fn failure(edit: &Edit<'_>, findings: &[String], played: &Played) -> Error {
    let mut text = format!("With {edit}:{}", list(findings));
    if !played.outcome.has_broken_an_always {
        text += &format!("\nIts last writes:{}", report::last_writes(&played.outcome.writes));
    }
    Error::Other(format!("{text}\n{}", report::how_to_replay(edit)))
}

/// Lists the fields that were not tried, and fails if that is all of them.
fn conclude(
    fields: &[SpecField],
    with_effect: &BTreeSet<String>,
    edits: &[Edit<'_>],
    tried: &[Tried],
) -> Result<(), Error> {
    if run_to_replay().is_some() {
        progress("the edit shows nothing wrong");
        return Ok(());
    }
    let mut passed = BTreeSet::new();
    let mut refusals = BTreeMap::new();
    let mut doubts = String::new();
    for (edit, tried) in edits.iter().zip(tried) {
        let path = edit.field.path.to_string();
        // To unset a field tries no value for it.
        let has_value = edit.field.has_fields || edit.values.last() != Some(&Value::Null);
        match tried {
            Tried::Passed if has_value && with_effect.contains(&path) => _ = passed.insert(path),
            Tried::Passed | Tried::CameBack => {}
            Tried::Refused(why) => _ = refusals.entry(path).or_insert(why),
            Tried::RefusedOnlyAsAnEdit(why) => {
                doubts += &format!("\n  {edit}: {why}");
                refusals.entry(path).or_insert(why);
            }
        }
    }
    if !doubts.is_empty() {
        progress(format_args!(
            "a new object is well where these edits are not; is that meant?{doubts}"
        ));
    }
    let mut not_tried = String::new();
    for field in fields.iter().filter(|field| !passed.contains(&field.path.to_string())) {
        let path = field.path.to_string();
        not_tried += &match refusals.get(&path) {
            Some(why) => format!("\n  {path}: its edits were refused, the first with: {why}"),
            None if field.values.is_empty() => {
                format!("\n  {path}: there is no further value for it")
            }
            None => format!("\n  {path}: `max_fault_points` has skipped some of its edits"),
        };
    }
    let mut summary = format!("{} of {} fields have passed", passed.len(), fields.len());
    if !not_tried.is_empty() {
        summary += &format!(". These were not tried; give them valid `values`:{not_tried}");
    }
    if passed.is_empty() {
        return Err(Error::Other(summary));
    }
    progress(summary);
    Ok(())
}
