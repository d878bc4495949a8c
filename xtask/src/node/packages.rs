//! Installs the node's programs into the target folder, from Debian and from conda-forge.
//!
//! Debian's packages are unpacked and not installed, since installing them would start services on
//! the machine.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use super::shell::{command, output};
use crate::{cargo, progress};

const DEBIAN_PACKAGES: &str =
    "containerd runc containernetworking-plugins nftables iproute2 busybox-static";
const BUILD_PACKAGES: &str = "gcc libc6-dev coreutils dash findutils sed";
const CONDA_PACKAGES: &str = "coredns postgresql=17 valkey-server openssl kubernetes-helm=4.2";

/// Each of Debian's programs that is put on the node's PATH, and the flags that it always gets.
const DEBIAN_PROGRAMS: [(&str, &str); 6] = [
    ("containerd", ""),
    ("containerd-shim-runc-v2", ""),
    ("ctr", "--namespace=k8s.io"),
    // The cgroups are read-only. With this flag runc goes without them, and enforces no limits.
    ("runc", "--rootless=true"),
    ("nft", ""),
    ("ip", ""),
];

/// The folder of everything that the node keeps between runs.
pub(super) fn home() -> PathBuf {
    cargo::target().join("node")
}

/// Where conda-forge's packages are installed.
pub fn conda_prefix() -> PathBuf {
    home().join("conda")
}

/// Where Debian's packages are unpacked.
pub fn debian_root() -> PathBuf {
    home().join("debian")
}

fn launchers() -> PathBuf {
    home().join("bin")
}

/// Returns the folder to put on PATH.
pub(super) fn install() -> Result<PathBuf> {
    install_once(&debian_root(), DEBIAN_PACKAGES, unpack_debian)?;
    install_once(&conda_prefix(), CONDA_PACKAGES, install_conda)?;
    for (program, flags) in DEBIAN_PROGRAMS {
        write_launcher(&debian_root(), program, flags)?;
    }
    Ok(launchers())
}

/// The /usr of an image in which the template's Dockerfile can run its commands and link a program.
pub fn build_tools() -> PathBuf {
    home().join("build-tools/usr")
}

/// Installs what only the test of the Dockerfile needs: buildah, and the [`build_tools`].
pub fn install_buildah() -> Result<()> {
    install_once(&home().join("build-tools"), BUILD_PACKAGES, unpack_whole_system)?;
    let root = home().join("buildah");
    install_once(&root, "buildah", unpack_debian)?;
    write_launcher(&root, "buildah", "")
}

/// Calls `install` with an empty `folder`, unless the folder has these packages already.
fn install_once(
    folder: &Path,
    packages: &str,
    install: fn(&Path, &str) -> Result<()>,
) -> Result<()> {
    // This file is written last, so an installation that was interrupted starts again.
    let marker = folder.join("installed");
    if fs::read_to_string(&marker).is_ok_and(|installed| installed == packages) {
        return Ok(());
    }
    eprintln!("installing {packages} into {}", folder.display());
    let _installing = progress::report("installing");
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot empty {}", folder.display()))?;
    }
    install(folder, packages).with_context(|| format!("cannot install {packages}"))?;
    Ok(fs::write(marker, packages)?)
}

/// Unpacks the packages, and those of their dependencies that the machine lacks.
fn unpack_debian(root: &Path, packages: &str) -> Result<()> {
    unpack(root, packages, &[])
}

/// Unpacks the packages and all that they depend on, with /bin and /lib inside /usr.
fn unpack_whole_system(root: &Path, packages: &str) -> Result<()> {
    // With an empty status file, apt takes nothing to be installed.
    unpack(root, packages, &["-oDir::State::status=/dev/null"])?;
    for folder in ["bin", "sbin", "lib", "lib64"].map(|name| root.join(name)) {
        if folder.is_dir() && !folder.is_symlink() {
            output(command("cp --archive --no-clobber").arg(&folder).arg(root.join("usr")))?;
        }
    }
    Ok(())
}

fn unpack(root: &Path, packages: &str, apt_options: &[&str]) -> Result<()> {
    let archives = root.join("archives");
    fs::create_dir_all(archives.join("partial"))?;
    // With lists of its own, apt leaves those of the machine as they are.
    let lists = format!("-oDir::State::lists={}", archives.join("lists").display());
    fs::create_dir_all(archives.join("lists/partial"))?;
    output(command("apt-get update -oDir::Cache::pkgcache=").arg(&lists))?;
    let mut download = command(&format!(
        "apt-get install --yes --download-only --reinstall --no-install-recommends {packages}"
    ));
    download.arg("-oDir::Cache::pkgcache=").arg(lists).args(apt_options);
    output(download.arg(format!("-oDir::Cache::archives={}", archives.display())))?;
    for entry in fs::read_dir(&archives)? {
        let archive = entry?.path();
        if archive.extension().is_some_and(|extension| extension == "deb") {
            output(Command::new("dpkg-deb").arg("--extract").arg(archive).arg(root))?;
        }
    }
    Ok(fs::remove_dir_all(archives)?)
}

fn install_conda(prefix: &Path, packages: &str) -> Result<()> {
    let mut create = command(&format!(
        "micromamba create --yes --override-channels --channel conda-forge {packages}"
    ));
    output(create.arg("--prefix").arg(prefix))?;
    Ok(())
}

/// The path of an unpacked program. Debian's releases differ on its folder.
pub(super) fn debian_program(root: &Path, program: &str) -> Result<PathBuf> {
    let candidates = ["usr/bin", "usr/sbin", "bin", "sbin"].map(|it| root.join(it).join(program));
    // A link may be absolute, and would then lead out of `root`.
    let found = candidates.into_iter().find(|path| path.is_file() && !path.is_symlink());
    found.with_context(|| format!("{program} is not in {0}; delete {0}", root.display()))
}

/// Writes a script that runs an unpacked program with the libraries that were unpacked beside it.
fn write_launcher(root: &Path, program: &str, flags: &str) -> Result<()> {
    let executable = debian_program(root, program)?;
    let platform = format!("{}-linux-gnu", std::env::consts::ARCH);
    let libraries = ["usr/lib", "lib"].map(|folder| quoted(&root.join(folder).join(&platform)));
    let script = format!(
        "#!/bin/sh\nLD_LIBRARY_PATH={} exec {} {flags} \"$@\"\n",
        libraries.join(":"),
        quoted(&executable)
    );
    // Another node may be running the script, so the file is replaced in one step.
    let draft = launchers().join(format!("{program}.new"));
    fs::create_dir_all(launchers())?;
    fs::write(&draft, script)?;
    fs::set_permissions(&draft, fs::Permissions::from_mode(0o755))?;
    Ok(fs::rename(draft, launchers().join(program))?)
}

/// The path as one word for a shell.
fn quoted(path: &Path) -> String {
    format!("'{}'", path.to_string_lossy().replace('\'', r"'\''"))
}
