//! Carries out every command other than `run`, `crds` and `handlers`. `dispatch` in `mod.rs` calls
//! this once it has applied the flags to the operator. It reads the command's own arguments, calls
//! the command, prints the result and chooses the exit code.

use std::{io::IsTerminal, process::ExitCode};

use futures::future::LocalBoxFuture;
use operator_core::client::auth::Environment;
use serde_json::Value;

use super::{
    arguments::Arguments,
    commands::Subcommand,
    exit_code::{NEEDS_ATTENTION, UNPREDICTED},
    printing,
};
use crate::{
    Error, Operator,
    commands::admin::{
        CommandContext, Report, check_crds, doctor, inspect, migrate, plan, retry, rollout,
        uninstall,
    },
    config::NamespaceFilter,
};

/// All that a command is given.
pub(super) struct Invocation<'a> {
    pub(super) arguments: Arguments<'a>,
    pub(super) operator: Operator,
    /// Where to look for credentials.
    pub(super) environment: Environment,
    /// The flags that a suggested command or a generated Deployment must repeat.
    pub(super) given_flags: Vec<String>,
}

impl<'a> Invocation<'a> {
    /// Carries out `command`. The future is boxed here, so that its code is compiled once, and not
    /// again in the user's crate.
    pub(super) fn execute(
        self,
        command: Subcommand,
    ) -> LocalBoxFuture<'a, Result<ExitCode, Error>> {
        Box::pin(self.execute_unboxed(command))
    }

    async fn execute_unboxed(self, command: Subcommand) -> Result<ExitCode, Error> {
        let arguments = self.arguments;
        let report = match command {
            Subcommand::Rbac => return printing::rbac(&self.operator.config),
            Subcommand::Manifests => {
                return printing::manifests(self.operator.config, arguments, self.given_flags);
            }
            Subcommand::Chart => {
                return printing::chart(self.operator.config, arguments, self.given_flags);
            }
            Subcommand::Plan => return self.plan().await,
            Subcommand::Doctor => self.doctor().await?,
            Subcommand::CheckCrds => check_crds::run(&self.connect().await?).await?,
            Subcommand::Inspect => inspect::run(&self.connect().await?, arguments.target()).await?,
            Subcommand::Retry => {
                let target =
                    arguments.target().ok_or_else(|| Error::setup("name an object or a kind"))?;
                retry::run(&self.connect().await?, target).await?
            }
            Subcommand::Rollout => {
                let action = arguments.get("action").copied().unwrap_or(rollout::Action::Status);
                rollout::run(self.connect().await?, action, arguments.target()).await?
            }
            Subcommand::Migrate => {
                let dry_run = arguments.is_set("dry-run");
                let options = migrate::Options { kind: arguments.target(), dry_run };
                migrate::run(self.connect().await?, options).await?
            }
            Subcommand::Uninstall => self.uninstall().await?,
            Subcommand::Run | Subcommand::Crds | Subcommand::Handlers => {
                unreachable!("`dispatch` carries out these commands itself")
            }
        };
        print_result(arguments, &report.text, &report.json)?;
        Ok(if report.needs_attention { NEEDS_ATTENTION.into() } else { ExitCode::SUCCESS })
    }

    async fn connect(self) -> Result<CommandContext, Error> {
        CommandContext::connect(self.operator.config, &self.operator.states, self.environment).await
    }

    async fn doctor(self) -> Result<Report, Error> {
        let command_line = CommandLine::new(&self.given_flags);
        let options = command_line.doctor_options(self.arguments);
        doctor::run(self.operator.config, &self.operator.states, self.environment, options).await
    }

    async fn uninstall(mut self) -> Result<Report, Error> {
        let options = uninstall::Options {
            target: self.arguments.target(),
            namespace: self.arguments.text("from-namespace"),
            operators_scope: self.operator.config.namespaces.clone(),
            records: self.arguments.is_set("records"),
            dry_run: self.arguments.is_set("dry-run"),
        };
        // `--from-namespace` names a namespace that the operator has stopped watching. The
        // operator's own flags no longer select that namespace, so their selection is replaced.
        if let Some(namespace) = options.namespace {
            self.operator.config.namespaces = NamespaceFilter::only(namespace)?;
        }
        uninstall::run(&self.connect().await?, options).await
    }

    async fn plan(self) -> Result<ExitCode, Error> {
        let Self { arguments, operator, environment, given_flags } = self;
        let context =
            CommandContext::connect(operator.config, &operator.states, environment).await?;
        let command_line = CommandLine::new(&given_flags);
        let options = plan::Options {
            target: arguments.target(),
            selector: arguments.text("selector").unwrap_or_default(),
            is_coloured: std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none(),
            permissions: command_line.doctor_options(arguments),
        };
        let plan = plan::run(context, operator.states, options).await?;
        print_result(arguments, &plan.text, &plan.json)?;
        Ok(match plan.verdict {
            plan::Verdict::NoChange => ExitCode::SUCCESS,
            plan::Verdict::ChangesOrProblems => NEEDS_ATTENTION.into(),
            plan::Verdict::Unpredicted => UNPREDICTED.into(),
        })
    }
}

/// The parts of this command line that a suggested command repeats. For example, `doctor` suggests
/// `my-operator rbac --namespace=shop` for a missing permission.
struct CommandLine {
    program: String,
    /// Each flag follows a space.
    flags: String,
}

impl CommandLine {
    fn new(given_flags: &[String]) -> Self {
        let program = std::env::args_os().next().unwrap_or_default();
        Self {
            program: program.to_string_lossy().into_owned(),
            flags: given_flags.iter().map(|flag| format!(" {flag}")).collect(),
        }
    }

    fn doctor_options<'a>(&'a self, arguments: Arguments<'a>) -> doctor::Options<'a> {
        doctor::Options { user: arguments.text("as"), program: &self.program, flags: &self.flags }
    }
}

/// Prints the result in the format that `--output` asks for.
fn print_result(arguments: Arguments<'_>, text: &str, json: &Value) -> Result<(), Error> {
    if arguments.text("output") == Some("json") {
        printing::print(&format!("{json:#}\n"))
    } else {
        printing::print(text)
    }
}
