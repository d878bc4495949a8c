//! `cargo xtask test`: installs what the tests need, and then runs `cargo test`.
//!
//! Whatever is missing is reported before the build, as one clear error and not as a hundred failed
//! tests. Every suite builds with `--workspace`, so that all of them share one build.

use std::{ffi::OsString, fs, process::Command, str::FromStr};

use anyhow::{Context, Result, ensure};
use xtask::{cargo, python};

use crate::{binaries, failures::run_tests};

/// A part of the tests. A plain `cargo xtask test` runs `Unit` and `EndToEnd` together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Suite {
    /// The tests beside the code, those in operator-core/tests, and the code in the docs.
    Unit,
    /// The tests that run operators against a control plane.
    EndToEnd,
    /// The end-to-end tests that take minutes: thousands of objects, an operator's releases with
    /// Helm, and each example with each fault.
    Long,
    /// The tests that build users' crates: the template, the packages and the compile errors.
    Packaging,
}

const END_TO_END_TARGET: &str = "behaviour";
const LONG_TARGETS: [&str; 3] = ["scale", "life_cycle", "examples"];
const PACKAGING_TARGET: &str = "builds";

impl FromStr for Suite {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "unit" => Ok(Self::Unit),
            "end-to-end" => Ok(Self::EndToEnd),
            "long" => Ok(Self::Long),
            "packaging" => Ok(Self::Packaging),
            _ => Err("the suites are unit, end-to-end, long and packaging"),
        }
    }
}

/// `arguments` go to `cargo test` as they are.
pub fn run(suite: Option<Suite>, arguments: &[OsString]) -> Result<()> {
    if suite != Some(Suite::Unit) {
        prepare(arguments)?;
    }
    match suite {
        // With no target, cargo skips those that have `test = false` in their Cargo.toml.
        None => run_tests(cargo_test(&[]).args(arguments)),
        Some(Suite::Unit) => run_unit_tests(arguments),
        Some(Suite::EndToEnd) => run_tests(cargo_test(&[END_TO_END_TARGET]).args(arguments)),
        Some(Suite::Long) => run_tests(cargo_test(&LONG_TARGETS).args(arguments)),
        Some(Suite::Packaging) => run_tests(cargo_test(&[PACKAGING_TARGET]).args(arguments)),
    }
}

/// Installs kopf and the control plane, and checks for the programs that only some tests need.
fn prepare(arguments: &[OsString]) -> Result<()> {
    python::find_or_install()?;
    let control_plane = binaries::find_or_install()?;
    if !arguments.is_empty() {
        // The arguments may pick tests that need neither of the programs below.
        return Ok(());
    }
    ensure!(
        binaries::on_path("micromamba").is_some(),
        "the tests install Helm and bubblewrap with micromamba, which is not on PATH; install it, \
         or name the tests to run, as in `cargo xtask test lifecycle`"
    );
    ensure!(
        binaries::program(&control_plane, "kube-controller-manager").is_some(),
        "the tests need kube-controller-manager, which is neither in {} nor on PATH; unset \
         KUBEBUILDER_ASSETS or remove that installation, and micromamba installs a whole control \
         plane",
        control_plane.display()
    );
    Ok(())
}

fn run_unit_tests(arguments: &[OsString]) -> Result<()> {
    let core_targets = test_targets_in("operator-core/tests")?;
    let core_targets: Vec<_> = core_targets.iter().map(String::as_str).collect();
    // Cargo refuses `--doc` beside other targets. The second run happens even if the first fails.
    let code = run_tests(cargo_test(&core_targets).args(["--lib", "--bins"]).args(arguments));
    let docs = run_tests(cargo_test(&[]).arg("--doc").args(arguments));
    code.and(docs)
}

fn cargo_test(targets: &[&str]) -> Command {
    let mut command = cargo::command();
    command.args(["test", "--workspace", "--no-fail-fast"]);
    for target in targets {
        command.args(["--test", target]);
    }
    command
}

/// The test targets that cargo finds in a folder: each `NAME.rs`, and each `NAME/main.rs`.
fn test_targets_in(folder: &str) -> Result<Vec<String>> {
    let entries = fs::read_dir(cargo::root().join(folder));
    let mut targets = Vec::new();
    for entry in entries.with_context(|| format!("cannot read {folder}"))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(target) = name.strip_suffix(".rs") {
            targets.push(target.to_owned());
        } else if entry.path().join("main.rs").is_file() {
            targets.push(name);
        }
    }
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn each_test_target_outside_core_is_in_a_suite() {
        let mut targets = BTreeSet::from_iter(test_targets_in("examples/tests").unwrap());
        let manifest = include_str!("../../tests/Cargo.toml");
        for table in manifest.split("[[test]]\nname = \"").skip(1) {
            targets.insert(table.split_once('"').unwrap().0.to_owned());
        }
        let in_suites = LONG_TARGETS.into_iter().chain([END_TO_END_TARGET, PACKAGING_TARGET]);
        assert_eq!(targets, in_suites.map(str::to_owned).collect());
    }

    #[test]
    fn a_test_target_is_a_file_or_a_folder_with_a_main() {
        let targets = test_targets_in("operator-core/tests").unwrap();
        assert!(targets.contains(&"parsers".to_owned()));
        assert!(targets.contains(&"interleavings".to_owned()));
        assert!(!targets.contains(&"records".to_owned()));
    }
}
