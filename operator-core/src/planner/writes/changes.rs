//! Turns what handlers asked for into the least merge patch for the object as it is now.

use serde_json::{Value, json};

use crate::{
    json::patch,
    object::Object,
    planner::{Planner, state::Pending},
    status::{self, OBSERVED_GENERATION, StatusPatch, Target},
};

impl Planner<'_> {
    /// The patch for `.status` that applies `pending`, and then `derived`.
    pub(super) fn status_change(
        &self,
        pending: &Pending,
        derived: &[StatusPatch],
        object: &Object,
        raises_generation: bool,
    ) -> Option<Value> {
        if pending.status.is_empty() && derived.is_empty() {
            return None;
        }
        let (stored, schema) = (object.part("status"), self.rules.status_schema.as_ref());
        let before = stored.unwrap_or(&Value::Null);
        // The usual outcome needs no copy of the status.
        if let ([(_, StatusPatch::Merge(result, variants))], []) = (&pending.status[..], derived)
            && variants.is_empty()
            && schema.is_none()
            && !self.rules.kstatus
        {
            return patch::effective(before, result);
        }
        let kept = &self.kept_conditions();
        let target = Target {
            stored,
            schema,
            kept,
            generation: object.generation(),
            raises_generation,
            now: self.now,
        };
        let mut wanted = before.clone();
        for (_, patch) in &pending.status {
            patch.apply(&mut wanted, &target);
        }
        if self.rules.kstatus {
            status::set_member(
                &mut wanted,
                OBSERVED_GENERATION,
                before[OBSERVED_GENERATION].clone(),
            );
        }
        for patch in derived {
            patch.apply(&mut wanted, &target);
        }
        patch::between(before, &wanted)
    }

    /// The patch for the rest of the object. It leaves out the fields that handlers may not change.
    pub(super) fn edit_change(&self, pending: &Pending, object: &Object) -> Option<Value> {
        if pending.edits.is_empty() {
            return None;
        }
        let mut wanted = object.value().clone();
        for (_, patch) in &pending.edits {
            patch::merge(&mut wanted, patch);
        }
        let edited = std::mem::replace(&mut wanted["metadata"], object.value()["metadata"].clone());
        let record = self.rules.operator.record();
        for key in ["labels", "annotations"] {
            let mut map = edited[key].as_object().cloned().unwrap_or_default();
            if key == "annotations" {
                map.remove(record);
                map.extend(
                    object.annotation(record).map(|stored| (record.to_owned(), stored.into())),
                );
            }
            if !map.is_empty() || wanted["metadata"].get(key).is_some() {
                wanted["metadata"][key] = map.into();
            }
        }
        patch::merge(
            &mut wanted["metadata"],
            &json!({"ownerReferences": edited["ownerReferences"]}),
        );
        patch::between(object.value(), &wanted)
    }
}
