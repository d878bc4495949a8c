//! `cargo xtask crds`: keeps examples/crds in step with the examples' types.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

use crate::cargo;

/// The content of each file, by the file's name.
type Files = BTreeMap<OsString, Vec<u8>>;

/// Writes the files that have changed, and removes those that no example generates any more. With
/// `check`, such a stale file is an error and is left as it is.
pub fn run(check: bool, allow_breaking: bool) -> Result<()> {
    let folder = cargo::root().join("examples/crds");
    fs::create_dir_all(&folder)?;
    let examples = cargo::build_examples()?;
    let present = yaml_files(&folder)?;
    if !allow_breaking {
        generate(&examples, &present)?;
    }
    // Only an empty folder shows which files the examples still generate.
    let wanted = generate(&examples, &Files::new())?;

    let changed = wanted.keys().filter(|name| wanted.get(*name) != present.get(*name));
    let left_over = present.keys().filter(|name| !wanted.contains_key(*name));
    let stale: Vec<_> = changed.chain(left_over).collect();
    if check {
        ensure!(stale.is_empty(), "stale in examples/crds: {stale:?}; run `cargo xtask crds`");
    }
    for name in stale {
        let file = folder.join(name);
        let updated = match wanted.get(name) {
            Some(yaml) => fs::write(&file, yaml),
            None => fs::remove_file(&file),
        };
        updated.with_context(|| format!("cannot update {}", file.display()))?;
    }
    for name in wanted.keys() {
        println!("examples/crds/{} is up to date", name.display());
    }
    Ok(())
}

/// Has each example write its CRDs to a scratch folder, and returns those files. The folder begins
/// with the files in `committed`, so that an example refuses a breaking change of those.
fn generate(examples: &BTreeMap<String, PathBuf>, committed: &Files) -> Result<Files> {
    let scratch = cargo::target().join("crds");
    // The folder does not exist on the first run.
    let _ = fs::remove_dir_all(&scratch);
    fs::create_dir_all(&scratch)?;
    for (name, yaml) in committed {
        fs::write(scratch.join(name), yaml)?;
    }
    for (name, executable) in examples {
        let output = Command::new(executable).args(["crds", "--dir"]).arg(&scratch).output();
        let output = output.with_context(|| format!("cannot run the example {name}"))?;
        let stderr = String::from_utf8_lossy(&output.stderr);
        // An example that defines no resource of its own refuses the command.
        let has_no_crd = stderr.contains("has no CRD;");
        ensure!(output.status.success() || has_no_crd, "{name}: {stderr}");
    }
    yaml_files(&scratch)
}

fn yaml_files(folder: &Path) -> Result<Files> {
    let mut files = Files::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        if entry.path().extension().is_some_and(|extension| extension == "yaml") {
            files.insert(entry.file_name(), fs::read(entry.path())?);
        }
    }
    Ok(files)
}
