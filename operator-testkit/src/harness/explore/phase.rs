//! Where the operator is in its life during one run of a crash test.
//!
//! A *run* plays the test's function, the *scenario*, with at most one fault: a crash at one write
//! of the operator, a lost reply, a late watch, or *downtime*, in which the operator is down during
//! one write of the scenario. A *clean run* has no fault.
//!
//! Two parties move a run through its phases. The *interceptor* (`intercept.rs`) sees each request,
//! and so knows when the fault is due. The *supervisor* (`supervisor.rs`) starts and ends the
//! operator. Each waits for the phases that the other sets.
//!
//! ```text
//! Starting --> Up --> Crashing --> Down --> Restarting --> UpAgain
//!     |                ^    |                   ^
//!     '----------------'    '-------------------'
//! ```
//!
//! A run has one fault, so no phase comes twice. The restart that follows the end of every run is
//! not among the phases.

/// The state of a run. Each variant says what holds in it, and who moves the run on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::harness) enum Phase {
    /// The supervisor is starting the operator for the first time, and the scenario has not begun.
    ///
    /// Once the operator's watches are live, the supervisor moves on to `Up`. The operator may
    /// write before that, for an object that exists already. If the crash is due at such a write,
    /// the interceptor moves on to `Crashing`.
    Starting,
    /// The first operator runs, and the scenario plays.
    ///
    /// When the write comes at which a crash or downtime is due, the interceptor moves on to
    /// `Crashing`. A clean run ends in this phase, and so does a run with a lost reply or a late
    /// watch.
    Up,
    /// The operator counts as dead, though its thread still runs. No new request of the operator
    /// reaches the server, and the scenario's writes wait.
    ///
    /// The supervisor lets the writes that are under way end, and ends the operator. It then moves
    /// on to `Down` if the fault is downtime, and to `Restarting` otherwise.
    Crashing,
    /// No operator runs. The interceptor sends the one write of the scenario that the downtime is
    /// for, and moves on to `Restarting`.
    Down,
    /// The supervisor is starting a new operator, and the scenario's writes wait.
    ///
    /// Once that operator's watches are live, the supervisor moves on to `UpAgain`.
    Restarting,
    /// The second operator runs, and the scenario plays on to its end. No phase follows.
    UpAgain,
}

impl Phase {
    /// Whether an operator has started and is not crashing.
    pub(in crate::harness) fn is_up(self) -> bool {
        matches!(self, Self::Up | Self::UpAgain)
    }
}
