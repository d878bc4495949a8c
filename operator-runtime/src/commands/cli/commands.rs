//! The SDK's commands, each with its help text and its own arguments.
//!
//! A command's *own arguments* are those that it has beside the flags of `run`. `parser` adds those
//! flags, and the flags of the *program*, which is the user's own crate.

use std::path::PathBuf;

use clap::{Arg, ArgMatches, ValueEnum, builder::NonEmptyStringValueParser, value_parser};

use super::arguments::{id, option, switch};
use crate::commands::admin::rollout;

/// The SDK's commands, in the order in which `--help` lists them. clap's `ValueEnum` gives each
/// variant its name, such as `check-crds`.
#[derive(Clone, Copy, ValueEnum)]
pub(super) enum Subcommand {
    Run,
    Crds,
    Rbac,
    Manifests,
    Chart,
    Handlers,
    Doctor,
    Plan,
    CheckCrds,
    Inspect,
    Retry,
    Rollout,
    Migrate,
    Uninstall,
}

impl Subcommand {
    /// The command that was typed, and its arguments. With no command, the operator runs.
    pub(super) fn chosen(matches: &ArgMatches) -> (Self, &ArgMatches) {
        let Some((name, command_matches)) = matches.subcommand() else {
            return (Self::Run, matches);
        };
        let ignore_case = false;
        match Self::from_str(name, ignore_case) {
            Ok(command) => (command, command_matches),
            // The command is not the SDK's: the program has declared a subcommand in its own flags.
            // The operator runs, and the program finds the subcommand in those flags.
            Err(_) => (Self::Run, matches),
        }
    }

    pub(super) fn name(self) -> String {
        // Only a variant with `#[value(skip)]` has no name, and there is no such variant.
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    /// The command's line in `--help`.
    pub(super) fn about(self) -> &'static str {
        match self {
            Self::Run => "Run the operator",
            Self::Crds => "Print the CRDs as YAML",
            Self::Rbac => "Print the ServiceAccount and the least that it needs with these flags",
            Self::Manifests => "Print all that deploys the operator with these flags",
            Self::Chart => "Write a Helm chart that deploys the operator with these flags",
            Self::Handlers => "List the handlers",
            Self::Doctor => "Check the login, the CRDs and every permission that these flags need",
            Self::Plan => "Show what this release would do, and change nothing",
            Self::CheckCrds => "Check that applying this release's CRDs would cost no stored data",
            Self::Inspect => "Say why objects are waiting",
            Self::Retry => "Have parked or failing handlers tried again now",
            Self::Rollout => "Show, pause or resume the restarts that nobody has asked for",
            Self::Migrate => {
                "Write every object again in its CRD's storage version, so that older versions \
                 can be dropped"
            }
            Self::Uninstall => "Remove the operator's finalizers and webhooks",
        }
    }

    /// The arguments that the command has beside the flags of `run`.
    pub(super) fn own_arguments(self) -> Vec<Arg> {
        match self {
            Self::Run | Self::Rbac | Self::Handlers => Vec::new(),
            Self::Crds => vec![
                folder("Write one file for each CRD here"),
                check(),
                switch("allow-breaking", "Accept a change that can lose or invalidate stored data")
                    .requires(id("dir")),
                option(
                    "own-namespace",
                    "The namespace of the Service that converts [default: default]",
                )
                .value_name("NAMESPACE"),
            ],
            Self::Manifests => deployment_arguments(folder(
                "Write a file for each object here, and a kustomization",
            )),
            Self::Chart => {
                let mut arguments =
                    deployment_arguments(folder("The chart's folder").required(true));
                arguments.push(switch(
                    "no-descriptions",
                    "Leave the descriptions out of the CRDs, if they are too large for Helm",
                ));
                arguments
            }
            Self::Doctor => vec![
                option("as", "Check this user's permissions instead of your own")
                    .value_name("USER"),
                output(),
            ],
            Self::Plan => vec![
                target("Only this object, or this kind [default: all]"),
                option("selector", "Only objects with these labels")
                    .short('l')
                    .value_name("SELECTOR"),
                option(
                    "as",
                    "Also check that this user, the deployed ServiceAccount, has each permission",
                )
                .value_name("USER"),
                output(),
            ],
            Self::CheckCrds => vec![output()],
            Self::Inspect => {
                vec![
                    target("One object, or one kind [default: all that are not at rest]"),
                    output(),
                ]
            }
            Self::Retry => {
                vec![target("One object, or all of a kind that need it").required(true), output()]
            }
            Self::Rollout => vec![
                Arg::new(id("action"))
                    .value_name("ACTION")
                    .value_parser(value_parser!(rollout::Action))
                    .default_value("status"),
                target("The object to release, or the object or the kind to show"),
                output(),
            ],
            Self::Migrate => vec![
                target("Only this kind [default: each of the operator's CRDs]").value_name("KIND"),
                switch("dry-run", "Have the server check each write, and change nothing"),
                output(),
            ],
            Self::Uninstall => vec![
                target("Only this object, or this kind [default: all, and the webhooks]"),
                switch("dry-run", "Show what would be removed, and change nothing"),
                switch(
                    "records",
                    "Remove the records too; a reinstall then creates everything again",
                ),
                option(
                    "from-namespace",
                    "Only free the objects of this namespace, which has left the scope; the \
                     operator may go on running",
                )
                .value_name("NAMESPACE"),
                output(),
            ],
        }
    }
}

/// The positional argument that names an object or a kind, as in kubectl.
fn target(help: &'static str) -> Arg {
    Arg::new(id("target")).value_name("KIND/NAME").help(help)
}

fn folder(help: &'static str) -> Arg {
    option("dir", help).value_name("DIR").value_parser(value_parser!(PathBuf))
}

fn check() -> Arg {
    switch("check", "Write nothing, and exit with 3 if the folder is not up to date")
        .requires(id("dir"))
}

fn output() -> Arg {
    option("output", "How the result is printed")
        .short('o')
        .value_name("FORMAT")
        .value_parser(["table", "json"])
        .default_value("table")
}

/// The arguments that `manifests` and `chart` share.
fn deployment_arguments(folder: Arg) -> Vec<Arg> {
    let lacks_metrics = !cfg!(feature = "metrics");
    vec![
        option("image", "The operator's container image")
            .value_name("IMAGE")
            .required(true)
            .value_parser(NonEmptyStringValueParser::new()),
        option("replicas", "How many pods to run [default: 2, or 1 without an election]")
            .value_name("N")
            .value_parser(value_parser!(u16)),
        folder,
        check(),
        switch("no-run-as-user", "Leave the pod's user to the platform, as OpenShift demands"),
        switch("service-monitor", "Add a ServiceMonitor").hide(lacks_metrics),
        switch("prometheus-rule", "Add the alerts, as a PrometheusRule")
            .hide(lacks_metrics)
            .requires(id("service-monitor")),
    ]
}
