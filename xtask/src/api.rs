//! `cargo xtask api`: lists in public-api.txt all that a user's program can depend on, so that a
//! change of that surface shows in a diff.

use std::{collections::BTreeSet, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::{
    cargo,
    rustdoc::{self, before, between},
};

const FILE: &str = "public-api.txt";
const HEADER: &str = "# The public surface. `cargo xtask api` rewrites this file.\n";
const PUBLIC_CRATES: [&str; 2] = ["operator_runtime", "operator_testkit"];
/// The source file with the table of the attributes' options.
const OPTION_TABLE: &str = "operator-core/src/syntax/option.rs";

/// Prints the lines that have gone and those that are new. With `check`, any such line is an error,
/// and the file is left as it is.
pub fn run(check: bool) -> Result<()> {
    let mut current = BTreeSet::new();
    current.extend(rust_items()?);
    current.extend(flags_and_variables()?);
    current.extend(attribute_options()?);
    current.extend(metrics_and_routes()?);

    let listed: BTreeSet<_> =
        read(FILE)?.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
    for line in listed.difference(&current) {
        println!("- {line}");
    }
    for line in current.difference(&listed) {
        println!("+ {line}");
    }
    if check {
        ensure!(
            listed == current,
            "the public surface has changed; run `cargo xtask api`. If the manual showed a line \
             that has gone, give the upgrade step in CHANGELOG.md"
        );
        return Ok(());
    }
    let lines = Vec::from_iter(current).join("\n");
    fs::write(cargo::root().join(FILE), format!("{HEADER}{lines}\n"))?;
    Ok(())
}

fn read(file: &str) -> Result<String> {
    fs::read_to_string(cargo::root().join(file)).with_context(|| format!("cannot read {file}"))
}

/// The public Rust items, from the pages that `cargo doc` writes.
fn rust_items() -> Result<Vec<String>> {
    let mut doc = cargo::command();
    doc.args(["doc", "--workspace", "--lib", "--no-deps", "--locked"]);
    doc.env("RUSTDOCFLAGS", "-D warnings");
    cargo::run(&mut doc)?;
    let mut lines = Vec::new();
    for name in PUBLIC_CRATES {
        lines.extend(rustdoc::public_items(&cargo::target().join("doc").join(name), name)?);
    }
    Ok(lines)
}

/// The flags and environment variables, from the help of each command of the `minimal` example.
fn flags_and_variables() -> Result<Vec<String>> {
    let examples = cargo::build_examples()?;
    let operator = examples.get("minimal").context("there is no minimal example")?;
    let overview = output_of(operator, &["-h"])?;
    let commands = between(&overview, "Commands:\n", "\n\n")
        .flat_map(str::lines)
        .filter_map(|line| line.split_whitespace().next())
        .filter(|command| *command != "help");

    let mut lines = Vec::new();
    for command in commands {
        let help = output_of(operator, &[command, "-h"])?;
        for line in help.lines().map(str::trim).filter(|line| line.starts_with('-')) {
            // Two spaces separate a flag from its description.
            lines.push(format!("command {command}: {}", before(line, "  ")));
        }
        for variable in between(&help, "[env: ", "=") {
            lines.push(format!("variable {variable}"));
        }
    }
    Ok(lines)
}

fn output_of(program: &Path, arguments: &[&str]) -> Result<String> {
    // The help shows the current value of each variable, so the environment must be empty.
    let output = Command::new(program).env_clear().args(arguments).output()?;
    ensure!(
        output.status.success(),
        "`{}` failed: {}",
        arguments.join(" "),
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// The options of the `on::` attributes. Each row of their table begins like `option("retries"`.
/// White space is removed first, since rustfmt may break a row after the parenthesis.
fn attribute_options() -> Result<Vec<String>> {
    let table = read(OPTION_TABLE)?.replace(char::is_whitespace, "");
    let lines: Vec<_> =
        between(&table, "option(\"", "\"").map(|option| format!("option {option}")).collect();
    ensure!(!lines.is_empty(), "{OPTION_TABLE} has no table of options; update {}", file!());
    Ok(lines)
}

/// The metrics and the HTTP routes, from the tables of docs/monitoring.md. A test compares those
/// tables with a running operator.
fn metrics_and_routes() -> Result<Vec<String>> {
    let page = read("docs/monitoring.md")?;
    let metrics =
        between(&page, "\n| `operator_", "`").map(|name| format!("metric operator_{name}"));
    let routes = between(&page, "\n| `/", "`").map(|path| format!("route /{path}"));
    Ok(metrics.chain(routes).collect())
}
