//! Keeps examples/crds in step with the examples' types.

use std::{collections::BTreeMap, ffi::OsString, fs, path::Path, process::Command};

use anyhow::{Context, Result, ensure};

use crate::cargo;

pub fn run(check: bool) -> Result<()> {
    let generated = cargo::target().join("crds");
    let _ = fs::remove_dir_all(&generated);
    for (name, executable) in cargo::build_examples()? {
        let output = Command::new(executable).args(["crds", "--dir"]).arg(&generated).output();
        let output = output.with_context(|| format!("cannot run the example {name}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.success() || complaint.contains("has no CRD;"),
            "{name}: {complaint}"
        );
    }
    let folder = cargo::root().join("examples/crds");
    let (wanted, present) = (yaml_files(&generated)?, yaml_files(&folder).unwrap_or_default());
    let leftover = present.keys().filter(|name| !wanted.contains_key(*name));
    let stale: Vec<_> = wanted
        .keys()
        .filter(|name| wanted.get(*name) != present.get(*name))
        .chain(leftover)
        .collect();
    ensure!(
        !check || stale.is_empty(),
        "stale in examples/crds: {stale:?}; run `cargo xtask crds`"
    );
    fs::create_dir_all(&folder)?;
    for name in stale {
        let file = folder.join(name);
        wanted
            .get(name)
            .map_or_else(|| fs::remove_file(&file), |yaml| fs::write(&file, yaml))
            .with_context(|| file.display().to_string())?;
    }
    for name in wanted.keys() {
        println!("examples/crds/{} is up to date", name.display());
    }
    Ok(())
}

fn yaml_files(folder: &Path) -> Result<BTreeMap<OsString, Vec<u8>>> {
    let entries = fs::read_dir(folder)?
        .flatten()
        .filter(|entry| entry.path().extension().is_some_and(|extension| extension == "yaml"));
    entries.map(|entry| Ok((entry.file_name(), fs::read(entry.path())?))).collect()
}
