//! The objects that an operator owns.

mod basics;
mod deletion;
mod drift;
mod jobs;
mod missing_kind;
mod policies;
mod pruning;
mod refusals;
mod restores;
mod rightness;
mod safety;
mod seeded;
mod tampering;
mod teardown;
mod told;
mod upgrade;
