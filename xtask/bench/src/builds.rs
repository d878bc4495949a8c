//! Builds the contenders.

use std::{
    collections::BTreeSet,
    fs,
    path::PathBuf,
    process::Command,
    sync::{Mutex, PoisonError},
    time::Instant,
};

use anyhow::{Result, ensure};
use xtask::cargo;

use super::{figure, table};

/// Each has a target folder of its own, so that a clean build is one folder's removal.
#[derive(Clone, Copy)]
pub struct Build {
    folder: &'static str,
    arguments: &'static [&'static str],
}

pub const SDK: Build = Build { folder: "sdk", arguments: &["--package", "bench-sdk"] };
pub const KUBE_RS: Build = Build { folder: "kube-rs", arguments: &["--package", "bench-kube-rs"] };
const BARE_SDK: Build =
    Build { folder: "bare-sdk", arguments: &["--package", "bench-sdk", "--no-default-features"] };

fn cargo_in_bench(subcommand: &str) -> Command {
    let mut command = cargo::command();
    command.current_dir(cargo::root().join("bench")).args([subcommand, "--locked"]);
    command
}

impl Build {
    fn target(self) -> PathBuf {
        cargo::target().join("bench").join(self.folder)
    }

    /// Built once in a run, so that an edit meanwhile cannot change what is measured.
    pub fn executable(self, name: &str) -> Result<PathBuf> {
        static BUILT: Mutex<BTreeSet<PathBuf>> = Mutex::new(BTreeSet::new());
        let (path, mut built) =
            (self.path(name), BUILT.lock().unwrap_or_else(PoisonError::into_inner));
        if !built.contains(&path) || !path.exists() {
            built.insert(self.build(name)?);
        }
        Ok(path)
    }

    fn path(self, name: &str) -> PathBuf {
        self.target().join("release").join(name)
    }

    fn build(self, name: &str) -> Result<PathBuf> {
        cargo::run(
            cargo_in_bench("build")
                .args(["--release", "--bin", name])
                .args(self.arguments)
                .arg("--target-dir")
                .arg(self.target()),
        )?;
        Ok(self.path(name))
    }
}

pub fn measure() -> Result<String> {
    cargo::run(&mut cargo_in_bench("fetch"))?;
    let mut rows = vec![
        ["Release build", "Clean build (s)", "Size (MiB)", "Without symbols (MiB)"]
            .map(String::from)
            .to_vec(),
    ];
    for (label, build, name) in [
        ("`minimal`", SDK, "minimal"),
        ("`minimal`, `default-features = false`", BARE_SDK, "minimal"),
        ("The kube-rs peer", KUBE_RS, "bench-kube-rs"),
    ] {
        let _ = fs::remove_dir_all(build.target());
        let began = Instant::now();
        let executable = build.build(name)?;
        let (seconds, stripped) =
            (began.elapsed().as_secs_f64(), executable.with_extension("stripped"));
        ensure!(
            Command::new("strip").arg("-o").arg(&stripped).arg(&executable).status()?.success(),
            "strip failed"
        );
        let size = |file| {
            Ok::<_, anyhow::Error>(figure(fs::metadata(file)?.len() as f64 / f64::from(1 << 20)))
        };
        rows.push(vec![label.into(), figure(seconds), size(executable)?, size(stripped)?]);
    }
    Ok(table(&rows))
}
