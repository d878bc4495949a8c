//! Runs cargo in this workspace.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::progress;

pub fn root() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

/// The folder that cargo has built this program in, whichever setting chose it.
pub fn target() -> PathBuf {
    let program = std::env::current_exe().unwrap_or_default();
    program.ancestors().nth(2).map_or_else(|| root().join("target"), Path::to_owned)
}

pub fn command() -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Build scripts watch these. Left as `cargo run` set them for xtask, they would force a rebuild.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix))
    }) {
        command.env_remove(name);
    }
    command.current_dir(root());
    command
}

pub fn run(command: &mut Command) -> Result<()> {
    let status = command.status().context("cannot run cargo")?;
    ensure!(status.success(), "cargo failed with {status}");
    Ok(())
}

/// Runs `cargo build`. One large crate can keep cargo silent for a minute.
pub fn build(arguments: &[&str]) -> Result<()> {
    let _building = progress::report("building");
    run(command().arg("build").args(arguments).arg("--target-dir").arg(target()))
}

/// Where [`build`] puts a binary.
pub fn executable(name: &str) -> PathBuf {
    target().join("debug").join(name)
}

/// Builds the examples, and returns their names.
pub fn build_examples() -> Result<Vec<String>> {
    build(&["--package", "operator-examples", "--bins"])?;
    let files = fs::read_dir(root().join("examples"))?.flatten().map(|entry| entry.file_name());
    Ok(files.filter_map(|file| Some(file.to_str()?.strip_suffix(".rs")?.to_owned())).collect())
}
