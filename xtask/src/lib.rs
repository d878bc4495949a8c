//! What `cargo xtask` shares with the demo, the soak and the benchmark.

pub mod cargo;
pub mod new;
#[path = "../../operator-testkit/src/progress.rs"]
pub mod progress;
pub mod python;

use std::process::ExitCode;

/// Prints the title of the next step.
pub fn heading(text: &str) {
    println!("\n== {text}");
}

/// Prints the error with its causes, if there is one.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
