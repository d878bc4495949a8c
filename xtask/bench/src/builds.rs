//! Builds the *contenders*, which are the operators that the benchmark measures. It also has the
//! part `builds`, which measures their clean builds and the sizes of their binaries.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::{Mutex, PoisonError},
    time::Instant,
};

use anyhow::{Result, ensure};
use xtask::cargo;

use super::report::{Table, figure};

/// A package of the bench/ workspace, with a choice of features.
#[derive(Clone, Copy)]
pub struct Build {
    /// Each build has a target folder of its own, so removing that folder gives a clean build.
    folder: &'static str,
    arguments: &'static [&'static str],
}

pub const SDK: Build = Build { folder: "sdk", arguments: &["--package", "bench-sdk"] };
pub const KUBE_RS: Build = Build { folder: "kube-rs", arguments: &["--package", "bench-kube-rs"] };
/// This SDK without its default features.
const BARE_SDK: Build =
    Build { folder: "bare-sdk", arguments: &["--package", "bench-sdk", "--no-default-features"] };

impl Build {
    /// The path of a program. Each program is built only once in a run of the benchmark, so that
    /// editing the source meanwhile cannot change what is measured.
    pub fn executable(self, program: &str) -> Result<PathBuf> {
        static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let mut built = BUILT.lock().unwrap_or_else(PoisonError::into_inner);
        let path = self.path(program);
        if !built.contains(&path) || !path.exists() {
            self.build(program)?;
            built.insert(path.clone());
        }
        Ok(path)
    }

    fn target(self) -> PathBuf {
        cargo::target().join("bench").join(self.folder)
    }

    fn path(self, program: &str) -> PathBuf {
        self.target().join("release").join(program)
    }

    fn build(self, program: &str) -> Result<()> {
        let mut command = cargo_in_bench("build");
        command.args(["--release", "--bin", program]).args(self.arguments);
        command.arg("--target-dir").arg(self.target());
        cargo::run(&mut command)
    }
}

fn cargo_in_bench(subcommand: &str) -> Command {
    let mut command = cargo::command();
    command.current_dir(cargo::root().join("bench")).args([subcommand, "--locked"]);
    command
}

pub fn measure() -> Result<String> {
    // Downloads must not count as build time.
    cargo::run(&mut cargo_in_bench("fetch"))?;
    let mut table =
        Table::new(&["Release build", "Clean build (s)", "Size (MiB)", "Without symbols (MiB)"]);
    for (label, build, program) in [
        ("`minimal`", SDK, "minimal"),
        ("`minimal`, `default-features = false`", BARE_SDK, "minimal"),
        ("The kube-rs peer", KUBE_RS, "bench-kube-rs"),
    ] {
        // The folder does not exist if no other part has run.
        let _ = fs::remove_dir_all(build.target());
        let began = Instant::now();
        build.build(program)?;
        let seconds = began.elapsed().as_secs_f64();

        let executable = build.path(program);
        let stripped = executable.with_extension("stripped");
        let strip = Command::new("strip").arg("-o").arg(&stripped).arg(&executable).status()?;
        ensure!(strip.success(), "strip failed");
        table.add_row(&[
            label.to_owned(),
            figure(seconds),
            figure(size_in_mib(&executable)?),
            figure(size_in_mib(&stripped)?),
        ]);
    }
    Ok(table.markdown())
}

fn size_in_mib(file: &Path) -> Result<f64> {
    Ok(fs::metadata(file)?.len() as f64 / (1024.0 * 1024.0))
}
