//! Starts an operator outside this workspace, from xtask/template.

use std::{
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use toml_writer::{ToTomlValue, TomlStringBuilder};

use crate::cargo;

macro_rules! template {
    ($($name:literal),* $(,)?) => { [$(($name, include_str!(concat!("../template/", $name, ".in")))),*] };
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
const TAKEN: &str = "abstract alloc anyhow as async await become box break build const continue \
                     core crate deps do dyn else enum examples extern false final fn for gen if \
                     impl in incremental k8s-openapi kube let loop macro match mod move mut on \
                     operator-core operator-macros operator-runtime operator-testkit override \
                     priv proc-macro pub rbac ref return schemars self serde serde-json static \
                     std struct super test tokio tracing trait true try type typeof unsafe \
                     unsized use virtual where while xtask yield";
const LONGEST_NAME: usize = 50;

const SDK_COPY: &str = r##"# The SDK's clone is outside this folder, so it comes as the build context `sdk`. With a git dependency, drop these two lines.
COPY --from=sdk . /sdk
RUN sed -i -E 's#path = ".*/(operator-(runtime|testkit))"#path = "/sdk/\1"#' Cargo.toml
"##;

pub struct Options {
    pub name: String,
    pub path: PathBuf,
    /// The SDK's URL, to depend on instead of this clone.
    pub git: Option<String>,
}

pub fn run(Options { name, path, git }: Options) -> Result<()> {
    let is_plain = name
        .bytes()
        .all(|byte| byte.is_ascii_lowercase() || byte.is_ascii_digit() || b"-_".contains(&byte));
    ensure!(
        is_plain
            && name.starts_with(|c: char| c.is_ascii_lowercase())
            && !name.ends_with(['-', '_'])
            && name.len() <= LONGEST_NAME,
        "{name:?} cannot name a crate and an operator; use up to {LONGEST_NAME} lower-case \
         letters, digits and dashes, with a letter first and no dash last, like my-operator"
    );
    let dashed = name.replace('_', "-");
    ensure!(
        TAKEN.split_whitespace().all(|taken| taken != dashed),
        "{name:?} is taken by Rust or by a dependency; try {dashed}-operator"
    );
    let (sdk, folder) = (cargo::root().canonicalize()?, resolved(&path)?);
    ensure!(
        !folder.starts_with(&sdk),
        "{} is inside the SDK's workspace; give a folder outside it, like ../{name}",
        path.display()
    );
    if let Some(file) = folder.ancestors().find(|above| above.is_file()) {
        bail!("{} is a file; give a new or empty folder", file.display());
    }
    let suggestion = match folder.join("Cargo.toml").exists() {
        true => path.with_file_name(format!("{name}-2")),
        false => path.join(&name),
    };
    let is_free = !folder.exists()
        || fs::read_dir(&folder)
            .is_ok_and(|entries| entries.flatten().all(|entry| entry.file_name() == ".git"));
    ensure!(
        is_free,
        "{} is not an empty folder, so nothing was written; give another, like {}",
        path.display(),
        suggestion.display()
    );

    let quoted = |text: &str| TomlStringBuilder::new(text).as_basic().to_toml_value();
    let source = |package: &str| match &git {
        Some(url) => format!("git = {}", quoted(url)),
        None => format!("path = {}", quoted(&sdk.join(package).to_string_lossy())),
    };
    // A path dependency lies outside the build's context.
    let (sdk_copy, sdk_context) = match &git {
        Some(_) => Default::default(),
        None => (SDK_COPY, format!("--build-context sdk='{}' ", sdk.display())),
    };
    let values = [
        ("{{name}}", name.clone()),
        ("{{crate}}", name.replace('-', "_")),
        ("{{dashed}}", dashed),
        ("{{runtime}}", source("operator-runtime")),
        ("{{testkit}}", source("operator-testkit")),
        ("{{sdk_copy}}", sdk_copy.into()),
        ("{{sdk_context}}", sdk_context),
    ];
    // The versions that the SDK is tested with. Cargo drops the rest at the first build.
    let lock = ("Cargo.lock", include_str!("../../Cargo.lock"));
    for (file, text) in FILES.into_iter().chain([lock]) {
        let (file, text) = (
            folder.join(file),
            values.iter().fold(text.to_owned(), |text, (key, value)| text.replace(key, value)),
        );
        let written = fs::create_dir_all(file.parent().unwrap_or(&folder))
            .and_then(|()| fs::write(&file, text));
        written.with_context(|| format!("cannot write {}", file.display()))?;
    }
    println!(
        "Made {name}. Next:\n\n    cd {}\n    cargo test         # on a real control plane\n    \
         cargo xtask dev    # to try it with kubectl",
        path.display()
    );
    Ok(())
}

/// Without links and `..`, as far as it exists.
fn resolved(path: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(path).context("--path is empty")?;
    let known = path
        .ancestors()
        .find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
    let resolved = known.unwrap_or(path);
    ensure!(
        resolved.iter().all(|part| part != ".."),
        "--path has `..` after a folder that does not exist; write it without"
    );
    Ok(resolved)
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
