//! What users' builds see: compile errors, and the crates from outside this workspace.

#[path = "builds/first_run.rs"]
mod first_run;
#[path = "builds/mistakes.rs"]
mod mistakes;
#[path = "builds/rolling_update.rs"]
mod rolling_update;

use std::{fs, path::Path};

use operator_tests::{
    crates::{command, new_operator, profiles, run, target},
    *,
};

static ALONE: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

/// Builds the `minimal` example as a crate of its own, and has it handle an object.
async fn an_outside_crate_works(folder: &Path, dependency: &str) {
    let harness = harness!();
    let manifest = format!(
        "[package]\nname = \"outsider\"\nedition = \"2024\"\n\n{}\n[dependencies]\nk8s-openapi = \
         {{ version = \"0.29\", features = [\"earliest\", \"schemars\"] }}\ntokio = {{ version = \
         \"1\", features = [\"macros\", \"rt-multi-thread\"] }}\n{dependency}\n",
        profiles(),
    );
    let outsider = folder.join("outsider");
    fs::create_dir_all(outsider.join("src")).unwrap();
    fs::write(outsider.join("Cargo.toml"), manifest).unwrap();
    // The same versions, so that compiled dependencies are shared.
    fs::copy(root().join("Cargo.lock"), outsider.join("Cargo.lock")).unwrap();
    fs::copy(root().join("examples/minimal.rs"), outsider.join("src/main.rs")).unwrap();
    run(&outsider, env!("CARGO"), &["build"]);

    let _program = Program::start(
        Program::command(target().join("debug/outsider"))
            .env("KUBECONFIG", harness.user().kubeconfig()),
    )
    .await;
    let maps = harness.at("/api/v1/namespaces/NS/configmaps");
    maps.create(json!({"metadata": {"name": "world", "labels": {"greet": ""}}})).await.unwrap();
    maps.until("world", |map| map["metadata"]["annotations"]["greeting"] == "Hello, world")
        .await
        .unwrap();
}

fn passed_tests(made: &Path) -> usize {
    run(made, env!("CARGO"), &["test"]).lines().filter(|line| line.ends_with("... ok")).count()
}

#[test]
fn a_crate_can_depend_on_it_by_git_url() {
    let (_alone, folder) = (ALONE.blocking_lock(), tempfile::tempdir().unwrap());
    let (repository, tree) =
        (folder.path().join("sdk.git"), format!("--work-tree={}", root().display()));
    // The working tree as it is, committed or not.
    let git = |arguments: &[&str]| {
        run(root(), "git", &[&["--git-dir", repository.to_str().unwrap()], arguments].concat())
    };
    git(&["init", "--bare"]);
    git(&[&tree, "add", "--all"]);
    git(&[
        &tree,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.com",
        "-c",
        "commit.gpgsign=false",
        "commit",
        "--message",
        "test",
    ]);
    let made = new_operator(folder.path(), &["--git", &format!("file://{}", repository.display())]);
    assert_eq!(passed_tests(&made), 4);
    assert_says!(fs::read_to_string(made.join("Cargo.lock")).unwrap(), "source = \"git+file://");
    run(&made, env!("CARGO"), &["xtask", "crds"]);
}

#[tokio::test]
async fn a_crate_can_depend_on_the_packaged_crates() {
    let (_alone, folder) = (ALONE.lock().await, tempfile::tempdir().unwrap());
    let crates = ["operator-core", "operator-macros", "operator-runtime", "operator-testkit"];
    run(
        root(),
        env!("CARGO"),
        &[
            &["package", "--no-verify", "--allow-dirty"][..],
            &crates.map(|name| ["--package", name]).concat(),
        ]
        .concat(),
    );
    let mut patches = "\n[patch.crates-io]\n".to_owned();
    for name in crates {
        let archives = fs::read_dir(target().join("package"))
            .unwrap()
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(name));
        let newest = archives
            .max_by_key(|entry| entry.metadata().unwrap().modified().unwrap())
            .unwrap()
            .path();
        run(folder.path(), "tar", &["-xzf", newest.to_str().unwrap()]);
        let unpacked = folder.path().join(newest.file_stem().unwrap());
        assert!(unpacked.join("LICENSE-MIT").is_file() && unpacked.join("README.md").is_file());
        patches += &format!("{name} = {{ path = {unpacked:?} }}\n");
    }
    an_outside_crate_works(folder.path(), &format!("operator-runtime = \"0\"\n{patches}")).await;

    let made = new_operator(folder.path(), &["--git", "none"]);
    let manifest = fs::read_to_string(made.join("Cargo.toml")).unwrap();
    fs::write(
        made.join("Cargo.toml"),
        manifest.replace("git = \"none\"", "version = \"0\"") + &patches,
    )
    .unwrap();
    assert_eq!(passed_tests(&made), 4);
}

/// The tutorial's code blocks that begin with a comment naming a file, and that file.
fn additions() -> Vec<(&'static str, &'static str)> {
    let blocks = include_str!("../docs/tutorial.md")
        .split("\n```rust")
        .skip(1)
        .map(|block| block.split("\n```").next().unwrap());
    blocks
        .map(|block| block.split_once("// Add to the end of ").unwrap().1.split_once('\n').unwrap())
        .collect()
}

/// Only `cargo xtask test --suite image` builds the image. This runs the Dockerfile's `sed` on a copy,
/// with a link for the SDK's build context.
fn the_dockerfile_finds_the_locked_dependencies(made: &Path) {
    let (dockerfile, stage) =
        (fs::read_to_string(made.join("Dockerfile")).unwrap(), tempfile::tempdir().unwrap());
    assert!(!dockerfile.contains(root().to_str().unwrap()));
    let (source, sdk) = (stage.path().join("src"), stage.path().join("sdk"));
    std::os::unix::fs::symlink(root(), &sdk).unwrap();
    run(made, "cp", &["-r", ".", source.to_str().unwrap()]);
    let sed = dockerfile.lines().find_map(|line| line.strip_prefix("RUN sed")).unwrap();
    run(&source, "sh", &["-c", &format!("sed{}", sed.replace("/sdk", sdk.to_str().unwrap()))]);
    let tree = run(&source, env!("CARGO"), &["tree", "--locked", "--workspace", "--depth=1"]);
    assert!(
        tree.contains(sdk.to_str().unwrap()) && !tree.contains(root().to_str().unwrap()),
        "{tree}"
    );
}

fn dev_compiles_nothing_and_runs_the_operator(made: &Path) {
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap();
    for (flag, says) in [
        (format!("--health-addr={address}"), ["in use", "--health-addr"]),
        ("--concurrency=many".into(), ["wrong flags", "many"]),
        // This gets as far as the operator, which then ends by itself.
        ("--kubeconfig=absent".into(), ["absent", "the operator ended"]),
    ] {
        let output = command(made, env!("CARGO"))
            .args(["xtask", "dev", "--workloads", &flag])
            .output()
            .unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && !said.contains("Compiling"), "{said}");
        assert_says!(said, "Finished", says[0], says[1]);
    }
}

#[test]
fn a_new_crate_passes_its_tests_as_it_is_made_and_as_the_tutorial_leaves_it() {
    let (_alone, folder) = (ALONE.blocking_lock(), tempfile::tempdir().unwrap());
    let made = new_operator(folder.path(), &[]);
    run(&made, env!("CARGO"), &["fmt", "--check"]);
    assert_eq!(passed_tests(&made), 4);
    dev_compiles_nothing_and_runs_the_operator(&made);

    let is_up_to_date = || {
        command(&made, env!("CARGO")).args(["xtask", "--check"]).output().unwrap().status.success()
    };
    run(&made, env!("CARGO"), &["xtask"]);
    assert!(is_up_to_date() && made.join("deploy/kustomization.yaml").is_file());
    run(&made, tool(HELMS[1], "helm").to_str().unwrap(), &["lint", "--strict", "chart"]);
    the_dockerfile_finds_the_locked_dependencies(&made);

    for (file, code) in additions() {
        fs::write(
            made.join(file),
            format!("{}\n{code}\n", fs::read_to_string(made.join(file)).unwrap()),
        )
        .unwrap();
    }
    assert_eq!(passed_tests(&made), 5);
    assert!(!is_up_to_date());
    fs::write(made.join("crds/pails.example.com.yaml"), "").unwrap();
    let warned = command(&made, env!("CARGO")).args(["xtask", "crds"]).output().unwrap().stderr;
    let warned = String::from_utf8(warned).unwrap();
    assert!(
        warned.contains("crds/pails.example.com.yaml") && !warned.contains("crds/buckets"),
        "{warned}"
    );
    fs::remove_dir_all(made.join("crds")).unwrap();
    run(&made, env!("CARGO"), &["xtask", "crds"]);
    assert!(made.join("crds/buckets.example.com.yaml").is_file());

    for (name, path, says) in [
        ("Bad Name", "../x", "lower-case"),
        ("serde", "../x", "taken"),
        ("ok", "docs/x", "inside"),
        ("ok", "../absent/../x", "does not exist"),
        ("ok", made.to_str().unwrap(), "not an empty"),
        ("ok", made.join("Cargo.toml/x").to_str().unwrap(), "is a file"),
    ] {
        let output = command(root(), env!("CARGO"))
            .args(["xtask", "new", name, "--path", path])
            .output()
            .unwrap();
        assert!(!output.status.success());
        assert_says!(String::from_utf8_lossy(&output.stderr), says);
    }
}
