//! Pairs each object at the end of one run with its counterpart in another run. A crash test plays
//! the same scenario in many runs, and `baseline.rs` compares how those runs end.
//!
//! An object with a *stable* name, which is the same in both runs without a fault, is paired by
//! that name. Objects with generated names are paired by their order: the second such Job of one
//! run with the second such Job of the other run.

use std::{collections::BTreeMap, fmt};

use serde_json::Value;

use super::{
    outcome::{FinalObject, Outcome},
    write::{ObjectKey, StableNames},
};

/// An object's place in the end state. Objects of different runs are counterparts if they have the
/// same slot.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Slot {
    /// The object's key, with `*` for a generated name.
    pub(super) general_key: ObjectKey,
    /// The object's position among those with that general key. It is 0 for a stable name.
    pub(super) index: usize,
}

/// One field of one object, in whichever run.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Field {
    pub(super) slot: Slot,
    pub(super) path: String,
}

impl Field {
    /// Names the field within a sentence, as in `data.password of secrets db`.
    pub(super) fn in_words(&self) -> String {
        format!("{} of {}", self.path, self.slot.general_key)
    }
}

impl fmt::Display for Field {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}: {}", self.slot.general_key, self.path)
    }
}

/// The objects at the end of one run, each in its slot.
pub(super) struct EndState<'a> {
    pub(super) objects: BTreeMap<Slot, &'a FinalObject>,
}

impl<'a> EndState<'a> {
    pub(super) fn of(run: &'a Outcome, stable: &StableNames) -> Self {
        let mut objects = BTreeMap::<Slot, _>::new();
        // The pods of two Jobs with generated names are in the order of those Jobs.
        let mut in_order: Vec<_> = run.end.iter().collect();
        in_order.sort_by_cached_key(|object| {
            let owner = object.fields.get("metadata.ownerReferences[0].name")?;
            run.end.iter().position(|it| *owner == it.key.name && !stable.contains(&it.key))
        });
        for object in in_order {
            let general_key = object.key.general(stable);
            let index = objects.keys().filter(|slot| slot.general_key == general_key).count();
            objects.insert(Slot { general_key, index }, object);
        }
        Self { objects }
    }

    /// The field's value at the end of this run. `None` if the run has no such object, or the
    /// object has no such field.
    pub(super) fn value(&self, field: &Field) -> Option<&'a Value> {
        self.objects.get(&field.slot)?.fields.get(&field.path)
    }

    /// The field's value, if it is a string.
    pub(super) fn text(&self, field: &Field) -> Option<&'a str> {
        self.value(field)?.as_str()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_children_of_generated_names_are_in_the_order_of_their_owners() {
        let object = |resource: &str, name: &str, owner: &str| FinalObject {
            key: ObjectKey {
                resource: resource.into(),
                namespace: String::new(),
                name: name.into(),
            },
            fields: [("metadata.ownerReferences[0].name".into(), owner.into())].into(),
        };
        let jobs = ["z", "a"].map(|name| object("jobs", name, "db"));
        let pods = ["a", "z"].map(|job| object("pods", &format!("{job}-1"), job));
        let run = Outcome { end: [jobs, pods].concat(), ..Outcome::default() };
        let end = EndState::of(&run, &StableNames::new());
        let names: Vec<_> = end.objects.values().map(|object| &*object.key.name).collect();
        assert_eq!(names, ["z", "a", "z-1", "a-1"]);
    }
}
