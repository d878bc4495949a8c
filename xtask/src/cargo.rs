//! Runs cargo in this workspace.

use std::{
    collections::BTreeMap,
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
    // Build scripts watch these. Left as `cargo run` set them for xtask, they would force a
    // rebuild.
    for (name, _) in std::env::vars_os().filter(|(name, _)| {
        ["CARGO_PKG_", "CARGO_MANIFEST_"]
            .iter()
            .any(|prefix| name.to_string_lossy().starts_with(prefix))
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

#[derive(Clone, Copy)]
pub enum Profile {
    Dev,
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
    run(command()
        .args(["build", "--profile", profile, "--package", package, "--target-dir"])
        .arg(target()))?;
    Ok(target().join(folder))
}

/// Builds the examples, and returns each one's executable by name.
pub fn build_examples() -> Result<BTreeMap<String, PathBuf>> {
    let folder = build(Profile::Quick, "operator-examples")?;
    let files = fs::read_dir(root().join("examples"))?.flatten().map(|entry| entry.file_name());
    let names = files.filter_map(|file| Some(file.to_str()?.strip_suffix(".rs")?.to_owned()));
    Ok(names.map(|name| (name.clone(), folder.join(name))).collect())
}
