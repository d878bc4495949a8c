//! `cargo xtask new`: makes an operator's crate outside this workspace, from xtask/template.
//!
//! It checks the name and the folder before it writes anything, and never overwrites a file.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use toml_writer::{ToTomlValue, TomlStringBuilder};

use crate::cargo;

/// Pairs each file's name with the text of `template/NAME.in`.
macro_rules! template {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../template/", $name, ".in")))),*]
    };
}

const FILES: [(&str, &str); 11] = template![
    ".cargo/config.toml",
    ".dockerignore",
    ".gitignore",
    "Cargo.toml",
    "Dockerfile",
    "README.md",
    "example.yaml",
    "src/lib.rs",
    "src/main.rs",
    "tests/operator.rs",
    "xtask/main.rs",
];

/// Names that Rust, cargo or the new crate's own dependencies have taken.
const TAKEN_NAMES: &str = "\
    abstract alloc anyhow as async await become box break build const continue core crate deps do \
    dyn else enum examples extern false final fn for gen if impl in incremental k8s-openapi kube \
    let loop macro match mod move mut on operator-core operator-macros operator-runtime \
    operator-testkit override priv proc-macro pub rbac ref return schemars self serde serde-json \
    static std struct super test tokio tracing trait true try type typeof unsafe unsized use \
    virtual where while xtask yield";
/// Kubernetes objects are named after the operator, and many of their names are limited to 63
/// characters. This limit leaves room for a suffix.
const LONGEST_NAME: usize = 50;

/// The lines that the Dockerfile needs when the crate depends on this clone by its path.
const SDK_COPY: &str = r##"# The SDK's clone is outside this folder, so it comes as the
# build context `sdk`. With a git dependency, drop these two lines.
COPY --from=sdk . /sdk
RUN sed -i -E 's#path = ".*/(operator-(runtime|testkit))"#path = "/sdk/\1"#' Cargo.toml
"##;

pub struct Options {
    /// The name of the crate and of the operator.
    pub name: String,
    /// The folder to write the crate to.
    pub path: PathBuf,
    /// The SDK's URL, to depend on instead of this clone.
    pub git: Option<String>,
}

pub fn run(options: Options) -> Result<()> {
    check_name(&options.name)?;
    let sdk = cargo::root().canonicalize()?;
    let folder = resolve(&options.path)?;
    check_folder(&folder, &sdk, &options)?;

    let placeholders = placeholders(&options, &sdk);
    for (file, template) in FILES {
        let mut text = template.to_owned();
        for (placeholder, value) in &placeholders {
            text = text.replace(placeholder, value);
        }
        write(&folder.join(file), &text)?;
    }
    // The new crate starts with the versions that the SDK is tested with. Its first build drops the
    // entries that it does not need.
    write(&folder.join("Cargo.lock"), include_str!("../../Cargo.lock"))?;

    println!("Made {}. Next:\n", options.name);
    println!("    cd {}", options.path.display());
    println!("    cargo test         # on a real control plane");
    println!("    cargo xtask dev    # to try it with kubectl");
    Ok(())
}

fn check_name(name: &str) -> Result<()> {
    let is_valid = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '_'))
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with(['-', '_'])
        && name.len() <= LONGEST_NAME;
    ensure!(
        is_valid,
        "{name:?} cannot name a crate and an operator; use up to {LONGEST_NAME} lower-case \
         letters, digits and dashes, with a letter first and no dash last, like my-operator"
    );
    let dashed = name.replace('_', "-");
    let is_taken = TAKEN_NAMES.split_whitespace().any(|taken| taken == dashed);
    ensure!(!is_taken, "{name:?} is taken by Rust or by a dependency; try {dashed}-operator");
    Ok(())
}

/// `folder` is the resolved form of `options.path`. The errors show the path as the user gave it.
fn check_folder(folder: &Path, sdk: &Path, options: &Options) -> Result<()> {
    let Options { name, path, .. } = options;
    ensure!(
        !folder.starts_with(sdk),
        "{} is inside the SDK's workspace; give a folder outside it, like ../{name}",
        path.display()
    );
    if let Some(file) = folder.ancestors().find(|ancestor| ancestor.is_file()) {
        bail!("{} is a file; give a new or empty folder", file.display());
    }
    if folder.exists() && !is_empty_but_for_git(folder) {
        // If the folder is another crate, suggest a folder beside it. Otherwise the user probably
        // meant it as the parent, so suggest a folder inside it.
        let suggestion = if folder.join("Cargo.toml").exists() {
            path.with_file_name(format!("{name}-2"))
        } else {
            path.join(name)
        };
        bail!(
            "{} is not an empty folder, so nothing was written; give another, like {}",
            path.display(),
            suggestion.display()
        );
    }
    Ok(())
}

/// A fresh clone of an empty repository counts as empty. A folder that cannot be read does not.
fn is_empty_but_for_git(folder: &Path) -> bool {
    match fs::read_dir(folder) {
        Ok(entries) => entries.flatten().all(|entry| entry.file_name() == ".git"),
        Err(_) => false,
    }
}

/// Each placeholder of the template, with its value.
fn placeholders(options: &Options, sdk: &Path) -> [(&'static str, String); 7] {
    let Options { name, git, .. } = options;
    // Docker cannot see a path dependency outside the crate, so the SDK's clone must come as a
    // second build context. Cargo fetches a git dependency by itself.
    let mut sdk_copy = String::new();
    let mut sdk_context = String::new();
    if git.is_none() {
        sdk_copy = SDK_COPY.to_owned();
        sdk_context = format!("--build-context sdk='{}' ", sdk.display());
    }
    [
        ("{{name}}", name.clone()),
        ("{{crate}}", name.replace('-', "_")),
        ("{{dashed}}", name.replace('_', "-")),
        ("{{runtime}}", dependency_source(git.as_deref(), &sdk.join("operator-runtime"))),
        ("{{testkit}}", dependency_source(git.as_deref(), &sdk.join("operator-testkit"))),
        ("{{sdk_copy}}", sdk_copy),
        ("{{sdk_context}}", sdk_context),
    ]
}

/// Where Cargo.toml says that a crate of the SDK comes from: the git URL, or else its folder.
fn dependency_source(git: Option<&str>, folder: &Path) -> String {
    match git {
        Some(url) => format!("git = {}", toml_string(url)),
        None => format!("path = {}", toml_string(&folder.to_string_lossy())),
    }
}

fn toml_string(text: &str) -> String {
    TomlStringBuilder::new(text).as_basic().to_toml_value()
}

fn write(file: &Path, text: &str) -> Result<()> {
    if let Some(folder) = file.parent() {
        fs::create_dir_all(folder).with_context(|| format!("cannot write {}", file.display()))?;
    }
    fs::write(file, text).with_context(|| format!("cannot write {}", file.display()))
}

/// Makes `path` absolute, with no symbolic link and no `..`. The end of `path` need not exist.
fn resolve(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context("--path is empty")?;
    // Only a path that exists can be canonicalized. So take the longest part that exists, and
    // append the rest.
    for ancestor in path.ancestors() {
        let Ok(existing) = ancestor.canonicalize() else { continue };
        let missing = path.strip_prefix(ancestor)?;
        ensure!(
            missing.iter().all(|part| part != ".."),
            "--path has `..` after a folder that does not exist; write it without"
        );
        return Ok(existing.join(missing));
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Users add their calls to a cloud to these handlers, and `plan` would make those calls.
    #[test]
    fn no_handler_of_the_template_is_plannable() {
        for (file, text) in FILES.iter().filter(|(file, _)| file.ends_with(".rs")) {
            let code = text.lines().filter(|line| !line.trim_start().starts_with("//"));
            let plannable: Vec<_> = code.filter(|line| line.contains("plannable")).collect();
            assert!(plannable.is_empty(), "{file} has {plannable:?}");
        }
    }
}
