//! Keeps the node apart from the machine: its namespaces, its mounts and its network.

use std::{fs, os::unix::process::parent_id, path::Path, process::Command};

use anyhow::{Context, Result};

use super::{
    STATE,
    shell::{command, output, run},
};

/// The node's only address besides 127.0.0.1. The files in `config/` have it too.
pub(super) const NODE_ADDRESS: &str = "10.99.0.1";
pub(super) const SERVICE_RANGE: &str = "10.96.0.0/24";
pub(super) const POD_RANGE: &str = "10.88.0.0/24";

/// Folders that the kubelet and containerd write to, whatever their settings.
pub(super) const COVERED_FOLDERS: [&str; 3] = ["/run", "/var/lib", "/var/log"];
/// The kubelet sets these sysctls unless they have these values already.
const KUBELET_SYSCTLS: [(&str, &str); 3] =
    [("vm/overcommit_memory", "1"), ("kernel/panic", "10"), ("kernel/panic_on_oops", "1")];

/// A command that runs its arguments in new namespaces, and kills them when this process
/// ends. unshare ignores SIGTERM and SIGINT, so setpriv has the kernel send it SIGKILL.
pub(super) fn unshare() -> Command {
    command(
        "setpriv --pdeathsig KILL \
         unshare --net --mount --pid --ipc --uts --fork --kill-child --mount-proc",
    )
}

/// Whether this process is the child of a new PID namespace's first process, with a network that
/// nobody has set up.
pub(super) fn is_in_new_namespaces() -> Result<bool> {
    Ok(parent_id() == 1 && run("ip -oneline address")?.is_empty())
}

pub(super) fn set_up() -> Result<()> {
    // unshare has made the mounts private, so none of the following reaches the machine. The
    // kubelet needs them to be shared among the node's own processes.
    run("mount --make-rshared /")?;
    for folder in COVERED_FOLDERS {
        run(&format!("mount -t tmpfs -o mode=755 none {folder}"))?;
    }
    fs::create_dir(STATE)?;
    protect_sysctls()?;
    protect_cgroups()?;
    set_up_network()
}

/// Makes each sysctl read-only, other than those of the node's own network namespace.
fn protect_sysctls() -> Result<()> {
    for entry in fs::read_dir("/proc/sys")? {
        let folder = entry?.path();
        if !folder.ends_with("net") {
            output(command("mount --bind -o ro").arg(&folder).arg(&folder))?;
        }
    }
    // The kubelet is shown ordinary files with the values that it wants.
    for (name, value) in KUBELET_SYSCTLS {
        let file = Path::new(STATE).join(name.replace('/', "."));
        fs::write(&file, value)?;
        output(command("mount --bind").arg(file).arg(format!("/proc/sys/{name}")))?;
    }
    Ok(())
}

fn protect_cgroups() -> Result<()> {
    for mount in fs::read_to_string("/proc/self/mounts")?.lines() {
        let fields: Vec<_> = mount.split(' ').collect();
        if let [_, folder, "cgroup" | "cgroup2", ..] = fields[..] {
            run(&format!("mount -o remount,bind,ro {folder}"))?;
        }
    }
    Ok(())
}

/// The namespace has only its loopback interface, and later those of the pods. So it has no route
/// out.
fn set_up_network() -> Result<()> {
    run("ip link set lo up")?;
    run(&format!("ip address add {NODE_ADDRESS}/32 dev lo"))?;
    // A packet to a Service needs some route before kube-proxy's rules can redirect it.
    run(&format!("ip route add {SERVICE_RANGE} dev lo src {NODE_ADDRESS}"))?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn on forwarding for pods")
}
