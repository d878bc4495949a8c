//! `Members`, and the helpers for names and pod templates.

mod pacing;
mod pod_override;
mod ring;
mod rolling;
mod scaling;
mod seeded;
mod stored_formats;
mod unit_testing;
mod volumes;
