//! A rival that undoes one thing as soon as the operator has written it, for ten minutes.

use std::time::Duration;

use operator_core::planner::Reason;
use serde_json::json;

use crate::{World, server::RECORD};

const FIGHT_SECONDS: u32 = 600;
/// Eight redos at once and about ten more, with up to four writes for each.
const MOST_WRITES: u32 = 80;

impl World {
    pub fn fight_a_rival(&mut self) {
        let Some(object) = &self.server.object else { return };
        if object.is_deleting() || object.label("skip").is_some() {
            return;
        }
        let status = &object.value()["status"];
        let has_level = !status["level"].is_null();
        let has_ready = status["conditions"].as_array().is_some_and(|list| !list.is_empty());
        let follows_ready = self
            .rules
            .handlers
            .iter()
            .any(|handler| handler.condition.is_some() && &*handler.name == "first");
        let undo = match self.rng.u8(..3) {
            0 if has_level => json!({"status": {"level": "theirs"}}),
            1 if has_ready && follows_ready => json!({"status": {"conditions": []}}),
            _ => json!({"metadata": {"annotations": {RECORD: null}}}),
        };
        self.trace(format!("a rival keeps writing {undo}"));
        let writes = self.server.requests;
        self.process.notices.clear();
        for _ in 0..FIGHT_SECONDS {
            self.server.edit(undo.clone());
            self.journal.note_outside_cause();
            self.work_off();
            self.now = self.now + Duration::from_secs(1);
        }
        let writes = self.server.requests - writes;
        assert!((10..=MOST_WRITES).contains(&writes), "rule 5: {writes} writes against {undo}");
        let is_contest =
            |reason: &&Reason| matches!(reason, Reason::Contested | Reason::RecordContested);
        let warnings = self.process.notices.iter().filter(is_contest).count();
        assert_eq!(warnings, 1, "rule 5: {:?}", self.process.notices);
    }
}
