//! What `cargo xtask` shares with the demo, the soak and the benchmark.

pub mod cargo;
pub mod new;
#[path = "../../operator-testkit/src/progress.rs"]
pub mod progress;
pub mod python;

use std::process::ExitCode;

pub fn heading(text: &str) {
    println!("\n== {text}");
}

pub fn exit_code(done: anyhow::Result<()>) -> ExitCode {
    match done {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
