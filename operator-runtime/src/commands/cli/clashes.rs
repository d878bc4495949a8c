//! Finds a flag or command of the program's that has a name of the SDK's.
//!
//! clap panics on such a clash in a debug build, and silently picks one side in a release build. So
//! these checks run before clap sees both sides. Nothing is ever renamed.

use clap::{Arg, ArgAction, Command};

use crate::Error;

/// Refuses a flag of `theirs` that the command line or the environment could not tell from a flag
/// of `ours`. `owner` says whose flags `ours` are, for the message.
pub(super) fn check_flags<'a>(
    theirs: impl IntoIterator<Item = &'a Arg>,
    ours: &[Arg],
    owner: &str,
) -> Result<(), Error> {
    for their in theirs {
        for our in ours {
            if let Some(fix) = fix_for(their, our) {
                return Err(Error::Setup(format!(
                    "your {} clashes with the {} of {owner}; {fix}",
                    describe(their),
                    describe(our)
                )));
            }
        }
    }
    Ok(())
}

/// What the program must change, if the two arguments clash.
fn fix_for(their: &Arg, our: &Arg) -> Option<String> {
    if let Some(long) = our.get_long() {
        if their.get_long() == Some(long) {
            return Some("rename your flag".into());
        }
        if their.get_all_aliases().is_some_and(|aliases| aliases.contains(&long)) {
            return Some(format!("rename your alias --{long}"));
        }
    }
    if let Some(short) = our.get_short() {
        let aliases = their.get_all_short_aliases().unwrap_or_default();
        if their.get_short() == Some(short) || aliases.contains(&short) {
            return Some(format!("rename your short flag -{short}"));
        }
    }
    if let Some(variable) = our.get_env()
        && their.get_env() == Some(variable)
    {
        return Some(format!("rename your variable {}", variable.display()));
    }
    if their.get_id() == our.get_id() {
        return Some(format!("rename your field `{}`", their.get_id()));
    }
    // In `uninstall widget/a`, the program's argument would take `widget/a`, and the command would
    // act on every object.
    if their.is_positional() && our.is_positional() && !takes_one_word(their) {
        return Some("make your argument a flag".into());
    }
    None
}

fn takes_one_word(positional: &Arg) -> bool {
    positional.is_required_set()
        && !matches!(positional.get_action(), ArgAction::Append)
        && positional.get_num_args().is_none_or(|range| range.max_values() == 1)
}

fn describe(argument: &Arg) -> String {
    if let Some(long) = argument.get_long() {
        return format!("flag --{long}");
    }
    if let Some(short) = argument.get_short() {
        return format!("flag -{short}");
    }
    match argument.get_value_names() {
        Some([name, ..]) => format!("argument {name}"),
        _ => format!("argument {}", argument.get_id()),
    }
}

/// Refuses a program that gives the word `ours`, the name of an SDK command, another meaning.
pub(super) fn check_command(theirs: &Command, ours: &str) -> Result<(), Error> {
    let refuse = |their: String, fix: String| {
        Err(Error::Setup(format!(
            "your {their} clashes with the command `{ours}` of the SDK; {fix}"
        )))
    };
    if let Some(their) = theirs.find_subcommand(ours) {
        let name = their.get_name();
        let what = if name == ours { "command" } else { "alias" };
        return refuse(format!("command `{name}`"), format!("rename your {what} `{ours}`"));
    }
    if let Some(first) = theirs.get_positionals().next()
        && first.get_possible_values().iter().any(|value| value.matches(ours, false))
    {
        return refuse(describe(first), format!("rename its value `{ours}`"));
    }
    Ok(())
}
