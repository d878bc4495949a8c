//! The faults that a crash test injects, the places at which it injects them, and their names.
//!
//! A crash test (`Harness::explore`) plays the test's function, the *scenario*, many times. Each
//! *run* has one fault, except for the two *clean runs* that the others are compared with.
//!
//! A report names a fault point, as in `a crash before create secrets db #1`. The user can give
//! that text back to replay the one run, so the text must be the same each time that the test runs.

use std::{fmt, str::FromStr};

/// What goes wrong in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mishap {
    /// The operator crashes just before a write, which the server never gets.
    CrashBefore,
    /// The server stores a write, and the operator crashes before it gets the reply.
    CrashAfter,
    /// The server stores a write, and the connection breaks. The operator keeps running.
    LostReply,
    /// Each event of one resource's watch comes late, so the operator acts on a stale cache.
    LateWatch,
    /// The operator is down while the scenario makes a write, so it sees no event for that write.
    Downtime,
}

impl Mishap {
    const ALL: [Self; 5] =
        [Self::CrashBefore, Self::CrashAfter, Self::LostReply, Self::LateWatch, Self::Downtime];

    /// The words that begin the text of a fault point.
    fn words(self) -> &'static str {
        match self {
            Self::CrashBefore => "a crash before",
            Self::CrashAfter => "a crash after",
            Self::LostReply => "a lost reply to",
            Self::LateWatch => "a late watch of",
            Self::Downtime => "downtime during",
        }
    }
}

/// One mishap at one place. Each run but the clean runs has exactly one fault point.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct FaultPoint {
    pub(super) mishap: Mishap,
    /// The name of a write, such as `patch buckets.example.com/status logs #2`. For a late watch,
    /// the resource that is watched.
    pub(super) at: String,
}

impl fmt::Display for FaultPoint {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} {}", self.mishap.words(), self.at)
    }
}

impl FromStr for FaultPoint {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        for mishap in Mishap::ALL {
            if let Some(rest) = text.strip_prefix(mishap.words())
                && let Some(at) = rest.strip_prefix(' ')
            {
                return Ok(Self { mishap, at: at.into() });
            }
        }
        Err(())
    }
}

/// Picks at most `limit` of `all`, evenly spread, so that the end of a scenario is tested too.
pub(super) fn spread<T>(all: Vec<T>, limit: usize) -> Vec<T> {
    let count = all.len();
    if count <= limit {
        return all;
    }
    let mut picked = Vec::new();
    for (index, item) in all.into_iter().enumerate() {
        // `index * limit` grows by `limit` with each item, and so reaches `limit` multiples of
        // `count` in all. Pick each item at which the product has just reached such a multiple. For
        // 4 of 10 items, the products 0, 12, 20 and 32 pick the items 0, 3, 5 and 8.
        if (index * limit) % count < limit {
            picked.push(item);
        }
    }
    picked
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_point_is_read_from_its_text() {
        for mishap in Mishap::ALL {
            let point = FaultPoint { mishap, at: "create secrets a #1".into() };
            assert_eq!(point.to_string().parse(), Ok(point));
        }
        assert_eq!("a crash".parse::<FaultPoint>(), Err(()));
    }

    #[test]
    fn the_points_that_are_picked_reach_to_the_end() {
        assert_eq!(spread((0..10).collect(), 4), [0, 3, 5, 8]);
        for count in 0..20 {
            for limit in 0..20 {
                assert_eq!(spread(vec![(); count], limit).len(), count.min(limit));
            }
        }
    }
}
