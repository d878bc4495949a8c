//! Parses the command line. It uses lexopt, since clap would take longer to build than the rest of
//! this crate.

use std::ffi::OsString;

use lexopt::{Error, Parser, prelude::*};
use xtask::{new, node};

use crate::suite::Suite;

pub const USAGE: &str = "\
Usage: cargo xtask <TASK>

  demo [--keep]      Show an object's life under the database example, on a real control plane
                     --keep stays up afterwards, and prints the KUBECONFIG
  new NAME --path DIR [--git URL]
                     Start an operator of your own in a new or empty folder outside this clone
                     --git depends on the SDK at that URL, instead of on this clone
  test [--suite unit|end-to-end|long|packaging|node|image] [ARGUMENTS]
                     Install what the tests need, and run `cargo test` with the ARGUMENTS
                     Without --suite, it runs the unit tests and the end-to-end tests
                     --node is short for --suite node: the tests that run pods, which need root
  node COMMAND       Run a command beside a real one-node cluster, as in `node bash`; needs root
  soak --seed N      Run three replicas under random edits and faults; `soak --help` has more
  bench              Measure this SDK beside kube-rs and kopf; `bench --help` has more
  crds [--check | --allow-breaking]
                     Write the examples' CRDs to examples/crds; --check fails if they are stale
                     A change that can cost stored data is refused without --allow-breaking
  api [--check]      Write the public surface to public-api.txt; --check fails if it has changed
  layers             Check the layers, that no imports form a circle, and that core does no I/O
  lint-python        Lint and type-check the Python operators of the tests and the benchmark";

pub enum Task {
    Demo {
        keep: bool,
    },
    New(new::Options),
    Test {
        suite: Option<Suite>,
        arguments: Vec<OsString>,
    },
    Node(Vec<OsString>),
    /// The part of `Node` that runs inside the node's namespaces.
    ServeNode(Vec<OsString>),
    Soak(Vec<OsString>),
    Bench(Vec<OsString>),
    Crds {
        check: bool,
        allow_breaking: bool,
    },
    Api {
        check: bool,
    },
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
        Ok(match name.as_str() {
            // These three pass their arguments on to another program, `--help` included.
            "test" => parse_test(&rest)?,
            "soak" => Self::Soak(rest),
            "bench" => Self::Bench(rest),
            // So do these two, to the command that they are given.
            "node" if rest.is_empty() => return Err("name a command, as in `node bash`".into()),
            "node" if rest != ["--help"] => Self::Node(rest),
            node::INNER_TASK => Self::ServeNode(rest),
            _ if asks_for_help || name == "help" => Self::Help,
            "new" => Self::New(parse_new(Parser::from_args(rest))?),
            "demo" => Self::Demo { keep: parse_only_flag(&rest, "--keep")? },
            "crds" if rest == ["--allow-breaking"] => {
                Self::Crds { check: false, allow_breaking: true }
            }
            "crds" => {
                Self::Crds { check: parse_only_flag(&rest, "--check")?, allow_breaking: false }
            }
            "api" => Self::Api { check: parse_only_flag(&rest, "--check")? },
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
fn parse_only_flag(arguments: &[OsString], flag: &str) -> Result<bool, Error> {
    match arguments.iter().find(|argument| *argument != flag) {
        Some(other) => Err(Error::UnexpectedArgument(other.clone())),
        None => Ok(!arguments.is_empty()),
    }
}

/// Takes a leading `--suite` or `--node`. All other arguments are for `cargo test`.
fn parse_test(arguments: &[OsString]) -> Result<Task, Error> {
    let mut parser = Parser::from_args(arguments);
    let suite = match parser.next() {
        Ok(Some(Long("suite"))) => parser.value()?.parse()?,
        Ok(Some(Long("node"))) => Suite::Node,
        _ => return Ok(Task::Test { suite: None, arguments: arguments.to_vec() }),
    };
    Ok(Task::Test { suite: Some(suite), arguments: parser.raw_args()?.collect() })
}

fn parse_new(mut parser: Parser) -> Result<new::Options, Error> {
    let mut name = None;
    let mut path = None;
    let mut git = None;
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Task, Error> {
        Task::parse(Parser::from_args(line.split(' ')))
    }

    #[test]
    fn all_arguments_of_test_but_the_suite_are_for_cargo() {
        for (line, wanted_suite, for_cargo) in [
            ("test", None, &[][..]),
            ("test --lib -- --exact", None, &["--lib", "--", "--exact"]),
            ("test --suite unit", Some(Suite::Unit), &[]),
            ("test --node jobs", Some(Suite::Node), &["jobs"]),
            ("test --suite=end-to-end -- timers", Some(Suite::EndToEnd), &["--", "timers"]),
        ] {
            let Ok(Task::Test { suite, arguments }) = parse(line) else { panic!("{line}") };
            assert_eq!(suite, wanted_suite, "{line}");
            assert_eq!(arguments, for_cargo, "{line}");
        }
    }

    #[test]
    fn an_unknown_suite_is_refused_with_the_names_of_the_suites() {
        let error = parse("test --suite e2e").err().unwrap().to_string();
        assert!(error.contains("e2e") && error.contains("unit, end-to-end, long, packaging"));
    }
}
