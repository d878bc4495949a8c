//! The command `run`: sets up logging and signals, and runs the operator until it stops.

use std::process::ExitCode;

use clap::ArgMatches;

use super::{exit_code, flags::RunFlags, logging, signals};
use crate::{Operator, manager::Connection};

/// Runs the operator that `make_operator` returns, until a signal or an error stops it.
/// `make_operator` runs the user's own code. It is called once logging is set up, so that the lines
/// which that code logs are not lost.
pub(super) async fn run(
    flags: RunFlags,
    matches: &ArgMatches,
    make_operator: impl FnOnce() -> Operator,
) -> ExitCode {
    let logging = logging::install(flags.log_format);
    let stop = signals::shutdown();
    let mut operator = make_operator();
    let result = match flags.apply(&mut operator.config, matches) {
        Ok(environment) => operator.start(Connection::LogIn(environment), stop).await,
        Err(error) => Err(error),
    };
    let code = match result {
        Ok(()) => {
            tracing::info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) if tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
        // The log is turned off, as with `RUST_LOG=off`, but the user must still learn the cause.
        Err(error) => exit_code::print_error(&error),
    };
    logging.flush().await;
    code
}
