//! The clap definitions of the commands and their arguments.

use std::path::PathBuf;

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, ValueEnum, parser::ValueSource, value_parser,
};

use super::flags::{ADOPT_CHILDREN, NAMESPACE_SELECTOR, NEWER, RunFlags};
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
    Handlers,
    Doctor,
    Inspect,
    Retry,
    Uninstall,
    Migrate,
    Plan,
    Chart,
}

impl Subcommand {
    /// The command that was typed, and its arguments.
    pub(super) fn chosen<Flags: Args>(matches: &ArgMatches) -> (Self, &ArgMatches) {
        let Some((name, options)) = matches.subcommand() else { return (Self::Run, matches) };
        let ours = Self::value_variants().iter().find(|command| command.name::<Flags>() == name);
        ours.map_or((Self::Run, matches), |command| (*command, options))
    }

    /// A newer command becomes `sdk-NAME` where the user's flags could take its name.
    pub(super) fn name<Flags: Args>(self) -> String {
        let name =
            self.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        let theirs = Flags::augment_args(Command::new(""));
        let is_taken = theirs.find_subcommand(&name).is_some()
            || theirs.is_allow_external_subcommands_set()
            || theirs.get_positionals().next().is_some();
        if matches!(self, Self::Migrate | Self::Plan | Self::Chart) && is_taken {
            format!("sdk-{name}")
        } else {
            name
        }
    }

    fn command<Flags: Args>(self) -> Command {
        Command::new(self.name::<Flags>())
    }
}

fn own_flags<Flags: Args>() -> Command {
    with_run_flags::<Flags>(Command::new(""))
}

fn with_run_flags<Flags: Args>(command: Command) -> Command {
    RunFlags::augment_args(command).mut_args(|flag| {
        if flag.get_id().as_str().starts_with(NEWER) { give_way::<Flags>(flag) } else { flag }
    })
}

/// Where a newer flag of ours meets one of the user's, ours becomes `--sdk-NAME` and loses its
/// variable.
fn give_way<Flags: Args>(ours: Arg) -> Arg {
    let long = ours.get_long().unwrap_or_default().to_owned();
    let clashes = |flag: &Arg| {
        flag.get_long() == Some(&long)
            || flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&&*long))
            || flag.get_env().is_some_and(|variable| Some(variable) == ours.get_env())
    };
    let is_taken = Flags::augment_args(Command::new("")).get_arguments().any(clashes);
    if is_taken { ours.long(format!("sdk-{long}")).env(None) } else { ours }
}

fn check_clashes<Flags: Args>(built: &[&Arg]) -> Result<(), Error> {
    for flag in Flags::augment_args(Command::new("")).get_arguments() {
        let same = |own: &Arg| {
            own.get_id() == flag.get_id()
                || own.get_long().is_some_and(|long| Some(long) == flag.get_long())
                || own.get_short().is_some_and(|short| Some(short) == flag.get_short())
        };
        if let Some(own) = built.iter().find(|own| same(own)) {
            let (id, long) = (flag.get_id(), own.get_long().unwrap_or_default());
            return Err(Error::Setup(format!("your flag `{id}` clashes with --{long}; rename it")));
        }
    }
    Ok(())
}

/// A command that takes the flags of `run`. A user's flag that clashes with one of the command's
/// own is renamed `--run-NAME` there, so that adding a command never breaks an existing operator.
fn like_run<Flags: Args>(command: Subcommand, about: &'static str, own: Vec<Arg>) -> Command {
    let step_aside = |mut flag: Arg| {
        if let Some(long) = flag.get_long()
            && own.iter().any(|own| own.get_long() == Some(long))
        {
            let renamed = format!("run-{long}");
            flag = flag.long(renamed);
        }
        let short_clashes =
            own.iter().any(|own| own.get_short().is_some() && own.get_short() == flag.get_short());
        if short_clashes { flag.short(None) } else { flag }
    };
    let theirs = Flags::augment_args(command.command::<Flags>()).mut_args(step_aside);
    with_run_flags::<Flags>(theirs.args(own)).about(about).long_about(None)
}

/// That of the crate with the first handler.
pub(super) fn crate_version() -> Option<&'static str> {
    let first =
        REGISTRY.iter().map(|register| register()).min_by_key(|registration| registration.place);
    first.and_then(|registration| registration.crate_version)
}

/// Adds `--version`, unless the user's flags have one.
fn with_version(theirs: Command) -> Command {
    let is_taken = |flag: &Arg| {
        flag.get_long_and_visible_aliases().is_some_and(|all| all.contains(&"version"))
    };
    if theirs.get_version().is_some() || theirs.get_arguments().any(is_taken) {
        return theirs;
    }
    let own = crate_version().unwrap_or("unknown");
    let flag = Arg::new("sdk:version")
        .long("version")
        .help("Print the version")
        .action(ArgAction::Version);
    let version = format!("{own} (operator-runtime {})", env!("CARGO_PKG_VERSION"));
    theirs.version(version).disable_version_flag(true).arg(flag)
}

fn for_objects(command: Command, also: &'static [&'static str]) -> Command {
    let ours = own_flags::<()>();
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

pub(super) fn get<'a, T: Clone + Send + Sync + 'static>(
    matches: &'a ArgMatches,
    long: &str,
) -> Option<&'a T> {
    matches.try_get_one(&format!("command:{long}")).ok().flatten()
}

pub(super) fn all<Flags: Args>(name: &str) -> Result<Command, Error> {
    check_clashes::<Flags>(&own_flags::<Flags>().get_arguments().collect::<Vec<_>>())?;
    let output = option("output", "How the result is printed")
        .short('o')
        .value_name("FORMAT")
        .value_parser(["table", "json"])
        .default_value("table");
    let target = |help| Arg::new("command:target").value_name("KIND/NAME").help(help);
    let switch = |long, help| option(long, help).action(ArgAction::SetTrue);
    let folder = |help| option("dir", help).value_name("DIR").value_parser(value_parser!(PathBuf));
    let check = switch("check", "Write nothing, and exit with 3 if the folder is not up to date")
        .requires("command:dir");
    // Of the webhook flags, only the Service affects a CRD.
    let crds =
        webhooks::Flags::augment_args(Subcommand::Crds.command::<Flags>()).mut_args(|flag| {
            let is_irrelevant = flag.get_id() != "webhook_service";
            flag.hide(is_irrelevant)
        });
    let own_namespace =
        option("own-namespace", "The namespace of the Service that converts [default: default]")
            .value_name("NAMESPACE");
    let image = option("image", "The operator's container image")
        .value_name("IMAGE")
        .required(true)
        .value_parser(clap::builder::NonEmptyStringValueParser::new());
    let replicas = option("replicas", "How many pods to run")
        .value_name("N")
        .value_parser(value_parser!(u16))
        .default_value("2");
    let user = option("as", "Check this user's permissions instead of your own").value_name("USER");
    let about = "Print the ServiceAccount and the least that it needs with these flags";
    let rbac = like_run::<Flags>(Subcommand::Rbac, about, Vec::new());

    let about = "Print all that deploys the operator with these flags";
    let own = |folder: Arg| -> Vec<_> {
        let monitoring = |long, help| switch(long, help).hide(!cfg!(feature = "metrics"));
        let newer = [
            folder,
            check.clone(),
            switch("no-run-as-user", "Leave the pod's user to the platform, as OpenShift demands"),
            monitoring("service-monitor", "Add a ServiceMonitor"),
            monitoring("prometheus-rule", "Add the alerts, as a PrometheusRule")
                .requires("command:service-monitor"),
        ];
        [image.clone(), replicas.clone()].into_iter().chain(newer.map(give_way::<Flags>)).collect()
    };
    let files = folder("Write a file for each object here, and a kustomization");
    let manifests = like_run::<Flags>(Subcommand::Manifests, about, own(files));

    let about = "Write a Helm chart that deploys the operator with these flags";
    let chart = like_run::<Flags>(
        Subcommand::Chart,
        about,
        own(folder("The chart's folder").required(true)),
    );

    let own = vec![
        target("Only this object, or this kind [default: all]"),
        option("selector", "Only objects with these labels").short('l').value_name("SELECTOR"),
        option("as", "Also check that this user, the deployed ServiceAccount, has each permission")
            .value_name("USER"),
        output.clone(),
    ];
    let plan = like_run::<Flags>(
        Subcommand::Plan,
        "Show what this release would do, and change nothing",
        own,
    );

    let about = "Check the login, the CRDs and every permission that these flags need";
    let doctor = like_run::<Flags>(Subcommand::Doctor, about, vec![user, output.clone()]);

    let own =
        vec![target("One object, or one kind [default: all that are not at rest]"), output.clone()];
    let inspect = like_run::<Flags>(Subcommand::Inspect, "Say why objects are waiting", own);

    let about = "Have an object's parked or failing handlers tried again now";
    let own = vec![target("The object").required(true), output.clone()];
    let retry = like_run::<Flags>(Subcommand::Retry, about, own);

    let about = "Write every object again in its CRD's storage version, so that older versions \
                 can be dropped";
    let own = vec![
        target("Only this kind [default: each of the operator's CRDs]").value_name("KIND"),
        switch("dry-run", "Have the server check each write, and change nothing"),
        output.clone(),
    ];
    let migrate = for_objects(like_run::<Flags>(Subcommand::Migrate, about, own), &[]);
    let migrate = migrate.mut_args(|flag| {
        let is_irrelevant = flag.is_hide_set() || flag.get_id().as_str().contains("namespace");
        flag.hide(is_irrelevant)
    });

    let about = "Remove the operator's finalizers and webhooks";
    let own = vec![
        target("Only this object, or this kind [default: all, and the webhooks]"),
        switch("dry-run", "Show what would be removed, and change nothing"),
        switch("records", "Remove the records too; a reinstall then creates everything again"),
        give_way::<Flags>(
            option(
                "from-namespace",
                "Only free the objects of this namespace, which has left the scope; the operator \
                 may go on running",
            )
            .value_name("NAMESPACE"),
        ),
        output,
    ];
    let uninstall = like_run::<Flags>(Subcommand::Uninstall, about, own);
    Ok(with_run_flags::<Flags>(with_version(Flags::augment_args(Command::new("operator"))))
        .about(format!("The Kubernetes operator {name}. With no command, it runs."))
        .long_about(None)
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommand(like_run::<Flags>(Subcommand::Run, "Run the operator", Vec::new()))
        .subcommand(crds.about("Print the CRDs as YAML").args([
            folder("Write one file for each CRD here"),
            check,
            own_namespace,
        ]))
        .subcommands([
            rbac,
            manifests,
            chart,
            Subcommand::Handlers.command::<Flags>().about("List the handlers"),
            doctor,
            plan,
        ])
        .subcommand(for_objects(inspect, &["adopt_kopf", ADOPT_CHILDREN]))
        .subcommand(for_objects(retry, &[]))
        .subcommand(migrate)
        .subcommand(for_objects(uninstall, &[])))
}

/// The given flags of `run`, as arguments for another run. The user's own flags are taken from the
/// command line only, since their environment variables may hold secrets.
pub(super) fn repeatable<Flags: Args>(matches: &ArgMatches) -> Vec<String> {
    let (ours, theirs) = (own_flags::<Flags>(), Flags::augment_args(Command::new("")));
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
