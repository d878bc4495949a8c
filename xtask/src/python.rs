//! Keeps a Python virtual environment in the target folder, with what requirements.txt lists: kopf,
//! which some tests and the benchmark run, and the linters.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, anyhow, ensure};

use crate::{cargo, progress};

const HOW_TO_GET_PYTHON: &str = "kopf needs Python 3.11 or later with its venv module, as from \
                                 `apt install python3-venv` or `brew install python`";

/// The folder with the environment's programs. The environment is made on the first call, and again
/// when requirements.txt has changed.
pub fn find_or_install() -> Result<PathBuf> {
    let environment = cargo::target().join("python");
    let requirements = cargo::root().join("requirements.txt");
    let wanted = fs::read(&requirements)?;
    // This copy is written last, so an installation that was interrupted starts again.
    let installed_copy = environment.join("requirements.txt");
    let is_up_to_date = fs::read(&installed_copy).is_ok_and(|installed| installed == wanted);
    if !is_up_to_date {
        install(&environment, &requirements)?;
        fs::write(installed_copy, wanted)?;
    }
    Ok(environment.join("bin"))
}

fn install(environment: &Path, requirements: &Path) -> Result<()> {
    eprintln!("installing kopf into {}", environment.display());
    let _installing = progress::report("installing");
    let venv = Command::new("python3")
        .args(["-m", "venv", "--clear"])
        .arg(environment)
        .status()
        .map_err(|error| anyhow!("cannot run python3: {error}; {HOW_TO_GET_PYTHON}"))?;
    ensure!(venv.success(), "python3 cannot make a virtual environment; {HOW_TO_GET_PYTHON}");
    let pip = Command::new(environment.join("bin/pip"))
        .args(["install", "--quiet", "--disable-pip-version-check", "--requirement"])
        .arg(requirements)
        .status()?;
    ensure!(
        pip.success(),
        "pip cannot install requirements.txt; it needs to reach a package index, and \
         {HOW_TO_GET_PYTHON}"
    );
    Ok(())
}

/// `cargo xtask lint-python`.
pub fn lint() -> Result<()> {
    run("ruff", &["check", "--no-cache", "bench", "tests"])?;
    run("ruff", &["format", "--check", "--no-cache", "bench", "tests"])?;
    run("mypy", &["--strict", "--cache-dir=/dev/null", "bench/kopf_peer.py"])
}

fn run(program: &str, arguments: &[&str]) -> Result<()> {
    let mut command = Command::new(find_or_install()?.join(program));
    let status = command.args(arguments).current_dir(cargo::root()).status()?;
    ensure!(status.success(), "{program} failed with {status}");
    Ok(())
}
