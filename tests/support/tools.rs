//! Installs the programs that only some tests need.

use std::{fs, path::PathBuf, process::Command};

/// The packages of the two major versions.
pub const HELMS: [&str; 2] = ["kubernetes-helm=3.19", "kubernetes-helm=4.2"];

/// A program of a conda-forge package, which is installed in the target folder at the first
/// use.
pub fn tool(package: &str, program: &str) -> PathBuf {
    let tools = xtask::cargo::target().join("tools");
    fs::create_dir_all(&tools).unwrap();
    // Other tests, also in other processes, may be installing the same package.
    let lock = fs::File::create(tools.join("lock")).unwrap();
    lock.lock().unwrap();
    let home = tools.join(package.replace('=', "-"));
    if !home.join("installed").exists() {
        let _ = fs::remove_dir_all(&home);
        let create =
            ["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"];
        let output = Command::new("micromamba").args(create).arg(&home).arg(package).output();
        let output = output.unwrap_or_else(|error| {
            panic!("this test installs {package} with micromamba: {error}")
        });
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::write(home.join("installed"), "").unwrap();
    }
    home.join("bin").join(program)
}
