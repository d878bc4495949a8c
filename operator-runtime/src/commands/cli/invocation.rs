//! Carries out a command that takes the flags of `run`, once those are applied.

use std::{io::IsTerminal, process::ExitCode};

use clap::ArgMatches;
use futures::future::LocalBoxFuture;
use operator_core::client::auth::Environment;

use super::{
    commands::{NEEDS_ATTENTION, Subcommand, get},
    printing,
};
use crate::{
    Error, Operator,
    commands::admin::{CommandContext, doctor, inspect, migrate, plan, retry, uninstall},
    config::NamespaceFilter,
};

/// The exit code of a plan that found no change, but could not predict everything.
const UNPREDICTED: u8 = 4;

pub(super) struct Invocation<'a> {
    pub(super) command: Subcommand,
    pub(super) options: &'a ArgMatches,
    pub(super) operator: Operator,
    pub(super) environment: Environment,
    /// The flags that a hint or a manifest must repeat.
    pub(super) repeated: Vec<String>,
}

impl<'a> Invocation<'a> {
    /// The future is boxed here, so that its code is compiled once, and not again in the user's
    /// crate.
    pub(super) fn execute(self) -> LocalBoxFuture<'a, Result<ExitCode, Error>> {
        Box::pin(self.report())
    }

    async fn report(self) -> Result<ExitCode, Error> {
        let Self { command, options, operator, environment, repeated } = self;
        let (mut config, states) = (operator.config, operator.states);
        let text = |name| get::<String>(options, name).map(String::as_str);
        let is_set = |name| get(options, name) == Some(&true);
        let (target, namespace, dry_run) =
            (text("target"), text("from-namespace"), is_set("dry-run"));
        let printed = |()| ExitCode::SUCCESS;
        let program = std::env::args_os().next().unwrap_or_default();
        let flags: String = repeated.iter().map(|flag| format!(" {flag}")).collect();
        let permissions = doctor::Options {
            user: text("as"),
            program: &program.to_string_lossy(),
            flags: &flags,
        };
        let is_json = text("output") == Some("json");
        let report = match command {
            Subcommand::Rbac => return printing::rbac(&config).map(printed),
            Subcommand::Manifests => return printing::manifests(config, options, repeated),
            Subcommand::Chart => return printing::chart(config, options, repeated),
            Subcommand::Doctor => doctor::run(config, &states, environment, permissions).await?,
            Subcommand::Plan => {
                let context = CommandContext::connect(config, &states, environment).await?;
                let is_coloured =
                    std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                let selector = text("selector").unwrap_or_default();
                let plan = plan::run(
                    context,
                    states,
                    plan::Options { target, selector, is_coloured, permissions },
                )
                .await?;
                printing::print(&if is_json { format!("{:#}\n", plan.json) } else { plan.text })?;
                return Ok(ExitCode::from(match (plan.has_findings, plan.has_unpredicted) {
                    (true, _) => NEEDS_ATTENTION,
                    (false, true) => UNPREDICTED,
                    (false, false) => 0,
                }));
            }
            _ => {
                if let Some(namespace) = namespace {
                    config.namespaces = NamespaceFilter::only(namespace)?;
                }
                let context = CommandContext::connect(config, &states, environment).await?;
                match command {
                    Subcommand::Retry => retry::run(&context, target.unwrap_or_default()).await?,
                    Subcommand::Migrate => migrate::run(context, target, dry_run).await?,
                    Subcommand::Uninstall => {
                        let records = is_set("records");
                        uninstall::run(
                            &context,
                            uninstall::Removal { target, namespace, records, dry_run },
                        )
                        .await?
                    }
                    _ => inspect::run(&context, target).await?,
                }
            }
        };
        printing::print(&if is_json { format!("{:#}\n", report.json) } else { report.text })?;
        Ok(ExitCode::from(if report.is_well { 0 } else { NEEDS_ATTENTION }))
    }
}
