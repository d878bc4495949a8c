//! Declares and reads a command's *own arguments*: those that it has beside the flags of the
//! command `run`, such as `--dry-run`.
//!
//! The *program*, which is the user's crate, can add flags as the fields of a struct. clap
//! identifies each argument by an ID, and uses a field's name as the ID of its flag. The ID of an
//! own argument is its long name with a prefix that no field name can have. So a program's field
//! `output` with the flag `--out-file` does not clash with the SDK's `--output`.

use std::path::{Path, PathBuf};

use clap::{Arg, ArgAction, ArgMatches};

/// clap's ID for the own argument with this name.
pub(super) fn id(name: &str) -> String {
    format!("command:{name}")
}

/// An argument `--LONG VALUE`.
pub(super) fn option(long: &'static str, help: &'static str) -> Arg {
    Arg::new(id(long)).long(long).help(help)
}

/// An argument `--LONG` that takes no value.
pub(super) fn switch(long: &'static str, help: &'static str) -> Arg {
    option(long, help).action(ArgAction::SetTrue)
}

/// The own arguments that were typed, by their long names. An argument that the command does not
/// have reads as not given.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a> {
    /// All that was parsed for the command, including the flags of `run` and of the program.
    pub(super) matches: &'a ArgMatches,
}

impl<'a> Arguments<'a> {
    pub(super) fn new(matches: &'a ArgMatches) -> Self {
        Self { matches }
    }

    /// The value of the argument `name`. `T` must be the type that the argument's parser returns.
    pub(super) fn get<T: Clone + Send + Sync + 'static>(self, name: &str) -> Option<&'a T> {
        self.matches.try_get_one(&id(name)).ok().flatten()
    }

    pub(super) fn text(self, name: &str) -> Option<&'a str> {
        self.get::<String>(name).map(String::as_str)
    }

    pub(super) fn is_set(self, switch: &str) -> bool {
        self.get::<bool>(switch) == Some(&true)
    }

    /// The positional argument `KIND/NAME` or `KIND`.
    pub(super) fn target(self) -> Option<&'a str> {
        self.text("target")
    }

    /// The folder that `--dir` names.
    pub(super) fn folder(self) -> Option<&'a Path> {
        self.get::<PathBuf>("dir").map(PathBuf::as_path)
    }
}
