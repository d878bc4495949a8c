//! A virtual environment with what requirements.txt lists.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Result, anyhow, ensure};

use crate::{cargo, progress};

const HOW_TO_GET: &str = "kopf needs Python 3.11 or later with its venv module, as from `apt \
                          install python3-venv` or `brew install python`";

/// The folder of its programs. It is made the first time, and when the list changes.
pub fn programs() -> Result<PathBuf> {
    let (home, list) = (cargo::target().join("python"), cargo::root().join("requirements.txt"));
    let (wanted, installed) = (fs::read(&list)?, home.join("requirements.txt"));
    if fs::read(&installed).ok().as_ref() != Some(&wanted) {
        eprintln!("installing kopf into {}", home.display());
        let _installing = progress::report("installing");
        let made = Command::new("python3").args(["-m", "venv", "--clear"]).arg(&home).status();
        let made = made.map_err(|error| anyhow!("cannot run python3: {error}; {HOW_TO_GET}"))?;
        ensure!(made.success(), "python3 cannot make a virtual environment; {HOW_TO_GET}");
        let pip = Command::new(home.join("bin/pip"))
            .args(["install", "--quiet", "--disable-pip-version-check", "--requirement"])
            .arg(list)
            .status()?;
        ensure!(
            pip.success(),
            "pip cannot install requirements.txt; it needs to reach a package index, and \
             {HOW_TO_GET}"
        );
        fs::write(installed, wanted)?;
    }
    Ok(home.join("bin"))
}

pub fn lint() -> Result<()> {
    let programs = programs()?;
    for (program, arguments) in [
        ("ruff", &["check", "--no-cache", "bench", "tests"][..]),
        ("ruff", &["format", "--check", "--no-cache", "bench", "tests"]),
        ("mypy", &["--strict", "--cache-dir=/dev/null", "bench/kopf_peer.py"]),
    ] {
        let status = Command::new(programs.join(program))
            .args(arguments)
            .current_dir(cargo::root())
            .status()?;
        ensure!(status.success(), "{program} failed with {status}");
    }
    Ok(())
}
