//! The command line of an operator's binary.
//!
//! The binary has the SDK's commands, such as `run`, `manifests` and `doctor`. With no command, it
//! runs the operator. Most commands take the flags of `run`, so that they describe the operator as
//! it would run with those flags. The *program*, which is the user's own crate, can add flags.
//!
//! - `parser` builds the parser from `commands` (the commands and their own `arguments`), `flags`
//!   (the flags of `run`) and the program's flags. `clashes` checks that no name is used twice.
//! - `run` runs the operator, with `logging` and `signals`.
//! - `invocation` carries out the other commands. Those that need no cluster are in `printing` and
//!   `handlers`.
//!
//! The exit code is 0 for success, 1 for an error and 2 for wrong usage. See `exit_code` for more.

mod arguments;
mod breaking;
mod clashes;
mod commands;
mod exit_code;
pub(crate) mod flags;
mod folder;
mod handlers;
mod invocation;
mod logging;
#[cfg(feature = "otlp")]
mod otlp;
mod parser;
mod printing;
mod repeat;
mod run;
mod signals;

use std::process::ExitCode;

use clap::{
    ArgMatches, Args, FromArgMatches,
    error::{ContextKind, ErrorKind},
};

use self::{arguments::Arguments, commands::Subcommand, flags::RunFlags, invocation::Invocation};
use crate::{Error, Operator, net::in_a_pod, panic, plan_mode};

impl Operator {
    /// Runs as the whole program: it reads the arguments, sets up logging, logs in, and stops on
    /// SIGTERM or Ctrl-C.
    pub async fn cli(self) -> ExitCode {
        self.cli_with(|operator, (): ()| operator).await
    }

    /// Like [`cli`](Self::cli), with flags of your own. `apply` is called with the parsed flags
    /// before the command is carried out. If one of your flags or commands has the same name as one
    /// of the SDK's, the error says what to rename.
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
    ///     Operator::new("db.example.com")
    ///         .cli_with(|operator, flags: Flags| operator.state(flags))
    ///         .await
    /// }
    /// ```
    pub async fn cli_with<Flags: clap::Args>(
        self,
        apply: impl FnOnce(Self, Flags) -> Self,
    ) -> ExitCode {
        panic::install_hook();
        match dispatch(self, apply).await {
            Ok(code) => code,
            Err(CliError::Usage(usage)) => print_usage(&usage),
            Err(CliError::Operator(error)) => exit_code::print_error(&error),
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum CliError {
    /// The arguments are wrong. clap also returns the text of `--help` and `--version` this way.
    #[error(transparent)]
    Usage(#[from] clap::Error),
    #[error(transparent)]
    Operator(#[from] Error),
}

/// Parses the command line and carries out the command. `apply` is the program's function that
/// gives the program's own `Flags` to the operator.
async fn dispatch<Flags: Args>(
    operator: Operator,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> Result<ExitCode, CliError> {
    let all_matches = parser::build::<Flags>(&operator.config.name)?.try_get_matches()?;
    let (command, matches) = Subcommand::chosen(&all_matches);
    parser::check_own_arguments::<Flags>(command)?;
    let arguments = Arguments::new(matches);

    match command {
        Subcommand::Run => {
            let run_flags = RunFlags::from_arg_matches(matches)?;
            let program_flags = Flags::from_arg_matches(matches)?;
            Ok(run::run(run_flags, matches, || apply(operator, program_flags)).await)
        }
        // These two commands do not take the flags of `run`.
        Subcommand::Crds => {
            let operator = apply_if_taken(operator, apply, command, matches)?;
            Ok(printing::crds(operator.config, arguments)?)
        }
        Subcommand::Handlers => {
            let operator = apply_if_taken(operator, apply, command, matches)?;
            Ok(handlers::print(&operator.config)?)
        }
        _ => {
            // `plan` must change nothing in the cluster. `apply` is the program's code and may send
            // requests, so every write is turned into a dry run before `apply` is called.
            if matches!(command, Subcommand::Plan) {
                plan_mode::begin();
            }
            let run_flags = RunFlags::from_arg_matches(matches)?;
            let crds_before = operator.config.crds.len();
            let mut operator = apply(operator, Flags::from_arg_matches(matches)?);
            if operator.config.crds.len() > crds_before {
                check_agrees_with_crds::<Flags>(command)?;
            }
            let environment = run_flags.apply(&mut operator.config, matches)?;
            if describes_a_pod(command, arguments) {
                operator.config.assume_a_pod();
            }
            operator.config.check()?;
            let given_flags = repeat::given_flags::<Flags>(matches);
            let invocation = Invocation { arguments, operator, environment, given_flags };
            Ok(invocation.execute(command).await?)
        }
    }
}

/// Gives the program's flags to the operator, if `command` takes them.
fn apply_if_taken<Flags: Args>(
    operator: Operator,
    apply: impl FnOnce(Operator, Flags) -> Operator,
    command: Subcommand,
    matches: &ArgMatches,
) -> Result<Operator, clap::Error> {
    if parser::takes_program_flags::<Flags>(command) {
        Ok(apply(operator, Flags::from_arg_matches(matches)?))
    } else {
        Ok(operator)
    }
}

/// Checks that `manifests` and `chart` print the same CRDs as `crds`. It is called when the
/// program's function `apply` has added a CRD. If `crds` does not take the program's flags, that
/// command never calls `apply`, and would leave the added CRD out.
fn check_agrees_with_crds<Flags: Args>(command: Subcommand) -> Result<(), Error> {
    let prints_crds = matches!(command, Subcommand::Manifests | Subcommand::Chart);
    if prints_crds && !parser::takes_program_flags::<Flags>(Subcommand::Crds) {
        return Err(Error::setup(
            "the function given to `cli_with` adds a CRD that the command `crds` would leave out, \
             because a flag of yours is required or has the name of one of that command's; call \
             `.crd` before `cli_with`",
        ));
    }
    Ok(())
}

/// Whether the command is about the operator as it is deployed, and not about a local run.
fn describes_a_pod(command: Subcommand, arguments: Arguments<'_>) -> bool {
    match command {
        Subcommand::Rbac | Subcommand::Manifests | Subcommand::Chart => true,
        // `--as` names the ServiceAccount of the deployed pods.
        Subcommand::Doctor | Subcommand::Plan => arguments.text("as").is_some() || in_a_pod(),
        _ => false,
    }
}

fn print_usage(usage: &clap::Error) -> ExitCode {
    // If the output has been closed, there is nowhere left to report that.
    let _ = usage.print();
    // For `-n shop inspect`, clap says only that the command cannot be used with that flag.
    if usage.get(ContextKind::InvalidSubcommand).is_some()
        && usage.kind() == ErrorKind::ArgumentConflict
    {
        eprintln!("Flags go after the command, as in `inspect -n shop`.");
    }
    // `--help` and `--version` print to stdout, and are no failure.
    if usage.use_stderr() { ExitCode::from(exit_code::USAGE) } else { ExitCode::SUCCESS }
}
