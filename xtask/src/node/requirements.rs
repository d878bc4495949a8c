//! What the node needs of the machine. Each check is quick, and its error names what is missing.

use std::{env, ffi::OsStr, fs, os::unix::fs::MetadataExt, path::Path};

use anyhow::{Context, Result, ensure};

use super::{isolation, shell::output};
use crate::cargo;

/// Each program that must be on PATH, and where to get it.
const PROGRAMS: [(&str, &str); 9] = [
    ("unshare", "Debian's util-linux"),
    ("setpriv", "Debian's util-linux"),
    ("mount", "Debian's mount"),
    ("tar", "Debian's tar"),
    ("sha256sum", "Debian's coreutils"),
    ("ldd", "Debian's libc-bin"),
    ("apt-get", "Debian or Ubuntu, whose packages the node is made of"),
    ("dpkg-deb", "Debian's dpkg"),
    ("micromamba", "conda-forge"),
];
const KUBERNETES_PROGRAMS: [&str; 5] =
    ["kube-controller-manager", "kube-scheduler", "kubelet", "kube-proxy", "kubectl"];

const OVERLAY_TRIAL: &str = "mount -t tmpfs none /run && cd /run && mkdir lower upper work merged \
    && mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work none merged";
const VETH_TRIAL: &str = "ip link add name one type veth peer name two";
const NAT_TRIAL: &str = "nft 'add table ip t; \
    add chain ip t c { type nat hook output priority 0; }; \
    add rule ip t c ct state new dnat to numgen random mod 1 map { 0 : 10.0.0.1 }'";

/// The checks that need nothing installed.
pub(super) fn check_machine() -> Result<()> {
    ensure!(cfg!(target_os = "linux"), "the node needs Linux");
    // This folder belongs to the process's effective user.
    let user = fs::metadata("/proc/self").context("the node needs /proc")?.uid();
    ensure!(
        user == 0,
        "the node needs root, for its namespaces and for containerd; run this command as root. \
         `cargo xtask test` needs no root"
    );
    let path = env::var_os("PATH").unwrap_or_default();
    for (program, source) in PROGRAMS {
        ensure!(
            env::split_paths(&path).any(|folder| folder.join(program).is_file()),
            "the node needs {program}, which is not on PATH; it comes with {source}"
        );
    }
    let home = env::home_dir().unwrap_or_default();
    for folder in [cargo::root(), &cargo::target(), &home] {
        check_stays_visible(folder)?;
    }
    try_feature("new network, mount and PID namespaces (CAP_SYS_ADMIN)", "true", &path)?;
    try_feature("overlayfs (CONFIG_OVERLAY_FS)", OVERLAY_TRIAL, &path)
}

/// The checks that need `ip` and `nft` on `path`.
pub(super) fn check_networking(path: &OsStr) -> Result<()> {
    try_feature("veth interfaces (CONFIG_VETH)", VETH_TRIAL, path)?;
    try_feature("nftables with NAT (CONFIG_NF_TABLES, NFT_NAT and NFT_NUMGEN)", NAT_TRIAL, path)
}

pub(super) fn check_kubernetes(folder: &Path) -> Result<()> {
    check_stays_visible(folder)?;
    for program in KUBERNETES_PROGRAMS {
        ensure!(
            folder.join(program).is_file(),
            "the node needs {program}, which is not in {}; unset KUBEBUILDER_ASSETS and set \
             OPERATOR_TESTKIT_VERSION, and micromamba installs all of Kubernetes",
            folder.display()
        );
    }
    Ok(())
}

fn check_stays_visible(folder: &Path) -> Result<()> {
    for covered in isolation::COVERED_FOLDERS {
        ensure!(
            !folder.starts_with(covered),
            "the node has a {covered} of its own, and so would not find {}; move that folder",
            folder.display()
        );
    }
    Ok(())
}

/// Runs `script` in namespaces that end with it.
fn try_feature(feature: &str, script: &str, path: &OsStr) -> Result<()> {
    output(isolation::unshare().args(["sh", "-c", script]).env("PATH", path))
        .with_context(|| format!("the node needs {feature}, which this machine does not give"))?;
    Ok(())
}
