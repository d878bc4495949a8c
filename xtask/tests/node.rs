//! `cargo xtask node`: what it says when it cannot run, and that it leaves the machine as it was.

use std::{
    fs,
    io::{BufRead, BufReader},
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

const XTASK: &str = env!("CARGO_BIN_EXE_xtask");
const NOBODY: u32 = 65534;

/// The error of a command that must fail within seconds.
fn refusal(command: &mut Command) -> String {
    let began = Instant::now();
    let output = command.output().unwrap();
    assert!(!output.status.success() && began.elapsed() < Duration::from_secs(20));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn without_root_it_says_so() {
    // Another user may not be able to enter the target folder.
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
    let copy = folder.path().join("xtask");
    assert!(Command::new("cp").arg(XTASK).arg(&copy).status().unwrap().success());
    let said = refusal(Command::new(copy).args(["node", "true"]).uid(NOBODY).current_dir("/"));
    assert!(said.contains("the node needs root"), "{said}");
}

#[test]
fn a_missing_program_is_named_with_its_package() {
    let said = refusal(Command::new(XTASK).args(["node", "true"]).env("PATH", "/nonexistent"));
    assert!(said.contains("needs unshare") && said.contains("util-linux"), "{said}");
}

#[test]
fn a_folder_that_the_node_would_cover_is_named() {
    let said = refusal(Command::new(XTASK).args(["node", "true"]).env("HOME", "/var/lib/builder"));
    assert!(said.contains("would not find /var/lib/builder"), "{said}");
}

#[test]
fn a_missing_kernel_feature_is_named() {
    // As in a container that is not privileged.
    let mut unprivileged = Command::new("setpriv");
    let said = refusal(unprivileged.args(["--bounding-set=-sys_admin", XTASK, "node", "true"]));
    assert!(said.contains("PID namespaces (CAP_SYS_ADMIN)"), "{said}");
}

#[test]
fn the_inner_task_does_not_run_outside_new_namespaces() {
    let said = refusal(Command::new(XTASK).args([xtask::node::INNER_TASK, "true"]));
    assert!(said.contains("is internal"), "{said}");
}

/// Runs a pod, prints what the node could reach or change, and stays.
const SCRIPT: &str = r#"
set -e
kubectl run stays --image=local.test/pause:1 >&2
kubectl wait pod/stays --for=condition=Ready --timeout=3m >&2
echo "default routes: $(ip route show default | wc -l)"
echo "other links: $(ip -oneline link | grep -c -v -E ': (lo:|veth)')"
for path in /proc/sys/vm/swappiness /proc/sys/kernel/pid_max /proc/sys/fs/file-max \
    $(find /sys/fs/cgroup -maxdepth 2 -name cgroup.procs); do
    if [ -w "$path" ]; then echo "writable: $path"; fi
done
echo up
sleep 1000
"#;

/// The process and all below it, as folders in /proc.
fn process_tree(id: &str) -> Vec<PathBuf> {
    let folder = Path::new("/proc").join(id);
    let mut tree = vec![folder.clone()];
    for task in fs::read_dir(folder.join("task")).into_iter().flatten().flatten() {
        let children = fs::read_to_string(task.path().join("children")).unwrap_or_default();
        tree.extend(children.split_whitespace().flat_map(process_tree));
    }
    tree
}

#[test]
fn it_is_cut_off_from_the_machine_and_a_signal_leaves_nothing() {
    for signal in ["KILL", "TERM"] {
        run_a_pod_and_send(signal);
    }
}

fn run_a_pod_and_send(signal: &str) {
    let mounts_before = mounts();
    let mut node = Command::new(XTASK);
    let mut node = node.args(["node", "sh", "-c", SCRIPT]).stdout(Stdio::piped()).spawn().unwrap();
    let lines = BufReader::new(node.stdout.take().unwrap()).lines().map(Result::unwrap);
    let report: Vec<_> = lines.take_while(|line| line != "up").collect();
    let processes = process_tree(&node.id().to_string());
    let names: Vec<_> =
        processes.iter().flat_map(|it| fs::read_to_string(it.join("comm"))).collect();
    let kill = ["-c", "kill -s $0 $1", signal, &node.id().to_string()];
    assert!(Command::new("sh").args(kill).status().unwrap().success());
    node.wait().unwrap();

    assert_eq!(report, ["default routes: 0", "other links: 0"]);
    for program in ["kubelet\n", "containerd-shim\n", "sleep\n"] {
        assert!(names.iter().any(|name| name == program), "{names:?}");
    }
    let killed = Instant::now();
    while let Some(left) = processes.iter().find(|process| process.exists()) {
        assert!(killed.elapsed() < Duration::from_secs(60), "{} is left", left.display());
        thread::sleep(Duration::from_millis(50));
    }
    assert_eq!(mounts(), mounts_before);
}

/// The mounts of the machine, which here is the tests' own node. Those of its pods come and go.
fn mounts() -> Vec<String> {
    let all = fs::read_to_string("/proc/self/mounts").unwrap();
    let is_of_a_pod = |line: &str| {
        [" /var/lib/kubelet/pods/", " /run/containerd/", " /run/netns/"]
            .iter()
            .any(|it| line.contains(it))
    };
    all.lines().filter(|line| !is_of_a_pod(line)).map(str::to_owned).collect()
}
