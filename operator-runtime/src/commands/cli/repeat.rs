//! Turns the flags that were given back into arguments for another run of the same binary.
//!
//! `manifests -n shop --shards 4` must print a Deployment whose container runs with
//! `--namespace=shop --shards=4`, and `doctor` suggests commands with the flags that it was given.
//! A default value is never repeated.

use clap::{Arg, ArgAction, ArgMatches, Args, parser::ValueSource};

use super::{
    flags::{ALL_NAMESPACES, LEADER_ELECT, NAMESPACE, NAMESPACE_SELECTOR, Origin},
    parser::{CLUSTER_FLAGS, program_flags, run_flags},
};

/// The flags that were given, as arguments. First come the flags of `run`, and then those that the
/// *program*, the user's own crate, has declared in `Flags`.
pub(super) fn given_flags<Flags: Args>(matches: &ArgMatches) -> Vec<String> {
    let mut arguments = Vec::new();
    for flag in run_flags().get_arguments() {
        let id = flag.get_id().as_str();
        // A kubeconfig's path and context mean nothing on another machine or in a pod.
        let is_for_this_machine = CLUSTER_FLAGS.contains(&id);
        let is_given = Origin::of(matches, id) != Origin::NotGiven;
        if is_given && !is_for_this_machine && !is_overridden(matches, id) {
            arguments.extend(as_arguments(flag, matches));
        }
    }
    for flag in program_flags::<Flags>().get_arguments() {
        // Only a typed flag is repeated here. A value from one of the program's environment
        // variables may be a secret, which must not reach a manifest.
        if matches.value_source(flag.get_id().as_str()) == Some(ValueSource::CommandLine) {
            arguments.extend(as_arguments(flag, matches));
        }
    }
    arguments
}

/// Whether an environment variable about namespaces has lost to a typed flag that contradicts it,
/// as `OPERATOR_NAMESPACE=shop` loses to `-A`. A typed flag has the greater [`Origin`]. If both
/// were repeated as arguments, the next run could not tell which of them wins.
fn is_overridden(matches: &ArgMatches, id: &str) -> bool {
    let origin = Origin::of(matches, id);
    match id {
        NAMESPACE => Origin::of(matches, ALL_NAMESPACES) > origin,
        NAMESPACE_SELECTOR => {
            matches.get_flag(ALL_NAMESPACES) && Origin::of(matches, ALL_NAMESPACES) > origin
        }
        ALL_NAMESPACES => Origin::of(matches, NAMESPACE) > origin,
        _ => false,
    }
}

/// The arguments that give `flag` the value which it has in `matches`.
fn as_arguments(flag: &Arg, matches: &ArgMatches) -> Vec<String> {
    let id = flag.get_id().as_str();
    let Some(name) = name_of(flag) else {
        // A positional argument is only its values.
        return values_of(matches, id);
    };
    match flag.get_action() {
        ArgAction::SetTrue if matches.get_flag(id) => vec![name],
        // The switch's environment variable is set to `false`.
        ArgAction::SetTrue => Vec::new(),
        ArgAction::SetFalse => vec![name],
        ArgAction::Count => vec![name; usize::from(matches.get_count(id))],
        // Write the bare `--leader-elect`. If only the image is rolled back, the Deployment keeps
        // its arguments, and an earlier release would reject `--leader-elect=true`.
        _ if id == LEADER_ELECT && matches.get_one(id) == Some(&true) => vec![name],
        _ => values_of(matches, id).iter().map(|value| format!("{name}={value}")).collect(),
    }
}

/// `--long`, or else `-s`. A positional argument has neither.
fn name_of(flag: &Arg) -> Option<String> {
    if let Some(long) = flag.get_long() {
        return Some(format!("--{long}"));
    }
    flag.get_short().map(|short| format!("-{short}"))
}

/// The values as they were typed. An empty value counts as not given.
fn values_of(matches: &ArgMatches, id: &str) -> Vec<String> {
    let Some(values) = matches.get_raw(id) else {
        return Vec::new();
    };
    values
        .filter(|value| !value.is_empty())
        .map(|value| value.to_string_lossy().into_owned())
        .collect()
}
