//! Runs cargo in this workspace.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::progress;

/// The root of the workspace.
pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// Cargo's target folder. Several settings can move that folder, so it is worked out from the path
/// of this program, which is `TARGET/PROFILE/PROGRAM`, or for a test `TARGET/PROFILE/deps/TEST`.
pub fn target() -> PathBuf {
    if let Ok(program) = env::current_exe()
        && let Some(folder) = program.parent()
        && let Some(target) = folder.ancestors().nth(if folder.ends_with("deps") { 2 } else { 1 })
    {
        return target.to_owned();
    }
    root().join("target")
}

/// Cargo with no arguments yet, to be run in the root of the workspace.
pub fn command() -> Command {
    let mut command = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // `cargo run` has set these variables to describe xtask. Some build scripts run again when such
    // a variable changes, so passing the variables on would rebuild dependencies.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            command.env_remove(&name);
        }
    }
    command.current_dir(root());
    command
}

/// Runs a cargo command, and fails if cargo fails.
pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run cargo")?;
    ensure!(status.success(), "cargo failed with {status}");
    Ok(())
}

/// A profile of the workspace's Cargo.toml.
#[derive(Clone, Copy)]
pub enum Profile {
    /// The profile of the tests.
    Dev,
    /// The fastest to build, for programs that take longer to build than to run.
    Quick,
}

/// Builds a package's binaries, and returns their folder.
pub fn build(profile: Profile, package: &str) -> Result<PathBuf> {
    let (profile, folder) = match profile {
        Profile::Dev => ("dev", "debug"),
        Profile::Quick => ("quick", "quick"),
    };
    // One large crate can keep cargo silent for a minute.
    let _building = progress::report("building");
    let mut build = command();
    build.args(["build", "--profile", profile, "--package", package]);
    build.arg("--target-dir").arg(target());
    run(&mut build)?;
    Ok(target().join(folder))
}

/// Builds the examples, and returns each example's executable by name.
pub fn build_examples() -> Result<BTreeMap<String, PathBuf>> {
    let folder = build(Profile::Quick, "operator-examples")?;
    let mut executables = BTreeMap::new();
    for entry in fs::read_dir(root().join("examples"))? {
        if let Some(name) = entry?.file_name().to_string_lossy().strip_suffix(".rs") {
            executables.insert(name.to_owned(), folder.join(name));
        }
    }
    Ok(executables)
}
