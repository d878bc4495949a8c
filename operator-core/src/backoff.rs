//! How long to wait before trying something again. Every retry in the SDK uses one of the policies
//! here.
//!
//! The wait grows with each failure in a row, up to a cap. Some jitter is added, so that a thousand
//! objects that failed together do not all retry together. The jitter comes from a hash, and not
//! from a random generator, so the same failure always gives the same wait and tests can repeat it.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

/// The most jitter that is added, as a share of the wait.
const MOST_JITTER: f64 = 0.25;
/// Every policy has reached its cap after this many failures. The exponent stops growing here, so
/// that `growth` to that power cannot overflow.
const LARGEST_EXPONENT: i32 = 200;

/// How the wait grows with each failure in a row.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    /// The wait after the first failure.
    first: Duration,
    /// The factor by which each further failure lengthens the wait.
    growth: f64,
    /// The longest wait, before the jitter is added.
    cap: Duration,
}

impl Backoff {
    /// For a failing handler.
    pub const HANDLER: Self =
        Self { first: Duration::from_secs(1), growth: 2.0, cap: Duration::from_secs(300) };
    /// For a request about one object. The wait grows slowly, so that the request is retried soon
    /// after a short outage has ended.
    pub const REQUEST: Self =
        Self { first: Duration::from_millis(500), growth: 1.3, cap: Duration::from_secs(30) };
    /// For watches and logins. The cap is low, because the operator can do nothing until they
    /// succeed, and they are too few to load the server.
    pub const CONNECTION: Self =
        Self { first: Duration::from_millis(250), growth: 2.0, cap: Duration::from_secs(6) };
    /// For a write that keeps conflicting with another writer.
    pub const CONTENTION: Self =
        Self { first: Duration::from_millis(10), growth: 1.5, cap: Duration::from_secs(5) };
    /// For a request that the API server will refuse until a person fixes the cause.
    pub const RECHECK: Self =
        Self { first: Duration::from_secs(120), growth: 1.5, cap: Duration::from_secs(300) };
    /// Like [`Self::RECHECK`], but for a refusal that blocks a deletion. The waits are shorter,
    /// because somebody is probably waiting for the object to go.
    pub const DELETION_RECHECK: Self =
        Self { first: Duration::from_secs(15), growth: 1.5, cap: Duration::from_secs(120) };
    /// For a write that the API server accepts, but stores in another form, as when it prunes a
    /// field. The waits are long, because only a change of the CRD or of a webhook can give another
    /// outcome, and waiting loses no handler's data.
    pub const ALTERED: Self =
        Self { first: Duration::from_secs(600), growth: 2.0, cap: Duration::from_secs(6 * 3600) };

    /// The same policy with another first wait. The cap is raised to `first` if it is lower.
    pub fn starting_at(self, first: Duration) -> Self {
        Self { first, cap: self.cap.max(first), ..self }
    }

    /// The wait after this many `failures` in a row, with up to a quarter more as jitter. `seed`
    /// names what has failed, such as an object's UID, and decides the jitter.
    pub fn delay(self, failures: u32, seed: impl Hash) -> Duration {
        let earlier_failures = i32::try_from(failures.saturating_sub(1)).unwrap_or(i32::MAX);
        let factor = self.growth.powi(earlier_failures.min(LARGEST_EXPONENT));
        let seconds = (self.first.as_secs_f64() * factor).min(self.cap.as_secs_f64());
        let jitter = fraction((seed, failures)) * MOST_JITTER;
        // The conversion fails only if the wait is too long for a `Duration`.
        Duration::try_from_secs_f64(seconds * (1.0 + jitter)).unwrap_or(self.cap)
    }
}

/// A hash for use within one process. Never store it: another Rust version may hash differently.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number in `0.0..1.0` that depends only on `seed`. Different seeds are spread evenly.
pub fn fraction(seed: impl Hash) -> f64 {
    // Take only as many bits as an `f64` has exactly, so that the result cannot round up to 1.
    let bits = fingerprint(seed) >> (u64::BITS - f64::MANTISSA_DIGITS);
    bits as f64 / (1_u64 << f64::MANTISSA_DIGITS) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waits_double_up_to_the_cap_and_differ_by_seed() {
        for (failures, seconds) in [(1, 1.0), (2, 2.0), (5, 16.0), (20, 300.0), (u32::MAX, 300.0)] {
            let waits = (0..50)
                .map(|seed| Backoff::HANDLER.delay(failures, seed).as_secs_f64())
                .collect::<Vec<_>>();
            assert!(waits.iter().all(|wait| (seconds..seconds * 1.25).contains(wait)), "{waits:?}");
            assert!(waits.iter().any(|wait| *wait != waits[0]));
        }
    }

    #[test]
    fn an_absurd_first_wait_does_not_overflow() {
        assert_eq!(Backoff::HANDLER.starting_at(Duration::MAX).delay(9, 0), Duration::MAX);
    }
}
