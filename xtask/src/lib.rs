//! What `cargo xtask` shares with the demo, the soak, the benchmark and the tests on the node.

pub mod cargo;
pub mod new;
pub mod node;
// The file is included by its path, since depending on the testkit would build the whole SDK.
#[path = "../../operator-testkit/src/progress.rs"]
pub mod progress;
pub mod python;

use std::process::ExitCode;

/// Prints the title of the next step.
pub fn heading(text: &str) {
    println!("\n== {text}");
}

/// Turns the result of a `main` into its exit code. An error is printed with its causes.
pub fn exit_code(result: anyhow::Result<()>) -> ExitCode {
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
