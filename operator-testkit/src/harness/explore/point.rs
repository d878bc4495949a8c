//! The places at which an exploration injects a fault, and their names.

use std::{fmt, str::FromStr};

/// What goes wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    CrashBefore,
    CrashAfter,
    LostReply,
    HeldWatch,
    Downtime,
}

const NAMES: [(Mishap, &str); 5] = [
    (Mishap::CrashBefore, "a crash before"),
    (Mishap::CrashAfter, "a crash after"),
    (Mishap::LostReply, "a lost reply to"),
    (Mishap::HeldWatch, "a late watch of"),
    (Mishap::Downtime, "downtime during"),
];

/// Its text is the same in each exploration of a scenario, so that a replay finds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FaultPoint {
    pub(super) mishap: Mishap,
    /// A write, such as `patch buckets.example.com/status logs #2`, or the resource of a watch.
    pub(super) at: String,
}

impl fmt::Display for FaultPoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name =
            NAMES.iter().find(|(mishap, _)| *mishap == self.mishap).map_or("", |(_, name)| name);
        write!(out, "{name} {}", self.at)
    }
}

impl FromStr for FaultPoint {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let parse = |(mishap, name): (Mishap, &str)| {
            Some(Self { mishap, at: text.strip_prefix(name)?.strip_prefix(' ')?.into() })
        };
        NAMES.into_iter().find_map(parse).ok_or(())
    }
}

/// At most `limit` of `all`, evenly spread.
pub(super) fn spread<T>(all: Vec<T>, limit: usize) -> Vec<T> {
    let count = all.len();
    let is_kept = |index: usize| count <= limit || index * limit % count < limit;
    all.into_iter()
        .enumerate()
        .filter(|(index, _)| is_kept(*index))
        .map(|(_, point)| point)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_is_read_from_its_text() {
        for (mishap, _) in NAMES {
            let point = FaultPoint { mishap, at: "create secrets a #1".into() };
            assert_eq!(point.to_string().parse(), Ok(point));
        }
        assert_eq!("a crash".parse::<FaultPoint>(), Err(()));
    }

    #[test]
    fn the_points_that_are_kept_reach_to_the_end() {
        assert_eq!(spread((0..10).collect(), 4), [0, 3, 5, 8]);
        for (count, limit) in (0..20).flat_map(|count| (0..20).map(move |limit| (count, limit))) {
            assert_eq!(spread(vec![(); count], limit).len(), count.min(limit));
        }
    }
}
