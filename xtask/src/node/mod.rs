//! A real one-node Kubernetes for the tests that need pods: a kubelet, containerd, the scheduler,
//! the controllers, kube-proxy and DNS.
//!
//! The node runs for as long as one command does, in network, mount and PID namespaces of its own.
//! When the first process of a PID namespace ends, the kernel kills all the others, and the mounts
//! and network interfaces go with them. So there is nothing to clean up, even after kill -9.
//!
//! [`enter`] runs outside the namespaces, and [`serve`] inside them.

mod image;
mod isolation;
mod packages;
mod programs;
mod requirements;
mod shell;

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, ensure};

pub use self::{
    image::Image,
    packages::{build_tools, conda_prefix, debian_root, install_buildah},
    programs::kubeconfig,
    shell::output,
};

/// The task with which xtask calls itself inside the namespaces.
pub const INNER_TASK: &str = "serve-node";
/// The node's files. The folder is in memory, and only the node's processes see it.
pub const STATE: &str = "/run/node";

/// Checks what the node needs of this machine, and installs its programs. `kubernetes` finds the
/// folder that has kube-apiserver. Returns the PATH for the node.
pub fn prepare(kubernetes: impl FnOnce() -> Result<PathBuf>) -> Result<OsString> {
    requirements::check_machine()?;
    let kubernetes = kubernetes()?;
    requirements::check_kubernetes(&kubernetes)?;
    let own_programs = packages::install()?;

    let inherited = env::var_os("PATH").unwrap_or_default();
    let folders = [own_programs, kubernetes].into_iter().chain(env::split_paths(&inherited));
    let path = env::join_paths(folders).context("cannot put the node's programs on PATH")?;
    requirements::check_networking(&path)?;
    Ok(path)
}

/// Runs `command` beside a new node. `path` is the result of
/// [`prepare`].
pub fn enter(path: &OsString, command: &[OsString]) -> Result<()> {
    let mut unshare = isolation::unshare();
    // The shell is the namespace's first process, and so has to reap the processes that containerd
    // abandons. The `exit` keeps it from replacing itself with xtask.
    unshare.args(["sh", "-c", "\"$@\"; exit", "sh"]).arg(env::current_exe()?);
    unshare.arg(INNER_TASK).args(command).env("PATH", path);
    // No proxy can be reached from inside, and Kubernetes' programs would try it for each request.
    for variable in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        unshare.env_remove(variable);
    }
    let status = unshare.status().context("cannot run unshare")?;
    // What has failed has said why.
    ensure!(status.success(), "the node has ended with {status}");
    Ok(())
}

/// Starts the node, and runs `command` with its KUBECONFIG.
pub fn serve(command: &[OsString]) -> Result<()> {
    // Anywhere else, the next steps would cover the machine's /run and /var/lib.
    ensure!(
        isolation::is_in_new_namespaces()?,
        "{INNER_TASK} is internal; use `cargo xtask node COMMAND`"
    );
    let (program, arguments) = command.split_first().context("name the command to run")?;
    let logs = make_log_folder(program.as_ref())?;
    isolation::set_up()?;
    programs::start(&logs)?;

    let status = Command::new(program)
        .args(arguments)
        .env("KUBECONFIG", programs::kubeconfig())
        .env("KUBECACHEDIR", programs::kubectl_cache())
        .status()
        .with_context(|| format!("cannot run {}", program.display()))?;
    ensure!(
        status.success(),
        "{} failed with {status}; the node's logs are in {}",
        program.display(),
        logs.display()
    );
    Ok(())
}

/// Whether this process runs beside a node.
pub fn is_running() -> bool {
    programs::kubeconfig().exists()
}

/// The folder is named after the command, so a test that starts a node of its own leaves the logs
/// of the tests' node alone.
fn make_log_folder(program: &Path) -> Result<PathBuf> {
    let name = program.file_name().unwrap_or("command".as_ref());
    let folder = packages::home().join("logs").join(name);
    fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    Ok(folder)
}
