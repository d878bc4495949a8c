//! What all replicas of an operator must have in common to share its objects: the shard of each
//! object, the timing of a Lease, and the Lease as it is stored.
//!
//! A *shard* is the group of objects that one Lease stands for. A leader election is the case of
//! one shard. [`crate::election`] decides who takes which Lease.
//!
//! Clocks differ between machines, so the times in a Lease are never compared with this machine's
//! clock. A Lease has expired when this process has seen it unchanged for the Lease's duration.

mod object;

use std::{fmt, time::Duration};

pub use object::{Lease, LeaseWrite, Scope, collection_path, selector, take_over_name};

/// How replicas divide the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// One replica handles all objects.
    Leader,
    /// Objects are split into this many shards, which the replicas share out.
    Shards(u32),
}

impl Mode {
    /// How many Leases there are to hold.
    pub fn shards(self) -> u32 {
        match self {
            Self::Leader => 1,
            Self::Shards(count) => count,
        }
    }

    /// The shard of the object with this UID. The hash must never change: in a rolling update, the
    /// old and the new release would otherwise both handle an object.
    pub fn shard_of(self, uid: &str) -> u32 {
        if self.shards() <= 1 {
            return 0;
        }
        let digest = ring::digest::digest(&ring::digest::SHA256, uid.as_bytes());
        let first_four_bytes = std::array::from_fn(|index| digest.as_ref()[index]);
        u32::from_be_bytes(first_four_bytes) % self.shards()
    }
}

/// The command-line flag that selects the mode.
impl fmt::Display for Mode {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Leader => out.write_str("--leader-elect"),
            Self::Shards(count) => write!(out, "--shards {count}"),
        }
    }
}

/// How long a Lease lasts, and the periods that follow from that duration. The proportions are
/// client-go's: a Lease of 15 s has a renew deadline of 10 s, and is renewed every 2 s.
#[derive(Clone, Copy, Debug)]
pub struct Timing(pub Duration);

impl Timing {
    /// How long a holder may go on handling objects after it has sent a renewal that succeeded. It
    /// is shorter than the Lease, so that the holder stops before another replica can take over.
    pub fn renew_deadline(self) -> Duration {
        self.0 * 2 / 3
    }

    /// The time between renewals.
    pub fn retry_period(self) -> Duration {
        self.0 * 2 / 15
    }

    /// The time between polls of the Leases. It bounds how long a clean handover takes.
    pub fn poll_period(self) -> Duration {
        (self.0 / 15).min(Duration::from_secs(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_uid_keeps_its_shard_in_every_release() {
        // The first four bytes of SHA-256("abc") are ba7816bf.
        assert_eq!(
            [8, 3, 64].map(|count| Mode::Shards(count).shard_of("abc")),
            [8, 3, 64].map(|n| 0xba78_16bf_u32 % n)
        );
    }
}
