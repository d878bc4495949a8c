//! What a set still waits for, in words for a condition and for `inspect`.

use super::{
    Choice, Member, Roster,
    health::{Health, RECOVERY_TIME},
};
use crate::time::rounded;

/// How many members a message names.
const MEMBERS_NAMED: usize = 3;

impl Roster {
    /// `None` if every member is there, ready and current. `next` is the member that is next in line.
    pub fn why_not_ready(&self, next: Option<&Choice>) -> Option<String> {
        if !self.is_observed {
            return Some("its controller has not seen its latest change".into());
        }
        let unhealthy = self.members.iter().filter_map(|member| self.trouble_of(member));
        let missing = self.missing().map(|ordinal| format!("{} has no pod", self.name(ordinal)));
        let mut parts: Vec<_> = unhealthy.chain(missing).take(MEMBERS_NAMED).collect();
        parts.extend(next.map(Choice::describe));
        if parts.is_empty() { None } else { Some(parts.join("; ")) }
    }

    fn trouble_of(&self, member: &Member) -> Option<String> {
        let name = &member.name;
        match &member.health {
            _ if !self.ordinals.contains(&member.ordinal) => {
                Some(format!("{name} is being removed"))
            }
            Health::Available => None,
            Health::JustReady => Some(format!("{name} has not been ready for minReadySeconds")),
            Health::Terminating => Some(format!("{name} is terminating")),
            Health::Unready(unready) => Some(match &unready.stuck {
                Some(why) => format!("{name} is not ready: {why}"),
                // The message has no running time in it, which would cost a write at each run.
                None if member.is_outdated() && unready.duration < RECOVERY_TIME => {
                    format!("{name} is not ready, and gets {} to recover", rounded(RECOVERY_TIME))
                }
                None => format!("{name} is not ready"),
            }),
        }
    }
}
