//! Refuses a flag or a command of the program's that has the same name as one of the SDK's.
//!
//! The *program* is the user's crate, which adds its flags with `cli_with`. On such a clash, clap
//! panics in a debug build, and silently picks one side in a release build. So these checks run
//! before clap sees both sides. The error names both sides, and says what the program must rename.

use clap::{Arg, ArgAction, Command};

use crate::Error;

/// Refuses a flag of the program's that the command line or the environment could not tell from one
/// of `sdk_flags`. `owner` says in the message whose flags those are: the SDK's, or one command's.
pub(super) fn check_flags<'a>(
    program_flags: impl IntoIterator<Item = &'a Arg>,
    sdk_flags: &[Arg],
    owner: &str,
) -> Result<(), Error> {
    for program_flag in program_flags {
        for sdk_flag in sdk_flags {
            if let Some(fix) = fix_for(program_flag, sdk_flag) {
                return Err(Error::Setup(format!(
                    "your {} clashes with the {} of {owner}; {fix}",
                    describe(program_flag),
                    describe(sdk_flag)
                )));
            }
        }
    }
    Ok(())
}

/// What the program must change, if the two arguments clash.
fn fix_for(program_flag: &Arg, sdk_flag: &Arg) -> Option<String> {
    if let Some(long) = sdk_flag.get_long() {
        if program_flag.get_long() == Some(long) {
            return Some("rename your flag".into());
        }
        if program_flag.get_all_aliases().is_some_and(|aliases| aliases.contains(&long)) {
            return Some(format!("rename your alias --{long}"));
        }
    }
    if let Some(short) = sdk_flag.get_short() {
        let aliases = program_flag.get_all_short_aliases().unwrap_or_default();
        if program_flag.get_short() == Some(short) || aliases.contains(&short) {
            return Some(format!("rename your short flag -{short}"));
        }
    }
    if let Some(variable) = sdk_flag.get_env()
        && program_flag.get_env() == Some(variable)
    {
        return Some(format!("rename your variable {}", variable.display()));
    }
    if program_flag.get_id() == sdk_flag.get_id() {
        return Some(format!("rename your field `{}`", program_flag.get_id()));
    }
    // The program's positional argument comes before the command's. In `uninstall widget/a`, an
    // optional or repeated argument of the program's would take `widget/a`, and the command would
    // act on every object.
    if program_flag.is_positional()
        && sdk_flag.is_positional()
        && !takes_exactly_one_word(program_flag)
    {
        return Some("make your argument a flag".into());
    }
    None
}

fn takes_exactly_one_word(positional: &Arg) -> bool {
    positional.is_required_set()
        && !matches!(positional.get_action(), ArgAction::Append)
        && positional.get_num_args().is_none_or(|range| range.max_values() == 1)
}

/// How an error names an argument, such as `flag --image` or `argument FILE`.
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

/// Refuses a program in which the word `command`, the name of an SDK command, has another meaning.
pub(super) fn check_command(program: &Command, command: &str) -> Result<(), Error> {
    if let Some(own_command) = program.find_subcommand(command) {
        let name = own_command.get_name();
        let what = if name == command { "command" } else { "alias" };
        let fix = format!("rename your {what} `{command}`");
        return Err(command_clash(&format!("command `{name}`"), command, &fix));
    }
    // The program's first positional argument is typed where a command would be. If that argument
    // accepts the value `plan`, then `my-operator plan` has two meanings.
    if let Some(first) = program.get_positionals().next() {
        let ignore_case = false;
        if first.get_possible_values().iter().any(|value| value.matches(command, ignore_case)) {
            let fix = format!("rename its value `{command}`");
            return Err(command_clash(&describe(first), command, &fix));
        }
    }
    Ok(())
}

fn command_clash(culprit: &str, command: &str, fix: &str) -> Error {
    Error::Setup(format!("your {culprit} clashes with the command `{command}` of the SDK; {fix}"))
}
