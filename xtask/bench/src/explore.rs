//! How long `Harness::explore` takes for a new crate and for `database`, built as `cargo test`
//! builds them.

use std::{fs, path::Path, time::Instant};

use anyhow::{Context, Result, ensure};
use xtask::{cargo, new};

use super::{figure, table};

pub fn measure() -> Result<String> {
    let folder = tempfile::tempdir()?;
    let made = folder.path().join("my-operator");
    new::run(new::Options { name: "my-operator".into(), path: made.clone(), git: None })?;
    // The workspace's profiles, so that its compiled dependencies are used again.
    let manifest = fs::read_to_string(cargo::root().join("Cargo.toml"))?;
    let profiles = manifest.find("[profile.dev]").context("Cargo.toml has no [profile.dev]")?;
    fs::create_dir(folder.path().join(".cargo"))?;
    fs::write(folder.path().join(".cargo/config.toml"), &manifest[profiles..])?;
    let database = ["--workspace", "--test", "examples", "explore::database"];
    Ok(table(&[
        ["Explore test", "Runs with a fault", "Time (s)"].map(String::from).to_vec(),
        row("The template's", &made, &["--test", "operator", "survives_each_fault"])?,
        row("`database`'s", cargo::root(), &database)?,
    ]))
}

fn row(label: &str, folder: &Path, arguments: &[&str]) -> Result<Vec<String>> {
    let test = || {
        let mut command = cargo::command();
        command
            .current_dir(folder)
            .env("CARGO_TARGET_DIR", cargo::target())
            .arg("test")
            .args(arguments);
        command
    };
    cargo::run(test().arg("--no-run"))?;
    let (began, output) = (Instant::now(), test().output()?);
    let (seconds, said) = (began.elapsed().as_secs_f64(), String::from_utf8_lossy(&output.stderr));
    ensure!(
        output.status.success(),
        "{label} test failed:\n{}",
        String::from_utf8_lossy(&output.stdout)
    );
    let runs =
        said.split_once(" runs with a fault").and_then(|(before, _)| before.rsplit(' ').next());
    Ok(vec![label.into(), runs.context("the test explored nothing")?.into(), figure(seconds)])
}
