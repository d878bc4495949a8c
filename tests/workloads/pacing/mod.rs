//! Paced restarts.

mod commands;
#[path = "../../support/fixture/fleet.rs"]
mod fleet;
mod halting;
mod scene;
mod seeded;
mod turns;
mod waiting;
mod windows;
