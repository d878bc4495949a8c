//! Builds the clap parser for an operator's binary.
//!
//! Three sets of arguments meet here: the flags of `run`, each command's own arguments, and the
//! flags that the *program*, which is the user's crate, adds with `cli_with`. The program's flags
//! are the type parameter `Flags`. The sets are checked for clashes before clap sees them together.
//!
//! Nearly every command accepts all flags of `run`, so that a Deployment's arguments can be pasted
//! after any command. A command's help hides the flags that have no effect on that command.

use clap::{Arg, ArgAction, Args, Command, ValueEnum};

use super::{
    arguments::{id, option},
    clashes,
    commands::Subcommand,
    flags::{ADOPT_CHILDREN, ALL_NAMESPACES, NAMESPACE, NAMESPACE_SELECTOR, RunFlags},
};
use crate::{Error, config::webhooks, registry::registration::REGISTRY};

/// The IDs of the flags of `run` that say which cluster to talk to.
pub(super) const CLUSTER_FLAGS: [&str; 2] = ["kubeconfig", "context"];
/// The IDs of the flags of `run` that say where the objects and the operator are.
const NAMESPACE_FLAGS: [&str; 4] = [NAMESPACE, NAMESPACE_SELECTOR, ALL_NAMESPACES, "own_namespace"];
/// The IDs of the flags of `run` whose effect `inspect` previews.
const ADOPTION_FLAGS: [&str; 2] = ["adopt_kopf", ADOPT_CHILDREN];

/// The parser for the whole command line of the operator `name`.
pub(super) fn build<Flags: Args>(name: &str) -> Result<Command, Error> {
    let program = Flags::augment_args(Command::new("operator"));
    check_clashes(&program)?;
    let program_version = program.get_version().or(crate_version()).unwrap_or("unknown");
    let version = format!("{program_version} (operator-runtime {})", env!("CARGO_PKG_VERSION"));
    let root = program.version(version).disable_version_flag(true).arg(version_flag());
    let commands = Subcommand::value_variants().iter().copied().map(subcommand::<Flags>);
    Ok(RunFlags::augment_args(root)
        .about(format!("The Kubernetes operator {name}. With no command, it runs."))
        .long_about(None)
        // Refuse a flag before the command. Otherwise, in `-n shop inspect`, the flag would belong
        // to the implied `run`, and `inspect` would silently ignore it.
        .args_conflicts_with_subcommands(true)
        .subcommand_negates_reqs(true)
        .subcommands(commands))
}

/// A parser with only the flags of `run`, to look those flags up in.
pub(super) fn run_flags() -> Command {
    RunFlags::augment_args(Command::new(""))
}

/// A parser with only the program's flags, to look those flags up in.
pub(super) fn program_flags<Flags: Args>() -> Command {
    Flags::augment_args(Command::new(""))
}

/// The version of the program's crate. The SDK cannot read that version itself, but each handler's
/// attribute notes the version of the crate that it is in. The version is taken from the handler
/// that comes first by module, file and line.
pub(super) fn crate_version() -> Option<&'static str> {
    let registrations = REGISTRY.iter().map(|register| register());
    registrations.min_by_key(|registration| registration.place)?.crate_version
}

/// `--version`, without clap's short form `-V`, which is left for the program.
fn version_flag() -> Arg {
    option("version", "Print the version").action(ArgAction::Version)
}

/// Refuses a clash that concerns every command: with a flag of `run`, or with a command's name.
fn check_clashes(program: &Command) -> Result<(), Error> {
    let mut sdk_flags: Vec<Arg> = run_flags().get_arguments().cloned().collect();
    sdk_flags.push(version_flag());
    if !program.is_disable_help_flag_set() {
        sdk_flags.push(Arg::new("help").long("help").short('h'));
    }
    clashes::check_flags(program.get_arguments(), &sdk_flags, "the SDK")?;
    for command in Subcommand::value_variants() {
        clashes::check_command(program, &command.name())?;
    }
    if !program.is_disable_help_subcommand_set() {
        clashes::check_command(program, "help")?;
    }
    Ok(())
}

/// Whether `command` takes the program's flags, and so calls the function that was given to
/// `cli_with`. Every command does, with one exception. Build scripts run `crds` and `handlers` with
/// no arguments. So these two commands leave out the program's flags if one of those flags is
/// required, or clashes with one of the command's own arguments.
pub(super) fn takes_program_flags<Flags: Args>(command: Subcommand) -> bool {
    if !matches!(command, Subcommand::Crds | Subcommand::Handlers) {
        return true;
    }
    // Ignore the flags' environment variables. Otherwise a required flag would pass as optional on
    // a machine where its variable is set.
    let program = program_flags::<Flags>().mut_args(|flag| flag.env(None));
    let clash = clashes::check_flags(program.get_arguments(), &command.own_arguments(), "");
    clash.is_ok() && program.try_get_matches_from(["operator"]).is_ok()
}

/// Refuses a flag of the program's that clashes with one of `command`'s own arguments. Only that
/// command is refused: a program's `--image` is ambiguous in `manifests`, and not in `run`.
pub(super) fn check_own_arguments<Flags: Args>(command: Subcommand) -> Result<(), Error> {
    let program = program_flags::<Flags>();
    // A command that does not take the program's flags still gets each one that is `global`.
    let takes_all_flags = takes_program_flags::<Flags>(command);
    let taken = program.get_arguments().filter(|flag| takes_all_flags || flag.is_global_set());
    let owner = format!("the command `{}`", command.name());
    clashes::check_flags(taken, &command.own_arguments(), &owner)
}

/// The parser for one of the SDK's commands.
fn subcommand<Flags: Args>(command: Subcommand) -> Command {
    if check_own_arguments::<Flags>(command).is_err() {
        return stand_in(command);
    }
    let mut parser = Command::new(command.name());
    if takes_program_flags::<Flags>(command) {
        parser = Flags::augment_args(parser);
    }
    let parser = match command {
        Subcommand::Handlers => parser,
        Subcommand::Crds => with_webhook_flags(parser).args(command.own_arguments()),
        _ => RunFlags::augment_args(parser.args(command.own_arguments())),
    };
    // The description is set after the flags are added. Otherwise clap would replace the
    // description with the doc comment of the flags' struct.
    let parser = parser.about(command.about()).long_about(None);
    match command {
        Subcommand::Inspect => {
            show_only_run_flags(parser, &[&CLUSTER_FLAGS, &NAMESPACE_FLAGS, &ADOPTION_FLAGS])
        }
        Subcommand::Retry | Subcommand::Uninstall => {
            show_only_run_flags(parser, &[&CLUSTER_FLAGS, &NAMESPACE_FLAGS])
        }
        Subcommand::Migrate => hide_namespace_flags(show_only_run_flags(parser, &[&CLUSTER_FLAGS])),
        _ => parser,
    }
}

/// Takes the place of a command whose arguments clash with the program's. It accepts any arguments,
/// so that whoever types the command is told of the clash instead of a usage error.
fn stand_in(command: Subcommand) -> Command {
    let anything = Arg::new(id("any")).num_args(0..).allow_hyphen_values(true);
    Command::new(command.name()).about(command.about()).disable_help_flag(true).arg(anything)
}

/// Adds the webhook flags to `crds`. Its help shows only the Service, since no other webhook flag
/// affects a CRD.
fn with_webhook_flags(parser: Command) -> Command {
    webhooks::Flags::augment_args(parser).mut_args(|flag| {
        let is_service = flag.get_id() == "webhook_service";
        flag.hide(!is_service)
    })
}

/// Hides from the help each flag of `run` whose ID is in none of the lists `shown`.
fn show_only_run_flags(parser: Command, shown: &[&[&str]]) -> Command {
    let run_flags = run_flags();
    parser.mut_args(|flag| {
        let id = flag.get_id().as_str();
        let is_run_flag = run_flags.get_arguments().any(|run_flag| run_flag.get_id() == id);
        let is_shown = shown.iter().any(|ids| ids.contains(&id));
        flag.hide(is_run_flag && !is_shown)
    })
}

/// Hides from the help each flag that has `namespace` in its ID, including the program's flags. It
/// is for `migrate`, which always works in all namespaces.
fn hide_namespace_flags(parser: Command) -> Command {
    parser.mut_args(|flag| {
        if flag.get_id().as_str().contains("namespace") { flag.hide(true) } else { flag }
    })
}
