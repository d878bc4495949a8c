//! `cargo xtask test`: installs what the tests need, and then runs `cargo test`.
//!
//! Whatever is missing is reported before the build, as one clear error and not as a hundred failed
//! tests. Every suite builds with `--workspace`, so that all of them share one build.

use std::{env, ffi::OsString, fs, process::Command, str::FromStr};

use anyhow::{Context, Result, ensure};
use xtask::{cargo, node, python};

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
    /// The tests that run pods on a real node. They need root.
    Node,
    /// The test that builds the template's Dockerfile, and runs the image on the node. It is a step
    /// of a release, and not of CI.
    Image,
}

const END_TO_END_TARGET: &str = "behaviour";
const LONG_TARGETS: [&str; 3] = ["scale", "life_cycle", "examples"];
const PACKAGING_TARGET: &str = "builds";
/// The tests, the examples and xtask each have a target of this name.
const NODE_TARGET: &str = "node";
const IMAGE_TARGET: &str = "image";

impl FromStr for Suite {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name {
            "unit" => Ok(Self::Unit),
            "end-to-end" => Ok(Self::EndToEnd),
            "long" => Ok(Self::Long),
            "packaging" => Ok(Self::Packaging),
            "node" => Ok(Self::Node),
            "image" => Ok(Self::Image),
            _ => Err("the suites are unit, end-to-end, long, packaging, node and image"),
        }
    }
}

/// `arguments` go to `cargo test` as they are.
pub fn run(suite: Option<Suite>, arguments: &[OsString]) -> Result<()> {
    match suite {
        // With no target, cargo skips those that have `test = false` in their Cargo.toml.
        None => run_with_control_plane(&[], arguments),
        Some(Suite::Unit) => run_unit_tests(arguments),
        Some(Suite::EndToEnd) => run_with_control_plane(&[END_TO_END_TARGET], arguments),
        Some(Suite::Long) => run_with_control_plane(&LONG_TARGETS, arguments),
        Some(Suite::Packaging) => run_with_control_plane(&[PACKAGING_TARGET], arguments),
        Some(Suite::Node) => run_on_node(NODE_TARGET, arguments),
        Some(Suite::Image) => run_on_node(IMAGE_TARGET, arguments),
    }
}

fn run_with_control_plane(targets: &[&str], arguments: &[OsString]) -> Result<()> {
    prepare(arguments)?;
    run_tests(cargo_test(targets).args(arguments))
}

/// The node has no route out, so everything is fetched and built first. Then xtask runs once more,
/// beside the node. Beside a node that runs already, as in `cargo xtask node bash`, it uses that.
fn run_on_node(target: &str, arguments: &[OsString]) -> Result<()> {
    if node::is_running() {
        return run_tests(cargo_test(&[target]).args(arguments).env("CARGO_NET_OFFLINE", "true"));
    }
    let path = node::prepare(binaries::find_or_install)?;
    if target == IMAGE_TARGET {
        node::install_buildah()?;
    }
    cargo::run(cargo::command().args(["fetch", "--locked"]))?;
    cargo::run(cargo_test(&[target]).arg("--no-run"))?;

    // Each of the two suites is named like its target.
    let mut again =
        vec![env::current_exe()?.into(), "test".into(), "--suite".into(), target.into()];
    again.extend_from_slice(arguments);
    node::enter(&path, &again)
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
        "the tests install Helm with micromamba, which is not on PATH; install it, \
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
        targets.extend(test_targets_in("xtask/tests").unwrap());
        let others = [END_TO_END_TARGET, PACKAGING_TARGET, NODE_TARGET, IMAGE_TARGET];
        let in_suites = LONG_TARGETS.into_iter().chain(others);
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
