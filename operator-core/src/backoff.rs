//! The one back-off policy: exponential, capped and jittered.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::Duration,
};

/// How the wait grows with each failure in a row.
#[derive(Clone, Copy, Debug)]
pub struct Backoff {
    first: Duration,
    growth: f64,
    cap: Duration,
}

impl Backoff {
    /// For a failing handler.
    pub const HANDLER: Self = Self::new(Duration::from_secs(1), 2.0, Duration::from_secs(300));
    /// For a request about one object. It grows slowly, so that a short outage ends in a short
    /// wait.
    pub const REQUEST: Self = Self::new(Duration::from_millis(500), 1.3, Duration::from_secs(30));
    /// For watches and logins, which are few and which everything else waits for.
    pub const CONNECTION: Self = Self::new(Duration::from_millis(250), 2.0, Duration::from_secs(6));
    /// For a write that keeps conflicting with another writer.
    pub const CONTENTION: Self = Self::new(Duration::from_millis(10), 1.5, Duration::from_secs(5));
    /// For a refusal that only a person can fix.
    pub const RECHECK: Self = Self::new(Duration::from_secs(120), 1.5, Duration::from_secs(300));
    /// For a refusal that keeps an object from being deleted.
    pub const DELETION_RECHECK: Self =
        Self::new(Duration::from_secs(15), 1.5, Duration::from_secs(120));

    const fn new(first: Duration, growth: f64, cap: Duration) -> Self {
        Self { first, growth, cap }
    }

    /// The same growth from another first wait.
    pub fn starting_at(self, first: Duration) -> Self {
        Self { first, cap: self.cap.max(first), ..self }
    }

    /// The wait after `failures` in a row, plus up to a quarter that depends on `seed`.
    pub fn delay(self, failures: u32, seed: impl Hash) -> Duration {
        let exponent = i32::try_from(failures.saturating_sub(1).min(200)).unwrap_or_default();
        let plain =
            (self.first.as_secs_f64() * self.growth.powi(exponent)).min(self.cap.as_secs_f64());
        Duration::try_from_secs_f64(plain * (1.0 + fraction((seed, failures)) / 4.0))
            .unwrap_or(self.cap)
    }
}

/// A hash for use within one process. It is never stored.
pub fn fingerprint(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A number in `0.0..1.0` that is spread evenly over seeds.
pub fn fraction(seed: impl Hash) -> f64 {
    (fingerprint(seed) >> 11) as f64 / (1u64 << 53) as f64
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
