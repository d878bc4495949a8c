//! The command line. clap would take longer to build than the rest of this crate.

use std::ffi::OsString;

use lexopt::{Error, Parser, prelude::*};
use xtask::new;

pub const USAGE: &str = "\
Usage: cargo xtask <TASK>

  demo [--keep]           Show an object's life under the database example, on a real control plane
                          --keep stays up afterwards, and prints the KUBECONFIG
  new NAME --path DIR [--git URL]
                          Start an operator of your own in a new or empty folder outside this clone
                          --git depends on the SDK at that URL, instead of on this clone
  test [ARGUMENTS]        Set up a control plane and run `cargo test`, for every test or as \
                         ARGUMENTS say
  soak --seed N           Run three replicas under random edits and faults; `soak --help` has more
  bench                   Measure this SDK beside kube-rs and kopf; `bench --help` has more
  crds [--check]          Write the examples' CRDs to examples/crds; --check fails if they are \
                         stale
  api [--check]           Write the public surface to public-api.txt; --check fails if it has \
                         changed
  layers                  Check that imports go down the layers, and that none form a circle
  lint-python             Lint and type-check the Python operators of the tests and the benchmark";

pub enum Task {
    Demo { keep: bool },
    New(new::Options),
    Test(Vec<OsString>),
    Soak(Vec<OsString>),
    Bench(Vec<OsString>),
    Crds { check: bool },
    Api { check: bool },
    Layers,
    LintPython,
    Help,
}

impl Task {
    pub fn parse(mut parser: Parser) -> Result<Self, Error> {
        let name = match parser.next()?.ok_or("name a task")? {
            Value(name) => name.string()?,
            Short('h') | Long("help") => return Ok(Self::Help),
            other => return Err(other.unexpected()),
        };
        let rest: Vec<_> = parser.raw_args()?.collect();
        let asks_for_help = rest.iter().any(|argument| argument == "--help" || argument == "-h");
        Ok(match &*name {
            "test" => Self::Test(rest),
            "soak" => Self::Soak(rest),
            "bench" => Self::Bench(rest),
            _ if asks_for_help || name == "help" => Self::Help,
            "new" => Self::New(new_options(Parser::from_args(rest))?),
            "demo" => Self::Demo { keep: has_only(&rest, "--keep")? },
            "crds" => Self::Crds { check: has_only(&rest, "--check")? },
            "api" => Self::Api { check: has_only(&rest, "--check")? },
            "layers" | "lint-python" if !rest.is_empty() => {
                return Err(format!("{name} takes no arguments").into());
            }
            "layers" => Self::Layers,
            "lint-python" => Self::LintPython,
            _ => return Err(format!("{name:?} is not a task").into()),
        })
    }
}

/// Whether `flag` is given. Any other argument is an error.
fn has_only(arguments: &[OsString], flag: &str) -> Result<bool, Error> {
    match arguments.iter().find(|argument| *argument != flag) {
        Some(other) => Err(Error::UnexpectedArgument(other.clone())),
        None => Ok(!arguments.is_empty()),
    }
}

fn new_options(mut parser: Parser) -> Result<new::Options, Error> {
    let (mut name, mut path, mut git) = (None, None, None);
    while let Some(argument) = parser.next()? {
        match argument {
            Long("path") => path = Some(parser.value()?.into()),
            Long("git") => git = Some(parser.value()?.string()?),
            Value(value) if name.is_none() => name = Some(value.string()?),
            other => return Err(other.unexpected()),
        }
    }
    let name =
        name.ok_or("name the crate, as in `cargo xtask new my-operator --path ../my-operator`")?;
    let path = path.ok_or_else(|| format!("say where it goes, as in `--path ../{name}`"))?;
    Ok(new::Options { name, path, git })
}
