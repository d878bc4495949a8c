//! The clap definitions of the commands and their arguments.

use std::path::PathBuf;

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, ValueEnum, parser::ValueSource, value_parser,
};

use super::{
    clashes,
    flags::{ADOPT_CHILDREN, NAMESPACE_SELECTOR, RunFlags},
};
use crate::{Error, config::webhooks, registry::registration::REGISTRY};

/// The exit code of a command that ran, but found a problem or refused to act.
pub(super) const NEEDS_ATTENTION: u8 = 3;

/// Flags that are about the machine where a command is typed, not about the operator.
const LOCAL: [&str; 2] = ["kubeconfig", "context"];
/// The flags that `inspect`, `retry` and `uninstall` show in help. They accept but hide the other
/// flags of `run`.
const FOR_OBJECTS: [&str; 6] =
    ["namespace", NAMESPACE_SELECTOR, "all_namespaces", "kubeconfig", "context", "own_namespace"];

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
    Inspect,
    Retry,
    Migrate,
    Uninstall,
}

impl Subcommand {
    /// The command that was typed, and its arguments.
    pub(super) fn chosen(matches: &ArgMatches) -> (Self, &ArgMatches) {
        let Some((name, options)) = matches.subcommand() else { return (Self::Run, matches) };
        match Self::from_str(name, false) {
            Ok(command) => (command, options),
            // The program's own command is a part of its flags.
            Err(_) => (Self::Run, matches),
        }
    }

    fn name(self) -> String {
        self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
    }

    fn about(self) -> &'static str {
        match self {
            Self::Run => "Run the operator",
            Self::Crds => "Print the CRDs as YAML",
            Self::Rbac => "Print the ServiceAccount and the least that it needs with these flags",
            Self::Manifests => "Print all that deploys the operator with these flags",
            Self::Chart => "Write a Helm chart that deploys the operator with these flags",
            Self::Handlers => "List the handlers",
            Self::Doctor => "Check the login, the CRDs and every permission that these flags need",
            Self::Plan => "Show what this release would do, and change nothing",
            Self::Inspect => "Say why objects are waiting",
            Self::Retry => "Have an object's parked or failing handlers tried again now",
            Self::Migrate => {
                "Write every object again in its CRD's storage version, so that older versions \
                 can be dropped"
            }
            Self::Uninstall => "Remove the operator's finalizers and webhooks",
        }
    }

    /// The arguments that the command has beside the flags of `run`.
    fn own_arguments(self) -> Vec<Arg> {
        match self {
            Self::Run | Self::Rbac | Self::Handlers => Vec::new(),
            Self::Crds => vec![
                folder("Write one file for each CRD here"),
                check(),
                option(
                    "own-namespace",
                    "The namespace of the Service that converts [default: default]",
                )
                .value_name("NAMESPACE"),
            ],
            Self::Manifests => {
                for_deploying(folder("Write a file for each object here, and a kustomization"))
            }
            Self::Chart => for_deploying(folder("The chart's folder").required(true)),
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
            Self::Inspect => {
                vec![
                    target("One object, or one kind [default: all that are not at rest]"),
                    output(),
                ]
            }
            Self::Retry => vec![target("The object").required(true), output()],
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

    /// Refuses a flag of the program's that clashes with one of this command's own arguments. Only
    /// this command is refused: a program's `--image` is ambiguous in `manifests`, not in `run`.
    pub(super) fn check_own_arguments<Flags: Args>(self) -> Result<(), Error> {
        let theirs = their_flags::<Flags>();
        // clap hands a global flag to every command, also to those that take no flags of `run`.
        let takes_all = !matches!(self, Self::Crds | Self::Handlers);
        let taken = theirs.get_arguments().filter(|flag| takes_all || flag.is_global_set());
        clashes::check_flags(
            taken,
            &self.own_arguments(),
            &format!("the command `{}`", self.name()),
        )
    }

    fn command<Flags: Args>(self) -> Command {
        let command = Command::new(self.name());
        if self.check_own_arguments::<Flags>().is_err() {
            // This stand-in accepts any arguments, so that whoever types the command is told of
            // the clash instead of a usage error.
            let any = Arg::new("command:any").num_args(0..).allow_hyphen_values(true);
            return command.about(self.about()).disable_help_flag(true).arg(any);
        }
        let command = match self {
            Self::Handlers => command,
            // Of the webhook flags, only the Service affects a CRD.
            Self::Crds => webhooks::Flags::augment_args(command)
                .mut_args(|flag| {
                    let is_irrelevant = flag.get_id() != "webhook_service";
                    flag.hide(is_irrelevant)
                })
                .args(self.own_arguments()),
            _ => RunFlags::augment_args(Flags::augment_args(command).args(self.own_arguments())),
        };
        let command = command.about(self.about()).long_about(None);
        match self {
            Self::Inspect => for_objects(command, &["adopt_kopf", ADOPT_CHILDREN]),
            Self::Retry | Self::Uninstall => for_objects(command, &[]),
            Self::Migrate => for_objects(command, &[]).mut_args(|flag| {
                let is_irrelevant =
                    flag.is_hide_set() || flag.get_id().as_str().contains("namespace");
                flag.hide(is_irrelevant)
            }),
            _ => command,
        }
    }
}

fn run_flags() -> Command {
    RunFlags::augment_args(Command::new(""))
}

fn their_flags<Flags: Args>() -> Command {
    Flags::augment_args(Command::new(""))
}

/// Refuses a clash that concerns every command: with a flag of `run`, or with a command's name.
fn check_clashes(theirs: &Command) -> Result<(), Error> {
    let mut flags: Vec<Arg> = run_flags().get_arguments().cloned().collect();
    flags.push(version_flag());
    if !theirs.is_disable_help_flag_set() {
        flags.push(Arg::new("help").long("help").short('h'));
    }
    clashes::check_flags(theirs.get_arguments(), &flags, "the SDK")?;
    for command in Subcommand::value_variants() {
        clashes::check_command(theirs, &command.name())?;
    }
    if !theirs.is_disable_help_subcommand_set() {
        clashes::check_command(theirs, "help")?;
    }
    Ok(())
}

/// That of the crate with the first handler.
pub(super) fn crate_version() -> Option<&'static str> {
    let first =
        REGISTRY.iter().map(|register| register()).min_by_key(|registration| registration.place);
    first.and_then(|registration| registration.crate_version)
}

fn version_flag() -> Arg {
    option("version", "Print the version").action(ArgAction::Version)
}

fn for_objects(command: Command, also: &'static [&'static str]) -> Command {
    let ours = run_flags();
    command.mut_args(|flag| {
        let id = flag.get_id().as_str();
        let is_irrelevant = ours.get_arguments().any(|own| own.get_id() == id)
            && !FOR_OBJECTS.contains(&id)
            && !also.contains(&id);
        flag.hide(is_irrelevant)
    })
}

/// The `command:` prefix keeps the id from clashing with a field of the user's flags.
fn option(long: &'static str, help: &'static str) -> Arg {
    Arg::new(format!("command:{long}")).long(long).help(help)
}

fn switch(long: &'static str, help: &'static str) -> Arg {
    option(long, help).action(ArgAction::SetTrue)
}

fn target(help: &'static str) -> Arg {
    Arg::new("command:target").value_name("KIND/NAME").help(help)
}

fn folder(help: &'static str) -> Arg {
    option("dir", help).value_name("DIR").value_parser(value_parser!(PathBuf))
}

fn check() -> Arg {
    switch("check", "Write nothing, and exit with 3 if the folder is not up to date")
        .requires("command:dir")
}

fn output() -> Arg {
    option("output", "How the result is printed")
        .short('o')
        .value_name("FORMAT")
        .value_parser(["table", "json"])
        .default_value("table")
}

/// The arguments that `manifests` and `chart` share.
fn for_deploying(folder: Arg) -> Vec<Arg> {
    let lacks_metrics = !cfg!(feature = "metrics");
    vec![
        option("image", "The operator's container image")
            .value_name("IMAGE")
            .required(true)
            .value_parser(clap::builder::NonEmptyStringValueParser::new()),
        option("replicas", "How many pods to run")
            .value_name("N")
            .value_parser(value_parser!(u16))
            .default_value("2"),
        folder,
        check(),
        switch("no-run-as-user", "Leave the pod's user to the platform, as OpenShift demands"),
        switch("service-monitor", "Add a ServiceMonitor").hide(lacks_metrics),
        switch("prometheus-rule", "Add the alerts, as a PrometheusRule")
            .hide(lacks_metrics)
            .requires("command:service-monitor"),
    ]
}

pub(super) fn get<'a, T: Clone + Send + Sync + 'static>(
    matches: &'a ArgMatches,
    long: &str,
) -> Option<&'a T> {
    matches.try_get_one(&format!("command:{long}")).ok().flatten()
}

pub(super) fn all<Flags: Args>(name: &str) -> Result<Command, Error> {
    let theirs = Flags::augment_args(Command::new("operator"));
    check_clashes(&theirs)?;
    let program = theirs.get_version().or(crate_version()).unwrap_or("unknown");
    let version = format!("{program} (operator-runtime {})", env!("CARGO_PKG_VERSION"));
    let command = theirs.version(version).disable_version_flag(true).arg(version_flag());
    Ok(RunFlags::augment_args(command)
        .about(format!("The Kubernetes operator {name}. With no command, it runs."))
        .long_about(None)
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommands(Subcommand::value_variants().iter().map(|command| command.command::<Flags>())))
}

/// The given flags of `run`, as arguments for another run. The user's own flags are taken from the
/// command line only, since their environment variables may hold secrets.
pub(super) fn repeatable<Flags: Args>(matches: &ArgMatches) -> Vec<String> {
    let ours = run_flags();
    let theirs = their_flags::<Flags>();
    let ours = ours.get_arguments().filter(|flag| !LOCAL.contains(&flag.get_id().as_str()));
    let ours = ours.map(|flag| (flag, ValueSource::EnvVariable));
    let mut arguments = Vec::new();
    for (flag, weakest) in
        ours.chain(theirs.get_arguments().map(|flag| (flag, ValueSource::CommandLine)))
    {
        let (id, source) = (flag.get_id().as_str(), matches.value_source(flag.get_id().as_str()));
        // If both -n and -A are set, repeat only the one that takes precedence.
        let is_overridden = match id {
            "namespace" => matches.value_source("all_namespaces") > source,
            NAMESPACE_SELECTOR => {
                matches.get_flag("all_namespaces")
                    && matches.value_source("all_namespaces") > source
            }
            "all_namespaces" => matches.value_source("namespace") > source,
            _ => false,
        };
        if source < Some(weakest) || is_overridden {
            continue;
        }
        let long = flag.get_long().map(|long| format!("--{long}"));
        let name = long.or(flag.get_short().map(|short| format!("-{short}")));
        let raw = matches.get_raw(id).into_iter().flatten();
        let values = raw.map(|value| value.to_string_lossy()).filter(|value| !value.is_empty());
        match (flag.get_action(), name) {
            (ArgAction::SetTrue, name) => arguments.extend(name.filter(|_| matches.get_flag(id))),
            (ArgAction::SetFalse, name) => arguments.extend(name),
            (ArgAction::Count, name) => {
                arguments.extend((0..matches.get_count(id)).filter_map(|_| name.clone()))
            }
            (_, Some(name)) => arguments.extend(values.map(|value| format!("{name}={value}"))),
            (_, None) => arguments.extend(values.map(String::from)),
        }
    }
    arguments
}
