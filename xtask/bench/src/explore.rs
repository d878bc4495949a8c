//! The benchmark's part `explore`: how long `explore` and `vary` take, when they are built as
//! `cargo test` builds them. It times the tests of the crate that `cargo xtask new` makes from its
//! template, and those of the `database` example.

use std::{fs, path::Path, process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use xtask::{cargo, new};

use super::report::{Table, figure};

pub fn measure() -> Result<String> {
    let scratch = tempfile::tempdir()?;
    let new_crate = scratch.path().join("my-operator");
    new::run(new::Options { name: "my-operator".into(), path: new_crate.clone(), git: None })?;
    // With the workspace's profiles, the new crate reuses the workspace's compiled dependencies.
    let manifest = fs::read_to_string(cargo::root().join("Cargo.toml"))?;
    let profiles = manifest.find("[profile.dev]").context("Cargo.toml has no [profile.dev]")?;
    fs::create_dir(scratch.path().join(".cargo"))?;
    fs::write(scratch.path().join(".cargo/config.toml"), &manifest[profiles..])?;

    let mut table = Table::new(&["Test", "Fault points or edits", "Time (s)"]);
    for (method, test) in [("explore", "survives_each_fault"), ("vary", "each_field_can_be_varied")]
    {
        let template_test = ["--test", "operator", test];
        let database_test =
            ["--workspace", "--test", "examples", &format!("explore::database::{test}")];
        table.add_row(&time_test(
            &format!("The template's `{method}`"),
            &new_crate,
            &template_test,
        )?);
        table.add_row(&time_test(
            &format!("`database`'s `{method}`"),
            cargo::root(),
            &database_test,
        )?);
    }
    Ok(table.markdown())
}

/// Builds a test, times a run of it, and returns its row of the table.
fn time_test(label: &str, folder: &Path, arguments: &[&str]) -> Result<[String; 3]> {
    cargo::run(cargo_test(folder, arguments).arg("--no-run"))?;
    let began = Instant::now();
    let output = cargo_test(folder, arguments).output()?;
    let seconds = began.elapsed().as_secs_f64();
    let stdout = String::from_utf8_lossy(&output.stdout);
    ensure!(output.status.success(), "{label} test failed:\n{stdout}");

    // The test prints, for example, "trying 21 fault points".
    let stderr = String::from_utf8_lossy(&output.stderr);
    let (_, after) = stderr.split_once(": trying ").context("the test tried nothing")?;
    let runs = after.split(' ').next().unwrap_or_default();
    Ok([label.to_owned(), runs.to_owned(), figure(seconds)])
}

fn cargo_test(folder: &Path, arguments: &[&str]) -> Command {
    let mut command = cargo::command();
    command.current_dir(folder).env("CARGO_TARGET_DIR", cargo::target());
    command.arg("test").args(arguments);
    command
}
