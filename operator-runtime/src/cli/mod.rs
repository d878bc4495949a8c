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
    ArgMatches, Args, FromArgMatches,
    error::{ContextKind, ErrorKind},
};

use self::{
    commands::{Subcommand, get},
    flags::RunFlags,
};
use crate::{
    Error, Operator,
    admin::{CommandContext, doctor, inspect, migrate, retry, uninstall},
    client::auth::Environment,
    config::NamespaceFilter,
    manager::Connection,
    panic,
};

/// The exit code of a command that ran, but found a problem or refused to act.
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
    let (command, options) = Subcommand::chosen::<Flags>(&matches);
    let text = |name| get::<String>(options, name).map(String::as_str);
    let is_set = |name| get(options, name) == Some(&true);
    let printed = |()| ExitCode::SUCCESS;
    let report = match command {
        Subcommand::Run => {
            let (ours, theirs) = (RunFlags::from_arg_matches(options)?, Flags::from_arg_matches(options)?);
            return Ok(run(ours, options, || apply(operator, theirs)).await);
        }
        Subcommand::Crds => return Ok(printing::crds(operator.config, options).map(printed)?),
        Subcommand::Handlers => return Ok(printing::handlers(&operator.config).map(printed)?),
        Subcommand::Rbac => {
            let (operator, _) = with_flags(operator, options, apply)?;
            return Ok(printing::rbac(&operator.config).map(printed)?);
        }
        Subcommand::Manifests => {
            let (operator, _) = with_flags(operator, options, apply)?;
            let repeated = commands::repeatable::<Flags>(options);
            return Ok(printing::manifests(operator.config, options, repeated).map(printed)?);
        }
        Subcommand::Doctor => {
            let (operator, environment) = with_flags(operator, options, apply)?;
            let program = std::env::args_os().next().unwrap_or_default();
            let flags: String =
                commands::repeatable::<Flags>(options).iter().map(|flag| format!(" {flag}")).collect();
            let migrate = &Subcommand::Migrate.name::<Flags>();
            let options = doctor::Options {
                user: text("as"),
                migrate,
                program: &program.to_string_lossy(),
                flags: &flags,
            };
            doctor::run(operator.config, &operator.states, environment, options).await?
        }
        Subcommand::Inspect => {
            inspect::run(&connect(operator, options, apply).await?, text("target")).await?
        }
        Subcommand::Retry => {
            retry::run(&connect(operator, options, apply).await?, text("target").unwrap_or_default()).await?
        }
        Subcommand::Migrate => {
            migrate::run(connect(operator, options, apply).await?, text("target"), is_set("dry-run")).await?
        }
        Subcommand::Uninstall => {
            let (records, dry_run) = (is_set("records"), is_set("dry-run"));
            let namespace = text("from-namespace");
            let removal = uninstall::Removal { target: text("target"), namespace, records, dry_run };
            let (mut operator, environment) = with_flags(operator, options, apply)?;
            if let Some(namespace) = namespace {
                operator.config.namespaces = NamespaceFilter::only(namespace)?;
            }
            let context = CommandContext::connect(operator.config, &operator.states, environment).await?;
            uninstall::run(&context, removal).await?
        }
    };
    let output = if text("output") == Some("json") { format!("{:#}\n", report.json) } else { report.text };
    printing::print(&output)?;
    Ok(ExitCode::from(if report.is_well { 0 } else { NEEDS_ATTENTION }))
}

/// Applies the user's flags and ours, and says where to look for the cluster.
fn with_flags<Flags: Args>(
    operator: Operator,
    options: &ArgMatches,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> Result<(Operator, Environment), Failed> {
    let ours = RunFlags::from_arg_matches(options)?;
    let mut operator = apply(operator, Flags::from_arg_matches(options)?);
    let environment = ours.apply(&mut operator.config, options)?;
    operator.config.check()?;
    Ok((operator, environment))
}

async fn connect<Flags: Args>(
    operator: Operator,
    options: &ArgMatches,
    apply: impl FnOnce(Operator, Flags) -> Operator,
) -> Result<CommandContext, Failed> {
    let (operator, environment) = with_flags(operator, options, apply)?;
    Ok(CommandContext::connect(operator.config, &operator.states, environment).await?)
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
