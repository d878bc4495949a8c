//! The command line of an operator binary.

mod commands;
pub(crate) mod flags;
mod logging;
#[cfg(feature = "otlp")]
mod otlp;
mod printing;
mod signals;

use std::process::ExitCode;

use clap::{
    ArgMatches, Args, Command, FromArgMatches,
    error::{ContextKind, ErrorKind},
};

use self::{commands::get, flags::RunFlags};
use crate::{
    Error, Operator,
    admin::{CommandContext, doctor, inspect, retry, uninstall},
    client::auth::Environment,
    manager::Connection,
    panic,
};

/// The command worked, and found something wrong or had to refuse.
const NEEDS_ATTENTION: u8 = 3;

impl Operator {
    /// Runs as the whole program: it reads the arguments, sets up logging, logs in, and stops on
    /// SIGTERM or Ctrl-C.
    pub async fn cli(self) -> ExitCode {
        self.cli_with(|operator, (): ()| operator).await
    }

    /// Like [`cli`](Self::cli), with flags of your own for the `run` command.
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
    pub async fn cli_with<Flags: clap::Args>(self, apply: impl FnOnce(Self, Flags) -> Self) -> ExitCode {
        main(self, apply).await
    }
}

async fn main<Flags: Args>(operator: Operator, apply: impl FnOnce(Operator, Flags) -> Operator) -> ExitCode {
    panic::install_hook();
    let matches = match commands::all::<Flags>(&operator.config.name).map(Command::try_get_matches) {
        Ok(Ok(matches)) => matches,
        Ok(Err(usage)) => return explain(&usage),
        Err(error) => return fail(&error),
    };
    let (command, options) = matches.subcommand().unwrap_or(("run", &matches));
    let printed = match command {
        "crds" => printing::crds(operator.config, options),
        "handlers" => printing::handlers(&operator.config),
        _ => {
            let (ours, theirs) = match RunFlags::from_arg_matches(options)
                .and_then(|ours| Ok((ours, Flags::from_arg_matches(options)?)))
            {
                Ok(flags) => flags,
                Err(usage) => return explain(&usage),
            };
            if command == "run" {
                return run(ours, options, || apply(operator, theirs)).await;
            }
            let repeated = commands::repeatable::<Flags>(options);
            return Box::pin(other(command, apply(operator, theirs), ours, options, repeated))
                .await
                .unwrap_or_else(|error| fail(&error));
        }
    };
    printed.map_or_else(|error| fail(&error), |()| ExitCode::SUCCESS)
}

fn explain(usage: &clap::Error) -> ExitCode {
    // There is nowhere left to report a closed pipe.
    let _ = usage.print();
    if usage.get(ContextKind::InvalidSubcommand).is_some() && usage.kind() == ErrorKind::ArgumentConflict {
        eprintln!("Flags go after the command, as in `inspect -n shop`.");
    }
    ExitCode::from(if usage.use_stderr() { 2 } else { 0 })
}

fn fail(error: &Error) -> ExitCode {
    eprintln!("error: {error}");
    ExitCode::FAILURE
}

async fn run(flags: RunFlags, options: &ArgMatches, operator: impl FnOnce() -> Operator) -> ExitCode {
    let logging = match logging::install(flags.log_format) {
        Ok(logging) => logging,
        Err(error) => return fail(&error),
    };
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

async fn other(
    command: &str,
    mut operator: Operator,
    flags: RunFlags,
    options: &ArgMatches,
    repeated: Vec<String>,
) -> Result<ExitCode, Error> {
    let environment = flags.apply(&mut operator.config, options)?;
    operator.config.check()?;
    match command {
        "rbac" => printing::rbac(&operator.config)?,
        "manifests" => printing::manifests(operator.config, options, repeated)?,
        _ => return against_a_cluster(command, &operator, environment, options, &repeated).await,
    }
    Ok(ExitCode::SUCCESS)
}

async fn against_a_cluster(
    command: &str,
    operator: &Operator,
    environment: Environment,
    options: &ArgMatches,
    repeated: &[String],
) -> Result<ExitCode, Error> {
    let text = |name| get::<String>(options, name).map(String::as_str);
    let is_set = |name| get(options, name) == Some(&true);
    let report = if command == "doctor" {
        let program = std::env::args_os().next().unwrap_or_default();
        let flags: String = repeated.iter().map(|flag| format!(" {flag}")).collect();
        doctor::run(
            &operator.config,
            &operator.states,
            environment,
            doctor::Examination { user: text("as"), program: &program.to_string_lossy(), flags: &flags },
        )
        .await?
    } else {
        let (context, target) =
            (CommandContext::connect(&operator.config, &operator.states, environment).await?, text("target"));
        match command {
            "inspect" => inspect::run(&context, target).await?,
            "retry" => retry::run(&context, target.unwrap_or_default()).await?,
            _ => {
                uninstall::run(
                    &context,
                    uninstall::Removal { target, records: is_set("records"), dry_run: is_set("dry-run") },
                )
                .await?
            }
        }
    };
    printing::print(&if text("output") == Some("json") {
        format!("{:#}\n", report.json)
    } else {
        report.text
    })?;
    Ok(ExitCode::from(if report.is_well { 0 } else { NEEDS_ATTENTION }))
}
