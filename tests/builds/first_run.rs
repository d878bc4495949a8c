//! `cargo xtask` on a machine that lacks something.

use std::{fs, path::Path, process::Command};

use operator_tests::assert_says;

use super::{ALONE, root, run, target};

/// What xtask says when it fails, with nothing on PATH and nothing in its caches.
fn failure(home: &Path, arguments: &[&str]) -> String {
    let mut xtask = Command::new(home.join("quick/xtask"));
    xtask.env_clear().env("PATH", home).env("HOME", home);
    let output = xtask.args(arguments).output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn what_is_missing_is_named_before_any_build() {
    let (_alone, home) = (ALONE.blocking_lock(), tempfile::tempdir().unwrap());
    run(root(), env!("CARGO"), &["xtask", "help"]);
    // A copy takes its own folder for the target folder, which has no kopf yet.
    fs::create_dir(home.path().join("quick")).unwrap();
    run(
        root(),
        "cp",
        &[
            target().join("quick/xtask").to_str().unwrap(),
            home.path().join("quick").to_str().unwrap(),
        ],
    );

    // cargo is not on PATH either, so a task that began to build would complain of that.
    for task in ["demo", "soak"] {
        assert_says!(
            failure(home.path(), &[task]),
            "cannot install etcd",
            "KUBEBUILDER_ASSETS",
            "micromamba"
        );
    }
    for task in ["test", "lint-python"] {
        assert_says!(
            failure(home.path(), &[task]),
            "cannot run python3",
            "apt install python3-venv"
        );
    }
    fs::create_dir(home.path().join("python")).unwrap();
    fs::copy(root().join("requirements.txt"), home.path().join("python/requirements.txt")).unwrap();
    for program in ["etcd", "kube-apiserver"] {
        fs::write(home.path().join(program), "").unwrap();
    }
    assert_says!(failure(home.path(), &["test"]), "micromamba, which is not on PATH");
    fs::write(home.path().join("micromamba"), "").unwrap();
    assert_says!(failure(home.path(), &["test"]), "need kube-controller-manager");

    assert_says!(failure(home.path(), &["demo", "--kep"]), "--kep", "Usage");
    assert_says!(failure(home.path(), &["new", "mine"]), "--path ../mine");
}

#[test]
fn new_and_crds_wait_for_neither_the_soak_nor_the_benchmark() {
    let _alone = ALONE.blocking_lock();
    let tree = |package| {
        run(
            root(),
            env!("CARGO"),
            &["tree", "--edges=no-dev", "--prefix=none", "--package", package],
        )
    };
    assert!(tree("xtask").lines().count() <= 8, "{}", tree("xtask"));
    assert!(!tree("operator-examples").contains("operator-testkit"));
}
