//! Makes and builds crates outside this workspace, as a user would.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

pub use xtask::cargo::target;

use crate::root;

pub fn command(folder: &Path, program: &str) -> Command {
    let mut command = Command::new(program);
    // Build scripts watch these, and cargo has set them for this test.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        command.env_remove(name);
    }
    command.current_dir(folder).env("CARGO_TARGET_DIR", target());
    command
}

pub fn run(folder: &Path, program: &str, arguments: &[&str]) -> String {
    let output = command(folder, program).args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "{program} {arguments:?}: {}",
        String::from_utf8_lossy(&[output.stderr, output.stdout].concat())
    );
    String::from_utf8(output.stdout).unwrap()
}

/// The workspace's profiles. A crate that has the same ones shares its compiled dependencies.
pub fn profiles() -> &'static str {
    let workspace = include_str!("../../Cargo.toml");
    &workspace[workspace.find("[profile.dev]").unwrap()..]
}

/// Runs `cargo xtask new`, and returns the crate's folder.
pub fn new_operator(folder: &Path, flags: &[&str]) -> PathBuf {
    let made = folder.join("my-operator");
    fs::create_dir_all(folder.join(".cargo")).unwrap();
    fs::write(folder.join(".cargo/config.toml"), profiles()).unwrap();
    fs::create_dir(&made).unwrap();
    let new = ["xtask", "new", "my-operator", "--path", made.to_str().unwrap()];
    run(root(), env!("CARGO"), &[&new, flags].concat());
    made
}
