//! The command line of an operator binary.

mod clashes;
mod commands;
pub(crate) mod flags;
mod folder;
mod invocation;
mod logging;
#[cfg(feature = "otlp")]
mod otlp;
mod printing;
mod signals;

use std::process::ExitCode;

use clap::{
    ArgMatches, Args, FromArgMatches,
    error::{ContextKind, ErrorKind},
};

use self::{commands::Subcommand, flags::RunFlags, invocation::Invocation};
use crate::{Error, Operator, manager::Connection, panic, plan_mode};

impl Operator {
    /// Runs as the whole program: it reads the arguments, sets up logging, logs in, and stops on
    /// SIGTERM or Ctrl-C.
    pub async fn cli(self) -> ExitCode {
        self.cli_with(|operator, (): ()| operator).await
    }

    /// Like [`cli`](Self::cli), with flags of your own for the `run` command. A flag or a command
    /// that has a name of the SDK's is an error, which says what to rename.
    ///
    /// ```no_run
    /// # use operator_runtime::prelude::*;
    /// #[derive(clap::Args)]
    /// struct Flags {
    ///     /// The region to create databases in.
    ///     #[arg(long, default_value = "eu-west-1")]
    ///     region: String,
    /// }
    ///
    /// #[tokio::main]
    /// async fn main() -> ExitCode {
    ///     Operator::new("db.example.com").cli_with(|operator, flags: Flags| operator.state(flags)).await
    /// }
    /// ```
    pub async fn cli_with<Flags: clap::Args>(
        self,
        apply: impl FnOnce(Self, Flags) -> Self,
    ) -> ExitCode {
        panic::install_hook();
        match dispatch(self, apply).await {
            Ok(code) => code,
            Err(Failed::Usage(usage)) => explain(&usage),
            Err(Failed::Operator(error)) => fail(&error),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum Failed {
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error(transparent)]
    Operator(#[from] Error),
}

async fn dispatch<Flags: Args>(
    operator: Operator,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> Result<ExitCode, Failed> {
    let matches = commands::all::<Flags>(&operator.config.name)?.try_get_matches()?;
    let (command, options) = Subcommand::chosen(&matches);
    command.check_own_arguments::<Flags>()?;
    if matches!(command, Subcommand::Run) {
        let (ours, theirs) =
            (RunFlags::from_arg_matches(options)?, Flags::from_arg_matches(options)?);
        return Ok(run(ours, options, || apply(operator, theirs)).await);
    }
    if matches!(command, Subcommand::Plan) {
        // Before `apply`, which is the user's code.
        plan_mode::begin();
    }
    let printed = match command {
        Subcommand::Crds => printing::crds(operator.config, options),
        Subcommand::Handlers => printing::handlers(&operator.config).map(|()| ExitCode::SUCCESS),
        _ => {
            let ours = RunFlags::from_arg_matches(options)?;
            let mut operator = apply(operator, Flags::from_arg_matches(options)?);
            let environment = ours.apply(&mut operator.config, options)?;
            operator.config.check()?;
            let repeated = commands::repeatable::<Flags>(options);
            let invocation = Invocation { command, options, operator, environment, repeated };
            return Ok(invocation.execute().await?);
        }
    };
    Ok(printed?)
}

fn explain(usage: &clap::Error) -> ExitCode {
    // There is nowhere left to report a closed pipe.
    let _ = usage.print();
    if usage.get(ContextKind::InvalidSubcommand).is_some()
        && usage.kind() == ErrorKind::ArgumentConflict
    {
        eprintln!("Flags go after the command, as in `inspect -n shop`.");
    }
    ExitCode::from(if usage.use_stderr() { 2 } else { 0 })
}

fn fail(error: &Error) -> ExitCode {
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(
    flags: RunFlags,
    options: &ArgMatches,
    operator: impl FnOnce() -> Operator,
) -> ExitCode {
    let logging = logging::install(flags.log_format);
    let stop = signals::shutdown();
    let mut operator = operator();
    let started = match flags.apply(&mut operator.config, options) {
        Ok(environment) => operator.start(Connection::Found(environment), stop).await,
        Err(error) => Err(error),
    };
    let code = match started {
        Ok(()) => {
            tracing::info!("stopped");
            ExitCode::SUCCESS
        }
        Err(error) if tracing::enabled!(tracing::Level::ERROR) => {
            tracing::error!("{error}");
            ExitCode::FAILURE
        }
        Err(error) => fail(&error),
    };
    logging.flush().await;
    code
}
